//! Hosts that `NCCL_HOSTID` makes of this machine.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::actor::{Actor, all_ask, all_do, all_say, joined};
use crate::{Test, measured};

pub const TESTS: &[Test] = &[
    ("one_host_makes_no_connection", one_host_makes_no_connection),
    ("a_death_is_named_everywhere_and_the_job_goes_on", a_death_is_named_everywhere_and_the_job_goes_on),
    (
        "a_death_is_hidden_neither_by_a_fork_nor_by_stopped_ranks",
        a_death_is_hidden_neither_by_a_fork_nor_by_stopped_ranks,
    ),
    ("a_forked_child_is_refused", a_forked_child_is_refused),
    ("a_death_during_set_up_is_named", a_death_during_set_up_is_named),
    ("the_maker_of_the_id_must_stay", the_maker_of_the_id_must_stay),
    ("leaving_fails_only_calls_that_need_the_rank", leaving_fails_only_calls_that_need_the_rank),
    ("calls_that_differ_show_each_side", calls_that_differ_show_each_side),
    ("a_timeout_names_the_missing_on_any_host", a_timeout_names_the_missing_on_any_host),
    ("a_stopped_rank_costs_one_warning", a_stopped_rank_costs_one_warning),
    ("children_span_hosts_only_if_they_must", children_span_hosts_only_if_they_must),
    ("a_newcomer_brings_the_second_host", a_newcomer_brings_the_second_host),
];

pub const SLOW_TESTS: &[Test] = &[
    ("a_long_stop_is_no_death", a_long_stop_is_no_death),
    ("running_out_of_descriptors_is_named", running_out_of_descriptors_is_named),
    ("set_up_of_128_processes", set_up_of_128_processes),
    ("nothing_leaks_in_1000_cycles", nothing_leaks_in_1000_cycles),
];

/// An actor for each letter, on the host of that name.
pub fn actors_with(hosts: &str, variables: &[(&str, &str)]) -> Vec<Actor> {
    let start = |host: char| {
        let mut command = Actor::command();
        command.env("NCCL_HOSTID", host.to_string()).env("NCCL_SOCKET_IFNAME", "=lo");
        Actor::start(command.envs(variables.iter().copied()))
    };
    hosts.chars().map(start).collect()
}

pub fn actors(hosts: &str) -> Vec<Actor> {
    actors_with(hosts, &[])
}

fn set_up_of_128_processes() {
    let mut actors = actors(&"abcdefghijklmnop".repeat(8));
    all_do(&mut actors, "leave");
    let started = Instant::now();
    let mut actors = joined(actors);
    measured("set-up of 128 processes on 16 hosts", started);
    assert_eq!([0, 77].map(|rank| actors[rank].connections()), [2 * 7 - 1; 2]);
    all_do(&mut actors, "sum 1000");
    all_do(&mut actors, "broadcast 100");
}

fn one_host_makes_no_connection() {
    let mut actors = joined(actors("aaa"));
    all_do(&mut actors, "sum 1000");
    assert!(actors.iter().all(|actor| actor.connections() == 0));
    let listens = |actor: &Actor| actor.threads().contains(&"oxccl-listener\n".into());
    assert_eq!(Vec::from_iter(actors.iter().map(listens)), [true, false, false], "only the id's maker has a socket");
}

fn kill_and_hear(actors: &mut Vec<Actor>, victim: usize, witnesses: impl Iterator<Item = usize>) {
    let (dead, started) = (actors.remove(victim), Instant::now());
    dead.signal(libc::SIGKILL);
    let phrases =
        [&format!("Remote [{victim}] rank {victim} (host"), &*format!("pid {}) crashed or was killed", dead.pid())];
    all_say(witnesses.map(|index| actors[index].answer()), &phrases);
    measured("news of a death", started);
}

