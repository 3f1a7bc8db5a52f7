//! The arithmetic of the types in which reductions accumulate. It has no branches, so that it becomes vector code.

use std::num::NonZeroU16;

pub(super) trait Number: Copy {
    const ZERO: Self;

    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    /// Integers truncate toward zero.
    fn divide(self, divisor: NonZeroU16) -> Self;
}

macro_rules! integers {
    ($($integer:ty),* => |$value:ident, $divisor:ident| $divide:expr) => {$(
        impl Number for $integer {
            const ZERO: Self = 0;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn divide(self, divisor: NonZeroU16) -> Self {
                let ($value, $divisor) = (self, divisor.get());
                $divide
            }
        }
    )*};
}

/// Vectors divide only floats. With a mantissa this much wider, rounding cannot carry a quotient to the next integer.
macro_rules! divide_in {
    ($float:ty, $value:ident, $divisor:ident) => {{
        let quotient = <$float>::from($value) / <$float>::from($divisor);
        // SAFETY: the divisor is at least one, so the quotient is finite and no further from zero than the value.
        unsafe { quotient.to_int_unchecked() }
    }};
}

integers!(i8, u8 => |value, divisor| divide_in!(f32, value, divisor));
integers!(i32, u32 => |value, divisor| divide_in!(f64, value, divisor));
integers!(i64, u64 => |value, divisor| value / Self::from(divisor));

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Number for $float {
            const ZERO: Self = 0.0;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }

            /// The two choices differ only for zeros and NaNs, where joining their bits gives -0 and a NaN.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one_way = if self < other { self } else { other };
                let other_way = if other < self { other } else { self };
                Self::from_bits(one_way.to_bits() | other_way.to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }

            #[inline(always)]
            fn divide(self, divisor: NonZeroU16) -> Self {
                self / Self::from(divisor.get())
            }
        }
    )*};
}

floats!(f32, f64);
