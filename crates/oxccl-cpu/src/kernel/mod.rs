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
mod tokens;

pub(crate) use calculator::{Calculator, Run};
pub(crate) use copy::{Store, copy, copy_and_refill};
pub use norm::{fold_bias, normalize};
pub(crate) use prefetch::{claim_lines, fetch_lines};
pub(crate) use reducer::Reducer;
pub use select::simd_level;
pub(crate) use stager::Stager;
pub(crate) use tokens::{add_rows, quantize};
