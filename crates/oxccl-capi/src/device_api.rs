//! The host's side of the device API.

use std::ffi::{c_int, c_uint};
use std::mem::offset_of;

use oxccl_core::raw::{self, DevComm, Granted, Resource, device_abi};
use oxccl_core::{DeviceRequirements, GinType};

use crate::boundary::guarded_or;
use crate::comm::Comm;
use crate::device_release::{self, Release};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::memory::Window;
use crate::pointer::{In, Out};
use crate::queries::Team;
use crate::task::Task;
use crate::versioned::NCCL_VERSION;
use crate::{group, refused};

/// A longer list has a loop in it.
const MOST_ENTRIES: usize = 1 << 16;

/// `ncclDevResourceRequirements`.
#[derive(Clone, Copy)]
#[repr(C)]
struct ResourceEntry {
    next: In<ResourceEntry>,
    bytes: usize,
    alignment: usize,
    buffer: Out<u32>,
    signals: c_int,
    counters: c_int,
    first_signal: Out<u32>,
    first_counter: Out<u32>,
}

/// `ncclTeamRequirements`.
#[derive(Clone, Copy)]
#[repr(C)]
struct TeamEntry {
    next: In<TeamEntry>,
    team: Team,
    multimem: u8,
    handle: Out<u64>,
}

/// `ncclDevCommRequirements`, as far as oxccl has a use for it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Requirements {
    size: usize,
    magic: c_uint,
    version: c_uint,
    resources: In<ResourceEntry>,
    teams: In<TeamEntry>,
    multimem: u8,
    barriers: c_int,
    lsa_barriers: c_int,
    rail_gin_barriers: c_int,
    unused_ll_a2a: [c_int; 2],
    forces_gin: u8,
    gin_contexts: c_int,
    gin_signals: c_int,
    gin_counters: c_int,
    gin_connection: c_int,
    exclusive_contexts: u8,
    gin_queue_depth: c_int,
    traffic_class: c_int,
    world_gin_barriers: c_int,
    needed_signals: [u8; 2],
    custom_stride: c_int,
    gin_type: c_int,
    uses_runtime_version: u8,
    cft: [c_int; 2],
}

fn count(name: &str, value: c_int) -> Result<u32> {
    value.try_into().map_err(|_| Error::range(name, value, "at least 0"))
}

fn list<T: Copy>(name: &str, mut entry: In<T>, next: fn(&T) -> In<T>) -> Result<Vec<T>> {
    let mut entries = Vec::new();
    while !entry.is_null() {
        if entries.len() == MOST_ENTRIES {
            return Err(Error::argument(format!("{name} has a loop, or more than {MOST_ENTRIES} entries")));
        }
        entries.push(entry.get(name)?);
        entry = next(&entries[entries.len() - 1]);
    }
    Ok(entries)
}

impl Requirements {
    /// Every release's struct has at least 16 bytes, and no more are read until they have said how many there are.
    fn read(pointer: In<Self>) -> Result<(Self, Release)> {
        const HEADER: usize = offset_of!(Requirements, resources);
        let [size, mark] = pointer.cast::<[u64; 2]>().get("reqs")?;
        let marked = Release::marked(mark as u32, (mark >> 32) as u32).transpose()?;
        // Without a mark it starts with two pointers.
        if marked.is_none() && !(size | mark).is_multiple_of(8) {
            return Err(Error::argument("reqs was not initialised with NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER"));
        }
        let (start, end) = marked.map_or((HEADER, offset_of!(Self, gin_connection)), |_| (0, size as usize));
        let mut bytes = [0u8; size_of::<Self>()];
        let known = &mut bytes[start..end.min(size_of::<Self>())];
        known.copy_from_slice(pointer.cast().slice("reqs", known.len())?);
        // SAFETY: the fields are integers and pointers, for which C vouches; those that the caller lacks are zero.
        let given = unsafe { std::mem::transmute::<[u8; size_of::<Self>()], Self>(bytes) };
        let release = match marked {
            Some(Release::Nvidia(_)) if given.uses_runtime_version != 0 => Release::Nvidia(NCCL_VERSION),
            Some(release) => release,
            None if given.is_of_late_2_28() => Release::UNMARKED,
            None => {
                let release = "NCCL 2.28.3, or reqs lacks NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER";
                return Err(device_release::unknown(release));
            }
        };
        Ok((given, release))
    }

