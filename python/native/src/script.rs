//! Calls that run in turn on the communicator's background thread, without the GIL. `_native.pyi` documents them.

use std::panic::{AssertUnwindSafe, catch_unwind};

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
use crate::outcome::{Outcome, Value};

const STARTED: &str = "the script has been started";

/// Calls that run in turn, once it is started.
#[pyclass(frozen, subclass, extends = Collectives, module = "oxccl._native")]
pub struct Script {
    #[pyo3(get)]
    outcome: Py<Outcome>,
    /// The address and length of the bytes to gather after the calls.
    to_gather: Mutex<Option<(usize, usize)>>,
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
        Ok(PyClassInitializer::from(calls).add_subclass(Self { outcome, to_gather: Mutex::default() }))
    }

    fn all_gather_bytes(this: &Bound<'_, Self>, array: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut borrower = Borrower::new("all_gather_bytes", Device::Cpu);
        let array = borrower.borrow("array", array, Access::Read)?;
        let is_open = Self::collected(this).lock().as_mut().map(|calls| calls.loans.push(borrower.loans));
        is_open.ok_or_else(|| bad_usage(STARTED))?;
        *this.get().to_gather.lock() = Some((array.address, array.bytes));
        Ok(())
    }

    fn start(this: &Bound<'_, Self>) -> PyResult<()> {
        let comm = &*this.as_super().get().comm;
        let background = raw::background_of(comm).map_err(raise)?;
        let collected = Self::collected(this).lock().take();
        let Collected { work, label, loans } = collected.ok_or_else(|| bad_usage(STARTED))?;
        let (outcome, to_gather) = (this.get().outcome.get(), this.get().to_gather.lock().take());
        *outcome.loans.lock() = loans;
        let (comm, promise) = (comm.clone(), outcome.promise.clone());
        background.push(Box::new(move || {
            // Only a forked child is refused, and it has no such thread.
            let _ = label.map(|[name, site]| raw::label_calls(&comm, &name, &site));
            // SAFETY: the outcome holds the arrays until the promise is kept.
            let result = catch_unwind(AssertUnwindSafe(|| unsafe { run(&comm, &work, to_gather) }));
            raw::background_of(&comm).into_iter().for_each(raw::Background::finish_job);
            let result = result.unwrap_or_else(|_| Err(Error::usage("a call has panicked")));
            promise.keep(result.map_err(Into::into));
        }));
        Ok(())
    }
}

impl Script {
    fn collected<'a>(this: &'a Bound<'_, Self>) -> &'a Mutex<Option<Collected>> {
        this.as_super().get().collected.as_ref().expect("a script collects")
    }
}

/// # Safety
/// The arrays must still be borrowed.
unsafe fn run(comm: &oxccl_core::Communicator, calls: &[Work], to_gather: Option<(usize, usize)>) -> Result<Value> {
    // SAFETY: the caller's promise is the same.
    unsafe {
        calls.iter().try_for_each(|call| call.run(comm))?;
        to_gather.map_or(Ok(Value::Nothing), |(address, bytes)| all_gather_bytes(comm, address, bytes))
    }
}

/// # Safety
/// So many bytes must be readable at the address.
unsafe fn all_gather_bytes(comm: &oxccl_core::Communicator, address: usize, bytes: usize) -> Result<Value> {
    let (own, mut counts) = (vec![bytes; comm.size()], vec![0usize; comm.size()]);
    let call = Call::new(Collective::AllGather, size_of::<usize>(), DataType::U8);
    // SAFETY: the output has a count for each rank.
    unsafe { raw::submit(comm, &Request::new(call, own.as_ptr().cast(), counts.as_mut_ptr().cast(), None)) }?;
    let offsets = Vec::from_iter(counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))));
    let (mut all, zeros) = (vec![0u8; counts.iter().sum()], vec![0; comm.size()]);
    let sent = Segments { start: address as *mut u8, counts: &own, offsets: &zeros };
    let received = Segments { start: all.as_mut_ptr(), counts: &counts, offsets: &offsets };
    // SAFETY: the caller vouches for the input, and the output has room for every rank's count.
    unsafe { Batch::with_spare(|batch| batch.push_all_to_all_v(comm, DataType::U8, [sent, received], None)) }?;
    Ok(Value::Parts(offsets.iter().zip(&counts).map(|(&offset, &count)| all[offset..][..count].to_vec()).collect()))
}
