//! Turns a planned collective into one launch.

use oxccl_plan::{Algorithm, Call, DataType, MAX_RANKS, Op, Plan, Protocol, RankSet};

use crate::driver::{Address, Kernel, Result, Stream};
use crate::launch::Engine;
use crate::layout::{CollectiveArgs, LlArgs, SHARES_ONCE_MAPPED};
use crate::memory::geometry::{CAPTURED_SLOTS, tiled_share};

const WIDEST_WAVE: usize = 64;

/// A buffer of the user's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    /// Its first byte.
    pub address: Address,
    /// The slot of a window or a registered buffer that holds all of it, and its offset there.
    pub window: Option<(usize, usize)>,
}

impl Buffer {
    /// Whether only the kernel can tell if peers have mapped it.
    #[inline]
    pub(crate) fn may_be_unmapped(&self) -> bool {
        self.window.is_some_and(|(slot, _)| slot >= CAPTURED_SLOTS.start)
    }
}

/// This rank's scalar in a scaled sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// The element's bits, in the low bytes.
    Value(u64),
    /// An element that is read when the call runs.
    At(Address),
}

impl Scale {
    /// The value or the address, and in that case the size of an element.
    #[inline]
    pub(crate) fn words(self, call: &Call) -> (u64, u32) {
        match self {
            Self::Value(bits) => (bits, 0),
            Self::At(address) => (address, call.data_type.size() as u32),
        }
    }
}

/// The kernels' `Shape`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LlShape {
    Concatenation,
    Reduction,
    TwoShot,
    Any,
}

/// A checked and planned collective.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Collective {
    pub call: Call,
    pub plan: Plan,
    pub input: Buffer,
    pub output: Buffer,
    pub scale: Scale,
}

/// What a call of a planned group has besides its arguments that all ranks share.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct GroupCall {
    pub call: Call,
    pub input: Buffer,
    pub output: Buffer,
    pub scale: Scale,
}

impl Engine {
    /// Enqueues a collective without waiting for anything.
    ///
    /// # Safety
    /// `stream` must be live, and the buffers as long as the plan says until the call has run.
    #[inline]
    pub unsafe fn enqueue(&mut self, work: &Collective, stream: Stream) -> Result<()> {
        let (arguments, blocks) = self.describe(work);
        let argument = |comm| CollectiveArgs { comm, ..arguments };
        let (most_threads, plan) = (self.device.info().block_threads, &work.plan);
        // SAFETY: each kernel gets its own argument; the caller vouches for the rest.
        unsafe {
            if work.plan.protocol == Protocol::Staged {
                return self.launch(self.bulk_kernel(work), [blocks, most_threads], stream, argument);
            }
            // A thread for each unit, and a wave more for the headers.
            let units = arguments.slot_bytes as usize / 8;
            let threads = (units.next_multiple_of(WIDEST_WAVE) + WIDEST_WAVE).min(most_threads);
            // Only a call alone multicasts its packets. It gets a copy too, which must land before the slot is used again.
            let sends_whole = !plan.shape.split_input
                && arguments.two_shot == 0
                && plan.senders.contains(arguments.comm.rank as usize);
            let is_for_all = [sends_whole, true].map(|it| it && plan.receivers.len() > 2);
            let multicast = is_for_all.map(|is_for_all| if is_for_all { self.multicast_offset } else { 0 });
            let argument = |comm| LlArgs { multicast, ..with_hops(argument(comm), plan) };
            self.launch(self.ll_kernel(work), [blocks, threads], stream, argument)
        }
    }

    /// Where the table of a buffer's views is, and its offset in them; zeros if no peer maps it.
    #[inline]
    pub(crate) fn views_of(&self, buffer: &Buffer) -> (u64, u64) {
        let views = |slot| self.geometry.0.state + self.geometry.views_offset(slot) as u64;
        buffer.window.map_or((0, 0), |(slot, offset)| (views(slot), offset as u64))
    }

