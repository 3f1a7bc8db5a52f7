//! Jobs on several hosts, whose ranks are real processes: set-up, launchers and failures.
//!
//! `OXCCL_TEST_SLOW=1` adds the tests that wait out a cut cable, and `OXCCL_TEST_MPIRUN` lists launchers to try, with
//! colons between them. `OXCCL_TEST_TORCH` names a Python that has PyTorch.
//! With `--nocapture`, lines that start with "measured" give the times.

mod actor;
mod encryption;
mod links;
mod loopback;
mod namespaces;
mod recovery;
mod secrets;
mod soft_roce;

use std::time::Instant;

use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn());

fn seed() -> u64 {
    std::env::var("OXCCL_TEST_SEED").map_or(1, |seed| seed.parse().expect("OXCCL_TEST_SEED is a number"))
}

fn measured(what: &str, started: Instant) {
    println!("measured: {what} took {:.1?}", started.elapsed());
}

fn trial(name: String, can_run: bool, test: impl FnOnce() + Send + 'static) -> Trial {
    let run = || {
        test();
        Ok(())
    };
    Trial::test(name, run).with_ignored_flag(!can_run)
}

fn main() -> oxccl::Result<()> {
    match std::env::var(actor::ROLE).as_deref() {
        Ok("actor") => actor::play(),
        Ok(_) => {
            let comm = oxccl::Communicator::from_env()?;
            actor::sum(&comm, 100_000)?;
            println!("{} of {}", comm.rank(), comm.size());
        }
        Err(_) => libtest_mimic::run(&Arguments::from_args(), trials()).exit(),
    }
    Ok(())
}

fn trials() -> Vec<Trial> {
    let (has_time, has_namespaces) = (std::env::var_os("OXCCL_TEST_SLOW").is_some(), namespaces::can_be_made());
    let groups = [
        ("slow::loopback", loopback::SLOW_TESTS, has_time),
        ("slow::namespaces", namespaces::SLOW_TESTS, has_time && has_namespaces),
        ("slow::links", links::SLOW_TESTS, has_time && has_namespaces),
        ("encryption", encryption::TESTS, has_namespaces),
        ("soft_roce", soft_roce::TESTS, soft_roce::is_here()),
        ("loopback", loopback::TESTS, true),
        ("recovery", recovery::TESTS, true),
        ("secrets", secrets::TESTS, true),
        ("namespaces", namespaces::TESTS, has_namespaces),
    ];
    let mut trials = Vec::new();
    for (group, tests, can_run) in groups {
        trials.extend(tests.iter().map(|&(name, test)| trial(format!("{group}::{name}"), can_run, test)));
    }
    for mpirun in std::env::var("OXCCL_TEST_MPIRUN").unwrap_or_default().split(':').map(String::from) {
        let (name, can_run) = (format!("slow::mpirun_starts_a_job::{mpirun}"), has_namespaces && !mpirun.is_empty());
        trials.push(trial(name, can_run, move || namespaces::mpirun_starts_a_job(&mpirun)));
    }
    let python = std::env::var("OXCCL_TEST_TORCH").unwrap_or_default();
    let (name, can_run) = ("torchruns_store_need_not_be_with_rank_zero", has_namespaces && !python.is_empty());
    trials.push(trial(name.into(), can_run, move || namespaces::torchruns_store_need_not_be_with_rank_zero(&python)));
    trials
}
