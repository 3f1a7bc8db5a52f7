//! A communicator's options.

pub mod device;
pub mod encryption;
pub mod launcher;
pub mod log;
pub mod secret;
pub mod settings;
pub mod settings_file;
pub mod settings_text;
pub mod unique_id;
pub mod values;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};
use std::time::Duration;

use oxccl_bootstrap::{Alias, Label, Member};
use oxccl_gpu::driver::{self, Driver};

use crate::config::device::{Choice, Device};
use crate::config::settings::Settings;
use crate::config::values::LONGEST_TIMEOUT;
use crate::{Error, Result};

/// One rank's options. What is not set here comes from the environment.
#[derive(Clone)]
pub struct Config {
    pub(crate) name: Option<String>,
    pub(crate) alias: Alias,
    /// These two are for one set-up, and no child inherits them.
    pub(crate) label: Option<Label>,
    pub(crate) expected: Vec<Member>,
    pub(crate) device: Choice,
    pub(crate) settings: Settings,
    /// A malformed setting is reported after the ranks have met, so that all of them hear of it.
    pub(crate) malformed: Option<Error>,
    pub(crate) driver: Option<Arc<dyn Driver>>,
    pub(crate) machine: Option<Arc<oxccl_topo::Machine>>,
    pub(crate) transport: Option<Arc<dyn oxccl_transport::Transport>>,
    pub(crate) cancel: Arc<AtomicBool>,
}

impl Default for Config {
    fn default() -> Self {
        static WARNED: Once = Once::new();
        let settings = Settings::get();
        let warnings = settings.iter().flat_map(|settings| &settings.warnings);
        WARNED.call_once(|| log::logged(|| warnings.for_each(|warning| tracing::warn!("{warning}"))));
        Self {
            name: None,
            alias: Alias::default(),
            label: None,
            expected: Vec::new(),
            device: Choice::Current,
            malformed: settings.as_ref().err().cloned(),
            settings: settings.cloned().unwrap_or_default(),
            driver: None,
            machine: None,
            transport: None,
            cancel: Arc::default(),
        }
    }
}

impl Config {
    /// The environment's options, on the thread's current GPU if the machine has one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the communicator in messages and in `oxccl status`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Gives the number by which messages and `oxccl status` call this rank beside its own, in place of the one that a
    /// launcher has given the process.
    pub fn global_rank(mut self, rank: u32) -> Self {
        self.alias.global = Some(rank);
        self
    }

    /// Picks the device.
    pub fn device(mut self, device: Device) -> Self {
        self.device = Choice::Exactly(device);
        self
    }

    /// Caps the thread blocks of a kernel, unless `NCCL_MAX_CTAS` is set.
    pub fn max_blocks(mut self, blocks: usize) -> Self {
        self.settings.max_blocks = Settings::get().ok().and_then(|settings| settings.max_blocks).or(Some(blocks));
        self
    }

    /// Has the GPU's copy engines carry out the collectives on windows that they can, unless `NCCL_CTA_POLICY` is set.
    /// All ranks must ask for it, and must then use their windows at the same offsets.
    pub fn copy_engines(mut self, is_wanted: bool) -> Self {
        self.settings.copy_engines =
            Settings::get().ok().and_then(|settings| settings.copy_engines).or(Some(is_wanted));
        self
    }

    /// Fails the communicator when a call has waited this long for a rank.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// Fails set-up when it has waited this long for a rank.
    pub fn setup_timeout(mut self, timeout: Duration) -> Self {
        self.settings.setup_timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// With a malformed setting all are at their defaults, which may be why the ranks did not meet.
    pub(crate) fn blame(&self, error: Error) -> Error {
        self.malformed.clone().unwrap_or(error)
    }

    pub(crate) fn open_gpu(&self) -> Result<Option<Arc<dyn driver::Device>>> {
        if let Some(error) = &self.malformed {
            return Err(error.clone());
        }
        self.device.open(|| {
            self.driver.clone().map_or_else(|| crate::config::device::driver(&self.settings), |driver| Ok(Some(driver)))
        })
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("name", &self.name).field("device", &self.device).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Communicator, ErrorKind, UniqueId};

    #[test]
    fn set_up_takes_a_short_timeout_and_the_longest() {
        let join = |size, timeout| {
            Communicator::new(&UniqueId::new()?, 0, size, Config::new().device(Device::Cpu).setup_timeout(timeout))
        };
        assert_eq!(join(2, Duration::from_millis(10)).unwrap_err().kind(), ErrorKind::Timeout);
        assert_eq!(join(1, Duration::MAX).unwrap().size(), 1);
    }
}
