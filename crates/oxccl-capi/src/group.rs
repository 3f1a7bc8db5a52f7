//! Each thread's group, whose calls wait for `ncclGroupEnd`.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use oxccl_core::raw::Batch;

use crate::boundary::caught;
use crate::comm::{COMMS, Comm};
use crate::error::{Error, Result};
use crate::handle::{Handle, Pinned};
use crate::task::{self, Task};
use crate::versioned::{Body, Simulation, Versioned};

#[derive(Default)]
struct Group {
    depth: usize,
    batch: Batch,
    tasks: Vec<Task>,
    /// The first call that was refused, which discards the whole group.
    error: Option<Error>,
}

#[derive(Default)]
struct Local {
    group: Group,
    /// The communicator of the latest call stays pinned, which spares the next call two atomic writes.
    latest: Option<(Handle, Pinned<Arc<Comm>>)>,
}

thread_local! {
    /// It has no destructor, so that calls still work from `atexit` and from C++'s static destructors.
    static LOCAL: RefCell<ManuallyDrop<Option<Local>>> = const { RefCell::new(ManuallyDrop::new(None)) };
    static CLEANER: Cleaner = const { Cleaner };
}

struct Cleaner;

impl Drop for Cleaner {
    fn drop(&mut self) {
        // A thread that exits from a signal handler may be inside a call.
        drop(LOCAL.with(|local| local.try_borrow_mut().ok()?.take()));
    }
}

#[inline(always)]
fn with_local<T>(work: impl FnOnce(&mut Local) -> T) -> T {
    #[cold]
    fn first_use() -> Local {
        // A thread that is ending has already cleaned up.
        let _ = CLEANER.try_with(|_| ());
        Local::default()
    }
    // SAFETY: the value has no destructor, so it lives as long as the thread. Unlike a closure, this is always inlined.
    let local = unsafe { &*LOCAL.with(std::ptr::from_ref) };
    work(local.borrow_mut().get_or_insert_with(first_use))
}

/// Makes a call on a communicator. `work` gets the batch of the open group, if there is one.
#[inline(always)]
pub fn call(handle: Handle, work: impl FnOnce(&Comm, Option<&mut Batch>) -> Result<()>) -> Result<()> {
    with_local(|Local { group, latest }| {
        let outcome = caught(|| {
            let (_, comm) = match latest {
                Some(latest) if latest.0 == handle && !latest.1.has_ended() => latest,
                _ => latest.insert((handle, COMMS.get(handle)?)),
            };
            work(comm, (group.depth > 0).then_some(&mut group.batch))
        });
        outcome.map_err(|error| group.spoil(error))
    })
}

/// Runs the tasks that `prepare` adds: now, or at the end of the open group.
pub fn perform(prepare: impl FnOnce(&mut Vec<Task>) -> Result<()>) -> Result<()> {
    let mut tasks = Vec::new();
    caught(|| prepare(&mut tasks)).map_err(|error| with_local(|local| local.group.spoil(error)))?;
    with_local(|Local { group, .. }| {
        if group.depth > 0 {
            group.tasks.append(&mut tasks);
        }
    });
    task::run_all(tasks)
}

/// Lets go of the thread's latest communicator if that has ended.
pub fn unpin_ended() {
    drop(LOCAL.with_borrow_mut(|local| local.as_mut()?.latest.take_if(|(_, comm)| comm.has_ended())));
}

impl Group {
    #[cold]
    fn spoil(&mut self, error: Error) -> Error {
        if self.depth > 0 {
            self.error.get_or_insert_with(|| error.clone());
        }
        error
    }

    /// True if that was the outermost level, and the calls are due.
    #[inline]
    fn leave_level(&mut self) -> Result<bool> {
        self.depth = self.depth.checked_sub(1).ok_or_else(|| Error::usage("no group is open on this thread"))?;
        if self.depth > 0 {
            return Ok(false);
        }
        let Some(error) = self.error.take() else { return Ok(true) };
        self.discard();
        Err(error)
    }

    #[cold]
    fn discard(&mut self) {
        self.batch.clear();
        self.tasks.clear();
    }
}

#[inline]
fn end() -> Result<()> {
    let mut tasks = None;
    let outcome = with_local(|Local { group, .. }| {
        if !group.leave_level()? {
            return Ok(());
        }
        if !group.tasks.is_empty() {
            tasks = Some(std::mem::take(&mut group.tasks));
        }
        // SAFETY: C vouches for the buffers and streams of its calls.
        caught(|| Ok(unsafe { group.batch.run() }?)).inspect_err(|_| group.discard())
    });
    let Some(tasks) = tasks else { return outcome };
    let outcome = outcome.and(task::run_all(tasks));
    unpin_ended();
    outcome
}

export! {
    fn ncclGroupStart() {
        with_local(|local| local.group.depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() {
        end()
    }

    fn ncclGroupSimulateEnd(simulation: Versioned<Simulation>) {
        with_local(|Local { group, .. }| {
            if !group.leave_level()? {
                return Ok(());
            }
            let microseconds = group.batch.predict() * 1e6;
            group.discard();
            simulation.write("simInfo", &Simulation { microseconds, ..Simulation::blank() })
        })
    }
}
