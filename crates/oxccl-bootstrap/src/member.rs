//! Where a rank runs.

use serde::{Deserialize, Serialize};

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
