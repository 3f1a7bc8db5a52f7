//! Where a job's secret comes from, and what happens if ranks have different ones.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::Test;
use crate::actor::{Actor, all_ask, all_do, all_say, start_joining};
use crate::loopback::{actors, actors_with};

pub const TESTS: &[Test] = &[
    ("the_default_is_random_and_private", the_default_is_random_and_private),
    ("hosts_with_different_files_fail_at_once", hosts_with_different_files_fail_at_once),
    ("nccl_comm_id_needs_the_same_secret", nccl_comm_id_needs_the_same_secret),
    ("a_job_on_one_host_stops_listening", a_job_on_one_host_stops_listening),
];

pub const DISAGREEMENT: &[&str] = &["InvalidUsage", "different secrets", "OXCCL_SECRET", "~/.config/oxccl/secret"];

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

fn at_home(hosts: &str, home: &Path, root: &str) -> Vec<Actor> {
    actors_with(hosts, &[("HOME", home.to_str().unwrap()), ("NCCL_COMM_ID", root)])
}

fn the_default_is_random_and_private() {
    let ([home, other], root) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), free_address());
    // They race to make the file.
    let ids = all_ask(&mut at_home("aabbcc", home.path(), &root), "id");
    assert!(ids.iter().all(|id| *id == ids[0] && id.contains(',')), "{ids:?}");
    assert_ne!(at_home("a", other.path(), &root)[0].ask("id"), ids[0]);

    let file = home.path().join(".config/oxccl/secret");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
    fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    all_say(all_ask(&mut at_home("a", home.path(), &root), "id"), &["InvalidUsage", "is open to other users"]);
}

fn hosts_with_different_files_fail_at_once() {
    let ([home, other], root) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), free_address());
    let join = || {
        let mut actors = at_home("aa", home.path(), &root);
        actors.extend(at_home("bb", other.path(), &root));
        for (rank, id) in all_ask(&mut actors, "id").iter().enumerate() {
            actors[rank].tell(&format!("join {rank} 4 {id}"));
        }
        Vec::from_iter(actors.iter_mut().map(Actor::answer))
    };
    all_say(join(), DISAGREEMENT);
    let file = ".config/oxccl/secret";
    fs::copy(home.path().join(file), other.path().join(file)).unwrap();
    all_say(join(), &["ok"]);
}

fn nccl_comm_id_needs_the_same_secret() {
    let root = free_address();
    let start = |host, secret| actors_with(host, &[("NCCL_COMM_ID", &root), ("OXCCL_SECRET", secret)]).remove(0);
    let mut actors = [start("a", "right"), start("b", "right"), start("b", "wrong")];
    let ids = all_ask(&mut actors, "id");
    actors[0].tell(&format!("join 0 2 {}", ids[0]));
    all_say([actors[2].ask(&format!("join 1 2 {}", ids[2]))], DISAGREEMENT);
    all_say([actors[1].ask(&format!("join 1 2 {}", ids[1])), actors[0].answer()], &["ok"]);
    all_do(&mut actors[..2], "sum 1000");
    start_joining(&mut actors[..2], 2, &ids[0]);
    all_say(actors[..2].iter_mut().map(Actor::answer), &["ok"]);
}

fn a_job_on_one_host_stops_listening() {
    // The last makes the id, and in the first job is no rank.
    for size in [2, 3] {
        let mut actors = actors("aaa");
        let id = actors[2].ask("id");
        assert!(actors[2].tcp_sockets() > 0);
        start_joining(&mut actors[..size], size, &id);
        all_say(actors[..size].iter_mut().map(Actor::answer), &["ok"]);
        let started = Instant::now();
        while actors.iter().any(|actor| actor.tcp_sockets() > 0) {
            assert!(started.elapsed() < Duration::from_secs(10), "it still listens");
            std::thread::sleep(Duration::from_millis(5));
        }
        all_do(&mut actors[..size], "sum 10");
    }
}
