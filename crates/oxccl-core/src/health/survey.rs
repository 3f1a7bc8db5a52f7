//! Follows waits from one communicator to the next on this host, for warnings and for `oxccl status`.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use oxccl_bootstrap::status::{RankState, RankStatus, TeamStatus};
use oxccl_bootstrap::{Label, Wait, Waiting};
use oxccl_plan::{Collective, Fingerprint};

use crate::health::waits::Need;

/// Ranks are read one after another, so a circle of short waits may never have existed.
const TIME_TO_BELIEVE_A_CIRCLE: Duration = Duration::from_secs(1);

const LINES_OF_CALLS: usize = 3;

/// One rank of one communicator: an index into [`Survey::teams`], and one into that team's ranks.
pub type Seat = (usize, usize);

/// Communicators as they were at about one moment.
pub struct Survey {
    /// The part of each that is on this host.
    pub teams: Vec<TeamStatus>,
}

impl Survey {
    /// The rank in a seat.
    pub fn rank(&self, (team, index): Seat) -> &RankStatus {
        &self.teams[team].ranks[index]
    }

    /// All seats of a team.
    pub fn seats(&self, team: usize) -> impl Iterator<Item = Seat> + use<> {
        (0..self.teams[team].ranks.len()).map(move |index| (team, index))
    }

    /// The seat of a team's `rank`, if that is on this host.
    pub fn seat(&self, team: usize, rank: usize) -> Option<Seat> {
        self.seats(team).find(|&seat| self.rank(seat).rank == rank)
    }

    /// What a rank waits in, unless its communicator has failed.
    pub fn waiting(&self, seat: Seat) -> Option<&Waiting> {
        self.rank(seat).waiting.as_ref().filter(|_| self.teams[seat.0].failure.is_none())
    }

    /// The seats of the same program, this one among them. Ranks that are threads of one process are told apart by who
    /// made their communicators.
    fn same_program(&self, seat: Seat) -> impl Iterator<Item = Seat> {
        let own = self.rank(seat);
        let is_in_process = move |other: &RankStatus| is_known(own) && other.member.process == own.member.process;
        let is_alone = move |team: usize| self.teams[team].ranks.iter().filter(|rank| is_in_process(rank)).count() == 1;
        let all = (0..self.teams.len()).flat_map(|team| self.seats(team));
        all.filter(move |&other| {
            let rank = self.rank(other);
            is_in_process(rank)
                && (rank.maker.is_some() && rank.maker == own.maker
                    || other == seat
                    || is_alone(seat.0) && is_alone(other.0))
        })
    }

    /// Where a rank's program is blocked: in this very seat, or else in any others.
    pub fn blocked_in(&self, seat: Seat) -> Vec<Seat> {
        match self.waiting(seat) {
            Some(_) => vec![seat],
            None => self.same_program(seat).filter(|&other| self.waiting(other).is_some()).collect(),
        }
    }

    /// The seats on this host that a rank waits for.
    pub fn awaited(&self, seat: Seat) -> impl Iterator<Item = Seat> {
        let ranks = self.waiting(seat).into_iter().flat_map(|waiting| &waiting.awaited);
        ranks.filter_map(move |&rank| self.seat(seat.0, rank))
    }

    /// Whether a rank that is waited for is the end of a chain of waits.
    pub fn is_cause(&self, seat: Seat) -> bool {
        self.rank(seat).is_stopped || self.blocked_in(seat).is_empty()
    }

    /// Each rank that the `first` pairs lead to, nearest first, behind one that waits for it.
    pub fn follow(&self, first: impl IntoIterator<Item = (Seat, Seat)>) -> Vec<(Seat, Seat)> {
        let (mut next, mut seen, mut found) = (VecDeque::from_iter(first), BTreeSet::new(), Vec::new());
        while let Some((waiter, seat)) = next.pop_front() {
            if seen.insert(seat) {
                found.push((waiter, seat));
                for blocked in self.blocked_in(seat).into_iter().filter(|_| !self.rank(seat).is_stopped) {
                    next.extend(self.awaited(blocked).map(|awaited| (blocked, awaited)));
                }
            }
        }
        found
    }

    /// Whether a rank's wait leads back to itself, through long waits alone, and to nobody who could end it.
    pub fn is_in_circle(&self, seat: Seat) -> bool {
        let reached = self.follow(self.awaited(seat).map(|awaited| (seat, awaited)));
        let is_stuck = |blocked: Seat| {
            self.waiting(blocked).is_some_and(|waiting| {
                waiting.age >= TIME_TO_BELIEVE_A_CIRCLE && self.awaited(blocked).count() == waiting.awaited.len()
            })
        };
        // Ranks in one collective can wait for one another only because all wait for a late one.
        reached.iter().all(|&(_, it)| !self.is_cause(it) && self.blocked_in(it).into_iter().all(is_stuck))
            && reached.iter().any(|&(_, other)| self.blocked_in(other).contains(&seat))
    }

    /// As "rank 3 (host node7, pid 4112)".
    pub fn describe(&self, seat: Seat) -> String {
        let status @ RankStatus { rank, member, .. } = self.rank(seat);
        if is_known(status) { member.describe(*rank) } else { format!("rank {rank}") }
    }

    /// As "waits in call 2, barrier(), on "tp" for rank 1", of a seat that is waiting.
    pub fn describe_wait(&self, seat: Seat) -> String {
        let Some(waiting) = self.waiting(seat) else { return String::new() };
        let call = describe_call(waiting.wait, waiting.label.as_ref());
        format!("waits in {call} on {:?} for {}", self.teams[seat.0].name, waiting.name_awaited())
    }

    /// Where a rank's program last made a call on any communicator, if it has said so.
    pub fn last_label(&self, seat: Seat) -> Option<&Label> {
        let labels = self.same_program(seat).filter_map(|seat| self.rank(seat).last_label.as_ref());
        labels.max_by_key(|(stamp, _)| stamp).map(|(_, label)| label)
    }

    /// What a rank's program is doing, to follow "it".
    pub fn describe_doing(&self, seat: Seat) -> String {
        let (rank, blocked) = (self.rank(seat), self.blocked_in(seat));
        let last = self.last_label(seat).map_or(String::new(), |label| match &*label.site {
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

    /// Why `waiter` has to wait for `seat`, in a sentence.
    pub fn explain(&self, (waiter, seat): (Seat, Seat)) -> String {
        let (who, name, doing) = (self.describe(seat), &self.teams[seat.0].name, self.describe_doing(seat));
        let (own, other) = (self.rank(waiter), self.rank(seat));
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
