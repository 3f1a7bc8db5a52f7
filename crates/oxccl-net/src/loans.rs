//! How ranks of one host lend one another their staging memory.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use oxccl_bootstrap::wire::Tag;
use oxccl_os::SharedMemory;

/// A slot is two cache lines: the lender writes the first, and the borrower the second.
const SLOT_WORDS: usize = 16;
const LENT: usize = 0;
const OFFSET: usize = 1;
const TAG: usize = 2;
const TAKEN: usize = 8;
const RETURNED: usize = 9;

/// A slot for each strand and ordered pair of the host's ranks, which are numbered from 0 here.
pub struct Loans {
    memory: SharedMemory,
    rank: usize,
    ranks: usize,
}

impl Loans {
    pub fn shared_bytes(strands: usize, ranks: usize) -> usize {
        8 * SLOT_WORDS * strands * ranks * ranks
    }

    pub fn new(memory: SharedMemory, rank: usize, ranks: usize) -> Self {
        Self { memory, rank, ranks }
    }

    /// False while the borrower has not taken the loan before.
    pub fn lend(&self, strand: usize, borrower: usize, tag: Tag, offset: usize) -> bool {
        let slot = self.slot(strand, self.rank, borrower);
        let lent = slot[LENT].load(Relaxed);
        if slot[TAKEN].load(Acquire) != lent {
            return false;
        }
        slot[OFFSET].store(offset as u64, Relaxed);
        slot[TAG].store(tag[0], Relaxed);
        slot[TAG + 1].store(tag[1], Relaxed);
        slot[LENT].store(lent.wrapping_add(1), Release);
        true
    }

    /// The next loan's tag, and its offset in the lender's near memory.
    pub fn take(&self, strand: usize, lender: usize) -> Option<(Tag, usize)> {
        let slot = self.slot(strand, lender, self.rank);
        let lent = Some(slot[LENT].load(Acquire)).filter(|&lent| lent != slot[TAKEN].load(Relaxed))?;
        let loan = ([TAG, TAG + 1].map(|word| slot[word].load(Relaxed)), slot[OFFSET].load(Relaxed) as usize);
        slot[TAKEN].store(lent, Release);
        Some(loan)
    }

    /// Returns all that was taken.
    pub fn give_back(&self, strand: usize, lender: usize) {
        let slot = self.slot(strand, lender, self.rank);
        slot[RETURNED].store(slot[TAKEN].load(Relaxed), Release);
    }

    pub fn are_back(&self, strand: usize, borrower: usize) -> bool {
        let slot = self.slot(strand, self.rank, borrower);
        slot[RETURNED].load(Acquire) == slot[LENT].load(Relaxed)
    }

    fn slot(&self, strand: usize, lender: usize, borrower: usize) -> &[AtomicU64] {
        &self.memory.words()[((strand * self.ranks + lender) * self.ranks + borrower) * SLOT_WORDS..][..SLOT_WORDS]
    }
}
