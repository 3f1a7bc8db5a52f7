//! The GPU's side of the device API and of the proxy thread: headers, layouts, kernels and multicast mappings.

mod abi;
mod collectives;
mod kernel_queue;
mod kernels;
mod table;

pub use crate::memory::multicast::MulticastWindow;
pub use abi::*;
pub use collectives::{GinLauncher, gin_collective_program};
pub use kernel_queue::*;
use kernels::built_in_on_device_api;
pub use kernels::{ProxyKernels, RemoteCall, proxy_program, user_program};
pub use table::WindowTable;

use crate::driver::{Address, Result};
use crate::launch::Engine;
pub use crate::memory::pinned::PinnedPages;
pub use crate::peer_memory::flat::Flat;

impl Engine {
    /// Writes device memory, and waits for that.
    ///
    /// # Safety
    /// `to` must have room for the values.
    pub unsafe fn write<T: bytemuck::Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        // SAFETY: the caller vouches for the destination.
        unsafe { self.stream.copy(to, values.as_ptr() as Address, size_of_val(values)) }
    }

    /// Reads device memory.
    ///
    /// # Safety
    /// `from` must have as many values.
    pub unsafe fn read<T: bytemuck::Pod>(&self, from: Address, values: &mut [T]) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        unsafe { self.stream.copy(values.as_mut_ptr() as Address, from, size_of_val(values)) }
    }

    /// Copies between two places in device memory, and waits for that.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn copy(&self, to: Address, from: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.stream.copy(to, from, len) }
    }

    /// Zeroes device memory, and waits for that.
    ///
    /// # Safety
    /// The range must be valid.
    pub unsafe fn clear(&self, start: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.device.fill(start, 0, len, self.stream.handle) }?;
        self.stream.synchronize()
    }
}
