//! Jobs whose ranks are threads of this process, on what count as several hosts.

mod common;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Barrier;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use common::{assert_all_fail, in_threads};
use oxccl_bootstrap::FailureKind::{Aborted, Device, InvalidUsage, Remote, System, Timeout};
use oxccl_bootstrap::status::live_comms;
use oxccl_bootstrap::{ControlPlane, Failure, JoinOptions, LocalComm, Mismatch, Stream, UniqueId, join};
use rustix::event::{PollFd, PollFlags, poll};

const LOOPBACK: Option<&str> = Some("=lo");
const PATIENCE: Duration = Duration::from_secs(60);

fn on_host(host: impl ToString) -> JoinOptions {
    let (host_id, interfaces) = (Some(host.to_string()), LOOPBACK.map(Into::into));
    JoinOptions { host_id, interfaces, timeout: PATIENCE, ..JoinOptions::default() }
}

fn served_id() -> UniqueId {
    UniqueId::generate().unwrap().served_here(LOOPBACK).unwrap()
}

fn free_port() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// A rank for each letter, on the host of that name.
fn job_with(id: &UniqueId, hosts: &str) -> Vec<(LocalComm, ControlPlane)> {
    in_threads(hosts.len(), |rank| {
        let (local, control_plane) = join(id, rank, hosts.len(), on_host(&hosts[rank..=rank])).unwrap();
        (local, control_plane.expect("there are several hosts"))
    })
}

fn job(hosts: &str) -> Vec<(LocalComm, ControlPlane)> {
    job_with(&served_id(), hosts)
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Some(result) => return result,
            None => assert!(started.elapsed() < PATIENCE, "it never happened"),
        }
        thread::sleep(Duration::from_millis(1));
    }
}

fn put(stream: &Stream, word: usize) {
    stream.socket().write_all(&word.to_le_bytes()).unwrap();
}

/// Nothing if the peer has closed.
fn get(stream: &Stream) -> Option<usize> {
    let (mut stream, mut word) = (stream.socket(), [0; 8]);
    stream.set_nonblocking(false).unwrap();
    stream.read_exact(&mut word).ok().map(|()| usize::from_le_bytes(word))
}

#[test]
fn ranks_meet_in_any_order_with_every_kind_of_id() {
    let named = UniqueId::generate().unwrap();
    for id in [served_id(), UniqueId::generate().unwrap(), named.served_at(&[free_port()])] {
        // The second time shows that the id is free again.
        for _ in 0..2 {
            let job = job_with(&id, "bacabbb");
            in_threads(7, |rank| {
                let (local, control_plane) = &job[rank];
                assert_eq!(
                    (control_plane.rank(), control_plane.size(), control_plane.hosts()),
                    (rank, 7, &[0, 1, 2, 1, 0, 0, 0][..])
                );
                let beside = (0..7).filter(|&other| control_plane.hosts()[other] == control_plane.hosts()[rank]);
                assert!(beside.eq(local.all_gather("local", &rank).unwrap()));
                assert_eq!(local.world_rank(local.rank()), rank);
                for round in 0..20 {
                    let value = |rank| vec![(rank + round) as u8; round * 512 % 2560];
                    assert_eq!(
                        control_plane.all_gather("all", &value(rank)).unwrap(),
                        Vec::from_iter((0..7).map(value))
                    );
                    control_plane.barrier("all").unwrap();
                }
            });
        }
    }
}

#[test]
fn one_host_gets_no_control_plane_and_needs_no_interface() {
    let id = UniqueId::generate().unwrap().served_here(Some("=none")).unwrap();
    let options = JoinOptions { interfaces: Some("=none".into()), ..on_host("a") };
    in_threads(3, |rank| assert!(join(&id, rank, 3, options.clone()).unwrap().1.is_none()));
    let parent = job("ab");
    let id = parent[0].1.rooted_at(0, &UniqueId::generate().unwrap());
    in_threads(3, |rank| assert!(join(&id, rank, 3, on_host("a")).unwrap().1.is_none()));
}

#[test]
fn a_bad_claim_fails_every_host() {
    let parent = job("ab");
    let no_interface = JoinOptions { interfaces: Some("=none".into()), ..on_host(3) };
    for (rank, size, options, kind, cause) in [
        (2, 4, on_host(3), InvalidUsage, "two ranks claim number 2"),
        (3, 5, on_host(3), InvalidUsage, "has 5"),
        (3, 4, JoinOptions { version: "other".into(), ..on_host(3) }, InvalidUsage, "library version"),
        (3, 4, no_interface, System, "NCCL_SOCKET_IFNAME is \"=none\""),
    ] {
        let id = parent[0].1.rooted_at(0, &UniqueId::generate().unwrap());
        let results = in_threads(4, |index| match index {
            3 => join(&id, rank, size, options.clone()),
            _ => join(&id, index, 4, on_host(index)),
        });
        assert_all_fail(results, kind, &[rank], &[cause]);
    }
}

