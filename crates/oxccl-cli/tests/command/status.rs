use std::thread;
use std::time::Duration;

use oxccl::{Collectives, Communicator, Config, Device, UniqueId};
use oxccl_bootstrap::{Failure, FailureKind, JoinOptions, Wait};
use oxccl_core::raw;
use serde_json::{Value, json};

use crate::json_keys::assert_keys;
use crate::launched::{Launched, barrier};
use crate::support::{Finish, eventually, oxccl};

/// A rank for each letter, on the host of that name.
fn comm(name: &str, hosts: &str) -> Vec<Communicator> {
    let size = hosts.len();
    let (id, config) = (UniqueId::new().unwrap(), Config::new().name(name).device(Device::Cpu));
    let join = |rank: usize| {
        let mut config = config.clone();
        let settings = oxccl_core::raw::settings_of(&mut config);
        (settings.host_id, settings.interfaces) = (Some(hosts[rank..=rank].into()), Some("=lo".into()));
        thread::spawn(move || Communicator::new(&id, rank, size, config).unwrap())
    };
    (0..size).map(join).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
}

fn await_status(name: &str, field: &str, ranks: Value) -> Value {
    eventually(&format!("{field} is {ranks}"), || {
        let status = oxccl("status --json").finish().exited(0).json();
        status["communicators"].as_array()?.iter().find(|it| it["name"] == name && it[field] == ranks).cloned()
    })
}

#[test]
fn the_end_of_a_chain_of_waits_is_blamed() {
    let name = format!("chain {}", std::process::id());
    let [first, second, late] = comm(&name, "aaa").try_into().unwrap();
    let waiters =
        [thread::spawn(move || first.recv(&mut [0u8; 5], 1)), thread::spawn(move || second.recv(&mut [0f32; 9], 2))];
    let status = eventually("both wait", || {
        let status = await_status(&name, "held_up_by", json!([2]));
        (0..2).all(|rank| status["ranks"][rank]["waiting"].is_object()).then_some(status)
    });
    assert_eq!(status["ranks"][0]["waiting"]["for_ranks"], json!([1]));
    assert_eq!(status["ranks"][1]["last_calls"], json!(["recv(9 x f32, from 2)"]));
    let text = oxccl("status").finish().printed(&format!("communicator {name:?}, 3 ranks: held up by rank 2"));
    text.printed("in message 1, recv(5 x u8, from 1), for rank 1").printed("#1 recv(9 x f32, from 2)");
    drop(late);
    assert!(waiters.into_iter().all(|waiter| waiter.join().unwrap().is_err()));
}

/// A communicator soon fails for one, so these ranks have none.
#[test]
fn a_circle_of_waits_is_a_deadlock() {
    let (name, id) = (format!("circle {}", std::process::id()), oxccl_bootstrap::UniqueId::generate().unwrap());
    let join = |rank| {
        let options = JoinOptions { name: name.clone(), ..JoinOptions::default() };
        thread::spawn(move || oxccl_bootstrap::join(&id, rank, 3, options).unwrap().0)
    };
    let comms = [0, 1, 2].map(join).map(|thread| thread.join().unwrap());
    for (comm, missing) in comms.iter().zip([0b10, 0b01, 0b01]) {
        comm.control_block().set_waiting(Some(Wait { number: 1, call: 0, missing }));
    }
    assert_eq!(await_status(&name, "deadlocked", json!([0, 1]))["held_up_by"], json!([]));
    comms[0].control_block().fail(Failure::new(FailureKind::Remote, vec![0], "rank 0 gave up"));
    oxccl("status").finish().printed(&format!("{name:?}, 3 ranks: failed: rank 0"));
}

#[test]
fn each_host_shows_its_own_ranks_and_whom_they_await_elsewhere() {
    let name = format!("hosts {}", std::process::id());
    let [late, _idle, waiter] = comm(&name, "abb").try_into().unwrap();
    let waiter = thread::spawn(move || waiter.recv(&mut [0u8], 0));
    let status = await_status(&name, "awaited_elsewhere", json!([0]));
    assert_eq!([&status["held_up_by"], &status["ranks"][1]["rank"]], [&json!([]), &json!(2)]);
    oxccl("status").finish().printed(&format!("{name:?}, 3 ranks, 2 on this host: waits for rank 0 elsewhere"));
    late.send(&[1u8], 2).unwrap();
    waiter.join().unwrap().unwrap();
}

/// The rows of a 2 x 2 mesh, and its columns.
fn mesh(world: &oxccl_core::Communicator) -> [oxccl_core::Communicator; 2] {
    [("tp", world.rank() / 2), ("dp", world.rank() % 2)].map(|(name, color)| {
        let comm = world.split(Some(color as u32), 0, Config::new()).unwrap().unwrap();
        raw::rename(&comm, name).map(|()| comm).unwrap()
    })
}

