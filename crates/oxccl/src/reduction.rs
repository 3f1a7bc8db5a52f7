//! Operators.

use oxccl_core::raw::{self, Scale};

use crate::buffer::Loans;
use crate::{Buffer, Element, Error, Result};

pub mod sealed {
    use super::{Loans, Result, Scale, raw};

    pub trait Reduction<T> {
        /// The operator, and its scalar.
        #[doc(hidden)]
        fn parts<'a>(self, loans: &mut Loans<'a>) -> Result<(raw::Op, Scale)>
        where
            Self: 'a;
    }
}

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
    fn parts<'a>(self, _: &mut Loans<'a>) -> Result<(raw::Op, Scale)>
    where
        Self: 'a,
    {
        Ok((raw::Op::ALL[self as usize], Scale::Value(0)))
    }
}

/// A sum in which this rank's input counts times this scalar. Each rank gives its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScaledSum<T>(pub T);

impl<T: Element> Reduction<T> for ScaledSum<T> {}
impl<T: Element> sealed::Reduction<T> for ScaledSum<T> {
    fn parts<'a>(self, _: &mut Loans<'a>) -> Result<(raw::Op, Scale)>
    where
        Self: 'a,
    {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&self.0));
        Ok((raw::Op::ScaledSum, Scale::Value(u64::from_le_bytes(bytes))))
    }
}

/// As [`ScaledSum`], with the scalar in a [`Buffer`] of one element, in the same kind of memory as the call's others.
/// It is read when the call runs, so on a GPU an earlier kernel can write it, and each replay of a graph reads it anew.
#[derive(Debug)]
pub struct ScaledSumAt<'b, B: ?Sized>(pub &'b B);

impl<T: Element, B: Buffer<T> + ?Sized> Reduction<T> for ScaledSumAt<'_, B> {}
impl<T: Element, B: Buffer<T> + ?Sized> sealed::Reduction<T> for ScaledSumAt<'_, B> {
    fn parts<'a>(self, loans: &mut Loans<'a>) -> Result<(raw::Op, Scale)>
    where
        Self: 'a,
    {
        let scalar = self.0.lend(loans);
        match scalar.len {
            1 => Ok((raw::Op::ScaledSum, Scale::At(scalar.start as u64))),
            len => Err(Error::argument(format!("the scalar of a scaled sum has {len} elements, not 1"))),
        }
    }
}
