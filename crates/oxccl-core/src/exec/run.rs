//! Hands checked calls to the engines.

use oxccl_gpu::Scale;
use oxccl_gpu::driver::{self, Stream};
use oxccl_plan::{Call, Collective, Fingerprint};

use super::Request;
use super::batch::Batch;
use crate::communicator::Shared;
use crate::communicator::state::{CommState, Gpu};
use crate::exec::check::{Planned, Span, Transfer};
use crate::exec::gin_collectives::Places;
use crate::memory::windows::Windows;
use crate::{Communicator, Error, Result};

/// Checks one call, and runs it or enqueues it. An all-to-all-v needs a [`Batch`].
///
/// # Safety
/// The buffers must be valid, and used for nothing else, until the call has run; the stream must be live.
#[inline(always)]
pub unsafe fn submit(comm: &Communicator, request: &Request) -> Result<()> {
    // SAFETY: the caller's promises are the same.
    unsafe {
        match request.stream {
            _ if request.is_transfer() || comm.0.planner.is_some() => submit_as_group(comm, *request),
            Some(stream) => enqueue(&comm.0, *request, stream),
            None => run_on_host(&comm.0, request),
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
    let mut state = shared.lock().inspect_err(|_| unsafe { poison(shared, [(work.output, work.stream)]) })?;
    let CommState { gpu: Some(gpu), windows, access, .. } = &mut *state else {
        unreachable!("the checker has seen a GPU")
    };
    shared.health.control_block.record_call(work.call.fingerprint().0);
    // SAFETY: the arguments are checked, and the caller vouches for the memory.
    unsafe { enqueue_collective(gpu, Places(windows, access), &work, stream) }
        .map_err(|error| shared.health.fail_here(error))
}

/// On one host: enqueues a collective over GIN, on the copy engines, or else as a kernel.
///
/// # Safety
/// As for [`submit`], and the call must be checked for `stream`.
#[inline(always)]
pub(super) unsafe fn enqueue_collective(
    gpu: &mut Gpu,
    places: Places<'_>,
    work: &Planned,
    stream: Stream,
) -> driver::Result<()> {
    let Places(windows, _) = places;
    // SAFETY: the caller's promises are the same.
    unsafe {
        let enqueued = gpu.try_gin(places, work, stream).or_else(|| gpu.try_copy_engines(windows, work, &[]));
        enqueued.unwrap_or_else(|| gpu.engine.enqueue(&for_gpu(work, windows), stream))
    }
}

#[inline(always)]
unsafe fn run_on_host(shared: &Shared, request: &Request) -> Result<()> {
    let work = shared.checker(None)?.collective(request)?;
    let mut state = shared.lock()?;
    let CommState { cpu, windows, .. } = &mut *state;
    // SAFETY: the caller vouches for the scalar.
    let work = unsafe { for_cpu(&work, windows) };
    let record = || shared.health.control_block.record_call(work.call.fingerprint().0);
    // SAFETY: the arguments are checked, and the caller vouches for the memory.
    unsafe { cpu.engine.run(&work, record) }.map_err(|fault| {
        shared.health.publish(&fault);
        shared.health.error()
    })
}

/// A stream runs on past a refused call, so its output must not look like a result.
///
/// # Safety
/// Each output must be valid until its stream, which must be live, has filled it.
#[cold]
pub(super) unsafe fn poison(shared: &Shared, outputs: impl IntoIterator<Item = (Span, Option<Stream>)>) {
    // A call that was refused for another reason than a failure must lose nothing.
    if shared.health.check().is_ok() {
        return;
    }
    for (output, stream) in outputs {
        if let (Some((gpu, _)), Some(stream), 1..) = (&shared.gpu, stream, output.bytes) {
            // SAFETY: the caller vouches for both. The error to report is the call's own.
            let _ = unsafe { gpu.fill(output.address as u64, 0xff, output.bytes, stream) };
        }
    }
}

/// The window of a buffer that peers could use.
#[inline(always)]
fn window_of(span: Span, windows: &Windows, on_gpu: bool, is_shareable: bool) -> Option<(usize, usize)> {
    if is_shareable && span.bytes > 0 { windows.locate(span.address, span.bytes, on_gpu) } else { None }
}

#[inline(always)]
fn host_buffer(span: Span, windows: &Windows, is_shareable: bool) -> oxccl_cpu::Buffer {
    oxccl_cpu::Buffer { address: span.address as *mut u8, window: window_of(span, windows, false, is_shareable) }
}

/// # Safety
/// The stream must be live.
#[inline]
unsafe fn gpu_buffer(span: Span, windows: &Windows, shareable_in: Option<Stream>) -> oxccl_gpu::Buffer {
    let window = window_of(span, windows, true, shareable_in.is_some());
    // SAFETY: the caller's promise is the same.
    let window = window.or_else(|| unsafe { windows.buffers.offer(span, shareable_in?) });
    oxccl_gpu::Buffer { address: span.address as u64, window }
}

/// # Safety
/// A scalar that is given by address must be readable.
#[inline(always)]
pub(super) unsafe fn for_cpu(work: &Planned, windows: &Windows) -> oxccl_cpu::Collective {
    let Planned { call, plan, .. } = *work;
    // SAFETY: the caller's promise is the same.
    let scale = unsafe { scale_bits(work) };
    let buffer = |span| host_buffer(span, windows, plan.zero_copy);
    oxccl_cpu::Collective { call, plan, input: buffer(work.input), output: buffer(work.output), scale }
}

/// # Safety
/// As for [`for_cpu`].
#[inline(always)]
pub(super) unsafe fn scale_bits(work: &Planned) -> u64 {
    match work.scale {
        Scale::Value(bits) => bits,
        Scale::At(address) => {
            let mut bytes = [0; 8];
            // SAFETY: the caller vouches for one element.
            unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, work.call.data_type.size()) };
            u64::from_le_bytes(bytes)
        }
    }
}

