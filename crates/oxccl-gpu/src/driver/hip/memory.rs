//! One device's reservations and mappings.
//!
//! HIP promises that running kernels see one another's writes only in uncached or fine-grained memory, and up to ROCm
//! 7.2 its virtual memory is neither. So flags and staging are in plain uncached allocations, as in RCCL and MSCCL++.
//! Those lie where HIP puts them: mapping one only notes it here, and [`Mappings::locate`] says where it is.
//! A GPU with fabric handles has a later ROCm, and all its memory is virtual.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags};

use super::abi::*;
use super::physical::{Kind, Memory, location};
use super::runtime::{Gpu, call, fetch, on_gpu};
use crate::driver::{Address, Backing, DriverError, Physical, Result};

/// HIP asks for 4 KiB, but cuts anything smaller than this out of a block that an IPC handle would share whole.
pub(super) const GRANULARITY: usize = 2 << 20;

/// Its length, its memory and a serial number.
type Mapping = (usize, Arc<Memory>, u64);

pub(super) struct Mappings {
    gpu: Gpu,
    pub has_virtual_memory: bool,
    reaches_pageable: bool,
    /// By reserved address.
    mapped: Mutex<BTreeMap<Address, Mapping>>,
    last_serial: AtomicU64,
}

pub(super) fn into_handle(memory: Arc<Memory>) -> Physical {
    Physical(Arc::into_raw(memory) as u64)
}

/// # Safety
///
/// The handle is live, and is not used again.
pub(super) unsafe fn from_handle(physical: Physical) -> Arc<Memory> {
    // SAFETY: the caller vouches that it is from `into_handle`.
    unsafe { Arc::from_raw(physical.0 as *const Memory) }
}

/// # Safety
///
/// The handle is live.
pub(super) unsafe fn behind_handle(physical: Physical) -> Arc<Memory> {
    // SAFETY: the handle's own count is left alone.
    Arc::clone(&*std::mem::ManuallyDrop::new(unsafe { from_handle(physical) }))
}

impl Mappings {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self {
            gpu,
            has_virtual_memory: gpu.lack_of_virtual_memory()?.is_none(),
            reaches_pageable: gpu.attribute(hipDeviceAttributePageableMemoryAccess)? != 0,
            mapped: Mutex::default(),
            last_serial: AtomicU64::new(0),
        })
    }

    /// Without virtual memory, the host's addresses serve: they only have to be distinct.
    pub fn reserve(&self, len: usize) -> Result<Address> {
        let (gpu, anywhere) = (self.gpu, ptr::null_mut());
        let start = on_gpu!(relaxed gpu, if self.has_virtual_memory {
            fetch!(gpu.runtime, hipMemAddressReserve(len, GRANULARITY, anywhere, 0))
        } else {
            rustix::mm::mmap_anonymous(anywhere, len, ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE)
                .map_err(|error| DriverError(format!("cannot reserve {len} bytes of addresses: {error}")))
        });
        start.map(|start: *mut c_void| start as Address)
    }

    pub unsafe fn unreserve(&self, start: Address, len: usize) -> Result<()> {
        on_gpu!(relaxed self.gpu, if self.has_virtual_memory {
            call!(self.gpu.runtime, hipMemAddressFree(start as _, len))
        } else {
            rustix::mm::munmap(start as _, len).map_err(|error| DriverError(format!("cannot free addresses: {error}")))
        })
    }

    pub unsafe fn map(&self, start: Address, len: usize, memory: Arc<Memory>) -> Result<()> {
        if let Kind::Virtual(handle) | Kind::Fabric(handle) = memory.kind {
            if !self.has_virtual_memory {
                return Err(DriverError("a peer's memory is virtual, which this rank's HIP does not offer".into()));
            }
            let (runtime, at) = (self.gpu.runtime, start as *mut c_void);
            let access = hipMemAccessDesc { location: location(self.gpu), flags: hipMemAccessFlagsProtReadWrite };
            // hipMemMap reports no failure of its own; the second call then does.
            on_gpu!(relaxed self.gpu, {
                call!(runtime, hipMemMap(at, len, 0, handle, 0))?;
                call!(runtime, hipMemSetAccess(at, len, &access, 1)).inspect_err(|_| self.undo_refused_map(at, len))
            })?;
        }
        self.mapped.lock().insert(start, (len, memory, self.last_serial.fetch_add(1, Relaxed)));
        Ok(())
    }

    /// ROCm 7.0 to 7.2 refuse access to a mapping unlike the others of its reservation. And ROCm 6 crashes when it is
    /// asked to unmap what it does not know, hence the question.
    unsafe fn undo_refused_map(&self, at: *mut c_void, len: usize) {
        if self.attributes(at as Address).is_some_and(|found| found.r#type != hipMemoryTypeUnregistered) {
            // SAFETY: the mapping was just made.
            crate::driver::owned::log_if_failed(unsafe { call!(self.gpu.runtime, hipMemUnmap(at, len)) });
        }
    }

    pub unsafe fn unmap(&self, start: Address, len: usize) -> Result<()> {
        let removed = self.mapped.lock().remove(&start);
        match removed.ok_or_else(|| DriverError(format!("nothing is mapped at {start:#x}")))?.1.kind {
            Kind::Virtual(_) | Kind::Fabric(_) => {
                on_gpu!(relaxed self.gpu, call!(self.gpu.runtime, hipMemUnmap(start as _, len)))
            }
            _ => Ok(()),
        }
    }

    pub fn locate(&self, reserved: Address) -> Address {
        let mapped = self.mapped.lock();
        let mapping =
            mapped.range(..=reserved).next_back().filter(|(start, (len, ..))| reserved - **start < *len as u64);
        mapping.and_then(|(start, (_, memory, _))| Some(memory.address()? + (reserved - start))).unwrap_or(reserved)
    }

    /// Only among the memory that was mapped here. Unlike CUDA's, `hipMemRetainAllocationHandle` crashes on a plain
    /// allocation, and in some releases retains nothing.
    pub fn find(&self, address: Address) -> Option<Backing> {
        self.mapping_at(address).map(|(start, len, memory, _)| Backing { physical: into_handle(memory), start, len })
    }

    pub fn id_at(&self, address: Address) -> Option<u64> {
        self.mapping_at(address).map(|(.., serial)| serial)
    }

    fn mapping_at(&self, address: Address) -> Option<(Address, usize, Arc<Memory>, u64)> {
        self.mapped.lock().iter().find_map(|(&reserved, &(len, ref memory, serial))| {
            let start = memory.address().unwrap_or(reserved);
            let is_exportable = matches!(memory.kind, Kind::Virtual(_) | Kind::Fabric(_) | Kind::Own(..));
            let holds = is_exportable && address.checked_sub(start).is_some_and(|offset| offset < len as u64);
            holds.then(|| (start, len, Arc::clone(memory), serial))
        })
    }

    fn attributes(&self, address: Address) -> Option<hipPointerAttribute_t> {
        // SAFETY: HIP looks the address up and does not touch it.
        unsafe { fetch!(self.gpu.runtime, hipPointerGetAttributes(address as _)) }.ok()
    }

    pub fn can_access(&self, address: Address) -> bool {
        let Some(found) = self.attributes(address) else { return false };
        if found.r#type == hipMemoryTypeUnregistered {
            self.reaches_pageable && address != 0
        } else if found.r#type == hipMemoryTypeHost {
            found.devicePointer == address || self.reaches_pageable
        } else {
            // HIP does not tell whether access to a peer has been enabled, only whether it could be.
            found.r#type != hipMemoryTypeDevice || self.gpu.reaches(found.device) == Ok(true)
        }
    }
}
