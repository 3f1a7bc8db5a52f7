//! The memory that the executors of one host share.

use std::sync::atomic::AtomicU64;

use crate::tuning::{program_channels, staging_bytes};

/// What a rank says of itself as it starts a task. It alone writes it, and the tag last.
#[repr(C, align(128))]
pub(super) struct Header {
    pub tag: AtomicU64,
    pub scale: AtomicU64,
    /// Whether it can go zero-copy, and then the places of its input and its output.
    pub can_share: AtomicU64,
    pub places: [AtomicU64; 2],
}

/// A rank's words for one channel. No rank is more than one task ahead of another, so two headers are enough.
#[repr(C, align(4096))]
pub(super) struct Flags {
    pub headers: [Header; 2],
    /// How many exchanges it has come to.
    pub exchanges: AtomicU64,
}

/// For each rank and channel, its flags and two staging areas.
pub(super) struct Memory {
    start: *mut u8,
    pub rank: usize,
    pub ranks: usize,
    pub channels: usize,
    staging_bytes: usize,
}

impl Memory {
    pub fn new(start: *mut u8, rank: usize, ranks: usize, spans_hosts: bool) -> Self {
        Self { start, rank, ranks, channels: program_channels(spans_hosts), staging_bytes: staging_bytes(spans_hosts) }
    }

    /// A lone rank has no use for any.
    pub fn bytes(&self) -> usize {
        if self.ranks > 1 { self.offset(self.ranks, 0) } else { 0 }
    }

    #[inline]
    fn offset(&self, rank: usize, channel: usize) -> usize {
        (rank * self.channels + channel) * (size_of::<Flags>() + 2 * self.staging_bytes)
    }

    #[inline]
    pub fn flags(&self, rank: usize, channel: usize) -> &Flags {
        // SAFETY: the memory outlives the engine, and flags are atomics for which zero is valid.
        unsafe { &*self.start.add(self.offset(rank, channel)).cast() }
    }

    /// What `rank` reads after its `exchange`-th exchange.
    #[inline]
    pub fn staging(&self, rank: usize, channel: usize, exchange: u64) -> *mut u8 {
        self.start
            .wrapping_add(self.offset(rank, channel) + size_of::<Flags>() + exchange as usize % 2 * self.staging_bytes)
    }
}
