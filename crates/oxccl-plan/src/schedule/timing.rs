//! What a schedule costs. A step lasts as long as its fullest link or its busiest block takes.

use std::sync::Arc;

use super::{Schedule, ScheduledPlan};
use crate::Domain;
use crate::net::ALIGNMENT;
use crate::program::{Move, Program, Recipe};

/// What a block of the executor reads in a second, and what it folds where a sum is wider than its elements.
pub(super) const BLOCK_BANDWIDTH: f64 = 20e9;
pub(super) const WIDE_BLOCK_BANDWIDTH: f64 = 2e9;
/// A shorter move takes as long as one of this size, which is what a wave has in flight.
const TILE_BYTES: f64 = 4096.0;
/// What the executor needs to start, beyond what hand-written code does.
const START_SECONDS: f64 = 3e-6;
/// The bytes of a segment, for each piece of a chunk, that are worth a channel or another chunk.
const LEAST_PIECE_BYTES: usize = 512;
/// Schedules are compared on segments of this size. Of those within this factor of the best, the simplest wins.
const COMPARED_BYTES: usize = 1 << 30;
const TOLERANCE: f64 = 1.01;

#[derive(Debug, PartialEq)]
pub(super) struct Timing {
    /// The edge that fills first, and its seconds for a chunk whose pieces have one byte.
    fullest: (usize, f64),
    /// What the links lose, in the same unit, while the pipeline fills and drains.
    ramp: f64,
    /// For each rank: its moves, the pieces that they read, and the pieces that they fold into wide sums or out of them.
    work: Vec<[f64; 3]>,
    phases: usize,
}

impl Timing {
    /// `traffic` is by phase, and then by edge.
    pub fn new(recipe: &Recipe, programs: &[Program], traffic: &[Vec<u32>], capacities: &[f64]) -> Self {
        let fullest = |phases: &[Vec<u32>]| {
            let seconds = |edge: usize| f64::from(phases.iter().map(|it| it[edge]).sum::<u32>()) / capacities[edge];
            (0..capacities.len())
                .map(|edge| (edge, seconds(edge)))
                .max_by(|a, b| a.1.total_cmp(&b.1))
                .unwrap_or_default()
        };
        let whole = fullest(traffic);
        let ramp =
            (1..traffic.len()).map(|cut| fullest(&traffic[..cut]).1 + fullest(&traffic[cut..]).1 - whole.1).sum();
        let is_wide = |step: &Move| recipe.growth > 1 && step.fold.is_some_and(|it| it.continues || !it.is_final);
        let work = |program: &Program| {
            program.phases.iter().flat_map(|phase| &phase.moves).fold([0.0; 3], |[moves, read, wide], step| {
                let pieces = f64::from(step.pieces);
                [
                    moves + 1.0,
                    read + pieces * step.sources.len() as f64,
                    wide + if is_wide(step) { pieces } else { 0.0 },
                ]
            })
        };
        Self { fullest: whole, ramp, work: programs.iter().map(work).collect(), phases: traffic.len() }
    }

    /// One block's seconds for one step.
    fn step_seconds(&self, piece_bytes: f64) -> f64 {
        let seconds = |&[moves, read, wide]: &[f64; 3]| {
            (moves * TILE_BYTES).max(read * piece_bytes) / BLOCK_BANDWIDTH + wide * piece_bytes / WIDE_BLOCK_BANDWIDTH
        };
        self.work.iter().map(seconds).fold(0.0, f64::max)
    }
}

/// The cheapest way to run a schedule on segments of `bytes`.
pub(super) fn plan(schedule: Arc<Schedule>, domain: &Domain, bytes: usize) -> ScheduledPlan {
    let (Schedule { footprint, timing, .. }, signal) = (&*schedule, f64::from(domain.costs.signal));
    let channels = (bytes / footprint.chunk / LEAST_PIECE_BYTES).clamp(1, domain.channels);
    let price = |piece_bytes: usize| {
        let chunks = bytes.div_ceil(channels * footprint.chunk * piece_bytes) as f64;
        let moved = bytes as f64 / footprint.chunk as f64 / chunks;
        let filling = (timing.phases - 1) as f64 * signal;
        // While one channel waits for its signals, the others keep the links busy.
        let links = (chunks * timing.fullest.1 + timing.ramp) * moved + signal;
        let blocks = chunks * (timing.step_seconds(moved / channels as f64) + signal);
        (piece_bytes, filling + links.max(blocks), (links >= blocks).then_some(timing.fullest.0))
    };
    let aligned = |bytes: usize| bytes - bytes % if bytes >= 1024 { 128 } else { ALIGNMENT };
    let largest = aligned(domain.staging_bytes / footprint.staging.max(1));
    let sizes =
        std::iter::successors(Some(largest), |size| Some(aligned(size / 2)).filter(|&it| it >= LEAST_PIECE_BYTES));
    let (piece_bytes, seconds, limit) = sizes.map(price).min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a size");
    let seconds = f64::from(domain.costs.call) + START_SECONDS + seconds;
    ScheduledPlan { schedule, channels, piece_bytes, seconds, limit }
}

/// Of schedules with ever more pieces, the first that is about as fast as any on large calls.
pub(super) fn best(schedules: Vec<Arc<Schedule>>, domain: &Domain) -> Option<Arc<Schedule>> {
    let plans: Vec<_> = schedules.into_iter().map(|schedule| plan(schedule, domain, COMPARED_BYTES)).collect();
    let least = plans.iter().map(|plan| plan.seconds).fold(f64::INFINITY, f64::min);
    plans.into_iter().find(|plan| plan.seconds <= least * TOLERANCE).map(|plan| plan.schedule)
}