    /// 2.28.3 has its LSA barriers where 2.28.7 has the hybrid ones. A later struct that was zeroed in place of its
    /// initializer seems to ask for nothing, or has the halves of a pointer for its counts.
    fn is_of_late_2_28(&self) -> bool {
        let are_counts = [self.lsa_barriers, self.rail_gin_barriers].iter().all(|count| (0..1 << 14).contains(count));
        let has_lists = !self.resources.is_null() || !self.teams.is_null();
        self.barriers == 0 && are_counts && (self.lsa_barriers > 0 || self.multimem == 1 || has_lists)
    }

    fn wanted(&self) -> Result<DeviceRequirements> {
        if self.cft != [0; 2] {
            return Err(Error::usage(refused::NO_CFT));
        }
        if !(0..=4).contains(&self.gin_connection) {
            return Err(Error::range("ginConnectionType", self.gin_connection, "an ncclGinConnectionType_t"));
        }
        let mut wanted = DeviceRequirements::default();
        wanted.lsa_barriers = count("lsaBarrierCount", self.lsa_barriers)?;
        wanted.barriers = count("barrierCount", self.barriers)?;
        wanted.rail_gin_barriers = count("railGinBarrierCount", self.rail_gin_barriers)?;
        wanted.world_gin_barriers = count("worldGinBarrierCount", self.world_gin_barriers)?;
        wanted.multimem = self.multimem != 0;
        wanted.gin = self.forces_gin != 0 || self.gin_connection != 0;
        wanted.gin_signals = count("ginSignalCount", self.gin_signals)?;
        wanted.gin_counters = count("ginCounterCount", self.gin_counters)?;
        wanted.gin_contexts = count("ginContextCount", self.gin_contexts)?;
        wanted.gin_queue_depth = count("ginQueueDepth", self.gin_queue_depth)?;
        let named = (self.gin_type != 0).then(|| raw::gin_type_of(self.gin_type.into(), "ginType"));
        wanted.gin_type = named.transpose().map_err(Error::usage)?;
        Ok(wanted)
    }
}

/// Fits the requirements to kernels that were built with NVIDIA's headers.
fn fit_to_nvidia(
    wanted: &mut DeviceRequirements,
    resources: &[Resource],
    version: u32,
    reach: &raw::Reach,
) -> Result<()> {
    wanted.nvidia_release = Some(version);
    if !Release::Nvidia(version).has_gin() {
        let has_cells = resources.iter().any(|resource| resource.signals > 0 || resource.counters > 0);
        if wanted.gin || wanted.gin_signals > 0 || wanted.gin_counters > 0 || has_cells {
            return Err(Error::usage(
                "GIN needs a caller that was built for NCCL 2.30 or later, or against oxccl's headers",
            ));
        }
        // These releases have one set of LSA barriers for both kinds of session.
        wanted.lsa_barriers = wanted.lsa_barriers.max(wanted.barriers);
        (wanted.barriers, wanted.rail_gin_barriers) = (0, 0);
    }
    if wanted.gin_type.is_some_and(|kind| kind != GinType::Proxy) {
        return Err(Error::usage("ginType must be the proxy for kernels that were built with NVIDIA's headers"));
    }
    // NCCL_GIN_TYPE can only turn it off.
    wanted.gin_type = reach.gin_type().map(|_| GinType::Proxy);
    Ok(())
}

/// The caller's places for the results, which must stay until the creation is complete.
struct Outputs {
    device_comm: Out<DevComm>,
    release: Release,
    resources: Vec<ResourceEntry>,
    multimem_teams: Vec<TeamEntry>,
}

// SAFETY: the lists are copies, and C vouches for the places on whatever thread the call completes.
unsafe impl Send for Outputs {}

