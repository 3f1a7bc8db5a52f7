//! What a rank has to reach other hosts with, and which of its host's NICs are its own.

use std::fmt;

use oxccl_gpu::driver::DeviceInfo;
use oxccl_topo::{BusId, LinkKind, Machine, NicId, PathKind};
use oxccl_transport::plugin::{self, Plugin};
use oxccl_transport::verbs::{Options, Port, QueueOptions, Survey, Verbs};
use serde::{Deserialize, Serialize};

use crate::config::settings::Settings;
use crate::config::values::GpuDirectLevel;

/// Why only TCP can be used under encryption.
pub const ONLY_TCP_ENCRYPTS: &str = "encryption is on, and only TCP can encrypt";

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
    if oxccl_bootstrap::is_encrypted() {
        return Err(NoRdma::Unusable(ONLY_TCP_ENCRYPTS.into()));
    }
    let options = Options {
        filter: settings.rdma_ports.clone(),
        gid_index: settings.gid_index,
        gid_preference: settings.gid_preference(),
        queues: QueueOptions {
            traffic_class: settings.traffic_class.unwrap_or_default(),
            service_level: settings.service_level.unwrap_or_default(),
            timeout: settings.rdma_timeout,
            retries: settings.rdma_retries,
            partition: settings.partition,
            per_rail: settings.queue_pairs,
            is_relaxed: settings.relaxed_ordering,
        },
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

/// The net plugin for the communicator with this `id`. Otherwise why not, unless none is installed or asked for.
pub fn load_plugin(settings: &Settings, gpu: Option<&DeviceInfo>, id: u64) -> Result<Plugin, Option<String>> {
    let list = settings.net_plugins.as_deref();
    if oxccl_bootstrap::is_encrypted() {
        return Err(list.filter(|list| !list.eq_ignore_ascii_case("none")).map(|_| ONLY_TCP_ENCRYPTS.into()));
    }
    let is_amd = gpu.is_some_and(|gpu| gpu.architecture.starts_with("gfx"));
    let loaded = Plugin::load(plugin::Options { list, name: settings.network.as_deref(), is_amd, id });
    loaded.map_err(|reasons| (!reasons.is_empty()).then(|| reasons.join("; ")))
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

/// A NIC's name, and its PCI address if that is known.
pub type NicName<'a> = (&'a str, Option<&'a str>);

/// The indices of the NICs that are nearest to the GPU, if that is known, and why they should not reach its memory.
pub fn nearest(nics: &[NicName<'_>], settings: &Settings, gpu_bus_id: Option<&str>) -> (Vec<usize>, Option<String>) {
    // Setting up the GPU has reported any fault in these.
    let machine = |bus_id| Machine::discover_with(settings.topology_file.as_deref(), Some(&[bus_id]));
    match gpu_bus_id.and_then(|bus_id| Some((machine(bus_id).ok()?, bus_id))) {
        Some((machine, bus_id)) => nearest_in(&machine, bus_id, nics, settings.gpu_direct_level),
        None => ((0..nics.len()).collect(), None),
    }
}

fn nearest_in(
    machine: &Machine,
    gpu_bus_id: &str,
    nics: &[NicName<'_>],
    allowed: GpuDirectLevel,
) -> (Vec<usize>, Option<String>) {
    let distances: Vec<_> = nics.iter().map(|&nic| distance(machine, gpu_bus_id, nic)).collect();
    let least = distances.iter().flatten().min().copied();
    let refusal = least.filter(|&(_, needed)| needed > allowed).map(|(kind, needed)| {
        format!(
            "the path from the GPU to its nearest NIC is {kind}, which is often slow for GPUDirect; NCCL_NET_GDR_LEVEL={} \
             allows it",
            needed.name()
        )
    });
    ((0..nics.len()).filter(|&index| distances[index] == least).collect(), refusal)
}

/// The path to a NIC, and the level that allows GPUDirect over it.
fn distance(machine: &Machine, gpu_bus_id: &str, (name, bus_id): NicName<'_>) -> Option<(PathKind, GpuDirectLevel)> {
    let (nics, bus_id) = (machine.nics(), bus_id.and_then(|text| text.parse::<BusId>().ok()));
    let by_address = nics.iter().position(|nic| bus_id.is_some() && nic.bus_id == bus_id);
    let nic = by_address.or_else(|| nics.iter().position(|nic| nic.ports.iter().any(|port| port.name == name)))?;
    let path = machine.nic_path(machine.gpu_by_bus_id(gpu_bus_id)?, NicId(nic));
    let has_c2c = path.hops.iter().any(|hop| machine.links()[hop.link.0].kind == LinkKind::C2c);
    let level = match path.kind {
        PathKind::Sys => GpuDirectLevel::Sys,
        PathKind::Phb | PathKind::Node if has_c2c => GpuDirectLevel::P2c,
        PathKind::Phb | PathKind::Node => GpuDirectLevel::Phb,
        PathKind::Pxb => GpuDirectLevel::Pxb,
        _ => GpuDirectLevel::Pix,
    };
    Some((path.kind, level))
}

/// The NICs that a rank would like: the name of the first, and the indices of all.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Wish(pub String, pub Vec<usize>);

/// Every rank's own NICs. Ranks on one host that have the same wish deal them out.
pub fn shares(hosts: &[u32], wishes: &[&Wish]) -> Vec<Vec<usize>> {
    let (mut sharers, mut shares) = (std::collections::HashMap::<_, Vec<_>>::new(), vec![Vec::new(); hosts.len()]);
    (0..hosts.len()).for_each(|rank| sharers.entry((hosts[rank], wishes[rank])).or_default().push(rank));
    for ((_, wish), ranks) in sharers {
        for (place, &rank) in ranks.iter().enumerate() {
            shares[rank] = deal(wish.1.clone(), place, ranks.len());
        }
    }
    shares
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

    fn names(machine: &Machine) -> Vec<NicName<'_>> {
        machine.nics().iter().map(|nic| (&*nic.ports[0].name, None)).collect()
    }

    #[test]
    fn each_gpu_is_nearest_to_the_nic_on_its_switch() {
        let machine = Machine::model("mi300x").unwrap();
        for choice in machine.nearest_nics() {
            let bus_id = machine.gpus()[choice.gpu.0].bus_id.to_string();
            assert_eq!(
                nearest_in(&machine, &bus_id, &names(&machine), GpuDirectLevel::Pxb),
                (vec![choice.nic.0], None)
            );
            let address = machine.nics()[choice.nic.0].bus_id.unwrap().to_string();
            assert_eq!(
                nearest_in(&machine, &bus_id, &[("a", None), ("b", Some(&address))], GpuDirectLevel::Pxb).0,
                [1]
            );
        }
        assert_eq!(distance(&machine, &machine.gpus()[0].bus_id.to_string(), ("rxe0", None)), None);
    }

    #[test]
    fn the_level_says_how_far_gpu_direct_reaches() {
        let machine = Machine::model("mi300x").unwrap();
        let (bus_id, nics) = (machine.gpus()[0].bus_id.to_string(), names(&machine));
        let refusal = |level| nearest_in(&machine, &bus_id, &nics[nics.len() - 1..], level).1;
        assert!(refusal(GpuDirectLevel::Phb).unwrap().ends_with("NCCL_NET_GDR_LEVEL=SYS allows it"));
        assert_eq!(refusal(GpuDirectLevel::Sys), None);
    }
}
