//! What an engine is asked to run.

use oxccl_plan::{Call, Fingerprint, Plan};

/// One of the caller's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// Its first byte; may be null where it is unused or empty.
    pub address: *mut u8,
    /// The slot of a window that holds all of it, and its offset there.
    pub window: Option<(usize, usize)>,
}

/// One rank's part in a collective.
#[derive(Clone, Copy, Debug)]
pub struct Collective {
    /// What all ranks must agree on.
    pub call: Call,
    /// What they compare: the call's own, or that of a group which the call opens.
    pub fingerprint: Fingerprint,
    /// The plan for `call`.
    pub plan: Plan,
    /// What this rank gives.
    pub input: Buffer,
    /// What this rank gets.
    pub output: Buffer,
    /// This rank's scalar for [`oxccl_plan::Op::ScaledSum`]: an element's bits, in the low bytes.
    pub scale: u64,
}

/// A send or a receive.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// A send or a receive, whose root is the peer.
    pub call: Call,
    /// What is sent, or where it is received.
    pub buffer: Buffer,
}

/// What came of one attempt to advance some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Nothing can happen until a peer acts.
    Blocked,
    Moved,
    Done,
}

/// A run of bytes in this process.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub start: *const u8,
    pub bytes: usize,
}

impl Span {
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        let (this, that) = (self.start.addr(), other.start.addr());
        this.max(that) < (this + self.bytes).min(that + other.bytes)
    }
}

impl Collective {
    #[inline]
    pub(crate) fn input_span(&self, rank: usize) -> Span {
        let plan = &self.plan;
        Span { start: self.input.address, bytes: plan.input_segments(rank) * plan.segment_bytes }
    }

    #[inline]
    pub(crate) fn output_span(&self, rank: usize) -> Span {
        let plan = &self.plan;
        Span { start: self.output.address, bytes: plan.output_segments(rank) * plan.segment_bytes }
    }

    /// Byte `offset` of the segment that this rank gives to `receiver`.
    #[inline]
    pub(crate) fn input_for(&self, receiver: usize, offset: usize) -> *const u8 {
        self.input.address.wrapping_add(receiver * self.plan.input_stride() + offset)
    }

    /// Byte `offset` of the segment that this rank gets from `sender`.
    #[inline]
    pub(crate) fn output_from(&self, sender: usize, offset: usize) -> *mut u8 {
        self.output.address.wrapping_add(sender * self.plan.output_stride() + offset)
    }
}

impl Transfer {
    #[inline]
    pub(crate) fn is_send(&self) -> bool {
        self.call.collective == oxccl_plan::Collective::Send
    }

    #[inline]
    pub(crate) fn peer(&self) -> usize {
        self.call.root
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        Span { start: self.buffer.address, bytes: self.call.segment_bytes() }
    }
}
