//! The memory that windows and registered buffers own.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};

use crate::Element;

/// Only for cudarc's tracking of streams: it never frees the memory. Dropping it waits for the work that uses it.
pub struct TrackedSlice<T>(ManuallyDrop<CudaSlice<T>>);

impl<T: Element> TrackedSlice<T> {
    /// # Safety
    /// The memory must hold `len` elements on the stream's GPU, and outlive the slice.
    pub unsafe fn new(address: *mut u8, len: usize, stream: &Arc<CudaStream>) -> Self {
        // SAFETY: the caller vouches for the memory, and any bits are an element.
        Self(ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address as u64, len) }))
    }
}

impl<T> Deref for TrackedSlice<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.0
    }
}

impl<T> DerefMut for TrackedSlice<T> {
    fn deref_mut(&mut self) -> &mut CudaSlice<T> {
        &mut self.0
    }
}

impl<T> Drop for TrackedSlice<T> {
    fn drop(&mut self) {
        // SAFETY: the slice is not used again.
        let mut slice = unsafe { ManuallyDrop::take(&mut self.0) };
        let stream = slice.stream().clone();
        // Asking to write makes the stream wait for every other that uses the memory.
        drop(slice.device_ptr_mut(&stream));
        stream.context().record_err(stream.synchronize());
        slice.leak();
    }
}
