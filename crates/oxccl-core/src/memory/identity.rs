//! Tells GPU memory that was registered from a later allocation at its address, which the peers have not mapped.

use std::sync::Arc;

use oxccl_gpu::driver::{Address, Device};

/// For tests, which tell a zero-copy call by what it reads in memory that has been replaced.
#[cfg(feature = "host-driver")]
pub static TRUSTS_ADDRESSES: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

pub struct Identity {
    device: Arc<dyn Device>,
    allocations: Vec<(Address, Option<u64>)>,
}

impl Identity {
    /// Of what is at `addresses` now.
    pub fn of(device: &Arc<dyn Device>, addresses: impl IntoIterator<Item = Address>) -> Self {
        let allocations = addresses.into_iter().map(|address| (address, device.allocation_id(address))).collect();
        Self { device: device.clone(), allocations }
    }

    /// Whether all that is still there.
    #[inline]
    pub fn holds(&self) -> bool {
        #[cfg(feature = "host-driver")]
        if TRUSTS_ADDRESSES.load(std::sync::atomic::Ordering::Relaxed) {
            return true;
        }
        self.allocations.iter().all(|&(address, id)| self.device.allocation_id(address) == id)
    }
}
