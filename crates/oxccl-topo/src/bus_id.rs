//! PCI addresses.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{TopoError, quoted};

/// A PCI address, such as `0000:3b:00.0`.
///
/// Parsing takes any letter case, NVML's eight-digit domain, and `lspci`'s form without a domain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BusId {
    pub(crate) domain: u32,
    pub(crate) bus: u8,
    pub(crate) device: u8,
    pub(crate) function: u8,
}

impl BusId {
    /// The target of a link to a GPU switch that has no address on this host.
    pub(crate) const UNSEEN_SWITCH: Self = Self { domain: 0xffff, bus: 0xff, device: 0xff, function: 0xf };

    /// Function 0 of the same device.
    pub(crate) fn card(self) -> Self {
        Self { function: 0, ..self }
    }

    fn read(text: &str) -> Option<Self> {
        let hex = |digits| u32::from_str_radix(digits, 16).ok();
        let byte = |digits| u8::try_from(hex(digits)?).ok();
        let (slot, function) = text.trim().split_once('.')?;
        let mut fields = slot.rsplitn(3, ':');
        let (device, bus) = (byte(fields.next()?)?, byte(fields.next()?)?);
        Some(Self { domain: fields.next().map_or(Some(0), hex)?, bus, device, function: byte(function)? })
    }
}

impl FromStr for BusId {
    type Err = TopoError;

    fn from_str(text: &str) -> Result<Self, TopoError> {
        Self::read(text)
            .ok_or_else(|| TopoError::Argument(format!("{} is not a PCI bus id like 0000:3b:00.0", quoted(text))))
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

impl fmt::Debug for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<'de> Deserialize<'de> for BusId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl Serialize for BusId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