    /// A collective's argument, and its number of blocks.
    #[inline(always)]
    pub(crate) fn describe(&self, work: &Collective) -> (CollectiveArgs, usize) {
        let Collective { call, plan, input, output, scale } = work;
        let ranks = self.geometry.ranks();
        let two_shot = plan.algorithm == Algorithm::TwoShot;
        let reduces = plan.shape.reduces;

        let share = tiled_share(plan.segment_bytes, plan.channels);
        let blocks = plan.segment_bytes.div_ceil(share).max(1);
        let slice = tiled_share(share, plan.owners.len());
        let whole = if two_shot { slice } else { share };
        let slot = if plan.protocol == Protocol::Ll {
            whole
        } else {
            whole.min(self.geometry.staging_slot_bytes(staging_slots(plan, ranks)))
        };
        let chunk = if two_shot { slot * plan.owners.len() } else { slot };

        let can_share = match self.can_share(work) {
            true if input.may_be_unmapped() || output.may_be_unmapped() => SHARES_ONCE_MAPPED as u32,
            can_share => can_share.into(),
        };
        let ((input_views, input_offset), (output_views, output_offset)) =
            (self.views_of(input), self.views_of(output));
        let first = |ranks: RankSet| ranks.0.trailing_zeros();
        let (scale, scale_bytes) = scale.words(call);
        let arguments = CollectiveArgs {
            comm: self.geometry.0,
            fingerprint: call.fingerprint().0,
            input: input.address,
            output: output.address,
            segment_bytes: plan.segment_bytes as u64,
            share_bytes: share as u64,
            input_stride: plan.input_stride() as u64,
            output_stride: plan.output_stride() as u64,
            scale,
            slot_bytes: slot as u32,
            first_sender: first(plan.senders),
            senders: plan.senders.len() as u32,
            first_receiver: first(plan.receivers),
            receivers: plan.receivers.len() as u32,
            non_owner: if plan.owners.len() < ranks { call.root } else { MAX_RANKS } as u32,
            two_shot: two_shot.into(),
            reduces: reduces.into(),
            op: call.op as u32,
            data_type: call.data_type as u32,
            scale_bytes,
            can_share,
            chunk_bytes: chunk as u64,
            chunks: share.div_ceil(chunk.max(1)) as u32,
            plain_sum_factor: plain_sum_factor(call, ranks),
            slice_bytes: if plan.shape.has_one_result() { slice as u64 } else { 0 },
            input_views,
            input_offset,
            output_views,
            output_offset,
            first_block: 0,
        };
        (arguments, blocks)
    }

    #[inline]
    fn bulk_kernel(&self, Collective { call, plan, .. }: &Collective) -> Kernel {
        let is_plain_sum = plan.shape.reduces && plain_sum_factor(call, self.geometry.ranks()) != 0.0;
        match (is_plain_sum, plan.senders.len(), call.data_type.size()) {
            (true, ..=2, _) => self.kernels.bulk_sum_2,
            (true, ..=4, _) => self.kernels.bulk_sum_4,
            (true, ..=8, _) => self.kernels.bulk_sum_8,
            (.., 1) => self.kernels.bulk_8_bits,
            (.., 2) => self.kernels.bulk_16_bits,
            (.., 4) => self.kernels.bulk_32_bits,
            _ => self.kernels.bulk_64_bits,
        }
    }

    #[inline]
    fn ll_kernel(&self, work: &Collective) -> Kernel {
        let is_whole = (work.input.address | work.output.address | work.plan.segment_bytes as u64).is_multiple_of(8)
            && (!work.plan.shape.reduces || plain_sum_factor(&work.call, self.geometry.ranks()) != 0.0);
        let kernels = &self.kernels;
        let [ragged, whole] = match (self.ll_shape(&work.call, &work.plan), self.geometry.ranks()) {
            (LlShape::Any, _) => [kernels.any_ll; 2],
            (LlShape::TwoShot, _) => [kernels.ragged_two_shot_8, kernels.two_shot_8],
            (LlShape::Reduction, 2) => [kernels.ragged_reduce_2, kernels.reduce_2],
            (LlShape::Reduction, _) => [kernels.ragged_reduce_8, kernels.reduce_8],
            (LlShape::Concatenation, 2) => [kernels.ragged_concatenate_2, kernels.concatenate_2],
            (LlShape::Concatenation, _) => [kernels.ragged_concatenate_8, kernels.concatenate_8],
        };
        if is_whole { whole } else { ragged }
    }

