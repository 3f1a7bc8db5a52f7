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
mod library;
mod memory;
pub mod mlx5;
mod ports;
mod queues;
mod sender;

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

pub use filter::PortFilter;
use library::RAISE_LIMIT;
use memory::Nic;
use oxccl_os::while_trying;
pub use ports::{Options, Port, Survey};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::{Connection, Memory, Registration, Transport};

/// The transport of a rank with RDMA ports.
pub struct Verbs {
    nics: Vec<Arc<Nic>>,
    gpu_obstacle: Option<String>,
}

/// Takes a region out of use when it is dropped. Writes that have begun keep their sources registered.
struct Registered(Vec<Arc<Nic>>, u64);

impl Verbs {
    /// Rails take `ports` in turn, of which there must be one. `gpu_obstacle` is why they should not reach a GPU.
    pub fn new(ports: Vec<Port>, gpu_obstacle: Option<String>) -> Self {
        assert!(!ports.is_empty());
        Self { nics: ports.into_iter().map(|port| Arc::new(Nic::new(port))).collect(), gpu_obstacle }
    }

    /// The ports in use, for the log.
    pub fn describe(&self) -> String {
        self.nics.iter().map(|nic| nic.port.to_string()).collect::<Vec<_>>().join(", ")
    }

    /// Refuses a limit on locked memory that a rank with so many peers could meet in the middle of a job.
    pub fn check_locked_memory(peers: usize) -> io::Result<()> {
        let needed = (64 + 4 * peers.min(240) as u64) << 20;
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
    fn open(&self, stream: TcpStream, rail: usize) -> io::Result<Box<dyn Connection>> {
        Ok(Box::new(connection::VerbsConnection::open(self.nics[rail % self.nics.len()].clone(), stream)?))
    }

    fn register(&self, key: u64, memory: Memory<'_>) -> io::Result<Registration> {
        let registered = Registered(self.nics.clone(), key);
        for nic in &self.nics {
            nic.add_region(key, memory).map_err(while_trying(&format!("reach GPU memory from {}", nic.port.name)))?;
        }
        Ok(Box::new(registered))
    }

    fn gpu_obstacle(&self) -> Option<&str> {
        self.gpu_obstacle.as_deref()
    }

    fn nics(&self) -> usize {
        self.nics.len()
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
