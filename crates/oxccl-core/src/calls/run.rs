//! The way of a single call.

use oxccl_gpu::driver::Stream;

use crate::calls::batch::{Batch, poison};
use crate::calls::in_call::{InCall, begin_observed};
use crate::communicator::Shared;
use crate::communicator::state::CommState;
use crate::exec::Request;
use crate::exec::on_cpu;
use crate::exec::on_gpu::ExecContext;
use crate::observe::Seen;
use crate::{Communicator, Result};

/// Checks one call, and runs it or enqueues it. An all-to-all-v needs a [`Batch`].
///
/// # Safety
/// The buffers must be valid, and used for nothing else, until the call has run; the stream must be live.
#[inline(always)]
pub unsafe fn submit(comm: &Communicator, request: &Request) -> Result<()> {
    // SAFETY: the caller's promises are the same.
    unsafe {
        match request.stream {
            _ if request.is_transfer() => submit_as_group(comm, *request),
            Some(stream) => enqueue(&comm.0, *request, stream),
            None if comm.0.cpu_selector.single_host().is_some() => run_on_host(&comm.0, request),
            None => submit_as_group(comm, *request),
        }
    }
}

#[inline(never)]
unsafe fn submit_as_group(comm: &Communicator, request: Request) -> Result<()> {
    // SAFETY: as for `submit`.
    unsafe { Batch::with_spare(|batch| batch.push(comm, &request)) }
}

#[inline(never)]
unsafe fn enqueue(shared: &Shared, request: Request, stream: Stream) -> Result<()> {
    let work = shared.checker(Some(stream))?.collective(&request)?;
    // SAFETY: the output is checked, and the caller vouches for it and for the stream.
    let mut state = InCall::lock(shared)
        .inspect_err(|_| unsafe { poison(shared, [(work.output, work.call.data_type, work.stream)]) })?;
    let CommState { gpu: Some(gpu), windows, access, observer, .. } = &mut *state else {
        unreachable!("the checker has seen a GPU")
    };
    shared.health.control_block.record_call(work.call.fingerprint().0);
    if let Some(observer) = observer {
        begin_observed(observer, shared, std::iter::once(&work).map(Seen::collective));
    }
    // SAFETY: the arguments are checked, and the caller vouches for the memory.
    let outcome = unsafe { gpu.enqueue(ExecContext { windows, access, health: &shared.health }, &work, stream) };
    outcome.map_err(|error| shared.health.fail_here(error))
}

#[inline(always)]
unsafe fn run_on_host(shared: &Shared, request: &Request) -> Result<()> {
    let mut state = InCall::lock(shared)?;
    let CommState { cpu, windows, observer, .. } = &mut *state;
    // SAFETY: the caller vouches for the scalar.
    let work = unsafe { cpu.recent_calls.check(&shared.checker(None)?, request, windows) }?;
    let record = || {
        shared.health.control_block.record_call(work.fingerprint.0);
        if let Some(observer) = observer {
            begin_observed(observer, shared, std::iter::once(work).map(Seen::on_host));
        }
    };
    let shares = work.input.window.is_some() || work.output.window.is_some();
    if shares {
        on_cpu::start_sharing(windows, &shared.health)?;
    }
    // SAFETY: the arguments are checked, and the caller vouches for the memory.
    let outcome = unsafe { cpu.engine.run(work, record) }.map_err(|fault| {
        shared.health.publish(&fault);
        shared.health.error()
    });
    if shares { on_cpu::finish_sharing(windows, cpu, &shared.health).and(outcome) } else { outcome }
}
