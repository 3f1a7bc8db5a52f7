//! Calls that run in turn on the communicator's background thread, without the GIL. `_native.pyi` documents them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice::from_raw_parts;
use std::sync::Arc;

use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Request, Segments};
use oxccl_core::{Device, Error, Result};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::{Access, Borrower};
use crate::call::Work;
use crate::collectives::{Collected, Collectives};
use crate::communicator::Communicator;
use crate::detached::Detached;
use crate::error::{bad_argument, bad_usage, raise};
use crate::outcome::{Outcome, Promise, Value};
use crate::steps::Step;

type Object<'py> = Bound<'py, PyAny>;

const STARTED: &str = "the script has been started";

/// Calls that run in turn, once it is started.
#[pyclass(frozen, subclass, extends = Collectives, module = "oxccl._native")]
pub struct Script {
    #[pyo3(get)]
    outcome: Py<Outcome>,
    own: Mutex<Own>,
}

/// What a script does besides the calls that it has collected.
#[derive(Default)]
struct Own {
    /// Each with the number of calls before it.
    steps: Vec<(usize, Step)>,
    /// The bytes to gather after the calls, and the script whose parts follow them.
    to_gather: Option<(Vec<u8>, Option<Arc<Promise>>)>,
}

#[pymethods]
impl Script {
    #[new]
    fn new(comm: &Bound<'_, Communicator>) -> PyResult<PyClassInitializer<Self>> {
        let (outcome, comm) = (Py::new(comm.py(), Outcome::default())?, Communicator::rank_of(comm));
        if comm.device() != Device::Cpu {
            return Err(bad_argument("a script needs a communicator on the CPU"));
        }
        raw::background_of(comm).map_err(raise)?;
        let collected = Some(Mutex::new(Some(Collected::default())));
        let calls = Collectives { comm: Detached::new(comm.clone()), collected, notes_sites: false.into() };
        Ok(PyClassInitializer::from(calls).add_subclass(Self { outcome, own: Mutex::default() }))
    }

    fn copy<'py>(this: &Bound<'py, Self>, out: &Object<'py>, array: &Object<'py>) -> PyResult<()> {
        Self::add_step(this, "copy", |arrays| Step::copy(arrays, out, array))
    }

    fn bitwise<'py>(this: &Bound<'py, Self>, out: &Object<'py>, array: &Object<'py>, op: &str) -> PyResult<()> {
        Self::add_step(this, "bitwise", |arrays| Step::bitwise(arrays, out, array, op))
    }

    fn scale<'py>(this: &Bound<'py, Self>, array: &Object<'py>, factor: f64) -> PyResult<()> {
        Self::add_step(this, "scale", |arrays| Step::scale(arrays, array, factor))
    }

    #[pyo3(signature = (array, earlier = None))]
    fn all_gather_bytes(&self, array: &Object<'_>, earlier: Option<&Outcome>) -> PyResult<()> {
        let mut borrower = Borrower::new("all_gather_bytes", Device::Cpu);
        let array = borrower.borrow("array", array, Access::Read)?;
        // SAFETY: the array is borrowed, and an empty one is not read.
        let bytes = (array.bytes > 0).then(|| unsafe { from_raw_parts(array.address as *const u8, array.bytes) });
        self.own.lock().to_gather = Some((bytes.unwrap_or_default().into(), earlier.map(|it| it.promise.clone())));
        Ok(())
    }

    fn start(this: &Bound<'_, Self>) -> PyResult<()> {
        let comm = &*this.as_super().get().comm;
        let background = raw::background_of(comm).map_err(raise)?;
        let collected = Self::collected(this).lock().take();
        let Collected { work, label, loans } = collected.ok_or_else(|| bad_usage(STARTED))?;
        let (outcome, own) = (this.get().outcome.get(), std::mem::take(&mut *this.get().own.lock()));
        *outcome.loans.lock() = loans;
        let (comm, promise) = (comm.clone(), outcome.promise.clone());
        background.push(Box::new(move || {
            // Only a forked child is refused, and it has no such thread.
            let _ = label.map(|[name, site]| raw::label_calls(&comm, &name, &site));
            // SAFETY: the outcome holds the arrays until the promise is kept.
            let result = catch_unwind(AssertUnwindSafe(|| unsafe { run(&comm, &work, own) }));
            raw::background_of(&comm).into_iter().for_each(raw::Background::finish_job);
            let result = result.unwrap_or_else(|_| Err(Error::usage("a call has panicked")));
            promise.keep(result.map_err(Into::into));
        }));
        Ok(())
    }
}

