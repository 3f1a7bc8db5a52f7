//! The checker: it runs all ranks' programs for one chunk on symbols.
//!
//! Data appears as late as it may: a put when its signal is awaited, and a write to a peer after the next exchange. No
//! place has two writers, and a step that can run stays able to. So one order of execution proves them all.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::rc::Rc;

use super::recipe::{Footprint, Recipe};
use super::steps::{Fold, Move, Phase, Place, Program, Put, Wait};
use super::symbols::{Stage, Symbol, Wanted};
use crate::HostLayout;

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
pub fn check(recipe: &Recipe, layout: &HostLayout, mut program_of: impl FnMut(usize) -> Program) -> Result<(), Defect> {
    if layout.ranks() > MAX_CHECKED_RANKS {
        return Err(Defect::TooManyRanks(layout.ranks()));
    }
    Run::new(recipe, layout, recipe.footprint(layout), recipe.is_ordered || layout.hosts() == 1).prove(&mut program_of)
}

/// The same for programs whose phases all run at once, each on its own chunk. No two may then use the same staging memory.
pub(crate) fn check_pipeline(
    recipe: &Recipe,
    layout: &HostLayout,
    footprint: Footprint,
    programs: &[Program],
) -> Result<(), Defect> {
    let mut run = Run::new(recipe, layout, footprint, recipe.is_ordered);
    run.prove(&mut |rank| programs[rank].clone())?;
    for (rank, state) in run.ranks.iter().enumerate() {
        let mut is_used = vec![false; footprint.staging];
        for (phase, inbox) in state.inboxes.iter().enumerate() {
            if inbox.iter().zip(&mut is_used).any(|(cell, used)| cell.is_written() && std::mem::replace(used, true)) {
                return Err(Defect::BadStep { rank, phase, cause: "shares staging memory with another".into() });
            }
        }
    }
    Ok(())
}

type Outcome<T> = Result<T, &'static str>;

const UNREADABLE: &str = "reads what is unwritten, may not have come, or is out of bounds";
/// Staged symbols are marked with the writer's number on its host, or with this.
const BY_SWITCH: u8 = u8::MAX;
/// The mark of a symbol in a net buffer that a put may still be reading.
const BEING_PUT: u8 = 1;

/// A bit for each rank that is known to have started the chunk. Copies share their words.
#[derive(Clone, Default)]
struct Started(Rc<[u64]>);

impl Started {
    fn of(ranks: &[usize], all: usize) -> Self {
        let mut words = vec![0; all.div_ceil(64)];
        ranks.iter().for_each(|rank| words[rank / 64] |= 1 << (rank % 64));
        Self(words.into())
    }

    fn merge(&mut self, other: &Self) {
        if Rc::strong_count(&self.0) == 1 || self.first_missing(other).is_some() {
            Rc::make_mut(&mut self.0).iter_mut().zip(&*other.0).for_each(|(ours, theirs)| *ours |= theirs);
        }
    }

    fn first_missing(&self, needed: &Self) -> Option<usize> {
        let missing = self.0.iter().zip(&*needed.0).map(|(ours, needed)| needed & !ours);
        missing.enumerate().find(|&(_, bits)| bits != 0).map(|(word, bits)| 64 * word + bits.trailing_zeros() as usize)
    }

    fn has(&self, rank: usize) -> bool {
        self.0[rank / 64] >> (rank % 64) & 1 == 1
    }
}

/// A put under way. Its source cannot change any more, so its data is read only when it arrives.
struct Posted {
    sender: u32,
    source: Place,
    /// As in the [`Put`].
    span: [u32; 3],
    /// The put to the same peer before it, if no signal has followed that.
    earlier: Option<PutNumber>,
    /// What the sender knew.
    started: Started,
}

/// Counts all ranks' puts from one.
type PutNumber = NonZeroU32;

#[derive(Default)]
struct Rank<'a> {
    host: usize,
    /// The ranks of that host, and this one's number among them.
    members: &'a [usize],
    local: u8,
    /// The phases that are left, and the number of the first.
    phases: std::vec::IntoIter<Phase>,
    phase: usize,
    /// How many exchanges it has come to, and whether it waits in the last.
    exchanges: usize,
    is_exchanging: bool,
    started: Started,
    /// Whether each piece of the output has been written.
    output: Vec<bool>,
    net: Vec<Symbol>,
    /// By exchange and offset.
    inboxes: Vec<Vec<Symbol>>,
    /// By receiver, the last put, unless a signal has followed it.
    unsignalled: BTreeMap<usize, PutNumber>,
    /// By signal, the put that has set it, until that is awaited.
    signals: Vec<Option<PutNumber>>,
}