impl Outputs {
    fn fill(self, device_comm: DevComm, granted: &[Granted]) -> Result<()> {
        for (entry, granted) in self.resources.iter().zip(granted) {
            entry.buffer.offer(granted.buffer);
            entry.first_signal.offer(granted.first_signal);
            entry.first_counter.offer(granted.first_counter);
        }
        self.multimem_teams.iter().for_each(|entry| entry.handle.offer(device_comm.lsa_multimem));
        let (out, bytes) = (self.device_comm.cast(), self.release.encode(device_comm));
        bytes.into_iter().enumerate().try_for_each(|(index, byte)| out.set_nth("outDevComm", index, byte))
    }
}

fn create(
    comm: Handle,
    requirements: In<Requirements>,
    device_comm: Out<DevComm>,
    tasks: &mut Vec<Task>,
) -> Result<()> {
    let comm = Comm::find(comm)?;
    let (core, (requirements, release)) = (comm.idle_core()?.clone(), Requirements::read(requirements)?);
    if device_comm.is_null() {
        return Err(Error::null("outDevComm"));
    }
    let (mut wanted, reach) = (requirements.wanted()?, raw::reach_of(&core));
    let mut multimem_teams = list("teamRequirementsList", requirements.teams, |entry| entry.next)?;
    multimem_teams.retain(|entry| entry.multimem != 0);
    if multimem_teams.iter().any(|entry| entry.team != Team::lsa(reach)) {
        return Err(Error::usage("multimem is only for the LSA team"));
    }
    wanted.multimem |= !multimem_teams.is_empty();
    let entries = list("resourceRequirementsList", requirements.resources, |entry| entry.next)?;
    let resource = |entry: &ResourceEntry| {
        let (signals, counters) = (count("ginSignalCount", entry.signals)?, count("ginCounterCount", entry.counters)?);
        Ok(Resource { bytes: entry.bytes, alignment: entry.alignment, signals, counters })
    };
    let resources = entries.iter().map(resource).collect::<Result<Vec<_>>>()?;
    if let Release::Nvidia(version) = release {
        fit_to_nvidia(&mut wanted, &resources, version, reach)?;
    }
    let outputs = Outputs { device_comm, release, resources: entries, multimem_teams };
    tasks.push(Task::new(&comm, move || {
        let (device_comm, granted) = raw::create_device_comm(&core, &wanted, &resources)?;
        outputs.fill(device_comm, &granted)
    }));
    Ok(())
}

/// A requirement whose result goes to the first word of `handle`: the start of its signals if it has any, else its
/// buffer.
fn require(
    handle: Out<[u32; 2]>,
    second_word: u32,
    bytes: usize,
    signals: Option<c_int>,
    entry: Out<ResourceEntry>,
) -> Result<()> {
    handle.set("outHandle", [0, second_word])?;
    let (buffer, first_signal) =
        if signals.is_some() { (Out::NULL, handle.cast()) } else { (handle.cast(), Out::NULL) };
    let (signals, first_counter) = (signals.unwrap_or(0), Out::NULL);
    entry.set(
        "outReq",
        ResourceEntry {
            next: In::NULL,
            bytes,
            alignment: 16,
            buffer,
            signals,
            counters: 0,
            first_signal,
            first_counter,
        },
    )
}

/// Gives the address of a byte in the part of the LSA rank that `pick` gives, or null if it gives none.
fn peer_pointer(
    window: Handle,
    offset: usize,
    pointer: Out<usize>,
    pick: impl FnOnce(&raw::Reach) -> Result<Option<usize>>,
) -> Result<()> {
    pointer.set("outPtr", 0)?;
    let (core, addresses) = Window::locate(window)?;
    let Some(peer) = pick(raw::reach_of(&core))? else { return Ok(()) };
    let part = addresses.parts[peer]
        .ok_or_else(|| Error::usage("the window is not shared, since it is not from ncclMemAlloc"))?;
    pointer.set("outPtr", within(part, offset)?)
}

fn within((start, bytes): (usize, usize), offset: usize) -> Result<usize> {
    if offset < bytes { Ok(start + offset) } else { Err(Error::range("offset", offset, format_args!("below {bytes}"))) }
}

