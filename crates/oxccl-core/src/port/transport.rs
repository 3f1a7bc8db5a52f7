//! The choice between RDMA and TCP, and of each rank's NICs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use oxccl_bootstrap::{ControlPlane, Failure};
use oxccl_topo::{Machine, NicId, PathKind};
use oxccl_transport::tcp::Tcp;
use oxccl_transport::verbs::{Options, Port, Survey, Verbs};
use oxccl_transport::{RAILS, Transport, trial};
use serde::{Deserialize, Serialize};

use crate::config::settings::Settings;

/// Why a rank cannot use RDMA.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NoRdma {
    /// The user said so.
    Disabled,
    /// The kernel shows none.
    NoDevice,
    /// There is a device, and this keeps it from use.
    Unusable(String),
}

impl fmt::Display for NoRdma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disabled => "NCCL_IB_DISABLE is set",
            Self::NoDevice => "the host has no RDMA device",
            Self::Unusable(reason) => reason,
        })
    }
}

/// The ports that the settings allow, of which there is one at least, for a rank with so many peers on other hosts.
pub fn survey(settings: &Settings, peers: usize) -> Result<Survey, NoRdma> {
    if settings.no_rdma {
        return Err(NoRdma::Disabled);
    }
    if !Survey::has_devices() {
        return Err(NoRdma::NoDevice);
    }
    Verbs::check_locked_memory(peers).map_err(|error| NoRdma::Unusable(error.to_string()))?;
    usable_ports(settings)
}

/// The ports that libibverbs has and the settings allow, of which there is one at least.
pub fn usable_ports(settings: &Settings) -> Result<Survey, NoRdma> {
    let options = Options {
        filter: settings.rdma_ports.clone(),
        gid_index: settings.gid_index,
        traffic_class: settings.traffic_class.unwrap_or_default(),
        service_level: settings.service_level.unwrap_or_default(),
        ..Options::default()
    };
    match Survey::take(&options).map_err(|error| NoRdma::Unusable(error.to_string()))? {
        survey if !survey.ports.is_empty() => Ok(survey),
        // A few, since all ranks are told.
        Survey { unusable, .. } if !unusable.is_empty() => {
            Err(NoRdma::Unusable(unusable[..unusable.len().min(8)].join("; ")))
        }
        _ if options.filter != Default::default() => Err(NoRdma::Unusable("NCCL_IB_HCA leaves no port".into())),
        _ => Err(NoRdma::Unusable("libibverbs finds no device: it needs its providers and /dev/infiniband".into())),
    }
}

/// With all ranks: RDMA if it works for every one of them, and otherwise TCP.
pub fn choose(
    control_plane: &ControlPlane,
    settings: &Settings,
    gpu_bus_id: Option<&str>,
) -> Result<Arc<dyn Transport>, Failure> {
    let (rank, hosts) = (control_plane.rank(), control_plane.hosts());
    let neighbours: Vec<_> = (0..hosts.len()).filter(|&other| hosts[other] == hosts[rank]).collect();
    let own = survey(settings, hosts.len() - neighbours.len()).map(|survey| {
        survey.unusable.iter().for_each(|reason| tracing::info!("rank {rank} leaves out {reason}"));
        nearest(fastest(survey.ports), settings, gpu_bus_id)
    });
    // Ranks with the same first choice and the same number of choices share them.
    let offer = own.as_ref().map(|(ports, _)| (ports[0].name.clone(), ports.len())).map_err(Clone::clone);
    let offers = control_plane.all_gather("look for RDMA NICs", &offer)?;

    let reason = match (own, offers.iter().enumerate().find_map(|(rank, offer)| Some((rank, offer.as_ref().err()?)))) {
        (Ok((ports, gpu_refusal)), None) => {
            let shares = |other: &&usize| offers[**other].as_ref().ok() == offer.as_ref().ok();
            let sharers: Vec<_> = neighbours.iter().filter(shares).collect();
            let place = sharers.iter().take_while(|&&&other| other != rank).count();
            let verbs = Arc::new(Verbs::new(deal(ports, place, sharers.len()), gpu_refusal));
            let tried = trial::in_host_memory(&*verbs, |subject| trial::between_hosts(control_plane, &*verbs, subject));
            let Some((culprit, cause)) = tried?? else {
                tracing::info!("rank {rank} reaches other hosts by RDMA on {}", verbs.describe());
                return Ok(verbs);
            };
            let host = &control_plane.members()[culprit].host;
            format!("a test of RDMA between hosts failed on rank {culprit} (host {host}): {cause}")
        }
        (_, first) => {
            let (rank, reason) = first.expect("this rank's own reason is among the offers");
            format!("on rank {rank} (host {}), {reason}", control_plane.members()[rank].host)
        }
    };
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let first_with_a_nic = offers.iter().position(|offer| matches!(offer, Ok(_) | Err(NoRdma::Unusable(_))));
    if first_with_a_nic == Some(rank) && !HAS_WARNED.swap(true, Ordering::Relaxed) {
        let host = &control_plane.members()[rank].host;
        tracing::warn!(
            "all ranks use TCP, although host {host} has an RDMA NIC: {reason}. NCCL_IB_DISABLE=1 accepts that"
        );
    }
    tracing::info!("rank {rank} reaches other hosts by TCP: {reason}");
    // A thread for each direction of each rail, out of the cores that the host's ranks and their progress threads leave.
    let cores = std::thread::available_parallelism().map_or(1, usize::from) / neighbours.len();
    Ok(Arc::new(Tcp::new(cores.saturating_sub(2).min(2 * RAILS))))
}

