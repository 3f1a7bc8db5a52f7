//! Keeps puts that are in peers' streams and graphs out of the windows that this rank has given up.
//!
//! Those run whether or not their process does, so the rank writes to the peers' heaps itself.

use std::time::{Duration, Instant};

use crate::driver::owned::OwnStream;
use crate::driver::{Address, Result};
use crate::launch::Engine;
use crate::launch::drain::poll;
use crate::layout::{CONTROL_PUT_TARGET, CONTROL_REFUSALS, REFUSAL_BYTES};

/// A put waits for nothing, so one that is still writing by then is on a GPU that has hung.
const PATIENCE: Duration = Duration::from_secs(5);
/// The kernels of a dead process end with it.
const PATIENCE_WITH_THE_DEAD: Duration = Duration::from_millis(100);

/// A rank's row at [`CONTROL_REFUSALS`].
#[derive(Clone, Copy)]
pub struct Refusals([u64; REFUSAL_BYTES / 8]);

impl Refusals {
    /// Of a rank that takes all puts.
    pub const NONE: Self = Self([0; REFUSAL_BYTES / 8]);
    /// Of one that has left.
    pub const ALL: Self = Self([u64::MAX; REFUSAL_BYTES / 8]);

    /// Refuses puts into the window in a slot, or takes them again. Says whether that is a change.
    pub fn set(&mut self, slot: usize, refuses: bool) -> bool {
        let changes = self.has(slot) != refuses;
        self.0[1 + slot / 64] ^= u64::from(changes) << (slot % 64);
        changes
    }

    fn has(&self, slot: usize) -> bool {
        self.0[1 + slot / 64] >> (slot % 64) & 1 == 1
    }
}

impl Engine {
    /// Tells `peer`'s kernels, and returns once none is writing where it is refused. The heaps must not be suspended.
    pub fn refuse_puts(&self, refusals: &Refusals, peer: usize, is_dead: impl Fn() -> bool) -> Result<()> {
        let (heap, rank) = (self.resources.heaps.lock().of(peer), self.geometry.0.rank as usize);
        let (past_kernels, started) = (OwnStream::past_kernels(&self.device), Instant::now());
        let stream = past_kernels.as_ref().unwrap_or(&self.stream);
        let row = heap + (CONTROL_REFUSALS + rank * REFUSAL_BYTES) as u64;
        // SAFETY: both have a row's bytes.
        unsafe { stream.copy(row, refusals.0.as_ptr() as Address, REFUSAL_BYTES) }?;
        let has_let_go = || {
            let mut target = 0usize;
            // SAFETY: both are a word.
            unsafe { stream.copy(&raw mut target as Address, heap + CONTROL_PUT_TARGET as u64, 8) }?;
            let is_writing = target >> 16 == rank + 1 && refusals.has(target & 0xffff);
            Ok(!is_writing || is_dead() && started.elapsed() > PATIENCE_WITH_THE_DEAD)
        };
        poll(Some(started + PATIENCE), has_let_go).map(drop)
    }
}
