//! Every failure ends the calls that it concerns, and names its cause.

use std::time::Duration;

use oxccl::ErrorKind::{Aborted, InvalidArgument, InvalidUsage, Remote, Timeout};
use oxccl::{Communicator, Device};
use oxccl_core::raw::{Batch, Call, Collective, DataType, Op, Request};

use crate::case::Case;
use crate::harness::{EVERYWHERE, Ending, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for target in EVERYWHERE {
        jobs.extend([
            Job::new("calls_differ", target, 3, calls_differ),
            Job::new("transfer_sizes_differ", target, 3, transfer_sizes_differ),
            Job::new("transfer_types_differ", target, 2, transfer_types_differ),
            Job::on_hosts("transfer_types_differ", target, &[0, 1], transfer_types_differ),
            Job::new("a_needed_rank_has_left", target, 3, a_needed_rank_has_left),
            Job::new("calls_differ_and_a_rank_leaves", target, 3, calls_differ_and_a_rank_leaves),
            Job::new("timeout", target, 3, timeout).with("OXCCL_TIMEOUT", "2"),
            Job::new("slow_rank", target, 3, slow_rank)
                .with("OXCCL_WARN_AFTER", "2")
                .judged_by(warned_once_of_slow_rank),
            Job::new("abort_during_a_call", target, 3, abort_during_a_call),
        ]);
    }
    for target in GPUS {
        let unread = |name| Job::new(name, target, 2, error_in_a_graph_is_never_read).in_processes();
        jobs.push(unread("unread_error_ends_the_process").judged_by(ended_with_the_message));
        jobs.push(
            Job::new("lost_call_is_logged", target, 2, lost_call_is_logged).in_processes().judged_by(logged_by_both),
        );
        jobs.push(unread("unread_error_may_be_left").with("OXCCL_ON_ERROR", "return"));
        jobs.push(Job::new("calls_differ_and_a_rank_is_late", target, 8, calls_differ_and_a_rank_is_late));
    }
    jobs.extend([
        Job::new("later_broadcast_differs", Target::Cpu, 3, later_broadcast_differs),
        Job::new("setup_fails_on_one_rank", HOST, 3, setup_fails_on_one_rank).in_processes(),
        Job::new("timeout_in_a_split", Target::Cpu, 2, timeout_in_a_split).with("OXCCL_TIMEOUT", "0.5"),
        Job::new("devices_differ", HOST, 3, devices_differ),
        Job::new("too_many_ranks_on_a_gpu", Target::Host { devices: 1, wave: 32 }, 9, too_many_ranks_on_a_gpu),
        Job::new("malformed_setting", Target::Cpu, 2, malformed_setting).with("OXCCL_WARN_AFTER", "long"),
        Job::new("link_drops_writes", HOST, 3, link_drops_writes)
            .dropping_peer_writes()
            .judged_by(warned_once_of_lost_writes),
    ]);
    jobs
}

/// A fresh communicator with the same ranks.
pub fn child(parent: &Communicator, setup: &Setup) -> Rank {
    Rank::new(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 32 << 20)
}

fn calls_differ(setup: &Setup) {
    let parent = setup.connect();
    let small = Call::new(Collective::AllReduce, 1024, DataType::Bf16);
    let (large, rooted) = (Call { count: 1 << 20, ..small }, Call { collective: Collective::Broadcast, ..small });
    let fp8 = Call { data_type: DataType::F8E5M2, ..small };
    let pairs = [
        (small, Call { count: 1025, ..small }),
        (small, Call { count: 0, ..small }),
        (small, Call { data_type: DataType::F16, ..small }),
        (fp8, Call { count: 1 << 20, ..fp8 }),
        (small, large),
        (large, small),
        (large, Call { op: Op::Max, ..large }),
        (large, Call { collective: Collective::AllGather, ..large }),
        (rooted, Call { root: 2, ..rooted }),
        (small, Call { collective: Collective::AllToAllV, ..small }),
    ];
    for (seed, (common, odd)) in pairs.into_iter().enumerate() {
        let rank = child(&parent, setup);
        rank.sum_ranks().unwrap();
        let place = |call| Case { call, data_seed: 1, placement_seed: seed as u64 }.place(&rank);
        let (case, later) = (place(if rank.rank == 2 { odd } else { common }), place(small));
        parent_barrier(&parent);
        let odd = if odd.collective == Collective::AllToAllV { Call { count: 0, ..odd } } else { odd };
        let sides = [
            "call 2 on communicator \"test\" differs",
            &format!("ranks 0-1: {common}\n"),
            &format!("rank 2:    {odd}   host"),
        ];
        assert_eq!(assert_fails(rank.finish(case.submit(&rank)), InvalidUsage, &sides).ranks(), [2]);
        case.verify_failed(&rank);
        assert_fails(rank.finish(later.submit(&rank)), InvalidUsage, &sides);
        later.verify_failed(&rank);
    }
}

