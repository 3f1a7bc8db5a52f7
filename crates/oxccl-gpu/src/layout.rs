//! All that the host and the kernels both know. The kernels' `layout.h` is written from these definitions.

use std::fmt::Write;

use bytemuck::{Pod, Zeroable};
use oxccl_plan::{Collective, DataType, Fingerprint, MAX_RANKS, Norm, Op};

/// The most windows that a communicator has at once.
pub const MAX_WINDOWS: usize = 2048;

/// Defines constants here and, as `kCamelCase`, in the kernels.
macro_rules! shared_constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: usize = $value;)*
        const CONSTANTS: &[(&str, usize)] = &[$((stringify!($name), $name)),*];
    };
}

/// Defines structs without padding here and in the kernels. A field may be an array: `name: type [length]`.
macro_rules! shared_structs {
    (@type $type:ident) => { $type };
    (@type $type:ident $length:literal) => { [$type; $length] };
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ident $([$length:literal])?,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: shared_structs!(@type $type $($length)?),)* }
        )*
        const STRUCTS: &str = concat!($(
            "struct ", stringify!($name), " {\n",
            $("  ", stringify!($type), " ", stringify!($field), $("[", $length, "]",)? ";\n",)*
            "};\n",
        )*);
    };
}

shared_constants! {
    /// A heap opens with a control block, followed by one area for each channel.
    CONTROL_BYTES = 64 << 10;
    /// Nonzero once any rank's kernel has given up.
    CONTROL_FAILED = 0;
    /// A word for each rank, which it writes to check its link.
    CONTROL_MARKS = 256;
    /// Three counts for each rank and one-sided signal.
    CONTROL_SIGNALS = 1024;
    /// How many one-sided signals a rank has for each peer.
    SIGNALS = 32;
    /// A channel's area opens with a signal from each rank.
    SIGNAL_BYTES = 32;
    HEADER_BYTES = 64;
    /// A conduit opens with two headers and a credit.
    CONDUIT_CREDIT = 64;
    CONDUIT_CONTROL_BYTES = 128;
    /// Shares and slices start on a cache line.
    SHARE_ALIGNMENT = 128;

    /// A rank's state is memory that no peer maps. This counts the blocks of eager launches that have finished.
    STATE_FINISHED_BLOCKS = 0;
    /// How many threads have tried to report a fault.
    STATE_REPORTS = 8;
    /// How many blocks of the running put have finished.
    STATE_PUT_BLOCKS = 16;
    /// The number of the collective that is running.
    STATE_CURRENT_CALL = 128;
    /// For each channel: its call and step counters, then two counters for each peer and direction.
    STATE_CHANNELS = 256;

    /// The host writes the device status's first two words, and kernels the rest.
    STATUS_ABORT = 0;
    /// A bit for each rank that has left.
    STATUS_LEFT = 8;
    /// Written last, after the four fields that describe it.
    STATUS_FAULT = 128;
    STATUS_CALL = 136;
    STATUS_PEER = 144;
    STATUS_NUMBER = 152;
    STATUS_CALLS = 256;
    STATUS_GAVE_UP = 160;
    /// For each kind of wait and each peer: the number and fingerprint of a call that has waited long.
    STATUS_WAITS = STATUS_CALLS + 8 * MAX_RANKS;
    WAIT_KINDS = 4;
    /// For each block of a collective over GIN and each peer: the signal's count, during a long wait for it.
    STATUS_HOPS = STATUS_WAITS + 16 * WAIT_KINDS * MAX_RANKS;
    /// For calls on the copy engines: the last barrier that the host has opened, and the one that the stream has come to.
    STATUS_BARRIER_OPEN = 64;
    STATUS_BARRIER_REACHED = 192;

    NORM_LANES = Norm::LANES;
    NORM_GROUPS = Norm::GROUPS;
    /// The most ranks for which an allreduce and a norm are one kernel.
    FUSED_RANKS = 8;

    /// The relay's pinned page opens with the job that its kernel has started, and has a ring of commands for each
    /// block.
    RELAY_REQUEST = 0;
    RELAY_RINGS = 128;
    RELAY_RING_BYTES = RELAY_COMMANDS + RELAY_RING_LENGTH * RELAY_COMMAND_BYTES;
    RELAY_RING_LENGTH = 32;
    /// Within a ring: how many commands its block has done, and then the commands.
    RELAY_DONE = 0;
    RELAY_COMMANDS = 128;
    RELAY_COMMAND_BYTES = size_of::<RelayCommand>().next_multiple_of(128);
    /// The kinds of command.
    RELAY_FINISH = 0;
    RELAY_COPY = 1;
    RELAY_REDUCE = 2;
    RELAY_WIDEN = 3;
    RELAY_NARROW = 4;

    FAULT_MISMATCH = 1;
    FAULT_TRANSFER_MISMATCH = 2;
    FAULT_PEER_LEFT = 3;
}

