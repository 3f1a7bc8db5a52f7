//! NVIDIA's driver, loaded at run time. Each device is used through its primary context, as the CUDA runtime does.

mod abi;
mod capture;
mod context;
mod device;
mod memory;
mod multicast;
mod probe;

use std::ffi::c_int;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::CUresult;

use self::abi::{Functions, check, fetch, status};
use self::device::CudaDevice;
use super::library::Library;
use super::once_map::OnceMap;
use super::{CompilerOptions, Device, Driver, DriverError, Result};

const LIBRARY: &str = "libcuda.so.1";
const OLDEST_VERSION: c_int = 12_000;
/// From this length on, the driver gives any upload to a copy engine.
pub(super) const ENGINE_UPLOAD_BYTES: usize = 32 << 10;

/// The CUDA driver: `None` on a machine without it or without a device, and an error where it is present but broken.
/// Equal options give the same driver.
pub fn load(options: &CompilerOptions) -> Result<Option<Arc<dyn Driver>>> {
    static LOADED: LazyLock<OnceMap<CompilerOptions, Option<Arc<dyn Driver>>>> = LazyLock::new(OnceMap::default);
    LOADED
        .get_or_make(options.clone(), || Ok(Cuda::start(options)?.map(|cuda| Arc::new(cuda) as _)))
        .map_err(|error| DriverError(format!("the CUDA driver is installed but does not work: {error}")))
}

/// What all devices have in common.
#[derive(Clone)]
struct Installation {
    functions: Functions,
    major: i32,
    minor: i32,
    compiler: CompilerOptions,
}

struct Cuda {
    installation: Installation,
    devices: OnceMap<usize, Arc<dyn Device>>,
}

impl Cuda {
    fn start(compiler: &CompilerOptions) -> Result<Option<Self>> {
        // SAFETY: this is the vendor's library.
        let library = match unsafe { Library::open(Path::new(LIBRARY)) } {
            Ok(library) => library,
            // The loader gives the bare name only if it found no such file; otherwise it names the file at fault.
            Err(error) if error.0.starts_with(LIBRARY) => return Ok(None),
            Err(error) => return Err(error),
        };
        let (library, mut version) = (*abi::DRIVER.get_or_init(|| library), 0);
        // SAFETY: the first call writes one number.
        let started = unsafe {
            status!(cuDriverGetVersion(&mut version));
            status!(cuInit(0))
        };
        if matches!(started, CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY) {
            return Ok(None);
        }
        check("cuInit", started)?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        if version < OLDEST_VERSION {
            return Err(DriverError(format!(
                "it supports CUDA {major}.{minor}, and 12.0 (driver 525) or later is needed"
            )));
        }
        let installation =
            Installation { functions: Functions::find(library)?, major, minor, compiler: compiler.clone() };
        Ok((!probe::devices()?.is_empty()).then(|| Self { installation, devices: OnceMap::default() }))
    }
}

impl Driver for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn device_count(&self) -> Result<usize> {
        Ok(probe::devices()?.len())
    }

    fn current_device(&self) -> Result<usize> {
        // SAFETY: these calls only read the thread's state.
        let current = unsafe {
            if fetch!(cuCtxGetCurrent())?.is_null() {
                return Ok(0);
            }
            fetch!(cuCtxGetDevice())?
        };
        let ordinal = probe::devices()?.iter().position(|&device| device == current);
        ordinal.ok_or_else(|| DriverError(format!("the current CUDA context is on an unlisted device ({current})")))
    }

    fn device(&self, ordinal: usize) -> Result<Arc<dyn Device>> {
        self.devices.get_or_make(ordinal, || Ok(Arc::new(CudaDevice::open(ordinal, self.installation.clone())?)))
    }
}
