//! The relay's two-sided wires over the same ports.

mod format;
mod incoming;
mod loopback;
mod memory;
mod outgoing;
mod poster;
mod wire;

use super::{abi, library, ports, queues};
use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use library::Pinning;
use loopback::Loopback;
use memory::{Nic, Piece, Region};
use oxccl_os::{lock, while_trying};
use ports::Port;

use oxccl_bootstrap::wire::{Lasting, Transport, Wire};

/// The transport of a rank with RDMA ports.
pub struct Verbs {
    nics: Vec<Arc<Nic>>,
    gpu_refusal: Option<String>,
}

/// Takes regions out of use when it is dropped. Messages that have begun keep theirs.
struct Adoption(Vec<(Arc<Nic>, Arc<Region>)>);

impl Verbs {
    /// On the ports of `verbs`.
    pub fn beside(verbs: &super::Verbs) -> Self {
        let (ports, gpu_refusal): (Vec<Port>, _) =
            (verbs.nics.iter().map(|nic| nic.port.clone()).collect(), verbs.gpu_obstacle.clone());
        Self { nics: ports.into_iter().map(|port| Arc::new(Nic::new(port))).collect(), gpu_refusal }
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
                Lasting::Host(_) if port.device.pinning < Pinning::Regions => continue,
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
