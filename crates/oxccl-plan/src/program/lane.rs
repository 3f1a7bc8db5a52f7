//! A lane within its host: how data gets to the leader, and from it to the outputs.

use std::ops::Range;

use smallvec::smallvec;

use super::build::{Builder, CLOSING, FIRST_HOP};
use super::recipe::{LaneRoom, Recipe};
use super::steps::{Fold, Place, Places};
use crate::{Collective, HostLayout, NetworkAlgorithm, Shape};

/// A lane's pieces, as all ranks see them. They are named by their position in the lane.
pub(super) struct Cut {
    number: usize,
    pub room: LaneRoom,
    len: usize,
    /// The rank whose segment each piece is, where there is one for each.
    owners: Vec<usize>,
    /// The positions that each host ends a reduce-scatter with, and starts an all-gather with.
    pub blocks: Vec<Range<usize>>,
}

impl Cut {
    /// One for each lane. An all-to-all has none.
    pub fn all_of(recipe: &Recipe, layout: &HostLayout) -> Vec<Self> {
        if !recipe.has_data() || recipe.collective == Collective::AllToAll {
            return Vec::new();
        }
        let (has_one_result, room) = (recipe.shape().has_one_result(), recipe.lane_room(layout));
        let owning_hosts =
            if recipe.flows_whole() { vec![layout.host_of(recipe.root)] } else { recipe.tree(layout.hosts()).order() };
        let cut = |number| {
            let (mut len, mut owners, mut blocks) = (0, Vec::new(), vec![0..0; layout.hosts()]);
            for &host in &owning_hosts {
                if !has_one_result {
                    owners.extend(layout.members(host).iter().skip(number).step_by(recipe.lanes));
                }
                blocks[host] = len..if has_one_result { len + 1 } else { owners.len() };
                len = blocks[host].end;
            }
            if (recipe.collective, recipe.algorithm) == (Collective::AllReduce, NetworkAlgorithm::OneShot) {
                blocks.fill(0..1);
            }
            Self { number, room, len, owners, blocks }
        };
        (0..recipe.lanes).map(cut).collect()
    }
}

/// One rank's part in one lane.
pub(super) struct Lane<'a, 'b> {
    pub program: &'a mut Builder<'b>,
    pub cut: &'a Cut,
    pub shape: Shape,
    pub root_host: usize,
    /// The number of the leader on this host, and where the lane starts in its net buffer.
    own_leader: usize,
    own_start: usize,
    /// Where the leader has each piece now.
    pub held: Vec<Option<Place>>,
    /// Whether it has copied a piece that no put could read to the net buffer.
    pub is_staged: Vec<bool>,
    /// The phase of the next puts.
    pub now: usize,
}

impl<'a, 'b> Lane<'a, 'b> {
    pub fn new(program: &'a mut Builder<'b>, cut: &'a Cut) -> Self {
        let Builder { recipe, layout, host, .. } = *program;
        let (shape, root_host, (held, is_staged)) = (recipe.shape(), layout.host_of(recipe.root), Default::default());
        let mut lane =
            Self { program, cut, shape, root_host, own_leader: 0, own_start: 0, held, is_staged, now: FIRST_HOP };
        (lane.own_leader, lane.own_start) = (lane.local_leader(host), lane.net_start(host));
        if lane.leads() {
            (lane.held, lane.is_staged) = (vec![None; cut.len], vec![false; cut.len]);
        }
        lane
    }

    /// The leader's number on a host. A root leads the first lane of its result, which spares a small call a hop.
    fn local_leader(&self, host: usize) -> usize {
        let Builder { recipe, layout, local, .. } = *self.program;
        if recipe.is_replicated(layout) {
            return local;
        }
        let starts_at_root = host == self.root_host && self.shape.has_one_result();
        (self.cut.number + if starts_at_root { layout.local_rank(recipe.root) } else { 0 }) % layout.members(host).len()
    }

    pub fn leader(&self, host: usize) -> usize {
        self.program.layout.members(host)[self.local_leader(host)]
    }

    pub fn leads(&self) -> bool {
        self.own_leader == self.program.local
    }

    /// How many lanes the leader on a host has before this one.
    pub fn led_before(&self, host: usize) -> usize {
        self.cut.number / self.program.layout.members(host).len()
    }

    /// Where this lane starts in the net buffer of the leader on `host`.
    pub fn net_start(&self, host: usize) -> usize {
        self.led_before(host) * self.cut.room.end
    }

    pub fn own_net(&self, offset: usize) -> Place {
        Place::Net((self.own_start + offset) as u32)
    }

    /// The numbers in the chunk of the pieces of a run.
    pub fn pieces(&self, run: Range<usize>) -> Range<u32> {
        let first = self.cut.number * self.cut.room.whole;
        if self.shape.has_one_result() { (first + run.start) as u32..(first + run.end) as u32 } else { 0..1 }
    }

    /// Cuts positions into runs that one step can take: all of them if they are of one segment, or else each alone.
    fn runs(&self, positions: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = if self.shape.has_one_result() { positions.len().max(1) } else { 1 };
        positions.step_by(len).map(move |start| start..start + len)
    }

    /// The positions for which this host has [takers](Self::takers).
    fn taken(&self, only_root: bool, only_owner: bool) -> Range<usize> {
        match (only_root, only_owner) {
            (true, _) if self.program.host != self.root_host => 0..0,
            (false, true) => self.cut.blocks[self.program.host].clone(),
            _ => 0..self.cut.len,
        }
    }

