//! The cheapest clock that all of a host's threads share.

use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};

pub fn nanoseconds(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Counts ticks of a length that [`Self::reading`] reveals.
#[derive(Clone, Copy)]
pub struct Clock {
    reads_counter: bool,
}

impl Clock {
    pub fn new() -> Self {
        // Linux offers the processor's counter only while it sees all cores agree on it. A guest may prefer another.
        static IS_SOUND: LazyLock<bool> = LazyLock::new(|| {
            std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/available_clocksource")
                .is_ok_and(|sources| sources.split_whitespace().any(|source| source == "tsc"))
        });
        Self { reads_counter: *IS_SOUND }
    }

    #[inline(always)]
    pub fn ticks(self) -> u64 {
        match self.reads_counter {
            // SAFETY: every such processor has the instruction.
            #[cfg(target_arch = "x86_64")]
            true => unsafe { std::arch::x86_64::_rdtsc() },
            _ => nanoseconds(ClockId::Monotonic),
        }
    }

    /// The ticks and the monotonic clock's nanoseconds at one moment, from the quickest of a few tries.
    pub fn reading(self) -> [u64; 2] {
        let attempt = |_| {
            let (before, now, after) = (self.ticks(), nanoseconds(ClockId::Monotonic), self.ticks());
            (after.wrapping_sub(before), [before.midpoint(after), now])
        };
        (0..3).map(attempt).min().expect("there are tries").1
    }
}
