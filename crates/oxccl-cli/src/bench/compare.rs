//! A comparison: many cases, each beside the other library, its aligned neighbour and the memory's floor.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use oxccl::{Collectives, Communicator};

use super::args::Args;
use super::case::Case;
use super::library::Library;
use super::measure::Meter;
use super::processor::Processor;
use super::report::Report;
use super::summary::{Cell, Comparison};

/// Smaller buffers stay in a GPU's cache, where no floor holds.
const FLOOR_FROM: usize = 32 << 20;

/// Runs this command once for each number of ranks, so that no idle rank holds a core or a share of the GPU.
pub fn in_parts(args: &Args) -> Result<ExitCode> {
    let (folder, mut whole) = (tempfile::tempdir()?, None::<Comparison>);
    for part in 0..args.rank_counts.len().max(1) {
        let mut found = run_part(&folder.path().join(format!("{part}.json")), part, &[])?;
        if args.blocks.is_some() && args.against.is_some() && args.sweep.is_none() {
            found.take_better_of(run_part(&folder.path().join(format!("{part}-capped.json")), part, &["--only-cap"])?);
        }
        match &mut whole {
            Some(whole) => whole.cells.extend(found.cells),
            None => whole = Some(found),
        }
    }
    whole.expect("there is a part").finish(args.json)
}

fn run_part(file: &Path, part: usize, options: &[&str]) -> Result<Comparison> {
    let mut command = Command::new(std::env::current_exe().context("cannot find this program")?);
    command.arg("bench").args(options).args(["--part", &part.to_string(), "--part-file"]).arg(file);
    // Whatever a library logs must not come between the lines of the report.
    command.args(std::env::args_os().skip(2)).stdout(Stdio::from(std::io::stderr()));
    let status = command.status().context("cannot start the ranks")?;
    ensure!(status.success(), "the ranks failed ({status})");
    Ok(serde_json::from_slice(&std::fs::read(file)?)?)
}

/// With all ranks. `libraries` are oxccl and any other, with buffers of `room` bytes; the ranks have `gpus` GPUs.
pub fn measure(
    meter: &mut Meter<'_>,
    report: &Report,
    cases: &[Case],
    libraries: &[&dyn Library],
    [room, gpus]: [usize; 2],
) -> Result<Comparison> {
    let (args, comm) = (meter.args, meter.control);
    let has_floor = gpus > 0 && room >= FLOOR_FROM;
    let byte_seconds = has_floor.then(|| seconds_per_byte(comm, meter.processor, libraries[0], room)).transpose()?;
    let mut cells = Vec::new();
    for &case in cases {
        let mut shifts = vec![0; 2 * case.ranks];
        comm.all_gather(&case.shifts.map(|shift| shift as u64), &mut shifts)?;
        let is_aligned = case.aligned().count == case.count && shifts.iter().all(|&shift| shift == 0);
        let neighbour = (!is_aligned).then_some((libraries[0], case.aligned()));
        let runs: Vec<_> = libraries.iter().map(|&library| (library, case)).chain(neighbour).collect();
        let found = meter.measure_each(&runs)?;
        let microseconds = |index: usize| found[index].seconds * 1e6;
        let moved: usize = (0..case.ranks).map(|rank| Case { rank, ..case }.moved_bytes()).sum();
        cells.push(Cell {
            collective: case.kind.name().into(),
            data_type: case.data_type.name().into(),
            op: case.kind.collective().reduces().then(|| case.op.name().into()),
            root: case.kind.collective().is_rooted().then_some(case.root),
            ranks: case.ranks,
            bytes: case.bytes(),
            count: case.count,
            group: case.group,
            in_place: case.in_place,
            shifts: shifts.chunks(2).map(|pair| [pair[0], pair[1]]).collect(),
            time_us: microseconds(0),
            against_us: (libraries.len() > 1).then(|| microseconds(1)),
            aligned_us: neighbour.map(|_| microseconds(libraries.len())),
            floor_us: byte_seconds
                .filter(|_| case.aligned().bytes() >= FLOOR_FROM)
                .map(|seconds| seconds * 1e6 * moved as f64 / gpus as f64),
            wrong: (args.checks > 0).then(|| found.iter().map(|it| it.wrong).sum()),
        });
    }
    Ok(Comparison::new(args, report, cells))
}

/// With all ranks: what rank 0's GPU takes to read or write a byte, in a plain copy while the others are idle.
fn seconds_per_byte(comm: &Communicator, processor: &Processor, own: &dyn Library, bytes: usize) -> Result<f64> {
    const COPIES: usize = 20;
    let ([from, to], mut best) = (own.buffers(), [f64::MAX]);
    comm.barrier()?;
    for _ in 0..if comm.rank() == 0 { 3 } else { 0 } {
        let started = Instant::now();
        // SAFETY: both buffers have that many bytes, and no call is running.
        (0..COPIES).try_for_each(|_| unsafe { processor.enqueue_copy(to, from, bytes) })?;
        processor.finish()?;
        best[0] = best[0].min(started.elapsed().as_secs_f64() / (2 * COPIES * bytes) as f64);
    }
    comm.broadcast_in_place(&mut best, 0)?;
    Ok(best[0])
}
