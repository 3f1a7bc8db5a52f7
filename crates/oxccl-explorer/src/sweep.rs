//! Runs the checker of programs on every plan for a machine.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::thread;

use oxccl_plan::cluster::GinBackEnd;
use oxccl_plan::program::{Defect, Recipe, Variant, check};
use oxccl_plan::{AlgorithmFilter, Call, Collective, DataType, HostLayout};
use oxccl_topo::Machine;
use serde::Serialize;

use crate::planner::Planner;
use crate::{COLLECTIVES, Error, Question};

/// The numbers of hosts that a sweep covers unless it is given one.
pub const SWEPT_HOSTS: [usize; 5] = [1, 2, 4, 8, 16];

/// What the proofs under way may take together, and what the largest takes for each pair of ranks.
const MEMORY_BYTES: usize = 3 << 29;
const PAIR_BYTES: usize = 120;

/// What all ranks' programs follow from.
type Programs = (Recipe, Variant);
type Verdicts = HashMap<Programs, Result<(), Defect>>;

/// Checks machine after machine, and proves only once the programs that several plans share.
#[derive(Default)]
pub struct Sweep {
    /// By the numbers of hosts or racks, of ranks in the largest, and of all ranks.
    verdicts: HashMap<[usize; 3], Verdicts>,
}

/// The outcome for one machine and number of hosts.
#[derive(Clone, Debug, Serialize)]
pub struct Checked {
    /// How many hosts there were.
    pub hosts: usize,
    /// How many GPUs they have together.
    pub ranks: usize,
    /// How many plans were checked.
    pub plans: usize,
    /// What is wrong with those that failed.
    pub defects: Vec<String>,
}

impl Sweep {
    /// Checks each collective at each size with every algorithm, chosen or not, staged and zero-copy, and the first and last rank as root.
    pub fn check(&mut self, machine: &Machine, question: &Question) -> Result<Checked, Error> {
        let (machine, hosts) = (machine.without(&question.without)?, question.hosts);
        let planner = Planner::new(&machine, hosts, question.peer_level, &question.summed_in_switch)?;
        let (ranks, layout) = (planner.ranks(), planner.cluster.layout());
        let sized = COLLECTIVES.into_iter().flat_map(|collective| planner.calls(collective)).map(|(_, call)| call);
        let calls = sized.chain([Call::new(Collective::Barrier, 0, DataType::U8)]).flat_map(|call| {
            [call].into_iter().chain(call.collective.is_rooted().then_some(Call { root: ranks - 1, ..call }))
        });
        let mut checked = Checked { hosts, ranks, plans: 0, defects: Vec::new() };
        let (selector, mut schedules) =
            (planner.selector(GinBackEnd::default(), &AlgorithmFilter::default()), HashMap::new());
        let mut plans = Vec::new();
        for call in calls {
            if let Some(plan) = selector.best_schedule(&call) {
                checked.plans += 1;
                let verdict = schedules.entry(plan.schedule.recipe).or_insert_with(|| plan.schedule.check());
                checked.defects.extend(verdict.as_ref().err().map(|defect| format!("{call} on a schedule: {defect}")));
            }
            let one_lane = Recipe::of(&call, layout);
            let recipes: Vec<_> = match layout.hosts() {
                1 => [Recipe { lanes: ranks, ..one_lane }]
                    .into_iter()
                    .chain(one_lane.shape().has_one_result().then_some(one_lane))
                    .collect(),
                _ => {
                    let ahead = |recipe: Recipe| (call.collective == Collective::Broadcast).then(|| recipe.ahead());
                    planner.programs(&call).flat_map(|plan| [Some(plan.recipe), ahead(plan.recipe)]).flatten().collect()
                }
            };
            checked.plans += recipes.len();
            let variants = [false, true].map(|is_zero_copy| Variant { is_zero_copy, puts_input: false });
            plans.extend(recipes.into_iter().flat_map(|recipe| variants.map(|variant| (call, (recipe, variant)))));
        }
        let verdicts = self.verdicts.entry([layout.hosts(), layout.most_ranks(), ranks]).or_default();
        let unproved = HashSet::<_>::from_iter(plans.iter().map(|plan| plan.1).filter(|it| !verdicts.contains_key(it)));
        verdicts.extend(prove_all(layout, unproved));
        for (call, programs) in plans {
            match &verdicts[&programs] {
                Ok(()) => {}
                Err(defect @ Defect::TooManyRanks(_)) => return Err(Error::Question(defect.to_string())),
                Err(defect) => checked.defects.push(format!("{call} by {}: {defect}", programs.0.algorithm)),
            }
        }
        Ok(checked)
    }
}

fn prove_all(layout: &HostLayout, unproved: HashSet<Programs>) -> Verdicts {
    let left = Mutex::new(unproved.into_iter());
    let prove = |programs @ (recipe, variant): Programs| {
        let program_of = recipe.programs(layout);
        (programs, check(&recipe, layout, |rank| program_of(rank, variant)))
    };
    let work = || Vec::from_iter(std::iter::from_fn(|| left.lock().ok()?.next()).map(prove));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = (MEMORY_BYTES / PAIR_BYTES / layout.ranks() / layout.ranks()).clamp(1, cores);
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        workers.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
