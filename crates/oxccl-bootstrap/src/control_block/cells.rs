//! The control block's lock-free protocols. All start as zeroes, and all are generic over the atomic so that loom can
//! run them.

use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

/// A 64-bit atomic.
pub(crate) trait Word {
    fn get(&self, order: Ordering) -> u64;
    fn set(&self, value: u64, order: Ordering);
    fn set_if_zero(&self, value: u64, success: Ordering, failure: Ordering);
}

macro_rules! impl_word {
    ($atomic:ty) => {
        impl Word for $atomic {
            #[inline]
            fn get(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            fn set(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            fn set_if_zero(&self, value: u64, success: Ordering, failure: Ordering) {
                let _ = self.compare_exchange(0, value, success, failure);
            }
        }
    };
}
impl_word!(AtomicU64);

/// Up to `8 * WORDS` bytes. It orders nothing itself: some other word publishes it.
#[repr(C)]
pub(crate) struct Bytes<const WORDS: usize, W = AtomicU64> {
    len: W,
    words: [W; WORDS],
}

impl<const WORDS: usize, W: Word> Bytes<WORDS, W> {
    pub fn write(&self, bytes: &[u8]) {
        assert!(bytes.len() <= 8 * WORDS, "writers bound their lengths");
        for (word, chunk) in self.words.iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..chunk.len()].copy_from_slice(chunk);
            word.set(u64::from_le_bytes(padded), Relaxed);
        }
        self.len.set(bytes.len() as u64, Relaxed);
    }

    pub fn read(&self) -> Vec<u8> {
        let len = self.len.get(Relaxed) as usize;
        self.words.iter().flat_map(|word| word.get(Relaxed).to_le_bytes()).take(len).collect()
    }
}

/// Picks the first of several ranks' proposals. Each is complete before it competes, so a writer may die at any point.
#[repr(C)]
pub(crate) struct FirstWins<W = AtomicU64> {
    winner_plus_one: W,
}

impl<W: Word> FirstWins<W> {
    #[inline]
    pub fn is_decided(&self) -> bool {
        self.winner_plus_one.get(Relaxed) != 0
    }

    /// The rank whose slot holds the winning proposal, which never changes again.
    pub fn winner(&self) -> Option<usize> {
        (self.winner_plus_one.get(Acquire) as usize).checked_sub(1)
    }

    /// `slot` is `rank`'s own. One thread at a time proposes for a rank.
    pub fn propose<const WORDS: usize>(&self, rank: usize, slot: &Bytes<WORDS, W>, proposal: &[u8]) {
        if !self.is_decided() {
            slot.write(proposal);
            self.winner_plus_one.set_if_zero(rank as u64 + 1, AcqRel, Acquire);
        }
    }
}

/// One rank's side of a repeated all-gather, whose rounds count from 1.
///
/// Two slots are enough: a rank posts round n + 2 only after all have posted n + 1, and so have finished reading n.
#[repr(C)]
pub(crate) struct Outbox<const WORDS: usize, W = AtomicU64> {
    round: W,
    slots: [Bytes<WORDS, W>; 2],
}

impl<const WORDS: usize, W: Word> Outbox<WORDS, W> {
    pub fn post(&self, round: u64, bytes: &[u8]) {
        self.slots[round as usize % 2].write(bytes);
        self.round.set(round, Release);
    }

    pub fn has_posted(&self, round: u64) -> bool {
        self.round.get(Acquire).wrapping_sub(round) <= 1
    }

    /// Valid from [`has_posted`](Self::has_posted) until the reader posts its next round.
    pub fn read(&self, round: u64) -> Vec<u8> {
        self.slots[round as usize % 2].read()
    }
}

/// A few words that one writer replaces as a whole. A writer that stops halfway leaves the previous value readable.
#[repr(C)]
pub(crate) struct Latest<const WORDS: usize, W = AtomicU64> {
    version: W,
    copies: [[W; WORDS]; 2],
}

impl<const WORDS: usize, W: Word> Latest<WORDS, W> {
    pub fn write(&self, values: [u64; WORDS]) {
        let version = self.version.get(Relaxed).wrapping_add(1);
        for (word, value) in self.copies[version as usize % 2].iter().zip(values) {
            // Release: a reader that meets this value also sees that its version is out of date.
            word.set(value, Release);
        }
        self.version.set(version, Release);
    }

