//! Tells GPU memory that was registered from a later allocation at its address, which the peers have not mapped.

use std::sync::Arc;

use oxccl_gpu::driver::{Address, Device};

/// For tests, which tell a zero-copy call by what it reads in memory that has been replaced.
#[cfg(feature = "host-driver")]
pub static TRUSTS_ADDRESSES: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

pub struct Identity {
    device: Arc<dyn Device>,
    address: Address,
    allocation: Option<u64>,
}

impl Identity {
    /// Of what is at `address` now.
    pub fn of(device: &Arc<dyn Device>, address: usize) -> Self {
        Self {
            device: device.clone(),
            address: address as Address,
            allocation: device.allocation_id(address as Address),
        }
    }

    /// Whether that is still there.
    #[inline]
    pub fn holds(&self) -> bool {
        #[cfg(feature = "host-driver")]
        if TRUSTS_ADDRESSES.load(std::sync::atomic::Ordering::Relaxed) {
            return true;
        }
        self.device.allocation_id(self.address) == self.allocation
    }
}
