//! GPU memory and streams that are not cudarc's: those of HIP, or of another framework.

use std::ffi::c_void;
use std::marker::PhantomData;

use oxccl_core::raw::Stream;

use crate::buffer::{Lent, Loans, sealed};
use crate::modes::{Issue, Work, submit};
use crate::{CallOptions, Collectives, Communicator, Element, Result};

/// Elements on the communicator's GPU, by their address. It is a [`BufferMut`](crate::BufferMut) for any call that is
/// enqueued in a stream.
///
/// ```no_run
/// use oxccl::{Collectives, Op, RawDeviceSlice, RawStream};
///
/// # fn run(comm: &oxccl::Communicator, pointer: *mut f32, hip_stream: *mut std::ffi::c_void) -> oxccl::Result<()> {
/// // SAFETY: both are on the communicator's GPU, and are kept until the stream has been synchronised.
/// let (mut gradients, stream) = unsafe { (RawDeviceSlice::new(pointer, 1024), RawStream::new(hip_stream)) };
/// comm.on_raw(&stream).all_reduce_in_place(&mut gradients, Op::Sum)?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct RawDeviceSlice<T> {
    start: *mut T,
    len: usize,
}

impl<T: Element> RawDeviceSlice<T> {
    /// # Safety
    /// `start` must point to `len` elements that the GPU can read, and write if a call takes them as its output. They
    /// must stay valid, and no other work may write them or read an output, until the stream has run each call that
    /// takes them. For a captured call, that goes for every replay.
    pub unsafe fn new(start: *mut T, len: usize) -> Self {
        Self { start, len }
    }

    fn lent(&self, loans: &mut Loans<'_>) -> Lent {
        loans.has_foreign_buffer = true;
        Lent { start: self.start.cast(), len: self.len }
    }
}

impl<T: Element> sealed::Buffer<T> for RawDeviceSlice<T> {
    fn lend<'a>(&'a self, loans: &mut Loans<'a>) -> Lent {
        self.lent(loans)
    }
}

impl<T: Element> sealed::BufferMut<T> for RawDeviceSlice<T> {
    fn lend_mut<'a>(&'a mut self, loans: &mut Loans<'a>) -> Lent {
        self.lent(loans)
    }
}

/// A `cudaStream_t` or a `hipStream_t`, for [`Communicator::on_raw`] and [`Group::on_raw`](crate::Group::on_raw).
#[derive(Debug)]
pub struct RawStream(pub(crate) Stream, PhantomData<*mut c_void>);

impl RawStream {
    /// # Safety
    /// `handle` must be null, for the default stream, or a stream that outlives this value and belongs to the GPU of
    /// each communicator that it is used with.
    pub unsafe fn new(handle: *mut c_void) -> Self {
        Self(Stream(handle as usize), PhantomData)
    }
}

/// A communicator whose calls are enqueued in a [`RawStream`], from [`Communicator::on_raw`].
#[derive(Clone, Copy, Debug)]
pub struct OnRawStream<'s> {
    comm: &'s Communicator,
    stream: &'s RawStream,
}

impl Communicator {
    /// As [`Self::on`], for calls whose buffers are all [`RawDeviceSlice`]s.
    pub fn on_raw<'s>(&'s self, stream: &'s RawStream) -> OnRawStream<'s> {
        OnRawStream { comm: self, stream }
    }
}

impl<'a> Collectives<'a> for OnRawStream<'_> {}
impl<'a> Issue<'a> for OnRawStream<'_> {
    fn communicator(&self) -> &Communicator {
        self.comm
    }

    fn issue_with<'w>(
        &self,
        options: CallOptions,
        lend: impl FnOnce(&mut Loans<'a>) -> Result<Work<'w>>,
    ) -> Result<()> {
        let mut loans = Loans::new(None);
        loans.foreign_stream = Some(self.stream.0);
        submit(self.comm, &lend(&mut loans)?, &loans, options)
    }
}
