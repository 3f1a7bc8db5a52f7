//! Schedules: programs for one host that follow its links.
//!
//! A chunk is cut into equal pieces, and each piece takes its own [`Flow`](flow::Flow) through the ranks, one hop for
//! each exchange. The search picks the flows so that no link fills before the others. The executor runs all phases of
//! such a program at once, each on the chunk that has come that far, so every link works in every step.

mod flow;
mod in_switch;
mod programs;
mod search;
mod timing;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use self::timing::Timing;
use crate::net::ALIGNMENT;
use crate::program::{Defect, Footprint, Move, Place, Program, Recipe, check_pipeline};
use crate::{Algorithm, Call, Collective, DataType, Domain, HostLayout, Links, Op, Plan, Protocol};

/// The search takes too long for more ranks than this.
pub(crate) const MOST_SCHEDULED_RANKS: usize = 32;
/// The staging memory that a channel needs for its moves to be long, since a schedule has many pieces under way.
pub const SCHEDULE_STAGING_BYTES: usize = 256 << 10;
/// What a schedule must gain over hand-written code, whose costs are better known.
const LEAST_GAIN: f64 = 1.05;

/// All ranks' programs for one collective.
#[derive(Debug, PartialEq)]
pub struct Schedule {
    /// What they do. Its lanes and its algorithm have no effect.
    pub recipe: Recipe,
    /// `forwarded`, `direct` or `nvls`.
    pub name: &'static str,
    /// By rank. Every phase ends in an exchange, and no two use the same staging memory.
    pub programs: Vec<Program>,
    /// What they use.
    pub footprint: Footprint,
    timing: Timing,
}

/// A schedule, and how one call runs on it.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct ScheduledPlan {
    pub schedule: Arc<Schedule>,
    pub channels: usize,
    /// The largest piece. Shorter ones fill the pipeline sooner.
    pub piece_bytes: usize,
    pub seconds: f64,
    /// The direction of a link that fills first, as `Hop::edge` numbers them, unless the blocks are slower.
    pub limit: Option<usize>,
}

impl Schedule {
    /// Whether the switch makes its sums.
    pub fn is_in_switch(&self) -> bool {
        self.name == in_switch::NAME
    }

    /// The segments, or the part of one, that one rank writes to another.
    pub fn segments_sent(&self, from: usize, to: usize) -> f64 {
        let moves = self.programs[from].phases.iter().flat_map(|phase| &phase.moves);
        let is_to = |place: &&Place| matches!(**place, Place::Outbox { rank, .. } if usize::from(rank) == to);
        let sent = |step: &Move| {
            step.destinations.iter().filter(is_to).count() as u32
                * step.growths(self.recipe.growth.into())[1]
                * step.pieces
        };
        f64::from(moves.map(sent).sum::<u32>()) / self.footprint.chunk as f64
    }

    /// Proves it, as [`check`](crate::program::check) does other programs.
    pub fn check(&self) -> Result<(), Defect> {
        let layout = HostLayout::uniform(1, self.programs.len()).expect("the ranks are those of a host");
        check_pipeline(&self.recipe, &layout, self.footprint, &self.programs)
    }
}

/// Finds each schedule when a call first needs it, and keeps it.
#[derive(Debug)]
pub(crate) struct Schedules {
    links: Links,
    domain: Domain,
    found: Mutex<Found>,
}

/// By recipe, and by whether the switch sums.
type Found = HashMap<(Recipe, bool), Option<Arc<Schedule>>>;

impl Schedules {
    pub fn new(links: Links, domain: Domain) -> Self {
        Self { links, domain, found: Mutex::default() }
    }

    /// The plan of a call that is better on a schedule than by hand-written code. Its cap on blocks has no say.
    pub fn choose(&self, call: &Call) -> Option<ScheduledPlan> {
        let direct = self.domain.plan(call);
        if direct.protocol == Protocol::Ll {
            return None;
        }
        let plan = self.cheapest(call)?;
        let is_cheaper = plan.seconds * LEAST_GAIN < self.domain.predict(&direct, false).into();
        (is_cheaper || self.links.maps_over_pcie && reads_shared_slots(&direct)).then_some(plan)
    }

    /// The best plan on a schedule, whether or not it is chosen.
    pub fn cheapest(&self, call: &Call) -> Option<ScheduledPlan> {
        let Call { collective, data_type, op, root, .. } = *call;
        let (rounds, scales) = (call.rounds(), op == Op::ScaledSum);
        let recipe = Recipe {
            collective,
            root,
            algorithm: crate::NetworkAlgorithm::Direct,
            lanes: 1,
            growth: if rounds && !scales { (DataType::F32.size() / data_type.size()).max(1) as u8 } else { 1 },
            scales,
            is_ordered: rounds || scales,
            runs_ahead: false,
        };
        let bytes = call.segment_bytes();
        if bytes == 0 || !recipe.has_data() || collective == Collective::AllReduceRmsNorm {
            return None;
        }
        let is_plain_sum = op == Op::Sum && matches!(data_type, DataType::F32 | DataType::F16 | DataType::Bf16);
        let in_switch = is_plain_sum && self.links.summed_in_switch.contains(&collective);
        if !in_switch && !self.links.is_uneven {
            return None;
        }
        let schedule = self.find(if in_switch { Recipe { growth: 1, ..recipe } } else { recipe }, in_switch)?;
        Some(timing::plan(schedule, &self.domain, bytes))
    }

    fn find(&self, recipe: Recipe, in_switch: bool) -> Option<Arc<Schedule>> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        let make = || {
            let candidates = match in_switch {
                true => vec![in_switch::schedule(recipe, &self.links)],
                false => search::schedules(recipe, &self.links, self.domain.channels),
            };
            let fits = |it: &Schedule| it.footprint.staging * ALIGNMENT <= self.domain.staging_bytes;
            timing::best(candidates.into_iter().filter(fits).map(Arc::new).collect(), &self.domain)
        };
        found.entry((recipe, in_switch)).or_insert_with(make).clone()
    }
}

/// Whether the hand-written code has ranks read their peers' heaps.
fn reads_shared_slots(plan: &Plan) -> bool {
    plan.algorithm == Algorithm::TwoShot || !plan.shape.split_input && plan.receivers.len() > 1
}
