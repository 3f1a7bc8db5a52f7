//! The one choice of a path for each call.

use std::sync::Arc;

use crate::cluster::{Cluster, GIN_COLLECTIVES, GIN_RANKS, GinBackEnd, GinResources, Limit, ProgramPlan};
use crate::program::Recipe;
use crate::schedule::Schedules;
use crate::{AlgorithmFilter, Call, DataType, Domain, GinWish, Links, NetworkAlgorithm, Op, Plan, ScheduledPlan};

/// Segments of these powers of two in bytes tell whether GIN ever wins.
const TRIED_BITS: std::ops::RangeInclusive<u32> = 10..=30;

/// How a collective runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// By the hand-written code for one call on one host.
    Kernel(Plan),
    /// By the executor, as a [group](Selector::plan_group) of one.
    Program,
    /// By GIN's kernel, behind a call of one element.
    Gin,
    /// By copies and stream operations.
    CopyEngines,
}

/// What the model expects of a call on one path.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    /// Within the host or, if there are several, between them; or `gin`.
    pub algorithm: String,
    /// Within a host, or GIN's back end.
    pub protocol: String,
    /// Blocks on each GPU.
    pub channels: usize,
    /// On ordinary buffers, and with all of them in windows.
    pub seconds: [f64; 2],
    /// What takes most of the first.
    pub limit: Limit,
}

/// Which calls of one collective go over GIN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum GinRule {
    #[default]
    None,
    /// Smaller segments are not priced, since that takes as long as enqueuing them.
    CheaperAbove(usize),
    All,
}

/// Turns calls into paths. It holds only what all ranks have agreed on, so they choose alike without asking one another.
#[derive(Clone, Debug)]
pub struct Selector {
    cluster: Cluster,
    single_host: Option<Domain>,
    schedules: Option<Arc<Schedules>>,
    filter: AlgorithmFilter,
    gin: Option<GinResources>,
    /// For each of [`GIN_COLLECTIVES`].
    gin_rules: [GinRule; 2],
}

impl Selector {
    /// One that never chooses GIN.
    pub fn new(cluster: Cluster, filter: AlgorithmFilter) -> Self {
        let single_host = (cluster.layout().hosts() == 1).then(|| cluster.kinds()[0].domain);
        Self { cluster, single_host, schedules: None, filter, gin: None, gin_rules: Default::default() }
    }

    /// The same with schedules that follow a single host's links.
    pub fn with_links(self, links: Option<Links>) -> Self {
        let schedules = links.zip(self.single_host).map(|(links, domain)| Arc::new(Schedules::new(links, domain)));
        Self { schedules, ..self }
    }

    /// The same with GIN, unless there are too many ranks for its kernel, or only one. Unless it is forced, it is
    /// used only where kernels drive a NIC. Its other back ends add staging to the way that programs take too.
    pub fn with_gin(&self, resources: GinResources) -> Self {
        let (layout, mut selector) =
            (self.cluster.layout(), Self { gin: None, gin_rules: Default::default(), ..self.clone() });
        if !(2..=GIN_RANKS).contains(&layout.ranks()) {
            return selector;
        }
        selector.gin = Some(resources);
        selector.gin_rules = GIN_COLLECTIVES.map(|collective| match self.filter.gin(collective) {
            GinWish::Forced => GinRule::All,
            GinWish::Allowed if layout.hosts() > 1 && resources.back_end == GinBackEnd::Gda => {
                let wins =
                    |bytes: &usize| selector.is_cheaper_over_gin(&Call::new(collective, bytes / 4, DataType::F32));
                TRIED_BITS
                    .map(|bits| 1 << bits)
                    .find(wins)
                    .map_or(GinRule::None, |bytes| GinRule::CheaperAbove(bytes / 2))
            }
            _ => GinRule::None,
        });
        selector
    }

    /// The ranks, and what their work costs.
    #[inline]
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The ranks' domain, if they are on one host.
    #[inline]
    pub fn single_host(&self) -> Option<&Domain> {
        self.single_host.as_ref()
    }

    /// Whether any call goes over GIN, so that it is worth setting up.
    pub fn uses_gin(&self) -> bool {
        self.gin_rules != [GinRule::None; 2]
    }

    /// The path of a collective that is made alone. `offers_copy_engines` says that the ranks have asked for those, and
    /// that the call's buffers suit them; the first step of that path checks that all ranks say so.
    #[inline(always)]
    pub fn select(&self, call: &Call, offers_copy_engines: bool) -> Path {
        match () {
            () if self.goes_over_gin(call) => Path::Gin,
            () if offers_copy_engines => Path::CopyEngines,
            () => self.usual_path(call),
        }
    }

    /// The path of a collective that takes neither GIN nor the copy engines.
    #[inline(always)]
    pub fn usual_path(&self, call: &Call) -> Path {
        match self.single_host() {
            Some(_) if self.schedules.is_some() && self.scheduled(call).is_some() => Path::Program,
            Some(domain) if call.max_blocks == 0 => Path::Kernel(domain.plan(call)),
            Some(domain) => Path::Kernel(capped(domain, call)),
            None => Path::Program,
        }
    }

    /// The schedule of a call that runs on one.
    #[inline(never)]
    pub fn scheduled(&self, call: &Call) -> Option<ScheduledPlan> {
        self.schedules.as_ref()?.choose(call)
    }

