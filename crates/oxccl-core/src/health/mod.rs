//! Whether a communicator still works, and why not.

pub mod deaths;
pub mod explain;
pub mod interrupt;
pub mod notes;
pub mod survey;
pub mod waits;
pub mod watchdog;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{ControlBlock, ControlPlane, Failure, FailureKind, LocalComm, Wait};
use oxccl_gpu::DeviceStatus;
use oxccl_plan::{Call, Collective, Fault, Fingerprint, RankSet};
use parking_lot::Mutex;

use crate::config::log::logged;
use crate::health::explain::{Name, RankTable, calls_of, in_job};
use crate::health::notes::Note;
use crate::health::waits::{Need, Waiter, Waits};
use crate::health::watchdog::Watches;
use crate::{Error, Result};

/// Kernels learn of a peer's failure sooner than its host thread can publish the cause.
pub const WAIT_FOR_CAUSE: Duration = Duration::from_millis(500);
/// How long the ranks on all hosts have to say which call they made, once two are known to differ.
const WAIT_FOR_CALLS: Duration = Duration::from_millis(150);
/// How long an exit waits for a peer to take the data of broadcasts that have ended.
const WAIT_FOR_PUTS: Duration = Duration::from_secs(5);

/// Past this many groups, the calls of all are forgotten.
const MOST_GROUPS: usize = 512;

/// Why a rank's observer is told to catch up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Tick,
    /// The process exits while the rank is a member.
    Exit,
}

type CatchUp = Box<dyn Fn(&Health, Occasion) + Send + Sync>;

/// Is given the rank that waits to make a pair with this one.
pub type OnInvitation = Box<dyn Fn(usize) + Send>;

/// Shared by a rank's calls, its watchdog, and whoever aborts it.
pub struct Health {
    pub rank_table: RankTable,
    pub control_block: Arc<ControlBlock>,
    /// This rank's number on the control block.
    pub local_rank: usize,
    pub control_plane: Option<Arc<ControlPlane>>,
    /// The ranks whose GPUs this one's maps, if they are on several hosts.
    pub rack: OnceLock<Vec<usize>>,
    pub device_status: OnceLock<Arc<DeviceStatus>>,
    /// For kernels' waits for other hosts.
    pub port: OnceLock<oxccl_proxy::Handle>,
    pub watches: Watches,
    /// Set if its calls are observed.
    pub catch_up: OnceLock<CatchUp>,
    pub on_invitation: Mutex<Option<OnInvitation>>,
    pub waits: Arc<Waits>,
    /// A timeout that the watchdog is yet to take over.
    pub new_timeout: Mutex<Option<Duration>>,
    /// The thread that has made this rank.
    pub maker: std::thread::ThreadId,
    /// The number of the last kernel across hosts that the control plane has been told of.
    last_started: Mutex<u64>,
    /// The calls of recent groups, for a mismatch to show.
    groups: Mutex<HashMap<Fingerprint, Arc<[Call]>>>,
    /// Set once it has had kernels that were built with NVIDIA's headers, which give up a wait without saying so.
    pub loses_calls_unseen: AtomicBool,
    is_closed: AtomicBool,
    is_acknowledged: AtomicBool,
    logged_lost_call: Once,
}

impl Health {
    pub fn new(name: String, comm: &LocalComm, control_plane: Option<Arc<ControlPlane>>) -> Self {
        let local: Vec<_> = (0..comm.size()).map(|rank| comm.world_rank(rank)).collect();
        let members = control_plane.as_ref().map_or(comm.members(), |plane| plane.members()).to_vec();
        let waits = Arc::new(Waits::new(members.len()));
        let of_steps = waits.clone();
        comm.control_block().on_step_wait.get_or_init(|| {
            Box::new(move |label, number, awaited| {
                of_steps.show(
                    Waiter::Thread,
                    label,
                    awaited.iter().map(|&peer| Need { peer, number, ..Need::default() }).collect(),
                )
            })
        });
        Self {
            waits,
            maker: std::thread::current().id(),
            rank_table: RankTable {
                name: Name(name.into()),
                rank: local[comm.rank()],
                members,
                local,
                labels: Some(comm.control_block().clone()),
            },
            control_block: comm.control_block().clone(),
            local_rank: comm.rank(),
            control_plane,
            rack: OnceLock::new(),
            device_status: OnceLock::new(),
            port: OnceLock::new(),
            watches: Watches::default(),
            new_timeout: Mutex::default(),
            catch_up: OnceLock::new(),
            on_invitation: Mutex::default(),
            last_started: Mutex::default(),
            groups: Mutex::default(),
            loses_calls_unseen: false.into(),
            is_closed: false.into(),
            is_acknowledged: false.into(),
            logged_lost_call: Once::new(),
        }
    }

