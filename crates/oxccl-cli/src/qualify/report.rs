//! What a run has found, in the shape of its JSON.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::members::{Members, Rank};
use super::pair::Figures;
use crate::output::{bytes, counted};

/// Raise it when a key goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;
/// The terminal gets this many findings, and the files all.
const MOST_FINDINGS: usize = 12;

#[derive(Serialize)]
pub struct Report {
    pub format_version: u32,
    pub oxccl_version: &'static str,
    started_unix_seconds: u64,
    pub seconds: f64,
    pub verdict: Verdict,
    /// Worst first.
    pub findings: Vec<Finding>,
    pub ranks: Vec<Rank>,
    pub network: Option<String>,
    pub largest_bytes: usize,
    pub against: Option<String>,
    pub links: Vec<Link>,
    pub modes: Vec<Mode>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Slow,
    Faulty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Faulty,
    Slow,
    Warning,
}

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// Its index, if it is about one.
    pub link: Option<usize>,
    pub message: String,
}

/// One direction between two ranks, by their usual way or through one NIC of each.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Link {
    pub from: usize,
    pub to: usize,
    pub nics: Option<[String; 2]>,
    /// Links of one kind should be equally fast.
    pub kind: String,
    pub rated_gb_s: Option<f64>,
    pub predicted_latency_us: Option<f64>,
    pub predicted_gb_s: Option<f64>,
    pub measured: Option<Figures>,
    /// Why its test failed, or why set-up would not use it.
    pub error: Option<String>,
}

/// One way to make calls.
#[derive(Serialize)]
pub struct Mode {
    pub name: &'static str,
    /// What has cut its tests short.
    pub error: Option<String>,
    pub paths: Vec<Path>,
}

#[derive(Serialize)]
pub struct Path {
    pub collective: &'static str,
    pub bytes: usize,
    pub plan: Option<String>,
    pub time_us: f64,
    pub busbw_gb_s: f64,
    pub predicted_us: Option<f64>,
    pub against_us: Option<f64>,
    pub against_wrong: Option<u64>,
    /// Elements, over all ranks and rounds.
    pub wrong: u64,
    pub first_wrong: Option<String>,
}

impl Link {
    pub const SHARED_MEMORY: &str = "shared memory";

    /// Keeps the better times of two tests, and the faults of both.
    pub fn merge(&mut self, again: Self) {
        self.error = self.error.take().or(again.error);
        if let (Some(old), Some(new)) = (&mut self.measured, again.measured) {
            (old.latency_us, old.bandwidth_gb_s) =
                (old.latency_us.min(new.latency_us), old.bandwidth_gb_s.max(new.bandwidth_gb_s));
            (old.messages, old.puts, old.wrong) =
                (old.messages + new.messages, old.puts + new.puts, old.wrong + new.wrong);
            old.first_wrong = old.first_wrong.take().or(new.first_wrong);
        }
    }
}

impl Report {
    pub fn new(members: &Members<'_>, largest_bytes: usize, against: Option<&std::path::Path>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            oxccl_version: env!("CARGO_PKG_VERSION"),
            started_unix_seconds: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |age| age.as_secs()),
            seconds: 0.0,
            verdict: Verdict::Passed,
            findings: Vec::new(),
            ranks: members.ranks.clone(),
            network: members.network.clone(),
            largest_bytes,
            against: against.map(|path| path.display().to_string()),
            links: Vec::new(),
            modes: Vec::new(),
        }
    }

    /// A link's sender, or with `side` 1 its receiver.
    pub fn name_end(&self, link: &Link, side: usize) -> String {
        let Rank { rank, host, bus_id, .. } = &self.ranks[[link.from, link.to][side]];
        match (&link.nics, bus_id) {
            (Some(nics), _) => format!("{} of host {host}", nics[side]),
            (None, Some(bus_id)) => format!("rank {rank} (host {host}, GPU {bus_id})"),
            (None, None) => format!("rank {rank} (host {host})"),
        }
    }

    /// The verdict, and what it rests on.
    pub fn headline(&self) -> String {
        let word = ["PASSED", "SLOW", "FAULTY"][self.verdict as usize];
        let hosts = self.ranks.iter().map(|rank| rank.host_number + 1).max().unwrap_or(0);
        let paths = self.modes.iter().map(|mode| mode.paths.len()).sum();
        let [ranks, hosts, links, paths] =
            [(self.ranks.len(), "rank"), (hosts, "host"), (self.links.len() / 2, "link"), (paths, "path")]
                .map(|(count, noun)| counted(count, noun));
        format!("{word}: {ranks} on {hosts}; {links} and {paths} tested at up to {}", bytes(self.largest_bytes as u64))
    }
}

impl Severity {
    pub fn name(self) -> &'static str {
        ["faulty", "slow", "warning"][self as usize]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.headline())?;
        for Finding { severity, message, .. } in self.findings.iter().take(MOST_FINDINGS) {
            write!(f, "\n  {}: {}", severity.name(), message.replace('\n', "\n    "))?;
        }
        match self.findings.len().saturating_sub(MOST_FINDINGS) {
            0 => Ok(()),
            rest => write!(f, "\n  and {rest} more"),
        }
    }
}
