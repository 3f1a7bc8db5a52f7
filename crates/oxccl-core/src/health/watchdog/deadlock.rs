//! Finds circles of waits, by probes that go from each waiting rank to those that it waits for.
//!
//! A rank passes a probe on only if it has not started the call that the sender needs, and is itself blocked. A probe
//! that comes back has found a circle, if all on its way were blocked at one moment and have looked in vain since. So no
//! rank that is merely slow or stopped is ever on one.
//!
//! Waits have random ids, and a probe ends at a wait with a higher id than its origin's. One probe goes round each
//! circle, and all others end after a few hops.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Alias, Failure, Label, Wait};
use oxccl_plan::{Collective, Fingerprint};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::log::logged;
use crate::health::Health;
use crate::health::notes::{MOST_PROBE_BYTES, Note};
use crate::health::survey::describe_call;
use crate::health::waits::{Blocked, Need, Waiter};

/// How long all waits of a circle must have lasted together.
const SETTLED: Duration = Duration::from_millis(300);
/// The same for a warning, where another thread or stream could still end one of them.
const WARN_AFTER: Duration = Duration::from_secs(3);
/// The least time between a wait's probes. It grows with the wait.
const PERIOD: Duration = Duration::from_millis(100);
/// How many of a group's sends and receives one probe follows.
const FAN_OUT: usize = 4;
const MOST_LINES: usize = 16;
const REMEMBERED_PROBES: usize = 256;

/// The ranks of this process, since a circle can pass from one communicator to another.
static RANKS: Mutex<Vec<Weak<Health>>> = Mutex::new(Vec::new());

#[derive(Clone, Serialize, Deserialize)]
struct Probe {
    /// The id of the wait that it started from, and that wait's age at the time.
    origin: u64,
    sent: Duration,
    /// Over the waits on its way: the least age, and the longest time since a look.
    least_age: Duration,
    most_stale: Duration,
    /// Whether it has met more than ranks in one collective, which wait for one another all the time.
    leaves_a_call: bool,
    /// Whether no other thread or stream could end a wait on its way.
    is_certain: bool,
    /// The first hops, and how many there have been.
    hops: Vec<Hop>,
    length: usize,
    /// The last hop's rank, waiter and need. Of the ranks that get a collective's probe, its peer is only one.
    last: (usize, Waiter, Need),
}

#[derive(Clone, Serialize, Deserialize)]
struct Hop {
    rank: usize,
    need: Need,
    label: Option<Label>,
    /// Those of the rank and of its peer.
    aliases: [Alias; 2],
    /// Empty while the probe is certain, and so has been in no other.
    communicator: String,
}

pub fn register(health: &Arc<Health>) {
    let mut ranks = RANKS.lock();
    ranks.retain(|other| other.strong_count() > 0);
    ranks.push(Arc::downgrade(health));
}

/// Sends this rank's own probes.
pub fn tick(health: &Arc<Health>) {
    let blocked = [Waiter::Thread, Waiter::Kernel].map(|waiter| Some((waiter, health.waits.get(waiter)?)));
    let Some(age) = blocked.iter().flatten().map(|(_, blocked)| blocked.since.elapsed()).min() else { return };
    if health.waits.probes.lock().last_sent.is_some_and(|last| last.elapsed() < PERIOD.max(age / 16).min(10 * PERIOD)) {
        return;
    }
    health.waits.probes.lock().last_sent = Some(Instant::now());
    for (waiter, blocked) in blocked.into_iter().flatten() {
        let probe = Probe {
            origin: blocked.id,
            sent: blocked.since.elapsed(),
            least_age: Duration::MAX,
            most_stale: Duration::ZERO,
            leaves_a_call: false,
            is_certain: true,
            hops: Vec::new(),
            length: 0,
            last: (health.rank_table.rank, waiter, Need::default()),
        };
        send(health, waiter, &blocked, probe);
    }
}