    /// The ranks of this host that give a piece, or that get it.
    fn takers(&self, only_root: bool, only_owner: bool, position: usize) -> Range<usize> {
        let Builder { recipe, layout, host, locals, .. } = *self.program;
        let only = |rank| {
            let local = layout.local_rank(rank);
            if layout.host_of(rank) == host { local..local + 1 } else { 0..0 }
        };
        match (only_root, only_owner) {
            (true, _) => only(recipe.root),
            (_, true) => only(self.cut.owners[position]),
            _ => 0..locals,
        }
    }

    /// Brings the host's inputs to the leader, which reduces them or notes where they are.
    pub fn collect(&mut self) {
        let (shape, whole) = (self.shape, self.cut.room.whole);
        let Builder { recipe, layout, host, local, locals, .. } = *self.program;
        let (leader, led) = (self.own_leader, self.led_before(host));
        for run in self.runs(self.taken(shape.only_root_sends, shape.split_output)) {
            let (position, pieces) = (run.start, self.pieces(run.clone()));
            let segment = if shape.split_input { self.cut.owners[position] as u32 } else { 0 };
            let slot = |sender: usize| match shape {
                Shape { split_output: true, .. } => sender,
                Shape { only_root_sends: true, .. } => led * whole + position,
                _ => (led * locals + sender) * whole + position,
            };
            let senders = self.takers(shape.only_root_sends, shape.split_output, position);
            self.program.stages[0] |= !self.program.variant.is_zero_copy && senders.clone().any(|it| it != leader);
            if leader != local {
                if senders.contains(&local) {
                    self.program.collect(local, leader, segment, pieces, slot(local));
                }
                continue;
            }
            if recipe.is_replicated(layout) {
                let peers = (1..locals).map(|distance| ((local + distance) % locals) as u8);
                let outboxes = peers.map(|rank| Place::Outbox { rank, offset: local as u32 }).collect();
                let input = Place::Input { rank: local as u8, segment: 0 };
                self.program.add_move(0, 0..1, None, smallvec![input], outboxes);
            }
            let collect = |from| self.program.collect(from, leader, segment, pieces.clone(), slot(from));
            let sources: Places = senders.map(collect).collect();
            let is_alone = locals == 1 && recipe.growth == 1 && !recipe.scales;
            let fold = Some(Fold { reads_inputs: true, continues: false, is_final: layout.hosts() == 1 });
            if shape.reduces && layout.hosts() == 1 {
                self.program.add_move(FIRST_HOP, pieces, fold, sources, self.deliveries(position));
            } else if shape.reduces && !is_alone {
                self.program.add_move(FIRST_HOP, pieces, fold, sources, smallvec![self.partial(position)]);
                run.for_each(|position| self.held[position] = Some(self.partial(position)));
            } else {
                self.hold(run, sources[0], !shape.reduces);
            }
        }
    }

    /// Where the leader keeps its partial result of a piece.
    pub fn partial(&self, position: usize) -> Place {
        self.own_net(position * usize::from(self.program.recipe.growth))
    }

    /// Where the leader writes a finished piece, so that it reaches the outputs of its host.
    pub fn deliveries(&self, position: usize) -> Places {
        let Builder { recipe, layout, variant, local, .. } = *self.program;
        let Range { start, end } =
            if recipe.is_replicated(layout) { local..local + 1 } else { self.receivers(position) };
        let place = |rank: usize| match rank == local || variant.is_zero_copy {
            true => self.output(rank, position),
            false => Place::Outbox { rank: rank as u8, offset: self.delivery_slot(position) },
        };
        // Starting after this rank keeps the leaders from all writing to the same peer at once.
        let after = (local + 1).clamp(start, end);
        (after..end).chain(start..after).map(place).collect()
    }

    /// Notes that a run lies at `place`. If it is finished, it is delivered behind the puts of this phase.
    pub fn hold(&mut self, run: Range<usize>, place: Place, is_finished: bool) {
        (0..).zip(&mut self.held[run.clone()]).for_each(|(index, held)| *held = Some(place.plus(index)));
        if is_finished {
            let to = self.deliveries(run.start);
            self.program.add_move(self.now + 1, self.pieces(run), None, smallvec![place], to);
        }
    }

    /// Adds the moves that take what the leader has staged for this rank.
    pub fn take_deliveries(&mut self) {
        let Builder { recipe, layout, variant, local, .. } = *self.program;
        if variant.is_zero_copy || recipe.is_replicated(layout) {
            return;
        }
        let leader = self.own_leader;
        for run in self.runs(self.taken(self.shape.only_root_receives, self.shape.split_input)) {
            let receivers = self.receivers(run.start);
            self.program.stages[1] |= receivers.clone().any(|rank| rank != leader);
            if leader != local && receivers.contains(&local) {
                let from = Place::Inbox { rank: leader as u8, offset: self.delivery_slot(run.start) };
                let to = self.output(local, run.start);
                self.program.add_copy(CLOSING, self.pieces(run), from, to);
            }
        }
    }

    fn receivers(&self, position: usize) -> Range<usize> {
        self.takers(self.shape.only_root_receives, self.shape.split_input, position)
    }

    fn output(&self, rank: usize, position: usize) -> Place {
        let segment = if self.shape.split_output { self.cut.owners[position] as u32 } else { 0 };
        Place::Output { rank: rank as u8, segment }
    }

    fn delivery_slot(&self, position: usize) -> u32 {
        if self.shape.split_input { 0 } else { (self.cut.number * self.cut.room.whole + position) as u32 }
    }
}
