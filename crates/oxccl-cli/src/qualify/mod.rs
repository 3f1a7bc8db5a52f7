//! `oxccl qualify`: checks and measures every link and path of a machine, and writes one report.
//!
//! The job's own communicator only brings the ranks together, on host memory. Each test runs on a child of it, so one that
//! fails or hangs is a finding, and the others still run.

mod findings;
mod html;
mod links;
mod members;
mod pair;
mod paths;
mod report;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, anyhow};
use clap::{Args as _, FromArgMatches};
use oxccl::Communicator;

use self::members::Members;
use self::report::{Report, Verdict};
use crate::bench::foreign::Interface;
use crate::{bench, output};

/// The exit status if links are slow, and nothing is faulty.
const SLOW: u8 = 3;
const LEAST_BYTES: usize = 1 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start, without a launcher [default: one for each GPU, and at least 2]
    #[arg(long, value_name = "N", value_parser = crate::run::rank_count())]
    ranks: Option<usize>,
    /// Make the ranks threads [default where they share a GPU without MPS]
    #[arg(long)]
    threads: bool,
    /// Where the buffers are [default: OXCCL_DEVICE, or else auto]
    #[arg(long, value_parser = ["auto", "cpu", "cuda", "hip"], ignore_case = true)]
    device: Option<String>,
    /// The largest size, at which bandwidth is measured
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "64M", value_parser = largest_size)]
    maxbytes: usize,
    /// Checked rounds, each on new data, for each link and each path
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: u64,
    /// Test every pair of ranks, also in a job of over 16
    #[arg(long)]
    all_pairs: bool,
    /// Run one half of the tests
    #[arg(long, value_parser = ["links", "paths"])]
    only: Option<String>,
    /// Also time this library, which has NCCL's C interface
    #[arg(long, value_name = "LIBRARY")]
    against: Option<PathBuf>,
    /// Rank 0 writes the report to NAME.html and NAME.json
    #[arg(short, long, value_name = "NAME", default_value = "oxccl-qualify")]
    output: PathBuf,
}

fn largest_size(text: &str) -> Result<usize, &'static str> {
    let bytes = bench::args::size(text)?;
    if bytes < LEAST_BYTES { Err("expected at least 1K") } else { Ok(bytes / 16 * 16) }
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut timing =
        bench::Args::from_arg_matches(&bench::Args::augment_args(clap::Command::new("bench")).get_matches_from([
            "bench",
            "all-reduce",
            "--batches=3",
            &format!("--minbytes={}", args.maxbytes),
            &format!("--maxbytes={}", args.maxbytes),
        ]))?;
    (timing.ranks, timing.threads) = (args.ranks, args.threads);
    (timing.device, timing.against) = (args.device.clone(), args.against.clone());
    bench::on_ranks(timing, "qualify", Box::new(move |timing, world, other, _| run(&args, timing, world, other)))
}

impl Args {
    fn files(&self) -> [PathBuf; 2] {
        let has_ending = self.output.extension().is_some_and(|ending| ending == "html" || ending == "json");
        let stem = OsString::from(if has_ending { self.output.with_extension("") } else { self.output.clone() });
        [".html", ".json"].map(|ending| [&*stem, ending.as_ref()].join("".as_ref()).into())
    }

    fn write(&self, report: &Report) -> Result<()> {
        let [html, json] = self.files();
        output::write_file(&json, |file| Ok(serde_json::to_writer_pretty(file, report)?))?;
        output::write_file(&html, |file| Ok(file.write_all(html::page(report).as_bytes())?))
    }

    /// Finds out before the tests that their report could not be written.
    fn check_output(&self) -> Result<()> {
        let [html, _] = self.files();
        let probe = tempfile::tempfile_in(std::path::absolute(&html)?.with_file_name(""));
        probe.map(drop).map_err(|error| anyhow!("cannot write {}: {}", html.display(), error.kind()))
    }
}

/// Only rank 0's status tells of findings.
fn run(args: &Args, timing: &bench::Args, world: &Communicator, other: Option<&Interface>) -> Result<ExitCode> {
    if world.rank() == 0 {
        args.check_output()?;
    }
    let (started, members) = (Instant::now(), Members::new(world)?);
    let mut report = Report::new(&members, args.maxbytes, args.against.as_deref());
    let mut test = || {
        if args.only.as_deref() != Some("paths") {
            links::test(&members, args.maxbytes, args.rounds, args.all_pairs, &mut report.links)?;
        }
        if args.only.is_none() && world.rank() == 0 {
            // If a rank crashes, a launcher may end this one before it can write.
            report.conclude(Err(anyhow!("it has not got to the end of the collectives")), started.elapsed());
            args.write(&report)?;
        }
        if args.only.as_deref() != Some("links") {
            paths::test(&members, timing, (args.maxbytes, args.rounds), other, &mut report.modes)?;
        }
        members.warnings()
    };
    let outcome = test();
    if world.rank() != 0 {
        // A launcher would end rank 0 for another's status, before it has written what it has.
        return Ok(ExitCode::SUCCESS);
    }
    report.conclude(outcome, started.elapsed());
    let [html, json] = args.files();
    output::print(format_args!("{report}\nThe report is in {} and {}.", html.display(), json.display()))?;
    args.write(&report)?;
    Ok(match report.verdict {
        Verdict::Passed => ExitCode::SUCCESS,
        Verdict::Slow => SLOW.into(),
        Verdict::Faulty => ExitCode::FAILURE,
    })
}
