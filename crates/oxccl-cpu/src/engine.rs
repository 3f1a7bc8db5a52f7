//! One rank's state, and what becomes of its work when peers disagree, leave or fail.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_plan::{Fault, RankSet};

use crate::broadcast_ring::BroadcastRing;
use crate::collective::Collectives;
use crate::driver::{self, Batch};
use crate::layout::Layout;
use crate::presence::{Alarm, Presence};
use crate::stepper::Stepper;
use crate::transfer::Transfers;
use crate::tuning::{SPINS, SPINS_ON_SHARED_CORE};
use crate::watch::{Monitor, Wait, Watch};
use crate::windows::Windows;
use crate::work::Progress;
use crate::{Collective, Transfer};

/// How long a rank that has met a mismatch waits for the remaining ranks' calls, to name them too.
const MISMATCH_GRACE: Duration = Duration::from_millis(200);

/// Runs one rank's calls. After a fault, every later call gives [`Fault::Aborted`].
pub struct Engine {
    collectives: Collectives,
    transfers: Transfers,
    windows: Windows,
    watch: Watch,
    /// How many of the batch's collectives are done.
    finished: usize,
    /// Whether a batch is under way.
    pub(crate) is_busy: bool,
    has_faulted: bool,
    mismatch_since: Option<Instant>,
    /// How often a wait looks at its flags before it gives up the core.
    pub(crate) spins: u32,
    is_crowded: bool,
}

// SAFETY: the pointers are to mappings that belong to no thread, and are used only through `&mut self`.
unsafe impl Send for Engine {}

impl Engine {
    /// The size of the memory that `ranks` engines share. Parts that no call needs are never touched.
    pub fn shared_bytes(ranks: usize) -> usize {
        Layout::new(std::ptr::null_mut(), ranks).bytes()
    }

    /// The engine of `rank`. `crowded` says that there are more ranks than cores, so that spinning only delays a peer.
    ///
    /// # Safety
    /// `shared` must be this rank's page-aligned mapping of [`Self::shared_bytes`] that were zero before any rank used
    /// them. It must outlive the engine, and be used by one engine for each rank and by nothing else.
    pub unsafe fn new(shared: *mut u8, rank: usize, ranks: usize, crowded: bool, monitor: Arc<dyn Monitor>) -> Self {
        let layout = Layout::new(shared, ranks);
        // SAFETY: passed on from the caller.
        let (stepper, broadcast_ring, transfers) = unsafe {
            (
                Stepper::new(&layout, rank, ranks),
                BroadcastRing::new(&layout, rank, ranks),
                Transfers::new(&layout, rank, ranks),
            )
        };
        Self {
            collectives: Collectives::new(stepper, broadcast_ring),
            transfers,
            windows: Windows::default(),
            watch: Watch::new(monitor),
            finished: 0,
            is_busy: false,
            has_faulted: false,
            mismatch_since: None,
            spins: if crowded { SPINS_ON_SHARED_CORE } else { SPINS },
            is_crowded: crowded,
        }
    }

    /// Lets tests cross the wrap of the sequence numbers. All ranks must call it alike, before any other call.
    #[doc(hidden)]
    pub fn start_sequences_at(&mut self, value: u64) {
        self.collectives.start_at(value);
        self.transfers.start_at(value);
    }

    /// Adds a window, given each rank's region as it is mapped here. All ranks add it, in the same slot below 4096,
    /// where it replaces any earlier one.
    pub fn add_window(&mut self, slot: usize, bases: Vec<*mut u8>) {
        self.windows.add(slot, bases);
    }

    /// Runs one collective to its end. `meanwhile` is called while its first step travels, when time costs nothing.
    ///
    /// # Safety
    /// The plan must be the one that every rank makes for the call. Each buffer must be valid for it, lie in the window
    /// that it names, and be left alone meanwhile; every window that a peer may name must be mapped. After a fault in a
    /// zero-copy call, peers may use the buffers until they notice.
    #[inline(always)]
    pub unsafe fn run(&mut self, work: &Collective, meanwhile: impl FnOnce()) -> Result<(), Fault> {
        if self.has_faulted {
            return Err(Fault::Aborted);
        }
        // SAFETY: passed on from the caller.
        unsafe {
            self.collectives.start(work);
            meanwhile();
            let has_arrived = self.collectives.stepper.spin(self.spins);
            if has_arrived && self.collectives.take_step(work, &self.windows) == Progress::Done {
                return Ok(());
            }
            self.run_on(work)
        }
    }

