//! Memory that all ranks register together.

use std::sync::Arc;

use bytemuck::Zeroable;
use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::MAX_WINDOWS;
use oxccl_gpu::device_api::RegisteredPart;
use oxccl_gpu::driver::Stream;
use oxccl_os::SharedMemory;

use crate::access::registry::register;
use crate::communicator::state::{CommState, engine_of, settle_complaints};
use crate::config::log::logged;
use crate::exec::check::check_range;
use crate::memory::Span;
use crate::memory::allocation::{Memory, find_host_memory};
use crate::memory::host::HostWindow;
use crate::memory::identity::Identity;
use crate::memory::retirements::Mappings;
use crate::memory::windows::{RegisteredWindow, WindowId};
use crate::{Communicator, Error, Result};

/// With all ranks: registers memory as a window, so that large calls on it need no staging. Unless every rank's buffer
/// lies in a [`Memory`], or on a GPU in other exportable memory, the window works but is staged.
///
/// # Safety
/// The memory must stay valid until the window is closed or the rank has left, and peers' puts may write to it until then.
pub unsafe fn open_window(comm: &Communicator, address: *mut u8, bytes: usize, on_gpu: bool) -> Result<WindowId> {
    check_range("a window", address, bytes)?;
    let mut state = comm.0.lock()?;
    let opened = open(&mut state, address.addr(), bytes, on_gpu);
    opened.map_err(|failure| comm.0.health.fail_here(failure))?.ok_or_else(too_many_windows)
}

pub(crate) fn too_many_windows() -> Error {
    Error::usage(format!("a communicator has at most {MAX_WINDOWS} windows at once"))
}

/// Gives up a window on this rank alone. No call of this rank's may still use it.
pub fn close_window(comm: &Communicator, id: WindowId) -> Result<()> {
    let Some(mut state) = comm.0.lock_to_release() else { return Ok(()) };
    state.windows.get(id).ok_or_else(unknown_window)?;
    close(&mut state, id);
    Ok(())
}

pub(crate) fn unknown_window() -> Error {
    Error::argument("the window is not registered with this communicator")
}

pub(crate) fn close(state: &mut CommState, id: WindowId) {
    let Some(window @ &RegisteredWindow { on_gpu, .. }) = state.windows.get(id) else { return };
    state.access.withdraw(window, state.gpu.as_ref().map(|gpu| &gpu.engine));
    state.windows.remove(id, state.local.control_block(), state.local.rank());
    if state.windows.writers.refusals.set(id.slot, on_gpu) {
        state.tell_refusals();
    }
}

pub(crate) fn open(
    state: &mut CommState,
    address: usize,
    bytes: usize,
    on_gpu: bool,
) -> std::result::Result<Option<WindowId>, Failure> {
    let maps = crate::config::settings::Settings::get().is_ok_and(|settings| settings.maps_windows);
    let offers = state.all_gather("register a window", &(state.windows.held_slots(), bytes, maps))?;
    let (held, lens, maps): (Vec<_>, Vec<_>, Vec<_>) = offers.into_iter().collect();
    let Some(id) = state.windows.next_id(&held) else { return Ok(None) };
    if state.windows.writers.refusals.set(id.slot, false) {
        state.tell_refusals();
    }
    let (mut flat, mut host) = (None, None);
    let shared = match (&mut state.gpu, on_gpu) {
        (Some(_), true) if maps.contains(&false) => Err("NCCL_WIN_ENABLE is 0".into()),
        (Some(gpu), true) => gpu
            .engine
            .share_window(state.local.of_gpus(), id.slot, address as u64, bytes)?
            .inspect(|peers| flat = peers.flat)
            .map(|peers| (peers.starts.iter().map(|&start| start as usize).collect(), Box::new(peers) as Mappings)),
        (None, true) => {
            return Err(Failure::new(FailureKind::InvalidUsage, Vec::new(), "a CPU communicator has no GPU windows"));
        }
        (_, false) => share_host_window(state, id.slot, address, bytes)?.map(|(own, starts, mappings)| {
            host = Some(own);
            (starts, mappings)
        }),
    };
    if let Err(reason) = &shared {
        logged(|| tracing::info!("calls on the window at {address:#x} are staged: {reason}"));
    }
    let (own, local) = (Span { address, bytes }, if on_gpu { state.local.of_gpus() } else { &state.local });
    let shared = shared.map(|(starts, mappings): (Vec<usize>, _)| {
        let part = |(local_rank, address)| Span { address, bytes: lens[local.world_rank(local_rank)] };
        let mut parts: Vec<_> = starts.into_iter().enumerate().map(part).collect();
        parts[local.rank()] = own;
        (parts, mappings)
    });
    let identity = state.gpu.as_ref().filter(|_| on_gpu).map(|gpu| Identity::of(gpu.engine.device(), [address as u64]));
    let mut window = RegisteredWindow { id, own, on_gpu, host, identity, lens, shared, flat, multicast: None };
    let published = state.access.publish(&mut window, local, state.gpu.as_ref().map(|gpu| &gpu.engine));
    // Nobody may put before every proxy knows the window.
    if let Err(failure) = published
        .and_then(|()| register_window(state, &window))
        .and_then(|()| state.barrier("finish registering a window"))
    {
        state.access.withdraw(&window, state.gpu.as_ref().map(|gpu| &gpu.engine));
        return Err(failure);
    }
    state.windows.registered.push(window);
    Ok(Some(id))
}