shared_structs! {
    /// What every kernel knows of its communicator.
    Team {
        /// Rank 0's heap; rank r's is `r * heap_stride` further. With a stride of zero, a table of the heaps.
        heap: u64,
        heap_stride: u64,
        state: u64,
        device_status: u64,
        rank: u32,
        ranks: u32,
        channels: u32,
        /// Whether this launch adds to `STATE_FINISHED_BLOCKS`.
        counts_blocks: u32,
        /// A channel's bytes in the state, and in the heap.
        state_bytes: u32,
        channel_bytes: u32,
        /// Within a channel: two packet areas, two staging areas, and a conduit for each peer.
        packets_offset: u32,
        packet_area_bytes: u32,
        /// What the headers take at the start of a packet area.
        headers_bytes: u32,
        staging_offset: u32,
        staging_area_bytes: u32,
        conduits_offset: u32,
        conduit_bytes: u32,
        /// The data in each of a conduit's two packet slots, and in each of its two staging slots.
        conduit_packet_bytes: u32,
        conduit_chunk_bytes: u32,
        least_transfer_share: u32,
    }

    /// One collective. Senders and receivers are ranges of ranks.
    CollectiveArgs {
        team: Team,
        fingerprint: u64,
        input: u64,
        output: u64,
        segment_bytes: u64,
        share_bytes: u64,
        input_stride: u64,
        output_stride: u64,
        /// This rank's scalar, or its address if `scale_bytes` is not zero.
        scale: u64,
        /// The data in one slot; in two-shot, one slice.
        slot_bytes: u32,
        first_sender: u32,
        senders: u32,
        first_receiver: u32,
        receivers: u32,
        /// The rank without a slice in two-shot, or `MAX_RANKS`.
        non_owner: u32,
        two_shot: u32,
        reduces: u32,
        op: u32,
        data_type: u32,
        scale_bytes: u32,
        /// Whether the buffers that peers would touch are in windows, or registered.
        can_share: u32,
        /// How much of a share one staged step takes, and how many such chunks a full share has.
        chunk_bytes: u64,
        chunks: u32,
        /// What the sum is multiplied by, if the call is a sum of f32, f16 or bf16 and no more; otherwise zero.
        plain_sum_factor: f32,
        /// A slice of a share in zero-copy two-shot; zero for one-shot.
        slice_bytes: u64,
        input_views: u64,
        input_offset: u64,
        output_views: u64,
        output_offset: u64,
    }

    /// A collective in packets, with this rank's part in each hop. Sets of ranks leave this rank out.
    PacketArgs {
        first_targets: u64,
        first_sources: u64,
        second_targets: u64,
        /// The ranks whose segments or slices go to the output as they are.
        delivered: u64,
        /// Bytes from one rank's piece to the next, and to this rank's own.
        input_step: u32,
        output_step: u32,
        own_input: u32,
        own_output: u32,
        /// Whether this rank's own piece goes to its output.
        keeps_own: u64,
        call: CollectiveArgs,
    }

    /// A residual add and RMSNorm, alone or fused with the allreduce of its input.
    NormArgs {
        team: Team,
        fingerprint: u64,
        input: u64,
        residual: u64,
        weight: u64,
        output: u64,
        new_residual: u64,
        bytes: u64,
        row_bytes: u32,
        hidden: f32,
        epsilon: f32,
        data_type: u32,
        /// If fused: a block's tokens, each rank's slice of them, and the packets of half a hop.
        share_bytes: u32,
        slice_bytes: u32,
        plane_bytes: u32,
        /// 2^31 over the cache lines of a slice, rounded up.
        inverse_slice: u32,
    }

    /// The reduction of one slot from each rank. The call's input stands in for this rank's.
    SlotArgs {
        slots: u64,
        slot_bytes: u64,
        call: CollectiveArgs,
    }

    PutArgs {
        team: Team,
        from: u64,
        to: u64,
        bytes: u64,
        peer: u32,
        signal: u32,
    }

    WaitArgs {
        team: Team,
        /// The fingerprint without its count and its peer.
        call: u64,
        signal: u64,
        counts: u32[64],
    }

    RelayArgs {
        team: Team,
        page: u64,
        job: u64,
        outputs: u64,
        output: u64[8],
        output_bytes: u64[8],
    }

    RelayCommand {
        /// One more than the commands before it; written last.
        sequence: u64,
        /// Of the data type, which in a conversion is the small one.
        bytes: u64,
        scale: u64,
        scale_bytes: u32,
        kind: u32,
        data_type: u32,
        op: u32,
        ranks: u32,
        plain_sum_factor: f32,
        source_count: u32,
        destination_count: u32,
        destinations: u64[4],
        sources: u64[64],
    }

    /// One send or receive.
    Transfer {
        call: u64,
        address: u64,
        /// For a send: where the peer sees the buffer, or zero. For a send to self: the destination.
        remote: u64,
    }

    /// What the transfers in one launch have in common.
    TransferGroup {
        team: Team,
        /// The collective that they carry out, or zero.
        fingerprint: u64,
        queues: u64,
    }

    FewTransfers {
        group: TransferGroup,
        starts: u8[8],
        transfers: Transfer[4],
    }

    /// As many as fit in the 4 KiB that every driver allows.
    ManyTransfers {
        group: TransferGroup,
        starts: u8[128],
        transfers: Transfer[160],
    }
}