    /// Finishes a collective that has more than one step, or a slow peer.
    #[inline(never)]
    unsafe fn run_on(&mut self, work: &Collective) -> Result<(), Fault> {
        (self.finished, self.is_busy) = (0, true);
        let mut batch =
            Batch { engine: self, collectives: std::slice::from_ref(work), transfers: &[], outcome: Ok(()) };
        // SAFETY: the collective has been started, with valid buffers.
        unsafe { driver::drive(std::slice::from_mut(&mut batch), &mut |_, _| {}) };
        batch.outcome
    }

    /// Starts a batch, whose buffers must be valid until it is done or has faulted.
    #[inline]
    pub(crate) unsafe fn start(&mut self, collectives: &[Collective], transfers: &[Transfer]) -> Result<(), Fault> {
        if self.has_faulted {
            return Err(Fault::Aborted);
        }
        (self.finished, self.is_busy) = (0, true);
        // SAFETY: passed on from the caller.
        unsafe {
            if let Some(first) = collectives.first() {
                self.collectives.start(first);
            }
            self.transfers.start(transfers);
        }
        Ok(())
    }

    /// Does a bounded amount of the batch that was started, without waiting.
    #[inline]
    pub(crate) unsafe fn poll(
        &mut self,
        collectives: &[Collective],
        transfers: &[Transfer],
    ) -> Result<Progress, Fault> {
        // SAFETY: passed on from the caller.
        let progress = unsafe { self.advance(collectives, transfers) }?;
        if progress != Progress::Blocked {
            self.watch.resume();
        }
        if progress == Progress::Done {
            self.is_busy = false;
        } else if self.watch.has_bad_news() || self.collectives.stepper.disagrees() {
            self.diagnose(progress, collectives, transfers)?;
        }
        Ok(progress)
    }

    #[inline]
    unsafe fn advance(&mut self, collectives: &[Collective], transfers: &[Transfer]) -> Result<Progress, Fault> {
        let mut moved = false;
        // SAFETY: these are the lists that were started.
        unsafe {
            if let Some(work) = collectives.get(self.finished) {
                let progress = self.collectives.advance(work, &self.windows);
                moved = progress != Progress::Blocked;
                if progress == Progress::Done {
                    self.finished += 1;
                    if let Some(next) = collectives.get(self.finished) {
                        self.collectives.start(next);
                    }
                }
            }
            if !self.transfers.awaited().is_empty() {
                moved |= self.transfers.advance(transfers, collectives, &self.collectives.stepper, &self.windows)?;
            }
        }
        Ok(match moved {
            _ if self.finished == collectives.len() && self.transfers.awaited().is_empty() => Progress::Done,
            true => Progress::Moved,
            false => Progress::Blocked,
        })
    }

    /// Decides whether an unfinished batch must stop. A mismatch comes first, since it explains the other signs.
    #[cold]
    fn diagnose(
        &mut self,
        progress: Progress,
        collectives: &[Collective],
        transfers: &[Transfer],
    ) -> Result<(), Fault> {
        // A receiver may have posted its step since the monitor said that the root has left.
        self.collectives.check_broadcast_ring();
        if self.collectives.stepper.disagrees() {
            let calls = self.collectives.calls();
            let is_expected = |rank: usize| calls[rank].is_none() && !self.watch.left.contains(rank);
            let may_yet_arrive = (0..calls.len()).any(is_expected) && !self.watch.has_failed;
            if may_yet_arrive && self.mismatch_since.get_or_insert_with(Instant::now).elapsed() < MISMATCH_GRACE {
                return Ok(());
            }
            return Err(Fault::Mismatch { number: self.collectives.number, calls });
        }
        if self.watch.has_failed {
            return Err(Fault::Aborted);
        }
        match RankSet(self.awaited().0 & self.watch.left.0).iter().next() {
            Some(peer) if progress == Progress::Blocked => {
                Err(Fault::PeerLeft { peer, call: self.wait_for(peer, collectives, transfers).call })
            }
            _ => Ok(()),
        }
    }

