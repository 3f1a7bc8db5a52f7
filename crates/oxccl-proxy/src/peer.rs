//! All that goes on over one connection: its jobs are cut into messages here.

use std::collections::VecDeque;
use std::time::Instant;

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_transport::{Error, Header, MOST_RAILS, Span, split};

use crate::descriptor::Descriptor;
use crate::link::Link;
use crate::memory::{Location, Memory};
use crate::message::{ADD_IN_PLACE, GET, MOST_GETS, Origin, Outgoing, PUT_ADD, PUT_VALUE, REPLY};
use crate::receiver::{Inbox, Receiver};
use crate::staging::{CHUNK_BYTES, SLOTS};

/// The rail of users' own puts and gets.
pub const ONE_SIDED: usize = MOST_RAILS;
/// A peer that has stopped must leave slots for the others.
const MOST_SLOTS: usize = SLOTS / 2;
const MOST_UNSENT: usize = 256;

#[derive(Default)]
struct Message {
    header: Header,
    source: u64,
    /// If the source is a slot: the ticket of the copy that fills it.
    download: Option<u64>,
    /// If the source is on the GPU: the key of its region.
    on_gpu: Option<u64>,
    /// The job that it ends.
    finishes: Option<Outgoing>,
}

#[derive(Default)]
pub struct PeerState {
    pub connection: Option<Link>,
    pub closed_at: Option<Instant>,
    /// Whether it is closed, and the peer is known to have left.
    pub is_gone: bool,
    /// Since when it has had something to do, and nothing has moved.
    pub stalled_at: Option<Instant>,
    pub jobs: VecDeque<Outgoing>,
    /// How many jobs host threads have given it, and how many of those are done.
    pub issued: u64,
    pub done: u64,
    /// Whether puts have been sent since the peer last confirmed all.
    pub lacks_receipt: bool,
    pub is_readable: bool,
    /// Whether it is on the list of those to poll.
    pub is_listed: bool,
    is_idle: bool,
    inbox: Inbox,
    unsent: VecDeque<Message>,
    /// How many of those the connection has, and how many have slots.
    posted: usize,
    slots: usize,
    sent: u64,
    index: usize,
    rank: usize,
    pub peer: usize,
    pub rail: usize,
}

impl PeerState {
    pub fn new(index: usize, rank: usize, peer: usize, rail: usize) -> Self {
        Self { index, rank, peer, rail, ..Self::default() }
    }

    pub fn is_sending(&self) -> bool {
        !(self.jobs.is_empty() && self.inbox.replies.is_empty() && self.unsent.is_empty())
    }

    /// Whether a NIC has yet to read from the region on the GPU with this key.
    pub fn reads(&self, key: u64) -> bool {
        self.unsent.iter().any(|message| message.on_gpu == Some(key))
    }

    /// Whether it need not be polled until it has a job, or its stream is readable.
    pub fn is_at_rest(&self) -> bool {
        let is_waiting = self.is_sending() || !self.inbox.gets.is_empty();
        !is_waiting && (self.is_idle || self.connection.is_none())
    }

