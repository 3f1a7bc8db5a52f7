//! NVIDIA GPUs, their NVLinks, C2C links and fabric, from NVML.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::mem::zeroed;
use std::path::Path;

use nvml_wrapper_sys::bindings::{self as sys, NvmlLib, field_id, nvmlDevice_t, nvmlPciInfo_t};

use super::{Answer, Capability, Gpus};
use crate::BusId;
use crate::xml::{Element, class};

pub(super) const LIBRARY: &str = "libnvidia-ml.so.1";
/// Above the count of any GPU; NVML rejects the numbers that a GPU does not have.
const MOST_LINKS: u32 = 64;
const POWER_CPU_CLASS: &str = "0x068001";

/// Calls an NVML function. Gives `None` if the library or the GPU does not have it.
macro_rules! call {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {
        match &$nvml.0.$function {
            // SAFETY: the signature is generated from NVML's header, handles come from this library while it is
            // initialised, and every pointer is to a live value of the type that the function writes.
            Ok(function) => $nvml.check(stringify!($function), unsafe { function($($argument),*) }),
            Err(_) => Ok(None),
        }
    };
}

/// The library, initialised.
struct Nvml(NvmlLib);

impl Drop for Nvml {
    fn drop(&mut self) {
        let _ = call!(self, nvmlShutdown());
    }
}

/// Describes the GPUs at `wanted` that NVML knows, or all of them.
pub(super) fn gpus(library: &Path, wanted: Option<&Vec<BusId>>) -> Answer<Gpus> {
    let nvml = Nvml::open(library)?;
    let devices = match wanted {
        Some(wanted) => wanted.iter().map(|&bus_id| nvml.device_at(bus_id)).collect::<Answer<Vec<_>>>()?,
        None => nvml.devices()?,
    };
    devices.into_iter().flatten().map(|(bus_id, device)| Ok((bus_id, nvml.describe(device)?))).collect()
}

fn address(info: &nvmlPciInfo_t) -> Option<BusId> {
    let bytes = info.busId.map(|c| c.to_ne_bytes()[0]);
    CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?.parse().ok()
}

/// An empty output argument.
macro_rules! blank {
    ($type:ty) => {
        // SAFETY: these C structures hold only numbers, for which zero is valid.
        unsafe { zeroed::<$type>() }
    };
}

impl Nvml {
    fn open(library: &Path) -> Answer<Self> {
        // SAFETY: loading runs the initialisers of NVIDIA's library, which ask nothing of the caller.
        let library = unsafe { NvmlLib::new(library) }.map_err(|error| {
            let reason = error.to_string();
            if reason.contains("No such file") { Capability::Absent(reason) } else { Capability::Failed(reason) }
        })?;
        let init = library.nvmlInit_v2.as_ref().map_err(|error| Capability::Failed(error.to_string()))?;
        // SAFETY: it takes no argument, and may be called from any thread, any number of times.
        match unsafe { init() } {
            sys::nvmlReturn_enum_NVML_SUCCESS => Ok(Self(library)),
            sys::nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED => {
                Err(Capability::Absent("the NVIDIA driver is not loaded".to_owned()))
            }
            code => Err(failure(&library, "nvmlInit_v2", code)),
        }
    }

    fn check(&self, function: &str, code: sys::nvmlReturn_t) -> Answer<Option<()>> {
        match code {
            sys::nvmlReturn_enum_NVML_SUCCESS => Ok(Some(())),
            sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED
            | sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT
            | sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND
            | sys::nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND => Ok(None),
            // That GPU belongs to another container.
            sys::nvmlReturn_enum_NVML_ERROR_NO_PERMISSION if function.contains("GetHandle") => Ok(None),
            _ => Err(failure(&self.0, function, code)),
        }
    }

    fn device_at(&self, bus_id: BusId) -> Answer<Option<(BusId, nvmlDevice_t)>> {
        let text = CString::new(bus_id.to_string()).expect("a bus id holds no NUL");
        let mut device = std::ptr::null_mut();
        Ok(call!(self, nvmlDeviceGetHandleByPciBusId_v2(text.as_ptr(), &mut device))?.map(|()| (bus_id, device)))
    }

