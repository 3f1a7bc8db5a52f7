//! Turns flows into programs.
//!
//! Staged data can be read only in the phase after it was written. So an input leaves as late as it may, and reaches its
//! fold together with the other terms.

use super::Schedule;
use super::flow::{Demand, Flow};
use super::timing::Timing;
use crate::Links;
use crate::program::{Fold, Footprint, Move, Phase, Place, Program, Recipe};

/// Flow `i` is for demand `i` modulo their number.
pub(super) fn schedule(recipe: Recipe, links: &Links, demands: &[Demand], flows: &[Flow]) -> Schedule {
    let mut programs = Programs::new(recipe, links);
    for (number, demand) in demands.iter().enumerate() {
        let mut own: Vec<_> = flows.iter().skip(number).step_by(demands.len()).collect();
        own.sort_unstable();
        // Pieces with the same flow move as one.
        programs.pieces = [0, 0];
        for alike in own.chunk_by(|a, b| a == b) {
            programs.pieces = [programs.pieces[0] + programs.pieces[1], alike.len() as u32];
            programs.add_flow(demand, alike[0]);
        }
    }
    let is_direct = |flow: &Flow| {
        flow.folds().count() <= 1
            && flow.inputs.iter().all(|path| path.len() <= 2)
            && flow.spread.iter().all(|hop| hop[0] == flow.spread[0][0])
    };
    programs.finish(if flows.iter().all(is_direct) { "direct" } else { "forwarded" }, flows.len() / demands.len())
}

/// All ranks' programs while they are being written.
pub(super) struct Programs<'a> {
    recipe: Recipe,
    links: &'a Links,
    /// By phase, and then by rank.
    moves: Vec<Vec<Vec<Move>>>,
    /// By phase, and then by edge.
    traffic: Vec<Vec<u32>>,
    /// The pieces of each rank's staging memory that are taken.
    pub staged: Vec<u32>,
    /// The first piece of the moves to come, and how many they have.
    pub pieces: [u32; 2],
}

impl<'a> Programs<'a> {
    pub fn new(recipe: Recipe, links: &'a Links) -> Self {
        Self { recipe, links, moves: Vec::new(), traffic: Vec::new(), staged: vec![0; links.ranks], pieces: [0, 0] }
    }

    fn reach(&mut self, phase: usize) {
        let phases = self.moves.len().max(phase + 1);
        self.moves.resize(phases, vec![Vec::new(); self.links.ranks]);
        self.traffic.resize(phases, vec![0; self.links.capacities.len()]);
    }

    pub fn add_move(&mut self, (phase, rank): (usize, usize), fold: Option<Fold>, sources: Vec<Place>, to: Vec<Place>) {
        self.reach(phase);
        let [first, pieces] = self.pieces;
        self.moves[phase][rank].push(Move { first, pieces, fold, sources: sources.into(), destinations: to.into() });
    }

    pub fn add_traffic(&mut self, phase: usize, edges: impl IntoIterator<Item = usize>, pieces: u32) {
        self.reach(phase);
        edges.into_iter().for_each(|edge| self.traffic[phase][edge] += pieces);
    }

    /// Makes room for one hop. Gives where the sender writes, and where the receiver reads in the next phase.
    fn add_hop(&mut self, phase: usize, [from, to]: [usize; 2], growth: u8) -> [Place; 2] {
        let (offset, pieces) = (self.staged[to], self.pieces[1] * u32::from(growth));
        self.staged[to] += pieces;
        self.add_traffic(phase, self.links.way(from, to), pieces);
        [Place::Outbox { rank: to as u8, offset }, Place::Inbox { rank: from as u8, offset }]
    }

    fn add_flow(&mut self, demand: &Demand, flow: &Flow) {
        let input = |rank: usize| Place::Input { rank: rank as u8, segment: demand.segments[0] };
        if let Some(source) = demand.source {
            return self.add_spread(demand, flow, (0, source), None, vec![input(source)]);
        }
        // The running sum takes one hop from each fold to the next.
        let folds: Vec<_> = flow.folds().collect();
        let earliest = |(number, (_, paths)): (usize, &(usize, &[Vec<usize>]))| {
            paths.iter().map(|path| (path.len() - 1).saturating_sub(number)).max()
        };
        let start = folds.iter().enumerate().filter_map(earliest).max().unwrap_or(0);
        let mut carried = None;
        for (number, &(adder, paths)) in folds.iter().enumerate() {
            let (phase, mut sources) = (start + number, Vec::from_iter(carried));
            for path in paths {
                let mut place = input(path[0]);
                for (phase, hop) in (phase + 1 - path.len()..).zip(path.windows(2)) {
                    let [outbox, inbox] = self.add_hop(phase, [hop[0], hop[1]], 1);
                    self.add_move((phase, hop[0]), None, vec![place], vec![outbox]);
                    place = inbox;
                }
                sources.push(place);
            }
            let fold = Fold { reads_inputs: true, continues: number > 0, is_final: number + 1 == folds.len() };
            let Some(&(next, _)) = folds.get(number + 1) else {
                return self.add_spread(demand, flow, (phase, adder), Some(fold), sources);
            };
            let [outbox, inbox] = self.add_hop(phase, [adder, next], self.recipe.growth);
            self.add_move((phase, adder), Some(fold), sources, vec![outbox]);
            carried = Some(inbox);
        }
    }

    /// The move by which a rank makes or takes the result and passes it on, and all those after it.
    fn add_spread(&mut self, demand: &Demand, flow: &Flow, at: (usize, usize), fold: Option<Fold>, from: Vec<Place>) {
        let (phase, rank) = at;
        let mut to = Vec::new();
        for &hop in flow.spread.iter().filter(|hop| hop[0] == rank) {
            let [outbox, inbox] = self.add_hop(phase, hop, 1);
            self.add_spread(demand, flow, (phase + 1, hop[1]), None, vec![inbox]);
            to.push(outbox);
        }
        let output = Place::Output { rank: rank as u8, segment: demand.segments[1] };
        to.extend(demand.receivers.contains(rank).then_some(output));
        self.add_move(at, fold, from, to);
    }

    /// With `chunk` pieces of each segment in a chunk.
    pub fn finish(self, name: &'static str, chunk: usize) -> Schedule {
        let program = |rank: usize| {
            let phase =
                |moves: &Vec<Vec<Move>>| Phase { moves: moves[rank].clone(), exchanges: true, ..Phase::default() };
            Program { phases: self.moves.iter().map(phase).collect() }
        };
        let programs: Vec<_> = (0..self.links.ranks).map(program).collect();
        let staging = self.staged.iter().copied().max().unwrap_or(0) as usize;
        Schedule {
            recipe: self.recipe,
            name,
            footprint: Footprint { chunk, staging, net: 0 },
            timing: Timing::new(&self.recipe, &programs, &self.traffic, &self.links.capacities),
            programs,
        }
    }
}