impl Rank<'_> {
    fn is_done(&self) -> bool {
        self.phases.len() == 0 && !self.is_exchanging
    }

    fn staged(&self, exchange: usize, offset: u32, len: usize) -> Outcome<&[Symbol]> {
        self.inboxes.get(exchange).and_then(|inbox| inbox.get(offset as usize..)?.get(..len)).ok_or(UNREADABLE)
    }

    fn neighbour(&self, local: u8) -> Outcome<usize> {
        self.members.get(usize::from(local)).copied().ok_or("names a rank that its host lacks")
    }
}

struct Run<'a> {
    recipe: &'a Recipe,
    layout: &'a HostLayout,
    footprint: Footprint,
    signals: usize,
    is_ordered: bool,
    wanted: Wanted<'a>,
    ranks: Vec<Rank<'a>>,
    /// By host and exchange: how many ranks have come to it, and what they knew.
    exchanges: BTreeMap<(usize, usize), (usize, Started)>,
    /// By number, until they arrive.
    posted: Vec<Option<Posted>>,
    /// The rank, the segment and the number of the first wrong piece that was written to an output.
    wrong: Option<[usize; 3]>,
}

impl<'a> Run<'a> {
    fn new(recipe: &'a Recipe, layout: &'a HostLayout, footprint: Footprint, is_ordered: bool) -> Self {
        let rank = |rank: usize| {
            let (host, local) = (layout.host_of(rank), layout.local_rank(rank) as u8);
            let [_, segments] = recipe.shape().segments(rank, recipe.root, layout.ranks());
            let output = vec![false; if recipe.has_data() { segments * footprint.chunk } else { 0 }];
            Rank { host, members: layout.members(host), local, output, ..Rank::default() }
        };
        let (wanted, ranks) =
            (Wanted::new(recipe, layout, footprint.chunk, is_ordered), (0..layout.ranks()).map(rank).collect());
        let (exchanges, posted, wrong) = Default::default();
        Self {
            recipe,
            layout,
            footprint,
            signals: Recipe::signals(layout),
            is_ordered,
            wanted,
            ranks,
            exchanges,
            posted,
            wrong,
        }
    }

    /// Each host runs as far as it can before the next starts, so that only the steps that must wait take memory.
    fn prove(&mut self, program_of: &mut dyn FnMut(usize) -> Program) -> Result<(), Defect> {
        let (layout, mut symbols) = (self.layout, Vec::new());
        for pass in 0.. {
            let mut has_moved = false;
            for members in (0..layout.hosts()).map(|host| layout.members(host)) {
                if pass == 0 {
                    self.start(members, members.iter().map(|&rank| program_of(rank)).collect())?;
                }
                while members.iter().try_fold(false, |moved, &rank| Ok(moved | self.run(rank, &mut symbols)?))? {
                    has_moved = true;
                }
                // A single host keeps them for the check of a pipeline.
                if layout.hosts() > 1 && members.iter().all(|&rank| self.ranks[rank].is_done()) {
                    members.iter().for_each(|&rank| self.ranks[rank].inboxes.clear());
                }
            }
            if !has_moved {
                break;
            }
        }
        self.check_ends()
    }

    fn start(&mut self, members: &[usize], programs: Vec<Program>) -> Result<(), Defect> {
        fn last_moves(program: &Program) -> impl Iterator<Item = &Move> {
            program.phases.iter().rev().take_while(|phase| !phase.exchanges).flat_map(|phase| &phase.moves)
        }
        // An exchange after all use of the net buffers tells a host's ranks that they are done with the chunk before.
        let end_together = programs.iter().all(|program| {
            program.phases.iter().any(|phase| phase.exchanges)
                && last_moves(program).all(|it| !matches!(it.sources[..], [Place::Net(_), ..]))
        });
        let together = end_together.then(|| Started::of(members, self.layout.ranks()));
        for (&rank, program) in members.iter().zip(programs) {
            let own = &mut self.ranks[rank];
            let is_peers = |place: &Place| matches!(*place, Place::Input { rank, .. } | Place::Output { rank, .. } if rank != own.local);
            if last_moves(&program).any(|step| step.sources.iter().chain(&step.destinations).any(is_peers)) {
                let cause = "touches the buffer of a peer that may have finished".into();
                return Err(Defect::BadStep { rank, phase: program.phases.len() - 1, cause });
            }
            own.started = together.clone().unwrap_or_else(|| Started::of(&[rank], self.layout.ranks()));
            own.phases = program.phases.into_iter();
        }
        Ok(())
    }

