//! One rank's state for one kind of memory, and what becomes of its work when peers disagree, leave or fail.

use std::sync::Arc;

use oxccl_bootstrap::ControlPlane;
use oxccl_bootstrap::wire::{Tag, WireError};
use oxccl_os::SharedMemory;
use oxccl_plan::cluster::Planner;
use oxccl_plan::{Call, Collective, DataType, Fingerprint, MAX_COUNT};

use crate::collectives::Collectives;
use crate::runner::{Halt, Means};
use crate::transfers::Transfers;
use crate::{Job, strands};

/// How many collectives' fingerprints are kept, to explain a message that an earlier one left behind.
const RECENT_CALLS: usize = 64;

/// Why a job stopped before its end. Ranks are numbered among all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Fault {
    /// A peer's collective of this number is another one.
    Mismatch { number: u64, own: Fingerprint, peer: usize, theirs: Fingerprint },
    /// A peer has sent data for a collective that this rank is not in, so one of the calls before differed.
    Astray { peer: usize, number: u64, theirs: Fingerprint },
    /// A send and its receive differ in size.
    TransferMismatch { number: u64, sender: usize, sent: Fingerprint, expected: Fingerprint },
    /// A rank that the call needs is no longer there.
    Departure { peer: usize, call: Fingerprint },
    /// A wire has failed, or with no peer the engine itself.
    Broken { peer: Option<usize>, cause: String },
}

/// The communicator's view of its own health. Ranks are numbered among all.
pub trait Monitor: Send + Sync {
    /// Whether the communicator has failed or been aborted.
    fn has_failed(&self) -> bool;
    /// Whether a rank has left for good. All that it lent, and every wire that it opened, must be there by then.
    fn has_left(&self, rank: usize) -> bool;
    /// This rank is about to sleep until `peer` acts. `number` counts collectives, or the messages of one pair.
    fn waiting(&self, number: u64, call: Fingerprint, peer: usize);
    /// The wait that was announced is over.
    fn resumed(&self);
    /// Fails the communicator.
    fn publish(&self, fault: Fault);
}

/// A call that waits for a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Wait {
    number: u64,
    call: Fingerprint,
    peer: usize,
}

/// What came of one attempt to advance a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Blocked,
    Moved,
    Done,
    /// The communicator has the cause.
    Failed,
}

/// Runs one rank's jobs, one at a time.
pub struct Engine {
    pub(crate) means: Means,
    collectives: Collectives,
    transfers: Transfers,
    control_plane: Arc<ControlPlane>,
    pub(crate) monitor: Arc<dyn Monitor>,
    /// How many of the job's collectives have started.
    started: usize,
    recent: [Fingerprint; RECENT_CALLS],
    announced: Option<Wait>,
    /// The awaited peers that had left before the last poll.
    gone: Vec<usize>,
    has_failed: bool,
    /// Dropped after the wires that use it.
    pub(crate) memory: Option<SharedMemory>,
}

impl Engine {
    pub(crate) fn new(
        means: Means,
        planner: Arc<Planner>,
        control_plane: Arc<ControlPlane>,
        monitor: Arc<dyn Monitor>,
    ) -> Self {
        Self {
            means,
            collectives: Collectives::new(planner),
            transfers: Transfers::new(control_plane.size()),
            control_plane,
            monitor,
            started: 0,
            recent: [Fingerprint::default(); RECENT_CALLS],
            announced: None,
            gone: Vec::new(),
            has_failed: false,
            memory: None,
        }
    }

    /// # Safety
    /// The job's buffers must be valid, and left alone, until [`Self::poll`] says that it is done or has failed.
    pub(crate) unsafe fn start(&mut self, job: &Job) {
        self.started = 0;
        if !self.has_failed {
            // SAFETY: passed on from the caller.
            unsafe { self.transfers.start(&job.transfers, &mut self.means) };
        }
    }

    /// Does a bounded amount of the job that was started, without waiting.
    pub(crate) unsafe fn poll(&mut self, job: &Job) -> Progress {
        // SAFETY: passed on from the caller.
        let progress = match (!self.has_failed).then(|| unsafe { self.advance(job) }) {
            Some(Ok(Progress::Done)) => Progress::Done,
            Some(Ok(progress)) if !self.monitor.has_failed() => progress,
            outcome => self.give_up(outcome.and_then(Result::err)),
        };
        if progress != Progress::Blocked && self.announced.take().is_some() {
            self.monitor.resumed();
        }
        progress
    }

    unsafe fn advance(&mut self, job: &Job) -> Result<Progress, Fault> {
        self.means.moved = false;
        // Runners start messages, the wires move them, and runners take up what has come.
        for is_first_pass in [true, false] {
            // SAFETY: passed on from the caller.
            if unsafe { self.advance_collectives(job) & self.transfers.advance(&mut self.means) } {
                return Ok(Progress::Done);
            }
            let polled = if is_first_pass { self.means.wires.poll() } else { Ok(false) };
            match polled {
                Ok(true) => self.means.moved = true,
                Ok(false) => break,
                Err((peer, strand, error)) => return Err(self.explain(peer, strand, error)),
            }
        }
        if self.means.moved {
            return Ok(Progress::Moved);
        }
        self.halts().try_for_each(|(halt, wait, strand)| match halt {
            Halt::Unexpected(peer, tag) => Err(self.mismatch(peer, strand, tag)),
            Halt::Peer(peer) if self.gone.contains(&peer) => Err(Fault::Departure { peer, call: wait.call }),
            _ => Ok(()),
        })?;
        Ok(Progress::Blocked)
    }

