//! The copies and barriers of one rank's part in a collective.
//!
//! Enqueued copies cannot be withdrawn, so they run even if the call fails. Hence a rank only ever reads a peer's
//! buffer, and only ever writes to a peer's staging slots.

use oxccl_plan::{Call, Collective, Plan};

use crate::driver::Address;
use crate::memory::geometry::even_share;

/// What the host starts to send and receive at a barrier. The next barrier stays shut until that is done.
#[derive(Default)]
pub struct Chunk {
    /// The barrier, counted from one within its call.
    pub barrier: u32,
    /// How much goes to each other host, and comes from it.
    pub bytes: usize,
    /// For each other host in order: the offsets among the slots from which it goes, and to which it goes there.
    pub offsets: Vec<[usize; 2]>,
}

/// A range of a buffer.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Segment {
    pub address: Address,
    pub bytes: usize,
}

impl Segment {
    /// Part `index` when this is cut into parts of `size` bytes; empty past the end.
    pub(super) fn part(self, index: usize, size: usize) -> Self {
        let start = (index * size).min(self.bytes);
        Self { address: self.address + start as u64, bytes: size.min(self.bytes - start) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Copy {
        from: Address,
        to: Segment,
    },
    /// A copy to or from pinned host memory.
    CrossBus {
        from: Address,
        to: Segment,
    },
    /// Reduces the slots from `slots` on, with `own` in place of this rank's.
    Reduce {
        own: Address,
        slots: Address,
        to: Segment,
    },
    /// Holds the stream until every rank's has come to as many barriers, or to its last.
    Barrier,
}

/// Every rank's staging memory: two alternating sets, each with a slot for every sender.
#[derive(Clone, Copy, Default)]
pub(super) struct Slots {
    pub start: Address,
    pub stride: usize,
    pub slot_bytes: usize,
    pub rank: usize,
    pub ranks: usize,
}

/// What a rank enqueues for one call. It has at least two barriers, and ends with one.
pub struct Schedule {
    pub(super) call: Call,
    pub(super) steps: Vec<Step>,
    /// What goes to other hosts, in the order of its barriers.
    pub chunks: Vec<Chunk>,
    barriers: u32,
    slots: Slots,
}

impl Schedule {
    pub(super) fn new(call: Call, slots: Slots) -> Self {
        Self { call, steps: Vec::new(), chunks: Vec::new(), barriers: 0, slots }
    }

    /// How many barriers the host must open.
    pub fn barriers(&self) -> u32 {
        self.barriers
    }

    pub(super) fn barrier(&mut self) {
        self.barriers += 1;
        self.steps.push(Step::Barrier)
    }

    /// An all-gather or a broadcast: senders put their segments in their own outputs, where the others fetch them.
    pub fn through_outputs(mut self, plan: &Plan, input: Address, outputs: &[Address]) -> Self {
        let (rank, bytes) = (self.slots.rank, plan.segment_bytes);
        let offset = |sender: usize| (sender * plan.output_stride()) as u64;
        let from = |sender| Segment { address: outputs[rank] + offset(sender), bytes };
        if plan.senders.contains(rank) {
            self.copy(input, from(rank));
        }
        self.barrier();
        for sender in self.peers().filter(|&peer| plan.senders.contains(peer)) {
            self.copy(outputs[sender] + offset(sender), from(sender));
        }
        self.closed()
    }

    /// An all-to-all in which each rank fetches its segments from the others' inputs.
    pub fn through_inputs(mut self, inputs: &[Address], output: Address) -> Self {
        let (rank, bytes) = (self.slots.rank, self.call.segment_bytes());
        self.barrier();
        for sender in self.peers().chain([rank]) {
            let to = Segment { address: output + (sender * bytes) as u64, bytes };
            self.copy(inputs[sender] + (rank * bytes) as u64, to);
        }
        self.closed()
    }

    /// Any call that reduces nothing, through the slots.
    pub fn staged(self, plan: &Plan, input: Address, output: Address) -> Self {
        let (rank, ranks) = (self.slots.rank, self.slots.ranks);
        let segment = |start: Address, offset: usize, [sender, receiver]: [usize; 2]| {
            let is_used = plan.senders.contains(sender) && plan.receivers.contains(receiver);
            Segment { address: start + offset as u64, bytes: if is_used { plan.segment_bytes } else { 0 } }
        };
        let sent: Vec<_> = (0..ranks).map(|peer| segment(input, peer * plan.input_stride(), [rank, peer])).collect();
        let received: Vec<_> =
            (0..ranks).map(|peer| segment(output, peer * plan.output_stride(), [peer, rank])).collect();
        self.exchange(&sent, &received)
    }

    /// Gives a segment to each rank and takes one from each, through the slots. Ranks may need different numbers of
    /// rounds.
    pub fn exchange(mut self, sent: &[Segment], received: &[Segment]) -> Self {
        let Slots { rank, slot_bytes, .. } = self.slots;
        let longest = self.peers().map(|peer| sent[peer].bytes.max(received[peer].bytes)).max().unwrap_or(0);
        for round in 0..longest.div_ceil(slot_bytes).max(1) {
            self.deposit(round, |peer| sent[peer]);
            for peer in self.peers() {
                self.copy(self.slot(rank, round, peer), received[peer].part(round, slot_bytes));
            }
        }
        self.copy(sent[rank].address, received[rank]);
        self.closed()
    }

    /// Each rank gets one slice of every input in its slots and reduces it into its output, where the others fetch it.
    pub fn all_reduce(mut self, input: Address, outputs: &[Address]) -> Self {
        debug_assert_eq!(self.call.collective, Collective::AllReduce);
        let (Slots { rank, ranks, slot_bytes, .. }, bytes) = (self.slots, self.call.segment_bytes());
        let slice = |address, owner| Segment { address, bytes }.part(owner, even_share(bytes, ranks));
        for round in 0..slice(input, 0).bytes.div_ceil(slot_bytes) {
            self.deposit(round, |owner| slice(input, owner));
            let [own, to] = [input, outputs[rank]].map(|buffer| slice(buffer, rank).part(round, slot_bytes));
            if to.bytes > 0 {
                self.steps.push(Step::Reduce { own: own.address, slots: self.slot(rank, round, 0), to });
            }
        }
        self.barrier();
        for owner in self.peers() {
            self.copy(slice(outputs[owner], owner).address, slice(outputs[rank], owner));
        }
        self.closed()
    }

    /// Fills this rank's slot at every peer, and waits for all to have done so. A set is free again two rounds later,
    /// since its owner empties it before it comes to the next barrier.
    fn deposit(&mut self, round: usize, segment_for: impl Fn(usize) -> Segment) {
        for peer in self.peers() {
            let piece = segment_for(peer).part(round, self.slots.slot_bytes);
            self.copy(piece.address, Segment { address: self.slot(peer, round, self.slots.rank), ..piece });
        }
        self.barrier();
    }

    fn slot(&self, owner: usize, round: usize, sender: usize) -> Address {
        let Slots { start, stride, slot_bytes, ranks, .. } = self.slots;
        start + (owner * stride + (round % 2 * ranks + sender) * slot_bytes) as u64
    }

    pub(super) fn local_rank(&self) -> usize {
        self.slots.rank
    }

    /// Counting from this rank keeps the ranks from all starting with the same peer.
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let Slots { rank, ranks, .. } = self.slots;
        (1..ranks).map(move |distance| (rank + distance) % ranks)
    }

    pub(super) fn copy(&mut self, from: Address, to: Segment) {
        if to.bytes > 0 && from != to.address {
            self.steps.push(Step::Copy { from, to });
        }
    }

    pub(super) fn cross_bus(&mut self, from: Address, to: Segment) {
        self.steps.extend((to.bytes > 0).then_some(Step::CrossBus { from, to }));
    }

    /// Past the last barrier no peer uses this rank's buffers, and every slot is free.
    pub(super) fn closed(mut self) -> Self {
        self.barrier();
        self
    }
}