fn a_death_is_named_everywhere_and_the_job_goes_on() {
    let (mut actors, mut random) = (joined(actors("abcabbcd")), fastrand::Rng::with_seed(crate::seed()));
    // The first victim is alone on its host, and the second is the root of the next set-up.
    for victim in [7, 0, random.usize(..8), random.usize(..8)] {
        actors.iter_mut().for_each(|actor| actor.tell("sum-for-ever"));
        sleep(Duration::from_micros(random.u64(..100_000)));
        kill_and_hear(&mut actors, victim, 0..7);
        let started = Instant::now();
        all_do(&mut actors, &format!("shrink {victim}"));
        measured("shrinking 8 ranks on several hosts", started);
        all_do(&mut actors, "sum 1000");

        let (id, mut newcomer) = (actors[3].ask("growth-id"), self::actors("d").remove(0));
        newcomer.tell(&format!("join 7 8 {id}"));
        all_do(&mut actors, "grow 8");
        all_say([newcomer.answer()], &["ok"]);
        actors.push(newcomer);
    }
    all_do(&mut actors, "sum 1000");
}

fn a_death_is_hidden_neither_by_a_fork_nor_by_stopped_ranks() {
    let mut actors = joined(actors("abcdefgh"));
    all_do(&mut actors, "sum 1");
    all_do(&mut actors[7..], "fork");
    actors[..7].iter_mut().for_each(|actor| actor.tell("await-failure"));
    [0, 1, 5, 6].into_iter().for_each(|rank| actors[rank].signal(libc::SIGSTOP));
    kill_and_hear(&mut actors, 7, 2..5);
}

fn a_forked_child_is_refused() {
    for hosts in ["aa", "ab"] {
        let mut actors = joined(actors(hosts));
        actors[1].tell("sum 1");
        assert_eq!(actors[0].ask("call-in-forked-child"), "6 refused");
        all_say([actors[0].ask("sum 1"), actors[1].answer()], &["ok"]);
    }
}

fn a_death_during_set_up_is_named() {
    for victim in [0, 3, 6] {
        let mut actors = actors("abcdefg");
        let mut maker = self::actors("z").remove(0);
        let id = maker.ask("id");
        // One after another, so that the victims are the tree's trunk and leaves at two depths.
        for (rank, actor) in actors.iter_mut().enumerate() {
            actor.tell(&format!("join {rank} 100 {id}"));
            while actor.connections() == 0 {
                sleep(Duration::from_millis(2));
            }
        }
        // Each connection of the tree has two ends, but for the root's.
        while maker.connections() != 1 || actors.iter().map(Actor::connections).sum::<usize>() != 2 * 7 - 1 {
            sleep(Duration::from_millis(2));
        }
        actors.remove(victim).signal(libc::SIGKILL);
        all_say(
            actors.iter_mut().map(Actor::answer),
            &[&format!("Remote [{victim}]"), "died or gave up during set-up"],
        );
    }
}

fn the_maker_of_the_id_must_stay() {
    let mut actors = actors("ab");
    let id = self::actors("z")[0].ask("id");
    all_say([actors[0].ask(&format!("join 0 100 {id}"))], &["Remote", "the process that made the unique id has ended"]);

    actors = self::actors("aa");
    actors.iter_mut().enumerate().for_each(|(rank, actor)| actor.tell(&format!("join {rank} 2 {id}")));
    all_say(actors.iter_mut().map(Actor::answer), &["ok"]);
}

fn leaving_fails_only_calls_that_need_the_rank() {
    for way in ["leave", "exit"] {
        let mut actors = joined(actors("aabc"));
        let mut leaver = actors.remove(3);
        all_say([leaver.ask("send 1 100")], &["ok"]);
        leaver.tell(way);
        sleep(Duration::from_millis(300));
        all_do(&mut actors[1..2], "recv 3 100");
        all_do(&mut actors, "check");
        all_say(all_ask(&mut actors, "sum 5"), &["Remote [3] rank 3 (host", "has left", "all_reduce(sum, 5 x u64)"]);
    }
}

/// A failed call gives the error itself, and one that has returned leaves it for later.
fn failures_of(actors: &mut [Actor], orders: &[&str]) -> Vec<String> {
    actors.iter_mut().zip(orders).for_each(|(actor, order)| actor.tell(order));
    actors.iter_mut().for_each(|actor| drop(actor.answer()));
    all_ask(actors, "await-failure")
}

