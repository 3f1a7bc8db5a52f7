//! The calls. Each works out its count from its buffers' lengths.

use std::ops::Range;

use oxccl_core::raw::{self, Call, Collective, Op, RmsNorm, Scale, Segments, refusal};

use crate::buffer::{Lent, Loans};
use crate::modes::{Issue, Work};
use crate::{Buffer, BufferMut, CallOptions, Communicator, Element, F8E4M3, OnStream, Reduction, Result, WithOptions};

/// The calls of a communicator, with NCCL's semantics. Buffers are borrowed for `'a`, which in a
/// [`group`](crate::group()) is the whole group.
///
/// In one call, the buffers are all in host memory or all on the GPU, and the same holds on every rank. Where a buffer
/// matters on the root alone, the other ranks may pass an empty one.
pub trait Collectives<'a>: Issue<'a> {
    /// Calls through this are issued in the same way, with `options`.
    ///
    /// ```
    /// use oxccl::{CallOptions, Collectives, Communicator, Op};
    ///
    /// let (comm, mut grads) = (Communicator::from_env()?, [1.0f32; 4]);
    /// let beside_compute = CallOptions::new().max_blocks(4);
    /// comm.with_options(beside_compute).all_reduce_in_place(&mut grads, Op::Sum)?;
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    fn with_options(&self, options: CallOptions) -> WithOptions<'_, Self> {
        WithOptions { issuer: self, options }
    }

    /// Every rank gets the reduction of all inputs.
    #[inline]
    fn all_reduce<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T> + 'a,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::AllReduce, input.lend(loans), output.lend_mut(loans))
                .reducing(op, loans)?
                .finish::<T>(self, 0)
        })
    }

    /// As [`Self::all_reduce`], with the result replacing the input.
    #[inline]
    fn all_reduce_in_place<T: Element>(
        &self,
        data: &'a mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T> + 'a,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::in_place(Collective::AllReduce, data, loans).reducing(op, loans)?.finish::<T>(self, 0)
        })
    }

    /// Sums all ranks' inputs, adds `residual` to give `new_residual`, and writes the RMSNorm of that to `output`.
    ///
    /// A token is a row as long as `weight`, of at most 32,768 `f32`, `f16` or `bf16`. Its bits depend on neither the
    /// number of tokens nor the device.
    fn all_reduce_rms_norm<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        residual: &'a (impl Buffer<T> + ?Sized),
        weight: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        new_residual: &'a mut (impl BufferMut<T> + ?Sized),
        epsilon: f32,
    ) -> Result<()> {
        self.issue(|loans| {
            let rows = [input.lend(loans), residual.lend(loans), output.lend_mut(loans), new_residual.lend_mut(loans)];
            rms_norm::<T>(rows, weight.lend(loans), epsilon).map(Work::RmsNorm)
        })
    }

    /// As [`Self::all_reduce_rms_norm`], with the output replacing `data` and the new residual replacing the old.
    ///
    /// ```
    /// use oxccl::{Collectives, Communicator};
    ///
    /// let comm = Communicator::from_env()?;
    /// let (mut hidden, mut residual) = ([1.0f32, -1.0], [3.0, -3.0]);
    /// comm.all_reduce_rms_norm_in_place(&mut hidden, &mut residual, &[0.5, 2.0], 0.0)?;
    /// assert_eq!((hidden, residual), ([0.5, -2.0], [4.0, -4.0]));
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    fn all_reduce_rms_norm_in_place<T: Element>(
        &self,
        data: &'a mut (impl BufferMut<T> + ?Sized),
        residual: &'a mut (impl BufferMut<T> + ?Sized),
        weight: &'a (impl Buffer<T> + ?Sized),
        epsilon: f32,
    ) -> Result<()> {
        self.issue(|loans| {
            let (data, residual) = (data.lend_mut(loans), residual.lend_mut(loans));
            rms_norm::<T>([data, residual, data, residual], weight.lend(loans), epsilon).map(Work::RmsNorm)
        })
    }

    /// As [`Self::all_reduce_rms_norm_in_place`] for `f16` or `bf16`, and the output also goes to `fp8`, with a scale for
    /// each 128 channels. The scales have a row for each token. With `by_column` they are column-major, and their
    /// columns may be longer than there are tokens.
    fn all_reduce_rms_norm_to_fp8<T: Element>(
        &self,
        data: &'a mut (impl BufferMut<T> + ?Sized),
        residual: &'a mut (impl BufferMut<T> + ?Sized),
        weight: &'a (impl Buffer<T> + ?Sized),
        epsilon: f32,
        (fp8, scales): (&'a mut (impl BufferMut<F8E4M3> + ?Sized), &'a mut (impl BufferMut<f32> + ?Sized)),
        by_column: bool,
    ) -> Result<()> {
        self.issue(|loans| {
            let (data, residual) = (data.lend_mut(loans), residual.lend_mut(loans));
            let outputs = [fp8.lend_mut(loans), scales.lend_mut(loans)].map(|lent| (lent.start.addr(), lent.len));
            let norm = rms_norm::<T>([data, residual, data, residual], weight.lend(loans), epsilon)?;
            norm.with_fp8(outputs, by_column).map(Work::RmsNorm)
        })
    }

    /// The root gets the reduction of all inputs.
    fn reduce<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T> + 'a,
        root: usize,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::Reduce, input.lend(loans), output.lend_mut(loans))
                .reducing(op, loans)?
                .finish::<T>(self, root)
        })
    }

    /// As [`Self::reduce`], with the result replacing the root's input.
    fn reduce_in_place<T: Element>(
        &self,
        data: &'a mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T> + 'a,
        root: usize,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::in_place(Collective::Reduce, data, loans).reducing(op, loans)?.finish::<T>(self, root)
        })
    }

    /// Every rank gets the root's input.
    fn broadcast<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::Broadcast, input.lend(loans), output.lend_mut(loans)).finish::<T>(self, root)
        })
    }

    /// Every rank's data becomes the root's.
    fn broadcast_in_place<T: Element>(&self, data: &'a mut (impl BufferMut<T> + ?Sized), root: usize) -> Result<()> {
        self.issue(|loans| Draft::in_place(Collective::Broadcast, data, loans).finish::<T>(self, root))
    }

    /// Every rank gets all inputs, side by side in rank order.
    fn all_gather<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::AllGather, input.lend(loans), output.lend_mut(loans)).finish::<T>(self, 0)
        })
    }

    /// As [`Self::all_gather`], with each rank's input already in its own part of `data`.
    fn all_gather_in_place<T: Element>(&self, data: &'a mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        self.issue(|loans| {
            let data = data.lend_mut(loans);
            Draft::new(Collective::AllGather, own_part::<T>(self, data), data).finish::<T>(self, 0)
        })
    }

    /// Rank `r` gets the reduction of part `r` of all inputs.
    fn reduce_scatter<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T> + 'a,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::ReduceScatter, input.lend(loans), output.lend_mut(loans))
                .reducing(op, loans)?
                .finish::<T>(self, 0)
        })
    }

    /// As [`Self::reduce_scatter`], with the result replacing the rank's own part of `data`.
    fn reduce_scatter_in_place<T: Element>(
        &self,
        data: &'a mut (impl BufferMut<T> + ?Sized),
        op: impl Reduction<T> + 'a,
    ) -> Result<()> {
        self.issue(|loans| {
            let data = data.lend_mut(loans);
            Draft::new(Collective::ReduceScatter, data, own_part::<T>(self, data))
                .reducing(op, loans)?
                .finish::<T>(self, 0)
        })
    }

    /// Rank `r` gets part `r` of all inputs, side by side in rank order.
    fn all_to_all<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::AllToAll, input.lend(loans), output.lend_mut(loans)).finish::<T>(self, 0)
        })
    }

    /// Sends `input[sent[r]]` to each rank `r`, and receives what that rank sends in `output[received[r]]`.
    fn all_to_all_v<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        sent: &[Range<usize>],
        output: &'a mut (impl BufferMut<T> + ?Sized),
        received: &[Range<usize>],
    ) -> Result<()> {
        let call = Call::new(Collective::AllToAllV, 0, T::DATA_TYPE);
        let lists = [sent, received]
            .map(|ranges| ranges.iter().map(|range| (range.len(), range.start)).unzip::<_, _, Vec<_>, Vec<_>>());
        self.issue(|loans| {
            let sides = [("input", input.lend(loans), sent), ("output", output.lend_mut(loans), received)];
            for (name, buffer, ranges) in sides {
                if let Some(range) = ranges.iter().find(|range| range.start > range.end || range.end > buffer.len) {
                    return Err(refusal(
                        &call,
                        format_args!("{range:?} is not within the {name}, of {} elements", buffer.len),
                    ));
                }
            }
            let segments =
                |side: usize| Segments { start: sides[side].1.start, counts: &lists[side].0, offsets: &lists[side].1 };
            Ok(Work::AllToAllV(T::DATA_TYPE, [segments(0), segments(1)]))
        })
    }

    /// The root gets all inputs, side by side in rank order.
    fn gather<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::Gather, input.lend(loans), output.lend_mut(loans)).finish::<T>(self, root)
        })
    }

    /// Rank `r` gets part `r` of the root's input.
    fn scatter<T: Element>(
        &self,
        input: &'a (impl Buffer<T> + ?Sized),
        output: &'a mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.issue(|loans| {
            Draft::new(Collective::Scatter, input.lend(loans), output.lend_mut(loans)).finish::<T>(self, root)
        })
    }

    /// No rank goes on until all have come: the thread, or with [`on`](crate::Communicator::on) the stream.
    fn barrier(&self) -> Result<()> {
        self.issue(|_| Draft::new(Collective::Barrier, Lent::NONE, Lent::NONE).finish::<u8>(self, 0))
    }

    /// Sends to `peer`, which receives as many bytes. It may wait for that, so an exchange needs a
    /// [`group`](crate::group()).
    fn send<T: Element>(&self, input: &'a (impl Buffer<T> + ?Sized), peer: usize) -> Result<()> {
        self.issue(|loans| Ok(transfer::<T>(Collective::Send, input.lend(loans), peer)))
    }

    /// Receives the next message that `peer` sends.
    fn recv<T: Element>(&self, output: &'a mut (impl BufferMut<T> + ?Sized), peer: usize) -> Result<()> {
        self.issue(|loans| Ok(transfer::<T>(Collective::Recv, output.lend_mut(loans), peer)))
    }
}