    /// Whether a kernel of this rank has ended without its result.
    #[inline]
    pub fn has_lost_a_call(&self) -> bool {
        self.device_status.get().is_some_and(|status| status.has_given_up())
    }

    /// The communicator's error, for the program to see.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.control_block.has_failed() || self.is_closed() || self.has_lost_a_call() {
            Err(self.error())
        } else {
            Ok(())
        }
    }

    /// The error of a communicator that no longer works, for the program to see.
    #[cold]
    pub fn error(&self) -> Error {
        self.is_acknowledged.store(true, Relaxed);
        let cause = if self.is_closed() { self.control_block.failure() } else { Some(self.await_cause()) };
        cause.iter().for_each(|cause| deaths::note(cause, &self.rank_table.members));
        cause.iter().filter(|_| !self.is_closed()).for_each(|cause| self.log_last_calls(cause));
        let closed = || {
            Error::new(FailureKind::Aborted, format!("communicator {:?} was aborted or closed", self.rank_table.name))
        };
        cause
            .filter(|cause| *cause != self.rank_table.abortion())
            .map_or_else(closed, |cause| Error::of(self.with_own_group(cause)))
    }

    /// The failure of a communicator that has failed, or that has lost a call.
    fn await_cause(&self) -> Failure {
        let started = Instant::now();
        loop {
            self.publish_kernel_fault();
            match self.control_block.failure() {
                Some(failure) => return failure,
                None if started.elapsed() < WAIT_FOR_CAUSE => std::thread::sleep(Duration::from_millis(1)),
                None => return self.control_block.fail(self.rank_table.desertion(self.gone_from_local_gpus())),
            }
        }
    }

    /// Remembers the calls of a group that has a fingerprint of its own.
    pub fn note_group(&self, fingerprint: Fingerprint, calls: &Arc<[Call]>) {
        let mut groups = self.groups.lock();
        if groups.len() == MOST_GROUPS {
            groups.clear();
        }
        groups.extend(fingerprint.group_size().map(|_| (fingerprint, calls.clone())));
    }

    /// Ranks compare only the digests of their groups, so each adds its own group's calls to the shared message.
    fn with_own_group(&self, mut failure: Failure) -> Failure {
        let groups = self.groups.lock();
        if let Some((group, calls)) = groups.iter().find(|(group, _)| failure.message.contains(&group.to_string())) {
            failure.message += &explain::list_group(*group, calls);
        }
        failure
    }

    /// Tells the control plane of the last collectives that kernels have started across hosts, and gives the last number.
    pub fn note_started_kernel(&self) -> Option<u64> {
        let control_plane = self.control_plane.as_ref().filter(|_| !self.is_one_rack())?;
        let mut last = self.last_started.lock();
        let status = self.device_status.get()?;
        if let Some((call, number)) = status.started().filter(|&(_, number)| u64::from(number) != *last % (1 << 31)) {
            let number = *last + u64::from(number).wrapping_sub(*last) % (1 << 31);
            // Calls on the copy engines count there too, so only the differences carry over.
            let skew = control_plane.latest_collective(true) - *last;
            for (number, call) in status.recent(*last + 1..number).chain([(number, call)]) {
                control_plane.record_collective(true, number + skew, call.0);
            }
            *last = number;
        }
        Some(control_plane.latest_collective(true))
    }

    /// For a rank that leaves without waiting for its peers. They must know its last call, and a broadcast's kernel may have
    /// ended before its data has left.
    pub fn send_last_call(&self, patience: Duration) {
        self.note_started_kernel();
        let last = self.device_status.get().and_then(|status| status.started()?.0.call());
        if last.is_some_and(|call| call.collective == Collective::Broadcast) {
            self.port.get().inspect(|port| port.await_puts(patience));
        }
    }

    pub fn send_note(&self, peers: impl IntoIterator<Item = usize>, note: &Note) {
        note.send(peers, &self.rank_table.local, &self.control_block, self.control_plane.as_deref());
    }

    /// The ranks of this host's local communicator that have left.
    pub fn left(&self) -> RankSet {
        (0..self.rank_table.local.len()).filter(|&rank| self.control_block.has_left(rank)).collect()
    }

    /// The ranks that the GPU's engine numbers from zero, or the CPU's.
    pub fn local_ranks(&self, on_gpu: bool) -> &[usize] {
        self.rack.get().filter(|_| on_gpu).unwrap_or(&self.rank_table.local)
    }

    /// Whether all ranks are in one rack. Kernels then compare their calls by themselves, as on one host.
    pub fn is_one_rack(&self) -> bool {
        self.rack.get().is_some_and(|rack| rack.len() == self.rank_table.members.len())
    }

    /// Whether a rank on any host is known to have left.
    pub fn knows_to_have_left(&self, rank: usize) -> bool {
        match self.rank_table.local.binary_search(&rank) {
            Ok(local_rank) => self.control_block.has_left(local_rank),
            Err(_) => self.control_plane.as_ref().is_some_and(|control_plane| control_plane.has_left(rank)),
        }
    }

    fn gone_from_local_gpus(&self) -> Vec<usize> {
        self.local_ranks(true).iter().copied().filter(|&rank| self.knows_to_have_left(rank)).collect()
    }

    /// For a rank that is about to leave: tells of deaths that its process has heard of elsewhere.
    pub fn publish_deaths(&self) {
        if let Some(failure) = deaths::among(&self.rank_table.members, |rank| self.knows_to_have_left(rank)) {
            self.control_block.fail(failure);
        }
    }

    /// Logs why a GPU call may have no result, once, whether or not the program asks. A rank's own abort is no news to it.
    pub fn log_lost_call(&self) {
        let may_have_lost_one = self.loses_calls_unseen.load(Relaxed) && self.control_block.has_failed();
        if (may_have_lost_one || self.has_lost_a_call()) && !self.is_closed() {
            self.logged_lost_call.call_once(|| {
                let cause = self.with_own_group(self.await_cause());
                logged(|| tracing::error!("{cause}"));
                self.log_last_calls(&cause);
            });
        }
    }

    /// Once for each host that has a rank at fault, and for rank 0's to compare with.
    fn log_last_calls(&self, cause: &Failure) {
        let (rank_table, control_block) = (&self.rank_table, &self.control_block);
        if cause.ranks.iter().chain([&0]).any(|&rank| rank_table.is_local(rank)) && control_block.claim_last_word() {
            rank_table.last_calls(control_block, cause).inspect(|calls| logged(|| tracing::warn!("{calls}")));
        }
    }

    /// For a rank that is dropped, and so can return no error. Even a call that has succeeded may have been a mismatch.
    pub fn log_unread_error(&self) {
        if self.has_lost_a_call() {
            return self.log_lost_call();
        }
        let is_news = |failure: &Failure| failure.kind == FailureKind::InvalidUsage && !self.is_acknowledged();
        if let Some(failure) = self.control_block.failure().filter(is_news) {
            logged(|| tracing::error!("{failure}"));
        }
    }

    /// The exiting thread has lost its thread-locals, which logging needs.
    pub fn at_exit(health: Option<Arc<Self>>) {
        let Some(health) = health else { return };
        health.publish_deaths();
        health.send_last_call(WAIT_FOR_PUTS);
        health.catch_up.get().inspect(|catch_up| catch_up(&health, Occasion::Exit));
        if health.has_lost_a_call() {
            let _ = std::thread::Builder::new().spawn(move || health.log_lost_call()).map(|thread| thread.join());
        }
    }

    /// Fails the communicator for all ranks, and gives the error for the program to see. A failure that names no rank
    /// is said to be this one's, since the others will read it too.
    #[cold]
    pub fn fail_here(&self, failure: impl Into<Failure>) -> Error {
        let (mut failure, rank) = (failure.into(), self.rank_table.rank);
        if failure.ranks.is_empty() && self.rank_table.members.len() > 1 {
            failure =
                Failure::new(failure.kind, vec![rank], format!("{failure}, on {}", self.rank_table.describe(rank)));
        }
        self.control_block.fail(failure);
        self.error()
    }

    /// Tells all ranks of a fault that an engine of this host met.
    #[cold]
    pub fn publish(&self, fault: &Fault) {
        match *fault {
            Fault::Mismatch { number, ref calls } => {
                self.publish_calls(number, calls_of(self.local_ranks(false), calls))
            }
            Fault::RemotePeerLeft { peer, call } => self.publish_departure(peer, call),
            _ => drop(self.rank_table.fault(fault).map(|failure| self.control_block.fail(failure))),
        }
    }

    /// Tells all ranks that `peer`, on any host, made another collective than this rank.
    #[cold]
    pub fn publish_mismatch(&self, number: u64, own: Fingerprint, peer: usize, theirs: Fingerprint) {
        self.publish_calls(number, [(self.rank_table.rank, own), (peer, theirs)].into());
    }

    /// Which side is the odd one shows only in the calls of the other ranks.
    fn publish_calls(&self, number: u64, mut calls: BTreeMap<usize, Fingerprint>) {
        if let (Some(control_plane), Some(own)) = (&self.control_plane, calls.get(&self.rank_table.rank))
            && let Some(arrivals) = control_plane.arrivals(number, own.0, WAIT_FOR_CALLS)
        {
            calls = arrivals.calls.into_iter().map(|(rank, call)| (rank, Fingerprint(call))).chain(calls).collect();
        }
        self.control_block.fail(self.rank_table.mismatch(number, &calls));
    }

    /// Tells all ranks that `call` needs `peer`, on any host, which has gone. If the peer died or failed, that is told.
    #[cold]
    pub fn publish_departure(&self, peer: usize, call: Fingerprint) {
        let started = Instant::now();
        let is_unexplained =
            || self.control_plane.as_ref().is_some_and(|control_plane| !control_plane.has_said_goodbye(peer));
        while is_unexplained() && !self.control_block.has_failed() && started.elapsed() < WAIT_FOR_CAUSE {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.control_block.fail(self.rank_table.departure(peer, call));
    }

    /// Shows that this rank waits for `peer`, on any host, until [`Self::resumed`].
    pub fn waiting_across(&self, number: u64, call: Fingerprint, peer: usize) {
        self.control_block.set_waiting_across(Wait { number, call: call.0, missing: 0 }, peer);
    }

    /// As [`Waits::transfers`], for a thread or for the kernels.
    pub fn transfers_across(&self, waiter: Waiter, peer: usize, is_send: bool) -> [u64; 2] {
        match self.device_status.get().filter(|_| waiter == Waiter::Kernel) {
            Some(status) => status.transfers_across(peer, is_send),
            None => self.waits.transfers(peer, is_send),
        }
    }

    pub fn need_across(&self, waiter: Waiter, peer: usize, number: u64, call: Fingerprint) -> Need {
        let is_send = call.call().is_some_and(|call| call.collective == Collective::Send);
        Need {
            peer,
            number,
            call: call.0,
            detail: if is_send { self.transfers_across(waiter, peer, true)[1] } else { 0 },
        }
    }

    /// Shows that this rank waits no more.
    pub fn resumed(&self) {
        self.control_block.set_waiting(None);
    }

    pub fn publish_kernel_fault(&self) {
        if let Some(fault) =
            self.device_status.get().and_then(|status| status.fault()).filter(|_| !self.control_block.has_failed())
        {
            let (local, started) = (self.local_ranks(true), self.note_started_kernel());
            match fault {
                Fault::Mismatch { number, calls } => {
                    self.publish_calls(started.unwrap_or(number), calls_of(local, &calls))
                }
                Fault::TransferMismatch { number, sender, sent, expected } => {
                    let (sender, expected) = (local[sender], in_job(local, expected));
                    self.publish(&Fault::RemoteTransferMismatch { number, sender, sent, expected });
                }
                Fault::PeerLeft { peer, call } if self.rack.get().is_some() => {
                    self.publish_departure(local[peer], in_job(local, call));
                }
                Fault::LatePut { peer } => self.publish(&Fault::LatePut { peer: local[peer] }),
                fault => self.publish(&fault),
            }
        }
    }

    /// Refuses all later calls.
    pub fn close(&self) {
        self.is_acknowledged.store(true, Relaxed);
        self.is_closed.store(true, Release);
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    /// Whether the program has seen the error, or has no more use for the communicator.
    pub fn is_acknowledged(&self) -> bool {
        self.is_acknowledged.load(Relaxed)
    }
}

impl oxccl_cpu::Monitor for Health {
    fn has_failed(&self) -> bool {
        if interrupt::is_interrupted() {
            self.control_block.fail(self.rank_table.abortion());
            self.close();
        }
        self.control_block.has_failed()
    }

    fn has_left(&self, rank: usize) -> bool {
        self.control_block.has_left(rank)
    }

    fn waiting(&self, number: u64, call: Fingerprint, missing: RankSet) {
        self.control_block.set_waiting(Some(Wait {
            number,
            call: self.rank_table.in_job(call).0,
            missing: missing.words()[0],
        }));
    }

    fn waiting_across(&self, number: u64, call: Fingerprint, peer: usize) {
        Health::waiting_across(self, number, call, peer);
    }

    fn still_waiting(&self, needs: &mut dyn Iterator<Item = oxccl_cpu::Need>) {
        let in_job = |oxccl_cpu::Need { number, call, peer, is_remote }| match is_remote {
            true => self.need_across(Waiter::Thread, peer, number, call),
            false => {
                Need { peer: self.rank_table.local[peer], number, call: self.rank_table.in_job(call).0, detail: 0 }
            }
        };
        self.waits.show(Waiter::Thread, "", needs.map(in_job).collect());
    }

    fn resumed(&self) {
        Health::resumed(self);
        self.waits.clear(Waiter::Thread);
    }

    fn starts_transfer_across(&self, peer: usize, is_send: bool) {
        self.waits.count_transfer(peer, is_send);
    }

    fn shows_credit(&self, peer: usize, is_send: bool, credit: u64) {
        self.waits.set_credit(peer, is_send, credit);
    }

    fn starts_across(&self, number: u64, call: Fingerprint) {
        self.control_plane.iter().for_each(|control_plane| control_plane.record_collective(false, number, call.0));
    }
}

#[cfg(test)]
mod tests {
    use oxccl_gpu::driver::host;

    use super::*;
    use crate::{Communicator, Config, DeviceRequirements, UniqueId, raw};

    #[test]
    fn a_failure_is_logged_before_it_ends_the_waits_of_nvidias_kernels() {
        for nvidia_release in [None, Some(23007)] {
            let config = raw::with_driver(Config::new(), host::load(Default::default()));
            let comm = Communicator::new(&UniqueId::new().unwrap(), 0, 1, config).unwrap();
            raw::create_device_comm(&comm, &DeviceRequirements { nvidia_release, ..Default::default() }, &[]).unwrap();
            let health = &comm.0.health;
            health.control_block.fail(Failure::new(FailureKind::Timeout, vec![0], "a copy is held up"));
            let mut naps = std::iter::repeat_n(Duration::from_millis(10), 3000).map(std::thread::sleep);
            assert!(naps.any(|()| health.device_status.get().unwrap().is_aborted()));
            assert_eq!(health.logged_lost_call.is_completed(), nvidia_release.is_some());
        }
    }
}
