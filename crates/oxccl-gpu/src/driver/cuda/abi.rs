//! Calls into the driver, with cudarc's types but never through its search for the library. That prefers `libcuda.so`,
//! which may be the toolkit's stub or, under WSL, a second copy of the driver.
//!
//! The few calls whose binding in cudarc depends on the CUDA version that the final program picks are declared here, so
//! that this crate builds with any such choice and runs on any driver from 12.0.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice, CUfunction, CUgraph, CUresult, CUstream};

use crate::driver::library::Library;
use crate::driver::{DriverError, Result};

/// It is set before any call.
pub(super) static DRIVER: OnceLock<Library> = OnceLock::new();

/// The driver's function of this name, which has the C type that `_like` has.
///
/// # Safety
///
/// `F` is the function's type.
#[inline]
pub(super) unsafe fn resolve<F: Copy>(
    found: &OnceLock<Option<usize>>,
    name: &str,
    _like: impl Binding<C = F>,
) -> Option<F> {
    // SAFETY: an address is a word, as `F` is.
    unsafe { found.get_or_init(|| DRIVER.get()?.function(name).ok()).map(|address| std::mem::transmute_copy(&address)) }
}

/// One of cudarc's wrappers, which gives the type of the C function behind it.
pub(super) trait Binding {
    type C;
}

macro_rules! bindings {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Binding for unsafe fn($first, $($rest),*) -> CUresult {
            type C = unsafe extern "C" fn($first, $($rest),*) -> CUresult;
        }
        bindings!($($rest)*);
    };
}

bindings!(A B D E F G H);

impl Binding for unsafe fn() -> CUresult {
    type C = unsafe extern "C" fn() -> CUresult;
}

/// Calls a function that cudarc declares, and gives its status.
macro_rules! status {
    (@type $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static FOUND: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let like: unsafe fn($($crate::driver::cuda::abi::status!(@type $argument)),*) -> _ = cudarc::driver::sys::$function;
        match $crate::driver::cuda::abi::resolve(&FOUND, stringify!($function), like) {
            Some(function) => function($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
}

/// Like [`status`], with an error that names the function.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::cuda::abi::check(stringify!($function), $crate::driver::cuda::abi::status!($function($($argument),*)))
    };
}

/// Like [`call`], for a function whose first argument receives a handle or number, which it returns.
macro_rules! fetch {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut output = std::mem::zeroed();
        $crate::driver::cuda::abi::call!($function(&mut output, $($argument),*)).map(|()| output)
    }};
}

pub(super) use {call, fetch, status};

#[inline]
pub(super) fn check(function: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(function, result)) }
}

#[cold]
fn describe(function: &str, result: CUresult) -> DriverError {
    let (mut name, mut meaning) = (ptr::null(), ptr::null());
    // SAFETY: the driver gives a static string, or null for a number that it does not know.
    let [name, meaning] = unsafe {
        status!(cuGetErrorName(result, &mut name));
        status!(cuGetErrorString(result, &mut meaning));
        [name, meaning]
            .map(|text| if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() })
    };
    DriverError(format!("{function} failed: {meaning} ({name}, {})", result as u32))
}

/// `CUdevice_attribute`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Attribute {
    Multiprocessors = 16,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
    L2CacheBytes = 38,
    CapabilityMajor = 75,
    CapabilityMinor = 76,
    PageableMemoryAccess = 88,
    VirtualMemory = 102,
    DescriptorHandles = 103,
    RdmaWithVirtualMemory = 110,
    FabricHandles = 128,
    Multicast = 132,
    MpsEnabled = 133,
}

/// `CUlaunchAttribute`, with a value of one `int`.
#[repr(C, align(8))]
pub(super) struct LaunchAttribute {
    id: c_uint,
    padding: c_uint,
    value: c_int,
    rest_of_value: [u8; 60],
}

/// `CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN` set to the remote one, so that other kernels' fences do not wait for this one's
/// writes to peers; and `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, turned on.
pub(super) const LAUNCH_ATTRIBUTES: [LaunchAttribute; 2] = [
    LaunchAttribute { id: 10, padding: 0, value: 1, rest_of_value: [0; 60] },
    LaunchAttribute { id: 6, padding: 0, value: 1, rest_of_value: [0; 60] },
];

/// `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *mut LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUmemLocation` for a device, whose fields cudarc spells differently from one version to the next.
pub(super) fn location(device: CUdevice) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
    // SAFETY: the struct is a kind followed by an id.
    unsafe { std::mem::transmute([kind, device]) }
}

/// A copy of two adjacent rows.
pub(super) fn two_rows(to: u64, from: u64, row_bytes: usize) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: std::ptr::null(),
        srcDevice: from,
        srcArray: std::ptr::null_mut(),
        srcPitch: row_bytes,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: std::ptr::null_mut(),
        dstDevice: to,
        dstArray: std::ptr::null_mut(),
        dstPitch: row_bytes,
        WidthInBytes: row_bytes,
        Height: 2,
    }
}

type Pointers = *mut *mut c_void;
type ChangeEdges = unsafe extern "C" fn(CUgraph, *const usize, *const usize, usize) -> CUresult;

#[derive(Clone, Copy)]
pub(super) struct Functions {
    pub device_attribute: unsafe extern "C" fn(*mut c_int, Attribute, CUdevice) -> CUresult,
    pub launch: unsafe extern "C" fn(*const LaunchConfig, CUfunction, Pointers, Pointers) -> CUresult,
    pub capture_info:
        unsafe extern "C" fn(CUstream, *mut c_uint, *mut u64, *mut CUgraph, Pointers, *mut usize) -> CUresult,
    pub wait_value: unsafe extern "C" fn(CUstream, u64, u32, c_uint) -> CUresult,
    pub write_value: unsafe extern "C" fn(CUstream, u64, u32, c_uint) -> CUresult,
    pub write_word: unsafe extern "C" fn(CUstream, u64, u64, c_uint) -> CUresult,
    pub create_context: unsafe extern "C" fn(*mut sys::CUcontext, c_uint, CUdevice) -> CUresult,
    pub add_edges: ChangeEdges,
    pub remove_edges: ChangeEdges,
    /// From CUDA 12.4.
    pub load_function: Option<unsafe extern "C" fn(CUfunction) -> CUresult>,
    /// For the functions that only some devices need.
    pub library: Library,
}

impl Functions {
    pub fn find(library: Library) -> Result<Self> {
        // SAFETY: the types are those of cuda.h.
        unsafe {
            Ok(Self {
                device_attribute: library.function("cuDeviceGetAttribute")?,
                launch: library.function("cuLaunchKernelEx")?,
                capture_info: library.function("cuStreamGetCaptureInfo_v2")?,
                wait_value: library.function("cuStreamWaitValue32_v2")?,
                write_value: library.function("cuStreamWriteValue32_v2")?,
                write_word: library.function("cuStreamWriteValue64_v2")?,
                create_context: library.function("cuCtxCreate_v2")?,
                add_edges: library.function("cuGraphAddDependencies")?,
                remove_edges: library.function("cuGraphRemoveDependencies")?,
                load_function: library.function("cuFuncLoad").ok(),
                library,
            })
        }
    }
}
