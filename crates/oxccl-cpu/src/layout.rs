//! Where everything lies in the memory that ranks share.
//!
//! Headers are kept apart from bodies, so that small calls touch few pages however many ranks there are.

use std::sync::atomic::AtomicU64;

use oxccl_plan::Fingerprint;

use crate::presence::Presence;
use crate::tuning::{
    BROADCAST_RING_BYTES, BROADCAST_RING_CELLS, RING_CELLS, SKEW_BYTES, fragment_bytes, ping_pong_slots, ring_bytes,
    slot_bytes,
};

/// The bytes of a cache line.
pub(crate) const LINE: usize = 64;

/// Data up to this size travels in the line of its flag.
pub(crate) const INLINE_BYTES: usize = 40;

/// Processors fetch lines in pairs, so words with different writers are this far apart.
const LINE_PAIR: usize = 2 * LINE;

const PAGE: usize = 4096;

/// The first line of a slot or of a message. All but the flag belongs to whichever rank the protocol says holds it.
#[repr(C, align(64))]
pub(crate) struct Header {
    pub flag: AtomicU64,
    pub fingerprint: Fingerprint,
    /// A collective's scalar, a broadcast's number, or the place or ping-pong slot from which a message is to be read.
    pub argument: u64,
    inline: [u8; INLINE_BYTES],
}

impl Header {
    #[inline]
    pub fn inline(header: *mut Self) -> *mut u8 {
        header.wrapping_byte_add(std::mem::offset_of!(Self, inline)).cast()
    }
}

const _: () = assert!(size_of::<Header>() == LINE && size_of::<Presence>() <= LINE_PAIR);

/// One of the two slots of a pair of ranks.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub header: *mut Header,
    pub body: *mut u8,
}

/// A ring, with the credit of one reader.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    pub credit: *const AtomicU64,
    pub headers: *mut Header,
    pub body: *mut u8,
}

/// An array in the shared memory.
#[derive(Clone, Copy)]
struct Table {
    start: usize,
    stride: usize,
}

/// The shared memory of a domain, as one rank has mapped it.
pub(crate) struct Layout {
    base: *mut u8,
    ranks: usize,
    presences: Table,
    slot_headers: Table,
    slot_bodies: Table,
    shared_slots: Table,
    ring_credits: Table,
    ring_headers: Table,
    ring_bodies: Table,
    ping_pong: Table,
    broadcast_ring_credits: Table,
    broadcast_ring_headers: Table,
    broadcast_ring_body: Table,
    bytes: usize,
}

impl Layout {
    pub fn new(base: *mut u8, ranks: usize) -> Self {
        // A lone rank shares nothing.
        let (pairs, one) = (ranks * (ranks - 1), usize::from(ranks > 1));
        let mut bytes = 0;
        let mut table = |entries: usize, stride: usize| {
            let start = bytes;
            bytes += (entries * stride).next_multiple_of(PAGE);
            Table { start, stride }
        };
        Self {
            base,
            ranks,
            presences: table(one * ranks, LINE_PAIR),
            slot_headers: table(pairs, LINE_PAIR),
            slot_bodies: table(pairs, slot_bytes(ranks) + SKEW_BYTES),
            shared_slots: table(2 * one * ranks, slot_bytes(ranks) + SKEW_BYTES),
            ring_credits: table(pairs, LINE_PAIR),
            ring_headers: table(pairs, RING_CELLS * LINE),
            ring_bodies: table(pairs, ring_bytes(ranks)),
            ping_pong: table(pairs, ping_pong_slots(ranks) * fragment_bytes(ranks)),
            broadcast_ring_credits: table(one * ranks, LINE_PAIR),
            broadcast_ring_headers: table(one, BROADCAST_RING_CELLS * LINE),
            broadcast_ring_body: table(one, BROADCAST_RING_BYTES),
            bytes,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn presence(&self, rank: usize) -> *const Presence {
        self.entry(self.presences, rank)
    }

    /// The two slots of a pair, in the same order for both ranks.
    pub fn slots(&self, rank: usize, peer: usize) -> [Slot; 2] {
        self.both_ways(rank, peer)
            .map(|pair| Slot { header: self.entry(self.slot_headers, pair), body: self.entry(self.slot_bodies, pair) })
    }

    pub fn shared_slots(&self, rank: usize) -> [*mut u8; 2] {
        [0, 1].map(|index| self.entry(self.shared_slots, index * self.ranks + rank))
    }

    /// Where the ping-pong slots start that the lower rank of a pair has at first, and those of the higher.
    pub fn ping_pong(&self, rank: usize, peer: usize) -> [*mut u8; 2] {
        self.both_ways(rank, peer).map(|pair| self.entry(self.ping_pong, pair))
    }

    pub fn ring(&self, sender: usize, receiver: usize) -> Ring {
        let pair = self.pair(sender, receiver);
        Ring {
            credit: self.entry(self.ring_credits, pair),
            headers: self.entry(self.ring_headers, pair),
            body: self.entry(self.ring_bodies, pair),
        }
    }

    pub fn broadcast_ring(&self, reader: usize) -> Ring {
        Ring {
            credit: self.entry(self.broadcast_ring_credits, reader),
            headers: self.entry(self.broadcast_ring_headers, 0),
            body: self.entry(self.broadcast_ring_body, 0),
        }
    }

    fn both_ways(&self, rank: usize, peer: usize) -> [usize; 2] {
        let (low, high) = (rank.min(peer), rank.max(peer));
        [self.pair(low, high), self.pair(high, low)]
    }

    /// Numbers the ordered pairs of different ranks.
    fn pair(&self, first: usize, second: usize) -> usize {
        first * (self.ranks - 1) + second - usize::from(second > first)
    }

    fn entry<T>(&self, table: Table, index: usize) -> *mut T {
        self.base.wrapping_add(table.start + index * table.stride).cast()
    }
}
