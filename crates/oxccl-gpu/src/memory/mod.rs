//! The memory that kernels use: heaps, windows, registered buffers and pinned pages.

pub mod allocation;
pub mod device_status;
pub mod geometry;
pub mod heap;
pub mod launch_times;
pub mod pinned;