    /// The best schedule for a call, whether or not it is chosen.
    pub fn best_schedule(&self, call: &Call) -> Option<ScheduledPlan> {
        self.schedules.as_ref()?.cheapest(call)
    }

    /// The cheapest program that the user allows. Every collective has room to go direct.
    pub(crate) fn across_hosts(&self, recipe: Recipe, bytes: usize) -> ProgramPlan {
        let is_allowed = |algorithm: &_| self.filter.allows(recipe.collective, recipe.is_ordered, *algorithm);
        let plan_with = |algorithm| self.cluster.plan_with(recipe, bytes, algorithm);
        let allowed = NetworkAlgorithm::ALL.into_iter().filter(is_allowed).filter_map(plan_with);
        self.cluster.cheapest(allowed, bytes).or_else(|| plan_with(NetworkAlgorithm::Direct)).expect("it has room")
    }

    /// Whether a call on the GPU goes over GIN.
    #[inline]
    pub fn goes_over_gin(&self, call: &Call) -> bool {
        match self.gin.and_then(|_| self.gin_index(call)).map(|index| self.gin_rules[index]) {
            None | Some(GinRule::None) => false,
            Some(GinRule::CheaperAbove(bytes)) => call.segment_bytes() > bytes && self.is_cheaper_over_gin(call),
            Some(GinRule::All) => true,
        }
    }

    /// The place of a call's collective among [`GIN_COLLECTIVES`], if GIN's kernel serves the call. It has no room for
    /// partial results that are wider than their elements.
    fn gin_index(&self, call: &Call) -> Option<usize> {
        let is_served =
            call.count > 0 && call.op != Op::ScaledSum && Recipe::of(call, self.cluster.layout()).growth == 1;
        GIN_COLLECTIVES.iter().position(|&collective| is_served && collective == call.collective)
    }

    fn is_cheaper_over_gin(&self, call: &Call) -> bool {
        let seconds = |path| self.estimate(call, &path).map(|estimate| estimate.seconds[0]);
        seconds(Path::Gin).is_some_and(|gin| Some(gin) < seconds(self.usual_path(call)))
    }

    /// What the model expects of the path that a call takes, unless that is the copy engines, which it does not price.
    pub fn predict(&self, call: &Call) -> Estimate {
        self.estimate(call, &self.select(call, false)).expect("the chosen path serves the call")
    }

    /// What a call costs on a path, chosen or not. `None` if it cannot go that way, or the model cannot say.
    pub fn estimate(&self, call: &Call, path: &Path) -> Option<Estimate> {
        let estimate = |algorithm: &dyn ToString, protocol: &dyn ToString, channels, seconds, limit| {
            Some(Estimate {
                algorithm: algorithm.to_string(),
                protocol: protocol.to_string(),
                channels,
                seconds,
                limit,
            })
        };
        match path {
            Path::Kernel(plan) => {
                let domain = self.single_host()?;
                let seconds = [false, true].map(|in_windows| f64::from(domain.predict(plan, in_windows)));
                let empty = Plan { segment_bytes: 0, ..*plan };
                let is_fixed = f64::from(domain.predict(&empty, false)) > seconds[0] / 2.0;
                let limit = if is_fixed { Limit::Latency } else { Limit::Host };
                estimate(&plan.algorithm, &plan.protocol, plan.channels, seconds, limit)
            }
            Path::Program if self.single_host.is_some() => {
                let ScheduledPlan { schedule, channels, seconds, .. } = self.best_schedule(call)?;
                let fixed = self.best_schedule(&Call { count: 1, ..*call })?.seconds;
                let limit = if fixed > seconds / 2.0 { Limit::Latency } else { Limit::Host };
                estimate(&schedule.name, &crate::Protocol::Staged, channels, [seconds; 2], limit)
            }
            Path::Program => {
                let (bytes, kinds) = (call.segment_bytes(), self.cluster.kinds());
                let plan = &self.across_hosts(Recipe::of(call, self.cluster.layout()), bytes);
                let prediction = self.cluster.predict(plan, bytes);
                let protocol = self.protocol_of(&kinds[kinds.len() - 1].domain, plan, bytes);
                estimate(&plan.recipe.algorithm, &protocol, plan.channels, [prediction.seconds; 2], prediction.limit)
            }
            Path::Gin => {
                let (resources, single) =
                    (self.gin.filter(|_| self.gin_index(call).is_some())?, Call { count: 1, ..*call });
                let first_call = self.estimate(&single, &self.usual_path(&single))?.seconds[0];
                let (seconds, limit, blocks) = resources.predict(&self.cluster, call, first_call);
                estimate(&"gin", &resources.back_end.name(), blocks, [seconds; 2], limit)
            }
            Path::CopyEngines => None,
        }
    }

    /// The seconds of one of `rank`'s sends or receives.
    pub fn predict_transfer(&self, rank: usize, call: &Call) -> f64 {
        self.cluster.transfer_seconds(rank, call.root, call.segment_bytes())
    }
}

#[inline(never)]
fn capped(domain: &Domain, call: &Call) -> Plan {
    Domain { channels: call.max_blocks.into(), ..*domain }.plan(call)
}
