//! GPU buffers that one rank registers by itself.

use std::sync::Arc;

use cudarc::driver::{CudaStream, CudaView, CudaViewMut};
use oxccl_core::raw::{self, BufferId, Memory, allocate};

use crate::allocation::TrackedSlice;
use crate::buffer::lends;
use crate::buffer::streams::own_stream;
use crate::{Communicator, Element, Result};

/// GPU memory that is registered with communicators, from [`Communicator::device_buffer`]. A large collective is
/// zero-copy if every rank's buffers are of this kind or in windows, and a large send if its own buffer is.
///
/// It owns its memory, so a registration cannot outlive that. Like a clone, it keeps this rank in those communicators.
/// Dropping it waits for the work that uses it.
///
/// ```no_run
/// use oxccl::{Collectives, Communicator, Op, cudarc::driver::CudaContext};
///
/// let comm = Communicator::from_env()?;
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let mut grads = comm.device_buffer::<f32>(1 << 24, &stream)?;
/// comm.on(&stream).all_reduce_in_place(&mut grads, Op::Sum)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct DeviceBuffer<T> {
    // In the order in which they must end.
    slice: TrackedSlice<T>,
    registrations: Vec<BufferRegistration>,
    memory: Memory,
}

/// It keeps its rank in the communicator.
struct BufferRegistration {
    comm: Communicator,
    id: std::result::Result<BufferId, String>,
}

impl Drop for BufferRegistration {
    fn drop(&mut self) {
        if let Ok(id) = self.id {
            raw::deregister_buffer(&self.comm, id).expect("the buffer is registered until now");
        }
    }
}

impl<T> DeviceBuffer<T> {
    /// The memory, for cudarc to read.
    pub fn view(&self) -> CudaView<'_, T> {
        self.slice.as_view()
    }

    /// The memory, for cudarc to write.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    /// Registers it with another communicator on its GPU too, or tries again with one on which it is staged.
    pub fn register_with(&mut self, comm: &Communicator) -> Result<()> {
        own_stream(comm, self.slice.stream())?;
        if self.why_staged(comm).is_some() {
            // SAFETY: the memory is this buffer's own.
            let id = unsafe { raw::register_buffer(comm, self.memory.address(), self.slice.num_bytes().max(1)) }?;
            self.registrations.retain(|earlier| !earlier.comm.is(comm));
            self.registrations.push(BufferRegistration { comm: comm.clone(), id });
        }
        Ok(())
    }

    /// Why the peers in `comm` have not mapped it, if they have not. Its calls are then staged, as on any other buffer.
    pub fn why_staged(&self, comm: &Communicator) -> Option<&str> {
        match self.registrations.iter().find(|it| it.comm.is(comm)) {
            Some(registered) => registered.id.as_ref().err().map(String::as_str),
            None => Some("it is not registered with that communicator"),
        }
    }
}

lends!(DeviceBuffer<T>: |buffer| buffer.slice);

impl Communicator {
    /// On this rank alone: allocates and registers `len` zeros on the GPU, which belong to `stream` as a `CudaSlice`
    /// does. The peers make no call for it; one that is stopped delays this by two seconds, and leaves the buffer
    /// [staged](DeviceBuffer::why_staged).
    ///
    /// cudarc's own allocations cannot be mapped by other processes, so there is no way to register those.
    pub fn device_buffer<T: Element>(&self, len: usize, stream: &Arc<CudaStream>) -> Result<DeviceBuffer<T>> {
        // SAFETY: the stream is borrowed.
        let (_, memory) = unsafe { allocate::<T>(self, len, Some(own_stream(self, stream)?)) }?;
        // SAFETY: the memory holds `len` elements, and outlives the slice.
        let slice = unsafe { TrackedSlice::new(memory.address(), len, stream) };
        let mut buffer = DeviceBuffer { slice, registrations: Vec::new(), memory };
        buffer.register_with(self).map(|()| buffer)
    }
}
