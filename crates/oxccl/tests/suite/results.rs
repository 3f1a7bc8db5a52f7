//! Every call gives the reference's bits.

use std::collections::BTreeSet;

use oxccl::{Communicator, bf16};
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Op, Request};

use crate::case::{Case, random_size};
use crate::harness::{EVERYWHERE, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup};
use crate::reference;

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for target in EVERYWHERE {
        for (ranks, together) in [(1, 1), (2, 1), (3, 3), (5, 2), (8, 8)] {
            jobs.push(Job::new("random_collectives", target, ranks, random_collectives).in_processes_of(together));
        }
        for (ranks, together) in [(1, 1), (2, 1), (7, 4)] {
            jobs.push(Job::new("random_transfers", target, ranks, random_transfers).in_processes_of(together));
        }
        jobs.push(Job::new("every_small_float", target, 2, every_small_float));
        jobs.push(Job::new("extremes_of_special_floats", target, 2, extremes_of_special_floats));
        jobs.push(Job::new("one_rounding", target, 5, one_rounding));
        jobs.push(Job::new("one_thread_drives_four_ranks", target, 1, one_thread_drives_four_ranks));
        let is_asked_for =
            target == Target::Cuda || (target == Target::Cpu && std::env::var_os("OXCCL_TEST_LARGE").is_some());
        jobs.extend(
            (target != HOST)
                .then(|| Job::new("past_2_to_the_32", target, 2, past_2_to_the_32).ignored_unless(is_asked_for)),
        );
    }
    for target in GPUS {
        let job = |name, scenario| Job::new(name, target, 3, scenario).in_processes_of(2);
        jobs.push(job("collectives_through_host", random_collectives).with("NCCL_P2P_DISABLE", "1"));
        jobs.push(job("transfers_through_host", random_transfers).with("NCCL_P2P_DISABLE", "1"));
        jobs.extend(
            [2, 3, 5]
                .map(|ranks| Job::new("every_alignment", target, ranks, every_alignment).with("NCCL_MAX_CTAS", "2")),
        );
        jobs.push(job("one_block", one_block).with("NCCL_MAX_CTAS", "1"));
    }
    for target in [Target::Cpu, HOST] {
        jobs.push(Job::new("random_collectives", target, 64, random_collectives).in_processes_of(32));
    }
    jobs.push(Job::new("repeated_calls", Target::Cpu, 3, repeated_calls));
    let unmapped = Job::new("windows_may_be_staged", HOST, 2, |setup| setup.join().sum_ranks().unwrap());
    jobs.push(unmapped.with("NCCL_WIN_ENABLE", "0").with("NCCL_DEBUG", "INFO").judged_by(|ending| {
        assert!(ending.statuses.iter().all(|status| status.success()));
        assert_eq!(ending.output.matches("are staged: NCCL_WIN_ENABLE is 0").count(), 2);
    }));
    let one_gpu = Target::Host { devices: 1, wave: 32 };
    jobs.push(Job::new("random_collectives", one_gpu, 8, random_collectives));
    jobs.push(Job::new("random_transfers", one_gpu, 8, random_transfers));
    jobs
}

/// Large enough for every protocol on the target, and small enough for the reference to keep up.
pub fn most_bytes(setup: &Setup) -> usize {
    match setup.job.target {
        _ if setup.job.ranks > 8 => 32 << 10,
        Target::Cuda => 4 << 20,
        _ => (2 << 20) / setup.job.ranks.next_power_of_two().max(2),
    }
}

/// A third of the rounds, where a job is only repeated with wider waves, on other links or across hosts, or where
/// its one rank only copies.
fn rounds(setup: &Setup, all: usize) -> usize {
    let is_repeated = !setup.job.hosts.is_empty() || setup.machine.is_some() || setup.job.ranks == 1;
    if is_repeated || matches!(setup.job.target, Target::Host { wave: 64, .. }) && setup.job.ranks < 8 {
        all / 3
    } else {
        all
    }
}

/// Calls follow one another without a pause, singly or as a group, so that a stale slot would show.
pub fn random_collectives(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    let mut paths = BTreeSet::new();
    for _ in 0..if rank.ranks > 8 { 5 } else { rounds(setup, 40) } {
        rank.release_all();
        let cases: Vec<_> =
            (0..5).map(|_| Case::random(&mut random, rank.ranks, most_bytes(setup)).place(&rank)).collect();
        let submitted = if random.bool() {
            cases.iter().try_for_each(|case| case.submit(&rank))
        } else {
            // SAFETY: the buffers are in the rank's arenas.
            unsafe { Batch::with_spare(|batch| cases.iter().try_for_each(|case| case.push(&rank, batch))) }
        };
        rank.finish(submitted).unwrap();
        for case in cases {
            case.verify(&rank);
            if !setup.job.hosts.is_empty() {
                continue;
            }
            let plan = raw::selector_of(&rank.comm).predict(&case.case.call);
            paths.insert(format!("{} {}", plan.algorithm, plan.protocol));
        }
    }
    if rank.ranks == 8 && setup.job.hosts.is_empty() {
        assert_eq!(paths.len(), if rank.gpu.is_some() { 4 } else { 2 }, "not every path was taken: {paths:?}");
    }
}

