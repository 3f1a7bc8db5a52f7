//! AMD's HIP runtime, loaded at run time, for ROCm 6.2 and later. It has not yet run on a GPU;
//! `docs/internals/testing.md` says what was checked instead. Where HIP differs from CUDA, the code says so there.

mod abi;
mod capture;
mod device;
mod features;
mod hiprtc;
mod kfd;
mod memory;
mod physical;
mod probe;
mod runtime;
mod search;
#[cfg(feature = "host-driver")]
pub mod stand_in;
mod streams;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

#[cfg(feature = "host-driver")]
pub use self::abi::assertions;
use self::abi::hipErrorNoDevice;
use self::device::HipDevice;
pub use self::device::counter_program;
pub use self::features::{Support, features};
pub use self::hiprtc::flags;
#[cfg(feature = "host-driver")]
pub use self::kfd::assertions as kfd_assertions;
pub use self::probe::{ARCHITECTURES, has_fnuz};
pub use self::runtime::Version;
use self::runtime::{Runtime, call, fetch};
use super::once_map::OnceMap;
use super::{Compiled, CompilerOptions, Device, Driver, DriverError, Program, Result};

/// The runtime, or why there is none to use.
type Found = std::result::Result<&'static Runtime, String>;

/// The HIP driver; or why there is no GPU for it; or an error where it is present but broken. Equal options give the
/// same driver.
pub fn load(options: &CompilerOptions) -> Result<std::result::Result<Arc<dyn Driver>, String>> {
    static LOADED: LazyLock<OnceMap<Option<PathBuf>, Arc<dyn Driver>>> = LazyLock::new(OnceMap::default);
    let cache_dir = &options.cache_dir;
    match started()? {
        Ok(runtime) => LOADED.get_or_make(cache_dir.clone(), || Ok(Hip::driver(runtime, cache_dir.clone()))).map(Ok),
        Err(reason) => Ok(Err(reason)),
    }
}

/// Whether the program itself has loaded HIP, as one that was built for RCCL has.
pub fn is_used_by_program() -> bool {
    search::PROGRAMS_OWN.is_some()
}

/// Picks the calling thread's current device.
pub fn set_current_device(ordinal: usize) -> Result<()> {
    let runtime = started()?.map_err(DriverError)?;
    // SAFETY: HIP checks the number.
    unsafe { call!(runtime, hipSetDevice(ordinal as _)) }
}

/// The release of the runtime, if there is one. It needs no GPU.
pub fn version() -> Result<Option<Version>> {
    Ok(opened()?.ok().map(|runtime| runtime.version))
}

/// Compiles a program for a target id such as `gfx942:sramecc+:xnack-`, without the cache. It needs no GPU.
pub fn compile(program: &Program<'_>, target: &str) -> Result<Compiled> {
    hiprtc::compile(opened()?.map_err(DriverError)?, program, target)
}

fn opened() -> Result<Found> {
    static OPENED: LazyLock<Result<Found>> =
        LazyLock::new(|| Ok(search::open()?.map(|found| &*Box::leak(found.into()))));
    OPENED.clone()
}

fn started() -> Result<Found> {
    static STARTED: LazyLock<Result<Found>> = LazyLock::new(|| {
        let found = opened().and_then(|found| found.map_or_else(|reason| Ok(Err(reason)), start));
        found.map_err(|error| DriverError(format!("HIP is installed but does not work: {error}")))
    });
    STARTED.clone()
}

fn start(runtime: &'static Runtime) -> Result<Found> {
    let mut count = 0;
    // SAFETY: the second call writes one number.
    let (started, counted) = unsafe { (call!(runtime, hipInit(0)), (runtime.functions.hipGetDeviceCount)(&mut count)) };
    // Without a kernel driver some releases give hipInit another error, but all count no device.
    if counted == hipErrorNoDevice {
        runtime.forget_error();
        let is_forbidden =
            rustix::fs::access("/dev/kfd", rustix::fs::Access::WRITE_OK) == Err(rustix::io::Errno::ACCESS);
        let cause = if is_forbidden { ", since this user may not open /dev/kfd" } else { "" };
        return Ok(Err(format!("HIP {} sees no GPU{cause}", runtime.version)));
    }
    started?;
    // A desktop's graphics must not keep a program from the CPU. But one that uses HIP would pass it device pointers,
    // and so gets an error when it opens the device.
    let objections = runtime.gpus()?.map(|gpu| Ok(probe::objection(&gpu.info()?))).collect::<Result<Vec<_>>>()?;
    Ok(match objections.into_iter().collect::<Option<Vec<_>>>() {
        Some(all) if !is_used_by_program() => Err(all.join("; ")),
        _ => Ok(runtime),
    })
}

struct Hip {
    runtime: &'static Runtime,
    cache_dir: Option<PathBuf>,
    devices: OnceMap<usize, Arc<dyn Device>>,
}

impl Hip {
    fn driver(runtime: &'static Runtime, cache_dir: Option<PathBuf>) -> Arc<dyn Driver> {
        Arc::new(Self { runtime, cache_dir, devices: OnceMap::default() })
    }
}

impl Driver for Hip {
    fn name(&self) -> &'static str {
        "hip"
    }

    fn device_count(&self) -> Result<usize> {
        Ok(self.runtime.device_count()? as usize)
    }

    fn current_device(&self) -> Result<usize> {
        // SAFETY: the call only reads the thread's state.
        Ok(unsafe { fetch!(self.runtime, hipGetDevice()) }? as usize)
    }

    fn device(&self, ordinal: usize) -> Result<Arc<dyn Device>> {
        self.devices
            .get_or_make(ordinal, || Ok(Arc::new(HipDevice::open(self.runtime, ordinal, self.cache_dir.clone())?)))
    }
}