/// Passes on a probe that has come.
pub fn receive(health: &Arc<Health>, probe: &[u8]) {
    let Ok(mut probe) = postcard::from_bytes::<Probe>(probe) else { return };
    let ((from, waiter, need), rank) = (probe.last, health.rank_table.rank);
    let joiner = health.waits.get(Waiter::Joiner);
    if from >= health.rank_table.members.len() || waiter == Waiter::Joiner && joiner.is_some() {
        return;
    }
    let length = probe.length;
    probe
        .hops
        .get_mut(length.wrapping_sub(1))
        .into_iter()
        .for_each(|hop| (hop.need.peer, hop.aliases[1]) = (rank, health.rank_table.alias(rank)));
    let counterpart = if waiter == Waiter::Kernel { Waiter::Kernel } else { Waiter::Thread };
    let own = health.waits.get(counterpart);
    let is_alike = |own: &Need| own.pairwise().is_none() && (own.call == 0) == (need.call == 0);
    let in_same_kind = own.iter().flat_map(|own| &own.needs).find(|own| is_alike(own));
    let started = started(health, probe.last, own.as_ref());
    if let Some(own) = in_same_kind.filter(|_| waiter != Waiter::Joiner && need.pairwise().is_none()) {
        // One way through a collective leads to a rank that it lacks. All ways would reach every rank.
        if need.peer != rank || own.number > need.number {
            return;
        }
    } else if started.is_some_and(|started| started >= need.number) {
        return;
    } else {
        probe.leaves_a_call = true;
    }
    match (own, joiner) {
        (Some(own), _) => follow(health, counterpart, &own, probe),
        (None, Some(joiner)) if counterpart == Waiter::Thread => follow(health, Waiter::Joiner, &joiner, probe),
        _ => follow_elsewhere(health, probe),
    }
}

/// The number of the last call that this rank has started of the kind that `from` needs of it. Where memory is shared
/// nothing is ever on its way, so there it only matters whether this rank is in such a call now.
fn started(health: &Health, (from, waiter, need): (usize, Waiter, Need), own: Option<&Blocked>) -> Option<u64> {
    let on_gpu = waiter == Waiter::Kernel;
    match need.pairwise() {
        _ if waiter == Waiter::Joiner => None,
        Some(Collective::WaitSignal) => health.waits.raised.lock().get(&(from, need.detail)).copied(),
        Some(kind) if health.local_ranks(on_gpu).contains(&from) => {
            let counterpart = if kind == Collective::Send { Collective::Recv } else { Collective::Send };
            let matches = |own: &Need| own.peer == from && own.pairwise() == Some(counterpart);
            own?.needs.iter().any(matches).then_some(u64::MAX)
        }
        Some(kind) => {
            let [started, credit] = health.transfers_across(waiter, from, kind == Collective::Recv);
            // A small send needs no receive, but only room, and the credit for that may be on its way.
            Some(if kind == Collective::Send && credit >= need.detail { u64::MAX } else { started })
        }
        None if need.call != 0 => Some(health.control_plane.as_ref()?.latest_collective(on_gpu)),
        None => Some(health.control_plane.as_ref().filter(|_| need.number > 0)?.latest_step()),
    }
}

/// The rank is not blocked where it is needed. Its program may be held up by any other wait of its own.
fn follow_elsewhere(health: &Arc<Health>, mut probe: Probe) {
    if std::mem::take(&mut probe.is_certain) {
        probe.hops.iter_mut().for_each(|hop| hop.communicator = health.rank_table.short_name());
    }
    let members = &health.rank_table.members;
    let process = members[health.rank_table.rank].process;
    // Ranks that are threads of one process, whatever hosts they name, are told apart by who made their communicators.
    let is_alone = members.iter().filter(|member| member.process == process).count() == 1;
    let ranks: Vec<_> = RANKS.lock().iter().filter_map(Weak::upgrade).collect();
    for other in ranks.iter().filter(|other| is_alone || other.maker == health.maker) {
        for waiter in [Waiter::Thread, Waiter::Kernel, Waiter::Joiner] {
            if let Some(blocked) = other.waits.get(waiter).filter(|_| !other.control_block.has_failed()) {
                follow(other, waiter, &blocked, probe.clone());
            }
        }
    }
}

fn follow(health: &Health, waiter: Waiter, blocked: &Blocked, probe: Probe) {
    if blocked.id == probe.origin {
        return conclude(health, blocked, probe);
    }
    let (mut probes, key) = (health.waits.probes.lock(), (probe.origin, probe.sent, waiter));
    if (waiter == Waiter::Joiner || blocked.id < probe.origin) && !probes.passed.contains(&key) {
        probes.passed.truncate(REMEMBERED_PROBES - 1);
        probes.passed.push_front(key);
        drop(probes);
        send(health, waiter, blocked, probe);
    }
}

