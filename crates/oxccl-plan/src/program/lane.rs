//! A lane within its host: how data gets to the leader, and from it to the outputs.

use std::ops::Range;

use super::build::{Builder, CLOSING, FIRST_HOP};
use super::recipe::LaneRoom;
use super::steps::{Fold, Place};
use crate::{Collective, NetworkAlgorithm, Shape};

/// One piece of a lane.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    /// The rank whose segment it is, where there is one for each.
    pub owner: usize,
    /// Its number in the chunk.
    pub index: u32,
}

/// One rank's part in one lane. Pieces are named by their position in the lane, which is the same on all hosts.
pub(super) struct Lane<'a, 'b> {
    pub program: &'a mut Builder<'b>,
    pub shape: Shape,
    pub room: LaneRoom,
    number: usize,
    pub root_host: usize,
    pub pieces: Vec<Piece>,
    /// The positions that each host ends a reduce-scatter with, and starts an all-gather with.
    pub blocks: Vec<Range<usize>>,
    /// Where the leader has each piece now.
    pub held: Vec<Option<Place>>,
    /// Whether it has copied a piece that no put could read to the net buffer.
    pub is_staged: Vec<bool>,
    /// The phase of the next puts.
    pub now: usize,
}

impl<'a, 'b> Lane<'a, 'b> {
    pub fn new(program: &'a mut Builder<'b>, number: usize) -> Self {
        let Builder { recipe, layout, .. } = *program;
        let (shape, hosts, room) = (recipe.shape(), layout.hosts(), recipe.lane_room(layout));
        let root_host = layout.host_of(recipe.root);
        let (mut pieces, mut blocks) = (Vec::new(), vec![0..0; hosts]);
        for &host in &program.owning_hosts {
            let start = pieces.len();
            if shape.has_one_result() {
                pieces.push(Piece { owner: 0, index: (number * room.whole + start) as u32 });
            } else {
                let owners = layout.members(host).iter().skip(number).step_by(recipe.lanes);
                pieces.extend(owners.map(|&owner| Piece { owner, index: 0 }));
            }
            blocks[host] = start..pieces.len();
        }
        if (recipe.collective, recipe.algorithm) == (Collective::AllReduce, NetworkAlgorithm::OneShot) {
            blocks.fill(0..1);
        }
        let (held, is_staged) = (vec![None; pieces.len()], vec![false; pieces.len()]);
        Self { program, shape, room, number, root_host, pieces, blocks, held, is_staged, now: FIRST_HOP }
    }

    /// The leader's number on a host. A root leads the first lane of its result, which spares a small call a hop.
    fn local_leader(&self, host: usize) -> usize {
        let Builder { recipe, layout, local, .. } = *self.program;
        if recipe.is_replicated(layout) {
            return local;
        }
        let starts_at_root = host == self.root_host && self.shape.has_one_result();
        (self.number + if starts_at_root { layout.local_rank(recipe.root) } else { 0 }) % layout.members(host).len()
    }

    pub fn leader(&self, host: usize) -> usize {
        self.program.layout.members(host)[self.local_leader(host)]
    }

    pub fn leads(&self) -> bool {
        self.local_leader(self.program.host) == self.program.local
    }

    /// How many lanes the leader on a host has before this one.
    pub fn led_before(&self, host: usize) -> usize {
        self.number / self.program.layout.members(host).len()
    }

    /// An offset in this lane's part of the net buffer of the leader on `host`.
    pub fn net_offset(&self, host: usize, offset: usize) -> usize {
        self.led_before(host) * self.room.end + offset
    }

