//! One collective with every rank's input and expected output.

use oxccl_cpu::{Buffer, Collective, domain};
use oxccl_plan::{Algorithm, Call, Collective as Kind, Plan};

use crate::world::{Rank, Region};
use crate::{assert_same, noise, reference};

/// Where one rank keeps its buffers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    pub in_place: bool,
    pub in_window: bool,
    /// In elements.
    pub misalignment: usize,
}

pub struct Case {
    pub call: Call,
    pub plan: Plan,
    scales: Vec<u64>,
    inputs: Vec<Vec<u8>>,
    outputs: Vec<Vec<u8>>,
}

/// A rank's part in a case, ready to run.
pub struct Prepared {
    pub work: Collective,
    /// Each region, and what it must hold afterwards.
    expected: Vec<(Region, Vec<u8>)>,
}

impl Case {
    pub fn random(call: Call, ranks: usize, seed: u64) -> Self {
        let segments = |rank| match call.collective {
            Kind::Broadcast | Kind::Scatter if rank != call.root => 0,
            Kind::ReduceScatter | Kind::AllToAll | Kind::Scatter => ranks,
            _ => 1,
        };
        let inputs = (0..ranks).map(|rank| noise(seed ^ (rank as u64) << 32, segments(rank) * call.segment_bytes()));
        let scale = |bytes: &[u8]| u64::from_le_bytes(bytes.try_into().unwrap()) >> (64 - 8 * call.data_type.size());
        Self::new(call, inputs.collect(), noise(!seed, 8 * ranks).chunks(8).map(scale).collect())
    }

    pub fn new(call: Call, inputs: Vec<Vec<u8>>, scales: Vec<u64>) -> Self {
        let (ranks, bytes) = (inputs.len(), call.segment_bytes());
        let whole: Vec<&[u8]> = inputs.iter().map(Vec::as_slice).collect();
        let reduced = call.collective.reduces().then(|| reference::reduce(call.data_type, call.op, &whole, &scales));
        let reduced = reduced.unwrap_or_default();
        let segment = |all: &[u8], rank: usize| all[rank * bytes..][..bytes].to_vec();
        let output = |rank| match call.collective {
            Kind::Reduce | Kind::Gather if rank != call.root => Vec::new(),
            Kind::AllReduce | Kind::Reduce => reduced.clone(),
            Kind::ReduceScatter => segment(&reduced, rank),
            Kind::Broadcast => inputs[call.root].clone(),
            Kind::Scatter => segment(&inputs[call.root], rank),
            Kind::AllToAll => whole.iter().map(|input| segment(input, rank)).collect::<Vec<_>>().concat(),
            _ => inputs.concat(),
        };
        Self { call, plan: domain(ranks, false).plan(&call), outputs: (0..ranks).map(output).collect(), scales, inputs }
    }

    /// Overrides the planner, so that every path is met at every size.
    pub fn planned(mut self, two_shot: bool, zero_copy: bool) -> Self {
        let two_shot = two_shot && self.plan.shape.has_one_result();
        self.plan.algorithm = if two_shot { Algorithm::TwoShot } else { Algorithm::OneShot };
        self.plan.zero_copy = zero_copy;
        self
    }

    pub fn prepare(&self, rank: &mut Rank, placement: Placement) -> Prepared {
        let (input, output) = (&self.inputs[rank.index], &self.outputs[rank.index]);
        let misalignment = placement.misalignment * self.call.data_type.size();
        let buffer = |region: Region, start, content: &[u8]| match content {
            [] => Buffer { address: std::ptr::null_mut(), window: None },
            _ => region.buffer(start, placement.in_window && self.plan.zero_copy),
        };
        let (source, target, expected);
        if placement.in_place && !input.is_empty() && !output.is_empty() {
            let bytes = input.len().max(output.len());
            let start = |content: &[u8]| if content.len() < bytes { rank.index * content.len() } else { 0 };
            let (input_start, output_start) = (start(input), start(output));
            let region = rank.allocate(bytes, misalignment);
            region.write(input_start, input);
            let mut after = region.read().to_vec();
            after[output_start..][..output.len()].copy_from_slice(output);
            (source, target) = (buffer(region, input_start, input), buffer(region, output_start, output));
            expected = vec![(region, after)];
        } else {
            let (from, to) = (rank.allocate(input.len(), misalignment), rank.allocate(output.len(), misalignment));
            from.write(0, input);
            (source, target) = (buffer(from, 0, input), buffer(to, 0, output));
            expected = vec![(from, input.clone()), (to, output.clone())];
        }
        let scale = self.scales[rank.index];
        Prepared {
            work: Collective {
                call: self.call,
                fingerprint: self.call.fingerprint(),
                plan: self.plan,
                input: source,
                output: target,
                scale,
            },
            expected,
        }
    }

    /// Runs this rank's part, and checks it.
    pub fn run(&self, rank: &mut Rank, placement: Placement) {
        let prepared = self.prepare(rank, placement);
        assert_eq!(rank.run(&prepared.work), Ok(()));
        prepared.check();
    }
}

impl Prepared {
    pub fn check(&self) {
        let Collective { call, plan, .. } = self.work;
        for (region, expected) in &self.expected {
            assert_same(region.read(), expected, format_args!("{call} by {plan:?}"));
        }
    }

    pub fn snapshot(&self) -> Vec<Vec<u8>> {
        self.expected.iter().map(|(region, _)| region.read().to_vec()).collect()
    }
}
