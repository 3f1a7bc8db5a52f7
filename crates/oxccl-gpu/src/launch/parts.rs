//! A group's parts, in the form that the hand-written code reads.

use bytemuck::Zeroable;
use oxccl_plan::{Fingerprint, Part, Protocol};

use crate::driver::Kernel;
use crate::launch::Engine;
use crate::launch::collective::{Collective, GroupCall, LlShape, with_hops};
use crate::launch::template::Description;
use crate::layout::{CollectiveArgs, Group, JoinedCall, PartArgs, PartEntry};
use crate::memory::geometry::tiled_share;

impl Engine {
    /// The kernel for parts that have no transfers beside them. Every kernel exchanges the same packets.
    pub(super) fn kernel_for(&self, parts: &[Part]) -> Kernel {
        let has = |shape| parts.iter().any(|part| self.ll_shape(&part.call, &part.plan) == shape);
        if has(LlShape::Any) || parts.iter().any(|part| part.plan.protocol == Protocol::Staged) {
            self.kernels.parts
        } else if self.geometry.ranks() > 2 || has(LlShape::TwoShot) {
            self.kernels.small_parts_8
        } else {
            self.kernels.small_parts_2
        }
    }

    /// Ends a description that has its transfers. Gives the blocks that the parts take, and the length of what all
    /// blocks must read.
    pub(super) fn describe_parts(
        &self,
        description: &mut Description,
        Fingerprint(fingerprint): Fingerprint,
        parts: &[Part],
        calls: &[GroupCall],
    ) -> (usize, u32) {
        let share_of = |part: &Part| tiled_share(part.plan.segment_bytes, part.plan.channels);
        let blocks_of = |part: &Part| {
            part.first_channel..part.first_channel + part.plan.segment_bytes.div_ceil(share_of(part)).max(1)
        };
        let blocks = parts.iter().map(|part| blocks_of(part).end).max().unwrap_or(0);
        let mut starts = vec![0u32; blocks + 1];
        parts.iter().flat_map(blocks_of).for_each(|block| starts[block + 1] += 1);
        (0..blocks).for_each(|block| starts[block + 1] += starts[block]);
        let task_starts = description.push(&starts);
        let tasks = description.push(&vec![PartEntry::zeroed(); starts[blocks] as usize]);
        let (common_bytes, group) = (description.bytes(), description.at::<Group>(0));
        let (calls_count, collective_blocks) = (calls.len() as u32, blocks as u32);
        *group = Group { fingerprint, calls: calls_count, collective_blocks, task_starts, tasks, ..*group };

        for part in parts {
            let GroupCall { input, output, scale, .. } = calls[part.calls[0].0];
            let work = Collective { call: part.call, plan: part.plan, input, output, scale };
            let (first_block, uses_ll) = (part.first_channel as u64, part.plan.protocol == Protocol::Ll);
            let arguments = CollectiveArgs { fingerprint, first_block, ..self.describe(&work).0 };
            let shape = if uses_ll { self.ll_shape(&part.call, &part.plan) as u64 } else { u64::MAX };
            let args = description.push(&[PartArgs { ll: with_hops(arguments, &part.plan), shape }]);
            let (joined, first_call) = (if uses_ll { &part.calls[..] } else { &[] }, description.bytes());
            for &(number, start) in joined {
                let GroupCall { call, input, output, .. } = &calls[number];
                let (start, bytes) = (start as u32, call.segment_bytes() as u32);
                description.push(&[JoinedCall { start, bytes, input: input.address, output: output.address }]);
            }
            for (block, begin) in blocks_of(part).zip((0..).step_by(share_of(part))) {
                let first = joined.partition_point(|&(_, start)| start <= begin).saturating_sub(1);
                let end = joined.partition_point(|&(_, start)| start < begin + share_of(part));
                let calls = first_call + (first * size_of::<JoinedCall>()) as u32;
                *description.at(tasks + starts[block] * size_of::<PartEntry>() as u32) =
                    PartEntry { args, calls, call_count: (end - first) as u32 };
                starts[block] += 1;
            }
        }
        (blocks, common_bytes)
    }
}
