//! The proxies' protocol on one wire: a header of fixed size, and after some of them a piece of data.

use std::collections::VecDeque;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use oxccl_bootstrap::wire::{Span, Tag, Wire, WireError};
use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::device_api::Descriptor;

use super::memory::{Memory, Miss, PIECE_BYTES, SLOTS, Target};
use super::queue::Mark;

const HEADER: Tag = [0x1000, 0];
const PIECE: Tag = [0x1000, 1];
/// The kind of a piece that answers a get. Its receiver knows where it goes.
const REPLY: u32 = 6;
/// A peer that has stopped must leave slots for the others.
const MOST_PIECES: usize = SLOTS / 2;
const MOST_UNSENT: usize = 256;
const MOST_GETS: usize = 4096;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    flags: u64,
    place: u64,
    bytes: u64,
    value: u64,
    signal: u64,
    addend: u64,
}

impl Header {
    fn kind(&self) -> u32 {
        self.flags as u32 & 7
    }

    fn span(&self) -> [Span; 1] {
        [Span { address: std::ptr::from_ref(self).expose_provenance(), bytes: size_of::<Self>() }]
    }

    fn has_piece(&self) -> bool {
        matches!(self.kind(), Descriptor::PUT | REPLY) && self.bytes > 0
    }
}

/// A request of this rank's, or its answer to a get.
#[derive(Clone, Copy)]
pub struct Job {
    pub request: Descriptor,
    /// Its queue and ticket.
    pub origin: Option<Mark>,
    /// For a source that is an address.
    pub on_gpu: bool,
    pub moved: u64,
}

struct Message {
    header: Box<Header>,
    slot: Option<u64>,
    /// The put that it ends.
    finishes: Option<Job>,
    /// The wire's count of sent messages once this one has gone.
    end: u64,
}

enum Reading {
    Nothing,
    Header,
    /// With its slot, once there is one.
    Piece(Option<u64>),
}

/// All that goes on with one peer. The wire is the first field, so that it is dropped before the memory that it uses.
pub struct Contact {
    pub wire: Option<Box<dyn Wire>>,
    pub closed_at: Option<Instant>,
    /// Since when it has had something to do, and nothing has moved.
    pub stalled_at: Option<Instant>,
    pub jobs: VecDeque<Job>,
    /// Whether data has been sent since the peer last confirmed all.
    pub lacks_receipt: bool,
    replies: VecDeque<Job>,
    /// Gets that await their data.
    gets: VecDeque<Job>,
    unsent: VecDeque<Message>,
    /// How many of those have not been given to the wire.
    staged: usize,
    posted: u64,
    received: u64,
    activity: u64,
    reading: Reading,
    incoming: Box<Header>,
    rank: usize,
    pub peer: usize,
}

impl Contact {
    pub fn new(rank: usize, peer: usize) -> Self {
        Self {
            wire: None,
            closed_at: None,
            stalled_at: None,
            jobs: VecDeque::new(),
            lacks_receipt: false,
            replies: VecDeque::new(),
            gets: VecDeque::new(),
            unsent: VecDeque::new(),
            staged: 0,
            posted: 0,
            received: 0,
            activity: 0,
            reading: Reading::Nothing,
            incoming: Box::default(),
            rank,
            peer,
        }
    }

    pub fn is_sending(&self) -> bool {
        !(self.jobs.is_empty() && self.replies.is_empty() && self.unsent.is_empty())
    }

