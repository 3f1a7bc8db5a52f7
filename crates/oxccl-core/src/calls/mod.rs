//! A caller's single calls and groups, on their way through a communicator to its engines.

pub mod batch;
mod bias;
pub mod in_call;
pub mod one_sided;
pub mod options;
pub mod rms_norm;
pub mod run;
