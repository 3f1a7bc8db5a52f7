//! Element types and operators.

use oxccl_core::raw::{DataType, Scale};

use crate::buffer::Loans;
use crate::{Buffer, Error, Result};

pub mod sealed {
    use super::{Loans, Result, Scale};

    pub trait Element {
        #[doc(hidden)]
        const DATA_TYPE: oxccl_core::raw::DataType;
    }

    pub trait Reduction<T> {
        /// The operator, and its scalar.
        #[doc(hidden)]
        fn parts<'a>(self, loans: &mut Loans<'a>) -> Result<(oxccl_core::raw::Op, Scale)>
        where
            Self: 'a;
    }
}

/// One of the twelve types that calls carry.
pub trait Element: sealed::Element + bytemuck::Pod + Send + Sync {}

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {$(
        impl Element for $type {}
        impl sealed::Element for $type {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )*};
}

elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64, f32 => F32, f64 => F64);
elements!(half::f16 => F16, half::bf16 => Bf16, float8::F8E4M3 => F8E4M3, float8::F8E5M2 => F8E5M2);

/// How a reduction combines the ranks' elements: an [`Op`], a [`ScaledSum`] or a [`ScaledSumAt`].
pub trait Reduction<T>: sealed::Reduction<T> {}

/// A built-in operator. Integers wrap, fp8 saturates, and a NaN in any input gives NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum, in rank order.
    Sum,
    /// The product, in rank order.
    Prod,
    /// The greatest.
    Max,
    /// The least.
    Min,
    /// The sum divided by the number of ranks; for integers, toward zero.
    Avg,
}

impl<T> Reduction<T> for Op {}
impl<T> sealed::Reduction<T> for Op {
    #[inline]
    fn parts<'a>(self, _: &mut Loans<'a>) -> Result<(oxccl_core::raw::Op, Scale)>
    where
        Self: 'a,
    {
        Ok((oxccl_core::raw::Op::ALL[self as usize], Scale::Value(0)))
    }
}

/// A sum in which this rank's input counts times this scalar. Each rank gives its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScaledSum<T>(pub T);

impl<T: Element> Reduction<T> for ScaledSum<T> {}
impl<T: Element> sealed::Reduction<T> for ScaledSum<T> {
    fn parts<'a>(self, _: &mut Loans<'a>) -> Result<(oxccl_core::raw::Op, Scale)>
    where
        Self: 'a,
    {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&self.0));
        Ok((oxccl_core::raw::Op::ScaledSum, Scale::Value(u64::from_le_bytes(bytes))))
    }
}

/// As [`ScaledSum`], with the scalar in a [`Buffer`] of one element, in the same kind of memory as the call's others.
/// It is read when the call runs, so on a GPU an earlier kernel can write it, and each replay of a graph reads it anew.
#[derive(Debug)]
pub struct ScaledSumAt<'b, B: ?Sized>(pub &'b B);

impl<T: Element, B: Buffer<T> + ?Sized> Reduction<T> for ScaledSumAt<'_, B> {}
impl<T: Element, B: Buffer<T> + ?Sized> sealed::Reduction<T> for ScaledSumAt<'_, B> {
    fn parts<'a>(self, loans: &mut Loans<'a>) -> Result<(oxccl_core::raw::Op, Scale)>
    where
        Self: 'a,
    {
        let scalar = self.0.lend(loans);
        match scalar.len {
            1 => Ok((oxccl_core::raw::Op::ScaledSum, Scale::At(scalar.start as u64))),
            len => Err(Error::argument(format!("the scalar of a scaled sum has {len} elements, not 1"))),
        }
    }
}
