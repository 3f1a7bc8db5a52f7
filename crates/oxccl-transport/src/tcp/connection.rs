//! One socket's two directions.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use oxccl_os::Alarm;
use rustix::event::PollFlags;

use super::pool::{BURST_BYTES, Lease, Pool, Transfer};
use super::socket::{self, vector};
use crate::decoder::{Decoder, HEADER_BYTES};
use crate::{Connection, Error, Header, Progress, Room, Span, Target};

/// Data of this size takes longer to move than a thread of the pool takes to wake.
const LARGE_BYTES: usize = 128 << 10;
/// How much is read before it is known where it goes. Copying that costs less than another system call. It leaves room
/// for headers beside a round size.
const AHEAD_BYTES: usize = 17 << 10;
/// The most spans in one system call.
const BATCH: usize = 256;

pub struct TcpConnection {
    socket: Arc<TcpStream>,
    pool: Arc<Pool>,
    /// Each with its source.
    outgoing: VecDeque<(Header, usize)>,
    /// How much of the first has been written, counting its header.
    written: usize,
    sent: u64,
    vectors: Vec<libc::iovec>,
    writer: Option<Lease>,
    /// The peer reads no more, but what it has sent may still be unread.
    is_shut: bool,
    decoder: Decoder,
    ahead: Box<[u8]>,
    unread: Range<usize>,
    reader: Option<Lease>,
}

// SAFETY: the pointers in `vectors` are used only within the call that puts them there.
unsafe impl Send for TcpConnection {}

impl TcpConnection {
    pub fn new(socket: TcpStream, pool: Arc<Pool>) -> Self {
        Self {
            socket: Arc::new(socket),
            pool,
            outgoing: VecDeque::new(),
            written: 0,
            sent: 0,
            vectors: Vec::new(),
            writer: None,
            is_shut: false,
            decoder: Decoder::default(),
            ahead: vec![0; AHEAD_BYTES].into(),
            unread: 0..0,
            reader: None,
        }
    }

    fn count_written(&mut self, bytes: usize) {
        self.written += bytes;
        while let Some(rest) =
            self.outgoing.front().and_then(|(header, _)| self.written.checked_sub(HEADER_BYTES + header.bytes as usize))
        {
            self.outgoing.pop_front();
            (self.written, self.sent) = (rest, self.sent + 1);
        }
    }

    /// Writes all that is queued in one system call, up to the first data that the pool takes over.
    fn write(&mut self) -> Result<bool, Error> {
        let mut has_moved = false;
        if let Some((bytes, is_done)) = self.writer.as_mut().map(Lease::progress) {
            self.count_written(bytes);
            if !is_done {
                return Ok(bytes > 0);
            }
            // The thread's end counts too, since it changes what there is to sleep on.
            (self.writer, has_moved) = (None, true);
        }
        self.vectors.clear();
        let (mut skipped, mut total, mut large) = (self.written, 0, None);
        for (header, source) in self.outgoing.iter().take(BATCH / 2) {
            let mut unwritten = |address: usize, bytes: usize| {
                let done = skipped.min(bytes);
                skipped -= done;
                Span { address: address + done, bytes: bytes - done }
            };
            let head = unwritten(std::ptr::from_ref(header).expose_provenance(), HEADER_BYTES);
            let mut data = unwritten(*source, header.bytes as usize);
            // After a thread has met an error, this one must meet it too.
            if data.bytes >= LARGE_BYTES && (head.bytes > 0 || !has_moved) {
                large = self.pool.lease().map(|lease| (lease, std::mem::take(&mut data)));
            }
            let bursts = data.bytes.div_ceil(BURST_BYTES);
            data.bytes = data.bytes.div_ceil(bursts.max(1));
            self.vectors.extend([head, data].into_iter().filter(|span| span.bytes > 0).map(vector));
            total += head.bytes + data.bytes;
            if large.is_some() || bursts > 1 || total >= BURST_BYTES {
                break;
            }
        }
        // SAFETY: the headers are in the queue, and the callers of `send` vouch for the sources.
        let count = if total > 0 { unsafe { socket::write(&self.socket, &self.vectors, large.is_some()) }? } else { 0 };
        self.count_written(count);
        if let Some((lease, span)) = large.filter(|_| count == total) {
            // SAFETY: the message counts as sent only after the transfer.
            self.writer = Some(unsafe { lease.start(Transfer { socket: self.socket.clone(), span, is_write: true }) });
        }
        Ok(has_moved || count > 0 || self.writer.is_some())
    }

