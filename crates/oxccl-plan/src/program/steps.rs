//! The steps of a program.

use smallvec::SmallVec;

/// Where a step reads or writes. Ranks are numbered within the host, and offsets count pieces of the call's own type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Place {
    /// A segment of a rank's input. Only a zero-copy program names another rank's.
    Input { rank: u8, segment: u32 },
    /// A segment of a rank's output. Only a zero-copy program names another rank's.
    Output { rank: u8, segment: u32 },
    /// What a peer wrote to this rank's staging memory before the last exchange.
    Inbox { rank: u8, offset: u32 },
    /// A peer's staging memory, which it reads after the next exchange.
    Outbox { rank: u8, offset: u32 },
    /// This rank's net buffer.
    Net(u32),
    /// The same place in every rank's staging memory. A write reaches them all, and a read gives their sum.
    Multicast(u32),
}

/// One side of a move. Most have a single place, and a program can have thousands of moves.
pub type Places = SmallVec<[Place; 1]>;

/// How a move reduces its sources, which it does in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fold {
    /// Whether the sources are the inputs of the host's ranks, so that a scaled sum scales them. Otherwise they are
    /// partial results, in the type that travels between hosts.
    pub reads_inputs: bool,
    /// Whether the first source is the running sum of the earlier ranks' inputs, which the others carry on.
    pub continues: bool,
    /// Whether it gives the call's result, so that an average divides. Otherwise it gives a partial result.
    pub is_final: bool,
}

/// One reduce-copy. It reads the same pieces of every source, and writes the result to every destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    /// The first of its pieces in the chunk, which gives their place in an input or an output.
    pub first: u32,
    /// How many consecutive pieces it has.
    pub pieces: u32,
    /// Without one, there is a single source, and its bits are copied.
    pub fold: Option<Fold>,
    /// What is read.
    pub sources: Places,
    /// What is written.
    pub destinations: Places,
}

/// A write to the net buffer of a rank on another host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Put {
    /// The receiver, among all ranks.
    pub peer: u32,
    /// The net buffer, or the input if the program's [`Variant`](super::Variant) allows.
    pub source: Place,
    /// For a source in the input: its first piece in the chunk.
    pub first: u32,
    /// The length, in pieces of the call's own type.
    pub pieces: u32,
    /// The offset in the receiver's net buffer.
    pub to: u32,
    /// The receiver's signal that is set behind this put, and so behind all earlier ones.
    pub signal: Option<u32>,
}

/// A wait for one of this rank's signals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// Which one.
    pub signal: u32,
    /// Who sets it, among all ranks.
    pub peer: u32,
}

/// Steps of four kinds, taken in the order of the fields. Those of one kind do not depend on one another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Phase {
    pub waits: Vec<Wait>,
    pub moves: Vec<Move>,
    pub puts: Vec<Put>,
    /// Whether it ends with a signal to every rank of the host, and a wait for each one's.
    pub exchanges: bool,
}

/// What one rank does with each chunk. An executor first swaps headers with the ranks of its host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    /// In order.
    pub phases: Vec<Phase>,
}

impl Place {
    /// The place `pieces` further on. In a caller's buffer, a step's own position says that.
    pub(super) fn plus(self, pieces: u32) -> Self {
        match self {
            Self::Input { .. } | Self::Output { .. } => self,
            Self::Inbox { rank, offset } => Self::Inbox { rank, offset: offset + pieces },
            Self::Outbox { rank, offset } => Self::Outbox { rank, offset: offset + pieces },
            Self::Net(offset) => Self::Net(offset + pieces),
            Self::Multicast(offset) => Self::Multicast(offset + pieces),
        }
    }
}

impl Move {
    /// How many times larger than the call's own its sources are, and its destinations, if partial results grow so.
    pub fn growths(&self, growth: u32) -> [u32; 2] {
        let is_partial = self.fold.map_or([false; 2], |fold| [!fold.reads_inputs, !fold.is_final]);
        is_partial.map(|is_partial| if is_partial { growth } else { 1 })
    }
}
