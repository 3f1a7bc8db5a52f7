//! Puts into a peer's window, and the signals that announce them.

use oxccl_gpu::SIGNALS;
use oxccl_gpu::driver::Stream;
use oxccl_plan::{Call, Collective, DataType, Fault, MAX_RANKS};

use crate::communicator::Shared;
use crate::communicator::state::CommState;
use crate::exec::check::{Span, refusal};
use crate::exec::on_cpu::check_still_shared;
use crate::memory::windows::WindowId;
use crate::memory::writers::Target;
use crate::observe::Seen;
use crate::{Error, Result};
use oxccl_proxy::place;

/// The data of a put.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Payload {
    pub input: *const u8,
    pub count: usize,
    pub data_type: DataType,
    pub window: WindowId,
    /// In bytes, within the peer's part of the window.
    pub offset: usize,
}

/// A call in which the peer takes no part.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum OneSided {
    /// Writes the payload, if any, and then raises one of the peer's signals.
    Put { payload: Option<Payload>, peer: usize, signal: usize },
    /// Waits until the peer has raised one of this rank's signals `count` more times.
    Wait { count: u32, peer: usize, signal: usize },
}

/// A checked [`OneSided`]. Its call has the peer as root, and the count of elements or of signals.
#[derive(Clone, Copy)]
pub(super) struct Checked {
    pub call: Call,
    input: Span,
    /// An address, or for a peer on another host a place in its window.
    output: usize,
    window: Option<WindowId>,
    /// The peer's number on this host, or for a call in a stream in its rack, if it is there.
    local_rank: Option<usize>,
    signal: usize,
    stream: Option<Stream>,
}

impl OneSided {
    pub(super) fn check(self, shared: &Shared, stream: Option<Stream>) -> Result<Checked> {
        let checker = shared.checker(stream)?;
        let (Self::Put { peer, signal, .. } | Self::Wait { peer, signal, .. }) = self;
        let (collective, count, data_type) = match self {
            Self::Put { payload: Some(payload), .. } => (Collective::Put, payload.count, payload.data_type),
            Self::Put { payload: None, .. } => (Collective::Put, 0, DataType::U8),
            Self::Wait { count, .. } => (Collective::WaitSignal, count as usize, DataType::U8),
        };
        let call = Call { root: peer, ..Call::new(collective, count, data_type) };
        checker.shape(&call, "peer")?;
        if signal >= SIGNALS {
            return Err(refusal(&call, format_args!("signal is {signal}, but the signals are 0 to {}", SIGNALS - 1)));
        }
        let local_rank = shared.health.local_ranks(stream.is_some()).binary_search(&peer).ok();
        let Self::Put { payload: Some(Payload { input, window, offset, .. }), .. } = self else {
            return Ok(Checked { call, input: Span::default(), output: 0, window: None, local_rank, signal, stream });
        };
        let input = checker.buffer(&call, "localbuff", input.addr(), call.segment_bytes())?;
        let (state, misuse) = (shared.lock()?, |reason: &str| Error::usage(format!("{}: {reason}", collective.name())));
        let window = state.windows.get(window).filter(|window| window.on_gpu == stream.is_some());
        let window = window.ok_or_else(|| misuse("the window is not registered for this kind of memory"))?;
        let start = match (local_rank, &window.shared) {
            (Some(local_rank), Ok((parts, _))) => parts[local_rank].address,
            (Some(_), Err(reason)) => return Err(misuse(&format!("the window is not shared: {reason}"))),
            (None, _) => place(window.id.key(), 0) as usize,
        };
        let (bytes, room) = (input.bytes, window.lens[peer]);
        if offset > room || bytes > room - offset {
            return Err(refusal(
                &call,
                format_args!("{bytes} bytes at offset {offset} overrun the {room} of rank {peer}'s window"),
            ));
        }
        Ok(Checked { call, input, output: start + offset, window: Some(window.id), local_rank, signal, stream })
    }
}

impl Checked {
    pub fn seen(&self) -> Seen {
        Seen { call: self.call, path: None, buffers: [self.input.address, 0], stream: self.stream }
    }
}

