//! A rank's membership and engines: all that is given back when it leaves.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use oxccl_bootstrap::{ControlPlane, Failure, FailureKind, Team, name_ranks};
use oxccl_gpu::driver::Device;
use oxccl_os::SharedMemory;
use oxccl_topo::Machine;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::access::Access;
use crate::config::settings::Settings;
use crate::exec::copy_engines::CopyEngines;
use crate::exec::gin_collectives::{self, GinCollectives};
use crate::exec::network::Network;
use crate::exec::signals::Signals;
use crate::health::Health;
use crate::memory::windows::Windows;
use crate::{Config, Error};

/// The team goes first, so that its watchdog has stopped before anything is freed.
pub struct CommState {
    /// The ranks on this host.
    pub team: Team,
    /// All ranks, if there are other hosts.
    pub control_plane: Option<Arc<ControlPlane>>,
    /// If so, it runs all collectives, sends and receives.
    pub network: Option<Network>,
    pub access: Access,
    pub cpu: Cpu,
    pub gpu: Option<Gpu>,
    pub windows: Windows,
    pub signals: Signals,
    pub is_suspended: bool,
    /// Rank 0's random number, which tells this communicator from others with its id.
    pub salt: u64,
}

/// The engine for host memory, which every rank has, and room to lay out a group for it.
pub struct Cpu {
    pub engine: oxccl_cpu::Engine,
    pub collectives: Vec<oxccl_cpu::Collective>,
    pub transfers: Vec<oxccl_cpu::Transfer>,
    _memory: Option<SharedMemory>,
}

// SAFETY: the pointers in the lists are only used during the call that puts them there.
unsafe impl Send for Cpu {}

/// The engine for the GPU, and room to lay out a group for it.
pub struct Gpu {
    pub engine: oxccl_gpu::Engine,
    pub transfers: Vec<oxccl_gpu::Transfer>,
    pub copy_engines: Option<CopyEngines>,
    pub gin: Option<GinCollectives>,
}

impl CommState {
    /// With all ranks. An error on any of them fails all.
    pub fn connect(team: Team, health: &Arc<Health>, config: &Config) -> crate::Result<Self> {
        let control_plane = health.control_plane.clone();
        let connect = || {
            let device = config.open_gpu().map_err(Error::into_failure)?;
            let salt = (health.rank_table.rank == 0).then(|| RandomState::new().hash_one(()));
            let own = (device.is_some(), gin_collectives::wishes(&config.settings), salt);
            let (has_gpu, wishes, salts): (Vec<_>, Vec<_>, Vec<_>) =
                all_gather(&team, control_plane.as_deref(), "compare devices", &own)?.into_iter().collect();
            compare_devices(&has_gpu).and(gin_collectives::compare_wishes(&wishes))?;
            let cpu = connect_cpu(&team, health)?;
            let mut gpu = device.map(|device| connect_gpu(&team, health, &device, &config.settings)).transpose()?;
            let windows = Windows::new(&team, gpu.as_ref().map(|gpu| &gpu.engine), control_plane.is_some())?;
            let signals = Signals::new(&team)?;
            let mut access = Access::new(&team, health, gpu.as_ref().map(|gpu| &gpu.engine), config)?;
            if let Some(Gpu { engine, copy_engines, .. }) = &mut gpu {
                let (is_wanted, device) = (config.settings.copy_engines == Some(true), engine.device().clone());
                *copy_engines = CopyEngines::connect(&team, health, engine, is_wanted, || {
                    access.ensure_proxy(&[], health, &device)
                })?;
            }
            let network = control_plane.as_ref().zip(access.proxy.as_ref()).map(|(control_plane, proxy)| {
                Network::connect(&team, control_plane, gpu.as_mut(), health, config, proxy)
            });
            let network = network.transpose()?;
            barrier(&team, control_plane.as_deref(), "finish set-up")?;
            Ok::<_, Failure>((network, access, cpu, gpu, windows, signals, salts[0].unwrap_or_default()))
        };
        match connect() {
            Ok((network, access, cpu, gpu, windows, signals, salt)) => {
                Ok(Self { team, control_plane, network, access, cpu, gpu, windows, signals, is_suspended: false, salt })
            }
            Err(failure) => Err(health.fail_here(failure)),
        }
    }

    /// What serves calls across hosts on the GPU, with the engine that launches it.
    pub fn relay(&self) -> Option<(&oxccl_gpu::RelayLauncher, &oxccl_gpu::Engine)> {
        Some((&self.network.as_ref()?.engines.gpu.as_ref()?.launcher, &self.gpu.as_ref()?.engine))
    }

