//! Senders give whole segments straight to receivers: one step for each chunk.

use oxccl_plan::{Algorithm, Plan, RankSet};

use super::{Collectives, Stage};
use crate::Collective;
use crate::kernel::{Store, copy};
use crate::stepper::Stepper;
use crate::tuning::SHARED_SLOT_RANKS;
use crate::work::Progress;

impl Collectives {
    #[inline(always)]
    pub(super) unsafe fn give_segments(&mut self, work: &Collective) {
        self.stage = Stage::OneShot;
        let plan = &work.plan;
        if plan.senders.contains(self.stepper.rank) {
            let bytes = self.segment_chunk_bytes(work);
            if self.is_shared {
                let (rank, shared_slot) = (self.stepper.rank, self.stepper.next_shared_slot());
                // SAFETY: the chunk is inside the input, and fits in the shared slot, which no peer reads any more.
                return unsafe { self.stagers[rank].copy(work.input_for(rank, self.offset), shared_slot, bytes) };
            }
            for receiver in self.stepper.peers_in(plan.receivers) {
                // SAFETY: the chunk is inside the input, and fits in the slot, which this rank holds.
                unsafe { self.give(work, receiver, self.offset, bytes) };
            }
        }
    }

    /// A peer polls the line that such a segment lies in, and would take it back before a later flag was written. So
    /// each line is written whole before the next.
    #[inline(always)]
    pub(super) unsafe fn post_inline_segments(&mut self, work: &Collective) {
        self.stage = Stage::OneShot;
        let plan = &work.plan;
        let receivers = if plan.senders.contains(self.stepper.rank) { plan.receivers } else { RankSet::default() };
        self.stepper.post(work.fingerprint, work.scale, |peer, inline| {
            if receivers.contains(peer) {
                // SAFETY: the segment is inside the input, and fits in the header, which this rank holds.
                unsafe { copy(work.input_for(peer, 0), inline, plan.segment_bytes, Store::Cached) };
            }
        });
    }

    /// Readies the reducer for the chunk that has just been posted, so that no time is lost when the peers' arrive.
    #[inline(always)]
    pub(super) fn aim_at_segments(&mut self, work: &Collective) {
        let source = sources(&self.stepper, work, self.offset, self.inline, self.is_shared);
        self.reducer.aim(source, [(work.output_from(self.stepper.rank, self.offset), self.store)]);
    }

    /// This chunk of the input has been given away by now, so an all-to-all may write over it.
    #[inline(always)]
    pub(super) unsafe fn take_segments(&mut self, work: &Collective) -> Progress {
        let (plan, rank, offset) = (&work.plan, self.stepper.rank, self.offset);
        let bytes = self.segment_chunk_bytes(work);
        // SAFETY: the chunk is inside both buffers, and each sender has put it where this rank may now read.
        unsafe {
            match plan.shape.reduces {
                _ if !plan.receivers.contains(rank) => {}
                true => self.reducer.fire(bytes),
                false => {
                    let source = sources(&self.stepper, work, offset, self.inline, self.is_shared);
                    for sender in plan.senders.iter() {
                        copy(source(sender), work.output_from(sender, offset), bytes, self.store);
                    }
                }
            }
        }
        // SAFETY: the module's contract.
        unsafe { self.finish_chunk(work, plan.segment_bytes) }
    }

    #[inline(always)]
    fn segment_chunk_bytes(&self, work: &Collective) -> usize {
        (work.plan.segment_bytes - self.offset).min(self.chunk_bytes)
    }
}

/// Whether a sender has the same bytes for so many receivers that it writes them once, in its shared slot.
#[inline(always)]
pub(super) fn is_worth_sharing(plan: &Plan) -> bool {
    plan.algorithm == Algorithm::OneShot && !plan.shape.split_input && plan.receivers.len() >= SHARED_SLOT_RANKS
}

/// Where each sender's chunk at `offset` lies, once its step has arrived.
#[inline(always)]
fn sources(
    stepper: &Stepper,
    work: &Collective,
    offset: usize,
    inline: bool,
    is_shared: bool,
) -> impl Fn(usize) -> *const u8 {
    move |sender| match sender {
        _ if sender == stepper.rank => work.input_for(sender, offset),
        _ if is_shared => stepper.shared_slot(sender),
        _ => stepper.data(sender, inline),
    }
}