#[test]
fn a_timeout_on_any_rank_names_the_missing_to_all() {
    let (id, present) = (served_id(), [0, 1, 2, 3, 4, 5, 8]);
    let results = in_threads(7, |index| {
        let timeout = if index == 6 { Duration::from_secs(2) } else { PATIENCE };
        join(&id, present[index], 9, JoinOptions { timeout, ..on_host(index) })
    });
    assert_all_fail(results, Timeout, &[6, 7], &["ranks 6-7 did not arrive"]);

    let root = free_port();
    let options = JoinOptions { timeout: Duration::from_millis(200), ..on_host("a") };
    let alone = join(&UniqueId::generate().unwrap().served_at(&[root]), 1, 65, options);
    assert_all_fail(vec![alone], Timeout, &[0], &["rank 0 did not arrive", &root.to_string(), "refused"]);
}

#[test]
fn cancelling_ends_set_up_on_every_host() {
    let (id, options) = (served_id(), [0, 1, 2].map(on_host));
    let results = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_secs(1));
            options[2].cancel.store(true, Ordering::Relaxed);
        });
        in_threads(3, |rank| join(&id, rank, 100, options[rank].clone()))
    });
    assert_all_fail(results, Aborted, &[2], &["aborted"]);
}

#[test]
fn strangers_neither_stall_nor_fail_set_up() {
    let root = free_port();
    let id = UniqueId::generate().unwrap().served_at(&[root]);
    let first = thread::spawn(move || join(&id, 0, 2, on_host("a")));
    let connect = || eventually(|| TcpStream::connect(root).ok());
    let mut silent: Vec<_> = (0..200).map(|_| connect()).collect();
    drop(connect());
    for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0; 64], &[0xff; 4], &[3, 0, 0, 0, 1, 2, 3]] {
        let mut stranger = connect();
        stranger.write_all(junk).unwrap();
        assert!(stranger.read_to_end(&mut Vec::new()).map_or(true, |bytes| bytes == 29), "no more than a greeting");
    }
    assert_eq!(silent[0].read_to_end(&mut Vec::new()).unwrap(), 29, "the oldest makes room");

    let wrong = UniqueId::generate().unwrap().served_at(&[root]);
    let options = JoinOptions { timeout: Duration::from_millis(500), ..on_host("b") };
    assert_all_fail(vec![join(&wrong, 1, 65, options)], Timeout, &[0], &["does not know this job's secret"]);
    let _second = join(&id, 1, 2, on_host("b")).unwrap();
    first.join().unwrap().unwrap();
}

#[test]
fn an_address_that_is_silent_or_foreign_is_passed_over() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let foreign = TcpListener::bind("127.0.0.1:0").unwrap();
    let addresses = [silent.local_addr().unwrap(), foreign.local_addr().unwrap(), free_port()];
    thread::spawn(move || foreign.incoming().flatten().for_each(|mut caller| drop(caller.write_all(b"SSH-2.0\r\n"))));
    job_with(&UniqueId::generate().unwrap().served_at(&addresses), "ab");

    let taken = UniqueId::generate().unwrap().served_at(&addresses[..1]);
    assert_all_fail(vec![join(&taken, 0, 2, on_host("a"))], System, &[0], &["cannot listen at", "in use"]);
}

#[test]
fn a_pair_has_one_stream_for_a_purpose_whoever_asks() {
    let (job, start) = (job("abcdefgh"), Barrier::new(8));
    in_threads(8, |rank| {
        let control_plane = &job[rank].1;
        for purpose in 0..3 {
            start.wait();
            let (peers, mut streams) = (|| (0..8).filter(|&peer| peer != rank), Vec::new());
            peers().for_each(|peer| control_plane.dial(peer, purpose));
            eventually(|| {
                streams.extend(control_plane.take_streams(purpose..purpose + 1));
                (streams.len() >= 7).then_some(())
            });
            streams.iter().for_each(|(peer, _, stream)| put(stream, 100 * rank + peer));
            streams.iter().for_each(|(peer, _, stream)| assert_eq!(get(stream), Some(100 * peer + rank)));
            peers().for_each(|peer| control_plane.dial(peer, purpose));
            start.wait();
            assert!(streams.len() == 7 && control_plane.take_streams(0..purpose + 1).is_empty());
        }
    });
}