    unsafe fn advance_collectives(&mut self, job: &Job) -> bool {
        // SAFETY: passed on from the caller.
        while unsafe { self.collectives.advance(&mut self.means) } {
            let Some(next) = job.collectives.get(self.started) else { return true };
            // Calls on the copy engines count too.
            self.collectives.number = self.control_plane.latest_collective(self.means.worker.is_gpu());
            self.collectives.start(next, &self.means);
            let (number, call) = (self.collectives.number, next.fingerprint);
            self.control_plane.record_collective(self.means.worker.is_gpu(), number, call.0);
            (self.recent[number as usize % RECENT_CALLS], self.started) = (call, self.started + 1);
        }
        false
    }

    #[cold]
    fn give_up(&mut self, fault: Option<Fault>) -> Progress {
        // Peers hear of the cause before their wires close.
        fault.into_iter().for_each(|fault| self.monitor.publish(fault));
        self.has_failed = true;
        self.means.wires.close();
        Progress::Failed
    }

    /// Why each runner has stopped, with its call and its strand.
    fn halts(&self) -> impl Iterator<Item = (Halt, Wait, usize)> {
        let (number, call) = (self.collectives.number, self.collectives.call().unwrap_or_default());
        let collectives = self
            .collectives
            .runners()
            .filter_map(move |runner| Some((runner.halt?, call, number, runner.frame()?.strand)));
        let transfers =
            self.transfers.halts().map(|(halt, call, number, strand)| (halt, call.fingerprint(), number, strand));
        collectives.chain(transfers).map(|(halt, call, number, strand)| {
            let peer = match halt {
                Halt::Work => self.means.rank,
                Halt::Wire(peer) | Halt::Peer(peer) | Halt::Unexpected(peer, _) => peer,
            };
            (halt, Wait { number, call, peer }, strand)
        })
    }

    fn explain(&self, peer: usize, strand: usize, error: WireError) -> Fault {
        match error {
            WireError::Unexpected { tag, .. } => self.mismatch(peer, strand, tag),
            WireError::Broken(error) => Fault::Broken { peer: Some(peer), cause: error.to_string() },
            WireError::Closed => {
                let mut transfers = self.transfers.halts().filter(|halt| halt.1.root == peer && halt.3 == strand);
                let call = transfers.next().map(|halt| halt.1.fingerprint()).or(self.collectives.call());
                Fault::Departure { peer, call: call.unwrap_or_default() }
            }
        }
    }

    fn mismatch(&self, peer: usize, strand: usize, [number, word]: Tag) -> Fault {
        if strands::is_for_transfers(strand) {
            let receives =
                self.transfers.halts().filter(|halt| halt.1.root == peer && halt.1.collective == Collective::Recv);
            let (_, expected, own_number, _) =
                receives.min_by_key(|halt| halt.2.abs_diff(number)).expect("a receive met it");
            // Only the size of a send travels, since the two ends may differ in type.
            let (bytes, size) = (word as usize, expected.data_type.size());
            let (count, data_type) =
                if bytes % size == 0 { (bytes / size, expected.data_type) } else { (bytes, DataType::U8) };
            let sent = Call { root: self.means.rank, ..Call::new(Collective::Send, count.min(MAX_COUNT), data_type) };
            let (sent, expected) = (sent.fingerprint(), expected.fingerprint());
            return Fault::TransferMismatch { number: own_number, sender: peer, sent, expected };
        }
        let (theirs, own) = (Fingerprint(word), self.recent[number as usize % RECENT_CALLS]);
        match self.collectives.number.checked_sub(number) {
            Some(age) if age < RECENT_CALLS as u64 && own != theirs => Fault::Mismatch { number, own, peer, theirs },
            _ => Fault::Astray { peer, number, theirs },
        }
    }

    /// Looks for awaited peers that have left. The next poll decides, since their last word may have just come.
    pub(crate) fn note_departures(&mut self) {
        let has_left = |(halt, ..): (Halt, Wait, usize)| match halt {
            Halt::Peer(peer) if self.monitor.has_left(peer) => Some(peer),
            _ => None,
        };
        self.gone = self.halts().filter_map(has_left).collect();
    }

    /// Tells of the wait, and says whether only wires can end it, so that it can be slept through.
    pub(crate) fn announce_wait(&mut self) -> bool {
        let wait = self.halts().find(|(halt, ..)| *halt != Halt::Work).map(|(_, wait, _)| wait);
        if let Some(wait) = wait.filter(|_| self.announced != wait) {
            self.announced = Some(wait);
            self.monitor.waiting(wait.number, wait.call, wait.peer);
        }
        self.halts().all(|(halt, ..)| matches!(halt, Halt::Wire(_)))
    }
}
