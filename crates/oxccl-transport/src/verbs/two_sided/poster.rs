//! A wire's queue pair and pages: everything that goes to the peer is posted here.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::abi::{self, Segment};
use super::format::{GRANTS, Notice, RECORD_BYTES, RING_BYTES, Remote, SHARED_BYTES, UNIT};
use super::loopback;
use super::memory::{Nic, Pages, Piece, Region};
use super::queues::{Completions, Operation, QueuePair, SEND};
use oxccl_bootstrap::wire::Span;

/// The most unfinished requests.
const DEPTH: usize = 128;
/// Credits go by themselves once this many are owed, and otherwise with the next notice.
const CREDIT_BATCH: usize = RING_BYTES / UNIT / 4;
/// The most notices that the peer can send before this end has seen one, so a stopped process still takes them all.
const NOTICES: usize = RING_BYTES / UNIT + GRANTS + RING_BYTES / UNIT / CREDIT_BATCH;

/// A ring for what is copied before it is sent. Like the ring of records, it has spare room at its end.
const STAGE_BYTES: usize = 128 << 10;
const STAGE_AT: usize = SHARED_BYTES;
const CACHE_LINE: usize = 64;
/// Where flushes put the byte that they read.
pub const FLUSH_AT: usize = STAGE_AT + STAGE_BYTES + RECORD_BYTES;
const PAGES_BYTES: usize = FLUSH_AT + CACHE_LINE;

// With the queues, which take about 128 KiB, eight wires must fit in 4 MiB.
const _: () = assert!(PAGES_BYTES <= 384 << 10);

struct Request {
    bytes: usize,
    /// The stage is free up to here once it completes.
    staged: u64,
    ends_put: bool,
    _region: Option<Arc<Region>>,
}

/// What to do besides writing.
#[derive(Clone, Copy, Default)]
pub struct Effects {
    pub notice: Option<Notice>,
    pub ends_put: bool,
}

pub struct Poster {
    // First, so that the NIC lets go before any memory does.
    pub pair: QueuePair,
    pub completions: Arc<Completions>,
    pub nic: Arc<Nic>,
    pub pages: Pages,
    pub peer_pages: Remote,
    requests: VecDeque<Request>,
    staged: u64,
    stage_freed: u64,
    /// Units of this end's ring that the peer does not yet know to be free.
    pub owed: usize,
    pub bytes_in_flight: usize,
    /// Puts that the peer's NIC has acknowledged.
    pub delivered: u64,
}

impl Poster {
    pub fn new(nic: Arc<Nic>) -> io::Result<Self> {
        let pages = Pages::new(&nic.port.device, PAGES_BYTES)?;
        let completions = Completions::new(&nic.port.device, DEPTH + NOTICES + loopback::DEPTH)?;
        let pair = QueuePair::new(&nic.port, &completions, [DEPTH, NOTICES], abi::ACCESS_REMOTE_WRITE)?;
        (0..NOTICES).try_for_each(|_| pair.await_notice())?;
        Ok(Self {
            pair,
            completions,
            nic,
            pages,
            peer_pages: Remote::default(),
            requests: VecDeque::new(),
            staged: 0,
            stage_freed: 0,
            owed: 0,
            bytes_in_flight: 0,
            delivered: 0,
        })
    }

    /// Where to copy up to `bytes`, at most a record's, if there is room for them and for one more request.
    pub fn stage(&self, bytes: usize) -> Option<*mut u8> {
        let in_use = (self.staged - self.stage_freed) as usize;
        let has_room = self.requests.len() < DEPTH && in_use + bytes.next_multiple_of(CACHE_LINE) <= STAGE_BYTES;
        has_room.then(|| self.stage_end() as *mut u8)
    }

    fn stage_end(&self) -> usize {
        self.pages.at(STAGE_AT + (self.staged % STAGE_BYTES as u64) as usize)
    }

    /// Writes the `bytes` that were copied to the [`stage`](Self::stage).
    pub fn send_staged(&mut self, bytes: usize, to: Remote, effects: Effects) -> io::Result<()> {
        let span = Span { address: self.stage_end(), bytes };
        self.staged += bytes.next_multiple_of(CACHE_LINE) as u64;
        // SAFETY: the stage is kept until the request completes.
        unsafe { self.send(Piece { span, region: None }, to, effects) }
    }

    /// Writes a piece that has a region, or is on the stage.
    ///
    /// # Safety
    /// It stays readable until the request completes, or `self` is dropped.
    pub unsafe fn send(&mut self, piece: Piece, to: Remote, effects: Effects) -> io::Result<()> {
        let Piece { span: Span { address, bytes }, region } = piece;
        let lkey = region.as_deref().unwrap_or(self.pages.region()).local_key();
        let operation = effects.notice.map_or(Operation::Write, |notice| {
            Operation::Notify(Notice { credits: std::mem::take(&mut self.owed) as u16, ..notice }.encode())
        });
        let local = Segment { addr: address as u64, length: bytes as u32, lkey };
        // SAFETY: the caller vouches for the memory, and the request keeps its region.
        unsafe { self.pair.post(SEND, operation, local, to, region.is_none())? };
        self.bytes_in_flight += bytes;
        self.requests.push_back(Request { bytes, staged: self.staged, ends_put: effects.ends_put, _region: region });
        Ok(())
    }

    /// Whether the peer may be waiting for credits.
    pub fn is_in_debt(&self) -> bool {
        self.owed >= CREDIT_BATCH
    }

    pub fn repay(&mut self) -> io::Result<()> {
        if self.is_in_debt() && self.stage(0).is_some() {
            self.send_staged(0, self.peer_pages, Effects { notice: Some(Notice::default()), ends_put: false })?;
        }
        Ok(())
    }

    /// Retires the oldest request.
    pub fn complete(&mut self) {
        if let Some(request) = self.requests.pop_front() {
            self.bytes_in_flight -= request.bytes;
            self.stage_freed = request.staged;
            self.delivered += u64::from(request.ends_put);
        }
    }
}
