//! What an `ncclComm_t` stands for, and how it ends.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use oxccl_core::{Communicator, raw};
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::group;
use crate::handle::{Handle, Registry, Table};
use crate::memory::Window;
use crate::operator::Scalar;
use crate::task::Task;

pub static COMMS: Table<Arc<Comm>> = Table::new();

pub struct Comm {
    /// Empty until set-up has ended. The handle is given out before that, so that set-up can be aborted.
    core: OnceLock<Result<Communicator>>,
    pub is_blocking: bool,
    /// How many threads work for it in the background.
    workers: AtomicUsize,
    /// How the latest of them failed.
    background_error: Mutex<Option<Error>>,
    /// The flags that cancel its own set-up and those of its children.
    set_ups: Mutex<Vec<Weak<AtomicBool>>>,
    is_revoked: AtomicBool,
    has_ended: AtomicBool,
    pub windows: Registry<Window>,
    /// A buffer that is staged has a handle, but no id.
    pub buffers: Registry<Option<raw::BufferId>>,
    pub scalars: Registry<Scalar>,
    pub expert_buffers: Registry<Arc<Mutex<raw::ExpertBuffer>>>,
}

impl Comm {
    pub fn new(is_blocking: bool) -> Self {
        Self {
            core: OnceLock::new(),
            is_blocking,
            workers: AtomicUsize::new(0),
            background_error: Mutex::default(),
            set_ups: Mutex::default(),
            is_revoked: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            windows: Registry::new("win", "a window"),
            buffers: Registry::new("handle", "a registered buffer"),
            scalars: Registry::new("op", "an operator"),
            expert_buffers: Registry::new("buffer", "an expert buffer"),
        }
    }

    pub fn find(handle: Handle) -> Result<Arc<Self>> {
        Ok(COMMS.get(handle)?.clone())
    }

    /// The communicator, once it is set up.
    #[inline(always)]
    pub fn core(&self) -> Result<&Communicator> {
        match self.core.get() {
            Some(Ok(core)) => Ok(core),
            Some(Err(error)) => Err(error.clone()),
            None => {
                Err(Error::usage("the communicator is not set up yet: end its group, or poll ncclCommGetAsyncError"))
            }
        }
    }

    /// The communicator, for a call that must not overtake work in the background.
    #[inline(always)]
    pub fn idle_core(&self) -> Result<&Communicator> {
        if self.workers.load(Acquire) > 0 {
            return Err(Error::usage(
                "an earlier call on the communicator is in progress: poll ncclCommGetAsyncError until it ends",
            ));
        }
        self.core()
    }

    /// Ends its set-up, unless that has been done.
    pub fn settle(&self, outcome: impl FnOnce() -> Result<Communicator>) {
        let core = self.core.get_or_init(outcome);
        // Through the lock, either an abort sees the communicator or this sees the abort.
        drop(self.set_ups.lock());
        if let (Ok(core), true) = (core, self.is_revoked()) {
            core.abort();
        }
    }

    /// Has [`Self::revoke`] raise a set-up's flag.
    pub fn cancels(&self, flag: &Arc<AtomicBool>) {
        let mut set_ups = self.set_ups.lock();
        set_ups.retain(|flag| flag.strong_count() > 0);
        set_ups.push(Arc::downgrade(flag));
    }

    fn has_set_up_in_background(&self) -> bool {
        self.workers.load(Acquire) > 0 && self.set_ups.lock().iter().any(|flag| flag.strong_count() > 0)
    }

    /// What `ncclCommGetAsyncError` gives.
    pub fn state(&self) -> Result<()> {
        if self.workers.load(Acquire) > 0 || self.core.get().is_none() {
            return Err(Error::in_progress());
        }
        let core = self.core()?;
        self.background_error.lock().clone().map_or(Ok(()), Err)?;
        // The flag is read last, so that a revocation on another thread never shows as an error.
        core.check().or_else(|error| if self.is_revoked() { Ok(()) } else { Err(error.into()) })
    }

    /// Shows the communicator as in progress until the result is dropped.
    pub fn start_worker(self: &Arc<Self>) -> Worker {
        self.workers.fetch_add(1, Release);
        *self.background_error.lock() = None;
        Worker { comm: self.clone(), started_revoked: self.is_revoked() }
    }

    /// Ends all its calls and set-ups, and keeps it fit to shrink.
    pub fn revoke(&self) {
        self.is_revoked.store(true, Release);
        self.set_ups.lock().iter().filter_map(Weak::upgrade).for_each(|flag| flag.store(true, Relaxed));
        if let Some(Ok(core)) = self.core.get() {
            core.abort();
        }
        *self.background_error.lock() = None;
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Acquire)
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    /// Aborts it, and makes its handle stale.
    pub fn end(&self, handle: Handle) {
        self.revoke();
        self.has_ended.store(true, Relaxed);
        COMMS.remove(handle);
        group::unpin_ended();
    }
}

/// Background work on a communicator.
pub struct Worker {
    comm: Arc<Comm>,
    started_revoked: bool,
}

impl Worker {
    /// Keeps an error for `ncclCommGetAsyncError`, unless the program brought it about by revoking.
    pub fn fail(&self, error: Error) {
        let mut kept = self.comm.background_error.lock();
        if self.comm.is_revoked() == self.started_revoked {
            kept.get_or_insert(error);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.comm.workers.fetch_sub(1, Release);
    }
}

export! {
    fn ncclCommFinalize(handle: Handle) {
        group::perform(|tasks| {
            if handle != Handle::NULL {
                let comm = Comm::find(handle)?;
                let core = comm.idle_core()?.clone();
                if comm.is_revoked() {
                    return Err(Error::usage("a revoked communicator cannot be finalized: destroy it"));
                }
                tasks.push(Task::new(&comm, move || Ok(core.synchronize()?)));
            }
            Ok(())
        })
    }

    fn ncclCommDestroy(handle: Handle) {
        group::perform(|tasks| {
            if handle != Handle::NULL {
                let comm = Comm::find(handle)?;
                // The handle works until the calls are complete, so that another thread can still abort them.
                tasks.push(Task::blocking(&comm.clone(), move || {
                    // A split that waits for peers holds the communicator, and is cancelled rather than awaited.
                    let core = comm.core().ok().filter(|_| !comm.has_set_up_in_background());
                    let outcome = core.map_or(Ok(()), Communicator::destroy);
                    comm.end(handle);
                    Ok(outcome?)
                }));
            }
            Ok(())
        })
    }

    fn ncclCommAbort(handle: Handle) {
        if handle != Handle::NULL {
            Comm::find(handle)?.end(handle);
        }
        Ok(())
    }

    fn ncclCommRevoke(handle: Handle, flags: c_int) {
        if flags != 0 {
            return Err(Error::range("revokeFlags", flags, "NCCL_REVOKE_DEFAULT"));
        }
        if handle != Handle::NULL {
            Comm::find(handle)?.revoke();
        }
        Ok(())
    }
}
