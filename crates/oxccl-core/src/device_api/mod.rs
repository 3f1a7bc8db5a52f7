//! Device communicators: what users' own kernels need in order to communicate.

mod gin;
pub mod kernel_queues;
mod nvidia_gin;
mod requirements;

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use oxccl_bootstrap::{Failure, name_ranks};
use oxccl_gpu::Allocation;
pub use oxccl_gpu::device_api::DevComm;
use oxccl_gpu::device_api::{LAYOUT_VERSION, MAGIC, reciprocal};
use requirements::Layout;
pub use requirements::{DeviceRequirements, Granted, Resource};

use crate::access::Held;
pub use crate::access::reach::{GinType, Reach, gin_type_of};
use crate::communicator::Shared;
use crate::communicator::state::{CommState, engine_of, settle_complaints};
use crate::communicator::window::{close, open, too_many_windows, unknown_window};
use crate::config::log::logged;
use crate::memory::windows::{WindowId, has_slot};
use crate::{Communicator, Error, Result};

/// An inner error is the same on all ranks, and leaves the communicator as it was.
type Together<T> = std::result::Result<Result<T>, Failure>;

/// With all ranks, which must ask for the same. Gives where each of `resources` is too.
pub fn create_device_comm(
    comm: &Communicator,
    wanted: &DeviceRequirements,
    resources: &[Resource],
) -> Result<(DevComm, Vec<Granted>)> {
    try_device_comm(comm, wanted, resources)?
}

/// The same, with an inner error for a refusal, which all ranks get and which leaves the communicator as it was.
pub fn try_device_comm(
    comm: &Communicator,
    wanted: &DeviceRequirements,
    resources: &[Resource],
) -> Result<Result<(DevComm, Vec<Granted>)>> {
    let mut state = comm.0.lock()?;
    logged(|| create(&comm.0, &mut state, wanted, resources)).map_err(|failure| comm.0.health.fail_here(failure))
}

/// On this rank alone, once its kernels that use it have ended.
pub fn destroy_device_comm(comm: &Communicator, device_comm: &DevComm) -> Result<()> {
    let Some(mut state) = comm.0.lock_to_release() else { return Ok(()) };
    let handle = |held: &Held| state.access.table.as_ref().map(|table| table.handle(held.window.slot));
    // One that has NVIDIA's fields alone has no key, which would tell it from a later one in its slot.
    let has_key = |held: &Held| device_comm.magic != MAGIC || held.window.key() == device_comm.resource_key;
    let is_it = |held: &Held| handle(held) == Some(device_comm.resource_window) && has_key(held);
    let index = state.access.device_comms.iter().position(is_it);
    discard(&mut state, index.ok_or_else(|| Error::argument("devComm is not a live one of this communicator"))?);
    Ok(())
}

fn discard(state: &mut CommState, index: usize) {
    let mut held = state.access.device_comms.swap_remove(index);
    held.queues = None;
    close(state, held.window);
}

/// Where a window is, for this rank's kernels.
#[derive(Clone, Debug, Default)]
pub struct WindowAddresses {
    /// The `ncclWindow_t`; zero for a window in host memory.
    pub handle: u64,
    /// The start and length of each LSA rank's part, if it is mapped.
    pub parts: Vec<Option<(usize, usize)>>,
    /// The multicast address of its first byte.
    pub multimem: Option<usize>,
}

/// They hold until the window is closed.
pub fn window_addresses(comm: &Communicator, id: WindowId) -> Result<WindowAddresses> {
    let (state, reach) = (comm.0.lock_even_if_failed()?, &comm.0.reach);
    let window = state.windows.get(id).ok_or_else(unknown_window)?;
    let part = |peer: usize| match state.access.lsa_parts(window) {
        Some(parts) => Some(parts[peer]),
        None => (peer == reach.lsa_rank).then_some(window.own),
    };
    Ok(WindowAddresses {
        handle: state.access.table.as_ref().filter(|_| window.on_gpu).map_or(0, |table| table.handle(id.slot)),
        parts: (0..reach.lsa_size).map(|peer| part(peer).map(|part| (part.address, part.bytes))).collect(),
        multimem: window.multicast.as_ref().map(|multicast| multicast.start as usize),
    })
}

/// What the communicator offers to kernels.
pub fn reach_of(comm: &Communicator) -> &Reach {
    &comm.0.reach
}

