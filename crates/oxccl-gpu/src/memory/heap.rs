//! Every rank's heap of signals and slots, in device memory or in pinned host memory, and the check of its links.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, Team};
use oxccl_os::SharedMemory;
use oxccl_plan::{MAX_RANKS, RankSet};

use crate::driver::owned::OwnStream;
use crate::driver::owned::log_if_failed;
use crate::driver::{Address, Device, DriverError, Launch};
use crate::kernels::Kernels;
use crate::layout::{self, CONTROL_MARKS};
use crate::memory::allocation::{Allocation, Handle, Range};

/// Kernels step through the table for a batch of ranks past the last.
const TABLE_BYTES: usize = 8 * 2 * MAX_RANKS;

/// All ranks' heaps as one rank sees them, zeroed.
pub struct Heaps {
    /// A reserved address; see [`MappingApi::locate`].
    pub start: Address,
    pub stride: usize,
    memory: Memory,
    /// Where each heap lies, if the driver could not put them a stride apart.
    table: Option<Allocation>,
}

enum Memory {
    /// With this rank's content while it is suspended.
    Devices(Range, Vec<u8>),
    Host(#[expect(dead_code, reason = "it is there to be dropped")] Pinned),
}

struct Pinned(Arc<dyn Device>, SharedMemory);

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it was pinned, and its owner keeps it until no kernel uses it.
        log_if_failed(unsafe { self.0.unpin(self.1.as_ptr().cast()) });
    }
}

impl Heaps {
    /// With all ranks. The inner error says why some rank cannot map a peer's heap, and is the same on all.
    pub fn on_devices(
        device: &Arc<dyn Device>,
        team: &Team,
        stream: &OwnStream,
        stride: usize,
    ) -> Result<Result<Self, String>, Failure> {
        let own = Handle(&**device, device.create_coherent(stride)?);
        let mut range = Range::reserve(device, stride * team.size())?;
        range.map(team.rank() * stride, stride, &own)?;
        // SAFETY: the range was just mapped, and the fill ends before it can be dropped.
        unsafe { device.fill(range.at(team.rank() * stride), 0, stride, stream.handle) }?;
        let mapped = range.map_peers(team, &own, &vec![stride; team.size()], stride);
        stream.synchronize()?;
        let complaint = mapped?
            .err()
            .map(|error| format!("rank {} cannot map a peer's memory: {error}", team.world_rank(team.rank())));
        if let Some(complaint) = first_complaint(team, "map heaps", complaint)? {
            return Ok(Err(complaint));
        }
        let table = (range.at(0) != range.start).then(|| Allocation::coherent(device, TABLE_BYTES)).transpose()?;
        let heaps = Self { start: range.start, stride, memory: Memory::Devices(range, Vec::new()), table };
        heaps.write_table(stream)?;
        Ok(Ok(heaps))
    }

    /// Where a rank's heap lies now. Resuming may move it.
    pub fn of(&self, rank: usize) -> Address {
        match &self.memory {
            Memory::Devices(range, _) => range.at(rank * self.stride),
            Memory::Host(_) => self.start + (rank * self.stride) as u64,
        }
    }

    /// Tells kernels where the heaps are.
    pub fn describe(&self, shape: layout::Team) -> layout::Team {
        let (heap, stride) = self.table.as_ref().map_or((self.start, self.stride), |table| (table.address(), 0));
        layout::Team { heap, heap_stride: stride as u64, ..shape }
    }

    fn write_table(&self, stream: &OwnStream) -> Result<(), DriverError> {
        let Some(table) = &self.table else { return Ok(()) };
        let places: [Address; TABLE_BYTES / 8] = std::array::from_fn(|rank| self.of(rank));
        // SAFETY: the table is that long.
        unsafe { stream.copy(table.address(), places.as_ptr() as Address, TABLE_BYTES) }
    }

    /// Zeroes this rank's heap. No rank's kernels may be running.
    pub fn clear(&self, rank: usize, device: &dyn Device, stream: &OwnStream) -> Result<(), DriverError> {
        // SAFETY: the heap is that long, and the fill ends here.
        unsafe { device.fill(self.of(rank), 0, self.stride, stream.handle) }?;
        stream.synchronize()
    }

