//! All ranks of a job on several hosts, joined by TCP.
//!
//! Each rank has a control connection to the ranks at a distance of a power of two, and to each that it has a stream to.
//! Failures are flooded over them, so a stopped rank holds up no news. One that closes without a goodbye is a death.

#[cfg(test)]
mod crowding;
#[cfg(test)]
mod fuzz;
mod gather;
mod history;
mod link;
mod node;
mod presence;
mod query;
mod rack;
mod shared;
#[cfg(test)]
mod simulation;
mod spares;
mod thread;

use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use oxccl_os::{Doorbell, lock, spawn};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::history::{History, Sequence};
use self::node::{Message, Node, above, neighbours};
use self::shared::{Shared, State, Use};
use self::thread::ControlThread;
use crate::control_block::uplink::Uplink;
use crate::net::encryption::KeyInUse;
use crate::net::{DOZE, Inbox, Listener, Presence, Stream, socket};
use crate::peer_table::PeerTable;
use crate::secret::Secret;
use crate::set_up::{LINGER, SetUp, gave_up};
use crate::step::{check_label, decode_value, encode_value, title_of};
use crate::{ControlBlock, Failure, Member, PATIENCE, UniqueId, Wait};

pub use self::node::Mismatch;
pub(crate) use self::presence::PRESENCE;
pub use self::query::Arrivals;

pub(crate) const STAGE: &str = "control plane";
/// How far a rank can run ahead of a neighbour, and still know whether their calls were the same.
const CALLS_KEPT: usize = 1024;

/// One rank's connections to the others. It leaves when the rank's [`LocalComm`](crate::LocalComm) does, and fails with
/// it.
pub struct ControlPlane {
    shared: Arc<Shared>,
    hosts: Vec<u32>,
    /// Locked for the whole of a collective.
    turn: Mutex<()>,
    _presence: Presence,
    _key: KeyInUse,
}

impl ControlPlane {
    /// This rank's number among all.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    /// The number of ranks on all hosts.
    #[inline]
    pub fn size(&self) -> usize {
        self.hosts.len()
    }

    /// Where each rank runs.
    pub fn members(&self) -> &[Member] {
        &self.shared.peer_table.members
    }

    /// Each rank's host, where hosts are numbered by their lowest ranks.
    #[inline]
    pub fn hosts(&self) -> &[u32] {
        &self.hosts
    }

