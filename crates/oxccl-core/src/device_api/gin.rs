//! Sets up GIN for a device communicator: picks a back end for each kind of peer, checks it, and hands the queues to
//! the proxy.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use oxccl_bootstrap::{Failure, FailureKind, LocalComm};
use oxccl_gpu::device_api::{DevComm, ProxyKernels, QUEUE_COUNTS_BYTES, QUEUE_DONE};

use super::requirements::GinPlan;
use super::{GinType, Reach, Together, kernel_queues};
use crate::Error;
use crate::communicator::Shared;
use crate::communicator::state::{CommState, engine_of, settle_complaints};
use crate::memory::windows::WindowId;
use crate::port::remote_signals::{new_rings, queue_in};
use oxccl_proxy::{Carrier, Proxy};

/// With all ranks: fills in GIN's part of `comm`, whose resources are `window`.
pub fn connect(
    shared: &Shared,
    state: &mut CommState,
    plan: &GinPlan,
    window: WindowId,
    comm: &mut DevComm,
) -> Together<()> {
    let (reach, settings, device) = (&shared.reach, &shared.config.settings, engine_of(state).device().clone());
    let gpus = state.all_gather("locate GPUs for GIN", &device.info().uuid)?;
    let first_rank = reach.rank - reach.lsa_rank;
    let lsa_gpus = &gpus[first_rank..][..reach.lsa_size];

    let mut kind = plan.kind.unwrap_or(GinType::CopyEngine);
    if kind == GinType::Gda {
        match kernel_queues::open_registry(state, settings)? {
            Ok(true) => {}
            Ok(false) => kind = GinType::Proxy,
            Err(reason) => return Ok(Err(kernel_queues::refusal(kind, &reason))),
        }
    } else if kind == GinType::CopyEngine {
        let has_atomics = lsa_gpus.iter().map(|gpu| device.has_atomics_with(gpu)).collect::<Result<Vec<_>, _>>()?;
        let lacking = has_atomics.iter().position(|&has| has == Some(false));
        let complaint =
            lacking.map(|peer| format!("the link to the GPU of rank {} carries no atomics", first_rank + peer));
        let refusal =
            |reason| Error::new(FailureKind::System, format!("GIN's copy-engine back end does not work: {reason}"));
        match settle_complaints(state, "ask for atomics between GPUs", complaint)? {
            Some(reason) if plan.kind.is_some() => return Ok(Err(refusal(reason))),
            Some(reason) => {
                tracing::info!("GIN uses its proxy within the host too: {reason}");
                kind = GinType::Proxy;
            }
            None => {
                if let Some(reason) = check_links(state, reach, plan, window)? {
                    return Ok(Err(refusal(reason)));
                }
            }
        }
    }

    let queues = if plan.nvidia.is_some() { 0 } else { 2 * plan.contexts };
    let rings = new_rings(engine_of(state), queues.max(1), plan.depth)?;
    let (needs_connections, mut expected) = (kind == GinType::Proxy || reach.lsa_size < reach.size, None);
    if kind != GinType::Gda {
        let needs_sockets = needs_connections && state.control_plane.is_none();
        let lacks_sockets = needs_sockets && !std::mem::replace(&mut state.access.has_local_sockets, true);
        let proxy = state.access.ensure_proxy(&state.windows.registered, &shared.health, &device)?;
        if lacks_sockets {
            add_local_sockets(proxy, &state.local)?;
        }
        if kind == GinType::CopyEngine {
            let shares_gpu = lsa_gpus.iter().map(|gpu| *gpu == gpus[reach.rank]).collect();
            proxy.use_engines(settings.gin_channels, first_rank, shares_gpu)?;
        }
        for number in 0..queues {
            let carrier =
                if number % 2 == 0 { Carrier::Engine(number / 2 % settings.gin_channels) } else { Carrier::OneSided };
            let done = comm.resources + (plan.queues + number * QUEUE_COUNTS_BYTES + QUEUE_DONE) as u64;
            // SAFETY: the count is in the resources, which are that window.
            proxy.add_queue(unsafe { queue_in(&rings, number, plan.depth, window.key(), carrier, done) });
        }
        let scratch = comm.resources + plan.scratch as u64;
        // SAFETY: the resources have that room.
        unsafe {
            proxy.rehearse(scratch)?;
            if needs_connections || plan.nvidia.is_some() {
                proxy.stage_for_kernels(scratch)?;
            }
        }
        expected = Some(proxy.handle().expect_kernels());
    }

    let sharers = gpus.iter().filter(|gpu| **gpu == gpus[reach.rank]).count();
    let [rail_barrier, world_barrier, hybrid_rail_barrier, hybrid_dense_barrier] = plan.barriers;
    *comm = DevComm {
        rail_barrier,
        world_barrier,
        hybrid_rail_barrier,
        hybrid_dense_barrier,
        signals: plan.signals,
        counters: plan.counters,
        contexts: plan.contexts as u32,
        cells: plan.cells as u64,
        queues: plan.queues as u64,
        rings: rings.address(),
        queue_depth: plan.depth as u32,
        store_bytes: settings.gin_store_bytes.min(u32::MAX as usize) as u32,
        roomy_blocks: (device.info().multiprocessors / sharers) as u32,
        lsa_back_end: kind as u32,
        other_back_end: if kind == GinType::Gda { kind } else { GinType::Proxy } as u32,
        proxies_address_signals: needs_connections.into(),
        ..*comm
    };
    let queues = match kernel_queues::connect(shared, state, plan, kind, &rings, comm)? {
        Ok(queues) => queues,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let for_nvidia = plan.nvidia.as_ref().zip(state.access.proxy.as_ref());
    let nvidia_rings = for_nvidia.map(|(nvidia, proxy)| nvidia.connect(engine_of(state), proxy, plan.cells, comm));
    let nvidia_rings = nvidia_rings.transpose()?.unwrap_or_default();
    let held = state.access.device_comms.last_mut().expect("this one is the newest");
    (held.rings, held.nvidia_rings, held.queues, held.expected) = (Some(rings), nvidia_rings, queues, expected);
    tracing::info!(
        "GIN has {} contexts, with back end {kind:?} within each LSA team of {}",
        plan.contexts,
        reach.lsa_size
    );
    state.barrier("finish setting up GIN").map(Ok)
}

/// Each rank marks two words on every rank of its LSA team, in the ways of a signal and of a large put. Gives the first
/// mark that has not arrived anywhere.
fn check_links(state: &CommState, reach: &Reach, plan: &GinPlan, window: WindowId) -> Result<Option<String>, Failure> {
    let (engine, stamp) = (engine_of(state), window.serial);
    let Some(Ok((parts, _))) = state.windows.get(window).map(|window| &window.shared) else { return Ok(None) };
    let words = |lsa_rank: usize| (parts[reach.first_local_rank + lsa_rank].address + plan.stamps) as u64;
    let own_marks: Vec<_> = (0..reach.lsa_size).map(|peer| words(peer) + 16 * reach.lsa_rank as u64).collect();
    let mut marks = vec![[0u64; 2]; reach.lsa_size];
    // SAFETY: every rank's resources have two words for each rank there.
    unsafe {
        ProxyKernels::load(engine)?.stamp(engine, &own_marks, stamp)?;
        own_marks.iter().try_for_each(|&mark| engine.copy(mark + 8, own_marks[reach.lsa_rank], 8))?;
        state.local.of_gpus().barrier("check the links for GIN")?;
        engine.read(words(reach.lsa_rank), &mut marks)?;
    }
    let complaint = marks.iter().position(|&mark| mark != [stamp; 2]).map(|peer| {
        let what = if marks[peer][0] == stamp { "a copy" } else { "an atomic add" };
        format!("{what} from rank {} did not arrive", reach.rank - reach.lsa_rank + peer)
    });
    settle_complaints(state, "judge the links for GIN", complaint)
}

/// A socket to each other rank of `local`, where there is no control plane to make streams.
fn add_local_sockets(proxy: &Proxy, local: &LocalComm) -> Result<(), Failure> {
    let rank = local.rank();
    // In each round, a rank offers one end of a pair to the rank that far above it.
    for distance in 1..local.size() {
        let pair = (rank + distance < local.size()).then(UnixStream::pair).transpose()?;
        local.share_descriptors("connect the proxies", pair.as_ref().map(|(_, far)| far.as_fd()), |peer, socket| {
            if peer + distance == rank { proxy.add_socket(peer, socket.into()) } else { Ok(()) }
        })?;
        pair.map(|(near, _)| proxy.add_socket(rank + distance, near)).transpose()?;
    }
    Ok(())
}
