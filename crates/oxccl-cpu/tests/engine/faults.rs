//! Every wait ends, and names its cause.

use std::sync::atomic::Ordering::SeqCst;

use oxccl_plan::{Call, Collective as Kind, DataType, Fault, Op, RankSet};

use crate::case::{Case, Placement};
use crate::transfers::{receive, send};
use crate::world::{Rank, on_threads, run_together, world, world_with_windows_of};

const BARRIER: Call = Call::new(Kind::Barrier, 0, DataType::U8);
const SUM: Call = Call::new(Kind::AllReduce, 100_000, DataType::F32);
const IN_WINDOW: Placement = Placement { in_place: false, in_window: true, misalignment: 0 };

fn attempt(rank: &mut Rank, ranks: usize, call: Call) -> Result<(), Fault> {
    let prepared = Case::random(call, ranks, 1).prepare(rank, IN_WINDOW);
    let before = prepared.snapshot();
    let outcome = rank.run(&prepared.work);
    assert!(outcome.is_ok() || prepared.snapshot() == before, "a call that could not start touched its buffers");
    outcome
}

#[test]
fn every_rank_names_every_call_of_a_mismatch() {
    let broadcast = Call::new(Kind::Broadcast, 4, DataType::F32);
    let pairs = [
        (SUM, Call { count: 100_001, ..SUM }),
        (SUM, Call { count: 1, ..SUM }),
        (SUM, Call { count: 0, ..SUM }),
        (SUM, Call { data_type: DataType::I32, ..SUM }),
        (SUM, Call { op: Op::Max, ..SUM }),
        (SUM, Call { collective: Kind::AllGather, ..SUM }),
        (BARRIER, SUM),
        (broadcast, Call { root: 2, ..broadcast }),
    ];
    for (common, odd) in pairs {
        let calls = [common, common, odd];
        let lists = calls.map(|call| [BARRIER, call]);
        let mut world = world(3);
        let prepared: Vec<_> = (world.iter_mut().zip(lists))
            .map(|(rank, list)| list.map(|call| Case::random(call, 3, 1).prepare(rank, IN_WINDOW)))
            .collect();
        let snapshots = || prepared.iter().map(|[_, call]| call.snapshot()).collect::<Vec<_>>();
        let before = snapshots();
        let lists: Vec<_> = prepared.iter().map(|[barrier, call]| [barrier.work, call.work]).collect();
        let outcomes =
            run_together(world.iter_mut().zip(&lists).map(|(rank, list)| (rank, &list[..], &[][..])), |_, _| {});
        let fault = Fault::Mismatch { number: 2, calls: calls.map(|call| Some(call.fingerprint())).into() };
        assert_eq!(outcomes, vec![Err(fault); 3]);
        assert!(snapshots() == before, "{common} beside {odd} touched a buffer");
        assert_eq!(attempt(&mut world[0], 3, BARRIER), Err(Fault::Aborted));
    }
}

#[test]
fn a_mismatch_does_not_wait_for_a_rank_that_never_calls() {
    let calls = [BARRIER, Call::new(Kind::AllReduce, 1, DataType::F32)];
    let mut world = world(3);
    on_threads(&mut world[..2], |rank| {
        let seen = vec![Some(calls[0].fingerprint()), Some(calls[1].fingerprint()), None];
        assert_eq!(attempt(rank, 3, calls[rank.index]), Err(Fault::Mismatch { number: 1, calls: seen }));
    });
    assert!(!oxccl_cpu::Monitor::has_failed(&*world[0].health), "only the test's own patience ended the wait");
}

