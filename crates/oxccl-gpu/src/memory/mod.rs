//! The memory that kernels use: heaps, windows, registered buffers and pinned pages.

pub mod allocation;
pub mod device_heaps;
pub mod device_status;
pub mod export;
pub mod geometry;
pub mod heap;
pub mod launch_times;
pub mod multicast;
pub mod pinned;

use oxccl_bootstrap::{Failure, LocalComm};

/// With all ranks: the complaint of the lowest rank that has one.
pub fn first_complaint(local: &LocalComm, step: &str, own: Option<String>) -> Result<Option<String>, Failure> {
    Ok(local.all_gather(step, &own)?.into_iter().flatten().next())
}
