//! Asks the library's selector about each collective and size.

use oxccl_plan::cluster::{Cluster, GinBackEnd, GinResources, HostCosts, Limit, NetworkCosts, ProgramPlan};
use oxccl_plan::program::Recipe;
use oxccl_plan::{
    Algorithm, AlgorithmFilter, Call, Collective, DataType, Domain, Estimate, HostLayout, MAX_HOST_RANKS,
};
use oxccl_plan::{Links, MAX_RANKS, NetworkAlgorithm, Path, Placement, Plan, Protocol, RankSet, Selector};
use oxccl_topo::{GpuId, Hop, LinkId, Machine, PeerLevel};
use serde::Serialize;

use crate::{Error, MAX_HOSTS};

/// The collectives that have a size.
pub const COLLECTIVES: [Collective; 8] = {
    use Collective::*;
    [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter]
};

const GPU_LIMIT: &str = "the GPU's blocks or memory";

/// From 8 bytes to 8 GiB.
const SIZE_BITS: std::ops::RangeInclusive<u32> = 3..=33;

/// The plans for one collective on `f32`, with rank 0 for a root.
#[derive(Clone, Debug, Serialize)]
pub struct CollectivePlans {
    /// Such as `all_reduce`.
    pub name: &'static str,
    /// Each power of two that has an element for every segment.
    pub sizes: Vec<SizePlan>,
    /// What the largest size sends from each GPU of a host to each other. Empty across hosts.
    pub flows: Vec<Flow>,
}

/// What one GPU writes to another in a call.
#[derive(Clone, Debug, Serialize)]
pub struct Flow {
    /// The writer.
    pub from: GpuId,
    /// The reader.
    pub to: GpuId,
    /// As a part of the call's size.
    pub share: f64,
    /// Whether it passes through host memory.
    pub through_host: bool,
    /// The links that it crosses.
    pub hops: Vec<Hop>,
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

/// A rank on each GPU of equal hosts, which fill racks in turn if they have a fabric.
pub(crate) struct Planner<'a> {
    machine: &'a Machine,
    /// Whom each rank of the first host maps. Empty for several hosts.
    peers: Vec<RankSet>,
    links: Option<Links>,
    host_limit: String,
    /// With the link that limits it, if the machine has a NIC.
    network: Option<(NetworkCosts, String)>,
    pub cluster: Cluster,
}

impl<'a> Planner<'a> {
    pub fn new(
        machine: &'a Machine,
        hosts: usize,
        level: Option<PeerLevel>,
        summed_in_switch: &[Collective],
    ) -> Result<Self, Error> {
        let refuse = |cause: String| Err(Error::Question(cause));
        let gpus = machine.gpu_ids();
        if !(1..=MAX_HOSTS).contains(&hosts) {
            return refuse(format!("--hosts takes 1 to {MAX_HOSTS}, not {hosts}"));
        }
        if !(1..=MAX_HOST_RANKS).contains(&gpus.len()) {
            return refuse(format!("plans need 1 to {MAX_HOST_RANKS} GPUs on a host, and this one has {}", gpus.len()));
        }
        let fabric = machine.fabric_of(&gpus).filter(|_| level != Some(PeerLevel::Loc));
        let hosts_in_fabric = fabric.map(|it| (it.size.map_or(MAX_RANKS, |size| size as usize) / gpus.len()).max(1));
        let layout = HostLayout::uniform(hosts, gpus.len())?.in_racks(|host| Some(host / hosts_in_fabric?), MAX_RANKS);
        let network = NetworkCosts::of(machine).map(|(costs, limit)| (costs, machine.link_name(limit.link)));
        let (mut domains, mut largest) = (Vec::new(), None);
        for &ranks in layout.host_sizes() {
            let rack = (ranks > gpus.len()).then(|| machine.rack(&gpus, ranks));
            let (model, members) = rack.as_ref().map_or((machine, &gpus), |(rack, members)| (rack, members));
            let placement = Placement::new(model, members.clone(), level);
            let has_multicast = layout.hosts() == 1 && ranks > 2 && model.has_multicast(members);
            let sums = if has_multicast && !placement.uses_host_memory() { summed_in_switch } else { &[] };
            let local = oxccl_gpu::local_gpus(placement, oxccl_plan::net::Staging::of(&layout), rack.is_some(), sums);
            let (domain, placement) = (local.domain(), local.placement);
            domains.push(domain);
            largest = Some((limit_within(&placement, &domain), placement.links(sums.into()), placement.peers));
        }
        let (host_limit, links, peers) = largest.expect("there is a host");
        let cluster = match (layout.hosts(), &network) {
            (1, _) => Cluster::of_host(domains[0]),
            (_, &Some((network, _))) => {
                Cluster::new(layout, domains.into_iter().map(|domain| HostCosts { domain, network }).collect())?
            }
            _ => {
                return refuse(format!("this machine has no NIC to join {hosts} hosts; in a file, --nic-at names one"));
            }
        };
        Ok(Self { machine, peers: if hosts == 1 { peers } else { Vec::new() }, links, host_limit, network, cluster })
    }