    /// Cuts jobs into messages, and starts to copy their data to slots. Says whether a copy needs the GPU.
    pub fn stage(&mut self, memory: &mut Memory) -> Result<bool, Failure> {
        let mut uses_gpu = false;
        while self.wire.is_some() && self.unsent.len() < MOST_UNSENT {
            // Answers go first: two ranks that are both at their limit of gets must still answer each other.
            let is_reply = !self.replies.is_empty();
            let jobs = if is_reply { &mut self.replies } else { &mut self.jobs };
            let Some(job) = jobs.front_mut() else { break };
            let (request, kind) = (job.request, job.request.kind());
            let has_data = !matches!(kind, Descriptor::GET | Descriptor::PUT_VALUE) && request.bytes > 0;
            let bytes = if has_data { (request.bytes - job.moved).min(PIECE_BYTES as u64) } else { request.bytes };
            if kind == Descriptor::GET && self.gets.len() >= MOST_GETS {
                break;
            }
            let mut slot = None;
            if has_data {
                let pieces = self.unsent.iter().filter(|message| message.slot.is_some()).count();
                let Some(&free) = memory.outgoing_slots.last().filter(|_| pieces < MOST_PIECES) else { break };
                let (culprit, what) = if is_reply { (self.peer, "a get") } else { (self.rank, "a put") };
                let mut source = match kind {
                    Descriptor::PUT_FROM_ADDRESS => Target { address: request.local, on_gpu: job.on_gpu },
                    _ => memory
                        .locate(request.local, request.bytes, None)
                        .map_err(|miss| miss.blame(culprit, what, self.rank))?,
                };
                source.address += job.moved;
                // SAFETY: the source is checked, or is vouched for by the caller of a one-sided put.
                unsafe { memory.load(free, source, bytes as usize) }?;
                (slot, uses_gpu) = (memory.outgoing_slots.pop(), uses_gpu || source.on_gpu);
            }

            let is_last = job.moved + bytes == request.bytes;
            let signal_flags = request.flags & (Descriptor::RAISES_SIGNAL | Descriptor::SIGNALS_IN_PLACE);
            let sent_as = if kind == Descriptor::PUT_FROM_ADDRESS { Descriptor::PUT } else { kind };
            let header = Box::new(Header {
                flags: (sent_as | if is_last { signal_flags } else { 0 }).into(),
                place: request.remote + job.moved,
                bytes,
                value: if kind == Descriptor::PUT_VALUE { request.local } else { 0 },
                signal: request.signal,
                addend: request.addend,
            });
            job.moved += bytes;
            let mut finishes = if is_last { jobs.pop_front() } else { None };
            if kind == Descriptor::GET {
                self.gets.extend(finishes.take().map(|job| Job { moved: 0, ..job }));
            }
            self.lacks_receipt |= kind != Descriptor::GET && bytes + u64::from(signal_flags) > 0;
            self.posted += 1 + u64::from(has_data);
            self.unsent.push_back(Message { header, slot, finishes, end: self.posted });
            self.staged += 1;
        }
        Ok(uses_gpu)
    }

    /// Sends what is staged and whose data has arrived in its slot, and carries out what comes. Says whether anything
    /// moved.
    pub fn exchange(&mut self, memory: &mut Memory, finished: &mut Vec<Job>) -> Result<bool, Failure> {
        let activity = self.activity;
        // The other contacts get their turn.
        for _ in 0..64 {
            let Some(wire) = &mut self.wire else { break };
            // SAFETY: headers and slots are kept until the wire has counted them, or has been dropped.
            unsafe {
                for Message { header, slot, .. } in
                    self.unsent.range(self.unsent.len() - std::mem::take(&mut self.staged)..)
                {
                    wire.put(HEADER, &header.span());
                    slot.inspect(|&slot| {
                        wire.put(PIECE, &[Span { address: slot as usize, bytes: header.bytes as usize }])
                    });
                }
                match &mut self.reading {
                    Reading::Nothing => {
                        wire.expect(HEADER, &self.incoming.span());
                        self.reading = Reading::Header;
                    }
                    Reading::Piece(slot @ None) => {
                        *slot = memory.take_incoming_slot()?;
                        let bytes = self.incoming.bytes as usize;
                        slot.inspect(|&slot| wire.expect(PIECE, &[Span { address: slot as usize, bytes }]));
                    }
                    _ => {}
                }
            }
            let signals = match wire.poll() {
                Ok(signals) => signals,
                Err(WireError::Closed) => {
                    self.close(memory, finished);
                    return Ok(true);
                }
                Err(WireError::Unexpected { .. }) => return Err(self.garbled()),
                Err(WireError::Broken(error)) => {
                    let message =
                        format!("the connection from rank {} to rank {} broke: {error}", self.rank, self.peer);
                    return Err(Failure::new(FailureKind::Remote, vec![self.peer], message));
                }
            };
            self.activity = signals.activity;
            while self.unsent.front().is_some_and(|message| message.end <= signals.sent) {
                self.retire_message(memory, finished);
            }
            if signals.received == self.received {
                break;
            }
            self.received = signals.received;
            self.take_message(memory, finished)?;
        }
        let is_stalled = self.activity == activity && (self.is_sending() || !self.gets.is_empty());
        self.stalled_at = is_stalled.then(|| self.stalled_at.unwrap_or_else(Instant::now));
        Ok(self.activity != activity)
    }

    fn retire_message(&mut self, memory: &mut Memory, finished: &mut Vec<Job>) {
        if let Some(message) = self.unsent.pop_front() {
            memory.outgoing_slots.extend(message.slot);
            finished.extend(message.finishes);
        }
    }

