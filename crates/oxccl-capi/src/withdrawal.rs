//! Tells the other ranks that this one's set-up was refused, so that they do not wait for it.

use std::sync::mpsc;
use std::time::Duration;

use oxccl_bootstrap::{Failure, FailureKind, UniqueId};
use oxccl_core::raw::Settings;

use crate::error::{Code, Error};

/// How long the refused call waits. Many programs exit on an error, which would leave the others untold.
const PATIENCE: Duration = Duration::from_millis(500);

/// Joins in the background, only to fail the team with `error`.
pub fn announce(id: &[u8; 128], rank: usize, size: usize, error: &Error) {
    let Ok(id) = UniqueId::from_bytes(id) else { return };
    let options = Settings::get().cloned().unwrap_or_default().join_options();
    let (code, cause) = error.clone().into_parts();
    let kind = if code == Code::InvalidArgument { FailureKind::InvalidArgument } else { FailureKind::InvalidUsage };
    let (running, ended) = mpsc::channel::<()>();
    // The caller has its error already, so a failure here only leaves the others to their timeout.
    let _ = std::thread::Builder::new().name("oxccl-task".into()).spawn(move || {
        if let Ok((team, _)) = oxccl_bootstrap::join(&id, rank, size, options) {
            let control_block = team.control_block();
            control_block.fail(Failure::new(
                kind,
                vec![rank],
                format!("{cause}, on {}", control_block.describe_rank(team.rank())),
            ));
        }
        drop(running);
    });
    let _ = ended.recv_timeout(PATIENCE);
}