/// The first kernel to hear from the late rank ends the others' waits for it, and its report is the whole one.
fn calls_differ_and_a_rank_is_late(setup: &Setup) {
    let parent = setup.connect();
    for _ in 0..30 {
        let rank = Rank::new(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 1 << 10);
        let data = rank.reserve(16, false);
        parent_barrier(&parent);
        if rank.rank == 7 {
            std::thread::sleep(Duration::from_millis(10));
        }
        let call = Call::new(Collective::AllReduce, if rank.rank == 0 { 9 } else { 8 }, DataType::U8);
        assert_fails(rank.run(call, data, data), InvalidUsage, &["ranks 1-7: all_reduce(sum, 8 x u8)"]);
    }
}

/// The root, and the rank that agrees with it, may hear only in their next call.
fn later_broadcast_differs(setup: &Setup) {
    let rank = setup.join();
    let (data, call) = (rank.reserve(16, false), Call::new(Collective::Broadcast, 8, DataType::U8));
    rank.run(call, data, data).unwrap();
    setup.meet("ready");
    let outcome = rank.run(Call { count: 8 + rank.rank / 2, ..call }, data, data);
    assert!(rank.rank != 2 || outcome.is_err());
    let sides = ["call 2 on", "broadcast(8 x u8, root 0)", "broadcast(9 x u8, root 0)"];
    assert_fails(outcome.and_then(|()| rank.sum_ranks()), InvalidUsage, &sides);
}

/// Keeps a fast rank's failure from reaching a call that a slow rank has yet to check.
pub fn parent_barrier(parent: &Communicator) {
    oxccl::Collectives::barrier(parent).unwrap();
}

pub fn transfer_sizes_differ(setup: &Setup) {
    let parent = setup.connect();
    for (sent, expected, in_window) in [(8, 9, false), (9, 0, false), (1 << 20, 8, true), (8, 1 << 20, false)] {
        let rank = child(&parent, setup);
        let data = rank.buffer(&vec![7u8; 2 << 20], in_window);
        let call = |collective, count, root| Call { root, ..Call::new(collective, count, DataType::U8) };
        let (send, recv) = (call(Collective::Send, sent, 1), call(Collective::Recv, expected, 0));
        parent_barrier(&parent);
        // A small send succeeds, and the sender hears of the mismatch in its next call, as the third rank does.
        let transferred = [send, recv].get(rank.rank).map_or(Ok(()), |&call| rank.run(call, data, data));
        assert!(rank.rank != 1 || transferred.is_err());
        assert_fails(
            rank.sum_ranks(),
            InvalidUsage,
            &["message 1 from rank 0 to rank 1", &send.to_string(), &recv.to_string()],
        );
        assert!(rank.read::<u8>(data, 2 << 20)[expected..].iter().all(|&byte| byte == 7));
    }
}

