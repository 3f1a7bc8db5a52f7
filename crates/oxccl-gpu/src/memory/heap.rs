//! Every rank's heap of signals and slots: on the GPUs, in pinned host memory, or both.
//!
//! Where some pair of ranks cannot map each other, all signals and small calls go through host memory, since a
//! collective waits for that pair anyway. The other pairs keep their large messages in second heaps on their GPUs.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, LocalComm};
use oxccl_os::SharedMemory;
use oxccl_plan::{MAX_RANKS, RankSet};

use crate::driver::owned::{OwnStream, log_if_failed};
use crate::driver::{Address, Device, DriverError};
use crate::layout;
use crate::memory::allocation::Allocation;
use crate::memory::device_heaps::DeviceHeaps;
use crate::memory::multicast::MulticastWindow;

/// All ranks' heaps as one rank sees them, zeroed.
pub enum Heaps {
    /// With their multicast address, if they have one. It is unbound before they go.
    Devices(Option<MulticastWindow>, DeviceHeaps),
    Host(HostHeaps, Option<SecondHeaps>),
}

pub struct HostHeaps {
    device: Arc<dyn Device>,
    memory: SharedMemory,
    start: Address,
    stride: usize,
}

/// The heaps on the GPUs beside those in host memory.
pub struct SecondHeaps {
    heaps: DeviceHeaps,
    /// The ranks with which this one uses them.
    peers: RankSet,
    /// What [`layout::KernelComm::links`] points to.
    table: Allocation,
}

impl HostHeaps {
    /// With all ranks. Each heap lies on the NUMA node of the GPU that polls and reads it.
    pub fn new(device: &Arc<dyn Device>, local: &LocalComm, stride: usize) -> Result<Self, Failure> {
        let memory = local.share_memory("share staging memory", stride * local.size())?;
        let own = local.rank() * stride..(local.rank() + 1) * stride;
        if let Some(Err(error)) = oxccl_topo::numa_node(&device.info().bus_id).map(|node| memory.prefer_node(own, node))
        {
            tracing::debug!("cannot place the staging memory beside the GPU: {error}");
        }
        // Pinning gives every page its place.
        local.barrier("place staging memory")?;
        // SAFETY: the mapping is whole pages, and is unpinned before it is unmapped.
        let start = unsafe { device.pin(memory.as_ptr().cast(), memory.len()) }?;
        Ok(Self { device: device.clone(), memory, start, stride })
    }

    fn of(&self, rank: usize) -> Address {
        self.start + (rank * self.stride) as u64
    }
}

impl Drop for HostHeaps {
    fn drop(&mut self) {
        // SAFETY: it was pinned, and its owner keeps it until no kernel uses it.
        log_if_failed(unsafe { self.device.unpin(self.memory.as_ptr().cast()) });
    }
}

impl SecondHeaps {
    pub fn new(
        heaps: DeviceHeaps,
        peers: RankSet,
        host: &HostHeaps,
        rank: usize,
        stream: &OwnStream,
    ) -> Result<Self, DriverError> {
        let second = Self { heaps, peers, table: Allocation::coherent(&host.device, 16 * MAX_RANKS)? };
        second.write_table(host, rank, stream).map(|()| second)
    }

    fn write_table(&self, host: &HostHeaps, rank: usize, stream: &OwnStream) -> Result<(), DriverError> {
        let mut offsets = [[0u64; 2]; MAX_RANKS];
        for peer in self.peers.without(rank).iter() {
            offsets[peer] = [rank, peer].map(|at| self.heaps.of(at).wrapping_sub(host.of(at)));
        }
        // SAFETY: the table is that long.
        unsafe { stream.copy(self.table.address(), offsets.as_ptr() as Address, size_of_val(&offsets)) }
    }
}

impl Heaps {
    /// Where the heap with a rank's signals lies now. Resuming may move it.
    pub fn of(&self, rank: usize) -> Address {
        match self {
            Self::Devices(_, heaps) => heaps.of(rank),
            Self::Host(host, _) => host.of(rank),
        }
    }

    /// The device memory that this rank's takes.
    pub fn device_bytes(&self) -> usize {
        match self {
            Self::Devices(_, heaps) | Self::Host(_, Some(SecondHeaps { heaps, .. })) => heaps.stride,
            Self::Host(_, None) => 0,
        }
    }

    /// Tells kernels where the heaps are.
    pub fn describe(&self, shape: layout::KernelComm) -> layout::KernelComm {
        match self {
            Self::Devices(_, heaps) => heaps.describe(shape),
            Self::Host(host, second) => {
                let links = second.as_ref().map_or(0, |second| second.table.address());
                layout::KernelComm { heap: host.start, heap_stride: host.stride as u64, links, ..shape }
            }
        }
    }

    /// Zeroes this rank's heaps. No rank's kernels may be running.
    pub fn clear(&self, rank: usize, device: &dyn Device, stream: &OwnStream) -> Result<(), DriverError> {
        if let Self::Host(host, _) = self {
            // SAFETY: the heap is that long, and the fill ends below.
            unsafe { device.fill(host.of(rank), 0, host.stride, stream.handle) }?;
        }
        match self {
            Self::Devices(_, heaps) | Self::Host(_, Some(SecondHeaps { heaps, .. })) => {
                heaps.clear(rank, device, stream)
            }
            Self::Host(_, None) => stream.synchronize(),
        }
    }

    /// Frees the device memory, and keeps its content.
    pub fn suspend(&mut self, rank: usize, stream: &OwnStream) -> Result<(), DriverError> {
        if let Self::Devices(Some(multicast), _) = self {
            multicast.unbind();
        }
        match self {
            Self::Devices(_, heaps) | Self::Host(_, Some(SecondHeaps { heaps, .. })) => heaps.suspend(rank, stream),
            Self::Host(_, None) => Ok(()),
        }
    }

    /// With all ranks: undoes [`Self::suspend`]. What graphs have captured stays right.
    pub fn resume(&mut self, device: &Arc<dyn Device>, local: &LocalComm, stream: &OwnStream) -> Result<(), Failure> {
        match self {
            Self::Devices(multicast, heaps) => {
                heaps.resume(device, local, stream)?;
                let Some(multicast) = multicast else { return Ok(()) };
                Ok(multicast.bind_again(device, local, heaps.of(local.rank()))?.map_err(DriverError)?)
            }
            Self::Host(host, Some(second)) => {
                second.heaps.resume(device, local, stream)?;
                Ok(second.write_table(host, local.rank(), stream)?)
            }
            Self::Host(_, None) => Ok(()),
        }
    }
}
