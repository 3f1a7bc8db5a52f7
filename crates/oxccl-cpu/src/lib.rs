//! Runs oxccl's plans on host memory.
//!
//! - **A collective is a series of steps with all peers.** Each pair of ranks swaps two slots on every step, so a rank
//!   writes into the lines that it has just read and needs no credits. Every step carries the call's fingerprint.
//! - **Broadcasts that keep their root go through one ring** that all ranks read, and take no step.
//! - **Sends go through a ring** for each ordered pair, apart from the collectives.
//! - **The executor runs programs**: a group's small calls, and every call that crosses hosts.
//! - **Nothing below the driver blocks.** Algorithms are state machines, so one thread can drive many ranks, and one
//!   loop holds all spinning, sleeping and watching for failure.
//! - **Results are exact**: folded in rank order, in a wide type, and rounded once.
//!
//! Arguments are trusted: `oxccl` checks them. This crate is a part of `oxccl` and has no stable interface of its own.

mod broadcast_ring;
mod collective;
mod engine;
mod executor;
mod experts;
mod kernel;
mod layout;
mod pipe;
mod presence;
mod protocol;
mod stepper;
mod transfer;
mod tuning;
mod watch;
mod windows;
mod work;

pub use engine::driver::{Batch, run_batches};
pub use engine::{Engine, Work};
pub use executor::{Compiled, Group, GroupCall, Net};
pub use experts::{ExpertPut, ExpertWindows};
pub use kernel::{fold_bias, normalize, simd_level};
pub use tuning::domain;
pub use watch::{Monitor, Need};
pub use work::{Buffer, Collective, Transfer};
