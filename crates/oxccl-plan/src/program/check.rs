//! The checker: it runs all ranks' programs for one chunk on symbols.
//!
//! Data appears as late as it may: a put when its signal is awaited, and a write to a peer after the next exchange. No
//! place has two writers, and a step that can run stays able to. So one order of execution proves them all.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use super::recipe::{Footprint, Recipe};
use super::steps::{Fold, Move, Phase, Place, Program, Put};
use super::tree::SUM_RADIX;
use crate::HostLayout;
use crate::call::mix;

/// The checker's memory grows with the square of the number of ranks.
pub const MAX_CHECKED_RANKS: usize = 2048;

/// What is wrong with a set of programs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Defect {
    /// A step cannot run as written.
    BadStep { rank: usize, phase: usize, cause: String },
    /// No rank can go on; this is the lowest that has phases left.
    Deadlock { rank: usize, phase: usize },
    /// A put is never awaited, and could land in a later chunk.
    StrayPut { from: usize, to: usize },
    /// A rank can finish before `behind` has started, and so overwrite what that has yet to read.
    RunsAhead { rank: usize, behind: usize },
    /// A piece of an output is not what the collective asks for, or is not added in the fixed order.
    WrongOutput { rank: usize, segment: usize, piece: usize },
    /// There are more than [`MAX_CHECKED_RANKS`], so nothing was proved.
    TooManyRanks(usize),
}

impl fmt::Display for Defect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadStep { rank, phase, cause } => write!(f, "phase {phase} of rank {rank} {cause}"),
            Self::Deadlock { rank, phase } => write!(f, "deadlock: phase {phase} of rank {rank} waits for ever"),
            Self::StrayPut { from, to } => write!(f, "a put from rank {from} to rank {to} is never awaited"),
            Self::RunsAhead { rank, behind } => write!(f, "rank {rank} can finish before rank {behind} has started"),
            Self::WrongOutput { rank, segment, piece } => {
                write!(f, "piece {piece} of segment {segment} of rank {rank}'s output is wrong")
            }
            Self::TooManyRanks(ranks) => write!(f, "the checker takes at most {MAX_CHECKED_RANKS} ranks, not {ranks}"),
        }
    }
}

impl std::error::Error for Defect {}

/// Proves, for separate inputs and outputs, that no rank waits for ever, reads what may not have come or leaves its
/// footprint; that chunks can follow one another without credits; and that every output is right, with every ordered
/// reduction made by the fixed tree.
pub fn check(recipe: &Recipe, layout: &HostLayout, program_of: impl FnMut(usize) -> Program) -> Result<(), Defect> {
    if layout.ranks() > MAX_CHECKED_RANKS {
        return Err(Defect::TooManyRanks(layout.ranks()));
    }
    let programs: Vec<_> = (0..layout.ranks()).map(program_of).collect();
    Run::new(recipe, layout, recipe.footprint(layout), &programs).prove(&programs)
}

