//! A device communicator's queues while they are in use, and what the watchdog sees of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{ControlBlock, Failure, FailureKind};

use super::driven::Driven;
use super::reach::Reach;
use super::registry::Refusals;
use crate::health::Health;
use crate::health::watchdog::{Cause, Stall, Watch, Watched};

/// How long the engines of a communicator that has failed get to finish with its memory.
const GRACE: Duration = Duration::from_millis(300);

/// Dropping them stops the engines.
pub struct KernelQueues {
    queues: Arc<[Driven]>,
    control_block: Arc<ControlBlock>,
    /// Empty once they have been retired.
    watch: Watch<Progress>,
}

struct Progress {
    queues: Arc<[Driven]>,
    /// For each queue: the work that it is known to have, and since when.
    marks: Vec<(u64, Instant)>,
    refusals: Option<Refusals>,
    rank: usize,
    ranks: usize,
}

impl Watched for Progress {
    fn look(&mut self) -> Result<Option<Stall>, Failure> {
        if let Some(refusal) = self.refusals.as_mut().and_then(|refusals| refusals.take(self.rank, self.ranks)) {
            return Err(refusal);
        }
        let mut oldest = None::<(Instant, usize)>;
        for (queue, (mark, since)) in self.queues.iter().zip(&mut self.marks) {
            if let Some(message) = queue.fault(self.rank) {
                return Err(Failure::new(FailureKind::Remote, vec![queue.peer], message));
            }
            if queue.has_ended(*mark) {
                (*mark, *since) = (queue.posted(), Instant::now());
            } else if oldest.is_none_or(|(other, _)| *since < other) {
                oldest = Some((*since, queue.peer));
            }
        }
        Ok(oldest.map(|(since, peer)| Stall::new(Cause::Queue { peer }, since)))
    }
}

impl KernelQueues {
    pub fn watch(health: &Health, reach: &Reach, queues: Vec<Driven>, refusals: Option<Refusals>) -> Self {
        let queues = Arc::<[_]>::from(queues);
        let progress = Progress {
            queues: queues.clone(),
            marks: queues.iter().map(|queue| (queue.posted(), Instant::now())).collect(),
            refusals,
            rank: reach.rank,
            ranks: reach.size,
        };
        Self { queues, control_block: health.control_block.clone(), watch: health.watches.add(Some(progress)) }
    }

    /// Waits until the engines have ended all that has been posted so far.
    pub fn drain(&self) {
        let mut marks: Vec<_> = self.queues.iter().map(|queue| (queue, queue.posted())).collect();
        let mut last_healthy = Instant::now();
        loop {
            marks.retain(|(queue, mark)| !queue.has_ended(*mark));
            if !self.control_block.has_failed() {
                last_healthy = Instant::now();
            }
            if marks.is_empty() || last_healthy.elapsed() > GRACE {
                return;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Drains them, and ends the watch. They stay in place for kernels that are still running.
    pub fn retire(&mut self) {
        if self.watch.lock().is_none() {
            return;
        }
        self.drain();
        // The last requests may have failed since the watchdog looked.
        if let Err(failure) = self.watch.lock().take().look() {
            self.control_block.fail(failure);
        }
    }
}

impl Drop for KernelQueues {
    fn drop(&mut self) {
        self.retire();
    }
}
