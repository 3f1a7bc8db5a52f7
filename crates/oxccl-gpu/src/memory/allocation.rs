//! Device memory that peers can map, and ranges in which every rank's is mapped.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use oxccl_bootstrap::{Failure, LocalComm};
use parking_lot::Mutex;

use crate::driver::owned::log_if_failed;
use crate::driver::{Address, Device, DriverError, Physical, Result};
use crate::memory::export::Export;

/// A window's memory is mapped twice, and its owner and the reaper would otherwise unmap both at the same moment. Each
/// GPU has a lock of its own, since unmapping may wait for that GPU's kernels.
static UNMAPPING: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];

/// A handle to physical memory, released on drop.
pub(crate) struct Handle<'a>(pub &'a dyn Device, pub Physical);

impl Handle<'_> {
    pub fn export(&self) -> Result<OwnedFd> {
        // SAFETY: the handle is live.
        unsafe { self.0.export(self.1) }
    }

    pub fn export_to(&self, local: &LocalComm) -> Result<Export> {
        // SAFETY: the handle is live.
        unsafe { Export::new(self.0, local, self.1) }
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is owned here, and mappings of its memory outlive it by the driver's rules.
        log_if_failed(unsafe { self.0.release(self.1) });
    }
}

/// Reserved addresses and what is mapped in them.
pub(crate) struct Range {
    device: Arc<dyn Device>,
    pub start: Address,
    len: usize,
    mapped: Vec<(Address, usize)>,
    /// What holds the addresses, if they are a part of a larger reservation.
    lease: Option<Box<dyn Send + Sync>>,
}

impl Range {
    pub fn reserve(device: &Arc<dyn Device>, len: usize) -> Result<Self> {
        Ok(Self { start: device.reserve(len)?, len, device: device.clone(), mapped: Vec::new(), lease: None })
    }

    /// Addresses that are reserved, and that nobody else maps in, for as long as `lease` lives.
    pub fn leased(device: &Arc<dyn Device>, start: Address, len: usize, lease: Box<dyn Send + Sync>) -> Self {
        Self { start, len, device: device.clone(), mapped: Vec::new(), lease: Some(lease) }
    }

    /// Maps all `len` bytes of `memory` at `offset`, where nothing is mapped yet.
    pub fn map(&mut self, offset: usize, len: usize, memory: &Handle<'_>) -> Result<()> {
        assert!(offset + len <= self.len);
        let at = self.start + offset as u64;
        // SAFETY: the addresses are within this reservation, and the handle is live.
        unsafe { self.device.map(at, len, memory.1) }?;
        self.mapped.push((at, len));
        Ok(())
    }

    /// As [`Self::map`], for memory that a peer has exported.
    pub fn import(&mut self, offset: usize, len: usize, export: &Export) -> Result<()> {
        let device = self.device.clone();
        self.map(offset, len, &Handle(&*device, export.import(&*device)?))
    }

    /// Where kernels find what is mapped at `offset`.
    pub fn at(&self, offset: usize) -> Address {
        self.device.locate(self.start + offset as u64)
    }

    pub fn unmap_all(&mut self) {
        for (at, len) in self.mapped.drain(..) {
            let _alone = UNMAPPING[self.device.info().ordinal % UNMAPPING.len()].lock();
            // SAFETY: the mapping is this range's own, and its owner waits until no kernel uses it.
            log_if_failed(unsafe { self.device.unmap(at, len) });
        }
    }

    /// With all ranks: maps each peer's memory, of `lens[peer]` bytes, at `peer * stride`.
    ///
    /// The inner error is a peer's memory that this device cannot map, for the ranks to settle together.
    pub fn map_peers(
        &mut self,
        local: &LocalComm,
        own: &Export,
        lens: &[usize],
        stride: usize,
    ) -> std::result::Result<Result<()>, Failure> {
        let mut outcome = Ok(());
        Export::share(local, "map GPU memory", Some(own), |peer, export| {
            if outcome.is_ok() {
                outcome = self.import(peer * stride, lens[peer], &export);
            }
        })?;
        Ok(outcome)
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        self.unmap_all();
        if self.lease.is_none() {
            // SAFETY: the reservation is this range's own, and empty now.
            log_if_failed(unsafe { self.device.unreserve(self.start, self.len) });
        }
    }
}

/// Device memory that can be registered as a window. Its content starts undefined.
pub struct Allocation {
    address: Address,
    len: usize,
    owner: Owner,
}

enum Owner {
    Range(Range),
    /// On a device that shares no memory.
    Driver(Arc<dyn Device>),
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Owner::Driver(device) = &self.owner {
            // SAFETY: the memory is this allocation's own, and its owner waits until no kernel uses it.
            log_if_failed(unsafe { device.free(self.address) });
        }
    }
}

impl Allocation {
    /// At least `len` bytes on `device`.
    pub fn new(device: &Arc<dyn Device>, len: usize) -> Result<Self> {
        Self::with(device, len, |len| device.create_physical(len))
    }

    /// As [`Self::new`], for what others write while a kernel that reads it is running.
    pub fn coherent(device: &Arc<dyn Device>, len: usize) -> Result<Self> {
        Self::with(device, len, |len| device.create_coherent(len))
    }

    fn with(device: &Arc<dyn Device>, len: usize, create: impl FnOnce(usize) -> Result<Physical>) -> Result<Self> {
        let len = len.max(1).checked_next_multiple_of(device.info().granularity);
        let len = len.ok_or_else(|| DriverError("the size to allocate overflows".into()))?;
        if !device.info().shares_memory {
            return Ok(Self { address: device.allocate(len)?, len, owner: Owner::Driver(device.clone()) });
        }
        let memory = Handle(&**device, create(len)?);
        let mut range = Range::reserve(device, len)?;
        range.map(0, len, &memory)?;
        Ok(Self { address: range.at(0), len, owner: Owner::Range(range) })
    }

    /// Lets the process's other devices use it too, where they reach this one.
    pub fn open_to_peers(&self) -> Result<()> {
        let Owner::Range(range) = &self.owner else { return Ok(()) };
        // SAFETY: the range is one whole mapping.
        unsafe { range.device.open_to_peers(range.start, range.len) }
    }

    /// Its first byte.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its length, which is a multiple of the granularity.
    pub fn bytes(&self) -> usize {
        self.len
    }
}