/// The same for programs whose phases all run at once, each on its own chunk. No two may then use the same staging memory.
pub(crate) fn check_pipeline(
    recipe: &Recipe,
    layout: &HostLayout,
    footprint: Footprint,
    programs: &[Program],
) -> Result<(), Defect> {
    let mut run = Run::new(recipe, layout, footprint, programs);
    run.prove(programs)?;
    for (rank, state) in run.ranks.iter().enumerate() {
        let mut cells = Vec::new();
        for (exchange, inbox) in state.inboxes.iter().enumerate() {
            cells.extend((0..inbox.len()).filter(|&offset| inbox[offset].is_some()).map(|offset| (offset, exchange)));
        }
        cells.sort_unstable();
        if let Some(pair) = cells.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(Defect::BadStep { rank, phase: pair[1].1, cause: "shares staging memory with another".into() });
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Input,
    Partial,
    Final,
}

/// A hash of the expression that a piece holds.
type Value = (u64, Stage);
/// A staged value, with the number on its host of the rank that wrote it, unless the switch did.
type Staged = (u64, Stage, Option<u8>);
type Outcome<T> = Result<T, &'static str>;

/// A bit for each rank that is known to have started the chunk.
#[derive(Clone, Default)]
struct Started(Vec<u64>);

impl Started {
    fn of(ranks: &[usize], all: usize) -> Self {
        let mut words = vec![0; all.div_ceil(64)];
        ranks.iter().for_each(|rank| words[rank / 64] |= 1 << (rank % 64));
        Self(words)
    }

    fn merge(&mut self, other: &Self) {
        self.0.resize(other.0.len(), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }

    fn has(&self, rank: usize) -> bool {
        self.0[rank / 64] >> (rank % 64) & 1 == 1
    }
}

/// A put's sender, its pieces with their places, and what the sender knew.
type Delivery = (usize, Vec<(usize, Value)>, Rc<Started>);

#[derive(Default)]
struct Rank<'a> {
    host: usize,
    /// The ranks of that host, and this one's number among them.
    members: &'a [usize],
    local: u8,
    phase: usize,
    /// How many exchanges it has come to, and whether it waits in the last.
    exchanges: usize,
    is_exchanging: bool,
    /// All its puts of a phase share it.
    started: Rc<Started>,
    output: Vec<Option<Value>>,
    /// Each cell, and whether a put may still be reading it.
    net: Vec<Option<(Value, bool)>>,
    /// By exchange and offset.
    inboxes: Vec<Vec<Option<Staged>>>,
    /// By receiver, the cells of puts that no signal has followed yet.
    unsignalled: BTreeMap<usize, Vec<(usize, Value)>>,
    /// By signal: its sender, the cells that it vouches for, and what the sender knew.
    signals: Vec<Option<Delivery>>,
}

impl Rank<'_> {
    fn staged(&self, exchange: usize, offset: u32) -> Option<Staged> {
        *self.inboxes.get(exchange)?.get(offset as usize)?
    }
}

struct Run<'a> {
    recipe: &'a Recipe,
    layout: &'a HostLayout,
    footprint: Footprint,
    ranks: Vec<Rank<'a>>,
    /// By host and exchange: how many ranks have come to it, and what they knew.
    exchanges: BTreeMap<(usize, usize), (usize, Started)>,
}

impl<'a> Run<'a> {
    fn new(recipe: &'a Recipe, layout: &'a HostLayout, footprint: Footprint, programs: &[Program]) -> Self {
        // An exchange after all use of the net buffers tells a host's ranks that they are done with the chunk before.
        let ends_together = |rank: &usize| {
            let last_phases = programs[*rank].phases.iter().rev().take_while(|phase| !phase.exchanges);
            last_phases.clone().count() < programs[*rank].phases.len()
                && last_phases.flat_map(|phase| &phase.moves).all(|it| !matches!(it.sources[..], [Place::Net(_), ..]))
        };
        let rank = |rank: usize| {
            let (host, local) = (layout.host_of(rank), layout.local_rank(rank) as u8);
            let members = layout.members(host);
            let mut started =
                Started::of(if members.iter().all(ends_together) { members } else { &[] }, layout.ranks());
            let [_, segments] = recipe.shape().segments(rank, recipe.root, layout.ranks());
            let output = vec![None; if recipe.has_data() { segments * footprint.chunk } else { 0 }];
            started.merge(&Started::of(&[rank], layout.ranks()));
            let (started, net) = (started.into(), vec![None; footprint.net]);
            Rank { host, members, local, started, output, net, ..Rank::default() }
        };
        Self { recipe, layout, footprint, ranks: (0..layout.ranks()).map(rank).collect(), exchanges: BTreeMap::new() }
    }

