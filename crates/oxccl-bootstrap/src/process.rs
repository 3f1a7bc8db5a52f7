//! Who this process is, and which of its ranks must leave when it exits.

use std::io;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex};

use oxccl_os::lock;
use serde::{Deserialize, Serialize};

use crate::ControlBlock;
use crate::net::Desk;

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The host's name.
    pub host: String,
    /// The process id, as the rank itself sees it.
    pub pid: u32,
    /// Random, the same for the threads of one process, and new after a fork. Pids can repeat between containers.
    pub process: u128,
}

impl Member {
    pub(crate) fn describe(&self, rank: usize) -> String {
        format!("rank {rank} (host {}, pid {})", self.host, self.pid)
    }
}

/// A forked child makes its own, and never touches its parent's, whose mutex may have been copied while locked.
pub(crate) struct Process {
    pid: u32,
    token: u128,
    control_blocks: Mutex<Vec<Arc<ControlBlock>>>,
    desk: Mutex<Option<&'static Desk>>,
}

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(null_mut());

impl Process {
    pub fn current() -> io::Result<&'static Self> {
        loop {
            let seen = CURRENT.load(Acquire);
            if let Some(process) = Self::existing() {
                return Ok(process);
            }
            install_hooks()?;
            let token = u128::from_le_bytes(crate::id::random()?);
            // Leaked, also by a thread that loses the race: that happens once in a process's life.
            let fresh = Box::leak(Box::new(Self {
                pid: std::process::id(),
                token,
                control_blocks: Mutex::default(),
                desk: Mutex::default(),
            }));
            let _ = CURRENT.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }

    fn existing() -> Option<&'static Self> {
        // SAFETY: `CURRENT` is null or points to a leaked `Process`.
        let process = unsafe { CURRENT.load(Acquire).as_ref() };
        // The pid catches forks that run no handlers; the handler catches children with their parent's pid.
        process.filter(|process| process.pid == std::process::id())
    }

    /// False in a forked child.
    pub fn is_current(&self) -> bool {
        Self::existing().is_some_and(|current| ptr::eq(current, self))
    }

    pub fn member(&self) -> Member {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Member { host, pid: self.pid, process: self.token }
    }

    /// The listening thread, which starts when it is first needed.
    pub fn desk(&self) -> io::Result<&'static Desk> {
        let mut desk = lock(&self.desk);
        let running = desk.map_or_else(Desk::start, Ok)?;
        Ok(*desk.insert(running))
    }

    pub fn leave_at_exit(&self, control_block: &Arc<ControlBlock>) {
        lock(&self.control_blocks).push(control_block.clone());
    }

    pub fn forget(&self, control_block: &Arc<ControlBlock>) {
        lock(&self.control_blocks).retain(|other| !Arc::ptr_eq(other, control_block));
    }
}

fn install_hooks() -> io::Result<()> {
    // Not a `Once`, which a fork can copy half done. Racing threads may install the hooks twice, to no harm.
    static INSTALLED: AtomicBool = AtomicBool::new(false);

    extern "C" fn at_exit() {
        if let Some(process) = Process::existing() {
            for control_block in lock(&process.control_blocks).iter() {
                control_block.last_words.get().inspect(|say| say());
                control_block.leave();
            }
        }
    }
    extern "C" fn in_forked_child() {
        CURRENT.store(null_mut(), Relaxed);
        oxccl_os::close_in_forked_child();
    }

    if !INSTALLED.load(Relaxed) {
        // SAFETY: neither handler unwinds, and the one that runs after a fork neither locks nor allocates.
        if unsafe { libc::atexit(at_exit) != 0 || libc::pthread_atfork(None, None, Some(in_forked_child)) != 0 } {
            return Err(io::Error::other("cannot install the exit and fork handlers: out of memory"));
        }
        INSTALLED.store(true, Relaxed);
    }
    Ok(())
}
