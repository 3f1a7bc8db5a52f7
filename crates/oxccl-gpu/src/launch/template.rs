//! A group's plan and programs, in the form that the executor reads.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use oxccl_plan::program::{self, Move, Phase, Place, Recipe, Variant};
use oxccl_plan::{Call, GroupPlan, HostLayout, Protocol, Schedule};

use crate::layout::*;

/// The kernels' `Passage`.
const INTO_STAGING: u8 = 1;
const OUT_OF_STAGING: u8 = 2;

/// A group's description, whose parts name one another by their offsets.
#[derive(Default)]
pub(crate) struct Description(pub Vec<u64>);

impl Description {
    pub fn push<T: Pod>(&mut self, items: &[T]) -> u32 {
        let (offset, bytes) = (size_of_val(&*self.0), bytemuck::cast_slice::<T, u8>(items));
        self.0.resize(self.0.len() + bytes.len().div_ceil(8), 0);
        bytemuck::cast_slice_mut::<u64, u8>(&mut self.0)[offset..][..bytes.len()].copy_from_slice(bytes);
        offset as u32
    }

    pub fn bytes(&self) -> u32 {
        size_of_val(&*self.0) as u32
    }

    pub fn at<T: Pod>(&mut self, offset: u32) -> &mut T {
        bytemuck::from_bytes_mut(
            &mut bytemuck::cast_slice_mut::<u64, u8>(&mut self.0)[offset as usize..][..size_of::<T>()],
        )
    }

    fn push_program(&mut self, recipe: &Recipe, variant: Variant, phases: &[Phase]) -> u32 {
        let encode = |phase: &Phase| {
            let moves: Vec<_> = phase.moves.iter().map(|step| self.push_move(recipe, variant, step)).collect();
            let waits: Vec<_> =
                phase.waits.iter().map(|wait| WaitStep { signal: wait.signal, peer: wait.peer }).collect();
            let put = |&program::Put { peer, source, pieces, to, signal, .. }: &program::Put| PutStep {
                peer,
                from: place_args(&source).offset,
                to,
                pieces,
                signal: signal.map_or(0, |it| it + 1),
            };
            PhaseArgs {
                waits: self.push(&waits),
                wait_count: waits.len() as u32,
                moves: self.push(&moves),
                move_count: moves.len() as u32,
                puts: self.push(&phase.puts.iter().map(put).collect::<Vec<_>>()),
                put_count: phase.puts.len() as u32,
                pieces: phase.moves.iter().map(|step| step.pieces).sum(),
                exchanges: phase.exchanges.into(),
                read_pieces: phase.moves.iter().map(|step| step.pieces * step.sources.len() as u32).sum(),
            }
        };
        let mut phases: Vec<_> = phases.iter().map(encode).collect();
        if let Some(last) = phases.iter_mut().rfind(|phase| phase.exchanges != 0) {
            last.exchanges = CLOSING_EXCHANGE as u32;
        }
        self.push(&phases)
    }

    /// One phase that has the moves of all.
    fn push_schedule(&mut self, Schedule { recipe, programs, .. }: &Schedule, rank: usize) -> u32 {
        let mut moves = Vec::new();
        for (lag, phase) in programs[rank].phases.iter().enumerate() {
            let encode = |step| MoveStep { lag: lag as u8, ..self.push_move(recipe, Variant::default(), step) };
            moves.extend(phase.moves.iter().map(encode));
        }
        let phase = PhaseArgs {
            moves: self.push(&moves),
            move_count: moves.len() as u32,
            pieces: moves.iter().map(|step| step.pieces).sum(),
            exchanges: 1,
            ..PhaseArgs::zeroed()
        };
        self.push(&[phase])
    }

    fn push_move(&mut self, recipe: &Recipe, variant: Variant, step: &Move) -> MoveStep {
        let places: Vec<_> = step.sources.iter().chain(&step.destinations).map(place_args).collect();
        let flags = step.fold.map_or(0, |fold| {
            MOVE_FOLDS
                | (usize::from(fold.reads_inputs) * MOVE_READS_INPUTS)
                | (usize::from(fold.is_final) * MOVE_IS_FINAL)
        });
        let passage = match step.destinations[..] {
            _ if variant.is_zero_copy => 0,
            [Place::Output { .. }] => OUT_OF_STAGING,
            [_, Place::Output { .. }] => INTO_STAGING,
            _ => 0,
        };
        let [from, to] = step.growths(recipe.growth.into()).map(|growth| growth as u8);
        let carries_wide_sum = recipe.growth > 1 && step.fold.is_some_and(|fold| fold.continues);
        MoveStep {
            first: step.first,
            pieces: step.pieces,
            places: self.push(&places),
            sources: step.sources.len() as u8,
            destinations: step.destinations.len() as u8,
            flags: flags as u8,
            passage,
            growths: [from, to, if carries_wide_sum { recipe.growth } else { 0 }],
            lag: 0,
        }
    }
}

