//! A heap of device memory for every rank, mapped by the peers that can.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, LocalComm};
use oxccl_plan::{MAX_RANKS, RankSet};

use crate::driver::owned::OwnStream;
use crate::driver::{Address, Device, DriverError};
use crate::layout;
use crate::memory::allocation::{Allocation, Handle, Range};
use crate::memory::export::Export;

/// Kernels step through the table for a batch of ranks past the last.
const TABLE_BYTES: usize = 8 * 2 * MAX_RANKS;

/// The heaps as one rank sees them, zeroed.
pub struct DeviceHeaps {
    range: Range,
    pub stride: usize,
    /// The ranks whose heaps are mapped here, this one included.
    pub mapped: RankSet,
    /// Why another that was asked for is not.
    pub complaint: Option<String>,
    /// Where each heap lies, if the driver could not put them a stride apart.
    table: Option<Allocation>,
    /// This rank's content while it is suspended.
    saved: Vec<u8>,
}

impl DeviceHeaps {
    /// With all ranks. Maps the heaps of as many of `peers` as it can.
    pub fn new(
        device: &Arc<dyn Device>,
        local: &LocalComm,
        stream: &OwnStream,
        stride: usize,
        peers: RankSet,
    ) -> Result<Self, Failure> {
        let range = Range::reserve(device, stride * local.size())?;
        let mut heaps = Self { range, stride, mapped: peers, complaint: None, table: None, saved: Vec::new() };
        heaps.map(device, local)?;
        heaps.clear(local.rank(), &**device, stream)?;
        let is_scattered = heaps.mapped.iter().any(|rank| heaps.of(rank) != heaps.start() + (rank * stride) as u64);
        heaps.table = is_scattered.then(|| Allocation::coherent(device, TABLE_BYTES)).transpose()?;
        heaps.write_table(stream)?;
        local.barrier("clear heaps").map(|()| heaps)
    }

    fn map(&mut self, device: &Arc<dyn Device>, local: &LocalComm) -> Result<(), Failure> {
        let own = Handle(&**device, device.create_coherent(self.stride)?);
        self.range.map(local.rank() * self.stride, self.stride, &own)?;
        Export::share(local, "map GPU memory", Some(&own.export_to(local)?), |peer, export| {
            if self.mapped.contains(peer)
                && let Err(error) = self.range.import(peer * self.stride, self.stride, &export)
            {
                let [own, other] = [local.rank(), peer].map(|rank| local.name_ranks([rank]));
                self.complaint.get_or_insert(format!("{own} cannot map the memory of {other}: {error}"));
                self.mapped = self.mapped.without(peer);
            }
        })
    }

    /// A reserved address; see `MappingApi::locate`.
    pub fn start(&self) -> Address {
        self.range.start
    }

    /// Where a rank's heap lies now. Resuming may move it.
    pub fn of(&self, rank: usize) -> Address {
        self.range.at(rank * self.stride)
    }

    /// Tells kernels where the heaps are.
    pub fn describe(&self, shape: layout::KernelComm) -> layout::KernelComm {
        let (heap, stride) = self.table.as_ref().map_or((self.start(), self.stride), |table| (table.address(), 0));
        layout::KernelComm { heap, heap_stride: stride as u64, ..shape }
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

    /// Keeps this rank's content on the host, since it may hold messages, and unmaps all heaps.
    pub fn suspend(&mut self, rank: usize, stream: &OwnStream) -> Result<(), DriverError> {
        self.saved.resize(self.stride, 0);
        // SAFETY: both ranges are one heap long.
        unsafe { stream.copy(self.saved.as_mut_ptr() as Address, self.of(rank), self.stride) }?;
        self.range.unmap_all();
        Ok(())
    }

    /// With all ranks: maps new heaps at the old addresses, with the old content.
    pub fn resume(&mut self, device: &Arc<dyn Device>, local: &LocalComm, stream: &OwnStream) -> Result<(), Failure> {
        self.complaint = None;
        self.map(device, local)?;
        self.complaint.take().map_or(Ok(()), |complaint| Err(DriverError(complaint)))?;
        let saved = std::mem::take(&mut self.saved);
        // SAFETY: the content is at most one heap long.
        unsafe { stream.copy(self.of(local.rank()), saved.as_ptr() as Address, saved.len()) }?;
        self.write_table(stream)?;
        local.barrier("restore heaps")
    }
}
