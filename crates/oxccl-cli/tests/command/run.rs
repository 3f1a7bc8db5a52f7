use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process};

use crate::support::{Finish, closed_pipe, eventually, oxccl};

fn script(options: &str, text: &str) -> Command {
    let mut command = oxccl(&format!("run {options} -- sh -c"));
    command.arg(text);
    command
}

/// Starts two ranks, and gives the pids on the first line of each.
fn start(text: &str) -> (Child, Vec<Pid>) {
    let mut command = script("-n 2", text);
    // Tests that a shell starts in the background inherit an ignored SIGINT.
    // SAFETY: the closure only makes a system call.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let mut child = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().take(2).map(Result::unwrap);
    let pids = pids_in(&lines.collect::<Vec<_>>().join(" "));
    (child, pids)
}

fn pids_in(text: &str) -> Vec<Pid> {
    text.split_whitespace().filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect()
}

fn state_of(pid: Pid) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit(") ").next()?.chars().next()
}

#[test]
fn ranks_know_their_place_and_each_job_has_its_own_name() {
    let names = [(); 2].map(|()| {
        let outcome = script("-n 2", "echo $OXCCL_RANK of $OXCCL_RANKS; echo $OXCCL_JOB >&2").finish().exited(0);
        let stderr = outcome.printed("[0] 0 of 2\n").printed("[1] 1 of 2\n").stderr;
        let names: Vec<_> = stderr.lines().map(|line| line[4..].to_owned()).collect();
        assert_eq!(names[0], names[1]);
        names
    });
    assert_ne!(names[0], names[1]);
}

#[test]
fn ranks_get_what_pytorch_reads_whatever_was_set_before() {
    let text = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR ${TORCHELASTIC_RUN_ID-unset}";
    let outer = [("RANK", "7"), ("WORLD_SIZE", "8"), ("MASTER_ADDR", "node1"), ("TORCHELASTIC_RUN_ID", "outer")];
    script("-n 2", text).envs(outer).finish().exited(0).printed("[1] 1 1 2 2 127.0.0.1 unset\n");
}

#[test]
fn lines_stay_whole_whatever_their_bytes() {
    let text = r"for i in 1 2 3; do head -c 200000 /dev/zero; printf '\377\n'; done; printf end";
    let stdout = script("-n 3", text).output().unwrap().stdout;
    let long = [&[0; 200_000][..], b"\xff\n"].concat();
    for prefix in [b"[0] ", b"[1] ", b"[2] "] {
        let lines = stdout.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(prefix));
        assert!(lines.eq([&long[..], &long, &long, b"end\n"]));
    }
}

#[test]
fn the_first_failure_is_reported_and_stragglers_are_ended() {
    let text = "case $OXCCL_RANK in 1) exit 7;; 2) trap '' TERM;; esac; sleep 600";
    let outcome = script("-n 3 --grace 0.2", text).finish().exited(7);
    outcome.complained("rank 1 (pid ").complained("exit status: 7").complained("ended 2 ranks");
    script("-n 1", "kill -9 $$").finish().exited(137).complained("SIGKILL");
    oxccl("run -n 2 -- no-such-program").finish().exited(127).complained("cannot start no-such-program");
}

#[test]
fn survivors_can_finish() {
    let text = "[ $OXCCL_RANK = 0 ] && exit 3; sleep 0.3; echo finished";
    for options in ["-n 2 --keep-going", "-n 2 --grace 60"] {
        script(options, text).finish().exited(3).printed("[1] finished").complained("rank 0 (pid ");
    }
}

#[test]
fn signals_are_passed_on() {
    let (mut child, ranks) = start("trap 'echo caught; exit 0' TERM; sleep 600 & echo $$; wait");
    let front = Pid::from_child(&child);
    for (signal, stops) in [(Signal::TSTP, true), (Signal::CONT, false)] {
        kill_process(front, signal).unwrap();
        let follows = |&pid: &Pid| (state_of(pid) == Some('T')) == stops;
        eventually("all follow the signal", || ranks.iter().chain([&front]).all(follows).then_some(()));
    }
    kill_process(front, Signal::TERM).unwrap();
    let mut rest = String::new();
    child.stdout.take().unwrap().read_to_string(&mut rest).unwrap();
    assert_eq!((rest.matches("caught").count(), child.wait().unwrap().code()), (2, Some(0)));
}

#[test]
fn nothing_is_left_behind_even_after_a_kill() {
    let pids = pids_in(&script("-n 2", "setsid sleep 600 & echo $!").finish().exited(0).stdout);
    assert_eq!(pids.into_iter().map(|pid| test_kill_process(pid).is_ok()).collect::<Vec<_>>(), [false; 2]);

    for kills_supervisor in [false, true] {
        let (mut child, pids) = start("setsid sleep 600 & echo $PPID $$ $!; wait");
        let front = Pid::from_child(&child);
        if kills_supervisor { kill_process(pids[0], Signal::KILL) } else { kill_process_group(front, Signal::KILL) }
            .unwrap();
        assert!(!child.wait().unwrap().success());
        let has_ended = |&pid: &Pid| matches!(state_of(pid), None | Some('Z'));
        eventually("every process has ended", || pids.iter().all(has_ended).then_some(()));
    }
}

#[test]
fn a_closed_output_ends_the_job_as_it_would_a_pipeline() {
    assert_eq!(oxccl("run -n 2 -- yes").stdout(closed_pipe()).finish().exited(141).stderr, "");
}

#[test]
fn a_broken_pipe_of_a_ranks_own_is_reported() {
    script("-n 1", "kill -PIPE $$").finish().exited(141).complained("SIGPIPE");
}

#[test]
fn lost_output_is_reported_and_the_job_goes_on() {
    let full = || std::fs::File::options().write(true).open("/dev/full").unwrap();
    let outcome = script("-n 2", "seq 100000 && echo finished >&2").stdout(full()).finish().exited(1);
    outcome.complained("[1] finished").complained("output could not be written: No space left");
    script("-n 1", "echo lost; exit 7").stdout(full()).finish().exited(7);
}

#[test]
fn a_non_blocking_output_loses_nothing() {
    let (reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let mut child = oxccl("run -n 2 -- seq 50000").stdout(writer.try_clone().unwrap()).spawn().unwrap();
    let is_full = || poll(&mut [PollFd::new(&writer, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0);
    eventually("the pipe is full", || is_full().then_some(()));
    drop(writer);
    assert_eq!((BufReader::new(reader).lines().count(), child.wait().unwrap().code()), (100_000, Some(0)));
}

#[test]
fn an_interrupt_that_ends_the_ranks_ends_the_command_too() {
    let (mut child, ranks) = start("echo $$; exec sleep 600");
    let sleeps = |pid: &Pid| std::fs::read(format!("/proc/{pid}/comm")).unwrap() == b"sleep\n";
    eventually("the ranks sleep", || ranks.iter().all(sleeps).then_some(()));
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGINT));
}
