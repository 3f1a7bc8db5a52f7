//! All that a rank is waiting for, as the search for deadlocks needs it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxccl_plan::{Collective, Fingerprint};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A wait that has not been shown for this long may be over.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(1);

/// Each of these does a rank's calls in order, and apart from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Waiter {
    /// The thread that has locked the communicator, for calls on host memory or for a step such as a split.
    Thread,
    /// Its kernels.
    Kernel,
    /// A thread in the set-up of a child. It waits for all of that child's ranks.
    Joiner,
}

/// One peer that one call waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    /// Among all ranks.
    pub peer: usize,
    /// Of the collective, of the message, or of the round of a step on the control plane.
    pub number: u64,
    /// A fingerprint; zero for a step.
    pub call: u64,
    /// For a peer on another host: the least credit that a send lacks, or the place of the signal that is awaited.
    pub detail: u64,
}

impl Need {
    /// Whether its call is a send, a receive or a wait for a signal, and which.
    pub fn pairwise(&self) -> Option<Collective> {
        let kind = Fingerprint(self.call).call()?.collective;
        matches!(kind, Collective::Send | Collective::Recv | Collective::WaitSignal).then_some(kind)
    }
}

/// A waiter that cannot go on.
#[derive(Clone)]
pub struct Blocked {
    /// Random.
    pub id: u64,
    pub needs: Vec<Need>,
    /// The name of a call that has no fingerprint.
    pub label: String,
    /// Nothing has changed since then.
    pub since: Instant,
    /// The last times when it was shown, oldest first.
    shown: [Instant; 3],
}

impl Blocked {
    /// It has looked in vain after this moment. The look that led to the last showing may be much older than that.
    pub fn looked_after(&self) -> Instant {
        self.shown[0]
    }
}

/// What one rank remembers of the probes for deadlocks.
#[derive(Default)]
pub struct Probes {
    pub passed: VecDeque<(u64, Duration, Waiter)>,
    /// The calls in which a circle has been warned of.
    pub warned_of: HashSet<u64>,
    pub last_sent: Option<Instant>,
}

pub struct Waits {
    pub probes: Mutex<Probes>,
    blocked: [Mutex<Option<Blocked>>; 3],
    /// For each rank on another host: the receives and the sends on host memory.
    transfers: Box<[[Transfers; 2]]>,
    /// For a rank on another host and the place of a one-sided signal there: how often this one has raised it.
    pub raised: Mutex<HashMap<(usize, u64), u64>>,
}

#[derive(Default)]
struct Transfers {
    started: AtomicU64,
    credit: AtomicU64,
}

impl Waits {
    pub fn new(ranks: usize) -> Self {
        let transfers = (0..ranks).map(|_| Default::default()).collect();
        Self { probes: Mutex::default(), blocked: Default::default(), transfers, raised: Mutex::default() }
    }

    /// Notes one more look that was in vain.
    pub fn show(&self, waiter: Waiter, label: &str, needs: Vec<Need>) {
        let (mut blocked, now) = (self.blocked[waiter as usize].lock(), Instant::now());
        match &mut *blocked {
            _ if needs.is_empty() => *blocked = None,
            Some(old) if old.needs == needs => old.shown = [old.shown[1], old.shown[2], now],
            _ => {
                let id = RandomState::new().hash_one(now);
                *blocked = Some(Blocked { id, needs, label: label.into(), since: now, shown: [now; 3] });
            }
        }
    }

    pub fn clear(&self, waiter: Waiter) {
        *self.blocked[waiter as usize].lock() = None;
    }

    pub fn get(&self, waiter: Waiter) -> Option<Blocked> {
        self.blocked[waiter as usize].lock().clone().filter(|blocked| blocked.shown[2].elapsed() < FORGOTTEN_AFTER)
    }

    /// By the thread that has locked the communicator.
    pub fn count_transfer(&self, peer: usize, is_send: bool) {
        let started = &self.transfers[peer][usize::from(is_send)].started;
        started.store(started.load(Relaxed) + 1, Relaxed);
    }

    pub fn set_credit(&self, peer: usize, is_send: bool, credit: u64) {
        self.transfers[peer][usize::from(is_send)].credit.store(credit, Relaxed);
    }

    /// How many have been started, and their credit as [`oxccl_cpu::Monitor::shows_credit`] has it.
    pub fn transfers(&self, peer: usize, is_send: bool) -> [u64; 2] {
        let Transfers { started, credit } = &self.transfers[peer][usize::from(is_send)];
        [started, credit].map(|word| word.load(Relaxed))
    }
}
