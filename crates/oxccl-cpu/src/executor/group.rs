//! A group's collectives, as the executor is given them.

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_plan::program::{Program, Recipe, Variant};
use oxccl_plan::{Call, Fingerprint, GroupPlan, HostLayout};
use smallvec::SmallVec;

use crate::Buffer;

/// One rank's part in one of a group's collectives.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct GroupCall {
    pub call: Call,
    pub input: Buffer,
    pub output: Buffer,
    /// As in [`Collective`](crate::Collective).
    pub scale: u64,
}

/// One bucket's programs, for ordinary chunks and for those that run ahead; each for staged data and for zero-copy.
pub(super) struct BucketPrograms {
    pub programs: [[Arc<Program>; 2]; 2],
    pub chunk_pieces: usize,
}

/// All that follows from a group's calls, without their buffers.
pub struct Compiled {
    pub(super) plan: GroupPlan,
    pub(super) buckets: Vec<BucketPrograms>,
    pub(crate) layout: Arc<HostLayout>,
}

/// Collectives that run together.
pub struct Group {
    /// What the ranks compare.
    pub fingerprint: Fingerprint,
    /// It must have been made for these calls.
    pub compiled: Arc<Compiled>,
    /// In the order of the plan.
    pub calls: SmallVec<[GroupCall; 1]>,
}

impl Compiled {
    /// For `rank`, which is numbered among all.
    pub fn new(plan: GroupPlan, layout: Arc<HostLayout>, rank: usize) -> Self {
        let mut made = HashMap::new();
        let compile = |bucket: &oxccl_plan::Bucket| {
            let programs = [false, plan.may_run_ahead()].map(|runs_ahead| {
                [false, bucket.may_share].map(|is_zero_copy| {
                    let recipe = Recipe { runs_ahead, ..bucket.plan.recipe };
                    // Only a single call's input is contiguous.
                    let variant = Variant { is_zero_copy, puts_input: bucket.calls.len() == 1 };
                    let make = || Arc::new(recipe.program(&layout, rank, variant));
                    made.entry((recipe, variant)).or_insert_with(make).clone()
                })
            });
            BucketPrograms { programs, chunk_pieces: bucket.plan.recipe.footprint(&layout).chunk }
        };
        Self { buckets: plan.buckets.iter().map(compile).collect(), plan, layout }
    }
}
