//! Room for a fragment that travels with it: its receiver keeps the room, and fills it with its own next fragment.
//!
//! Two ranks that send to each other so write into lines that they have just read, which the ring never allows. A
//! ping-pong slot needs no credit, and a rank that holds none uses the ring.

use crate::layout::Layout;
use crate::tuning::{fragment_bytes, ping_pong_slots};

/// Its name in a header's argument is just below [`WindowPosition::NOWHERE`](crate::windows::WindowPosition), where no
/// place lies.
#[derive(Clone, Copy)]
pub(super) struct PingPongSlot {
    pub name: u64,
    pub data: *mut u8,
}

/// The ping-pong slots of one pair of ranks, as one of the two sees them.
pub(super) struct PingPong {
    all: Box<[PingPongSlot]>,
    /// The last was read last.
    held: Vec<PingPongSlot>,
}

const FIRST_NAME: u64 = u64::MAX - 1;

impl PingPong {
    pub fn new(layout: &Layout, rank: usize, peer: usize, ranks: usize) -> Self {
        let (each, bytes) = (ping_pong_slots(ranks), fragment_bytes(ranks));
        let rooms = layout.ping_pong(rank, peer).into_iter();
        let rooms = rooms.flat_map(|first| (0..each).map(move |index| first.wrapping_add(index * bytes)));
        let all: Box<[_]> =
            rooms.zip(0..).map(|(data, index)| PingPongSlot { name: FIRST_NAME - index, data }).collect();
        let mut held = Vec::with_capacity(all.len());
        held.extend(&all[usize::from(rank > peer) * each..][..each]);
        Self { all, held }
    }

    #[inline]
    pub fn named(&self, argument: u64) -> Option<PingPongSlot> {
        self.all.get(FIRST_NAME.wrapping_sub(argument) as usize).copied()
    }

    #[inline]
    pub fn last(&self) -> Option<PingPongSlot> {
        self.held.last().copied()
    }

    #[inline]
    pub fn give_last(&mut self) {
        self.held.pop();
    }

    #[inline]
    pub fn keep(&mut self, slot: PingPongSlot) {
        self.held.push(slot);
    }
}
