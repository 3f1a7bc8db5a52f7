//! Ranks that pretend to be on several hosts, joined by TCP over loopback.

use oxccl::Communicator;
use oxccl::ErrorKind::InvalidUsage;
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Op};

use crate::case::Case;
use crate::harness::{EVERYWHERE, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};
use crate::{chaos, failures, results, streams};

const PAIR: &[usize] = &[0, 1];
const TRIO: &[usize] = &[0, 1, 0];
const TWO_BY_TWO: &[usize] = &[0, 0, 1, 1];
pub const EIGHTEEN: &[usize] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17];
const UNEVEN: &[usize] = &[0, 1, 2, 1, 3, 1, 4];

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for target in EVERYWHERE {
        let job = |name, hosts, scenario| Job::on_hosts(name, target, hosts, scenario);
        jobs.extend([
            job("random_collectives", TWO_BY_TWO, results::random_collectives).in_processes(),
            job("random_transfers", TWO_BY_TWO, results::random_transfers).in_processes_of(2),
            job("long_calls", TRIO, long_calls),
            job("random_collectives", &[0, 1, 2, 1], results::random_collectives),
            job("one_rounding", &[0, 1, 2, 3, 4], results::one_rounding),
            job("partial_sums_do_not_overflow", TWO_BY_TWO, partial_sums_do_not_overflow),
            job("calls_differ", TRIO, calls_differ),
            job("transfer_sizes_differ", TRIO, failures::transfer_sizes_differ),
            job("a_needed_rank_has_left", &[0, 1, 2], failures::a_needed_rank_has_left),
            job("timeout", TRIO, failures::timeout).with("OXCCL_TIMEOUT", "2"),
            job("abort_during_a_call", TRIO, failures::abort_during_a_call),
            job("kill", TWO_BY_TWO, chaos::kill).in_processes().killing(),
            job("stop", TRIO, chaos::stop).in_processes(),
        ]);
    }
    for target in GPUS {
        let job = |name, hosts, scenario| Job::on_hosts(name, target, hosts, scenario);
        jobs.extend([
            job("graphs_among_eager_calls", TRIO, streams::graphs_among_eager_calls).in_processes(),
            job("a_graph_outlives_its_communicator", PAIR, streams::a_graph_outlives_its_communicator).in_processes(),
            job("enqueue_never_waits", PAIR, streams::enqueue_never_waits),
            job("changing_streams", TRIO, streams::changing_streams),
            job("scalar_is_read_in_stream_order", PAIR, streams::scalar_is_read_in_stream_order),
            job("through_host", TRIO, long_calls).with("NCCL_P2P_DISABLE", "1"),
            job("every_small_float", PAIR, results::every_small_float),
            job("helpers", &[0, 1, 2, 1], helpers),
        ]);
    }
    let on_cpu = |name: &str, hosts, scenario| Job::on_hosts(name, Target::Cpu, hosts, scenario);
    for algorithm in ["ring", "tree", "halving-doubling", "direct", "one-shot"] {
        jobs.push(on_cpu(algorithm, UNEVEN, results::random_collectives).with("NCCL_ALGO", algorithm));
        let name = format!("two_levels_by_{algorithm}");
        jobs.push(on_cpu(&name, EIGHTEEN, two_levels).with("NCCL_ALGO", algorithm));
    }
    jobs.extend([
        on_cpu("random_collectives", PAIR, results::random_collectives).in_processes(),
        on_cpu("random_transfers", UNEVEN, results::random_transfers),
        on_cpu("every_small_float", PAIR, results::every_small_float),
        on_cpu("slow_rank", &[0, 1, 2], failures::slow_rank)
            .with("OXCCL_WARN_AFTER", "2")
            .judged_by(failures::warned_once_of_slow_rank),
        on_cpu("a_group_spans_both_kinds", TWO_BY_TWO, a_group_spans_both_kinds),
        on_cpu("settings_differ", PAIR, settings_differ),
        Job::on_hosts("ring", HOST, UNEVEN, few_calls).with("NCCL_ALGO", "ring"),
        Job::on_hosts("tree", HOST, UNEVEN, few_calls).with("NCCL_ALGO", "tree"),
        Job::on_hosts("two_levels", HOST, EIGHTEEN, two_levels).with("NCCL_ALGO", "direct"),
        Job::on_hosts("many_peers", HOST, EIGHTEEN, exchange),
    ]);
    jobs
}

