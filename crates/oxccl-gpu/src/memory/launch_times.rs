//! The starts and ends that kernels write to the device status while their calls are traced.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::{LAP_BITS, TIMED_LAUNCHES, TIMED_REPLAYS};

/// Launches are numbered from 1, and run in that order. One thread at a time launches, and one collects.
pub struct LaunchTimes<'a> {
    pub(super) counts: &'a Counts,
    /// That of eager launches, and then that of replays.
    pub(super) ring: &'a [AtomicU64],
}

#[derive(Default)]
pub(super) struct Counts {
    /// The number of the next launch; zero while none is timed.
    next: AtomicU64,
    /// That of the first one that has not been collected.
    uncollected: AtomicU64,
    /// How many launches have been captured while they were timed.
    captures: AtomicU64,
    /// How many replays of those have been collected or lost.
    replays: AtomicU64,
}

impl LaunchTimes<'_> {
    /// Has all launches from now on timed.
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
    pub fn mark_launch(&self) -> u16 {
        let number = self.next();
        if number == 0 || number - self.counts.uncollected.load(Acquire) >= TIMED_LAUNCHES as u64 {
            return 0;
        }
        self.counts.next.store(number + 1, Relaxed);
        1 + (number % TIMED_LAUNCHES as u64) as u16
    }

    /// A captured launch's `timing`. They count up from 1, until there are no more.
    pub(crate) fn mark_capture(&self) -> u16 {
        let is_timed = self.next() != 0 && self.captures() < u16::MAX.into();
        if is_timed { self.counts.captures.fetch_add(1, Relaxed) as u16 + 1 } else { 0 }
    }

    /// How many marks have been given out.
    #[inline]
    pub fn captures(&self) -> usize {
        self.counts.captures.load(Relaxed) as usize
    }

    /// Does a kernel's part, for an eager launch that has none.
    pub fn write(&self, timing: u16, is_end: bool, time: u64) {
        self.ring[2 * usize::from(timing - 1) + usize::from(is_end)].store(time, Release);
    }

    /// Gives the number from 1, the mark, and the start and end of each replayed launch that has finished since this was
    /// last asked. The numbers skip those that later ones have overwritten.
    pub fn collect_replays(&self, mut each: impl FnMut(u64, usize, [u64; 2])) {
        let (room, laps) = (TIMED_REPLAYS as u64, 1 << LAP_BITS);
        for _ in 0..room {
            let next = self.counts.replays.load(Relaxed);
            let slot = &self.ring[2 * (TIMED_LAUNCHES + (next % room) as usize)..];
            let (word, start) = (slot[1].load(Acquire), slot[0].load(Relaxed));
            let laps_ahead = word.wrapping_sub(next / room + 1) % laps;
            if laps_ahead == laps - 1 {
                return;
            }
            let number = next + laps_ahead * room + 1;
            self.counts.replays.store(number, Relaxed);
            each(number, usize::from((word / laps) as u16), [start, start + (word >> (LAP_BITS + 16))]);
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replays_keep_their_numbers_when_kernels_overrun_the_ring() {
        let ring = Vec::from_iter((0..2 * (TIMED_LAUNCHES + TIMED_REPLAYS)).map(|_| AtomicU64::new(0)));
        let (counts, room) = (Counts::default(), TIMED_REPLAYS as u64);
        let collect_after = |replays: std::ops::Range<u64>| {
            for index in replays {
                let slot = &ring[2 * (TIMED_LAUNCHES + (index % room) as usize)..];
                slot[0].store(index + 1, Relaxed);
                slot[1].store((5 << 16 | 9) << LAP_BITS | (index / room + 1), Relaxed);
            }
            let mut numbers = Vec::new();
            LaunchTimes { counts: &counts, ring: &ring }.collect_replays(|number, mark, times| {
                assert_eq!((mark, times), (9, [number, number + 5]));
                numbers.push(number);
            });
            numbers
        };
        assert_eq!([collect_after(0..2), collect_after(2..2)], [vec![1, 2], vec![]]);
        assert_eq!(collect_after(2..3 * room + 4), [3 * room + 3, 3 * room + 4]);
    }
}