    /// Tries again only when the writer has finished a write meanwhile.
    pub fn read(&self) -> [u64; WORDS] {
        loop {
            let version = self.version.get(Acquire);
            let values = self.copies[version as usize % 2].each_ref().map(|word| word.get(Acquire));
            if self.version.get(Relaxed) == version {
                return values;
            }
        }
    }
}

/// Bytes that one writer replaces, and that a reader may miss. A writer that stops halfway leaves none.
#[repr(C)]
pub(crate) struct Volatile<const WORDS: usize> {
    /// Never the same twice, and zero during a write.
    label: AtomicU64,
    bytes: Bytes<WORDS>,
}

impl<const WORDS: usize> Volatile<WORDS> {
    pub fn write(&self, label: u64, bytes: &[u8]) {
        self.label.store(0, Relaxed);
        fence(Release);
        self.bytes.write(bytes);
        self.label.store(label, Release);
    }

    pub fn read(&self) -> Option<(u64, Vec<u8>)> {
        let (label, bytes) = (self.label.load(Acquire), self.bytes.read());
        fence(Acquire);
        (label != 0 && self.label.load(Relaxed) == label).then_some((label, bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;
    use std::sync::Arc;

    use loom::sync::atomic::AtomicU64 as Modelled;
    use loom::thread;

    use super::*;

    impl_word!(Modelled);

    /// Without a bound the models take minutes. `LOOM_MAX_PREEMPTIONS` raises it.
    fn model(body: fn()) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(2);
        model.check(body);
    }

    fn zero<T>(_: T) -> Modelled {
        Modelled::new(0)
    }

    fn bytes<const WORDS: usize>() -> Bytes<WORDS, Modelled> {
        Bytes { len: zero(()), words: from_fn(zero) }
    }

    #[test]
    fn racing_proposers_agree_on_one_whole_proposal() {
        model(|| {
            let shared = Arc::new((FirstWins { winner_plus_one: zero(()) }, [bytes::<2>(), bytes()]));
            let [first, second] = [0, 1].map(|rank| {
                let shared = shared.clone();
                thread::spawn(move || {
                    let (race, slots) = &*shared;
                    race.propose(rank, &slots[rank], &[rank as u8 + 1; 9]);
                    race.propose(rank, &slots[rank], b"too late");
                    let winner = race.winner().expect("decided once anyone has proposed");
                    assert_eq!(slots[winner].read(), [winner as u8 + 1; 9]);
                    winner
                })
            });
            assert_eq!(first.join().unwrap(), second.join().unwrap());
        });
    }

    #[test]
    fn a_rank_that_runs_ahead_never_spoils_a_round_even_across_the_wrap() {
        model(|| {
            let outbox = |_| Outbox::<1, _> { round: Modelled::new(u64::MAX - 1), slots: [bytes(), bytes()] };
            let outboxes = Arc::new([0, 1].map(outbox));
            let run = move |rank: usize| {
                for round in [u64::MAX, 0, 1] {
                    outboxes[rank].post(round, &[round as u8]);
                    // Giving up stands for waiting: the model also runs the orders in which the peer has posted.
                    if !outboxes[1 - rank].has_posted(round) {
                        thread::yield_now();
                        if !outboxes[1 - rank].has_posted(round) {
                            return;
                        }
                    }
                    assert_eq!(outboxes[1 - rank].read(round), [round as u8]);
                }
            };
            let peer = run.clone();
            let peer = thread::spawn(move || peer(1));
            run(0);
            peer.join().unwrap();
        });
    }

    #[test]
    fn a_reader_never_sees_half_of_a_write() {
        model(|| {
            let cell = Arc::new(Latest::<2, _> { version: zero(()), copies: from_fn(|_| from_fn(zero)) });
            let shared = cell.clone();
            let reader = thread::spawn(move || shared.read());
            (1..=2).for_each(|value| cell.write([value; 2]));
            let [first, second] = reader.join().unwrap();
            assert_eq!(first, second);
        });
    }
}
