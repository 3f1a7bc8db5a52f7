//! What the C interface tells its callers about communicators.

use crate::{Communicator, UniqueId};

/// The most ranks of a communicator.
pub const MAX_WORLD: usize = oxccl_plan::MAX_WORLD;
const _: () = assert!(MAX_WORLD == oxccl_bootstrap::MAX_WORLD && oxccl_plan::MAX_RANKS == oxccl_bootstrap::MAX_RANKS);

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
    comm.next_growth().0.is_for_same_team(&id.0)
}
