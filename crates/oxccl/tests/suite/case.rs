//! A random call with each rank's own placement of its buffers, and the bytes that it must leave.

use fastrand::Rng;
use oxccl_core::raw::{Batch, Call, Collective, DataType, Op, Request, Scale, Segments};

use crate::rank::Rank;
use crate::reference;

/// Bytes around every buffer that must stay as they are.
const GUARD: usize = 256;

/// The same on all ranks.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub call: Call,
    /// Decides the inputs.
    pub data_seed: u64,
    /// Decides where each rank's buffers lie.
    pub placement_seed: u64,
}

/// A size up to `most`, of any order of magnitude, and often a round one.
pub fn random_size(random: &mut Rng, most: usize) -> usize {
    let bits = most.max(1).ilog2();
    let bits = random.u32(..=bits).max(random.u32(..=bits)).max(if random.u8(..4) == 0 { bits } else { 0 });
    if random.bool() { 1 << bits } else { random.usize(..=1 << bits) }
}

impl Case {
    /// With at most `most_bytes` in any buffer.
    pub fn random(random: &mut Rng, ranks: usize, most_bytes: usize) -> Self {
        use Collective::*;
        let kinds = [
            AllReduce,
            AllReduce,
            AllReduce,
            Reduce,
            Broadcast,
            AllGather,
            ReduceScatter,
            AllToAll,
            AllToAllV,
            Gather,
            Scatter,
        ];
        let collective = if random.u8(..30) == 0 { Barrier } else { random.choice(kinds).unwrap() };
        let common = [DataType::F32, DataType::Bf16, DataType::F16];
        let data_type = *random.choice(if random.clone().bool() { &common } else { DataType::ALL }).unwrap();
        let segments = if matches!(collective, AllReduce | Reduce | Broadcast) { 1 } else { ranks };
        let count =
            if collective == Barrier { 0 } else { random_size(random, most_bytes / segments / data_type.size()) };
        let mut call = Call::new(collective, count, data_type);
        if collective.reduces() && random.bool() {
            call.op = *random.choice(Op::ALL).unwrap();
        }
        if collective.is_rooted() {
            call.root = random.usize(..ranks);
        }
        Self { call, data_seed: random.u64(..), placement_seed: random.u64(..) }
    }

    /// The bits of one input element: any bits at all in some cases, and values that round in the others.
    fn element(&self, rank: usize, index: usize) -> u64 {
        let bits = Rng::with_seed(self.data_seed ^ (rank as u64) << 48 ^ index as u64).u64(..);
        if reference::is_float(self.call.data_type) && !self.data_seed.is_multiple_of(3) {
            return reference::narrow(self.call.data_type, bits as i32 as f32 / 2f32.powi(29));
        }
        bits >> (64 - 8 * self.call.data_type.size())
    }

    fn scale(&self, rank: usize) -> u64 {
        self.element(rank, 1 << 40)
    }

    fn bytes(&self, elements: impl Iterator<Item = u64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        elements.for_each(|bits| bytes.extend_from_slice(&bits.to_le_bytes()[..self.call.data_type.size()]));
        bytes
    }

    /// How many elements go from one rank to another.
    fn pair_count(&self, from: usize, to: usize) -> usize {
        let count = self.call.count;
        let mut random = Rng::with_seed(self.placement_seed ^ (from << 8 | to) as u64);
        if self.call.collective == Collective::AllToAllV { random_size(&mut random, count).min(count) } else { count }
    }

    fn input(&self, rank: usize, ranks: usize) -> Vec<u8> {
        use Collective::*;
        let segments = match self.call.collective {
            Broadcast | Scatter if rank != self.call.root => 0,
            ReduceScatter | AllToAll | AllToAllV | Scatter => ranks,
            _ => 1,
        };
        self.bytes((0..segments * self.call.count).map(|index| self.element(rank, index)))
    }

    fn output(&self, rank: usize, ranks: usize) -> Vec<u8> {
        use Collective::*;
        let Call { collective, count, data_type, op, root, .. } = self.call;
        let first = if matches!(collective, ReduceScatter | AllToAll | AllToAllV | Scatter) { rank * count } else { 0 };
        let from = |sender: usize| {
            (first..first + self.pair_count(sender, rank)).map(move |index| self.element(sender, index))
        };
        match collective {
            Reduce | Gather if rank != root => Vec::new(),
            AllReduce | Reduce | ReduceScatter => {
                let (scales, mut column): (Vec<_>, _) =
                    ((0..ranks).map(|rank| self.scale(rank)).collect(), vec![0; ranks]);
                self.bytes((first..first + count).map(|index| {
                    column.iter_mut().enumerate().for_each(|(rank, bits)| *bits = self.element(rank, index));
                    reference::reduce(data_type, op, &column, &scales)
                }))
            }
            Broadcast | Scatter => self.bytes(from(root)),
            _ => self.bytes((0..ranks).flat_map(from)),
        }
    }

    /// Reserves this rank's buffers and fills them.
    pub fn place(self, rank: &Rank) -> Placed {
        let mut random = Rng::with_seed(self.placement_seed);
        // Most ranks agree with the rest, so that the fast paths are taken too.
        let (mut in_window, mut in_place, odd_one) =
            (random.bool(), random.u8(..3) == 0, random.usize(..2 * rank.ranks));
        let mut skews = [0; 2];
        if odd_one == rank.rank {
            in_window ^= random.bool();
            in_place ^= random.bool();
            skews = skews.map(|_| random.usize(..4) * self.call.data_type.size());
        }
        self.place_at(rank, skews, in_window, in_place)
    }