    /// Runs a rank until it must wait, and says whether it moved. `symbols` is room to work in.
    fn run(&mut self, rank: usize, symbols: &mut Vec<Symbol>) -> Result<bool, Defect> {
        let mut has_moved = false;
        while let phase = self.ranks[rank].phase
            && self.advance(rank, symbols).map_err(|cause| Defect::BadStep { rank, phase, cause: cause.into() })?
        {
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn advance(&mut self, rank: usize, symbols: &mut Vec<Symbol>) -> Outcome<bool> {
        let own = &mut self.ranks[rank];
        if own.is_exchanging {
            let (arrived, started) = &self.exchanges[&(own.host, own.exchanges)];
            let is_over = *arrived == own.members.len();
            if is_over {
                (own.phase, own.is_exchanging, own.started) = (own.phase + 1, false, started.clone());
            }
            return Ok(is_over);
        }
        let is_set = |wait: &Wait| own.signals.get(wait.signal as usize).is_some_and(Option::is_some);
        let is_ready = own.phases.as_slice().first().is_some_and(|next| next.waits.iter().all(is_set));
        let Some(phase) = is_ready.then(|| own.phases.next()).flatten() else { return Ok(false) };
        phase.waits.iter().try_for_each(|wait| self.receive(rank, wait, symbols))?;
        symbols.clear();
        phase.moves.iter().try_for_each(|step| self.compute(rank, step, symbols))?;
        let mut results = &symbols[..];
        for step in &phase.moves {
            let len = step.pieces * step.growths(self.recipe.growth.into())[1];
            let result = results.split_off(..len as usize).ok_or("gives fewer pieces than it names")?;
            step.destinations.iter().try_for_each(|&place| self.write(rank, place, step.first, result))?;
        }
        phase.puts.iter().try_for_each(|put| self.put(rank, put, symbols))?;

        let own = &mut self.ranks[rank];
        if phase.exchanges {
            (own.exchanges, own.is_exchanging) = (own.exchanges + 1, true);
            let exchange = self.exchanges.entry((own.host, own.exchanges));
            let (arrived, started) = exchange.or_insert_with(|| (0, own.started.clone()));
            *arrived += 1;
            started.merge(&own.started);
        } else {
            own.phase += 1;
        }
        Ok(true)
    }

    /// Appends `len` symbols from `place`, for a step that starts at piece `first`.
    fn read(&self, rank: usize, place: Place, first: u32, len: usize, symbols: &mut Vec<Symbol>) -> Outcome<()> {
        let own = &self.ranks[rank];
        let cells = match place {
            Place::Input { rank: local, segment } => {
                let (owner, segment, first) = (own.neighbour(local)?, segment as usize, first as usize);
                let [segments, _] = self.recipe.shape().segments(owner, self.recipe.root, self.layout.ranks());
                require(segment < segments && first + len <= self.footprint.chunk, UNREADABLE)?;
                symbols.extend(Symbol::inputs(owner, segment, first..first + len));
                return Ok(());
            }
            Place::Multicast(offset) => {
                let terms = self.ranks.iter().map(|peer| peer.staged(own.exchanges, offset, len));
                let terms = terms.collect::<Outcome<Vec<_>>>()?;
                require(terms.iter().all(|cells| all(cells, Symbol::is_written)), UNREADABLE)?;
                let sum = |index| Symbol::fold(terms.iter().map(|cells| cells[index]), self.is_ordered);
                symbols.extend((0..len).map(|index| sum(index).at(Stage::Input)));
                return Ok(());
            }
            // Each pair of ranks may stage in memory of its own, so a read must name the writer.
            Place::Inbox { rank: writer, offset } => {
                let cells = own.staged(own.exchanges, offset, len)?;
                Some(cells).filter(|cells| all(cells, |cell| (cell.mark() == writer) | (cell.mark() == BY_SWITCH)))
            }
            Place::Net(offset) => own.net.get(offset as usize..offset as usize + len),
            Place::Output { .. } | Place::Outbox { .. } => None,
        };
        let cells = cells.filter(|cells| all(cells, Symbol::is_written)).ok_or(UNREADABLE)?;
        symbols.extend(cells.iter().map(|cell| cell.marked(0)));
        Ok(())
    }

    /// Appends what a move writes. A wide partial result is as many equal symbols as it takes pieces.
    fn compute(&self, rank: usize, step: &Move, symbols: &mut Vec<Symbol>) -> Outcome<()> {
        let (start, pieces, wide) = (symbols.len(), step.pieces as usize, usize::from(self.recipe.growth));
        let Some(Fold { reads_inputs, continues, is_final }) = step.fold else {
            let [source] = step.sources[..] else { return Err("copies from several places") };
            return self.read(rank, source, step.first, pieces, symbols);
        };
        let terms = step.sources.len().saturating_sub(continues.into());
        require(terms > 0, "reduces nothing")?;
        let input_is_partial = wide == 1 && !self.recipe.scales;
        symbols.resize(start + pieces, Symbol::default());
        for (number, &source) in step.sources.iter().enumerate() {
            let is_carried = continues && number == 0;
            let growth = if reads_inputs && !is_carried { 1 } else { wide };
            self.read(rank, source, step.first, pieces * growth, symbols)?;
            let (sums, read) = symbols[start..].split_at_mut(pieces);
            require(growth == 1 || read.chunks(growth).all(|cells| all(cells, |it| it == cells[0])), UNREADABLE)?;
            if is_carried {
                let is_sum = all(read, |it| it.is(Stage::Partial)) && !self.recipe.scales;
                require(is_sum, "carries on what is no running sum")?;
            } else {
                let takes = [reads_inputs || input_is_partial, !reads_inputs];
                let fits = all(read, |it| takes[0] & it.is(Stage::Input) | takes[1] & it.is(Stage::Partial));
                require(fits, "reduces values of the wrong kind")?;
            }
            let is_whole = is_carried || step.sources.len() == 1;
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = if is_whole { read[index * growth] } else { sum.plus(read[index * growth], self.is_ordered) };
            }
            symbols.truncate(start + pieces);
        }
        let (stage, growth) = if is_final { (Stage::Final, 1) } else { (Stage::Partial, wide) };
        symbols[start..].iter_mut().for_each(|sum| *sum = sum.at(stage));
        if growth > 1 {
            let sums = symbols.split_off(start);
            symbols.extend(sums.into_iter().flat_map(|sum| std::iter::repeat_n(sum, growth)));
        }
        Ok(())
    }

    fn write(&mut self, rank: usize, place: Place, first: u32, symbols: &[Symbol]) -> Outcome<()> {
        match place {
            Place::Output { rank: local, segment } => {
                let (owner, chunk) = (self.ranks[rank].neighbour(local)?, self.footprint.chunk);
                let (segment, first) = (segment as usize, first as usize);
                let cells = self.ranks[owner].output.get_mut(segment * chunk..(segment + 1) * chunk);
                let cells = cells.and_then(|it| it.get_mut(first..first + symbols.len()));
                let cells = cells.ok_or("writes past an output")?;
                require(all(cells, |is_written| !is_written), "writes a piece of an output twice")?;
                cells.fill(true);
                if let Some(piece) = self.wanted.mismatch(owner, segment, first, symbols) {
                    self.wrong.get_or_insert([owner, segment, piece]);
                }
                Ok(())
            }
            Place::Outbox { rank: local, offset } => {
                let own = &self.ranks[rank];
                self.stage([rank, own.neighbour(local)?], offset, symbols, own.local)
            }
            Place::Multicast(offset) => {
                (0..self.ranks.len()).try_for_each(|peer| self.stage([rank, peer], offset, symbols, BY_SWITCH))
            }
            Place::Net(offset) => {
                let cells = room(&mut self.ranks[rank].net, offset, symbols.len(), self.footprint.net);
                let cells = cells.ok_or("writes past its net buffer")?;
                require(all(cells, |cell| cell.mark() != BEING_PUT), "overwrites the source of a put")?;
                cells.copy_from_slice(symbols);
                Ok(())
            }
            Place::Input { .. } | Place::Inbox { .. } => Err("writes what is only to be read"),
        }
    }

    fn stage(&mut self, [from, to]: [usize; 2], offset: u32, symbols: &[Symbol], writer: u8) -> Outcome<()> {
        let exchange = self.ranks[from].exchanges + 1;
        let cells =
            room(grown_to(&mut self.ranks[to].inboxes, exchange), offset, symbols.len(), self.footprint.staging);
        let cells = cells.ok_or("writes past a peer's staging memory")?;
        require(all(cells, |cell| !cell.is_written()), "overwrites staged data")?;
        cells.iter_mut().zip(symbols).for_each(|(cell, symbol)| *cell = symbol.marked(writer));
        Ok(())
    }

    fn put(&mut self, rank: usize, put: &Put, symbols: &mut Vec<Symbol>) -> Outcome<()> {
        let (&Put { source, first, pieces, to, .. }, peer) = (put, put.peer as usize);
        require(self.ranks.get(peer).is_some_and(|it| it.host != self.ranks[rank].host), "puts to no other host")?;
        let has_heard = !self.recipe.runs_ahead || self.ranks[rank].started.has(self.recipe.root);
        require(has_heard, "puts before it has heard from the root")?;
        require(matches!(source, Place::Net(_) | Place::Input { .. }), "puts what no NIC can read")?;
        symbols.clear();
        self.read(rank, source, first, pieces as usize, symbols)?;
        let own = &mut self.ranks[rank];
        if let Place::Net(offset) = source {
            let cells = own.net.iter_mut().skip(offset as usize).take(pieces as usize);
            cells.for_each(|cell| *cell = cell.marked(BEING_PUT));
        }
        let (earlier, started) = (own.unsignalled.remove(&peer), own.started.clone());
        self.posted.push(Some(Posted { sender: rank as u32, source, span: [first, pieces, to], earlier, started }));
        let number = PutNumber::new(self.posted.len() as u32).ok_or("makes too many puts")?;
        let Some(signal) = put.signal else {
            own.unsignalled.insert(peer, number);
            return Ok(());
        };
        require((signal as usize) < self.signals, "sets a signal that there is no room for")?;
        let was_set = grown_to(&mut self.ranks[peer].signals, signal as usize).replace(number).is_some();
        require(!was_set, "sets a signal twice")
    }

    /// Takes the signal that a wait has found, and with it the data of all puts that it follows.
    fn receive(&mut self, rank: usize, wait: &Wait, symbols: &mut Vec<Symbol>) -> Outcome<()> {
        let mut next = Some(self.ranks[rank].signals[wait.signal as usize].take().ok_or("waits twice for one signal")?);
        while let Some(posted) = next.and_then(|number| self.posted[number.get() as usize - 1].take()) {
            let Posted { sender, source, span: [first, pieces, to], earlier, started } = posted;
            require(sender == wait.peer, "names the wrong rank in a wait")?;
            symbols.clear();
            self.read(sender as usize, source, first, pieces as usize, symbols)?;
            let own = &mut self.ranks[rank];
            let cells = room(&mut own.net, to, symbols.len(), self.footprint.net);
            let cells = cells.ok_or("is sent more than its net buffer holds")?;
            require(all(cells, |cell| !cell.is_written()), "is sent data for a place that is in use")?;
            cells.copy_from_slice(symbols);
            own.started.merge(&started);
            next = earlier;
        }
        Ok(())
    }

    fn check_ends(&self) -> Result<(), Defect> {
        let ranks = self.ranks.iter().enumerate();
        if let Some((rank, state)) = ranks.clone().find(|(_, state)| !state.is_done()) {
            return Err(Defect::Deadlock { rank, phase: state.phase });
        }
        let Recipe { runs_ahead, root, .. } = *self.recipe;
        let needed = Vec::from_iter(if runs_ahead { root..root + 1 } else { 0..self.ranks.len() });
        let all_needed = Started::of(&needed, self.ranks.len());
        for (rank, state) in ranks.clone() {
            let unawaited = state.signals.iter().flatten().flat_map(|number| &self.posted[number.get() as usize - 1]);
            let unawaited = unawaited.map(|posted| (posted.sender as usize, rank));
            if let Some((from, to)) = state.unsignalled.keys().map(|&to| (rank, to)).chain(unawaited).min() {
                return Err(Defect::StrayPut { from, to });
            }
            if let Some(behind) = state.started.first_missing(&all_needed).filter(|_| self.layout.hosts() > 1) {
                return Err(Defect::RunsAhead { rank, behind });
            }
        }
        let unwritten = |(rank, state): (usize, &Rank<'_>)| {
            let cell = state.output.iter().position(|is_written| !is_written)?;
            Some([rank, cell / self.footprint.chunk, cell % self.footprint.chunk])
        };
        let wrong = self.wrong.or_else(|| ranks.filter(|(_, state)| !all(&state.output, |it| it)).find_map(unwritten));
        wrong.map_or(Ok(()), |[rank, segment, piece]| Err(Defect::WrongOutput { rank, segment, piece }))
    }
}

/// It looks at every item, which lets the compiler take several at once.
fn all<T: Copy>(items: &[T], holds: impl Fn(T) -> bool) -> bool {
    items.iter().fold(true, |all, &item| all & holds(item))
}

/// `len` cells from `offset` in a buffer that grows with its use, up to `bound`.
fn room(buffer: &mut Vec<Symbol>, offset: u32, len: usize, bound: usize) -> Option<&mut [Symbol]> {
    let end = Some(offset as usize + len).filter(|&end| end <= bound)?;
    if buffer.len() < end {
        buffer.resize(end.next_power_of_two().min(bound), Symbol::default());
    }
    Some(&mut buffer[end - len..end])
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
