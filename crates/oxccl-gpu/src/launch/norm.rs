//! The fused allreduce, residual add and RMSNorm: one kernel for few tokens, and an allreduce and a norm for many.

use bytemuck::Zeroable;
use oxccl_plan::{Bias, Norm, Plan};

use crate::driver::{Address, Result, Stream};
use crate::launch::Engine;
use crate::launch::collective::Collective;
use crate::layout::{BiasArgs, FUSED_RANKS, NormArgs, SHARE_ALIGNMENT};
use crate::memory::geometry::even_share;

impl Engine {
    /// Enqueues `reduction`, which is planned as an allreduce into `norm.sum`, and then the norm.
    ///
    /// # Safety
    /// As for [`Self::enqueue`], for the norm's buffers too.
    pub unsafe fn enqueue_with_norm(&mut self, reduction: &Collective, norm: &Norm, stream: Stream) -> Result<()> {
        let fused = self.fuse(&reduction.plan, norm, reduction.input.address);
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe {
            let Some(arguments) = fused else {
                return self.enqueue(reduction, stream).and_then(|()| self.enqueue_norm(norm, stream));
            };
            let grid =
                [arguments.bytes.div_ceil(arguments.share_bytes.into()) as usize, self.device.info().block_threads];
            let kernel = match (self.geometry.ranks(), is_aligned(&arguments)) {
                (2, _) if norm.fp8.is_some() => self.kernels.fp8_norm_2,
                _ if norm.fp8.is_some() => self.kernels.fp8_norm_8,
                (2, true) => self.kernels.norm_2,
                (2, false) => self.kernels.any_norm_2,
                (_, true) => self.kernels.norm_8,
                (_, false) => self.kernels.any_norm_8,
            };
            self.launch(kernel, grid, stream, |comm| NormArgs { comm, ..arguments })
        }
    }

    /// Enqueues the norm alone, behind the allreduce that gives its sum.
    ///
    /// # Safety
    /// `stream` must be live, and the buffers valid until the call has run.
    pub unsafe fn enqueue_norm(&mut self, norm: &Norm, stream: Stream) -> Result<()> {
        if norm.tokens == 0 {
            return Ok(());
        }
        let grid = [norm.tokens.min(self.kernels.resident_blocks), self.device.info().block_threads];
        let arguments = arguments(norm, norm.sum as Address);
        let kernel = match is_aligned(&arguments) {
            _ if norm.fp8.is_some() => self.kernels.fp8_local_norm,
            true => self.kernels.local_norm,
            false => self.kernels.any_local_norm,
        };
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe { self.launch(kernel, grid, stream, |comm| NormArgs { comm, ..arguments }) }
    }

    /// Enqueues the fold of a bias, behind its allreduce.
    ///
    /// # Safety
    /// As for [`Self::enqueue_norm`].
    pub unsafe fn enqueue_bias(&mut self, bias: &Bias, stream: Stream) -> Result<()> {
        let threads = self.device.info().block_threads;
        let grid = [bias.bytes.div_ceil(16 * threads).clamp(1, self.kernels.resident_blocks), threads];
        let [output, bytes, from] = [bias.output, bias.bytes, bias.bias].map(|value| value as u64);
        let (data_type, op) = (bias.data_type as u32, bias.op as u32);
        let argument = |comm| BiasArgs { comm, output, bias: from, bytes, data_type, op };
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe { self.launch(self.kernels.fold_bias, grid, stream, argument) }
    }

    /// The one kernel's arguments, if the tokens fit in the LL areas and it is the quicker way. All ranks decide
    /// alike, since no address counts.
    fn fuse(&self, plan: &Plan, norm: &Norm, input: Address) -> Option<NormArgs> {
        let (comm, ranks, costs) = (&self.geometry.0, self.geometry.ranks(), &self.domain.costs);
        if !(2..=FUSED_RANKS).contains(&ranks) || norm.tokens == 0 || !norm.row_bytes().is_multiple_of(16) {
            return None;
        }
        let share = norm.tokens.div_ceil(self.geometry.channels()) * norm.row_bytes();
        let (hops, slice) = (if ranks == 2 { 1 } else { 2 }, even_share(share, ranks));
        let fits = 2 * hops * ranks * slice <= (comm.ll_area_bytes - comm.headers_bytes) as usize;

        let ll = costs.ll?;
        let moved_bytes = 2 * plan.segment_bytes * (ranks - 1) / ranks;
        // A thread has four packs on their way at once, so it is never they that bound it.
        let seconds = hops as f32 * ll.hop + ll.moving_seconds(moved_bytes, 0)?;
        // The prediction holds one launch, which stands for the norm's.
        (fits && seconds <= self.domain.predict(plan, false)).then(|| NormArgs {
            share_bytes: share as u32,
            slice_bytes: slice as u32,
            plane_bytes: (ranks * slice) as u32,
            inverse_slice: (1u32 << 31).div_ceil((slice / SHARE_ALIGNMENT) as u32),
            ..arguments(norm, input)
        })
    }
}

fn arguments(norm: &Norm, input: Address) -> NormArgs {
    NormArgs {
        fingerprint: norm.call().fingerprint().0,
        input,
        residual: norm.residual as u64,
        weight: norm.weight as u64,
        output: norm.output as u64,
        new_residual: norm.new_residual as u64,
        bytes: (norm.tokens * norm.row_bytes()) as u64,
        row_bytes: norm.row_bytes() as u32,
        hidden: norm.hidden as f32,
        epsilon: norm.epsilon,
        data_type: norm.data_type as u32,
        fp8: norm.fp8.map_or(0, |fp8| fp8.values as u64),
        scales: norm.fp8.map_or(0, |fp8| fp8.scales as u64),
        column_len: norm.fp8.map_or(0, |fp8| fp8.column_len as u64),
        ..NormArgs::zeroed()
    }
}

/// Whether every row is whole, aligned packs.
fn is_aligned(&NormArgs { input, residual, weight, output, new_residual, row_bytes, .. }: &NormArgs) -> bool {
    (input | residual | weight | output | new_residual | u64::from(row_bytes)).is_multiple_of(16)
}
