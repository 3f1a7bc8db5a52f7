//! Makes SDMA's queues: one of a copy engine for each channel and each rank of the LSA team.

use super::Settled;
use crate::access::driven::{Driven, Engine};
use crate::communicator::state::{CommState, engine_of, settle_complaints};

/// With all ranks. There are none if any rank's GPU is of another kind.
pub fn connect(state: &CommState, channels: usize, depth: usize) -> Settled<Option<Vec<Driven>>> {
    let (reach, device) = (state.access.reach, engine_of(state).device());
    let gpus = state.local.of_gpus().all_gather("locate GPUs for SDMA", &device.info().uuid)?;
    let make = |lsa_rank: usize| {
        let leaves_gpu = gpus[reach.first_local_rank + lsa_rank] != device.info().uuid;
        let peer = reach.rank - reach.lsa_rank + lsa_rank;
        let offer = device.create_sdma_queue(depth, leaves_gpu).map_err(|error| error.0)?;
        Ok(offer.map(|queue| Driven { peer, engine: Engine::Sdma(queue) }))
    };
    let made: Result<Result<Vec<_>, String>, String> =
        (0..channels).flat_map(|_| 0..reach.lsa_size).map(make).collect();
    if let Some(reason) = settle_complaints(state, "make SDMA queues", made.as_ref().err().cloned())? {
        let queues = channels * reach.lsa_size;
        return Ok(Err(format!("{reason}; it takes {queues} queues, one for each channel and rank of the LSA team")));
    }
    let made = made.expect("no rank has complained");
    Ok(Ok(match settle_complaints(state, "ask for SDMA", made.as_ref().err().cloned())? {
        None => made.ok(),
        Some(reason) => {
            tracing::info!("GIN's proxy feeds the copy engines, since there is no SDMA: {reason}");
            None
        }
    }))
}
