//! Real processes that are killed, stopped, or make a wrong call, at seeded random moments.

use std::time::{Duration, SystemTime};

use oxccl::ErrorKind;
use oxccl_core::raw::{Call, Collective};

use crate::case::Case;
use crate::harness::{Ending, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

pub fn soak_runs() -> Option<u64> {
    std::env::var("OXCCL_TEST_SOAK").ok().map(|runs| runs.parse().expect("OXCCL_TEST_SOAK is a number"))
}

pub fn jobs() -> Vec<Job> {
    let soak = soak_runs();
    // Eighteen runs have each fault once on each target with each number of ranks.
    let without_gpu = (0..soak.unwrap_or(18)).map(|run| (run, [Target::Cpu, HOST][run as usize % 2]));
    let on_gpu = (0..soak.unwrap_or(6)).map(|run| (run, Target::Cuda));
    let job = |(run, target): (u64, Target)| {
        let job = |name: &str, scenario| {
            Job::new(&format!("chaos::{name}_{run}"), target, 2 + run as usize / 3 % 3, scenario).in_processes()
        };
        let mut job =
            [job("kill", kill).killing(), job("stop", stop), job("mismatch", mismatch).judged_by(shows_last_calls)]
                [run as usize % 3]
                .clone();
        job.seed += 7919 * run;
        job
    };
    without_gpu.chain(on_gpu).map(job).collect()
}

/// Makes checked calls until one fails, or `calls` have passed. `change` may alter each first.
fn work(setup: &Setup, rank: &Rank, calls: usize, mut change: impl FnMut(usize, &mut Case)) -> oxccl::Result<()> {
    let mut random = setup.random().fork();
    (0..calls).try_for_each(|number| {
        rank.release_all();
        let mut case = Case::random(&mut random, rank.ranks, 1 << 20);
        change(number, &mut case);
        let case = case.place(rank);
        rank.finish(case.submit(rank)).map(|()| case.verify(rank))?;
        // The reference is slower than a call, so seven unchecked ones keep most of the time in calls.
        rank.finish((0..7).try_for_each(|_| case.submit(rank)))
    })
}

fn note_the_moment(setup: &Setup) {
    setup.post("moment", &SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos().to_le_bytes());
}

fn print_delay(setup: &Setup, event: &str) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
    let then = u128::from_le_bytes(setup.await_post("moment").try_into().unwrap());
    if std::env::var_os("OXCCL_TEST_SOAK").is_some() {
        println!("measured: {event} known after {} ms", now.saturating_sub(then) / 1_000_000);
    }
}

/// Runs `work` while, on one rank, another thread does `harm` after a while. Returns that rank too.
fn with_victim<T>(setup: &Setup, harm: impl FnOnce() + Send, work: impl FnOnce() -> T) -> (usize, T) {
    let mut random = setup.random();
    let (victim, delay) = (random.usize(..setup.job.ranks), Duration::from_micros(random.u64(..100_000)));
    setup.meet("ready");
    std::thread::scope(|scope| {
        if victim == setup.rank {
            scope.spawn(move || {
                std::thread::sleep(delay);
                harm();
            });
        }
        (victim, work())
    })
}

pub fn raise(signal: libc::c_int) {
    // SAFETY: the signal goes to this process.
    unsafe { libc::kill(libc::getpid(), signal) };
}

pub fn kill(setup: &Setup) {
    let rank = setup.join();
    setup.post(&format!("pid-{}", rank.rank), std::process::id().to_string().as_bytes());
    let die = || {
        note_the_moment(setup);
        raise(libc::SIGKILL);
    };
    let (victim, outcome) = with_victim(setup, die, || work(setup, &rank, usize::MAX, |_, _| {}));
    print_delay(setup, "death");
    let pid = format!("pid {})", String::from_utf8(setup.await_post(&format!("pid-{victim}"))).unwrap());
    assert_eq!(assert_fails(outcome, ErrorKind::Remote, &[&format!("rank {victim} (host"), &pid]).ranks(), [victim]);
    Rank::new(rank.comm.shrink(&[victim], setup.config()).unwrap(), 1 << 20).sum_ranks().unwrap();
}

/// Stops this process for a moment.
pub fn pause() {
    let script = "until grep -q '^State:.T' /proc/$PPID/status; do sleep 0.01; done; sleep 0.3; kill -CONT $PPID";
    let mut waker = std::process::Command::new("sh").args(["-c", script]).spawn().unwrap();
    raise(libc::SIGSTOP);
    assert!(waker.wait().unwrap().success());
}

pub fn stop(setup: &Setup) {
    let rank = setup.join();
    // The calls must outlast the victim's delay, which takes few of the test driver's.
    let calls = if matches!(setup.job.target, Target::Host { .. }) { 8 } else { 20 };
    with_victim(setup, pause, || work(setup, &rank, calls, |_, _| {})).1.unwrap();
}

fn mismatch(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    let (victim, wrong_call, mut other) = (random.usize(..rank.ranks), random.usize(..10), random.fork());
    let outcome = work(setup, &rank, wrong_call + 1, |number, case| {
        if number == wrong_call {
            setup.meet("before");
            let right = case.call;
            let is_same = |call: Call| {
                call == right || (call.collective == Collective::AllToAllV && right.collective == call.collective)
            };
            while rank.rank == victim && is_same(case.call) {
                *case = Case::random(&mut other, rank.ranks, 1 << 20);
            }
            note_the_moment(setup);
        }
    });
    // A broadcast's root, and the ranks that agree with it, may hear of the mismatch only in a later call.
    let outcome = outcome.and_then(|()| rank.sum_ranks());
    print_delay(setup, "mismatch");
    assert_fails(
        outcome,
        ErrorKind::InvalidUsage,
        &[&format!("call {} on communicator \"test\" differs", 8 * wrong_call + 1)],
    );
}

/// One rank speaks for all, without a trace.
fn shows_last_calls(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    let reports = Vec::from_iter(ending.output.split("the last calls on communicator \"test\"").skip(1));
    assert!(reports.len() == 1 && reports[0].matches(":\n    #").count() >= 2);
}
