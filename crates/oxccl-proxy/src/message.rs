//! Requests, and the kinds of message that proxies make of them beside plain puts.

use oxccl_transport::Span;

use crate::descriptor::Descriptor;

/// A put, after which `value` is added to the word at `signal`, which only the peer's proxy writes.
pub const PUT_ADD: u64 = 2;
/// Adds `value` to the word at `signal`, which is a user's and so must be read first. It has no data.
pub const ADD_IN_PLACE: u64 = 3;
/// The last put of the answer to the oldest get. It and the two above are those that a transport knows as
/// [`Header::PUT_AND_TELL`](oxccl_transport::Header::PUT_AND_TELL).
pub const REPLY: u64 = 4;
/// Writes the low `signal` bytes of `value` to `place`. An aligned word arrives whole. It has no data.
pub const PUT_VALUE: u64 = 5;
/// Asks for `value` bytes at `place` to be put to the place `signal`. It has no data.
pub const GET: u64 = 6;

/// The most gets that may await their answers on a connection.
pub const MOST_GETS: usize = 4096;

/// A put from host memory.
#[derive(Clone, Copy, Debug)]
pub struct Put {
    /// Any rank.
    pub peer: usize,
    /// Any number.
    pub rail: usize,
    /// It may be empty.
    pub source: Span,
    /// The place that it goes to.
    pub remote: u64,
    /// The place of an aligned word, and the value to store there after the data.
    pub signal: Option<(u64, u64)>,
}

/// Names a put that a host thread has made.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(pub(crate) usize, pub(crate) u64);

/// Who learns that a job is done.
#[derive(Clone, Copy)]
pub enum Origin {
    /// The queue with this number, in which it has this ticket.
    Queue(usize, u64),
    /// A host thread, through the peer state with this index.
    Host(usize),
    /// Nobody: it answers a get.
    Peer,
}

/// A request, and how many of its bytes have been cut into messages.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub request: Descriptor,
    pub origin: Origin,
    pub moved: u64,
}

impl Outgoing {
    pub fn new(request: Descriptor, origin: Origin) -> Self {
        Self { request, origin, moved: 0 }
    }
}
