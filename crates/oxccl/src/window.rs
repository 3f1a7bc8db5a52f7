//! Buffers that every rank maps, so that large calls on them copy nothing twice.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cudarc::driver::{CudaStream, CudaView, CudaViewMut};
use oxccl_core::raw::{WindowId, WindowRegistration};

use crate::allocation::TrackedSlice;
use crate::buffer::lends;
use crate::buffer::streams::own_stream;
use crate::{Communicator, Element, Result};

/// A slice in host memory on which large calls are zero-copy, from [`Communicator::window`].
///
/// Peers write to it only during a call that has it as its output. That holds even if the call fails while a peer is
/// stopped in the middle of it: the window then moves to memory that no peer maps.
pub struct Window<T> {
    registration: WindowRegistration,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Window<T> {
    pub(crate) fn id_in(&self, comm: &Communicator) -> Result<WindowId> {
        self.registration.id_in(comm)
    }
}

impl<T: Element> Deref for Window<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is page-aligned and that long, any bits are a `T`, and peers touch it only in calls.
        unsafe { std::slice::from_raw_parts(self.registration.address().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for Window<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the window is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.registration.address().cast(), self.len) }
    }
}

/// GPU memory on which large calls are zero-copy, from [`Communicator::device_window`].
///
/// Dropping it waits for the work that uses it.
pub struct DeviceWindow<T> {
    slice: TrackedSlice<T>,
    registration: WindowRegistration,
}

impl<T> DeviceWindow<T> {
    /// The memory, for cudarc to read.
    pub fn view(&self) -> CudaView<'_, T> {
        self.slice.as_view()
    }

    /// The memory, for cudarc to write.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }

    pub(crate) fn id_in(&self, comm: &Communicator) -> Result<WindowId> {
        self.registration.id_in(comm)
    }
}

lends!(Window<T>: |window| window[..]);
lends!(DeviceWindow<T>: |window| window.slice);

impl Communicator {
    /// With all ranks: allocates a window of `len` zeros in host memory. Ranks may give different lengths.
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<T>> {
        // SAFETY: there is no stream.
        let registration = unsafe { WindowRegistration::new::<T>(self, len, None) }?;
        Ok(Window { registration, len, element: PhantomData })
    }

    /// With all ranks: allocates a window of `len` zeros on the GPU, which belongs to `stream` as a `CudaSlice` does.
    pub fn device_window<T: Element>(&self, len: usize, stream: &Arc<CudaStream>) -> Result<DeviceWindow<T>> {
        // SAFETY: the stream is borrowed.
        let registration = unsafe { WindowRegistration::new::<T>(self, len, Some(own_stream(self, stream)?)) }?;
        // SAFETY: the memory holds `len` elements, and outlives the slice.
        let slice = unsafe { TrackedSlice::new(registration.address(), len, stream) };
        Ok(DeviceWindow { slice, registration })
    }
}