const _: () = assert!(CONTROL_SIGNALS + 3 * 8 * MAX_RANKS * SIGNALS <= CONTROL_BYTES);
const _: () = assert!(size_of::<ManyTransfers>() <= 4096);

/// The text of `layout.h`.
pub fn header() -> String {
    let size_shifts = DataType::ALL.iter().map(|&kind| (kind.size().ilog2() as usize) << (2 * kind as usize)).sum();
    let derived = [
        ("MAX_RANKS", MAX_RANKS),
        ("COUNT_BITS", Fingerprint::COUNT_BITS as usize),
        ("TYPE_SHIFT", Fingerprint::TYPE_SHIFT as usize),
        ("ROOT_SHIFT", Fingerprint::ROOT_SHIFT as usize),
        ("KIND_SEND", Collective::Send as usize + 1),
        ("TYPE_SIZE_SHIFTS", size_shifts),
    ];
    let camel_case =
        |name: &str| name.split('_').map(|word| word[..1].to_owned() + &word[1..].to_lowercase()).collect();
    let constants = CONSTANTS.iter().chain(&derived).map(|&(name, value)| (camel_case(name), value));
    let types = DataType::ALL.iter().map(|&kind| (format!("Type{kind:?}"), kind as usize));
    let ops = Op::ALL.iter().map(|&op| (format!("Op{op:?}"), op as usize));

    let mut text = String::from("#pragma once\n#include \"platform.h\"\nnamespace oxccl {\nusing f32 = float;\n");
    for (name, value) in constants.chain(types).chain(ops) {
        writeln!(text, "constexpr u32 k{name} = {value};").expect("a string takes any text");
    }
    text + STRUCTS + "}\n"
}
