//! Where a rank's buffers are and its calls run: in host memory, or on a GPU in a stream.

use std::sync::Arc;

use anyhow::Result;
use oxccl::Communicator;
use oxccl_core::raw::driver::{Device, Graph};
use oxccl_core::raw::{self, Stream};

pub struct Processor {
    gpu: Option<(Arc<dyn Device>, Stream)>,
}

/// Captured calls.
pub struct Recording<'a> {
    gpu: &'a dyn Device,
    stream: Stream,
    graph: Graph,
}

impl Processor {
    pub fn of(comm: &Communicator) -> Result<Self> {
        let gpu = raw::gpu_of(comm).map(|gpu| gpu.create_stream().map(|stream| (gpu.clone(), stream)));
        Ok(Self { gpu: gpu.transpose()? })
    }

    pub fn on_host() -> Self {
        Self { gpu: None }
    }

    pub fn stream(&self) -> Option<Stream> {
        self.gpu.as_ref().map(|&(_, stream)| stream)
    }

    /// Waits for all that was enqueued.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is this value's own.
        Ok(self.gpu.as_ref().map_or(Ok(()), |(gpu, stream)| unsafe { gpu.synchronize(*stream) })?)
    }

    /// # Safety
    /// `to` must be this place's memory, long enough, and not in use.
    pub unsafe fn write(&self, to: *mut u8, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.copy(to, bytes.as_ptr(), bytes.len()) }
    }

    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn read(&self, from: *const u8, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.copy(bytes.as_mut_ptr(), from, bytes.len()) }
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
        // SAFETY: both sides stay valid until the copy has finished.
        unsafe { self.enqueue_copy(to, from, len) }.and_then(|()| self.finish())
    }

    /// # Safety
    /// Both sides must be valid until the copy has finished.
    pub unsafe fn enqueue_copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match &self.gpu {
                Some((gpu, stream)) => gpu.copy(to as u64, from as u64, len, *stream)?,
                None => to.copy_from_nonoverlapping(from, len),
            }
        }
        Ok(())
    }

    /// Captures what `enqueue` puts in the stream.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Recording<'_>> {
        let &(ref gpu, stream) = self.gpu.as_ref().expect("graphs are refused on the CPU");
        // SAFETY: the stream is this value's own.
        let (enqueued, graph) = unsafe {
            gpu.begin_capture(stream)?;
            (enqueue(), gpu.end_capture(stream))
        };
        enqueued?;
        Ok(Recording { gpu: &**gpu, stream, graph: graph? })
    }
}

impl Drop for Processor {
    fn drop(&mut self) {
        if let Some((gpu, stream)) = &self.gpu {
            // SAFETY: the stream is this value's own, and recordings borrow it.
            let _ = unsafe { gpu.destroy_stream(*stream) };
        }
    }
}

impl Recording<'_> {
    pub fn replay(&self) -> Result<()> {
        // SAFETY: the graph is this value's own, and the stream is borrowed.
        Ok(unsafe { self.gpu.replay(self.graph, self.stream) }?)
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        // SAFETY: the graph is this value's own.
        let _ = unsafe { self.gpu.destroy_graph(self.graph) };
    }
}
