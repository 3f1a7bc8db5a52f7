//! The queues of kernels that were built with NVIDIA's headers: in each GIN context, a ring for each peer.
//!
//! A slot has 16 words, of which the first 8 count. The low bit of each says that a kernel has written it, and the host
//! clears those before it counts the slot as consumed. The rings, those counts and GIN's counters are in host memory.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use oxccl_transport::{OFFSET_BITS, place};

use crate::descriptor::Descriptor;
use crate::gpu::Keep;

const SLOT_BYTES: usize = 128;
/// An offset that no region has.
const NOWHERE: u64 = (1 << OFFSET_BITS) - 1;

const HAS_VALUE: u64 = 1 << 1;
const HAS_COUNTER: u64 = 1 << 2;
const INCREMENTS: u64 = 1 << 3;
const ADDS: u64 = 1 << 4;
const SIGNALS_BY_ADDRESS: u64 = 1 << 5;
const GETS: u64 = 1 << 6;
const FLUSHES: u64 = 1 << 7;

/// How one context's host memory is divided. The rings come first.
#[derive(Clone, Copy, Debug, Hash)]
#[allow(missing_docs)]
pub struct NvidiaShape {
    pub ranks: usize,
    /// A power of two.
    pub depth: usize,
    pub counters: usize,
}

impl NvidiaShape {
    /// The offset of the count of descriptors that are done, which a stream writes behind their data.
    pub fn done(&self) -> usize {
        self.ranks * self.depth * SLOT_BYTES
    }

    /// The offset of the counters.
    pub fn counters(&self) -> usize {
        self.done() + SLOT_BYTES
    }

    /// The offset of each ring's count of slots consumed.
    pub fn consumed(&self) -> usize {
        self.counters() + 8 * self.counters
    }

    /// All of it.
    pub fn bytes(&self) -> usize {
        (self.consumed() + 4 * self.ranks).next_multiple_of(SLOT_BYTES)
    }
}

/// One context's host memory.
#[derive(Clone)]
pub struct NvidiaRings {
    start: usize,
    pub(crate) shape: NvidiaShape,
    pub(crate) keep: Keep,
}

impl NvidiaRings {
    /// # Safety
    /// `keep` must keep the shape's bytes at `start` valid. They must be zeroed, and aligned to a word.
    pub unsafe fn new(start: usize, shape: NvidiaShape, keep: Keep) -> Self {
        Self { start, shape, keep }
    }

    /// `T` must be made of atomics, and lie within the shape.
    fn at<T>(&self, offset: usize) -> &T {
        debug_assert!(offset + size_of::<T>() <= self.shape.bytes());
        // SAFETY: the memory is kept, and the callers' offsets follow from the shape.
        unsafe { &*((self.start + offset) as *const T) }
    }

    fn consumed(&self, peer: usize) -> &AtomicU32 {
        self.at(self.shape.consumed() + 4 * peer)
    }

    /// Empties a slot, once a kernel has written all of it.
    fn take(&self, peer: usize, index: u32) -> Option<[u64; 8]> {
        let slot = peer * self.shape.depth + (index as usize & (self.shape.depth - 1));
        let slot: &[AtomicU64; 8] = self.at(slot * SLOT_BYTES);
        slot.iter().all(|word| word.load(Acquire) & 1 == 1).then(|| slot.each_ref().map(|word| word.swap(0, Relaxed)))
    }

    /// Drops all that has been posted, and says whether there was any. A kernel's wait for room heeds no abort flag, so
    /// this goes on after the proxy has given the queue up.
    pub fn discard(&self) -> bool {
        let discard = |peer: usize| {
            let (consumed, mut has_any) = (self.consumed(peer), false);
            while self.take(peer, consumed.load(Relaxed)).is_some() {
                consumed.fetch_add(1, Release);
                has_any = true;
            }
            has_any
        };
        (0..self.shape.ranks).fold(false, |has_any, peer| discard(peer) | has_any)
    }
}

/// A context's signals, which are at the same place on every rank.
#[derive(Clone, Copy)]
pub struct NvidiaSignals {
    /// The place of the first.
    pub first: u64,
    /// How many there are.
    pub count: u64,
    /// Whether kernels reset one by writing it, so that the proxy must read it before each add.
    pub are_overwritten: bool,
}

/// The proxy's end of a context, which gives the descriptors of all of its rings in one order.
pub struct NvidiaQueue {
    rings: NvidiaRings,
    signals: NvidiaSignals,
    taken: Vec<u32>,
    /// The ring to look at first.
    turn: usize,
    /// The peer and the counter of each descriptor that kernels do not yet know to be done, and how many came before.
    unfinished: VecDeque<(usize, Option<usize>)>,
    finished: u64,
}

