//! The sending half of a connection: it turns messages into RDMA writes.
//!
//! The immediate data of a write tells the peer how many bytes have come into its ring, or how many it may put into this
//! end's again. It is zero at the end of a message that is all direct writes, so that the peer wakes and counts it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{self, Segment};
use super::control::{Control, Record, violation};
use super::memory::{Keys, Nic, Offer, PIECE_BYTES, WRITABLE};
use super::queues::{Completions, Operation, QueuePair, Remote, SEND};
use crate::decoder::HEADER_BYTES;
use crate::pages::Pages;
use crate::{Error, Header, Span, split};

/// The ring is at the start of each end's pages.
pub const RING_BYTES: usize = 192 << 10;
/// Marks immediate data as credits.
pub const CREDITS: u32 = 1 << 31;
/// A ring for what is copied before it is sent. A copy that starts near its end runs on into spare room.
const STAGE_BYTES: usize = 128 << 10;
const COPY_BYTES: usize = 32 << 10;
const CACHE_LINE: usize = 64;
/// The most unfinished requests.
const DEPTH: usize = 128;
/// How many writes with immediate data can come between two polls. The peer's NIC holds back any more.
const NOTICES: usize = 256;
/// Enough to keep a link busy. More would pin more.
const MOST_IN_FLIGHT: usize = 2 * PIECE_BYTES;

#[derive(Clone, Copy)]
enum Method {
    /// With the count of the header's bytes that have gone.
    Ring(usize),
    Direct(Remote, Ending),
}

/// What follows the direct writes of a message's data.
#[derive(Clone, Copy)]
enum Ending {
    Nothing,
    Signal(Remote),
    /// The header, through the ring.
    Header,
}

struct Message {
    header: Header,
    route: Option<Method>,
    /// The data that has not been posted.
    rest: Span,
    /// How many of its first bytes are reached in one way, and the keys unless they are copied.
    piece: (usize, Option<Arc<Keys>>),
}

struct Request {
    bytes: usize,
    /// The stage is free up to here once it completes.
    staged: u64,
    ends_message: bool,
    _keys: Option<Arc<Keys>>,
}

pub struct Sender {
    // First, so that the NIC lets go before any memory does.
    pub pair: QueuePair,
    pub completions: Arc<Completions>,
    pub nic: Arc<Nic>,
    pub keys: Keys,
    pub pages: Pages,
    pub peer_ring: Remote,
    /// The peer's answers, by the keys of its regions, and the NIC's count of changes when they were asked for.
    pub regions: BTreeMap<u64, Option<Offer>>,
    regions_at: u64,
    /// The key whose answer has yet to come.
    pub asked: Option<u64>,
    messages: VecDeque<Message>,
    requests: VecDeque<Request>,
    bytes_in_flight: usize,
    /// Counts of bytes that have been taken and freed.
    stage: [u64; 2],
    ring: [u64; 2],
    /// The end of the last bytes in the peer's ring that no data may pass.
    barrier: u64,
    /// Bytes of this end's ring that the peer does not yet know to be free.
    pub owed: usize,
    /// Messages that the peer's NIC has acknowledged.
    pub sent: u64,
    pub completed: u64,
}

impl Sender {
    pub fn new(nic: Arc<Nic>) -> io::Result<Self> {
        let pages = Pages::new(RING_BYTES + STAGE_BYTES + COPY_BYTES)?;
        let keys = Keys::at(&nic.port.device, pages.span, WRITABLE)?;
        let completions = Completions::new(&nic.port.device, DEPTH + NOTICES)?;
        let pair = QueuePair::new(&nic.port, &completions, [DEPTH, NOTICES], abi::ACCESS_REMOTE_WRITE)?;
        (0..NOTICES).try_for_each(|_| pair.await_notice())?;
        Ok(Self {
            pair,
            completions,
            nic,
            keys,
            pages,
            peer_ring: Remote::default(),
            regions: BTreeMap::new(),
            regions_at: 0,
            asked: None,
            messages: VecDeque::new(),
            requests: VecDeque::new(),
            bytes_in_flight: 0,
            stage: [0; 2],
            ring: [0; 2],
            barrier: 0,
            owed: 0,
            sent: 0,
            completed: 0,
        })
    }

