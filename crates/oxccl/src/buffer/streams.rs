//! What must hold of cudarc's streams, so that no buffer is freed or reused while a call still uses it.

use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{CudaContext, CudaStream};
use oxccl_core::{Communicator, raw};

use crate::{Error, Result};

/// The handle that names another stream on each thread.
const PER_THREAD: usize = 2;

/// A stream for each context whose tracking calls rely on. cudarc stops tracking when a context's last stream goes.
static SPARE_STREAMS: Mutex<Vec<Arc<CudaStream>>> = Mutex::new(Vec::new());

/// Checks that a stream is in the context in which the communicator works, and that its buffers outlive its work.
pub fn own_stream(comm: &Communicator, stream: &CudaStream) -> Result<raw::Stream> {
    let (context, handle) = (stream.context(), raw::Stream(stream.cu_stream() as usize));
    let is_it =
        |info: &raw::driver::DeviceInfo| info.ordinal == context.ordinal() && info.architecture.starts_with("sm_");
    let Some(gpu) = raw::gpu_of(comm).filter(|gpu| is_it(gpu.info())) else {
        let (ordinal, device) = (context.ordinal(), comm.device());
        return Err(Error::argument(format!(
            "the stream is on CUDA's GPU {ordinal}, but the communicator is on {device:?}"
        )));
    };
    if !context.is_primary() && !CudaContext::new(context.ordinal()).is_ok_and(|it| it.cu_ctx() == context.cu_ctx()) {
        return Err(Error::argument("the stream is not in its GPU's primary context: use CudaContext::new"));
    }
    // SAFETY: the stream is borrowed.
    if context.is_event_tracking() && unsafe { gpu.capture_id(handle) }.map_err(Error::of)?.is_some() {
        return Err(Error::argument(
            "a graph does not keep its buffers alive, so a call can be captured only once the program has taken that \
             on itself with CudaContext::disable_event_tracking",
        ));
    }
    Ok(handle)
}

/// How a call in one stream keeps its order with the stream that a buffer belongs to, and in which it is freed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ordering {
    /// They are one stream, cudarc tracks the use, or the program has turned that off and so vouches for the order.
    Given,
    /// The owner waits for the call. cudarc remembers only a buffer's last read, so a later one would hide this.
    OwnerWaits,
    /// Each waits for the other, since cudarc does not see the use.
    BothWait,
}

pub fn ordering(owner: &CudaStream, stream: &CudaStream, is_read: bool) -> Ordering {
    let (context, handle) = (owner.context(), owner.cu_stream() as usize);
    let is_same = handle == stream.cu_stream() as usize && context.cu_ctx() == stream.context().cu_ctx();
    if !context.is_event_tracking() || is_same && handle != PER_THREAD {
        return Ordering::Given;
    }
    let may_track = context.is_in_multi_stream_mode() || handle == PER_THREAD;
    match may_track && keep_tracking(context) && Arc::ptr_eq(context, stream.context()) {
        true if is_read => Ordering::OwnerWaits,
        true => Ordering::Given,
        false => Ordering::BothWait,
    }
}

/// Says whether cudarc now tracks the context's buffers for as long as any exists.
fn keep_tracking(context: &Arc<CudaContext>) -> bool {
    let mut spare = SPARE_STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
    spare.retain(|stream| Arc::strong_count(stream.context()) > 1);
    spare.iter().any(|stream| Arc::ptr_eq(stream.context(), context))
        || context.new_stream().map(|stream| spare.push(stream)).is_ok()
}

/// Makes the first stream wait for all that is in the second, when it is dropped.
pub struct Join<'a>(pub &'a CudaStream, pub &'a CudaStream);

impl Drop for Join<'_> {
    fn drop(&mut self) {
        if self.0.join(self.1).is_err() {
            self.1.context().record_err(self.1.synchronize());
        }
    }
}
