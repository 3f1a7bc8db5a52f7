//! The state that all ranks of a local communicator see.

mod cells;
mod labels;
pub(crate) mod layout;
mod notes;
mod robust_mutex;
pub(crate) mod uplink;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use oxccl_os::unix_socket::Presence;
use oxccl_os::{READ_WRITE, lock, while_trying};
use rustix::thread::futex;
use serde::{Deserialize, Serialize};

use self::layout::{JOINED, LEFT, Layout, MappedLayout, RECENT_CALLS, RankSlot, monotonic_nanos};
use self::robust_mutex::Held;
use self::uplink::Uplink;
use crate::failure::crashed;
use crate::secret::random;
use crate::{Alias, Failure, FailureKind, Label, MAX_RANKS, Member, PATIENCE, encode};

/// Whether a rank is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RankState {
    /// It has not arrived at set-up.
    Absent,
    /// It is a member, running or stopped.
    Joined,
    /// It left cleanly.
    Left,
    /// Its process ended without leaving.
    Dead,
}

/// What a rank is waiting in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    /// The call's number.
    pub number: u64,
    /// The call, as given to [`ControlBlock::record_call`]; zero in a collective of the control plane.
    pub call: u64,
    /// A bit for each rank of the local communicator that is being waited for.
    pub missing: u64,
}

/// A wait as others see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    /// What the rank is waiting in.
    pub wait: Wait,
    /// Whom it is waiting for on any host, by their numbers in the whole job.
    pub awaited: Vec<usize>,
    /// What messages call each of those.
    pub aliases: Vec<Alias>,
    /// For how long.
    pub age: Duration,
    /// The call in its user's terms.
    pub label: Option<Label>,
}

impl Waiting {
    /// Whom it is waiting for, as [`Alias::name_all`] has it.
    pub fn name_awaited(&self) -> String {
        match self.awaited[..] {
            [] => "the other ranks".into(),
            _ => Alias::name_all(self.awaited.iter().copied().zip(self.aliases.iter().copied())),
        }
    }
}

type StepHook = Box<dyn Fn(&str, u64, &[usize]) + Send + Sync>;

/// One rank's view of its local communicator's shared state. Methods that take a rank panic unless it is below
/// [`MAX_RANKS`].
pub struct ControlBlock {
    layout: MappedLayout,
    /// Kept open so that [`crate::status`] can find the control block.
    file: OwnedFd,
    rank: usize,
    /// Outlasts the membership, since a rank that has left can still join a child of its communicator.
    socket: (u64, Presence),
    /// Makes this rank's threads a single writer.
    writing: Mutex<()>,
    /// Runs if the process exits while this rank is a member.
    pub at_exit: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// Hears of a wait in a small collective after each look that was in vain, and of its end. It is given the step's
    /// label, its round on the control plane or else zero, and the ranks of the whole job that it waits for.
    pub on_step_wait: OnceLock<StepHook>,
    /// How many of each rank's notes this one has looked at.
    notes_read: Mutex<[u64; MAX_RANKS]>,
    /// Set if the job has other hosts.
    pub(crate) uplink: OnceLock<Arc<Uplink>>,
    /// Those of all ranks, in that case.
    pub(crate) aliases: OnceLock<Vec<Alias>>,
}

