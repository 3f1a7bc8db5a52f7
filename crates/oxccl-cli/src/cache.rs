//! The folder in which oxccl keeps what it can make again.

use std::path::PathBuf;

use oxccl_core::raw::Settings;

/// The one that the library uses for kernels; none for a user without a home.
pub fn folder(settings: &Settings) -> Option<PathBuf> {
    settings.cache_dir.clone().or_else(oxccl_core::raw::driver::default_cache_folder)
}