fn place_args(place: &Place) -> PlaceArgs {
    let (area, rank, offset) = match *place {
        Place::Input { rank, segment } => (AREA_INPUT, rank, segment),
        Place::Output { rank, segment } => (AREA_OUTPUT, rank, segment),
        Place::Inbox { rank, offset } => (AREA_INBOX, rank, offset),
        Place::Outbox { rank, offset } => (AREA_OUTBOX, rank, offset),
        Place::Net(offset) => (AREA_NET, 0, offset),
        Place::Multicast(offset) => (AREA_MULTICAST, 0, offset),
    };
    PlaceArgs { offset, area: area as u16, rank: rank.into() }
}

/// All of a group's description that follows from its calls, without their buffers.
pub struct Template {
    pub(crate) description: Description,
    /// For each call, where its `CallArgs` and its bucket's `BucketArgs` are.
    pub(crate) slots: Vec<[u32; 2]>,
    pub(crate) plan: GroupPlan,
}

impl Template {
    /// For `rank`, which is numbered among all.
    pub fn new(calls: &[Call], plan: GroupPlan, layout: &HostLayout, rank: usize) -> Self {
        let (mut description, mut slots, mut programs) =
            (Description::default(), vec![[0; 2]; calls.len()], HashMap::new());
        description.push(&[Group::zeroed()]);
        let mut buckets = Vec::new();
        for bucket in &plan.buckets {
            let recipe = bucket.plan.recipe;
            let variants = [0, 1, 2, 3].map(|index| {
                let is_zero_copy = index % 2 == 1 && bucket.may_share;
                let recipe = Recipe { runs_ahead: index >= 2 && plan.may_run_ahead(), ..recipe };
                let schedule = bucket.scheduled.as_ref().map(|plan| &*plan.schedule);
                *programs.entry((recipe, is_zero_copy, schedule.map(|it| it.name))).or_insert_with(|| {
                    if let Some(schedule) = schedule {
                        return (description.push_schedule(schedule, rank), 1);
                    }
                    let variant = Variant { is_zero_copy, puts_input: false };
                    let phases = recipe.program(layout, rank, variant).phases;
                    (description.push_program(&recipe, variant, &phases), phases.len() as u32)
                })
            });
            let entry = |&(number, start): &(usize, usize)| {
                let call = Call { max_blocks: 0, ..calls[number] }.fingerprint().0;
                CallArgs { call, start: start as u64, ..CallArgs::zeroed() }
            };
            let (entries, footprint) =
                (description.push(&bucket.calls.iter().map(entry).collect::<Vec<_>>()), bucket.footprint(layout));
            buckets.push(description.push(&[BucketArgs {
                phases: variants.map(|(phases, _)| phases),
                phase_counts: variants.map(|(_, count)| count),
                calls: entries,
                call_count: bucket.calls.len() as u32,
                chunk_pieces: footprint.chunk as u32,
                staging_pieces: footprint.staging as u32,
                output_segments: recipe.shape().segments(rank, recipe.root, layout.ranks())[1] as u32,
                lag: bucket.scheduled.as_ref().map_or(0, |plan| plan.schedule.programs[rank].phases.len() as u32 - 1),
                ..BucketArgs::zeroed()
            }]));
            for (offset, &(number, _)) in (entries..).step_by(size_of::<CallArgs>()).zip(&bucket.calls) {
                slots[number] = [offset, buckets[buckets.len() - 1]];
            }
        }
        let task = |task: &oxccl_plan::Task| TaskArgs {
            begin: task.range.start as u64,
            end: task.range.end as u64,
            piece_bytes: task.piece_bytes.map(|bytes| bytes as u32),
            bucket: buckets[task.bucket],
            uses_ll: (task.protocol == Protocol::Ll).into(),
            lead_root: task.lead.map_or(0, |lead| lead.root as u32 + 1),
            lead_bytes: task.lead.map_or(0, |lead| lead.bytes as u32),
        };
        let first_of = |channel| plan.tasks.partition_point(|task| task.channel < channel) as u32;
        *description.at(0) = Group {
            calls: calls.len() as u32,
            ranks: layout.ranks() as u32,
            task_starts: description.push(&(0..=plan.channels()).map(first_of).collect::<Vec<_>>()),
            collective_blocks: plan.channels() as u32,
            helpers: plan.helpers as u64,
            tasks: description.push(&plan.tasks.iter().map(task).collect::<Vec<_>>()),
            ..Group::zeroed()
        };
        Self { description, slots, plan }
    }
}
