//! A wire over a queue pair: how it opens, sleeps and ends.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_os::while_trying;
use rustix::event::{PollFlags, epoll};
use rustix::net::SendFlags;

use super::abi::Completion;
use super::format::{Hello, Notice, Remote, violation};
use super::incoming::Incoming;
use super::memory::Nic;
use super::outgoing::Outgoing;
use super::poster::Poster;
use super::queues::{LOOPBACK, NOTICE};
use oxccl_bootstrap::wire::{Signals, Span, Tag, Wire, WireError};

/// A caller that spins looks at the stream this often, since a look is a system call.
const LOOK_EVERY: Duration = Duration::from_millis(1);
/// The stream and the NIC take different paths, so the first word of an end waits this long for what it overtook.
const GRACE: Duration = Duration::from_millis(20);
const NO_DATA: epoll::EventData = epoll::EventData::new_u64(0);

/// The stream after the handshake. All that it carries is a farewell: the count of messages that the peer received.
/// That stands in for acknowledgements which the peer's queue pair did not live to send.
struct Lifeline {
    stream: TcpStream,
    farewell: Vec<u8>,
    is_closed: bool,
    next_look: Option<Instant>,
}

/// Why the peer is out of reach, and since when.
struct End {
    cause: WireError,
    since: Instant,
    is_final: bool,
}

pub struct VerbsWire {
    // The loopback, which `drop` ends, and then the queue pair go before any memory that they use.
    poster: Poster,
    outgoing: Outgoing,
    incoming: Incoming,
    lifeline: Lifeline,
    either: OwnedFd,
    completions: u64,
    /// What the peer is known to have received.
    confirmed: u64,
    end: Option<End>,
    /// Why no more can be received, even from the ring.
    fault: Option<WireError>,
}

/// Errors are reported again at every poll.
fn again(error: &WireError) -> WireError {
    match error {
        &WireError::Unexpected { tag, bytes } => WireError::Unexpected { tag, bytes },
        WireError::Closed => WireError::Closed,
        WireError::Broken(error) => WireError::Broken(io::Error::new(error.kind(), error.to_string())),
    }
}

fn swap<const N: usize>(stream: &mut TcpStream, mut bytes: [u8; N]) -> io::Result<[u8; N]> {
    let swapped = stream.write_all(&bytes).and_then(|()| stream.read_exact(&mut bytes));
    swapped.map(|()| bytes).map_err(while_trying("hear from the peer while its RDMA queue pair was set up"))
}

impl VerbsWire {
    pub fn open(nic: Arc<Nic>, mut stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(false)?;
        let mut poster = Poster::new(nic)?;
        let pages = Remote { address: poster.pages.at(0) as u64, key: poster.pages.region().remote_key() };
        let hello = swap(&mut stream, Hello { address: poster.pair.address, pages }.encode())?;
        let peer = Hello::decode(hello).ok_or_else(|| io::Error::other("the peer did not offer an RDMA queue pair"))?;
        poster.pair.connect(&poster.nic.port, &peer.address)?;
        poster.peer_pages = peer.pages;
        // Nothing is written until both ends can take it.
        swap(&mut stream, [0])?;
        stream.set_nonblocking(true)?;

        let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in [stream.as_fd(), poster.completions.descriptor()] {
            epoll::add(&either, source, NO_DATA, epoll::EventFlags::IN)?;
        }
        Ok(Self {
            poster,
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            lifeline: Lifeline { stream, farewell: Vec::new(), is_closed: false, next_look: None },
            either,
            completions: 0,
            confirmed: 0,
            end: None,
            fault: None,
        })
    }

    fn signals(&self) -> Signals {
        let (sent, received) = (self.poster.delivered.max(self.confirmed), self.incoming.received);
        Signals { sent, received, activity: sent + received + self.completions + self.incoming.activity() }
    }

    fn is_waiting(&self) -> bool {
        let Signals { sent, received, .. } = self.signals();
        sent < self.outgoing.queued || received < self.incoming.queued
    }

    fn has_work(&self) -> bool {
        self.is_waiting() || self.poster.is_in_debt() && self.end.is_none() && self.fault.is_none()
    }

    /// Keeps the first cause, since the errors after it only say that the queue pair has stopped.
    fn lose_peer(&mut self, cause: WireError) {
        if self.end.is_none() {
            self.end = Some(End { cause, since: Instant::now(), is_final: false });
            // The caller may already hold the alarm. A stream can always be written to, so now it keeps ringing.
            let rung = epoll::modify(&self.either, &self.lifeline.stream, NO_DATA, epoll::EventFlags::OUT);
            rung.expect("the stream is in the set");
        }
    }

    fn reap(&mut self) -> io::Result<()> {
        const BATCH: usize = 16;
        let mut room = [Completion::default(); BATCH];
        loop {
            let taken = self.poster.completions.take(&mut room)?;
            for completion in taken {
                match (completion.wr_id, self.poster.completions.outcome(completion)) {
                    (LOOPBACK, Err(error)) => return Err(while_trying("reach GPU memory")(error)),
                    (_, Err(error)) => {
                        let action = format!("reach the peer from {}", self.poster.nic.port);
                        self.lose_peer(WireError::Broken(while_trying(&action)(error)));
                        continue;
                    }
                    (LOOPBACK, _) => self.incoming.loopback.iter_mut().for_each(|loopback| loopback.complete()),
                    (NOTICE, _) => self.hear(Notice::decode(completion.imm_data)),
                    _ => self.poster.complete(),
                }
                self.completions += 1;
            }
            if taken.len() < BATCH || self.fault.is_some() {
                return Ok(());
            }
        }
    }

