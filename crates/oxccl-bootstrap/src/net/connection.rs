//! Messages over a socket that never blocks: each is its length, then its encoding.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use oxccl_os::{Alarm, sleep_on};
use rustix::event::PollFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Stream, socket};
use crate::encode;

const LENGTH_BYTES: usize = 4;

/// Puts messages together from a stream of bytes. It reads nothing past a message, and grows only as bytes come.
#[derive(Default)]
pub(crate) struct Decoder(Vec<u8>);

impl Decoder {
    /// The next message, of at most `limit` bytes, or `None` if `source` would block.
    pub fn next<T: DeserializeOwned>(&mut self, mut source: impl Read, limit: usize) -> io::Result<Option<T>> {
        let junk = || io::Error::new(io::ErrorKind::InvalidData, "it sent what is not oxccl's protocol");
        loop {
            let length = self.0.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
            let missing = LENGTH_BYTES
                + length.map_or(Some(0), |length| (length <= limit).then_some(length)).ok_or_else(junk)?
                - self.0.len();
            if missing == 0 {
                return match postcard::take_from_bytes(&std::mem::take(&mut self.0)[LENGTH_BYTES..]) {
                    Ok((message, [])) => Ok(Some(message)),
                    _ => Err(junk()),
                };
            }
            match source.by_ref().take(missing as u64).read_to_end(&mut self.0) {
                Ok(count) if count < missing => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

pub(crate) fn frame(message: &impl Serialize) -> Vec<u8> {
    let body = encode(message);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

pub(crate) struct Connection {
    pub stream: Stream,
    decoder: Decoder,
    unsent: VecDeque<u8>,
    /// Why sending stopped. The kernel tells each error once, and a later read would take it for a hang-up.
    broken: Option<io::Error>,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream: stream.into(), decoder: Decoder::default(), unsent: VecDeque::new(), broken: None }
    }

    /// Queues a message. If the connection is lost, [`receive`](Self::receive) says so.
    pub fn send(&mut self, message: &impl Serialize) {
        self.unsent.extend(frame(message));
        self.flush();
    }

    fn flush(&mut self) {
        while self.is_backed_up() {
            let written = match self.unsent.as_slices().0 {
                [] => self.stream.flush().map(|()| 0),
                bytes => self.stream.write(bytes),
            };
            match written {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.broken.get_or_insert(error);
                    break;
                }
            }
        }
        self.unsent = VecDeque::new();
    }

    pub fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty() || self.stream.has_unsent() && self.broken.is_none()
    }

    /// Sends what is queued, and gives the next message if it has come.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        self.flush();
        self.decoder.next(&mut self.stream, limit).map_err(|error| self.broken.take().unwrap_or(error))
    }

    pub fn alarm(&self) -> Alarm<'_> {
        // A socket can nearly always be written to, so that also rings for bytes that TLS has read ahead.
        let has_work = self.is_backed_up() || self.stream.has_unread();
        (self.stream.as_fd(), if has_work { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    }

    /// Whether closing can lose nothing that was sent. It would while the peer's data is unread or still coming.
    pub fn is_done(&mut self) -> bool {
        self.flush();
        if !self.is_backed_up() {
            let _ = self.stream.socket().shutdown(Shutdown::Write);
        }
        let is_open = io::copy(&mut self.stream.socket(), &mut io::sink())
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        !is_open || (!self.is_backed_up() && socket::is_delivered(self.stream.socket()))
    }
}

/// Closes each connection once what was sent on it has arrived, or else when `is_patient` says no more.
pub(crate) fn hang_up(mut connections: Vec<Connection>, is_patient: impl Fn() -> bool) {
    loop {
        connections.retain_mut(|connection| !connection.is_done());
        if connections.is_empty() || !is_patient() {
            return;
        }
        sleep_on(connections.iter().map(Connection::alarm), Some(Duration::from_millis(5)));
    }
}
