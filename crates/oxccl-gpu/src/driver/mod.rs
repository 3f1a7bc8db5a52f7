//! The thin layer over a vendor's driver. It checks no argument of the user's and knows no collective.

mod api;
mod cache;
pub mod cuda;
mod exit;
pub mod hip;
#[cfg(feature = "host-driver")]
pub mod host;
mod library;
pub mod nvrtc;
mod once_map;
pub(crate) mod owned;
mod reaper;
mod rtc;

pub use api::*;
pub use cache::default_folder as default_cache_folder;
pub(crate) use exit::watch_for_exit;
pub use exit::{finish_in_background, unless_exiting};
pub use nvrtc::CompilerOptions;
pub use reaper::Reaped;
pub use rtc::Compiled;
