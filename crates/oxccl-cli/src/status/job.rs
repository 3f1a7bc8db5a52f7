//! The communicators that share processes, and the verdict on them.

use std::collections::BTreeSet;
use std::{fmt, fs};

use oxccl_bootstrap::status::RankState;
use oxccl_core::raw::{RankEntry, Survey};
use serde::Serialize;

use crate::output::counted;

/// The text has this many of a verdict's reasons, and JSON all.
const MOST_REASONS: usize = 16;

#[derive(Serialize)]
pub struct Job {
    /// Its lowest process id.
    pub id: u32,
    command: String,
    pids: BTreeSet<u32>,
    verdict: Verdict,
    reasons: Vec<String>,
    #[serde(skip)]
    pub comms: Vec<usize>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Failed,
    Circle,
    HeldUp,
    WaitsElsewhere,
    NotHeldUp,
}

impl Job {
    pub fn all(survey: &Survey) -> Vec<Self> {
        let mut groups: Vec<(BTreeSet<u128>, Vec<usize>)> = Vec::new();
        for (index, comm) in survey.comms.iter().enumerate() {
            let present = comm.ranks.iter().filter(|rank| rank.member.process != 0);
            let mut joined = (BTreeSet::from_iter(present.map(|rank| rank.member.process)), vec![index]);
            let own = joined.0.clone();
            for (processes, comms) in groups.extract_if(.., |(processes, _)| !processes.is_disjoint(&own)) {
                joined.0.extend(processes);
                joined.1.extend(comms);
            }
            joined.1.sort_unstable();
            groups.push(joined);
        }
        let mut jobs: Vec<_> = groups.into_iter().map(|(_, comms)| Self::new(survey, comms)).collect();
        jobs.sort_by_key(|job| job.id);
        jobs
    }

    fn new(survey: &Survey, comms: Vec<usize>) -> Self {
        let entries: Vec<_> = comms.iter().flat_map(|&comm| survey.entries(comm)).collect();
        let here = entries.iter().map(|&entry| survey.rank(entry)).filter(|rank| rank.state != RankState::Absent);
        let pids = BTreeSet::from_iter(here.map(|rank| rank.member.pid));
        let (verdict, reasons) = judge(survey, &comms, &entries);
        let command = pids.iter().find_map(|&pid| command_of(pid)).unwrap_or_default();
        Self { id: pids.first().copied().unwrap_or(0), command, pids, verdict, reasons, comms }
    }

    /// Whether `wanted` is one of its processes, an ancestor of one, or the name of one of its communicators.
    pub fn answers_to(&self, survey: &Survey, wanted: &str) -> bool {
        let mut family = self.pids.iter().flat_map(|&pid| std::iter::successors(Some(pid), |&pid| parent_of(pid)));
        self.comms.iter().any(|&comm| survey.comms[comm].name == wanted)
            || wanted.parse().is_ok_and(|wanted: u32| family.any(|pid| pid == wanted))
    }
}

/// A job may go on after a failure, so that is the verdict only if nothing else is the matter.
fn judge(survey: &Survey, comms: &[usize], entries: &[RankEntry]) -> (Verdict, Vec<String>) {
    let all = || entries.iter().copied();
    let in_wait = |entry| format!("{} {}", survey.describe(entry), survey.describe_wait(entry));
    let circle: Vec<_> = all().filter(|&entry| survey.is_in_circle(entry)).map(in_wait).collect();

    let waits = all().flat_map(|entry| survey.awaited(entry).map(move |awaited| (entry, awaited)));
    // Nobody here may be waiting for these, but other hosts can be.
    let is_out = |&entry: &RankEntry| survey.rank(entry).is_stopped || survey.rank(entry).state == RankState::Absent;
    let alone =
        all().filter(|entry| is_out(entry) && survey.comms[entry.0].failure.is_none()).map(|entry| (entry, entry));
    let mut causes: Vec<_> = waits.chain(alone).filter(|&(_, entry)| survey.is_cause(entry)).collect();
    // An entry gets one line, and a stopped process none for the entries in which nobody here waits for it.
    let (mut entries_told, mut processes_told) = (BTreeSet::new(), BTreeSet::new());
    causes.retain(|&(waiter, entry)| {
        let rank = survey.rank(entry);
        let is_new = processes_told.insert(rank.member.process);
        entries_told.insert(entry) && (is_new || waiter != entry || !rank.is_stopped)
    });
    causes.sort_by_key(|&(_, entry)| !survey.rank(entry).is_stopped);
    let causes = causes.into_iter().map(|pair| survey.explain(pair)).collect();

    let leads_away = |&entry: &RankEntry| {
        survey.waiting(entry).is_some_and(|waiting| survey.awaited(entry).count() < waiting.awaited.len().max(1))
    };
    let failure = |&comm: &usize| {
        let comm = &survey.comms[comm];
        comm.failure.as_ref().map(|failure| format!("{:?}: {}", comm.name, failure.message))
    };
    let verdicts = [
        (Verdict::Circle, circle),
        (Verdict::HeldUp, causes),
        (Verdict::WaitsElsewhere, all().filter(leads_away).map(in_wait).collect()),
        (Verdict::Failed, comms.iter().filter_map(failure).collect()),
    ];
    verdicts.into_iter().find(|(_, reasons)| !reasons.is_empty()).unwrap_or((Verdict::NotHeldUp, Vec::new()))
}

/// The start of a command line, with the last part of each path.
fn command_of(pid: u32) -> Option<String> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|line| !line.is_empty())?;
    let line = String::from_utf8_lossy(&line);
    let words = Vec::from_iter(line.split('\0').take(3).filter_map(|word| word.rsplit('/').next()));
    Some(words.join(" ").trim().replace(char::is_control, " ").chars().take(48).collect())
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Failed => "has a communicator that failed:",
            Verdict::Circle => "has ranks that wait for one another in a circle:",
            Verdict::HeldUp => "is held up:",
            Verdict::WaitsElsewhere => "waits for other hosts:",
            Verdict::NotHeldUp => "is not held up.",
        };
        write!(f, "job {} ({}; {}) {verdict}", self.id, self.command, counted(self.comms.len(), "communicator"))?;
        for reason in self.reasons.iter().take(MOST_REASONS) {
            write!(f, "\n  {}", reason.replace('\n', "\n  "))?;
        }
        match self.reasons.len().saturating_sub(MOST_REASONS) {
            0 => Ok(()),
            rest => write!(f, "\n  and {rest} more"),
        }
    }
}
