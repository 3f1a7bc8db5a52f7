//! Who this process is, and which of its ranks must leave when it exits.

use std::io;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex};

use oxccl_os::lock;

use crate::net::Listener;
use crate::{ControlBlock, Member};

/// A forked child makes its own, and never touches its parent's, whose mutex may have been copied while locked.
pub(crate) struct Process {
    pid: u32,
    token: u128,
    blocks: Mutex<Vec<Arc<ControlBlock>>>,
    listener: Mutex<Option<&'static Listener>>,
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
            let token = u128::from_le_bytes(crate::secret::random()?);
            // Leaked, also by a thread that loses the race: that happens once in a process's life.
            let fresh = Box::leak(Box::new(Self {
                pid: std::process::id(),
                token,
                blocks: Mutex::default(),
                listener: Mutex::default(),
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
        Member { host, pid: self.pid, process: self.token, ..Member::default() }
    }

    /// The listening thread, which starts when it is first needed.
    pub fn listener(&self) -> io::Result<&'static Listener> {
        let mut listener = lock(&self.listener);
        let running = listener.map_or_else(Listener::start, Ok)?;
        Ok(*listener.insert(running))
    }

    pub fn running_listener(&self) -> Option<&'static Listener> {
        *lock(&self.listener)
    }

    pub fn leave_at_exit(&self, block: &Arc<ControlBlock>) {
        lock(&self.blocks).push(block.clone());
    }

    pub fn forget(&self, block: &Arc<ControlBlock>) {
        lock(&self.blocks).retain(|other| !Arc::ptr_eq(other, block));
    }
}

fn install_hooks() -> io::Result<()> {
    // Not a `Once`, which a fork can copy half done. Racing threads may install the hooks twice, to no harm.
    static INSTALLED: AtomicBool = AtomicBool::new(false);

    extern "C" fn at_exit() {
        if let Some(process) = Process::existing() {
            for block in lock(&process.blocks).iter() {
                block.at_exit.get().inspect(|say| say());
                block.leave();
            }
        }
    }
    extern "C" fn in_forked_child() {
        CURRENT.store(null_mut(), Relaxed);
        oxccl_os::in_forked_child();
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
