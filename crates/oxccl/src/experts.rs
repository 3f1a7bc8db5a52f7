//! Dispatch of tokens to the experts of a mixture, and the combine of their results.

use std::marker::PhantomData;

use cudarc::driver::CudaStream;
use float8::F8E4M3;
use oxccl_core::raw::experts::{ExpertPlan, ExpertShape};
use oxccl_core::raw::{self, ExpertLayout, ExpertWork, TokenFormat};

use crate::buffer::{Lent, Loans};
use crate::modes::{complete, stream_for};
use crate::{Buffer, BufferMut, Communicator, Device, Element, Error, RawStream, Result};

/// The memory that tokens of `bf16` or `f16` pass through on their way to experts and back, from
/// [`Communicator::expert_buffer`]. Dropping it waits for its calls.
///
/// ```
/// use oxccl::{Combine, Communicator, Device, Dispatch, ExpertLayout, ExpertShape, bf16};
///
/// let comm = Communicator::from_env()?;
/// let shape = ExpertShape { experts: 4 * comm.size(), top_k: 2, hidden: 128, max_tokens: 16 };
/// let mut buffer = comm.expert_buffer::<bf16>(shape, Device::Cpu)?;
/// let (tokens, ids, weights) = (vec![bf16::ONE; 128], [0i64, 3], [0.25f32, 0.5]);
///
/// let layout = ExpertLayout::ExpertMajor;
/// let mut rows = vec![bf16::ZERO; buffer.most_rows(layout) * 128];
/// let (mut counts, mut route) = ([0; 4], vec![0; buffer.route_len(layout)]);
/// buffer.run(Dispatch::new(layout, &tokens, &ids, &mut rows, &mut counts, &mut route))?;
/// // Each of this rank's four experts now replaces the first `counts[expert]` rows of its matrix.
/// let mut output = vec![bf16::ZERO; 128];
/// buffer.run(Combine::new(layout, &rows, &route, &mut output).weights(&weights))?;
/// assert_eq!(output[0].to_f32(), 0.75);
/// # Ok::<(), oxccl::Error>(())
/// ```
pub struct ExpertBuffer<T> {
    raw: raw::ExpertBuffer,
    comm: Communicator,
    element: PhantomData<T>,
}

impl Communicator {
    /// With all ranks, which must give the same shape: makes a buffer for calls on host memory, or on this
    /// communicator's GPU.
    pub fn expert_buffer<T: Element>(&self, shape: ExpertShape, device: Device) -> Result<ExpertBuffer<T>> {
        if device != Device::Cpu && device != self.device() {
            return Err(Error::argument(format!("expert buffer: the communicator is not on {device:?}")));
        }
        let raw = raw::ExpertBuffer::new(self, shape, T::DATA_TYPE, device != Device::Cpu)?;
        Ok(ExpertBuffer { raw, comm: self.clone(), element: PhantomData })
    }
}

type Lend<'a> = Box<dyn FnOnce(&mut Loans<'a>) -> Lent + 'a>;

fn reads<'a, T>(buffer: &'a (impl Buffer<T> + ?Sized)) -> Lend<'a> {
    Box::new(|loans| buffer.lend(loans))
}

fn writes<'a, T>(buffer: &'a mut (impl BufferMut<T> + ?Sized)) -> Lend<'a> {
    Box::new(|loans| buffer.lend_mut(loans))
}

/// A [`Dispatch`] or a [`Combine`].
pub struct ExpertCall<'a, T> {
    layout: ExpertLayout,
    /// None for a combine.
    format: Option<TokenFormat>,
    scales_by_column: bool,
    /// By their names in messages.
    buffers: Vec<(&'static str, Lend<'a>)>,
    stream: Option<&'a CudaStream>,
    raw_stream: Option<&'a RawStream>,
    element: PhantomData<T>,
}

impl<'a, T> ExpertCall<'a, T> {
    fn new(layout: ExpertLayout, format: Option<TokenFormat>, buffers: Vec<(&'static str, Lend<'a>)>) -> Self {
        Self { layout, format, scales_by_column: false, buffers, stream: None, raw_stream: None, element: PhantomData }
    }

    fn with(mut self, name: &'static str, buffer: Lend<'a>) -> Self {
        self.buffers.retain(|(other, _)| *other != name);
        self.buffers.push((name, buffer));
        self
    }

