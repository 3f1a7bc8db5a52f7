//! Picks the reduction kernel for a type, an operator and this processor.

use multiversion::target::{match_target, target_cfg_f};
use multiversion::{inherit_target, multiversion};
use oxccl_plan::{DataType, Op};

use super::element::{self, Bf16, Element, F8E4M3, F8E5M2};
use super::fold::{AVERAGE, FoldArgs, GREATEST, LEAST, PRODUCT, SCALED_SUM, SUM, fold};

/// Runs a job whose sources and targets are valid.
pub(super) type Kernel = unsafe fn(&FoldArgs<'_>);

/// The kernels for one instruction set.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    name: &'static str,
    pub select: fn(DataType, Op) -> Kernel,
}

/// The vector instructions that reductions use on this processor.
pub fn simd_level() -> &'static str {
    kernels().name
}

/// Signed integers share the kernels of unsigned ones where the bits are the same.
macro_rules! by_op {
    ($op:expr, $element:ty, $unsigned:ty, $large:literal, $small:literal) => {
        match $op {
            Op::Sum => kernel::<$unsigned, SUM, $large, $small>,
            Op::Avg => kernel::<$element, AVERAGE, $large, $small>,
            Op::Max => kernel::<$element, GREATEST, $large, $small>,
            Op::Min => kernel::<$element, LEAST, $large, $small>,
            Op::Prod => kernel::<$unsigned, PRODUCT, $large, $small>,
            Op::ScaledSum => kernel::<$unsigned, SCALED_SUM, $large, $small>,
        }
    };
}

/// NEON is a part of every AArch64, so the plain build uses it.
///
/// The macros see only the features that a target spells out, not those that they imply.
#[multiversion(targets("x86_64+avx+avx512f+avx512bw+avx512dq+avx512vl+f16c", "x86_64+avx+avx2+f16c"))]
pub(super) fn kernels() -> Kernels {
    const HAS_AVX: bool = target_cfg_f!(target_feature = "avx");

    #[inherit_target]
    unsafe fn kernel<E: Element, const OP: u8, const LARGE: usize, const SMALL: usize>(job: &FoldArgs<'_>) {
        // SAFETY: the job is valid, and an element is chosen only where the processor has its instructions.
        unsafe { fold::<E, OP, LARGE, SMALL, HAS_AVX>(job) }
    }

    let select = |data_type, op| -> Kernel {
        match data_type {
            DataType::I8 => by_op!(op, i8, u8, 128, 32),
            DataType::U8 => by_op!(op, u8, u8, 128, 32),
            DataType::I32 => by_op!(op, i32, u32, 32, 8),
            DataType::U32 => by_op!(op, u32, u32, 32, 8),
            DataType::I64 => by_op!(op, i64, u64, 16, 4),
            DataType::U64 => by_op!(op, u64, u64, 16, 4),
            DataType::F32 => by_op!(op, f32, f32, 32, 8),
            DataType::F64 => by_op!(op, f64, f64, 16, 4),
            DataType::Bf16 => match_target! {
                "x86_64+avx512f" => by_op!(op, Bf16, Bf16, 128, 16),
                _ => by_op!(op, Bf16, Bf16, 32, 16),
            },
            DataType::F8E4M3 => by_op!(op, F8E4M3, F8E4M3, 32, 32),
            DataType::F8E5M2 => by_op!(op, F8E5M2, F8E5M2, 32, 32),
            DataType::F16 => match_target! {
                "x86_64+avx512f" => by_op!(op, element::F16x16, element::F16x16, 128, 16),
                "x86_64+f16c" => by_op!(op, element::F16c, element::F16c, 32, 8),
                _ => by_op!(op, element::F16, element::F16, 32, 8),
            },
            _ => unreachable!("no kernel reduces {data_type}"),
        }
    };
    let name = match_target! {
        "x86_64+avx512f" => "AVX-512",
        "x86_64+avx2" => "AVX2",
        "x86_64+sse2" => "SSE2",
        "aarch64+neon" => "NEON",
        _ => "scalar",
    };
    Kernels { name, select }
}
