//! Communicators whose ranks are threads of this process.

mod common;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use common::{assert_all_fail, in_threads};
use oxccl_bootstrap::FailureKind::{Aborted, Device, InvalidArgument, InvalidUsage, Remote, System, Timeout};
use oxccl_bootstrap::status::{CommStatus, RankState, live_comms};
use oxccl_bootstrap::{Failure, JoinOptions, LocalComm, UniqueId, Wait};
use oxccl_os::SharedMemory;

fn options() -> JoinOptions {
    JoinOptions { timeout: Duration::from_secs(60), ..JoinOptions::default() }
}

fn locals(size: usize) -> Vec<LocalComm> {
    let id = UniqueId::generate().unwrap();
    in_threads(size, |rank| LocalComm::join(&id, rank, size, options()).unwrap())
}

fn on_ranks<T: Send>(size: usize, body: impl Fn(&LocalComm) -> T + Sync) -> Vec<T> {
    let locals = locals(size);
    in_threads(size, |rank| body(&locals[rank]))
}

fn status_of(name: &str) -> Vec<CommStatus> {
    live_comms().unwrap().into_iter().filter(|local| local.name == name).collect()
}

#[test]
fn all_gather_keeps_rounds_apart() {
    for size in [1, 2, 7] {
        on_ranks(size, |local| {
            for round in 0..200 {
                let value = |rank| vec![(rank + round) as u8; round * 512 % 2560];
                let all = local.all_gather("values", &value(local.rank())).unwrap();
                assert_eq!(all, (0..size).map(value).collect::<Vec<_>>());
            }
        });
    }
}

#[test]
fn threads_are_members_of_one_process() {
    let locals = locals(2);
    assert_eq!(locals[0].members()[0], locals[1].members()[1]);
    let host = &locals[0].members()[1].host;
    assert_eq!(locals[0].control_block().describe_rank(1), format!("rank 1 (host {host}, pid {})", std::process::id()));
}

#[test]
fn an_id_can_be_used_again_at_once() {
    let id = UniqueId::generate().unwrap();
    in_threads(4, |rank| {
        for cycle in 0..100 {
            let local = LocalComm::join(&id, rank, 4, options()).unwrap();
            assert_eq!(local.all_gather("cycle", &cycle).unwrap(), [cycle; 4]);
        }
    });
}

#[test]
fn bad_arguments_are_named() {
    let id = UniqueId::generate().unwrap();
    let long = JoinOptions { version: "v".repeat(300), ..options() };
    for (rank, size, options, cause) in
        [(0, 0, options(), "is 0"), (0, 65, options(), "is 65"), (2, 2, options(), "rank 2"), (0, 1, long, "version")]
    {
        assert_all_fail(vec![LocalComm::join(&id, rank, size, options)], InvalidArgument, &[], &[cause]);
    }
    assert!(SharedMemory::create(0).unwrap_err().to_string().contains("0 bytes"));
    assert_all_fail(on_ranks(1, |local| local.barrier(&"s".repeat(257))), InvalidArgument, &[0], &["step label"]);
}

#[test]
fn two_claims_to_one_number_fail_everyone() {
    for (claims, twice) in [([0, 1, 1, 3], 1), ([0, 0, 2, 3], 0), ([0; 4], 0)] {
        let id = UniqueId::generate().unwrap();
        let results = in_threads(4, |index| LocalComm::join(&id, claims[index], 4, options()));
        assert_all_fail(results, InvalidUsage, &[twice], &["two ranks claim"]);
    }
}

#[test]
fn disagreement_fails_everyone() {
    for (size, odd, cause) in [
        (4, options(), "number of ranks"),
        (3, JoinOptions { version: "other".into(), ..options() }, "library version"),
        (3, JoinOptions { host_id: Some("far".into()), ..options() }, "a local communicator spans one host"),
    ] {
        let id = UniqueId::generate().unwrap();
        let results = in_threads(3, |rank| match rank {
            2 => LocalComm::join(&id, rank, size, odd.clone()),
            _ => LocalComm::join(&id, rank, 3, options()),
        });
        assert_all_fail(results, InvalidUsage, &[2], &[cause]);
    }
}

