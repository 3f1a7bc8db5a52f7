//! The proxy's end of a queue of descriptors.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::device_api::{DESCRIPTOR_WORDS, Descriptor, PinnedPages};

/// Who carries out a queue's descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Wires,
    /// The copy engines, through this channel.
    Engine(usize),
}

/// A queue's number, and a count of its descriptors.
pub type Mark = (usize, u64);

/// The peer that a kernel of `rank` has named, if it is one of the `ranks`.
pub fn peer_of(request: &Descriptor, rank: usize, ranks: usize) -> Result<usize, Failure> {
    if (request.peer as usize) < ranks {
        return Ok(request.peer as usize);
    }
    let (peer, last) = (request.peer as i32, ranks - 1);
    let message = format!("a kernel of rank {rank} names peer {peer}, but the ranks are 0 to {last}");
    Err(Failure::new(FailureKind::InvalidArgument, vec![rank], message))
}

pub struct Queue {
    /// The window that it ends with.
    pub owner: u64,
    pub carrier: Carrier,
    /// The pages, the ring's first word in them, and its depth. The queue of host threads has none.
    ring: Option<(Arc<PinnedPages>, usize, u64)>,
    /// Where kernels read the count of descriptors that are done.
    pub done_at: Option<u64>,
    /// The count that has been written there.
    pub published: u64,
    done: u64,
    /// Whether each of the descriptors after those is done.
    later: VecDeque<bool>,
}

impl Queue {
    pub fn for_host() -> Self {
        Self {
            owner: u64::MAX,
            carrier: Carrier::Wires,
            ring: None,
            done_at: None,
            published: 0,
            done: 0,
            later: VecDeque::new(),
        }
    }

    /// Ring `number` of those in `pages`, which are zeroed.
    pub fn for_kernels(
        owner: u64,
        carrier: Carrier,
        pages: &Arc<PinnedPages>,
        number: usize,
        depth: usize,
        done_at: u64,
    ) -> Self {
        let ring = Some((pages.clone(), number * depth * DESCRIPTOR_WORDS, depth as u64));
        Self { owner, carrier, ring, done_at: Some(done_at), ..Self::for_host() }
    }

    pub fn taken(&self) -> u64 {
        self.done + self.later.len() as u64
    }

    pub fn done(&self) -> u64 {
        self.done
    }

    /// Counts one more descriptor, and gives its ticket.
    pub fn admit(&mut self) -> u64 {
        self.later.push_back(false);
        self.taken() - 1
    }

    /// The next descriptor and its ticket, once a kernel has written all of it.
    pub fn take(&mut self) -> Option<(Descriptor, u64)> {
        let ((pages, first, depth), ticket) = (self.ring.as_ref()?, self.taken());
        let words = &pages.words()[first + (ticket % depth) as usize * DESCRIPTOR_WORDS..];
        let descriptor =
            Descriptor::decode(std::array::from_fn(|word| words[word].load(Acquire)), ticket & depth == 0)?;
        Some((descriptor, self.admit()))
    }

    pub fn finish(&mut self, ticket: u64) {
        self.later[(ticket - self.done) as usize] = true;
        while self.later.front() == Some(&true) {
            self.later.pop_front();
            self.done += 1;
        }
    }
}
