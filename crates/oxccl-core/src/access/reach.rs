//! Whom a rank's kernels reach, and how.

use oxccl_bootstrap::{Failure, LocalComm};
use oxccl_gpu::Engine;
use oxccl_plan::HostLayout;

use crate::config::settings::Settings;
use crate::health::Health;

/// A way in which GIN reaches peers, with its number in `NCCL_GIN_TYPE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GinType {
    /// A host thread sends puts over the network, or over sockets within a host.
    Proxy = 2,
    /// Kernels post to an mlx5 NIC themselves, for every peer. It needs `OXCCL_GIN_KERNEL_QUEUES=1`.
    Gda = 6,
    /// Stores and the GPU's copy engines within the LSA team, and the proxy for the rest.
    CopyEngine = 7,
}

/// The back end with this number, or why there is none. `source` names where the number is from.
pub fn gin_type_of(number: i64, source: &str) -> Result<GinType, String> {
    match number {
        2 => Ok(GinType::Proxy),
        // NCCL's number and RCCL's.
        3 | 6 => Ok(GinType::Gda),
        7 => Ok(GinType::CopyEngine),
        0 => Err(format!("{source} or NCCL_GIN_ENABLE is 0, which turns GIN off")),
        _ => Err(format!(
            "{source} is {number}, but oxccl's GIN back ends are 2 (proxy), 3 or 6 (GDA) and 7 (copy engine)"
        )),
    }
}

/// The fixed facts of a rank's device API.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Reach {
    pub rank: usize,
    pub size: usize,
    /// LSA teams are runs of this many ranks, each on one host or in one rack.
    pub lsa_size: usize,
    pub lsa_rank: usize,
    /// The number on this host, or in its rack, of the LSA team's first rank.
    pub first_local_rank: usize,
    /// Why there is no device API.
    pub obstacle: Option<&'static str>,
    /// Why there is no multimem.
    pub multimem_obstacle: Option<&'static str>,
    /// `NCCL_GIN_TYPE`, unless it leaves the choice to the library.
    pub gin_setting: Option<i64>,
    /// `OXCCL_GIN_KERNEL_QUEUES`
    pub has_kernel_queues: bool,
}

/// The largest number that divides every run of ranks on one host.
fn team_size(hosts: &[usize]) -> usize {
    let runs = || hosts.chunk_by(|a, b| a == b).map(<[usize]>::len);
    let shortest = runs().min().unwrap_or(1);
    (1..=shortest).rev().find(|&size| runs().all(|run| run.is_multiple_of(size))).unwrap_or(1)
}

impl Reach {
    /// With all ranks.
    pub(crate) fn new(
        local: &LocalComm,
        layout: &HostLayout,
        health: &Health,
        engine: Option<&Engine>,
        settings: &Settings,
    ) -> Result<Self, Failure> {
        let (rank, size) = (health.rank_table.rank, health.rank_table.members.len());
        let mut lsa_size = team_size(&Vec::from_iter((0..size).map(|rank| layout.host_of(rank))));
        let (mut obstacle, mut multimem_obstacle) = (Some("the communicator is on the CPU"), None);
        if let Some(engine) = engine {
            let device = engine.device();
            let probed = device.multicast().inspect_err(|error| tracing::info!("cannot probe for multicast: {error}"));
            let own = (device.info().uuid, probed.ok().map(|found| found.is_some()), settings.nvls != 0);
            let gpus = local.all_gather("compare GPUs", &own)?;
            let is_shared =
                (1..gpus.len()).any(|local_rank| gpus[..local_rank].iter().any(|other| other.0 == gpus[local_rank].0));
            let reasons = [
                (gpus.iter().any(|gpu| !gpu.2), "NCCL_NVLS_ENABLE is 0"),
                (
                    gpus.iter().any(|gpu| gpu.1.is_none()),
                    "the driver failed when asked for multicast; NCCL_DEBUG=INFO says how",
                ),
                (gpus.iter().any(|gpu| gpu.1 == Some(false)), "a GPU has no multicast, which needs NVSwitch"),
                (is_shared, "ranks share a GPU"),
                (local.size() == 1, "the LSA team has one rank"),
                (local.size() != lsa_size, "the hosts' ranks are not in runs of one length"),
            ];
            multimem_obstacle = reasons.into_iter().find(|reason| reason.0).map(|reason| reason.1);
            obstacle = engine.is_through_host().then_some("the GPUs do not map one another's memory");
        }
        if obstacle.is_some() {
            lsa_size = 1;
        }
        let gin_setting = if settings.allows_gin { settings.gin_type.filter(|&number| number != -1) } else { Some(0) };
        let lsa_rank = rank % lsa_size;
        let multimem_obstacle = obstacle.or(multimem_obstacle);
        Ok(Self {
            rank,
            size,
            lsa_size,
            lsa_rank,
            first_local_rank: local.rank() - lsa_rank,
            obstacle,
            multimem_obstacle,
            gin_setting,
            has_kernel_queues: settings.has_kernel_queues,
        })
    }

    /// The back end for the farthest peer, if there is GIN. A setting that names none is refused at creation.
    pub fn gin_type(&self) -> Option<GinType> {
        let is_near = self.lsa_size == self.size && self.gin_setting != Some(GinType::Proxy as i64);
        let kind = match self.gin_setting.map(|number| gin_type_of(number, "")) {
            Some(Ok(GinType::Gda)) if self.has_kernel_queues => GinType::Gda,
            _ if is_near => GinType::CopyEngine,
            _ => GinType::Proxy,
        };
        (self.obstacle.is_none() && self.gin_setting != Some(0)).then_some(kind)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_team_spans_hosts() {
        let sizes = [&[0, 0, 1, 1][..], &[0, 0, 0, 0, 1, 1], &[0, 0, 0, 1, 1], &[0, 1, 0, 1]].map(super::team_size);
        assert_eq!(sizes, [2, 2, 1, 1]);
    }
}
