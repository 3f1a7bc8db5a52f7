//! The words of the device status through which a host thread holds a stream at barriers, and speaks for it as a kernel
//! would.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use oxccl_plan::{Fingerprint, MAX_RANKS, RankSet};

use crate::layout::{STATUS_BARRIER_OPEN, STATUS_BARRIER_REACHED, STATUS_GAVE_UP, STATUS_WAITS, WAIT_KINDS};
use crate::memory::device_status::DeviceStatus;

/// The kinds of wait, as the kernels number them.
const FOR_ARRIVAL: usize = 0;
const FOR_DATA: usize = WAIT_KINDS - 1;

impl DeviceStatus {
    /// Whether the stream is at the barrier with this number. Barriers are numbered over all calls, and wrap.
    pub fn is_at_barrier(&self, barrier: u32) -> bool {
        self.word(STATUS_BARRIER_REACHED).load(Acquire) as u32 == barrier
    }

    /// Lets the stream through every barrier up to this one.
    pub fn open_barriers(&self, last: u32) {
        self.word(STATUS_BARRIER_OPEN).store(last.into(), Release);
    }

    /// Says that a call ends without its result.
    pub fn give_up(&self) {
        self.word(STATUS_GAVE_UP).store(1, Release);
    }

    /// Says that a call still waits for these ranks.
    pub fn note_wait(&self, number: u64, call: Fingerprint, missing: RankSet) {
        for entry in missing.iter().map(|peer| wait_entry(FOR_DATA, peer)) {
            self.word(entry + 8).store(call.0, Relaxed);
            self.word(entry).store(number, Relaxed);
        }
    }

    /// The number and fingerprint of a collective whose kernel has just said that `peer` has not come to it.
    pub fn kernel_awaiting(&self, peer: usize) -> Option<(u64, Fingerprint)> {
        let [number, call] = [0, 8].map(|field| self.word(wait_entry(FOR_ARRIVAL, peer) + field).load(Relaxed));
        (number != 0).then_some((number, Fingerprint(call)))
    }
}

fn wait_entry(kind: usize, peer: usize) -> usize {
    STATUS_WAITS + 16 * (kind * MAX_RANKS + peer)
}
