//! Dispatch to experts and combine, into the caller's arrays. `_native.pyi` documents them.

use oxccl_core::raw::experts::{ExpertPlan, ExpertShape};
use oxccl_core::raw::{self, ExpertLayout, ExpertWork, TokenFormat, driver};
use oxccl_core::{Communicator, Device};
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::array::Access::{self, Read, Write};
use crate::array::{Borrower, Loans};
use crate::detached::Detached;
use crate::error::{bad_argument, bad_usage, raise, refusal};
use crate::site;
use crate::waiting::in_engine;
use crate::window::element_of;

type Object<'py> = Bound<'py, PyAny>;

/// The memory that tokens pass through on their way to experts and back.
#[pyclass(frozen, module = "oxccl")]
pub struct ExpertBuffer {
    plan: ExpertPlan,
    owner: Detached<Owner>,
    /// The arrays of a call that has been sent and not received, and one of them to ask for the current stream.
    sent: Mutex<Option<(Loans, Py<PyAny>)>>,
}

struct Owner {
    comm: Communicator,
    raw: Mutex<Option<raw::ExpertBuffer>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let raw = self.raw.get_mut().take();
        // The garbage collector can come here from anywhere, even from a signal handler under a call.
        if raw::is_in_call(&self.comm) {
            driver::finish_in_background(move || drop(raw));
        }
    }
}

fn layout_named(name: &str) -> PyResult<ExpertLayout> {
    let found = ExpertLayout::ALL.into_iter().find(|layout| layout.name() == name);
    found.ok_or_else(|| bad_argument(format!("`layout` is {name:?}, not expert-major, rank-major or flat")))
}

impl ExpertBuffer {
    /// Checks the arguments, and gives the step that all ranks take together.
    pub fn request(
        comm: &Communicator,
        shape: ExpertShape,
        dtype: &Object<'_>,
        device: Option<Device>,
    ) -> PyResult<impl FnOnce(&Communicator) -> oxccl_core::Result<Self> + Send + use<>> {
        let (element, device) = (element_of("expert_buffer", dtype)?, device.unwrap_or(comm.device()));
        if device != Device::Cpu && device != comm.device() {
            return Err(refusal("expert_buffer", format_args!("`device` is not the communicator's GPU")));
        }
        Ok(move |comm: &Communicator| {
            let raw = raw::ExpertBuffer::new(comm, shape, element.carrier(), device != Device::Cpu)?;
            let (plan, owner) = (raw.plan().clone(), Owner { comm: comm.clone(), raw: Mutex::new(Some(raw)) });
            Ok(Self { plan, owner: Detached::new(owner), sent: Mutex::default() })
        })
    }

    /// Waiting for the lock with the GIL held would keep its holder from ever returning.
    fn lock(&self) -> PyResult<MutexGuard<'_, Option<raw::ExpertBuffer>>> {
        self.owner.raw.try_lock().ok_or_else(|| bad_usage("the expert buffer is in another call"))
    }

    /// The first array is the route.
    fn issue<'py>(
        &self,
        kind: (ExpertLayout, Option<TokenFormat>, bool),
        arrays: &[(&'static str, Option<&Object<'py>>, Access)],
        send_only: bool,
    ) -> PyResult<()> {
        let (comm, route) = (&self.owner.comm, arrays[0].1.expect("every call has a route"));
        let mut borrower = Borrower::new(if kind.1.is_some() { "dispatch" } else { "combine" }, comm.device());
        borrower.mixes_types = true;
        let given = arrays.iter().filter_map(|&(name, object, access)| Some(borrower.borrow(name, object?, access)));
        let given = given.collect::<PyResult<Vec<_>>>()?;
        let spans: Vec<_> = given.iter().map(|array| (array.name, array.address, array.elements())).collect();
        let work = ExpertWork::of_buffers(&self.plan, kind, &spans).map_err(raise)?;
        for operand in work.operands(&self.plan).map_err(raise)? {
            let array = given.iter().find(|array| array.name == operand.name);
            array.map_or(Ok(()), |array| borrower.expect_type(array, operand.data_type, comm))?;
        }
        if site::is_wanted() {
            raw::label_calls(comm, "", &site::call_site(route.py())).map_err(raise)?;
        }
        let (mut guard, stream) = (self.lock()?, borrower.stream);
        let raw = guard.as_mut().expect("only a drop takes it");
        // SAFETY: the arrays are as long as the call needs, and are kept until it has been received. On a GPU, their
        // libraries free in the stream's order.
        in_engine(route.py(), || unsafe { if send_only { raw.send(&work, stream) } else { raw.run(&work, stream) } })?;
        let earlier =
            std::mem::replace(&mut *self.sent.lock(), send_only.then(|| (borrower.loans, route.clone().unbind())));
        drop((guard, earlier));
        Ok(())
    }
}