    /// What the library would choose with, if GIN had this back end.
    pub fn selector(&self, back_end: GinBackEnd, filter: &AlgorithmFilter) -> Selector {
        let selector = Selector::new(self.cluster.clone(), filter.clone()).with_links(self.links.clone());
        let nic_byte =
            if back_end == GinBackEnd::Gda { self.network.as_ref().map(|(costs, _)| costs.byte) } else { Some(0.0) };
        nic_byte.map(|nic_byte| selector.with_gin(GinResources { back_end, nic_byte })).unwrap_or(selector)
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
        let scheduled = selector.best_schedule(call);
        alternatives
            .extend(scheduled.map(|plan| Alternative { name: plan.schedule.name.to_owned(), seconds: plan.seconds }));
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
            let scheduled = selector.scheduled(&call).filter(|_| !selector.goes_over_gin(&call));
            let limit = match (limit, &self.network, scheduled) {
                (Limit::Latency, ..) => "latency".to_owned(),
                (Limit::Network, Some((_, link)), _) => link.clone(),
                (.., Some(plan)) if !plan.schedule.is_in_switch() => {
                    plan.limit.map_or(GPU_LIMIT.to_owned(), |edge| self.machine.link_name(LinkId(edge / 2)))
                }
                _ => self.host_limit.clone(),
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
                limit,
                alternatives: self.alternatives(selector, &call),
            }
        });
        CollectivePlans { name: collective.name(), sizes: sizes.collect(), flows: self.flows(collective, selector) }
    }

    fn flows(&self, collective: Collective, selector: &Selector) -> Vec<Flow> {
        let (Some(domain), Some((size, call))) = (selector.single_host(), self.calls(collective).last()) else {
            return Vec::new();
        };
        // The switch takes and gives what the owners of slices would.
        let scheduled = selector.scheduled(&call).filter(|plan| !plan.schedule.is_in_switch());
        let direct = domain.plan(&call);
        let pairs = (0..self.peers.len()).flat_map(|from| (0..domain.ranks).map(move |to| [from, to]));
        let flow = |[from, to]: [usize; 2]| {
            let segments = scheduled
                .as_ref()
                .map_or_else(|| direct.segments_sent(from, to), |it| it.schedule.segments_sent(from, to));
            let through_host = match scheduled {
                Some(_) => !self.peers[from].contains(to),
                None => self.peers.iter().any(|peers| peers.len() < domain.ranks),
            };
            let route = if through_host { Machine::host_path } else { Machine::path };
            let (from, to, share) = (GpuId(from), GpuId(to), segments * call.segment_bytes() as f64 / size as f64);
            Flow { from, to, share, through_host, hops: route(self.machine, from, to).hops }
        };
        pairs.filter(|[from, to]| from != to).map(flow).filter(|flow| flow.share > 0.0).collect()
    }
}

/// The link that bounds what ranks send straight to one another, or else their GPUs.
fn limit_within(placement: &Placement<'_>, domain: &Domain) -> String {
    let (Placement { machine, gpus, .. }, count) = (placement, domain.ranks);
    let modelled_to_each_peer = 1.0 / (f64::from(domain.costs.zero_copy_byte) * (count - 1) as f64);
    let pairs = (0..count * count).map(|pair| [pair / count, pair % count]).filter(|[from, to]| from != to);
    let route = if placement.uses_host_memory() { Machine::host_path } else { Machine::path };
    let paths: Vec<_> = pairs.map(|[from, to]| route(machine, gpus[from], gpus[to])).collect();
    match machine.bottleneck(&paths) {
        Some((hop, to_each_peer)) if modelled_to_each_peer > 0.99 * to_each_peer => machine.link_name(hop.link),
        _ => GPU_LIMIT.to_owned(),
    }
}

/// The plan with each algorithm that its shape can take.
fn variants(plan: Plan) -> impl Iterator<Item = Plan> {
    let two_shot = plan.shape.has_one_result().then_some(Algorithm::TwoShot);
    [Algorithm::OneShot].into_iter().chain(two_shot).map(move |algorithm| Plan { algorithm, ..plan })
}

fn within_host(domain: &Domain, call: &Call) -> Vec<Alternative> {
    let plan = domain.plan(call);
    let predict = |plan: Plan, in_windows| f64::from(domain.predict(&plan, in_windows));
    let mut alternatives = Vec::new();
    for variant in variants(plan) {
        let [staged, ll] = [Protocol::Staged, Protocol::Ll].map(|protocol| Alternative {
            name: format!("{}, {protocol}", variant.algorithm),
            seconds: predict(Plan { protocol, ..variant }, false),
        });
        // The model prices packets that do not fit their slots as staged data.
        alternatives.extend(Some(ll).filter(|ll| ll.seconds != staged.seconds));
        alternatives.push(staged);
    }
    if plan.zero_copy {
        alternatives.push(Alternative { name: "zero-copy, in windows".to_owned(), seconds: predict(plan, true) });
    }
    alternatives
}
