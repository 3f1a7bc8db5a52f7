//! Pinned host memory that kernels and host threads share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use crate::driver::{Address, Device, DriverError, Result};

#[derive(Clone)]
struct Pages {
    device: Arc<dyn Device>,
    words: &'static [AtomicU64],
    address: Address,
}

/// Unpinning waits for running kernels, which may be waiting for this thread. So pages are used again, never freed.
static SPARE: Mutex<Vec<Pages>> = Mutex::new(Vec::new());

/// Whole pages, with whatever their last user left in them.
pub struct PinnedPages(Pages);

impl PinnedPages {
    /// At least `bytes`.
    pub fn take(device: &Arc<dyn Device>, bytes: usize) -> Result<Self> {
        let len = bytes.next_multiple_of(rustix::param::page_size());
        {
            let mut spare = SPARE.lock();
            let fits = |pages: &Pages| Arc::ptr_eq(&pages.device, device) && size_of_val(pages.words) == len;
            if let Some(index) = spare.iter().position(fits) {
                return Ok(Self(spare.swap_remove(index)));
            }
        }
        // A private page could move at the first write after a fork, while the GPU keeps the old one.
        let (access, flags) = (oxccl_os::READ_WRITE, rustix::mm::MapFlags::SHARED);
        // SAFETY: the pages are fresh, zeroed, and never unmapped.
        unsafe {
            let start = rustix::mm::mmap_anonymous(std::ptr::null_mut(), len, access, flags)
                .map_err(|error| DriverError(format!("cannot map {len} bytes to pin: {error}")))?;
            let words = std::slice::from_raw_parts(start.cast(), len / 8);
            Ok(Self(Pages { address: device.pin(start.cast(), len)?, words, device: device.clone() }))
        }
    }

    /// The first byte, for kernels.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// All of it, for the host.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        self.0.words
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        SPARE.lock().push(self.0.clone());
    }
}
