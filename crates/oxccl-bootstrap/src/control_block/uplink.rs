//! How a rank's failure or departure reaches other hosts.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::thread::JoinHandle;

use oxccl_os::{Doorbell, lock};

/// The control block's hold on the control plane's thread.
pub(crate) struct Uplink {
    pub doorbell: Doorbell,
    pub is_leaving: AtomicBool,
    pub thread: Mutex<Option<JoinHandle<()>>>,
}

impl Uplink {
    /// Returns once the peers have been told.
    pub fn leave(&self) {
        self.is_leaving.store(true, Release);
        self.doorbell.ring();
        let _ = lock(&self.thread).take().map(JoinHandle::join);
    }
}