/// The ports of the link layer with the most bandwidth, less the slower ones. The rest tend to serve storage or logins.
pub fn fastest(mut ports: Vec<Port>) -> Vec<Port> {
    let total = |is_roce| ports.iter().filter(|port| port.is_roce() == is_roce).map(Port::gigabits).sum::<f64>();
    let is_roce = total(true) > total(false);
    ports.retain(|port| port.is_roce() == is_roce);
    let best = ports.iter().map(Port::gigabits).fold(0.0, f64::max);
    ports.retain(|port| port.gigabits() == best);
    ports
}

/// The ports that are nearest to the GPU, if that is known, and why they should not reach its memory.
pub fn nearest(mut ports: Vec<Port>, settings: &Settings, gpu_bus_id: Option<&str>) -> (Vec<Port>, Option<String>) {
    let Some(bus_id) = gpu_bus_id else { return (ports, None) };
    // Setting up the GPU has reported any fault in these.
    let machine = settings.topology_file.as_ref().map_or_else(|| Machine::discover_gpus(&[bus_id]), Machine::from_file);
    let distance = |port: &Port| distance(machine.as_ref().ok()?, bus_id, &port.name);
    let Some(least) = ports.iter().filter_map(distance).min() else { return (ports, None) };
    ports.retain(|port| distance(port) == Some(least));
    let refusal =
        format!("the path from the GPU to its nearest NIC is {least}, and a CPU forwards such traffic slowly");
    (ports, (least > PathKind::Pxb).then_some(refusal))
}

fn distance(machine: &Machine, gpu_bus_id: &str, device: &str) -> Option<PathKind> {
    let nic = machine.nics().iter().position(|nic| nic.ports.iter().any(|port| port.name == device))?;
    Some(machine.nic_path(machine.gpu_by_bus_id(gpu_bus_id)?, NicId(nic)).kind)
}

/// The share of the rank at `place` among `ranks`: one port, or several if there are more ports than ranks.
fn deal<T>(ports: Vec<T>, place: usize, ranks: usize) -> Vec<T> {
    let first = place % ports.len();
    ports.into_iter().skip(first).step_by(ranks).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_port_is_dealt_and_every_rank_gets_one() {
        let dealt = |ports, ranks| (0..ranks).map(|place| deal((0..ports).collect(), place, ranks)).collect::<Vec<_>>();
        assert_eq!(dealt(2, 3), [[0], [1], [0]]);
        assert_eq!(dealt(5, 2), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(dealt(2, 1), [[0, 1]]);
    }

    #[test]
    fn each_gpu_is_nearest_to_the_nic_on_its_switch() {
        let machine = Machine::model("mi300x").unwrap();
        for choice in machine.nearest_nics() {
            let bus_id = machine.gpus()[choice.gpu.0].bus_id.to_string();
            let names = machine.nics().iter().map(|nic| &nic.ports[0].name);
            let near = names.min_by_key(|name| distance(&machine, &bus_id, name).unwrap());
            assert_eq!(near, Some(&machine.nics()[choice.nic.0].ports[0].name));
        }
        assert_eq!(distance(&machine, &machine.gpus()[0].bus_id.to_string(), "rxe0"), None);
    }
}