impl Script {
    fn add_step<'a, 'py: 'a>(
        this: &Bound<'py, Self>,
        name: &'static str,
        prepare: impl FnOnce(&mut Borrower<'a, 'py>) -> PyResult<Step>,
    ) -> PyResult<()> {
        let mut borrower = Borrower::new(name, Device::Cpu);
        let step = prepare(&mut borrower)?;
        let calls_before = Self::collected(this).lock().as_mut().map(|calls| {
            calls.loans.push(borrower.loans);
            calls.work.len()
        });
        let calls_before = calls_before.ok_or_else(|| bad_usage(STARTED))?;
        this.get().own.lock().steps.push((calls_before, step));
        Ok(())
    }

    fn collected<'a>(this: &'a Bound<'_, Self>) -> &'a Mutex<Option<Collected>> {
        this.as_super().get().collected.as_ref().expect("a script collects")
    }
}

/// # Safety
/// The arrays must still be borrowed.
unsafe fn run(comm: &oxccl_core::Communicator, calls: &[Work], Own { steps, to_gather }: Own) -> Result<Value> {
    let mut done = 0;
    // SAFETY: the caller's promise is the same.
    unsafe {
        for (calls_before, step) in steps {
            calls[std::mem::replace(&mut done, calls_before)..calls_before].iter().try_for_each(|it| it.run(comm))?;
            step.run();
        }
        calls[done..].iter().try_for_each(|call| call.run(comm))?;
    }
    let Some((mut bytes, earlier)) = to_gather else { return Ok(Value::Nothing) };
    // If that script has failed, so has the communicator.
    if let Some(Ok(Value::Parts(parts))) = earlier.and_then(|earlier| earlier.result()) {
        let (heads, tails): (Vec<_>, Vec<_>) = parts.iter().filter_map(|part| split_head(part)).unzip();
        bytes.extend(heads.into_iter().chain(tails.into_iter().find(|tail| !tail.is_empty())).flatten());
    }
    all_gather_bytes(comm, &mut bytes)
}

fn split_head(part: &[u8]) -> Option<(&[u8], &[u8])> {
    part.split_at_checked(u64::from_le_bytes(*part.first_chunk()?) as usize)
}

fn all_gather_bytes(comm: &oxccl_core::Communicator, bytes: &mut [u8]) -> Result<Value> {
    let (own, mut counts) = (vec![bytes.len(); comm.size()], vec![0usize; comm.size()]);
    let call = Call::new(Collective::AllGather, size_of::<usize>(), DataType::U8);
    // SAFETY: the output has a count for each rank.
    unsafe { raw::submit(comm, &Request::new(call, own.as_ptr().cast(), counts.as_mut_ptr().cast(), None)) }?;
    let offsets = Vec::from_iter(counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))));
    let (mut all, zeros) = (vec![0u8; counts.iter().sum()], vec![0; comm.size()]);
    let sent = Segments { start: bytes.as_mut_ptr(), counts: &own, offsets: &zeros };
    let received = Segments { start: all.as_mut_ptr(), counts: &counts, offsets: &offsets };
    // SAFETY: the input is that long, and the output has room for every rank's count.
    unsafe { Batch::with_spare(|batch| batch.push_all_to_all_v(comm, DataType::U8, [sent, received], None)) }?;
    Ok(Value::Parts(offsets.iter().zip(&counts).map(|(&offset, &count)| all[offset..][..count].to_vec()).collect()))
}
