//! A broadcast can end on a rank before its peers have made it, and may be that rank's last call.

use oxccl::ErrorKind::{InvalidUsage, Remote};
use oxccl_core::raw::{Call, Collective, DataType};

use crate::harness::{EVERYWHERE, Ending, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let across = |target| Job::on_hosts("last_calls::two_roots", target, &[0, 1, 2], two_roots);
    let mut jobs = Vec::from(EVERYWHERE.map(across));
    jobs.extend(EVERYWHERE.map(|target| Job::on_hosts("last_calls::ahead", target, &[0, 1, 1, 2], ahead)));
    for target in EVERYWHERE {
        let job = Job::on_hosts("last_calls::the_root_exits", target, &[0, 1], the_root_exits);
        jobs.push(job.in_processes());
    }
    jobs.push(Job::new("last_calls::two_roots", Target::Cpu, 3, two_roots));
    jobs.push(Job::new("last_calls::a_drop_logs", Target::Cpu, 2, a_drop_logs).judged_by(logged_once));
    jobs
}

/// After a broadcast that all agree on, the last rank comes late and names `last_root`.
fn broadcast_twice(rank: &Rank, last_root: usize) -> oxccl::Result<()> {
    let (data, call) = (rank.reserve(8, false), Call::new(Collective::Broadcast, 8, DataType::U8));
    rank.run(call, data, data)?;
    if rank.rank + 1 < rank.ranks {
        return rank.run(call, data, data);
    }
    std::thread::sleep(std::time::Duration::from_millis(100));
    rank.run(Call { root: last_root, ..call }, data, data)
}

fn two_roots(setup: &Setup) {
    let parent = setup.connect();
    for (last_root, finalizes) in [(2, true), (2, false), (0, true), (0, false)] {
        let rank = Rank::without_window(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 1 << 10);
        let end = || if finalizes { rank.comm.synchronize() } else { rank.comm.destroy() };
        match broadcast_twice(&rank, last_root).and_then(|()| end()) {
            outcome if last_root == 0 => outcome.unwrap(),
            outcome => drop(assert_fails(outcome, InvalidUsage, &["call 2 on", "root 0)", "root 2)"])),
        }
    }
}

/// Enqueues broadcasts with these roots and lengths, and checks the outputs of all that succeed.
fn broadcast_all(rank: &Rank, calls: &[(usize, usize)]) -> oxccl::Result<()> {
    rank.release_all();
    let content = |index: usize| Vec::from_iter((0..calls[index].1).map(|at| (index << 16 | at) as u32));
    let place = |(index, &(root, count)): (usize, &(usize, usize))| {
        rank.buffer(&if root == rank.rank { content(index) } else { vec![!0; count] }, false)
    };
    let buffers = Vec::from_iter(calls.iter().enumerate().map(place));
    rank.finish(calls.iter().zip(&buffers).try_for_each(|(&(root, count), &data)| {
        rank.submit(Call { root, ..Call::new(Collective::Broadcast, count, DataType::U32) }, data, data)
    }))?;
    (0..calls.len()).for_each(|index| assert!(rank.read::<u32>(buffers[index], calls[index].1) == content(index)));
    Ok(())
}

/// Across hosts, a root that all have agreed on finishes its next broadcasts before the others start them.
fn ahead(setup: &Setup) {
    let parent = setup.connect();
    let child = || {
        let rank = Rank::without_window(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 4 << 20);
        broadcast_all(&rank, &[(0, 3)]).unwrap();
        rank
    };
    let after_the_root = |name, rank: &Rank, calls: &[_]| {
        (setup.rank != 0).then(|| setup.await_post(name));
        let outcome = broadcast_all(rank, calls);
        setup.post(name, &[]);
        outcome
    };
    let first = child();
    after_the_root("right", &first, &[(0, 5); 4]).unwrap();
    // More calls and more bytes than have room, and a change of roots.
    broadcast_all(&first, &[&[(0, 7); 36][..], &[(0, 30_000); 14], &[(2, 9); 3], &[(0, 9); 2]].concat()).unwrap();

    // The calls after the one that differs are the same again.
    let (second, mut calls) = (child(), [(0, 5); 6]);
    calls[1].1 += usize::from(setup.rank == 3);
    let outcome = after_the_root("wrong", &second, &calls);
    assert!(setup.rank != 0 || outcome.is_ok());
    assert!(setup.rank != 3 || outcome.is_err());
    assert_fails(outcome.and_then(|()| second.comm.synchronize()), InvalidUsage, &["call 3 on", "5 x u32", "6 x u32"]);

    (setup.rank != 0).then(|| first.comm.destroy().unwrap());
    setup.meet("left");
    if setup.rank == 0 {
        assert_fails(broadcast_all(&first, &[(0, 5)]).and_then(|()| first.comm.synchronize()), Remote, &["left"]);
    }
}

fn the_root_exits(setup: &Setup) {
    let rank = Rank::without_window(setup.connect(), 1 << 20);
    broadcast_all(&rank, &[(0, 3)]).unwrap();
    (setup.rank != 0).then(|| setup.await_post("exiting"));
    broadcast_all(&rank, &[(0, 4000); 8]).unwrap();
    if setup.rank == 0 {
        setup.post("exiting", &[]);
        std::process::exit(0);
    }
    rank.comm.destroy().unwrap();
}

fn a_drop_logs(setup: &Setup) {
    let outcome = broadcast_twice(&Rank::without_window(setup.connect(), 1 << 10), 1);
    assert_eq!(outcome.is_ok(), setup.rank == 0);
}

fn logged_once(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches("ERROR call 2 on communicator \"test\" differs").count(), 1);
}