    /// Queues the next message of the first job, and any signal that follows it. It is false if that must wait.
    fn cut(&mut self, memory: &mut Memory) -> Result<bool, Failure> {
        // Answers go first: two ranks that are both at their limit of gets must still answer each other.
        let is_reply = !self.inbox.replies.is_empty();
        let jobs = if is_reply { &mut self.inbox.replies } else { &mut self.jobs };
        let Some(job) = jobs.front_mut() else { return Ok(false) };
        let (request, kind) = (job.request, job.request.kind());
        let locate = |culprit, what| {
            let found = memory.locate(request.local, request.bytes, None);
            found.map_err(|miss| miss.blame(culprit, what, self.rank))
        };
        let mut message = Message::default();
        message.header.place = request.remote + job.moved;
        if kind == Descriptor::GET {
            if self.inbox.gets.len() >= MOST_GETS {
                return Ok(false);
            }
            (request.bytes > 0).then(|| locate(self.rank, "a get")).transpose()?;
            message.header = Header { kind: GET, signal: request.local, value: request.bytes, ..message.header };
            self.inbox.gets.extend(self.jobs.pop_front());
            self.unsent.push_back(message);
            return Ok(true);
        }
        if kind == Descriptor::PUT_VALUE {
            message.header = Header { kind: PUT_VALUE, signal: request.bytes, value: request.local, ..message.header };
        } else if request.bytes > 0 {
            let mut key = split(request.local).0;
            let source = match (kind, job.origin) {
                (Descriptor::PUT_FROM_ADDRESS, Origin::Queue(..)) => {
                    let found =
                        memory.registered_key(Span { address: request.local as usize, bytes: request.bytes as usize });
                    key = found.unwrap_or_default();
                    Location { address: request.local, on_gpu: true, is_registered: found.is_some(), is_lasting: false }
                }
                (Descriptor::PUT_FROM_ADDRESS, _) => Location { address: request.local, ..Location::default() },
                (_, Origin::Peer) => locate(self.peer, "a get")?,
                _ => locate(self.rank, "a put")?,
            };
            (message.source, message.header.bytes) = (source.address + job.moved, request.bytes - job.moved);
            let is_reached = || source.is_registered && self.connection.as_ref().is_some_and(Link::reaches_gpu);
            // An answer is copied even from host memory, since its window may go before it has left.
            if is_reply || source.on_gpu && !is_reached() {
                if kind == Descriptor::PUT_FROM_ADDRESS {
                    memory.expect_source(Span { address: request.local as usize, bytes: request.bytes as usize })?;
                }
                let (staging, bytes) = (memory.staging(), message.header.bytes.min(CHUNK_BYTES as u64) as usize);
                // The last slot is kept for messages that have lost their path, which may be ahead of those with slots.
                let has_room = self.slots < MOST_SLOTS && staging.outgoing.len() > 1;
                let Some(slot) = has_room.then(|| staging.outgoing.pop()).flatten() else {
                    return Ok(false);
                };
                // SAFETY: the source is checked, or is vouched for by the caller of a one-sided put.
                let ticket = unsafe {
                    if source.on_gpu {
                        staging.download(slot, message.source, bytes)?
                    } else {
                        (slot as *mut u8).copy_from(message.source as *const u8, bytes);
                        0
                    }
                };
                // Asking now lets a full chunk leave while the next is being copied.
                (bytes == CHUNK_BYTES).then(|| staging.is_done(ticket)).transpose()?;
                (message.source, message.header.bytes, message.download) = (slot, bytes as u64, Some(ticket));
                self.slots += 1;
            } else if source.on_gpu {
                message.on_gpu = Some(key);
            }
            job.moved += message.header.bytes;
            if job.moved < request.bytes {
                self.unsent.push_back(message);
                return Ok(true);
            }
        }

        let ending = match () {
            () if is_reply => REPLY,
            () if request.has(Descriptor::SETS_SIGNAL) => Header::PUT_SIGNAL,
            () if request.has(Descriptor::SIGNALS_IN_PLACE) => ADD_IN_PLACE,
            () if request.has(Descriptor::RAISES_SIGNAL) => PUT_ADD,
            () => Header::PUT,
        };
        if ending != Header::PUT {
            if kind == Descriptor::PUT_VALUE || ending == ADD_IN_PLACE && request.bytes > 0 {
                self.unsent.push_back(std::mem::take(&mut message));
            }
            message.header = Header { kind: ending, signal: request.signal, value: request.addend, ..message.header };
        }
        self.lacks_receipt |= self.rail == ONE_SIDED && (!is_reply || request.bytes > 0);
        self.unsent.push_back(Message { finishes: jobs.pop_front(), ..message });
        Ok(true)
    }

    /// Stages the start of the next message, which was cut for a NIC that reaches the GPU. It is false if that must wait.
    fn stage_next(&mut self, memory: &mut Memory) -> Result<bool, Failure> {
        let (staging, message) = (memory.staging(), &mut self.unsent[self.posted]);
        let Some(slot) = staging.outgoing.pop() else { return Ok(false) };
        let (place, bytes) = (message.header.place, message.header.bytes.min(CHUNK_BYTES as u64));
        // SAFETY: the source was checked, and its region stays for as long as a message reads it.
        let download = Some(unsafe { staging.download(slot, message.source, bytes as usize) }?);
        self.slots += 1;
        if bytes == message.header.bytes {
            (message.source, message.download, message.on_gpu) = (slot, download, None);
        } else {
            (message.source, message.header.place) = (message.source + bytes, place + bytes);
            message.header.bytes -= bytes;
            let header = Header { kind: Header::PUT, place, bytes, ..Header::default() };
            self.unsent.insert(self.posted, Message { header, source: slot, download, ..Message::default() });
        }
        Ok(true)
    }

