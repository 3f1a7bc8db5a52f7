//! The proxy's end of a queue of descriptors.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use crate::descriptor::{DESCRIPTOR_WORDS, Descriptor};
use crate::gpu::Keep;
use crate::memory::Location;
use crate::nvidia_queue::{NvidiaQueue, NvidiaRings, NvidiaSignals};

/// Who carries out a queue's descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// The connections of this rail.
    Rail(usize),
    /// The connections for users' own puts and gets.
    OneSided,
    /// The copy engines, through this channel.
    Engine(usize),
}

/// A ring of descriptors that kernels write, and the count of those that are done.
pub struct Queue {
    /// The region that it ends with.
    pub(crate) owner: Option<u64>,
    pub(crate) carrier: Carrier,
    ring: usize,
    depth: u64,
    pub(crate) done_at: Location,
    /// The count that has been written there.
    pub(crate) published: u64,
    pub(crate) done: u64,
    /// The worker's step in which it last had a descriptor.
    pub(crate) taken_at: u64,
    /// Whether each of the descriptors after those is done.
    later: VecDeque<bool>,
    /// It takes the place of the ring.
    nvidia: Option<Box<NvidiaQueue>>,
    _keep: Keep,
}

impl Queue {
    /// A queue for collectives, which lasts until the proxy stops. `ring` and `done` are addresses on the host.
    ///
    /// # Safety
    /// `keep` must keep them valid: `depth` zeroed descriptors, which is a power of two, and an aligned word.
    pub unsafe fn on_rail(rail: usize, ring: usize, depth: usize, done: usize, keep: Keep) -> Self {
        let (carrier, done_at) = (Carrier::Rail(rail), Location { address: done as u64, ..Location::default() });
        let (depth, later) = (depth as u64, VecDeque::with_capacity(depth));
        Self {
            owner: None,
            carrier,
            ring,
            depth,
            done_at,
            published: 0,
            done: 0,
            taken_at: 0,
            later,
            nvidia: None,
            _keep: keep,
        }
    }

    /// A queue for users' calls, whose count is at `done` on the GPU, and which ends with the region `owner`.
    ///
    /// # Safety
    /// As for [`Self::on_rail`], but the count must be valid for as long as the proxy has that region.
    pub unsafe fn of_region(owner: u64, carrier: Carrier, ring: usize, depth: usize, done: u64, keep: Keep) -> Self {
        let done_at = Location { address: done, on_gpu: true, ..Location::default() };
        // SAFETY: passed on from the caller.
        Self { owner: Some(owner), carrier, done_at, ..unsafe { Self::on_rail(0, ring, depth, 0, keep) } }
    }

    /// A GIN context of kernels that were built with NVIDIA's headers, which ends with the region `owner`.
    ///
    /// # Safety
    /// The GPU must reach the rings at `on_gpu`.
    pub unsafe fn of_nvidia(owner: u64, rings: NvidiaRings, on_gpu: u64, signals: NvidiaSignals) -> Self {
        let (done, keep) = (on_gpu + rings.shape.done() as u64, rings.keep.clone());
        let nvidia = Some(Box::new(NvidiaQueue::new(rings, signals)));
        // SAFETY: the count is in the rings, which are kept, and no other ring is read.
        Self { nvidia, ..unsafe { Self::of_region(owner, Carrier::OneSided, 0, 1, done, keep) } }
    }

    /// After a failure: makes room for kernels that would wait for it for ever. Says whether there was any to make.
    pub(crate) fn discard(&mut self) -> bool {
        self.nvidia.as_mut().is_some_and(|queue| queue.discard())
    }

    pub(crate) fn taken(&self) -> u64 {
        self.done + self.later.len() as u64
    }

    /// The next descriptor and its ticket, once a kernel has written all of it.
    pub fn take(&mut self) -> Option<(Descriptor, u64)> {
        let (ticket, ring) = (self.taken(), self.ring as *const [AtomicU64; DESCRIPTOR_WORDS]);
        let descriptor = match &mut self.nvidia {
            Some(queue) => queue.take()?,
            None => {
                // SAFETY: the ring has `depth` descriptors.
                let words = unsafe { &*ring.add((ticket & (self.depth - 1)) as usize) };
                Descriptor::decode(words.each_ref().map(|word| word.load(Acquire)), ticket & self.depth == 0)?
            }
        };
        self.later.push_back(false);
        Some((descriptor, ticket))
    }

    pub(crate) fn finish(&mut self, ticket: u64) {
        self.later[(ticket - self.done) as usize] = true;
        while self.later.front() == Some(&true) {
            self.later.pop_front();
            self.done += 1;
        }
    }
}