    fn decode_unread(&mut self, target: &mut dyn Target) -> Result<bool, Error> {
        let (taken, has_moved) = self.decoder.feed(&self.ahead[self.unread.clone()], target)?;
        self.unread.start += taken;
        Ok(has_moved)
    }

    /// Reads the rest of a message's data into its place, and in the same system call whatever follows it.
    fn read(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<bool, Error> {
        if let Some((bytes, is_done)) = self.reader.as_mut().map(Lease::progress) {
            self.reader.take_if(|_| is_done);
            if bytes > 0 {
                self.decoder.advance(bytes, target)?;
            }
            if !is_done {
                return Ok(bytes > 0);
            }
            // If the thread has met the socket's end, this read meets it too.
            return self.read_once(target).map(|_| true);
        }
        let mut has_moved = self.decoder.is_held && self.decode_unread(target)?;
        // A large message takes one read for its header, and one for the rest.
        for _ in 0..2 {
            if self.decoder.is_held {
                break;
            }
            let is_large = |room: &Room| room.is_lasting && room.span.bytes + AHEAD_BYTES >= LARGE_BYTES;
            if let Some(Room { span, .. }) = self.decoder.room(target)?.filter(is_large)
                && let Some(lease) = self.pool.lease()
            {
                // SAFETY: the room lasts as long as this connection, which holds the lease.
                self.reader =
                    Some(unsafe { lease.start(Transfer { socket: self.socket.clone(), span, is_write: false }) });
                return Ok(true);
            }
            let (count, is_full) = if may_be_readable { self.read_once(target)? } else { (0, false) };
            has_moved |= count > 0;
            if !is_full {
                break;
            }
        }
        Ok(has_moved)
    }

    /// Gives the count, and whether that was all that there was room for.
    fn read_once(&mut self, target: &mut dyn Target) -> Result<(usize, bool), Error> {
        let room = self.decoder.room(target)?.unwrap_or_default().span;
        let vectors = [room, Span { address: self.ahead.as_mut_ptr().expose_provenance(), bytes: AHEAD_BYTES }];
        // SAFETY: the target vouches for the room, and nothing that was read ahead is left.
        let count = unsafe { socket::read(&self.socket, &vectors.map(vector)[usize::from(room.bytes == 0)..]) }?;
        if count.min(room.bytes) > 0 {
            self.decoder.advance(count.min(room.bytes), target)?;
        }
        self.unread = 0..count.saturating_sub(room.bytes);
        if !self.unread.is_empty() {
            self.decode_unread(target)?;
        }
        Ok((count, count == room.bytes + AHEAD_BYTES))
    }
}

impl Connection for TcpConnection {
    unsafe fn send(&mut self, header: Header, source: usize) {
        self.outgoing.push_back((header, source));
    }

    fn poll(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<Progress, Error> {
        let mut has_moved = false;
        if !self.outgoing.is_empty() && !self.is_shut {
            match self.write() {
                Err(Error::Closed) => self.is_shut = true,
                written => has_moved = written?,
            }
        }
        has_moved |= self.read(target, may_be_readable || self.is_shut)?;
        let is_idle = self.outgoing.is_empty() && self.reader.is_none() && !self.decoder.is_held;
        Ok(Progress { sent: self.sent, has_moved, is_idle })
    }

    fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>)) {
        [&self.writer, &self.reader].into_iter().flatten().for_each(|lease| add(lease.alarm()));
        let mut events = PollFlags::empty();
        events.set(PollFlags::OUT, !self.outgoing.is_empty() && self.writer.is_none() && !self.is_shut);
        events.set(PollFlags::IN, self.reader.is_none() && !self.decoder.is_held);
        if !events.is_empty() {
            add((self.socket.as_fd(), events));
        }
    }

    fn is_delivered(&self) -> bool {
        socket::is_acknowledged(&self.socket)
    }

    fn is_stuck(&mut self) -> bool {
        oxccl_bootstrap::is_stuck(&self.socket)
    }
}
