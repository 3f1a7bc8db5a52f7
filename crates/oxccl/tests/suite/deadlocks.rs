//! A circle of waits is an error that shows each call, or a warning if the program could still break it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxccl::Communicator;
use oxccl::ErrorKind::{InvalidUsage, Timeout};
use oxccl_core::raw::{Batch, Call, Collective, DataType, OneSided, Request, Segments};

use crate::harness::{EVERYWHERE, Ending, GPUS, Job, Target};
use crate::one_sided::issue;
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    let mut add = |name: &str, target, scenario: fn(&Setup), finish: fn(Job) -> Job| {
        let name = format!("deadlocks::{name}");
        jobs.push(finish(Job::new(&name, target, 3, scenario)));
        jobs.push(finish(Job::on_hosts(&name, target, &[0, 1, 1], scenario)));
    };
    for target in EVERYWHERE {
        add("of_calls", target, of_calls, |job| job);
        add("of_small_sends_and_signals", target, of_small_sends_and_signals, |job| job.with("OXCCL_TIMEOUT", "25"));
        add("of_two_communicators", target, of_two_communicators, |job| {
            job.in_processes().with("OXCCL_TIMEOUT", "6").judged_by(warned_of_the_circle)
        });
        add("slow_ranks_are_none", target, slow_ranks_are_none, Job::in_processes);
    }
    add("of_steps", Target::Cpu, of_steps, |job| job);
    add("of_shrinks", Target::Cpu, of_shrinks, |job| job);
    for target in GPUS {
        let job = Job::new("deadlocks::of_an_all_to_all_v_and_a_receive", target, 2, of_an_all_to_all_v_and_a_receive);
        jobs.push(job.with("OXCCL_TIMEOUT", "3"));
    }
    jobs
}

fn message(collective: Collective, peer: usize, count: usize) -> Call {
    Call { root: peer, ..Call::new(collective, count, DataType::U8) }
}

/// Runs `wait` on a child for each case. All run at once on the CPU, where a communicator costs little.
fn in_children(setup: &Setup, cases: usize, wait: impl Fn(usize, &Rank) + Sync) {
    let parent = setup.connect();
    let children = Vec::from_iter((0..cases).map(|_| parent.split(Some(0), 0, setup.config()).unwrap().unwrap()));
    let run = |case: usize, child: Communicator| {
        let rank = Rank::without_window(child, 16 << 20);
        setup.meet(&format!("start-{case}"));
        let started = Instant::now();
        wait(case, &rank);
        if setup.rank == 0 && std::env::var_os("OXCCL_TEST_SOAK").is_some() {
            println!("measured: deadlock known after {} ms", started.elapsed().as_millis());
        }
        setup.meet(&format!("end-{case}"));
    };
    std::thread::scope(|scope| {
        for (case, child) in children.into_iter().enumerate() {
            if setup.driver.is_some() { run(case, child) } else { drop(scope.spawn(move || run(case, child))) }
        }
    });
}

fn of_calls(setup: &Setup) {
    use Collective::{AllReduce, Recv, Send};
    in_children(setup, 3, |case, rank| {
        let (data, next) = (rank.reserve(8 << 20, false), (rank.rank + 1) % 3);
        rank.sum_ranks().unwrap();
        let (call, phrases) = match case {
            0 => (
                if rank.rank == 2 { message(Recv, 0, 8) } else { message(AllReduce, 0, 8) },
                [
                    "waits in call 2, all_reduce(sum, 8 x u8), for rank",
                    "waits in message 1, recv(8 x u8, from 0), for rank 0",
                ],
            ),
            1 => (message(Recv, next, 8), ["recv(8 x u8, from 1), for rank 1\n  rank 1 (host", "recv(8 x u8, from 2)"]),
            _ => (message(Send, next, 8 << 20), ["send(8388608 x u8, to 0), for rank 0", "send(8388608 x u8, to 2)"]),
        };
        // On a GPU the sends are more than the slots have room for.
        let outcome = rank.finish((0..if case == 2 { 3 } else { 1 }).try_for_each(|_| rank.submit(call, data, data)));
        let error = assert_fails(outcome, InvalidUsage, &["deadlock on communicator \"test\"", phrases[0], phrases[1]]);
        assert!(error.ranks() == [0, 1, 2] || case == 0 && error.ranks() == [0, 2], "{error}");
    });
}

/// The receive would fit the first message of the all-to-all-v, which is sent ahead of the headers.
fn of_an_all_to_all_v_and_a_receive(setup: &Setup) {
    let rank = setup.join();
    let [input, output] = [(); 2].map(|()| rank.reserve(16, false));
    let sides = [input, output].map(|start| Segments { start, counts: &[8, 8], offsets: &[0, 8] });
    let outcome = if rank.rank == 0 {
        let push = |batch: &mut Batch| batch.push_all_to_all_v(&rank.comm, DataType::U8, sides, rank.stream);
        // SAFETY: the buffers outlive the call.
        rank.finish(unsafe { Batch::with_spare(push) })
    } else {
        rank.run(message(Collective::Recv, 0, 8), output, output)
    };
    let error = outcome.unwrap_err();
    assert!(matches!(error.kind(), InvalidUsage | Timeout), "{error}");
    setup.meet("failed");
}

