//! Sends a put and a signal through every queue, in limited time, and looks at what has arrived.

use std::time::{Duration, Instant};

use oxccl_gpu::device_api::{DevComm, ProofKernel};

use super::Settled;
use crate::access::driven::Driven;
use crate::communicator::Shared;
use crate::communicator::state::{CommState, engine_of, settle_complaints};

/// Longer than a NIC takes to give up, so that its reason is the one that is told.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a rank puts. No two of its bytes are alike, so a wrong order shows.
fn stamp(rank: usize) -> u64 {
    0x0123_4567_89ab_cdef ^ rank as u64
}

/// With all ranks. `places` are the offsets that `proof.cu` takes, and `row` has one of the `queues` for each peer.
pub fn run(
    shared: &Shared,
    state: &CommState,
    comm: &DevComm,
    places: [usize; 2],
    row: &[Driven],
    queues: &[Driven],
) -> Settled<()> {
    let (engine, rank, patience) =
        (engine_of(state), shared.reach.rank, shared.config.settings.setup_timeout.min(PATIENCE));
    let [source, marks_at] = places.map(|offset| comm.resources + offset as u64);
    let kernel = ProofKernel::load(engine)?;
    // SAFETY: the resources have that word.
    unsafe { engine.write(source, &[stamp(rank)]) }?;
    state.barrier("start to try GIN's queues")?;

    let (started, fault) = (Instant::now(), || queues.iter().find_map(|queue| queue.fault(rank)));
    let is_hopeless = || started.elapsed() > patience || shared.health.control_block.has_failed() || fault().is_some();
    // SAFETY: the queues are connected, and the resources have the marks.
    let has_ended = unsafe { kernel.run(engine, comm, places, is_hopeless) }?;
    let elapsed = started.elapsed();
    let complaint = fault().or_else(|| (!has_ended).then(|| format!("a put and its signal took over {patience:?}")));
    if let Some(reason) = settle_complaints(state, "try GIN's queues", complaint)? {
        return Ok(Err(reason));
    }

    let mut marks = vec![[0u64; 2]; comm.contexts as usize * row.len()];
    // SAFETY: the resources have that many.
    unsafe { engine.read(marks_at, &mut marks) }?;
    let complaint = marks.iter().zip(row.iter().cycle()).find_map(|(&[put, signal], &Driven { peer, .. })| {
        let checks = [("put", put, stamp(peer)), ("signal", signal, 1 + peer as u64)];
        let (what, found, expected) = checks.into_iter().find(|(_, found, expected)| found != expected)?;
        Some(format!("a {what} from rank {peer} left {found:#x}, and not {expected:#x}"))
    });
    let complaint = settle_complaints(state, "judge GIN's queues", complaint)?;
    if complaint.is_none() {
        tracing::info!(
            "the kernels of rank {rank} drive {} queues, which passed their test in {elapsed:.1?}",
            queues.len()
        );
    }
    Ok(complaint.map_or(Ok(()), Err))
}
