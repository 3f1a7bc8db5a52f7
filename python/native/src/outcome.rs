//! The end of work that a thread does without the GIL. `_native.pyi` documents it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::array::Loans;
use crate::error::{Failure, raise};
use crate::waiting::POLL;

/// What the work gives, besides what it writes to its arrays.
#[derive(Clone)]
pub enum Value {
    Nothing,
    Sender(usize),
    Parts(Arc<[Vec<u8>]>),
}

/// The thread's side of an [`Outcome`].
#[derive(Default)]
pub struct Promise {
    result: Mutex<Option<Result<Value, Failure>>>,
    /// It can be read without the lock, which a thread that is not running may hold, or one that a fork has lost.
    has_succeeded: OnceLock<bool>,
    kept: Condvar,
}

impl Promise {
    /// From now on, the work must leave its arrays alone.
    pub fn keep(&self, result: Result<Value, Failure>) {
        let mut slot = self.result.lock();
        self.has_succeeded.get_or_init(|| result.is_ok());
        *slot = Some(result);
        drop(slot);
        self.kept.notify_all();
    }

    /// Its result, if it has been kept.
    pub fn result(&self) -> Option<Result<Value, Failure>> {
        self.result.lock().clone()
    }

    fn wait(&self, patience: Duration) {
        self.kept.wait_while_for(&mut self.result.lock(), |result| result.is_none(), patience);
    }
}

/// It holds the work's arrays, since giving one back can take the GIL.
#[pyclass(frozen, module = "oxccl._native")]
#[derive(Default)]
pub struct Outcome {
    pub promise: Arc<Promise>,
    pub loans: Mutex<Vec<Loans>>,
}

#[pymethods]
impl Outcome {
    fn has_succeeded(&self) -> bool {
        self.promise.has_succeeded.get() == Some(&true)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<bool> {
        while self.promise.has_succeeded.get().is_none() {
            py.detach(|| self.promise.wait(POLL));
            py.check_signals()?;
        }
        let loans = std::mem::take(&mut *self.loans.lock());
        drop(loans);
        Ok(self.has_succeeded())
    }

    fn take<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.wait(py)?;
        match self.promise.result().expect("the work has ended").map_err(raise)? {
            Value::Nothing => Ok(py.None().into_bound(py)),
            Value::Sender(rank) => Ok(rank.into_pyobject(py)?.into_any()),
            Value::Parts(parts) => Vec::from_iter(parts.iter().map(|it| PyByteArray::new(py, it))).into_pyobject(py),
        }
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        // Work that still runs, as when the interpreter ends, must not lose its memory.
        if self.promise.has_succeeded.get().is_none() {
            std::mem::forget(std::mem::take(self.loans.get_mut()));
        }
    }
}
