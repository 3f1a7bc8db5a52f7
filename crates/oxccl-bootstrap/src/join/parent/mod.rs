//! The job that a split, a shrink or a growth starts from, which knows where to look for the ranks that have not come.
//!
//! Each rank looks for itself, since the root may be the one that is gone, or may have given up before this rank came.

mod intents;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use oxccl_os::lock;

use self::intents::Intents;
use super::poller::{Poller, spawn};
use crate::failure::{crashed, describe_all};
use crate::set_up::SetUp;
use crate::{ControlBlock, ControlPlane, Failure, FailureKind, Member, UniqueId};

/// How many ranks on other hosts a rank asks at a time, besides the root.
const PROBES: usize = 16;
/// How many times a rank on another host is waited for, 20 ms each, before it counts as stopped and not as gone.
const WAITS_FOR_ANSWER: u32 = 15;
/// How many rounds the parent has to name a death, before ranks that are merely gone are blamed.
const ROUNDS_FOR_CAUSE: u32 = 2;
/// How long a set-up that has failed looks for a death behind that.
const INQUIRY: Duration = Duration::from_millis(500);

/// One rank's view of the parent job, which may have failed or been left.
#[derive(Clone, Copy)]
pub struct Parent<'a> {
    /// That of its local communicator.
    pub control_block: &'a ControlBlock,
    /// If it has other hosts.
    pub control_plane: Option<&'a ControlPlane>,
    /// Where each of its ranks runs.
    pub members: &'a [Member],
    /// The number that each of the new job's ranks has in it. Any further ranks are newcomers.
    pub ranks: &'a [usize],
    /// The call's name and its child's id, if the ranks have not already agreed to make it.
    pub intent: Option<(&'a str, &'a UniqueId)>,
    /// Called in each round of a slow set-up. It may end that, with a failure in the parent's ranks.
    pub on_wait: &'a (dyn Fn() -> Option<Failure> + Sync),
}

