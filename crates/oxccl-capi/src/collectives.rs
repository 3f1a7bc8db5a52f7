//! Collectives, sends and receives.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use oxccl_core::raw::driver::Event;
use oxccl_core::raw::{self, Batch, Call, Collective, Op, Request, Scale, Segments, Stream};
use oxccl_core::{CallOptions, Communicator};

use crate::boundary::guarded;
use crate::comm::Comm;
use crate::error::{Code, Error, Result};
use crate::handle::Handle;
use crate::pointer::In;
use crate::versioned::{self, Body, CallConfig, Versioned};
use crate::{group, operator};

type Input = *const u8;
type Output = *mut u8;

/// One call as C gives it.
struct Arguments {
    collective: Collective,
    input: Input,
    output: Output,
    count: usize,
    kind: c_int,
    op: c_int,
    root: c_int,
    stream: usize,
}

/// What a call has in place of the arguments that its collective does not take.
const UNUSED: Arguments = Arguments {
    collective: Collective::Barrier,
    input: null(),
    output: null_mut(),
    count: 0,
    kind: 0,
    op: 0,
    root: 0,
    stream: 0,
};

impl Arguments {
    #[inline(always)]
    fn request(&self, comm: &Comm, core: &Communicator) -> Result<Request> {
        let Self { collective, input, output, count, kind, op, root, stream } = *self;
        let data_type = operator::data_type(kind)?;
        let (op, scale) = match operator::built_in(op) {
            Some(op) => (op, Scale::Value(0)),
            None => (Op::ScaledSum, operator::scale_of(comm, op, data_type)?),
        };
        let call = Call { op, root: root as usize, ..Call::new(collective, count, data_type) };
        Ok(Request { call, input, output, scale, stream: stream_of(core, stream) })
    }
}

#[inline(never)]
fn submit(comm: Handle, arguments: &Arguments) -> Result<()> {
    submit_inline(comm, arguments)
}

/// Most of it drops out for a send or a receive, so those have copies of their own.
#[inline(always)]
fn submit_inline(comm: Handle, arguments: &Arguments) -> Result<()> {
    group::call(comm, |comm, batch| {
        let core = comm.idle_core()?;
        let request = arguments.request(comm, core)?;
        Ok(match batch {
            Some(batch) => batch.push(core, &request),
            // SAFETY: C vouches for its buffers and its stream.
            None => unsafe { raw::submit(core, &request) },
        }?)
    })
}

/// Makes a call that needs a batch: the open group's, or else one that runs at once.
pub fn batched(comm: Handle, add: impl FnOnce(&Comm, &Communicator, &mut Batch) -> Result<()>) -> Result<()> {
    group::call(comm, |comm, batch| {
        let core = comm.idle_core()?;
        if let Some(batch) = batch {
            return add(comm, core, batch);
        }
        let mut added = Ok(());
        let fill = |batch: &mut Batch| {
            added = add(comm, core, batch).inspect_err(|_| batch.clear());
            Ok(())
        };
        // SAFETY: C vouches for its buffers and its stream.
        unsafe { Batch::with_spare(fill) }?;
        added
    })
}

#[inline(always)]
pub fn stream_of(core: &Communicator, stream: usize) -> Option<Stream> {
    raw::gpu_of(core).map(|_| Stream(stream))
}

/// As [`submit`], with an `ncclCollConfig_t`.
fn submit_with(comm: Handle, arguments: &Arguments, config: Versioned<CallConfig>) -> Result<()> {
    batched(comm, |comm, core, batch| {
        let config = config.read("config")?.unwrap_or_else(CallConfig::blank);
        let options = options_of(&config)?;
        batch.push(core, &arguments.request(comm, core)?)?;
        batch.set_options(core, options);
        let (Some(gpu), 1..) = (raw::gpu_of(core), config.launch_event) else { return Ok(()) };
        // SAFETY: C vouches for its event and its stream.
        let recorded = unsafe { gpu.record(Event(config.launch_event), Stream(arguments.stream)) };
        recorded.map_err(|error| Error::new(Code::UnhandledCudaError, format!("config.launchCompletionEvent: {error}")))
    })
}

fn options_of(config: &CallConfig) -> Result<CallOptions> {
    if let Some(selection) = config.algorithms.text().filter(|_| config.forces_algorithms != 0) {
        return Err(Error::usage(format!(
            "config.algSelection forces {selection:?}, but oxccl has its own algorithms: set forceAlgSelection to 0"
        )));
    }
    let blocks = versioned::max_blocks(config.min_blocks, config.max_blocks)?;
    let options = blocks.into_iter().fold(CallOptions::new(), CallOptions::max_blocks);
    Ok(versioned::wants_copy_engines(config.block_policy)?.into_iter().fold(options, CallOptions::copy_engines))
}

