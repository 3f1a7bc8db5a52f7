//! The stand-in's memory.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

use parking_lot::Mutex;

use super::super::Version;
use super::super::abi::*;
use super::super::physical::FABRIC;
use super::{current, give, relaxed, stand_in, status};
use crate::driver::{Address, DriverError, Physical, Result, Stream};

type Pointer = *mut c_void;
type Handle = hipMemGenericAllocationHandle_t;

/// The plain allocations, each with its length and, if it is this process's own, a descriptor for others to open.
static PLAIN: Mutex<BTreeMap<Address, (usize, Option<OwnedFd>)>> = Mutex::new(BTreeMap::new());

unsafe fn place(physical: Physical, len: usize, descriptor: Option<OwnedFd>) -> Result<Pointer> {
    let device = relaxed();
    let start = device.reserve(len)?;
    device.map(start, len, physical).and(device.release(physical))?;
    PLAIN.lock().insert(start, (len, descriptor));
    Ok(start as Pointer)
}

unsafe fn remove(start: Pointer, is_own: bool) -> hipError_t {
    // The host driver has no other way to wait for a device's kernels.
    let _ = relaxed().unpin(std::ptr::null_mut());
    let (len, descriptor) = PLAIN.lock().remove(&(start as Address)).expect("it is a plain allocation");
    assert_eq!(descriptor.is_some(), is_own);
    status(current().unmap(start as Address, len).and(current().unreserve(start as Address, len)))
}

pub unsafe extern "C" fn hipExtMallocWithFlags(start: *mut Pointer, len: usize, _: c_uint) -> hipError_t {
    let physical = relaxed().create_physical(len);
    give(start, physical.and_then(|physical| place(physical, len, Some(current().export(physical)?))))
}

pub unsafe extern "C" fn hipFree(start: Pointer) -> hipError_t {
    remove(start, true)
}

pub unsafe extern "C" fn hipIpcGetMemHandle(handle: *mut hipIpcMemHandle_t, start: Pointer) -> hipError_t {
    let (len, descriptor) =
        PLAIN.lock().get(&(start as Address)).map(|(len, own)| (*len, own.as_ref().unwrap().as_raw_fd())).unwrap();
    let words = [std::process::id() as usize, descriptor as usize, len, 0, 0, 0, 0, 0];
    give(handle, Ok(hipIpcMemHandle_t { reserved: bytemuck::cast(words) }))
}

pub unsafe extern "C" fn hipIpcOpenMemHandle(start: *mut Pointer, handle: hipIpcMemHandle_t, _: c_uint) -> hipError_t {
    let [process, descriptor, len, ..]: [usize; 8] = bytemuck::cast(handle.reserved);
    assert_ne!(process, std::process::id() as usize, "HIP refuses a handle of the same process");
    let file = File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"));
    let file = file.map_err(|error| DriverError(format!("the exporter has let go: {error}")));
    give(start, file.and_then(|file| place(current().import(file.as_fd())?, len, None)))
}

pub unsafe extern "C" fn hipIpcCloseMemHandle(start: Pointer) -> hipError_t {
    remove(start, false)
}

pub unsafe extern "C" fn export_dma_buf(start: *const c_void, len: usize, output: *mut c_int, _: *mut u64) -> c_int {
    give(output, current().export_dma_buf(start as Address, len).map(IntoRawFd::into_raw_fd))
}

pub unsafe extern "C" fn hipMemCreate(
    handle: *mut Handle,
    len: usize,
    properties: *const hipMemAllocationProp,
    _: u64,
) -> hipError_t {
    assert!(stand_in().options.version >= Version(6, 4));
    assert_eq!((*properties).location.id as usize, current().info().ordinal);
    give(handle, relaxed().create_physical(len).map(|physical| physical.0 as Handle))
}

/// The handles that have been exported. ROCm 7.14 may answer a second export with a stale descriptor, so it fails here.
static EXPORTED: parking_lot::Mutex<Vec<(usize, usize)>> = parking_lot::Mutex::new(Vec::new());

pub unsafe extern "C" fn hipMemRelease(handle: Handle) -> hipError_t {
    EXPORTED.lock().retain(|&other| other != (current().info().ordinal, handle));
    status(current().release(Physical(handle as u64)))
}