/// Both circles have had traffic, so that a credit or a signal could be on its way.
fn of_small_sends_and_signals(setup: &Setup) {
    use Collective::{Recv, Send};
    in_children(setup, 2, |case, rank| {
        let (data, [next, last]) = (rank.reserve(60_000, false), [1, 2].map(|step| (rank.rank + step) % 3));
        let transfer = |kind, peer| rank.run(message(kind, peer, 60_000), data, data);
        let signal = |signal| issue(rank, [OneSided::Put { payload: None, peer: next, signal }]);
        let (outcome, phrase) = if case == 0 {
            let mut round = [(Send, next), (Recv, last)];
            round.rotate_left(rank.rank % 2);
            (0..3).flat_map(|_| round).for_each(|(kind, peer)| transfer(kind, peer).unwrap());
            setup.meet("warm");
            ((0..1000).try_for_each(|_| transfer(Send, next)), "send(60000 x u8, to 0), for rank 0")
        } else {
            [3, 4, 4].into_iter().try_for_each(signal).unwrap();
            setup.meet("signalled");
            (issue(rank, [OneSided::Wait { count: 2, peer: last, signal: 3 }]), "wait_signal(2, from 0), for rank 0")
        };
        assert_eq!(assert_fails(outcome, InvalidUsage, &["deadlock on", phrase]).ranks(), [0, 1, 2]);
    });
}

fn of_steps(setup: &Setup) {
    in_children(setup, 4, |case, rank| {
        let (comm, data) = (&rank.comm, rank.reserve(8, false));
        let (outcome, phrases) = match (case, rank.rank) {
            (0, 2) => (comm.split(None, 0, setup.config()).map(drop), ["split,", "all_reduce"]),
            (0, _) => (rank.sum_ranks(), ["split,", "all_reduce"]),
            (1, 2) => (comm.shrink(&[], setup.config()).map(drop), ["shrink,", "all_reduce"]),
            (1, _) => (rank.sum_ranks(), ["shrink,", "all_reduce"]),
            (2, 0) => (comm.split(None, 0, setup.config()).map(drop), ["split,", "shrink,"]),
            (2, _) => (comm.shrink(&[], setup.config()).map(drop), ["split,", "shrink,"]),
            (_, 1) => (comm.wait_signal(2, 0, 1), ["wait_signal(1, from 2)", "recv"]),
            (_, _) => (rank.run(message(Collective::Recv, 1, 8), data, data), ["wait_signal(1, from 2)", "recv"]),
        };
        assert_fails(outcome, InvalidUsage, &["deadlock on", phrases[0], phrases[1]]);
    });
}

/// Ranks disagree on who is at fault. The parent is aborted, as it is when programs recover.
fn of_shrinks(setup: &Setup) {
    in_children(setup, 2, |case, rank| {
        rank.comm.abort();
        let (excluded, phrases) = match case {
            0 if rank.rank == 2 => (vec![], None),
            0 => (vec![2; rank.rank], Some(["waits in shrink, for rank 1", "shrink without rank 2, for rank 0"])),
            _ => (vec![(rank.rank + 2) % 3], Some(["shrink without rank 2, for rank 1", "without rank 1, for rank 0"])),
        };
        if let Some(phrases) = phrases {
            assert_fails(
                rank.comm.shrink(&excluded, setup.config()),
                InvalidUsage,
                &["deadlock on", phrases[0], phrases[1]],
            );
        }
    });
}

fn of_two_communicators(setup: &Setup) {
    let world = setup.connect();
    let mut ranks = ["tp", "dp"].map(|name| {
        Rank::without_window(world.split(Some(0), 0, setup.config().name(name)).unwrap().unwrap(), 1 << 10)
    });
    ranks.rotate_left(setup.rank / 2);
    setup.meet("ready");
    assert_fails(ranks[0].sum_ranks(), Timeout, &["all_reduce"]);
    setup.meet("timed-out");
}

fn warned_of_the_circle(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    for phrase in
        ["in a circle of waits", "of communicator \"tp\" waits in call 1", "rank 2 of communicator \"dp\" waits"]
    {
        assert!(ending.output.contains(phrase), "{phrase}");
    }
}

/// Each round looks like a circle to whoever trusts old news: a rank is stopped in a wait that has since been met, and
/// its peer has gone on to wait for it.
fn slow_ranks_are_none(setup: &Setup) {
    use Collective::{Recv, Send};
    let (rank, is_over) = (Rank::without_window(setup.connect(), 16 << 20), AtomicBool::new(false));
    let (data, other) = (rank.reserve(8 << 20, false), rank.reserve(8, false));
    let pause = || std::thread::sleep(Duration::from_millis(700));
    setup.post(&format!("pid-{}", rank.rank), &std::process::id().to_le_bytes());
    let pid = i32::from_le_bytes(setup.await_post("pid-1").try_into().unwrap());
    // SAFETY: the process is rank 1, which waits for this one.
    let signal = |signal| assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                std::hint::spin_loop()
            }
        });
        match rank.rank {
            0 => {
                pause();
                signal(libc::SIGSTOP);
                scope.spawn(|| {
                    (0..2).for_each(|_| pause());
                    signal(libc::SIGCONT);
                });
                rank.run(message(Send, 1, 8), data, data).unwrap();
            }
            1 => rank.run(message(Recv, 0, 8), data, data).unwrap(),
            _ => {}
        }
        rank.sum_ranks().unwrap();

        // Rank 0's group waits for both others. Rank 1 waits for what follows that, and rank 2 is slow.
        match rank.rank {
            0 => {
                let calls = [(message(Send, 1, 8 << 20), data), (message(Recv, 2, 8), other)];
                let push = |batch: &mut Batch| {
                    calls
                        .iter()
                        .try_for_each(|&(call, at)| batch.push(&rank.comm, &Request::new(call, at, at, rank.stream)))
                };
                // SAFETY: the buffers are in the rank's arena.
                rank.finish(unsafe { Batch::with_spare(push) }).unwrap();
            }
            1 => rank.run(message(Recv, 0, 8 << 20), data, data).unwrap(),
            _ => {
                pause();
                rank.run(message(Send, 0, 8), data, data).unwrap();
            }
        }
        rank.sum_ranks().unwrap();
        is_over.store(true, Relaxed);
    });
}
