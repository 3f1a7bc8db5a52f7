//! Runs each collective on each path that the selector would give it here, in each way that a program can call it.

use std::time::Duration;

use anyhow::Result;
use oxccl::{Collectives, Communicator};
use oxccl_core::raw::{self, Batch, Call, DataType, Request, Stream};

use super::members::{Members, gather};
use super::report::{Mode, Path};
use crate::bench::args::{Args, Registration};
use crate::bench::case::{Case, Kind};
use crate::bench::check::Check;
use crate::bench::foreign::{Foreign, Interface};
use crate::bench::library::{Buffer, Library, Oxccl, Wrong};
use crate::bench::measure::Meter;
use crate::bench::processor::Processor;
use crate::bench::values::{Values, mix};

/// The rounds take these in turn.
const TYPES: [DataType; 4] = [DataType::F32, DataType::Bf16, DataType::I64, DataType::U8];
const MOST_LATENESS_US: u64 = 200;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Plain,
    Groups,
    Windows,
    Registered,
    Graphs,
    CopyEngines,
}

impl Way {
    const ON_CPU: &[Self] = &[Self::Plain, Self::Groups, Self::Windows];
    const ON_GPU: &[Self] =
        &[Self::Plain, Self::Groups, Self::Windows, Self::Registered, Self::Graphs, Self::CopyEngines];

    fn name(self) -> &'static str {
        ["plain buffers", "groups", "windows", "registered buffers", "graphs", "copy engines"][self as usize]
    }

    fn kinds(self) -> &'static [Kind] {
        match self {
            Self::Groups => &[Kind::AllReduce, Kind::Broadcast],
            Self::CopyEngines => &[Kind::AllGather, Kind::AllToAll],
            _ => &Kind::WITH_DATA,
        }
    }

    fn registration(self) -> Registration {
        match self {
            Self::Windows | Self::CopyEngines => Registration::Window,
            Self::Registered => Registration::Local,
            _ => Registration::None,
        }
    }
}

/// With all ranks, of which rank 0 gets the whole of `modes`.
pub fn test(
    members: &Members<'_>,
    timing: &Args,
    (bytes, rounds): (usize, u64),
    other: Option<&Interface>,
    modes: &mut Vec<Mode>,
) -> Result<()> {
    for &way in if raw::gpu_of(members.world).is_some() { Way::ON_GPU } else { Way::ON_CPU } {
        members.tell(format_args!("testing collectives with {}", way.name()));
        let config = members.config(way.name().into());
        let config = if way == Way::CopyEngines { config.copy_engines(true) } else { config };
        let (mut timing, mut paths) = (timing.clone(), Vec::new());
        timing.replays = usize::from(way == Way::Graphs);
        let other = other.filter(|_| way == Way::Plain);
        let outcome = members
            .on_child(Some(0), config, |comm| run((members, comm), way, &timing, (bytes, rounds), other, &mut paths))?;
        let error = gather(members.world, &outcome.and_then(Result::err))?.into_iter().flatten().next();
        modes.push(Mode { name: way.name(), error, paths });
    }
    Ok(())
}

