//! The options of single calls.

use oxccl::CallOptions;
use oxccl::ErrorKind::InvalidUsage;
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Op, Request};

use crate::case::Case;
use crate::harness::{EVERYWHERE, GPUS, HOST, Job};
use crate::rank::{Rank, Setup, assert_fails};
use crate::results::most_bytes;

/// Enough elements for many blocks.
const COUNT: usize = 1 << 20;

pub fn jobs() -> Vec<Job> {
    let job = |name: &str, target, ranks, scenario| {
        Job::new(&format!("call_options_{name}"), target, ranks, scenario).in_processes()
    };
    let mut jobs = Vec::from(EVERYWHERE.map(|target| job("results", target, 3, results)));
    jobs.push(Job::on_hosts("call_options_results", HOST, &[0, 0, 1], results));
    for target in GPUS {
        jobs.extend([
            job("cap_blocks", target, 2, cap_blocks),
            job("pick_the_kernel", target, 2, pick_the_kernel).with("NCCL_CTA_POLICY", "ZERO"),
        ]);
    }
    jobs
}

fn run(rank: &Rank, options: CallOptions, push: impl FnOnce(&mut Batch) -> oxccl::Result<()>) -> oxccl::Result<()> {
    // SAFETY: the buffers are in the rank's arenas.
    rank.finish(unsafe { Batch::with_spare(|batch| push(batch).map(|()| batch.set_options(&rank.comm, options))) })
}

/// How many blocks a call in place launches.
fn blocks_of(rank: &Rank, call: Call, data: *mut u8, options: CallOptions) -> oxccl::Result<u32> {
    let before = raw::launched_blocks(&rank.comm);
    run(rank, options, |batch| batch.push(&rank.comm, &Request::new(call, data, data, rank.stream)))?;
    Ok(raw::launched_blocks(&rank.comm) - before)
}

fn results(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    for _ in 0..30 {
        rank.release_all();
        let case = Case::random(&mut random, rank.ranks, most_bytes(setup)).place(&rank);
        let options = CallOptions::new().max_blocks(random.usize(..4)).copy_engines(random.bool());
        run(&rank, options, |batch| case.push(&rank, batch)).unwrap();
        case.verify(&rank);
    }
}

fn cap_blocks(setup: &Setup) {
    let rank = setup.join();
    let data = rank.buffer(&vec![1u32; COUNT], false);
    let call = Call { op: Op::Max, root: 1, ..Call::new(Collective::Reduce, COUNT, DataType::U32) };
    let capped = |call, blocks| blocks_of(&rank, call, data, CallOptions::new().max_blocks(blocks));
    let all = blocks_of(&rank, call, data, CallOptions::new()).unwrap();
    assert!(all > 2);
    assert_eq!([1, 2].map(|blocks| capped(call, blocks).unwrap()), [1, 2]);
    // Caps that change nothing may differ.
    assert_eq!(capped(call, 1000 + rank.rank).unwrap(), all);
    assert_eq!(capped(Call { count: 1, ..call }, 1 + rank.rank).unwrap(), 1);

    let sides =
        ["rank 0: reduce(max, 1048576 x u32, root 1) with maxCTAs 2 ", "rank 1: reduce(max, 1048576 x u32, root 1)  "];
    assert_fails(capped(call, [2, 1000][rank.rank]), InvalidUsage, &sides);
}

/// A call on the copy engines counts as one block.
fn pick_the_kernel(setup: &Setup) {
    let rank = setup.join();
    let (call, data) = (Call::new(Collective::Broadcast, COUNT, DataType::U32), rank.reserve(4 * COUNT, true));
    let policy = |is_zero| CallOptions::new().copy_engines(is_zero);
    for (round, (options, is_kernel)) in
        (0..).zip([(CallOptions::new(), false), (policy(false), true), (policy(true), false)])
    {
        rank.write(data, &vec![round + 10 * rank.rank as u32; COUNT]);
        assert_eq!(blocks_of(&rank, call, data, options).unwrap() > 1, is_kernel);
        assert!(rank.read::<u32>(data, COUNT) == vec![round; COUNT]);
    }
    let phrases = ["rank 0 runs broadcast", "as a kernel", "the same CTA policy"];
    assert_fails(blocks_of(&rank, call, data, policy(rank.rank == 1)), InvalidUsage, &phrases);
}
