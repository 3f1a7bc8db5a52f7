//! The measured constants. Those that shape the protocol depend only on the number of ranks, so all ranks agree.

use oxccl_plan::{Costs, Domain};

/// Outputs from this size on would only push everything else out of the cache, so they bypass it.
pub(crate) const STREAM_BYTES: usize = 8 << 20;

/// A send from a window is read in place from this size on, and so waits for its receiver.
pub(crate) const LEND_BYTES: usize = 32 << 10;

/// The most that is moved between two looks at other work, where no slot or ring sets a limit.
pub(crate) const PIECE_BYTES: usize = 256 << 10;

/// How far prefetches run ahead of the loads and stores.
pub(crate) const PREFETCH_BYTES: usize = 1 << 10;

/// Runs from this size on are read from both ends.
pub(crate) const TWO_FRONTS_BYTES: usize = 16 << 10;

/// The messages that a ring holds.
pub(crate) const RING_CELLS: usize = 64;

/// The fragments of a long message that a ring holds.
pub(crate) const RING_FRAGMENTS: usize = 4;

/// The broadcasts that the broadcast ring holds, and its bytes. Where ranks share a core, each runs this far in one
/// turn.
pub(crate) const BROADCAST_RING_CELLS: usize = 256;
pub(crate) const BROADCAST_RING_BYTES: usize = 512 << 10;

/// For this many receivers, one write to lines that they all have read beats a write to each one's slot.
pub(crate) const SHARED_SLOT_RANKS: usize = 4;

/// The gap between slots. A reduction reads them all at one offset, which would otherwise fall in one set of the cache.
pub(crate) const SKEW_BYTES: usize = 22 * 64;

/// How often a wait looks at its flags before it gives up the core; and the same where a peer needs that core.
pub(crate) const SPINS: u32 = 1000;
pub(crate) const SPINS_ON_SHARED_CORE: u32 = 2;
/// The same where each look is a system call.
pub(crate) const SPINS_WITH_PORT: u32 = 64;

/// The ranks of one host as the planner sees them.
///
/// The costs are those of buffers that fit in a cache which the cores share. Other calls take up to twice as long.
pub fn domain(ranks: usize, spans_hosts: bool) -> Domain {
    let peers = (ranks - 1).max(1);
    let costs = Costs {
        call: 40e-9,
        signal: 120e-9 * peers as f32,
        staged_byte: 55e-12,
        zero_copy_byte: 35e-12,
        reduced_byte: 5e-12,
        channel_bytes: usize::MAX,
        zero_copy_bytes: (4 << 10) * peers,
        ll: None,
    };
    Domain {
        ranks,
        channels: program_channels(spans_hosts),
        helpers: 0,
        staging_bytes: staging_bytes(spans_hosts),
        costs,
    }
}

/// One thread runs them all, so more than one only serve to have chunks on their way between hosts.
pub(crate) fn program_channels(spans_hosts: bool) -> usize {
    if spans_hosts { 4 } else { 1 }
}

/// What a channel of the executor hands over in one exchange.
pub(crate) fn staging_bytes(spans_hosts: bool) -> usize {
    if spans_hosts { 2 << 20 } else { 256 << 10 }
}

/// The bytes that one step carries from a rank to a peer. A rank's slots should fit in its core's cache together.
pub(crate) fn slot_bytes(ranks: usize) -> usize {
    share_of(32 << 20, ranks).min(share_of(ranks << 20, ranks)).min(256 << 10)
}

/// The bytes that a ring holds.
pub(crate) fn ring_bytes(ranks: usize) -> usize {
    share_of(64 << 20, ranks).min(512 << 10)
}

/// The most bytes of a message that one cell of a ring, or one ping-pong slot, carries.
pub(crate) fn fragment_bytes(ranks: usize) -> usize {
    ring_bytes(ranks) / RING_FRAGMENTS
}

/// The ping-pong slots that a rank has for each peer at first: none beyond 16 ranks.
pub(crate) fn ping_pong_slots(ranks: usize) -> usize {
    (share_of(15 << 20, ranks) / fragment_bytes(ranks)).min(2)
}

/// The largest power of two that every ordered pair of ranks can have out of `budget` bytes.
fn share_of(budget: usize, ranks: usize) -> usize {
    1 << (budget / (ranks * (ranks - 1)).max(1)).ilog2()
}
