//! `oxccl status`: the user's live jobs on this host, and who is holding them up.

mod communicator;
mod job;
mod watch;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use oxccl_bootstrap::status::Search;
use oxccl_core::raw::Survey;
use serde::Serialize;

use self::communicator::Communicator;
use self::job::Job;
use self::watch::Watch;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Show only the job of this process, which is one of its ranks or their launcher, or of this communicator
    #[arg(long, value_name = "PID|NAME")]
    job: Option<String>,
    /// Show rates, and which rank comes last most often, again and again
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "2", value_parser = period)]
    watch: Option<Duration>,
    /// End --watch after so many reports
    #[arg(long, value_name = "N", requires = "watch", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print JSON; with --watch, one line for each report
    #[arg(long)]
    json: bool,
}

fn period(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected from 0.1 to 86400 seconds")
}

#[derive(Serialize)]
struct Report {
    jobs: Vec<Job>,
    /// Those of all the jobs.
    communicators: Vec<Communicator>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let Some(period) = args.watch else {
        let report = Report::new(&Search::everywhere()?, &args, None);
        if args.json { output::print_json(&report) } else { output::print(report.text(&args)) }?;
        return Ok(if report.jobs.is_empty() && args.job.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS });
    };
    let (mut watch, mut search) = (Watch::default(), Search::everywhere()?);
    let mut report = Report::new(&search, &args, None);
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let is_shown = |instance| report.communicators.iter().any(|shown| shown.instance == instance);
        watch.observe(search, is_shown, period);
        search = Search::everywhere()?;
        report = Report::new(&search, &args, Some(&watch));
        let text = if args.json { serde_json::to_string(&report)? } else { report.text(&args) + "\n" };
        if !output::print(text)? {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Report {
    fn new(search: &Search, args: &Args, watch: Option<&Watch>) -> Self {
        let survey = Survey { comms: search.comms() };
        let mut jobs = Job::all(&survey);
        jobs.retain(|job| args.job.as_ref().is_none_or(|wanted| job.answers_to(&survey, wanted)));
        let mut communicators = Vec::new();
        for job in &jobs {
            communicators.extend(job.comms.iter().map(|&comm| Communicator::new(&survey, comm, job.id, watch)));
        }
        Self { jobs, communicators }
    }

    /// All verdicts come first, and then the details.
    fn text(&self, args: &Args) -> String {
        match (&self.jobs[..], &args.job) {
            ([], None) => return "You have no live communicator on this host.".into(),
            ([], Some(wanted)) => return format!("You have no live job {wanted:?} on this host."),
            _ => {}
        }
        let mut text = Vec::from_iter(self.jobs.iter().map(Job::to_string)).join("\n");
        for communicator in &self.communicators {
            let job = if self.jobs.len() > 1 { format!("job {}, ", communicator.job) } else { String::new() };
            text += &format!("\n\n{job}{communicator}");
        }
        text
    }
}
