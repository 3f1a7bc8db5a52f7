//! One channel's way through its tasks, chunk by chunk and phase by phase.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use oxccl_plan::program::{Move, Phase, Place};
use oxccl_plan::{Bucket, Fault, GroupPlan, RankSet, Round, Rounds, Task};
use oxccl_proxy::{Port, Span, Ticket};

use super::{Context, Group};
use crate::kernel::{Run, Store};
use crate::stepper::Stepper;
use crate::windows::{self, Windows};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The next task is yet to start.
    Opening,
    AwaitsHeaders,
    /// The next phase is yet to run.
    Running,
    AwaitsExchange,
}

pub(super) struct Channel {
    number: usize,
    /// These last from group to group: its tasks with headers, its exchanges, and its chunks across hosts.
    headers: u64,
    exchanges: u64,
    rounds: Rounds,
    round: Round,
    tasks: Range<usize>,
    stage: Stage,
    /// Where the chunk starts in the bucket, and its next phase.
    begin: usize,
    phase: usize,
    is_zero_copy: bool,
    /// For each of the host's ranks: its scalar, and its input and output if they are shared.
    scales: Vec<u64>,
    buffers: Vec<[*mut u8; 2]>,
    /// The puts that are not known to be done, and whether one of them reads the input.
    unsent: Vec<Ticket>,
    sends_input: bool,
    /// Whom it waits for, on this host and on another.
    pub missing: RankSet,
    pub remote_peer: Option<usize>,
}

impl Channel {
    pub fn new(number: usize) -> Self {
        let (scales, buffers, unsent, missing) = Default::default();
        Self {
            number,
            headers: 0,
            exchanges: 0,
            rounds: Rounds::default(),
            round: Round::default(),
            tasks: 0..0,
            stage: Stage::Opening,
            begin: 0,
            phase: 0,
            is_zero_copy: false,
            scales,
            buffers,
            unsent,
            sends_input: false,
            missing,
            remote_peer: None,
        }
    }

    pub fn start(&mut self, plan: &GroupPlan) {
        let [first, end] = [0, 1].map(|after| plan.tasks.partition_point(|task| task.channel < self.number + after));
        self.tasks = first..end;
    }

    pub fn is_busy(&self) -> bool {
        !self.tasks.is_empty() || !self.unsent.is_empty()
    }

    /// Goes on until it must wait or a chunk has ended, and says whether anything moved.
    ///
    /// # Safety
    /// The group must be the one that was started, with valid buffers.
    pub unsafe fn advance(
        &mut self,
        group: &Group,
        context: &mut Context,
        mut port: Option<&mut Port<'_>>,
        stepper: &Stepper,
        windows: &Windows,
    ) -> Result<bool, Fault> {
        let (unsent, mut moved) = (self.unsent.len(), false);
        self.unsent.retain(|&ticket| !port.as_ref().is_some_and(|port| port.is_done(ticket)));
        self.sends_input &= !self.unsent.is_empty();
        while let Some(task) = group.compiled.plan.tasks[self.tasks.clone()].first() {
            let bucket = &group.compiled.buckets[task.bucket];
            let program = &bucket.programs[usize::from(self.round.runs_ahead)][usize::from(self.is_zero_copy)];
            let phase = program.phases.get(self.phase);
            match (self.stage, phase) {
                (Stage::Opening, _) => self.open(group, task, context, stepper),
                (Stage::AwaitsHeaders, _) if self.take_headers(group, context, windows) => self.stage = Stage::Running,
                (Stage::AwaitsExchange, _) if self.has_exchanged(context) => {
                    self.distrust_withdrawn(stepper)?;
                    (self.stage, self.phase) = (Stage::Running, self.phase + 1);
                }
                // In place, a move could overwrite what a put has yet to read.
                (Stage::Running, Some(phase)) if self.have_signals_come(phase, context) && !self.sends_input => {
                    // SAFETY: passed on from the caller.
                    unsafe { self.run(group, task, phase, context, port.as_deref_mut(), stepper) }?;
                }
                (Stage::Running, None) => {
                    (self.begin, self.phase) = (self.begin + bucket.chunk_pieces * self.piece_bytes(task), 0);
                    if self.begin >= task.range.end {
                        (self.tasks.start, self.stage) = (self.tasks.start + 1, Stage::Opening);
                    } else {
                        self.open_round(group, task, context);
                    }
                    return Ok(true);
                }
                _ => break,
            }
            moved = true;
        }
        Ok(moved || self.unsent.len() < unsent)
    }

    fn piece_bytes(&self, task: &Task) -> usize {
        task.piece_bytes[usize::from(self.is_zero_copy)]
    }