fn transfer_types_differ(setup: &Setup) {
    use DataType::{F8E4M3, F32, I8, I32, U8};
    let rank = Rank::without_window(setup.connect(), 1 << 10);
    let data = rank.buffer(&[1 - rank.rank as u8; 16], false);
    let call = |collective, data_type: DataType, root| Call {
        root,
        ..Call::new(collective, 16 / data_type.size(), data_type)
    };
    let pass = |types: [DataType; 2]| {
        rank.run(call([Collective::Send, Collective::Recv][rank.rank], types[rank.rank], 1 - rank.rank), data, data)
    };
    [[F32, U8], [I8, I32], [U8, F8E4M3]].into_iter().for_each(|types| pass(types).unwrap());
    assert_eq!(rank.read::<u8>(data, 16), [1; 16]);

    let to_self = [call(Collective::Send, F32, rank.rank), call(Collective::Recv, I32, rank.rank)];
    let push = |batch: &mut Batch| {
        to_self.iter().try_for_each(|&call| batch.push(&rank.comm, &Request::new(call, data, data, rank.stream)))
    };
    // SAFETY: the buffer is in the rank's arena.
    assert_fails(unsafe { Batch::with_spare(push) }, InvalidUsage, &["[4 x f32]", "[4 x i32]"]);
    setup.meet("checked");
    let outcome = pass([F32, I32]);
    assert!(rank.rank == 0 || outcome.is_err());
    let phrases = ["message 4 from rank 0", "differs in type", "send(4 x f32, to 1)", "recv(4 x i32, from 0)"];
    assert_fails(outcome.and_then(|()| rank.sum_ranks()), InvalidUsage, &phrases);
}

pub fn a_needed_rank_has_left(setup: &Setup) {
    let rank = setup.join();
    let data = rank.buffer(&[rank.rank as u8; 100], false);
    let call = |collective, root| Call { root, ..Call::new(collective, 100, DataType::U8) };
    if rank.rank == 2 {
        rank.submit(call(Collective::Send, 0), data, data).unwrap();
        rank.comm.close();
        return setup.post("left", &[]);
    }
    setup.await_post("left");
    std::thread::sleep(Duration::from_millis(100));
    // What it sent stays readable, and the others can go on without it.
    let calls = [vec![call(Collective::Recv, 2), call(Collective::Send, 1)], vec![call(Collective::Recv, 0)]];
    calls[rank.rank].iter().for_each(|&call| rank.run(call, data, data).unwrap());
    assert_eq!(rank.read::<u8>(data, 100), [2; 100]);
    setup.post(&format!("done-{}", rank.rank), &[]);
    setup.await_post(&format!("done-{}", 1 - rank.rank));
    assert_eq!(
        assert_fails(rank.sum_ranks(), Remote, &["rank 2 (host", "has left", "all_reduce(sum, 5 x u32)"]).ranks(),
        [2]
    );
}

pub fn timeout(setup: &Setup) {
    let rank = setup.join();
    setup.meet("ready");
    if rank.rank == 1 {
        setup.await_post("timed-out");
        // From another host the news takes a moment, in which the call could still find the others' data.
        while rank.comm.check().is_ok() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    let error = assert_fails(rank.sum_ranks(), Timeout, &["call 1, all_reduce(sum, 5 x u32),", "for:\n  rank 1 (host"]);
    assert_eq!(error.ranks(), [1]);
    setup.post("timed-out", &[]);
}

pub fn slow_rank(setup: &Setup) {
    let rank = setup.join();
    setup.meet("ready");
    std::thread::sleep(Duration::from_secs(if rank.rank == 1 { 5 } else { 0 }));
    rank.sum_ranks().unwrap();
}

fn assert_warned_once(ending: &Ending, phrase: &str) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    let count = |text| ending.output.matches(text).count();
    // On a busy machine, set-up may be slow too.
    assert_eq!((count("WARN") - count("to set up communicator"), count(phrase)), (1, 1));
}

pub fn warned_once_of_slow_rank(ending: &Ending) {
    assert_warned_once(ending, "in call 1, all_reduce(sum, 5 x u32), on communicator \"test\" for:\n  rank 1 (host");
}

fn warned_once_of_lost_writes(ending: &Ending) {
    assert_warned_once(ending, "writes from ranks 1-2 to rank 0 are lost; all ranks stage their data in host memory");
}

/// Rank 2 never makes the call.
pub fn abort_during_a_call(setup: &Setup) {
    let rank = setup.join();
    setup.meet("ready");
    let comm = &rank.comm;
    match rank.rank {
        0 => std::thread::scope(|scope| {
            scope.spawn(|| {
                let is_waiting = |comm: &oxccl_bootstrap::status::CommStatus| {
                    comm.ranks[0].member.pid == std::process::id() && comm.ranks[0].waiting.is_some()
                };
                while !oxccl_bootstrap::status::live_comms().unwrap().iter().any(is_waiting) {
                    std::thread::sleep(Duration::from_millis(20));
                }
                comm.abort();
            });
            assert_fails(rank.sum_ranks(), Aborted, &["was aborted"]);
        }),
        1 => drop(assert_fails(rank.sum_ranks(), Remote, &["rank 0 (host", "aborted communicator \"test\""])),
        _ => {}
    }
    setup.meet("failed");
    if rank.rank > 0 {
        Rank::new(comm.shrink(&[0], setup.config()).unwrap(), 1 << 20).sum_ranks().unwrap();
    }
}

