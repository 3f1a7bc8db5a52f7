//! Communicators whose ranks are real processes: copies of this program, which are killed, stopped and forked.

mod actor;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use actor::{Order, Reply};
use libtest_mimic::{Arguments, Trial};
use oxccl_bootstrap::status::{RankState, live_comms};
use oxccl_bootstrap::{FailureKind, LocalComm, UniqueId};
use rustix::process::{Pid, Signal, kill_process};

/// Only turns a hang into a failed test.
const HANG: Duration = Duration::from_secs(120);
const SEVERAL_TICKS: Duration = Duration::from_millis(150);

struct Actor {
    child: Child,
    orders: ChildStdin,
    replies: Receiver<String>,
}

impl Actor {
    fn start() -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        let mut child = command.arg("--actor").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (orders, output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        let (reply, replies) = mpsc::channel();
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| reply.send(line)));
        Self { child, orders, replies }
    }

    fn joining(name: &str, rank: usize, size: usize) -> Self {
        let actor = Self::start();
        actor.tell(Order::Join { name: name.into(), rank, size });
        actor
    }

    fn tell(&self, order: Order) {
        writeln!(&self.orders, "{}", serde_json::to_string(&order).unwrap()).unwrap();
    }

    #[track_caller]
    fn reply(&self) -> Reply {
        serde_json::from_str(&self.replies.recv_timeout(HANG).expect("the actor hung or crashed")).unwrap()
    }

    #[track_caller]
    fn ask(&self, order: Order) -> Vec<u64> {
        self.tell(order);
        self.reply().unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn fresh_name() -> String {
    format!("{:?}", UniqueId::generate().unwrap())
}

fn joined_actors(size: usize) -> Vec<Actor> {
    let name = fresh_name();
    let actors: Vec<_> = (0..size).map(|rank| Actor::joining(&name, rank, size)).collect();
    all_succeed(&actors);
    actors
}

/// An actor as rank 0, and this process as rank 1.
fn pair(name: &str) -> (Actor, LocalComm) {
    let actor = Actor::joining(name, 0, 2);
    let local = actor::join(name, 1, 2).unwrap();
    actor.reply().unwrap();
    (actor, local)
}

#[track_caller]
fn all_succeed(actors: &[Actor]) {
    for actor in actors {
        actor.reply().unwrap();
    }
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < HANG, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

fn states(name: &str) -> Vec<RankState> {
    let locals = live_comms().unwrap().into_iter().filter(|local| local.name == name);
    locals.flat_map(|local| local.ranks).map(|rank| rank.state).collect()
}

#[track_caller]
fn kill_and_expect_blame(mut actors: Vec<Actor>, victim: usize) {
    let killed = actors.remove(victim);
    killed.signal(Signal::KILL);
    for survivor in actors {
        let failure = survivor.reply().unwrap_err();
        assert_eq!((failure.kind, &failure.ranks), (FailureKind::Remote, &vec![victim]), "{failure}");
        assert!(failure.message.contains(&format!("pid {})", killed.child.id())), "{failure}");
    }
}

fn threads_and_processes_mix() {
    let name = fresh_name();
    let actors = [1, 3].map(|rank| Actor::joining(&name, rank, 4));
    actors.iter().for_each(|actor| actor.tell(Order::Work(1)));
    let shared_name = name.clone();
    let other = thread::spawn(move || actor::work(&actor::join(&shared_name, 2, 4)?));
    let local = actor::join(&name, 0, 4).unwrap();
    actor::work(&local).unwrap();
    let members = local.members();
    assert!(members[0] == members[2] && members[0].process != members[1].process);
    assert_eq!(members[3].pid, actors[1].child.id());
    other.join().unwrap().unwrap();
    all_succeed(&actors);
    all_succeed(&actors);
}

fn a_kill_at_any_moment_is_named_on_every_survivor() {
    for trial in 0..32 {
        let actors = joined_actors(4);
        actors.iter().for_each(|actor| actor.tell(Order::Work(u32::MAX)));
        thread::sleep(Duration::from_micros(trial as u64 * 7919 % 10_000));
        kill_and_expect_blame(actors, trial % 4);
    }
}

fn a_kill_during_set_up_fails_all_who_arrived() {
    for victim in [0, 1] {
        let name = fresh_name();
        let actors = (0..3).map(|rank| Actor::joining(&name, rank, 4)).collect();
        eventually(|| states(&name).starts_with(&[RankState::Joined; 3]));
        kill_and_expect_blame(actors, victim);
        assert_eq!(states(&name), []);
    }
}

fn two_processes_claiming_rank_0_both_fail() {
    let name = fresh_name();
    let actors = [0, 0].map(|rank| Actor::joining(&name, rank, 2));
    for failure in actors.iter().map(|actor| actor.reply().unwrap_err()) {
        assert_eq!(failure.kind, FailureKind::InvalidUsage);
        assert!(actors.iter().all(|actor| failure.message.contains(&actor.child.id().to_string())), "{failure}");
    }
}

fn a_death_shows_while_a_forked_child_lives_on() {
    let name = fresh_name();
    let (actor, local) = pair(&name);
    actor.ask(Order::ForkLingerer);
    actor.signal(Signal::KILL);
    eventually(|| local.control_block().has_failed());
    assert!(local.control_block().is_dead(0) && !local.control_block().has_left(0));
    assert_eq!(states(&name), [RankState::Dead, RankState::Joined]);
    drop(local);
    assert_eq!(states(&name), []);
}

fn a_stopped_rank_is_not_dead() {
    let (actor, local) = pair(&fresh_name());
    actor.tell(Order::Barrier);
    actor.signal(Signal::STOP);
    thread::sleep(SEVERAL_TICKS);
    assert!(!local.control_block().is_dead(0) && !local.control_block().has_failed());
    actor.signal(Signal::CONT);
    local.barrier("barrier").unwrap();
    actor.reply().unwrap();
}

fn exiting_counts_as_leaving() {
    let (mut actor, local) = pair(&fresh_name());
    actor.tell(Order::ExitWithoutLeaving);
    assert!(actor.child.wait().unwrap().success());
    thread::sleep(SEVERAL_TICKS);
    assert!(
        local.control_block().has_left(0) && !local.control_block().is_dead(0) && !local.control_block().has_failed()
    );
    assert!(local.barrier("barrier").unwrap_err().message.contains("left"));
}

fn a_forked_child_does_not_speak_for_its_parent() {
    let (actor, local) = pair(&fresh_name());
    for drops in [false, true] {
        actor.ask(Order::ForkAndExit { drops });
        assert!(!local.control_block().has_left(0) && !local.control_block().is_dead(0));
    }
    actor.tell(Order::Work(1));
    actor::work(&local).unwrap();
}

fn signals_change_nothing() {
    let name = fresh_name();
    let actors = [(); 3].map(|()| Actor::start());
    actors.iter().for_each(|actor| drop(actor.ask(Order::StartSignalStorm)));
    for _ in 0..20 {
        for (rank, actor) in actors.iter().enumerate().rev() {
            actor.tell(Order::Join { name: name.clone(), rank, size: 3 });
            actor.tell(Order::Work(2));
            actor.tell(Order::Leave);
            thread::sleep(Duration::from_millis(1));
        }
        (0..3).for_each(|_| all_succeed(&actors));
    }
    assert!(actors.iter().all(|actor| actor.ask(Order::CountSignals)[0] > 0));
}

fn sixty_four_threads_fit_in_1024_descriptors() {
    let actor = Actor::start();
    actor.ask(Order::LimitDescriptors(1024));
    actor.tell(Order::Cycle { size: 64, cycles: 2 });
    assert_eq!(actor.reply(), Ok(vec![]));
}

fn running_out_of_descriptors_is_named_on_every_rank() {
    let actors = joined_actors(3);
    actors[1].ask(Order::LimitDescriptors(3));
    actors.iter().for_each(|actor| actor.tell(Order::Work(1)));
    for failure in actors.iter().map(|actor| actor.reply().unwrap_err()) {
        assert_eq!((failure.kind, &failure.ranks), (FailureKind::System, &vec![1]));
        assert!(failure.message.contains("open files"), "{failure}");
    }
}

fn nothing_leaks_over_1000_cycles() {
    let actor = Actor::start();
    let at_start = actor.ask(Order::CountDescriptorsThreadsAndControlBlocks);
    actor.ask(Order::Cycle { size: 2, cycles: 200 });
    let warm = actor.ask(Order::MeasureResidentKib)[0];
    actor.ask(Order::Cycle { size: 2, cycles: 1000 });
    let grown = actor.ask(Order::MeasureResidentKib)[0].saturating_sub(warm);
    assert!(grown < 512, "grew by {grown} KiB");
    // A joined thread stays listed for a moment.
    eventually(|| actor.ask(Order::CountDescriptorsThreadsAndControlBlocks) == at_start);
}

fn another_user_can_neither_join_nor_look() {
    let name = fresh_name();
    let host = Actor::joining(&name, 0, 2);
    eventually(|| !states(&name).is_empty());
    let stranger = Actor::start();
    stranger.ask(Order::BecomeNobody);
    assert_eq!(stranger.ask(Order::CountTeamsNamed(name.clone())), [0]);
    stranger.tell(Order::Join { name: name.clone(), rank: 1, size: 2 });
    assert!(stranger.reply().unwrap_err().message.contains("another user"));
    actor::join(&name, 1, 2).unwrap();
    host.reply().unwrap();

    let theirs = fresh_name();
    stranger.ask(Order::Join { name: theirs.clone(), rank: 0, size: 1 });
    assert_eq!(states(&theirs), []);
}

macro_rules! trial {
    ($test:ident) => {
        Trial::test(stringify!($test), || {
            $test();
            Ok(())
        })
    };
}

fn main() {
    if env::args().any(|argument| argument == "--actor") {
        return actor::serve();
    }
    let trials = vec![
        trial!(threads_and_processes_mix),
        trial!(a_kill_at_any_moment_is_named_on_every_survivor),
        trial!(a_kill_during_set_up_fails_all_who_arrived),
        trial!(two_processes_claiming_rank_0_both_fail),
        trial!(a_death_shows_while_a_forked_child_lives_on),
        trial!(a_stopped_rank_is_not_dead),
        trial!(exiting_counts_as_leaving),
        trial!(a_forked_child_does_not_speak_for_its_parent),
        trial!(signals_change_nothing),
        trial!(sixty_four_threads_fit_in_1024_descriptors),
        trial!(running_out_of_descriptors_is_named_on_every_rank),
        trial!(nothing_leaks_over_1000_cycles),
        trial!(another_user_can_neither_join_nor_look).with_ignored_flag(!rustix::process::geteuid().is_root()),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
