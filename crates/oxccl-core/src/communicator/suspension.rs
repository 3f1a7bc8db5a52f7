//! Giving a communicator's device memory back for a while.

use crate::{Communicator, Error, Result};

/// The device memory that a rank holds for a communicator, in bytes. All are zero on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// What `Communicator::suspend` gives back.
    pub suspendable: usize,
    /// What stays.
    pub persistent: usize,
    /// Whether the communicator is suspended now.
    pub is_suspended: bool,
}

impl Communicator {
    /// With all ranks: completes the calls so far and frees the staging memory on the GPU.
    pub fn suspend(&self) -> Result<()> {
        self.synchronize()?;
        let mut state = self.0.lock()?;
        let state = &mut *state;
        let mut suspend = || {
            state.barrier("suspend")?;
            state.gpu.as_mut().map_or(Ok(()), |gpu| gpu.engine.suspend())?;
            state.gpu.as_ref().and_then(|gpu| Some(gpu.copy_engines.as_ref()?.suspend(&gpu.engine))).transpose()?;
            // Memory is free once the last rank has unmapped it.
            state.local.of_gpus().barrier("finish suspending")
        };
        suspend().map_err(|failure| self.0.health.fail_here(failure))?;
        state.is_suspended = true;
        Ok(())
    }

    /// With all ranks: undoes [`Self::suspend`], at the same addresses.
    pub fn resume(&self) -> Result<()> {
        let mut state = self.0.lock_even_if_failed()?;
        let state = &mut *state;
        if !state.is_suspended {
            return Err(Error::usage("resume: the communicator is not suspended"));
        }
        let resumed = state.gpu.as_mut().map_or(Ok(()), |gpu| gpu.engine.resume(state.local.of_gpus()));
        let resumed = resumed.and_then(|()| {
            state
                .gpu
                .as_ref()
                .and_then(|gpu| Some(gpu.copy_engines.as_ref()?.resume(&gpu.engine, &state.local)))
                .unwrap_or(Ok(()))
        });
        resumed.and_then(|()| state.local.barrier("resume")).map_err(|failure| self.0.health.fail_here(failure))?;
        state.is_suspended = false;
        state.tell_refusals();
        state.local.barrier("finish resuming").map_err(|failure| self.0.health.fail_here(failure))
    }

    /// The device memory that this rank holds, apart from windows.
    pub fn memory_use(&self) -> Result<MemoryUse> {
        let state = self.0.lock_even_if_failed()?;
        let [suspendable, persistent] = state.gpu.as_ref().map_or([0; 2], |gpu| gpu.engine.device_bytes());
        Ok(MemoryUse { suspendable, persistent, is_suspended: state.is_suspended })
    }
}
