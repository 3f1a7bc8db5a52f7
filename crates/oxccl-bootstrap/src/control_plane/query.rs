//! Who has reached one collective, and with which call. Ranks merge what they hear and pass it on until all agree.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::history::Sequence;

/// Further calls count as unknown, so that ranks that all differ need no more room than ranks that agree.
const MAX_SIDES: usize = 8;
/// The call of a rank that has been there, but no longer knows with what.
pub(crate) const UNKNOWN: u64 = 0;

/// What the ranks that answered were doing in one collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arrivals {
    /// The ranks that have not reached it, or are stopped.
    pub missing: Vec<usize>,
    /// Ranks and their calls, where those are known.
    pub calls: Vec<(usize, u64)>,
    /// Whether this rank was the first to ask, and so should speak for all.
    pub is_speaker: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Query {
    pub sequence: Sequence,
    pub number: u64,
    /// The lowest of the ranks that asked before they had heard of it.
    speaker: usize,
    /// For each call, a bit for each rank.
    sides: BTreeMap<u64, Vec<u8>>,
}

impl Query {
    pub fn new(sequence: Sequence, number: u64, speaker: usize) -> Self {
        Self { sequence, number, speaker, sides: BTreeMap::new() }
    }

    pub fn is_well_formed(&self, size: usize) -> bool {
        self.sides.len() <= MAX_SIDES && self.sides.values().all(|bits| bits.len() <= size.div_ceil(8))
    }

    fn has(bits: &[u8], rank: usize) -> bool {
        bits.get(rank / 8).is_some_and(|byte| byte >> (rank % 8) & 1 == 1)
    }

    fn counts(&self, rank: usize) -> bool {
        self.sides.values().any(|bits| Self::has(bits, rank))
    }

    pub fn add(&mut self, rank: usize, call: u64) {
        if !self.counts(rank) {
            let mut bits = vec![0; rank / 8 + 1];
            bits[rank / 8] = 1 << (rank % 8);
            self.join(call, &bits);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.speaker = self.speaker.min(other.speaker);
        other.sides.iter().for_each(|(&call, bits)| self.join(call, bits));
    }

    fn join(&mut self, call: u64, bits: &[u8]) {
        let side = self.sides.entry(call).or_default();
        side.resize(side.len().max(bits.len()), 0);
        side.iter_mut().zip(bits).for_each(|(ours, theirs)| *ours |= theirs);
        if self.sides.len() > MAX_SIDES
            && let Some((_, bits)) = self.sides.pop_last()
        {
            self.join(UNKNOWN, &bits);
        }
    }

    pub fn arrivals(&self, rank: usize, size: usize) -> Arrivals {
        let known = self.sides.iter().filter(|&(&call, _)| call != UNKNOWN);
        let calls = known
            .flat_map(|(&call, bits)| (0..size).filter(|&rank| Self::has(bits, rank)).map(move |rank| (rank, call)));
        let missing = (0..size).filter(|&rank| !self.counts(rank)).collect();
        Arrivals { missing, calls: calls.collect(), is_speaker: self.speaker == rank }
    }
}
