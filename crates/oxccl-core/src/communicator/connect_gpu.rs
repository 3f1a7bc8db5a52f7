//! Connects a rank's GPU to those that it reaches by loads and stores: its rack's if that works, or else its host's.

use std::sync::Arc;

use oxccl_bootstrap::{ControlPlane, Failure, FailureKind, LocalComm};
use oxccl_gpu::Engine;
use oxccl_gpu::driver::Device;
use oxccl_plan::HostLayout;
use oxccl_topo::{GpuId, GpuReport, Machine, PeerLevel};

use crate::Config;
use crate::config::settings::Settings;
use crate::exec::network;
use crate::health::Health;

/// A machine, and each rank's GPU on it.
type Described = (Machine, Vec<GpuId>);

/// With all ranks. Gives the layout that calls on the GPU are planned over too, in which a rack counts as one host.
pub fn connect_gpu(
    local: &mut LocalComm,
    health: &Health,
    device: &Arc<dyn Device>,
    hosts: &HostLayout,
    config: &Config,
) -> Result<(Engine, HostLayout), Failure> {
    let (settings, rank) = (&config.settings, health.rank_table.rank);
    let bus_ids = local.all_gather("locate GPUs", &device.info().bus_id)?;
    let bus_ids = Vec::from_iter(bus_ids.iter().map(String::as_str));
    // NVML is slow to start, so it is left alone unless the GPU may have a link to another rank's.
    let own = &*device.info().bus_id;
    let may_have_links = bus_ids.iter().any(|&other| other != own) || hosts.hosts() > 1 && settings.uses_fabric;
    let is_first_on_gpu = !bus_ids[..local.rank()].contains(&own);
    let report = (may_have_links && is_first_on_gpu && config.machine.is_none()).then(|| GpuReport::of(own));
    let reports = local.all_gather("describe GPUs", &report.flatten())?.into_iter().flatten().collect();
    let describe = || match config.machine.as_deref() {
        Some(machine) => Ok((machine.clone(), machine.gpu_ids().into_iter().cycle().take(bus_ids.len()).collect())),
        None => machine(&bus_ids, reports, settings, rank),
    };
    let machine = (local.rank() == 0).then(describe).transpose()?;

    if let Some(control_plane) = &health.control_plane
        && let Some(racks) = find_racks(control_plane, &**device, hosts, machine.as_ref(), settings)?
    {
        let members = racks.members(racks.host_of(rank));
        let rack = (members.len() > local.size()).then(|| local.across_hosts(control_plane, members));
        let model = match (&rack, &machine) {
            (Some(_), Some((machine, gpus))) => Some(machine.rack(gpus, members.len())),
            _ => machine.clone(),
        };
        let attempt = Engine::connect(device, rack.as_ref().unwrap_or(local), &options(settings, &racks, model))?;
        // One rack without its fabric would hold up all, so the others gain little by keeping theirs.
        let complaints = control_plane.all_gather("try the fabric", &attempt.as_ref().err().cloned())?;
        match complaints.into_iter().flatten().next().map_or(attempt, Err) {
            Ok(engine) => {
                if let Some(rack) = rack {
                    health.rack.get_or_init(|| members.to_vec());
                    local.set_rack(rack);
                }
                return Ok((engine, racks));
            }
            Err(reason) if rank == 0 => tracing::warn!(
                "the hosts' GPUs share a fabric, but {reason}. Calls between hosts use the network instead, which is \
                 slower and gives float sums other bits; NCCL_MNNVL_ENABLE=0 chooses that without this warning"
            ),
            Err(_) => {}
        }
    }
    let engine = Engine::connect(device, local, &options(settings, hosts, machine))?;
    Ok((engine.expect("a host's ranks fall back on its memory"), hosts.clone()))
}

/// With all ranks: the layout by racks, if any has several hosts. Each host's first rank gives its `machine`.
fn find_racks(
    control_plane: &ControlPlane,
    device: &dyn Device,
    hosts: &HostLayout,
    machine: Option<&Described>,
    settings: &Settings,
) -> Result<Option<HostLayout>, Failure> {
    let fabric = machine.and_then(|(machine, gpus)| machine.fabric_of(gpus));
    let fabric = fabric.map(|fabric| (fabric.pod.clone(), settings.clique.unwrap_or(fabric.clique)));
    let is_willing = settings.uses_fabric && settings.peer_level() != Some(PeerLevel::Loc);
    let offers = control_plane.all_gather("find racks", &(fabric, is_willing, Engine::most_ranks(device)))?;
    let fabric_of = |host| {
        let ranks = hosts.members(host);
        offers[ranks[0]].0.as_ref().filter(|_| ranks.iter().all(|&rank| offers[rank].1))
    };
    let racks = hosts.in_racks(fabric_of, offers.iter().map(|offer| offer.2).min().unwrap_or(1));
    Ok((racks.hosts() < hosts.hosts()).then_some(racks))
}

fn options(settings: &Settings, layout: &HostLayout, machine: Option<Described>) -> oxccl_gpu::Options {
    let (min_channels, max_channels) = settings.blocks();
    oxccl_gpu::Options {
        min_channels,
        max_channels,
        peer_level: settings.peer_level(),
        multicast: settings.summed_in_switch(&network::filter(settings)).filter(|_| layout.hosts() == 1),
        staging: oxccl_plan::net::Staging::of(layout),
        machine,
    }
}

/// Each host's first rank calls this.
fn machine(bus_ids: &[&str], reports: Vec<GpuReport>, settings: &Settings, rank: usize) -> Result<Described, Failure> {
    let file = settings.topology_file.as_deref();
    let machine = Machine::discover_reported(file, Some(bus_ids), reports).map_err(|error| match file {
        Some(_) => Failure::new(FailureKind::InvalidArgument, Vec::new(), format!("NCCL_TOPO_FILE: {error}")),
        None => Failure::new(FailureKind::System, Vec::new(), error.to_string()),
    })?;
    if let (Some(path), 0) = (&settings.topology_dump, rank)
        && let Err(error) = std::fs::write(path, machine.to_xml())
    {
        tracing::warn!("cannot write NCCL_TOPO_DUMP_FILE {}: {error}", path.display());
    }
    let find = |bus_id: &&str| {
        let absent =
            || Failure::new(FailureKind::InvalidUsage, Vec::new(), format!("the topology has no GPU at {bus_id}"));
        machine.gpu_by_bus_id(bus_id).ok_or_else(absent)
    };
    let gpus = bus_ids.iter().map(find).collect::<Result<_, _>>()?;
    Ok((machine, gpus))
}
