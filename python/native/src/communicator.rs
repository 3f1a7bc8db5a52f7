//! The communicator's making, its children and its end. `_native.pyi` documents them.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use oxccl_core::raw::experts::ExpertShape;
use oxccl_core::{Config, Device, UniqueId, raw};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::collectives::{Collectives, Group};
use crate::error::{bad_argument, raise};
use crate::experts::ExpertBuffer;
use crate::waiting::{is_in_handler, on_thread};
use crate::window::Window;

type Object<'py> = Bound<'py, PyAny>;

/// A new random id, for one rank to make and to give to the others.
#[pyfunction]
pub fn unique_id(py: Python<'_>) -> PyResult<Bound<'_, PyBytes>> {
    Ok(PyBytes::new(py, &UniqueId::new().map_err(raise)?.to_bytes()))
}

pub fn device_name(device: Device) -> String {
    match device {
        Device::Gpu(ordinal) => format!("cuda:{ordinal}"),
        _ => "cpu".into(),
    }
}

/// From a number, or from anything whose text is as PyTorch writes devices.
pub fn parse_device(device: &Object<'_>) -> PyResult<Device> {
    let text = device.str()?.to_string();
    match text.strip_prefix("cuda:").unwrap_or(&text).parse() {
        Ok(ordinal) => Ok(Device::Gpu(ordinal)),
        Err(_) if text == "cpu" => Ok(Device::Cpu),
        Err(_) => Err(bad_argument(format!("`device` is {text:?}, not \"cpu\", \"cuda:N\" or a GPU's number"))),
    }
}

pub fn parse_timeout(seconds: f64) -> PyResult<Duration> {
    let limit = Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
    limit.ok_or_else(|| bad_argument(format!("`timeout` is {seconds}, not a positive time in seconds")))
}

fn configure(
    mut config: Config,
    device: Option<&Object<'_>>,
    name: Option<String>,
    timeout: Option<f64>,
) -> PyResult<Config> {
    if let Some(device) = device {
        config = config.device(parse_device(device)?);
    }
    if let Some(name) = name {
        config = config.name(name);
    }
    if let Some(seconds) = timeout {
        let limit = parse_timeout(seconds)?;
        config = config.timeout(limit).setup_timeout(limit);
    }
    Ok(config)
}

/// Runs a set-up. If it is interrupted, `parent` is aborted too, since the wait may have been on it.
fn set_up<T: Send + 'static>(
    py: Python<'_>,
    config: Config,
    parent: Option<&oxccl_core::Communicator>,
    join: impl FnOnce(Config) -> oxccl_core::Result<T> + Send + 'static,
) -> PyResult<T> {
    let cancel = Arc::new(AtomicBool::new(false));
    let config = raw::with_cancel(config, cancel.clone());
    on_thread(
        py,
        || join(config),
        || {
            cancel.store(true, Relaxed);
            parent.inspect(|parent| parent.abort());
        },
    )
}

/// A wait that `oxccl status` shows.
#[pyclass(frozen, module = "oxccl._native")]
pub struct ShownWait(parking_lot::Mutex<Option<raw::ShownWait>>);

#[pymethods]
impl ShownWait {
    fn warn_if_long(&self) {
        self.0.lock().iter_mut().for_each(raw::ShownWait::warn_if_long);
    }

    fn close(&self) {
        self.0.lock().take();
    }
}

/// One rank of a group of processes or threads.
#[pyclass(frozen, extends = Collectives, module = "oxccl")]
pub struct Communicator;

impl Communicator {
    fn of(comm: oxccl_core::Communicator) -> PyClassInitializer<Self> {
        PyClassInitializer::from(Collectives::new(comm)).add_subclass(Self)
    }

    pub fn rank_of<'a>(this: &'a Bound<'_, Self>) -> &'a oxccl_core::Communicator {
        &this.as_super().get().comm
    }

