//! The signals of one-sided calls on host memory.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Failure, LocalComm};
use oxccl_cpu::{Monitor, Need};
use oxccl_gpu::SIGNALS;
use oxccl_os::SharedMemory;
use oxccl_plan::{Call, Collective, DataType, Fault, MAX_COUNT, RankSet};

use crate::Result;
use crate::health::Health;

/// A wait yields for this long before it starts to sleep.
const BRIEF: Duration = Duration::from_millis(1);

pub struct Signals {
    /// For each receiver, sender and signal: how often it has been raised.
    raised: SharedMemory,
    /// For each sender and signal: how many of those this rank has waited for.
    awaited: Vec<[u64; SIGNALS]>,
    rank: usize,
}

impl Signals {
    /// With all ranks.
    pub fn new(local: &LocalComm) -> std::result::Result<Self, Failure> {
        let raised = local.share_memory("share signals", 8 * SIGNALS * local.size() * local.size())?;
        Ok(Self { raised, awaited: vec![[0; SIGNALS]; local.size()], rank: local.rank() })
    }

    fn raised(&self, receiver: usize, sender: usize, signal: usize) -> &AtomicU64 {
        &self.raised.words()[(receiver * self.awaited.len() + sender) * SIGNALS + signal]
    }

    pub fn raise(&self, peer: usize, signal: usize) {
        self.raised(peer, self.rank, signal).fetch_add(1, Release);
    }

    pub fn wait(&mut self, health: &Health, peer: usize, signal: usize, count: usize) -> Result<()> {
        self.awaited[peer][signal] += count as u64;
        let (awaited, started) = (self.awaited[peer][signal], Instant::now());
        let call = Call { root: peer, ..Call::new(Collective::WaitSignal, awaited as usize & MAX_COUNT, DataType::U8) }
            .fingerprint();
        let outcome = loop {
            // A rank raises its last signal before it leaves, so that is read first.
            let has_left = health.has_left(peer);
            if self.raised(self.rank, peer, signal).load(Acquire) >= awaited {
                break Ok(());
            }
            if has_left {
                health.publish(&Fault::PeerLeft { peer, call });
            }
            if health.has_failed() {
                break Err(health.error());
            }
            match started.elapsed() {
                waited if waited < BRIEF => std::thread::yield_now(),
                waited => {
                    health.waiting(awaited, call, RankSet::only(peer));
                    health.still_waiting(&mut [Need { number: awaited, call, peer, is_remote: false }].into_iter());
                    std::thread::sleep((waited / 16).min(BRIEF));
                }
            }
        };
        Monitor::resumed(health);
        outcome
    }
}