#[pymethods]
impl ExpertBuffer {
    fn route_length(&self, layout: &str) -> PyResult<usize> {
        Ok(self.plan.route(layout_named(layout)?).len)
    }

    #[pyo3(signature = (
        layout, *, input, ids, output, counts, route, scales = None, weights = None, output_scales = None,
        output_ids = None, output_weights = None, sources = None, round_scales = false, scales_by_column = false,
        send_only = false,
    ))]
    #[allow(clippy::too_many_arguments)]
    fn dispatch<'py>(
        &self,
        layout: &str,
        input: &Object<'py>,
        ids: &Object<'py>,
        output: &Object<'py>,
        counts: &Object<'py>,
        route: &Object<'py>,
        scales: Option<&Object<'py>>,
        weights: Option<&Object<'py>>,
        output_scales: Option<&Object<'py>>,
        output_ids: Option<&Object<'py>>,
        output_weights: Option<&Object<'py>>,
        sources: Option<&Object<'py>>,
        round_scales: bool,
        scales_by_column: bool,
        send_only: bool,
    ) -> PyResult<()> {
        let format = match (scales, output_scales) {
            (Some(_), _) => TokenFormat::Fp8,
            (None, Some(_)) if round_scales => TokenFormat::QuantizeToPowersOfTwo,
            (None, Some(_)) => TokenFormat::Quantize,
            (None, None) => TokenFormat::Plain,
        };
        let arrays = [
            ("route", Some(route), Write),
            ("input", Some(input), Read),
            ("scales", scales, Read),
            ("ids", Some(ids), Read),
            ("weights", weights, Read),
            ("output", Some(output), Write),
            ("output_scales", output_scales, Write),
            ("output_ids", output_ids, Write),
            ("output_weights", output_weights, Write),
            ("sources", sources, Write),
            ("counts", Some(counts), Write),
        ];
        self.issue((layout_named(layout)?, Some(format), scales_by_column), &arrays, send_only)
    }

    #[pyo3(signature = (layout, *, input, route, output, weights = None, send_only = false))]
    fn combine<'py>(
        &self,
        layout: &str,
        input: &Object<'py>,
        route: &Object<'py>,
        output: &Object<'py>,
        weights: Option<&Object<'py>>,
        send_only: bool,
    ) -> PyResult<()> {
        let arrays = [
            ("route", Some(route), Read),
            ("input", Some(input), Read),
            ("weights", weights, Read),
            ("output", Some(output), Write),
        ];
        self.issue((layout_named(layout)?, None, false), &arrays, send_only)
    }

    fn receive(&self, py: Python<'_>) -> PyResult<()> {
        let mut guard = self.lock()?;
        let route = self.sent.lock().as_ref().map(|(_, route)| route.bind(py).clone());
        let route = route.ok_or_else(|| bad_usage("receive: the expert buffer has sent nothing"))?;
        let mut borrower = Borrower::new("receive", self.owner.comm.device());
        borrower.borrow("route", &route, Read)?;
        let (raw, stream) = (guard.as_mut().expect("only a drop takes it"), borrower.stream);
        // SAFETY: the call's arrays have been kept.
        in_engine(py, || unsafe { raw.receive(stream) })?;
        let received = self.sent.lock().take();
        drop((guard, received));
        Ok(())
    }
}
