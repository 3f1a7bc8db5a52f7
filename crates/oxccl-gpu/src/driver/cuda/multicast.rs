//! Multicast objects, from CUDA 12.1. They are exported, imported, mapped and released as physical memory is.

use std::ffi::{c_int, c_uint};

use cudarc::driver::sys::{CUdevice, CUresult};

use super::abi::{Attribute, check};
use super::context::Context;
use super::memory::{DESCRIPTOR, FABRIC};
use super::probe::Probe;
use crate::driver::{Multicast, Physical, Result};

/// `CUmulticastObjectProp`.
#[repr(C)]
struct Properties {
    devices: c_uint,
    bytes: usize,
    handle_types: u64,
    flags: u64,
}

impl Properties {
    fn new(devices: usize, bytes: usize, to_fabric: bool) -> Self {
        let handle_types = if to_fabric { FABRIC } else { DESCRIPTOR }.0.into();
        Self { devices: devices as c_uint, bytes, handle_types, flags: 0 }
    }
}

pub(super) struct CudaMulticast {
    context: Context,
    device: CUdevice,
    create: unsafe extern "C" fn(*mut u64, *const Properties) -> CUresult,
    add_device: unsafe extern "C" fn(u64, CUdevice) -> CUresult,
    bind: unsafe extern "C" fn(u64, usize, u64, usize, usize, u64) -> CUresult,
    unbind: unsafe extern "C" fn(u64, CUdevice, usize, usize) -> CUresult,
}

impl CudaMulticast {
    /// None unless the device has multicast, in units that its memory's `granularity` is a multiple of.
    pub fn find(probe: &Probe<'_>, granularity: usize) -> Result<Option<Self>> {
        const MINIMUM: c_int = 0;
        if probe.number(Attribute::Multicast)? == 0 {
            return Ok(None);
        }
        let (library, context, mut unit) = (probe.functions.library, Context::retain(probe.device)?, 0);
        let _entered = context.enter_relaxed()?;
        // SAFETY: the types are those of cuda.h, and the call writes one number.
        unsafe {
            let get_unit: unsafe extern "C" fn(*mut usize, *const Properties, c_int) -> CUresult =
                library.function("cuMulticastGetGranularity")?;
            check("cuMulticastGetGranularity", get_unit(&mut unit, &Properties::new(2, granularity, false), MINIMUM))?;
            let multicast = Self {
                context,
                device: probe.device,
                create: library.function("cuMulticastCreate")?,
                add_device: library.function("cuMulticastAddDevice")?,
                bind: library.function("cuMulticastBindMem")?,
                unbind: library.function("cuMulticastUnbind")?,
            };
            Ok(granularity.is_multiple_of(unit).then_some(multicast))
        }
    }
}

impl Multicast for CudaMulticast {
    fn create(&self, devices: usize, len: usize, to_fabric: bool) -> Result<Physical> {
        let (_entered, mut handle) = (self.context.enter_relaxed()?, 0);
        // SAFETY: the call reads the properties and writes one handle.
        check("cuMulticastCreate", unsafe { (self.create)(&mut handle, &Properties::new(devices, len, to_fabric)) })?;
        Ok(Physical(handle))
    }

    unsafe fn add_device(&self, object: Physical) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the caller vouches for the handle.
        check("cuMulticastAddDevice", unsafe { (self.add_device)(object.0, self.device) })
    }

    unsafe fn bind(&self, object: Physical, memory: Physical, len: usize) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the caller vouches for the handles.
        check("cuMulticastBindMem", unsafe { (self.bind)(object.0, 0, memory.0, 0, len, 0) })
    }

    unsafe fn unbind(&self, object: Physical, len: usize) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the caller vouches for the handle.
        check("cuMulticastUnbind", unsafe { (self.unbind)(object.0, self.device, 0, len) })
    }
}
