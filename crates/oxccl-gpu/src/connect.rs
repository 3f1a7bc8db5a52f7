//! Set-up: the ranks agree on channels, map one another's heaps, and check every link.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, FailureKind, Team};
use oxccl_plan::{Domain, GpuTeam, RankSet};
use oxccl_topo::Machine;
use serde::{Deserialize, Serialize};

use crate::driver::Device;
use crate::driver::owned::OwnStream;
use crate::kernels::Kernels;
use crate::launch::budget::{Budget, MAX_RANKS_ON_GPU};
use crate::launch::group::Groups;
use crate::launch::order::Order;
use crate::launch::{Engine, Resources};
use crate::layout::{self, STATE_FINISHED_BLOCKS};
use crate::memory::allocation::Allocation;
use crate::memory::device_status::DeviceStatus;
use crate::memory::geometry::Geometry;
use crate::memory::heap::{Heaps, first_complaint};

/// The most that a rank can ask for, as in NCCL.
const MOST_CHANNELS: usize = 64;

/// What a rank asks for. The strictest rank decides.
pub struct Options<'a> {
    /// The blocks that a launch may have on a GPU of its own, if that is more than the usual number and they fit.
    pub min_channels: usize,
    /// The most blocks in a launch.
    pub max_channels: usize,
    /// Whether GPUs may map one another's memory.
    pub peer_access: bool,
    /// What calls across hosts need of each staging area; zero on a single host. All ranks give the same.
    pub least_staging_bytes: usize,
    /// Gives the model of a machine that has the GPUs with these bus ids. Only rank 0 calls it.
    pub machine: &'a dyn Fn(&[&str]) -> Result<Machine, Failure>,
}

#[derive(Serialize, Deserialize)]
struct Placement {
    gpu: [u8; 16],
    bus_id: String,
    granularity: usize,
    runs_processes_together: bool,
    peer_access: bool,
    needs_self_check: bool,
}

/// One rank's set-up in progress.
struct Setup<'a> {
    device: &'a Arc<dyn Device>,
    team: &'a Team,
    placements: Vec<Placement>,
    least_staging_bytes: usize,
    kernels: Kernels,
    stream: OwnStream,
}

impl Engine {
    /// With all ranks. On an error the caller must fail the team, since its peers may be waiting.
    pub fn connect(device: &Arc<dyn Device>, team: &Team, options: &Options<'_>) -> Result<Self, Failure> {
        let info = device.info();
        let own = Placement {
            gpu: info.uuid,
            bus_id: info.bus_id.clone(),
            granularity: info.granularity,
            runs_processes_together: info.runs_processes_together,
            peer_access: options.peer_access,
            needs_self_check: crate::self_check::is_due(&**device),
        };
        let placements = team.all_gather("place ranks on GPUs", &own)?;
        let sharers = count_sharers(team, &placements)?;
        let setup = Setup {
            device,
            team,
            placements,
            least_staging_bytes: options.least_staging_bytes,
            kernels: Kernels::load(&**device)?,
            stream: OwnStream::new(device)?,
        };
        tracing::trace!("kernels are loaded");

        let budget = Budget::take(info.uuid, team.id(), sharers, setup.kernels.resident_blocks);
        // A lone rank waits for nobody and crosses no link, so only memory bounds it.
        let blocks = match (team.size(), sharers) {
            (1, _) => info.multiprocessors,
            (_, 1) => budget.blocks.max(options.min_channels.min(setup.kernels.resident_blocks / 2).min(MOST_CHANNELS)),
            _ => budget.blocks,
        };
        let offers = team.all_gather("agree on channels", &blocks.min(options.max_channels).max(1))?;
        let channels = offers.into_iter().min().unwrap_or(1);

        let (geometry, heaps, through_host) = match setup.map_peers(channels)? {
            Some((geometry, heaps)) => (geometry, heaps, false),
            None if team.size() == 1 => (setup.geometry(channels), setup.lone_heap()?, false),
            None => {
                let (geometry, heaps) = setup.stage_through_host(channels)?;
                (geometry, heaps, true)
            }
        };
        tracing::trace!("heaps are mapped and checked");

        let state = Allocation::coherent(device, geometry.state_bytes())?;
        // SAFETY: the allocation is that long, and the fill ends before it can be dropped.
        unsafe { device.fill(state.address(), 0, geometry.views_offset(0), setup.stream.handle) }?;
        setup.stream.synchronize()?;
        let device_status = Arc::new(DeviceStatus::new(device, team.size())?);
        let domain = setup.domain(&geometry, through_host, options)?;
        let geometry = Geometry(layout::Team {
            state: state.address(),
            device_status: device_status.address(),
            ..heaps.describe(geometry.0)
        });
        let mut engine = Self {
            order: Order::new(device, state.address() + STATE_FINISHED_BLOCKS as u64)?,
            device_bytes: [if through_host { 0 } else { heaps.stride }, state.bytes()],
            resources: Arc::new(Resources {
                device_status,
                heaps: heaps.into(),
                _state: state,
                _budget: budget,
                kept: Default::default(),
            }),
            device: device.clone(),
            kernels: setup.kernels,
            stream: setup.stream,
            geometry,
            domain,
            through_host,
            shares_gpu: sharers > 1,
            views: Vec::new(),
            queued: Vec::new(),
            groups: Groups::new(device)?,
            releaser: Default::default(),
        };
        if setup.placements.iter().any(|placement| placement.needs_self_check) {
            engine.check_self(team)?;
        }
        Ok(engine)
    }
}

