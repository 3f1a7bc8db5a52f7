//! Stream capture, and values that live as long as a graph. The device must be current for each call.

use std::ptr;

use super::abi::*;
use super::runtime::{Runtime, call, fetch};
use crate::driver::reaper::{Kept, let_go};
use crate::driver::{DriverError, Event, Result, Stream};

/// Where a capture has got to.
pub(super) struct Capture {
    pub id: u64,
    graph: hipGraph_t,
    ends: *const hipGraphNode_t,
    end_count: usize,
}

type AddEventNode =
    unsafe extern "C" fn(*mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t) -> hipError_t;

/// # Safety
///
/// Every stream and event is live.
#[allow(clippy::missing_safety_doc)]
impl Runtime {
    #[inline]
    pub unsafe fn capture(&self, stream: Stream) -> Result<Option<Capture>> {
        let (mut status, mut found) = (0, Capture { id: 0, graph: 0, ends: ptr::null(), end_count: 0 });
        let Capture { id, graph, ends, end_count } = &mut found;
        // SAFETY: the stream is live, and the outputs are locals.
        unsafe { call!(self, hipStreamGetCaptureInfo_v2(stream.0, &mut status, id, graph, ends, end_count)) }?;
        match status {
            _ if status == hipStreamCaptureStatusNone => Ok(None),
            _ if status == hipStreamCaptureStatusActive => Ok(Some(found)),
            _ => Err(DriverError("the stream's capture was invalidated by an earlier error; end it first".into())),
        }
    }

    unsafe fn running_capture(&self, stream: Stream) -> Result<Capture> {
        // SAFETY: the stream is live.
        unsafe { self.capture(stream) }?.ok_or_else(|| DriverError("the stream is not being captured".into()))
    }

    /// Puts a node that waits for an event, or marks it, at the end of a capturing stream.
    ///
    /// CUDA's flags for external events came to HIP only in 6.4, where the wait can be lost. And HIP runs a graph that
    /// branches on several streams, so here a mark is in line, where it holds up little, and is never moved.
    pub unsafe fn append(&self, (name, add): (&str, AddEventNode), event: Event, stream: Stream) -> Result<()> {
        let mut node = 0;
        // SAFETY: HIP's list of ends lasts until the stream's next call.
        unsafe {
            let Capture { graph, ends, end_count, .. } = self.running_capture(stream)?;
            self.check(name, add(&mut node, graph, ends, end_count, event.0))?;
            call!(self, hipStreamUpdateCaptureDependencies(stream.0, &mut node, 1, hipStreamSetCaptureDependencies))
        }
    }

    /// Holds a stream until an event's last mark, by a graph of one node. `hipStreamWaitEvent` looks at the stream that
    /// recorded the event last: it fails while that is being captured, and waits for nothing once that is destroyed.
    pub unsafe fn wait_by_graph(&self, stream: Stream, event: Event) -> Result<()> {
        // SAFETY: each handle is destroyed once, and a launch outlives its graph.
        unsafe {
            let graph = fetch!(self, hipGraphCreate(0))?;
            let executable = call!(self, hipGraphAddEventWaitNode(&mut 0, graph, ptr::null(), 0, event.0))
                .and_then(|()| fetch!(self, hipGraphInstantiateWithFlags(graph, 0)));
            let executable = call!(self, hipGraphDestroy(graph)).and(executable)?;
            call!(self, hipGraphLaunch(executable, stream.0)).and(call!(self, hipGraphExecDestroy(executable)))
        }
    }

    /// Ties a value's life to the graph that a stream is captured into, and to its executables.
    pub unsafe fn keep(&self, stream: Stream, value: Box<dyn Send>) -> Result<()> {
        // SAFETY: the box goes to `let_go` exactly once, here or from the user object, whose one reference goes to the
        // graph or is released.
        unsafe {
            let (graph, kept) = (self.running_capture(stream)?.graph, Kept::new(value)?.into_raw());
            let object = fetch!(self, hipUserObjectCreate(kept, let_go, 1, hipUserObjectNoDestructorSync))
                .inspect_err(|_| let_go(kept))?;
            call!(self, hipGraphRetainUserObject(graph, object, 1, hipGraphUserObjectMove))
                .inspect_err(|_| _ = call!(self, hipUserObjectRelease(object, 1)))
        }
    }
}
