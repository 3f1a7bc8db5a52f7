//! Runs oxccl's plans on GPUs: drivers, kernel compiler and kernels.
//!
//! - **Set-up does all that can wait.** It maps every peer's heap and loads every kernel, so an enqueue is one launch.
//! - **Kernels keep their own sequence numbers**, in device memory, so a captured launch is right on every replay.
//! - **Flags, and data for one rank, are pushed** into its heap. Staged data for many is written once and read by each.
//! - **Kernels and the host talk through a pinned [`DeviceStatus`]**, which a kernel reads only while it waits.
//!
//! This crate is a part of `oxccl` and has no stable interface of its own.

mod connect;
mod copies;
pub mod device_api;
pub mod driver;
pub mod kernels;
mod launch;
mod layout;
mod memory;
mod modelled;
mod peer_memory;
mod self_check;

pub use connect::Options;
pub use copies::{COPY_SLOTS_BYTES, Chunk, Copier, MAX_COPY_HOSTS, Schedule, Segment};
pub use launch::Engine;
pub use launch::collective::{Buffer, Collective, GroupCall, Scale, touched_by_peers};
pub use launch::experts::{ExpertLaunch, ExpertLauncher, ExpertMemory};
pub use launch::group::Collectives;
pub use launch::port::{PortQueue, PortSetup};
pub use launch::refusals::Refusals;
pub use launch::template::Template;
pub use launch::transfers::Transfer;
pub use layout::experts::EXPERT_QUEUE_DEPTH;
pub use layout::{MAX_WINDOWS, SIGNALS};
pub use memory::allocation::Allocation;
pub use memory::device_status::{DeviceStatus, HopWait, KernelWait};
pub use memory::geometry::{CAPTURED_SLOTS, MAX_BUFFERS};
pub use memory::launch_times::LaunchTimes;
pub use modelled::local_gpus;
pub use peer_memory::registered::{Export, PeerBuffer, ViewRows, extents_of};
pub use peer_memory::window::PeerWindow;

impl From<driver::DriverError> for oxccl_bootstrap::Failure {
    fn from(error: driver::DriverError) -> Self {
        Self::new(oxccl_bootstrap::FailureKind::Device, Vec::new(), error.0)
    }
}
