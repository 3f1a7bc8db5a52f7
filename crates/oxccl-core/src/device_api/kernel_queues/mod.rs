//! GIN's back ends whose kernels drive the queue themselves: GDA on a NIC, and SDMA on AMD's copy engines.
//!
//! - **The host only sets up and watches.** It makes the queues, tells kernels where they are, and looks for errors.
//! - **Each queue proves itself** with a put and a signal before a device communicator is handed out.
//! - **All ranks settle each step together**, so a refusal is the same on all, and leaves the communicator working.

mod gda;
mod proof;
mod sdma;

use std::mem::offset_of;
use std::sync::Arc;

pub use gda::{NoGda, find_nic, open_registry};
use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::device_api::{DevComm, PinnedPages, QueueRecord};

use super::requirements::GinPlan;
use super::{GinType, Together};
use crate::Error;
use crate::access::kernel_queues::KernelQueues;
use crate::communicator::Shared;
use crate::communicator::state::{CommState, engine_of};

/// Well within the 16 bits in which a NIC counts, and within what it allows.
const MOST_DEPTH: usize = 4096;
/// A put, its signal and its counter go with one doorbell.
const LEAST_DEPTH: usize = 4;

/// An inner error is a reason to refuse, and the same on all ranks.
type Settled<T> = Result<Result<T, String>, Failure>;

pub fn refusal(kind: GinType, reason: &str) -> Error {
    let name = if kind == GinType::Gda { "GDA" } else { "SDMA" };
    Error::new(FailureKind::System, format!("GIN's {name} back end does not work: {reason}"))
}

/// With all ranks: gives kernels their queues in `comm`, which is otherwise complete and has the proxy's `rings`. There
/// are none if `kind` is the copy engine and the GPUs have no SDMA.
pub fn connect(
    shared: &Shared,
    state: &mut CommState,
    plan: &GinPlan,
    kind: GinType,
    rings: &Arc<PinnedPages>,
    comm: &mut DevComm,
) -> Together<Option<KernelQueues>> {
    let (Some(area), false) = (&plan.kernel_queues, kind == GinType::Proxy) else { return Ok(Ok(None)) };
    let depth = plan.depth.clamp(LEAST_DEPTH, MOST_DEPTH);
    let made = match kind {
        GinType::Gda => gda::connect(state, plan.contexts, depth, comm.resource_key)?.map(Some),
        _ => sdma::connect(state, plan.contexts.min(shared.config.settings.gin_channels), depth)?,
    };
    let queues = match made {
        Ok(Some(queues)) => queues,
        Ok(None) => return Ok(Ok(None)),
        Err(reason) => return Ok(Err(refusal(kind, &reason))),
    };
    let peers = if kind == GinType::Gda { shared.reach.size } else { shared.reach.lsa_size };
    comm.kernel_queues = peers as u32;

    // The queues are in rows of one for each peer, and contexts take the rows in turn.
    let records_at = comm.resources + area.records as u64;
    let record = |number: usize| {
        let counts = number % queues.len() * size_of::<QueueRecord>() + offset_of!(QueueRecord, own_counts);
        queues[number % queues.len()].record(depth, records_at + counts as u64)
    };
    let records: Vec<_> = (0..plan.contexts * peers).map(record).collect();
    // SAFETY: the resources have room for that many.
    unsafe { engine_of(state).write(records_at, &records) }?;

    if let Err(reason) = proof::run(shared, state, comm, [plan.scratch, area.marks], &queues[..peers], &queues)? {
        return Ok(Err(refusal(kind, &reason)));
    }
    let refusals = state
        .access
        .registry
        .as_ref()
        .filter(|_| kind == GinType::Gda)
        .map(|it| it.refusals(plan.contexts, plan.depth, rings));
    Ok(Ok(Some(KernelQueues::watch(&shared.health, &shared.reach, queues, refusals))))
}
