//! One rank's part in a run: every case in turn. Rank 0 also reports.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Context, Result};
use oxccl::{Collectives, Communicator};
use oxccl_core::raw::{self, DataType, Op};

use super::args::Args;
use super::case::{Case, Kind};
use super::experts::ExpertStep;
use super::foreign::{Foreign, Interface};
use super::library::{Library, Oxccl};
use super::measure::Meter;
use super::place::Place;
use super::report::{Prediction, Report, Row, Timing};
use super::{plot, table};
use crate::output;

/// Only rank 0's status tells of wrong results.
pub fn run(args: &Args, comm: &Communicator, other: Option<&Interface>, ranks_are: &'static str) -> Result<ExitCode> {
    let (sizes, place) = (args.sizes()?, Place::of(comm)?);
    let is_experts = matches!(args.kind, Kind::Experts(_));
    let bytes = if is_experts { 16 } else { sizes[sizes.len() - 1].max(16) };
    let own = Oxccl::new(comm, place.stream(), bytes, args.registration)?;
    let mut foreign = other.map(|other| Foreign::join(other, comm, place.stream(), own.buffers())).transpose()?;
    foreign.as_mut().map_or(Ok(()), |foreign| foreign.register(args.registration, bytes))?;
    let libraries: Vec<&dyn Library> = [&own as _].into_iter().chain(foreign.as_ref().map(|it| it as _)).collect();

    let mut report = Report {
        kind: args.kind,
        version: env!("CARGO_PKG_VERSION"),
        collective: args.kind.name(),
        ranks: comm.size(),
        ranks_are,
        device: describe_devices(comm)?,
        registration: args.registration,
        graph_replays: args.replays,
        against: foreign.as_ref().map(|foreign| foreign.name().into()),
        experts: is_experts.then(|| args.experts.clone()),
        wrong: None,
        results: Vec::new(),
    };
    let mut meter = Meter { args, team: comm, place: &place, salt: 0, has_shown_wrong: false };
    for case in cases(args, comm, &sizes) {
        let step = is_experts.then(|| ExpertStep::new(&args.experts, comm, &place, &case)).transpose()?;
        let libraries = step.as_ref().map_or_else(|| libraries.clone(), |step| vec![step]);
        let time = |&in_place: &bool| {
            let measurements = meter.measure(Case { in_place, ..case }, &libraries)?;
            Ok(Timing::new(&case, &measurements, args.checks > 0))
        };
        let timings = case.kind.placements().iter().map(time).collect::<Result<_>>()?;
        let predicted = args.predict.then(|| own.predict(&case)).transpose()?;
        let predicted = predicted.map(|(seconds, plan)| Prediction { time_us: f64::from(seconds) * 1e6, plan });
        let row = Row::new(&case, timings, predicted);

        let is_read = comm.rank() != 0 || args.json || print_row(&report, &row)?;
        report.results.push(row);
        let mut goes_on = [u8::from(is_read || args.plot.is_some())];
        comm.broadcast_in_place(&mut goes_on, 0)?;
        if goes_on == [0] {
            break;
        }
    }
    report.wrong = report.results.iter().map(Row::wrong).sum();
    foreign.map_or(Ok(()), Foreign::leave)?;
    comm.barrier()?;
    if comm.rank() == 0 { finish(args, &report) } else { Ok(ExitCode::SUCCESS) }
}

fn cases(args: &Args, comm: &Communicator, sizes: &[usize]) -> Vec<Case> {
    let (kind, rank, ranks) = (args.kind, comm.rank(), comm.size());
    if let Kind::Experts(_) = kind {
        // The default type is one that tokens never have.
        let types = if args.data_types == [DataType::F32] { &[DataType::Bf16] } else { &args.data_types[..] };
        let kind = Kind::Experts(args.experts.top_k * args.experts.hidden);
        let case =
            |data_type, &count| Case { kind, data_type, op: Op::Sum, root: 0, count, in_place: false, rank, ranks };
        return types.iter().flat_map(|&it| args.experts.tokens.iter().map(move |count| case(it, count))).collect();
    }
    let mut cases = Vec::new();
    for &data_type in if kind == Kind::Barrier { &[DataType::U8] } else { &args.data_types[..] } {
        for &op in args.ops() {
            for root in args.roots(ranks) {
                let case = Case { kind, data_type, op, root, count: 0, in_place: false, rank, ranks };
                cases.extend(sizes.iter().map(|&bytes| case.sized(bytes)));
            }
        }
    }
    // Neighbouring sizes can round to one count.
    cases.dedup();
    cases
}

/// With all ranks.
fn describe_devices(comm: &Communicator) -> Result<String> {
    let Some(gpu) = raw::gpu_of(comm) else { return Ok(format!("the CPU ({})", oxccl_cpu::simd_level())) };
    let mut uuids = vec![0u8; 16 * comm.size()];
    comm.all_gather(&gpu.info().uuid, &mut uuids)?;
    Ok(format!("{} x {}", uuids.chunks(16).collect::<BTreeSet<_>>().len(), gpu.info().name))
}

fn print_row(report: &Report, row: &Row) -> Result<bool> {
    if report.results.is_empty() {
        output::print(table::header(report, row))?;
    }
    output::print(table::line(report, row))
}

fn finish(args: &Args, report: &Report) -> Result<ExitCode> {
    if args.json {
        output::print_json(report)?;
    } else {
        output::print(table::footer(report))?;
    }
    if let Some(path) = &args.plot {
        std::fs::write(path, plot::svg(report)?).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let Some(wrong @ 1..) = report.wrong else { return Ok(ExitCode::SUCCESS) };
    output::note(format_args!("the check found {}", output::counted(wrong as usize, "wrong element")));
    Ok(ExitCode::FAILURE)
}