    /// Ends the batch, and the engine's use.
    #[cold]
    pub(crate) fn give_up(&mut self) {
        (self.is_busy, self.has_faulted) = (false, true);
        self.watch.resume();
        if let Some(presence) = self.presence() {
            presence.withdraw();
        }
    }

    /// Ranks can come to share a core even where there are enough, and a spin then only keeps the peer from running.
    pub(crate) fn note_core(&mut self, core: usize) {
        let Some(presence) = self.presence().filter(|_| !self.is_crowded) else { return };
        presence.show_core(core);
        let is_shared = self.awaited().iter().any(|peer| self.collectives.stepper.presence(peer).was_on_core(core));
        self.spins = if is_shared { SPINS_ON_SHARED_CORE } else { SPINS };
    }

    pub(crate) fn consult_monitor(&mut self) {
        self.watch.consult(self.awaited());
        // In this order, a root that has posted and left is not taken for one that never called.
        self.collectives.check_broadcast_ring();
    }

    pub(crate) fn announce_wait(&mut self, collectives: &[Collective], transfers: &[Transfer]) {
        if let Some(peer) = self.collectives.awaited().iter().chain(self.transfers.awaited().iter()).next() {
            self.watch.announce(self.wait_for(peer, collectives, transfers));
        }
    }

    /// Whose signal is worth waking for. A step needs every peer, so any one of the missing will do.
    pub(crate) fn alarm(&self) -> Alarm {
        match self.collectives.awaited().iter().last() {
            Some(peer) if self.transfers.awaited().is_empty() => Alarm::peer(peer),
            _ => Alarm::ANY_PEER,
        }
    }

    /// This rank's presence, if it has peers to show it to.
    pub(crate) fn presence(&self) -> Option<&Presence> {
        let stepper = &self.collectives.stepper;
        (!stepper.peers.is_empty()).then(|| stepper.presence(stepper.rank))
    }

    fn awaited(&self) -> RankSet {
        RankSet(self.collectives.awaited().0 | self.transfers.awaited().0)
    }

    /// The call that waits for an awaited peer.
    fn wait_for(&self, peer: usize, collectives: &[Collective], transfers: &[Transfer]) -> Wait {
        let missing = self.collectives.awaited();
        if missing.contains(peer) {
            return Wait {
                number: self.collectives.number,
                call: collectives[self.finished].call.fingerprint(),
                missing,
            };
        }
        let (number, transfer) = self.transfers.current(peer, transfers);
        Wait { number, call: transfer.call.fingerprint(), missing: self.transfers.awaited() }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_plan::{Call, Collective as Kind, DataType, Fingerprint};

    use super::*;
    use crate::Buffer;

    struct Healthy;

    impl Monitor for Healthy {
        fn has_failed(&self) -> bool {
            false
        }

        fn has_left(&self, _: usize) -> bool {
            false
        }

        fn waiting(&self, _: u64, _: Fingerprint, _: RankSet) {}

        fn resumed(&self) {}
    }

    #[derive(Clone)]
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);

    #[test]
    fn a_rank_spins_only_while_the_peer_it_awaits_is_on_another_core() {
        let mut memory = vec![Page([0; 4096]); Engine::shared_bytes(2) / size_of::<Page>()];
        let shared = memory.as_mut_ptr().cast();
        // SAFETY: the memory is fresh and outlives the engines.
        let [mut waiter, mut peer] =
            [0, 1].map(|rank| unsafe { Engine::new(shared, rank, 2, false, Arc::new(Healthy)) });
        let call = Call { root: 1, ..Call::new(Kind::Recv, 0, DataType::U8) };
        let receive = Transfer { call, buffer: Buffer { address: std::ptr::null_mut(), window: None } };
        // SAFETY: the buffer is empty.
        unsafe { waiter.start(&[], &[receive]) }.unwrap();
        for (core, spins) in [(1, SPINS), (0, SPINS_ON_SHARED_CORE), (5, SPINS)] {
            peer.note_core(core);
            waiter.note_core(0);
            assert_eq!(waiter.spins, spins);
        }
    }
}