    /// As [`LocalComm::all_gather`](crate::LocalComm::all_gather), over all hosts and in a logarithmic number of hops.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, step: &str, value: &T) -> Result<Vec<T>, Failure> {
        self.collective(step, "all-gather", |title| {
            let values = self.exchange(title, Some(encode_value(value)?))?;
            let decode = |(rank, value): (usize, &Vec<u8>)| {
                decode_value(value, title, rank, || self.shared.peer_table.describe(rank))
            };
            values.iter().enumerate().map(decode).collect()
        })
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self, step: &str) -> Result<(), Failure> {
        self.collective(step, "barrier", |title| self.exchange(title, None).map(drop))
    }

    fn collective<T>(
        &self,
        label: &str,
        operation: &str,
        body: impl FnOnce(&str) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (_turn, title) = (lock(&self.turn), title_of(label, operation));
        let outcome = check_label("step label", label).and_then(|()| body(&title));
        outcome.map_err(|failure| self.control_block().fail_during(&title, failure))
    }

    fn exchange(&self, title: &str, value: Option<Vec<u8>>) -> Result<Vec<Vec<u8>>, Failure> {
        let (shared, started) = (&self.shared, Instant::now());
        shared.post(|state| shared.obstacle(state).map_or(Ok(()), Err).map(|()| state.node.start(title, value)))?;
        let mut state = lock(&shared.state);
        let outcome = loop {
            // What a rank does after its part, such as dying, must not spoil a finished step.
            if let Some(outcome) = state.node.gather.finish().map(Ok).or_else(|| shared.obstacle(&state).map(Err)) {
                break outcome;
            }
            if let Some(peer) = state.node.gather.awaited().filter(|_| started.elapsed() >= PATIENCE) {
                self.control_block()
                    .set_waiting_across(Wait { number: state.node.gather.round, call: 0, missing: 0 }, peer);
                self.control_block().tell_of_step(title, state.node.gather.round, &[peer]);
            }
            state = self.doze(state);
        };
        if started.elapsed() >= PATIENCE {
            self.control_block().set_waiting(None);
            self.control_block().tell_of_step(title, 0, &[]);
        }
        outcome
    }

    fn doze<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.shared.changed.wait_timeout(state, DOZE).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Asks for the one stream to `peer` for `purpose`, unless there is or was one. It never waits, and the peer need not
    /// ask: its end is kept for it.
    pub fn dial(&self, peer: usize, purpose: u32) {
        self.watch(peer);
        self.shared.post(|state| self.shared.connect(state, peer, Use::Stream(purpose)));
    }

    /// The streams for `purposes` that are ready and not yet handed over, each with its peer and its purpose. Both of a
    /// stream's ends have proved that they know the job's secret.
    pub fn take_streams(&self, purposes: Range<u32>) -> Vec<(usize, u32, Stream)> {
        lock(&self.shared.state).streams.extract_if(.., |(_, purpose, _)| purposes.contains(purpose)).collect()
    }

    /// Makes sure that [`Self::has_left`] will tell of `peer`.
    pub fn watch(&self, peer: usize) {
        if peer != self.rank() {
            self.shared.post(|state| self.shared.connect(state, peer, Use::Control));
        }
    }

    /// Whether a rank that this one is connected to, or has tried to connect to, has left or is no longer there.
    ///
    /// If so, no more streams to it will become ready: ask this first, and then take them. Its last messages may still be
    /// on their way in a stream.
    #[inline]
    pub fn has_left(&self, rank: usize) -> bool {
        self.shared.has_left[rank].load(Acquire)
    }

    /// Whether `rank` has left cleanly. Any failure that it knew of is on the control block by then.
    pub fn has_said_goodbye(&self, rank: usize) -> bool {
        lock(&self.shared.state).said_goodbye.contains(&rank)
    }

    /// A new doorbell, which rings when a stream is ready, a peer leaves or the communicator fails.
    pub fn news(&self) -> io::Result<Arc<Doorbell>> {
        let doorbell = Arc::new(Doorbell::new()?);
        lock(&self.shared.state).listeners.push(Arc::downgrade(&doorbell));
        Ok(doorbell)
    }

    /// Notes that this rank starts its `number`-th collective on the GPU, or on host memory. One thread at a time calls
    /// it for each of the two. It takes no lock and makes no system call.
    #[inline]
    pub fn record_collective(&self, on_gpu: bool, number: u64, fingerprint: u64) {
        self.shared.histories[if on_gpu { Sequence::Gpu } else { Sequence::Host } as usize].record(number, fingerprint);
    }

    /// The number of the last collective that was recorded on the GPU, or on host memory; zero if there is none.
    #[inline]
    pub fn latest_collective(&self, on_gpu: bool) -> u64 {
        self.shared.histories[if on_gpu { Sequence::Gpu } else { Sequence::Host } as usize].latest().unwrap_or(0)
    }

    /// The call that was recorded as `number`, unless it is long past.
    pub fn recorded_call(&self, on_gpu: bool, number: u64) -> Option<u64> {
        self.shared.histories[if on_gpu { Sequence::Gpu } else { Sequence::Host } as usize].call(number)
    }

    /// A neighbour that has said goodbye, and whose last collective had a lower number.
    pub fn left_before(&self, on_gpu: bool, number: u64) -> Option<usize> {
        let (state, sequence) = (lock(&self.shared.state), if on_gpu { Sequence::Gpu } else { Sequence::Host });
        let is_behind = |peer: &usize| state.node.last_heard(sequence, *peer).is_some_and(|last| last < number);
        state.said_goodbye.iter().copied().find(is_behind)
    }

    /// The round of the last all-gather or barrier that this rank has started.
    pub fn latest_step(&self) -> u64 {
        self.shared.histories[Sequence::Control as usize].latest().unwrap_or(0)
    }

    /// As [`ControlBlock::send_note`], to a rank on any host. It is lost until the two are connected, which this starts.
    pub fn send_note(&self, peer: usize, note: &[u8]) {
        self.watch(peer);
        self.shared.post(|state| state.node.outbox.push((peer, Message::Note(note.to_vec()))));
    }

    /// The notes for this rank that are new.
    pub fn take_notes(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut lock(&self.shared.state).node.notes)
    }

    /// The first recorded collective that a neighbour was found to have started as another call.
    pub fn mismatch(&self) -> Option<Mismatch> {
        lock(&self.shared.state).node.mismatch
    }

    /// Asks all ranks whether they have reached the collective that this one recorded as `number` and `fingerprint`,
    /// which is zero for a step of the control plane. It waits until no more have answered for `patience`, or four
    /// times that.
    pub fn arrivals(&self, number: u64, fingerprint: u64, patience: Duration) -> Option<Arrivals> {
        let is_its_sequence =
            |sequence: &Sequence| self.shared.histories[*sequence as usize].call(number) == Some(fingerprint);
        let (sequence, started) = (Sequence::ALL.into_iter().find(is_its_sequence)?, Instant::now());
        self.shared.post(|state| state.node.ask(sequence, number));
        let (mut state, mut missing, mut last_answer) = (lock(&self.shared.state), usize::MAX, started);
        loop {
            let arrivals = state.node.arrivals(sequence, number)?;
            if std::mem::replace(&mut missing, arrivals.missing.len()) != missing {
                last_answer = Instant::now();
            }
            let is_late = last_answer.elapsed() >= patience || started.elapsed() >= 4 * patience;
            if missing == 0 || is_late || self.shared.obstacle(&state).is_some() {
                return Some(arrivals);
            }
            state = self.doze(state);
        }
    }

    /// `id`, for a local communicator whose rank 0 is this control plane's `rank`, and at which the others meet.
    pub fn rooted_at(&self, rank: usize, id: &UniqueId) -> UniqueId {
        id.at_rank_zero(&self.shared.peer_table.endpoints[rank].addresses)
    }

    fn control_block(&self) -> &ControlBlock {
        self.shared.block.get().expect("a control plane is handed out with its control block")
    }

    pub(crate) fn start(
        listener: &'static Listener,
        secret: Secret,
        rank: usize,
        peer_table: PeerTable,
        (inbox, presence): (Inbox, Presence),
    ) -> io::Result<Self> {
        socket::allow_many();
        let (hosts, peer_table) = (peer_table.hosts(), Arc::new(peer_table));
        let histories = Arc::new([CALLS_KEPT, CALLS_KEPT, 1].map(History::new));
        let state = State {
            node: Node::new(rank, peer_table.clone(), histories.clone()),
            links: Default::default(),
            dialled: Vec::new(),
            spares: Vec::new(),
            redialled: Vec::new(),
            streams: Vec::new(),
            connectors: Default::default(),
            listeners: Vec::new(),
            said_goodbye: Vec::new(),
            lost: Vec::new(),
            has_told_of_failure: false,
        };
        let shared = Arc::new(Shared {
            listener,
            secret,
            rank,
            peer_table,
            histories,
            uplink: Arc::new(Uplink { doorbell: Doorbell::new()?, is_leaving: false.into(), thread: Mutex::default() }),
            block: OnceLock::new(),
            has_left: hosts.iter().map(|_| false.into()).collect(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        let thread = ControlThread::new(shared.clone(), inbox);
        *lock(&shared.uplink.thread) = Some(spawn("oxccl-control", || thread.run())?);
        Ok(Self { shared, hosts, turn: Mutex::default(), _presence: presence, _key: KeyInUse::new() })
    }

    /// Returns once every neighbour would notice this rank's death.
    pub(crate) fn await_neighbours(&self, set_up: &SetUp<'_>) -> Result<(), Failure> {
        let (shared, started, mut missed_since) = (&self.shared, Instant::now(), None);
        let neighbours = neighbours(self.rank(), self.size());
        let mut state = lock(&shared.state);
        above(self.rank(), self.size()).for_each(|peer| shared.connect(&mut state, peer, Use::Control));
        loop {
            let is_met = |peer: &usize| state.node.linked.contains(peer) || state.said_goodbye.contains(peer);
            let unmet: Vec<_> = neighbours.iter().copied().filter(|peer| !is_met(peer)).collect();
            let Some(&first) = unmet.first() else { return Ok(()) };
            shared.obstacle(&state).or_else(|| set_up.cancelled()).map_or(Ok(()), Err)?;
            if set_up.is_late() {
                return Err(set_up.stuck(vec![first], &shared.peer_table.describe(first)));
            }
            // If it left because set-up had failed, the cause is on its way.
            if let Some(&peer) = unmet.iter().find(|peer| state.node.departed.contains(peer))
                && missed_since.get_or_insert_with(Instant::now).elapsed() > LINGER / 2
            {
                return Err(gave_up(peer, &self.members()[peer]));
            }
            // One that should have called may have died.
            if started.elapsed() > LINGER / 2 {
                unmet.into_iter().for_each(|peer| shared.connect(&mut state, peer, Use::Control));
            }
            state = self.doze(state);
        }
    }

    /// Why this rank makes no more connections or steps.
    pub fn failure(&self) -> Option<Failure> {
        self.shared.obstacle(&lock(&self.shared.state))
    }

    /// Ties the control plane's fate to the control block's.
    pub(crate) fn attach(&self, block: &Arc<ControlBlock>) {
        block.uplink.get_or_init(|| self.shared.uplink.clone());
        block.aliases.get_or_init(|| self.members().iter().map(|member| member.alias).collect());
        self.shared.post(|_| self.shared.block.get_or_init(|| block.clone()));
    }

    /// Ends a set-up that has failed, and gives its first failure.
    pub(crate) fn abandon(self, failure: Failure) -> Failure {
        self.shared.post(|state| state.node.fail(failure.clone()));
        self.shared.uplink.leave();
        self.failure().unwrap_or(failure)
    }
}

impl fmt::Debug for ControlPlane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlPlane").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