impl NvidiaQueue {
    pub fn new(rings: NvidiaRings, signals: NvidiaSignals) -> Self {
        Self { taken: vec![0; rings.shape.ranks], rings, signals, turn: 0, unfinished: VecDeque::new(), finished: 0 }
    }

    /// Tells kernels what is done, and gives the next descriptor.
    pub fn take(&mut self) -> Option<Descriptor> {
        let (rings, shape) = (&self.rings, self.rings.shape);
        let done = rings.at::<AtomicU64>(shape.done()).load(Acquire);
        let newly_done = (done.wrapping_sub(self.finished) as usize).min(self.unfinished.len());
        for (peer, counter) in self.unfinished.drain(..newly_done) {
            counter.map(|counter| rings.at::<AtomicU64>(shape.counters() + 8 * counter).fetch_add(1, Release));
            rings.consumed(peer).fetch_add(1, Release);
        }
        self.finished += newly_done as u64;

        let mut peers = (self.turn..shape.ranks).chain(0..self.turn);
        let (peer, words) = peers.find_map(|peer| Some((peer, rings.take(peer, self.taken[peer])?)))?;
        (self.turn, self.taken[peer]) = (peer, self.taken[peer].wrapping_add(1));
        let (descriptor, counter) = self.translate(words);
        self.unfinished.push_back((peer, counter));
        Some(Descriptor { peer: peer as u32, ..descriptor })
    }

    /// After a failure: counts all as done. Says whether there was any.
    pub fn discard(&mut self) -> bool {
        self.unfinished.drain(..).for_each(|(peer, _)| _ = self.rings.consumed(peer).fetch_add(1, Release));
        self.rings.discard()
    }

    /// Gives the counter apart, since it is not in a region.
    fn translate(&self, words: [u64; 8]) -> (Descriptor, Option<usize>) {
        let bits = |word: usize, first: u32, count: u32| words[word] >> first & ((1 << count) - 1);
        // A window's handle is its key plus one.
        let place_at =
            |word| place(bits(word + 1, 1, 63).wrapping_sub(1) & 0xffff, bits(word, 1, 63).min(NOWHERE) as usize);
        let (operation, bytes, source, destination) = (bits(7, 8, 16), bits(0, 7, 57), place_at(1), place_at(3));
        let has = |flags: u64| operation & flags != 0;
        let (flags, remote, local, bytes) = match () {
            // The data of a get has landed once it is done, so a flush has nothing to add.
            () if has(FLUSHES) => return (Descriptor { flags: Descriptor::PUT, ..Descriptor::default() }, None),
            () if has(GETS) => (Descriptor::GET, source, destination, bytes),
            () if has(SIGNALS_BY_ADDRESS) => (Descriptor::PUT, 0, 0, 0),
            () if has(HAS_VALUE) => (Descriptor::PUT_VALUE, destination, bits(1, 8, 48) | bits(2, 8, 16) << 48, bytes),
            () => (Descriptor::PUT, destination, source, bytes),
        };
        let mut descriptor = Descriptor { flags, remote, local, bytes, ..Descriptor::default() };
        let out_of_range = self.signals.first | NOWHERE;
        if has(INCREMENTS | ADDS) {
            let (signal, is_in_place) = (bits(5, 24, 24), has(SIGNALS_BY_ADDRESS) || self.signals.are_overwritten);
            let indexed = if signal < self.signals.count { self.signals.first + 8 * signal } else { out_of_range };
            descriptor.flags |= Descriptor::RAISES_SIGNAL | if is_in_place { Descriptor::SIGNALS_IN_PLACE } else { 0 };
            descriptor.signal = if has(SIGNALS_BY_ADDRESS) { source } else { indexed };
            descriptor.addend = if has(ADDS) { bits(5, 48, 16) | bits(6, 8, 48) << 16 } else { 1 };
        }
        match has(HAS_COUNTER).then(|| bits(5, 1, 23) as usize) {
            Some(counter) if counter >= self.rings.shape.counters => {
                let flags = descriptor.flags | Descriptor::RAISES_COUNTER;
                (Descriptor { flags, counter: out_of_range, ..descriptor }, None)
            }
            counter => (descriptor, counter),
        }
    }
}

impl Drop for NvidiaQueue {
    fn drop(&mut self) {
        self.discard();
    }
}
