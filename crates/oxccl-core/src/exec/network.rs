//! Set-up of calls across hosts: the ranks agree on their selectors, and give the executors their net buffers.

use std::sync::Arc;

use oxccl_bootstrap::{ControlPlane, Failure, FailureKind, LocalComm};
use oxccl_gpu::{Engine, PortSetup};
use oxccl_plan::cluster::{Cluster, HostCosts, NetworkCosts};
use oxccl_plan::{AlgorithmFilter, Domain, HostLayout, PlanError, Selector};
use oxccl_proxy::{Proxy, Queue};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::settings::Settings;
use crate::port::net_buffer::NetBuffer;

/// One rank's means of set-up.
pub struct Network<'a> {
    pub control_plane: &'a ControlPlane,
    pub layout: &'a HostLayout,
    pub proxy: &'a Proxy,
    pub settings: &'a Settings,
}

pub fn filter(settings: &Settings) -> AlgorithmFilter {
    settings.algorithms.as_deref().unwrap_or_default().parse().expect("the setting was checked")
}

pub fn misuse(error: PlanError) -> Failure {
    Failure::new(FailureKind::InvalidUsage, Vec::new(), error.to_string())
}

impl Network<'_> {
    /// With all ranks, each of which gives its own host's domain.
    fn agree(&self, domain: Domain, on_gpu: bool) -> Result<Selector, Failure> {
        let costs =
            HostCosts { domain, network: NetworkCosts::of_transport(self.proxy.transport().rdma_gigabits(), on_gpu) };
        let filter = filter(self.settings);
        let (filters, kinds): (Vec<String>, Vec<_>) =
            self.control_plane.all_gather("agree on plans", &(format!("{filter:?}"), costs))?.into_iter().unzip();
        if let Some(rank) = filters.iter().position(|other| *other != filters[0]) {
            let message = format!("ranks 0 and {rank} differ in NCCL_ALGO, which must be the same on all hosts");
            return Err(Failure::new(FailureKind::InvalidUsage, vec![rank], message));
        }
        Ok(Selector::new(Cluster::new(self.layout.clone(), kinds).map_err(misuse)?, filter))
    }

    /// With all ranks. The buffer must outlive the engine.
    pub fn for_cpu(&self, domain: Domain) -> Result<(Selector, oxccl_cpu::Net, Arc<NetBuffer>), Failure> {
        let selector = self.agree(domain, false)?;
        let layout = *selector.cluster().net();
        let buffer = NetBuffer::for_cpu(self.proxy, self.control_plane, layout.total_bytes)?;
        let (address, place, rank) = (buffer.address() as usize, buffer.place(0), self.control_plane.rank());
        Ok((selector, oxccl_cpu::Net { layout, address, place, rank }, buffer))
    }

    /// With all ranks.
    pub fn for_gpu(&self, engine: &mut Engine) -> Result<Selector, Failure> {
        let selector = self.agree(*engine.domain(), true)?;
        let (layout, rank, ranks) = (*selector.cluster().net(), self.control_plane.rank(), self.control_plane.size());
        let buffer = NetBuffer::for_gpu(self.proxy, self.control_plane, engine, self.settings, layout.total_bytes)?;
        let (address, place, device_bytes) = (buffer.address(), buffer.place(0), buffer.device_bytes());
        let queues = engine.open_port(&PortSetup { layout, address, place, rank, ranks, device_bytes })?;
        engine.keep_for_graphs(Box::new(buffer));
        for (rail, queue) in queues.into_iter().enumerate() {
            // SAFETY: the pages hold the ring and its count.
            self.proxy.add_queue(unsafe { Queue::on_rail(rail, queue.ring, queue.depth, queue.done, queue.pages) });
        }
        self.proxy.watch_kernels(engine.watch_port());
        Ok(selector)
    }
}

/// The `value` of every rank on every host, in rank order.
pub fn all_gather<T: Serialize + DeserializeOwned>(
    local: &LocalComm,
    control_plane: Option<&ControlPlane>,
    step: &str,
    value: &T,
) -> Result<Vec<T>, Failure> {
    control_plane.map_or_else(|| local.all_gather(step, value), |control_plane| control_plane.all_gather(step, value))
}
