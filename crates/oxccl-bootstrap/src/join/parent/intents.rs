//! Finds ranks that wait for one another in different children of one parent, as in shrinks with different lists.
//!
//! The parent may have failed or been left, so it carries no messages. Each rank that is stuck shows which child it
//! means to join, and the others ask.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use oxccl_os::{lock, sleep_on};
use serde::{Deserialize, Serialize};

use super::Parent;
use crate::join::poller::Poller;
use crate::net::handshake::{Name, name_of};
use crate::{Failure, PATIENCE, encode, name_ranks};

/// Most set-ups have ended by then, one way or the other.
const STUCK_AFTER: Duration = Duration::from_millis(450);
/// An intent counts for less time than it took to be shown, so all that count have held at one moment.
const FRESH_FOR: Duration = Duration::from_millis(300);
/// A rank that has found a circle goes on showing its intent, so that the others find it too.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
struct Intent {
    call: String,
    child: Name,
    /// A bit for each of the parent's ranks.
    members: Vec<u8>,
}

impl Intent {
    fn needs(&self, rank: usize) -> bool {
        self.members.get(rank / 8).is_some_and(|byte| byte >> (rank % 8) & 1 == 1)
    }
}

pub(super) struct Intents<'a> {
    parent: &'a Parent<'a>,
    /// In the parent, as all ranks here are.
    rank: usize,
    own: Option<Intent>,
    started: Instant,
    /// Those that differ from this rank's, each with a time when it held.
    others: Mutex<BTreeMap<usize, (Intent, Instant)>>,
    circle: OnceLock<(Failure, Instant)>,
}

impl<'a> Intents<'a> {
    pub fn new(parent: &'a Parent<'a>, rank: usize) -> Self {
        let mut members = vec![0; parent.members.len().div_ceil(8)];
        parent.ranks.iter().for_each(|rank| members[rank / 8] |= 1 << (rank % 8));
        let own = parent.intent.map(|(call, id)| Intent { call: call.into(), child: name_of(&id.secret), members });
        Self { parent, rank, own, started: Instant::now(), others: Mutex::default(), circle: OnceLock::new() }
    }

    fn shown(&self) -> Option<&Intent> {
        self.own.as_ref().filter(|_| self.started.elapsed() >= STUCK_AFTER)
    }

    fn note(&self, rank: usize, intent: Intent, held: Instant) {
        if self.own.as_ref().is_some_and(|own| own.child != intent.child) {
            lock(&self.others).insert(rank, (intent, held));
        }
    }

    /// Answers the ranks of other hosts.
    pub fn answer(&self, poller: &Poller) {
        while self.shown().is_none() && poller.pause() {}
        let (Some(own), Some(control_plane)) = (self.shown(), self.parent.control_plane) else { return };
        // Without it, the others take this rank for a slow one.
        let Ok(inbox) = control_plane.open_intent_inbox() else { return };
        while poller.goes_on() {
            sleep_on([inbox.alarm()], Some(PATIENCE));
            inbox.callers().into_iter().for_each(|caller| drop(caller.answer(own)));
        }
    }

    /// Asks a rank of another host.
    pub fn ask(&self, rank: usize, poller: &Poller) {
        let asked = Instant::now();
        if let Some(control_plane) = self.shown().and(self.parent.control_plane)
            && let Some(intent) = control_plane.intent_of(rank, &|| poller.goes_on())
        {
            self.note(rank, intent, asked);
        }
    }

    /// A circle can pass through ranks that this one leaves out. They may be stopped or cut off, so none gets long.
    pub fn ask_the_excluded(&self, poller: &Poller) {
        let (Some(own), Some(control_plane)) = (&self.own, self.parent.control_plane) else { return };
        while poller.pause() {
            let is_needed = |rank: usize| lock(&self.others).values().any(|(intent, _)| intent.needs(rank));
            for rank in (0..self.parent.members.len()).filter(|&rank| !own.needs(rank) && is_needed(rank)) {
                let asked = Instant::now();
                let goes_on = || poller.goes_on() && asked.elapsed() < FRESH_FOR / 2;
                control_plane.intent_of(rank, &goes_on).into_iter().for_each(|intent| self.note(rank, intent, asked));
            }
        }
    }

    /// One round: shows this rank's intent to its host, and reads theirs.
    pub fn find_circle(&self) -> Option<Failure> {
        let (own, block) = (self.shown()?, self.parent.control_block);
        block.show_intent(&encode(own));
        for local_rank in 0..block.layout().size() {
            let now = Instant::now();
            if let Some((bytes, age)) = block.intent(local_rank).filter(|(_, age)| *age < FRESH_FOR)
                && let Ok(intent) = postcard::from_bytes(&bytes)
            {
                self.note(block.world_rank(local_rank), intent, now - age);
            }
        }
        if self.circle.get().is_none()
            && let Some(circle) = self.search(own).filter(|circle| !self.is_about_to_end(circle))
        {
            self.circle.get_or_init(|| (self.explain(circle), Instant::now()));
        }
        self.circle.get().filter(|(_, found)| found.elapsed() >= LINGER).map(|(failure, _)| failure.clone())
    }

    /// Whether the lists differ in a rank that is gone. Whoever needs that will fail, and may then try the other's list.
    fn is_about_to_end(&self, circle: &[(usize, Intent)]) -> bool {
        let is_disputed =
            |rank: &usize| circle.iter().any(|(_, intent)| intent.needs(*rank) != circle[0].1.needs(*rank));
        let is_on_circle = |rank: &usize| circle.iter().any(|(on, _)| on == rank);
        let mut disputed = (0..self.parent.members.len()).filter(|rank| is_disputed(rank) && !is_on_circle(rank));
        disputed.any(|rank| self.parent.is_gone(rank))
    }

    /// The shortest way from this rank back to it, on which each rank needs the next and is in another child.
    fn search(&self, own: &Intent) -> Option<Vec<(usize, Intent)>> {
        let mut others = lock(&self.others);
        others.retain(|_, (_, held)| held.elapsed() < FRESH_FOR);
        let (mut ways, mut reached) = (VecDeque::from([vec![(self.rank, own)]]), BTreeSet::from([own.child]));
        while let Some(way) = ways.pop_front() {
            let (_, last) = way[way.len() - 1];
            if way.len() > 1 && last.needs(self.rank) {
                return Some(way.into_iter().map(|(rank, intent)| (rank, intent.clone())).collect());
            }
            for (&rank, (intent, _)) in others.iter() {
                if last.needs(rank) && reached.insert(intent.child) {
                    ways.push_back([&way[..], &[(rank, intent)]].concat());
                }
            }
        }
        None
    }

    fn explain(&self, mut circle: Vec<(usize, Intent)>) -> Failure {
        let lowest = (0..circle.len()).min_by_key(|&index| circle[index].0).unwrap_or(0);
        circle.rotate_left(lowest);
        let line = |(index, (rank, intent)): (usize, &(usize, Intent))| {
            let excluded = Vec::from_iter((0..self.parent.members.len()).filter(|&rank| !intent.needs(rank)));
            let list = if excluded.is_empty() { String::new() } else { format!(" without {}", name_ranks(&excluded)) };
            let (who, next) = (self.parent.members[*rank].describe(*rank), circle[(index + 1) % circle.len()].0);
            format!("\n  {who} waits in {}{list}, for {}", intent.call, self.parent.members[next].alias.name(next))
        };
        let calls: String = circle.iter().enumerate().map(line).collect();
        Failure::deadlock(&self.parent.control_block.layout().name(), circle.iter().map(|hop| hop.0).collect(), &calls)
    }
}