    fn hear(&mut self, notice: Notice) {
        if self.end.is_none()
            && let Err(error) = self.poster.pair.await_notice()
        {
            self.lose_peer(WireError::Broken(error));
        }
        if let Err(error) = self.incoming.hear(notice).and_then(|()| self.outgoing.hear(notice, &self.poster.pages)) {
            self.fault.get_or_insert(error);
        }
    }

    fn transmit(&mut self) -> Result<(), WireError> {
        self.incoming.grant(&mut self.poster).map_err(WireError::Broken)?;
        self.outgoing.advance(&mut self.poster)?;
        self.poster.repay().map_err(WireError::Broken)
    }

    fn advance(&mut self) {
        if let Err(error) = self.reap() {
            self.fault.get_or_insert(WireError::Broken(error));
        }
        if self.fault.is_none() {
            self.fault = self.incoming.read_records(&self.poster).err();
        }
        self.incoming.settle(&mut self.poster);
        // Puts go on after a mismatch, since the peer may need them to see its own.
        if self.end.is_none()
            && matches!(self.fault, None | Some(WireError::Unexpected { .. }))
            && let Err(error) = self.transmit()
        {
            self.lose_peer(error);
        }
    }

    /// Called when nothing has moved although something should.
    fn look_for_an_end(&mut self) {
        let now = Instant::now();
        if self.lifeline.next_look.is_some_and(|next| now < next) {
            return;
        }
        self.lifeline.next_look = Some(now + LOOK_EVERY);
        if let Err(cause) = self.lifeline.read() {
            self.lose_peer(cause);
        }
        let Some(end) = self.end.as_mut().filter(|end| !end.is_final && now >= end.since + GRACE) else { return };
        end.is_final = true;
        if self.lifeline.is_closed {
            end.cause = WireError::Closed;
        }
        if let Ok(farewell) = self.lifeline.farewell[..].try_into()
            && self.poster.pair.halt().is_ok()
        {
            self.confirmed = u64::from_le_bytes(farewell).min(self.outgoing.begun);
        }
        // This thread may have been held up since it last polled.
        self.advance();
    }
}

impl Lifeline {
    fn read(&mut self) -> Result<(), WireError> {
        const FAREWELL_BYTES: usize = size_of::<u64>();
        let room = (FAREWELL_BYTES + 1 - self.farewell.len()) as u64;
        match (&self.stream).take(room).read_to_end(&mut self.farewell).map_err(|error| (error.kind(), error)) {
            _ if self.farewell.len() > FAREWELL_BYTES => Err(violation("data on the stream of an RDMA wire")),
            Err((io::ErrorKind::WouldBlock, _)) => Ok(()),
            Ok(_) | Err((io::ErrorKind::ConnectionReset, _)) => {
                self.is_closed = true;
                Err(WireError::Closed)
            }
            Err((_, error)) => {
                // The stream gives its error once, and then reads as if it were closed.
                self.farewell.resize(FAREWELL_BYTES + 1, 0);
                Err(WireError::Broken(error))
            }
        }
    }
}

impl Wire for VerbsWire {
    unsafe fn put(&mut self, tag: Tag, spans: &[Span]) {
        self.outgoing.push(tag, spans);
    }

    unsafe fn expect(&mut self, tag: Tag, spans: &[Span]) {
        self.incoming.push(tag, spans);
    }

    fn poll(&mut self) -> Result<Signals, WireError> {
        let before = self.signals();
        self.advance();
        if self.signals() == before && self.has_work() {
            self.look_for_an_end();
        }
        let is_stuck = self.signals() == before && self.is_waiting();
        // Earlier messages that are on their way into the GPU are counted first.
        let may_settle = self.incoming.is_settling();
        match (&self.fault, &self.end) {
            (Some(fault @ WireError::Broken(_)), _) if is_stuck => Err(again(fault)),
            _ if !is_stuck || may_settle => Ok(self.signals()),
            (Some(cause), _) | (_, Some(End { cause, is_final: true, .. })) => Err(again(cause)),
            _ => Ok(before),
        }
    }

    fn alarm(&mut self) -> (BorrowedFd<'_>, PollFlags) {
        self.lifeline.next_look = None;
        if let Err(error) = self.poster.completions.arm() {
            self.fault.get_or_insert(WireError::Broken(error));
        }
        (self.either.as_fd(), if self.has_work() { PollFlags::IN } else { PollFlags::empty() })
    }
}

impl Drop for VerbsWire {
    fn drop(&mut self) {
        self.incoming.loopback = None;
        if !self.poster.completions.is_inherited() {
            // Best efforts: a peer that is gone needs neither. A forked child may hold the stream open.
            let stream = &self.lifeline.stream;
            let _ = rustix::net::send(stream, &self.incoming.received.to_le_bytes(), SendFlags::NOSIGNAL);
            let _ = stream.shutdown(Shutdown::Write);
        }
    }
}