#[test]
fn a_receive_of_another_size_is_refused_and_reported_at_once() {
    for (sent, expected, in_window) in [(8, 9, false), (0, 1, false), (1 << 20, 8, false), (1 << 20, 1 << 19, true)] {
        let mut world = world(2);
        let (source, target) = (world[0].holding(&vec![7; sent]), world[1].allocate(expected, 0));
        let sends = [send(1, 0, source.plain()), send(1, sent, source.buffer(0, in_window))];
        let receives = [receive(0, 0, target.plain()), receive(0, expected, target.plain())];
        let health = world[0].health.clone();
        let mut reported = Vec::new();
        let work = world.iter_mut().zip([&sends, &receives]).map(|(rank, list)| (rank, &[][..], &list[..]));
        let outcomes = run_together(work, |index, _| {
            reported.push(index);
            health.failed.store(true, SeqCst);
        });
        let [sent_call, expected_call] = [sends[1], receives[1]].map(|transfer| transfer.call.fingerprint());
        let fault = Fault::TransferMismatch { number: 2, sender: 0, sent: sent_call, expected: expected_call };
        assert_eq!(outcomes, [if sent < 1 << 20 { Ok(()) } else { Err(Fault::Aborted) }, Err(fault)]);
        assert_eq!(reported[0], 1);
        assert!(target.read().iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_collective_names_the_rank_that_left() {
    on_threads(&mut world(3), |rank| {
        assert_eq!(attempt(rank, 3, SUM), Ok(()));
        if rank.index == 1 {
            rank.leave();
        } else {
            assert_eq!(attempt(rank, 3, SUM), Err(Fault::PeerLeft { peer: 1, call: SUM.fingerprint() }));
        }
    });
}

#[test]
fn a_transfer_names_the_rank_that_left() {
    for (make, in_window) in [(receive as fn(_, _, _) -> _, false), (send, false), (send, true)] {
        let mut world = world(2);
        world[1].leave();
        let transfer = make(1, 1 << 20, world[0].allocate(1 << 20, 0).buffer(0, in_window));
        assert_eq!(
            world[0].run_batch(&[], &[transfer]),
            Err(Fault::PeerLeft { peer: 1, call: transfer.call.fingerprint() })
        );
    }
}

#[test]
fn ranks_that_leave_as_they_finish_fail_nobody() {
    for _ in 0..30 {
        on_threads(&mut world(5), |rank| {
            assert_eq!(attempt(rank, 5, Call { count: 2000, ..SUM }), Ok(()));
            rank.leave();
        });
    }
}

#[test]
fn an_abort_ends_a_sleep() {
    on_threads(&mut world(2), |rank| {
        if rank.index == 0 {
            assert_eq!(attempt(rank, 2, SUM), Err(Fault::Aborted));
        } else {
            rank.health.await_sleeper();
            rank.health.failed.store(true, SeqCst);
        }
    });
}

#[test]
fn an_abort_ends_a_long_call_that_never_waits() {
    let mut rank = world_with_windows_of(1 << 30, 1).remove(0);
    let call = Call::new(Kind::Broadcast, 1 << 28, DataType::U8);
    let (input, output) = (rank.allocate(call.count, 0).plain(), rank.allocate(call.count, 0).plain());
    rank.health.failed.store(true, SeqCst);
    let work = oxccl_cpu::Collective {
        call,
        fingerprint: call.fingerprint(),
        plan: oxccl_cpu::domain(1, false).plan(&call),
        input,
        output,
        scale: 0,
    };
    assert_eq!(rank.run(&work), Err(Fault::Aborted));
}

#[test]
fn a_slow_rank_is_named_and_is_no_error() {
    let mut world = world(2);
    on_threads(&mut world, |rank| {
        if rank.index == 1 {
            rank.health.await_sleeper();
        }
        assert_eq!(attempt(rank, 2, BARRIER), Ok(()));
    });
    assert_eq!(*world[0].health.waits.lock().unwrap(), [Some((1, BARRIER.fingerprint(), RankSet::only(1))), None]);
}

/// The peer's buffers are still on offer, but it has returned and may have reused them.
#[test]
fn data_read_from_a_rank_that_gave_up_is_not_believed() {
    for is_transfer in [false, true] {
        let mut world = world(2);
        for (index, expected_peer) in [(0, 1), (1, 0)] {
            world[index].health.left.store(1 << expected_peer, SeqCst);
            let rank = &mut world[index];
            let outcome = if is_transfer {
                let buffer = rank.allocate(1 << 20, 0).in_window();
                rank.run_batch(&[], &[[send, receive][index](expected_peer, 1 << 20, buffer)])
            } else {
                let prepared = Case::random(SUM, 2, 1).prepare(rank, IN_WINDOW);
                rank.run(&prepared.work)
            };
            assert!(matches!(outcome, Err(Fault::PeerLeft { peer, .. }) if peer == expected_peer), "{outcome:?}");
        }
    }
}