pub fn run_cases(rank: &Rank, cases: impl Iterator<Item = Case>) {
    for case in cases {
        rank.release_all();
        let case = case.place(rank);
        rank.finish(case.submit(rank)).unwrap();
        case.verify(rank);
    }
}

fn few_calls(setup: &Setup) {
    let mut random = setup.random();
    run_cases(&setup.join(), (0..30).map(|_| Case::random(&mut random, setup.job.ranks, 256 << 10)));
}

/// More chunks than are under way at once, so that staging memory is used again.
fn long_calls(setup: &Setup) {
    use Collective::*;
    let case = |(collective, seed)| {
        let count = if matches!(collective, AllReduce | Broadcast) { 1_200_001 } else { 300_001 };
        let call = Call { root: usize::from(collective.is_rooted()), ..Call::new(collective, count, DataType::U64) };
        Case { call, data_seed: seed, placement_seed: seed }
    };
    run_cases(
        &setup.join(),
        [AllReduce, Broadcast, AllGather, ReduceScatter, AllToAll, AllToAllV].into_iter().zip(1..).map(case),
    );
}

/// On three hosts, the moves of large calls are shared with blocks that have no channel, and that may have sends too.
fn helpers(setup: &Setup) {
    use Collective::*;
    let rank = setup.join();
    let kinds = [
        (AllReduce, DataType::Bf16, Op::ScaledSum, 1_500_001),
        (AllGather, DataType::U8, Op::Sum, 700_001),
        (ReduceScatter, DataType::F32, Op::Sum, 100_001),
        (AllToAll, DataType::U64, Op::Sum, 30_001),
    ];
    let calls = kinds.map(|(collective, data_type, op, count)| Call { op, ..Call::new(collective, count, data_type) });
    for call in calls {
        assert!(raw::selector_of(&rank.comm).plan_group(&[call], usize::MAX, rank.rank).helpers > 0, "{call}");
    }
    run_cases(
        &rank,
        calls.into_iter().zip(1..).map(|(call, seed)| Case { call, data_seed: seed, placement_seed: seed }),
    );

    rank.release_all();
    let exchange = Call::new(AllToAllV, 1 << 17, DataType::U32);
    let cases = [calls[1], exchange, calls[2]].map(|call| Case { call, data_seed: 1, placement_seed: 7 }.place(&rank));
    // SAFETY: the buffers are in the rank's arenas.
    rank.finish(unsafe { Batch::with_spare(|batch| cases.iter().try_for_each(|case| case.push(&rank, batch))) })
        .unwrap();
    cases.iter().for_each(|case| case.verify(&rank));

    // Helpers end when their channels give up.
    let child = failures::child(&rank.comm, setup);
    let call = Call { count: calls[1].count + usize::from(rank.rank == 2), ..calls[1] };
    let case = Case { call, data_seed: 1, placement_seed: 1 }.place(&child);
    failures::parent_barrier(&rank.comm);
    assert_fails(child.finish(case.submit(&child)), InvalidUsage, &["differs"]);
    case.verify_failed(&child);
    failures::parent_barrier(&rank.comm);
}

fn exchange(setup: &Setup) {
    let case = Case { call: Call::new(Collective::AllToAllV, 600, DataType::U32), data_seed: 1, placement_seed: 1 };
    run_cases(&Rank::without_window(setup.connect(), 1 << 20), [case; 2].into_iter());
}

