//! Programs: what one rank does with one chunk of a collective, as data.
//!
//! - **A collective is cut into lanes.** On each host one rank leads a lane: it collects the lane's data from the host's
//!   ranks, exchanges it with the other hosts' leaders through its own NIC, and hands the result out again. On a single
//!   host that is one-shot with one lane, and two-shot with a lane for each rank.
//! - **Every transfer is a write** to a place that the writer works out alone, from the [`Recipe`] and the layout.
//! - **No program needs credits.** A rank that has finished a chunk knows that all ranks have finished the one before,
//!   so two alternating sets of buffers are enough. The checker proves that too, except of a broadcast that
//!   [runs ahead](crate::Rounds). Of that it proves that no rank sends or finishes before it has heard from the root.

mod all_to_all;
mod build;
mod check;
mod hops;
mod lane;
mod recipe;
mod steps;
mod symbols;
mod tree;

pub(crate) use check::check_pipeline;
pub use check::{Defect, MAX_CHECKED_RANKS, check};
pub use recipe::{Footprint, Recipe, Variant};
pub use steps::{Fold, Move, Phase, Place, Places, Program, Put, Wait};
pub(crate) use tree::Node;
pub use tree::{SUM_RADIX, tree_parent};

use self::build::Builder;
use self::lane::{Cut, Lane};
use crate::{Collective, HostLayout};

impl Recipe {
    /// What `rank` does, without building anyone else's program.
    pub fn program(&self, layout: &HostLayout, rank: usize, variant: Variant) -> Program {
        self.programs(layout)(rank, variant)
    }

    /// The same for any number of ranks, which share the work of cutting the lanes.
    pub fn programs<'a>(&'a self, layout: &'a HostLayout) -> impl Fn(usize, Variant) -> Program {
        let cuts = Cut::all_of(self, layout);
        move |rank, variant| self.build(Builder::new(self, variant, layout, rank), &cuts)
    }

    fn build(&self, mut program: Builder<'_>, cuts: &[Cut]) -> Program {
        if self.collective == Collective::AllToAll {
            return all_to_all::program(program);
        }
        let spans_hosts = program.layout.hosts() > 1;
        // The leaders alone know that all hosts have come, so the others must hear from them.
        program.stages[1] = spans_hosts;
        for cut in cuts {
            let mut lane = Lane::new(&mut program, cut);
            lane.collect();
            if spans_hosts && lane.leads() {
                lane.cross_hosts();
            }
            lane.take_deliveries();
        }
        if spans_hosts && program.local == 0 && !self.runs_ahead && (self.shape().is_rooted() || !self.has_data()) {
            program.add_barrier();
        }
        program.finish()
    }
}