    pub fn close(&mut self, memory: &mut Memory, finished: &mut Vec<Job>) {
        (self.wire, self.closed_at) = (None, Some(Instant::now()));
        self.replies.clear();
        while !self.unsent.is_empty() {
            self.retire_message(memory, finished);
        }
        if let Reading::Piece(Some(slot)) = std::mem::replace(&mut self.reading, Reading::Nothing) {
            memory.release_incoming_slot(slot);
        }
    }

    /// For a peer that has left: it has no use for puts, and cannot answer gets.
    pub fn discard(&mut self, finished: &mut Vec<Job>) -> Result<(), Failure> {
        let (rank, peer) = (self.rank, self.peer);
        self.gets.drain(..).chain(self.jobs.drain(..)).try_for_each(|job| {
            if job.request.kind() == Descriptor::GET && job.request.bytes > 0 {
                let message = format!("rank {peer} has left, but rank {rank} gets from its window");
                return Err(Failure::new(FailureKind::Remote, vec![peer], message));
            }
            finished.push(job);
            Ok(())
        })
    }

    fn garbled(&self) -> Failure {
        let message = format!("rank {} got a message from rank {} that is not the proxy's", self.rank, self.peer);
        Failure::new(FailureKind::Remote, vec![self.peer], message)
    }

    fn take_message(&mut self, memory: &mut Memory, finished: &mut Vec<Job>) -> Result<(), Failure> {
        let header = *self.incoming;
        let slot = match std::mem::replace(&mut self.reading, Reading::Nothing) {
            Reading::Piece(slot) => slot,
            _ if !header.has_piece() => None,
            _ if header.bytes > PIECE_BYTES as u64 => return Err(self.garbled()),
            _ => {
                self.reading = Reading::Piece(None);
                return Ok(());
            }
        };
        slot.inspect(|&slot| memory.release_incoming_slot(slot));
        match header.kind() {
            Descriptor::PUT => self.take_put(&header, slot.unwrap_or(0), memory),
            Descriptor::PUT_VALUE if header.bytes <= 8 => {
                self.take_put(&header, memory.hold_word(header.value)?, memory)
            }
            Descriptor::GET if self.replies.len() < MOST_GETS => {
                let request =
                    Descriptor { flags: REPLY, local: header.place, bytes: header.bytes, ..Descriptor::default() };
                self.replies.push_back(Job { request, origin: None, on_gpu: false, moved: 0 });
                Ok(())
            }
            REPLY => {
                let fits = |job: &&mut Job| header.bytes <= job.request.bytes - job.moved;
                let Some(job) = self.gets.front_mut().filter(fits) else { return Err(self.garbled()) };
                if let Some(slot) = slot {
                    let to = memory.locate(job.request.local, job.request.bytes, None);
                    let to = to.map_err(|miss| miss.blame(self.rank, "a get", self.rank))?;
                    // SAFETY: the range is checked, and the piece is within it.
                    unsafe {
                        memory.store(Target { address: to.address + job.moved, ..to }, slot, header.bytes as usize)
                    }?;
                }
                job.moved += header.bytes;
                if job.moved == job.request.bytes {
                    finished.extend(self.gets.pop_front());
                }
                Ok(())
            }
            _ => Err(self.garbled()),
        }
    }

    fn take_put(&self, header: &Header, data: u64, memory: &mut Memory) -> Result<(), Failure> {
        // Deregistering is local, so what nobody waits for may come after its window has gone.
        let excuse = |miss: Miss, what| match miss {
            Miss::Unregistered => Ok(()),
            miss => Err(miss.blame(self.peer, what, self.rank)),
        };
        if header.bytes > 0 {
            let is_word = |to: Target| {
                header.kind() == Descriptor::PUT_VALUE && header.bytes == 8 && to.address.is_multiple_of(8)
            };
            // SAFETY: the destination is checked, and the data is a word or a slot of that length.
            unsafe {
                match memory.locate(header.place, header.bytes, None) {
                    Ok(to) if is_word(to) => memory.store_word(to, header.value)?,
                    Ok(to) => memory.store(to, data, header.bytes as usize)?,
                    Err(miss) => return excuse(miss, "a put"),
                }
            }
        }
        let has = |flag| header.flags & u64::from(flag) != 0;
        if has(Descriptor::RAISES_SIGNAL) {
            let raised = memory.raise(header.signal, header.addend, has(Descriptor::SIGNALS_IN_PLACE))?;
            raised.or_else(|miss| excuse(miss, "a signal"))?;
        }
        Ok(())
    }
}
