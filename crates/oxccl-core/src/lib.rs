//! oxccl's communicator: it checks a call once, plans it, hands it to an engine, and explains failures.
//!
//! The safe API, the C library, the command and the Python package are built on [`raw`]. This crate is a part of
//! `oxccl` and has no stable interface of its own.

mod access;
mod calls;
mod communicator;
mod config;
mod device_api;
mod error;
mod exec;
mod experts;
mod health;
mod memory;
mod observe;
mod port;
pub mod raw;
mod setup;

pub use calls::options::CallOptions;
pub use communicator::Communicator;
pub use communicator::suspension::MemoryUse;
pub use config::Config;
pub use config::device::Device;
pub use config::encryption::set_encryption;
pub use config::settings_text::settings;
pub use config::unique_id::UniqueId;
pub use device_api::{DeviceRequirements, GinType};
pub use error::{Error, ErrorKind, Result};
