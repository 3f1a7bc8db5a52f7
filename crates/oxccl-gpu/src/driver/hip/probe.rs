//! The fixed facts of devices, and what they can do.

use std::ffi::{CStr, c_int};

use sha2::{Digest, Sha256};

use super::abi::*;
use super::memory::GRANULARITY;
use super::runtime::{Gpu, Runtime, Version, call, fetch};
use crate::driver::{DeviceInfo, Result};

/// The GPUs that the kernels are written for.
pub const ARCHITECTURES: [&str; 6] = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"];

/// Earlier releases claim virtual memory too, but it was unfinished there.
const OLDEST_WITH_VIRTUAL_MEMORY: Version = Version(6, 4);

/// Whether a device's fp8 is FNUZ and not OCP, as `kFp8IsFnuz` says to its kernels.
pub fn has_fnuz(info: &DeviceInfo) -> bool {
    info.architecture.starts_with("gfx942")
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// Why the kernels cannot run on a device, if so.
pub(super) fn objection(info: &DeviceInfo) -> Option<String> {
    let DeviceInfo { ordinal, name, architecture, .. } = info;
    let architecture = architecture.split(':').next().unwrap_or_default();
    (!ARCHITECTURES.contains(&architecture)).then(|| {
        format!("HIP device {ordinal} ({name}) is a {architecture}, and oxccl supports {}", ARCHITECTURES.join(", "))
    })
}

impl Runtime {
    pub fn gpus(&'static self) -> Result<impl Iterator<Item = Gpu>> {
        Ok((0..self.device_count()?).map(move |ordinal| Gpu { runtime: self, ordinal }))
    }

    pub fn find(&'static self, uuid: &[u8; 16]) -> Result<Option<Gpu>> {
        for gpu in self.gpus()? {
            if gpu.info()?.uuid == *uuid {
                return Ok(Some(gpu));
            }
        }
        Ok(None)
    }
}

impl Gpu {
    pub fn attribute(self, attribute: hipDeviceAttribute_t) -> Result<c_int> {
        // SAFETY: the call writes one number.
        unsafe { fetch!(self.runtime, hipDeviceGetAttribute(attribute, self.ordinal)) }
    }

    /// Why memory must be shared by IPC handles alone, if so.
    pub fn lack_of_virtual_memory(self) -> Result<Option<String>> {
        if self.runtime.version < OLDEST_WITH_VIRTUAL_MEMORY {
            return Ok(Some(format!("it needs ROCm {OLDEST_WITH_VIRTUAL_MEMORY}")));
        }
        let is_there = self.attribute(hipDeviceAttributeVirtualMemoryManagementSupported)? != 0;
        Ok((!is_there).then(|| format!("HIP does not offer it on GPU {}", self.ordinal)))
    }

    /// HIP answers no for the device itself.
    pub fn reaches(self, peer: c_int) -> Result<bool> {
        // SAFETY: the call writes one number.
        Ok(peer == self.ordinal || unsafe { fetch!(self.runtime, hipDeviceCanAccessPeer(self.ordinal, peer)) }? != 0)
    }

    /// HIP refuses the question for the device itself.
    pub fn has_atomics_with(self, peer: c_int) -> Result<bool> {
        let (Self { runtime, ordinal }, which) = (self, hipDevP2PAttrNativeAtomicSupported);
        // SAFETY: the call writes one number.
        Ok(peer == ordinal || unsafe { fetch!(runtime, hipDeviceGetP2PAttribute(which, ordinal, peer)) }? != 0)
    }

    pub fn info(self) -> Result<DeviceInfo> {
        let mut bus_id = [0u8; 32];
        // SAFETY: the buffer is longer than stated, and the other call writes one struct.
        let properties: hipDeviceProp_t = unsafe {
            call!(self.runtime, hipDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), 31, self.ordinal))?;
            fetch!(self.runtime, hipGetDevicePropertiesR0600(self.ordinal))?
        };
        // A virtual function may have no UUID, and the partitions of a GPU may have the same one.
        let identity = Sha256::new().chain_update(properties.uuid).chain_update(bus_id).finalize();
        let architecture = text(&properties.gcnArchName);
        // HBM2e, GDDR6, and later HBM.
        let transfers_a_cycle = match architecture.split(':').next() {
            Some("gfx90a") => 2.0,
            Some("gfx1100" | "gfx1201") => 16.0,
            _ => 4.0,
        };
        let cycles_a_second = 1e3 * f64::from(self.attribute(hipDeviceAttributeMemoryClockRate)?);
        let bus_bytes = f64::from(self.attribute(hipDeviceAttributeMemoryBusWidth)?) / 8.0;
        Ok(DeviceInfo {
            ordinal: self.ordinal as usize,
            uuid: std::array::from_fn(|index| identity[index]),
            bus_id: text(&bus_id).to_lowercase(),
            name: text(&properties.name),
            architecture,
            multiprocessors: self.attribute(hipDeviceAttributeMultiprocessorCount)? as usize,
            block_threads: 512,
            // The cost model divides by this, and a hypervisor may hide the clock.
            memory_bandwidth: (transfers_a_cycle * cycles_a_second * bus_bytes).max(1e10),
            // HIP tells only of one die's L2, and not of the far larger cache behind it.
            cache_bytes: crate::driver::USUAL_CACHE_BYTES,
            granularity: GRANULARITY,
            shares_memory: true,
            // The hardware's scheduler does that by itself, for up to eight processes.
            runs_processes_together: true,
        })
    }
}
