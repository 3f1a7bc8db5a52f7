//! `oxccl status`: the user's live communicators on this host, and who is holding them up.

use std::collections::BTreeSet;
use std::fmt;
use std::process::ExitCode;

use anyhow::Result;
use oxccl_bootstrap::status::{RankState, RankStatus, TeamStatus, live_teams};
use oxccl_bootstrap::{Waiting as Seen, name_ranks};
use oxccl_plan::Fingerprint;
use serde::Serialize;

use crate::output;

/// JSON has all the calls that a rank keeps; the text has this many lines of them.
const LINES_OF_CALLS: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Communicator {
    name: String,
    size: usize,
    failure: Option<String>,
    /// The ranks that others wait for, and that wait for nobody here themselves.
    held_up_by: Vec<usize>,
    /// Ranks on other hosts that those here wait for. They may be waiting themselves.
    awaited_elsewhere: Vec<usize>,
    /// Ranks that wait for one another in a circle, in different calls.
    deadlocked: Vec<usize>,
    /// Those on this host.
    ranks: Vec<Rank>,
}

#[derive(Serialize)]
struct Rank {
    rank: usize,
    host: String,
    pid: u32,
    state: RankState,
    call_count: u64,
    /// Oldest first.
    last_calls: Vec<String>,
    waiting: Option<Waiting>,
}

#[derive(Serialize)]
struct Waiting {
    number: u64,
    call: String,
    seconds: f64,
    for_ranks: Vec<usize>,
    #[serde(skip)]
    words: String,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let communicators: Vec<_> = live_teams()?.into_iter().map(Communicator::new).collect();
    if args.json {
        output::print_json(&serde_json::json!({ "communicators": communicators }))?;
    } else if communicators.is_empty() {
        output::print("You have no live communicator on this host.")?;
    } else {
        output::print(communicators.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Communicator {
    fn new(team: TeamStatus) -> Self {
        let ranks: Vec<_> = team.ranks.into_iter().map(Rank::new).collect();
        let (held_up_by, deadlocked) = if team.failure.is_some() { Default::default() } else { blame(&ranks) };
        let awaited = ranks.iter().flat_map(|rank| &rank.waiting).flat_map(|wait| wait.for_ranks.clone());
        let elsewhere = BTreeSet::from_iter(awaited.filter(|&awaited| ranks.iter().all(|rank| rank.rank != awaited)));
        let awaited_elsewhere = Vec::from_iter(elsewhere);
        let deadlocked = if awaited_elsewhere.is_empty() { deadlocked } else { Vec::new() };
        let failure = team.failure.map(|failure| failure.message);
        Self { name: team.name, size: team.size, failure, held_up_by, awaited_elsewhere, deadlocked, ranks }
    }
}

/// The ends of the chains of waits, and the circles in them.
fn blame(ranks: &[Rank]) -> (Vec<usize>, Vec<usize>) {
    /// Ranks are read one after another, so a circle of short waits may never have existed.
    const SECONDS_TO_BELIEVE_A_CIRCLE: f64 = 1.0;

    let waits = || ranks.iter().filter_map(|rank| rank.waiting.as_ref());
    let holds_up = |rank: &&Rank| {
        rank.state == RankState::Absent
            || (rank.waiting.is_none() && waits().any(|wait| wait.for_ranks.contains(&rank.rank)))
    };
    let long_wait = |rank: usize| {
        ranks
            .iter()
            .find(|other| other.rank == rank)?
            .waiting
            .as_ref()
            .filter(|wait| wait.seconds >= SECONDS_TO_BELIEVE_A_CIRCLE)
    };
    let next = |set: &BTreeSet<usize>| {
        Some(set.iter().copied().filter_map(long_wait).flat_map(|wait| wait.for_ranks.clone()).collect())
    };
    let is_in_circle = |&rank: &usize| {
        let steps = std::iter::successors(Some(BTreeSet::from([rank])), next);
        steps.skip(1).take(ranks.len()).any(|reached| reached.contains(&rank))
    };
    let held_up_by: Vec<_> = ranks.iter().filter(holds_up).map(|rank| rank.rank).collect();
    // Ranks in one collective can wait for one another only because all wait for a late one.
    let deadlocked =
        ranks.iter().map(|rank| rank.rank).filter(|_| held_up_by.is_empty()).filter(is_in_circle).collect();
    (held_up_by, deadlocked)
}

impl Rank {
    fn new(status: RankStatus) -> Self {
        let RankStatus { rank, host, pid, state, call_count, last_calls, waiting } = status;
        let waiting = waiting.filter(|_| state == RankState::Joined).map(|Seen { wait, awaited, age }| Waiting {
            number: wait.number,
            call: Fingerprint(wait.call).to_string(),
            seconds: age.as_secs_f64(),
            words: format!(
                "has waited {age:.1?} in {} for {}",
                oxccl_core::raw::describe_call(wait),
                name_ranks(&awaited)
            ),
            for_ranks: awaited,
        });
        let last_calls = last_calls.into_iter().map(|call| Fingerprint(call).to_string()).collect();
        Self { rank, host, pid, state, call_count, last_calls, waiting }
    }
}

impl fmt::Display for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let here =
            if self.ranks.len() < self.size { format!(", {} on this host", self.ranks.len()) } else { String::new() };
        write!(f, "communicator {:?}, {}{here}: ", self.name, output::counted(self.size, "rank"))?;
        match &self.failure {
            Some(failure) => write!(f, "failed: {}", failure.replace('\n', "\n  "))?,
            None if !self.held_up_by.is_empty() => write!(f, "held up by {}", name_ranks(&self.held_up_by))?,
            None if !self.awaited_elsewhere.is_empty() => {
                write!(f, "waits for {} elsewhere", name_ranks(&self.awaited_elsewhere))?
            }
            None if !self.deadlocked.is_empty() => write!(f, "{} wait for one another", name_ranks(&self.deadlocked))?,
            None => write!(f, "not held up")?,
        }
        self.ranks.iter().try_for_each(|rank| write!(f, "\n  {rank}"))
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let doing = match self.state {
            RankState::Absent => return write!(f, "rank {} has not arrived at set-up", self.rank),
            RankState::Joined => self.waiting.as_ref().map_or("is not waiting", |waiting| &waiting.words),
            RankState::Left => "has left",
            RankState::Dead => "is dead",
        };
        write!(f, "rank {} (host {}, pid {}) {doing}", self.rank, self.host, self.pid)?;
        let mut last = self.call_count;
        for run in self.last_calls.chunk_by(PartialEq::eq).rev().take(LINES_OF_CALLS) {
            let first = (last + 1).saturating_sub(run.len() as u64);
            let numbers = if first == last { format!("#{last}") } else { format!("#{first}-{last}") };
            write!(f, "\n    {numbers} {}", run[0])?;
            last = first.saturating_sub(1);
        }
        Ok(())
    }
}
