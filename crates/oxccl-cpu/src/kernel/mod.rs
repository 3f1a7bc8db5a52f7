//! The loops that touch data: copies, and reductions for every type, operator and instruction set.

mod calculator;
mod copy;
mod element;
mod float_mode;
mod fold;
mod norm;
mod number;
mod prefetch;
mod reducer;
mod select;
mod stager;
mod string;

pub(crate) use calculator::{Calculator, Run};
pub(crate) use copy::{Store, copy, copy_and_refill};
pub use norm::normalize;
pub(crate) use prefetch::{claim_lines, fetch_lines};
pub(crate) use reducer::Reducer;
pub use select::simd_level;
pub(crate) use stager::Stager;
