//! One collective at a time, as a state machine over steps with all peers.
//!
//! # Safety
//! Every unsafe method here and in the algorithms has one contract: `work` is what [`Collectives::start`] was last
//! given, and its buffers are valid for its call.

mod broadcast;
mod one_shot;
mod two_shot;
mod zero_copy;

use std::ops::Range;

use oxccl_plan::{Algorithm, Op, RankSet};

use crate::Collective;
use crate::broadcast_ring::BroadcastRing;
use crate::kernel::{Reducer, Stager, Store, claim_lines, copy, fetch_lines};
use crate::layout::{INLINE_BYTES, LINE};
use crate::stepper::Stepper;
use crate::tuning::{PIECE_BYTES, slot_bytes};
use crate::windows::Windows;
use crate::work::Progress;
use zero_copy::{Buffers, Verdict};

/// What to do when the step that was last posted has arrived. A call through the broadcast ring posts none.
#[derive(Clone, Copy)]
enum Stage {
    /// Take a chunk of every sender's segment.
    OneShot,
    /// Combine a chunk of this rank's slice, and pass it on.
    TwoShotCombine,
    /// Take a chunk of every owner's slice.
    TwoShotGather,
    /// Work on a piece of the peers' buffers.
    ZeroCopy,
    /// Put a fragment in the broadcast ring, once these peers have left room.
    Posting(RankSet),
    /// Take a fragment from the broadcast ring, once this root has posted it.
    Reading(usize),
    /// Return: no peer uses this rank's buffers any more.
    Closing,
    /// Wait for the monitor to tell why these peers gave up while their buffers were being read.
    Deserted(RankSet),
}

pub(crate) struct Collectives {
    pub stepper: Stepper,
    broadcast_ring: BroadcastRing,
    /// How many have been started.
    pub number: u64,
    chunk_bytes: usize,
    reducer: Reducer,
    /// By peer; this rank's own is for its shared slots.
    stagers: Box<[Stager]>,
    /// Every rank's buffers, in a zero-copy call.
    buffers: Box<[Buffers]>,
    stage: Stage,
    is_first_step: bool,
    /// The bytes of each segment, or slice, that are finished.
    offset: usize,
    inline: bool,
    is_shared: bool,
    /// How this rank's output is written.
    store: Store,
}

impl Collectives {
    pub fn new(stepper: Stepper, broadcast_ring: BroadcastRing) -> Self {
        let ranks = stepper.ranks();
        Self {
            stepper,
            broadcast_ring,
            number: 0,
            chunk_bytes: if ranks == 1 { PIECE_BYTES } else { slot_bytes(ranks) },
            reducer: Reducer::new(ranks),
            stagers: vec![Stager::NEW; ranks].into(),
            buffers: vec![Buffers::NONE; ranks].into(),
            stage: Stage::Closing,
            is_first_step: false,
            offset: 0,
            inline: false,
            is_shared: false,
            store: Store::Cached,
        }
    }

    pub fn start_at(&mut self, sequence: u64) {
        self.stepper.start_at(sequence);
        self.broadcast_ring.start_at(sequence);
    }

    /// The last collective must be done.
    #[inline(always)]
    pub unsafe fn start(&mut self, work: &Collective) {
        self.offset = 0;
        match self.try_broadcast_ring(work) {
            Some(stage) => self.stage = stage,
            // SAFETY: the module's contract.
            None => unsafe { self.post_first_step(work) },
        }
        self.number += 1;
        self.store = Store::for_output(work.output_span(self.stepper.rank), work.input_span(self.stepper.rank));
        if work.call.collective.reduces() {
            self.reducer.select(work.call.data_type, work.call.op);
            self.aim_at_segments(work);
        }
    }

    /// Does no more than the step needs, since all else can be done while it travels.
    #[inline(always)]
    unsafe fn post_first_step(&mut self, work: &Collective) {
        self.inline = work.plan.segment_bytes <= INLINE_BYTES && !work.plan.zero_copy;
        self.is_shared = !self.inline && one_shot::is_worth_sharing(&work.plan);
        self.is_first_step = true;
        // SAFETY: the module's contract; this rank holds its slots between collectives.
        unsafe {
            if work.plan.zero_copy {
                self.offer_buffers(work);
            } else if self.inline && work.plan.algorithm == Algorithm::OneShot {
                return self.post_inline_segments(work);
            } else {
                self.stage_chunk(work);
            }
        }
        self.post(work);
    }

    /// Does a bounded amount of work, without waiting.
    #[inline]
    pub unsafe fn advance(&mut self, work: &Collective, windows: &Windows) -> Progress {
        // SAFETY: the module's contract, and the step has arrived.
        if self.stepper.poll() { unsafe { self.take_step(work, windows) } } else { Progress::Blocked }
    }

    /// The peers that a blocked collective waits for.
    pub fn awaited(&self) -> RankSet {
        match self.stage {
            Stage::Deserted(peers) | Stage::Posting(peers) => peers,
            Stage::Reading(root) => RankSet::only(root),
            _ => self.stepper.missing(),
        }
    }