#[test]
fn a_stopped_rank_of_a_mesh_is_named_in_the_users_terms() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let variables = [("OXCCL_WARN_AFTER", "3".as_ref()), ("NCCL_DEBUG_FILE", log.path().as_ref())];
    let job = Launched::new(&variables, |world| {
        let [tp, dp] = mesh(&world);
        barrier(&world, "start", "train.py:88");
        if world.rank() == 3 {
            // SAFETY: always sound.
            unsafe { libc::raise(libc::SIGSTOP) };
        }
        barrier(&tp, "forward", "train.py:90");
        barrier(&dp, "step", "train.py:91");
    });
    let cause = "has not reached forward on \"tp\"; it is stopped, last at train.py:88";
    let blocked = "waits in forward (call 1, barrier()), at train.py:90, on \"tp\" for global rank 3 (group rank 1)";
    let text = eventually("all wait", || {
        Some(job.status("").stdout).filter(|text| text.contains(cause) && text.matches("has waited").count() == 3)
    });
    let (verdict, details) = text.split_once("\n\n").unwrap();
    let [first, _, reason] = Vec::from_iter(verdict.lines()).try_into().unwrap();
    assert!(first.ends_with("5 communicators) is held up:") && reason.ends_with(cause), "{text}");
    assert!(reason.starts_with("  global rank 3 (group rank 1, host"), "{text}");
    assert!(details.contains(blocked) && !details.contains("not waiting"), "{text}");
    assert_keys("status", &[job.status("--json").json(), job.status("--json --watch 0.1 --count 1").json()]);

    let of_rank_0 = |warning: &&str| warning.starts_with(" rank 0 has waited") && warning.contains("in step");
    let warning = eventually("rank 0 has warned", || {
        std::fs::read_to_string(log.path()).unwrap().split("WARN").find(of_rank_0).map(String::from)
    });
    assert!(warning.contains("for:\n  global rank 2 (group rank 1, host") && warning.contains(blocked), "{warning}");
    assert!(warning.contains("global rank 3 (group rank 1, host") && warning.contains("not reached forward"));
}

#[test]
fn a_circle_through_two_communicators_is_found() {
    let job = Launched::new(&[], |world| {
        let [tp, dp] = mesh(&world);
        barrier(if world.rank() % 3 == 0 { &tp } else { &dp }, "", "");
    });
    let status = eventually("there is a circle", || {
        Some(job.status("--json").json())
            .filter(|status| status["jobs"][0]["reasons"][3].is_string())
            .filter(|status| status["jobs"][0]["verdict"] == "circle")
    });
    assert_eq!(status["jobs"].as_array().unwrap().len(), 1);
    let reason = "on \"dp\" for global rank 3 (group rank 1)";
    job.status("").printed("wait for one another in a circle").printed(reason);
    oxccl("status --job no-such-job").finish().exited(1).printed("no live job");
}

#[test]
fn watching_names_a_rank_that_is_a_twentieth_slower() {
    watch_a_slow_rank("cpu");
}

#[test]
fn watching_names_such_a_rank_by_the_waits_of_kernels() {
    watch_a_slow_rank("host");
}

fn watch_a_slow_rank(device: &str) {
    let job = Launched::new(&[("OXCCL_DEVICE", device.as_ref())], |world| {
        loop {
            thread::sleep(Duration::from_millis(if world.rank() == 2 { 210 } else { 200 }));
            barrier(&world, "step", "");
        }
    });
    eventually("it has made a step", || job.status("").stdout.contains("   step").then_some(()));
    // On a loaded machine, one watch can see the scheduler's delays instead.
    let report = eventually("rank 2 is named", || {
        let report = job.status("--json --watch 1.5 --count 1").json()["communicators"][0].take();
        (report["comes_last"] == 2 && report["ranks"][2]["pace"]["times_last"].as_u64() > Some(2)).then_some(report)
    });
    assert!((0.5..6.0).contains(&report["ranks"][0]["pace"]["calls_per_second"].as_f64().unwrap()), "{report}");
}

#[test]
fn a_set_up_across_hosts_shows_who_has_not_arrived() {
    let (name, id) = (format!("set-up {}", std::process::id()), UniqueId::new().unwrap());
    let join = |rank: usize| {
        let mut config = Config::new().name(&name).device(Device::Cpu);
        let settings = raw::settings_of(&mut config);
        (settings.host_id, settings.interfaces) = (Some(rank.to_string()), Some("=lo".into()));
        thread::spawn(move || Communicator::new(&id, rank, 3, config).unwrap())
    };
    let second = join(1);
    await_status(&name, "held_up_by", json!([0]));
    let first = join(0);
    eventually("both wait for rank 2", || {
        let status = await_status(&name, "held_up_by", json!([2]));
        (0..2).all(|rank| status["ranks"][rank]["waiting"]["for_ranks"] == json!([2])).then_some(())
    });
    drop([join(2), first, second].map(|thread| thread.join().unwrap()));
}
