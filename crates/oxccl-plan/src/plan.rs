//! The decisions that every rank takes alike for one call.

use std::fmt;

use crate::{Combine, RankSet, Route};

/// How segments travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Senders give whole segments straight to receivers.
    OneShot,
    /// Each owner collects one slice from the senders, combines it, and gives the result to the receivers.
    /// Only for routes that [have one result](Route::has_one_result).
    TwoShot,
}

/// How a receiver learns that data has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// A flag travels with every few bytes, so no fence is needed. GPUs only.
    Packets,
    /// Chunks pass through a staging area, each followed by a signal.
    Staged,
}

/// What to run for one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Who gives what to whom.
    pub route: Route,
    /// The algorithm, unless the call goes zero-copy.
    pub algorithm: Algorithm,
    /// The protocol, unless the call goes zero-copy.
    pub protocol: Protocol,
    /// Whether ranks read and write one another's buffers if their first exchange shows that all are in windows
    /// or registered. That is two-shot for a route with one result, and one-shot for the rest.
    pub zero_copy: bool,
    /// The ranks that own a slice in two-shot; the owner at position `i` takes slice `i`.
    pub owners: RankSet,
    /// Independent lanes, each with a share of every segment. On a GPU, a channel is a block.
    pub channels: usize,
}

impl Plan {
    /// The segments, or the part of one, that staging moves from one rank to another.
    pub fn segments_sent(&self, from: usize, to: usize) -> f64 {
        let Route { senders, receivers, combine, .. } = self.route;
        let has = |first: RankSet, second: RankSet| f64::from(u8::from(first.contains(from) && second.contains(to)));
        match self.algorithm {
            Algorithm::OneShot => has(senders, receivers),
            // A broadcast's root has its result already.
            Algorithm::TwoShot => {
                let receivers = if combine == Combine::Reduce { receivers } else { RankSet(receivers.0 & !senders.0) };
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
            Self::Packets => "packets",
            Self::Staged => "staged",
        })
    }
}