/// More calls than a rank remembers come back in any order, with other buffers, data and scalars.
fn repeated_calls(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    let cases: Vec<_> = (0..100).map(|_| Case::random(&mut random, rank.ranks, 128 << 10)).collect();
    for _ in 0..400 {
        rank.release_all();
        let case = Case { data_seed: random.u64(..), placement_seed: random.u64(..), ..cases[random.usize(..100)] };
        let placed = case.place(&rank);
        rank.finish(placed.submit(&rank)).unwrap();
        placed.verify(&rank);
    }
}

/// Large and small calls with their buffers at every offset in a pack, which the ranks have in common or not.
fn every_alignment(setup: &Setup) {
    use Collective::*;
    use DataType::*;
    let (rank, mut random) = (setup.join(), setup.random());
    let kinds = [
        (AllGather, U8, Op::Sum),
        (AllReduce, Bf16, Op::Sum),
        (ReduceScatter, F32, Op::Sum),
        (AllReduce, I8, Op::Max),
        (Reduce, F16, Op::Prod),
        (AllReduce, U32, Op::Avg),
        (Reduce, F64, Op::Min),
    ];
    for (collective, data_type, op) in kinds {
        let size = data_type.size();
        let call_of = |bytes: usize| Call { op, ..Call::new(collective, bytes / size, data_type) };
        let is_staged = |bytes| raw::selector_of(&rank.comm).predict(&call_of(bytes)).protocol == "staged";
        let large = (10..).map(|bits| 1 << bits).find(|&bytes| is_staged(bytes)).unwrap();
        for (turn, offset) in (0..16).step_by(size).enumerate() {
            rank.release_all();
            let own = if turn % 4 < 2 { offset } else { (offset + 3 * size * rank.rank) % 16 };
            let skews = [own, if random.bool() { own } else { (own + size * random.usize(..16)) % 16 }];
            for bytes in [random.usize(1..600), large + random.usize(..600)] {
                let case = Case { call: call_of(bytes), data_seed: random.u64(..), placement_seed: 0 };
                let placed = case.place_at(&rank, skews, turn % 2 == 1, turn % 3 == 2);
                rank.finish(placed.submit(&rank)).unwrap();
                placed.verify(&rank);
            }
        }
    }
}

fn one_block(setup: &Setup) {
    let rank = setup.join();
    let large = Call::new(Collective::AllReduce, 1 << 20, DataType::F32);
    assert_eq!(raw::selector_of(&rank.comm).predict(&large).channels, 1);
    let case = Case { call: large, data_seed: 1, placement_seed: 1 }.place(&rank);
    rank.finish(case.submit(&rank)).unwrap();
    case.verify(&rank);
}

/// Groups of messages between random pairs, some too many for the kernel that does nothing else.
pub fn random_transfers(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    for round in 0..rounds(setup, 30) {
        rank.release_all();
        let (messages, most) =
            if round % 10 == 9 { (120 * rank.ranks, 20_000) } else { (random.usize(1..12), most_bytes(setup)) };
        let (mut batch, mut expected) = (Batch::default(), Vec::new());
        for _ in 0..messages {
            let (from, to, len) =
                (random.usize(..rank.ranks), random.usize(..rank.ranks), random_size(&mut random, most));
            let (mut content, mut fork) = (vec![0; len + 3], random.fork());
            fork.fill(&mut content);
            for (collective, own, peer) in [(Collective::Send, from, to), (Collective::Recv, to, from)] {
                let (skew, in_window) = (fork.usize(..8).saturating_sub(4), fork.bool());
                if own != rank.rank {
                    continue;
                }
                let mut image = vec![0x5a; len + 8];
                let blank = image.clone();
                image[skew..][..len].copy_from_slice(&content[..len]);
                let start = rank.buffer(if collective == Collective::Send { &image } else { &blank }, in_window);
                let (call, address) =
                    (Call { root: peer, ..Call::new(collective, len, DataType::U8) }, start.wrapping_add(skew));
                batch.push(&rank.comm, &Request::new(call, address, address, rank.stream)).unwrap();
                expected.push((call, start, image));
            }
        }
        // SAFETY: the buffers are in the rank's arenas.
        rank.finish(unsafe { batch.run() }).unwrap();
        for (call, start, image) in expected {
            assert!(rank.read::<u8>(start, image.len()) == image, "round {round}: {call} left wrong bytes");
        }
    }
}

