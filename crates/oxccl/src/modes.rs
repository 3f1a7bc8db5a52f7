//! The ways in which a call is issued: to return complete, into a stream, or with options.

use cudarc::driver::CudaStream;
use oxccl_core::raw::{self, Batch, Call, DataType, Request, RmsNorm, Scale, Segments, Stream};

use crate::buffer::Loans;
use crate::buffer::streams::own_stream;
use crate::{CallOptions, Communicator, Error, Result};

/// A call whose buffers are on loan and long enough.
pub enum Work<'w> {
    Call(Call, [*mut u8; 2], Scale),
    AllToAllV(DataType, [Segments<'w>; 2]),
    RmsNorm(RmsNorm),
}

impl Work<'_> {
    pub fn add_to(
        &self,
        batch: &mut Batch,
        comm: &Communicator,
        stream: Option<Stream>,
        options: CallOptions,
    ) -> Result<()> {
        match *self {
            Self::Call(call, [input, output], scale) => {
                let request = Request { call, input, output, scale, stream };
                batch.push(comm, &request)?;
                if request.is_transfer() {
                    return Ok(());
                }
            }
            Self::AllToAllV(data_type, sides) => batch.push_all_to_all_v(comm, data_type, sides, stream)?,
            Self::RmsNorm(ref request) => batch.push_rms_norm(comm, request, stream)?,
        }
        batch.set_options(comm, options);
        Ok(())
    }
}

/// What [`Collectives`](crate::Collectives) needs. It cannot be named outside the crate.
pub trait Issue<'a> {
    #[doc(hidden)]
    fn communicator(&self) -> &Communicator;
    #[doc(hidden)]
    fn issue_with<'w>(&self, options: CallOptions, lend: impl FnOnce(&mut Loans<'a>) -> Result<Work<'w>>)
    -> Result<()>;

    #[doc(hidden)]
    #[inline]
    fn issue<'w>(&self, lend: impl FnOnce(&mut Loans<'a>) -> Result<Work<'w>>) -> Result<()> {
        self.issue_with(CallOptions::new(), lend)
    }
}

/// The call's stream, which must be on the communicator's GPU.
#[inline]
pub fn stream_for(comm: &Communicator, loans: &Loans<'_>) -> Result<Option<Stream>> {
    loans.stream.map(|stream| own_stream(comm, stream)).transpose()?;
    loans.raw_stream()
}

#[inline]
pub fn submit(comm: &Communicator, work: &Work<'_>, loans: &Loans<'_>, options: CallOptions) -> Result<()> {
    let stream = stream_for(comm, loans)?;
    // SAFETY: host buffers are borrowed until the call has returned, cudarc keeps its own until the stream has
    // passed the point where the loans end, and whoever made a raw one vouches for it.
    unsafe {
        match *work {
            Work::Call(call, [input, output], scale) if options == CallOptions::new() => {
                raw::submit(comm, &Request { call, input, output, scale, stream })
            }
            _ => Batch::with_spare(|batch| work.add_to(batch, comm, stream, options)),
        }
    }
}

/// Waits for a call on the GPU, and learns how it went.
pub fn complete(comm: &Communicator, stream: &CudaStream) -> Result<()> {
    stream.synchronize().map_err(|error| Error::of(raw::driver::DriverError(error.to_string())))?;
    comm.check()
}

impl<'a> Issue<'a> for Communicator {
    #[inline]
    fn communicator(&self) -> &Communicator {
        self
    }

    #[inline]
    fn issue_with<'w>(
        &self,
        options: CallOptions,
        lend: impl FnOnce(&mut Loans<'a>) -> Result<Work<'w>>,
    ) -> Result<()> {
        let mut loans = Loans::new(None);
        submit(self, &lend(&mut loans)?, &loans, options)?;
        loans.stream.map_or(Ok(()), |stream| complete(self, stream))
    }
}

/// A communicator whose calls are enqueued in a CUDA stream, from [`Communicator::on`].
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'s> {
    pub(crate) comm: &'s Communicator,
    pub(crate) stream: &'s CudaStream,
}

impl Communicator {
    /// Calls through this take GPU buffers, are enqueued in `stream`, and never wait for a peer. A failure fills the
    /// output with NaN, or all ones, and shows in [`Self::check`] and in later calls.
    ///
    /// A buffer may belong to another stream. If the call only reads it, that stream's later work waits for the call, so
    /// to overlap the two, work in place or allocate the input in `stream`.
    ///
    /// A graph cannot keep cudarc's buffers alive. So calls can be captured only after the program has vouched for that,
    /// by the unsafe `CudaContext::disable_event_tracking`, or through [`Self::on_raw`].
    pub fn on<'s>(&'s self, stream: &'s CudaStream) -> OnStream<'s> {
        OnStream { comm: self, stream }
    }
}

impl<'a, 's: 'a> Issue<'a> for OnStream<'s> {
    fn communicator(&self) -> &Communicator {
        self.comm
    }

    fn issue_with<'w>(
        &self,
        options: CallOptions,
        lend: impl FnOnce(&mut Loans<'a>) -> Result<Work<'w>>,
    ) -> Result<()> {
        let mut loans = Loans::new(Some(self.stream));
        submit(self.comm, &lend(&mut loans)?, &loans, options)
    }
}

/// Issues calls as `C` does, with options; from [`Collectives::with_options`](crate::Collectives::with_options).
#[derive(Debug)]
pub struct WithOptions<'c, C: ?Sized> {
    pub(crate) issuer: &'c C,
    pub(crate) options: CallOptions,
}

impl<'a, C: Issue<'a> + ?Sized> Issue<'a> for WithOptions<'_, C> {
    fn communicator(&self) -> &Communicator {
        self.issuer.communicator()
    }

    fn issue_with<'w>(
        &self,
        options: CallOptions,
        lend: impl FnOnce(&mut Loans<'a>) -> Result<Work<'w>>,
    ) -> Result<()> {
        self.issuer.issue_with(options.or(self.options), lend)
    }
}