/// How many ranks are on this rank's GPU. Every rank refuses the same placements.
fn count_sharers(team: &Team, placements: &[Placement]) -> Result<usize, Failure> {
    let sharers_of = |rank: usize| -> RankSet {
        (0..placements.len()).filter(|&other| placements[other].gpu == placements[rank].gpu).collect()
    };
    if let Some(crowd) = (0..placements.len()).map(sharers_of).find(|ranks| ranks.len() > MAX_RANKS_ON_GPU) {
        let names = team.name_ranks(crowd.iter());
        let message = format!("{names} are on one GPU, which takes at most {MAX_RANKS_ON_GPU} ranks of a communicator");
        return Err(Failure::new(
            FailureKind::InvalidUsage,
            crowd.iter().map(|rank| team.world_rank(rank)).collect(),
            message,
        ));
    }
    let takes_turns = |ranks: &RankSet| {
        let process = |rank: usize| team.members()[rank].process;
        ranks.iter().any(|a| !placements[a].runs_processes_together && ranks.iter().any(|b| process(a) != process(b)))
    };
    if let Some(ranks) = (0..placements.len()).map(sharers_of).find(takes_turns).filter(|_| team.rank() == 0) {
        let ranks = team.name_ranks(ranks.iter());
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            tracing::warn!(
                "{ranks} are processes that take turns on one GPU, so each call takes milliseconds; \
                 start MPS (nvidia-cuda-mps-control -d) or give each rank its own GPU"
            );
        });
    }
    Ok(sharers_of(team.rank()).len())
}