/// Exports collectives whose arguments are fields of [`Arguments`], and then `comm` and `stream`. A second name is the
/// form that also takes a config.
macro_rules! collectives {
    ($($name:ident $(/ $configured:ident)?: $collective:ident $arguments:tt;)*) => {
        $(collectives!(@ $collective $arguments $name $($configured)?);)*
    };
    (@ $collective:ident($($field:ident: $type:ty),*) $name:ident) => {
        export!(fn $name($($field: $type,)* comm: Handle, stream: usize) {
            submit(comm, &collectives!(@arguments $collective, $($field,)* stream))
        });
    };
    (@ $collective:ident($($field:ident: $type:ty),*) $name:ident $configured:ident) => {
        collectives!(@ $collective($($field: $type),*) $name);
        export!(fn $configured($($field: $type,)* comm: Handle, stream: usize, config: Versioned<CallConfig>) {
            submit_with(comm, &collectives!(@arguments $collective, $($field,)* stream), config)
        });
    };
    (@arguments $collective:ident, $($field:ident),*) => {{
        let mut arguments = Arguments { collective: Collective::$collective, ..UNUSED };
        $(arguments.$field = $field;)*
        arguments
    }};
}

collectives! {
    ncclAllReduce / ncclAllReduceConfig: AllReduce(input: Input, output: Output, count: usize, kind: c_int, op: c_int);
    ncclReduce / ncclReduceConfig:
        Reduce(input: Input, output: Output, count: usize, kind: c_int, op: c_int, root: c_int);
    ncclReduceScatter / ncclReduceScatterConfig:
        ReduceScatter(input: Input, output: Output, count: usize, kind: c_int, op: c_int);
    ncclBroadcast / ncclBroadcastConfig:
        Broadcast(input: Input, output: Output, count: usize, kind: c_int, root: c_int);
    ncclAllGather / ncclAllGatherConfig: AllGather(input: Input, output: Output, count: usize, kind: c_int);
    ncclAlltoAll / ncclAlltoAllConfig: AllToAll(input: Input, output: Output, count: usize, kind: c_int);
    ncclAllToAll: AllToAll(input: Input, output: Output, count: usize, kind: c_int);
    ncclGather / ncclGatherConfig: Gather(input: Input, output: Output, count: usize, kind: c_int, root: c_int);
    ncclScatter / ncclScatterConfig: Scatter(input: Input, output: Output, count: usize, kind: c_int, root: c_int);
}

export! {
    fn ncclSend(input: Input, count: usize, kind: c_int, root: c_int, comm: Handle, stream: usize) {
        submit_inline(comm, &Arguments { collective: Collective::Send, input, count, kind, root, stream, ..UNUSED })
    }

    fn ncclRecv(output: Output, count: usize, kind: c_int, root: c_int, comm: Handle, stream: usize) {
        submit_inline(comm, &Arguments { collective: Collective::Recv, output, count, kind, root, stream, ..UNUSED })
    }

    fn ncclBcast(buffer: Output, count: usize, kind: c_int, root: c_int, comm: Handle, stream: usize) {
        let collective = Collective::Broadcast;
        submit(comm, &Arguments { collective, input: buffer, output: buffer, count, kind, root, stream, ..UNUSED })
    }
}

#[unsafe(no_mangle)]
extern "C" fn oxcclBarrier(comm: Handle, stream: usize) -> Code {
    guarded("oxcclBarrier", || submit(comm, &Arguments { stream, ..UNUSED }))
}

/// A buffer with its counts and its offsets.
type Side = (Output, In<usize>, In<usize>);

fn all_to_all_v(send: Side, receive: Side, kind: c_int, comm: Handle, stream: usize) -> Result<()> {
    fn segments<'a>((start, counts, offsets): &'a Side, names: [&str; 2], ranks: usize) -> Result<Segments<'a>> {
        Ok(Segments { start: *start, counts: counts.slice(names[0], ranks)?, offsets: offsets.slice(names[1], ranks)? })
    }
    batched(comm, |_, core, batch| {
        let input = segments(&send, ["sendcounts", "sdispls"], core.size())?;
        let output = segments(&receive, ["recvcounts", "rdispls"], core.size())?;
        Ok(batch.push_all_to_all_v(core, operator::data_type(kind)?, [input, output], stream_of(core, stream))?)
    })
}

/// Exports RCCL's all-to-all-v under each of its spellings.
macro_rules! all_to_all_v {
    ($($name:ident),*) => {$(
        export!(fn $name(
            input: Output, send_counts: In<usize>, send_offsets: In<usize>,
            output: Output, counts: In<usize>, offsets: In<usize>,
            kind: c_int, comm: Handle, stream: usize,
        ) {
            all_to_all_v((input, send_counts, send_offsets), (output, counts, offsets), kind, comm, stream)
        });
    )*};
}

all_to_all_v!(ncclAlltoAllv, ncclAllToAllv);

export! {
    fn ncclAllReduceWithBias(
        input: Input,
        output: Output,
        count: usize,
        kind: c_int,
        op: c_int,
        comm: Handle,
        stream: usize,
        bias: Input,
    ) {
        let arguments = Arguments { collective: Collective::AllReduce, input, output, count, kind, op, stream, ..UNUSED };
        batched(comm, |comm, core, batch| Ok(batch.push_with_bias(core, &arguments.request(comm, core)?, bias)?))
    }
}