    fn prove(&mut self, programs: &[Program]) -> Result<(), Defect> {
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for (rank, program) in programs.iter().enumerate() {
                while let (phase, Some(next)) = (self.ranks[rank].phase, program.phases.get(self.ranks[rank].phase))
                    && self.advance(rank, next).map_err(|cause| Defect::BadStep { rank, phase, cause: cause.into() })?
                {
                    has_moved = true;
                }
            }
        }
        self.check_ends(programs).and_then(|()| self.check_outputs())
    }

    /// Says whether the rank could go on.
    fn advance(&mut self, rank: usize, phase: &Phase) -> Outcome<bool> {
        let (host, own) = (self.ranks[rank].host, &mut self.ranks[rank]);
        if own.is_exchanging {
            let (arrived, started) = &self.exchanges[&(host, own.exchanges)];
            let is_over = *arrived == own.members.len();
            if is_over {
                Rc::make_mut(&mut own.started).merge(started);
                (own.phase, own.is_exchanging) = (own.phase + 1, false);
            }
            return Ok(is_over);
        }
        if !phase.waits.iter().all(|wait| own.signals.get(wait.signal as usize).is_some_and(Option::is_some)) {
            return Ok(false);
        }
        for wait in &phase.waits {
            let (sender, cells, started) =
                own.signals[wait.signal as usize].take().ok_or("waits twice for one signal")?;
            require(sender == wait.peer as usize, "names the wrong rank in a wait")?;
            Rc::make_mut(&mut own.started).merge(&started);
            for (offset, value) in cells {
                let cell = own.net.get_mut(offset).ok_or("is sent more than its net buffer holds")?;
                require(cell.replace((value, false)).is_none(), "is sent data for a place that is in use")?;
            }
        }
        let results = phase.moves.iter().map(|step| self.compute(rank, step)).collect::<Outcome<Vec<_>>>()?;
        phase.moves.iter().zip(results).try_for_each(|(step, values)| self.write(rank, step, &values))?;
        phase.puts.iter().try_for_each(|put| self.put(rank, put))?;

        let own = &mut self.ranks[rank];
        if phase.exchanges {
            (own.exchanges, own.is_exchanging) = (own.exchanges + 1, true);
            let (arrived, started) = self.exchanges.entry((host, own.exchanges)).or_default();
            *arrived += 1;
            started.merge(&own.started);
        } else {
            own.phase += 1;
        }
        Ok(true)
    }

    fn neighbour(&self, rank: usize, local: u8) -> Outcome<usize> {
        self.ranks[rank].members.get(usize::from(local)).copied().ok_or("names a rank that its host lacks")
    }

    /// Piece `index` of a step that starts at piece `first`, where pieces take `growth` cells each.
    fn read(&self, rank: usize, place: Place, first: u32, index: u32, growth: u32) -> Outcome<Value> {
        let own = &self.ranks[rank];
        let value = match place.plus(index * growth) {
            Place::Input { rank: local, segment } => {
                let (owner, piece) = (self.neighbour(rank, local)?, (first + index) as usize);
                let [segments, _] = self.recipe.shape().segments(owner, self.recipe.root, self.layout.ranks());
                ((segment as usize) < segments && piece < self.footprint.chunk)
                    .then(|| input(owner, segment as usize, piece))
            }
            // Each pair of ranks may stage in memory of its own, so a read must name the writer.
            Place::Inbox { rank: local, offset } => {
                let cell = |offset| own.staged(own.exchanges, offset);
                let is_whole = |first: &_| (offset + 1..offset + growth).all(|next| cell(next) == Some(*first));
                cell(offset).filter(is_whole).filter(|it| it.2.is_none_or(|it| it == local)).map(|it| (it.0, it.1))
            }
            Place::Multicast(offset) => {
                let term = |peer: &Rank<'_>| peer.staged(own.exchanges, offset).map(|cell| cell.0);
                let terms: Option<Vec<_>> = self.ranks.iter().map(term).collect();
                terms.map(|terms| (self.fold(terms.into_iter()), Stage::Input))
            }
            Place::Net(offset) => own.net.get(offset as usize..(offset + growth) as usize).and_then(|cells| {
                let (value, _) = cells[0]?;
                cells.iter().all(|cell| cell.is_some_and(|(other, _)| other == value)).then_some(value)
            }),
            Place::Output { .. } | Place::Outbox { .. } => None,
        };
        value.ok_or("reads what is unwritten, may not have come, or is out of bounds")
    }

    fn compute(&self, rank: usize, step: &Move) -> Outcome<Vec<Value>> {
        let [growth, _] = step.growths(self.recipe.growth.into());
        let mut terms = Vec::new();
        let piece = |index| {
            let (carried, sources) = step.sources.split_at(step.fold.is_some_and(|fold| fold.continues).into());
            let read = |&place| self.read(rank, place, step.first, index, growth);
            let Some(Fold { reads_inputs, is_final, .. }) = step.fold else {
                return if let [source] = sources { read(source) } else { Err("copies from several places") };
            };
            terms.clear();
            sources.iter().try_for_each(|source| read(source).map(|term| terms.push(term)))?;
            let input_is_partial = self.recipe.growth == 1 && !self.recipe.scales;
            let fits = |&(_, stage): &Value| match stage {
                Stage::Input => reads_inputs || input_is_partial,
                Stage::Partial => !reads_inputs,
                Stage::Final => false,
            };
            require(!terms.is_empty() && terms.iter().all(fits), "reduces values of the wrong kind")?;
            let terms = terms.iter().map(|term| term.0);
            let carried =
                carried.first().map(|&place| self.read(rank, place, step.first, index, self.recipe.growth.into()));
            let hash = match carried.transpose()? {
                Some((sum, Stage::Partial)) if !self.recipe.scales => terms.fold(sum, mix),
                Some(_) => return Err("carries on what is no running sum"),
                None => self.fold(terms),
            };
            Ok((hash, if is_final { Stage::Final } else { Stage::Partial }))
        };
        (0..step.pieces).map(piece).collect()
    }

    /// Where the order counts, the hash shows it, and every rounding.
    fn fold(&self, terms: impl ExactSizeIterator<Item = u64>) -> u64 {
        match self.recipe.is_ordered || self.layout.hosts() == 1 {
            true if terms.len() > 1 => terms.fold(0, mix),
            _ => terms.fold(0, u64::wrapping_add),
        }
    }

    fn write(&mut self, rank: usize, step: &Move, values: &[Value]) -> Outcome<()> {
        let ([_, growth], chunk) = (step.growths(self.recipe.growth.into()), self.footprint.chunk);
        for (place, (index, &value)) in
            step.destinations.iter().flat_map(|to| (0..).zip(values).map(move |it| (to, it)))
        {
            match place.plus(index * growth) {
                Place::Output { rank: local, segment } => {
                    let (owner, piece) = (self.neighbour(rank, local)?, (step.first + index) as usize);
                    let cell = self.ranks[owner].output.get_mut(segment as usize * chunk + piece);
                    let cell = cell.filter(|_| piece < chunk).ok_or("writes past an output")?;
                    require(cell.replace(value).is_none(), "writes a piece of an output twice")?;
                }
                Place::Outbox { rank: local, offset } => {
                    let (peer, writer) = (self.neighbour(rank, local)?, Some(self.ranks[rank].local));
                    (offset..offset + growth)
                        .try_for_each(|offset| self.stage([rank, peer], offset, (value, writer)))?;
                }
                Place::Multicast(offset) => {
                    (0..self.ranks.len()).try_for_each(|peer| self.stage([rank, peer], offset, (value, None)))?;
                }
                Place::Net(offset) => {
                    let cells = self.ranks[rank].net.get_mut(offset as usize..(offset + growth) as usize);
                    for cell in cells.ok_or("writes past its net buffer")? {
                        let is_free = cell.replace((value, false)).is_none_or(|(_, is_put)| !is_put);
                        require(is_free, "overwrites the source of a put")?;
                    }
                }
                Place::Input { .. } | Place::Inbox { .. } => return Err("writes what is only to be read"),
            }
        }
        Ok(())
    }

    fn stage(&mut self, [from, to]: [usize; 2], offset: u32, (value, writer): (Value, Option<u8>)) -> Outcome<()> {
        require((offset as usize) < self.footprint.staging, "writes past a peer's staging memory")?;
        let (exchange, offset) = (self.ranks[from].exchanges + 1, offset as usize);
        let cell = grown_to(grown_to(&mut self.ranks[to].inboxes, exchange), offset);
        require(cell.replace((value.0, value.1, writer)).is_none(), "overwrites staged data")
    }

    fn put(&mut self, rank: usize, put: &Put) -> Outcome<()> {
        let (peer, layout) = (put.peer as usize, self.layout);
        require(self.ranks.get(peer).is_some_and(|it| it.host != self.ranks[rank].host), "puts to no other host")?;
        let has_heard = !self.recipe.runs_ahead || self.ranks[rank].started.has(self.recipe.root);
        require(has_heard, "puts before it has heard from the root")?;
        let mut cells = self.ranks[rank].unsignalled.remove(&peer).unwrap_or_default();
        cells.reserve(put.pieces as usize);
        for index in 0..put.pieces {
            let value = self.read(rank, put.source, put.first, index, 1)?;
            let own = &mut self.ranks[rank];
            if let Place::Net(offset) = put.source.plus(index) {
                own.net[offset as usize] = Some((value, true));
            }
            cells.push(((put.to + index) as usize, value));
        }
        let Some(signal) = put.signal else {
            self.ranks[rank].unsignalled.insert(peer, cells);
            return Ok(());
        };
        require((signal as usize) < Recipe::signals(layout), "sets a signal that there is no room for")?;
        let news = (rank, cells, self.ranks[rank].started.clone());
        require(grown_to(&mut self.ranks[peer].signals, signal as usize).replace(news).is_none(), "sets a signal twice")
    }

    fn check_ends(&self, programs: &[Program]) -> Result<(), Defect> {
        let mut ranks = self.ranks.iter().enumerate();
        if let Some((rank, state)) = ranks.clone().find(|(rank, state)| state.phase < programs[*rank].phases.len()) {
            return Err(Defect::Deadlock { rank, phase: state.phase });
        }
        ranks.try_for_each(|(rank, state)| {
            let stray = state.unsignalled.keys().map(|&to| (rank, to));
            if let Some((from, to)) = stray.chain(state.signals.iter().flatten().map(|signal| (signal.0, rank))).min() {
                return Err(Defect::StrayPut { from, to });
            }
            let (local, phases) = (state.local, &programs[rank].phases);
            let is_peers = |place: &Place| matches!(*place, Place::Input { rank, .. } | Place::Output { rank, .. } if rank != local);
            let mut last_moves = phases.iter().rev().take_while(|phase| !phase.exchanges).flat_map(|phase| &phase.moves);
            if last_moves.any(|step| step.sources.iter().chain(&step.destinations).any(is_peers)) {
                let cause = "touches the buffer of a peer that may have finished".into();
                return Err(Defect::BadStep { rank, phase: phases.len() - 1, cause });
            }
            let Recipe { runs_ahead, root, .. } = *self.recipe;
            let mut needed = if runs_ahead { root..root + 1 } else { 0..self.layout.ranks() };
            let behind = needed.find(|&other| !state.started.has(other)).filter(|_| self.layout.hosts() > 1);
            behind.map_or(Ok(()), |behind| Err(Defect::RunsAhead { rank, behind }))
        })
    }

    /// The sum of one piece, by the definition of the fixed tree.
    fn sum(&self, segment: usize, piece: usize) -> Value {
        let of_host = |host| self.fold(self.layout.members(host).iter().map(|&rank| input(rank, segment, piece).0));
        let mut sums: Vec<_> = (0..self.layout.hosts()).map(of_host).collect();
        while sums.len() > 1 {
            sums = sums.chunks(SUM_RADIX).map(|terms| self.fold(terms.iter().copied())).collect();
        }
        (sums[0], Stage::Final)
    }

    fn check_outputs(&self) -> Result<(), Defect> {
        let (shape, chunk, mut sums) = (self.recipe.shape(), self.footprint.chunk, Vec::<Option<Value>>::new());
        for (rank, state) in self.ranks.iter().enumerate() {
            for (cell, &found) in state.output.iter().enumerate() {
                let (segment, piece, taken) = (cell / chunk, cell % chunk, if shape.split_input { rank } else { 0 });
                let wanted = match shape.reduces {
                    true => *grown_to(&mut sums, taken * chunk + piece).get_or_insert_with(|| self.sum(taken, piece)),
                    false => input(if shape.only_root_sends { self.recipe.root } else { segment }, taken, piece),
                };
                if found != Some(wanted) {
                    return Err(Defect::WrongOutput { rank, segment, piece });
                }
            }
        }
        Ok(())
    }
}

fn input(rank: usize, segment: usize, piece: usize) -> Value {
    (mix(rank as u64, (segment as u64) << 32 | piece as u64), Stage::Input)
}

fn grown_to<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

fn require(holds: bool, flaw: &'static str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(flaw) }
}
