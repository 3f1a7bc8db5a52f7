use std::thread;

use oxccl::{Collectives, Communicator, Config, Device, Op, UniqueId};
use oxccl_bootstrap::{Failure, FailureKind, JoinOptions, Wait};
use serde_json::{Value, json};

use crate::json_keys::assert_keys;
use crate::support::{Finish, eventually, oxccl};

/// A rank for each letter, on the host of that name.
fn team(name: &str, hosts: &str) -> Vec<Communicator> {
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
    let [first, second, late] = team(&name, "aaa").try_into().unwrap();
    let waiters = [
        thread::spawn(move || first.recv(&mut [0u8; 5], 1)),
        thread::spawn(move || second.all_reduce_in_place(&mut [0f32; 9], Op::Max)),
    ];
    let status = eventually("both wait", || {
        let status = await_status(&name, "held_up_by", json!([2]));
        (0..2).all(|rank| status["ranks"][rank]["waiting"].is_object()).then_some(status)
    });
    assert_keys("status", &[json!({ "communicators": [status] })]);
    assert_eq!(status["ranks"][0]["waiting"]["for_ranks"], json!([1]));
    assert_eq!(status["ranks"][1]["last_calls"], json!(["all_reduce(max, 9 x f32)"]));
    let text = oxccl("status").finish().printed(&format!("communicator {name:?}, 3 ranks: held up by rank 2"));
    text.printed("in message 1, recv(5 x u8, from 1), for rank 1").printed("#1 all_reduce(max, 9 x f32)");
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
    let teams = [0, 1, 2].map(join).map(|thread| thread.join().unwrap());
    for (team, missing) in teams.iter().zip([0b10, 0b01, 0b01]) {
        team.control_block().set_waiting(Some(Wait { number: 1, call: 0, missing }));
    }
    assert_eq!(await_status(&name, "deadlocked", json!([0, 1]))["held_up_by"], json!([]));
    teams[0].control_block().fail(Failure::new(FailureKind::Remote, vec![0], "rank 0 gave up"));
    oxccl("status").finish().printed(&format!("{name:?}, 3 ranks: failed: rank 0"));
}

#[test]
fn each_host_shows_its_own_ranks_and_whom_they_await_elsewhere() {
    let name = format!("hosts {}", std::process::id());
    let [late, _idle, waiter] = team(&name, "abb").try_into().unwrap();
    let waiter = thread::spawn(move || waiter.recv(&mut [0u8], 0));
    let status = await_status(&name, "awaited_elsewhere", json!([0]));
    assert_eq!([&status["held_up_by"], &status["ranks"][1]["rank"]], [&json!([]), &json!(2)]);
    oxccl("status").finish().printed(&format!("{name:?}, 3 ranks, 2 on this host: waits for rank 0 elsewhere"));
    late.send(&[1u8], 2).unwrap();
    waiter.join().unwrap().unwrap();
}