/// On more hosts than one node of the tree of sums has, every algorithm that is asked for gives that tree's bits.
fn two_levels(setup: &Setup) {
    let (rank, wanted) = (Rank::without_window(setup.connect(), 1 << 20), std::env::var("NCCL_ALGO").unwrap());
    let call = |(collective, data_type)| Call::new(collective, 301, data_type);
    let algorithm = raw::selector_of(&rank.comm).predict(&call((Collective::AllReduce, DataType::I32))).algorithm;
    assert!(algorithm == wanted || wanted == "one-shot", "{algorithm}");
    let kinds = [
        (Collective::AllReduce, DataType::Bf16),
        (Collective::AllReduce, DataType::F16),
        (Collective::ReduceScatter, DataType::F32),
    ];
    run_cases(&rank, kinds.map(call).into_iter().map(|call| Case { call, data_seed: 1, placement_seed: 1 }));
}

fn partial_sums_do_not_overflow(setup: &Setup) {
    let rank = setup.join();
    let data = rank.buffer(&[oxccl::f16::from_f32(if rank.rank < 2 { 40_000.0 } else { -40_000.0 }); 9], false);
    rank.run(Call::new(Collective::AllReduce, 9, DataType::F16), data, data).unwrap();
    assert_eq!(rank.read::<u16>(data, 9), [0; 9]);
}

/// Ranks whose calls differ may run programs that never meet, or whose data needs nothing of one another.
fn calls_differ(setup: &Setup) {
    let parent = setup.connect();
    let small = Call::new(Collective::AllReduce, 1024, DataType::Bf16);
    let (large, rooted) = (Call { count: 1 << 20, ..small }, Call { collective: Collective::Broadcast, ..small });
    let pairs = [
        (small, Call { count: 1025, ..small }),
        (small, large),
        (large, Call { op: Op::Max, ..large }),
        (large, Call { collective: Collective::AllGather, ..large }),
        (rooted, Call { root: 1, ..rooted }),
        (Call { root: 1, ..rooted }, rooted),
    ];
    for (odd_rank, (common, odd)) in [1, 2].into_iter().flat_map(|rank| pairs.map(|pair| (rank, pair))) {
        let rank = failures::child(&parent, setup);
        let call = if rank.rank == odd_rank { odd } else { common };
        let case = Case { call, data_seed: 1, placement_seed: 1 }.place(&rank);
        failures::parent_barrier(&parent);
        let outcome = rank.finish(case.submit(&rank));
        case.verify_failed(&rank);
        assert_fails(
            outcome,
            InvalidUsage,
            &["call 1 on communicator \"test\" differs", &common.to_string(), &odd.to_string()],
        );
        failures::parent_barrier(&parent);
    }
}

/// Each half calls the two communicators in another order, so only progress on both together ends the group.
fn a_group_spans_both_kinds(setup: &Setup) {
    let world = setup.connect();
    let host = world.split(Some(setup.job.hosts[setup.rank] as u32), 0, setup.config()).unwrap().unwrap();
    let call = Call::new(Collective::AllReduce, 1 << 18, DataType::U32);
    assert!(raw::selector_of(&host).single_host().is_some());
    let mut ranks = [world, host].map(|comm| Rank::without_window(comm, 8 << 20));
    ranks.rotate_left(setup.rank % 2);
    let cases = [0, 1].map(|index| Case { call, data_seed: 1, placement_seed: 1 }.place(&ranks[index]));
    // SAFETY: the buffers are in the ranks' arenas.
    unsafe { Batch::with_spare(|batch| (0..2).try_for_each(|index| cases[index].push(&ranks[index], batch))) }.unwrap();
    (0..2).for_each(|index| cases[index].verify(&ranks[index]));
}

fn settings_differ(setup: &Setup) {
    let mut config = setup.config();
    raw::settings_of(&mut config).algorithms = (setup.rank == 1).then(|| "tree".into());
    assert_fails(Communicator::new(&setup.id, setup.rank, 2, config), InvalidUsage, &["differ in NCCL_ALGO"]);
}
