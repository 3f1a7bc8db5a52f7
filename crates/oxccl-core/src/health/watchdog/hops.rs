//! The waits of a collective over GIN. Its kernel cannot tell a peer that has left from one whose signal is on its way.

use std::sync::Arc;
use std::time::Instant;

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::{DeviceStatus, HopWait};

use super::{Cause, SILENCE_OF_A_WAITING_KERNEL, Stall, Watched};
use crate::health::Health;

/// How long the last signals of a rank that has left may take: 3 s, in ticks, since none pass while the process is
/// stopped.
const TICKS_FOR_LAST_SIGNALS: u32 = 150;

struct Seen {
    wait: HopWait,
    since: Instant,
    last: Instant,
    ticks_without_peer: u32,
}

pub struct Hops {
    health: Arc<Health>,
    device_status: Arc<DeviceStatus>,
    /// Oldest first.
    seen: Vec<Seen>,
}

impl Hops {
    pub fn new(health: Arc<Health>, device_status: Arc<DeviceStatus>) -> Self {
        Self { health, device_status, seen: Vec::new() }
    }
}

impl Watched for Hops {
    fn look(&mut self) -> Result<Option<Stall>, Failure> {
        let now = Instant::now();
        for wait in self.device_status.take_hop_waits() {
            let index = self.seen.iter().position(|seen| seen.wait == wait).unwrap_or_else(|| {
                self.seen.push(Seen { wait, since: now, last: now, ticks_without_peer: 0 });
                self.seen.len() - 1
            });
            let seen = &mut self.seen[index];
            seen.last = now;
            seen.ticks_without_peer += u32::from(self.health.knows_to_have_left(wait.peer));
            if seen.ticks_without_peer > TICKS_FOR_LAST_SIGNALS {
                let (who, name) = (self.health.rank_table.describe(wait.peer), &self.health.rank_table.name);
                let message = format!("{who} has left communicator {name:?} in the middle of a collective over GIN");
                return Err(Failure::new(FailureKind::Remote, vec![wait.peer], message));
            }
        }
        self.seen.retain(|seen| now - seen.last < SILENCE_OF_A_WAITING_KERNEL);
        let stall = |seen: &Seen| Stall::until(Cause::Hop { peer: seen.wait.peer }, seen.since, seen.last);
        Ok(self.seen.first().map(stall))
    }
}
