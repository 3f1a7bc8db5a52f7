//! What the host and the kernels both know of a dispatch and a combine.

use bytemuck::{Pod, Zeroable};
use oxccl_plan::experts::{self, ExpertPlan, ExpertShape, RouteLayout};
use oxccl_plan::{ExpertLayout, TokenFormat};

use super::KernelComm;

shared_constants! {
    SCALE_GROUP = experts::SCALE_GROUP;
    LEAST_MAGNITUDE_BITS = experts::LEAST_MAGNITUDE.to_bits() as usize;
    MAX_EXPERTS = ExpertShape::MAX_EXPERTS;
    MAX_EXPERT_RANKS = ExpertShape::MAX_RANKS;
    EXPERT_SIGNAL_BYTES = ExpertPlan::SIGNAL_BYTES;
    EXPERT_HEADER_RUNS = ExpertPlan::HEADER_RUNS;
    /// The descriptors in an expert buffer's queue.
    EXPERT_QUEUE_DEPTH = 4096;
    ROUTE_RUNS = RouteLayout::RUNS;
    ROUTE_REPEATED = RouteLayout::REPEATED as usize;
    ROUTE_NONE = RouteLayout::NONE as usize;
    EXPERT_MAJOR = ExpertLayout::ExpertMajor as usize;
    RANK_MAJOR = ExpertLayout::RankMajor as usize;
    FLAT_LAYOUT = ExpertLayout::Flat as usize;
    FORMAT_PLAIN = TokenFormat::Plain as usize;
    FORMAT_POWERS_OF_TWO = TokenFormat::QuantizeToPowersOfTwo as usize;
    FORMAT_FP8 = TokenFormat::Fp8 as usize;
}

shared_structs! {
    /// A dispatch or a combine. `oxccl_plan::experts` explains most fields.
    ExpertArgs {
        comm: KernelComm,
        fingerprint: u64,
        /// This rank's window, and the place by which puts name any rank's.
        window: u64,
        place: u64,
        /// An `ExpertPeer` for each rank; each round's held sender, or `ROUTE_NONE`; and each block's count of calls.
        peers: u64,
        held: u64,
        numbers: u64,
        /// The port channel's queue. The ring is zero on one host.
        ring: u64,
        queue_counts: u64,
        areas: u64,
        area_bytes: u64,
        message_bytes: u64,
        outboxes: u64,
        outbox_bytes: u64,
        relays: u64,
        input: u64,
        scales: u64,
        ids: u64,
        weights: u64,
        output: u64,
        output_scales: u64,
        output_ids: u64,
        output_weights: u64,
        sources: u64,
        counts: u64,
        route: u64,
        /// Among all ranks.
        rank: u32,
        ranks: u32,
        rank_experts: u32,
        bin_experts: u32,
        rank_bins: u32,
        top_k: u32,
        hidden: u32,
        max_tokens: u32,
        block_tokens: u32,
        outbox_rows: u32,
        return_slots: u32,
        sums: u32,
        rounds: u32,
        header_bytes: u32,
        row_bytes: u32,
        slot_bytes: u32,
        tokens: u32,
        /// The tokens of each block, and the peer that block 0 starts with.
        share: u32,
        first_rank: u32,
        room: u32,
        matrices: u32,
        layout: u32,
        format: u32,
        data_type: u32,
        scales_by_column: u32,
        route_tag: u32,
        route_slots: u32,
        route_lists: u32,
        list_len: u32,
        route_held: u32,
        /// Which halves of the call this launch has.
        sends: u32,
        receives: u32,
    }

    ExpertPeer {
        /// Zero for a rank on another host.
        window: u64,
        /// The address of its messages for this rank.
        inbox: u64,
        /// An address on this host, and an offset on another.
        landing: u64,
        draft: u64,
        carrier: u64,
        /// The number on this host of the rank whose store this rank awaits for it: itself, or its gateway.
        signaller: u64,
        /// The window of its holder.
        holder: u64,
        round: u64,
        sums: u64,
    }
}