impl ControlBlock {
    /// Whether any rank has called [`fail`](Self::fail). Cheap enough for every turn of a spin.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.layout.first_failure.0.is_decided()
    }

    /// Fails the communicator for good, and returns the first failure of any rank. Messages are cut to 4 KiB.
    pub fn fail(&self, failure: Failure) -> Failure {
        let failure = failure.clipped();
        {
            let _writing = lock(&self.writing);
            self.layout.first_failure.0.propose(self.rank, &self.slot().failure, &encode(&failure));
        }
        self.ring();
        self.uplink.get().inspect(|uplink| uplink.doorbell.ring());
        self.failure().unwrap_or(failure)
    }

    /// The communicator's first failure.
    pub fn failure(&self) -> Option<Failure> {
        self.layout.failure()
    }

    /// True for only the first rank of the local communicator that asks.
    pub fn claim_last_word(&self) -> bool {
        self.layout.has_speaker.swap(1, Relaxed) == 0
    }

    /// Whether `rank` has left cleanly. If so, all that it wrote before is visible.
    #[inline]
    pub fn has_left(&self, rank: usize) -> bool {
        self.layout.slots[rank].presence.load(Acquire) == LEFT
    }

    /// Whether `rank`'s process ended without leaving.
    pub fn is_dead(&self, rank: usize) -> bool {
        self.layout.state(rank) == RankState::Dead
    }

    /// Whether `rank`, which has joined, has dropped its view of the block or has ended, before or after leaving.
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        Presence::is_gone(&socket_name(self.layout.slots[rank].token.load(Relaxed)))
    }

    /// Adds the collective `call` to this rank's recent calls. Calls from two threads at once may lose one of the two.
    #[inline]
    pub fn record_call(&self, call: u64) {
        let calls = &self.slot().calls.0;
        let count = calls.count.load(Relaxed);
        calls.ring[count as usize % RECENT_CALLS].store(call, Relaxed);
        calls.count.store(count.wrapping_add(1), Relaxed);
    }

    /// As [`record_call`](Self::record_call), for a call that not all ranks make.
    #[inline]
    pub fn record_pairwise_call(&self, call: u64) {
        let pairwise = &self.slot().calls.0.pairwise;
        self.record_call(call);
        pairwise.store(pairwise.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Says that this rank enqueues its calls, and so may wait in one that is not its last.
    pub fn show_gpu(&self) {
        self.slot().has_gpu.store(1, Relaxed);
    }

    /// Shows what this rank is waiting in. The wait's age runs on while its number and call stay the same.
    pub fn set_waiting(&self, wait: Option<Wait>) {
        self.show(wait, 0);
    }

    /// As [`set_waiting`](Self::set_waiting), for a wait that includes `peer`, a rank of the whole job.
    pub fn set_waiting_across(&self, wait: Wait, peer: usize) {
        self.show(Some(wait), peer as u64 + 1);
    }

    fn show(&self, wait: Option<Wait>, across: u64) {
        let _writing = lock(&self.writing);
        let cell = &self.slot().wait;
        let alias = self.aliases.get().and_then(|aliases| aliases.get(across.checked_sub(1)? as usize));
        cell.write(wait.map_or([0; 6], |wait| {
            let [number, call, .., since] = cell.read();
            let goes_on = since != 0 && (number, call) == (wait.number, wait.call);
            let since = if goes_on { since } else { monotonic_nanos() };
            [wait.number, wait.call, wait.missing, across, alias.map_or(0, |alias| alias.to_word()), since]
        }));
    }

    /// What `rank` is waiting in.
    pub fn waiting(&self, rank: usize) -> Option<Waiting> {
        self.layout.waiting(rank)
    }

    /// As in [`CommStatus`](crate::status::CommStatus).
    pub fn instance(&self) -> u64 {
        self.layout.instance()
    }

    /// The number in the whole job of the local communicator's `rank`.
    #[inline]
    pub fn world_rank(&self, rank: usize) -> usize {
        self.layout.world_rank(rank)
    }

    fn world_ranks(&self, ranks: &[usize]) -> Vec<usize> {
        ranks.iter().map(|&rank| self.world_rank(rank)).collect()
    }

    /// For messages, with its number in the whole job: "rank 3 (host node7, pid 4112)".
    pub fn describe_rank(&self, rank: usize) -> String {
        let number = self.world_rank(rank);
        self.layout.member(rank).map_or_else(|| format!("rank {number}"), |member| member.describe(number))
    }

    pub(crate) fn open(file: OwnedFd, rank: usize) -> io::Result<Self> {
        let token = u64::from_le_bytes(random()?);
        let block = Self {
            socket: (token, Presence::new(&socket_name(token))?),
            layout: MappedLayout::open(file.as_fd(), READ_WRITE)?,
            file,
            rank,
            writing: Mutex::default(),
            at_exit: OnceLock::new(),
            on_step_wait: OnceLock::new(),
            notes_read: Mutex::new([0; MAX_RANKS]),
            uplink: OnceLock::new(),
            aliases: OnceLock::new(),
        };
        block.slot().maker.store(thread_number(), Relaxed);
        Ok(block)
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    fn slot(&self) -> &RankSlot {
        // The remainder changes nothing but spares `record_call` a bounds check.
        &self.layout.slots[self.rank % MAX_RANKS]
    }

    /// Notes who the first ranks will be. No rank may have the block yet.
    pub(crate) fn expect<'a>(&self, members: impl Iterator<Item = &'a Member>) {
        self.layout.slots.iter().zip(members).for_each(|(slot, member)| slot.member.write(&encode(member)));
    }

    /// Joins. From here on, the death of the calling thread is the death of this rank.
    ///
    /// # Safety
    /// At most one call for a rank of a control block, over all processes, and the result must be dropped.
    pub(crate) unsafe fn join(&self, member: &Member) -> io::Result<Held<'_>> {
        let slot = self.slot();
        // SAFETY: passed on to the caller.
        let held = unsafe { slot.mutex.hold() }.map_err(while_trying("take a robust mutex"))?;
        slot.token.store(self.socket.0, Relaxed);
        slot.member.write(&encode(member));
        slot.presence.store(JOINED, Release);
        Ok(held)
    }

    pub(crate) fn leave(&self) {
        // It may be leaving because of a death that no watcher has seen yet, and would be blamed in the dead rank's place.
        self.report_deaths();
        self.slot().presence.store(LEFT, Release);
        self.ring();
        self.uplink.get().inspect(|uplink| uplink.leave());
    }

    pub(crate) fn finish_set_up(&self) {
        self.layout.set_up.store(1, Release);
        self.ring();
    }

    pub(crate) fn is_set_up(&self) -> bool {
        self.layout.set_up.load(Acquire) != 0
    }

    /// Fails the communicator. Every rank will read the failure, so one that names no rank is put down to this one.
    pub(crate) fn fail_during(&self, step: &str, mut failure: Failure) -> Failure {
        if failure.ranks.is_empty() {
            failure.ranks.push(self.world_rank(self.rank));
            failure.message += &format!(", on {} in {step}", self.describe_rank(self.rank));
        }
        self.fail(failure)
    }

    /// Fails the communicator if a rank has died.
    pub(crate) fn report_deaths(&self) {
        if self.has_failed() {
            return;
        }
        let dead: Vec<_> = (0..self.layout.size()).filter(|&rank| self.is_dead(rank)).collect();
        if !dead.is_empty() {
            self.fail(crashed(self.world_ranks(&dead), &self.describe_ranks(&dead)));
        }
    }

    /// Why `step`, which needs the ranks that `needed` picks, cannot finish. The communicator is not failed by asking.
    pub(crate) fn obstacle(&self, step: &str, needed: impl Fn(usize) -> bool) -> Option<Failure> {
        let gone: Vec<_> = (0..self.layout.size()).filter(|&rank| self.has_left(rank) && needed(rank)).collect();
        self.failure().or_else(|| {
            let message = format!("{} left, but {step} needs every rank", self.describe_ranks(&gone));
            (!gone.is_empty()).then(|| Failure::new(FailureKind::Remote, self.world_ranks(&gone), message))
        })
    }

    fn describe_ranks(&self, ranks: &[usize]) -> String {
        ranks.iter().map(|&rank| self.describe_rank(rank)).collect::<Vec<_>>().join(" and ")
    }

    /// Sleeps until `done`. If there is an `obstacle` first, fails the communicator with it.
    pub(crate) fn sleep_until(
        &self,
        done: impl Fn() -> bool,
        obstacle: impl Fn() -> Option<Failure>,
    ) -> Result<(), Failure> {
        let patience = futex::Timespec { tv_sec: 0, tv_nsec: PATIENCE.subsec_nanos().into() };
        loop {
            let doorbell = self.layout.doorbell.load(Acquire);
            // Asked first: what a rank does after its part, such as leaving or dying, must not spoil a finished step.
            let obstacle = obstacle();
            if done() {
                return Ok(());
            }
            if let Some(failure) = obstacle {
                return Err(self.fail(failure));
            }
            // Woken, interrupted or timed out, the thing to do is to look again.
            let _ = futex::wait(&self.layout.doorbell, futex::Flags::empty(), doorbell, Some(&patience));
        }
    }

    pub(crate) fn tell_of_step(&self, title: &str, round: u64, awaited: &[usize]) {
        self.on_step_wait.get().inspect(|hook| hook(crate::step::label_in(title), round, awaited));
    }

    fn ring(&self) {
        self.layout.doorbell.fetch_add(1, AcqRel);
        let _ = futex::wake(&self.layout.doorbell, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Posts `mine` as this rank's part of `round`, and returns every rank's. Must not be called again after an error.
    pub(crate) fn exchange(&self, step: &str, round: u64, mine: &[u8]) -> Result<Vec<Vec<u8>>, Failure> {
        let slots = &self.layout.slots[..self.layout.size()];
        let all_posted = || slots.iter().all(|slot| slot.outbox.has_posted(round));
        self.slot().outbox.post(round, mine);
        // This orders the ranks' posts, so that the last to post sees all, and only it need wake the rest.
        self.layout.doorbell.fetch_add(1, AcqRel);
        if all_posted() {
            self.ring();
        }
        let (started, is_missing) = (std::time::Instant::now(), |rank: usize| !slots[rank].outbox.has_posted(round));
        let outcome = self.sleep_until(all_posted, || {
            if started.elapsed() >= PATIENCE {
                let missing = (0..slots.len()).filter(|&rank| is_missing(rank)).fold(0, |bits, rank| bits | 1 << rank);
                self.set_waiting((missing != 0).then_some(Wait { number: round, call: 0, missing }));
                let awaited = Vec::from_iter((0..slots.len()).filter(|rank| missing >> rank & 1 == 1));
                self.tell_of_step(step, 0, &self.world_ranks(&awaited));
            }
            self.obstacle(step, is_missing)
        });
        if started.elapsed() >= PATIENCE {
            self.set_waiting(None);
            self.tell_of_step(step, 0, &[]);
        }
        outcome?;
        Ok(slots.iter().map(|slot| slot.outbox.read(round)).collect())
    }
}

/// Unlike a thread's id, it is never used again in its process.
fn thread_number() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}

fn socket_name(token: u64) -> String {
    format!("oxccl-rank-{token:016x}")
}

impl fmt::Debug for ControlBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlBlock")
            .field("rank", &self.rank)
            .field("failure", &self.failure())
            .finish_non_exhaustive()
    }
}
