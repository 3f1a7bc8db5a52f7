//! Each owner combines one slice in the slots that brought it, and sends them back: two steps for each chunk.

use std::ops::Range;

use oxccl_plan::RankSet;

use super::{Collectives, Stage, part_of, slice_bytes, slice_of};
use crate::Collective;
use crate::kernel::{Store, copy, copy_and_refill};
use crate::work::Progress;

impl Collectives {
    pub(super) unsafe fn give_slices(&mut self, work: &Collective) {
        self.stage = Stage::TwoShotCombine;
        if work.plan.senders.contains(self.stepper.rank) {
            for owner in self.stepper.peers_in(work.plan.owners) {
                let chunk = self.chunk_of(work, owner);
                // SAFETY: the chunk is inside the input, and fits in the slot, which this rank holds.
                unsafe { self.give(work, owner, chunk.start, chunk.len()) };
            }
        }
    }

    pub(super) unsafe fn combine_slice(&mut self, work: &Collective) -> Progress {
        let (plan, stepper, rank, inline) = (&work.plan, &self.stepper, self.stepper.rank, self.inline);
        let chunk = self.chunk_of(work, rank);
        let source =
            |sender| if sender == rank { work.input_for(rank, chunk.start) } else { stepper.data(sender, inline) };
        let output = plan.receivers.contains(rank).then(|| (work.output_from(rank, chunk.start), self.store));
        let slots =
            stepper.peers_in(lacking_result(work)).map(|receiver| (stepper.data(receiver, inline), Store::Cached));
        // SAFETY: the chunk is inside both buffers, and each sender has put it in a slot that this rank now holds.
        unsafe { self.reducer.combine(plan, source, slots.chain(output), chunk.len()) };
        self.stage = Stage::TwoShotGather;
        self.post(work);
        Progress::Moved
    }

    pub(super) unsafe fn gather_slices(&mut self, work: &Collective) -> Progress {
        let (plan, rank) = (&work.plan, self.stepper.rank);
        if plan.senders == plan.receivers && self.offset + self.chunk_bytes < slice_bytes(work) {
            // SAFETY: the module's contract.
            return unsafe { self.gather_and_give_slices(work) };
        }
        if plan.receivers.contains(rank) {
            let lacks_result = lacking_result(work).contains(rank);
            for owner in self.stepper.peers_in(work.plan.owners) {
                let chunk = self.chunk_of(work, owner);
                let source = if lacks_result { self.slot(owner) } else { work.input_for(rank, chunk.start) };
                // SAFETY: the chunk is inside both buffers, and its owner has put it in a slot that this rank holds.
                unsafe { copy(source, work.output_from(rank, chunk.start), chunk.len(), self.store) };
            }
        }
        // SAFETY: the module's contract.
        unsafe { self.finish_chunk(work, slice_bytes(work)) }
    }

    /// Ends one chunk of an all-reduce and starts the next.
    unsafe fn gather_and_give_slices(&mut self, work: &Collective) -> Progress {
        let rank = self.stepper.rank;
        for owner in self.stepper.peers_in(work.plan.owners) {
            let (chunk, slot) = (self.chunk_of(work, owner), self.slot(owner));
            let next = part_of(slice_of(work, owner), self.offset + self.chunk_bytes, self.chunk_bytes);
            let (output, both) = (work.output_from(rank, chunk.start), next.len());
            // SAFETY: the chunks are inside both buffers, the next is no longer, and this rank holds the slot.
            unsafe {
                copy_and_refill(slot, output, work.input_for(owner, next.start), both, self.store);
                copy(slot.add(both), output.add(both), chunk.len() - both, self.store);
            }
        }
        (self.offset, self.stage) = (self.offset + self.chunk_bytes, Stage::TwoShotCombine);
        self.post(work);
        Progress::Moved
    }

    fn chunk_of(&self, work: &Collective, owner: usize) -> Range<usize> {
        part_of(slice_of(work, owner), self.offset, self.chunk_bytes)
    }
}

/// The receivers to which owners send their slices: a broadcast's root has the result already.
fn lacking_result(work: &Collective) -> RankSet {
    let plan = &work.plan;
    if plan.shape.reduces { plan.receivers } else { plan.receivers.without(work.call.root) }
}
