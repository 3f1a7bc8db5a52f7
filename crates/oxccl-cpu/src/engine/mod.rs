//! One rank's state, and what becomes of its work when peers disagree, leave or fail.

pub mod driver;

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_plan::{Fault, Fingerprint, RankSet};
use oxccl_proxy::Port;

use self::driver::Batch;
use crate::broadcast_ring::BroadcastRing;
use crate::collective::Collectives;
use crate::executor::{Executor, Group, Net};
use crate::layout::Layout;
use crate::presence::{Alarm, Presence};
use crate::stepper::Stepper;
use crate::transfer::Transfers;
use crate::tuning::{SPINS, SPINS_ON_SHARED_CORE};
use crate::watch::{Monitor, Need, Wait, Watch};
use crate::windows::Windows;
use crate::work::Progress;
use crate::{Collective, Transfer};

const PAGE: usize = 4096;

/// How long a rank that has met a mismatch waits for the remaining ranks' calls, to name them too.
const MISMATCH_GRACE: Duration = Duration::from_millis(200);

/// One rank's share of a group.
#[derive(Clone, Copy, Default)]
pub struct Work<'a> {
    /// These run in order, by hand-written code. On several hosts there are none.
    pub collectives: &'a [Collective],
    /// The executor runs these after those, in order. On a single host there is at most one, and the last collective
    /// must have compared its fingerprint.
    pub groups: &'a [Group],
    /// These run beside the collectives and one another, in order for each peer and direction. Their peers are on this
    /// host, and numbered there. Sends to the rank itself pair with its receives from itself.
    pub transfers: &'a [Transfer],
    /// The same with peers on other hosts, which are numbered among all.
    pub remote: &'a [Transfer],
}

/// Runs one rank's calls. After a fault, every later call gives [`Fault::Aborted`].
pub struct Engine {
    collectives: Collectives,
    transfers: Transfers,
    executor: Executor,
    windows: Windows,
    watch: Watch,
    /// How many of the batch's collectives, and then of its groups, are done.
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
    pub fn shared_bytes(ranks: usize, spans_hosts: bool) -> usize {
        Layout::new(std::ptr::null_mut(), ranks).bytes().next_multiple_of(PAGE)
            + Executor::shared_bytes(ranks, spans_hosts)
    }

