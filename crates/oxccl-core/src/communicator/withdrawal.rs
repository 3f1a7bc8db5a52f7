//! Tells the other ranks that this one's set-up was refused, so that they do not wait for it.

use std::sync::mpsc;
use std::time::Duration;

use crate::{Communicator, Config, Error, UniqueId};

/// How long the refused call waits. Many programs exit on an error, which would leave the others untold.
const PATIENCE: Duration = Duration::from_millis(500);

/// Joins in the background, only to fail every rank's set-up with `error`.
pub fn withdraw(id: UniqueId, rank: usize, size: usize, error: Error) {
    let (running, ended) = mpsc::channel::<()>();
    let config = Config { malformed: Some(error), ..Config::new() };
    // The caller has its error already, so a failure here only leaves the others to their timeout.
    let _ = oxccl_os::spawn("oxccl-withdraw", move || drop((Communicator::new(&id, rank, size, config), running)));
    let _ = ended.recv_timeout(PATIENCE);
}
