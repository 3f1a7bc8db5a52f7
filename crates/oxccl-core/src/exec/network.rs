//! A rank's engines for calls across hosts, and what they tell the communicator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{ControlPlane, Failure, FailureKind, Team};
use oxccl_net::{Fault, Job, Monitor, Options};
use oxccl_plan::Fingerprint;

use crate::Config;
use crate::communicator::state::Gpu;
use crate::exec::gin_collectives;
use crate::health::Health;

/// How long the control plane has to find which call differed, once a stray message shows that one did.
const WAIT_FOR_MISMATCH: Duration = Duration::from_millis(800);

pub struct Network {
    pub engines: oxccl_net::Network,
    /// Room to lay out a group on host memory.
    pub job: Job,
}

impl Network {
    /// With all ranks.
    pub fn connect(
        team: &Team,
        control_plane: &Arc<ControlPlane>,
        gpu: Option<&mut Gpu>,
        health: &Arc<Health>,
        config: &Config,
        proxy: &oxccl_proxy::Proxy,
    ) -> Result<Self, Failure> {
        let settings = &config.settings;
        let options = Options {
            filter: gin_collectives::filter(settings),
            gin: gpu.as_deref().and_then(|gpu| gin_collectives::offer(settings, gpu, team.rank())),
            is_reproducible: settings.is_reproducible,
            allows_gpu_direct: settings.allows_gpu_direct,
            transport: control_plane.transport(),
            rdma_gigabits: proxy.transport().rdma_gigabits(),
            monitor: health.clone(),
        };
        if let Some(gpu) = &gpu {
            crate::port::net_buffer::NetBuffer::for_gpu(proxy, control_plane, &gpu.engine, settings, 4096)?;
        }
        let engines = oxccl_net::Network::connect(team, control_plane, gpu.map(|gpu| &mut gpu.engine), &options)?;
        Ok(Self { engines, job: Job::default() })
    }
}

impl Monitor for Health {
    fn has_failed(&self) -> bool {
        // A kernel that the GPU has killed says nothing, and leaving waits for the thread that serves it.
        let has_left = || self.is_closed() && self.control_block.has_left(self.local_rank);
        oxccl_cpu::Monitor::has_failed(self) || self.has_lost_a_call() || has_left()
    }

    fn has_left(&self, rank: usize) -> bool {
        match self.rank_table.local.binary_search(&rank) {
            Ok(local_rank) => self.control_block.has_left(local_rank),
            Err(_) => self.control_plane.as_ref().is_some_and(|control_plane| control_plane.has_left(rank)),
        }
    }

    fn waiting(&self, number: u64, call: Fingerprint, peer: usize) {
        self.waiting_across(number, call, peer);
    }

    fn resumed(&self) {
        Health::resumed(self);
    }

    fn publish(&self, fault: Fault) {
        let (own, name) = (self.rank_table.describe(self.rank_table.rank), &self.rank_table.name);
        let failure = match fault {
            Fault::Mismatch { number, own, peer, theirs } => return self.publish_mismatch(number, own, peer, theirs),
            Fault::Departure { peer, call } => return self.publish_departure(peer, call),
            Fault::TransferMismatch { number, sender, sent, expected } => {
                return self.publish_transfer_mismatch(number, sender, sent, expected);
            }
            Fault::Astray { peer, number, theirs } => {
                let started = Instant::now();
                while !self.control_block.has_failed() && started.elapsed() < WAIT_FOR_MISMATCH {
                    std::thread::sleep(Duration::from_millis(1));
                }
                let message = format!(
                    "an earlier call on communicator {name:?} differs between ranks: {own} was not in call {number}, \
                     {theirs}, when {} sent it data for that",
                    self.rank_table.describe(peer)
                );
                Failure::new(FailureKind::InvalidUsage, vec![peer], message)
            }
            Fault::Broken { peer: Some(peer), cause } => {
                let message =
                    format!("the connection from {own} to {} has failed: {cause}", self.rank_table.describe(peer));
                Failure::new(FailureKind::Remote, vec![peer], message)
            }
            Fault::Broken { peer: None, cause } => {
                Failure::new(FailureKind::System, vec![self.rank_table.rank], format!("{cause}, on {own}"))
            }
        };
        self.control_block.fail(failure);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Communicator, Device, UniqueId};

    #[test]
    fn a_job_ends_once_its_rank_has_left_in_order() {
        let comm = Communicator::new(&UniqueId::new().unwrap(), 0, 1, Config::new().device(Device::Cpu)).unwrap();
        let health = &*comm.0.health;
        assert!(!Monitor::has_failed(health));
        comm.close();
        assert!(Monitor::has_failed(health) && !health.control_block.has_failed());
    }
}
