//! Communicators made from another: split, shrink and grow.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Alias, MAX_RANKS, Member, Parent};
use parking_lot::Mutex;

use crate::config::log::logged;
use crate::health::notes::Note;
use crate::health::waits::{Need, Waiter};
use crate::health::{Health, OnInvitation, deaths};
use crate::{Communicator, Config, Error, Result, UniqueId};

/// With only the other of the two `ranks`: makes a communicator of them, once for each order of the two. Any thread may
/// do so at any time, beside the calls of `comm`. The first of the two invites the second.
pub fn pair(comm: &Communicator, ranks: [usize; 2], config: Config) -> Result<Communicator> {
    comm.0.check_process()?;
    comm.join_subset("pair", &comm.0.id.derive(format_args!("pair {ranks:?}")), &ranks, config)
}

/// Has the rank's watchdog tell `hook`, at least once, of each rank that invites this one to a [`pair`]. An earlier hook
/// is not running once this returns.
pub fn on_invitation(comm: &Communicator, hook: Option<OnInvitation>) {
    *comm.0.health.on_invitation.lock() = hook;
}

impl Communicator {
    /// With all ranks: makes a communicator for each `color`.
    pub fn split(&self, color: Option<u32>, key: i64, config: Config) -> Result<Option<Self>> {
        let choices = self.0.lock()?.all_gather("split", &(color, key));
        let choices = choices.map_err(|failure| self.0.health.fail_here(failure))?;
        let id = self.take_child_id("split".into());
        let Some(color) = color else { return Ok(None) };
        let mut members: Vec<_> = (0..self.size()).filter(|&rank| choices[rank].0 == Some(color)).collect();
        members.sort_by_key(|&rank| choices[rank].1);
        self.join_subset("split", &id.derive(format_args!("{color}")), &members, config).map(Some)
    }

    /// With all ranks but the `excluded`: makes a communicator of them, even if this one has failed.
    pub fn shrink(&self, excluded: &[usize], config: Config) -> Result<Self> {
        self.0.check_process()?;
        if let Some(&rank) = excluded.iter().find(|&&rank| rank >= self.size() || rank == self.rank()) {
            let why = if rank == self.rank() { "is the caller" } else { "does not exist" };
            return Err(Error::argument(format!("shrink: the excluded rank {} {why}", rank as isize)));
        }
        let excluded = BTreeSet::from_iter(excluded.iter().copied());
        let survivors: Vec<_> = (0..self.size()).filter(|rank| !excluded.contains(rank)).collect();
        self.join_subset("shrink", &self.take_child_id(format!("shrink without {excluded:?}")), &survivors, config)
    }

    /// The id with which newcomers join the next [`Self::grow`].
    pub fn growth_id(&self) -> UniqueId {
        let id = self.next_growth();
        if let Some(control_plane) = &self.0.health.control_plane {
            return UniqueId(control_plane.rooted_at(0, &id.0));
        }
        let mut invitation = self.0.invitation.lock();
        let given = invitation.filter(|given| given.0.is_for_same_comm(&id.0));
        // A process that cannot listen can still take in newcomers from its own machine.
        *invitation.insert(given.unwrap_or_else(|| id.served_here(&self.0.config.settings).unwrap_or(id)))
    }

    pub(crate) fn next_growth(&self) -> UniqueId {
        self.child_id(&self.0.offspring.lock(), "grow")
    }

    /// With all ranks: makes a communicator of them and of newcomers.
    pub fn grow(&self, size: usize, config: Config) -> Result<Self> {
        if size <= self.size() {
            return Err(Error::argument(format!(
                "grow: the new size, {size}, must be above the present {}",
                self.size()
            )));
        }
        self.check()?;
        let id = self.take_child_id("grow".into());
        let id = match &self.0.health.control_plane {
            Some(control_plane) => UniqueId(control_plane.rooted_at(0, &id.0)),
            None => self.first_invitation(&id)?.unwrap_or(id),
        };
        self.join_as_child("grow", &id, &Vec::from_iter(0..self.size()), size, config)
    }

    /// With all ranks: `id` as the lowest rank that has given it out serves it, which is where newcomers call.
    fn first_invitation(&self, id: &UniqueId) -> Result<Option<UniqueId>> {
        let own = self.0.invitation.lock().filter(|given| given.0.is_for_same_comm(&id.0));
        let all = self.0.lock()?.all_gather("grow", &own.map(|given| given.to_bytes().to_vec()));
        let mut given = all.map_err(|failure| self.0.health.fail_here(failure))?.into_iter().flatten();
        given.find_map(|bytes| bytes.try_into().ok()).as_ref().map(UniqueId::from_bytes).transpose()
    }

