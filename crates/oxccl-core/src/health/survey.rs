//! Follows waits from one communicator to the next on this host, for warnings and for `oxccl status`.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use oxccl_bootstrap::status::{CommStatus, RankState, RankStatus};
use oxccl_bootstrap::{Label, Wait, Waiting};
use oxccl_plan::{Collective, Fingerprint};

use crate::health::waits::Need;

/// Ranks are read one after another, so a circle of short waits may never have existed.
const TIME_TO_BELIEVE_A_CIRCLE: Duration = Duration::from_secs(1);

const LINES_OF_CALLS: usize = 3;

/// One rank of one communicator: an index into [`Survey::comms`], and one into that communicator's ranks.
pub type RankEntry = (usize, usize);

/// Communicators as they were at about one moment.
pub struct Survey {
    /// The part of each that is on this host.
    pub comms: Vec<CommStatus>,
}

impl Survey {
    /// The rank in an entry.
    pub fn rank(&self, (comm, index): RankEntry) -> &RankStatus {
        &self.comms[comm].ranks[index]
    }

    /// All entries of a communicator.
    pub fn entries(&self, comm: usize) -> impl Iterator<Item = RankEntry> + use<> {
        (0..self.comms[comm].ranks.len()).map(move |index| (comm, index))
    }

    /// The entry of a communicator's `rank`, if that is on this host.
    pub fn entry(&self, comm: usize, rank: usize) -> Option<RankEntry> {
        self.entries(comm).find(|&entry| self.rank(entry).rank == rank)
    }

    /// What a rank waits in, unless its communicator has failed.
    pub fn waiting(&self, entry: RankEntry) -> Option<&Waiting> {
        self.rank(entry).waiting.as_ref().filter(|_| self.comms[entry.0].failure.is_none())
    }

    /// The entries of the same program, this one among them. Ranks that are threads of one process are told apart by
    /// who made their communicators.
    fn same_program(&self, entry: RankEntry) -> impl Iterator<Item = RankEntry> {
        let own = self.rank(entry);
        let is_in_process = move |other: &RankStatus| is_known(own) && other.member.process == own.member.process;
        let is_alone = move |comm: usize| self.comms[comm].ranks.iter().filter(|rank| is_in_process(rank)).count() == 1;
        let all = (0..self.comms.len()).flat_map(|comm| self.entries(comm));
        all.filter(move |&other| {
            let rank = self.rank(other);
            is_in_process(rank)
                && (rank.maker.is_some() && rank.maker == own.maker
                    || other == entry
                    || is_alone(entry.0) && is_alone(other.0))
        })
    }

    /// Where a rank's program is blocked: in this very entry, or else in any others.
    pub fn blocked_in(&self, entry: RankEntry) -> Vec<RankEntry> {
        match self.waiting(entry) {
            Some(_) => vec![entry],
            None => self.same_program(entry).filter(|&other| self.waiting(other).is_some()).collect(),
        }
    }

    /// The entries on this host that a rank waits for.
    pub fn awaited(&self, entry: RankEntry) -> impl Iterator<Item = RankEntry> {
        let ranks = self.waiting(entry).into_iter().flat_map(|waiting| &waiting.awaited);
        ranks.filter_map(move |&rank| self.entry(entry.0, rank))
    }

    /// Whether a rank that is waited for is the end of a chain of waits.
    pub fn is_cause(&self, entry: RankEntry) -> bool {
        self.rank(entry).is_stopped || self.blocked_in(entry).is_empty()
    }

    /// Each rank that the `first` pairs lead to, nearest first, behind one that waits for it.
    pub fn follow(&self, first: impl IntoIterator<Item = (RankEntry, RankEntry)>) -> Vec<(RankEntry, RankEntry)> {
        let (mut next, mut seen, mut found) = (VecDeque::from_iter(first), BTreeSet::new(), Vec::new());
        while let Some((waiter, entry)) = next.pop_front() {
            if seen.insert(entry) {
                found.push((waiter, entry));
                for blocked in self.blocked_in(entry).into_iter().filter(|_| !self.rank(entry).is_stopped) {
                    next.extend(self.awaited(blocked).map(|awaited| (blocked, awaited)));
                }
            }
        }
        found
    }

    /// Whether a rank's wait leads back to itself, through long waits alone, and to nobody who could end it.
    pub fn is_in_circle(&self, entry: RankEntry) -> bool {
        let reached = self.follow(self.awaited(entry).map(|awaited| (entry, awaited)));
        let is_stuck = |blocked: RankEntry| {
            self.waiting(blocked).is_some_and(|waiting| {
                waiting.age >= TIME_TO_BELIEVE_A_CIRCLE && self.awaited(blocked).count() == waiting.awaited.len()
            })
        };
        // Ranks in one collective can wait for one another only because all wait for a late one.
        reached.iter().all(|&(_, it)| !self.is_cause(it) && self.blocked_in(it).into_iter().all(is_stuck))
            && reached.iter().any(|&(_, other)| self.blocked_in(other).contains(&entry))
    }

    /// As "rank 3 (host node7, pid 4112)".
    pub fn describe(&self, entry: RankEntry) -> String {
        let status @ RankStatus { rank, member, .. } = self.rank(entry);
        if is_known(status) { member.describe(*rank) } else { format!("rank {rank}") }
    }

