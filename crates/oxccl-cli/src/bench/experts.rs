//! What `oxccl bench experts` times: a dispatch and its combine, on routing that is uniformly random.
//!
//! Every expert returns its token as it is. Values are whole numbers up to 7, which FP8 carries exactly.

use std::cell::RefCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::Result;
use oxccl::{Collectives, Communicator, F8E4M3, bf16, f16};
use oxccl_core::raw::experts::{Combine, Dispatch, ExpertPlan, ExpertShape, SCALE_GROUP};
use oxccl_core::raw::{self, DataType, ExpertBuffer, ExpertLayout, ExpertWork, TokenFormat};

use super::args::ExpertArgs;
use super::case::Case;
use super::library::{Buffer, Library, Wrong};
use super::processor::Processor;

pub struct ExpertStep<'a> {
    /// It goes first, since it waits for the calls that use the rest.
    buffer: RefCell<ExpertBuffer>,
    plan: ExpertPlan,
    processor: &'a Processor,
    dispatch: Dispatch,
    combine: Combine,
    /// The rows that are used in each matrix, and what each token's values are multiplied by.
    used: Vec<usize>,
    factors: Vec<f32>,
    has_fnuz: bool,
    _memory: Vec<Buffer>,
}

fn hash(words: [usize; 3]) -> usize {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(words) as usize
}

fn ids_of(shape: &ExpertShape, rank: usize, token: usize) -> Vec<usize> {
    let mut ids = Vec::new();
    for id in (0..).map(|draw| hash([rank, token, draw]) % shape.experts) {
        ids.extend((!ids.contains(&id)).then_some(id));
        if ids.len() == shape.top_k {
            break;
        }
    }
    ids
}

/// A token's row, times `factor`. Every group has a 7, and so the same scale.
fn row_of(plan: &ExpertPlan, token: usize, factor: f32) -> Vec<u8> {
    let (seed, narrow) = (hash([plan.rank, token, usize::MAX]), |value: f32| match plan.data_type {
        DataType::Bf16 => bf16::from_f32(value).to_le_bytes(),
        _ => f16::from_f32(value).to_le_bytes(),
    });
    let value = |at: usize| if at.is_multiple_of(SCALE_GROUP) { 7 } else { 1 + ((seed >> (at % 61)) + at / 61) % 7 };
    (0..plan.shape.hidden).flat_map(|at| narrow(value(at) as f32 * factor)).collect()
}

impl<'a> ExpertStep<'a> {
    /// With all ranks.
    pub fn new(args: &ExpertArgs, comm: &Communicator, processor: &'a Processor, case: &Case) -> Result<Self> {
        let (&ExpertArgs { experts, top_k, hidden, .. }, tokens) = (args, case.count);
        let shape = ExpertShape { experts, top_k, hidden, max_tokens: tokens };
        let layout = ExpertLayout::ALL.into_iter().find(|it| it.name() == args.layout).expect("clap has checked it");
        let mut buffer = ExpertBuffer::new(comm, shape, case.data_type, processor.stream().is_some())?;
        let (plan, is_expert_major) = (buffer.plan().clone(), layout == ExpertLayout::ExpertMajor);
        let bins = |rank, token| {
            let mut bins: Vec<_> = ids_of(&shape, rank, token).iter().map(|id| id / plan.bin_experts(layout)).collect();
            bins.sort_unstable();
            bins.dedup();
            bins
        };
        let mut used = vec![0; plan.matrices(layout)];
        for (sender, token) in (0..comm.size()).flat_map(|sender| (0..tokens).map(move |token| (sender, token))) {
            for bin in bins(sender, token).into_iter().filter(|bin| bin / plan.rank_bins(layout) == comm.rank()) {
                used[if layout == ExpertLayout::RankMajor { sender } else { bin % plan.rank_bins(layout) }] += 1;
            }
        }
        let weight = if is_expert_major { 0.125f32 } else { 1.0 };
        let factors = (0..tokens).map(|token| weight * bins(comm.rank(), token).len() as f32).collect();

        let (mut memory, room) = (Vec::new(), used.iter().copied().max().unwrap_or(0));
        let mut allocate = |bytes: usize, content: &[u8]| -> Result<usize> {
            memory.push(Buffer::new(comm, bytes.max(1), false)?);
            let address = memory[memory.len() - 1].address();
            // SAFETY: the memory is new, and has room for the content.
            (!content.is_empty()).then(|| unsafe { processor.write(address, content) }).transpose()?;
            Ok(address.addr())
        };
        let input: Vec<_> = (0..tokens).flat_map(|token| row_of(&plan, token, 1.0)).collect();
        let ids = (0..tokens).flat_map(|token| ids_of(&shape, comm.rank(), token));
        let ids: Vec<_> = ids.flat_map(|id| (id as i64).to_le_bytes()).collect();
        let (weights, rows) = (weight.to_le_bytes().repeat(tokens * top_k), used.len() * room);
        let [output_ids, output_weights] =
            [8, 4].map(|size| if is_expert_major { Ok(0) } else { allocate(size * rows * top_k, &[]) });
        let mut dispatch = Dispatch {
            tokens,
            format: TokenFormat::Plain,
            input: allocate(input.len(), &input)?,
            scales: 0,
            ids: allocate(ids.len(), &ids)?,
            weights: allocate(weights.len(), &weights)?,
            layout,
            room,
            output: allocate(2 * rows * hidden, &[])?,
            output_scales: 0,
            scales_by_column: false,
            output_ids: output_ids?,
            output_weights: output_weights?,
            sources: 0,
            counts: allocate(4 * plan.counts(layout), &[])?,
            route: allocate(4 * plan.route(layout).len, &[])?,
        };
        let (weights, output) = (if is_expert_major { dispatch.weights } else { 0 }, allocate(input.len(), &[])?);
        let combine = Combine { tokens, layout, room, route: dispatch.route, input: dispatch.output, weights, output };
        let fp8 = args
            .fp8
            .then(|| anyhow::Ok((allocate(rows * hidden, &[])?, allocate(4 * rows * hidden / SCALE_GROUP, &[])?)));
        // An allocation may wait for the kernels of another rank on this GPU.
        comm.barrier()?;
        if let Some((output, output_scales)) = fp8.transpose()? {
            // The experts' results are those of one plain dispatch.
            // SAFETY: the buffers are as long as the plan says, and are kept until the call has ended.
            unsafe { buffer.run(&ExpertWork::Dispatch(dispatch), processor.stream()) }?;
            processor.finish()?;
            dispatch = Dispatch { format: TokenFormat::Quantize, output, output_scales, ..dispatch };
        }
        let has_fnuz = raw::gpu_of(comm).is_some_and(|gpu| raw::driver::hip::has_fnuz(gpu.info()));
        Ok(Self { buffer: buffer.into(), plan, processor, dispatch, combine, used, factors, has_fnuz, _memory: memory })
    }

