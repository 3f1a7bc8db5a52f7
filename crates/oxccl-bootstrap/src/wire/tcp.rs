//! Wires over TCP. Each message has a header, and large ones go straight between the socket and the callers' memory.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::event::PollFlags;

use super::{Lasting, Signals, Span, Tag, Transport, Wire, WireError};

/// The tag and the length, each word little-endian.
const HEADER_BYTES: usize = 24;
/// A message up to this size is copied, so that its header and data take one plain system call.
const BUFFER_BYTES: usize = 4096;
/// The most that one poll sends. Filling the socket's buffer instead would push the data out of the cache before it
/// is read, and keep the other direction waiting.
const BURST_BYTES: usize = 192 << 10;
/// The most spans in one system call.
const BATCH: usize = 64;

/// The transport that every host has.
#[derive(Clone, Copy, Debug)]
pub struct Tcp;

impl Transport for Tcp {
    fn describe(&self) -> String {
        "TCP".into()
    }

    fn open(&self, stream: TcpStream, _: usize) -> io::Result<Box<dyn Wire>> {
        stream.set_nodelay(true)?;
        TcpWire::open(stream)
    }

    fn adopt(&self, memory: Lasting<'_>) -> io::Result<Box<dyn Send + Sync>> {
        match memory {
            Lasting::Host(_) => Ok(Box::new(())),
            Lasting::Gpu(..) => Err(io::Error::other("sockets reach only host memory")),
        }
    }

    fn may_reach_gpus(&self) -> bool {
        false
    }

    fn copies_in_polls(&self) -> bool {
        true
    }
}

/// A wire within a host. Past its set-up, a TCP wire asks no more of its socket than that it is a stream.
pub fn over_unix_socket(socket: std::os::unix::net::UnixStream) -> io::Result<Box<dyn Wire>> {
    TcpWire::open(std::os::fd::OwnedFd::from(socket).into())
}

struct TcpWire {
    stream: TcpStream,
    outgoing: Queue,
    incoming: Queue,
    ahead: Ahead,
}

/// The unfinished messages of one direction.
#[derive(Default)]
struct Queue {
    messages: VecDeque<Message>,
    /// What is left of all of them, without empty spans.
    spans: VecDeque<Span>,
    finished: u64,
    moved_bytes: u64,
}

struct Message {
    header: [u8; HEADER_BYTES],
    header_done: usize,
    bytes_left: usize,
}

/// Bytes that were read before it was known where they go.
struct Ahead {
    bytes: Box<[u8; BUFFER_BYTES]>,
    start: usize,
    end: usize,
}

impl Default for Ahead {
    fn default() -> Self {
        Self { bytes: Box::new([0; BUFFER_BYTES]), start: 0, end: 0 }
    }
}

impl Queue {
    fn push(&mut self, [first, second]: Tag, spans: &[Span]) {
        let bytes_left: usize = spans.iter().map(|span| span.bytes).sum();
        let words = [first, second, bytes_left as u64].map(u64::to_le_bytes);
        let header = words.as_flattened().try_into().expect("a header is three words");
        self.messages.push_back(Message { header, header_done: 0, bytes_left });
        self.spans.extend(spans.iter().filter(|span| span.bytes > 0));
    }

    /// The first message's next spans, as the kernel wants them.
    fn vectors(&self) -> impl Iterator<Item = libc::iovec> {
        let mut left = self.messages.front().map_or(0, |message| message.bytes_left);
        self.spans.iter().map_while(move |span| {
            left = left.checked_sub(span.bytes)?;
            Some(libc::iovec { iov_base: span.address as *mut _, iov_len: span.bytes })
        })
    }

    /// Counts `bytes` of the first message's data as moved, and shows `each` where they were.
    fn advance(&mut self, mut bytes: usize, mut each: impl FnMut(Span)) {
        let Some(message) = self.messages.front_mut() else { return };
        message.bytes_left -= bytes;
        self.moved_bytes += bytes as u64;
        while let Some(span) = self.spans.front_mut().filter(|_| bytes > 0) {
            let taken = bytes.min(span.bytes);
            each(Span { bytes: taken, ..*span });
            (span.address, span.bytes, bytes) = (span.address + taken, span.bytes - taken, bytes - taken);
            if span.bytes == 0 {
                self.spans.pop_front();
            }
        }
        if message.bytes_left == 0 && message.header_done == HEADER_BYTES {
            self.messages.pop_front();
            self.finished += 1;
        }
    }
}

/// The count of a system call, or `None` if it would block.
fn moved(result: isize) -> Result<Option<usize>, WireError> {
    if result > 0 {
        return Ok(Some(result as usize));
    }
    let error = io::Error::last_os_error();
    match error.kind() {
        _ if result == 0 => Err(WireError::Closed),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(None),
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Err(WireError::Closed),
        _ => Err(WireError::Broken(error)),
    }
}

fn gathered(vectors: impl Iterator<Item = libc::iovec>, call: impl FnOnce(&mut libc::msghdr) -> isize) -> isize {
    let mut list = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; BATCH];
    let count = list.iter_mut().zip(vectors).map(|(to, from)| *to = from).count();
    // SAFETY: all zeros is an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (list.as_mut_ptr(), count as _);
    call(&mut message)
}

