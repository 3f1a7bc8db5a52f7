//! The protocols under loom, which reports any access to shared data that the flags do not order.

use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use super::{Cell, RingReader, RingShape, RingWriter, Turn, Word};
use crate::layout::LINE;

/// From fresh memory, and across every wrap.
const FIRST_SEQUENCES: [u64; 3] = [0, u64::MAX, u64::MAX - 1];

impl Word for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}

/// A word that orders nothing, to show that the models notice.
#[derive(Default)]
struct Unordered(AtomicU64);

impl Word for Unordered {
    fn load(&self, _: Ordering) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn store(&self, value: u64, _: Ordering) {
        self.0.store(value, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct Data(UnsafeCell<usize>);

impl Data {
    fn get(&self) -> usize {
        // SAFETY: loom runs one thread at a time, and panics before an access that would race.
        self.0.with(|data| unsafe { *data })
    }

    fn set(&self, value: usize) {
        // SAFETY: as in `get`.
        self.0.with_mut(|data| unsafe { *data = value });
    }
}

fn wait_for<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    loop {
        match poll() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

/// Runs `rank` as ranks 0 and 1, in every interleaving with a few preemptions.
fn model<Shared: Default + 'static>(rank: fn(&Shared, usize, u64)) {
    for sequence in FIRST_SEQUENCES {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(move || {
            // Loom's own `Arc` cannot be dropped while a failed model unwinds.
            let shared = std::rc::Rc::new(Shared::default());
            let theirs = shared.clone();
            let peer = thread::spawn(move || rank(&theirs, 1, sequence));
            rank(&shared, 0, sequence);
            peer.join().unwrap();
        });
    }
}

fn swap_slots<W: Word>(slots: &[(W, Data); 2], rank: usize, sequence: u64) {
    let (peer, mut turn) = (1 - rank, Turn(sequence));
    for step in 1..=3 {
        let (flag, data) = &slots[turn.slot(rank, peer)];
        data.set(10 * step + rank);
        turn.hand_over(flag);
        turn = turn.next();

        let (flag, data) = &slots[turn.slot(rank, peer)];
        wait_for(|| turn.has_arrived(flag).then_some(()));
        assert_eq!(data.get(), 10 * step + peer);
    }
}

/// Each rank reads the other's shared slot while that fills its second.
fn share<W: Word>((flags, shared_slots): &([W; 2], [[Data; 2]; 2]), rank: usize, sequence: u64) {
    let (peer, mut turn) = (1 - rank, Turn(sequence));
    for step in 1..=3 {
        shared_slots[rank][turn.next().shared_slot()].set(10 * step + rank);
        turn.hand_over(&flags[turn.slot(rank, peer)]);
        turn = turn.next();

        wait_for(|| turn.has_arrived(&flags[turn.slot(rank, peer)]).then_some(()));
        assert_eq!(shared_slots[peer][turn.shared_slot()].get(), 10 * step + peer);
    }
}

#[derive(Default)]
struct Ring<W> {
    credit: W,
    headers: [(W, Data); 2],
    lines: [Data; 4],
}

impl<W> Ring<W> {
    const SHAPE: RingShape = RingShape { cells: 2, bytes: 4 * LINE as u32 };

    fn data(&self, cell: Cell, lines: usize) -> impl Iterator<Item = &Data> {
        self.lines[cell.offset / LINE..][..lines].iter().chain([&self.headers[cell.header].1])
    }
}

/// The sizes run out of headers, run out of bytes, and skip the ring's end. The last cell carries a reply.
fn pass_messages<W: Word>(ring: &Ring<W>, rank: usize, sequence: u64) {
    const LINES: [usize; 4] = [1, 2, 2, 0];
    const REPLY: usize = 99;
    if rank == 0 {
        let mut writer = RingWriter::new(Ring::<W>::SHAPE, sequence);
        let mut last = 0;
        for (index, lines) in LINES.into_iter().enumerate() {
            let cell = wait_for(|| writer.reserve(lines * LINE, &ring.credit));
            ring.data(cell, lines).for_each(|data| data.set(index + 1));
            writer.post(cell, &ring.headers[cell.header].0);
            last = cell.header;
        }
        wait_for(|| writer.is_drained(&ring.credit).then_some(()));
        assert_eq!(ring.headers[last].1.get(), REPLY);
    } else {
        let mut reader = RingReader::new(Ring::<W>::SHAPE, sequence);
        for (index, lines) in LINES.into_iter().enumerate() {
            wait_for(|| reader.has_arrived(&ring.headers[reader.header()].0).then_some(()));
            let cell = reader.cell(lines * LINE);
            ring.data(cell, lines).for_each(|data| assert_eq!(data.get(), index + 1));
            ring.headers[cell.header].1.set(REPLY);
            reader.release(cell, &ring.credit);
        }
    }
}

/// Rank 0 writes and is a reader too, which is never the slowest.
fn post_to_all<W: Word>((ring, own_credit): &(Ring<W>, W), rank: usize, sequence: u64) {
    let mut reader = RingReader::new(Ring::<W>::SHAPE, sequence);
    let mut writer = RingWriter::following(&reader);
    for (index, lines) in [1, 2, 2].into_iter().enumerate() {
        if rank == 0 {
            let credits = || [own_credit, &ring.credit].into_iter().enumerate();
            let cell = wait_for(|| writer.reserve_among(lines * LINE, credits()).ok());
            ring.data(cell, lines).for_each(|data| data.set(index + 1));
            writer.post(cell, &ring.headers[cell.header].0);
        }
        wait_for(|| reader.has_arrived(&ring.headers[reader.header()].0).then_some(()));
        let cell = reader.cell(lines * LINE);
        ring.data(cell, lines).for_each(|data| assert_eq!(data.get(), index + 1));
        reader.release(cell, [own_credit, &ring.credit][rank]);
    }
}

#[test]
fn shared_slots_never_race() {
    model(share::<AtomicU64>);
}

#[test]
fn a_ring_with_several_readers_never_races() {
    model(post_to_all::<AtomicU64>);
}

#[test]
fn swapped_slots_never_race() {
    model(swap_slots::<AtomicU64>);
}

#[test]
fn a_ring_never_races() {
    model(pass_messages::<AtomicU64>);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn swapped_slots_would_race_without_ordering() {
    model(swap_slots::<Unordered>);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_ring_would_race_without_ordering() {
    model(pass_messages::<Unordered>);
}
