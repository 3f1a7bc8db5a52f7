//! Asks the library's selector about each collective and size.

use oxccl_plan::cluster::{Cluster, GinBackEnd, GinMeans, HostCosts, Limit, NetworkCosts, ProgramPlan};
use oxccl_plan::program::Recipe;
use oxccl_plan::{Algorithm, AlgorithmFilter, Call, Collective, DataType, Domain, Estimate, HostLayout, MAX_RANKS};
use oxccl_plan::{NetworkAlgorithm, Path, Plan, Protocol, Selector};
use oxccl_topo::Machine;
use serde::Serialize;

use crate::{Error, MAX_HOSTS};

/// The collectives that have a size.
pub const COLLECTIVES: [Collective; 8] = {
    use Collective::*;
    [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter]
};

/// From 8 bytes to 8 GiB.
const SIZE_BITS: std::ops::RangeInclusive<u32> = 3..=33;

/// The plans for one collective on `f32`, with rank 0 for a root.
#[derive(Clone, Debug, Serialize)]
pub struct CollectivePlans {
    /// Such as `all_reduce`.
    pub name: &'static str,
    /// Each power of two that has an element for every segment.
    pub sizes: Vec<SizePlan>,
}

/// The plan for one size, and what the cost model predicts of it.
#[derive(Clone, Debug, Serialize)]
pub struct SizePlan {
    /// Bytes in the larger of a rank's buffers, as nccl-tests counts them.
    pub size: usize,
    /// Within the host or, if there are several, between them; or `gin`.
    pub algorithm: String,
    /// Within a host, or GIN's back end.
    pub protocol: String,
    /// Blocks on each GPU.
    pub channels: usize,
    /// On ordinary buffers.
    pub seconds: f64,
    /// With all buffers in windows.
    pub seconds_in_windows: f64,
    /// On ordinary buffers, in bytes a second, as nccl-tests defines it.
    pub bus_bandwidth: f64,
    /// The same in windows.
    pub bus_bandwidth_in_windows: f64,
    /// A link's name, `latency`, or the GPU itself.
    pub limit: String,
    /// Every algorithm that could run the call, the chosen one included.
    pub alternatives: Vec<Alternative>,
}

/// One way to run a call.
#[derive(Clone, Debug, Serialize)]
pub struct Alternative {
    /// The algorithm and, within one host, the protocol.
    pub name: String,
    /// Its predicted time.
    pub seconds: f64,
}

/// A rank on each GPU of equal hosts.
pub(crate) struct Planner {
    host_limit: String,
    /// With the link that limits it, if the machine has a NIC.
    network: Option<(NetworkCosts, String)>,
    pub cluster: Cluster,
}

impl Planner {
    pub fn new(machine: &Machine, hosts: usize) -> Result<Self, Error> {
        let refuse = |cause: String| Err(Error::Question(cause));
        let gpus = machine.gpu_ids();
        if !(1..=MAX_HOSTS).contains(&hosts) {
            return refuse(format!("--hosts takes 1 to {MAX_HOSTS}, not {hosts}"));
        }
        if !(1..=MAX_RANKS).contains(&gpus.len()) {
            return refuse(format!("plans need 1 to {MAX_RANKS} GPUs on a host, and this one has {}", gpus.len()));
        }
        let layout = HostLayout::uniform(hosts, gpus.len())?;
        let domain = oxccl_gpu::team_on(machine, &gpus, oxccl_plan::net::staging_bytes(&layout)).domain(machine);
        let modelled_to_each_peer = 1.0 / (f64::from(domain.costs.zero_copy_byte) * (gpus.len() - 1) as f64);
        let host_limit = match machine.bottleneck(machine.paths().iter().flatten()) {
            Some((hop, to_each_peer)) if modelled_to_each_peer > 0.99 * to_each_peer => machine.link_name(hop.link),
            _ => "the GPU's blocks or memory".to_owned(),
        };
        let network = NetworkCosts::of(machine).map(|(costs, limit)| (costs, machine.link_name(limit.link)));
        let alone = Self { host_limit, network, cluster: Cluster::of_host(domain) };
        if hosts == 1 {
            return Ok(alone);
        }
        let Some((network, _)) = alone.network else {
            return refuse(format!("this machine has no NIC to join {hosts} hosts; in a file, --nic-at names one"));
        };
        Ok(Self { cluster: Cluster::new(layout, vec![HostCosts { domain, network }])?, ..alone })
    }

