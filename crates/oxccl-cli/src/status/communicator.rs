//! What `oxccl status` shows of one communicator and of each of its ranks.

use std::collections::BTreeMap;
use std::fmt;

use oxccl_bootstrap::status::{RankState, RankStatus};
use oxccl_bootstrap::{Alias, Label};
use oxccl_core::raw::{RankEntry, Survey, describe_call, describe_last_calls};
use oxccl_plan::Fingerprint;
use serde::Serialize;

use super::watch::{Pace, Watch};
use crate::output;

#[derive(Serialize)]
pub struct Communicator {
    #[serde(skip)]
    pub instance: u64,
    pub job: u32,
    name: String,
    size: usize,
    failure: Option<String>,
    /// The ranks that others wait for, and that are stopped or wait for nobody in this communicator.
    held_up_by: Vec<usize>,
    /// Ranks on other hosts that those here wait for. They may be waiting themselves.
    awaited_elsewhere: Vec<usize>,
    /// Ranks whose waits lie on a circle, which may pass through other communicators.
    deadlocked: Vec<usize>,
    /// With `--watch`: the rank that has kept the others waiting longest.
    comes_last: Option<usize>,
    /// Those on this host.
    ranks: Vec<Rank>,
    #[serde(skip)]
    aliases: BTreeMap<usize, Alias>,
}

#[derive(Serialize)]
struct Rank {
    rank: usize,
    global_rank: Option<u32>,
    host: String,
    pid: u32,
    state: RankState,
    stopped: bool,
    call_count: u64,
    /// Oldest first.
    last_calls: Vec<String>,
    /// Its program's last call on any communicator, in the user's terms.
    last_at: Option<String>,
    waiting: Option<Waiting>,
    /// The other communicators in which its program waits, if it does not wait in this one.
    blocked_in: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pace: Option<Pace>,
    #[serde(skip)]
    words: String,
    #[serde(skip)]
    lines_of_calls: String,
}

#[derive(Serialize)]
struct Waiting {
    number: u64,
    call: String,
    label: Option<String>,
    seconds: f64,
    for_ranks: Vec<usize>,
}

impl Communicator {
    pub fn new(survey: &Survey, comm: usize, job: u32, watch: Option<&Watch>) -> Self {
        let (status, entries) = (&survey.comms[comm], || survey.entries(comm));
        let numbers =
            |entries: &mut dyn Iterator<Item = RankEntry>| entries.map(|entry| survey.rank(entry).rank).collect();
        let holds_up = |&entry: &RankEntry| {
            let (rank, is_awaited) = (survey.rank(entry), entries().any(|it| survey.awaited(it).any(|it| it == entry)));
            rank.state == RankState::Absent || is_awaited && (rank.is_stopped || rank.waiting.is_none())
        };
        let waits = entries().filter_map(|entry| survey.waiting(entry));
        let mut aliases = BTreeMap::from_iter(waits.flat_map(|it| it.awaited.iter().copied().zip(it.aliases.clone())));
        let awaited_elsewhere = aliases.keys().copied().filter(|&rank| survey.entry(comm, rank).is_none()).collect();
        aliases.extend(status.ranks.iter().map(|rank| (rank.rank, rank.member.alias)));
        let pace = |index| watch?.pace(status.instance, index);
        let ranks: Vec<_> = entries().map(|entry| Rank::new(survey, entry, pace(entry.1))).collect();
        let late = ranks.iter().filter_map(|rank| Some((rank.rank, rank.pace?.share_of_time_last)));
        Self {
            instance: status.instance,
            job,
            name: status.name.clone(),
            size: status.size,
            failure: status.failure.as_ref().map(|failure| failure.message.clone()),
            held_up_by: numbers(&mut entries().filter(|_| status.failure.is_none()).filter(holds_up)),
            awaited_elsewhere,
            deadlocked: numbers(&mut entries().filter(|&entry| survey.is_in_circle(entry))),
            comes_last: late.filter(|late| late.1 > 0.0).max_by(|a, b| a.1.total_cmp(&b.1)).map(|late| late.0),
            ranks,
            aliases,
        }
    }

    fn name_ranks(&self, ranks: &[usize]) -> String {
        Alias::name_all(ranks.iter().map(|&rank| (rank, self.aliases[&rank])))
    }
}

impl Rank {
    fn new(survey: &Survey, entry: RankEntry, pace: Option<Pace>) -> Self {
        let RankStatus { rank, member, state, is_stopped, call_count, last_calls, waiting, .. } = survey.rank(entry);
        let doing = match waiting.as_ref().filter(|_| !is_stopped) {
            Some(it) => {
                let call = describe_call(it.wait, it.label.as_ref());
                format!("has waited {:.1?} in {call} for {}", it.age, it.name_awaited())
            }
            None => survey.describe_doing(entry),
        };
        let elsewhere = survey.blocked_in(entry).into_iter().filter(|&other| other != entry);
        Self {
            rank: *rank,
            global_rank: member.alias.global,
            host: member.host.clone(),
            pid: member.pid,
            state: *state,
            stopped: *is_stopped,
            call_count: *call_count,
            last_calls: last_calls.iter().map(|&(call, _)| Fingerprint(call).to_string()).collect(),
            last_at: survey.last_label(entry).map(Label::to_string),
            waiting: waiting.as_ref().map(|waiting| Waiting {
                number: waiting.wait.number,
                call: Fingerprint(waiting.wait.call).to_string(),
                label: waiting.label.as_ref().map(Label::to_string),
                seconds: waiting.age.as_secs_f64(),
                for_ranks: waiting.awaited.clone(),
            }),
            blocked_in: elsewhere.map(|(comm, _)| survey.comms[comm].name.clone()).collect(),
            pace,
            words: format!("{} {doing}", survey.describe(entry)),
            lines_of_calls: describe_last_calls(survey.rank(entry)),
        }
    }
}

impl fmt::Display for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let here = if self.ranks.len() < self.size && self.instance != 0 {
            format!(", {} on this host", self.ranks.len())
        } else {
            String::new()
        };
        write!(f, "communicator {:?}, {}{here}: ", self.name, output::counted(self.size, "rank"))?;
        match (&self.failure, self.comes_last) {
            (Some(failure), _) => write!(f, "failed: {}", failure.replace('\n', "\n  "))?,
            _ if !self.deadlocked.is_empty() => {
                write!(f, "{} in a circle of waits", self.name_ranks(&self.deadlocked))?
            }
            (_, Some(rank)) => write!(f, "{} comes last most often", self.name_ranks(&[rank]))?,
            _ if !self.held_up_by.is_empty() => write!(f, "held up by {}", self.name_ranks(&self.held_up_by))?,
            _ if !self.awaited_elsewhere.is_empty() => {
                write!(f, "waits for {} elsewhere", self.name_ranks(&self.awaited_elsewhere))?
            }
            _ if self.instance == 0 => write!(f, "in set-up; the host at which the ranks meet knows who is missing")?,
            _ => write!(f, "not held up")?,
        }
        self.ranks.iter().try_for_each(|rank| write!(f, "\n  {rank}"))
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words)?;
        match &self.pace {
            Some(pace) => write!(f, "\n    {pace}"),
            None => f.write_str(&self.lines_of_calls),
        }
    }
}
