//! What a script does to arrays in host memory between its calls.

use half::{bf16, f16};
use oxccl_core::raw::DataType;
use pyo3::prelude::*;

use crate::array::Access::{Read, Write};
use crate::array::Borrower;

type Object<'py> = Bound<'py, PyAny>;

/// Work on arrays that have been checked, which is ready to run for as long as they are borrowed.
pub enum Step {
    /// The destination and the source, the axes that differ between them, and the bytes that lie together in both.
    Copy([usize; 2], Vec<Axis>, usize),
    /// The destination and the source, their bytes, and the operator.
    Bitwise([usize; 2], usize, Bitwise),
    Scale(usize, usize, DataType, f64),
}

/// A length, and its strides in bytes.
pub struct Axis(usize, [isize; 2]);

pub enum Bitwise {
    And,
    Or,
    Xor,
}

impl Step {
    pub fn copy<'a, 'py>(
        arrays: &mut Borrower<'a, 'py>,
        out: &'a Object<'py>,
        array: &'a Object<'py>,
    ) -> PyResult<Self> {
        let (out, to) = arrays.borrow_strided("out", out, Write)?;
        let (array, from) = arrays.borrow_strided("array", array, Read)?;
        if !to.iter().map(|axis| axis.0).eq(from.iter().map(|axis| axis.0)) {
            return Err(arrays.refuse(format_args!("`out` and `array` differ in shape")));
        }
        let paired = to.iter().zip(&from).map(|(to, from)| Axis(to.0, [to.1, from.1]));
        let (mut axes, mut run) = (Vec::from_iter(paired.filter(|axis| axis.0 != 1)), out.item_bytes);
        if out.bytes > 0 && axes.iter().any(|axis| axis.1[0] == 0) {
            return Err(arrays.refuse(format_args!("several elements of `out` share their memory")));
        }
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.1[0].abs()));
        while let Some(Axis(len, _)) = axes.pop_if(|axis| axis.1 == [run as isize; 2]) {
            run *= len;
        }
        Ok(Self::Copy([out.address, array.address], axes, run))
    }

    pub fn bitwise<'a, 'py>(
        arrays: &mut Borrower<'a, 'py>,
        out: &'a Object<'py>,
        array: &'a Object<'py>,
        op: &str,
    ) -> PyResult<Self> {
        let (out, array) = (arrays.borrow("out", out, Write)?, arrays.borrow("array", array, Read)?);
        let op = match op {
            "and" => Bitwise::And,
            "or" => Bitwise::Or,
            "xor" => Bitwise::Xor,
            _ => return Err(arrays.refuse(format_args!("`op` is {op:?}, not and, or or xor"))),
        };
        if out.bytes != array.bytes || out.overlaps(&array) {
            return Err(arrays.refuse(format_args!("`out` and `array` differ in size, or overlap")));
        }
        Ok(Self::Bitwise([out.address, array.address], out.bytes, op))
    }

    pub fn scale<'a, 'py>(arrays: &mut Borrower<'a, 'py>, array: &'a Object<'py>, factor: f64) -> PyResult<Self> {
        let array = arrays.borrow("array", array, Write)?;
        match array.element.carrier() {
            float @ (DataType::F64 | DataType::F32 | DataType::F16 | DataType::Bf16) => {
                Ok(Self::Scale(array.address, array.bytes / float.size(), float, factor))
            }
            _ => Err(arrays.refuse(format_args!("`array` holds {}, which cannot be scaled", array.type_name()))),
        }
    }

    /// # Safety
    /// Its arrays must still be borrowed.
    pub unsafe fn run(&self) {
        // SAFETY: the places are those of the arrays' elements.
        unsafe {
            match *self {
                Self::Copy(starts, ref axes, run) => match run {
                    0 => {}
                    // With a known length, each of these is one move.
                    2 => walk(starts, axes, &|to, from| to.copy_from(from, 2)),
                    4 => walk(starts, axes, &|to, from| to.copy_from(from, 4)),
                    8 => walk(starts, axes, &|to, from| to.copy_from(from, 8)),
                    _ => walk(starts, axes, &|to, from| to.copy_from(from, run)),
                },
                Self::Bitwise([to, from], bytes, ref op) => {
                    let other = |at| (from as *const u8).add(at).read();
                    match op {
                        Bitwise::And => update(to, bytes, |at, byte: u8| byte & other(at)),
                        Bitwise::Or => update(to, bytes, |at, byte: u8| byte | other(at)),
                        Bitwise::Xor => update(to, bytes, |at, byte: u8| byte ^ other(at)),
                    }
                }
                // Small floats are multiplied in f32, as PyTorch does it.
                Self::Scale(start, count, data_type, factor) => match data_type {
                    DataType::F64 => update(start, count, |_, it: f64| it * factor),
                    DataType::F32 => update(start, count, |_, it: f32| it * factor as f32),
                    DataType::F16 => update(start, count, |_, it: f16| f16::from_f32(it.to_f32() * factor as f32)),
                    _ => update(start, count, |_, it: bf16| bf16::from_f32(it.to_f32() * factor as f32)),
                },
            }
        }
    }
}

/// Visits each pair of places.
fn walk(starts: [usize; 2], axes: &[Axis], visit: &impl Fn(*mut u8, *const u8)) {
    let Some((Axis(len, strides), inner)) = axes.split_first() else { return visit(starts[0] as _, starts[1] as _) };
    for index in 0..*len as isize {
        let [to, from] = [0, 1].map(|side| starts[side].wrapping_add_signed(index * strides[side]));
        if inner.is_empty() { visit(to as _, from as _) } else { walk([to, from], inner, visit) }
    }
}

/// # Safety
/// So many elements must be writable at `start`.
unsafe fn update<T>(start: usize, count: usize, new: impl Fn(usize, T) -> T) {
    for index in 0..count {
        // SAFETY: the caller vouches for the element.
        unsafe {
            let element = (start as *mut T).add(index);
            element.write_unaligned(new(index, element.read_unaligned()));
        }
    }
}