fn create(
    shared: &Shared,
    state: &mut CommState,
    wanted: &DeviceRequirements,
    resources: &[Resource],
) -> Together<(DevComm, Vec<Granted>)> {
    let layout = match agree(state, Layout::new(wanted, resources, &shared.reach))? {
        Ok(layout) => layout,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let engine = engine_of(state);
    let memory = Allocation::coherent(engine.device(), layout.bytes)?;
    // SAFETY: the allocation is that long.
    unsafe { engine.clear(memory.address(), layout.bytes) }?;
    let Some(window) = open(state, memory.address() as usize, layout.bytes, true)? else {
        return Ok(Err(too_many_windows()));
    };
    state.access.device_comms.push(Held {
        window,
        queues: None,
        _memory: memory,
        rings: None,
        nvidia_rings: Vec::new(),
        expected: None,
    });
    let connected = connect(shared, state, &layout, window);
    if !matches!(connected, Ok(Ok(_))) {
        discard(state, state.access.device_comms.len() - 1);
    }
    Ok(connected?.map(|device_comm| (device_comm, layout.granted)))
}

fn agree(state: &CommState, own: std::result::Result<Layout, String>) -> Together<Layout> {
    let complaint = settle_complaints(state, "create a device communicator", own.as_ref().err().cloned())?;
    let (Ok(layout), None) = (own, &complaint) else { return Ok(Err(Error::usage(complaint.unwrap_or_default()))) };
    let digests = state.all_gather("compare device requirements", &layout.digest())?;
    let unlike: Vec<_> = (0..digests.len()).filter(|&rank| digests[rank] != digests[0]).collect();
    Ok(match unlike.is_empty() {
        true => Ok(layout),
        false => Err(Error::usage(format!(
            "the device requirements, NCCL_GIN_TYPE or OXCCL_GIN_KERNEL_QUEUES of {} differ from rank 0's",
            name_ranks(&unlike)
        ))),
    })
}

fn connect(shared: &Shared, state: &mut CommState, layout: &Layout, window: WindowId) -> Together<DevComm> {
    let registered = state.windows.get(window).expect("it has just been opened");
    let (resources, mut complaint) = (registered.own.address as u64, registered.shared.as_ref().err().cloned());
    let is_flat = registered.flat.is_some();
    if layout.multimem {
        complaint = complaint.or(use_multicast(state, window)?.err());
    }
    if layout.is_for_nvidia && !is_flat {
        complaint
            .get_or_insert("the peers cannot be mapped as NVIDIA's kernels need them; NCCL_DEBUG=INFO says why".into());
    }
    if let Some(complaint) = settle_complaints(state, "map a device communicator", complaint)? {
        return Ok(Err(Error::usage(complaint)));
    }

    let registered = state.windows.get(window).expect("it has just been opened");
    let (reach, flat_resources) = (&shared.reach, state.access.flatten(registered));
    let table = state.access.table.as_ref().expect("the resources are a window");
    let ((windows, window_bytes), [abort_flag, gave_up, left_ranks]) =
        (table.layout(), engine_of(state).device_status().flag_addresses());
    let mut device_comm = DevComm {
        magic: MAGIC,
        version: LAYOUT_VERSION,
        rank: reach.rank as u32,
        ranks: reach.size as u32,
        lsa_rank: reach.lsa_rank as u32,
        lsa_size: reach.lsa_size as u32,
        ranks_reciprocal: reciprocal(reach.size as u32),
        lsa_size_reciprocal: reciprocal(reach.lsa_size as u32),
        window_list: table.list(),
        resource_window: table.handle(window.slot),
        flat_resources,
        lsa_multimem: table.multimem_base(),
        lsa_barrier: layout.lsa_barriers[0],
        hybrid_lsa_barrier: layout.lsa_barriers[1],
        gin_strides: [1; 2],
        has_strong_signals: 1,
        cft_teams: [[0, 1]; 2],
        abort_flag,
        resources,
        resource_key: window.key(),
        windows,
        gave_up,
        left_ranks,
        window_bytes: window_bytes as u32,
        first_on_host: reach.first_local_rank as u32,
        ..DevComm::zeroed()
    };
    if layout.is_for_nvidia && !std::mem::replace(&mut state.access.has_nvidia_kernels, true) {
        shared.health.loses_calls_unseen.store(true, Relaxed);
        state.windows.registered.iter().for_each(|window| state.access.warn_unless_flat(window));
    }
    let Some(plan) = &layout.gin else { return Ok(Ok(device_comm)) };
    Ok(gin::connect(shared, state, plan, window, &mut device_comm)?.map(|()| device_comm))
}

/// Gives a multicast mapping to the windows that all ranks of the GPUs' local communicator still have, and to all later
/// ones. Only the one that is `needed` must get it.
fn use_multicast(
    state: &mut CommState,
    needed: WindowId,
) -> std::result::Result<std::result::Result<(), String>, Failure> {
    let held = state.local.of_gpus().all_gather("compare windows", &state.windows.held_slots())?;
    let CommState { local, gpu: Some(gpu), windows, access, .. } = state else { return Ok(Ok(())) };
    windows.registered.sort_by_key(|window| std::cmp::Reverse(window.id.serial));
    for window in &mut windows.registered {
        if window.on_gpu && held.iter().all(|slots| has_slot(slots, window.id.slot)) {
            match access.add_multicast(window, local.of_gpus(), &gpu.engine)? {
                Err(reason) if window.id == needed => return Ok(Err(format!("cannot set up multimem: {reason}"))),
                outcome => outcome.unwrap_or_else(|reason| window.warn_of_no_multicast(&reason)),
            }
        }
    }
    access.uses_multicast = true;
    Ok(Ok(()))
}
