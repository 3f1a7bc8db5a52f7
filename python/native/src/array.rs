//! The arrays of one call, borrowed from whatever library made them.

use std::fmt::Arguments;

use oxccl_core::raw::{self, DataType, Stream};
use oxccl_core::{Communicator, Device};
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::dlpack::{DlDevice, Imported};
use crate::element::Element;
use crate::error::refusal;

/// Contiguous memory that stays valid while its call's [`Loans`] are held.
#[derive(Clone, Copy)]
pub struct Array<'a, 'py> {
    /// The name of its parameter.
    pub name: &'static str,
    object: &'a Bound<'py, PyAny>,
    pub address: usize,
    pub bytes: usize,
    pub item_bytes: usize,
    pub element: Element,
}

impl Array<'_, '_> {
    pub fn elements(&self) -> usize {
        self.bytes / self.item_bytes.max(1)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address) < (self.address + self.bytes).min(other.address + other.bytes)
    }

    /// Its type, as its own library says it.
    #[cold]
    pub fn type_name(&self) -> String {
        let name = ["dtype", "format", "typecode"].into_iter().find_map(|name| self.object.getattr(name).ok());
        name.map_or_else(|| format!("elements of {} bytes", self.item_bytes), |name| name.to_string())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

enum Loan {
    Buffer(Buffer),
    Tensor(Imported),
}

/// Keeps a call's arrays alive and in place.
#[derive(Default)]
pub struct Loans(Vec<Loan>);

// SAFETY: a loan is only ever dropped, which takes the GIL where that is needed.
unsafe impl Send for Loans {}

/// Borrows a call's arrays, and sees that they have one type and one device.
pub struct Borrower<'a, 'py> {
    call: &'static str,
    device: Device,
    first: Option<Array<'a, 'py>>,
    /// The first array's, if that is on the GPU.
    pub stream: Option<Stream>,
    pub loans: Loans,
    /// Whether the caller checks the types of the arrays from now on.
    pub mixes_types: bool,
}

impl<'a, 'py> Borrower<'a, 'py> {
    #[inline]
    pub fn new(call: &'static str, device: Device) -> Self {
        Self { call, device, first: None, stream: None, loans: Loans::default(), mixes_types: false }
    }

    #[cold]
    pub fn refuse(&self, flaw: Arguments<'_>) -> PyErr {
        refusal(self.call, flaw)
    }

    pub fn borrow(
        &mut self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        access: Access,
    ) -> PyResult<Array<'a, 'py>> {
        self.lend(name, object, access, false)
    }

    /// Also takes a tensor with gaps, and gives the length of each axis and its stride in bytes.
    pub fn borrow_strided(
        &mut self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        access: Access,
    ) -> PyResult<(Array<'a, 'py>, Vec<(usize, isize)>)> {
        let array = self.lend(name, object, access, true)?;
        let Some(Loan::Tensor(imported)) = self.loans.0.last() else {
            return Err(self.refuse(format_args!("`{name}` is a buffer, and not a tensor")));
        };
        Ok((array, imported.tensor().axes().map(|(len, stride)| (len, stride * array.item_bytes as isize)).collect()))
    }

    #[inline]
    fn lend(
        &mut self,
        name: &'static str,
        object: &'a Bound<'py, PyAny>,
        access: Access,
        may_have_gaps: bool,
    ) -> PyResult<Array<'a, 'py>> {
        let loan = self.take(name, object)?;
        let (start, sizes, is_read_only, is_contiguous, place, stream) = match &loan {
            Loan::Buffer(it) => {
                let element = Element::of_format(it.format(), it.item_bytes());
                let sizes = element.map(|element| (element, it.item_bytes(), it.bytes()));
                (it.start(), sizes, it.is_read_only(), it.is_contiguous(), DlDevice::HOST, None)
            }
            Loan::Tensor(imported) => {
                let it = imported.tensor();
                let sizes = it.element.bytes().map(|bytes| (it.element, bytes, bytes * it.elements()));
                (it.start(), sizes, imported.is_read_only(), it.is_contiguous(), it.place, imported.stream)
            }
        };
        let Some((element, item_bytes, bytes)) = sizes else {
            return Err(self.refuse(format_args!("`{name}` holds Python objects, or elements of less than a byte")));
        };
        if !is_contiguous && !may_have_gaps {
            return Err(self.refuse(format_args!("`{name}` is not contiguous in C order; pass a contiguous copy")));
        }
        if is_read_only && access == Access::Write {
            return Err(self.refuse(format_args!("`{name}` is read-only, but the call writes to it")));
        }
        let is_on_own_gpu = place.is_gpu() && self.device == Device::Gpu(place.ordinal as usize);
        if !place.is_host() && !is_on_own_gpu {
            return Err(self.misplaced(name, place));
        }
        let array = Array { name, object, address: start.addr(), bytes, item_bytes, element };
        match self.first {
            None => (self.first, self.stream) = (Some(array), stream),
            Some(first) => self.compare(&first, &array, stream)?,
        }
        self.loans.0.push(loan);
        Ok(array)
    }

    /// Refuses an array of another type, or with the other kind of float8 than the call's device has.
    pub fn expect_type(&self, array: &Array<'_, '_>, wanted: DataType, comm: &Communicator) -> PyResult<()> {
        let is_fnuz = || self.stream.and(raw::gpu_of(comm)).is_some_and(|gpu| raw::driver::hip::has_fnuz(gpu.info()));
        if array.element.real() == Some(wanted) && array.element.is_fnuz().is_none_or(|kind| kind == is_fnuz()) {
            return Ok(());
        }
        let kind = if wanted == DataType::F8E4M3 && is_fnuz() { "fnuz" } else { "" };
        Err(self.refuse(format_args!("`{}` holds {}, not {wanted}{kind}", array.name, array.type_name())))
    }

    #[inline]
    fn take(&self, name: &str, object: &Bound<'_, PyAny>) -> PyResult<Loan> {
        let buffer_error = match Buffer::of(object) {
            Some(Ok(buffer)) => return Ok(Loan::Buffer(buffer)),
            // CuPy's type has buffers, but only for some memory.
            other => other.and_then(Result::err),
        };
        let py = object.py();
        match (Imported::of(object, self.stream), buffer_error) {
            (Ok(Some(tensor)), _) => Ok(Loan::Tensor(tensor)),
            (Err(cause), _) | (_, Some(cause)) if !cause.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                Err(cause)
            }
            (Err(cause), _) | (_, Some(cause)) => {
                let error = self.refuse(format_args!("`{name}` does not share its memory: {}", cause.value(py)));
                error.set_cause(py, Some(cause));
                Err(error)
            }
            (Ok(None), None) => {
                let kind = object.get_type().name()?;
                Err(self.refuse(format_args!("`{name}` is a {kind}, with neither the buffer protocol nor DLPack")))
            }
        }
    }

    fn compare(&self, first: &Array<'_, '_>, next: &Array<'_, '_>, stream: Option<Stream>) -> PyResult<()> {
        let (one, other) = (first.name, next.name);
        if stream.is_some() != self.stream.is_some() {
            return Err(self.refuse(format_args!("`{one}` and `{other}` must both be on the GPU, or both on the CPU")));
        }
        if !self.mixes_types && (first.element, first.item_bytes) != (next.element, next.item_bytes) {
            let (this, that) = (first.type_name(), next.type_name());
            return Err(self.refuse(format_args!("`{one}` holds {this}, but `{other}` holds {that}")));
        }
        Ok(())
    }

    #[cold]
    fn misplaced(&self, name: &str, place: DlDevice) -> PyErr {
        let there =
            if place.is_gpu() { format!("cuda:{}", place.ordinal) } else { format!("DLPack device {}", place.kind) };
        let here = crate::communicator::device_name(self.device);
        self.refuse(format_args!("`{name}` is on {there}, but the communicator is on {here}"))
    }
}
