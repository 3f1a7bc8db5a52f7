//! Collects steps, and joins those that are contiguous.

use std::ops::Range;

use smallvec::smallvec;

use super::recipe::{Recipe, SIGNAL_KINDS, Variant};
use super::steps::{Fold, Move, Phase, Place, Places, Program, Put, Wait};
use super::tree::SUM_RADIX;
use crate::HostLayout;

/// A leader has a signal of each kind for each host, in each lane that it leads.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    ToOwner,
    FromOwner,
    Barrier,
}

/// Phase 0 fills the staging memory of the host's ranks. From this one on, every second phase has a hop between hosts,
/// and the ones between take what can be done while a hop's messages travel.
pub(super) const FIRST_HOP: usize = 1;

/// The phase after the last exchange.
pub(super) const CLOSING: usize = usize::MAX;

pub(super) struct Builder<'a> {
    pub recipe: &'a Recipe,
    pub variant: Variant,
    pub layout: &'a HostLayout,
    pub host: usize,
    /// This rank's number on its host, and how many ranks that has.
    pub local: usize,
    pub locals: usize,
    /// Whether any rank of the host stages data before the first hop, and after the last.
    pub stages: [bool; 2],
    phases: Vec<Phase>,
    closing: Phase,
}

impl<'a> Builder<'a> {
    pub fn new(recipe: &'a Recipe, variant: Variant, layout: &'a HostLayout, rank: usize) -> Self {
        let host = layout.host_of(rank);
        let (local, locals) = (layout.local_rank(rank), layout.members(host).len());
        Self {
            recipe,
            variant,
            layout,
            host,
            local,
            locals,
            stages: [false; 2],
            phases: Vec::new(),
            closing: Phase::default(),
        }
    }

    fn phase(&mut self, index: usize) -> &mut Phase {
        if index == CLOSING {
            return &mut self.closing;
        }
        if self.phases.len() <= index {
            self.phases.resize_with(index + 1, Phase::default);
        }
        &mut self.phases[index]
    }

    /// Adds a move of some pieces of the chunk. Its places are those of the first.
    pub fn add_move(&mut self, phase: usize, pieces: Range<u32>, fold: Option<Fold>, sources: Places, to: Places) {
        if to.is_empty() {
            return;
        }
        let (growth, moves) = (self.recipe.growth.into(), &mut self.phase(phase).moves);
        let next = Move { first: pieces.start, pieces: pieces.end - pieces.start, fold, sources, destinations: to };
        let follows = |last: &&mut Move| {
            let sides = [(&last.sources, &next.sources), (&last.destinations, &next.destinations)];
            let is_contiguous = |((ours, theirs), growth): ((&Places, &Places), u32)| {
                ours.iter().map(|place| place.plus(last.pieces * growth)).eq(theirs.iter().copied())
            };
            (last.first + last.pieces, last.fold) == (next.first, fold)
                && sides.into_iter().zip(last.growths(growth)).all(is_contiguous)
        };
        match moves.last_mut().filter(follows) {
            Some(last) => last.pieces += next.pieces,
            None => push(moves, next),
        }
    }

    pub fn add_copy(&mut self, phase: usize, pieces: Range<u32>, from: Place, to: Place) {
        self.add_move(phase, pieces, None, smallvec![from], smallvec![to]);
    }

    /// Adds a part of a message. For a source in the input, `first` is its first piece in the chunk.
    pub fn add_put(&mut self, phase: usize, peer: usize, source: Place, [first, pieces, to]: [u32; 3]) {
        let puts = &mut self.phase(phase).puts;
        let follows = |last: &&mut Put| {
            let is_next_piece = matches!(source, Place::Net(_)) || last.first + last.pieces == first;
            last.signal.is_none()
                && is_next_piece
                && (last.source.plus(last.pieces), last.to + last.pieces) == (source, to)
        };
        match puts.last_mut().filter(follows) {
            Some(last) => last.pieces += pieces,
            None => push(puts, Put { peer: peer as u32, source, first, pieces, to, signal: None }),
        }
    }

