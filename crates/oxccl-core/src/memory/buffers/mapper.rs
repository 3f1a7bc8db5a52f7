//! The peers' side of a registration: a thread that maps their buffers, and runs only while they are registering.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{DescriptorExports, Failure, Team};
use oxccl_gpu::PeerBuffer;
use oxccl_gpu::driver::{Address, Device};
use parking_lot::Mutex;

use super::PATIENCE;
use crate::memory::retirements::{Retirements, Tenant};

/// Registrations come in bursts, of which only the first should wait for the watchdog's tick.
const LINGER: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(200);

pub struct Mapper {
    exports: DescriptorExports,
    device: Arc<dyn Device>,
    retirements: Arc<Retirements>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Mapper {
    /// With all ranks on this host.
    pub(super) fn new(team: &Team, device: Arc<dyn Device>, retirements: Arc<Retirements>) -> Result<Self, Failure> {
        Ok(Self { exports: DescriptorExports::new(team)?, device, retirements, thread: Mutex::default() })
    }

    /// Has the peers' mappers map an allocation of `len` bytes, and gives where each did so.
    pub(super) fn ask_peers(&self, tenant: Tenant, len: usize, memory: BorrowedFd<'_>) -> Result<Vec<Address>, String> {
        self.exports.give(&(tenant, len), memory, PATIENCE)
    }

    /// Starts the thread if a peer is waiting for it. The watchdog must not map, since the driver may take its time.
    pub fn wake(self: &Arc<Self>) {
        let mut thread = self.thread.lock();
        if self.exports.has_news() && thread.as_ref().is_none_or(JoinHandle::is_finished) {
            let mapper = Arc::downgrade(self);
            // The next tick tries again.
            *thread = oxccl_os::spawn("oxccl-mapper", move || Self::run(&mapper)).ok();
        }
    }

    fn run(mapper: &Weak<Self>) {
        let mut last_news = Instant::now();
        while let Some(mapper) = mapper.upgrade().filter(|_| last_news.elapsed() < LINGER) {
            mapper.exports.take(PATIENCE, |owner, (tenant, len): (Tenant, usize), memory| {
                let mapping = PeerBuffer::map(&mapper.device, memory.as_fd(), len).map_err(|error| error.0)?;
                let start = mapping.start;
                mapper.retirements.keep(tenant, Some(owner), Box::new(mapping));
                last_news = Instant::now();
                Ok(start)
            });
            drop(mapper);
            std::thread::sleep(NAP);
        }
    }
}
