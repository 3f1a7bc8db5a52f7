//! All that a collective's programs follow from, and the memory that they use.

use super::tree::{SUM_RADIX, Tree};
use crate::{Call, Collective, DataType, HostLayout, NetworkAlgorithm, Op, Shape};

/// How many kinds of signal a leader has.
pub(super) const SIGNAL_KINDS: usize = 3;

/// One way to run a collective, whatever its size. Calls with equal recipes can run as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// What is done.
    pub collective: Collective,
    /// Its root, or 0.
    pub root: usize,
    /// How the leaders exchange data. On a single host it has no effect.
    pub algorithm: NetworkAlgorithm,
    /// How many lanes share the one result, or the ranks' segments. On a host with fewer ranks, each leads several.
    pub lanes: usize,
    /// How many times larger than an element a partial result is between hosts.
    pub growth: u8,
    /// Whether the inputs are scaled.
    pub scales: bool,
    /// Whether the bits depend on the order of a reduction, so that it must follow the fixed tree.
    pub is_ordered: bool,
    /// Whether it is a broadcast that hears only from its root. [`Rounds`](crate::Rounds) says when that is safe.
    pub runs_ahead: bool,
}

/// What may differ between hosts. It changes nothing that crosses the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant {
    /// Whether the host's ranks read and write one another's buffers, and stage nothing.
    pub is_zero_copy: bool,
    /// Whether a put may read the input itself.
    pub puts_input: bool,
}

/// Bounds on what any rank's program uses, in pieces of the call's own type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The pieces in a chunk of one segment.
    pub chunk: usize,
    /// The staging memory that one exchange hands over.
    pub staging: usize,
    /// The net buffer.
    pub net: usize,
}

/// A lane's part of its leader's net buffer, which holds partial results, then results, and then the inbox.
#[derive(Clone, Copy)]
pub(super) struct LaneRoom {
    /// The most pieces that one host owns, and that the lane has.
    pub block: usize,
    pub whole: usize,
    pub results: usize,
    pub inbox: usize,
    pub end: usize,
}

impl Recipe {
    /// The recipe for a call on these hosts, in one lane and in direct messages.
    pub fn of(call: &Call, layout: &HostLayout) -> Self {
        use DataType::*;
        let Call { collective, data_type, op, root, .. } = *call;
        let is_ordered = layout.hosts() > 1 && call.rounds();
        // A partial sum of f16 or fp8 could overflow although the whole does not, and a scaled bf16 could vanish.
        let widens = is_ordered && (data_type != Bf16 || op == Op::ScaledSum);
        let growth = if widens { (F32.size() / data_type.size()).max(1) as u8 } else { 1 };
        let (algorithm, scales) = (NetworkAlgorithm::Direct, op == Op::ScaledSum);
        Self { collective, root, algorithm, lanes: 1, growth, scales, is_ordered, runs_ahead: false }
    }

    /// What the collective means.
    pub fn shape(&self) -> Shape {
        Shape::of(self.collective)
    }

    /// The same broadcast, for chunks that run ahead.
    pub fn ahead(self) -> Self {
        Self { runs_ahead: true, ..self }
    }

    /// An all-to-all-v has none either, since its data goes as sends and receives.
    pub(crate) fn has_data(&self) -> bool {
        !matches!(self.collective, Collective::Barrier | Collective::AllToAllV)
    }

    /// Whether a lane's data flows whole, and not in a block for each host.
    pub(crate) fn flows_whole(&self) -> bool {
        matches!(self.algorithm, NetworkAlgorithm::Tree | NetworkAlgorithm::OneShot)
    }

    /// Whether each rank of a single host reduces all of the data for itself.
    pub(super) fn is_replicated(&self, layout: &HostLayout) -> bool {
        (self.collective, self.lanes, layout.hosts()) == (Collective::AllReduce, 1, 1)
    }

    /// The tree that messages follow. With a single level, every host talks to every other.
    pub(crate) fn tree(&self, hosts: usize) -> Tree {
        let radix = match self.algorithm {
            NetworkAlgorithm::Tree | NetworkAlgorithm::HalvingDoubling if self.is_ordered => SUM_RADIX,
            NetworkAlgorithm::Tree | NetworkAlgorithm::HalvingDoubling => 2,
            _ => hosts.max(2),
        };
        Tree { hosts, radix }
    }

