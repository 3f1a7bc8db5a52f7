//! Tagged messages on host memory, for Python. `_native.pyi` documents them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_core::Device;
use pyo3::prelude::*;

use crate::array::{Access, Borrower};
use crate::communicator::{Communicator, parse_timeout};
use crate::error::{raise, refusal};
use crate::exchange::{Exchange, Transfer};
use crate::outcome::Outcome;
use crate::site::call_site;

/// Sends and receives that match by tag, and make progress without the GIL.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Mail(Arc<Exchange>);

impl Mail {
    fn peer(&self, call: &str, peer: i64) -> PyResult<usize> {
        let last = self.0.parent.size() - 1;
        let found = usize::try_from(peer).ok().filter(|&peer| peer <= last);
        found.ok_or_else(|| refusal(call, format_args!("the peer is {peer}, but the ranks are 0 to {last}")))
    }

    fn start(
        &self,
        (call, access): (&'static str, Access),
        array: &Bound<'_, PyAny>,
        (tag, number): (i64, u64),
        post: impl FnOnce(&Arc<Exchange>, Transfer),
    ) -> PyResult<Outcome> {
        self.0.check_process().map_err(raise)?;
        let site = call_site(array.py());
        let (mut borrower, outcome) = (Borrower::new(call, Device::Cpu), Outcome::default());
        let array = borrower.borrow("array", array, access)?;
        let (address, bytes, promise) = (array.address, array.bytes, outcome.promise.clone());
        outcome.loans.lock().push(borrower.loans);
        post(&self.0, Transfer { number, tag, address, bytes, promise, site, since: Instant::now() });
        Ok(outcome)
    }
}

#[pymethods]
impl Mail {
    #[new]
    fn new(comm: &Bound<'_, Communicator>, timeout: f64) -> PyResult<Self> {
        Ok(Self(Exchange::new(Communicator::rank_of(comm).clone(), parse_timeout(timeout)?)))
    }

    fn send(&self, array: &Bound<'_, PyAny>, peer: i64, tag: i64, number: u64) -> PyResult<Outcome> {
        let peer = self.peer("send", peer)?;
        // SAFETY: the outcome holds the array until the promise is kept.
        self.start(("send", Access::Read), array, (tag, number), |exchange, it| unsafe { exchange.send(peer, it) })
    }

    fn recv(&self, array: &Bound<'_, PyAny>, peer: Option<i64>, tag: i64, number: u64) -> PyResult<Outcome> {
        let peer = peer.map(|peer| self.peer("recv", peer)).transpose()?;
        // SAFETY: as for a send.
        self.start(("recv", Access::Write), array, (tag, number), |exchange, it| unsafe { exchange.receive(peer, it) })
    }

    fn take_ended(&self, py: Python<'_>, patience: f64) -> Vec<u64> {
        py.detach(|| self.0.take_ended(Duration::try_from_secs_f64(patience).unwrap_or_default()))
    }

    fn set_timeout(&self, timeout: f64) -> PyResult<()> {
        parse_timeout(timeout).map(|limit| self.0.set_timeout(limit))
    }

    #[pyo3(signature = (*, gently))]
    fn close(&self, py: Python<'_>, gently: bool) {
        py.detach(|| self.0.close(gently));
    }
}

impl Drop for Mail {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py, false));
    }
}
