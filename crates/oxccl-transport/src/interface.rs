//! What a transport offers, and what it asks of the rank that receives.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl_bootstrap::{Failure, Stream};
use oxccl_os::Alarm;

/// How many independent connections collectives use between two ranks, unless the transport asks for more.
pub const RAILS: usize = 4;
/// The most that it may ask for.
pub const MOST_RAILS: usize = 64;
/// The names that NCCL gives to TCP, and to InfiniBand and RoCE.
pub const SOCKETS: &str = "Socket";
#[allow(missing_docs)]
pub const VERBS: &str = "IB";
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

impl Span {
    /// Whether all of `other` lies within it.
    pub fn holds(&self, other: Span) -> bool {
        other.address >= self.address && other.address + other.bytes <= self.address + self.bytes
    }
}

/// A message, without its `bytes` of data. A NIC may carry out the two kinds of put by itself. Any other kind is always
/// shown to the peer's [`Target`], and its fields, apart from `bytes`, mean what that makes of them. A message whose data
/// the NIC has put in place is shown with no `bytes`.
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
    /// These are a [`Self::PUT`] too, and then a signal that the target gives. Later data may pass that signal.
    pub const PUT_AND_TELL: RangeInclusive<u64> = 2..=4;

    /// Whether its data goes to `place`, so that a NIC may write it there.
    pub fn is_put(&self) -> bool {
        self.kind <= *Self::PUT_AND_TELL.end()
    }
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

    /// Nothing more will be sent, and it will be dropped once it is delivered. The caller goes on polling until then.
    fn finish(&mut self) {}

    /// The longest sleep on its alarms, if it has work that they do not tell of.
    fn longest_sleep(&self) -> Option<Duration> {
        None
    }

    /// Whether its path seems to have failed. It is asked about ten times a second.
    fn is_stuck(&mut self) -> bool {
        false
    }

    /// Gives the path up. If it says so, messages that the peer counts as sent remain, and polls deliver them before
    /// they give an error. No others arrive after this.
    fn halt(&mut self) -> bool {
        false
    }

    /// How many messages have arrived that the target was not shown.
    fn unseen(&self) -> u64 {
        0
    }
}

/// Memory that stays in place for as long as it is registered.
#[derive(Clone, Copy, Debug)]
pub enum Memory<'a> {
    /// On the host.
    Host(Span),
    /// On a GPU, with a dma-buf if the driver can make one.
    Gpu(Span, Option<DmaBuf<'a>>),
}

/// A dma-buf, and the offset in it of some memory's first byte.
pub type DmaBuf<'a> = (BorrowedFd<'a>, u64);

/// Keeps memory registered.
pub type Registration = Box<dyn Send + Sync>;

/// The NIC through which a connection reaches a peer. Both ends give the same `nic`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NicRoute {
    /// The rank at the other end.
    pub peer: usize,
    /// A number below [`RAILS`], for which a rank takes its NICs in turn, or [`Self::SPARE`].
    pub nic: usize,
}

impl NicRoute {
    /// The NIC that stands in when a rank's own have failed.
    pub const SPARE: usize = RAILS;
}

/// One rank's way of making connections.
pub trait Transport: Send + Sync {
    /// Starts a connection over a new stream, whose other end does the same.
    fn open(&self, stream: Stream, route: NicRoute) -> io::Result<Box<dyn Connection>>;

    /// Lets the NICs reach the region with this key by themselves. An error says why they cannot. The registration must
    /// last as long as any connection that has used it.
    fn register(&self, key: u64, memory: Memory<'_>) -> io::Result<Registration>;

    /// The same for a caller's memory. Dropping the registration ends all writes to it, whatever the peers do.
    fn register_window(&self, _key: u64, _memory: Memory<'_>) -> io::Result<Registration> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether it takes windows at all.
    fn takes_windows(&self) -> bool {
        false
    }

    /// Whether connections on this route can send from registered GPU memory. Both ends say the same.
    fn reaches_gpu(&self, _route: NicRoute) -> bool {
        true
    }

    /// What `NCCL_NET` calls it.
    fn name(&self) -> String {
        SOCKETS.into()
    }

    /// Names this end of a route.
    fn describe(&self, route: NicRoute) -> String {
        format!("NIC {}", route.nic)
    }

    /// How many rails collectives are spread over.
    fn rails(&self) -> usize {
        RAILS
    }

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