    /// What the library would choose with, if GIN had this back end.
    pub fn selector(&self, back_end: GinBackEnd, filter: &AlgorithmFilter) -> Selector {
        let selector = Selector::new(self.cluster.clone(), filter.clone());
        let nic_byte =
            if back_end == GinBackEnd::Gda { self.network.as_ref().map(|(costs, _)| costs.byte) } else { Some(0.0) };
        nic_byte.map(|nic_byte| selector.with_gin(GinMeans { back_end, nic_byte })).unwrap_or(selector)
    }

    pub fn ranks(&self) -> usize {
        self.cluster.layout().ranks()
    }

    /// The cheapest program of each algorithm that serves a call across hosts.
    pub fn programs(&self, call: &Call) -> impl Iterator<Item = ProgramPlan> {
        let (recipe, bytes) = (Recipe::of(call, self.cluster.layout()), call.segment_bytes());
        NetworkAlgorithm::ALL.into_iter().filter_map(move |algorithm| self.cluster.plan_with(recipe, bytes, algorithm))
    }

    fn alternatives(&self, selector: &Selector, call: &Call) -> Vec<Alternative> {
        let of_program = |plan: ProgramPlan| Alternative {
            name: plan.recipe.algorithm.to_string(),
            seconds: self.cluster.predict(&plan, call.segment_bytes()).seconds,
        };
        let mut alternatives = match selector.single_host() {
            Some(domain) => within_host(domain, call),
            None => self.programs(call).map(of_program).collect(),
        };
        let over_gin = selector.estimate(call, &Path::Gin);
        alternatives.extend(over_gin.map(|gin| Alternative { name: gin.algorithm, seconds: gin.seconds[0] }));
        alternatives
    }

    /// Each size, with its call.
    pub fn calls(&self, collective: Collective) -> impl Iterator<Item = (usize, Call)> {
        let element = DataType::F32.size() * self.segments(collective);
        let sizes = SIZE_BITS.map(|bits| 1 << bits).filter(move |&size| size >= element);
        sizes.map(move |size| (size, Call::new(collective, size / element, DataType::F32)))
    }

    fn segments(&self, collective: Collective) -> usize {
        let has_one = matches!(collective, Collective::AllReduce | Collective::Broadcast | Collective::Reduce);
        if has_one { 1 } else { self.ranks() }
    }

    pub fn plans(&self, collective: Collective, selector: &Selector) -> CollectivePlans {
        let to_others = 1.0 - 1.0 / self.ranks() as f64;
        let bus_segments = match collective {
            Collective::AllReduce => 2.0 * to_others,
            Collective::Broadcast | Collective::Reduce => 1.0,
            _ => to_others * self.ranks() as f64,
        };
        let sizes = self.calls(collective).map(|(size, call)| {
            let Estimate { algorithm, protocol, channels, seconds, limit } = selector.predict(&call);
            let limit = match (limit, &self.network) {
                (Limit::Latency, _) => "latency",
                (Limit::Network, Some((_, link))) => link,
                _ => &self.host_limit,
            };
            let bus_bytes = bus_segments * call.segment_bytes() as f64;
            SizePlan {
                size,
                algorithm,
                protocol,
                channels,
                seconds: seconds[0],
                seconds_in_windows: seconds[1],
                bus_bandwidth: bus_bytes / seconds[0],
                bus_bandwidth_in_windows: bus_bytes / seconds[1],
                limit: limit.to_owned(),
                alternatives: self.alternatives(selector, &call),
            }
        });
        CollectivePlans { name: collective.name(), sizes: sizes.collect() }
    }
}

/// The plan with each algorithm that its route can take.
fn variants(plan: Plan) -> impl Iterator<Item = Plan> {
    let two_shot = plan.route.has_one_result().then_some(Algorithm::TwoShot);
    [Algorithm::OneShot].into_iter().chain(two_shot).map(move |algorithm| Plan { algorithm, ..plan })
}

fn within_host(domain: &Domain, call: &Call) -> Vec<Alternative> {
    let plan = domain.plan(call);
    let predict = |plan: Plan, in_windows| f64::from(domain.predict(&plan, in_windows));
    let mut alternatives = Vec::new();
    for variant in variants(plan) {
        let [staged, packets] = [Protocol::Staged, Protocol::Packets].map(|protocol| Alternative {
            name: format!("{}, {protocol}", variant.algorithm),
            seconds: predict(Plan { protocol, ..variant }, false),
        });
        // The model prices packets that do not fit their slots as staged data.
        alternatives.extend(Some(packets).filter(|packets| packets.seconds != staged.seconds));
        alternatives.push(staged);
    }
    if plan.zero_copy {
        alternatives.push(Alternative { name: "zero-copy, in windows".to_owned(), seconds: predict(plan, true) });
    }
    alternatives
}
