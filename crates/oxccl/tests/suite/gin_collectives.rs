//! Alltoall and allreduce over GIN, on the back ends that have a host thread. `kernel_queues` runs them on the others.

use std::time::Duration;

use oxccl::ErrorKind::{InvalidUsage, Remote};
use oxccl::{Communicator, bf16};
use oxccl_core::raw::{self, Call, Collective, DataType};

use crate::case::Case;
use crate::harness::{GPUS, HOST, Job, Target};
use crate::hosts::run_cases;
use crate::rank::{Rank, Setup, assert_fails};
use crate::{chaos, failures};

pub fn jobs() -> Vec<Job> {
    let job = |name: &str, target, ranks, scenario| Job::new(&format!("over_gin::{name}"), target, ranks, scenario);
    let on_hosts =
        |name: &str, target, hosts, scenario| Job::on_hosts(&format!("over_gin::{name}"), target, hosts, scenario);
    let for_target = |target| {
        [
            job("random_calls", target, 3, random_calls),
            job("long_calls", target, 2, long_calls).with("NCCL_MAX_CTAS", "1"),
            on_hosts("random_calls", target, &[0, 0, 1, 1], random_calls),
            on_hosts("one_rounding", target, &[0, 1, 0], one_rounding),
            job("calls_differ", target, 3, calls_differ),
            job("a_graph_among_eager_calls", target, 2, a_graph_among_eager_calls),
            job("a_needed_rank_has_left", target, 3, failures::a_needed_rank_has_left),
            job("a_rank_exits_past_the_handshake", target, 2, a_rank_exits_past_the_handshake)
                .with("NCCL_GIN_TYPE", "2")
                .abandoning_a_kernel(),
            job("kill", target, 3, chaos::kill).killing(),
        ]
    };
    let on_the_test_driver = [
        job("is_predicted", HOST, 2, is_predicted),
        on_hosts("calls_differ", HOST, &[0, 1, 0], calls_differ),
        job("settings_differ", Target::Cpu, 2, settings_differ),
        job("is_ignored", Target::Cpu, 2, |setup| setup.join().sum_ranks().unwrap()),
    ];
    let jobs = GPUS.into_iter().flat_map(for_target).chain(on_the_test_driver);
    jobs.map(|job| job.in_processes().with("NCCL_ALGO", "GIN")).collect()
}

/// With any type and operator, in windows and outside them, in place, and with a rank that differs in all that.
pub fn random_calls(setup: &Setup) {
    let mut random = setup.random();
    let cases = std::iter::repeat_with(|| Case::random(&mut random, setup.job.ranks, 300 << 10));
    let is_for_gin = |case: &Case| matches!(case.call.collective, Collective::AllReduce | Collective::AllToAll);
    run_cases(&setup.join(), cases.filter(is_for_gin).take(24));
}

/// Rank 1's handshake has said all that it has to, so rank 0 gets past its own.
fn a_rank_exits_past_the_handshake(setup: &Setup) {
    let rank = setup.join();
    let (data, call) = (rank.buffer(&[1u32; 1000], false), Call::new(Collective::AllReduce, 1000, DataType::U32));
    if rank.rank == 1 {
        rank.submit(call, data, data).unwrap();
        std::thread::sleep(Duration::from_millis(500));
        setup.post("exiting", &[]);
        std::process::exit(0);
    }
    setup.await_post("exiting");
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(assert_fails(rank.run(call, data, data), Remote, &["has left"]).ranks(), [1]);
}

/// Three rounds through the boxes, and a ragged fourth.
fn long_calls(setup: &Setup) {
    let calls = [(Collective::AllReduce, (6 << 17) + 1), (Collective::AllToAll, (3 << 17) + 1)];
    let cases = calls.into_iter().flat_map(|(collective, count)| {
        let call = Call::new(collective, count, DataType::U64);
        (0..4).map(move |seed| Case { call, data_seed: seed, placement_seed: seed })
    });
    run_cases(&setup.join(), cases);
}

fn a_graph_among_eager_calls(setup: &Setup) {
    let rank = setup.join();
    let place = |collective| {
        Case { call: Call::new(collective, 40_000, DataType::F32), data_seed: 1, placement_seed: 1 }.place(&rank)
    };
    let (mut captured, mut eager) = (place(Collective::AllReduce), place(Collective::AllToAll));
    let graph = rank.capture(|| captured.submit(&rank).unwrap());
    for seed in 2..5 {
        [&mut captured, &mut eager].into_iter().for_each(|case| case.refill(&rank, seed));
        rank.replay(graph);
        rank.finish(eager.submit(&rank)).unwrap();
        [&captured, &eager].iter().for_each(|case| case.verify(&rank));
    }
}

/// A group's time has the call of one element, and the kernel behind it.
fn is_predicted(setup: &Setup) {
    let rank = setup.join();
    let call = Call::new(Collective::AllReduce, 1, DataType::F32);
    let selector = raw::selector_of(&rank.comm);
    assert!(
        f64::from(simulate(&rank, call))
            > selector.estimate(&call, &selector.usual_path(&call)).unwrap().seconds[0] + 10e-6
    );
}

/// What `ncclGroupSimulateEnd` gives for a group of this one call.
pub fn simulate(rank: &Rank, call: Call) -> f32 {
    let mut batch = raw::Batch::default();
    Case { call, data_seed: 1, placement_seed: 1 }.place(rank).push(rank, &mut batch).unwrap();
    batch.predict()
}

/// The first host's 257 travels as 256, as it does in a program.
fn one_rounding(setup: &Setup) {
    let rank = setup.join();
    let data = rank.buffer(&[bf16::from_f32(if rank.rank == 0 { 256.0 } else { 1.0 }); 1000], true);
    rank.run(Call::new(Collective::AllReduce, 1000, DataType::Bf16), data, data).unwrap();
    assert_eq!(
        rank.read::<bf16>(data, 1000),
        [bf16::from_f32(if setup.job.hosts.is_empty() { 258.0 } else { 256.0 }); 1000]
    );
}

/// Rank 2 differs, by GIN or by another path.
fn calls_differ(setup: &Setup) {
    let (parent, common) = (setup.connect(), Call::new(Collective::AllToAll, 50_000, DataType::F32));
    for odd in [Call { count: 1, ..common }, Call { collective: Collective::AllGather, ..common }] {
        let rank = failures::child(&parent, setup);
        let case =
            Case { call: if rank.rank == 2 { odd } else { common }, data_seed: 1, placement_seed: 1 }.place(&rank);
        failures::parent_barrier(&parent);
        let sides = ["call 1 on communicator \"test\" differs", &common.to_string(), &odd.to_string()];
        assert_fails(rank.finish(case.submit(&rank)), InvalidUsage, &sides);
        case.verify_failed(&rank);
    }
}

fn settings_differ(setup: &Setup) {
    let mut config = setup.config();
    raw::settings_of(&mut config).algorithms = Some(["gin", "gin;alltoall:direct"][setup.rank].into());
    let joined = Communicator::new(&setup.id, setup.rank, 2, config);
    assert_fails(joined, InvalidUsage, &["NCCL_ALGO names GIN for other collectives on rank 1"]);
}