    fn lend(self, plan: &ExpertPlan) -> Result<(ExpertWork, Loans<'a>)> {
        let mut loans = Loans::new(self.stream);
        loans.foreign_stream = self.raw_stream.map(|stream| stream.0);
        let lent = self.buffers.into_iter().map(|(name, lend)| (name, lend(&mut loans)));
        let lent: Vec<_> = lent.map(|(name, lent)| (name, lent.start.addr(), lent.len)).collect();
        Ok((ExpertWork::of_buffers(plan, (self.layout, self.format, self.scales_by_column), &lent)?, loans))
    }
}

/// Sends each token to the ranks of its experts, for [`ExpertBuffer::run`].
///
/// The output has a matrix for each of this rank's experts, for each sender, or one in all, as the layout says. Its
/// length gives the room in each, and more rows than that fail the communicator. Rows that get no token are left as
/// they are.
pub struct Dispatch<'a, T>(ExpertCall<'a, T>);

impl<'a, T: Element> Dispatch<'a, T> {
    /// `ids` has `top_k` for each token, with -1 for none. `counts` gets the rows of each of this rank's experts in the
    /// expert-major layout, and otherwise those from each rank. `route` has [`ExpertBuffer::route_len`] elements, and
    /// gets what the combine needs.
    pub fn new(
        layout: ExpertLayout,
        input: &'a (impl Buffer<T> + ?Sized),
        ids: &'a (impl Buffer<i64> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        counts: &'a mut (impl BufferMut<i32> + ?Sized),
        route: &'a mut (impl BufferMut<i32> + ?Sized),
    ) -> Self {
        Self::of(layout, TokenFormat::Plain, [reads(input), reads(ids), writes(output), writes(counts), writes(route)])
    }

    /// The tokens travel and arrive as FP8, with a scale for each 128 channels.
    pub fn quantizing(
        layout: ExpertLayout,
        input: &'a (impl Buffer<T> + ?Sized),
        ids: &'a (impl Buffer<i64> + ?Sized),
        (output, output_scales): (&'a mut (impl BufferMut<F8E4M3> + ?Sized), &'a mut (impl BufferMut<f32> + ?Sized)),
        counts: &'a mut (impl BufferMut<i32> + ?Sized),
        route: &'a mut (impl BufferMut<i32> + ?Sized),
    ) -> Self {
        let buffers = [reads(input), reads(ids), writes(output), writes(counts), writes(route)];
        Self(Self::of(layout, TokenFormat::Quantize, buffers).0.with("output_scales", writes(output_scales)))
    }

    /// The same for tokens that are FP8 already.
    pub fn of_fp8(
        layout: ExpertLayout,
        (input, scales): (&'a (impl Buffer<F8E4M3> + ?Sized), &'a (impl Buffer<f32> + ?Sized)),
        ids: &'a (impl Buffer<i64> + ?Sized),
        (output, output_scales): (&'a mut (impl BufferMut<F8E4M3> + ?Sized), &'a mut (impl BufferMut<f32> + ?Sized)),
        counts: &'a mut (impl BufferMut<i32> + ?Sized),
        route: &'a mut (impl BufferMut<i32> + ?Sized),
    ) -> Self {
        let buffers = [reads(input), reads(ids), writes(output), writes(counts), writes(route)];
        let call = Self::of(layout, TokenFormat::Fp8, buffers).0;
        Self(call.with("scales", reads(scales)).with("output_scales", writes(output_scales)))
    }

    fn of(layout: ExpertLayout, format: TokenFormat, buffers: [Lend<'a>; 5]) -> Self {
        let names = ["input", "ids", "output", "counts", "route"];
        Self(ExpertCall::new(layout, Some(format), names.into_iter().zip(buffers).collect()))
    }

    /// Rounds the scales that [`Self::quantizing`] works out up to powers of two.
    pub fn scales_in_powers_of_two(mut self) -> Self {
        self.0.format.iter_mut().filter(|it| **it == TokenFormat::Quantize).for_each(|format| {
            *format = TokenFormat::QuantizeToPowersOfTwo;
        });
        self
    }

    /// Makes each matrix of the output's scales column-major.
    pub fn scales_by_column(self) -> Self {
        Self(ExpertCall { scales_by_column: true, ..self.0 })
    }

    /// In the rank-major and flat layouts: `output` gets each row's ids among this rank's experts, and -1 for the others
    /// and for rows without a token.
    pub fn ids_to(self, output: &'a mut (impl BufferMut<i64> + ?Sized)) -> Self {
        Self(self.0.with("output_ids", writes(output)))
    }

    /// Likewise for the tokens' weights, with 0 for the others.
    pub fn weights_to(
        self,
        weights: &'a (impl Buffer<f32> + ?Sized),
        output: &'a mut (impl BufferMut<f32> + ?Sized),
    ) -> Self {
        Self(self.0.with("weights", reads(weights)).with("output_weights", writes(output)))
    }

    /// `output` gets each row's sender times `max_tokens`, plus the number of its token there.
    pub fn sources_to(self, output: &'a mut (impl BufferMut<i32> + ?Sized)) -> Self {
        Self(self.0.with("sources", writes(output)))
    }
}

/// Returns the rows of a dispatch to their tokens' ranks and adds up each token's, for [`ExpertBuffer::run`].
///
/// The terms are added in f32, in the order of the token's ids, and rounded once. So a token's bits depend on neither
/// the batch, the hosts nor the device.
pub struct Combine<'a, T>(ExpertCall<'a, T>);

