//! The shared memory in which each rank shows its call on the copy engines, and how far its stream has come.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use oxccl_bootstrap::{Failure, LocalComm};
use oxccl_os::SharedMemory;
use oxccl_plan::{Fingerprint, MAX_RANKS, RankSet};

/// The window's slot and the offset of the buffer that peers read, if they read one.
pub type WindowOffset = Option<(usize, usize)>;

/// The words of a rank's row.
const PROGRESS: usize = 0;
const GAVE_UP: usize = 1;
const CALL: usize = 2;
const WINDOW: usize = 3;
const OFFSET: usize = 4;
const SENDS: usize = 8;
const ROW_WORDS: usize = SENDS + MAX_RANKS;

/// A barrier of a call, in the order in which streams come to them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Progress(u64);

impl Progress {
    const BARRIER_BITS: u32 = 24;

    /// Barriers count from one. A rank's last stands for all that its peers have yet to pass.
    pub fn new(number: u64, barrier: u32, barriers: u32) -> Self {
        Self(
            number << Self::BARRIER_BITS
                | if barrier == barriers { (1 << Self::BARRIER_BITS) - 1 } else { barrier.into() },
        )
    }
}

/// A rank's call stays shown until every rank has come to its last barrier, and so has compared it.
pub struct Scoreboard {
    memory: SharedMemory,
    pub rank: usize,
    pub ranks: usize,
}

impl Scoreboard {
    /// With all ranks.
    pub fn new(local: &LocalComm) -> Result<Self, Failure> {
        let memory = local.share_memory("share the scoreboard of copy engines", 8 * ROW_WORDS * local.size())?;
        Ok(Self { memory, rank: local.rank(), ranks: local.size() })
    }

    /// Peers see this once they see the call's first barrier reached.
    pub fn show_call(&self, call: Fingerprint, place: WindowOffset, sends: &[Fingerprint]) {
        let (window, offset) = place.map_or((0, 0), |(slot, offset)| (slot as u64 + 1, offset as u64));
        let sends = (SENDS..).zip(sends.iter().map(|send| send.0));
        for (index, value) in [(CALL, call.0), (WINDOW, window), (OFFSET, offset)].into_iter().chain(sends) {
            self.word(self.rank, index).store(value, Relaxed);
        }
    }

    pub fn call(&self, rank: usize) -> Fingerprint {
        Fingerprint(self.word(rank, CALL).load(Relaxed))
    }

    pub fn place(&self, rank: usize) -> WindowOffset {
        let [window, offset] = [WINDOW, OFFSET].map(|index| self.word(rank, index).load(Relaxed) as usize);
        Some((window.checked_sub(1)?, offset))
    }

    /// What `sender` gives this rank in an all-to-all-v.
    pub fn sent_by(&self, sender: usize) -> Fingerprint {
        Fingerprint(self.word(sender, SENDS + self.rank).load(Relaxed))
    }

    pub fn reach(&self, progress: Progress) {
        self.word(self.rank, PROGRESS).store(progress.0, Release);
    }

    /// The ranks whose streams have not come this far.
    pub fn short_of(&self, progress: Progress) -> RankSet {
        (0..self.ranks).filter(|&rank| self.word(rank, PROGRESS).load(Acquire) < progress.0).collect()
    }

    /// Must precede the poisoning of a buffer that peers may be reading.
    pub fn give_up(&self, number: u64) {
        let _ = self.word(self.rank, GAVE_UP).compare_exchange(0, number, SeqCst, SeqCst);
    }

    /// Whether any rank has given up this call or an earlier one.
    pub fn is_given_up(&self, number: u64) -> bool {
        (0..self.ranks).any(|rank| (1..=number).contains(&self.word(rank, GAVE_UP).load(SeqCst)))
    }

    fn word(&self, rank: usize, index: usize) -> &AtomicU64 {
        &self.memory.words()[rank * ROW_WORDS + index]
    }
}
