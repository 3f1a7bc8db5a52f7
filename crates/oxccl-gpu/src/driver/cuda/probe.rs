//! The fixed facts of devices. Only the trial of fabric handles needs a context.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys::{CUdevice, CUdevice_P2PAttribute, CUresult};

use super::abi::{Attribute, Functions, call, check, fetch};
use super::memory::Memory;
use crate::driver::{DeviceInfo, DriverError, Result};

/// The devices that this process sees, by ordinal.
pub(super) fn devices() -> Result<Vec<CUdevice>> {
    // SAFETY: each call writes one number.
    unsafe { (0..fetch!(cuDeviceGetCount())?).map(|ordinal| fetch!(cuDeviceGet(ordinal))).collect() }
}

fn uuid(device: CUdevice) -> Result<[u8; 16]> {
    // SAFETY: the call writes one UUID.
    Ok(bytemuck::cast(unsafe { fetch!(cuDeviceGetUuid_v2(device)) }?.bytes))
}

/// What `ask` says of the device with this UUID, if this process sees it. Of `device` itself, all is true.
fn ask_about(
    device: CUdevice,
    peer_uuid: &[u8; 16],
    ask: impl FnOnce(CUdevice) -> Result<c_int>,
) -> Result<Option<bool>> {
    for peer in devices()? {
        if uuid(peer)? == *peer_uuid {
            return Ok(Some(peer == device || ask(peer)? != 0));
        }
    }
    Ok(None)
}

pub(super) fn can_reach(device: CUdevice, peer_uuid: &[u8; 16]) -> Result<Option<bool>> {
    // SAFETY: the call writes one number.
    ask_about(device, peer_uuid, |peer| unsafe { fetch!(cuDeviceCanAccessPeer(device, peer)) })
}

pub(super) fn has_atomics_with(device: CUdevice, peer_uuid: &[u8; 16]) -> Result<Option<bool>> {
    let atomics = CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    // SAFETY: the call writes one number.
    ask_about(device, peer_uuid, |peer| unsafe { fetch!(cuDeviceGetP2PAttribute(atomics, device, peer)) })
}

fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut buffer = [0u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}

pub(super) struct Probe<'a> {
    pub functions: &'a Functions,
    pub device: CUdevice,
}

impl Probe<'_> {
    pub fn number(&self, attribute: Attribute) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: the call writes one number.
        match unsafe { (self.functions.device_attribute)(&mut value, attribute, self.device) } {
            // Drivers before 12.3 do not know all of these.
            CUresult::CUDA_ERROR_INVALID_VALUE if attribute as u32 >= Attribute::FabricHandles as u32 => Ok(0),
            result => check("cuDeviceGetAttribute", result).map(|()| value),
        }
    }

    fn has(&self, attribute: Attribute) -> Result<bool> {
        Ok(self.number(attribute)? != 0)
    }

    fn name(&self) -> Result<String> {
        // SAFETY: the buffer has this length.
        text(|buffer, len| unsafe { call!(cuDeviceGetName(buffer, len, self.device)) })
    }

    fn shares_memory(&self) -> Result<bool> {
        Ok(self.has(Attribute::VirtualMemory)? && self.has(Attribute::DescriptorHandles)?)
    }

    /// The device's context must be current.
    pub fn memory(&self, ordinal: usize) -> Result<Memory> {
        let mut memory = Memory {
            device: self.device,
            ordinal: ordinal as c_int,
            rdma_capable: self.has(Attribute::RdmaWithVirtualMemory)?,
            reaches_pageable: self.has(Attribute::PageableMemoryAccess)?,
            lack_of_fabric: None,
        };
        memory.lack_of_fabric = match self.shares_memory()? && self.has(Attribute::FabricHandles)? {
            true => memory.try_fabric().err(),
            false => Some(DriverError("the GPU or its driver has no fabric handles".into())),
        };
        Ok(memory)
    }

    pub fn info(&self, ordinal: usize, memory: &Memory) -> Result<DeviceInfo> {
        // SAFETY: the buffer has this length.
        let bus_id = text(|buffer, len| unsafe { call!(cuDeviceGetPCIBusId(buffer, len, self.device)) })?;
        let (major, minor) = (self.number(Attribute::CapabilityMajor)?, self.number(Attribute::CapabilityMinor)?);
        // The memory transfers on both edges of its clock.
        let transfers_a_second = 2e3 * f64::from(self.number(Attribute::MemoryKilohertz)?);
        let shares_memory = self.shares_memory()?;
        Ok(DeviceInfo {
            ordinal,
            uuid: uuid(self.device)?,
            bus_id: bus_id.to_lowercase(),
            name: self.name()?,
            architecture: format!("sm_{major}{minor}"),
            multiprocessors: self.number(Attribute::Multiprocessors)? as usize,
            block_threads: 512,
            memory_bandwidth: transfers_a_second * f64::from(self.number(Attribute::MemoryBusBits)?) / 8.0,
            cache_bytes: self.number(Attribute::L2CacheBytes)? as usize,
            granularity: if shares_memory { memory.granularity()? } else { 2 << 20 },
            shares_memory,
            runs_processes_together: self.has(Attribute::MpsEnabled)?,
        })
    }
}