pub fn error_in_a_graph_is_never_read(setup: &Setup) {
    let rank = setup.join();
    let data = rank.buffer(&[1f32; 8], false);
    let sum = |count| rank.submit(Call::new(Collective::AllReduce, count, DataType::F32), data, data).unwrap();
    let graphs = [rank.capture(|| sum(8)), rank.capture(|| sum(8 - rank.rank))];
    for graph in [0, 0, 0, 1, 0] {
        rank.replay(graphs[graph]);
    }
    assert!(rank.read::<f32>(data, 8).iter().all(|sum| sum.is_nan()));
    std::thread::sleep(Duration::from_secs(13));
}

pub fn ended_with_the_message(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.code() == Some(1)));
    // Each of the two ranks logs it once, and once more as it ends.
    assert_eq!(ending.output.matches("call 4 on communicator \"test\" differs between ranks").count(), 4);
    assert_eq!(ending.output.matches("ending the process").count(), 2);
}

fn setup_fails_on_one_rank(setup: &Setup) {
    let config = if setup.rank == 1 { setup.config().device(Device::Gpu(99)) } else { setup.config() };
    let outcome = Communicator::new(&setup.id, setup.rank, 3, config);
    assert_eq!(assert_fails(outcome, InvalidArgument, &["there is no GPU 99", "on rank 1 (host"]).ranks(), [1]);
}

fn devices_differ(setup: &Setup) {
    let config = if setup.rank == 2 { setup.config().device(Device::Cpu) } else { setup.config() };
    assert_fails(
        Communicator::new(&setup.id, setup.rank, 3, config),
        InvalidUsage,
        &["a GPU on ranks 0-1, but the CPU on rank 2"],
    );
}

fn too_many_ranks_on_a_gpu(setup: &Setup) {
    assert_fails(
        Communicator::new(&setup.id, setup.rank, 9, setup.config()),
        InvalidUsage,
        &["ranks 0-8 are on one GPU"],
    );
}

fn malformed_setting(setup: &Setup) {
    assert_fails(
        Communicator::new(&setup.id, setup.rank, 2, setup.config()),
        InvalidArgument,
        &["OXCCL_WARN_AFTER is \"long\""],
    );
}

fn link_drops_writes(setup: &Setup) {
    setup.join().sum_ranks().unwrap();
}

/// Either cause may be found first.
fn calls_differ_and_a_rank_leaves(setup: &Setup) {
    let rank = setup.join();
    let data = rank.reserve(8, false);
    setup.meet("ready");
    if rank.rank == 2 {
        return std::thread::sleep(Duration::from_millis(300));
    }
    let error = rank.run(Call::new(Collective::AllReduce, 1 + rank.rank, DataType::U32), data, data).unwrap_err();
    assert!(matches!(error.kind(), InvalidUsage | Remote), "{error}");
}

/// Neither rank asks: one drops its communicator at once, and the other exits with it.
fn lost_call_is_logged(setup: &Setup) {
    let rank = setup.join();
    let data = rank.reserve(8, false);
    let graph = rank
        .capture(|| rank.submit(Call::new(Collective::AllReduce, 1 + rank.rank, DataType::U32), data, data).unwrap());
    rank.replay(graph);
    rank.drain_stream();
    if rank.rank == 0 {
        std::process::exit(0);
    }
}

fn logged_by_both(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches("ERROR call 1 on communicator \"test\" differs").count(), 2);
}

fn timeout_in_a_split(setup: &Setup) {
    let comm = setup.connect();
    if setup.rank == 0 {
        assert_eq!(assert_fails(comm.split(None, 0, setup.config()), Timeout, &["split", "rank 1 (host"]).ranks(), [1]);
    }
    setup.meet("timed-out");
}