impl<'a> Collectives<'a> for Communicator {}
impl<'a, 's: 'a> Collectives<'a> for OnStream<'s> {}
impl<'a, C: Issue<'a> + ?Sized> Collectives<'a> for WithOptions<'_, C> {}

fn transfer<T: Element>(collective: Collective, buffer: Lent, peer: usize) -> Work<'static> {
    Work::Call(
        Call { root: peer, ..Call::new(collective, buffer.len, T::DATA_TYPE) },
        [buffer.start; 2],
        Scale::Value(0),
    )
}

fn rms_norm<T: Element>(rows: [Lent; 4], weight: Lent, epsilon: f32) -> Result<RmsNorm> {
    let (hidden, data_type) = (weight.len, T::DATA_TYPE);
    let tokens = rows[0].len / hidden.max(1);
    let mut named = ["input", "residual", "output", "new residual"].into_iter().zip(rows);
    // An empty weight is refused with the other arguments.
    if let Some((name, buffer)) = named.find(|(_, buffer)| hidden > 0 && buffer.len != tokens * hidden) {
        let flaw = format_args!("the {name} has {} elements, not {tokens} rows of the weight's {hidden}", buffer.len);
        return Err(refusal(&Call::new(Collective::AllReduceRmsNorm, 0, data_type), flaw));
    }
    let ([input, residual, output, new_residual], weight) = (rows.map(|buffer| buffer.start), weight.start);
    Ok(RmsNorm { input, residual, weight, output, new_residual, tokens, hidden, epsilon, data_type, fp8: None })
}