/// Every pair of fp8 values, and every 16-bit value against several others.
pub fn every_small_float(setup: &Setup) {
    let rank = setup.join();
    for data_type in [DataType::F8E4M3, DataType::F8E5M2, DataType::F16, DataType::Bf16] {
        let size = data_type.size();
        let element = |rank: usize, index: u64| match (size, rank) {
            (1, _) => index >> (8 * rank) & 0xff,
            (_, 0) => index & 0xffff,
            _ => [0x8000, index ^ 1, index * 40503][index as usize >> 16] & 0xffff,
        };
        let count = if size == 1 { 1 << 16 } else { 3 << 16 };
        let bytes = |bits: &dyn Fn(u64) -> u64| -> Vec<u8> {
            (0..count).flat_map(|index| bits(index).to_le_bytes().into_iter().take(size)).collect()
        };
        for op in [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg] {
            rank.release_all();
            let data = rank.buffer(&bytes(&|index| element(rank.rank, index)), op == Op::Avg);
            rank.run(Call { op, ..Call::new(Collective::AllReduce, count as usize, data_type) }, data, data).unwrap();
            let expected =
                bytes(&|index| reference::reduce(data_type, op, &[element(0, index), element(1, index)], &[]));
            let wrong = rank
                .read::<u8>(data, expected.len())
                .iter()
                .zip(&expected)
                .position(|(found, expected)| found != expected);
            assert_eq!(wrong, None, "{op} of {data_type}");
        }
    }
}

/// A NaN always wins, and -0 is less than +0, whichever rank has them.
fn extremes_of_special_floats(setup: &Setup) {
    const RISING: [f64; 8] = [f64::NEG_INFINITY, -1.0, -5e-324, -0.0, 0.0, 5e-324, f64::INFINITY, -f64::NAN];
    let (rank, place) = (setup.join(), |rank: usize, index: usize| index >> (3 * rank) & 7);
    for (op, count) in [Op::Min, Op::Max].into_iter().flat_map(|op| [(op, 64), (op, 1 << 17)]) {
        rank.release_all();
        let data = rank.buffer(&Vec::from_iter((0..count).map(|index| RISING[place(rank.rank, index)])), false);
        rank.run(Call { op, ..Call::new(Collective::AllReduce, count, DataType::F64) }, data, data).unwrap();
        for (index, found) in rank.read::<f64>(data, count).into_iter().enumerate() {
            let [a, b] = [0, 1].map(|rank| place(rank, index));
            let expected = match a.max(b) {
                7 => u64::MAX >> 1,
                greater => RISING[if op == Op::Max { greater } else { a.min(b) }].to_bits(),
            };
            assert_eq!(found.to_bits(), expected, "{op} of {:e} and {:e}", RISING[a], RISING[b]);
        }
    }
}

/// Rounding after each addition would give 256.
pub fn one_rounding(setup: &Setup) {
    let rank = setup.join();
    for count in [1, 5, 1000, 100_000, 1 << 20] {
        for in_window in [false, true] {
            let own: Vec<_> =
                (0..count).map(|index| bf16::from_f32(if index % 5 == rank.rank { 256.0 } else { 1.0 })).collect();
            let data = rank.buffer(&own, in_window);
            rank.run(Call::new(Collective::AllReduce, count, DataType::Bf16), data, data).unwrap();
            assert!(rank.read::<bf16>(data, count).iter().all(|sum| sum.to_f32() == 260.0));
        }
    }
}

fn one_thread_drives_four_ranks(setup: &Setup) {
    let comms = std::thread::scope(|scope| {
        let join = |rank| scope.spawn(move || Communicator::new(&setup.id, rank, 4, setup.config_of(rank)).unwrap());
        [0, 1, 2, 3].map(join).map(|thread| thread.join().unwrap())
    });
    let (ranks, mut random) = (comms.map(|comm| Rank::without_window(comm, 16 << 20)), setup.random());
    for _ in 0..20 {
        let cases = [(); 2].map(|()| Case::random(&mut random, 4, 512 << 10));
        ranks.iter().for_each(Rank::release_all);
        let placed: Vec<_> = ranks.iter().flat_map(|rank| cases.map(|case| (rank, case.place(rank)))).collect();
        // SAFETY: the buffers are in the ranks' arenas.
        unsafe { Batch::with_spare(|batch| placed.iter().try_for_each(|(rank, case)| case.push(rank, batch))) }
            .unwrap();
        placed.iter().for_each(|(rank, case)| case.verify(rank));
    }
}

fn past_2_to_the_32(setup: &Setup) {
    const COUNT: usize = (1 << 32) + 4099;
    let rank = Rank::new(setup.connect(), COUNT.next_multiple_of(4096));
    let marks = [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, COUNT - 1];
    // On the host, one arena is all that is asked of the machine.
    for &in_window in if rank.gpu.is_some() { &[false, true][..] } else { &[false] } {
        let data = rank.reserve(COUNT, in_window);
        let mark =
            |first: u8| marks.iter().zip(first..).for_each(|(&at, value)| rank.write(data.wrapping_add(at), &[value]));
        let read_marks = || marks.map(|at| rank.read::<u8>(data.wrapping_add(at), 1)[0]);
        mark(10 * rank.rank as u8);
        rank.run(Call::new(Collective::AllReduce, COUNT, DataType::U8), data, data).unwrap();
        assert_eq!(read_marks(), [10, 12, 14, 16, 18, 20]);
        mark(1 + 100 * rank.rank as u8);
        let collective = [Collective::Send, Collective::Recv][rank.rank];
        rank.run(Call { root: 1 - rank.rank, ..Call::new(collective, COUNT, DataType::U8) }, data, data).unwrap();
        assert_eq!(read_marks(), [1, 2, 3, 4, 5, 6]);
    }
}