/// Runs or enqueues the puts among `calls`.
///
/// # Safety
/// The inputs and streams must be valid, and the windows open, until the calls have run.
pub(super) unsafe fn put(shared: &Shared, state: &mut CommState, calls: &[Checked]) -> Result<()> {
    // SAFETY: the caller vouches for all of it.
    unsafe { remote(shared, state, calls, Collective::Put) }?;
    for &Checked { call, input, output, window, local_rank, signal, stream } in
        calls.iter().filter(|work| work.call.collective == Collective::Put)
    {
        let Some(local_rank) = local_rank else { continue };
        match (window, stream) {
            (Some(window), None) => state.windows.writers.begin(Target::window(local_rank, window.slot)),
            (Some(_), Some(_)) => state.windows.writers.begin_on_gpu(),
            (None, _) => {}
        }
        let is_wanted = window.map_or(Ok(true), |window| is_still_wanted(shared, state, window, call.root));
        if is_wanted != Ok(true) {
            state.windows.writers.end();
            is_wanted?;
            continue;
        }
        // SAFETY: the ranges are checked, and the caller vouches for them.
        unsafe {
            if let (Some(gpu), Some(stream)) = (&mut state.gpu, stream) {
                let enqueued = gpu.engine.enqueue_put(
                    [input.address as u64, output as u64],
                    input.bytes,
                    [local_rank, window.map_or(0, |window| window.slot)],
                    signal,
                    stream,
                );
                enqueued.map_err(|error| shared.health.fail_here(error))?;
                continue;
            }
            (output as *mut u8).copy_from(input.address as *const u8, input.bytes);
        }
        state.windows.writers.end();
        state.signals.raise(local_rank, signal);
    }
    Ok(())
}

/// Whether a peer that shares memory still takes puts into a window. One that has left waits for nothing more.
fn is_still_wanted(shared: &Shared, state: &CommState, window: WindowId, peer: usize) -> Result<bool> {
    let (rank_table, retirements) = (&shared.health.rank_table, &state.windows.retirements);
    shared.health.check()?;
    if shared.health.knows_to_have_left(peer) {
        return Ok(false);
    }
    let has_retired = match rank_table.local.binary_search(&peer) {
        Ok(local_rank) => retirements.has_retired(window.tenant(), local_rank),
        Err(_) => retirements.has_retired_across(window.tenant(), peer),
    };
    if has_retired {
        shared.health.publish(&Fault::LatePut { peer });
        return Err(shared.health.error());
    }
    Ok(true)
}

/// Runs or enqueues the waits among `calls`.
///
/// # Safety
/// The streams must be live.
pub(super) unsafe fn wait(shared: &Shared, state: &mut CommState, calls: &[Checked]) -> Result<()> {
    let waits = calls.iter().filter(|work| work.call.collective == Collective::WaitSignal);
    let waits: Vec<_> = waits.filter_map(|work| Some((work.local_rank?, work))).collect();
    for alike in
        waits.chunk_by(|(a, first), (b, next)| (first.signal, first.stream) == (next.signal, next.stream) && a < b)
    {
        let Checked { signal, stream, .. } = *alike[0].1;
        if let (Some(gpu), Some(stream)) = (&mut state.gpu, stream) {
            let mut counts = [0; MAX_RANKS];
            alike.iter().for_each(|&(local_rank, work)| counts[local_rank] = work.call.count as u32);
            // SAFETY: the signal is checked, and the caller vouches for the stream.
            unsafe { gpu.engine.enqueue_wait(counts, signal, stream) }
                .map_err(|error| shared.health.fail_here(error))?;
        } else {
            alike.iter().try_for_each(|&(local_rank, work)| {
                state.signals.wait(&shared.health, local_rank, signal, work.call.count)
            })?;
            check_still_shared(&state.windows, &shared.health)?;
        }
    }
    // SAFETY: the caller vouches for the streams.
    unsafe { remote(shared, state, calls, Collective::WaitSignal) }
}

/// Runs or enqueues the calls of one kind whose peers are on other hosts.
///
/// # Safety
/// As for [`put`].
unsafe fn remote(shared: &Shared, state: &mut CommState, calls: &[Checked], kind: Collective) -> Result<()> {
    let (Some(proxy), Some(remote)) = (&state.access.proxy, &mut state.access.remote) else { return Ok(()) };
    let calls: Vec<_> = calls.iter().filter(|work| work.call.collective == kind && work.local_rank.is_none()).collect();
    let issued = calls.chunk_by(|a, b| a.stream == b.stream).try_for_each(|alike| {
        let in_stream = state.gpu.as_mut().map(|gpu| &mut gpu.engine).zip(alike[0].stream);
        let describe = |work: &&Checked| match kind {
            Collective::Put => {
                remote.put(work.call.root, work.input, work.output as u64, work.signal, in_stream.is_some())
            }
            _ => remote.wait(work.call.root, work.signal, work.call.count, in_stream.is_some()),
        };
        let descriptors: Vec<_> = alike.iter().map(describe).collect();
        // SAFETY: the calls are checked, and the caller vouches for their inputs and streams.
        unsafe { remote.issue(proxy, &descriptors, in_stream) }
    });
    issued.map_err(|failure| shared.health.fail_here(failure))
}
