//! A broadcast from the same root as the last goes through the broadcast ring: the root writes each byte once, and no
//! rank waits for another receiver.
//!
//! All ranks have agreed on that root, so a rank whose call differs from the root's always finds out in that call. If
//! it reads the broadcast ring, it sees the root's fingerprint or the root's step, and posts a step too. If it has
//! posted a step, it finds the root's label while it waits. Ranks that agree with the root hear of the mismatch later.

use oxccl_plan::{Collective as Kind, Fingerprint, RankSet};

use super::{Collectives, Stage};
use crate::Collective;
use crate::broadcast_ring::Label;
use crate::kernel::copy;
use crate::work::Progress;

impl Collectives {
    /// How a call starts if it goes through the broadcast ring. Any other broadcast makes its root the broadcast
    /// ring's.
    #[inline(always)]
    pub(super) fn try_broadcast_ring(&mut self, work: &Collective) -> Option<Stage> {
        if work.call.collective != Kind::Broadcast {
            return None;
        }
        let (root, may_go_zero_copy) = (work.call.root, work.plan.zero_copy && work.input.window.is_some());
        match self.broadcast_ring.root == Some(root) {
            true if root != self.stepper.rank => Some(Stage::Reading(root)),
            true if !may_go_zero_copy => Some(Stage::Posting(RankSet(0))),
            _ => {
                self.broadcast_ring.appoint(root);
                None
            }
        }
    }

    #[inline]
    pub(super) unsafe fn post_fragment(&mut self, work: &Collective) -> Progress {
        let (rank, offset) = (self.stepper.rank, self.offset);
        let (label, source) = (Label { call: work.fingerprint, number: self.number }, work.input_for(0, offset));
        // SAFETY: this rank is the root, and the rest of its input is readable.
        let posted = unsafe { self.broadcast_ring.post(label, source, work.plan.segment_bytes - offset) };
        self.stage = Stage::Posting(posted.err().unwrap_or_default());
        let Ok(bytes) = posted else { return Progress::Blocked };
        self.stepper.peers.iter().for_each(|peer| self.stepper.presence(peer).ring(rank));
        // SAFETY: the fragment is inside both buffers.
        unsafe { copy(source, work.output_from(0, offset), bytes, self.store) };
        self.finish_fragment(work, bytes)
    }

    #[inline]
    pub(super) unsafe fn take_fragment(&mut self, work: &Collective) -> Progress {
        match self.broadcast_ring.peek() {
            Some(label) if label.call == work.fingerprint => {}
            None if self.offset > 0 || !self.stepper.is_awaited() => return Progress::Blocked,
            // The root offers its window, or the calls differ.
            _ => {
                // SAFETY: the module's contract; no step has been posted, and nothing taken.
                unsafe { self.rejoin_stepper(work) };
                return Progress::Moved;
            }
        }
        let (target, bytes_left) = (work.output_from(0, self.offset), work.plan.segment_bytes - self.offset);
        // SAFETY: the fragment has arrived, and is of this call.
        let bytes = unsafe { self.broadcast_ring.take(target, bytes_left, self.store) };
        self.stepper.presence(work.call.root).ring(self.stepper.rank);
        self.finish_fragment(work, bytes)
    }

    #[inline(never)]
    unsafe fn rejoin_stepper(&mut self, work: &Collective) {
        self.stage = Stage::Closing;
        // SAFETY: the module's contract.
        unsafe { self.post_first_step(work) };
    }

    #[inline]
    fn finish_fragment(&mut self, work: &Collective, bytes: usize) -> Progress {
        self.offset += bytes;
        if self.offset < work.plan.segment_bytes {
            return Progress::Moved;
        }
        (self.stage, self.broadcast_ring.last_call) = (Stage::Closing, Some(work.fingerprint));
        self.stepper.skip();
        Progress::Done
    }

    /// Notes a mismatch if the step that this rank waits for will never come, since the root has used the broadcast
    /// ring.
    pub fn check_broadcast_ring(&mut self) {
        if self.missed_broadcast().is_some() {
            self.stepper.disagree();
        }
    }

    /// The last broadcast through the ring, if some peers have not finished it, with those peers.
    pub fn unconfirmed(&self) -> Option<(Fingerprint, RankSet)> {
        let laggards = self.broadcast_ring.last_call.map(|call| (call, self.broadcast_ring.laggards()));
        laggards.filter(|(_, peers)| !peers.is_empty())
    }

    /// Each rank's call in a mismatch, where it is known.
    pub fn calls(&self) -> Vec<Option<Fingerprint>> {
        let mut calls = self.stepper.calls();
        if let Some(call) = self.missed_broadcast() {
            let is_root = |peer| call.call().is_some_and(|call| call.root == peer);
            let followers =
                self.stepper.missing().iter().filter(|&peer| is_root(peer) || self.broadcast_ring.is_ahead(peer));
            followers.for_each(|peer| calls[peer] = Some(call));
        }
        calls
    }

    fn missed_broadcast(&self) -> Option<Fingerprint> {
        let label = self.broadcast_ring.peek()?;
        (label.number == self.number && !self.stepper.missing().is_empty()).then_some(label.call)
    }
}
