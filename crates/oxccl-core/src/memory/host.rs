//! Host memory that peers map, and that can be taken away from them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use oxccl_bootstrap::{ControlBlock, Failure};
use oxccl_os::SharedMemory;
use parking_lot::Mutex;

pub struct HostMemory {
    pub(crate) shared: SharedMemory,
    /// Whether the peers' mappings no longer lead to it.
    is_private: AtomicBool,
    windows: Mutex<Vec<Weak<HostWindow>>>,
}

/// A window's hold on its allocation. While it lasts, no other allocation can get that address.
pub struct HostWindow {
    memory: Arc<HostMemory>,
    control_block: Arc<ControlBlock>,
}

impl HostMemory {
    pub(crate) fn new(bytes: usize) -> std::io::Result<Self> {
        Ok(Self { shared: SharedMemory::create(bytes)?, is_private: false.into(), windows: Mutex::default() })
    }

    /// For a new window of that communicator, unless peers can no longer map it.
    pub(crate) fn lend(self: Arc<Self>, control_block: &Arc<ControlBlock>) -> Option<Arc<HostWindow>> {
        let window = Arc::new(HostWindow { memory: self.clone(), control_block: control_block.clone() });
        let mut windows = self.windows.lock();
        windows.retain(|window| window.strong_count() > 0);
        windows.push(Arc::downgrade(&window));
        (!window.is_private()).then_some(window)
    }
}

impl HostWindow {
    pub fn shared(&self) -> &SharedMemory {
        &self.memory.shared
    }

    pub fn is_private(&self) -> bool {
        self.memory.is_private.load(SeqCst)
    }

    /// Leaves all peers with memory that is no longer this process's. Other windows in the allocation would lose what
    /// their peers write, so their communicators fail with `cause`.
    pub fn make_private(&self, cause: &Failure) -> std::io::Result<()> {
        let windows = self.memory.windows.lock();
        if self.memory.is_private.swap(true, SeqCst) {
            return Ok(());
        }
        for other in windows.iter().filter_map(Weak::upgrade).filter(|other| !std::ptr::eq(&**other, self)) {
            other.control_block.fail(cause.clone());
        }
        self.memory.shared.make_private()
    }
}