    #[inline]
    pub(crate) fn ll_shape(&self, call: &Call, plan: &Plan) -> LlShape {
        let (reduces, ranks) = (plan.shape.reduces, self.geometry.ranks());
        match plan.algorithm {
            _ if ranks > 8 || (reduces && call.op == Op::ScaledSum) => LlShape::Any,
            Algorithm::TwoShot => LlShape::TwoShot,
            Algorithm::OneShot if reduces => LlShape::Reduction,
            Algorithm::OneShot => LlShape::Concatenation,
        }
    }

    /// Whether the buffers that peers touch in zero-copy are mapped by them.
    #[inline]
    fn can_share(&self, work: &Collective) -> bool {
        let plan = &work.plan;
        let [peers_read, peers_write] = touched_by_peers(plan, self.geometry.0.rank as usize);
        // In an all-to-all in place, peers would overwrite segments that are yet to be sent.
        let is_exchange_in_place = plan.input_stride() != 0
            && plan.output_stride() != 0
            && work.input.address.abs_diff(work.output.address) < (plan.segment_bytes * self.geometry.ranks()) as u64;
        self.geometry.ranks() == 1
            || (work.plan.zero_copy
                && !is_exchange_in_place
                && (!peers_read || work.input.window.is_some())
                && (!peers_write || work.output.window.is_some()))
    }
}

/// Whether in zero-copy the peers read a rank's input, and whether they write its output.
#[inline]
pub fn touched_by_peers(plan: &Plan, rank: usize) -> [bool; 2] {
    let reduces = plan.shape.reduces;
    [
        plan.senders.contains(rank) && (reduces || plan.shape.has_one_result()),
        plan.receivers.contains(rank) && (!reduces || plan.shape.has_one_result()),
    ]
}

/// How many parts a staging area is cut into.
#[inline]
fn staging_slots(plan: &Plan, ranks: usize) -> usize {
    let has_shared_slot = !plan.shape.split_input && plan.receivers.len() > 1;
    match plan.algorithm {
        Algorithm::TwoShot if plan.shape.reduces => ranks,
        // Every peer reads a shared slot, so half an area makes a long enough step.
        _ if has_shared_slot => (ranks - 1).min(2),
        _ if plan.senders.len() == 1 => 1,
        _ => ranks - 1,
    }
}

/// Adds this rank's part in each hop of a collective in LL.
#[inline]
pub(crate) fn with_hops(call: CollectiveArgs, plan: &Plan) -> LlArgs {
    let (rank, two_shot) = (call.comm.rank, call.two_shot != 0);
    let (sends, receives) = (plan.senders.contains(rank as usize), plan.receivers.contains(rank as usize));
    let peers = |ranks: RankSet, applies: bool| if applies { ranks.without(rank as usize).words() } else { [0; 2] };
    let owners = RankSet::all(call.comm.ranks as usize);
    let step = |stride: u64| if two_shot { call.slot_bytes } else { stride as u32 };
    let (input_step, output_step) = (step(call.input_stride), step(call.output_stride));
    let sets = [
        peers(if two_shot { owners } else { plan.receivers }, sends),
        peers(plan.senders, true),
        peers(plan.receivers, two_shot),
        peers(if two_shot { owners } else { plan.senders }, receives && (two_shot || call.reduces == 0)),
    ];
    LlArgs {
        first_targets: sets[0][0],
        first_sources: sets[1][0],
        second_targets: sets[2][0],
        delivered: sets[3][0],
        upper_ranks: sets.map(|[_, upper]| upper as u8),
        input_step,
        output_step,
        own_input: rank * input_step,
        own_output: rank * output_step,
        keeps_own: (receives && (sends || two_shot)).into(),
        multicast: [0; 2],
        call,
    }
}

/// Dividing by a power of two and multiplying by its inverse give the same bits.
#[inline]
pub(crate) fn plain_sum_factor(call: &Call, ranks: usize) -> f32 {
    match (call.data_type, call.op) {
        (DataType::F32 | DataType::F16 | DataType::Bf16, Op::Sum) => 1.0,
        (DataType::F32 | DataType::F16 | DataType::Bf16, Op::Avg) if ranks.is_power_of_two() => 1.0 / ranks as f32,
        _ => 0.0,
    }
}
