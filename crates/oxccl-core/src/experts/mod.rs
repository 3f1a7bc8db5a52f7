//! Dispatch of tokens to experts, and the combine of their results. [`oxccl_plan::experts`] has the protocol.

mod buffer;
mod check;
mod engines;
mod setup;

pub use buffer::ExpertBuffer;
pub use check::{ExpertWork, Operand};
