//! Calls that run while the program computes, on a thread that owns their buffers meanwhile.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, OnceLock};
use std::thread;

use oxccl_core::raw;

use crate::{Communicator, Config, Device, Result, UniqueId};

/// Work in the background, from [`Communicator::start`] or [`Communicator::start_new`]. It runs on if this is dropped.
#[must_use = "it holds the buffers and the outcome"]
pub struct Pending<B> {
    outcome: Receiver<thread::Result<Result<B>>>,
    is_done: Arc<OnceLock<()>>,
    cancel: Arc<AtomicBool>,
}

impl<B> Pending<B> {
    /// The job drops all that `work` holds before it answers, so that the caller's drop can be a communicator's last.
    fn of(work: impl FnOnce() -> thread::Result<Result<B>>) -> (Self, impl FnOnce()) {
        let ((answer, outcome), is_done) = (channel(), Arc::new(OnceLock::new()));
        let pending = Self { outcome, is_done: is_done.clone(), cancel: Arc::default() };
        (pending, move || {
            let outcome = work();
            is_done.get_or_init(|| ());
            let _ = answer.send(outcome);
        })
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.is_done.get().is_some()
    }

    /// Waits for the work, and gives its buffers or its communicator.
    pub fn wait(self) -> Result<B> {
        self.outcome.recv().expect("every job answers").unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Pending<Communicator> {
    /// Ends a set-up from [`Communicator::start_new`] that is waiting for ranks, with an error for all that have come.
    pub fn cancel(&self) {
        self.cancel.store(true, Release);
    }
}

impl Communicator {
    /// Runs `calls` on `buffers` in the background, after those started before and ahead of any call made later.
    ///
    /// ```
    /// use oxccl::{Collectives, Communicator, Op};
    ///
    /// let comm = Communicator::from_env()?;
    /// let pending = comm.start(vec![1i32; 1000], |comm, data| comm.all_reduce_in_place(data, Op::Sum));
    /// let sums = pending.wait()?;
    /// assert_eq!(sums[999], comm.size() as i32);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn start<B: Send + 'static>(
        &self,
        mut buffers: B,
        calls: impl FnOnce(&Self, &mut B) -> Result<()> + Send + 'static,
    ) -> Pending<B> {
        let comm = self.clone();
        let (pending, job) = Pending::of(move || {
            let background = match raw::background_of(&comm) {
                Ok(background) => background,
                Err(refusal) => return Ok(Err(refusal)),
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| calls(&comm, &mut buffers).map(|()| buffers)));
            background.finish_job();
            outcome
        });
        match raw::background_of(self) {
            Ok(background) => background.push(Box::new(job)),
            Err(_) => job(),
        }
        pending
    }

    /// As [`Self::new`], in the background, on the calling thread's device.
    pub fn start_new(id: &UniqueId, rank: usize, size: usize, config: Config) -> Pending<Self> {
        let (id, cancel) = (*id, Arc::new(AtomicBool::new(false)));
        let config = raw::with_cancel(raw::on_current_device(config), cancel.clone());
        let (pending, job) = Pending::of(move || catch_unwind(AssertUnwindSafe(|| Self::new(&id, rank, size, config))));
        thread::spawn(job);
        Pending { cancel, ..pending }
    }

    /// Every rank of a new communicator, one on each of `devices`. One thread drives them all inside a
    /// [`group`](crate::group()).
    pub fn new_all(devices: &[Device], config: &Config) -> Result<Vec<Self>> {
        let id = UniqueId::local()?;
        let start = |(rank, &device)| Self::start_new(&id, rank, devices.len(), config.clone().device(device));
        let outcomes: Vec<_> =
            devices.iter().enumerate().map(start).collect::<Vec<_>>().into_iter().map(Pending::wait).collect();
        outcomes.into_iter().collect()
    }
}