#[test]
fn the_first_timeout_names_the_missing_to_everyone() {
    for (present, impatient, missing) in [([0, 2], 0, &[1, 3][..]), ([0, 2], 2, &[1, 3]), ([1, 1], 1, &[0])] {
        let id = UniqueId::generate().unwrap();
        let results = in_threads(2, |index| {
            let timeout = if present[index] == impatient { Duration::from_secs(1) } else { Duration::MAX };
            LocalComm::join(&id, present[index], 4, JoinOptions { timeout, ..options() })
        });
        assert_all_fail(results, Timeout, missing, &["did not arrive", "other hosts"]);
    }
}

#[test]
fn cancelling_ends_set_up_for_everyone() {
    for quitter in [0, 1] {
        let id = UniqueId::generate().unwrap();
        let name = format!("{id:?}");
        let options = [(); 2].map(|()| JoinOptions { name: name.clone(), ..options() });
        let results = thread::scope(|scope| {
            scope.spawn(|| {
                while status_of(&name).iter().all(|local| local.ranks[1].state != RankState::Joined) {
                    thread::sleep(Duration::from_millis(2));
                }
                options[quitter].cancel.store(true, Ordering::Relaxed);
            });
            in_threads(2, |rank| LocalComm::join(&id, rank, 3, options[rank].clone()))
        });
        assert_all_fail(results, Aborted, &[quitter], &["aborted"]);
    }
    let cancelled = JoinOptions { cancel: Arc::new(true.into()), ..options() };
    assert_all_fail(
        vec![LocalComm::join(&UniqueId::generate().unwrap(), 1, 2, cancelled)],
        Aborted,
        &[1],
        &["aborted"],
    );
}

#[test]
fn mismatched_steps_name_both_sides() {
    let results = on_ranks(3, |local| local.barrier(if local.rank() == 2 { "split" } else { "register" }));
    assert_all_fail(results, InvalidUsage, &[2], &["\"split\"", "\"register\""]);
    let results = on_ranks(2, |local| local.share_memory("window", 4096 << local.rank()));
    assert_all_fail(results, InvalidUsage, &[1], &["4096", "8192"]);
}

#[test]
fn one_ranks_own_error_reaches_the_others() {
    let results = on_ranks(3, |local| local.all_gather("big", &vec![0u8; local.rank() * 2048]));
    assert_all_fail(results, InvalidArgument, &[2], &["2 KiB", "rank 2"]);
    let results = on_ranks(3, |local| {
        let mine = SharedMemory::create(1).unwrap();
        local.share_descriptors("import", mine.descriptor(), |owner, _| match (local.rank(), owner) {
            (1, 2) => Err(Failure::new(Device, vec![], "cannot import")),
            _ => Ok(()),
        })
    });
    assert_all_fail(results, Device, &[1], &["cannot import", "rank 1"]);
    assert_all_fail(on_ranks(2, |local| local.share_memory("vast", usize::MAX)), System, &[0], &["cannot create"]);
}

#[test]
fn descriptors_come_only_from_other_ranks_that_have_one() {
    on_ranks(5, |local| {
        let mine = (local.rank() % 2 == 1).then(|| SharedMemory::create(local.rank()).unwrap());
        let mut got = Vec::new();
        local
            .share_descriptors("odd", mine.as_ref().and_then(SharedMemory::descriptor), |owner, fd| {
                assert_eq!(rustix::io::fcntl_getfd(&fd), Ok(rustix::io::FdFlags::CLOEXEC));
                got.push((owner, SharedMemory::open(fd)?.len()));
                Ok(())
            })
            .unwrap();
        assert_eq!(got, [(1, 1), (3, 3)].into_iter().filter(|&(owner, _)| owner != local.rank()).collect::<Vec<_>>());
    });
}

