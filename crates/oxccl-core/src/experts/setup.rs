//! The making of an expert buffer, by all ranks together.

use oxccl_bootstrap::{Failure, name_ranks};
use oxccl_gpu::device_api::{QUEUE_COUNTS_BYTES, QUEUE_DONE};
use oxccl_gpu::driver::hip;
use oxccl_gpu::{Allocation, EXPERT_QUEUE_DEPTH, ExpertLauncher, ExpertMemory};
use oxccl_plan::DataType;
use oxccl_plan::experts::{ExpertPlan, ExpertShape};
use oxccl_proxy::{Carrier, place};

use super::engines::{ExpertEngine, OnCpu, OnGpu};
use crate::communicator::Shared;
use crate::communicator::state::{CommState, engine_of, settle_complaints};
use crate::communicator::window::{close, open, too_many_windows};
use crate::memory::allocation::Memory;
use crate::memory::windows::WindowId;
use crate::port::remote_signals::{new_rings, queue_in};
use crate::{Error, Result};

/// An inner error is the same on all ranks, and leaves the communicator as it was.
pub fn create(
    shared: &Shared,
    state: &mut CommState,
    (shape, data_type, on_gpu): (ExpertShape, DataType, bool),
) -> std::result::Result<Result<(ExpertPlan, WindowId, ExpertEngine)>, Failure> {
    discard_unused(state);
    if let Some(refusal) = agree(shared, state, shape, data_type, on_gpu)? {
        return Ok(Err(refusal));
    }
    let cluster = shared.selector(on_gpu).cluster();
    let blocks = if on_gpu { cluster.blocks() } else { 1 };
    let mut plan = ExpertPlan::new(shape, data_type, cluster.layout(), shared.reach.rank, blocks);

    // The queue's counts and the kernels' state follow the window.
    let memory = if on_gpu {
        let bytes = plan.window_bytes + QUEUE_COUNTS_BYTES + ExpertLauncher::state_bytes(&plan);
        let memory = Allocation::coherent(engine_of(state).device(), bytes)?;
        // SAFETY: the allocation is that long.
        unsafe { engine_of(state).clear(memory.address(), bytes) }?;
        Memory::Gpu(memory)
    } else {
        Memory::new(None, plan.window_bytes).map_err(Error::into_failure)?
    };
    let Some(window) = open(state, memory.address().addr(), plan.window_bytes, on_gpu)? else {
        return Ok(Err(too_many_windows()));
    };
    state.access.kept.push((window, Box::new(memory)));
    plan.buffer = window.serial;

    let parts = &state.windows.get(window).expect("it has just been opened").shared;
    let start = |local_rank: Option<usize>| Some(parts.as_ref().ok()?.0[local_rank?].address);
    let starts: Vec<_> = plan.peers.iter().map(|peer| start(peer.local_rank).unwrap_or(0)).collect();
    if let Some(reason) = settle_complaints(state, "map an expert buffer", parts.as_ref().err().cloned())? {
        discard(state, window);
        return Ok(Err(Error::usage(format!("an expert buffer needs memory that a host's ranks share, but {reason}"))));
    }
    let engine = match on_gpu {
        true => ExpertEngine::Gpu(Box::new(load(state, &plan, window, &starts)?)),
        false => ExpertEngine::Cpu(OnCpu::new(starts, window.key())),
    };
    // A rank that loads kernels may wait for those of another on its GPU, so none is launched before all have.
    state.barrier("finish making an expert buffer")?;
    Ok(Ok((plan, window, engine)))
}

/// Frees the buffers that have been dropped, and that no graph has any more.
pub fn discard_unused(state: &mut CommState) {
    let unused = Vec::from_iter(state.access.dropped.extract_if(.., |(_, lease)| lease.strong_count() == 0));
    unused.into_iter().for_each(|(window, _)| discard(state, window));
}

fn discard(state: &mut CommState, window: WindowId) {
    close(state, window);
    state.access.kept.retain(|(other, _)| *other != window);
}

fn agree(
    shared: &Shared,
    state: &CommState,
    shape: ExpertShape,
    data_type: DataType,
    on_gpu: bool,
) -> std::result::Result<Option<Error>, Failure> {
    let lacks_gpu = (on_gpu && state.gpu.is_none()).then(|| "the communicator is on the CPU".into());
    let flaw = shape.flaw(data_type, shared.reach.size).or(lacks_gpu);
    if let Some(flaw) = settle_complaints(state, "make an expert buffer", flaw)? {
        return Ok(Some(Error::argument(format!("expert buffer: {flaw}"))));
    }
    let ExpertShape { experts, top_k, hidden, max_tokens } = shape;
    let has_fnuz = shared.gpu.as_ref().is_some_and(|(gpu, _)| hip::has_fnuz(gpu.info()));
    let device = if !on_gpu {
        "CPU"
    } else if has_fnuz {
        "GPU, whose fp8 is FNUZ"
    } else {
        "GPU"
    };
    let own =
        format!("top {top_k} of {experts} experts for {max_tokens} tokens of {hidden} x {data_type} on the {device}");
    let all = state.all_gather("compare expert buffers", &own)?;
    let Some(other) = all.iter().find(|other| **other != all[0]) else { return Ok(None) };
    let ranks: Vec<_> = (0..all.len()).filter(|&rank| all[rank] == *other).collect();
    let (first, who) = (&all[0], name_ranks(&ranks));
    Ok(Some(Error::usage(format!("the expert buffer differs between ranks:\n  rank 0: {first}\n  {who}: {other}"))))
}

fn load(
    state: &mut CommState,
    plan: &ExpertPlan,
    window: WindowId,
    starts: &[usize],
) -> std::result::Result<OnGpu, Failure> {
    let (counts, mut queue) = ((starts[plan.rank] + plan.window_bytes) as u64, None);
    if let Some(proxy) = state.access.proxy.as_ref().filter(|_| plan.spans_hosts()) {
        let (ring, done) = (new_rings(engine_of(state), 1, EXPERT_QUEUE_DEPTH)?, counts + QUEUE_DONE as u64);
        // SAFETY: the count is in the window's allocation.
        proxy.add_queue(unsafe { queue_in(&ring, 0, EXPERT_QUEUE_DEPTH, window.key(), Carrier::OneSided, done) });
        queue = Some([ring.address(), counts]);
        state.access.kept.push((window, Box::new((ring, proxy.handle().expect_kernels()))));
    }
    let memory = ExpertMemory {
        windows: starts,
        place: place(window.key(), 0),
        state: counts + QUEUE_COUNTS_BYTES as u64,
        queue,
    };
    // SAFETY: the communicator keeps all of that until the buffer's kernels and graphs are gone.
    let launcher = unsafe { ExpertLauncher::load(engine_of(state), plan, &memory) }?;
    Ok(OnGpu { launcher, lease: Default::default(), capture: None })
}
