//! Element types.

use oxccl_core::raw::DataType;

pub mod sealed {
    pub trait Element {
        #[doc(hidden)]
        const DATA_TYPE: super::DataType;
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