    /// The signal goes with the message's last part, or alone if it has none.
    pub fn end_message(&mut self, phase: usize, peer: usize, signal: usize) {
        let (puts, signal) = (&mut self.phase(phase).puts, Some(signal as u32));
        match puts.last_mut().filter(|last| last.signal.is_none()) {
            Some(last) => last.signal = signal,
            None => push(puts, Put { peer: peer as u32, source: Place::Net(0), first: 0, pieces: 0, to: 0, signal }),
        }
    }

    pub fn add_wait(&mut self, phase: usize, peer: usize, signal: usize) {
        push(&mut self.phase(phase).waits, Wait { signal: signal as u32, peer: peer as u32 });
    }

    /// The signal that a leader has for messages of one kind, in the `led`-th of its lanes.
    pub fn signal(&self, led: usize, kind: Signal, index: usize) -> usize {
        (led * SIGNAL_KINDS + kind as usize) * self.layout.hosts() + index
    }

    /// A barrier among the first ranks of the hosts, beside the other hops. Without it, data that flows from a root or to one
    /// would leave most ranks unaware of how far the others are, and of whether they are in the same call.
    pub fn add_barrier(&mut self) {
        let (host, layout, hosts) = (self.host, self.layout, self.layout.hosts());
        let rank_on = |host| layout.members(host)[0];
        let spans = std::iter::successors(Some(1), |span| Some(span * SUM_RADIX)).take_while(|&span| span < hosts);
        for (hop, span) in spans.enumerate() {
            for distance in (span..hosts.min(span * SUM_RADIX)).step_by(span) {
                let (phase, signal) = (FIRST_HOP + 2 * hop, self.signal(0, Signal::Barrier, distance));
                self.end_message(phase, rank_on((host + distance) % hosts), signal);
                self.add_wait(phase + 2, rank_on((host + hosts - distance) % hosts), signal);
            }
        }
    }

    /// A rank's input for the first hop's moves, at `reader`. Only the rank itself stages it, at `offset` there.
    pub fn collect(&mut self, from: usize, reader: usize, segment: u32, pieces: Range<u32>, offset: usize) -> Place {
        let input = Place::Input { rank: from as u8, segment };
        if from == reader || self.variant.is_zero_copy {
            return input;
        }
        self.stages[0] = true;
        if from == self.local {
            let outbox = Place::Outbox { rank: reader as u8, offset: offset as u32 };
            self.add_copy(0, pieces, input, outbox);
        }
        Place::Inbox { rank: from as u8, offset: offset as u32 }
    }

    /// Adds the exchanges, and drops the phases that have nothing to do.
    pub fn finish(mut self) -> Program {
        self.phase(0).exchanges = self.stages[0];
        let mut phases = self.phases;
        let closes = self.locals > 1 && (self.stages[1] || self.variant.is_zero_copy);
        phases.push(Phase { exchanges: closes, ..Phase::default() });
        phases.push(self.closing);

        let mut kept: Vec<Phase> = Vec::with_capacity(phases.len());
        for phase in phases.into_iter().filter(|phase| *phase != Phase::default()) {
            let stages = |it: &Phase| [!it.waits.is_empty(), !it.moves.is_empty(), !it.puts.is_empty(), it.exchanges];
            let first_stage = stages(&phase).iter().position(|&has| has).unwrap_or(0);
            // Two phases are one if all steps of the first would come before those of the second anyway.
            match kept.last_mut().filter(|last| !stages(last)[first_stage..].contains(&true)) {
                Some(last) => {
                    if last.moves.is_empty() {
                        last.moves = phase.moves;
                    }
                    if last.puts.is_empty() {
                        last.puts = phase.puts;
                    }
                    last.exchanges = phase.exchanges;
                }
                None => kept.push(phase),
            }
        }
        Program { phases: kept }
    }
}

/// A ring has hundreds of phases with one step of each kind, which should take no more room than that.
fn push<T>(steps: &mut Vec<T>, step: T) {
    steps.reserve_exact(usize::from(steps.is_empty()));
    steps.push(step);
}
