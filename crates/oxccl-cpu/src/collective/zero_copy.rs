//! Ranks work on one another's buffers, between a step that names them and a step that lets them go.
//!
//! A rank whose buffers are not in windows stages its first chunk instead, so ordinary buffers pay for no extra step.

use std::ptr::null_mut;

use oxccl_plan::RankSet;

use super::{Collectives, Stage, part_of, slice_of};
use crate::Collective;
use crate::kernel::{Store, copy};
use crate::layout::INLINE_BYTES;
use crate::tuning::PIECE_BYTES;
use crate::windows::{WindowPosition, Windows};
use crate::work::{Progress, Span};

/// What a rank says of its buffers in the first step.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
struct Offer {
    input: WindowPosition,
    output: WindowPosition,
}

const _: () = assert!(size_of::<Offer>() <= INLINE_BYTES);

/// What all ranks conclude from the offers.
pub(super) enum Verdict {
    AllInWindows,
    AllStaged,
    /// The call starts again, staged.
    Mixed,
}

/// One rank's buffers as they are mapped here.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    input: *mut u8,
    output: *mut u8,
}

impl Buffers {
    pub const NONE: Self = Self { input: null_mut(), output: null_mut() };
}

impl Offer {
    const STAGED: Self = Self { input: WindowPosition::NOWHERE, output: WindowPosition::NOWHERE };

    fn new(work: &Collective, rank: usize) -> Self {
        let (plan, input, output) = (&work.plan, work.input_span(rank), work.output_span(rank));
        let is_reachable =
            (input.bytes == 0 || work.input.window.is_some()) && (output.bytes == 0 || work.output.window.is_some());
        // In NCCL's in-place forms, the only rank that reads a byte is the one that writes over it.
        let is_in_place = work.input_for(rank, 0) == work.output_from(rank, 0)
            && (plan.input_stride() == 0 || plan.output_stride() == 0);
        if is_reachable && (is_in_place || !input.overlaps(output)) {
            Self { input: WindowPosition::of(&work.input), output: WindowPosition::of(&work.output) }
        } else {
            Self::STAGED
        }
    }

    fn is_staged(&self) -> bool {
        *self == Self::STAGED
    }
}

impl Collectives {
    pub(super) unsafe fn offer_buffers(&mut self, work: &Collective) {
        let offer = Offer::new(work, self.stepper.rank);
        // SAFETY: this rank holds its slots, and a call that may go zero-copy puts no data inline.
        unsafe {
            if offer.is_staged() {
                self.stage_chunk(work);
            }
            for peer in self.stepper.peers.iter() {
                self.stepper.data(peer, true).cast::<Offer>().write(offer);
            }
        }
    }

    pub(super) unsafe fn weigh_offers(&mut self, work: &Collective, windows: &Windows) -> Verdict {
        let own = Offer::new(work, self.stepper.rank);
        self.buffers[self.stepper.rank] = Buffers { input: work.input.address, output: work.output.address };
        for peer in self.stepper.peers.iter() {
            // SAFETY: this rank holds the slot, in which the peer has put an offer.
            let offer = unsafe { self.stepper.data(peer, true).cast::<Offer>().read() };
            if offer.is_staged() != own.is_staged() {
                return Verdict::Mixed;
            }
            let resolve = |place| windows.resolve(peer, place).unwrap_or(null_mut());
            self.buffers[peer] = Buffers { input: resolve(offer.input), output: resolve(offer.output) };
        }
        if own.is_staged() { Verdict::AllStaged } else { Verdict::AllInWindows }
    }

    pub(super) unsafe fn work_in_place(&mut self, work: &Collective) -> Progress {
        let (plan, rank) = (&work.plan, self.stepper.rank);
        // SAFETY: every rank has offered its buffers, and waits for this rank's closing step.
        let bytes =
            unsafe { if plan.shape.has_one_result() { self.spread_slice(work) } else { self.pull_segments(work) } };
        self.offset += PIECE_BYTES;
        if self.offset < bytes {
            return Progress::Moved;
        }
        let senders = plan.senders.without(rank);
        let deserters: RankSet = senders.iter().filter(|&peer| self.stepper.presence(peer).has_withdrawn()).collect();
        if deserters.is_empty() {
            self.stage = Stage::Closing;
            self.post(work);
        } else {
            self.stage = Stage::Deserted(deserters);
        }
        Progress::Moved
    }

    /// Combines a piece of this rank's slice from all inputs into all outputs. Returns the bytes in the slice.
    unsafe fn spread_slice(&mut self, work: &Collective) -> usize {
        let (plan, buffers) = (&work.plan, &self.buffers);
        let slice = slice_of(work, self.stepper.rank);
        let piece = part_of(slice.clone(), self.offset, PIECE_BYTES);
        let source = |sender: usize| buffers[sender].input.wrapping_add(piece.start).cast_const();
        let targets = plan.receivers.iter().map(|receiver| {
            let Buffers { input, output } = buffers[receiver];
            let span = |start, segments: usize| Span { start, bytes: segments * plan.segment_bytes };
            let store = Store::for_output(span(output, 1), span(input, plan.input_segments(receiver)));
            (output.wrapping_add(piece.start), store)
        });
        // SAFETY: the piece is inside every buffer, and no other rank touches it.
        unsafe { self.reducer.combine(plan, source, targets, piece.len()) };
        slice.len()
    }

    /// Takes a piece of every segment that is meant for this rank. Returns the bytes in a segment.
    unsafe fn pull_segments(&mut self, work: &Collective) -> usize {
        let (plan, rank, buffers) = (&work.plan, self.stepper.rank, &self.buffers);
        if !plan.receivers.contains(rank) {
            return 0;
        }
        let piece = part_of(0..plan.segment_bytes, self.offset, PIECE_BYTES);
        let source =
            |sender: usize| buffers[sender].input.wrapping_add(rank * plan.input_stride() + piece.start).cast_const();
        let target = |sender| work.output_from(sender, piece.start);
        // SAFETY: the piece is inside every buffer, and no other rank writes to it.
        unsafe {
            match plan.shape.reduces {
                true => self.reducer.reduce(source, [(target(rank), self.store)], piece.len()),
                false => {
                    for sender in plan.senders.iter() {
                        copy(source(sender), target(sender), piece.len(), self.store);
                    }
                }
            }
        }
        plan.segment_bytes
    }
}
