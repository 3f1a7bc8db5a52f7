//! Waits on the host for eager calls, by the count of finished blocks that their kernels keep.
//!
//! They poll, since a stream that waited would hold up others that share its queue.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use crate::driver::owned::OwnStream;
use crate::driver::{Address, Device, Result, unless_exiting, watch_for_exit};
use crate::launch::{Engine, Resources};
use crate::layout::STATE_FINISHED_BLOCKS;

const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// Asks ever less often until `is_done` says so, which gives true, or until `deadline`.
pub fn poll(deadline: Option<Instant>, mut is_done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let started = Instant::now();
    while !is_done()? {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Ok(false);
        }
        std::thread::sleep((started.elapsed() / 8).min(LONGEST_PAUSE));
    }
    Ok(true)
}

/// The eager calls up to some moment.
pub(super) struct EagerCalls {
    pub finished_blocks: Address,
    pub launched_blocks: u32,
    /// They hold the count.
    pub _resources: Arc<Resources>,
}

impl EagerCalls {
    pub fn have_finished(&self, stream: &OwnStream) -> Result<bool> {
        let mut finished = 0u32;
        // SAFETY: both are four valid bytes. A copy to the host needs no free multiprocessor.
        unsafe { stream.copy(&raw mut finished as Address, self.finished_blocks, 4) }?;
        Ok(finished.wrapping_sub(self.launched_blocks) as i32 >= 0)
    }
}

impl Engine {
    /// How many blocks the eager calls so far have, modulo 2^32. One on the copy engines counts as one block.
    pub fn launched_blocks(&self) -> u32 {
        self.order.launched_blocks()
    }

    /// Waits until every eager call so far has finished, and says so; or until `deadline`.
    pub fn drain(&self, deadline: Option<Instant>) -> Result<bool> {
        let calls = self.eager_calls();
        let past_kernels = self.past_kernels.get_or_init(|| OwnStream::past_kernels(&self.device));
        poll(deadline, || calls.have_finished(past_kernels.as_ref().unwrap_or(&self.stream)))
    }

    /// Keeps `value` until the eager calls so far have finished, without waiting for them.
    pub fn keep_for_eager_calls(&self, value: Box<dyn Send>) {
        BehindCalls { _value: value, calls: self.eager_calls() }.send_to(self.releaser());
    }

    /// Drops the engine once the eager calls have finished, without waiting for them.
    pub fn drop_when_drained(self) {
        let releaser = self.releaser().clone();
        BehindCalls { calls: self.eager_calls(), _value: Box::new(self) }.send_to(&releaser);
    }

    fn releaser(&self) -> &Sender<BehindCalls> {
        self.releaser.get_or_init(|| start_releaser(self.device.clone()))
    }

    fn eager_calls(&self) -> EagerCalls {
        EagerCalls {
            finished_blocks: self.geometry.0.state + STATE_FINISHED_BLOCKS as u64,
            launched_blocks: self.launched_blocks(),
            _resources: self.resources.clone(),
        }
    }
}

/// A value that is dropped once the calls have finished.
pub(crate) struct BehindCalls {
    _value: Box<dyn Send>,
    calls: EagerCalls,
}

/// Each engine has its own thread for these waits, since its calls may take any time. Without it, values leak.
fn start_releaser(device: Arc<dyn Device>) -> Sender<BehindCalls> {
    let (sender, kept) = mpsc::channel::<BehindCalls>();
    watch_for_exit();
    let _ = oxccl_os::spawn("oxccl-releaser", move || kept.into_iter().for_each(|kept| kept.release(&device)));
    sender
}

impl BehindCalls {
    fn send_to(self, releaser: &Sender<Self>) {
        let _ = releaser.send(self).map_err(std::mem::forget);
    }

    /// If the GPU cannot say, the value leaks.
    fn release(self, device: &Arc<dyn Device>) {
        let waited = unless_exiting(|| OwnStream::past_kernels(device).map_or_else(|| OwnStream::new(device), Ok))
            .and_then(|stream| {
                let waited = poll(None, || unless_exiting(|| self.calls.have_finished(&stream)));
                unless_exiting(|| drop(stream));
                waited
            });
        match waited {
            Ok(_) => unless_exiting(|| drop(self)),
            Err(_) => std::mem::forget(self),
        }
    }
}