fn own_part<'a, T>(issuer: &(impl Issue<'a> + ?Sized), data: Lent) -> Lent {
    let len = data.len / issuer.communicator().size();
    Lent { len, ..data.skip::<T>(issuer.communicator().rank() * len) }
}

/// A collective whose buffers' lengths are yet to be checked.
struct Draft {
    collective: Collective,
    input: Lent,
    output: Lent,
    reduction: (Op, Scale),
}

impl Draft {
    #[inline]
    fn new(collective: Collective, input: Lent, output: Lent) -> Self {
        Self { collective, input, output, reduction: (Op::Sum, Scale::Value(0)) }
    }

    #[inline]
    fn in_place<'a, T>(
        collective: Collective,
        data: &'a mut (impl BufferMut<T> + ?Sized),
        loans: &mut Loans<'a>,
    ) -> Self {
        let data = data.lend_mut(loans);
        Self::new(collective, data, data)
    }

    #[inline]
    fn reducing<'a, T>(self, op: impl Reduction<T> + 'a, loans: &mut Loans<'a>) -> Result<Self> {
        Ok(Self { reduction: op.parts(loans)?, ..self })
    }

    #[inline]
    fn finish<'a, T: Element>(self, issuer: &(impl Issue<'a> + ?Sized), root: usize) -> Result<Work<'static>> {
        let (rank, ranks) = (issuer.communicator().rank(), issuer.communicator().size());
        let (op, scale) = self.reduction;
        let mut call = Call { op, root, ..Call::new(self.collective, 0, T::DATA_TYPE) };
        // A root that does not exist is refused with the other arguments.
        if root < ranks {
            let [read, written] = raw::Shape::of(self.collective).segments(rank, root, ranks);
            let sides = [("input", self.input, read), ("output", self.output, written)];
            let used = || sides.into_iter().filter(|side| side.2 > 0);
            call.count = used().min_by_key(|side| side.2).map_or(0, |(_, buffer, segments)| buffer.len / segments);
            if let Some((name, buffer, segments)) = used().find(|side| side.1.len != call.count * side.2) {
                let flaw = format_args!("the {name} has {} elements, not {segments} x {}", buffer.len, call.count);
                return Err(refusal(&call, flaw));
            }
        }
        Ok(Work::Call(call, [self.input.start, self.output.start], scale))
    }
}
