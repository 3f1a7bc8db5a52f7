//! Runs the checker of programs on every plan for a machine.

use std::collections::HashMap;

use oxccl_plan::cluster::GinBackEnd;
use oxccl_plan::program::{Defect, Recipe, Variant, check};
use oxccl_plan::{AlgorithmFilter, Call, Collective, DataType};
use oxccl_topo::{Machine, PeerLevel};
use serde::Serialize;

use crate::planner::Planner;
use crate::{COLLECTIVES, Error};

/// The numbers of hosts that a sweep covers unless it is given one.
pub const SWEPT_HOSTS: [usize; 5] = [1, 2, 4, 8, 16];

/// Checks machine after machine, and proves only once the programs that several plans share.
#[derive(Default)]
pub struct Sweep {
    /// By the numbers of hosts or racks, of ranks in the largest, and of all ranks.
    verdicts: HashMap<([usize; 3], Recipe, Variant), Result<(), Defect>>,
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
    pub fn check(&mut self, machine: &Machine, hosts: usize, level: Option<PeerLevel>) -> Result<Checked, Error> {
        let planner = Planner::new(machine, hosts, level)?;
        let (ranks, layout) = (planner.ranks(), planner.cluster.layout());
        let sized = COLLECTIVES.into_iter().flat_map(|collective| planner.calls(collective)).map(|(_, call)| call);
        let calls = sized.chain([Call::new(Collective::Barrier, 0, DataType::U8)]).flat_map(|call| {
            [call].into_iter().chain(call.collective.is_rooted().then_some(Call { root: ranks - 1, ..call }))
        });
        let mut checked = Checked { hosts, ranks, plans: 0, defects: Vec::new() };
        let (selector, mut schedules) =
            (planner.selector(GinBackEnd::default(), &AlgorithmFilter::default()), HashMap::new());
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
            for recipe in recipes {
                checked.plans += 1;
                for variant in [false, true].map(|is_zero_copy| Variant { is_zero_copy, puts_input: false }) {
                    let prove = || check(&recipe, layout, |rank| recipe.program(layout, rank, variant));
                    match self
                        .verdicts
                        .entry(([layout.hosts(), layout.most_ranks(), ranks], recipe, variant))
                        .or_insert_with(prove)
                    {
                        Ok(()) => {}
                        Err(defect @ Defect::TooManyRanks(_)) => return Err(Error::Question(defect.to_string())),
                        Err(defect) => checked.defects.push(format!("{call} by {}: {defect}", recipe.algorithm)),
                    }
                }
            }
        }
        Ok(checked)
    }
}
