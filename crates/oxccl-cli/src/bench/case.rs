//! One call of a benchmark: its sizes as nccl-tests counts them, and what belongs where in its buffers.
//!
//! This does not use the planner's routes, so that the check is independent of what it checks.

use oxccl_core::raw::{Call, Collective, DataType, Op};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    AllToAllV,
    Gather,
    Scatter,
    /// Each rank sends to the next, in a ring.
    SendRecv,
    Barrier,
    /// A dispatch to experts and its combine, with the elements that each token sends.
    Experts(usize),
}

use Kind::*;

impl Kind {
    /// Those that take a count.
    pub const WITH_DATA: [Self; 10] =
        [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, AllToAllV, Gather, Scatter, SendRecv];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::WITH_DATA.into_iter().chain([Barrier, Experts(0)])
    }

    fn identity(self) -> (&'static str, Collective) {
        match self {
            AllReduce => ("all-reduce", Collective::AllReduce),
            Reduce => ("reduce", Collective::Reduce),
            Broadcast => ("broadcast", Collective::Broadcast),
            AllGather => ("all-gather", Collective::AllGather),
            ReduceScatter => ("reduce-scatter", Collective::ReduceScatter),
            AllToAll => ("all-to-all", Collective::AllToAll),
            AllToAllV => ("all-to-all-v", Collective::AllToAllV),
            Gather => ("gather", Collective::Gather),
            Scatter => ("scatter", Collective::Scatter),
            SendRecv => ("send-recv", Collective::Send),
            Barrier => ("barrier", Collective::Barrier),
            Experts(_) => ("experts", Collective::AllToAllV),
        }
    }

    pub fn name(self) -> &'static str {
        self.identity().0
    }

    pub fn collective(self) -> Collective {
        self.identity().1
    }

    /// The values of `in_place` for which NCCL defines a result.
    pub fn placements(self) -> &'static [bool] {
        if matches!(self, AllToAll | AllToAllV | SendRecv | Barrier | Experts(_)) { &[false] } else { &[false, true] }
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let remote_share = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce | Experts(_) => 2.0 * remote_share,
            AllGather | ReduceScatter | AllToAll | AllToAllV | Gather | Scatter => remote_share,
            Reduce | Broadcast | SendRecv | Barrier => 1.0,
        }
    }

    /// Whether the larger buffer holds `count` elements for each rank.
    fn is_segmented(self) -> bool {
        matches!(self, AllGather | ReduceScatter | AllToAll | Gather | Scatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Case {
    pub kind: Kind,
    pub data_type: DataType,
    pub op: Op,
    pub root: usize,
    /// NCCL's `count` argument; for an all-to-all-v, all the elements that a rank sends; for experts, its tokens.
    pub count: usize,
    pub in_place: bool,
    /// How many elements in this rank's two buffers start.
    pub shifts: [usize; 2],
    /// How many such calls form a group, with their buffers end to end.
    pub group: usize,
    pub rank: usize,
    pub ranks: usize,
}

/// A run of elements in an input or an output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    /// In elements.
    pub offset: usize,
    pub count: usize,
    /// None for the reduction over all ranks.
    pub sender: Option<usize>,
    /// None where every receiver gets the same.
    pub receiver: Option<usize>,
}

impl Case {
    /// An empty call on f32, alone and out of place.
    pub fn new(kind: Kind, rank: usize, ranks: usize) -> Self {
        let (data_type, op) = (DataType::F32, Op::Sum);
        Self { kind, data_type, op, root: 0, count: 0, in_place: false, shifts: [0; 2], group: 1, rank, ranks }
    }

    /// The same without shifts, and with its count rounded up to whole cache lines.
    pub fn aligned(self) -> Self {
        Self { count: self.count.next_multiple_of(64 / self.data_type.size()), shifts: [0; 2], ..self }
    }

    /// The calls of its group.
    pub fn members(self) -> impl Iterator<Item = Self> + Clone {
        let elements = self.bytes() / self.group / self.data_type.size();
        (0..self.group).map(move |index| Self { shifts: self.shifts.map(|it| it + index * elements), group: 1, ..self })
    }

    /// What this rank's inputs and outputs hold together.
    pub fn moved_bytes(&self) -> usize {
        let elements: usize = self.inputs().iter().chain(&self.outputs()).map(|piece| piece.count).sum();
        elements * self.group * self.data_type.size()
    }

    /// The same call with at most `bytes` in its larger buffer.
    pub fn sized(self, bytes: usize) -> Self {
        let elements = bytes / self.group / self.data_type.size();
        let (each, in_16_bytes) = (elements / self.ranks, 16 / self.data_type.size());
        let aligned = if each < in_16_bytes { each } else { each - each % in_16_bytes };
        Self { count: if self.kind.is_segmented() { aligned } else { elements }, ..self }
    }

    /// The size of the larger buffer, for the whole group.
    pub fn bytes(&self) -> usize {
        let width = match self.kind {
            Experts(width) => width,
            kind if kind.is_segmented() => self.ranks,
            _ => 1,
        };
        self.count * self.data_type.size() * width * self.group
    }

    pub fn call(&self) -> Call {
        Call { op: self.op, root: self.root, ..Call::new(self.kind.collective(), self.count, self.data_type) }
    }

    /// The first call's input and output, given two buffers that hold [`Self::bytes`] after the shifts.
    pub fn addresses(&self, buffers: [*mut u8; 2]) -> [*mut u8; 2] {
        let [first, second] = [0, 1].map(|side| buffers[side].wrapping_add(self.shifts[side] * self.data_type.size()));
        let own_part = second.wrapping_add(self.rank * self.count * self.data_type.size());
        match self.kind {
            _ if !self.in_place => [first, second],
            AllGather | Gather => [own_part, second],
            ReduceScatter | Scatter => [second, own_part],
            _ => [second, second],
        }
    }

    pub fn inputs(&self) -> Vec<Piece> {
        let (sender, all) = (Some(self.rank), 0..self.ranks);
        match self.kind {
            Barrier | Experts(_) => Vec::new(),
            Broadcast | Scatter if self.rank != self.root => Vec::new(),
            AllReduce | Reduce | Broadcast | AllGather => self.side_by_side([(sender, None)]),
            ReduceScatter | AllToAll | AllToAllV | Scatter => self.side_by_side(all.map(|peer| (sender, Some(peer)))),
            Gather => self.side_by_side([(sender, Some(self.root))]),
            SendRecv => self.side_by_side([(sender, Some((self.rank + 1) % self.ranks))]),
        }
    }

    pub fn outputs(&self) -> Vec<Piece> {
        let (receiver, all) = (Some(self.rank), 0..self.ranks);
        match self.kind {
            Barrier | Experts(_) => Vec::new(),
            Reduce | Gather if self.rank != self.root => Vec::new(),
            AllReduce | Reduce => self.side_by_side([(None, None)]),
            ReduceScatter => self.side_by_side([(None, receiver)]),
            Broadcast => self.side_by_side([(Some(self.root), None)]),
            Scatter => self.side_by_side([(Some(self.root), receiver)]),
            AllGather => self.side_by_side(all.map(|peer| (Some(peer), None))),
            AllToAll | AllToAllV | Gather => self.side_by_side(all.map(|peer| (Some(peer), receiver))),
            SendRecv => self.side_by_side([(Some((self.rank + self.ranks - 1) % self.ranks), receiver)]),
        }
    }

    fn side_by_side(&self, ends: impl IntoIterator<Item = (Option<usize>, Option<usize>)>) -> Vec<Piece> {
        let mut end = 0;
        let piece = |(sender, receiver)| {
            let count = match (self.kind, sender, receiver) {
                (AllToAllV, Some(sender), Some(receiver)) => self.uneven_share((sender + receiver) % self.ranks),
                _ => self.count,
            };
            end += count;
            Piece { offset: end - count, count, sender, receiver }
        };
        ends.into_iter().map(piece).collect()
    }

    /// The shares are as 1 : 2 : 3 and so on, and add up to the count.
    fn uneven_share(&self, index: usize) -> usize {
        let before = |index: usize| self.count * (index * (index + 1)) / (self.ranks * (self.ranks + 1));
        before(index + 1) - before(index)
    }
}
