//! The choice of a rank's device.

use std::sync::Arc;

use oxccl_bootstrap::FailureKind;
use oxccl_gpu::driver::{self, CompilerOptions, Driver, hip};

use crate::config::settings::{DeviceKind, Settings};
use crate::{Error, Result};

/// Where a rank's buffers may be. Host memory always may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Host memory alone.
    Cpu,
    /// The GPU with this number too.
    Gpu(usize),
}

/// How a rank's device is to be found.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    Exactly(Device),
    /// What `OXCCL_DEVICE` says; among GPUs, the calling thread's current one.
    Current,
    /// What `OXCCL_DEVICE` says; GPUs are dealt out to the host's ranks in turn.
    ForLocalRank(usize),
}

/// The GPU driver that the settings ask for, or none for the CPU.
pub fn driver(settings: &Settings) -> Result<Option<Arc<dyn Driver>>> {
    let compiler = CompilerOptions { nvrtc: settings.nvrtc.clone(), cache_dir: settings.cache_dir.clone() };
    let cuda = || driver::cuda::load(&compiler).map_err(Error::of);
    let hip = || hip::load(&compiler).map_err(Error::of);
    match settings.device {
        DeviceKind::Cpu => Ok(None),
        // On a host with both kinds of GPU, a program's streams and pointers are of the runtime that it has loaded.
        DeviceKind::Auto if hip::is_used_by_program() => hip()?.map_or_else(|_| cuda(), |hip| Ok(Some(hip))),
        DeviceKind::Auto => cuda()?.map_or_else(|| Ok(hip()?.ok()), |cuda| Ok(Some(cuda))),
        DeviceKind::Hip => hip()?
            .map(Some)
            .map_err(|reason| Error::new(FailureKind::Device, format!("OXCCL_DEVICE is hip, but {reason}"))),
        DeviceKind::Cuda => {
            let missing =
                || Error::new(FailureKind::Device, "OXCCL_DEVICE is cuda, but there is no CUDA driver or no GPU");
            cuda()?.ok_or_else(missing).map(Some)
        }
        #[cfg(feature = "host-driver")]
        DeviceKind::Host => {
            static HOST: std::sync::OnceLock<Arc<dyn Driver>> = std::sync::OnceLock::new();
            let link_faults = std::env::var("OXCCL_TEST_LINKS").unwrap_or_default().parse().map(Arc::new);
            let link_faults = link_faults.map_err(|flaw| Error::argument(format!("OXCCL_TEST_LINKS: {flaw}")))?;
            let options =
                driver::host::HostOptions { cache_dir: compiler.cache_dir, link_faults, ..Default::default() };
            Ok(Some(HOST.get_or_init(|| driver::host::load(options)).clone()))
        }
    }
}

impl Choice {
    /// The chosen GPU, from the driver that `load` gives.
    pub fn open(
        self,
        load: impl FnOnce() -> Result<Option<Arc<dyn Driver>>>,
    ) -> Result<Option<Arc<dyn driver::Device>>> {
        let driver = if matches!(self, Self::Exactly(Device::Cpu)) { None } else { load()? };
        let count = driver.as_ref().map_or(Ok(0), |driver| driver.device_count()).map_err(Error::of)?;
        let (driver, ordinal) = match (driver, self) {
            (_, Self::Exactly(Device::Gpu(ordinal))) if ordinal >= count => {
                return Err(Error::argument(format!("there is no GPU {ordinal}: this process uses {count} GPUs")));
            }
            (None, _) | (_, Self::Exactly(Device::Cpu)) => return Ok(None),
            (Some(driver), Self::Exactly(Device::Gpu(ordinal))) => (driver, ordinal),
            (Some(driver), Self::ForLocalRank(rank)) => (driver, rank % count),
            (Some(driver), Self::Current) => (driver.clone(), driver.current_device().map_err(Error::of)?),
        };
        driver.device(ordinal).map(Some).map_err(Error::of)
    }
}
