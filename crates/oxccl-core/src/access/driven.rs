//! A queue of a NIC or of a copy engine that kernels drive themselves.

use bytemuck::Zeroable;
use oxccl_gpu::device_api::QueueRecord;
use oxccl_gpu::driver::SdmaQueue;
use oxccl_transport::verbs::mlx5::DirectQueue;

pub enum Engine {
    Nic(DirectQueue),
    Sdma(Box<dyn SdmaQueue>),
}

/// A queue that kernels drive.
pub struct Driven {
    pub peer: usize,
    pub engine: Engine,
}

impl Driven {
    /// A mark for all that has been posted so far.
    pub fn posted(&self) -> u64 {
        match &self.engine {
            Engine::Nic(queue) => queue.posted().into(),
            Engine::Sdma(queue) => queue.posted(),
        }
    }

    pub fn has_ended(&self, mark: u64) -> bool {
        match &self.engine {
            // A mark that is many laps old means nothing, but then the queue is seen idle in the end.
            Engine::Nic(queue) => queue.has_ended(mark as u16) || queue.has_ended(queue.posted()),
            Engine::Sdma(queue) => queue.consumed() >= mark,
        }
    }

    /// A copy engine reports none: its faults end the process.
    pub fn fault(&self, rank: usize) -> Option<String> {
        let Engine::Nic(queue) = &self.engine else { return None };
        Some(format!("a put, get or signal from rank {rank} to rank {} failed: {}", self.peer, queue.fault()?))
    }

    pub fn record(&self, depth: usize, counts: u64) -> QueueRecord {
        let record = QueueRecord { counts, depth: depth as u64, ..QueueRecord::zeroed() };
        match &self.engine {
            Engine::Nic(queue) => {
                let rings = queue.rings();
                QueueRecord {
                    ring: rings.requests,
                    slots: rings.slots.into(),
                    doorbell: rings.doorbell,
                    posted: rings.posted,
                    completions: rings.completions,
                    entries: rings.entries.into(),
                    consumed: rings.consumed,
                    number: rings.number.into(),
                    ..record
                }
            }
            Engine::Sdma(queue) => {
                let ring = queue.ring();
                let (slots, posted) = (ring.slots as u64, ring.write_pointer);
                QueueRecord { ring: ring.start, slots, doorbell: ring.doorbell, posted, ..record }
            }
        }
    }
}