fn multimem_pointer(window: Handle, offset: usize, pointer: Out<usize>) -> Result<()> {
    pointer.set("outPtr", 0)?;
    let (core, addresses) = Window::locate(window)?;
    let reach = raw::reach_of(&core);
    // Clients ask in order to learn whether the machine has it.
    if reach.multimem_obstacle.is_some() {
        return Ok(());
    }
    let reason = "no device communicator has asked for it, or the window could not get it";
    let start = addresses.multimem.ok_or_else(|| Error::usage(format!("there is no multimem: {reason}")))?;
    pointer.set("outPtr", within((start, addresses.parts[reach.lsa_rank].map_or(0, |part| part.1)), offset)?)
}

fn rank_below(name: &str, rank: c_int, size: usize) -> Result<usize> {
    Some(rank as usize)
        .filter(|&rank| rank < size)
        .ok_or_else(|| Error::range(name, rank, format_args!("0 to {}", size - 1)))
}

export! {
    fn ncclDevCommCreate(comm: Handle, requirements: In<Requirements>, device_comm: Out<DevComm>) {
        group::perform(|tasks| create(comm, requirements, device_comm, tasks))
    }

    fn ncclDevCommDestroy(comm: Handle, device_comm: In<DevComm>) {
        group::perform(|tasks| {
            let comm = Comm::find(comm)?;
            let (core, device_comm) = (comm.idle_core()?.clone(), device_release::identify(device_comm)?);
            tasks.push(Task::blocking(&comm, move || Ok(raw::destroy_device_comm(&core, &device_comm)?)));
            Ok(())
        })
    }

    fn ncclGetLsaDevicePointer(window: Handle, offset: usize, peer: c_int, pointer: Out<usize>) {
        peer_pointer(window, offset, pointer, |reach| rank_below("lsaRank", peer, reach.lsa_size).map(Some))
    }

    fn ncclGetPeerDevicePointer(window: Handle, offset: usize, peer: c_int, pointer: Out<usize>) {
        peer_pointer(window, offset, pointer, |reach| {
            let peer = rank_below("peer", peer, reach.size)?;
            Ok((peer / reach.lsa_size == reach.rank / reach.lsa_size).then_some(peer % reach.lsa_size))
        })
    }

    fn ncclGetLsaMultimemDevicePointer(window: Handle, offset: usize, pointer: Out<usize>) {
        multimem_pointer(window, offset, pointer)
    }

    fn ncclGetMultimemDevicePointer(window: Handle, offset: usize, _local: usize, pointer: Out<usize>) {
        multimem_pointer(window, offset, pointer)
    }

    fn ncclLsaBarrierCreateRequirement(team: Team, barriers: c_int, handle: Out<[u32; 2]>, entry: Out<ResourceEntry>) {
        let (barriers, ranks) = (count("nBarriers", barriers)?, count("team.nRanks", team.size)?);
        require(handle, barriers, (barriers as usize).saturating_mul(device_abi::lsa_barrier_bytes(ranks as usize)), None, entry)
    }

    fn ncclGinBarrierCreateRequirement(comm: Handle, team: Team, barriers: c_int, handle: Out<[u32; 2]>, entry: Out<ResourceEntry>) {
        Comm::find(comm)?;
        count("nBarriers", barriers).and(count("team.nRanks", team.size))?;
        require(handle, 0, 0, Some(barriers.saturating_mul(team.size)), entry)
    }

    fn ncclLLA2ACreateRequirement(blocks: c_int, slots: c_int, handle: Out<[u32; 2]>, entry: Out<ResourceEntry>) {
        let (blocks, slots) = (count("nBlocks", blocks)?, count("nSlots", slots)?);
        require(handle, slots, (blocks as usize).saturating_mul(device_abi::ll_a2a_block_bytes(slots as usize)), None, entry)
    }
}

export!(plain fn ncclLLA2ACalcSlots(elements: c_int, element_bytes: c_int) -> c_int {
    guarded_or("ncclLLA2ACalcSlots", 0, || {
        let slots = u64::from(count("maxElts", elements)?) * u64::from(count("maxEltSize", element_bytes)?.div_ceil(8));
        slots.try_into().map_err(|_| Error::argument(format!("{slots} slots are more than an int holds")))
    })
});