fn run(
    (members, comm): (&Members<'_>, &Communicator),
    way: Way,
    timing: &Args,
    (bytes, rounds): (usize, u64),
    other: Option<&Interface>,
    paths: &mut Vec<Path>,
) -> Result<()> {
    let processor = Processor::of(comm)?;
    let make = || Oxccl::new(comm, processor.stream(), bytes, way.registration(), Buffer::new);
    let sets = [make()?, make()?];
    let grouped = sets.each_ref().map(|own| Grouped { comm, stream: processor.stream(), own });
    let [own, decoy] = [0, 1].map(|at| if way == Way::Groups { &grouped[at] as &dyn Library } else { &sets[at] });
    let foreign = other.map(|other| Foreign::join(other, comm, processor.stream(), own.buffers())).transpose();
    // What is wrong with the other library is no fault of the machine's.
    let all_could = |what: &str, error: Option<&anyhow::Error>| {
        let refusal = gather(comm, &error.map(|error| format!("{error:#}")))?.into_iter().flatten().next();
        refusal.iter().for_each(|refusal| members.warn(format!("{what} was not timed: {refusal}")));
        anyhow::Ok(refusal.is_none())
    };
    let has_joined = all_could("the other library", foreign.as_ref().err())?;
    let foreign = foreign.ok().flatten().filter(|_| has_joined);
    let mut meter = Meter { args: timing, control: comm, processor: &processor, salt: 0, has_shown_wrong: true };
    for &kind in way.kinds() {
        let (rank, ranks) = (comm.rank(), comm.size());
        let case = Case::new(kind, rank, ranks);
        let mut libraries = vec![own];
        if let Some(foreign) = &foreign {
            let trial = foreign.enqueue(&case.sized(bytes), 1).and_then(|()| processor.finish());
            let what = format!("the other library's {}", kind.name());
            libraries.extend(all_could(&what, trial.err().as_ref())?.then_some(foreign as &dyn Library));
        }
        for (size, plan) in sizes(comm, &sets[0], case, bytes)? {
            let mut wrong = Wrong::default();
            for round in 0..rounds as usize {
                let (data_type, placements) = (TYPES[round % TYPES.len()], kind.placements());
                let (root, in_place) = (
                    if kind.collective().is_rooted() { round % ranks } else { 0 },
                    placements[round % placements.len()],
                );
                meter.salt += 2;
                race(
                    comm,
                    &processor,
                    [own, decoy],
                    (Case { data_type, root, in_place, ..case }.sized(size), meter.salt),
                    way,
                    &mut wrong,
                )?;
            }
            let (case, found) = (case.sized(size), gather(comm, &(wrong.count, wrong.first))?);
            let measured = meter.measure(case, &libraries)?;
            let first =
                found.iter().enumerate().find_map(|(rank, it)| Some(format!("on rank {rank}, {}", it.1.as_ref()?)));
            let is_priced = !matches!(way, Way::Groups | Way::CopyEngines);
            paths.push(Path {
                collective: kind.name(),
                bytes: case.bytes(),
                plan: is_priced.then_some(plan),
                time_us: measured[0].seconds * 1e6,
                busbw_gb_s: case.bytes() as f64 / measured[0].seconds / 1e9 * kind.bus_factor(ranks),
                predicted_us: is_priced
                    .then(|| sets[0].predict(&case, way == Way::Graphs))
                    .transpose()?
                    .map(|it| f64::from(it.0) * 1e6),
                against_us: measured.get(1).map(|other| other.seconds * 1e6),
                against_wrong: measured.get(1).map(|other| other.wrong),
                wrong: measured[0].wrong + found.iter().map(|it| it.0).sum::<u64>(),
                first_wrong: first,
            });
        }
    }
    foreign.map_or(Ok(()), Foreign::leave)
}

/// With all ranks: the least power of two that takes each plan, and the largest size, as rank 0 finds them.
fn sizes(comm: &Communicator, own: &Oxccl<'_>, case: Case, bytes: usize) -> Result<Vec<(usize, String)>> {
    let least = (16 * comm.size()).next_power_of_two();
    let doubles = std::iter::successors(Some(least), |size| Some(2 * size)).take_while(|&size| size < bytes);
    let mut sizes = doubles
        .chain([bytes])
        .map(|size| Ok((size, own.predict(&case.sized(size), false)?.1)))
        .collect::<Result<Vec<_>>>()?;
    let but_blocks = |plan: &str| {
        plan.trim_end_matches(['s']).trim_end_matches(" block").trim_end_matches(char::is_numeric).to_owned()
    };
    sizes.dedup_by(|next, first| next.0 < bytes && but_blocks(&next.1) == but_blocks(&first.1));
    Ok(gather(comm, &sizes)?.swap_remove(0))
}

/// Checks a call between two like it on other data, with the ranks out of step. A rank that reads too early, or whose peer
/// writes too early, then finds their data.
fn race(
    comm: &Communicator,
    processor: &Processor,
    [own, decoy]: [&dyn Library; 2],
    (case, salt): (Case, u64),
    way: Way,
    wrong: &mut Wrong,
) -> Result<()> {
    let check = Check { processor, library: own, values: Values { case, salt } };
    check.prepare()?;
    Check { processor, library: decoy, values: Values { case, salt: salt - 1 } }.prepare()?;
    let enqueue = || [decoy, decoy, own, decoy].into_iter().try_for_each(|library| library.enqueue(&case, 1));
    // A capture restricts every thread of its process, so all ranks capture at the same time.
    comm.barrier()?;
    let recording = (way == Way::Graphs).then(|| processor.capture(enqueue)).transpose()?;
    comm.barrier()?;
    std::thread::sleep(Duration::from_micros(mix(mix(salt) ^ case.rank as u64) % MOST_LATENESS_US));
    recording.as_ref().map_or_else(enqueue, |recording| recording.replay())?;
    processor.finish()?;
    comm.check()?;
    check.verify(wrong)
}

/// Makes an allreduce or a broadcast as a group of calls, each on a part of the buffers.
struct Grouped<'a> {
    comm: &'a Communicator,
    stream: Option<Stream>,
    own: &'a Oxccl<'a>,
}

impl Library for Grouped<'_> {
    fn name(&self) -> &str {
        self.own.name()
    }

    fn is_exact(&self) -> bool {
        true
    }

    fn buffers(&self) -> [*mut u8; 2] {
        self.own.buffers()
    }

    fn enqueue(&self, case: &Case, calls: usize) -> Result<()> {
        let (cuts, buffers) = ([0, case.count / 16, case.count / 4, case.count], case.addresses(self.buffers()));
        let fill = |batch: &mut Batch| {
            cuts.windows(2).try_for_each(|part| {
                let [input, output] = buffers.map(|start| start.wrapping_add(part[0] * case.data_type.size()));
                batch.push(
                    self.comm,
                    &Request::new(Call { count: part[1] - part[0], ..case.call() }, input, output, self.stream),
                )
            })
        };
        // SAFETY: the buffers hold every case, and are kept until the calls have ended.
        Ok((0..calls).try_for_each(|_| unsafe { Batch::with_spare(fill) })?)
    }
}
