//! Wires over InfiniBand and RoCE, through libibverbs.
//!
//! - **Everything is an RDMA write** on one reliable queue pair. Immediate data tells the peer what has come.
//! - **Small messages go into a ring** at the receiver, which returns credits for the room.
//! - **Large messages go where the receiver grants**, and only if their tag and length are the grant's. A record in the
//!   ring announces each, so the receiver sees a mismatch whatever it expected.
//! - **Each end chooses by itself** which parts of its spans the NIC reaches and which are copied.
//! - **The stream stays open**, since a queue pair learns of its peer's end only by writing to it, and slowly.

mod abi;
mod filter;
mod format;
mod incoming;
mod library;
mod loopback;
mod memory;
pub mod mlx5;
mod outgoing;
mod ports;
mod poster;
pub(crate) mod probe;
mod queues;
mod wire;

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

pub use filter::PortFilter;
use library::{Pinning, RAISE_LIMIT};
use loopback::Loopback;
use memory::{Nic, Piece, Region};
use oxccl_os::{lock, while_trying};
pub use ports::{Options, Port, Survey};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Lasting, Transport, Wire};

/// The transport of a rank with RDMA ports.
pub struct Verbs {
    nics: Vec<Arc<Nic>>,
    gpu_refusal: Option<String>,
}

/// Takes regions out of use when it is dropped. Messages that have begun keep theirs.
struct Adoption(Vec<(Arc<Nic>, Arc<Region>)>);

impl Verbs {
    /// Rails take `ports` in turn, of which there must be one. `gpu_refusal` is why they should not reach a GPU.
    pub fn new(ports: Vec<Port>, gpu_refusal: Option<String>) -> Self {
        assert!(!ports.is_empty());
        Self { nics: ports.into_iter().map(|port| Arc::new(Nic::new(port))).collect(), gpu_refusal }
    }

    /// How many rails have a port of their own.
    pub fn rails(&self) -> usize {
        self.nics.len()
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
    fn describe(&self) -> String {
        let ports: Vec<_> = self.nics.iter().map(|nic| nic.port.to_string()).collect();
        format!("RDMA on {}", ports.join(", "))
    }

    fn open(&self, stream: TcpStream, rail: usize) -> io::Result<Box<dyn Wire>> {
        Ok(Box::new(wire::VerbsWire::open(self.nics[rail % self.nics.len()].clone(), stream)?))
    }

    fn adopt(&self, memory: Lasting<'_>) -> io::Result<Box<dyn Send + Sync>> {
        let mut adoption = Adoption(Vec::new());
        for nic in &self.nics {
            let Nic { port, adopted, .. } = &**nic;
            let region = match memory {
                Lasting::Host(span) | Lasting::Gpu(span, _) if span.bytes == 0 => continue,
                Lasting::Host(_) if port.device.pinning < Pinning::Adopted => continue,
                Lasting::Host(span) => Arc::new(Region::of_host(&port.device, span)?),
                Lasting::Gpu(span, dma_buf) => {
                    self.gpu_refusal.as_deref().map_or(Ok(()), |reason| Err(io::Error::other(reason)))?;
                    let reach = || {
                        let region = Arc::new(Region::of_gpu(&port.device, span, dma_buf)?);
                        Loopback::try_reading(port, Piece { span, region: Some(region.clone()) }).map(|()| region)
                    };
                    reach().map_err(while_trying(&format!("reach GPU memory from {}", port.name)))?
                }
            };
            lock(adopted).push(region.clone());
            adoption.0.push((nic.clone(), region));
        }
        Ok(Box::new(adoption))
    }

    fn rdma_gigabits(&self) -> Option<f64> {
        Some(self.nics[0].port.gigabits())
    }
}

impl Drop for Adoption {
    fn drop(&mut self) {
        for (nic, region) in &self.0 {
            lock(&nic.adopted).retain(|other| !Arc::ptr_eq(other, region));
        }
    }
}
