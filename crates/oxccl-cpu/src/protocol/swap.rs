//! Two ranks, two slots: on every step each rank gives away the slot that it holds, and waits for the other.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Word, stamp};

/// The number of steps that a rank has posted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn(pub u64);

impl Turn {
    /// Which of a pair's slots `rank` holds, once this step has arrived in it.
    #[inline]
    pub fn slot(self, rank: usize, peer: usize) -> usize {
        (self.0 as usize ^ usize::from(rank > peer)) & 1
    }

    /// Which of a rank's two shared slots all peers may read from this step's arrival until they post the next. Its
    /// owner meanwhile fills the other for that next step.
    #[inline]
    pub fn shared_slot(self) -> usize {
        self.0 as usize & 1
    }

    #[inline]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// Gives the slot that is held to the peer, as the next step.
    #[inline]
    pub fn hand_over(self, flag: &impl Word) {
        flag.store(stamp(self.next().0), Release);
    }

    /// Whether the peer has handed this step's slot over.
    #[inline]
    pub fn has_arrived(self, flag: &impl Word) -> bool {
        flag.load(Acquire) == stamp(self.0)
    }
}
