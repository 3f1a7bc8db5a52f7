//! Calls in which the peer takes no part.

use cudarc::driver::CudaStream;
use oxccl_core::raw::{Batch, OneSided, Payload, WindowId};

use crate::buffer::Loans;
use crate::modes::stream_for;
use crate::{Buffer, Communicator, DeviceWindow, Element, OnStream, Result, Window};

fn issue(comm: &Communicator, call: OneSided, loans: &Loans<'_>) -> Result<()> {
    // SAFETY: an input is on loan as in any call, and whoever puts vouches for the destination.
    unsafe { Batch::with_spare(|batch| batch.push_one_sided(comm, call, stream_for(comm, loans)?)) }
}

fn put<'a, T: Element>(
    comm: &Communicator,
    stream: Option<&'a CudaStream>,
    input: &'a (impl Buffer<T> + ?Sized),
    (window, start): (WindowId, usize),
    [peer, signal]: [usize; 2],
) -> Result<()> {
    let mut loans = Loans::new(stream);
    let (input, offset) = (input.lend(&mut loans), start.saturating_mul(size_of::<T>()));
    let payload = Some(Payload { input: input.start, count: input.len, data_type: T::DATA_TYPE, window, offset });
    issue(comm, OneSided::Put { payload, peer, signal }, &loans)
}

impl Communicator {
    /// Writes `input` into `peer`'s part of `window`, from element `start`, and then raises its `signal`.
    ///
    /// # Safety
    /// The peer must not borrow its window from before this call until it has waited for the signal.
    pub unsafe fn put<T: Element>(
        &self,
        input: &[T],
        window: &Window<T>,
        start: usize,
        peer: usize,
        signal: usize,
    ) -> Result<()> {
        put(self, None, input, (window.id_in(self)?, start), [peer, signal])
    }

    /// Raises one of `peer`'s 32 signals, after this rank's earlier puts.
    pub fn signal(&self, peer: usize, signal: usize) -> Result<()> {
        issue(self, OneSided::Put { payload: None, peer, signal }, &Loans::new(None))
    }

    /// Waits until `peer` has raised this rank's `signal` another `count` times.
    pub fn wait_signal(&self, peer: usize, signal: usize, count: u32) -> Result<()> {
        issue(self, OneSided::Wait { count, peer, signal }, &Loans::new(None))
    }
}

/// Signals in streams are apart from those on the host.
impl OnStream<'_> {
    /// As [`Communicator::put`], in the stream.
    ///
    /// # Safety
    /// The peer's GPU must not use those elements from before this call runs until it has waited for the signal.
    pub unsafe fn put<T: Element>(
        &self,
        input: &impl Buffer<T>,
        window: &DeviceWindow<T>,
        start: usize,
        peer: usize,
        signal: usize,
    ) -> Result<()> {
        put(self.comm, Some(self.stream), input, (window.id_in(self.comm)?, start), [peer, signal])
    }

    /// As [`Communicator::signal`], in the stream.
    pub fn signal(&self, peer: usize, signal: usize) -> Result<()> {
        issue(self.comm, OneSided::Put { payload: None, peer, signal }, &Loans::new(Some(self.stream)))
    }

    /// As [`Communicator::wait_signal`], holding the stream and not the thread.
    pub fn wait_signal(&self, peer: usize, signal: usize, count: u32) -> Result<()> {
        issue(self.comm, OneSided::Wait { count, peer, signal }, &Loans::new(Some(self.stream)))
    }
}