    /// Ranks find a child's id without talking, by counting the earlier children that were made in the same way.
    fn child_id(&self, offspring: &[String], label: &str) -> UniqueId {
        let earlier = offspring.iter().filter(|other| *other == label).count();
        self.0.id.derive(format_args!("{label} {earlier}"))
    }

    fn take_child_id(&self, label: String) -> UniqueId {
        let mut offspring = self.0.offspring.lock();
        let id = self.child_id(&offspring, &label);
        offspring.push(label);
        id
    }

    fn join_subset(&self, call: &str, id: &UniqueId, members: &[usize], config: Config) -> Result<Self> {
        let spans_hosts = |hosts: &[u32]| members.iter().any(|&member| hosts[member] != hosts[self.rank()]);
        let plane = self.0.health.control_plane.as_ref().filter(|plane| spans_hosts(plane.hosts()));
        let id = plane.map_or(*id, |plane| UniqueId(plane.rooted_at(members[0], &id.0)));
        self.join_as_child(call, &id, members, members.len(), config)
    }

    /// Joins a communicator whose first ranks are `ranks` of this one. An error counts in this one's ranks, since the
    /// program never gets the other.
    fn join_as_child(
        &self,
        call: &str,
        id: &UniqueId,
        ranks: &[usize],
        size: usize,
        mut config: Config,
    ) -> Result<Self> {
        let Health { control_block, control_plane, rank_table, waits, .. } = &*self.0.health;
        // A shrink is the way on from a failure. In the other calls, some ranks may have met it and so will not come.
        let had_failed = control_block.has_failed();
        let obstacle = || control_block.failure().filter(|it| call != "shrink" || !had_failed && it.is_deadlock());
        // The making of a pair holds up none of this communicator's calls, so it is on no circle of their waits.
        let waits = Some(waits).filter(|_| call != "pair");
        let (started, next_invitation) = (Instant::now(), Mutex::new(Duration::ZERO));
        let invite = || {
            let (waited, mut next) = (started.elapsed(), next_invitation.lock());
            if call == "pair" && ranks[0] == self.rank() && waited >= *next {
                self.0.health.send_note([ranks[1]], &Note::Invitation(self.rank()));
                *next = waited + (waited / 4).min(Duration::from_secs(1));
            }
        };
        invite();
        let on_wait = || {
            invite();
            let others = ranks.iter().filter(|&&peer| peer != self.rank());
            let needs = others.map(|&peer| Need { peer, ..Need::default() });
            waits.inspect(|waits| waits.show(Waiter::Joiner, call, needs.collect()));
            obstacle()
        };
        // The ranks of a split have all been heard from already, and those of a pair cannot mean different ones.
        let intent = matches!(call, "shrink" | "grow").then_some((call, &id.0));
        let (control_plane, members) = (control_plane.as_deref(), &rank_table.members);
        let parent = Parent { control_block, control_plane, members, ranks, intent, on_wait: &on_wait };
        let rank = ranks.iter().position(|&rank| rank == self.rank()).expect("the caller is a member");
        config.alias.global = config.alias.global.or(self.0.config.alias.global);
        let expected = |&rank: &usize| {
            let alias = Alias { group: config.alias.group.map(|_| rank as u32), ..members[rank].alias };
            Member { alias, ..members[rank].clone() }
        };
        config.expected = ranks.iter().take(MAX_RANKS).map(expected).collect();
        let child = logged(|| Self::connect(Some(parent), id, rank, size, config.device(self.device())));
        waits.inspect(|waits| waits.clear(Waiter::Joiner));
        child.map_err(|error| {
            if obstacle().is_some() {
                return self.0.health.error();
            }
            let mut failure = error.into_failure();
            let mut blamed = Vec::from_iter(failure.ranks.iter().map(|&rank| *ranks.get(rank).unwrap_or(&rank)));
            blamed.sort_unstable();
            if ranks.iter().enumerate().any(|(new, &old)| new != old) && !blamed.is_empty() && !failure.is_deadlock() {
                let (who, name) = (rank_table.name_ranks(&blamed), &rank_table.name);
                failure.message =
                    format!("{call} failed because of {who} of communicator {name:?}. In the new ranks: {failure}");
            }
            failure.ranks = blamed;
            deaths::note(&failure, members);
            Error::of(failure)
        })
    }
}
