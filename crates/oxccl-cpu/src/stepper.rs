//! Steps with all peers at once.
//!
//! Between the arrival of one step and the posting of the next, this rank holds one slot for each peer: it reads what
//! the peer left there, and writes over it what the peer is to get. What all peers are to get can go in a shared slot
//! instead, and so be written once.

use oxccl_plan::{Fingerprint, RankSet};

use crate::layout::{Header, Layout, Slot};
use crate::presence::Presence;
use crate::protocol::Turn;

/// The memory that this rank shares with one peer.
#[derive(Clone, Copy)]
struct Shared {
    /// The slot in which the current step arrives.
    held: Slot,
    slots: [Slot; 2],
    shared_slots: [*mut u8; 2],
    presence: *const Presence,
}

pub(crate) struct Stepper {
    pub rank: usize,
    pub peers: RankSet,
    /// By rank; this rank's own entry has no slots.
    by_rank: Box<[Shared]>,
    turn: Turn,
    /// The peers whose current step has not arrived.
    missing: RankSet,
    fingerprint: Fingerprint,
    disagrees: bool,
}

impl Stepper {
    /// # Safety
    /// The layout's memory must be zeroed at first, outlive the stepper, and be used only by the engines of its ranks.
    pub unsafe fn new(layout: &Layout, rank: usize, ranks: usize) -> Self {
        let reach = |peer| {
            let slots = layout.slots(rank, peer);
            Shared {
                held: slots[Turn::default().slot(rank, peer)],
                slots,
                shared_slots: layout.shared_slots(peer),
                presence: layout.presence(peer),
            }
        };
        Self {
            rank,
            peers: RankSet::all(ranks).without(rank),
            by_rank: (0..ranks).map(reach).collect(),
            turn: Turn::default(),
            missing: RankSet::default(),
            fingerprint: Fingerprint::default(),
            disagrees: false,
        }
    }

    pub fn start_at(&mut self, sequence: u64) {
        self.turn = Turn(sequence);
        for (peer, shared) in self.by_rank.iter_mut().enumerate() {
            shared.held = shared.slots[self.turn.slot(self.rank, peer)];
        }
    }

    #[inline]
    pub fn ranks(&self) -> usize {
        self.by_rank.len()
    }

    /// The members of `ranks` other than this one.
    #[inline]
    pub fn peers_in(&self, ranks: RankSet) -> impl Iterator<Item = usize> + use<> {
        ranks.without(self.rank).iter()
    }

    #[inline]
    pub fn header(&self, peer: usize) -> *mut Header {
        self.slot(peer).header
    }

    /// Where the data of the slot held for `peer` lies.
    #[inline]
    pub fn data(&self, peer: usize, inline: bool) -> *mut u8 {
        let slot = self.slot(peer);
        if inline { Header::inline(slot.header) } else { slot.body }
    }

    /// What `peer` has put in its shared slot for the step that was last posted.
    #[inline]
    pub fn shared_slot(&self, peer: usize) -> *const u8 {
        self.by_rank[peer].shared_slots[self.turn.shared_slot()]
    }

    /// Where this rank puts what all peers get in the next step.
    #[inline]
    pub fn next_shared_slot(&self) -> *mut u8 {
        self.by_rank[self.rank].shared_slots[self.turn.next().shared_slot()]
    }

    /// Hands every slot over, once `fill` has had its peer and its inline bytes. The last step must have arrived.
    #[inline(always)]
    pub fn post(&mut self, fingerprint: Fingerprint, argument: u64, fill: impl Fn(usize, *mut u8)) {
        debug_assert!(self.missing.is_empty());
        for peer in self.peers.iter() {
            let header = self.header(peer);
            fill(peer, Header::inline(header));
            // SAFETY: the header is mapped, and this rank holds it until the flag is stored.
            unsafe {
                (*header).fingerprint = fingerprint;
                (*header).argument = argument;
                self.turn.hand_over(&(*header).flag);
            }
        }
        (self.turn, self.missing, self.fingerprint) = (self.turn.next(), self.peers, fingerprint);
        for peer in self.peers.iter() {
            let shared = &mut self.by_rank[peer];
            shared.held = shared.slots[self.turn.slot(self.rank, peer)];
            self.presence(peer).ring(self.rank);
        }
    }

    /// Passes a call that took no step, so that a step posted in its place matches no later one. The slots stay.
    #[inline]
    pub fn skip(&mut self) {
        self.turn = self.turn.next().next();
    }

    /// Whether some peer has posted the step that this rank has yet to post.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        let turn = self.turn.next();
        let header = |peer: usize| self.by_rank[peer].slots[turn.slot(self.rank, peer)].header;
        // SAFETY: the header is mapped, and only its flag is read.
        self.peers.iter().any(|peer| turn.has_arrived(unsafe { &(*header(peer)).flag }))
    }

    /// As [`Self::poll`], after up to `spins` more looks. The loop is tight, since its last turn delays the call.
    #[inline(always)]
    pub fn spin(&mut self, mut spins: u32) -> bool {
        let turn = self.turn;
        for peer in self.missing.iter() {
            // SAFETY: the header is mapped.
            let flag = unsafe { &(*self.header(peer)).flag };
            while !turn.has_arrived(flag) {
                if spins == 0 {
                    return false;
                }
                spins -= 1;
                std::hint::spin_loop();
            }
        }
        self.poll()
    }

    /// Whether the step has arrived from every peer, and is of the same call.
    #[inline]
    pub fn poll(&mut self) -> bool {
        for peer in self.missing.iter() {
            let header = self.header(peer);
            // SAFETY: the header is mapped, and this rank holds it once the flag has arrived.
            unsafe {
                if self.turn.has_arrived(&(*header).flag) {
                    self.missing = self.missing.without(peer);
                    self.disagrees |= (*header).fingerprint != self.fingerprint;
                }
            }
        }
        self.missing.is_empty() && !self.disagrees
    }

    #[inline]
    pub fn missing(&self) -> RankSet {
        self.missing
    }

    /// Whether some peer has arrived with another call. No rank gets past such a step.
    #[inline]
    pub fn disagrees(&self) -> bool {
        self.disagrees
    }

    /// Notes that some peer has made another call, and posted no step for it.
    pub fn disagree(&mut self) {
        self.disagrees = true;
    }

    /// Each rank's call in this step, where it has arrived.
    pub fn calls(&self) -> Vec<Option<Fingerprint>> {
        // SAFETY: this rank holds the slot of a peer that is not missing.
        let arrived = |peer| (!self.missing.contains(peer)).then(|| unsafe { (*self.header(peer)).fingerprint });
        (0..self.ranks()).map(|rank| if rank == self.rank { Some(self.fingerprint) } else { arrived(rank) }).collect()
    }

    /// The presence of any rank, this one included. A lone rank has none.
    #[inline]
    pub fn presence(&self, rank: usize) -> &Presence {
        debug_assert!(!self.peers.is_empty());
        // SAFETY: the memory outlives the stepper, and a presence is made of atomics for which zero is valid.
        unsafe { &*self.by_rank[rank].presence }
    }

    #[inline]
    fn slot(&self, peer: usize) -> &Slot {
        &self.by_rank[peer].held
    }
}
