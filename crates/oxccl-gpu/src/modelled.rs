//! What set-up would arrive at on a machine that is only described.

use oxccl_bootstrap::UniqueId;
use oxccl_plan::GpuTeam;
use oxccl_topo::{GpuId, Machine};

use crate::launch::budget::Budget;
use crate::memory::geometry::Geometry;

/// The team of a rank on each of `gpus`, which are distinct, can map one another's memory, and number from 1 to 64.
pub fn team_on<'a>(machine: &Machine, gpus: &'a [GpuId], least_staging_bytes: usize) -> GpuTeam<'a> {
    // A rank with a GPU to itself holds no share of it, so the identities do not matter.
    let budget = Budget::take([0; 16], &UniqueId::from_name("model"), 1, usize::MAX);
    let geometry = Geometry::new(0, gpus.len(), budget.blocks, 1, least_staging_bytes);
    GpuTeam {
        gpus,
        channels: geometry.channels(),
        memory_bandwidth: machine.gpus()[gpus[0].0].memory_bandwidth,
        through_host: false,
        staging_bytes: geometry.0.staging_area_bytes as usize,
        packets: geometry.packet_sizes(1),
    }
}