    /// Gives the connection the messages whose sources are ready.
    fn post(&mut self, memory: &mut Memory) -> Result<(), Failure> {
        while let (Some(message), Some(connection)) = (self.unsent.get(self.posted), &mut self.connection) {
            if message.on_gpu.is_some() && !connection.reaches_gpu() {
                if self.stage_next(memory)? {
                    continue;
                }
                break;
            }
            if !message.download.map_or(Ok(true), |ticket| memory.staging().is_done(ticket))? {
                break;
            }
            // SAFETY: the source stays until its job is done, which is after this has been sent.
            unsafe { connection.send(message.header, message.source as usize) };
            self.posted += 1;
        }
        Ok(())
    }

    /// Sends what is ready, and carries out what has come. Says whether anything moved.
    pub fn poll(&mut self, memory: &mut Memory, finished: &mut Vec<Outgoing>) -> Result<bool, Failure> {
        if self.is_gone {
            return self.discard(finished);
        }
        while self.connection.is_some() && self.unsent.len() < MOST_UNSENT && self.cut(memory)? {}
        self.post(memory)?;
        let Self { connection: Some(connection), inbox, rank, peer, index, .. } = self else {
            self.note_stall(self.closed_at.is_none() && !self.jobs.is_empty());
            return Ok(false);
        };
        let (rank, peer, index, excuses_late_puts) = (*rank, *peer, *index, self.rail >= ONE_SIDED);
        let mut receiver = Receiver { inbox, memory, finished, rank, peer, index, excuses_late_puts };
        let progress = match connection.poll(&mut receiver, std::mem::take(&mut self.is_readable)) {
            Ok(progress) => progress,
            Err(Error::Closed) => {
                self.close(memory, finished);
                return Ok(true);
            }
            Err(Error::Refused(failure)) => return Err(failure),
            Err(Error::Broken(error)) => return Err(self.broken(&error)),
        };
        let has_rewound = connection.failover().is_some_and(|failover| std::mem::take(&mut failover.has_rewound));
        while self.sent < progress.sent {
            self.retire_message(memory, finished);
            (self.sent, self.posted) = (self.sent + 1, self.posted - 1);
        }
        if has_rewound {
            self.posted = 0;
        }
        self.note_stall(!progress.has_moved && (self.posted > 0 || !self.inbox.gets.is_empty()));
        self.is_idle = progress.is_idle;
        Ok(progress.has_moved)
    }

    fn note_stall(&mut self, is_stalled: bool) {
        self.stalled_at = is_stalled.then(|| self.stalled_at.unwrap_or_else(Instant::now));
    }

    pub fn broken(&self, error: &std::io::Error) -> Failure {
        let message = format!("the connection from rank {} to rank {} broke: {error}", self.rank, self.peer);
        Failure::new(FailureKind::Remote, vec![self.peer], message)
    }

    fn retire_message(&mut self, memory: &mut Memory, finished: &mut Vec<Outgoing>) {
        let message = self.unsent.pop_front().expect("a connection sends only what it is given");
        // A copy that is still filling the slot is ahead of the next one in the stream.
        if message.download.is_some() {
            memory.staging().outgoing.push(message.source);
            self.slots -= 1;
        }
        finished.extend(message.finishes);
    }

    pub fn close(&mut self, memory: &mut Memory, finished: &mut Vec<Outgoing>) {
        (self.connection, self.closed_at, self.stalled_at, self.posted) = (None, Some(Instant::now()), None, 0);
        self.inbox.replies.clear();
        while !self.unsent.is_empty() {
            self.retire_message(memory, finished);
        }
        self.inbox.slot.take().into_iter().for_each(|slot| memory.staging().release_incoming_slot(slot));
    }

    /// For a peer that has left: it has no use for puts, and cannot answer gets.
    fn discard(&mut self, finished: &mut Vec<Outgoing>) -> Result<bool, Failure> {
        let (rank, peer, before) = (self.rank, self.peer, finished.len());
        for job in self.inbox.gets.drain(..).chain(self.jobs.drain(..)) {
            if job.request.kind() == Descriptor::GET && job.request.bytes > 0 {
                let message = format!("rank {peer} has left, but rank {rank} gets from its window");
                return Err(Failure::new(FailureKind::Remote, vec![peer], message));
            }
            finished.push(job);
        }
        Ok(finished.len() > before)
    }
}