    fn open_round(&mut self, group: &Group, task: &Task, Context { net, call_number, .. }: &Context) {
        self.round = self.rounds.open(&net.layout, self.number, task.lead, (group.fingerprint, *call_number));
    }

    /// On a single host the ranks have compared their groups already, so most tasks have no use for headers.
    fn open(&mut self, group: &Group, task: &Task, context: &Context, stepper: &Stepper) {
        let (bucket, memory) = (&group.compiled.plan.buckets[task.bucket], &context.memory);
        let (recipe, own) = (&bucket.plan.recipe, &group.calls[bucket.calls[0].0]);
        (self.begin, self.phase, self.is_zero_copy, self.stage) = (task.range.start, 0, false, Stage::Running);
        self.open_round(group, task, context);
        self.scales.resize(memory.ranks, 0);
        self.scales[memory.rank] = own.scale;
        if memory.ranks == 1 || !(bucket.may_share || recipe.scales || group.compiled.layout.hosts() > 1) {
            return;
        }
        self.headers += 1;
        let header = &memory.flags(memory.rank, self.number).headers[self.headers as usize % 2];
        let buffers = [own.input, own.output];
        let can_share = bucket.may_share
            && recipe.can_share(
                &group.compiled.layout,
                &own.call,
                buffers.map(|it| (it.address.addr(), it.window.is_some())),
            );
        header.scale.store(own.scale, Relaxed);
        header.can_share.store(can_share.into(), Relaxed);
        header
            .places
            .iter()
            .zip(&buffers)
            .for_each(|(place, buffer)| place.store(windows::WindowPosition::of(buffer).0, Relaxed));
        header.tag.store(group.fingerprint.in_round(self.headers), Release);
        self.await_peers(Stage::AwaitsHeaders, stepper);
    }

    fn await_peers(&mut self, stage: Stage, stepper: &Stepper) {
        (self.stage, self.missing) = (stage, stepper.peers);
        stepper.peers.iter().for_each(|peer| stepper.presence(peer).ring(stepper.rank));
    }

    /// The header of another call never comes, and the control plane finds out why.
    fn take_headers(&mut self, group: &Group, Context { memory, .. }: &Context, windows: &Windows) -> bool {
        let (number, count) = (self.number, self.headers);
        let header = |rank| &memory.flags(rank, number).headers[count as usize % 2];
        let tag = group.fingerprint.in_round(count);
        self.missing = self.missing.iter().filter(|&peer| header(peer).tag.load(Acquire) != tag).collect();
        if !self.missing.is_empty() {
            return false;
        }
        self.is_zero_copy = (0..memory.ranks).all(|rank| header(rank).can_share.load(Relaxed) != 0);
        self.buffers.clear();
        for rank in 0..memory.ranks {
            self.scales[rank] = header(rank).scale.load(Relaxed);
            let resolve =
                |side: usize| windows.resolve(rank, windows::WindowPosition(header(rank).places[side].load(Relaxed)));
            self.buffers.push([0, 1].map(|side| resolve(side).unwrap_or_default()));
        }
        true
    }

    fn has_exchanged(&mut self, Context { memory, .. }: &Context) -> bool {
        let is_behind = |&peer: &usize| memory.flags(peer, self.number).exchanges.load(Acquire) < self.exchanges;
        self.missing = self.missing.iter().filter(is_behind).collect();
        self.missing.is_empty()
    }

    /// A peer that has given up may have let its buffer change while it was being read.
    fn distrust_withdrawn(&self, stepper: &Stepper) -> Result<(), Fault> {
        let is_in_doubt = self.is_zero_copy && stepper.peers.iter().any(|peer| stepper.presence(peer).has_withdrawn());
        if is_in_doubt { Err(Fault::Aborted) } else { Ok(()) }
    }

    fn have_signals_come(&mut self, phase: &Phase, Context { net, .. }: &Context) -> bool {
        let Round { signals, value, .. } = self.round;
        let absent = phase.waits.iter().find(|wait| net.signal(signals + 8 * wait.signal as usize) != value);
        self.remote_peer = absent.map(|wait| wait.peer as usize);
        absent.is_none()
    }