    /// The same, with the input and the output so many bytes past aligned addresses.
    pub fn place_at(self, rank: &Rank, skews: [usize; 2], in_window: bool, in_place: bool) -> Placed {
        let (input, output) = (self.input(rank.rank, rank.ranks), self.output(rank.rank, rank.ranks));
        let own_segment = rank.rank * self.call.segment_bytes();
        let (input_at, output_at) = match self.call.collective {
            _ if !in_place || self.call.collective == Collective::AllToAllV => {
                (skews[0], (skews[0] + input.len()).next_multiple_of(256) + GUARD + skews[1])
            }
            _ if input.len() > output.len() && !output.is_empty() => (skews[0], skews[0] + own_segment),
            _ if output.len() > input.len() && !input.is_empty() => (skews[0] + own_segment, skews[0]),
            _ => (skews[0], skews[0]),
        };
        let (input_at, output_at) = (GUARD + input_at, GUARD + output_at);
        let len = (input_at + input.len()).max(output_at + output.len()) + GUARD;
        let (input, output) = (input_at..input_at + input.len(), output_at..output_at + output.len());
        let mut placed =
            Placed { case: self, start: rank.reserve(len, in_window), input, output, expected: vec![0; len] };
        placed.refill(rank, self.data_seed);
        placed
    }
}

/// A case on one rank.
pub struct Placed {
    pub case: Case,
    start: *mut u8,
    input: std::ops::Range<usize>,
    output: std::ops::Range<usize>,
    expected: Vec<u8>,
}

impl Placed {
    /// New inputs in the same buffers.
    pub fn refill(&mut self, rank: &Rank, data_seed: u64) {
        self.case.data_seed = data_seed;
        self.expected.fill(0x5a);
        self.expected[self.input.clone()].copy_from_slice(&self.case.input(rank.rank, rank.ranks));
        rank.write(self.start, &self.expected);
        self.expected[self.output.clone()].copy_from_slice(&self.case.output(rank.rank, rank.ranks));
    }

    /// Unused buffers are null.
    fn pointers(&self) -> [*mut u8; 2] {
        [&self.input, &self.output]
            .map(|range| if range.is_empty() { std::ptr::null_mut() } else { self.start.wrapping_add(range.start) })
    }

    fn request(&self, rank: &Rank) -> Request {
        let [input, output] = self.pointers();
        Request {
            call: self.case.call,
            input,
            output,
            scale: Scale::Value(self.case.scale(rank.rank)),
            stream: rank.stream,
        }
    }

    pub fn submit(&self, rank: &Rank) -> oxccl::Result<()> {
        if self.case.call.collective != Collective::AllToAllV {
            return rank.submit_request(&self.request(rank));
        }
        // SAFETY: the buffers are in the rank's arenas.
        unsafe { Batch::with_spare(|batch| self.push(rank, batch)) }
    }

    pub fn push(&self, rank: &Rank, batch: &mut Batch) -> oxccl::Result<()> {
        let case = &self.case;
        if case.call.collective != Collective::AllToAllV {
            return batch.push(&rank.comm, &self.request(rank));
        }
        let list = |entry: &dyn Fn(usize) -> usize| (0..rank.ranks).map(entry).collect::<Vec<_>>();
        let (sent, received) =
            (list(&|to| case.pair_count(rank.rank, to)), list(&|from| case.pair_count(from, rank.rank)));
        let (sent_at, received_at) = (list(&|to| to * case.call.count), list(&|from| received[..from].iter().sum()));
        let [input, output] = self.pointers();
        let sides = [
            Segments { start: input, counts: &sent, offsets: &sent_at },
            Segments { start: output, counts: &received, offsets: &received_at },
        ];
        batch.push_all_to_all_v(&rank.comm, case.call.data_type, sides, rank.stream)
    }

    /// The output is right, and no other byte has changed.
    pub fn verify(&self, rank: &Rank) {
        self.compare(rank, &self.expected);
    }

    /// After a failure: no byte outside the output has changed, and on a GPU the output is NaN, or all ones.
    pub fn verify_failed(&self, rank: &Rank) {
        let mut expected = self.expected.clone();
        let output = &mut expected[self.output.clone()];
        match rank.gpu {
            Some(_) => output.fill(if reference::is_fnuz(self.case.call.data_type) { 0x80 } else { 0xff }),
            None => output.copy_from_slice(&rank.read(self.pointers()[1], output.len())),
        }
        self.compare(rank, &expected);
    }

    fn compare(&self, rank: &Rank, expected: &[u8]) {
        let found: Vec<u8> = rank.read(self.start, expected.len());
        if found != expected {
            let at = (0..found.len()).find(|&at| found[at] != expected[at]).unwrap() / 8 * 8;
            let (near, Self { case, input, output, .. }) = (at..found.len().min(at + 16), self);
            let plan = oxccl_core::raw::selector_of(&rank.comm).predict(&case.call);
            panic!(
                "{case:?}, input {input:?}, output {output:?}, {plan:?}: at {at}, {:x?} is not {:x?}",
                &found[near.clone()],
                &expected[near]
            );
        }
    }
}