    pub fn push(&mut self, header: Header, source: usize) {
        let rest = Span { address: source, bytes: header.bytes as usize };
        self.messages.push_back(Message { header, route: None, rest, piece: (0, None) });
    }

    pub fn take_credits(&mut self, bytes: u32) -> Result<(), Error> {
        self.ring[1] += u64::from(bytes);
        if self.ring[1] > self.ring[0] { Err(violation("more credits than it owed")) } else { Ok(()) }
    }

    pub fn awaits_completions(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Retires the oldest request.
    pub fn complete(&mut self) {
        if let Some(request) = self.requests.pop_front() {
            self.completed += 1;
            self.bytes_in_flight -= request.bytes;
            self.stage[1] = request.staged;
            self.sent += u64::from(request.ends_message);
        }
    }

    /// Posts all that there is room for, and says whether there was any.
    pub fn advance(&mut self, control: &Control) -> io::Result<bool> {
        let before = self.requests.len();
        if self.owed > 0 && before < DEPTH {
            let credits = Operation::Notify(CREDITS | std::mem::take(&mut self.owed) as u32);
            self.post(credits, Span { address: self.pages.at(0), bytes: 0 }, None, self.peer_ring, false)?;
        }
        while self.requests.len() < DEPTH
            && self.bytes_in_flight < MOST_IN_FLIGHT
            && (self.stage[0] - self.stage[1]) as usize + COPY_BYTES <= STAGE_BYTES
            && self.write_next(control)?
        {}
        Ok(self.requests.len() > before)
    }

    /// How a message is to go, once that is known and it may start.
    fn route(&mut self, header: &Header, control: &Control) -> io::Result<Option<Method>> {
        let data = (header.bytes > 0).then_some((header.place, header.bytes));
        let signal = (header.kind == Header::PUT_SIGNAL).then_some((header.signal, 8));
        if !header.is_put() || data.or(signal).is_none() || signal.is_some_and(|it| it.0 % 8 != 0) {
            return Ok(Some(Method::Ring(0)));
        }
        let changes = self.nic.changes.load(Relaxed);
        if self.asked.is_none() && std::mem::replace(&mut self.regions_at, changes) != changes {
            self.regions.clear();
        }
        let mut found = [None; 2];
        for (index, range) in [data, signal].into_iter().enumerate() {
            let Some(((key, offset), bytes)) = range.map(|(place, bytes)| (split(place), bytes)) else { continue };
            let offer = match self.regions.get(&key) {
                // If the range is out of bounds, the peer says so.
                Some(offer) => offer.filter(|offer| offset.saturating_add(bytes) <= offer.bytes),
                None if self.asked.is_none() => {
                    return control.send(&Record::Ask(*self.asked.insert(key))).map(|()| None);
                }
                None => return Ok(None),
            };
            found[index] = offer.and_then(|offer| [Some(offer.data), offer.signals][index]).map(|it| it.plus(offset));
        }
        // It must not pass what the peer has yet to take out of its ring, except that data may pass signals.
        let (ending, barrier) = match found {
            [None, _] if data.is_some() => return Ok(Some(Method::Ring(0))),
            [None, None] => return Ok(Some(Method::Ring(0))),
            [_, Some(signal)] => (Ending::Signal(signal), self.ring[0]),
            _ if header.kind == Header::PUT => (Ending::Nothing, self.barrier),
            _ => (Ending::Header, self.barrier),
        };
        Ok((self.ring[1] >= barrier).then(|| Method::Direct(found[0].unwrap_or_default(), ending)))
    }

    /// Posts the next write of the first message, unless that must wait.
    fn write_next(&mut self, control: &Control) -> io::Result<bool> {
        let Some(&Message { header, route, .. }) = self.messages.front() else { return Ok(false) };
        let Some(mut route) = route.map_or_else(|| self.route(&header, control), |route| Ok(Some(route)))? else {
            return Ok(false);
        };
        let (message, offset) = (&mut self.messages[0], (self.ring[0] % RING_BYTES as u64) as usize);
        let ring_room = (RING_BYTES - offset).min(RING_BYTES - (self.ring[0] - self.ring[1]) as usize);
        let (to, room, head, is_signal) = match route {
            Method::Ring(_) if ring_room == 0 => return Ok(false),
            Method::Ring(done) => {
                (self.peer_ring.plus(offset as u64), ring_room, &bytemuck::bytes_of(&header)[done..], false)
            }
            Method::Direct(_, Ending::Signal(to)) if message.rest.bytes == 0 => {
                (to, 8, bytemuck::bytes_of(&header.value), true)
            }
            Method::Direct(data, _) => {
                (data.plus(header.bytes - message.rest.bytes as u64), usize::MAX, &[][..], false)
            }
        };
        if message.piece.0 == 0 && message.rest.bytes > 0 {
            let bytes = message.rest.bytes.min(PIECE_BYTES);
            message.piece = (bytes, self.nic.reach(Span { bytes, ..message.rest }));
        }

        let head = &head[..head.len().min(room)];
        let keys = message.piece.1.clone().filter(|_| head.is_empty());
        let data = match message.piece {
            (bytes, None) => bytes.min(room.min(COPY_BYTES) - head.len()),
            (bytes, Some(_)) if head.is_empty() => bytes.min(room),
            _ => 0,
        };
        let mut source = Span { address: message.rest.address, bytes: head.len() + data };
        if keys.is_none() {
            source.address = self.pages.at(RING_BYTES + (self.stage[0] % STAGE_BYTES as u64) as usize);
            self.stage[0] += source.bytes.next_multiple_of(CACHE_LINE) as u64;
            let stage = source.address as *mut u8;
            // SAFETY: the stage has room for a whole copy, and the caller of `send` vouches for the data.
            unsafe {
                stage.copy_from_nonoverlapping(head.as_ptr(), head.len());
                if data > 0 {
                    stage.add(head.len()).copy_from_nonoverlapping(message.rest.address as *const u8, data);
                }
            }
        }
        message.piece.0 -= data;
        message.rest = Span { address: message.rest.address + data, bytes: message.rest.bytes - data };

        let (operation, is_last) = match &mut route {
            Method::Ring(done) => {
                (*done, self.ring[0]) = (*done + head.len(), self.ring[0] + source.bytes as u64);
                if header.bytes > 0 || !header.is_put() {
                    self.barrier = self.ring[0];
                }
                (Operation::Notify(source.bytes as u32), *done == HEADER_BYTES && message.rest.bytes == 0)
            }
            _ if is_signal => (Operation::Notify(0), true),
            Method::Direct(_, Ending::Nothing) if message.rest.bytes == 0 => (Operation::Notify(0), true),
            Method::Direct(_, Ending::Header) if message.rest.bytes == 0 => {
                (route, message.header.bytes) = (Method::Ring(0), 0);
                (Operation::Write, false)
            }
            Method::Direct(..) => (Operation::Write, false),
        };
        message.route = Some(route);
        self.messages.drain(..usize::from(is_last));
        self.post(operation, source, keys, to, is_last).map(|()| true)
    }

    /// Writes from a source that is on the stage unless it has `keys`.
    fn post(
        &mut self,
        operation: Operation,
        Span { address, bytes }: Span,
        keys: Option<Arc<Keys>>,
        to: Remote,
        ends_message: bool,
    ) -> io::Result<()> {
        let lkey = keys.as_deref().unwrap_or(&self.keys).local();
        let local = Segment { addr: address as u64, length: bytes as u32, lkey };
        // SAFETY: the stage and the keys are kept until the request completes, and a message's source until it is sent.
        unsafe { self.pair.post(SEND, operation, local, to, keys.is_none())? };
        self.bytes_in_flight += bytes;
        self.requests.push_back(Request { bytes, staged: self.stage[0], ends_message, _keys: keys });
        Ok(())
    }
}
