//! How bytes cross between hosts: one small interface, with a transport behind it.

mod crew;
mod tcp;

use std::io;
use std::net::TcpStream;
use std::os::fd::BorrowedFd;

pub use crew::Crew;
use rustix::event::PollFlags;
pub use tcp::{Tcp, over_unix_socket};

/// What a message is, as both of its ends must know beforehand.
pub type Tag = [u64; 2];

/// A run of bytes in this process, or in GPU memory that the transport has [adopted](Transport::adopt).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
}

/// A wire's signals: counts that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signals {
    /// Puts whose memory is free again. Their messages arrive even if this rank now leaves.
    pub sent: u64,
    /// Expected messages that are complete in memory, and visible to the GPU if they are in its memory.
    pub received: u64,
    /// Changes whenever any byte moves, so that a long message is not taken for a wait.
    pub activity: u64,
}

/// Why a wire can do no more.
#[derive(Debug, thiserror::Error)]
pub enum WireError {
    /// The next message is not the expected one. None of it was written.
    #[allow(missing_docs)]
    #[error("an unexpected message of {bytes} bytes came")]
    Unexpected { tag: Tag, bytes: u64 },
    /// The peer's end is gone, and a put or an expected message is left unfinished.
    #[error("the peer hung up")]
    Closed,
    /// Anything else.
    #[error(transparent)]
    Broken(io::Error),
}

/// Messages in order, in both directions, between two ranks. One thread uses a wire at a time, and it never blocks.
///
/// The receiver says where each message goes, so no address or length from the peer is ever believed. A put of up to
/// [`EAGER_BYTES`] completes without the peer's help, unless many are unread. Dropping a wire ends its use of all
/// memory.
pub trait Wire: Send {
    /// Queues a message made of `spans`.
    ///
    /// # Safety
    /// The spans must stay readable until [`Signals::sent`] counts this put, or the wire is dropped.
    unsafe fn put(&mut self, tag: Tag, spans: &[Span]);

    /// Queues room for a message, which must have this tag and as many bytes as `spans`, however its sender cut them.
    ///
    /// # Safety
    /// The spans must stay writable, and otherwise unused, until [`Signals::received`] counts this message, or the wire
    /// is dropped.
    unsafe fn expect(&mut self, tag: Tag, spans: &[Span]);

    /// Moves what can be moved now. Messages that were complete before an error are counted by an `Ok` before it.
    fn poll(&mut self) -> Result<Signals, WireError>;

    /// What to sleep on until another [`poll`](Self::poll) is of use. The caller polls once more before it sleeps.
    fn alarm(&mut self) -> (BorrowedFd<'_>, PollFlags);
}

/// The largest put that needs no help from its receiver.
pub const EAGER_BYTES: usize = 8192;

/// Memory that stays in place for as long as a transport is used.
#[derive(Debug)]
pub enum Lasting<'a> {
    /// On the host.
    Host(Span),
    /// On a GPU, with a dma-buf that starts at its first byte.
    Gpu(Span, BorrowedFd<'a>),
}

/// One rank's way of making wires.
pub trait Transport: Send + Sync {
    /// For the log: "TCP", or the devices in use.
    fn describe(&self) -> String;

    /// Makes a wire over a new connection on which both ranks have proved themselves. The peer is in the same call with
    /// the same `rail`, which spreads wires over NICs. It may wait for the peer, so it runs off the caller's thread.
    fn open(&self, stream: TcpStream, rail: usize) -> io::Result<Box<dyn Wire>>;

    /// Prepares memory for wires until the result is dropped. Other host memory works too, at a cost for each message.
    /// An error for GPU memory says why wires cannot reach it.
    fn adopt(&self, memory: Lasting<'_>) -> io::Result<Box<dyn Send + Sync>>;

    /// Whether it is worth offering it GPU memory.
    fn may_reach_gpus(&self) -> bool {
        true
    }

    /// Whether the thread that polls a wire copies its bytes, so that a [`Crew`] is of use.
    fn copies_in_polls(&self) -> bool {
        false
    }

    /// The line rate of its RDMA port in gigabits a second, for the cost model. Sockets have none.
    fn rdma_gigabits(&self) -> Option<f64> {
        None
    }
}