/// A newcomer knows only the parent's rank 0, which has been listening since before it gave out `id`. So if all its
/// ports refuse, it is not late but gone.
pub(super) fn watch_root(id: &UniqueId, set_up: &SetUp<'_>, poller: &Poller) {
    let refuses = |address| {
        let outcome = TcpStream::connect_timeout(&address, Duration::from_millis(100));
        outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    // Seldom, since a stopped process lets the connections pile up.
    while (0..4).all(|_| poller.pause()) {
        if id.root.addresses().all(refuses) {
            let message = "rank 0 died or destroyed the communicator that was to grow";
            set_up.obstacle.get_or_init(|| Failure::new(FailureKind::Remote, vec![0], message));
        }
    }
}

impl Parent<'_> {
    /// Ends `set_up` once some of its ranks are gone, or can never come.
    pub(super) fn watch(&self, set_up: &SetUp<'_>, poller: &Poller) {
        let (block, own, count) = (self.control_block, set_up.claim.rank, self.ranks.len());
        let local_rank = |rank: usize| (0..block.layout().size()).find(|&at| block.world_rank(at) == self.ranks[rank]);
        // Each rank starts after itself, so that in a large job every one is being asked by some other.
        let others = (1..count).map(|step| (own + step) % count);
        let here: Vec<_> = others.clone().filter_map(|rank| Some((rank, local_rank(rank)?))).collect();
        let mut shares = vec![Vec::new(); 1 + PROBES];
        for (index, rank) in others.filter(|&rank| local_rank(rank).is_none()).enumerate() {
            shares[if rank == 0 { PROBES } else { index % PROBES }].push(rank);
        }
        let (far_gone, intents) = (&Mutex::new(BTreeSet::new()), &Intents::new(self, self.ranks[own]));
        std::thread::scope(|scope| {
            for share in shares.into_iter().filter(|share| !share.is_empty()) {
                spawn(scope, move || self.probe(&share, poller, far_gone, intents));
            }
            if self.control_plane.is_some() && self.intent.is_some() {
                spawn(scope, || intents.answer(poller));
                spawn(scope, || intents.ask_the_excluded(poller));
            }
            let (may_yet_hear, mut unexplained) = (|| !block.has_failed() && !block.has_left(block.rank()), 0);
            while poller.pause() {
                let among_local = |test: fn(&ControlBlock, usize) -> bool| {
                    Vec::from_iter(here.iter().filter(|&&(_, at)| test(block, at)).map(|&(rank, _)| rank))
                };
                // One that merely left may have done so for a death, which is then the cause to name.
                let (dead, mut gone) = (among_local(ControlBlock::is_dead), lock(far_gone).clone());
                gone.extend(if dead.is_empty() { among_local(ControlBlock::is_gone) } else { dead.clone() });
                // So may one on another host, which cannot be told from a dead one unless the parent has blamed that.
                let blamed = block.failure().map(|failure| failure.ranks).unwrap_or_default();
                let is_cause = |rank: &usize| dead.contains(rank) || blamed.contains(&self.ranks[*rank]);
                if gone.iter().any(is_cause) {
                    gone.retain(is_cause);
                } else if !gone.is_empty() && may_yet_hear() && unexplained < ROUNDS_FOR_CAUSE {
                    unexplained += 1;
                    continue;
                }
                if !gone.is_empty() {
                    set_up.obstacle.get_or_init(|| self.loss(gone.len() == dead.len(), Vec::from_iter(gone)));
                    return;
                }
                if let Some(mut failure) = (self.on_wait)().or_else(|| intents.find_circle()) {
                    let in_child = |rank: &usize| self.ranks.iter().position(|other| other == rank);
                    failure.ranks = failure.ranks.iter().filter_map(in_child).collect();
                    set_up.obstacle.get_or_init(|| failure);
                    return;
                }
            }
        });
    }

    /// Whether one of its ranks is known to have died or destroyed it.
    fn is_gone(&self, rank: usize) -> bool {
        let (block, waits) = (self.control_block, Cell::new(0));
        match (0..block.layout().size()).find(|&at| block.world_rank(at) == rank) {
            Some(at) => block.is_dead(at) || block.is_gone(at),
            None => self.control_plane.is_some_and(|control_plane| {
                control_plane.is_gone(rank, &|| waits.replace(waits.get() + 1) < WAITS_FOR_ANSWER)
            }),
        }
    }

    /// A rank that gives up because of a death may hang up before it has told why, and so be blamed in its place.
    pub(super) fn first_cause(&self, own: usize, failure: Failure) -> Failure {
        let is_gone = |rank: &usize| *rank != own && self.ranks.get(*rank).is_none_or(|&rank| self.is_gone(rank));
        if failure.kind != FailureKind::Remote || failure.ranks.iter().any(is_gone) {
            return failure;
        }
        let started = Instant::now();
        let gone = Vec::from_iter((0..self.ranks.len()).take_while(|_| started.elapsed() < INQUIRY).filter(is_gone));
        if gone.is_empty() { failure } else { self.loss(false, gone) }
    }

    fn probe(&self, share: &[usize], poller: &Poller, gone: &Mutex<BTreeSet<usize>>, intents: &Intents<'_>) {
        let Some(control_plane) = self.control_plane else { return };
        // In a small job, each round asks all.
        for ranks in share.chunks(4).cycle() {
            for &rank in ranks {
                // A crowded listener can seem absent once.
                if (0..2).all(|_| control_plane.is_gone(self.ranks[rank], &|| poller.goes_on())) {
                    lock(gone).insert(rank);
                }
                intents.ask(self.ranks[rank], poller);
            }
            if !poller.pause() {
                return;
            }
        }
    }

    fn loss(&self, have_crashed: bool, ranks: Vec<usize>) -> Failure {
        let who = describe_all(&ranks, |rank| self.members[self.ranks[rank]].describe(rank));
        match have_crashed {
            true => crashed(ranks, &who),
            false => {
                Failure::new(FailureKind::Remote, ranks, format!("{who} died or destroyed the parent communicator"))
            }
        }
    }
}