fn calls_that_differ_show_each_side() {
    for (hosts, orders, phrases) in [
        ("aabb", &["sum 5", "sum 6", "sum 5", "sum 5"][..], &["call 2 on", "all_reduce(sum, 6 x u64)"][..]),
        ("abcd", &["sum 1000000", "sum 5", "sum 5", "sum 5"], &["call 2 on", "rank 0:", "(sum, 1000000 x u64)"]),
        // Both only send, and then both only receive.
        ("ab", &["broadcast 0", "broadcast 1"], &["call 2 on", "root 0", "root 1"]),
        ("ab", &["broadcast 1", "broadcast 0"], &["call 2 on", "root 0", "root 1"]),
        ("aab", &["check", "send 2 8", "recv 1 9"], &["message 1 from rank 1 to rank 2", "8 x u8", "9 x u8"]),
    ] {
        let mut actors = joined(actors(hosts));
        all_do(&mut actors, "sum 1");
        let started = Instant::now();
        all_say(failures_of(&mut actors, orders), &[&["InvalidUsage"], phrases].concat());
        measured("news of calls that differ", started);
    }
}

fn a_timeout_names_the_missing_on_any_host() {
    let mut actors = joined(actors_with("aabbcc", &[("OXCCL_TIMEOUT", "2")]));
    let answers = failures_of(&mut actors, &["sum 5", "sum 5", "sum 5", "check", "check", "sum 5"]);
    all_say(
        answers,
        &["Timeout [3, 4]", "in call 1, all_reduce(sum, 5 x u64),", "\n  rank 3 (host", "\n  rank 4 (host"],
    );
}

fn a_stopped_rank_costs_one_warning() {
    let mut actors = joined(actors_with("aabbcc", &[("OXCCL_WARN_AFTER", "1.5")]));
    actors[3].signal(libc::SIGSTOP);
    actors.iter_mut().for_each(|actor| actor.tell("sum 5"));
    sleep(Duration::from_secs(4));
    actors[3].signal(libc::SIGCONT);
    all_say(actors.iter_mut().map(Actor::answer), &["ok"]);
    let log: String = actors.iter_mut().map(Actor::log).collect();
    let count = |text| log.matches(text).count();
    assert!(count("WARN") - count("to set up communicator") == 1 && count("\n  rank") == 1, "{log}");
    assert!(log.contains("for:\n  rank 3 (host"), "{log}");
}

fn a_long_stop_is_no_death() {
    let mut actors = joined(actors("abc"));
    all_do(&mut actors, "sum 4000000");
    actors[1].signal(libc::SIGSTOP);
    actors.iter_mut().for_each(|actor| actor.tell("sum 4000000"));
    sleep(Duration::from_secs(25));
    actors[1].signal(libc::SIGCONT);
    all_say(actors.iter_mut().map(Actor::answer), &["ok"]);
}

fn children_span_hosts_only_if_they_must() {
    let mut actors = joined(actors("aaabcb"));
    all_do(&mut actors, "split 3");
    assert_eq!(all_ask(&mut actors, "place"), ["2 of 3", "1 of 3", "0 of 3"].repeat(2));
    all_do(&mut actors, "sum 1000");
    assert_eq!([0, 3].map(|rank| actors[rank].connections() > 0), [false, true]);
}

fn a_newcomer_brings_the_second_host() {
    let (mut actors, mut newcomer) = (joined(actors("aaa")), actors("b").remove(0));
    let id = actors[2].ask("growth-id");
    newcomer.tell(&format!("join 3 4 {id}"));
    all_do(&mut actors, "grow 4");
    all_say([newcomer.answer()], &["ok"]);
    actors.push(newcomer);
    all_do(&mut actors, "sum 1000");
}

fn running_out_of_descriptors_is_named() {
    for starved in [0, 1] {
        let mut actors = joined(actors("ab"));
        all_do(&mut actors[starved..=starved], "use-up-descriptors");
        all_say(failures_of(&mut actors, &["send 1 8", "check"]), &[&format!("System [{starved}]"), "ulimit -n"]);
    }
}

fn nothing_leaks_in_1000_cycles() {
    let mut actors = joined(actors("ab"));
    let mut usage_after = |order| {
        all_do(&mut actors, order);
        sleep(Duration::from_secs(1));
        Vec::from_iter(actors.iter().map(|actor| (actor.descriptors().len(), actor.threads().len())))
    };
    assert_eq!(usage_after("cycles 10"), usage_after("cycles 1000"));
}
