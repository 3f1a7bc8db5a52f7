//! Set-up: the ranks agree on their plans, and those of each host share their staging memory.

use std::sync::Arc;

use oxccl_bootstrap::wire::{Crew, Span, Transport};
use oxccl_bootstrap::{ControlPlane, Failure, FailureKind, Team};
use oxccl_gpu::Far;
use oxccl_plan::cluster::{AlgorithmFilter, Cluster, DEPTH, GinMeans, HostCosts, HostLayout, NetworkCosts, Planner};

use crate::loans::Loans;
use crate::runner::Means;
use crate::staging::{FAR_BYTES, NEAR_BYTES, Staging};
use crate::strands;
use crate::wires::{Adoption, Wires};
use crate::worker::Worker;
use crate::{Engine, GpuEngine, Monitor, direct};

/// What a rank brings to set-up.
pub struct Options {
    /// The algorithms that plans may use. All ranks must give the same.
    pub filter: AlgorithmFilter,
    /// Whether sums travel wide and in a fixed order. All ranks must give the same.
    pub is_reproducible: bool,
    /// Whether wires may use GPU memory.
    pub allows_gpu_direct: bool,
    /// What this rank's collectives over GIN would run on, if the planner may choose them.
    pub gin: Option<GinMeans>,
    /// What the control plane makes its wires with.
    pub transport: Arc<dyn Transport>,
    /// The line rate of the RDMA port.
    pub rdma_gigabits: Option<f64>,
    /// What the engines report to.
    pub monitor: Arc<dyn Monitor>,
}

/// One rank's engines.
pub struct Network {
    /// For calls on host memory.
    pub cpu: Engine,
    /// For calls on the GPU.
    pub gpu: Option<GpuEngine>,
    /// What the calls on the rank's device are planned by.
    pub planner: Arc<Planner>,
    /// What all ranks have offered for GIN.
    pub gin: Option<GinMeans>,
}

struct Setup<'a> {
    team: &'a Team,
    control_plane: &'a Arc<ControlPlane>,
    layout: HostLayout,
    options: &'a Options,
}

impl Network {
    /// With all ranks, of which `team` has this host's. On an error the caller must fail the team.
    pub fn connect(
        team: &Team,
        control_plane: &Arc<ControlPlane>,
        gpu: Option<&mut oxccl_gpu::Engine>,
        options: &Options,
    ) -> Result<Self, Failure> {
        let setup =
            Setup { team, control_plane, layout: HostLayout::new(control_plane.hosts()).map_err(misuse)?, options };
        let costs =
            |domain, on_gpu| HostCosts { domain, network: NetworkCosts::of_transport(options.rdma_gigabits, on_gpu) };
        let own = (costs(oxccl_cpu::domain(team.size()), false), gpu.as_ref().map(|gpu| costs(*gpu.domain(), true)));
        let choices = [format!("{:?}", options.filter), options.is_reproducible.to_string()];
        let all = control_plane.all_gather("agree on plans", &(choices, own, options.gin))?;
        for (index, what) in ["NCCL_ALGO", "OXCCL_REPRODUCIBLE"].iter().enumerate() {
            if let Some(rank) = all.iter().position(|other| other.0[index] != all[0].0[index]) {
                let message = format!("ranks 0 and {rank} differ in {what}, which must be the same on all hosts");
                return Err(Failure::new(FailureKind::InvalidUsage, vec![rank], message));
            }
        }
        let mut planner = setup.planner(all.iter().map(|(_, (cpu, _), _)| *cpu))?;
        let cpu = setup.cpu_engine(planner.clone())?;
        let gpu = gpu.map(|gpu| {
            planner = setup.planner(all.iter().filter_map(|(_, (_, gpu), _)| *gpu))?;
            setup.gpu_engine(gpu, planner.clone())
        });
        Ok(Self { cpu, gpu: gpu.transpose()?, planner, gin: GinMeans::common(all.iter().map(|rank| rank.2)) })
    }
}

fn misuse(error: impl ToString) -> Failure {
    Failure::new(FailureKind::InvalidUsage, Vec::new(), error.to_string())
}

