//! Dispatch to experts and combine.

use std::ffi::c_int;
use std::sync::Arc;

use oxccl_core::Communicator;
use oxccl_core::raw::experts::{Combine, Dispatch, ExpertShape};
use oxccl_core::raw::{self, ExpertBuffer, ExpertLayout, ExpertWork, Stream, TokenFormat};
use parking_lot::Mutex;

use crate::boundary::guarded;
use crate::collectives::stream_of;
use crate::comm::Comm;
use crate::error::{Code, Error, Result};
use crate::handle::Handle;
use crate::pointer::{In, Out};
use crate::{group, operator};

const SEND_ONLY: c_int = 1;
const SCALES_BY_COLUMN: c_int = 2;

/// `oxcclDispatch_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct DispatchArguments {
    layout: c_int,
    format: c_int,
    tokens: usize,
    room: usize,
    input: usize,
    scales: usize,
    ids: usize,
    weights: usize,
    output: usize,
    output_scales: usize,
    output_ids: usize,
    output_weights: usize,
    sources: usize,
    counts: usize,
    route: usize,
}

fn layout_of(number: c_int) -> Result<ExpertLayout> {
    ExpertLayout::ALL.get(number as usize).copied().ok_or_else(|| Error::range("layout", number, "0 to 2"))
}

/// These calls have launches and waits of their own, so no group can take them.
fn outside_groups(comm: Handle, work: impl FnOnce(&Comm, &Communicator) -> Result<()>) -> Result<()> {
    group::call(comm, |comm, batch| match batch {
        Some(_) => Err(Error::usage("calls for experts cannot join a group")),
        None => work(comm, comm.idle_core()?),
    })
}

fn with_buffer(
    [comm, buffer]: [Handle; 2],
    stream: usize,
    work: impl FnOnce(&mut ExpertBuffer, Option<Stream>) -> oxccl_core::Result<()>,
) -> Result<()> {
    outside_groups(comm, |comm, core| Ok(work(&mut comm.expert_buffers.get(buffer)?.lock(), stream_of(core, stream))?))
}

fn issue(handles: [Handle; 2], work: ExpertWork, [flags, known]: [c_int; 2], stream: usize) -> Result<()> {
    if flags & !known != 0 {
        return Err(Error::argument(format!("flags is {flags:#x}, but the call knows only {known:#x}")));
    }
    // SAFETY: C vouches for its buffers and its stream.
    with_buffer(handles, stream, |buffer, stream| unsafe {
        if flags & SEND_ONLY == 0 { buffer.run(&work, stream) } else { buffer.send(&work, stream) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclExpertBufferCreate(
    experts: usize,
    top_k: usize,
    hidden: usize,
    max_tokens: usize,
    kind: c_int,
    comm: Handle,
    buffer: Out<Handle>,
) -> Code {
    guarded("oxcclExpertBufferCreate", || {
        outside_groups(comm, |comm, core| {
            buffer.set("buffer", Handle::NULL)?;
            let (shape, on_gpu) = (ExpertShape { experts, top_k, hidden, max_tokens }, raw::gpu_of(core).is_some());
            let made = ExpertBuffer::new(core, shape, operator::data_type(kind)?, on_gpu)?;
            buffer.set("buffer", comm.expert_buffers.insert(Arc::new(Mutex::new(made))))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclExpertBufferDestroy(buffer: Handle, comm: Handle) -> Code {
    guarded("oxcclExpertBufferDestroy", || outside_groups(comm, |comm, _| comm.expert_buffers.remove(buffer).map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn oxcclExpertRouteLength(layout: c_int, buffer: Handle, comm: Handle, length: Out<usize>) -> Code {
    guarded("oxcclExpertRouteLength", || {
        let (buffer, layout) = (Comm::find(comm)?.expert_buffers.get(buffer)?, layout_of(layout)?);
        length.set("length", buffer.lock().plan().route(layout).len)
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclDispatch(
    call: In<DispatchArguments>,
    flags: c_int,
    buffer: Handle,
    comm: Handle,
    stream: usize,
) -> Code {
    guarded("oxcclDispatch", || {
        let call = call.get("call")?;
        let format = TokenFormat::ALL.get(call.format as usize).copied();
        let work = ExpertWork::Dispatch(Dispatch {
            tokens: call.tokens,
            format: format.ok_or_else(|| Error::range("format", call.format, "0 to 3"))?,
            input: call.input,
            scales: call.scales,
            ids: call.ids,
            weights: call.weights,
            layout: layout_of(call.layout)?,
            room: call.room,
            output: call.output,
            output_scales: call.output_scales,
            scales_by_column: flags & SCALES_BY_COLUMN != 0,
            output_ids: call.output_ids,
            output_weights: call.output_weights,
            sources: call.sources,
            counts: call.counts,
            route: call.route,
        });
        issue([comm, buffer], work, [flags, SEND_ONLY | SCALES_BY_COLUMN], stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclCombine(
    dispatch: In<DispatchArguments>,
    input: usize,
    weights: usize,
    output: usize,
    flags: c_int,
    buffer: Handle,
    comm: Handle,
    stream: usize,
) -> Code {
    guarded("oxcclCombine", || {
        let DispatchArguments { layout, tokens, room, route, .. } = dispatch.get("dispatch")?;
        let call = Combine { tokens, layout: layout_of(layout)?, room, route, input, weights, output };
        issue([comm, buffer], ExpertWork::Combine(call), [flags, SEND_ONLY], stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclExpertReceive(buffer: Handle, comm: Handle, stream: usize) -> Code {
    guarded("oxcclExpertReceive", || {
        // SAFETY: C vouches for its stream.
        with_buffer([comm, buffer], stream, |buffer, stream| unsafe { buffer.receive(stream) })
    })
}
