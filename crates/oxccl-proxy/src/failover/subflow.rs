//! One of a transport's connections, and the messages of failover that it carries beside the proxy's.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_transport::{Connection, Error, Header, Progress, Room, Target};

use super::backlog::{Backlog, COPIED_BYTES};
use crate::routes::Path;

/// The first on a new path. `signal` is 1 if its sender has trouble with the generation in `value`.
pub const HELLO: u64 = 16;
/// Makes the path generation number `signal`. Its sender has left all others, and has `value` messages.
pub const RESUME: u64 = 17;
/// Its sender has `value` messages. If `signal` is 1, it asks for the same.
pub const CONFIRM: u64 = 18;

/// A receiver confirms once so many bytes have come, counting each message as a few.
const CONFIRM_BYTES: u64 = 256 << 10;
const MESSAGE_BYTES: u64 = 1 << 10;

/// What has come from the peer, over all paths.
#[derive(Default)]
pub struct Arrivals {
    pub count: u64,
    unconfirmed: u64,
}

impl Arrivals {
    pub fn ask(&mut self) {
        self.unconfirmed = CONFIRM_BYTES;
    }

    /// Whether it is time to confirm them.
    pub fn take_due(&mut self) -> bool {
        let is_due = self.unconfirmed >= CONFIRM_BYTES;
        self.unconfirmed *= u64::from(!is_due);
        is_due
    }
}

pub struct Subflow {
    pub connection: Box<dyn Connection>,
    pub path: Path,
    /// Names this end.
    pub port: String,
    pub opened_at: Instant,
    /// The messages of failover that have come, and are yet to be acted on.
    pub heard: Vec<Header>,
    /// For each message that the connection has yet to send, whether it is the proxy's.
    queued: VecDeque<bool>,
    sent: u64,
}

/// Shows the proxy its own messages, and counts them.
struct Filter<'a> {
    /// None on a path that is only being tried.
    inner: Option<(&'a mut dyn Target, &'a mut Arrivals)>,
    heard: &'a mut Vec<Header>,
}

fn is_failover(header: &Header) -> bool {
    (HELLO..=CONFIRM).contains(&header.kind) && header.bytes == 0
}

// SAFETY: every room with any bytes is the inner target's.
unsafe impl Target for Filter<'_> {
    fn room(&mut self, header: &Header, done: u64) -> Result<Option<Room>, Failure> {
        match &mut self.inner {
            _ if is_failover(header) => Ok(Some(Room::default())),
            Some((target, _)) => target.room(header, done),
            None => Err(Failure::new(FailureKind::Remote, Vec::new(), "data came on a path that is not in use")),
        }
    }

    fn landed(&mut self, header: &Header, done: u64) -> Result<(), Failure> {
        let Some((target, arrivals)) = self.inner.as_mut().filter(|_| !is_failover(header)) else {
            self.heard.push(*header);
            return Ok(());
        };
        if done == header.bytes {
            arrivals.count += 1;
            arrivals.unconfirmed += if done > COPIED_BYTES { CONFIRM_BYTES } else { done + MESSAGE_BYTES };
        }
        target.landed(header, done)
    }
}

impl Subflow {
    pub fn new(connection: Box<dyn Connection>, path: Path, port: String) -> Self {
        Self { connection, path, port, opened_at: Instant::now(), heard: Vec::new(), queued: VecDeque::new(), sent: 0 }
    }

    /// Whether a message has arrived once it counts as sent, so that the peer need not confirm it.
    pub fn is_rdma(&self) -> bool {
        matches!(self.path, Path::Nic(_))
    }

    pub fn tell(&mut self, kind: u64, signal: u64, value: u64) {
        // SAFETY: it has no data.
        unsafe { self.connection.send(Header { kind, signal, value, ..Header::default() }, 0) };
        self.queued.push_back(false);
    }

    pub fn post(&mut self, backlog: &mut Backlog) {
        while let Some((header, source)) = backlog.take_unposted() {
            // SAFETY: the source stays until the message has left, or this connection has been dropped.
            unsafe { self.connection.send(header, source) };
            self.queued.push_back(true);
        }
    }

    /// For a path that is only being tried.
    pub fn poll_idle(&mut self) -> Result<bool, Error> {
        Ok(self.connection.poll(&mut Filter { inner: None, heard: &mut self.heard }, true)?.has_moved)
    }

    pub fn poll(
        &mut self,
        inner: (&mut dyn Target, &mut Arrivals),
        backlog: &mut Backlog,
        may_be_readable: bool,
    ) -> Result<Progress, Error> {
        let mut filter = Filter { inner: Some((inner.0, inner.1)), heard: &mut self.heard };
        let progress = self.connection.poll(&mut filter, may_be_readable)?;
        for _ in std::mem::replace(&mut self.sent, progress.sent)..progress.sent {
            if self.queued.pop_front() == Some(true) {
                backlog.count_left(self.is_rdma());
            }
        }
        Ok(progress)
    }
}

pub fn miscount() -> Error {
    Error::Broken(io::Error::new(io::ErrorKind::InvalidData, "the peer counts other messages than it was sent"))
}
