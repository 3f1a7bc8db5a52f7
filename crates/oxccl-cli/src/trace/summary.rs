//! Where each communicator's time has gone, and how it ended.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use oxccl_core::raw::trace::{TracedCall, VERSION};
use serde::Serialize;

use super::timeline::{Timeline, describe, duration, span};
use crate::output::{bytes, counted, seconds};

/// The text has this many kinds of call for a communicator, and JSON all.
const MOST_KINDS: usize = 10;
const LAST_CALLS: usize = 3;

#[derive(Serialize)]
pub struct Summary {
    version: u64,
    communicators: Vec<Communicator>,
}

#[derive(Serialize)]
struct Communicator {
    name: String,
    size: usize,
    failure: Option<String>,
    /// The rank that the others have waited for longest.
    comes_last: Option<usize>,
    /// Those that have taken longest come first.
    calls: Vec<Kind>,
    /// Those that have a trace.
    ranks: Vec<Rank>,
}

/// Equal calls, over all ranks.
#[derive(Serialize)]
struct Kind {
    call: String,
    algorithm: Option<String>,
    bytes: u64,
    count: usize,
    /// Of those that were timed.
    seconds: f64,
    median_seconds: Option<f64>,
    longest_seconds: Option<f64>,
}

#[derive(Default, Serialize)]
struct Rank {
    rank: usize,
    global_rank: Option<u32>,
    calls: usize,
    overwritten: u64,
    seconds_in_calls: f64,
    seconds_waiting: f64,
    /// The sum of the others' waits for it.
    seconds_awaited: f64,
    /// Oldest first.
    last_calls: Vec<String>,
    #[serde(skip)]
    name: String,
    #[serde(skip)]
    is_in_call: bool,
}

fn in_seconds(nanoseconds: i64) -> f64 {
    nanoseconds as f64 / 1e9
}

impl Summary {
    pub fn new(timeline: &Timeline) -> Self {
        let communicators = timeline.communicators.iter().map(|ranks| Communicator::new(timeline, ranks.clone()));
        Self { version: VERSION, communicators: communicators.collect() }
    }
}

impl Communicator {
    fn new(timeline: &Timeline, indices: Range<usize>) -> Self {
        let traces = &timeline.traces[indices.clone()];
        let mut ranks: Vec<_> = indices.clone().map(|at| Rank::new(timeline, at)).collect();
        let mut kinds = BTreeMap::<_, (usize, Vec<f64>)>::new();
        for at in indices.clone() {
            for (step, wait) in timeline.steps(at) {
                let key = (describe(step), timeline.algorithm(at, step), timeline.bytes(at, step));
                let (kind, length) = (kinds.entry(key).or_default(), duration(&step[0]).map(in_seconds));
                kind.0 += 1;
                kind.1.extend(length);
                ranks[at - indices.start].seconds_in_calls += length.unwrap_or(0.0);
                if let Some(wait) = wait {
                    ranks[at - indices.start].seconds_waiting += in_seconds(wait.nanoseconds);
                    ranks[wait.awaited - indices.start].seconds_awaited += in_seconds(wait.nanoseconds);
                }
            }
        }
        let mut calls = Vec::new();
        for ((call, algorithm, bytes), (count, mut times)) in kinds {
            times.sort_by(f64::total_cmp);
            let (median_seconds, longest_seconds) = (times.get(times.len() / 2).copied(), times.last().copied());
            let (algorithm, seconds) = (algorithm.map(String::from), times.iter().sum());
            calls.push(Kind { call, algorithm, bytes, count, seconds, median_seconds, longest_seconds });
        }
        calls.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let awaited = ranks.iter().filter(|rank| rank.seconds_awaited > 0.0);
        Self {
            name: traces[0].name.clone(),
            size: traces[0].owner.size,
            failure: traces.iter().find_map(|trace| trace.failure.clone()),
            comes_last: awaited.max_by(|a, b| a.seconds_awaited.total_cmp(&b.seconds_awaited)).map(|rank| rank.rank),
            calls,
            ranks,
        }
    }
}

impl Rank {
    fn new(timeline: &Timeline, at: usize) -> Self {
        let trace = &timeline.traces[at];
        let is_unfinished = |call: &TracedCall| span(call).unwrap_or(call.on_host).1.is_none();
        let line = |(step, _): (&[TracedCall], _)| {
            let label = trace.labels.get(&step[0].label).map_or(String::new(), |label| format!("   {label}"));
            format!(
                "{} {}{label}{}",
                if step[0].is_replay { "replayed".into() } else { format!("#{}", step[0].number) },
                describe(step),
                if is_unfinished(&step[0]) { "   unfinished" } else { "" }
            )
        };
        // A GPU that hangs may have many more calls behind the one that it is in.
        let behind = timeline.steps(at).rev().position(|(step, _)| is_unfinished(&step[0]));
        let mut last_calls =
            Vec::from_iter(timeline.steps(at).rev().skip(behind.unwrap_or(0)).take(LAST_CALLS).map(line));
        last_calls.reverse();
        Self {
            rank: trace.owner.rank,
            global_rank: trace.owner.member.alias.global,
            calls: trace.calls.len(),
            overwritten: trace.overwritten,
            last_calls,
            name: timeline.name_rank(at),
            is_in_call: behind.is_some(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.communicators.iter().try_for_each(|communicator| writeln!(f, "{communicator}"))
    }
}

impl fmt::Display for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "communicator {:?}, {}", self.name, counted(self.size, "rank"))?;
        if self.ranks.len() < self.size {
            write!(f, ", {} of them traced", self.ranks.len())?;
        }
        match (&self.failure, self.ranks.iter().find(|rank| Some(rank.rank) == self.comes_last)) {
            (Some(failure), _) => writeln!(f, ": failed: {}", failure.replace('\n', "\n  "))?,
            (None, Some(rank)) => writeln!(f, ": the others waited longest for {}", rank.name)?,
            (None, None) => writeln!(f)?,
        }
        writeln!(f, "  {:>8} {:>11} {:>10} {:>10} {:>10}  call", "count", "size", "total", "median", "longest")?;
        for kind in self.calls.iter().take(MOST_KINDS) {
            let [median, longest] =
                [kind.median_seconds, kind.longest_seconds].map(|it| it.map_or("-".into(), seconds));
            let (size, total) = (bytes(kind.bytes), kind.median_seconds.map_or("-".into(), |_| seconds(kind.seconds)));
            write!(f, "  {:>8} {size:>11} {total:>10} {median:>10} {longest:>10}  {}", kind.count, kind.call)?;
            writeln!(f, "{}", kind.algorithm.as_ref().map_or(String::new(), |algorithm| format!(": {algorithm}")))?;
        }
        if self.calls.len() > MOST_KINDS {
            writeln!(f, "  and {} more kinds", self.calls.len() - MOST_KINDS)?;
        }
        let has_ended_badly = self.failure.is_some() || self.ranks.iter().any(|rank| rank.is_in_call);
        for rank in &self.ranks {
            let [total, waiting, awaited] =
                [rank.seconds_in_calls, rank.seconds_waiting, rank.seconds_awaited].map(seconds);
            let calls =
                format!("{}{}", if rank.overwritten > 0 { "its last " } else { "" }, counted(rank.calls, "call"));
            writeln!(
                f,
                "  {}: {total} in {calls}, {waiting} of it waiting; others waited {awaited} for it",
                rank.name
            )?;
            rank.last_calls.iter().filter(|_| has_ended_badly).try_for_each(|call| writeln!(f, "    {call}"))?;
        }
        Ok(())
    }
}
