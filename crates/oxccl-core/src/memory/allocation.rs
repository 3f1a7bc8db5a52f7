//! Memory that peers can map.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use oxccl_gpu::{Allocation, driver};
use parking_lot::Mutex;

use crate::memory::host::HostMemory;
use crate::{Config, Error, Result};

/// Host allocations by address, since a window is registered by its address alone.
static HOST_MEMORY: Mutex<BTreeMap<usize, Weak<HostMemory>>> = Mutex::new(BTreeMap::new());

/// An allocation that can be registered as a window, or on a GPU as a buffer.
pub enum Memory {
    /// Zeroed.
    Host(Arc<HostMemory>),
    /// Its content starts undefined.
    Gpu(Allocation),
}

impl Memory {
    /// `bytes` on `gpu`, or else on the host.
    pub fn new(gpu: Option<&Arc<dyn driver::Device>>, bytes: usize) -> Result<Self> {
        if let Some(gpu) = gpu {
            return Allocation::new(gpu, bytes).map(Self::Gpu).map_err(Error::of);
        }
        let memory = Arc::new(HostMemory::new(bytes.max(1)).map_err(Error::of)?);
        HOST_MEMORY.lock().insert(memory.shared.as_ptr().addr(), Arc::downgrade(&memory));
        Ok(Self::Host(memory))
    }

    /// `bytes` on the device that the environment and the calling thread pick. The process's other GPUs can use them.
    pub fn on_current_device(bytes: usize) -> Result<Self> {
        let memory = Self::new(Config::new().open_gpu()?.as_ref(), bytes)?;
        if let Self::Gpu(allocation) = &memory {
            allocation.open_to_peers().map_err(Error::of)?;
        }
        Ok(memory)
    }

    /// Its first byte.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        match self {
            Self::Host(memory) => memory.shared.as_ptr(),
            Self::Gpu(memory) => memory.address() as *mut u8,
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Self::Host(memory) = self {
            HOST_MEMORY.lock().remove(&memory.shared.as_ptr().addr());
        }
    }
}

/// The host allocation that holds all of `bytes` at `address`, and their offset in it.
pub fn find_host_memory(address: usize, bytes: usize) -> Option<(usize, Arc<HostMemory>)> {
    let (start, memory) =
        HOST_MEMORY.lock().range(..=address).next_back().map(|(&start, memory)| (start, memory.upgrade()))?;
    memory.filter(|memory| address - start + bytes <= memory.shared.len()).map(|memory| (address - start, memory))
}
