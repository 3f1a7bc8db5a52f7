//! All that the explorer has to say about a cluster, as data.

use oxccl_plan::cluster::GinBackEnd;
use oxccl_plan::program::tree_parent;
use oxccl_plan::{AlgorithmFilter, Collective, HostLayout};
use oxccl_topo::{Branch, Machine, NearestNic, Path, PeerLevel, Rings, Warning};
use serde::Serialize;

use crate::planner::Planner;
use crate::{COLLECTIVES, CollectivePlans, Error, words};

/// The most hosts in a report, whose rings list every rank.
pub const MAX_HOSTS: usize = 1 << 16;

/// The most ranks that a report's rings list together.
const MOST_LISTED_RANKS: usize = 1 << 23;

/// The size at which a loss is shown.
const LOSS_SIZE: usize = 1 << 30;

/// What to report on, beside the machine itself.
#[derive(Clone, Debug)]
pub struct Question {
    /// Where the machine came from, for titles.
    pub source: String,
    /// How many equal hosts there are.
    pub hosts: usize,
    /// Parts to take out of every host, as [`Machine::without`] names them.
    pub without: Vec<String>,
    /// The algorithms allowed between hosts.
    pub algorithms: AlgorithmFilter,
    /// What collectives over GIN would run on.
    pub gin: GinBackEnd,
    /// How far apart GPUs may map one another's memory, unless the machine decides.
    pub peer_level: Option<PeerLevel>,
    /// The collectives whose sums NVSwitch may make.
    pub summed_in_switch: Vec<Collective>,
}

impl Question {
    /// About one whole host.
    pub fn about(source: &str) -> Self {
        let (without, algorithms, gin, peer_level, summed_in_switch) = Default::default();
        Self { source: source.to_owned(), hosts: 1, without, algorithms, gin, peer_level, summed_in_switch }
    }
}

/// A cluster of equal hosts with a rank on each GPU, host by host. Bandwidths are in bytes a second, one direction.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Where the machine came from.
    pub source: String,
    /// How many hosts there are.
    pub hosts: usize,
    /// How many GPUs they have together.
    pub ranks: usize,
    /// What the predictions are, and are not.
    pub caveats: Vec<String>,
    /// What costs bandwidth.
    pub warnings: Vec<Warning>,
    /// One host, with its notes.
    pub machine: Machine,
    /// Its PCI tree.
    pub device_tree: Vec<Branch>,
    /// From each of its GPUs to each.
    pub paths: Vec<Vec<Path>>,
    /// Each GPU's NICs.
    pub nics: Vec<NearestNic>,
    /// What each GPU can send when all send straight to one another by loads and stores.
    pub direct_bandwidth: Option<f64>,
    /// The rings within a host, with their bandwidths and bound.
    pub host_rings: Option<Rings>,
    /// For several hosts, the chains from NIC to NIC through each.
    pub host_chains: Option<Rings>,
    /// Rings through every rank: those of the one host, or the chains joined. The largest clusters get only the first few.
    pub rings: Vec<Vec<usize>>,
    /// For several hosts, one tree: each host's parent when a whole all-reduce goes up the tree of sums. A rack counts
    /// as one host.
    pub trees: Vec<Vec<Option<usize>>>,
    /// The plans and their predicted times.
    pub collectives: Vec<CollectivePlans>,
    /// What the parts that were taken out cost.
    pub losses: Vec<Loss>,
}

/// One bandwidth, with and without the parts that were taken out.
#[derive(Clone, Debug, Serialize)]
pub struct Loss {
    /// Which bandwidth.
    pub what: String,
    /// On the whole machine.
    pub before: f64,
    /// Without the parts.
    pub after: f64,
}

impl Report {
    /// Searches and plans.
    pub fn new(machine: Machine, question: &Question) -> Result<Self, Error> {
        if question.without.is_empty() {
            return Self::of(machine, question);
        }
        let report = Self::of(machine.without(&question.without)?, question)?;
        let remaining = report.bandwidths();
        let losses = Self::of(machine, question)?.bandwidths().into_iter().map(|(what, before)| {
            let after = remaining.iter().find(|(other, _)| *other == what).map_or(0.0, |&(_, after)| after);
            Loss { what, before, after }
        });
        Ok(Self { losses: losses.collect(), ..report })
    }

