//! All-gather and all-to-all on the copy engines of several hosts with equally many ranks.
//!
//! A rail is the ranks with the same local rank on every host, and only they talk across hosts. The engines copy to and
//! from slots in pinned memory, and the host sends those as parcels while the next are filled.

use std::ops::Range;
use std::sync::Arc;

use super::schedule::{Schedule, Segment};
use crate::driver::{Address, Device, Result};
use crate::layout::SHARE_ALIGNMENT;
use crate::memory::pinned::PinnedPages;

/// Two alternating sets of slots for each direction, with a slot for every other host.
const FAR_BYTES: usize = 16 << 20;
/// More would leave the slots too small.
pub const MAX_COPY_HOSTS: usize = 64;

/// A rank's place among the hosts, and its slots.
pub struct Rails {
    /// The ranks of each other host, by local rank.
    others: Vec<Vec<usize>>,
    own: Vec<usize>,
    pages: PinnedPages,
    slot_bytes: usize,
}

/// What the host starts to send and receive at a gate. The next gate stays shut until that is done.
pub struct Parcel {
    /// The gate, counted from one within its call.
    pub gate: u32,
    /// For each other host in order: the host memory to send to the rail's rank there, and to receive into.
    pub ranges: Vec<[Range<usize>; 2]>,
}

#[derive(Clone, Copy)]
enum Direction {
    Out,
    In,
}

impl Rails {
    pub(super) fn new(device: &Arc<dyn Device>, mut hosts: Vec<Vec<usize>>, own_host: usize) -> Result<Self> {
        let own = hosts.remove(own_host);
        let slot_bytes = FAR_BYTES / 4 / hosts.len() / SHARE_ALIGNMENT * SHARE_ALIGNMENT;
        Ok(Self { others: hosts, own, pages: PinnedPages::take(device, FAR_BYTES)?, slot_bytes })
    }

    /// Rails gather their segments in their outputs, and then each rank fetches the other rails' from its own host.
    pub fn all_gather(&self, mut schedule: Schedule, input: Address, outputs: &[Address]) -> Schedule {
        let (local_rank, bytes, chunk) = (schedule.local_rank(), schedule.call.segment_bytes(), self.slot_bytes);
        let segment = |at_local_rank: usize, sender: usize| Segment {
            address: outputs[at_local_rank] + (sender * bytes) as u64,
            bytes,
        };
        schedule.copy(input, segment(local_rank, self.own[local_rank]));
        for round in 0..=bytes.div_ceil(chunk) {
            let piece = Segment { address: input, bytes }.part(round, chunk);
            schedule.cross_bus(piece.address, Segment { address: self.slot(Direction::Out, round, 0), ..piece });
            self.post(&mut schedule, round, piece.bytes, |_| 0);
            for (host, ranks) in self.others.iter().enumerate().filter(|_| round > 0) {
                let piece = segment(local_rank, ranks[local_rank]).part(round - 1, chunk);
                schedule.cross_bus(self.slot(Direction::In, round - 1, host), piece);
            }
        }
        schedule.gate();
        for peer in schedule.peers() {
            for sender in self.others.iter().chain([&self.own]).map(|ranks| ranks[peer]) {
                schedule.copy(segment(peer, sender).address, segment(local_rank, sender));
            }
        }
        schedule.closed()
    }

    /// Each rank collects from all inputs on its host what they have for its rail, so that two hosts exchange one
    /// message for each local rank, and not for each pair of ranks.
    pub fn all_to_all(&self, mut schedule: Schedule, inputs: &[Address], output: Address) -> Schedule {
        let (local_rank, local_ranks, bytes) = (schedule.local_rank(), self.own.len(), schedule.call.segment_bytes());
        let chunk = self.slot_bytes / local_ranks / SHARE_ALIGNMENT * SHARE_ALIGNMENT;
        let segment = |buffer: Address, rank: usize| Segment { address: buffer + (rank * bytes) as u64, bytes };
        let pairs = || (0..self.others.len()).flat_map(|host| (0..local_ranks).map(move |sender| (host, sender)));
        schedule.gate();
        for round in 0..=bytes.div_ceil(chunk) {
            for (host, sender) in pairs() {
                let piece = segment(inputs[sender], self.others[host][local_rank]).part(round, chunk);
                let address = self.slot(Direction::Out, round, host) + (sender * piece.bytes) as u64;
                schedule.cross_bus(piece.address, Segment { address, ..piece });
            }
            self.post(&mut schedule, round, local_ranks * segment(0, 0).part(round, chunk).bytes, |host| host);
            if round == 0 {
                for sender in schedule.peers().chain([local_rank]) {
                    schedule
                        .copy(segment(inputs[sender], self.own[local_rank]).address, segment(output, self.own[sender]));
                }
                continue;
            }
            for (host, sender) in pairs() {
                let piece = segment(output, self.others[host][sender]).part(round - 1, chunk);
                schedule.cross_bus(self.slot(Direction::In, round - 1, host) + (sender * piece.bytes) as u64, piece);
            }
        }
        schedule.closed()
    }

    /// Adds the gate of a round, with `bytes` for each host from the slot that `source` gives for it.
    fn post(&self, schedule: &mut Schedule, round: usize, bytes: usize, source: impl Fn(usize) -> usize) {
        schedule.gate();
        let range = |direction, index| {
            let start = self.pages.words().as_ptr().addr() + self.offset(direction, round, index);
            start..start + bytes
        };
        if bytes > 0 {
            let ranges =
                (0..self.others.len()).map(|host| [range(Direction::Out, source(host)), range(Direction::In, host)]);
            schedule.parcels.push(Parcel { gate: schedule.gates(), ranges: ranges.collect() });
        }
    }

    fn slot(&self, direction: Direction, round: usize, index: usize) -> Address {
        self.pages.address() + self.offset(direction, round, index) as u64
    }

    fn offset(&self, direction: Direction, round: usize, index: usize) -> usize {
        (2 * direction as usize + round % 2) * (FAR_BYTES / 4) + index * self.slot_bytes
    }
}
