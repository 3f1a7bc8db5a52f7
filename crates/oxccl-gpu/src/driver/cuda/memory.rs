//! The memory calls that take more than one step. The device's context must be current for each.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;

use cudarc::driver::sys::{self, CUdevice, CUmemAllocationHandleType, CUmemorytype, CUpointer_attribute, CUresult};

use super::abi::{call, check, fetch, location, status};
use crate::driver::{Address, Backing, DriverError, Extent, FabricHandle, Physical, Result};

pub(super) const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// cudarc names it only from CUDA 12.3.
pub(super) const FABRIC: CUmemAllocationHandleType = CUmemAllocationHandleType(8);

pub(super) struct Memory {
    pub device: CUdevice,
    pub ordinal: c_int,
    pub rdma_capable: bool,
    pub reaches_pageable: bool,
    /// Why new memory has only descriptors, and no fabric handles beside them.
    pub lack_of_fabric: Option<DriverError>,
}

impl Memory {
    fn properties(&self) -> sys::CUmemAllocationProp {
        // SAFETY: zero is valid in every field.
        let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes.0 = DESCRIPTOR.0 | if self.lack_of_fabric.is_none() { FABRIC.0 } else { 0 };
        properties.location = location(self.device);
        properties.allocFlags.gpuDirectRDMACapable = self.rdma_capable.into();
        properties
    }

    pub fn granularity(&self) -> Result<usize> {
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the call reads the properties and writes one number.
        unsafe { fetch!(cuMemGetAllocationGranularity(&self.properties(), minimum)) }
    }

    pub fn create(&self, len: usize) -> Result<Physical> {
        // SAFETY: the call reads the properties and writes one handle.
        unsafe { fetch!(cuMemCreate(len, &self.properties(), 0)) }.map(Physical)
    }

    /// Any allocation may later become a window of a rack, so all get fabric handles if this one can.
    pub fn try_fabric(&self) -> Result<()> {
        let created = self.granularity().and_then(|len| self.create(len));
        let advice = "fabric handles need access to a channel in /dev/nvidia-caps-imex-channels";
        let Physical(handle) = created.map_err(|error| DriverError(format!("{error}; {advice}")))?;
        // SAFETY: the handle was just made.
        unsafe { call!(cuMemRelease(handle)) }
    }

    /// # Safety
    ///
    /// The handle is live.
    pub unsafe fn export_to_fabric(&self, physical: Physical) -> Result<FabricHandle> {
        self.lack_of_fabric.clone().map_or(Ok(()), Err)?;
        let mut exported = FabricHandle::default();
        // SAFETY: the caller vouches for the handle, and the call writes 64 bytes.
        let outcome = unsafe { call!(cuMemExportToShareableHandle((&raw mut exported).cast(), physical.0, FABRIC, 0)) };
        outcome.map(|()| exported).map_err(with_imex_advice)
    }

    pub fn import_from_fabric(&self, mut exported: FabricHandle) -> Result<Physical> {
        // SAFETY: the call reads 64 bytes and writes one handle.
        let outcome = unsafe { fetch!(cuMemImportFromShareableHandle((&raw mut exported).cast(), FABRIC)) };
        outcome.map(Physical).map_err(with_imex_advice)
    }

    /// # Safety
    ///
    /// The range is reserved and the handle is live.
    pub unsafe fn map(&self, start: Address, len: usize, physical: Physical) -> Result<()> {
        // SAFETY: the caller vouches for the range and the handle.
        unsafe {
            call!(cuMemMap(start, len, 0, physical.0, 0))?;
            grant(self.device, start, len).inspect_err(|_| _ = status!(cuMemUnmap(start, len)))
        }
    }

    /// # Safety
    ///
    /// The range is one whole mapping.
    pub unsafe fn open_to(&self, devices: &[CUdevice], start: Address, len: usize) -> Result<()> {
        for &peer in devices.iter().filter(|&&peer| peer != self.device) {
            // SAFETY: the first call writes one number, and the caller vouches for the range.
            unsafe {
                if fetch!(cuDeviceCanAccessPeer(peer, self.device))? != 0 {
                    grant(peer, start, len)?;
                }
            }
        }
        Ok(())
    }