    /// All of a phase but its waits.
    unsafe fn run(
        &mut self,
        group: &Group,
        task: &Task,
        phase: &Phase,
        context: &mut Context,
        port: Option<&mut Port<'_>>,
        stepper: &Stepper,
    ) -> Result<(), Fault> {
        let (bucket, piece) = (&group.compiled.plan.buckets[task.bucket], self.piece_bytes(task));
        let end = task.range.end.min(self.begin + group.compiled.buckets[task.bucket].chunk_pieces * piece);
        let clip =
            |first: u32, pieces: u32| [first, first + pieces].map(|at| end.min(self.begin + at as usize * piece));
        for step in &phase.moves {
            // SAFETY: passed on from the caller.
            unsafe { self.carry_out(group, bucket, step, clip(step.first, step.pieces), piece, context) };
        }
        if let Some(port) = port.filter(|_| !phase.puts.is_empty()) {
            self.distrust_withdrawn(stepper)?;
            let (net, round) = (&context.net, self.round);
            let data = |pieces: u32| round.data + pieces as usize * piece;
            for put in &phase.puts {
                let source = match put.source {
                    Place::Net(offset) => {
                        Span { address: net.address + data(offset), bytes: put.pieces as usize * piece }
                    }
                    place => {
                        let ([from, to], own) = (clip(put.first, put.pieces), &group.calls[bucket.calls[0].0]);
                        let Place::Input { segment, .. } = place else { unreachable!("a put reads no {place:?}") };
                        self.sends_input = true;
                        Span {
                            address: own.input.address.addr() + segment as usize * bucket.bytes + from,
                            bytes: to - from,
                        }
                    }
                };
                let signal = put.signal.map(|signal| (round.signals + 8 * signal as usize, round.value));
                // SAFETY: the channel is busy until the put is done, and the checker has proved that its source stays.
                self.unsent
                    .push(unsafe { net.put(port, [put.peer as usize, self.number], source, data(put.to), signal) });
            }
        }
        if phase.exchanges {
            self.exchanges += 1;
            context.memory.flags(context.memory.rank, self.number).exchanges.store(self.exchanges, Release);
            self.await_peers(Stage::AwaitsExchange, stepper);
        } else {
            self.phase += 1;
        }
        Ok(())
    }

    /// Does a move on bytes `start` to `end` of its bucket, call by call.
    unsafe fn carry_out(
        &self,
        group: &Group,
        bucket: &Bucket,
        step: &Move,
        [start, end]: [usize; 2],
        piece: usize,
        context: &mut Context,
    ) {
        let Context { memory, net, calculator, sources, targets, .. } = context;
        let (growth, net_data) = (bucket.plan.recipe.growth, net.address + self.round.data);
        let [source_growth, target_growth] = step.growths(growth.into()).map(|growth| growth as usize);
        let first = bucket.calls.partition_point(|&(_, at)| at <= start).saturating_sub(1);
        for &(number, at) in bucket.calls[first..].iter().take_while(|&&(_, at)| at < end) {
            let own = &group.calls[number];
            let (from, to) = (start.max(at), end.min(at + own.call.segment_bytes()));
            if from >= to {
                continue;
            }
            let address = |place: &Place, growth: usize| {
                let staged = |offset: u32| offset as usize * piece + (from - start) * growth;
                let in_buffer = |rank: u8, side: usize, segment: u32| {
                    let own_buffer = [own.input.address, own.output.address][side];
                    let buffer = if usize::from(rank) == memory.rank {
                        own_buffer
                    } else {
                        self.buffers[usize::from(rank)][side]
                    };
                    buffer.wrapping_add(segment as usize * own.call.segment_bytes() + from - at)
                };
                match *place {
                    Place::Input { rank, segment } => in_buffer(rank, 0, segment),
                    Place::Output { rank, segment } => in_buffer(rank, 1, segment),
                    Place::Inbox { offset, .. } => {
                        memory.staging(memory.rank, self.number, self.exchanges).wrapping_add(staged(offset))
                    }
                    Place::Outbox { rank, offset } => {
                        memory.staging(rank.into(), self.number, self.exchanges + 1).wrapping_add(staged(offset))
                    }
                    Place::Net(offset) => (net_data + staged(offset)) as *mut u8,
                    Place::Multicast(_) => unreachable!("only GPUs have schedules"),
                }
            };
            // An output that has just been read as the input is in the cache anyway.
            let streams =
                |place: &Place| matches!(place, Place::Output { .. }) && own.input.address != own.output.address;
            let store = |place| if streams(place) { Store::for_bytes(bucket.bytes) } else { Store::Cached };
            sources.clear();
            sources.extend(step.sources.iter().map(|place| address(place, source_growth).cast_const()));
            targets.clear();
            targets.extend(step.destinations.iter().map(|place| (address(place, target_growth), store(place))));
            let (call, scales) = (&own.call, &self.scales[..]);
            // SAFETY: the caller vouches for the buffers, and the checker has proved that the rest is within bounds.
            unsafe {
                calculator.apply(&Run {
                    call,
                    fold: step.fold,
                    growth: growth.into(),
                    bytes: to - from,
                    sources,
                    targets,
                    scales,
                })
            };
        }
    }
}
