//! The reduce-copies of programs.

use std::num::NonZeroU16;

use oxccl_plan::program::Fold;
use oxccl_plan::{Call, DataType, MAX_RANKS, Op};

use super::copy::{Store, copy};
use super::element::{Bf16, Element, F8E4M3, F8E5M2, F16};
use super::float_mode::FloatMode;
use super::reducer::Reducer;

/// How many elements pass through f32 at a time.
const BATCH: usize = 1024;

/// Does the moves of programs on host memory.
pub(crate) struct Calculator {
    reducer: Reducer,
    wide: Box<[f32; BATCH]>,
}

/// One move's part within one call. Partial results are f32 if `growth` is above one.
pub(crate) struct Run<'a> {
    pub call: &'a Call,
    pub fold: Option<Fold>,
    pub growth: usize,
    /// Of the call's own type.
    pub bytes: usize,
    pub sources: &'a [*const u8],
    pub targets: &'a [(*mut u8, Store)],
    /// The scalar of each of the host's ranks.
    pub scales: &'a [u64],
}

impl Calculator {
    /// For averages over so many ranks.
    pub fn new(ranks: usize) -> Self {
        let mut reducer = Reducer::new(MAX_RANKS);
        reducer.ranks = NonZeroU16::new(ranks as u16).unwrap_or(NonZeroU16::MIN);
        Self { reducer, wide: Box::new([0.0; BATCH]) }
    }

    /// # Safety
    /// Every address must be valid and aligned for the run's elements.
    #[inline]
    pub unsafe fn apply(&mut self, run: &Run<'_>) {
        let Run { call: &Call { data_type, op, .. }, sources, targets, bytes, .. } = *run;
        let Some(Fold { reads_inputs, is_final, .. }) = run.fold else {
            // SAFETY: passed on from the caller.
            return targets.iter().for_each(|&(target, store)| unsafe { copy(sources[0], target, bytes, store) });
        };
        let op = match op {
            Op::ScaledSum if !reads_inputs => Op::Sum,
            Op::Avg if !is_final => Op::Sum,
            op => op,
        };
        // SAFETY: passed on from the caller.
        unsafe {
            if run.growth > 1 {
                let _mode = FloatMode::current().suspend();
                return match data_type {
                    DataType::F16 => self.fold_wide::<F16>(run, op),
                    DataType::Bf16 => self.fold_wide::<Bf16>(run, op),
                    DataType::F8E4M3 => self.fold_wide::<F8E4M3>(run, op),
                    _ => self.fold_wide::<F8E5M2>(run, op),
                };
            }
            if op == Op::ScaledSum {
                self.reducer.scales[..sources.len()].copy_from_slice(run.scales);
            }
            self.reducer.set_sources(sources.len());
            self.reducer.select(data_type, op);
            self.reducer.reduce(|index| sources[index], targets.iter().copied(), bytes);
        }
    }

    /// A fold whose sources or targets, or both, are f32 in place of the call's small float.
    unsafe fn fold_wide<E: Element<Wide = f32>>(&mut self, run: &Run<'_>, op: Op) {
        let Fold { reads_inputs, is_final, .. } = run.fold.expect("only a fold has partial results");
        let (count, ranks) = (run.bytes / size_of::<E::Bits>(), f32::from(self.reducer.ranks.get()));
        for first in (0..count).step_by(BATCH) {
            let totals = &mut self.wide[..BATCH.min(count - first)];
            for (index, &source) in run.sources.iter().enumerate() {
                let scale = if op == Op::ScaledSum { E::widen(E::truncate(run.scales[index])) } else { 1.0 };
                // SAFETY: the caller vouches for `count` elements of each source.
                unsafe {
                    match reads_inputs {
                        true => fold_into(
                            totals,
                            |at| E::widen(*source.cast::<E::Bits>().add(first + at)) * scale,
                            index == 0,
                            op,
                        ),
                        false => fold_into(totals, |at| *source.cast::<f32>().add(first + at), index == 0, op),
                    }
                }
            }
            for &(target, _) in run.targets {
                for (at, &total) in (first..).zip(&*totals) {
                    // SAFETY: the caller vouches for `count` elements of each target.
                    unsafe {
                        match is_final {
                            true => {
                                *target.cast::<E::Bits>().add(at) =
                                    E::narrow(if op == Op::Avg { total / ranks } else { total })
                            }
                            false => *target.cast::<f32>().add(at) = total,
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn fold_into(totals: &mut [f32], term: impl Fn(usize) -> f32, is_first: bool, op: Op) {
    for (at, total) in totals.iter_mut().enumerate() {
        *total = match op {
            _ if is_first => term(at),
            Op::Prod => *total * term(at),
            _ => *total + term(at),
        };
    }
}
