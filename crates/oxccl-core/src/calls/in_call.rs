//! A rank's state for as long as a call or a group has it.

use std::ops::{Deref, DerefMut};

use parking_lot::MappedMutexGuard;

use crate::Result;
use crate::communicator::Shared;
use crate::communicator::state::CommState;
use crate::observe::{Observer, Seen};

/// Dropping it tells any observer that the calls which it has seen begin have returned.
pub struct InCall<'a>(MappedMutexGuard<'a, CommState>);

impl<'a> InCall<'a> {
    #[inline(always)]
    pub fn lock(shared: &'a Shared) -> Result<Self> {
        shared.lock().map(Self)
    }
}

impl Deref for InCall<'_> {
    type Target = CommState;

    #[inline(always)]
    fn deref(&self) -> &CommState {
        &self.0
    }
}

impl DerefMut for InCall<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut CommState {
        &mut self.0
    }
}

impl Drop for InCall<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let CommState { observer, gpu, .. } = &mut *self.0;
        if let Some(observer) = observer {
            observer.end(gpu.as_ref());
        }
    }
}

/// `calls` should be lazy, so that a call without an observer does nothing for it.
#[inline(never)]
pub fn begin_observed(observer: &mut Observer, shared: &Shared, calls: impl Iterator<Item = Seen> + Clone) {
    if calls.clone().next().is_some() {
        observer.begin(calls, |on_gpu| shared.selector(on_gpu));
    }
}
