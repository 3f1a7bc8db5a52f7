//! Streams and events that are destroyed when they are dropped.

use std::sync::Arc;

use super::api::{Address, Device, Event, Result, Stream};

/// A stream of our own.
pub struct OwnStream {
    device: Arc<dyn Device>,
    pub handle: Stream,
}

impl OwnStream {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        Ok(Self { handle: device.create_stream()?, device: device.clone() })
    }

    /// See [`CopyApi::stream_past_kernels`](super::CopyApi::stream_past_kernels).
    pub fn past_kernels(device: &Arc<dyn Device>) -> Option<Self> {
        device.stream_past_kernels().map(|handle| Self { handle, device: device.clone() })
    }

    /// Copies between a slice and device memory, and waits for that.
    ///
    /// # Safety
    /// Both ranges must be valid for `len` bytes.
    pub unsafe fn copy(&self, to: Address, from: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, which are not used after this returns.
        unsafe { self.device.copy(to, from, len, self.handle) }?;
        self.synchronize()
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.device.synchronize(self.handle) }
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is owned here.
        log_if_failed(unsafe { self.device.destroy_stream(self.handle) });
    }
}

/// An event of our own.
pub struct OwnEvent {
    device: Arc<dyn Device>,
    pub handle: Event,
}

impl OwnEvent {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        Ok(Self { handle: device.create_event()?, device: device.clone() })
    }
}

impl Drop for OwnEvent {
    fn drop(&mut self) {
        // SAFETY: the event is owned here.
        log_if_failed(unsafe { self.device.destroy_event(self.handle) });
    }
}

/// Nobody can act on an error while something is being freed.
pub(crate) fn log_if_failed(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!("while freeing: {error}");
    }
}