impl<'a, T: Element> Combine<'a, T> {
    /// `input` is laid out as the dispatch's output was, and `output` as its input.
    pub fn new(
        layout: ExpertLayout,
        input: &'a (impl Buffer<T> + ?Sized),
        route: &'a (impl Buffer<i32> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
    ) -> Self {
        let buffers = vec![("input", reads(input)), ("route", reads(route)), ("output", writes(output))];
        Self(ExpertCall::new(layout, None, buffers))
    }

    /// In the expert-major layout: multiplies each row by the weight of its id.
    pub fn weights(self, weights: &'a (impl Buffer<f32> + ?Sized)) -> Self {
        Self(self.0.with("weights", reads(weights)))
    }
}

macro_rules! calls {
    ($($name:ident),*) => {$(
        impl<'a, T> $name<'a, T> {
            /// Enqueues the call in `stream`, as [`Communicator::on`] does.
            pub fn on(self, stream: &'a CudaStream) -> Self {
                Self(ExpertCall { stream: Some(stream), ..self.0 })
            }

            /// Enqueues the call in `stream`, as [`Communicator::on_raw`] does.
            pub fn on_raw(self, stream: &'a RawStream) -> Self {
                Self(ExpertCall { raw_stream: Some(stream), ..self.0 })
            }
        }

        impl<'a, T> From<$name<'a, T>> for ExpertCall<'a, T> {
            fn from(call: $name<'a, T>) -> Self {
                call.0
            }
        }
    )*};
}
calls!(Dispatch, Combine);

impl<T: Element> ExpertBuffer<T> {
    /// The rows of an output that has room for any routing.
    pub fn most_rows(&self, layout: ExpertLayout) -> usize {
        self.raw.plan().matrices(layout) * self.raw.plan().most_rows(layout)
    }

    /// The elements of a route.
    pub fn route_len(&self, layout: ExpertLayout) -> usize {
        self.raw.plan().route(layout).len
    }

    /// With all ranks: runs a dispatch or a combine. Unless it names a stream, it returns when it is complete.
    pub fn run<'a>(&mut self, call: impl Into<ExpertCall<'a, T>>) -> Result<()> {
        // SAFETY: the buffers are on loan, as in any call.
        self.issue(call.into(), |raw, work, stream| unsafe { raw.run(work, stream) })
    }

    /// As [`Self::run`], with `meanwhile` between the call's send, which waits for no peer, and its receive. It may make
    /// other calls of the communicator's.
    pub fn run_around<'a, R>(
        &mut self,
        call: impl Into<ExpertCall<'a, T>>,
        meanwhile: impl FnOnce() -> R,
    ) -> Result<R> {
        // SAFETY: as in `run`. After a panic or an error the buffer refuses all calls, so nothing receives later.
        self.issue(call.into(), |raw, work, stream| unsafe {
            raw.send(work, stream)?;
            let result = meanwhile();
            raw.receive(stream).map(|()| result)
        })
    }

    fn issue<R>(
        &mut self,
        call: ExpertCall<'_, T>,
        issue: impl FnOnce(&mut raw::ExpertBuffer, &ExpertWork, Option<raw::Stream>) -> Result<R>,
    ) -> Result<R> {
        let waits = call.stream.is_none();
        let (work, loans) = call.lend(self.raw.plan())?;
        let stream = stream_for(&self.comm, &loans)?;
        let result = issue(&mut self.raw, &work, stream)?;
        loans.stream.filter(|_| waits).map(|stream| complete(&self.comm, stream)).transpose()?;
        Ok(result)
    }
}
