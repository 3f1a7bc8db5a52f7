//! NCCL's C interface, as an adapter over `oxccl_core::raw`. The headers in `include/` document the functions.
//!
//! - **Handles are keys, never addresses**, so a stale or wild one is refused and not followed.
//! - **A call's path is one thread-local access**: the thread's group and its latest communicator are kept together,
//!   so nothing is allocated, locked or counted before `oxccl` gets the call.
//! - **What may wait for peers is a task**, which runs at once, at the end of the group, or in the background.

#[macro_use]
mod boundary;

mod collectives;
mod comm;
mod device_api;
mod device_release;
mod error;
mod experts;
mod group;
mod handle;
mod memory;
mod one_sided;
mod operator;
mod parameters;
mod pointer;
mod queries;
mod rccl;
mod refused;
mod rms_norm;
mod setup;
mod task;
mod versioned;