    fn devices(&self) -> Answer<Vec<Option<(BusId, nvmlDevice_t)>>> {
        let mut count = 0;
        call!(self, nvmlDeviceGetCount_v2(&mut count))?;
        let device = |index| {
            let (mut device, mut info) = (std::ptr::null_mut(), blank!(nvmlPciInfo_t));
            if call!(self, nvmlDeviceGetHandleByIndex_v2(index, &mut device))?.is_some() {
                call!(self, nvmlDeviceGetPciInfo_v3(device, &mut info))?;
            }
            Ok(address(&info).map(|bus_id| (bus_id, device)))
        };
        (0..count).map(device).collect()
    }

    fn describe(&self, device: nvmlDevice_t) -> Answer<Element> {
        let (mut major, mut minor) = (0, 0);
        let capability = call!(self, nvmlDeviceGetCudaComputeCapability(device, &mut major, &mut minor))?;
        let arch = capability.map(|()| format!("sm{major}{minor}"));
        let gpu = Element::gpu(arch.as_deref()).with_children(self.nvlinks(device)?).with_children(self.c2c(device)?);
        let mut fabric = blank!(sys::nvmlGpuFabricInfo_t);
        call!(self, nvmlDeviceGetGpuFabricInfo(device, &mut fabric))?;
        // A host with switches of its own also completes, but with no cluster.
        let cluster = u128::from_be_bytes(fabric.clusterUuid);
        if u32::from(fabric.state) != sys::NVML_GPU_FABRIC_STATE_COMPLETED || fabric.status != 0 || cluster == 0 {
            return Ok(gpu);
        }
        Ok(gpu.with("fabric_pod", format!("{cluster:032x}")).with("fabric_clique", fabric.cliqueId))
    }

    fn nvlinks(&self, device: nvmlDevice_t) -> Answer<Vec<Element>> {
        let mut counts = BTreeMap::new();
        for link in 0..MOST_LINKS {
            let mut active = 0;
            call!(self, nvmlDeviceGetNvLinkState(device, link, &mut active))?;
            if active == 0 {
                continue;
            }
            let (mut info, mut kind) =
                (blank!(nvmlPciInfo_t), sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_UNKNOWN);
            call!(self, nvmlDeviceGetNvLinkRemotePciInfo_v2(device, link, &mut info))?;
            call!(self, nvmlDeviceGetNvLinkRemoteDeviceType(device, link, &mut kind))?;
            // The far end has no address, or one of all ones, if it is in another tray or hidden from this guest.
            let target = address(&info).filter(|id| (id.bus, id.device) != (0xff, 0xff));
            let class = match (kind, target) {
                (sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_GPU, _) => class::GPU,
                (sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_IBMNPU, _) => POWER_CPU_CLASS,
                (sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH, _) | (_, None) => class::GPU_SWITCH,
                (_, Some(target)) if self.device_at(target)?.is_some() => class::GPU,
                _ => class::GPU_SWITCH,
            };
            *counts.entry((target.unwrap_or(BusId::UNSEEN_SWITCH), class)).or_insert(0) += 1;
        }
        Ok(counts
            .into_iter()
            .map(|((target, class), count)| Element::gpu_link("nvlink", target, count, class))
            .collect())
    }

    fn c2c(&self, device: nvmlDevice_t) -> Answer<Option<Element>> {
        let Some(count @ 1..) = self.field(device, field_id::NVML_FI_DEV_C2C_LINK_COUNT)? else { return Ok(None) };
        let megabytes = self.field(device, field_id::NVML_FI_DEV_C2C_LINK_GET_MAX_BW)?;
        Ok(megabytes.map(|megabytes| Element::new("c2c").with("count", count).with("bw", megabytes)))
    }

    fn field(&self, device: nvmlDevice_t, id: u32) -> Answer<Option<u32>> {
        let mut field = sys::nvmlFieldValue_t { fieldId: id, ..blank!(sys::nvmlFieldValue_t) };
        let answered = call!(self, nvmlDeviceGetFieldValues(device, 1, &mut field))?;
        // SAFETY: every byte of the union is initialised, and these fields are unsigned integers.
        Ok(answered.filter(|()| field.nvmlReturn == 0).map(|()| unsafe { field.value.uiVal }))
    }
}

fn failure(library: &NvmlLib, function: &str, code: sys::nvmlReturn_t) -> Capability {
    let text = library.nvmlErrorString.as_ref().ok().map(|describe| {
        // SAFETY: it returns a static C string for every code.
        unsafe { CStr::from_ptr(describe(code)) }.to_string_lossy()
    });
    Capability::Failed(format!("{function}: {} ({code})", text.unwrap_or("error".into())))
}
