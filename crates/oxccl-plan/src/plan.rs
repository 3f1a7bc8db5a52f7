//! The decisions that every rank takes alike for one call.

use std::fmt;

use crate::{Call, RankSet, Shape};

/// How segments travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Senders give whole segments straight to receivers.
    OneShot,
    /// Each owner collects one slice from the senders, combines it, and gives the result to the receivers.
    /// Only for collectives that [have one result](Shape::has_one_result).
    TwoShot,
}

/// How a receiver learns that data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// A flag travels with every few bytes, so no fence is needed. GPUs only.
    Ll,
    /// Chunks pass through a staging area, each followed by a signal.
    Staged,
}

/// What to run for one call on one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Who gives what to whom.
    pub shape: Shape,
    /// The ranks whose input is read: all, or the root.
    pub senders: RankSet,
    /// The ranks whose output is written: all, or the root.
    pub receivers: RankSet,
    /// Bytes in one segment.
    pub segment_bytes: usize,
    /// The algorithm, unless the call goes zero-copy.
    pub algorithm: Algorithm,
    /// The protocol, unless the call goes zero-copy.
    pub protocol: Protocol,
    /// Whether ranks read and write one another's buffers if their first exchange shows that all are in windows
    /// or registered. That is two-shot for a shape with one result, and one-shot for the rest.
    pub zero_copy: bool,
    /// The ranks that own a slice in two-shot; the owner at position `i` takes slice `i`.
    pub owners: RankSet,
    /// Independent lanes, each with a share of every segment. On a GPU, a channel is a block.
    pub channels: usize,
}

impl Plan {
    /// The plainest plan among `ranks` ranks: staged one-shot on one channel.
    #[inline(always)]
    pub fn of(call: &Call, ranks: usize) -> Self {
        let (shape, all) = (Shape::of(call.collective), RankSet::all(ranks));
        let takers = |only_root| if only_root { RankSet::only(call.root) } else { all };
        Self {
            shape,
            senders: takers(shape.only_root_sends),
            receivers: takers(shape.only_root_receives),
            segment_bytes: call.segment_bytes(),
            algorithm: Algorithm::OneShot,
            protocol: Protocol::Staged,
            zero_copy: false,
            owners: all,
            channels: 1,
        }
    }

    /// Segments in the input of `rank`; none where it is unused.
    #[inline]
    pub fn input_segments(&self, rank: usize) -> usize {
        usize::from(self.senders.contains(rank)) * if self.shape.split_input { self.receivers.len() } else { 1 }
    }

    /// Segments in the output of `rank`; none where it is unused.
    #[inline]
    pub fn output_segments(&self, rank: usize) -> usize {
        usize::from(self.receivers.contains(rank)) * if self.shape.split_output { self.senders.len() } else { 1 }
    }

    /// Bytes from one receiver's segment to the next in an input: rank `r`'s starts at `r * input_stride()`.
    #[inline]
    pub fn input_stride(&self) -> usize {
        if self.shape.split_input { self.segment_bytes } else { 0 }
    }

    /// Bytes from one sender's segment to the next in an output: rank `r`'s starts at `r * output_stride()`.
    #[inline]
    pub fn output_stride(&self) -> usize {
        if self.shape.split_output { self.segment_bytes } else { 0 }
    }

    /// The segments, or the part of one, that staging moves from one rank to another.
    pub fn segments_sent(&self, from: usize, to: usize) -> f64 {
        let Self { senders, receivers, shape, .. } = *self;
        let has = |first: RankSet, second: RankSet| f64::from(u8::from(first.contains(from) && second.contains(to)));
        match self.algorithm {
            Algorithm::OneShot => has(senders, receivers),
            // A broadcast's root has its result already.
            Algorithm::TwoShot => {
                let receivers = if shape.reduces { receivers } else { RankSet(receivers.0 & !senders.0) };
                (has(senders, self.owners) + has(self.owners, receivers)) / self.owners.len() as f64
            }
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::OneShot => "one-shot",
            Self::TwoShot => "two-shot",
        })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ll => "packets",
            Self::Staged => "staged",
        })
    }
}
