//! Two ranks are killed or stopped at seeded random moments, whatever the job is doing. The others must blame only the
//! dead, go on without them to right results, and leave nothing behind.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use oxccl::{Collectives, Communicator, Error, ErrorKind, UniqueId};
use oxccl_core::raw::{self, Collective, DataType};

use crate::case::Case;
use crate::chaos::{pause, raise, soak_runs};
use crate::groups::{run_group, transfer};
use crate::harness::{Ending, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

const LAYOUTS: [&[usize]; 4] = [&[0, 0, 0, 0], &[0, 0, 1, 1], &[0, 1, 2, 1, 0], &[0, 0, 0, 0, 0]];
const ARENA_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Calls,
    Groups,
    Splits,
    Shrinks,
    SetUp,
    Growth,
}

const PHASES: [Phase; 6] = [Phase::Calls, Phase::Groups, Phase::Splits, Phase::Shrinks, Phase::SetUp, Phase::Growth];

pub fn jobs() -> Vec<Job> {
    let job = |run: usize| {
        // Seven is prime to the numbers of phases and layouts, so the test driver meets them all.
        let (target, phase) = (if run % 7 == 3 { HOST } else { Target::Cpu }, PHASES[run % 6]);
        let name = format!("chaos::recovery_{run}_in_{phase:?}").to_lowercase();
        let mut job = Job::on_hosts(&name, target, LAYOUTS[run / 6 % 4], recover).in_processes();
        job.seed += 7919 * run as u64;
        let only_kills = |ending: &Ending| {
            assert!(ending.statuses.iter().all(|status| status.success() || status.signal() == Some(libc::SIGKILL)));
        };
        job.judged_by(only_kills)
    };
    let one_death = [&[0, 0, 0], &[0, 1, 2]].map(|hosts| {
        Job::on_hosts("a_rank_that_leaves_for_a_death_is_not_blamed", Target::Cpu, hosts, leave_for_a_death)
            .in_processes()
            .killing()
    });
    (0..soak_runs().unwrap_or(12) as usize).map(job).chain(one_death).collect()
}

/// Each communicator finds the death at a time of its own, so rank 1 leaves some before they have.
fn leave_for_a_death(setup: &Setup) {
    let world = setup.connect();
    let others = [(); 8].map(|()| world.split(Some(0), 0, setup.config()).unwrap().unwrap());
    setup.meet("ready");
    if setup.rank == 0 {
        raise(libc::SIGKILL);
    }
    if setup.rank == 1 {
        while others.iter().all(|comm| comm.check().is_ok()) {
            std::thread::yield_now();
        }
        drop(others);
    } else {
        let receive = |comm: &Communicator| assert_fails(comm.recv(&mut [0u8], 1), ErrorKind::Remote, &[]);
        std::thread::scope(|scope| {
            for comm in &others {
                scope.spawn(|| assert_eq!(receive(comm).ranks(), [0]));
            }
        });
    }
}

/// An error, with the ranks that it blames numbered as in the job.
type Blame = (Error, Vec<usize>);

fn among(members: &[usize]) -> impl Fn(Error) -> Blame {
    |error| {
        let ranks = error.ranks().iter().map(|&rank| members[rank]).collect();
        (error, ranks)
    }
}

