//! Starts the ranks, watches them, and says which failed first.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::Instant;
use std::{env, fmt, io};

use anyhow::{Context, Result};
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, getppid, kill_process, kill_process_group, set_parent_process_death_signal,
    setsid, wait,
};
use rustix::rand::{GetRandomFlags, getrandom};

use super::signals::Signals;
use super::{Args, cannot_start, family, relay};
use crate::output::note;

const USUAL_TORCH_PORT: u16 = 29500;

struct Job<'a> {
    args: &'a Args,
    signals: Signals,
    /// The ranks that have not been reaped.
    running: Vec<Rank>,
    relays: Vec<relay::Relay>,
    first_failure: Option<Failure>,
    /// Ranks that were already on their way out when the first failure was seen.
    tied: Vec<Rank>,
    /// The signal that the remaining ranks get next, and when.
    ultimatum: Option<(Instant, Signal)>,
    /// How many ranks were still running when the grace period ended.
    stragglers: usize,
}

#[derive(Clone, Copy, PartialEq)]
struct Rank {
    number: usize,
    pid: Pid,
}

#[derive(Clone, Copy)]
struct Failure {
    rank: Rank,
    status: ExitStatus,
}

pub fn main(args: &Args, signals: Signals, front: Pid) -> Result<ExitCode> {
    // A kill of the user's process group spares this process, and rank 0 can read the terminal from its own group.
    setsid().context("cannot start a session")?;
    family::adopt_orphans()?;
    set_parent_process_death_signal(Some(Signal::CHILD))?;
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty()).context("cannot get random bytes")?;
    let name = format!("{:032x}", u128::from_le_bytes(random));
    // A job that has no use for PyTorch's port must start even where loopback is down.
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
    let port = port.map_or(USUAL_TORCH_PORT, |address| address.port());

    let (running, relays, tied) = Default::default();
    let mut job = Job { args, signals, running, relays, tied, first_failure: None, ultimatum: None, stragglers: 0 };
    let started = (0..args.ranks).try_for_each(|number| job.start(number, &name, port));
    if started.is_ok() {
        job.watch(front);
    }
    family::end_descendants(&[]);

    // Only output is left, whose reader may never take it.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() != Some(front) {
        return Ok(ExitCode::FAILURE);
    }
    while signals.next(Some(Instant::now())).is_some() {}
    signals.release();
    let losses: Vec<_> = job.relays.drain(..).filter_map(|relay| relay.join().ok()?).collect();
    if let Some(error) = losses.first() {
        note(format_args!("some of the ranks' output could not be written: {error}"));
    }
    let status = started.map_or_else(|error| cannot_start(&args.command[0], &error), |()| job.report());
    Ok(if status == ExitCode::SUCCESS && !losses.is_empty() { ExitCode::FAILURE } else { status })
}

impl Job<'_> {
    fn start(&mut self, number: usize, name: &str, port: u16) -> io::Result<()> {
        let Args { ranks, no_prefix, ref command, .. } = *self.args;
        let output = || if no_prefix { Stdio::inherit() } else { Stdio::piped() };
        let mut process = Command::new(&command[0]);
        process.args(&command[1..]).process_group(0).stdout(output()).stderr(output());
        process.stdin(if number == 0 { Stdio::inherit() } else { Stdio::null() });
        process.envs(["OXCCL_RANK", "RANK", "LOCAL_RANK"].map(|name| (name, number.to_string())));
        process.envs(["OXCCL_RANKS", "WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, ranks.to_string())));
        process.envs([("OXCCL_JOB", name), ("GROUP_RANK", "0"), ("MASTER_ADDR", "127.0.0.1")]);
        process.env("MASTER_PORT", port.to_string());
        // Under an outer torchrun, PyTorch would wait for that one's store at our port.
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TORCHELASTIC_")) {
            process.env_remove(name);
        }
        let (signals, supervisor) = (self.signals, getpid());
        // SAFETY: the closure only makes system calls.
        unsafe {
            process.pre_exec(move || {
                signals.release();
                set_parent_process_death_signal(Some(Signal::KILL))?;
                if getppid() == Some(supervisor) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
            })
        };
        let child = process.spawn()?;
        self.running.push(Rank { number, pid: Pid::from_child(&child) });
        if let Some((stdout, stderr)) = child.stdout.zip(child.stderr) {
            let prefix = format!("[{number:width$}] ", width = (ranks - 1).to_string().len());
            self.relays.push(relay::start(prefix.clone(), stdout, io::stdout())?);
            self.relays.push(relay::start(prefix, stderr, io::stderr())?);
        }
        Ok(())
    }

    /// Returns when every rank has ended, or the front process has.
    fn watch(&mut self, front: Pid) {
        let mut was_interrupted = false;
        while !self.running.is_empty() && getppid() == Some(front) {
            match self.signals.next(self.ultimatum.map(|(deadline, _)| deadline)) {
                None | Some(Signal::CHILD) => {}
                // The kernel drops SIGTSTP for a group that has no terminal to return to.
                Some(Signal::TSTP) => self.signal_ranks(Signal::STOP),
                Some(Signal::INT) if std::mem::replace(&mut was_interrupted, true) => self.signal_ranks(Signal::KILL),
                Some(signal) => self.signal_ranks(signal),
            }
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                self.ended(pid, ExitStatus::from_raw(status.as_raw()));
            }
            if let Some((_, signal)) = self.ultimatum.take_if(|(deadline, _)| *deadline <= Instant::now()) {
                self.stragglers = self.stragglers.max(self.running.len());
                self.signal_ranks(signal);
                self.ultimatum = (signal != Signal::KILL).then(|| (Instant::now() + self.args.grace, Signal::KILL));
            }
        }
    }

    fn signal_ranks(&self, signal: Signal) {
        for rank in &self.running {
            // A rank may have left its group.
            let _ = kill_process_group(rank.pid, signal).or_else(|_| kill_process(rank.pid, signal));
        }
    }

    fn ended(&mut self, pid: Pid, status: ExitStatus) {
        let Some(index) = self.running.iter().position(|rank| rank.pid == pid) else { return };
        let rank = self.running.remove(index);
        match self.first_failure {
            _ if status.success() => {}
            None => {
                self.first_failure = Some(Failure { rank, status });
                self.tied = self.running.iter().copied().filter(|rank| family::is_exiting(rank.pid)).collect();
                self.ultimatum = (!self.args.keep_going).then(|| (Instant::now() + self.args.grace, Signal::TERM));
            }
            // Peers hear of a crash before its memory is freed, so they can fail of it and still finish first.
            Some(first)
                if first.status.signal().is_none() && status.signal().is_some() && self.tied.contains(&rank) =>
            {
                self.first_failure = Some(Failure { rank, status });
            }
            Some(_) => {}
        }
    }

    fn report(&self) -> ExitCode {
        let Some(failure) = self.first_failure else { return ExitCode::SUCCESS };
        if self.stragglers > 0 {
            let ranks = crate::output::counted(self.stragglers, "rank");
            note(format_args!("ended {ranks} still running {:?} after the first failure", self.args.grace));
        }
        // As in a shell, a closed output is not worth a message.
        if failure.status.signal() != Some(libc::SIGPIPE) || !relay::is_closed(io::stdout()) {
            note(failure);
        }
        ExitCode::from(failure.status.code().unwrap_or_else(|| 128 + failure.status.signal().unwrap_or(0)) as u8)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (pid {}) failed first, with {}", self.rank.number, self.rank.pid, self.status)
    }
}
