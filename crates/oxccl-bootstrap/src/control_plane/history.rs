//! The collectives that a rank has lately started, for its neighbours to compare with theirs.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

/// A sequence of collectives with numbers of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Sequence {
    Host,
    Gpu,
    /// The control plane's own steps.
    Control,
}

impl Sequence {
    pub const ALL: [Self; 3] = [Self::Host, Self::Gpu, Self::Control];
}

/// One writer at a time, which never waits. Numbers are kept plus one, so that zero is none.
pub(crate) struct History {
    latest: AtomicU64,
    ring: Box<[[AtomicU64; 2]]>,
}

impl History {
    /// Keeps `depth` calls, a power of two.
    pub fn new(depth: usize) -> Self {
        Self { latest: AtomicU64::new(0), ring: (0..depth).map(|_| Default::default()).collect() }
    }

    #[inline]
    fn slot(&self, number: u64) -> &[AtomicU64; 2] {
        &self.ring[number as usize & (self.ring.len() - 1)]
    }

    #[inline]
    pub fn record(&self, number: u64, call: u64) {
        let [label, slot] = self.slot(number);
        label.store(0, Relaxed);
        // Release: a reader that meets this call also sees that the old label is gone.
        slot.store(call, Release);
        label.store(number.wrapping_add(1), Release);
        self.latest.store(number.wrapping_add(1), Release);
    }

    pub fn latest(&self) -> Option<u64> {
        self.latest.load(Acquire).checked_sub(1)
    }

    /// The call with this number, unless it is yet to come or long past.
    pub fn call(&self, number: u64) -> Option<u64> {
        let ([label, slot], expected) = (self.slot(number), number.checked_add(1)?);
        (label.load(Acquire) == expected).then(|| slot.load(Acquire)).filter(|_| label.load(Relaxed) == expected)
    }

    /// Up to `count` of the last calls with their numbers, newest first.
    pub fn recent(&self, count: usize) -> Vec<(u64, u64)> {
        let numbers = self.latest().into_iter().flat_map(|latest| (0..=latest).rev()).take(count);
        numbers.filter_map(|number| Some((number, self.call(number)?))).collect()
    }
}
