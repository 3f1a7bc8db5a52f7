//! `oxccl doctor`: what this host can do, how to mend what it cannot, and whether a collective works.

mod gin;
mod gpu;
mod host;
mod network;

use std::process::{Command, ExitCode};
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use oxccl_core::raw::Settings;
use serde::Serialize;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Present,
    Absent,
    /// The probe should have answered, so nothing is known.
    Failed,
}

#[derive(Serialize)]
struct Finding {
    name: String,
    state: State,
    /// What was found, why it is absent, or the error.
    detail: String,
    remedy: Option<&'static str>,
    /// Whether its absence is of no consequence on this host.
    #[serde(skip)]
    is_moot: bool,
}

/// What a probe that worked has found: a description, or the reason for an absence.
enum Answer {
    Present(String),
    Absent(String),
}

#[derive(Serialize)]
struct Diagnosis {
    healthy: bool,
    capabilities: Vec<Finding>,
    warnings: Vec<String>,
}

impl Finding {
    fn new(name: impl Into<String>, answer: Result<Answer>) -> Self {
        let (state, detail) = match answer {
            Ok(Answer::Present(detail)) => (State::Present, detail),
            Ok(Answer::Absent(reason)) => (State::Absent, reason),
            Err(error) => (State::Failed, format!("{error:#}")),
        };
        Self { name: name.into(), state, detail, remedy: None, is_moot: false }
    }

    /// Has the text only name it if it is absent and `is_moot`.
    fn moot_if(self, is_moot: bool) -> Self {
        Self { is_moot: is_moot && self.state == State::Absent, ..self }
    }

    /// Adds what to do, unless it is present.
    fn or_mend(self, remedy: &'static str) -> Self {
        Self { remedy: (self.state != State::Present).then_some(remedy), ..self }
    }
}

pub fn main(args: Args) -> Result<ExitCode> {
    let settings = Settings::get().cloned().unwrap_or_default();
    let (mut capabilities, mut warnings) = (gpu::findings(&settings), Vec::new());
    capabilities.extend(host::findings(&mut warnings));
    capabilities.extend(network::findings(&settings, &mut warnings));
    capabilities
        .push(Finding::new("collective", try_collective()).or_mend("NCCL_DEBUG=INFO shows each step of set-up"));
    let lacks = |name| capabilities.iter().any(|finding| finding.name == name && finding.state == State::Absent);
    let (has_no_gpu, has_no_rdma) = (lacks("GPUs"), lacks("RDMA"));
    let is_amd = capabilities.iter().any(|finding| finding.name == "GPU driver" && finding.detail == "hip");
    let is_moot = |name: &str| match name {
        "NVML" => has_no_gpu || is_amd,
        "KFD" | "UALoE" => !is_amd,
        "locked memory" => has_no_rdma,
        _ => false,
    };
    capabilities.iter_mut().for_each(|it| it.is_moot |= it.state == State::Absent && is_moot(&it.name));
    let healthy = capabilities.iter().all(|finding| finding.state != State::Failed);
    let diagnosis = Diagnosis { healthy, capabilities, warnings };
    if args.json { output::print_json(&diagnosis) } else { output::print(&diagnosis) }?;
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// In another process, so that a crash in a driver is a finding too.
fn try_collective() -> Result<Answer> {
    let mut bench = Command::new(env::current_exe().context("cannot find this program")?);
    bench.args("bench all-reduce -b 1K -e 1M -f 32 -n 1 -w 0 --batches 1 --json".split(' '));
    for variable in oxccl_core::raw::size_variables() {
        bench.env_remove(variable);
    }
    let limits = [("OXCCL_TIMEOUT", "20"), ("OXCCL_SETUP_TIMEOUT", "120")];
    bench.envs(limits.into_iter().filter(|(variable, _)| env::var_os(variable).is_none()));
    let run = bench.output().context("cannot start `oxccl bench`")?;
    ensure!(
        run.status.success(),
        "all-reduce ended with {}\n{}",
        run.status,
        String::from_utf8_lossy(&run.stderr).trim()
    );
    let report: serde_json::Value = serde_json::from_slice(&run.stdout)?;
    let (ranks, device) = (&report["ranks"], report["device"].as_str().unwrap_or_default());
    Ok(Answer::Present(format!("all-reduce among {ranks} ranks on {device} gave the right results")))
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |pick: fn(&Finding) -> bool| {
            Vec::from_iter(self.capabilities.iter().filter(|it| pick(it)).map(|it| &*it.name)).join(", ")
        };
        match self.capabilities.last().filter(|_| self.healthy) {
            Some(collective) => write!(f, "oxccl works on this host: {}.", collective.detail)?,
            None => write!(f, "These failed: {}.", names(|it| it.state == State::Failed))?,
        }
        self.warnings.iter().try_for_each(|warning| write!(f, "\nwarning: {warning}"))?;
        let shown = || self.capabilities.iter().filter(|finding| !finding.is_moot);
        let width = shown().map(|finding| finding.name.len()).max().unwrap_or(0);
        for (state, word) in [(State::Failed, "FAILED"), (State::Present, "present"), (State::Absent, "absent")] {
            for (index, Finding { name, detail, remedy, .. }) in shown().filter(|it| it.state == state).enumerate() {
                let mut text = detail.clone();
                text.extend(remedy.map(|remedy| format!("\n-> {remedy}")));
                let text = text.replace('\n', &format!("\n{:1$}", "", width + 11));
                write!(f, "{}\n{name:width$}  {word:7}  {text}", if index == 0 { "\n" } else { "" })?;
            }
        }
        match names(|it| it.is_moot) {
            moot if moot.is_empty() => Ok(()),
            moot => write!(f, "\n\nAbsent, and not needed here: {moot}. --json gives the reasons."),
        }
    }
}