pub unsafe extern "C" fn hipMemExportToShareableHandle(
    output: Pointer,
    handle: Handle,
    kind: c_int,
    _: u64,
) -> hipError_t {
    if kind == FABRIC {
        return give(output.cast(), current().export_to_fabric(Physical(handle as u64)));
    }
    let (mut exported, own) = (EXPORTED.lock(), (current().info().ordinal, handle));
    if exported.contains(&own) {
        return status(Err(crate::driver::DriverError("the handle has been exported before".into())));
    }
    exported.push(own);
    give(output.cast(), current().export(Physical(handle as u64)).map(IntoRawFd::into_raw_fd))
}

pub unsafe extern "C" fn hipMemImportFromShareableHandle(
    handle: *mut Handle,
    given: Pointer,
    kind: c_int,
) -> hipError_t {
    if kind == FABRIC {
        return give(handle, current().import_from_fabric(&*given.cast()).map(|physical| physical.0 as Handle));
    }
    let descriptor = if stand_in().options.version < Version(7, 1) { *given.cast() } else { given as usize as c_int };
    give(handle, current().import(BorrowedFd::borrow_raw(descriptor)).map(|physical| physical.0 as Handle))
}

pub unsafe extern "C" fn hipMemAddressReserve(
    start: *mut Pointer,
    len: usize,
    _: usize,
    _: Pointer,
    _: u64,
) -> hipError_t {
    give(start, current().reserve(len).map(|start| start as Pointer))
}

pub unsafe extern "C" fn hipMemAddressFree(start: Pointer, len: usize) -> hipError_t {
    status(current().unreserve(start as Address, len))
}

pub unsafe extern "C" fn hipMemMap(start: Pointer, len: usize, _: usize, handle: Handle, _: u64) -> hipError_t {
    status(current().map(start as Address, len, Physical(handle as u64)))
}

pub unsafe extern "C" fn hipMemSetAccess(
    start: Pointer,
    _: usize,
    access: *const hipMemAccessDesc,
    _: usize,
) -> hipError_t {
    assert!((*access).location.id as usize == current().info().ordinal && current().can_access(start as Address));
    hipSuccess
}

pub unsafe extern "C" fn hipMemUnmap(start: Pointer, len: usize) -> hipError_t {
    status(current().unmap(start as Address, len))
}

pub unsafe extern "C" fn hipHostRegister(start: Pointer, len: usize, flags: c_uint) -> hipError_t {
    // ROCm 6 refuses the flag for uncached memory, and oxccl must use it from ROCm 7 on.
    if (flags >> 31 == 1) != (super::stand_in().options.version >= crate::driver::hip::Version(7, 0)) {
        return hipErrorInvalidValue;
    }
    status(relaxed().pin(start, len).map(drop))
}

pub unsafe extern "C" fn hipHostGetDevicePointer(seen_at: *mut Pointer, start: Pointer, _: c_uint) -> hipError_t {
    give(seen_at, Ok(start))
}

pub unsafe extern "C" fn hipHostUnregister(start: Pointer) -> hipError_t {
    status(relaxed().unpin(start))
}

pub unsafe extern "C" fn hipPointerGetAttributes(output: *mut hipPointerAttribute_t, at: *const c_void) -> hipError_t {
    let (host, devices) = (&stand_in().host, 0..stand_in().options.host.devices);
    let users: Vec<_> = devices.filter(|&ordinal| host.device(ordinal).unwrap().can_access(at as Address)).collect();
    let (r#type, device) = match users[..] {
        [] => (hipMemoryTypeUnregistered, -2),
        [only] => (hipMemoryTypeDevice, only as c_int),
        _ => (hipMemoryTypeHost, 0),
    };
    give(output, Ok(hipPointerAttribute_t { r#type, device, devicePointer: at as u64, ..bytemuck::Zeroable::zeroed() }))
}

pub unsafe extern "C" fn hipMemcpyAsync(
    to: Pointer,
    from: *const c_void,
    len: usize,
    _: c_int,
    stream: usize,
) -> hipError_t {
    status(relaxed().copy(to as Address, from as Address, len, Stream(stream)))
}

pub unsafe extern "C" fn hipMemsetAsync(to: Pointer, byte: c_int, len: usize, stream: hipStream_t) -> hipError_t {
    status(relaxed().fill(to as Address, byte as u8, len, Stream(stream)))
}