    fn of(machine: Machine, question: &Question) -> Result<Self, Error> {
        let Question { source, hosts, algorithms, gin, peer_level, summed_in_switch, .. } = question;
        let (hosts, gpus) = (*hosts, machine.gpu_ids());
        let (collectives, caveats, racks) = match Planner::new(&machine, hosts, *peer_level, summed_in_switch) {
            Ok(planner) => {
                let selector = planner.selector(*gin, algorithms);
                let plans = COLLECTIVES.map(|collective| planner.plans(collective, &selector));
                let layout = planner.cluster.layout();
                (plans.into(), caveats(layout, hosts, algorithms), layout.hosts())
            }
            // The devices of a single host are worth showing without plans.
            Err(cause) if hosts == 1 => (Vec::new(), vec![format!("Nothing is predicted: {cause}.")], 1),
            Err(cause) => return Err(cause),
        };
        let paths = machine.paths();
        let to_each_peer = machine.bottleneck(paths.iter().flatten());
        let host_rings = machine.rings(&gpus);
        let host_chains = (hosts > 1).then(|| machine.chains(&gpus)).flatten();
        Ok(Self {
            source: words::plain(source),
            hosts,
            ranks: hosts * gpus.len(),
            caveats,
            warnings: machine.warnings(),
            device_tree: machine.tree(),
            nics: machine.nic_shares(),
            direct_bandwidth: to_each_peer.map(|(_, bandwidth)| bandwidth * (gpus.len() - 1) as f64),
            rings: match host_chains.as_ref().or(host_rings.as_ref()) {
                Some(found) => through_all_hosts(found, hosts),
                None => gpus.iter().map(|gpu| vec![gpu.0]).collect(),
            },
            trees: if racks > 1 { vec![(0..racks).map(|rack| tree_parent(racks, rack)).collect()] } else { Vec::new() },
            losses: Vec::new(),
            machine,
            paths,
            host_rings,
            host_chains,
            collectives,
        })
    }

    /// The search whose results [`Report::rings`] lists.
    pub(crate) fn listed_rings(&self) -> Option<&Rings> {
        self.host_chains.as_ref().or(self.host_rings.as_ref())
    }

    fn bandwidths(&self) -> Vec<(String, f64)> {
        let nics = self.machine.bottleneck(self.nics.iter().map(|nearest| &nearest.path));
        let links = [
            ("rings within a host", self.host_rings.as_ref().map(|found| found.bandwidth)),
            ("rings between hosts", self.host_chains.as_ref().map(|found| found.bandwidth)),
            ("each GPU straight to its peers", self.direct_bandwidth),
            ("each GPU to the network", nics.map(|(_, each)| each * (self.nics.len() / self.paths.len()) as f64)),
        ];
        let predicted = self.collectives.iter().filter_map(|CollectivePlans { name, sizes, .. }| {
            let plan = sizes.iter().find(|plan| plan.size == LOSS_SIZE && plan.bus_bandwidth > 0.0)?;
            Some((format!("{name} of {}, predicted bus bandwidth", words::size(LOSS_SIZE)), plan.bus_bandwidth))
        });
        links.into_iter().filter_map(|(what, bandwidth)| Some((what.to_owned(), bandwidth?))).chain(predicted).collect()
    }
}

/// Every second host runs its chain backwards, so that a ring enters a host by the NIC that it left the last one by.
fn through_all_hosts(found: &Rings, hosts: usize) -> Vec<Vec<usize>> {
    let ranks = hosts * found.rings.first().map_or(1, |ring| ring.gpus.len());
    let rings = found.rings.iter().take(MOST_LISTED_RANKS / ranks).map(|ring| {
        let count = ring.gpus.len();
        let rank = |host: usize, index: usize| {
            host * count + ring.gpus[if host.is_multiple_of(2) { index } else { count - 1 - index }].0
        };
        (0..hosts * count).map(|place| rank(place / count, place % count)).collect()
    });
    rings.collect()
}

fn caveats(layout: &HostLayout, hosts: usize, algorithms: &AlgorithmFilter) -> Vec<String> {
    let (racks, most) = (layout.hosts(), layout.most_ranks());
    let of_racks = format!(
        "The fabric joins the hosts in {racks} rack{} of up to {most} GPUs, and plans treat a rack as one host. No rack \
         has been measured. The rings show the NICs alone, as do the plans with --without fabric.",
        if racks == 1 { "" } else { "s" }
    );
    let caveats = [
        (true, "Times are predictions of the library's cost model, not measurements."),
        (racks > 1, "The costs of the network are assumptions: no cluster of GPUs has been measured."),
        (racks < hosts, &of_racks),
        (
            racks == 1 && *algorithms != AlgorithmFilter::default(),
            "Apart from GIN and NVLS, the choice of algorithms by name applies between hosts, and changes nothing on one.",
        ),
    ];
    caveats.into_iter().filter(|&(applies, _)| applies).map(|(_, caveat)| caveat.to_owned()).collect()
}
