//! Launches the kernels of `kernels/experts.cu`.

use bytemuck::Zeroable;
use oxccl_plan::experts::{Combine, Dispatch, ExpertPlan, Halves, RouteLayout};
use oxccl_plan::{ExpertLayout, Fingerprint, TokenFormat};

use crate::driver::{Address, Kernel, Result, Stream};
use crate::kernels::experts_program;
use crate::launch::Engine;
use crate::layout::experts::{ExpertArgs, ExpertPeer};

/// Where an expert buffer is.
pub struct ExpertMemory<'a> {
    /// Every rank's window, or zero for those on other hosts.
    pub windows: &'a [usize],
    /// The place by which puts name a window's start.
    pub place: u64,
    /// [`ExpertLauncher::state_bytes`] of zeros that no peer touches.
    pub state: Address,
    /// The port channel's ring and counts, if there are other hosts.
    pub queue: Option<[Address; 2]>,
}

/// The kernels of one expert buffer.
pub struct ExpertLauncher {
    kernels: [Kernel; 2],
    /// What is the same in all calls.
    common: ExpertArgs,
}

impl ExpertLauncher {
    /// The tables of peers and of held senders, and a count for each block.
    pub fn state_bytes(plan: &ExpertPlan) -> usize {
        plan.peers.len() * size_of::<ExpertPeer>() + 8 * plan.held.len() + 4 * plan.blocks
    }

    /// It may wait for running kernels.
    ///
    /// # Safety
    /// The memory must be as the plan describes it, and last until every launch has run.
    pub unsafe fn load(engine: &Engine, plan: &ExpertPlan, memory: &ExpertMemory<'_>) -> Result<Self> {
        let (program, names) = experts_program(engine.device.info().block_threads);
        let kernels = engine.device.load(&program, names)?;
        let peers = plan.peers.iter().zip(memory.windows).map(|(peer, &window)| ExpertPeer {
            window: window as u64,
            inbox: (memory.windows[peer.holder] + peer.inbox) as u64,
            landing: (memory.windows[peer.carrier] + peer.landing) as u64,
            draft: peer.draft as u64,
            carrier: peer.carrier as u64,
            signaller: peer.local_rank.or(plan.peers[peer.holder].local_rank).expect("a holder is on this host") as u64,
            holder: memory.windows[peer.holder] as u64,
            round: peer.round as u64,
            sums: peer.sums as u64,
        });
        let peers: Vec<_> = peers.collect();
        let mut tables: Vec<u64> = bytemuck::cast_slice(&peers).into();
        tables.extend(plan.held.iter().map(|sender| sender.map_or(RouteLayout::NONE.into(), |it| it as u64)));
        // SAFETY: the state opens with room for the tables.
        unsafe { engine.write(memory.state, &tables) }?;
        let [ring, queue_counts] = memory.queue.unwrap_or_default();
        let common = ExpertArgs {
            window: memory.windows[plan.rank] as u64,
            place: memory.place,
            peers: memory.state,
            held: memory.state + size_of_val(&peers[..]) as u64,
            numbers: memory.state + size_of_val(&tables[..]) as u64,
            ring,
            queue_counts,
            areas: plan.areas as u64,
            area_bytes: plan.area_bytes as u64,
            message_bytes: plan.message_bytes as u64,
            outboxes: plan.outboxes as u64,
            outbox_bytes: plan.outbox_bytes as u64,
            relays: plan.relays as u64,
            outbox_rows: (plan.outbox_bytes / plan.row_bytes(TokenFormat::Plain)) as u32,
            return_slots: plan.return_slots as u32,
            sums: plan.sums as u32,
            rank: plan.rank as u32,
            ranks: peers.len() as u32,
            // Where the blocks alone load all links evenly, counterparts take their peers in the same order. A holder's
            // cache then serves all but the first reader of a row.
            first_rank: if plan.blocks.is_multiple_of(peers.len()) { 0 } else { plan.rank as u32 },
            rank_experts: plan.rank_experts() as u32,
            top_k: plan.shape.top_k as u32,
            hidden: plan.shape.hidden as u32,
            max_tokens: plan.shape.max_tokens as u32,
            block_tokens: plan.block_tokens as u32,
            header_bytes: plan.header_bytes as u32,
            data_type: plan.data_type as u32,
            ..ExpertArgs::zeroed()
        };
        Ok(Self { kernels: [kernels[0], kernels[1]], common })
    }

    /// The kernel and the argument of a dispatch.
    pub fn dispatch(&self, plan: &ExpertPlan, call: &Dispatch) -> ExpertLaunch {
        let arguments = ExpertArgs {
            input: call.input as u64,
            scales: call.scales as u64,
            ids: call.ids as u64,
            weights: call.weights as u64,
            output: call.output as u64,
            output_scales: call.output_scales as u64,
            output_ids: call.output_ids as u64,
            output_weights: call.output_weights as u64,
            sources: call.sources as u64,
            counts: call.counts as u64,
            scales_by_column: call.scales_by_column.into(),
            ..self.arguments(plan, call.layout, call.format, [call.tokens, call.room, call.route])
        };
        ExpertLaunch { kernel: self.kernels[0], blocks: plan.blocks, arguments }
    }

    /// The same for a combine.
    pub fn combine(&self, plan: &ExpertPlan, call: &Combine) -> ExpertLaunch {
        let arguments = ExpertArgs {
            input: call.input as u64,
            weights: call.weights as u64,
            output: call.output as u64,
            ..self.arguments(plan, call.layout, TokenFormat::Plain, [call.tokens, call.room, call.route])
        };
        ExpertLaunch { kernel: self.kernels[1], blocks: plan.blocks, arguments }
    }

    fn arguments(
        &self,
        plan: &ExpertPlan,
        layout: ExpertLayout,
        format: TokenFormat,
        [tokens, room, route]: [usize; 3],
    ) -> ExpertArgs {
        let parts = plan.route(layout);
        ExpertArgs {
            route: route as u64,
            bin_experts: plan.bin_experts(layout) as u32,
            rank_bins: plan.rank_bins(layout) as u32,
            row_bytes: plan.row_bytes(format) as u32,
            slot_bytes: plan.slot_bytes(format) as u32,
            tokens: tokens as u32,
            share: tokens.div_ceil(plan.blocks) as u32,
            room: room as u32,
            matrices: plan.matrices(layout) as u32,
            layout: layout as u32,
            format: format as u32,
            route_tag: plan.route_tag(layout, room),
            route_slots: parts.slots as u32,
            route_lists: parts.lists as u32,
            list_len: parts.list_len as u32,
            route_held: parts.held as u32,
            rounds: plan.rounds(layout) as u32,
            ..self.common
        }
    }
}

/// A dispatch or a combine that is ready to be enqueued.
pub struct ExpertLaunch {
    kernel: Kernel,
    blocks: usize,
    arguments: ExpertArgs,
}

impl Engine {
    /// Enqueues one half of a call, or both, as one launch.
    ///
    /// # Safety
    /// The call must be checked, and `stream` and its buffers valid until it has run.
    pub unsafe fn enqueue_experts(
        &mut self,
        launch: &ExpertLaunch,
        Fingerprint(fingerprint): Fingerprint,
        halves: Halves,
        stream: Stream,
    ) -> Result<()> {
        let (sends, receives) = (halves.sends().into(), halves.receives().into());
        let argument = |comm| ExpertArgs { comm, fingerprint, sends, receives, ..launch.arguments };
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe { self.launch(launch.kernel, [launch.blocks, self.device.info().block_threads], stream, argument) }
    }
}
