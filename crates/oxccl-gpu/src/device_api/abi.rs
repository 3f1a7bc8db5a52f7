//! The layouts of `kernels/device/types.h`, whose comments explain the fields.
#![allow(missing_docs)]

use bytemuck::{Pod, Zeroable};
pub use oxccl_proxy::{DESCRIPTOR_WORDS, Descriptor, OFFSET_BITS};

/// Marks the structs of our headers, which differ from NVIDIA's.
pub const MAGIC: u32 = 0x6f78_6463;
/// Counts the changes to anything that a compiled kernel relies on.
pub const LAYOUT_VERSION: u32 = 1;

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

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WindowHead {
    pub start: u64,
    pub bytes: u64,
    pub multimem: u64,
    pub key: u64,
    pub lsa_rank: u32,
    pub world_rank: u32,
    pub registrations: u64,
    pub padding: [u64; 2],
}

/// `ncclDevComm`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DevComm {
    pub magic: u32,
    pub version: u32,
    pub rank: u32,
    pub ranks: u32,
    pub lsa_rank: u32,
    pub lsa_size: u32,
    pub resource_window: u64,
    pub lsa_multimem: u64,
    /// The plain and the hybrid one: a resource and a count each.
    pub lsa_barriers: [[u32; 2]; 2],
    /// Rail, world, hybrid rail and hybrid dense: a first signal each.
    pub gin_barriers: [[u32; 2]; 4],
    pub signals: u32,
    pub counters: u32,
    pub contexts: u32,
    pub kernel_queues: u32,
    pub abort_flag: u64,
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
}

impl crate::DeviceStatus {
    /// Where kernels find the abort flag, the flag that one has given up, and the ranks that have left.
    pub fn flag_addresses(&self) -> [u64; 3] {
        use crate::layout::{STATUS_ABORT, STATUS_GAVE_UP, STATUS_LEFT};
        [STATUS_ABORT, STATUS_GAVE_UP, STATUS_LEFT].map(|offset| self.address() + offset as u64)
    }
}
