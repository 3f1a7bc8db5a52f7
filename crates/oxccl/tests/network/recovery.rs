//! Deaths and other faults in the middle of a split, a shrink, a growth or a set-up.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::actor::{Actor, all_do, all_say, joined, start_joining};
use crate::loopback::actors;
use crate::{Test, measured};

pub const TESTS: &[Test] = &[
    ("a_shrink_names_the_dead_by_the_parents_ranks", a_shrink_names_the_dead_by_the_parents_ranks),
    ("a_death_after_an_abort_fails_the_shrink", a_death_after_an_abort_fails_the_shrink),
    ("a_slow_or_stopped_rank_does_not_fail_the_shrink", a_slow_or_stopped_rank_does_not_fail_the_shrink),
    ("all_ranks_of_a_dead_host_are_named", all_ranks_of_a_dead_host_are_named),
    ("a_death_inside_a_split_is_named", a_death_inside_a_split_is_named),
    ("a_death_fails_a_growth", a_death_fails_a_growth),
    ("all_hear_that_rank_0_has_no_shared_memory", all_hear_that_rank_0_has_no_shared_memory),
    ("all_hear_that_the_maker_has_no_descriptors", all_hear_that_the_maker_has_no_descriptors),
];

/// The second that is promised, and room for a busy machine. Set-up would time out after 90.
const SOON: Duration = Duration::from_secs(5);

/// Kills those of `actors`, in ascending order, and leaves the others.
fn kill(actors: &mut Vec<Actor>, victims: &[usize]) {
    // Stopped first, so that none outlives another for long enough to tell of it.
    victims.iter().for_each(|&victim| actors[victim].signal(libc::SIGSTOP));
    victims.iter().for_each(|&victim| actors[victim].signal(libc::SIGKILL));
    victims.iter().rev().for_each(|&victim| drop(actors.remove(victim)));
}

#[track_caller]
fn all_soon_say(actors: &mut [Actor], phrases: &[&str]) {
    let started = Instant::now();
    all_say(actors.iter_mut().map(Actor::answer), phrases);
    measured(phrases[0], started);
    assert!(started.elapsed() < SOON, "it took {:?}", started.elapsed());
}

fn tell_all(actors: &mut [Actor], order: &str) {
    actors.iter_mut().for_each(|actor| actor.tell(order));
}

fn a_shrink_names_the_dead_by_the_parents_ranks() {
    // Rank 1 would be the new root.
    for (hosts, second) in [("aaaaa", 3), ("aaaaa", 1), ("abcde", 3), ("abcde", 1), ("aabbb", 3)] {
        let mut actors = joined(actors(hosts));
        kill(&mut actors, &[0, second]);
        // The last comes only after the others have given up.
        for some in actors.chunks_mut(2) {
            tell_all(some, "shrink 0");
            all_soon_say(some, &[&format!("Remote [{second}] shrink failed because of rank {second} of")]);
        }
        all_do(&mut actors, &format!("shrink 0 {second}"));
        all_do(&mut actors, "sum 1000");
    }
}

fn a_death_after_an_abort_fails_the_shrink() {
    for hosts in ["aaaa", "aabb", "abbc"] {
        let mut actors = joined(actors(hosts));
        all_do(&mut actors, "abort");
        tell_all(&mut actors[1..3], "shrink 0");
        sleep(Duration::from_millis(700));
        kill(&mut actors, &[0, 3]);
        all_soon_say(&mut actors, &["Remote [3]"]);
    }
}

fn a_slow_or_stopped_rank_does_not_fail_the_shrink() {
    let mut actors = joined(actors("aabbcc"));
    all_do(&mut actors, "abort");
    kill(&mut actors, &[5]);
    [1, 4].into_iter().for_each(|rank| actors[rank].signal(libc::SIGSTOP));
    [0, 1, 2, 4].into_iter().for_each(|rank| actors[rank].tell("shrink 5"));
    sleep(Duration::from_secs(2));
    [1, 4].into_iter().for_each(|rank| actors[rank].signal(libc::SIGCONT));
    actors[3].tell("shrink 5");
    all_say(actors.iter_mut().map(Actor::answer), &["ok"]);
}

fn all_ranks_of_a_dead_host_are_named() {
    // In the second job, no survivor is connected to all of the dead.
    for (hosts, victims) in [("aabb", &[2, 3][..]), ("aaaaaabbbbbb", &[6, 7, 8, 9, 10, 11])] {
        let mut actors = joined(actors(hosts));
        tell_all(&mut actors, "await-failure");
        kill(&mut actors, victims);
        all_soon_say(&mut actors, &[&format!("Remote {victims:?}"), "crashed or was killed"]);
        all_do(&mut actors, &victims.iter().fold("shrink".into(), |order: String, rank| format!("{order} {rank}")));
        all_do(&mut actors, "sum 1000");
    }
}

/// The victim has given its color, and never comes to the child. Ranks are reversed there, so it would be rank 1.
fn a_death_inside_a_split_is_named() {
    for hosts in ["aaaa", "aaab"] {
        let mut actors = joined(actors(hosts));
        for rank in [1, 2, 3] {
            actors[rank].tell("split 4");
        }
        sleep(Duration::from_millis(500));
        actors[2].signal(libc::SIGSTOP);
        actors[0].tell("split 4");
        sleep(Duration::from_millis(500));
        kill(&mut actors, &[2]);
        all_soon_say(&mut actors, &["Remote [2]"]);
    }
}

fn a_death_fails_a_growth() {
    let mut actors = joined(actors("abc"));
    tell_all(&mut actors[..2], "grow 4");
    sleep(Duration::from_millis(500));
    kill(&mut actors, &[2]);
    all_soon_say(&mut actors, &["Remote [2]"]);
}

fn all_hear_that_rank_0_has_no_shared_memory() {
    for hosts in ["aaa", "aab"] {
        let mut actors = actors(hosts);
        all_do(&mut actors[..1], "forbid-files-to-grow");
        let id = actors[0].ask("id");
        for (rank, actor) in actors.iter_mut().enumerate() {
            sleep(Duration::from_millis(400 * rank as u64));
            actor.tell(&format!("join {rank} 3 {id}"));
        }
        all_soon_say(&mut actors, &["System [0] cannot create", "bytes of shared memory"]);
    }
}

fn all_hear_that_the_maker_has_no_descriptors() {
    let refusal = &["System", "ulimit -n"][..];
    // On one host, the descriptors that the maker has kept back are enough.
    for (hosts, size, outcome) in [("aaaaa", 5, &["ok"][..]), ("abcde", 5, refusal), ("abcde", 4, refusal)] {
        // The last makes the id, and is rank 0 if the job has room for it.
        let mut actors = actors(hosts);
        let id = actors[4].ask("id");
        all_do(&mut actors[4..], "use-up-descriptors");
        actors.rotate_right(size - 4);
        start_joining(&mut actors[..size], size, &id);
        all_soon_say(&mut actors[..size], outcome);
    }
}