    /// Waits in a way that an interruption ends by aborting.
    fn wait_for<T: Send + 'static>(
        this: &Bound<'_, Self>,
        work: impl FnOnce(&oxccl_core::Communicator) -> oxccl_core::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (comm, clone) = (Self::rank_of(this), Self::rank_of(this).clone());
        on_thread(this.py(), move || work(&clone), || comm.abort())
    }
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (id, rank, size, *, device = None, name = None, timeout = None, max_blocks = None, global_rank = None, group_rank = None))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        id: &Bound<'_, PyBytes>,
        rank: usize,
        size: usize,
        device: Option<&Object<'_>>,
        name: Option<String>,
        timeout: Option<f64>,
        max_blocks: Option<NonZeroUsize>,
        global_rank: Option<u32>,
        group_rank: Option<u32>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let (py, bytes) = (id.py(), id.as_bytes());
        let whole = bytes.try_into().map_err(|_| bad_argument(format!("`id` has {} bytes, not 128", bytes.len())))?;
        let id = UniqueId::from_bytes(whole).map_err(raise)?;
        let config = configure(Config::new(), device, name, timeout)?;
        let config = max_blocks.into_iter().fold(config, |config, blocks| config.max_blocks(blocks.get()));
        let config = global_rank.into_iter().fold(config, Config::global_rank);
        let config = group_rank.into_iter().fold(config, raw::with_group_rank);
        let config = py.detach(|| raw::on_current_device(config));
        set_up(py, config, None, move |config| oxccl_core::Communicator::new(&id, rank, size, config)).map(Self::of)
    }

    #[staticmethod]
    #[pyo3(signature = (*, device = None, name = None, timeout = None))]
    fn from_env(
        py: Python<'_>,
        device: Option<&Object<'_>>,
        name: Option<String>,
        timeout: Option<f64>,
    ) -> PyResult<Py<Self>> {
        let config = configure(Config::new(), device, name, timeout)?;
        Py::new(py, Self::of(set_up(py, config, None, oxccl_core::Communicator::from_env_with)?))
    }

    #[getter]
    fn device(this: &Bound<'_, Self>) -> String {
        device_name(Self::rank_of(this).device())
    }

    fn group(this: &Bound<'_, Self>) -> PyResult<Py<Group>> {
        Py::new(this.py(), Group::of(this.as_super().get()))
    }

    #[pyo3(signature = (shape, dtype, *, device = None))]
    fn window(
        this: &Bound<'_, Self>,
        shape: &Object<'_>,
        dtype: &Object<'_>,
        device: Option<&Object<'_>>,
    ) -> PyResult<Window> {
        let request = Window::request(Self::rank_of(this), shape, dtype, device.map(parse_device).transpose()?)?;
        Self::wait_for(this, request)
    }

    #[pyo3(signature = (*, experts, top_k, hidden, max_tokens, dtype, device = None))]
    fn expert_buffer(
        this: &Bound<'_, Self>,
        experts: usize,
        top_k: usize,
        hidden: usize,
        max_tokens: usize,
        dtype: &Object<'_>,
        device: Option<&Object<'_>>,
    ) -> PyResult<ExpertBuffer> {
        let (shape, device) =
            (ExpertShape { experts, top_k, hidden, max_tokens }, device.map(parse_device).transpose()?);
        Self::wait_for(this, ExpertBuffer::request(Self::rank_of(this), shape, dtype, device)?)
    }

    #[pyo3(signature = (color, key = 0, *, name = None))]
    fn split(this: &Bound<'_, Self>, color: Option<u32>, key: i64, name: Option<String>) -> PyResult<Option<Py<Self>>> {
        let (py, comm) = (this.py(), Self::rank_of(this));
        let (config, parent) = (configure(comm.config(), None, name, None)?, comm.clone());
        let child = set_up(py, config, Some(comm), move |config| parent.split(color, key, config))?;
        child.map(|child| Py::new(py, Self::of(child))).transpose()
    }

    #[pyo3(signature = (excluded, *, name = None))]
    fn shrink(this: &Bound<'_, Self>, excluded: Vec<usize>, name: Option<String>) -> PyResult<Py<Self>> {
        let (py, comm) = (this.py(), Self::rank_of(this).clone());
        let config = configure(comm.config(), None, name, None)?;
        Py::new(py, Self::of(set_up(py, config, None, move |config| comm.shrink(&excluded, config))?))
    }

    fn rename(this: &Bound<'_, Self>, name: &str) -> PyResult<()> {
        raw::rename(Self::rank_of(this), name).map_err(raise)
    }

    fn show_wait(this: &Bound<'_, Self>, name: &str, peer: usize) -> PyResult<ShownWait> {
        raw::ShownWait::new(Self::rank_of(this), name, peer).map(|wait| ShownWait(Some(wait).into())).map_err(raise)
    }

    fn set_timeout(this: &Bound<'_, Self>, timeout: f64) -> PyResult<()> {
        parse_timeout(timeout).map(|limit| raw::set_timeout(Self::rank_of(this), limit))
    }

    fn check(this: &Bound<'_, Self>) -> PyResult<()> {
        Self::rank_of(this).check().map_err(raise)
    }

    fn synchronize(this: &Bound<'_, Self>) -> PyResult<()> {
        Self::wait_for(this, oxccl_core::Communicator::synchronize)
    }

    fn abort(this: &Bound<'_, Self>) {
        let comm = Self::rank_of(this);
        this.py().detach(|| comm.abort());
    }

    fn close(this: &Bound<'_, Self>) -> PyResult<()> {
        // The call that a handler has interrupted cannot end before the handler does.
        if is_in_handler() {
            Self::abort(this);
            return Ok(());
        }
        Self::wait_for(this, |comm| comm.destroy())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(this: &Bound<'_, Self>, raised: &Object<'_>, _value: &Object<'_>, _trace: &Object<'_>) -> PyResult<()> {
        if raised.is_none() {
            return Self::close(this);
        }
        Self::abort(this);
        Ok(())
    }

    fn __repr__(this: &Bound<'_, Self>) -> String {
        format!("<{:?}>", Self::rank_of(this))
    }
}

#[pyfunction]
pub fn new_stream(py: Python<'_>, gpu: usize) -> PyResult<usize> {
    py.detach(|| raw::new_stream(gpu)).map(|stream| stream.0).map_err(raise)
}
