//! DLPack: its structures, the taking of other libraries' tensors, and the giving of ours.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use oxccl_core::raw::Stream;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

use crate::element::Element;

const VERSION: [u32; 2] = [1, 0];
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
const PLAIN_CAPSULE: &CStr = c"dltensor";
const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";

/// `DLDevice`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct DlDevice {
    pub kind: i32,
    pub ordinal: i32,
}

impl DlDevice {
    pub const HOST: Self = Self { kind: 1, ordinal: 0 };
    pub const CUDA: i32 = 2;
    pub const ROCM: i32 = 10;

    /// Plain or pinned.
    pub fn is_host(self) -> bool {
        matches!(self.kind, 1 | 3 | 11)
    }

    /// Device or managed memory.
    pub fn is_gpu(self) -> bool {
        matches!(self.kind, Self::CUDA | Self::ROCM | 13)
    }

    /// The `stream` argument of `__dlpack__`, in which CUDA's default stream is 1.
    fn stream_number(self, stream: Stream) -> usize {
        if self.kind == Self::ROCM { stream.0 } else { stream.0.max(1) }
    }
}

/// `DLTensor`.
#[repr(C)]
pub struct Tensor {
    data: *mut u8,
    pub place: DlDevice,
    dimensions: i32,
    pub element: Element,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Plain {
    tensor: Tensor,
    context: *mut c_void,
    delete: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    delete: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// `DLPackExchangeAPI`, through which PyTorch gives a tensor and its stream without running Python code.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    older_and_allocator: [*const c_void; 2],
    take: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int,
    give_and_view: [*const c_void; 2],
    current_stream: unsafe extern "C" fn(i32, i32, *mut usize) -> c_int,
}

/// Another library's tensor, which lives until this is dropped.
pub struct Imported {
    tensor: NonNull<Tensor>,
    flags: u64,
    /// The stream in which it is ready, if it is on a GPU.
    pub stream: Option<Stream>,
    _owner: Owner,
}

enum Owner {
    /// A capsule that nobody has renamed deletes its tensor itself.
    Capsule(#[expect(dead_code)] Py<PyAny>),
    Exchanged(NonNull<Versioned>),
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        if let Self::Exchanged(managed) = *self {
            // SAFETY: the tensor is owned here, and its deleter may run on any thread.
            unsafe { managed.as_ref().delete.inspect(|delete| delete(managed.as_ptr())) };
        }
    }
}

impl Imported {
    /// None if the object lacks DLPack. On a GPU it is made ready in `stream`, or else in its library's current one.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, stream: Option<Stream>) -> PyResult<Option<Self>> {
        // Only `__dlpack__` orders streams, and refuses a view whose conjugation is pending.
        let suits = |it: &Self| !it.tensor().element.is_complex() && (stream.is_none() || it.stream == stream);
        match Self::exchange(object)? {
            Some(imported) if suits(&imported) => Ok(Some(imported)),
            Some(imported) => Self::request(object, stream.or(imported.stream)).map(Some),
            None if object.hasattr(intern!(object.py(), "__dlpack__"))? => Self::request(object, stream).map(Some),
            None => Ok(None),
        }
    }

    #[inline]
    fn exchange(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = object.py();
        let capsule = object.get_type().getattr_opt(intern!(py, "__dlpack_c_exchange_api__"))?;
        let table = capsule.and_then(|capsule| content::<Exchange>(&capsule, c"dlpack_exchange_api"));
        // SAFETY: the table lives as long as the process, and its version comes first.
        let Some(table) = table.filter(|table| unsafe { table.cast::<u32>().read() } == VERSION[0]) else {
            return Ok(None);
        };
        let check = |status| if status == 0 { Ok(()) } else { Err(PyErr::fetch(py)) };
        // SAFETY: the table is of the object's type, and gives a tensor for us to delete.
        unsafe {
            let (table, mut managed) = (table.as_ref(), null_mut());
            check((table.take)(object.as_ptr(), &mut managed))?;
            let managed = NonNull::new_unchecked(managed);
            let (Versioned { tensor, flags, .. }, owner) = (managed.as_ref(), Owner::Exchanged(managed));
            let mut stream = tensor.place.is_gpu().then_some(Stream(0));
            if let Some(stream) = &mut stream {
                check((table.current_stream)(tensor.place.kind, tensor.place.ordinal, &mut stream.0))?;
            }
            Ok(Some(Self { tensor: tensor.into(), flags: *flags, stream, _owner: owner }))
        }
    }