    pub fn find(&self, address: Address) -> Result<Option<Backing>> {
        let mut handle = 0;
        // SAFETY: the driver looks the address up and does not touch it.
        match unsafe { status!(cuMemRetainAllocationHandle(&mut handle, address as *mut c_void)) } {
            CUresult::CUDA_ERROR_INVALID_VALUE
            | CUresult::CUDA_ERROR_INVALID_HANDLE
            | CUresult::CUDA_ERROR_NOT_FOUND
            | CUresult::CUDA_ERROR_NOT_PERMITTED
            | CUresult::CUDA_ERROR_NOT_SUPPORTED => return Ok(None),
            result => check("cuMemRetainAllocationHandle", result)?,
        }
        let backing = self.exportable_backing(Physical(handle), address);
        if !matches!(backing, Ok(Some(_))) {
            // SAFETY: the handle was retained above and goes to nobody.
            unsafe { status!(cuMemRelease(handle)) };
        }
        backing
    }

    fn exportable_backing(&self, physical: Physical, address: Address) -> Result<Option<Backing>> {
        // A newer driver may write values that cudarc's enums lack, so the fields are read as plain numbers.
        let mut properties = MaybeUninit::<sys::CUmemAllocationProp>::zeroed();
        let properties = properties.as_mut_ptr();
        let (mut start, mut len) = (0, 0);
        // SAFETY: the handle is live, and a location is two numbers.
        unsafe {
            call!(cuMemGetAllocationPropertiesFromHandle(properties, physical.0))?;
            let place = (&raw const (*properties).location).cast::<[c_int; 2]>().read();
            let is_ours = place == mem::transmute::<sys::CUmemLocation, [c_int; 2]>(location(self.device));
            if !is_ours || (*properties).requestedHandleTypes.0 & (DESCRIPTOR.0 | FABRIC.0) == 0 {
                return Ok(None);
            }
            call!(cuMemGetAddressRange_v2(&mut start, &mut len, address))?;
        }
        Ok(Some(Backing { physical, start, len }))
    }

    pub fn extent_at(&self, address: Address) -> Option<Extent> {
        use CUpointer_attribute::*;
        let asked = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        let [kind, owner, managed, plain] = pointer_attributes(address, asked)?;
        if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u64 || owner as c_int != self.ordinal || managed != 0 {
            return None;
        }
        let (mut start, mut len) = (0, 0);
        // SAFETY: the driver looks the address up and does not touch it.
        let result = unsafe { status!(cuMemGetAddressRange_v2(&mut start, &mut len, address)) };
        (result == CUresult::CUDA_SUCCESS).then_some(Extent { start, len, is_plain: plain != 0 })
    }

    pub fn allocation_id(&self, address: Address) -> Option<u64> {
        pointer_attributes(address, [CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID]).map(|[id]| id)
    }

    pub fn can_access(&self, address: Address) -> bool {
        use CUpointer_attribute::*;
        const HOST: c_uint = CUmemorytype::CU_MEMORYTYPE_HOST as c_uint;

        let asked = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        ];
        let Some([kind, owner, seen_at]) = pointer_attributes(address, asked) else { return false };
        match kind as c_uint {
            // Memory that the driver does not know.
            0 => self.reaches_pageable && address != 0,
            HOST => seen_at == address || self.reaches_pageable,
            _ if owner as c_int == self.ordinal => true,
            // Another device's memory is rare enough for a second question.
            _ => pointer_attributes(address, [CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS])
                .is_some_and(|[managed, access]| managed != 0 || (seen_at == address && access != 0)),
        }
    }
}

fn with_imex_advice(error: DriverError) -> DriverError {
    DriverError(format!("{error}; `nvidia-imex-ctl -N` shows whether the IMEX daemons of all hosts are connected"))
}

/// Lets a device read and write a range, which must be mapped.
unsafe fn grant(device: CUdevice, start: Address, len: usize) -> Result<()> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    // SAFETY: the caller vouches for the range.
    unsafe { call!(cuMemSetAccess(start, len, &sys::CUmemAccessDesc { location: location(device), flags }, 1)) }
}

/// Each answer is at most 64 bits wide, and lands in the low end of a zeroed word.
fn pointer_attributes<const N: usize>(address: Address, mut asked: [CUpointer_attribute; N]) -> Option<[u64; N]> {
    let mut answers = [0u64; N];
    let mut slots = answers.each_mut().map(|answer| ptr::from_mut(answer).cast::<c_void>());
    // SAFETY: there is a slot for each attribute; the driver looks the address up and does not touch it.
    let result =
        unsafe { status!(cuPointerGetAttributes(N as c_uint, asked.as_mut_ptr(), slots.as_mut_ptr(), address)) };
    (result == CUresult::CUDA_SUCCESS).then_some(answers)
}
