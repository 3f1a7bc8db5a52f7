//! Memory that every rank maps, for any array library to take.

use std::sync::Arc;

use oxccl_core::raw::{self, Settings, Stream, WindowRegistration, driver};
use oxccl_core::{Communicator, Device};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::communicator::device_name;
use crate::detached::Detached;
use crate::dlpack::{self, DlDevice, Layout};
use crate::element::Element;
use crate::error::{raise, refusal};

/// Zeros on which large calls copy nothing twice. It lives until it and every array made from it are gone.
#[pyclass(frozen, module = "oxccl")]
pub struct Window {
    layout: Layout,
    memory: Arc<Detached<Memory>>,
}

struct Memory {
    comm: Communicator,
    registration: Option<WindowRegistration>,
    gpu: Option<Arc<dyn driver::Device>>,
}

impl Drop for Memory {
    /// An array can be dropped while kernels still use it, and unmapping does not wait for them.
    fn drop(&mut self) {
        let (gpu, registration) = (self.gpu.take(), self.registration.take());
        let release = move || {
            // An error means that the GPU runs nothing more.
            let _ = gpu.map(|gpu| gpu.await_kernels());
            drop(registration);
        };
        // The garbage collector can come here from anywhere, even from a signal handler under that call.
        if raw::is_in_call(&self.comm) { driver::finish_in_background(release) } else { release() }
    }
}

impl Window {
    /// Checks the arguments, and gives the step that all ranks take together.
    pub fn request(
        comm: &Communicator,
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        device: Option<Device>,
    ) -> PyResult<impl FnOnce(&Communicator) -> oxccl_core::Result<Self> + Send + use<>> {
        let element = element_of("window", dtype)?;
        let shape: Vec<i64> = shape.extract().map(|len| vec![len]).or_else(|_| shape.extract())?;
        let times = |bytes: usize, &len: &i64| bytes.checked_mul(usize::try_from(len).ok()?);
        let bytes = element.bytes().and_then(|bytes| shape.iter().try_fold(bytes, times));
        let bytes = bytes.ok_or_else(|| refusal("window", format_args!("no array has the shape {shape:?}")))?;
        let place = match device.unwrap_or(comm.device()) {
            Device::Cpu => DlDevice::HOST,
            Device::Gpu(ordinal) if comm.device() == Device::Gpu(ordinal) => {
                let driver = Settings::get().and_then(raw::load_driver).map_err(raise)?;
                let is_amd = driver.is_some_and(|driver| driver.name() == "hip");
                DlDevice { kind: if is_amd { DlDevice::ROCM } else { DlDevice::CUDA }, ordinal: ordinal as i32 }
            }
            other => {
                let [there, here] = [other, comm.device()].map(device_name);
                return Err(refusal("window", format_args!("`device` is {there}, but the communicator is on {here}")));
            }
        };
        Ok(move |comm: &Communicator| {
            let gpu = raw::gpu_of(comm).filter(|_| place.is_gpu()).cloned();
            // SAFETY: the default stream is always live.
            let registration = unsafe { WindowRegistration::new::<u8>(comm, bytes, gpu.as_ref().map(|_| Stream(0))) }?;
            let layout = Layout { address: registration.address().addr(), place, element, shape };
            let memory = Memory { comm: comm.clone(), registration: Some(registration), gpu };
            Ok(Self { layout, memory: Arc::new(Detached::new(memory)) })
        })
    }
}

/// From a name, or from a type of NumPy's, CuPy's or PyTorch's.
pub fn element_of(call: &str, dtype: &Bound<'_, PyAny>) -> PyResult<Element> {
    let name = dtype.getattr_opt("__name__")?.as_ref().unwrap_or(dtype).str()?.to_string();
    Element::named(name.trim_start_matches("torch."))
        .ok_or_else(|| refusal(call, format_args!("`dtype` is {name}, not one of {}", Element::names())))
}

#[pymethods]
impl Window {
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // The zeros were written before the window was made, so no stream has anything to wait for.
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("a copy of a window would not be one: take it where it is"));
        }
        dlpack::export(py, self.layout.clone(), self.memory.clone(), max_version.is_some_and(|version| version.0 >= 1))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (self.layout.place.kind, self.layout.place.ordinal)
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let Layout { address, place, element, shape } = &self.layout;
        let name = element.numpy_name().filter(|_| place.is_host());
        let name = name.ok_or_else(|| PyTypeError::new_err("NumPy has neither GPU memory, bfloat16 nor float8"))?;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", name)?;
        interface.set_item("shape", PyTuple::new(py, shape)?)?;
        interface.set_item("data", (address, false))?;
        Ok(interface)
    }
}