    /// With all ranks. Each heap lies on the NUMA node of the GPU that polls and reads it.
    pub fn on_host(device: &Arc<dyn Device>, team: &Team, stride: usize) -> Result<Self, Failure> {
        let memory = team.share_memory("share staging memory", stride * team.size())?;
        let own = team.rank() * stride..(team.rank() + 1) * stride;
        if let Some(Err(error)) = oxccl_topo::numa_node(&device.info().bus_id).map(|node| memory.prefer_node(own, node))
        {
            tracing::debug!("cannot place the staging memory beside the GPU: {error}");
        }
        // Pinning gives every page its place.
        team.barrier("place staging memory")?;
        // SAFETY: the mapping is whole pages, and `Pinned` unpins it before it is unmapped.
        let start = unsafe { device.pin(memory.as_ptr().cast(), memory.len()) }?;
        Ok(Self { start, stride, memory: Memory::Host(Pinned(device.clone(), memory)), table: None })
    }

    /// Keeps this rank's content on the host, since it may hold messages, and unmaps all heaps on devices.
    pub fn suspend(&mut self, rank: usize, stream: &OwnStream) -> Result<(), DriverError> {
        let Memory::Devices(range, saved) = &mut self.memory else { return Ok(()) };
        saved.resize(self.stride, 0);
        // SAFETY: both ranges are one heap long.
        unsafe { stream.copy(saved.as_mut_ptr() as Address, range.at(rank * self.stride), self.stride) }?;
        range.unmap_all();
        Ok(())
    }

    /// With all ranks: maps new heaps at the old addresses, with the old content.
    pub fn resume(&mut self, device: &Arc<dyn Device>, team: &Team, stream: &OwnStream) -> Result<(), Failure> {
        let Memory::Devices(range, saved) = &mut self.memory else { return Ok(()) };
        let (own, offset) = (Handle(&**device, device.create_coherent(self.stride)?), team.rank() * self.stride);
        range.map(offset, self.stride, &own)?;
        let saved = std::mem::take(saved);
        // SAFETY: the content is at most one heap long.
        unsafe { stream.copy(range.at(offset), saved.as_ptr() as Address, saved.len()) }?;
        range.map_peers(team, &own, &vec![self.stride; team.size()], self.stride)??;
        Ok(self.write_table(stream)?)
    }

    /// With all ranks: has a kernel write to every peer, and reads that back. Says which link failed, the same on all.
    pub fn check_links(
        &self,
        device: &dyn Device,
        team: &Team,
        stream: &OwnStream,
        kernels: &Kernels,
        shape: layout::Team,
    ) -> Result<Option<String>, Failure> {
        let shape = self.describe(shape);
        let (threads, argument) = (device.info().block_threads, bytemuck::bytes_of(&shape));
        let probe = Launch {
            kernel: kernels.probe,
            blocks: 1,
            threads,
            argument,
            stream: stream.handle,
            overlaps: false,
            padding_bytes: 0,
        };
        // SAFETY: the kernel writes only to the heaps, and ends before they can be dropped.
        unsafe { device.launch(&probe) }?;
        stream.synchronize()?;
        team.barrier("write to every link")?;
        let mark = |at: usize, of: usize| {
            let mut mark = 0u64;
            // SAFETY: every control block has a mark for every rank.
            unsafe { stream.copy(&raw mut mark as Address, self.of(at) + (CONTROL_MARKS + 8 * of) as u64, 8) }
                .map(|()| mark)
        };
        let (rank, mut lost) = (team.rank(), [RankSet::default(); 2]);
        for peer in 0..team.size() {
            for ((at, of), lost) in [(rank, peer), (peer, rank)].into_iter().zip(&mut lost) {
                lost.0 |= u64::from(mark(at, of)? != of as u64 + 1) << peer;
            }
        }
        let own = team.name_ranks([rank]);
        let complaint = match lost.map(|lost| (!lost.is_empty()).then(|| team.name_ranks(lost.iter()))) {
            [Some(peers), _] => Some(format!("writes from {peers} to {own} are lost")),
            [None, peers] => peers.map(|peers| format!("{own} cannot read back what it wrote to {peers}")),
        };
        first_complaint(team, "check every link", complaint)
    }
}

/// With all ranks: the complaint of the lowest rank that has one.
pub fn first_complaint(team: &Team, step: &str, own: Option<String>) -> Result<Option<String>, Failure> {
    Ok(team.all_gather(step, &own)?.into_iter().flatten().next())
}
