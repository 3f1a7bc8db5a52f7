//! What set-up would arrive at on a machine that is only described.

use oxccl_bootstrap::UniqueId;
use oxccl_plan::net::Staging;
use oxccl_plan::{Collective, LocalGpus, Placement};

use crate::driver::USUAL_CACHE_BYTES;
use crate::launch::budget::{Budget, MOST_CHANNELS};
use crate::memory::geometry::{Needs, cache_share};

/// The local communicator of ranks on distinct GPUs, of which there are from 1 to 72, if every link that is allowed
/// works.
pub fn local_gpus<'a>(
    placement: Placement<'a>,
    staging: Staging,
    is_rack: bool,
    summed_in_switch: &[Collective],
) -> LocalGpus<'a> {
    // A rank with a GPU to itself holds no share of it, so the identities do not matter.
    let channels = Budget::take([0; 16], &UniqueId::from_name("model"), 1, usize::MAX).blocks;
    let channels = channels.max(placement.blocks_for_links(summed_in_switch).min(MOST_CHANNELS));
    let (cache, is_uneven) = (cache_share(USUAL_CACHE_BYTES, 1), placement.is_uneven());
    let needs = Needs { ranks: placement.gpus.len(), channels, cache, staging, is_uneven, is_rack };
    let geometry = needs.geometry(0, !placement.uses_host_memory());
    LocalGpus {
        channels: geometry.channels(),
        memory_bandwidth: placement.machine.gpus()[placement.gpus[0].0].memory_bandwidth,
        staging_bytes: geometry.staging_bytes(),
        helpers: geometry.helpers(),
        ll: geometry.ll_sizes(cache),
        placement,
    }
}
