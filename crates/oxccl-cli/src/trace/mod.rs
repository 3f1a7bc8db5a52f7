//! `oxccl trace`: merges the ranks' trace files into one that Perfetto opens, and sums them up.

mod clocks;
mod perfetto;
mod summary;
mod timeline;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use oxccl_core::raw::trace::{EXTENSION, Trace};

use self::summary::Summary;
use self::timeline::Timeline;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Folders that OXCCL_TRACE has named, or files from them
    #[arg(required = true, value_name = "FOLDER")]
    places: Vec<PathBuf>,
    /// Where to write the merged trace
    #[arg(short, long, value_name = "FILE.json", default_value = "oxccl-trace.json")]
    output: PathBuf,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    ensure!(
        args.output.extension().is_none_or(|it| it != EXTENSION),
        "the merged trace is JSON, so -o must not end in .{EXTENSION}"
    );
    let (files, mut traces) = (find_files(&args.places)?, Vec::new());
    // The other ranks' files are of use without one that a crash has spoilt.
    for file in &files {
        match Trace::read(file) {
            Ok(trace) => traces.push(trace),
            Err(error) => output::note(format_args!("cannot read {}: {error}", file.display())),
        }
    }
    ensure!(!traces.is_empty(), "there is no trace; run the job with OXCCL_TRACE=FOLDER");
    let is_whole = traces.len() == files.len();
    let timeline = Timeline::new(traces);
    output::write_file(&args.output, |file| perfetto::write(&timeline, file))?;
    let summary = Summary::new(&timeline);
    if args.json {
        output::print_json(&summary)?;
    } else {
        output::print(format_args!("{summary}Open {} in https://ui.perfetto.dev.", args.output.display()))?;
    }
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn find_files(places: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
    let mut files = BTreeSet::new();
    for place in places {
        let unreadable = || format!("cannot read {}", place.display());
        let place = place.canonicalize().with_context(unreadable)?;
        if !place.is_dir() {
            files.insert(place);
            continue;
        }
        for entry in place.read_dir().with_context(unreadable)? {
            let path = entry.with_context(unreadable)?.path();
            files.extend(path.extension().is_some_and(|ending| ending == EXTENSION).then_some(path));
        }
    }
    Ok(files)
}
