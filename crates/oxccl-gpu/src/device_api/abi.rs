//! The layouts of `kernels/device/types.h`, whose comments explain the fields.
#![allow(missing_docs)]

use bytemuck::{Pod, Zeroable};
pub use oxccl_proxy::{DESCRIPTOR_WORDS, Descriptor, OFFSET_BITS};

/// Marks the structs of our headers, which have more behind NVIDIA's fields.
pub const MAGIC: u32 = 0x6f78_6463;
/// Counts the changes to anything that a compiled kernel relies on.
pub const LAYOUT_VERSION: u32 = 2;

/// A resource's handle is its offset in these units.
pub const RESOURCE_UNIT: usize = 128;
/// One signal or counter.
pub const CELL_BYTES: usize = 32;
pub const QUEUE_COUNTS_BYTES: usize = 256;
/// Where among a queue's counts the proxy writes.
pub const QUEUE_DONE: usize = QUEUE_COUNTS_BYTES / 2;

pub const fn lsa_barrier_bytes(ranks: usize) -> usize {
    24 + 8 * ranks
}

pub const fn ll_a2a_block_bytes(slots: usize) -> usize {
    16 * (1 + 2 * slots)
}

/// NVIDIA's kernels divide by multiplying with this.
pub const fn reciprocal(divisor: u32) -> u32 {
    (u32::MAX / divisor).wrapping_add(divisor.is_power_of_two() as u32)
}

/// How NVIDIA's kernels find each LSA rank's part of a window, and its multicast address.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FlatWindow {
    pub base: u64,
    pub stride_4g: u32,
    pub multimem_4k: u32,
}

/// `ncclWindow_vidmem`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WindowHead {
    pub unused_host: u64,
    pub flat_base: u64,
    pub lsa_rank: u32,
    pub world_rank: u32,
    pub stride_4g: u32,
    pub multimem_4k: u32,
    pub unused_gin_offset_and_flags: [u32; 2],
    /// The key plus one, since null stands for no window.
    pub gin_handles: [u64; 4],
    pub unused_segment_list: u64,
    pub segments: u32,
    pub unused_cft: [u32; 3],
    pub peer_deltas: u64,
    pub key: u64,
    pub start: u64,
    pub bytes: u64,
    pub multimem: u64,
    pub registrations: u64,
}

/// `ncclDevComm`. NVIDIA's ends before `resources`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DevComm {
    pub magic: u32,
    pub version: u32,
    pub rank: u32,
    pub ranks: u32,
    pub ranks_reciprocal: u32,
    pub lsa_rank: u32,
    pub lsa_size: u32,
    pub lsa_size_reciprocal: u32,
    pub window_list: u64,
    pub resource_window: u64,
    pub flat_resources: FlatWindow,
    /// A GIN barrier is a first signal, and an LSA barrier is a resource and a count.
    pub hybrid_dense_barrier: [u32; 2],
    pub lsa_multimem: u64,
    pub lsa_barrier: [u32; 2],
    pub rail_barrier: [u32; 2],
    pub connections: u8,
    pub back_end_index: u8,
    pub connection_types: [u8; 6],
    pub connection_handles: [u64; 4],
    pub signals: u32,
    pub counters: u32,
    pub signal_shadows: u64,
    pub contexts: u32,
    /// Of connections and of contexts.
    pub gin_strides: [u32; 2],
    pub has_strong_signals: u32,
    pub abort_flag: u64,
    pub hybrid_lsa_barrier: [u32; 2],
    pub hybrid_rail_barrier: [u32; 2],
    pub world_barrier: [u32; 2],
    pub gin_stride_reciprocal: u32,
    /// A rank and a size, for unicast and for multicast.
    pub cft_teams: [[u32; 2]; 2],
    pub unused_cft: [u32; 7],
    pub resources: u64,
    pub resource_key: u64,
    pub windows: u64,
    pub gave_up: u64,
    pub left_ranks: u64,
    pub cells: u64,
    pub queues: u64,
    pub rings: u64,
    pub window_bytes: u32,
    pub first_on_host: u32,
    pub queue_depth: u32,
    pub store_bytes: u32,
    pub roomy_blocks: u32,
    pub lsa_back_end: u32,
    pub other_back_end: u32,
    pub proxies_address_signals: u32,
    pub kernel_queues: u32,
    pub padding: u32,
}

impl crate::DeviceStatus {
    /// Where kernels find the abort flag, the flag that one has given up, and the ranks that have left.
    pub fn flag_addresses(&self) -> [u64; 3] {
        use crate::layout::{STATUS_ABORT, STATUS_GAVE_UP, STATUS_LEFT};
        [STATUS_ABORT, STATUS_GAVE_UP, STATUS_LEFT].map(|offset| self.address() + offset as u64)
    }
}
