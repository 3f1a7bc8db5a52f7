//! What ranks meet by.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::net::{SocketAddr, ToSocketAddrs};

use oxccl_bootstrap::KeySource;

use crate::config::secret;
use crate::config::settings::Settings;
use crate::{Error, Result};

/// The name and secret of one communicator. One rank makes it, and the program gives it to the others.
#[derive(Clone, Copy, Debug)]
pub struct UniqueId(pub(crate) oxccl_bootstrap::UniqueId);

impl UniqueId {
    /// A new random id. If the ranks are on several hosts, this process must live until all have joined.
    ///
    /// With `NCCL_COMM_ID` it is the same in every process, and the ranks meet at that address, which is rank 0's.
    pub fn new() -> Result<Self> {
        // A malformed setting is reported after the ranks have met.
        let settings = Settings::get().cloned().unwrap_or_default();
        match &settings.root {
            Some(root) => Ok(Self::named(root, secret::find(&settings, || Ok(None))?).served_at(&named_root(root)?)),
            None => Self::local()?.served_here(&settings),
        }
    }

    /// A new random id for ranks on this machine, whatever `NCCL_COMM_ID` says.
    #[doc(hidden)]
    pub fn local() -> Result<Self> {
        oxccl_bootstrap::UniqueId::generate().map(Self).map_err(Error::of)
    }

    /// The id that every process gets for `name`, unless their secrets differ.
    pub(crate) fn named(name: &str, (secret, source): (String, KeySource)) -> Self {
        Self(oxccl_bootstrap::UniqueId::named(name, &secret, source))
    }

    pub(crate) fn served_here(&self, settings: &Settings) -> Result<Self> {
        self.0.served_here(settings.join_options().filter()).map(Self).map_err(Error::of)
    }

    pub(crate) fn served_at(&self, addresses: &[SocketAddr]) -> Self {
        Self(self.0.served_at(addresses))
    }

    /// The id as bytes, to send to another process.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// The id that gave these bytes.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        oxccl_bootstrap::UniqueId::from_bytes(bytes).map(Self).map_err(Error::of)
    }

    pub(crate) fn derive(&self, label: fmt::Arguments<'_>) -> Self {
        Self(self.0.derive(label.to_string().as_bytes()))
    }

    /// A few digits that tell communicators apart in messages.
    pub(crate) fn nickname(&self) -> String {
        let mut hasher = DefaultHasher::new();
        hasher.write(&self.derive(format_args!("nickname")).to_bytes());
        format!("{:06x}", hasher.finish() >> 40)
    }
}

/// The addresses that a value of `NCCL_COMM_ID` stands for.
pub fn named_root(value: &str) -> Result<Vec<SocketAddr>> {
    let addresses = value.to_socket_addrs().map(Vec::from_iter);
    addresses.map_err(|error| Error::argument(format!("NCCL_COMM_ID is {value:?}, which cannot be resolved: {error}")))
}