#[inline(always)]
pub(super) fn transfer_for_cpu(transfer: &Transfer, windows: &Windows) -> oxccl_cpu::Transfer {
    // Field by field: a wider load would stall on the narrow stores that have just written them.
    let call = Call { ..transfer.call };
    oxccl_cpu::Transfer { call, buffer: host_buffer(transfer.buffer, windows, call.collective == Collective::Send) }
}

/// # Safety
/// The call's stream must be live.
#[inline]
pub(super) unsafe fn for_gpu(work: &Planned, windows: &Windows) -> oxccl_gpu::Collective {
    let Planned { call, plan, scale, .. } = *work;
    // SAFETY: the caller's promise is the same.
    let buffer = |span| unsafe { gpu_buffer(span, windows, work.stream.filter(|_| plan.zero_copy)) };
    oxccl_gpu::Collective { call, plan, input: buffer(work.input), output: buffer(work.output), scale }
}

/// Enqueues those of `transfers` that are on the GPU as one launch, which all their streams wait for.
///
/// # Safety
/// As for [`submit`], and transfers with this rank itself must pair up.
pub(super) unsafe fn enqueue_transfers(
    gpu: &mut Gpu,
    windows: &Windows,
    transfers: &[Transfer],
    collective: Option<Fingerprint>,
) -> driver::Result<()> {
    let Gpu { engine, transfers: laid_out, .. } = gpu;
    let streams = transfers.iter().filter_map(|one| one.stream);
    let enqueue = |engine: &mut oxccl_gpu::Engine, stream| {
        laid_out.clear();
        laid_out.extend(transfers.iter().filter(|one| one.stream.is_some()).map(
            |&Transfer { call, buffer, .. }| {
                let shareable_in = (call.collective == Collective::Send).then_some(stream);
                // SAFETY: it is one of the transfers' streams.
                oxccl_gpu::Transfer { call, buffer: unsafe { gpu_buffer(buffer, windows, shareable_in) } }
            },
        ));
        // SAFETY: the caller's promises are the same.
        unsafe { engine.enqueue_transfers(laid_out, collective, stream) }
    };
    // SAFETY: the caller vouches for the streams.
    unsafe { among_streams(engine, streams, enqueue) }
}

/// Has `enqueue` use the first of `streams`, if there is one, as though its work were in all of them.
///
/// # Safety
/// The streams must be live.
pub(super) unsafe fn among_streams(
    engine: &mut oxccl_gpu::Engine,
    mut streams: impl Iterator<Item = Stream>,
    enqueue: impl FnOnce(&mut oxccl_gpu::Engine, Stream) -> driver::Result<()>,
) -> driver::Result<()> {
    let Some(stream) = streams.next() else { return Ok(()) };
    let mut others: Vec<Stream> = streams.filter(|&other| other != stream).collect();
    others.dedup();
    // SAFETY: the caller vouches for the streams.
    unsafe {
        others.iter().try_for_each(|&other| engine.follow(stream, other))?;
        enqueue(engine, stream)?;
        others.iter().try_for_each(|&other| engine.follow(other, stream))
    }
}

/// Sends to this rank itself and receives from it are matched here, since no peer will.
#[inline]
pub(super) fn check_self_transfers(rank: usize, transfers: &[Transfer]) -> Result<()> {
    if transfers.iter().any(|transfer| transfer.call.root == rank) { pair_up(rank, transfers) } else { Ok(()) }
}

fn pair_up(rank: usize, transfers: &[Transfer]) -> Result<()> {
    let sizes = |collective| {
        let own = transfers
            .iter()
            .filter(move |transfer| transfer.call.root == rank && transfer.call.collective == collective);
        own.map(|transfer| (transfer.buffer.bytes, transfer.stream.is_some()))
    };
    if sizes(Collective::Send).eq(sizes(Collective::Recv)) {
        return Ok(());
    }
    let list = |collective| sizes(collective).map(|(bytes, _)| bytes).collect::<Vec<_>>();
    Err(Error::usage(format!(
        "rank {rank}'s sends to itself ({:?} bytes) must pair up with its receives from itself ({:?} bytes) in one group",
        list(Collective::Send),
        list(Collective::Recv)
    )))
}
