//! Stream capture, and values that live as long as a graph. The device's context must be current for each call.

use std::ffi::c_uint;
use std::ptr;

use cudarc::driver::sys::{self, CUgraph, CUstream, CUstreamCaptureStatus};

use super::abi::{Functions, call, check, fetch, status};
use crate::driver::reaper::{Kept, let_go};
use crate::driver::{DriverError, Event, Marker, Result};

/// The id and graph of the capture that a stream is in.
///
/// # Safety
///
/// The stream is live.
#[inline]
pub(super) unsafe fn current(functions: &Functions, stream: CUstream) -> Result<Option<(u64, CUgraph)>> {
    const NONE: c_uint = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_uint;
    const ACTIVE: c_uint = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as c_uint;

    let (mut status, mut id, mut graph) = (NONE, 0, ptr::null_mut());
    // SAFETY: the stream is live, and the outputs left null are optional.
    let result =
        unsafe { (functions.capture_info)(stream, &mut status, &mut id, &mut graph, ptr::null_mut(), ptr::null_mut()) };
    check("cuStreamGetCaptureInfo", result)?;
    match status {
        NONE => Ok(None),
        ACTIVE => Ok(Some((id, graph))),
        _ => Err(DriverError("the stream's capture was invalidated by an earlier error; end it first".into())),
    }
}

/// Marks an event after the one node that a capturing stream ends in. A capture may change edges but not remove nodes.
///
/// # Safety
///
/// The stream and the event are live, and `earlier` is of this capture.
pub(super) unsafe fn mark(
    functions: &Functions,
    event: Event,
    stream: CUstream,
    earlier: Option<Marker>,
) -> Result<Marker> {
    let (mut status, mut id, mut graph, mut ends, mut count) = (0, 0, ptr::null_mut(), ptr::null_mut(), 0);
    // SAFETY: the caller vouches for the handles, and the driver's list has `count` nodes until the stream's next call.
    unsafe {
        check(
            "cuStreamGetCaptureInfo",
            (functions.capture_info)(stream, &mut status, &mut id, &mut graph, &mut ends, &mut count),
        )?;
        if count != 1 {
            return Err(DriverError(format!("the capture ends in {count} nodes, not in the kernel just launched")));
        }
        let last = *ends.cast::<usize>();
        let node = match earlier {
            Some(Marker(node, before)) => {
                check("cuGraphRemoveDependencies", (functions.remove_edges)(graph, &before, &node, 1))?;
                node
            }
            None => {
                let node: sys::CUgraphNode =
                    fetch!(cuGraphAddEventRecordNode(graph, ptr::null(), 0, event.0 as sys::CUevent))?;
                node as usize
            }
        };
        check("cuGraphAddDependencies", (functions.add_edges)(graph, &last, &node, 1))?;
        Ok(Marker(node, last))
    }
}

/// Ties a value's life to a graph and its executables.
///
/// # Safety
///
/// The graph is live.
pub(super) unsafe fn keep(graph: CUgraph, value: Box<dyn Send>) -> Result<()> {
    const NO_SYNC: c_uint = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as c_uint;
    const MOVE: c_uint = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as c_uint;

    let kept = Kept::new(value)?.into_raw();
    // SAFETY: the box goes to `let_go` exactly once, here or from the user object, whose one reference goes to the graph
    // or is released.
    unsafe {
        let object = fetch!(cuUserObjectCreate(kept, Some(let_go), 1, NO_SYNC)).inspect_err(|_| let_go(kept))?;
        call!(cuGraphRetainUserObject(graph, object, 1, MOVE))
            .inspect_err(|_| _ = status!(cuUserObjectRelease(object, 1)))
    }
}