    /// Does what follows the arrival of a step.
    #[inline(always)]
    pub unsafe fn take_step(&mut self, work: &Collective, windows: &Windows) -> Progress {
        // SAFETY: the module's contract; this rank holds its slots, and all ranks run the same call.
        unsafe {
            if std::mem::take(&mut self.is_first_step) {
                if !work.plan.zero_copy {
                    self.claim_slots(work);
                }
                if work.call.op == Op::ScaledSum {
                    self.collect_scales(work);
                }
                if work.plan.zero_copy {
                    match self.weigh_offers(work, windows) {
                        Verdict::AllInWindows => self.stage = Stage::ZeroCopy,
                        Verdict::AllStaged => {}
                        Verdict::Mixed => return self.post_chunk(work),
                    }
                }
            }
            match self.stage {
                Stage::OneShot => self.take_segments(work),
                Stage::TwoShotCombine => self.combine_slice(work),
                Stage::TwoShotGather => self.gather_slices(work),
                Stage::ZeroCopy => self.work_in_place(work),
                Stage::Posting(_) => self.post_fragment(work),
                Stage::Reading(_) => self.take_fragment(work),
                Stage::Closing => Progress::Done,
                Stage::Deserted(_) => Progress::Blocked,
            }
        }
    }

    /// Fills the slots with the chunk of this rank's input that starts at `offset`.
    #[inline]
    unsafe fn stage_chunk(&mut self, work: &Collective) {
        // SAFETY: the module's contract.
        unsafe {
            match work.plan.algorithm {
                Algorithm::OneShot => self.give_segments(work),
                Algorithm::TwoShot => self.give_slices(work),
            }
        }
    }

    /// Puts bytes of the input in the slot of `peer`.
    #[inline]
    unsafe fn give(&mut self, work: &Collective, peer: usize, offset: usize, bytes: usize) {
        let (source, slot) = (work.input_for(peer, offset), self.slot(peer));
        // SAFETY: the caller's bytes are inside the input, and fit in the slot, which this rank holds.
        unsafe {
            // When data flows both ways, this rank has just read the slot, and so has its lines.
            if work.plan.senders == work.plan.receivers {
                copy(source, slot, bytes, Store::Cached);
            } else {
                self.stagers[peer].copy(source, slot, bytes);
            }
        }
    }

    unsafe fn post_chunk(&mut self, work: &Collective) -> Progress {
        // SAFETY: the module's contract.
        unsafe { self.stage_chunk(work) };
        self.post(work);
        if work.call.collective.reduces() {
            self.aim_at_segments(work);
        }
        Progress::Moved
    }

    /// Goes on to the next chunk of a segment or slice of `bytes`, if there is one.
    #[inline]
    unsafe fn finish_chunk(&mut self, work: &Collective, bytes: usize) -> Progress {
        self.offset += self.chunk_bytes;
        // SAFETY: the module's contract.
        if self.offset >= bytes { Progress::Done } else { unsafe { self.post_chunk(work) } }
    }

    #[inline]
    fn post(&mut self, work: &Collective) {
        self.stepper.post(work.fingerprint, work.scale, |_, _| {});
    }

    #[inline]
    fn slot(&self, peer: usize) -> *mut u8 {
        self.stepper.data(peer, self.inline)
    }

    /// In a small call, fetching the lines is most of the work; and the next call will write to the same ones.
    #[inline]
    fn claim_slots(&self, work: &Collective) {
        let plan = &work.plan;
        let is_hub = plan.senders.contains(self.stepper.rank) && plan.receivers.contains(self.stepper.rank);
        for peer in self.stepper.peers_in(if is_hub { self.stepper.peers } else { RankSet::only(work.call.root) }) {
            claim_lines(self.stepper.header(peer).cast(), LINE);
            if self.is_shared {
                fetch_lines(self.stepper.shared_slot(peer), plan.segment_bytes);
            } else if !self.inline {
                claim_lines(self.slot(peer), plan.segment_bytes);
            }
        }
    }

    unsafe fn collect_scales(&mut self, work: &Collective) {
        self.reducer.scales[self.stepper.rank] = work.scale;
        for peer in self.stepper.peers.iter() {
            // SAFETY: this rank holds its slots.
            self.reducer.scales[peer] = unsafe { (*self.stepper.header(peer)).argument };
        }
    }
}

/// The bytes of the longest slice. Slices are whole lines, so that no two owners write to one.
fn slice_bytes(work: &Collective) -> usize {
    work.plan.segment_bytes.div_ceil(work.plan.owners.len()).next_multiple_of(LINE)
}

/// The part of the segment that `rank` owns; empty if it is no owner.
fn slice_of(work: &Collective, rank: usize) -> Range<usize> {
    if !work.plan.owners.contains(rank) {
        return 0..0;
    }
    part_of(0..work.plan.segment_bytes, work.plan.owners.position(rank) * slice_bytes(work), slice_bytes(work))
}

/// Up to `bytes` of `range`, from `offset` into it; empty past its end.
#[inline]
fn part_of(range: Range<usize>, offset: usize, bytes: usize) -> Range<usize> {
    let start = (range.start + offset).min(range.end);
    start..(start + bytes).min(range.end)
}