fn recover(setup: &Setup) {
    let is_named = |phase: &Phase| setup.job.name.contains(&format!("in_{phase:?}").to_lowercase());
    let (phase, mut random) = (PHASES.into_iter().find(is_named).unwrap(), setup.random());
    let all = Vec::from_iter(0..setup.job.ranks);
    let victims = random.choose_multiple(all.iter().copied(), 2);
    let killed = BTreeSet::from_iter(victims[..[1, 2, 2, 1, 0][random.usize(..5)]].iter().copied());
    let is_joining = matches!(phase, Phase::SetUp | Phase::Growth);
    let longest = if is_joining { 20_000 } else { 60_000 };
    let first = random.u64(3000..longest);
    let delays = [first, first + if random.bool() { 0 } else { random.u64(..longest) }].map(Duration::from_micros);

    let first = setup.connect();
    // What a process needs in order to listen stays from its first use on.
    first.growth_id();
    let before = held(setup);
    let parent =
        first.split((phase != Phase::Growth || setup.rank + 1 < all.len()).then_some(0), 0, setup.config()).unwrap();
    if setup.rank == 0 {
        let id = parent.as_ref().filter(|_| phase == Phase::Growth).map_or(setup.id, Communicator::growth_id);
        setup.post("next-id", &id.to_bytes());
    }
    let id = await_id(setup, "next-id");
    setup.meet("ready");
    std::thread::scope(|scope| {
        if let Some(index) = victims.iter().position(|&victim| victim == setup.rank) {
            let killed = &killed;
            scope.spawn(move || {
                std::thread::sleep(delays[index]);
                if killed.contains(&setup.rank) { raise(libc::SIGKILL) } else { pause() }
            });
        }
        let mut brief = setup.config();
        raw::settings_of(&mut brief).setup_timeout = Duration::from_secs(if killed.is_empty() { 60 } else { 3 });
        let joined = match (phase, parent) {
            (Phase::Growth, Some(parent)) => (parent.grow(all.len(), brief), Some(parent)),
            (Phase::Growth | Phase::SetUp, parent) => (Communicator::new(&id, setup.rank, all.len(), brief), parent),
            (_, parent) => (Ok(parent.unwrap()), None),
        };
        let rounds = if killed.is_empty() { 4 } else { usize::MAX };
        let mut outcome = joined.0.map_err(among(&all)).and_then(|comm| work(setup, phase, comm, &all, rounds));
        let mut dead = BTreeSet::new();
        // A set-up without a parent cannot tell a rank that died before this one came from one that is late.
        if is_joining && outcome.as_ref().is_err_and(|(error, _)| error.kind() == ErrorKind::Timeout) {
            outcome = first.check().map_err(among(&all)).and(outcome);
        }
        while let Err((error, ranks)) = outcome {
            assert_eq!(error.kind(), ErrorKind::Remote, "{error}");
            assert!(ranks.iter().all(|rank| killed.contains(rank)), "{ranks:?} are not in {killed:?}: {error}");
            assert!(ranks.iter().any(|rank| !dead.contains(rank)), "no news in {ranks:?}: {error}");
            dead.extend(ranks);
            let members = Vec::from_iter(all.iter().copied().filter(|rank| !dead.contains(rank)));
            let rounds = if dead == killed { 2 } else { usize::MAX };
            let survivors = first.shrink(&Vec::from_iter(dead.iter().copied()), setup.config());
            outcome = survivors.map_err(among(&all)).and_then(|comm| work(setup, Phase::Calls, comm, &members, rounds));
        }
    });
    // A rank that destroyed the parent would be missed by one that has yet to finish its shrink.
    setup.post(&format!("done-{}", setup.rank), &[]);
    all.iter().filter(|rank| !killed.contains(rank)).for_each(|rank| drop(setup.await_post(&format!("done-{rank}"))));
    drop(first);
    let started = Instant::now();
    while held(setup).into_iter().zip([0, before[1], before[2]]).any(|(now, most)| now > most) {
        assert!(started.elapsed().as_secs() < 10, "{before:?} grew to {:?}", held(setup));
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn await_id(setup: &Setup, name: &str) -> UniqueId {
    UniqueId::from_bytes(&setup.await_post(name).try_into().unwrap()).unwrap()
}

/// Mappings of shared memory, descriptors and threads. The test driver keeps pools of the last two.
fn held(setup: &Setup) -> [usize; 3] {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let count = |folder| if setup.driver.is_some() { 0 } else { std::fs::read_dir(folder).unwrap().count() };
    let mappings = maps.matches("oxccl-memory").count() + maps.matches("oxccl-control-block").count();
    [mappings, count("/proc/self/fd"), count("/proc/self/task")]
}

fn work(setup: &Setup, phase: Phase, comm: Communicator, members: &[usize], rounds: usize) -> Result<(), Blame> {
    let (mut random, mut rank) = (setup.random().fork(), Rank::without_window(comm, ARENA_BYTES));
    let is_whole = members.len() == setup.job.ranks;
    rank.open_window().map_err(among(members))?;
    (0..rounds).try_for_each(|_| {
        let (child, members) = match phase {
            Phase::Splits => {
                let colors = Vec::from_iter(members.iter().map(|_| random.u32(..2)));
                let alike = (0..members.len()).rev().filter(|&other| colors[other] == colors[rank.rank]);
                let child = rank.comm.split(Some(colors[rank.rank]), -(rank.rank as i64), setup.config());
                (child.map_err(among(members))?.unwrap(), Vec::from_iter(alike.map(|other| members[other])))
            }
            Phase::Shrinks => (rank.comm.shrink(&[], setup.config()).map_err(among(members))?, members.to_vec()),
            _ => {
                return calls(&rank, &mut random, if phase == Phase::Groups { 3 } else { 1 }, is_whole)
                    .map_err(among(members));
            }
        };
        Rank::without_window(child, 1 << 10).sum_ranks().map_err(among(&members))
    })
}

/// One checked call, or a group of them with a ring of transfers.
fn calls(rank: &Rank, random: &mut Rng, count: usize, is_whole: bool) -> oxccl::Result<()> {
    rank.release_all();
    let place = |_| {
        let mut case = Case::random(random, rank.ranks, (512 << 10) / count);
        // The reference for floats knows only the hosts that the job began with.
        if case.call.collective.reduces() && !is_whole {
            case.call.data_type = DataType::U8;
        }
        case.place(rank)
    };
    let cases = Vec::from_iter((0..count).map(place));
    let (length, last) = (random.usize(..40_000), (rank.rank + rank.ranks - 1) % rank.ranks);
    let ring = (count > 1).then(|| {
        let send = transfer(rank, Collective::Send, (rank.rank + 1) % rank.ranks, &vec![rank.rank as u32; length]);
        [send, transfer(rank, Collective::Recv, last, &vec![u32::MAX; length])]
    });
    let run = || rank.finish(run_group(rank, &cases, ring.as_ref().map_or(&[], |ring| ring)));
    run()?;
    cases.iter().for_each(|case| case.verify(rank));
    assert!(ring.is_none_or(|[_, receive]| rank.read::<u32>(receive.output, length) == vec![last as u32; length]));
    // The reference is slower than a call, so unchecked ones keep most of the time in calls.
    (0..7).try_for_each(|_| run())
}