fn send(health: &Health, waiter: Waiter, blocked: &Blocked, mut probe: Probe) {
    probe.least_age = probe.least_age.min(blocked.since.elapsed());
    probe.most_stale = probe.most_stale.max(blocked.looked_after().elapsed());
    if probe.least_age < probe.most_stale + SETTLED {
        return;
    }
    // A kernel's sends may be held back until its collective can go on, so only the collective is followed.
    let (mut together, mut pairwise): (Vec<Need>, Vec<_>) =
        blocked.needs.iter().partition(|it| it.pairwise().is_none());
    if waiter == Waiter::Joiner {
        // The others would have to be connected first. Those on the probe's way are known to be elsewhere.
        let first = probe.hops.first().filter(|_| probe.is_certain).map(|hop| hop.rank);
        together.retain(|need| Some(need.peer) == first || need.peer == probe.last.0);
    }
    let random = RandomState::new().hash_one(probe.sent) as usize;
    if let Some(&chosen) = together.get(random % together.len().max(1)) {
        return deliver(health, (waiter, &blocked.label), chosen, &together, probe);
    }
    let turn = random % pairwise.len().max(1);
    pairwise.rotate_left(turn);
    for &need in pairwise.iter().take(FAN_OUT) {
        deliver(health, (waiter, &blocked.label), need, &[need], probe.clone());
    }
}

fn deliver(health: &Health, (waiter, label): (Waiter, &str), need: Need, to: &[Need], mut probe: Probe) {
    let rank_table = &health.rank_table;
    if probe.hops.len() == probe.length && probe.length < MOST_LINES {
        let communicator = if probe.is_certain { String::new() } else { rank_table.short_name() };
        let (rank, aliases) = (rank_table.rank, [rank_table.rank, need.peer].map(|rank| rank_table.alias(rank)));
        let label = match need.call {
            0 => Some(Label { name: label.into(), ..Label::default() }),
            call => rank_table.label_of(rank, Fingerprint(call)),
        };
        probe.hops.push(Hop { rank, need, label, aliases, communicator });
    }
    (probe.length, probe.last) = (probe.length.saturating_add(1), (rank_table.rank, waiter, need));
    let note = loop {
        match postcard::to_stdvec(&probe).expect("plain data always encodes") {
            note if note.len() <= MOST_PROBE_BYTES => break note,
            _ => probe.hops.pop(),
        };
    };
    health.send_note(to.iter().map(|need| need.peer), &Note::Probe(note));
}

fn conclude(health: &Health, blocked: &Blocked, mut probe: Probe) {
    let round_trip = blocked.since.elapsed().saturating_sub(probe.sent);
    let together = probe.least_age.saturating_sub(probe.most_stale).saturating_sub(round_trip);
    if !probe.leaves_a_call || together < SETTLED {
        return;
    }
    let (rank_table, own_call) = (&health.rank_table, blocked.needs[0].call);
    if probe.hops.len() == probe.length {
        let lowest = (0..probe.length).min_by_key(|&index| probe.hops[index].rank).unwrap_or(0);
        probe.hops.rotate_left(lowest);
    }
    probe.hops.retain(|hop| !probe.is_certain || hop.rank < rank_table.members.len());
    let line = |Hop { rank, need, label, aliases, communicator }: &Hop| {
        let wait = Wait { number: need.number, call: need.call, missing: 0 };
        let (call, peer) = (describe_call(wait, label.as_ref()), aliases[1].name(need.peer));
        match probe.is_certain {
            true => format!("\n  {} waits in {call} for {peer}", rank_table.describe(*rank)),
            false => {
                format!("\n  {} of communicator {communicator:?} waits in {call} for {peer}", aliases[0].name(*rank))
            }
        }
    };
    let mut calls: String = probe.hops.iter().map(line).collect();
    if probe.length > probe.hops.len() {
        calls += &format!("\n  and {} more", probe.length - probe.hops.len());
    }
    if probe.is_certain {
        let ranks = probe.hops.iter().map(|hop| hop.rank).collect();
        health.control_block.fail(Failure::deadlock(&rank_table.name.get(), ranks, &calls));
    } else if together >= WARN_AFTER && health.waits.probes.lock().warned_of.insert(own_call) {
        let (who, name) = (rank_table.describe(rank_table.rank), &rank_table.name);
        logged(|| {
            tracing::warn!(
                "{who} of communicator {name:?} has been in a circle of waits for {together:.1?}. It is a deadlock \
                 unless another thread or stream makes one of the missing calls:{calls}"
            );
        });
    }
}
