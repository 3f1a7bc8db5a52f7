//! The allreduce into whose result each rank folds a bias of its own. The other ranks see a plain allreduce.

use oxccl_gpu::driver::Stream;
use oxccl_plan::{Bias, Op};

use crate::Result;
use crate::communicator::Shared;
use crate::exec::Request;
use crate::exec::check::{Planned, refusal};

pub(super) fn check(shared: &Shared, request: &Request, bias: *const u8) -> Result<(Planned, Bias)> {
    let (checker, call) = (shared.checker(request.stream)?, request.call);
    let work = checker.collective(request)?;
    let bias = checker.buffer(&call, "the bias", bias.addr(), work.output.bytes)?;
    if bias.overlaps(work.output) {
        return Err(refusal(&call, format_args!("the bias overlaps recvbuff, whose result would replace it")));
    }
    let op = if matches!(call.op, Op::Avg | Op::ScaledSum) { Op::Sum } else { call.op };
    let bias =
        Bias { output: work.output.address, bias: bias.address, bytes: bias.bytes, data_type: call.data_type, op };
    Ok((work, bias))
}

/// Runs or enqueues the fold, behind its allreduce.
///
/// # Safety
/// The buffers and the stream must be valid until it has run.
#[inline(never)]
pub(super) unsafe fn finish(shared: &Shared, bias: &Bias, stream: Option<Stream>) -> Result<()> {
    // SAFETY: the caller's promises are the same.
    unsafe {
        let Some(stream) = stream else {
            oxccl_cpu::fold_bias(bias);
            return Ok(());
        };
        let mut state = shared.lock_even_if_failed()?;
        let engine = &mut state.gpu.as_mut().expect("the checker has seen a GPU").engine;
        engine.enqueue_bias(bias, stream).map_err(|error| shared.health.fail_here(error))
    }
}
