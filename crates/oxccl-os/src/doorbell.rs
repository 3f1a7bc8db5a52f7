//! Wakes a thread that sleeps in `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, PollFlags, eventfd};

use crate::{Alarm, while_trying};

/// An eventfd: readable from when it is rung until it is cleared.
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// A doorbell that has not rung.
    pub fn new() -> io::Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self).map_err(while_trying("make an eventfd"))
    }

    /// Wakes whoever sleeps on it, now or next.
    pub fn ring(&self) {
        // Only a full count is refused, and that is readable too.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Forgets the rings so far. Call it before looking for what they were about.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// What to sleep on until it rings.
    pub fn alarm(&self) -> Alarm<'_> {
        (self.as_fd(), PollFlags::IN)
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
