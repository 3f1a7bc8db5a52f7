//! What a transport offers, and what it asks of the rank that receives.

use std::io;
use std::net::TcpStream;
use std::os::fd::BorrowedFd;

use bytemuck::{Pod, Zeroable};
use oxccl_bootstrap::Failure;
use oxccl_os::Alarm;

/// The most independent connections that collectives use between two ranks.
pub const RAILS: usize = 4;
/// A place is a region's key above an offset of this many bits.
pub const OFFSET_BITS: u32 = 47;

/// Names a byte of a region.
pub const fn place(key: u64, offset: usize) -> u64 {
    key << OFFSET_BITS | offset as u64
}

/// The key and the offset of a place.
pub const fn split(place: u64) -> (u64, u64) {
    (place >> OFFSET_BITS, place % (1 << OFFSET_BITS))
}

/// A run of bytes in this process or on its GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
}

/// A message, without its `bytes` of data. A NIC may carry out the two kinds of put by itself. Any other kind is always
/// shown to the peer's [`Target`], and its fields, apart from `bytes`, mean what that makes of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Header {
    pub kind: u64,
    pub place: u64,
    pub bytes: u64,
    pub signal: u64,
    pub value: u64,
}

impl Header {
    /// Writes the data to `place`.
    pub const PUT: u64 = 0;
    /// As [`Self::PUT`], and then stores `value` at the place `signal`.
    pub const PUT_SIGNAL: u64 = 1;
}

/// Host memory for the next bytes of a message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    /// It may be shorter than the rest of the message, or longer.
    pub span: Span,
    /// Whether it stays valid for as long as the connection. If not, it is good until the poll returns.
    pub is_lasting: bool,
}

/// The receiving rank.
///
/// # Safety
/// Every [`Room`] that it gives must be writable.
pub unsafe trait Target {
    /// Where a message goes from byte `done` on, or nothing if it must wait. It is asked at least once for each.
    fn room(&mut self, header: &Header, done: u64) -> Result<Option<Room>, Failure>;
    /// The first `done` bytes have been written. The last call for a message has all of them, even if that is none.
    fn landed(&mut self, header: &Header, done: u64) -> Result<(), Failure>;
}

/// The outcome of a poll.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// How many messages have left their sources, so far.
    pub sent: u64,
    /// Whether any byte moved.
    pub has_moved: bool,
    /// Whether another poll is of no use until there is more to send, or the stream is readable.
    pub is_idle: bool,
}

/// Why a connection can do no more.
#[derive(Debug)]
pub enum Error {
    /// The peer's end is gone, and all that came from it has been delivered.
    Closed,
    /// The [`Target`] gave this.
    Refused(Failure),
    /// Anything else.
    Broken(io::Error),
}

/// Messages in order, in both directions, between two ranks. Dropping it ends its use of all memory.
pub trait Connection: Send {
    /// Queues a message, which starts to leave at the next poll.
    ///
    /// # Safety
    /// Its data at `source`, in host memory or a registered region, must stay readable until it counts as sent.
    unsafe fn send(&mut self, header: Header, source: usize);

    /// Moves what can be moved now. The stream is read only if it `may_be_readable`.
    fn poll(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<Progress, Error>;

    /// Gives what to sleep on until a poll is of use. The caller polls once more before it sleeps.
    fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>));

    /// Whether all that counts as sent would arrive even if this end were dropped now.
    fn is_delivered(&self) -> bool;
}

/// Memory that stays in place for as long as any connection does.
#[derive(Clone, Copy, Debug)]
pub enum Memory<'a> {
    /// On the host.
    Host(Span),
    /// On a GPU, with a dma-buf that starts at its first byte.
    Gpu(Span, BorrowedFd<'a>),
}

/// Keeps memory registered.
pub type Registration = Box<dyn Send + Sync>;

/// One rank's way of making connections.
pub trait Transport: Send + Sync {
    /// Starts a connection over a new stream, whose other end does the same. The `rail` picks the NIC.
    fn open(&self, stream: TcpStream, rail: usize) -> io::Result<Box<dyn Connection>>;

    /// Lets the NICs reach the region with this key by themselves. An error says why they cannot.
    fn register(&self, key: u64, memory: Memory<'_>) -> io::Result<Registration>;

    /// Why it is of no use to offer it GPU memory.
    fn gpu_obstacle(&self) -> Option<&str>;

    /// How many rails have a NIC of their own.
    fn nics(&self) -> usize {
        1
    }

    /// The line rate of its RDMA port in gigabits a second, for the cost model. Sockets have none.
    fn rdma_gigabits(&self) -> Option<f64> {
        None
    }
}
