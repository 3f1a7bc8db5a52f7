//! The starts and ends that kernels write to the device status while their calls are traced.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::TIMED_LAUNCHES;

/// Launches are numbered from 1, and run in that order. One thread at a time launches, and one collects.
pub struct LaunchTimes<'a> {
    pub(super) counts: &'a Counts,
    pub(super) ring: &'a [AtomicU64],
}

#[derive(Default)]
pub(super) struct Counts {
    /// The number of the next launch; zero while none is timed.
    next: AtomicU64,
    /// That of the first one that has not been collected.
    uncollected: AtomicU64,
}

impl LaunchTimes<'_> {
    /// Has all eager launches from now on timed.
    pub fn switch_on(&self) {
        self.counts.uncollected.store(1, Relaxed);
        self.counts.next.store(1, Relaxed);
    }

    /// The number that the next timed launch will have.
    #[inline]
    pub fn next(&self) -> u64 {
        self.counts.next.load(Relaxed)
    }

    /// Whether to collect now, so that the ring keeps room.
    #[inline]
    pub fn is_filling(&self) -> bool {
        self.next() - self.counts.uncollected.load(Relaxed) >= TIMED_LAUNCHES as u64 / 4
    }

    /// An eager launch's `timing`. It is not timed if the ring is full.
    #[inline]
    pub(crate) fn mark_launch(&self) -> u16 {
        let number = self.next();
        if number == 0 || number - self.counts.uncollected.load(Acquire) >= TIMED_LAUNCHES as u64 {
            return 0;
        }
        self.counts.next.store(number + 1, Relaxed);
        1 + (number % TIMED_LAUNCHES as u64) as u16
    }

    /// Gives the number, start and end of each launch below `limit` that has finished since this was last asked, and then
    /// of one that is running, whose end is zero. Times are nanoseconds on the GPU's clock.
    pub fn collect(&self, limit: u64, mut each: impl FnMut(u64, [u64; 2])) {
        for number in self.counts.uncollected.load(Relaxed)..limit {
            let slot = &self.ring[2 * (number as usize % TIMED_LAUNCHES)..][..2];
            let (end, start) = (slot[1].load(Acquire), slot[0].load(Relaxed));
            if start != 0 || end != 0 {
                each(number, [if start == 0 { end } else { start }, end]);
            }
            if end == 0 {
                return;
            }
            slot.iter().for_each(|word| word.store(0, Relaxed));
            self.counts.uncollected.store(number + 1, Release);
        }
    }
}
