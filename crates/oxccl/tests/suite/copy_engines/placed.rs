//! A call with the buffers that the copy engines need, and its plain reference.

use oxccl::ErrorKind;
use oxccl_core::raw::{Batch, Call, Collective, Request, Segments};

use crate::rank::{Rank, assert_fails};
use crate::reference;

/// A call whose buffers are at the same offsets on all ranks, and the bytes that it must leave there.
pub struct Placed {
    call: Call,
    start: *mut u8,
    input: usize,
    output: std::ops::Range<usize>,
    expected: Vec<u8>,
}

/// Inputs repeat after this many elements, which keeps the reference quick.
const PERIOD: usize = 251;

fn element(call: &Call, sender: usize, index: usize) -> u64 {
    let bits = fastrand::Rng::with_seed((sender * PERIOD + index % PERIOD) as u64).u64(..);
    match reference::is_float(call.data_type) {
        true => reference::narrow(call.data_type, bits as i32 as f32 / 2f32.powi(29)),
        false => bits >> (64 - 8 * call.data_type.size()),
    }
}

fn run_of(call: &Call, first: usize, count: usize, element: impl Fn(usize) -> u64) -> Vec<u8> {
    let size = call.data_type.size();
    let bytes = |index| element(index).to_le_bytes().into_iter().take(size);
    let mut run = (first..first + PERIOD).flat_map(bytes).collect::<Vec<_>>().repeat(count.div_ceil(PERIOD));
    run.truncate(count * size);
    run
}

/// In an all-to-all-v the pairs differ, and the last rank only has a little.
fn pair_count(call: &Call, [from, to]: [usize; 2], ranks: usize) -> usize {
    match call.collective {
        Collective::AllToAllV if from.max(to) == ranks - 1 => call.count.min(from),
        Collective::AllToAllV => call.count / (1 + from),
        _ => call.count,
    }
}

impl Placed {
    pub fn new(rank: &Rank, call: Call, in_place: bool) -> Self {
        use Collective::*;
        let (me, ranks, segment) = (rank.rank, rank.ranks, call.segment_bytes());
        let splits = matches!(call.collective, AllToAll | AllToAllV | Scatter);
        let joins = matches!(call.collective, AllGather | AllToAll | AllToAllV | Gather);
        let [input_bytes, output_bytes] = [splits, joins].map(|is_long| segment * if is_long { ranks } else { 1 });
        let from = |sender: usize| {
            let count = pair_count(&call, [sender, me], ranks);
            run_of(&call, if splits { me * call.count } else { 0 }, count, |index| element(&call, sender, index))
        };
        let result = match call.collective {
            Gather if me != call.root => Vec::new(),
            Broadcast | Scatter => from(call.root),
            AllReduce => run_of(&call, 0, call.count, |index| {
                let column: Vec<_> = (0..ranks).map(|sender| element(&call, sender, index)).collect();
                reference::reduce(call.data_type, call.op, &column, &[])
            }),
            _ => (0..ranks).map(from).collect::<Vec<_>>().concat(),
        };

        let guard = 16;
        let (input, output) = match (in_place && call.collective != AllToAllV, splits, joins) {
            (false, ..) => (guard, (2 * guard + input_bytes).next_multiple_of(16)),
            (true, true, false) => (guard, guard + me * segment),
            (true, false, true) => (guard + me * segment, guard),
            (true, ..) => (guard, guard),
        };
        let mut expected = vec![0x5a; (guard + input_bytes).max(output + output_bytes) + guard];
        let own = run_of(&call, 0, input_bytes / call.data_type.size(), |index| element(&call, me, index));
        expected[input..][..input_bytes].copy_from_slice(&own);
        let (start, output) = (rank.buffer(&expected, true), output..output + result.len());
        expected[output.clone()].copy_from_slice(&result);
        Self { call, start, input, output, expected }
    }

    pub fn request(&self, rank: &Rank) -> Request {
        let [input, output] = [self.input, self.output.start].map(|at| self.start.wrapping_add(at));
        Request::new(self.call, input, output, rank.stream)
    }

    pub fn submit(&self, rank: &Rank) -> oxccl::Result<()> {
        let request @ Request { call, input, output, .. } = self.request(rank);
        if call.collective != Collective::AllToAllV {
            return rank.submit_request(&request);
        }
        let list = |entry: &dyn Fn(usize) -> usize| (0..rank.ranks).map(entry).collect::<Vec<_>>();
        let sent = list(&|to| pair_count(&call, [rank.rank, to], rank.ranks));
        let received = list(&|from| pair_count(&call, [from, rank.rank], rank.ranks));
        let (sent_at, received_at) = (list(&|to| to * call.count), list(&|from| received[..from].iter().sum()));
        let sides = [
            Segments { start: input.cast_mut(), counts: &sent, offsets: &sent_at },
            Segments { start: output, counts: &received, offsets: &received_at },
        ];
        // SAFETY: the buffers are in the rank's arena.
        unsafe { Batch::with_spare(|batch| batch.push_all_to_all_v(&rank.comm, call.data_type, sides, rank.stream)) }
    }

    #[track_caller]
    pub fn verify(&self, rank: &Rank) {
        let found = rank.read::<u8>(self.start, self.expected.len());
        let first_wrong = || found.iter().zip(&self.expected).position(|(found, expected)| found != expected);
        assert!(found == self.expected, "{} at {:?}: byte {:?} is wrong", self.call, self.output, first_wrong());
    }

    /// The output is all ones, and no other byte has changed.
    #[track_caller]
    pub fn verify_lost(mut self, rank: &Rank, submitted: oxccl::Result<()>, kind: ErrorKind, phrases: &[&str]) {
        assert_fails(rank.finish(submitted), kind, phrases);
        self.expected[self.output.clone()].fill(0xff);
        self.verify(rank);
    }
}
