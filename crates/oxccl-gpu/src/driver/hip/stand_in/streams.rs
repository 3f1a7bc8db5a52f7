//! The stand-in's streams, events and graphs. While it is being captured, a graph's handle is that of a stream in it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};

use parking_lot::Mutex;

use super::super::abi::*;
use super::{current, give, relaxed, status};
use crate::driver::{DriverError, Event, Graph, Stream};

/// The stream that recorded each event last, unless that was in a capture.
static RECORDERS: Mutex<BTreeMap<hipEvent_t, hipStream_t>> = Mutex::new(BTreeMap::new());

/// The one graph that is not captured. It waits for an event, and its thread launches it before it makes another.
const WAITING_GRAPH: hipGraph_t = usize::MAX;
thread_local!(static AWAITED: Cell<Event> = const { Cell::new(Event(0)) });

fn is_capturing(stream: hipStream_t) -> bool {
    // SAFETY: the host driver refuses a stream that it does not know.
    matches!(unsafe { current().capture_id(Stream(stream)) }, Ok(Some(_)))
}

pub unsafe extern "C" fn hipStreamCreateWithPriority(stream: *mut hipStream_t, _: c_uint, _: c_int) -> hipError_t {
    give(stream, current().create_stream().map(|stream| stream.0))
}

pub unsafe extern "C" fn hipStreamQuery(stream: hipStream_t) -> hipError_t {
    match relaxed().is_idle(Stream(stream)) {
        Ok(false) => hipErrorNotReady,
        outcome => status(outcome.map(drop)),
    }
}

pub unsafe extern "C" fn hipDeviceSynchronize() -> hipError_t {
    status(current().await_kernels())
}

pub unsafe extern "C" fn hipStreamSynchronize(stream: hipStream_t) -> hipError_t {
    status(relaxed().synchronize(Stream(stream)))
}

pub unsafe extern "C" fn hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, _: c_uint) -> hipError_t {
    if RECORDERS.lock().get(&event).is_some_and(|&recorder| is_capturing(recorder)) {
        return status(Err(DriverError("the event's stream is being captured".into())));
    }
    status(current().wait_for_event(Stream(stream), Event(event)))
}

pub unsafe extern "C" fn hipStreamWriteValue32(stream: usize, to: *mut c_void, value: u32, _: c_uint) -> hipError_t {
    assert_eq!(current().capture_id(Stream(stream)), Ok(None), "HIP would write at once, and not in the replays");
    status(current().write_count(Stream(stream), to as u64, value))
}

pub unsafe extern "C" fn hipStreamWriteValue64(stream: usize, to: *mut c_void, value: u64, _: c_uint) -> hipError_t {
    status(current().write_word(Stream(stream), to as u64, value))
}

pub unsafe extern "C" fn hipEventCreateWithFlags(event: *mut hipEvent_t, _: c_uint) -> hipError_t {
    give(event, current().create_event().map(|event| event.0))
}

pub unsafe extern "C" fn hipEventDestroy(event: hipEvent_t) -> hipError_t {
    status(current().destroy_event(Event(event)))
}

pub unsafe extern "C" fn hipEventRecord(event: hipEvent_t, stream: hipStream_t) -> hipError_t {
    let mut recorders = RECORDERS.lock();
    _ = if is_capturing(stream) { recorders.remove(&event) } else { recorders.insert(event, stream) };
    status(current().record(Event(event), Stream(stream)))
}

pub unsafe extern "C" fn hipStreamBeginCapture(stream: hipStream_t, _: hipStreamCaptureMode) -> hipError_t {
    status(current().begin_capture(Stream(stream)))
}

pub unsafe extern "C" fn hipStreamEndCapture(stream: hipStream_t, graph: *mut hipGraph_t) -> hipError_t {
    give(graph, current().end_capture(Stream(stream)).map(|graph| graph.0))
}

pub unsafe extern "C" fn hipStreamGetCaptureInfo_v2(
    stream: hipStream_t,
    state: *mut hipStreamCaptureStatus,
    id: *mut u64,
    graph: *mut hipGraph_t,
    _: *mut *const hipGraphNode_t,
    _: *mut usize,
) -> hipError_t {
    status(current().capture_id(Stream(stream)).map(|found| {
        (*state, *id, *graph) = (c_int::from(found.is_some()), found.unwrap_or(0), stream);
    }))
}

pub unsafe extern "C" fn hipStreamUpdateCaptureDependencies(
    _: usize,
    _: *mut usize,
    _: usize,
    _: c_uint,
) -> hipError_t {
    hipSuccess
}

pub unsafe extern "C" fn hipGraphCreate(graph: *mut hipGraph_t, _: c_uint) -> hipError_t {
    give(graph, Ok(WAITING_GRAPH))
}

pub unsafe extern "C" fn hipGraphAddEventWaitNode(
    _: *mut hipGraphNode_t,
    graph: hipGraph_t,
    _: *const hipGraphNode_t,
    _: usize,
    event: hipEvent_t,
) -> hipError_t {
    AWAITED.set(Event(event));
    if graph == WAITING_GRAPH { hipSuccess } else { status(current().wait_in_replays(Stream(graph), Event(event))) }
}

pub unsafe extern "C" fn hipGraphAddEventRecordNode(
    _: *mut hipGraphNode_t,
    graph: hipGraph_t,
    _: *const hipGraphNode_t,
    _: usize,
    event: hipEvent_t,
) -> hipError_t {
    status(current().record_in_replays(Event(event), Stream(graph), None).map(drop))
}

struct UserObject(hipHostFn_t, usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the object's creator gave this destructor for this pointer, and it runs once.
        unsafe { self.0(self.1 as _) };
    }
}

pub unsafe extern "C" fn hipUserObjectCreate(
    object: *mut hipUserObject_t,
    value: *mut c_void,
    destroy: hipHostFn_t,
    _: c_uint,
    _: c_uint,
) -> hipError_t {
    give(object, Ok(Box::into_raw(Box::new(UserObject(destroy, value as usize))) as usize))
}

pub unsafe extern "C" fn hipUserObjectRelease(_: hipUserObject_t, _: c_uint) -> hipError_t {
    unreachable!("a capturing graph takes every object")
}

pub unsafe extern "C" fn hipGraphRetainUserObject(graph: usize, object: usize, _: c_uint, _: c_uint) -> hipError_t {
    status(current().keep_with_capture(Stream(graph), Box::from_raw(object as *mut UserObject)))
}

pub unsafe extern "C" fn hipGraphInstantiateWithFlags(executable: *mut usize, graph: hipGraph_t, _: u64) -> hipError_t {
    give(executable, Ok(graph))
}

pub unsafe extern "C" fn hipGraphLaunch(graph: hipGraphExec_t, stream: hipStream_t) -> hipError_t {
    status(match graph {
        WAITING_GRAPH => current().wait_for_event(Stream(stream), AWAITED.get()),
        _ => current().replay(Graph(graph), Stream(stream)),
    })
}

pub unsafe extern "C" fn hipGraphDestroy(_: hipGraph_t) -> hipError_t {
    hipSuccess
}

pub unsafe extern "C" fn hipGraphExecDestroy(graph: hipGraphExec_t) -> hipError_t {
    if graph == WAITING_GRAPH { hipSuccess } else { status(current().destroy_graph(Graph(graph))) }
}
