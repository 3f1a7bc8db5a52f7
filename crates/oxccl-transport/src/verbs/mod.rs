//! Connections over InfiniBand and RoCE, through libibverbs.
//!
//! - **Everything is an RDMA write** on one reliable queue pair, so a signal cannot pass its data.
//! - **A put to a registered region goes straight there.** The peer gives the region's key when it is first asked.
//! - **All else goes into a ring** at the receiver, whose [`Target`](crate::Target) takes it from there.
//! - **The stream stays open.** It carries the keys, and a queue pair learns of its peer's end only slowly.

mod abi;
mod connection;
mod control;
mod filter;
mod gid;
mod library;
mod memory;
pub mod mlx5;
mod ports;
mod queues;
mod sender;

use std::io;
use std::sync::Arc;

pub use filter::PortFilter;
pub use gid::{GidPreference, Subnet};
use library::RAISE_LIMIT;
use memory::Nic;
use oxccl_os::while_trying;
pub use ports::{Options, Port, QueueOptions, Survey};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::{Connection, MOST_RAILS, Memory, NicRoute, RAILS, Registration, Share, Stream, Transport, VERBS};

/// The transport of a rank with RDMA ports.
pub struct Verbs {
    /// All of the host's that the job may use.
    nics: Vec<Arc<Nic>>,
    share: Share,
    gpu_obstacle: Option<String>,
}

/// Takes a region out of use when it is dropped. Writes that have begun keep their sources registered.
struct Registered(Vec<Arc<Nic>>, u64);

impl Verbs {
    /// Rails take `ports` in turn, of which there must be one. `gpu_obstacle` is why they should not reach a GPU.
    pub fn new(ports: Vec<Port>, gpu_obstacle: Option<String>) -> Self {
        assert!(!ports.is_empty());
        let (share, nics) = (Share::whole(ports.len()), ports.into_iter().map(|port| Nic::new(port).into()).collect());
        Self { nics, share, gpu_obstacle }
    }

    /// Leaves the rank only some of the ports. The rest are its neighbours'.
    pub fn with_share(self, share: Share) -> Self {
        Self { share, ..self }
    }

    fn nic(&self, route: NicRoute) -> &Arc<Nic> {
        self.share.pick(&self.nics, route)
    }

    fn add_region(&self, key: u64, memory: Memory<'_>, is_window: bool) -> io::Result<Registration> {
        let registered = Registered(self.nics.clone(), key);
        for (index, nic) in self.nics.iter().enumerate() {
            if matches!(memory, Memory::Host(_)) || self.share.own.contains(&index) {
                let action = format!("reach GPU memory from {}", nic.port.name);
                nic.add_region(key, memory, is_window).map_err(while_trying(&action))?;
            } else {
                nic.remove_region(key);
            }
        }
        Ok(Box::new(registered))
    }

    /// Refuses a limit on locked memory that a rank with so many peers could meet in the middle of a job.
    pub fn check_locked_memory(peers: usize) -> io::Result<()> {
        let needed = (128 + 4 * peers.min(224) as u64) << 20;
        let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        match getrlimit(Resource::Memlock).current {
            Some(limit) if limit < needed && !is_exempt => Err(io::Error::other(format!(
                "the limit on locked memory is {} KiB and RDMA needs {} KiB, so {RAISE_LIMIT}",
                limit >> 10,
                needed >> 10
            ))),
            _ => Ok(()),
        }
    }
}

impl Transport for Verbs {
    fn open(&self, stream: Stream, route: NicRoute) -> io::Result<Box<dyn Connection>> {
        Ok(Box::new(connection::VerbsConnection::open(self.nic(route).clone(), stream.into_plain()?)?))
    }

    fn register(&self, key: u64, memory: Memory<'_>) -> io::Result<Registration> {
        self.add_region(key, memory, false)
    }

    fn register_window(&self, key: u64, memory: Memory<'_>) -> io::Result<Registration> {
        self.add_region(key, memory, true)
    }

    fn takes_windows(&self) -> bool {
        true
    }

    fn reaches_gpu(&self, route: NicRoute) -> bool {
        self.share.reaches_gpu(route)
    }

    fn name(&self) -> String {
        VERBS.into()
    }

    fn describe(&self, route: NicRoute) -> String {
        self.nic(route).port.to_string()
    }

    fn rails(&self) -> usize {
        (RAILS * self.nics[0].port.queues.per_rail).min(MOST_RAILS)
    }

    fn gpu_obstacle(&self) -> Option<&str> {
        self.gpu_obstacle.as_deref()
    }

    fn nics(&self) -> usize {
        self.share.own.len()
    }

    fn rdma_gigabits(&self) -> Option<f64> {
        Some(self.nics[0].port.gigabits())
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.0.iter().for_each(|nic| nic.remove_region(self.1));
    }
}
