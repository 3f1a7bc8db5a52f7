//! All-gather and all-to-all on the copy engines of several hosts with equally many ranks.
//!
//! A rail is the ranks with the same local rank on every host, and only they talk across hosts. The engines copy to and
//! from slots in pinned memory, and the host sends those as chunks while the next are filled.

use super::schedule::{Chunk, Schedule, Segment};
use crate::driver::Address;
use crate::layout::SHARE_ALIGNMENT;

/// Two alternating sets of slots for each direction, with a slot for every other host.
pub const COPY_SLOTS_BYTES: usize = 16 << 20;
/// More would leave the slots too small.
pub const MAX_COPY_HOSTS: usize = 64;

/// A rank's place among the hosts, and its slots.
pub struct Rails {
    /// The ranks of each other host, by local rank.
    others: Vec<Vec<usize>>,
    own: Vec<usize>,
    own_host: usize,
    /// The first slot, as the GPU names it.
    start: Address,
    slot_bytes: usize,
}

#[derive(Clone, Copy)]
enum Direction {
    Out,
    In,
}

impl Rails {
    pub(super) fn new(mut hosts: Vec<Vec<usize>>, own_host: usize, start: Address) -> Self {
        let own = hosts.remove(own_host);
        let slot_bytes = COPY_SLOTS_BYTES / 4 / hosts.len() / SHARE_ALIGNMENT * SHARE_ALIGNMENT;
        Self { others: hosts, own, own_host, start, slot_bytes }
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
        schedule.barrier();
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
        schedule.barrier();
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

    /// Adds the barrier of a round, with `bytes` for each host from the slot that `source` gives for it.
    fn post(&self, schedule: &mut Schedule, round: usize, bytes: usize, source: impl Fn(usize) -> usize) {
        schedule.barrier();
        // A host has no slot for itself, so those before this one have this one's a place earlier.
        let slot_there = |host| self.offset(Direction::In, round, self.own_host - usize::from(host < self.own_host));
        let offsets =
            (0..self.others.len()).map(|host| [self.offset(Direction::Out, round, source(host)), slot_there(host)]);
        if bytes > 0 {
            schedule.chunks.push(Chunk { barrier: schedule.barriers(), bytes, offsets: offsets.collect() });
        }
    }

    fn slot(&self, direction: Direction, round: usize, index: usize) -> Address {
        self.start + self.offset(direction, round, index) as u64
    }

    fn offset(&self, direction: Direction, round: usize, index: usize) -> usize {
        (2 * direction as usize + round % 2) * (COPY_SLOTS_BYTES / 4) + index * self.slot_bytes
    }
}
