//! Dispatch to experts and combine on host memory, by the protocol of [`oxccl_plan::experts`] with one block.
//!
//! Nothing here waits. The caller carries out the puts that a sending half gives, and sees that every rank's sending
//! half has arrived before it runs the receiving half. It also keeps a host's ranks in step through a combine's rounds.

mod combine;
mod dispatch;
mod windows;

pub use windows::{ExpertPut, ExpertWindows};
