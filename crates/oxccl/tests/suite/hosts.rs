//! Ranks that pretend to be on several hosts, joined by TCP over loopback.

use oxccl::ErrorKind::InvalidUsage;
use oxccl::{Collectives, Communicator};
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Op};

use crate::case::Case;
use crate::harness::{EVERYWHERE, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Seat, assert_fails};
use crate::{chaos, failures, results, streams};

const PAIR: &[usize] = &[0, 1];
const TRIO: &[usize] = &[0, 1, 0];
const TWO_BY_TWO: &[usize] = &[0, 0, 1, 1];
const UNEVEN: &[usize] = &[0, 1, 2, 1, 3, 1, 4];

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for target in EVERYWHERE {
        let job = |name, hosts, scenario| Job::on_hosts(name, target, hosts, scenario);
        let reproducible = |name, hosts, scenario| job(name, hosts, scenario).with("OXCCL_REPRODUCIBLE", "1");
        jobs.extend([
            job("random_collectives", TWO_BY_TWO, results::random_collectives).in_processes(),
            job("random_transfers", TWO_BY_TWO, results::random_transfers).in_processes_of(2),
            job("long_calls", TRIO, long_calls),
            reproducible("reproducible", &[0, 1, 2, 1], results::random_collectives),
            reproducible("one_rounding", &[0, 1, 2, 1, 0], results::one_rounding),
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
            job("every_small_float", PAIR, results::every_small_float).with("OXCCL_REPRODUCIBLE", "1"),
        ]);
    }
    let on_cpu = |name: &str, hosts, scenario| Job::on_hosts(name, Target::Cpu, hosts, scenario);
    for algorithm in ["ring", "tree", "halving-doubling", "direct", "one-shot"] {
        jobs.push(on_cpu(algorithm, UNEVEN, results::random_collectives).with("NCCL_ALGO", algorithm));
        jobs.push(on_cpu(&format!("same_bits_by_{algorithm}"), UNEVEN, same_bits_on_all).with("NCCL_ALGO", algorithm));
    }
    jobs.extend([
        on_cpu("random_collectives", PAIR, results::random_collectives).in_processes(),
        on_cpu("random_transfers", UNEVEN, results::random_transfers),
        on_cpu("every_small_float", PAIR, results::every_small_float).with("OXCCL_REPRODUCIBLE", "1"),
        on_cpu("slow_rank", &[0, 1, 2], failures::slow_rank)
            .with("OXCCL_WARN_AFTER", "2")
            .judged_by(failures::warned_once_of_slow_rank),
        on_cpu("a_group_spans_both_kinds", TWO_BY_TWO, a_group_spans_both_kinds),
        on_cpu("settings_differ", PAIR, settings_differ),
        Job::on_hosts("ring", HOST, UNEVEN, few_calls).with("NCCL_ALGO", "ring"),
        Job::on_hosts("tree", HOST, UNEVEN, few_calls).with("NCCL_ALGO", "tree"),
        Job::on_hosts(
            "more_peers_than_slots",
            HOST,
            &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17],
            exchange,
        ),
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

fn few_calls(seat: &Seat) {
    let mut random = seat.random();
    run_cases(&seat.join(), (0..30).map(|_| Case::random(&mut random, seat.job.ranks, 256 << 10)));
}

/// More chunks than are under way at once, so that staging memory is used again.
fn long_calls(seat: &Seat) {
    use Collective::*;
    let case = |(collective, seed)| {
        let count = if matches!(collective, AllReduce | Broadcast) { 1_200_001 } else { 300_001 };
        let call = Call { root: usize::from(collective.is_rooted()), ..Call::new(collective, count, DataType::U64) };
        Case { call, data_seed: seed, placement_seed: seed }
    };
    run_cases(
        &seat.join(),
        [AllReduce, Broadcast, AllGather, ReduceScatter, AllToAll, AllToAllV].into_iter().zip(1..).map(case),
    );
}

fn exchange(seat: &Seat) {
    let case = Case { call: Call::new(Collective::AllToAllV, 600, DataType::U32), data_seed: 1, placement_seed: 1 };
    run_cases(&Rank::without_window(seat.connect(), 1 << 20), [case; 2].into_iter());
}

/// With values that round, whatever the order of the additions.
fn same_bits_on_all(seat: &Seat) {
    let (comm, mut random) = (seat.connect(), fastrand::Rng::with_seed(seat.rank as u64));
    assert_eq!(
        raw::predict_across(&comm, &Call::new(Collective::AllReduce, 9, DataType::F32)).unwrap().0,
        std::env::var("NCCL_ALGO").unwrap()
    );
    for count in [9, 100_003] {
        let own: Vec<f32> = (0..count).map(|_| random.f32() - 0.5).collect();
        let (mut sum, mut again, mut all) = (own.clone(), own, vec![0.0; count * comm.size()]);
        comm.all_reduce_in_place(&mut sum, oxccl::Op::Sum).unwrap();
        comm.all_reduce_in_place(&mut again, oxccl::Op::Sum).unwrap();
        comm.all_gather(&sum, &mut all).unwrap();
        assert!(all.chunks(count).all(|other| other == again));
    }
}

/// Ranks whose calls differ may run schedules that never meet, or that need nothing of one another.
fn calls_differ(seat: &Seat) {
    let parent = seat.connect();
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
        let rank = failures::child(&parent, seat);
        let call = if rank.rank == odd_rank { odd } else { common };
        let case = Case { call, data_seed: 1, placement_seed: 1 }.place(&rank);
        failures::parent_barrier(&parent);
        let mut outcome = rank.finish(case.submit(&rank));
        match outcome {
            Ok(()) => case.verify(&rank),
            // On a GPU the error can also come after a broadcast has its result.
            Err(_) if call.collective == Collective::Broadcast => {}
            Err(_) => case.verify_failed(&rank),
        }
        // A root can be done before the others have called.
        while outcome.is_ok() && call.collective == Collective::Broadcast {
            std::thread::sleep(std::time::Duration::from_millis(10));
            outcome = rank.comm.check();
        }
        assert_fails(
            outcome,
            InvalidUsage,
            &["call 1 on communicator \"test\" differs", &common.to_string(), &odd.to_string()],
        );
        failures::parent_barrier(&parent);
    }
}

/// Each half calls the two communicators in another order, so only progress on both together ends the group.
fn a_group_spans_both_kinds(seat: &Seat) {
    let world = seat.connect();
    let host = world.split(Some(seat.job.hosts[seat.rank] as u32), 0, seat.config()).unwrap().unwrap();
    let call = Call::new(Collective::AllReduce, 1 << 18, DataType::U32);
    assert!(raw::predict_across(&host, &call).is_none());
    let mut ranks = [world, host].map(|comm| Rank::without_window(comm, 8 << 20));
    ranks.rotate_left(seat.rank % 2);
    let cases = [0, 1].map(|index| Case { call, data_seed: 1, placement_seed: 1 }.place(&ranks[index]));
    // SAFETY: the buffers are in the ranks' arenas.
    unsafe { Batch::with_spare(|batch| (0..2).try_for_each(|index| cases[index].push(&ranks[index], batch))) }.unwrap();
    (0..2).for_each(|index| cases[index].verify(&ranks[index]));
}

fn settings_differ(seat: &Seat) {
    let mut config = seat.config();
    raw::settings_of(&mut config).is_reproducible = seat.rank == 1;
    assert_fails(Communicator::new(&seat.id, seat.rank, 2, config), InvalidUsage, &["differ in OXCCL_REPRODUCIBLE"]);
}