    /// Reads a row, and with `spoils` overwrites it.
    fn take(&self, start: usize, row: usize, bytes: usize, spoils: bool) -> Result<Vec<u8>> {
        let (address, mut content) = ((start + row * bytes) as *mut u8, vec![0; bytes]);
        // SAFETY: callers name rows of this value's buffers, and no call is running.
        unsafe {
            self.processor.read(address, &mut content)?;
            spoils.then(|| self.processor.write(address, &vec![0; bytes])).transpose()?;
        }
        Ok(content)
    }

    /// How many elements of a row of FP8 are further from the plain row than FP8's precision explains.
    fn wrong_in_fp8(&self, row: usize) -> Result<usize> {
        let hidden = self.plan.shape.hidden;
        let plain = self.take(self.combine.input, row, 2 * hidden, false)?;
        let bytes = self.take(self.dispatch.output, row, hidden, true)?;
        let scales = self.take(self.dispatch.output_scales, row, 4 * hidden / SCALE_GROUP, true)?;
        let is_right = |&at: &usize| {
            let (bits, scale) = (plain.as_chunks().0[at], f32::from_le_bytes(scales.as_chunks().0[at / SCALE_GROUP]));
            let is_bf16 = self.plan.data_type == DataType::Bf16;
            let value = if is_bf16 { bf16::from_le_bytes(bits).to_f32() } else { f16::from_le_bytes(bits).to_f32() };
            // MI300's FP8 has other steps, of which its largest is NaN elsewhere.
            let (found, slack) = match (F8E4M3::from_bits(bytes[at]).to_f32(), self.has_fnuz) {
                (found, false) => (found, 0.0),
                (found, true) => (found.min(480.0) / 2.0, value / 16.0),
            };
            (found * scale - value).abs() <= slack
        };
        Ok(hidden - (0..hidden).filter(is_right).count())
    }
}

impl Library for ExpertStep<'_> {
    fn name(&self) -> &str {
        "oxccl"
    }

    fn is_exact(&self) -> bool {
        true
    }

    fn buffers(&self) -> [*mut u8; 2] {
        [self.dispatch.input, self.combine.output].map(|address| address as *mut u8)
    }

    fn enqueue(&self, _: &Case, calls: usize) -> Result<()> {
        let (mut buffer, both) =
            (self.buffer.borrow_mut(), [ExpertWork::Dispatch(self.dispatch), ExpertWork::Combine(self.combine)]);
        // SAFETY: the buffers are as long as the plan says, and are kept until the calls have ended.
        Ok((0..calls).flat_map(|_| &both).try_for_each(|work| unsafe { buffer.run(work, self.processor.stream()) })?)
    }

    fn verify(&self, wrong: &mut Wrong) -> Result<()> {
        let mut note = |count: usize, what: &str, row: usize| {
            wrong.count += count as u64;
            wrong.first = wrong.first.take().or_else(|| (count > 0).then(|| format!("{what} {row} differs")));
        };
        for (token, &factor) in self.factors.iter().enumerate() {
            let expected = row_of(&self.plan, token, factor);
            let found = self.take(self.combine.output, token, expected.len(), true)?;
            note(found.chunks(2).zip(expected.chunks(2)).filter(|(a, b)| a != b).count(), "the sum of token", token);
        }
        let matrices = self.used.iter().enumerate().filter(|_| self.dispatch.format != TokenFormat::Plain);
        for row in matrices.flat_map(|(matrix, &used)| (matrix * self.dispatch.room..).take(used)) {
            note(self.wrong_in_fp8(row)?, "the FP8 of row", row);
        }
        Ok(())
    }
}
