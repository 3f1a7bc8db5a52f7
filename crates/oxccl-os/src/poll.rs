//! Sleeping on several descriptors.

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// A descriptor, and what to wake for.
pub type Alarm<'a> = (BorrowedFd<'a>, PollFlags);

/// Sleeps until one of `alarms` goes off, a signal comes or `limit` passes, and says which went off.
pub fn sleep_on<'a>(alarms: impl IntoIterator<Item = Alarm<'a>>, limit: Option<Duration>) -> Vec<bool> {
    let mut polled: Vec<_> = alarms.into_iter().map(|(fd, events)| PollFd::from_borrowed_fd(fd, events)).collect();
    match poll(&mut polled, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => polled.iter().map(|alarm| !alarm.revents().is_empty()).collect(),
        // The kernel is short of memory. No descriptor blocks, so all can be tried.
        Err(_) => {
            thread::sleep(Duration::from_millis(1));
            vec![true; polled.len()]
        }
    }
}