/// This rank's memory and where each peer's part starts; or why the window cannot be shared, which is the same on all ranks.
type Parts = std::result::Result<(Arc<HostWindow>, Vec<usize>, Mappings), String>;

fn share_host_window(
    state: &mut CommState,
    slot: usize,
    address: usize,
    bytes: usize,
) -> std::result::Result<Parts, Failure> {
    let local = &state.local;
    let own = find_host_memory(address, bytes)
        .and_then(|(offset, memory)| Some((offset, memory.lend(local.control_block())?)));
    let offsets = local.all_gather("size a host window", &own.as_ref().map(|(offset, _)| *offset))?;
    let (Some((_, own)), Some(offsets)) = (own, offsets.iter().copied().collect::<Option<Vec<_>>>()) else {
        let rank = local.world_rank(offsets.iter().position(Option::is_none).unwrap_or_default());
        return Ok(Err(format!(
            "the buffer of rank {rank} is not within one allocation from ncclMemAlloc that can be shared"
        )));
    };
    let mut bases = vec![address as *mut u8; local.size()];
    let mut peers = Vec::new();
    local.share_descriptors("map a host window", own.shared().descriptor(), |peer, descriptor| {
        let memory = SharedMemory::open(descriptor)?;
        bases[peer] = memory.as_ptr().wrapping_add(offsets[peer]);
        peers.push(memory);
        Ok(())
    })?;
    let starts = bases.iter().map(|&base| base as usize).collect();
    state.cpu.engine.add_window(slot, bases);
    Ok(Ok((own, starts, Box::new(peers))))
}

/// `len` zeros that peers can map, on the GPU if there is a stream, and their bytes.
///
/// # Safety
/// The stream must be live.
pub unsafe fn allocate<T>(comm: &Communicator, len: usize, stream: Option<Stream>) -> Result<(usize, Memory)> {
    let bytes = len.checked_mul(size_of::<T>());
    let bytes = bytes.ok_or_else(|| Error::argument(format!("the size of {len} elements overflows")))?;
    let gpu = comm.0.gpu.as_ref().map(|(gpu, _)| gpu);
    let memory = Memory::new(gpu.filter(|_| stream.is_some()), bytes)?;
    if let Some((gpu, stream)) = gpu.zip(stream) {
        // SAFETY: the memory is that long, and the fill has ended before it can be dropped.
        unsafe { gpu.fill(memory.address() as u64, 0, bytes.max(1), stream).and_then(|()| gpu.synchronize(stream)) }
            .map_err(Error::of)?;
    }
    Ok((bytes, memory))
}

/// A window with its memory. It keeps its rank in the communicator.
pub struct WindowRegistration {
    comm: Communicator,
    id: WindowId,
    memory: Memory,
}

impl WindowRegistration {
    /// On the GPU if there is a stream. Peers may put as soon as the window is open, so it is zeroed before that.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn new<T>(comm: &Communicator, len: usize, stream: Option<Stream>) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let allocated = unsafe { allocate::<T>(comm, len, stream) };
        // The other ranks are waiting for this one's part.
        let (bytes, memory) = allocated.map_err(|error| comm.0.health.fail_here(error.into_failure()))?;
        // SAFETY: the memory is kept until the window is closed.
        let id = unsafe { open_window(comm, memory.address(), bytes.max(1), stream.is_some()) }?;
        Ok(Self { id, comm: comm.clone(), memory })
    }

    /// Its first byte.
    pub fn address(&self) -> *mut u8 {
        self.memory.address()
    }

    /// Its id, if it is of `comm`.
    pub fn id_in(&self, comm: &Communicator) -> Result<WindowId> {
        let is_own = self.comm.is(comm);
        if is_own { Ok(self.id) } else { Err(Error::argument("the window is of another communicator")) }
    }
}

impl Drop for WindowRegistration {
    fn drop(&mut self) {
        close_window(&self.comm, self.id).expect("the window is open until now");
    }
}

/// With all ranks: opens a window to the NICs, if the communicator uses GDA.
pub fn register_window(state: &CommState, window: &RegisteredWindow) -> std::result::Result<(), Failure> {
    let Some(registry) = &state.access.registry else { return Ok(()) };
    let engine = engine_of(state);
    let own = match window.on_gpu {
        // SAFETY: the registration ends with the window.
        true => unsafe { register(registry.nic, &**engine.device(), window.own.address, window.own.bytes) },
        false => Err("it is in host memory".into()),
    };
    let entry = match settle_complaints(state, "register a window for GDA", own.as_ref().err().cloned())? {
        Some(reason) => Err(reason),
        None => {
            let own = own.expect("no rank has complained");
            let parts = state.all_gather("swap a window's keys", &(window.own.address as u64, own.keys()))?;
            let part =
                |((start, keys), &bytes)| RegisteredPart { start, bytes: bytes as u64, keys, ..Zeroable::zeroed() };
            let parts: Vec<_> = parts.into_iter().zip(&window.lens).map(part).collect();
            // SAFETY: the row has room for a part of each rank.
            unsafe { engine.write(registry.row(window.id), &parts) }?;
            Ok((parts, own))
        }
    };
    registry.add(window.id, entry);
    Ok(())
}