    pub fn own_net(&self, offset: usize) -> Place {
        Place::Net(self.net_offset(self.program.host, offset) as u32)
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
            (_, true) => only(self.pieces[position].owner),
            _ => 0..locals,
        }
    }

    /// Brings the host's inputs to the leader, which reduces them or notes where they are.
    pub fn collect(&mut self) {
        let (shape, whole) = (self.shape, self.room.whole);
        let Builder { recipe, layout, host, local, locals, .. } = *self.program;
        let (leader, led) = (self.local_leader(host), self.led_before(host));
        for position in 0..self.pieces.len() {
            let Piece { owner, index } = self.pieces[position];
            let place = [if shape.split_input { owner as u32 } else { 0 }, index];
            let slot = |sender: usize| match shape {
                Shape { split_output: true, .. } => sender,
                Shape { only_root_sends: true, .. } => led * whole + position,
                _ => (led * locals + sender) * whole + position,
            };
            let senders = self.takers(shape.only_root_sends, shape.split_output, position);
            self.program.stages[0] |= !self.program.variant.is_zero_copy && senders.clone().any(|it| it != leader);
            if leader != local {
                if senders.contains(&local) {
                    self.program.collect(local, leader, place, slot(local));
                }
                continue;
            }
            if recipe.is_replicated(layout) {
                let peers = (1..locals).map(|distance| ((local + distance) % locals) as u8);
                let outboxes = peers.map(|rank| Place::Outbox { rank, offset: local as u32 }).collect();
                self.program.add_move(0, 0, None, vec![Place::Input { rank: local as u8, segment: 0 }], outboxes);
            }
            let sources: Vec<_> = senders.map(|from| self.program.collect(from, leader, place, slot(from))).collect();
            let is_alone = locals == 1 && recipe.growth == 1 && !recipe.scales;
            if shape.reduces && layout.hosts() == 1 {
                let (fold, to) =
                    (Fold { reads_inputs: true, continues: false, is_final: true }, self.deliveries(position));
                self.program.add_move(FIRST_HOP, index, Some(fold), sources, to);
            } else if shape.reduces && !is_alone {
                let (fold, partial) =
                    (Fold { reads_inputs: true, continues: false, is_final: false }, self.partial(position));
                self.program.add_move(FIRST_HOP, index, Some(fold), sources, vec![partial]);
                self.held[position] = Some(partial);
            } else if let Some(&source) = sources.first() {
                self.held[position] = Some(source);
                if !shape.reduces {
                    self.deliver(position);
                }
            }
        }
    }

    /// Where the leader keeps its partial result of a piece.
    pub fn partial(&self, position: usize) -> Place {
        self.own_net(position * usize::from(self.program.recipe.growth))
    }

    /// Where the leader writes a finished piece, so that it reaches the outputs of its host.
    pub fn deliveries(&self, position: usize) -> Vec<Place> {
        let Builder { recipe, layout, variant, local, locals, .. } = *self.program;
        let mut receivers: Vec<_> = self.receivers(position).collect();
        receivers.retain(|&rank| rank == local || !recipe.is_replicated(layout));
        // Starting after this rank keeps the leaders from all writing to the same peer at once.
        receivers.sort_by_key(|&rank| (rank + locals - local - 1) % locals);
        let place = |rank: usize| match rank == local || variant.is_zero_copy {
            true => self.output(rank, position),
            false => Place::Outbox { rank: rank as u8, offset: self.delivery_slot(position) },
        };
        receivers.into_iter().map(place).collect()
    }

    /// Delivers a piece that the leader holds, behind the puts of this phase.
    pub fn deliver(&mut self, position: usize) {
        let (source, to) = (self.held[position].expect("the piece has come"), self.deliveries(position));
        self.program.add_move(self.now + 1, self.pieces[position].index, None, vec![source], to);
    }

    /// Adds the moves that take what the leader has staged for this rank.
    pub fn take_deliveries(&mut self) {
        let Builder { recipe, layout, variant, host, local, .. } = *self.program;
        if variant.is_zero_copy || recipe.is_replicated(layout) {
            return;
        }
        let leader = self.local_leader(host);
        for position in 0..self.pieces.len() {
            self.program.stages[1] |= self.receivers(position).any(|rank| rank != leader);
            if leader != local && self.receivers(position).contains(&local) {
                let (from, to) = (
                    Place::Inbox { rank: leader as u8, offset: self.delivery_slot(position) },
                    self.output(local, position),
                );
                self.program.add_move(CLOSING, self.pieces[position].index, None, vec![from], vec![to]);
            }
        }
    }

    fn receivers(&self, position: usize) -> Range<usize> {
        self.takers(self.shape.only_root_receives, self.shape.split_input, position)
    }

    fn output(&self, rank: usize, position: usize) -> Place {
        let segment = if self.shape.split_output { self.pieces[position].owner as u32 } else { 0 };
        Place::Output { rank: rank as u8, segment }
    }

    fn delivery_slot(&self, position: usize) -> u32 {
        if self.shape.split_input { 0 } else { (self.number * self.room.whole + position) as u32 }
    }
}