#[test]
fn leaving_is_a_failure_only_for_a_step_that_needs_the_rank() {
    let mut locals = locals(3);
    locals.remove(0);
    let control_block = locals[0].control_block();
    assert!(
        control_block.has_left(0)
            && !control_block.is_dead(0)
            && !control_block.has_left(2)
            && !control_block.has_failed()
    );
    assert_all_fail(in_threads(2, |index| locals[index].barrier("later")), Remote, &[0], &["left", "later"]);
}

#[test]
fn the_first_failure_wins_everywhere_and_long_ones_are_cut() {
    let start = Barrier::new(4);
    let winners = on_ranks(4, |local| {
        start.wait();
        let winner =
            local.control_block().fail(Failure::new(Device, vec![usize::MAX - local.rank(); 100], "€".repeat(2000)));
        assert!(local.control_block().has_failed());
        assert_eq!(local.barrier("after"), Err(winner.clone()));
        winner
    });
    assert!(winners.iter().all(|winner| *winner == winners[0]));
    assert_eq!(winners[0].message, "€".repeat(1365));
}

#[test]
fn a_wait_ages_until_its_call_changes() {
    let locals = locals(2);
    let (wait, pause) = (Wait { number: 4, call: 9, missing: 0b11 }, Duration::from_millis(30));
    locals[0].control_block().set_waiting(Some(wait));
    thread::sleep(pause);
    locals[0].control_block().set_waiting(Some(Wait { missing: 0b10, ..wait }));
    let seen = locals[1].control_block().waiting(0).unwrap();
    assert!(seen.awaited == [1] && seen.age >= pause);

    let before = std::time::Instant::now();
    locals[0].control_block().set_waiting(Some(Wait { number: 5, ..wait }));
    assert!(locals[1].control_block().waiting(0).unwrap().age <= before.elapsed());
    locals[0].control_block().set_waiting(None);
    assert_eq!(locals[1].control_block().waiting(0), None);
}

#[test]
fn the_callback_ticks_until_the_communicator_is_dropped() {
    let local = locals(1).remove(0);
    let (tick, ticks) = mpsc::channel();
    local.on_tick(Box::new(move |control_block| tick.send(control_block.has_failed()).unwrap()));
    assert_eq!(ticks.recv(), Ok(false));
    local.control_block().fail(Failure::new(Aborted, vec![], "stop"));
    assert!(ticks.iter().any(|failed| failed));
    drop(local);
    ticks.try_iter().count();
    assert_eq!(ticks.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_panicking_callback_fails_the_communicator() {
    let locals = locals(2);
    locals[1].on_tick(Box::new(|_| panic!("expected")));
    assert_all_fail(vec![locals[0].barrier("never")], System, &[1], &["panicked"]);
}

#[test]
fn status_shows_a_communicator_once_and_only_while_it_lives() {
    let id = UniqueId::generate().unwrap();
    let name = format!("{id:?}");
    let mut locals =
        in_threads(3, |rank| LocalComm::join(&id, rank, 3, JoinOptions { name: name.clone(), ..options() }));
    locals.pop();
    let control_block = locals[1].as_ref().unwrap().control_block().clone();
    let wait = Wait { number: 20, call: 119, missing: 1 };
    (100..120).for_each(|call| control_block.record_call(call));
    control_block.set_waiting(Some(wait));

    let [status] = &status_of(&name)[..] else { panic!("not exactly one local communicator") };
    assert_eq!((status.size, &status.failure, status.ranks[2].state), (3, &None, RankState::Left));
    let rank = &status.ranks[1];
    assert_eq!(
        (rank.state, rank.member.pid, rank.waiting.as_ref().map(|seen| seen.wait)),
        (RankState::Joined, std::process::id(), Some(wait))
    );
    assert_eq!((rank.call_count, &rank.last_calls), (20, &(104..120).map(|call| (call, None)).collect()));
    assert_eq!(serde_json::to_value(status.ranks[2].state).unwrap(), "left");
    drop(locals);
    assert_eq!(status_of(&name), []);
}