#[test]
fn a_stream_that_is_kept_outlasts_its_peer() {
    let mut job = job("abcdefgh");
    let news = job[0].1.news().unwrap();
    let (local, sender) = job.remove(3);
    job[0].1.watch(3);
    for purpose in [7, 8] {
        sender.dial(0, purpose);
        put(&eventually(|| sender.take_streams(7..9).pop()).2, purpose as usize);
    }
    drop(local);
    let receiver = &job[0].1;
    while !receiver.has_left(3) {
        poll(&mut [PollFd::new(&news.as_fd(), PollFlags::IN)], None).unwrap();
        news.clear();
    }
    for purpose in [8, 7] {
        let [(3, _, stream)] = &receiver.take_streams(purpose..9)[..] else { panic!("not the one stream") };
        assert_eq!([get(stream), get(stream)], [Some(purpose as usize), None]);
    }

    // Rank 6 is no neighbour of rank 3, and finds out by trying.
    let late = &job[5].1;
    assert!(!late.has_left(3));
    late.watch(3);
    eventually(|| late.has_left(3).then_some(()));
    assert!(job.iter().all(|(local, _)| !local.control_block().has_failed()));
    assert_all_fail(in_threads(7, |index| job[index].1.barrier("later")), Remote, &[3], &["left", "later"]);
}

fn failures(job: &[(LocalComm, ControlPlane)]) -> Vec<Result<(), Failure>> {
    job.iter().map(|(local, _)| Err(eventually(|| local.control_block().failure()))).collect()
}

#[test]
fn a_failure_anywhere_reaches_every_control_block() {
    let mut job = job("aabbccdde");
    job.remove(5).0.control_block().fail(Failure::new(Device, vec![5], "on fire"));
    assert_all_fail(failures(&job), Device, &[5], &["on fire"]);
}

#[test]
fn a_hosts_own_failures_give_the_numbers_of_the_whole_job() {
    let mut job = job("abab");
    job.pop();
    assert_all_fail(vec![job[1].0.barrier("local")], Remote, &[3], &["rank 3 (host"]);
    assert_all_fail(failures(&job), Remote, &[3], &["local"]);
}

#[test]
fn mismatched_steps_name_both_sides() {
    let job = job("ab");
    let results = in_threads(2, |rank| job[rank].1.barrier(["split", "suspend"][rank]));
    assert_all_fail(results, InvalidUsage, &[1], &["\"split\"", "\"suspend\""]);
}

#[test]
fn different_calls_are_found_though_nobody_waits() {
    let mut job = job("abc");
    for number in 1..=500 {
        job[0].1.record_collective(false, number, 7);
        job[0].1.record_collective(true, number, 8);
    }
    job[1].1.record_collective(true, 3, 8);
    job[2].1.record_collective(false, 3, 9);
    job.pop();
    assert_eq!(eventually(|| job[0].1.mismatch()), Mismatch { number: 3, own: 7, peer: 2, theirs: 9 });
    assert_eq!(job[1].1.mismatch(), None);
}

#[test]
fn arrivals_names_those_that_have_not_arrived() {
    let name = format!("{:?}", served_id());
    let id = served_id();
    let mut job =
        in_threads(9, |rank| join(&id, rank, 9, JoinOptions { name: name.clone(), ..on_host(rank % 2) }).unwrap());
    let control_plane = |job: &[(LocalComm, Option<ControlPlane>)], rank: usize, call| {
        job[rank].1.as_ref().unwrap().record_collective(true, 4, call)
    };
    [0, 1, 2, 4, 5, 7, 8].into_iter().for_each(|rank| control_plane(&job, rank, 7));
    job.pop();
    let ask = |rank: usize| job[rank].1.as_ref().unwrap().arrivals(4, 7, Duration::from_millis(20)).unwrap();
    assert!(eventually(|| Some(ask(5)).filter(|arrivals| arrivals.missing == [3, 6])).is_speaker);
    assert!(!ask(0).is_speaker);

    let hosts = live_comms().unwrap().into_iter().filter(|local| local.name == name);
    let mut hosts: Vec<_> =
        hosts.map(|local| (local.size, Vec::from_iter(local.ranks.iter().map(|rank| rank.rank)))).collect();
    hosts.sort();
    assert_eq!(hosts, [(9, vec![0, 2, 4, 6, 8]), (9, vec![1, 3, 5, 7])]);
}