    /// The `value` of every rank on every host, in rank order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, step: &str, value: &T) -> Result<Vec<T>, Failure> {
        all_gather(&self.team, self.control_plane.as_deref(), step, value)
    }

    /// Returns once every rank on every host has called it.
    pub fn barrier(&self, step: &str) -> Result<(), Failure> {
        barrier(&self.team, self.control_plane.as_deref(), step)
    }
}

pub fn all_gather<T: Serialize + DeserializeOwned>(
    team: &Team,
    control_plane: Option<&ControlPlane>,
    step: &str,
    value: &T,
) -> Result<Vec<T>, Failure> {
    control_plane.map_or_else(|| team.all_gather(step, value), |control_plane| control_plane.all_gather(step, value))
}

fn barrier(team: &Team, control_plane: Option<&ControlPlane>, step: &str) -> Result<(), Failure> {
    control_plane.map_or_else(|| team.barrier(step), |control_plane| control_plane.barrier(step))
}

fn compare_devices(has_gpu: &[bool]) -> Result<(), Failure> {
    let (on_gpus, on_cpus): (Vec<_>, Vec<_>) = (0..has_gpu.len()).partition(|&rank| has_gpu[rank]);
    if on_gpus.is_empty() || on_cpus.is_empty() {
        return Ok(());
    }
    let [gpus, cpus] = [&on_gpus, &on_cpus].map(|ranks| name_ranks(ranks));
    let message = format!("the device is a GPU on {gpus}, but the CPU on {cpus}; OXCCL_DEVICE picks one for all");
    Err(Failure::new(FailureKind::InvalidUsage, on_cpus, message))
}

fn connect_cpu(team: &Team, health: &Arc<Health>) -> Result<Cpu, Failure> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores = vec![0u64; CpuSet::MAX_CPU / 64];
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).for_each(|core| cores[core / 64] |= 1 << (core % 64));
    let ranks = team.all_gather("count cores", &cores)?;
    let usable_cores: u32 =
        (0..cores.len()).map(|word| ranks.iter().fold(0, |all, rank| all | rank[word]).count_ones()).sum();
    let is_crowded = team.size() > usable_cores as usize;

    let bytes = oxccl_cpu::Engine::shared_bytes(team.size());
    let memory = (bytes > 0).then(|| team.share_memory("share slots", bytes)).transpose()?;
    let start = memory.as_ref().map_or(std::ptr::null_mut(), SharedMemory::as_ptr);
    // SAFETY: the memory is fresh, as long as the engine asks for, and kept beside it.
    let engine = unsafe { oxccl_cpu::Engine::new(start, team.rank(), team.size(), is_crowded, health.clone()) };
    Ok(Cpu { engine, collectives: Vec::new(), transfers: Vec::new(), _memory: memory })
}

fn connect_gpu(
    team: &Team,
    health: &Arc<Health>,
    device: &Arc<dyn Device>,
    settings: &Settings,
) -> Result<Gpu, Failure> {
    let options = oxccl_gpu::Options {
        max_channels: settings.max_blocks.unwrap_or(usize::MAX),
        peer_access: !settings.no_peer_access,
        machine: &|bus_ids| machine(bus_ids, settings, health.rank_table.rank),
    };
    let engine = oxccl_gpu::Engine::connect(device, team, &options)?;
    Ok(Gpu { engine, transfers: Vec::new(), copy_engines: None, gin: None })
}

/// Each host's first rank calls this.
fn machine(bus_ids: &[&str], settings: &Settings, rank: usize) -> Result<Machine, Failure> {
    let machine = match &settings.topology_file {
        Some(path) => {
            Machine::from_file(path).map_err(|error| (FailureKind::InvalidArgument, format!("NCCL_TOPO_FILE: {error}")))
        }
        None => Machine::discover_gpus(bus_ids).map_err(|error| (FailureKind::System, error.to_string())),
    };
    let machine = machine.map_err(|(kind, message)| Failure::new(kind, Vec::new(), message))?;
    if let (Some(path), 0) = (&settings.topology_dump, rank)
        && let Err(error) = std::fs::write(path, machine.to_xml())
    {
        tracing::warn!("cannot write NCCL_TOPO_DUMP_FILE {}: {error}", path.display());
    }
    Ok(machine)
}