impl TcpWire {
    fn open(stream: TcpStream) -> io::Result<Box<dyn Wire>> {
        stream.set_nonblocking(true)?;
        Ok(Box::new(TcpWire {
            stream,
            outgoing: Queue::default(),
            incoming: Queue::default(),
            ahead: Ahead::default(),
        }))
    }

    fn send(&mut self) -> Result<(), WireError> {
        let socket = self.stream.as_raw_fd();
        while let Some(message) = self.outgoing.messages.front() {
            let header = &message.header[message.header_done..];
            let (header_bytes, wanted) = (header.len(), header.len() + message.bytes_left);
            let header = libc::iovec { iov_base: header.as_ptr() as *mut _, iov_len: header_bytes };
            let mut room = wanted.div_ceil(wanted.div_ceil(BURST_BYTES));
            let vectors = std::iter::once(header).chain(self.outgoing.vectors()).map_while(|vector| {
                let iov_len = (room > 0).then_some(vector.iov_len.min(room))?;
                room -= iov_len;
                Some(libc::iovec { iov_len, ..vector })
            });
            // SAFETY: `put`'s caller vouches for the spans, and the joined copy has room for all of them.
            let result = unsafe {
                if wanted <= BUFFER_BYTES {
                    let mut joined = std::mem::MaybeUninit::<[u8; BUFFER_BYTES]>::uninit();
                    let start = joined.as_mut_ptr().cast::<u8>();
                    vectors.fold(start, |to, from| {
                        to.copy_from_nonoverlapping(from.iov_base.cast(), from.iov_len);
                        to.add(from.iov_len)
                    });
                    libc::send(socket, start.cast(), wanted, libc::MSG_NOSIGNAL)
                } else {
                    gathered(vectors, |message| libc::sendmsg(socket, message, libc::MSG_NOSIGNAL))
                }
            };
            let Some(count) = moved(result)? else { break };
            self.outgoing.messages[0].header_done += count.min(header_bytes);
            self.outgoing.advance(count.saturating_sub(header_bytes), drop);
            // The other direction gets its turn.
            if count < wanted {
                break;
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<(), WireError> {
        let (socket, ahead) = (self.stream.as_raw_fd(), &mut self.ahead);
        while let Some(message) = self.incoming.messages.front_mut() {
            let held = &ahead.bytes[ahead.start..ahead.end];
            if message.header_done == 0
                && let Some(header) = held.first_chunk::<HEADER_BYTES>()
            {
                if *header != message.header {
                    let word = |index: usize| u64::from_le_bytes(header.as_chunks().0[index]);
                    return Err(WireError::Unexpected { tag: [word(0), word(1)], bytes: word(2) });
                }
                (message.header_done, ahead.start) = (HEADER_BYTES, ahead.start + HEADER_BYTES);
                let count = message.bytes_left.min(ahead.end - ahead.start);
                self.incoming.advance(count, |span| {
                    // SAFETY: `expect`'s caller vouches for the span, and that many bytes are held.
                    unsafe { (span.address as *mut u8).copy_from(ahead.bytes[ahead.start..].as_ptr(), span.bytes) };
                    ahead.start += span.bytes;
                });
            } else if message.header_done == 0 {
                ahead.bytes.copy_within(ahead.start..ahead.end, 0);
                (ahead.start, ahead.end) = (0, ahead.end - ahead.start);
                let room = &mut ahead.bytes[ahead.end..];
                // SAFETY: the room is ours.
                let Some(count) = moved(unsafe { libc::recv(socket, room.as_mut_ptr().cast(), room.len(), 0) })? else {
                    break;
                };
                ahead.end += count;
            } else {
                let wanted = message.bytes_left;
                // SAFETY: `expect`'s caller vouches for the spans, whose header has been checked.
                let result = gathered(self.incoming.vectors(), |message| unsafe { libc::recvmsg(socket, message, 0) });
                let Some(count) = moved(result)? else { break };
                self.incoming.advance(count, drop);
                if count < wanted {
                    break;
                }
            }
        }
        Ok(())
    }

    fn signals(&self) -> Signals {
        let (sent, received) = (self.outgoing.finished, self.incoming.finished);
        Signals { sent, received, activity: sent + received + self.outgoing.moved_bytes + self.incoming.moved_bytes }
    }
}

impl Wire for TcpWire {
    unsafe fn put(&mut self, tag: Tag, spans: &[Span]) {
        self.outgoing.push(tag, spans);
    }

    unsafe fn expect(&mut self, tag: Tag, spans: &[Span]) {
        self.incoming.push(tag, spans);
    }

    fn poll(&mut self) -> Result<Signals, WireError> {
        let before = self.signals();
        let sending = self.send();
        match self.receive().and(sending) {
            // The next poll meets the error again.
            Err(error) if self.signals() == before => Err(error),
            _ => Ok(self.signals()),
        }
    }

    fn alarm(&mut self) -> (BorrowedFd<'_>, PollFlags) {
        let mut events = PollFlags::empty();
        events.set(PollFlags::OUT, !self.outgoing.messages.is_empty());
        events.set(PollFlags::IN, !self.incoming.messages.is_empty());
        (self.stream.as_fd(), events)
    }
}