    /// The engine of `rank`. `crowded` says that there are more ranks than cores, so that spinning only delays a peer.
    /// On several hosts it has a net buffer, which comes with the number of all ranks.
    ///
    /// # Safety
    /// `shared` must be this rank's page-aligned mapping of [`Self::shared_bytes`] that were zero before any rank used
    /// them. It must outlive the engine, and be used by one engine for each rank and by nothing else. So must
    /// the net buffer.
    pub unsafe fn new(
        shared: *mut u8,
        [rank, ranks]: [usize; 2],
        net: Option<(Net, usize)>,
        crowded: bool,
        monitor: Arc<dyn Monitor>,
    ) -> Self {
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
            // SAFETY: passed on from the caller.
            executor: unsafe {
                Executor::new(shared.wrapping_add(layout.bytes().next_multiple_of(PAGE)), rank, ranks, net)
            },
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

    /// Whether a call has ended without its result.
    pub fn has_faulted(&self) -> bool {
        self.has_faulted
    }

    /// Whether `peer` has begun to send a message that no receive has taken. It is numbered on this host, or among all
    /// if it is remote.
    pub fn has_message(&self, peer: usize, is_remote: bool) -> bool {
        if is_remote { self.executor.has_message(peer) } else { self.transfers.has_message(peer) }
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
        let work = Work { collectives: std::slice::from_ref(work), ..Work::default() };
        let mut batch = Batch { engine: self, work, port: None, outcome: Ok(()) };
        // SAFETY: the collective has been started, with valid buffers.
        unsafe { driver::drive(std::slice::from_mut(&mut batch), &mut |_, _| {}) };
        batch.outcome
    }

    /// Starts a batch, whose buffers must be valid until it is done or has faulted.
    #[inline]
    pub(crate) unsafe fn start(&mut self, work: &Work<'_>) -> Result<(), Fault> {
        if self.has_faulted {
            return Err(Fault::Aborted);
        }
        (self.finished, self.is_busy) = (0, true);
        // SAFETY: passed on from the caller.
        unsafe {
            self.start_next(work);
            self.transfers.start(work.transfers);
        }
        if !work.remote.is_empty() {
            self.executor.start_transfers(work.remote);
            work.remote.iter().for_each(|it| self.watch.monitor.starts_transfer_across(it.peer(), it.is_send()));
        }
        Ok(())
    }

    #[inline]
    unsafe fn start_next(&mut self, work: &Work<'_>) {
        if let Some(next) = work.collectives.get(self.finished) {
            // SAFETY: passed on from the caller.
            unsafe { self.collectives.start(next) };
        } else if let Some(group) = self.group(work) {
            if group.compiled.layout.hosts() > 1 {
                self.collectives.number += 1;
                self.watch.monitor.starts_across(self.collectives.number, group.fingerprint);
            }
            self.executor.start_group(group, self.collectives.number);
        }
    }

    /// The group that the executor is running.
    #[inline]
    fn group<'a>(&self, work: &Work<'a>) -> Option<&'a Group> {
        work.groups.get(self.finished.checked_sub(work.collectives.len())?)
    }

    /// Does a bounded amount of the batch that was started, without waiting.
    #[inline]
    pub(crate) unsafe fn poll(&mut self, work: &Work<'_>, port: Option<&mut Port<'_>>) -> Result<Progress, Fault> {
        // SAFETY: passed on from the caller.
        let progress = unsafe { self.advance(work, port) }?;
        if progress != Progress::Blocked {
            self.watch.resume();
        }
        if progress == Progress::Done {
            self.is_busy = false;
            if !work.remote.is_empty() {
                self.show_credits(work);
            }
        } else if self.watch.has_bad_news() || self.collectives.stepper.disagrees() {
            self.diagnose(progress, work)?;
        }
        Ok(progress)
    }

    #[inline]
    unsafe fn advance(&mut self, work: &Work<'_>, port: Option<&mut Port<'_>>) -> Result<Progress, Fault> {
        let Work { collectives, transfers, .. } = *work;
        let mut moved = false;
        // SAFETY: these are the lists that were started.
        unsafe {
            if let Some(current) = collectives.get(self.finished) {
                let progress = self.collectives.advance(current, &self.windows);
                moved = progress != Progress::Blocked;
                if progress == Progress::Done {
                    self.finished += 1;
                    self.start_next(work);
                }
            }
            if !self.transfers.awaited().is_empty() {
                moved |= self.transfers.advance(transfers, collectives, &self.collectives.stepper, &self.windows)?;
            }
            if self.executor.is_busy() {
                let group = self.group(work);
                moved |= self.executor.advance(group, work.remote, port, (&self.collectives.stepper, &self.windows))?;
                if let Some(group) = group.filter(|_| !self.executor.runs_group()) {
                    // So far it has counted as its first call.
                    self.collectives.number += group.calls.len() as u64 - 1;
                    self.finished += 1;
                    self.start_next(work);
                }
            }
        }
        Ok(match moved {
            _ if self.finished >= collectives.len()
                && self.transfers.awaited().is_empty()
                && !self.executor.is_busy() =>
            {
                Progress::Done
            }
            true => Progress::Moved,
            false => Progress::Blocked,
        })
    }

    /// Decides whether an unfinished batch must stop. A mismatch comes first, since it explains the other signs.
    #[cold]
    fn diagnose(&mut self, progress: Progress, work: &Work<'_>) -> Result<(), Fault> {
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
        let ended = self.watch.ended.take().filter(|_| progress == Progress::Blocked);
        if let Some(wait) =
            self.executor.remote_waits(self.group(work), work.remote).find(|wait| Some(wait.peer) == ended)
        {
            return Err(Fault::RemotePeerLeft { peer: wait.peer, call: wait.call });
        }
        match RankSet(self.awaited().0 & self.watch.left.0).iter().next() {
            Some(peer) if progress == Progress::Blocked => {
                Err(Fault::PeerLeft { peer, call: self.wait_for(peer, work).call })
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

    pub(crate) fn consult_monitor(&mut self, work: &Work<'_>, port: Option<&Port<'_>>) {
        let mut peers = self.executor.remote_waits(self.group(work), work.remote).map(|wait| wait.peer);
        self.watch.ended = port.and_then(|port| peers.find(|&peer| port.has_ended(peer)));
        self.watch.consult(self.awaited());
        // In this order, a root that has posted and left is not taken for one that never called.
        self.collectives.check_broadcast_ring();
    }

    /// Names a collective ahead of a transfer, and a rank of this host ahead of one on another.
    pub(crate) fn announce_wait(&mut self, work: &Work<'_>) {
        let remote = self.executor.remote_waits(self.group(work), work.remote).next();
        let transfer = self.transfers.awaited().iter().next().filter(|_| remote.is_none_or(|it| it.message.is_some()));
        if let Some(peer) = self.missing_from_collective().iter().next().or(transfer) {
            self.watch.announce(self.wait_for(peer, work));
        } else if let Some(wait) = remote {
            let number = wait.message.unwrap_or(self.collectives.number);
            self.watch.announce(Wait { number, call: wait.call, missing: RankSet::default(), remote: Some(wait.peer) });
        }
        if self.watch.has_announced() {
            self.show_credits(work);
            self.watch.monitor.still_waiting(&mut self.needs(work));
        }
    }

    #[inline(never)]
    fn show_credits(&self, work: &Work<'_>) {
        let credits = self.executor.credits(work.remote);
        credits.for_each(|(peer, is_send, credit)| self.watch.monitor.shows_credit(peer, is_send, credit));
    }

    fn needs<'a>(&'a self, work: &'a Work<'a>) -> impl Iterator<Item = Need> {
        let local = |number, call, peer| Need { number, call, peer, is_remote: false };
        let of_collective = self.missing_from_collective().iter().map(move |peer| {
            let wait = self.wait_for(peer, work);
            local(wait.number, wait.call, peer)
        });
        let of_transfers = self
            .transfers
            .current(work.transfers)
            .map(move |(number, it)| local(number, it.call.fingerprint(), it.peer()));
        let remote = self.executor.remote_waits(self.group(work), work.remote).map(|wait| Need {
            number: wait.message.unwrap_or(self.collectives.number),
            call: wait.call,
            peer: wait.peer,
            is_remote: true,
        });
        of_collective.chain(of_transfers).chain(remote)
    }

    /// The number of a broadcast that this rank has finished ahead of some peers, the call, and those peers. They may
    /// yet turn out to have made another call.
    pub fn unconfirmed(&self) -> Option<(u64, Fingerprint, RankSet)> {
        self.collectives.unconfirmed().map(|(call, peers)| (self.collectives.number, call, peers))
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

    fn missing_from_collective(&self) -> RankSet {
        RankSet(self.collectives.awaited().0 | self.executor.awaited().0)
    }

    /// The ranks of this host that it waits for.
    pub(crate) fn awaited(&self) -> RankSet {
        RankSet(self.missing_from_collective().0 | self.transfers.awaited().0)
    }

    /// The call that waits for an awaited peer.
    fn wait_for(&self, peer: usize, work: &Work<'_>) -> Wait {
        let missing = self.missing_from_collective();
        if missing.contains(peer) {
            let call = work
                .collectives
                .get(self.finished)
                .map(|it| it.fingerprint)
                .or(self.group(work).map(|it| it.fingerprint));
            return Wait { number: self.collectives.number, call: call.unwrap_or_default(), missing, remote: None };
        }
        let (number, transfer) =
            self.transfers.current(work.transfers).find(|(_, it)| it.peer() == peer).expect("the peer is awaited");
        Wait { number, call: transfer.call.fingerprint(), missing: self.transfers.awaited(), remote: None }
    }
}

#[cfg(test)]
mod tests {
    use oxccl_plan::{Call, Collective as Kind, DataType};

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
        let mut memory = vec![Page([0; 4096]); Engine::shared_bytes(2, false) / size_of::<Page>()];
        let shared = memory.as_mut_ptr().cast();
        // SAFETY: the memory is fresh and outlives the engines.
        let [mut waiter, mut peer] =
            [0, 1].map(|rank| unsafe { Engine::new(shared, [rank, 2], None, false, Arc::new(Healthy)) });
        let call = Call { root: 1, ..Call::new(Kind::Recv, 0, DataType::U8) };
        let receive = Transfer { call, buffer: Buffer { address: std::ptr::null_mut(), window: None } };
        // SAFETY: the buffer is empty.
        unsafe { waiter.start(&Work { transfers: &[receive], ..Work::default() }) }.unwrap();
        for (core, spins) in [(1, SPINS), (0, SPINS_ON_SHARED_CORE), (5, SPINS)] {
            peer.note_core(core);
            waiter.note_core(0);
            assert_eq!(waiter.spins, spins);
        }
    }
}