    /// As "waits in call 2, barrier(), on "tp" for rank 1", of an entry that is waiting.
    pub fn describe_wait(&self, entry: RankEntry) -> String {
        let Some(waiting) = self.waiting(entry) else { return String::new() };
        let call = describe_call(waiting.wait, waiting.label.as_ref());
        format!("waits in {call} on {:?} for {}", self.comms[entry.0].name, waiting.name_awaited())
    }

    /// Where a rank's program last made a call on any communicator, if it has said so.
    pub fn last_label(&self, entry: RankEntry) -> Option<&Label> {
        let labels = self.same_program(entry).filter_map(|entry| self.rank(entry).last_label.as_ref());
        labels.max_by_key(|(stamp, _)| stamp).map(|(_, label)| label)
    }

    /// What a rank's program is doing, to follow "it".
    pub fn describe_doing(&self, entry: RankEntry) -> String {
        let (rank, blocked) = (self.rank(entry), self.blocked_in(entry));
        let last = self.last_label(entry).map_or(String::new(), |label| match &*label.site {
            "" => format!(", last in {}", label.name),
            site => format!(", last at {site}"),
        });
        match rank.state {
            RankState::Absent if !is_known(rank) => "has not arrived at set-up".into(),
            RankState::Left => "has left".into(),
            RankState::Dead => "is dead".into(),
            _ if rank.is_stopped => format!("is stopped{last}"),
            RankState::Absent if blocked.is_empty() => format!("has not arrived at set-up{last}"),
            _ if blocked.is_empty() => format!("is not waiting{last}"),
            _ => Vec::from_iter(blocked.iter().map(|&it| self.describe_wait(it))).join(", and "),
        }
    }

    /// Why `waiter` has to wait for `entry`, in a sentence.
    pub fn explain(&self, (waiter, entry): (RankEntry, RankEntry)) -> String {
        let (who, name, doing) = (self.describe(entry), &self.comms[entry.0].name, self.describe_doing(entry));
        let (own, other) = (self.rank(waiter), self.rank(entry));
        let is_alive = is_known(other) && matches!(other.state, RankState::Joined | RankState::Absent);
        let Some(waiting) = own.waiting.as_ref().filter(|_| is_alive) else {
            return format!("{who} of {name:?} {doing}");
        };
        let identity = |waiting: &Waiting| (waiting.wait.number, waiting.wait.call);
        let has_reached = other.waiting.as_ref().is_some_and(|theirs| identity(theirs) == identity(waiting))
            || !own.has_gpu && is_collective(waiting.wait) && other.collectives >= own.collectives;
        format!(
            "{who} {} {} on {name:?}; it {doing}",
            if has_reached { "is in" } else { "has not reached" },
            goal(waiting)
        )
    }
}

/// A rank that has not arrived at set-up is, if it comes from a parent communicator.
fn is_known(rank: &RankStatus) -> bool {
    rank.member.process != 0
}

fn is_pairwise(wait: Wait) -> bool {
    Need { call: wait.call, ..Need::default() }.pairwise().is_some()
}

fn is_collective(wait: Wait) -> bool {
    wait.call != 0 && !is_pairwise(wait)
}

/// A line for each of a rank's last few runs of equal calls, newest first.
pub fn describe_last_calls(rank: &RankStatus) -> String {
    let (mut last, mut lines) = (rank.call_count, String::new());
    for run in rank.last_calls.chunk_by(PartialEq::eq).rev().take(LINES_OF_CALLS) {
        let (first, (call, label)) = ((last + 1).saturating_sub(run.len() as u64), &run[0]);
        let numbers = if first == last { format!("#{last}") } else { format!("#{first}-{last}") };
        lines += &format!("\n    {numbers} {}", Fingerprint(*call));
        lines.extend(label.iter().map(|label| format!("   {label}")));
        last = first.saturating_sub(1);
    }
    lines
}

/// What those who are waited for must reach, in a word or two.
pub fn goal(waiting: &Waiting) -> String {
    let own = waiting.label.as_ref().map(|label| &*label.name).filter(|name| !name.is_empty());
    let name = own.or(Fingerprint(waiting.wait.call).call().map(|call| call.name()));
    match name {
        Some(name) if is_pairwise(waiting.wait) || ["send", "recv"].contains(&name) => format!("its side of {name}"),
        name => name.unwrap_or("that call").into(),
    }
}

/// Collectives are numbered for each communicator, and messages for each pair of ranks. It ends with a comma.
pub fn describe_call(wait: Wait, label: Option<&Label>) -> String {
    let call = Fingerprint(wait.call);
    let plain = match call.call().map(|call| call.collective) {
        Some(Collective::WaitSignal) => call.to_string(),
        Some(Collective::Send | Collective::Recv) => format!("message {}, {call}", wait.number),
        None if call.group_size().is_none() => call.to_string(),
        _ => format!("call {}, {call}", wait.number),
    };
    let Some(label @ Label { name, site }) = label else { return format!("{plain},") };
    let at = if site.is_empty() { String::new() } else { format!(" at {site},") };
    match name {
        // The message that carries a user's send may be a header, on a communicator with other numbers.
        _ if !name.is_empty() && !is_collective(wait) => format!("{label},"),
        _ if name.is_empty() || call.call().is_some_and(|own| own.name() == name) => format!("{plain},{at}"),
        _ => format!("{name} ({plain}),{at}"),
    }
}