    fn request(object: &Bound<'_, PyAny>, stream: Option<Stream>) -> PyResult<Self> {
        let py = object.py();
        let (kind, ordinal) = object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
        let place = DlDevice { kind, ordinal };
        let stream = place.is_gpu().then(|| stream.map_or_else(|| announced_stream(object), Ok)).transpose()?;
        let arguments = PyDict::new(py);
        arguments.set_item(intern!(py, "stream"), stream.map(|stream| place.stream_number(stream)))?;
        arguments.set_item(intern!(py, "max_version"), (VERSION[0], VERSION[1]))?;
        let ask = || object.call_method(intern!(py, "__dlpack__"), (), Some(&arguments));
        let capsule = match ask() {
            // That is how a library from before DLPack 1.0 answers.
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                arguments.del_item("max_version").and_then(|()| ask())?
            }
            outcome => outcome?,
        };
        // SAFETY: a capsule's name says what it holds, which lives as long as it does.
        let found = unsafe {
            match content::<Versioned>(&capsule, VERSIONED_CAPSULE).map(|managed| managed.as_ref()) {
                Some(it) => (it.version[0] == VERSION[0]).then(|| (NonNull::from(&it.tensor), it.flags)),
                None => content::<Plain>(&capsule, PLAIN_CAPSULE).map(|managed| (managed.cast(), 0)),
            }
        };
        let (tensor, flags) = found.ok_or_else(|| PyBufferError::new_err("__dlpack__ gave no DLPack 1 tensor"))?;
        Ok(Self { tensor, flags, stream, _owner: Owner::Capsule(capsule.unbind()) })
    }

    #[inline]
    pub fn tensor(&self) -> &Tensor {
        // SAFETY: the owner keeps it.
        unsafe { self.tensor.as_ref() }
    }

    /// Writes to a copy would be lost.
    pub fn is_read_only(&self) -> bool {
        self.flags & (READ_ONLY | COPIED) != 0
    }
}

/// The stream that CuPy and Numba name as an array's, or else the default one.
fn announced_stream(object: &Bound<'_, PyAny>) -> PyResult<Stream> {
    let py = object.py();
    let Some(interface) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? else { return Ok(Stream(0)) };
    let number: Option<usize> = interface.call_method1(intern!(py, "get"), (intern!(py, "stream"),))?.extract()?;
    Ok(Stream(number.filter(|&number| number != 1).unwrap_or(0)))
}

fn content<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<NonNull<T>> {
    // SAFETY: the first call takes any object.
    unsafe {
        let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
        is_valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()).cast()).and_then(NonNull::new)
    }
}

impl Tensor {
    pub fn start(&self) -> *mut u8 {
        self.data.wrapping_add(self.byte_offset as usize)
    }

    fn numbers(&self, start: *const i64) -> &[i64] {
        // SAFETY: the shape and the strides have a number for each dimension, or are null.
        if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, self.dimensions as usize) } }
    }

    pub fn elements(&self) -> usize {
        self.numbers(self.shape).iter().product::<i64>() as usize
    }

    /// The length of each, and its stride in elements.
    pub fn axes(&self) -> impl Iterator<Item = (usize, isize)> {
        let (shape, strides) = (self.numbers(self.shape), self.numbers(self.strides));
        let stride =
            move |axis: usize| strides.get(axis).copied().unwrap_or_else(|| shape[axis + 1..].iter().product());
        (0..shape.len()).map(move |axis| (shape[axis] as usize, stride(axis) as isize))
    }

    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.numbers(self.shape).iter().zip(self.numbers(self.strides)).rev();
        let packed = |expected, (&len, &stride)| (len == 1 || stride == expected).then_some(expected * len);
        self.elements() == 0 || axes.try_fold(1, packed).is_some()
    }
}

/// A contiguous array of ours.
#[derive(Clone)]
pub struct Layout {
    pub address: usize,
    pub place: DlDevice,
    pub element: Element,
    pub shape: Vec<i64>,
}

/// A tensor that has been given away, and what it points to.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _kept: Box<dyn Send>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a box from `wrap`, and DLPack deletes once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

/// A library that takes the tensor renames its capsule.
unsafe extern "C" fn delete_unless_taken(capsule: *mut ffi::PyObject) {
    // SAFETY: the capsule is from `wrap`, so its name says what it holds.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED_CAPSULE.as_ptr()) != 0 {
            delete::<Versioned>(ffi::PyCapsule_GetPointer(capsule, VERSIONED_CAPSULE.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, PLAIN_CAPSULE.as_ptr()) != 0 {
            delete::<Plain>(ffi::PyCapsule_GetPointer(capsule, PLAIN_CAPSULE.as_ptr()).cast());
        }
    }
}

fn wrap<'py, M>(py: Python<'py>, name: &'static CStr, exported: Exported<M>) -> PyResult<Bound<'py, PyAny>> {
    let pointer = Box::into_raw(Box::new(exported)).cast();
    // SAFETY: the name outlives the capsule, which is a new reference.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(pointer, name.as_ptr(), Some(delete_unless_taken))) }
}

/// A capsule whose tensor keeps `owner` alive.
pub fn export<'py>(
    py: Python<'py>,
    Layout { address, place, element, shape }: Layout,
    owner: impl Send + 'static,
    is_versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let strides: Vec<i64> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
    let tensor = Tensor {
        data: address as *mut u8,
        place,
        dimensions: shape.len() as i32,
        element,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let (context, _kept) = (null_mut(), Box::new((shape, strides, owner)));
    if is_versioned {
        let managed = Versioned { version: VERSION, context, delete: Some(delete), flags: 0, tensor };
        wrap(py, VERSIONED_CAPSULE, Exported { managed, _kept })
    } else {
        wrap(py, PLAIN_CAPSULE, Exported { managed: Plain { tensor, context, delete: Some(delete) }, _kept })
    }
}