impl Setup<'_> {
    /// The ranks on the GPU that has most.
    fn most_sharers(&self) -> usize {
        let on = |gpu| self.placements.iter().filter(|placement| placement.gpu == gpu).count();
        self.placements.iter().map(|placement| on(placement.gpu)).max().unwrap_or(1)
    }

    fn geometry(&self, channels: usize) -> Geometry {
        Geometry::new(self.team.rank(), self.team.size(), channels, self.most_sharers(), self.least_staging_bytes)
    }

    fn stride(&self, geometry: &Geometry) -> usize {
        let granularity = self.placements.iter().map(|placement| placement.granularity).max().unwrap_or(1);
        geometry.heap_bytes().next_multiple_of(granularity)
    }

    /// Heaps in device memory, unless some pair of ranks cannot use them.
    fn map_peers(&self, channels: usize) -> Result<Option<(Geometry, Heaps)>, Failure> {
        let (team, rank) = (self.team, self.team.rank());
        if team.size() == 1 || self.placements.iter().any(|placement| !placement.peer_access) {
            return Ok(None);
        }
        let mut unreachable = None;
        for (peer, placement) in self.placements.iter().enumerate() {
            // A GPU that this process does not see may still be mapped; the attempt decides.
            if placement.gpu != self.placements[rank].gpu && self.device.can_reach(&placement.gpu)? == Some(false) {
                let [rank, peer] = [rank, peer].map(|rank| team.world_rank(rank));
                unreachable = Some(format!("the GPU of rank {rank} cannot reach that of rank {peer}"));
            }
        }
        if let Some(reason) = first_complaint(team, "reach peers", unreachable)? {
            tracing::info!("{reason}, so data is staged in host memory");
            return Ok(None);
        }
        let geometry = self.geometry(channels);
        let reason = match Heaps::on_devices(self.device, team, &self.stream, self.stride(&geometry))? {
            Ok(heaps) => match heaps.check_links(&**self.device, team, &self.stream, &self.kernels, geometry.0)? {
                None => return Ok(Some((geometry, heaps))),
                Some(reason) => reason,
            },
            Err(reason) => reason,
        };
        if rank == 0 {
            tracing::warn!("{reason}; all ranks stage their data in host memory instead, which is slower");
        }
        Ok(None)
    }

    fn lone_heap(&self) -> Result<Heaps, Failure> {
        let stride = self.stride(&self.geometry(1));
        Heaps::on_devices(self.device, self.team, &self.stream, stride)?.map_err(device_failure)
    }

    fn stage_through_host(&self, channels: usize) -> Result<(Geometry, Heaps), Failure> {
        let geometry = Geometry::in_host_memory(self.team.rank(), self.team.size(), channels, self.least_staging_bytes);
        let heaps = Heaps::on_host(self.device, self.team, self.stride(&geometry))?;
        match heaps.check_links(&**self.device, self.team, &self.stream, &self.kernels, geometry.0)? {
            Some(reason) => Err(device_failure(format!("{reason}, even through host memory"))),
            None => Ok((geometry, heaps)),
        }
    }

    /// Rank 0's view of the machine counts for all, so that their plans agree.
    fn domain(&self, geometry: &Geometry, through_host: bool, options: &Options<'_>) -> Result<Domain, Failure> {
        let own = (self.team.rank() == 0).then(|| {
            let bus_ids: Vec<&str> = self.placements.iter().map(|placement| &*placement.bus_id).collect();
            let machine = (options.machine)(&bus_ids)?;
            let find = |bus_id: &&str| {
                let absent = || {
                    Failure::new(FailureKind::InvalidUsage, Vec::new(), format!("the topology has no GPU at {bus_id}"))
                };
                machine.gpu_by_bus_id(bus_id).ok_or_else(absent)
            };
            let gpus = bus_ids.iter().map(find).collect::<Result<Vec<_>, _>>()?;
            let info = self.device.info();
            let packets = geometry.packet_sizes(self.most_sharers());
            let (channels, memory_bandwidth) = (geometry.channels(), info.memory_bandwidth);
            Ok::<_, Failure>(
                GpuTeam {
                    gpus: &gpus,
                    channels,
                    memory_bandwidth,
                    through_host,
                    packets,
                    staging_bytes: geometry.0.staging_area_bytes as usize,
                }
                .domain(&machine),
            )
        });
        let domains = self.team.all_gather("share the cost model", &own.transpose()?)?;
        Ok(domains[0].expect("rank 0 gives its domain"))
    }
}

fn device_failure(message: String) -> Failure {
    Failure::new(FailureKind::Device, Vec::new(), message)
}