    /// Whether a rank can offer zero-copy for a call. Each of its input and its output has an address, which is zero if
    /// the buffer is unused, and may be mapped by the host's other ranks.
    pub fn can_share(&self, layout: &HostLayout, call: &Call, [input, output]: [(usize, bool); 2]) -> bool {
        let is_mapped = |(address, is_mapped): (usize, bool)| is_mapped || address == 0;
        if self.collective == Collective::AllToAll {
            // In place, what arrives would overwrite segments that peers have yet to read.
            return is_mapped(input) && input.0.abs_diff(output.0) >= call.segment_bytes() * layout.ranks();
        }
        let (shape, each_leads_its_own) = (self.shape(), self.lanes == layout.most_ranks());
        (is_mapped(input) || shape.split_output && each_leads_its_own)
            && (is_mapped(output) || shape.split_input && each_leads_its_own)
    }

    /// What its programs use.
    pub fn footprint(&self, layout: &HostLayout) -> Footprint {
        let (shape, hosts, most) = (self.shape(), layout.hosts(), layout.most_ranks());
        let most_of = |of: &dyn Fn(usize) -> usize| layout.host_sizes().iter().map(|&size| of(size)).max().unwrap_or(0);
        if !self.has_data() {
            return Footprint { chunk: 1, staging: 0, net: 0 };
        }
        if self.collective == Collective::AllToAll {
            let forwarded = |size: usize| hosts * most.div_ceil(size) * size;
            let net = if hosts > 1 { layout.ranks() + most_of(&forwarded) } else { 0 };
            return Footprint { chunk: 1, staging: most_of(&|size| if size > 1 { forwarded(size) } else { 0 }), net };
        }
        let room = self.lane_room(layout);
        let staging = |size: usize| {
            let senders = if shape.only_root_sends { 1 } else { size };
            let collected = if shape.split_output { size } else { self.lanes.div_ceil(size) * senders * room.whole };
            let delivered = if shape.split_input { 1 } else { self.lanes * room.whole };
            if size > 1 { collected.max(delivered) } else { 0 }
        };
        Footprint {
            chunk: if shape.has_one_result() { self.lanes * room.whole } else { 1 },
            staging: most_of(&staging),
            net: if hosts > 1 { most_of(&|size| self.lanes.div_ceil(size)) * room.end } else { 0 },
        }
    }

    /// How many signals a channel needs for any recipe.
    pub(crate) fn signals(layout: &HostLayout) -> usize {
        layout.most_ranks().div_ceil(layout.host_sizes()[0]) * SIGNAL_KINDS * layout.hosts()
    }

    pub(super) fn lane_room(&self, layout: &HostLayout) -> LaneRoom {
        let (shape, hosts, growth) = (self.shape(), layout.hosts(), usize::from(self.growth));
        let block = if shape.has_one_result() { 1 } else { layout.most_ranks().div_ceil(self.lanes) };
        let whole = if self.flows_whole() { 1 } else { hosts * block };
        let inbox = match self.algorithm {
            _ if !shape.reduces => 0,
            NetworkAlgorithm::Ring => whole,
            _ => most_inbox(self.tree(hosts), 0..hosts, block, whole),
        };
        let results = if shape.reduces { whole * growth } else { 0 };
        let keeps_results = !matches!(
            (self.collective, self.algorithm),
            (Collective::ReduceScatter, _) | (Collective::AllReduce, NetworkAlgorithm::OneShot)
        );
        let inbox_start = results + if keeps_results { whole } else { 0 };
        LaneRoom { block, whole, results, inbox: inbox_start, end: inbox_start + inbox * growth }
    }
}

/// The most pieces that a host holds within `child`, if it holds `held` within a node of `hosts` hosts.
pub(super) fn held_within(child: usize, hosts: usize, held: usize, whole: usize) -> usize {
    whole.min(held * hosts.div_ceil(child))
}

/// The room that any host under `hosts` needs for the partial results that it is sent there: a slot for each child.
fn most_inbox(tree: Tree, hosts: std::ops::Range<usize>, held: usize, whole: usize) -> usize {
    let Some(node) = tree.path(hosts.start).into_iter().rfind(|node| node.hosts == hosts) else { return 0 };
    let mut shapes = vec![node.child(0), node.child(node.children() - 1)];
    shapes.dedup_by_key(|child| child.len());
    let below = shapes.into_iter().filter(|child| child.len() > 1).map(|child| {
        let held = held_within(child.len(), hosts.len(), held, whole);
        most_inbox(tree, child, held, whole)
    });
    node.children() * held + below.max().unwrap_or(0)
}
