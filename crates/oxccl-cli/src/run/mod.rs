//! `oxccl run`: starts the ranks of a job on this host.
//!
//! No process can clean up after its own SIGKILL, so there are two. The one that the user started only passes signals
//! on. Its child, the supervisor, has a session of its own and runs the job. Each adopts orphans, and ends them when
//! the other dies.

mod family;
mod relay;
mod signals;
mod supervisor;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::RangedU64ValueParser;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use self::signals::Signals;
use crate::output::note;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    ranks: usize,
    /// After a rank fails, let the others run to their end
    #[arg(long)]
    keep_going: bool,
    /// After a rank fails, how long the others have before SIGTERM, and again before SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds, conflicts_with = "keep_going")]
    grace: Duration,
    /// Let ranks write straight to this command's output
    #[arg(long)]
    no_prefix: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn rank_count() -> RangedU64ValueParser<usize> {
    (1..=oxccl_plan::MAX_HOST_RANKS as u64).into()
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds")
}

/// Reports a program that cannot be started, and gives the status that a shell would.
pub fn cannot_start(program: &std::ffi::OsStr, error: &io::Error) -> ExitCode {
    note(format_args!("cannot start {}: {error}", program.display()));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// The process must have a single thread.
pub fn main(args: Args) -> Result<ExitCode> {
    let (signals, front, inherited) = (Signals::hold(), getpid(), family::children());
    family::adopt_orphans()?;
    // SAFETY: there is no other thread, so the child may do anything.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot start the supervisor"),
        0 => supervisor::main(&args, signals, front),
        child => {
            let status = pass_signals_on(signals, Pid::from_raw(child).expect("a pid is positive"))?;
            if let Some(code) = status.code() {
                return Ok(ExitCode::from(code as u8));
            }
            family::end_descendants(&inherited);
            bail!("the job was ended, since its supervisor died ({status})")
        }
    }
}

fn pass_signals_on(signals: Signals, supervisor: Pid) -> Result<ExitStatus> {
    let mut was_interrupted = false;
    loop {
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            // A shell goes on with its script after Ctrl-C, unless the command dies of that signal.
            if was_interrupted && status.exit_status() == Some(128 + libc::SIGINT) {
                kill_process(getpid(), Signal::INT)?;
                signals.release();
            }
            return Ok(ExitStatus::from_raw(status.as_raw()));
        }
        if let Some(signal) = signals.next(None).filter(|&signal| signal != Signal::CHILD) {
            was_interrupted |= signal == Signal::INT;
            kill_process(supervisor, signal)?;
            if signal == Signal::TSTP {
                kill_process(getpid(), Signal::STOP)?;
            }
        }
    }
}
