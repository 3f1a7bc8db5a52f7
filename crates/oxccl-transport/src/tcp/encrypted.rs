//! One socket's two directions, through TLS.

use std::collections::VecDeque;
use std::io::{IoSlice, Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;

use oxccl_os::Alarm;
use rustix::event::PollFlags;

use super::pool::BURST_BYTES;
use super::socket::{self, moved};
use crate::decoder::{Decoder, HEADER_BYTES};
use crate::{Connection, Error, Header, Progress, Stream, Target};

/// The most data in a record of TLS.
const RECORD_BYTES: usize = 16 << 10;
/// The most messages that share records.
const BATCH: usize = 64;

pub struct EncryptedConnection {
    stream: Stream,
    /// Each with its source.
    outgoing: VecDeque<(Header, usize)>,
    /// How much of the first has been encrypted, counting its header.
    written: usize,
    /// Counts of the messages that are encrypted, and of those that the socket has taken.
    encrypted: u64,
    sent: u64,
    /// The peer reads no more, but what it has sent may still be unread.
    is_shut: bool,
    decoder: Decoder,
    record: Box<[u8]>,
    unread: Range<usize>,
}

impl EncryptedConnection {
    pub fn new(stream: Stream) -> Self {
        let (outgoing, decoder, record) = (VecDeque::new(), Decoder::default(), vec![0; RECORD_BYTES].into());
        Self { stream, outgoing, written: 0, encrypted: 0, sent: 0, is_shut: false, decoder, record, unread: 0..0 }
    }

    fn is_sending(&self) -> bool {
        !self.is_shut && (!self.outgoing.is_empty() || self.stream.has_unsent())
    }

    fn write(&mut self) -> Result<bool, Error> {
        let (mut total, before) = (0, self.sent);
        while !self.outgoing.is_empty() && total < BURST_BYTES {
            let parts = self.outgoing.iter().take(BATCH).flat_map(|(header, source)| {
                // SAFETY: the callers of `send` vouch for the sources.
                let data = || unsafe { std::slice::from_raw_parts(*source as *const u8, header.bytes as usize) };
                [bytemuck::bytes_of(header), if header.bytes > 0 { data() } else { &[] }]
            });
            let mut slices: Vec<_> = parts.map(IoSlice::new).collect();
            let mut rest = &mut slices[..];
            IoSlice::advance_slices(&mut rest, self.written);
            let count @ 1.. = moved(self.stream.write_vectored(rest))? else { break };
            // A write takes nothing while earlier records wait.
            self.sent = self.encrypted;
            (total, self.written) = (total + count, self.written + count);
            while let Some(rest) = self
                .outgoing
                .front()
                .and_then(|(first, _)| self.written.checked_sub(HEADER_BYTES + first.bytes as usize))
            {
                self.outgoing.pop_front();
                (self.written, self.encrypted) = (rest, self.encrypted + 1);
            }
        }
        if moved(self.stream.flush().map(|()| 1))? > 0 {
            self.sent = self.encrypted;
        }
        Ok(total > 0 || self.sent > before)
    }

    fn read(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<bool, Error> {
        let (mut has_moved, mut total) = (false, 0);
        loop {
            let (taken, has_fed) = self.decoder.feed(&self.record[self.unread.clone()], target)?;
            (self.unread.start, has_moved) = (self.unread.start + taken, has_moved || has_fed);
            if self.decoder.is_held || !(self.stream.has_unread() || may_be_readable && total < BURST_BYTES) {
                return Ok(has_moved);
            }
            self.unread = 0..moved(self.stream.read(&mut self.record))?;
            if self.unread.is_empty() {
                return Ok(has_moved);
            }
            total += self.unread.end;
        }
    }
}

impl Connection for EncryptedConnection {
    unsafe fn send(&mut self, header: Header, source: usize) {
        self.outgoing.push_back((header, source));
    }

    fn poll(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<Progress, Error> {
        let mut has_moved = false;
        if self.is_sending() {
            match self.write() {
                Err(Error::Closed) => self.is_shut = true,
                written => has_moved = written?,
            }
        }
        has_moved |= self.read(target, may_be_readable || self.is_shut)?;
        Ok(Progress { sent: self.sent, has_moved, is_idle: !self.is_sending() && !self.decoder.is_held })
    }

    fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>)) {
        let mut events = PollFlags::empty();
        events.set(PollFlags::OUT, self.is_sending());
        events.set(PollFlags::IN, !self.decoder.is_held);
        if !events.is_empty() {
            add((self.stream.as_fd(), events));
        }
    }

    fn is_delivered(&self) -> bool {
        !self.is_sending() && socket::is_acknowledged(self.stream.socket())
    }

    fn is_stuck(&mut self) -> bool {
        self.stream.is_stuck()
    }
}
