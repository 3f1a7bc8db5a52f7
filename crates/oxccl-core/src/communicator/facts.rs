//! What the C interface and the command tell their users about communicators.

use oxccl_bootstrap::Interface;

use crate::{Communicator, UniqueId};

/// The most ranks of a communicator.
pub const MAX_WORLD: usize = oxccl_plan::MAX_WORLD;
const _: () =
    assert!(MAX_WORLD == oxccl_bootstrap::MAX_WORLD && oxccl_plan::MAX_HOST_RANKS == oxccl_bootstrap::MAX_RANKS);

/// Whether some thread is in a call, which giving up a window would have to wait for.
pub fn is_in_call(comm: &Communicator) -> bool {
    comm.0.is_locked()
}

/// A number that is the same on all ranks, and tells the communicator from others.
pub fn hash_of(comm: &Communicator) -> u64 {
    super::hash_of_id(&comm.0.id)
}

/// This rank's place among those on its host, and their number.
pub fn place_on_host(comm: &Communicator) -> (usize, usize) {
    (comm.0.health.local_rank, comm.0.health.rank_table.local.len())
}

/// Whether `id` is the one for the communicator's next growth, from any of its ranks.
pub fn is_growth_id(comm: &Communicator, id: &UniqueId) -> bool {
    comm.next_growth().0.is_for_same_comm(&id.0)
}

/// What `NCCL_NET` calls the transport between its hosts, and this rank's interfaces to them.
pub fn network_of(comm: &Communicator) -> Option<(String, Vec<Interface>)> {
    let name = comm.0.lock_even_if_failed().ok()?.access.network.clone()?;
    Some((name, comm.0.health.control_plane.as_ref()?.interfaces()))
}

/// Whether its GPUs stage data in host memory, since they do not all map one another's.
pub fn is_through_host(comm: &Communicator) -> bool {
    comm.0.lock_even_if_failed().is_ok_and(|state| state.gpu.as_ref().is_some_and(|gpu| gpu.engine.is_through_host()))
}