impl Setup<'_> {
    /// The first host of each size stands for all of that size.
    fn planner(&self, costs: impl Iterator<Item = HostCosts>) -> Result<Arc<Planner>, Failure> {
        let mut kinds: Vec<_> = costs.collect();
        kinds.sort_by_key(|kind| kind.domain.ranks);
        kinds.dedup_by_key(|kind| kind.domain.ranks);
        let cluster = Cluster::new(self.layout.clone(), kinds).map_err(misuse)?;
        Planner::new(cluster, self.options.filter.clone(), self.options.is_reproducible).map(Arc::new).map_err(misuse)
    }

    /// A thread for each chunk under way, out of the cores that the host's ranks and their progress threads leave.
    fn crew(&self) -> Crew {
        let cores = std::thread::available_parallelism().map_or(1, usize::from) / self.team.size();
        Crew::new(if self.options.transport.copies_in_polls() { cores.saturating_sub(2).min(DEPTH) } else { 0 })
    }

    fn cpu_engine(&self, planner: Arc<Planner>) -> Result<Engine, Failure> {
        let near_stride = NEAR_BYTES + FAR_BYTES;
        let memory = self.team.share_memory("share staging memory", near_stride * self.team.size())?;
        let near = memory.as_ptr().addr();
        let own = Span { address: near + self.team.rank() * near_stride, bytes: near_stride };
        let staging =
            Staging { near, near_stride, far: own.address + NEAR_BYTES, far_on_wires: own.address + NEAR_BYTES };
        let mut engine = self.engine(Worker::Cpu(Default::default()), staging, true, planner)?;
        engine.memory = Some(memory);
        engine.means.wires.adoption = Adoption::Due(self.options.transport.clone(), own);
        Ok(engine)
    }

    fn gpu_engine(&self, gpu: &mut oxccl_gpu::Engine, planner: Arc<Planner>) -> Result<GpuEngine, Failure> {
        let transport = &*self.options.transport;
        let refusal = match self.options.allows_gpu_direct {
            _ if !transport.may_reach_gpus() => Some("sockets reach only host memory"),
            allows => (!allows).then_some("NCCL_NET_GDR_LEVEL forbids GPUDirect"),
        };
        let direct = direct::open(gpu, self.control_plane, &self.layout, transport, refusal)?;
        let (adoption, memory) = direct.map(|direct| (direct.adoption, direct.memory)).unzip();
        let (launcher, relay) =
            gpu.open_relay(self.team, NEAR_BYTES, memory.map_or(Far::Pinned(FAR_BYTES), Far::OnGpu))?;
        let ([near, near_stride], [far, far_on_wires]) = (relay.near(), relay.far());
        let staging = Staging { near, near_stride, far, far_on_wires };
        let mut engine = self.engine(Worker::Gpu(relay), staging, false, planner)?;
        engine.means.wires.adoption = match adoption {
            Some(adoption) => Adoption::Done(adoption),
            None => Adoption::Due(self.options.transport.clone(), Span { address: far_on_wires, bytes: FAR_BYTES }),
        };
        Ok(GpuEngine::start(launcher, engine)?)
    }

    fn engine(
        &self,
        worker: Worker,
        staging: Staging,
        wires_reach_all: bool,
        planner: Arc<Planner>,
    ) -> Result<Engine, Failure> {
        let (team, control_plane, rank) = (self.team, self.control_plane, self.control_plane.rank());
        let slots = team
            .share_memory("share loans", Loans::shared_bytes(strands::count(self.layout.most_ranks()), team.size()))?;
        let means = Means {
            rank,
            neighbours: self.layout.members(self.layout.host_of(rank)).to_vec(),
            staging,
            wires_reach_all,
            wires: Wires::new(control_plane.clone(), worker.is_gpu(), self.crew()),
            loans: Loans::new(slots, team.rank(), team.size()),
            worker,
            moved: false,
        };
        Ok(Engine::new(means, planner, control_plane.clone(), self.options.monitor.clone()))
    }
}
