//! One call whose arrays have been checked against one another, and its running.

use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Op, Request, RmsNorm, Segments, Stream};
use oxccl_core::{Communicator, Result};
use pyo3::prelude::*;

use crate::array::{Array, Borrower};
use crate::error::raise;

/// A call that is ready to run, for as long as its arrays are borrowed.
pub enum Work {
    Plain(Request),
    AllToAllV(DataType, Box<[Side; 2]>, Option<Stream>),
    RmsNorm(RmsNorm, Option<Stream>),
}

// SAFETY: its pointers are to memory that belongs to no thread.
unsafe impl Send for Work {}
// SAFETY: as above.
unsafe impl Sync for Work {}

/// One side of an all-to-all-v, in elements of the carrier type.
pub struct Side {
    address: usize,
    counts: Vec<usize>,
    offsets: Vec<usize>,
}

/// An array, and how many of the call's segments it holds. None on a rank that does not use it.
pub type Operand<'a, 'py> = Option<(Array<'a, 'py>, usize)>;

impl Work {
    /// A collective, send or receive, whose count follows from its arrays. `op` is given if it reduces.
    #[inline]
    pub fn plain(
        (borrower, comm): (&Borrower<'_, '_>, &Communicator),
        collective: Collective,
        [input, output]: [Operand<'_, '_>; 2],
        op: Option<&str>,
        root: usize,
    ) -> PyResult<Self> {
        let mut call = Call { root, ..Call::new(collective, 0, DataType::U8) };
        if let Some((array, segments)) = [input, output].into_iter().flatten().min_by_key(|operand| operand.1) {
            let elements = array.elements() / segments;
            for (array, segments) in [input, output].into_iter().flatten() {
                if array.elements() != segments * elements {
                    let (name, len) = (array.name, array.elements());
                    return Err(
                        borrower.refuse(format_args!("`{name}` has {len} elements, not {segments} x {elements}"))
                    );
                }
            }
            call.data_type = array.element.carrier();
            call.count = array.bytes / segments / call.data_type.size();
            call.op = op.map_or(Ok(Op::Sum), |op| reduction(borrower, comm, &array, op))?;
        }
        if let (Some(input), Some(output)) = (input, output) {
            let own_part = |(array, segments): (Array<'_, '_>, usize)| match segments {
                1 => array.address,
                _ => array.address + comm.rank() * call.segment_bytes(),
            };
            if own_part(input) != own_part(output) || input.1.min(output.1) > 1 {
                keep_apart(borrower, &input.0, &output.0)?;
            }
        }
        let start = |operand: Operand<'_, '_>| operand.map_or(0, |(array, _)| array.address) as *mut u8;
        Ok(Self::Plain(Request::new(call, start(input), start(output), borrower.stream)))
    }

    /// Each array is cut into consecutive parts with these many elements.
    pub fn all_to_all_v(borrower: &Borrower<'_, '_>, sides: [(Array<'_, '_>, &[usize]); 2]) -> PyResult<Self> {
        keep_apart(borrower, &sides[0].0, &sides[1].0)?;
        let data_type = sides[0].0.element.carrier();
        let [sent, received] = sides.map(|(array, counts)| {
            let (name, len) = (array.name, array.elements());
            if counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count)) != Some(len) {
                return Err(borrower.refuse(format_args!("`{name}` has {len} elements, not the sum of {counts:?}")));
            }
            let counts: Vec<_> = counts.iter().map(|count| count * array.item_bytes / data_type.size()).collect();
            let offsets = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
            Ok(Side { address: array.address, counts, offsets })
        });
        Ok(Self::AllToAllV(data_type, Box::new([sent?, received?]), borrower.stream))
    }

    /// The rows are as long as `weight`.
    pub fn rms_norm(
        borrower: &Borrower<'_, '_>,
        [input, residual, output]: [Array<'_, '_>; 3],
        weight: Array<'_, '_>,
        epsilon: f32,
        fp8: Option<([Array<'_, '_>; 2], bool)>,
    ) -> PyResult<Self> {
        let (hidden, tokens) = (weight.elements(), input.elements() / weight.elements().max(1));
        if let Some(array) = [input, residual, output].iter().find(|array| array.elements() != tokens * hidden) {
            let (name, len) = (array.name, array.elements());
            return Err(borrower.refuse(format_args!("`{name}` has {len} elements, not {tokens} rows of {hidden}")));
        }
        let unfit = || borrower.refuse(format_args!("the type is {}, but must be a float", input.type_name()));
        let data_type = input.element.real().ok_or_else(unfit)?;
        let [input, residual, weight, output] = [input, residual, weight, output].map(|it| it.address as *mut u8);
        let new_residual = residual;
        let norm =
            RmsNorm { input, residual, weight, output, new_residual, tokens, hidden, epsilon, data_type, fp8: None };
        let with_fp8 = |(arrays, by_column): ([Array<'_, '_>; 2], bool)| {
            norm.with_fp8(arrays.map(|array| (array.address, array.elements())), by_column).map_err(raise)
        };
        let norm = fp8.map_or(Ok(norm), with_fp8)?;
        Ok(Self::RmsNorm(norm, borrower.stream))
    }

    /// Has the communicator check the call, and adds it to a group.
    pub fn push(&self, comm: &Communicator, batch: &mut Batch) -> Result<()> {
        match self {
            Self::Plain(request) => batch.push(comm, request),
            Self::RmsNorm(norm, stream) => batch.push_rms_norm(comm, norm, *stream),
            Self::AllToAllV(data_type, sides, stream) => {
                let sides = sides.each_ref().map(|Side { address, counts, offsets }| Segments {
                    start: *address as *mut u8,
                    counts,
                    offsets,
                });
                batch.push_all_to_all_v(comm, *data_type, sides, *stream)
            }
        }
    }

    /// # Safety
    /// Its arrays must still be borrowed.
    #[inline]
    pub unsafe fn run(&self, comm: &Communicator) -> Result<()> {
        // SAFETY: the arrays are as long as the call needs. On a GPU, their libraries free in the stream's order.
        unsafe {
            match self {
                Self::Plain(request) => raw::submit(comm, request),
                _ => Batch::with_spare(|batch| self.push(comm, batch)),
            }
        }
    }
}

#[inline]
fn reduction(borrower: &Borrower<'_, '_>, comm: &Communicator, array: &Array<'_, '_>, name: &str) -> PyResult<Op> {
    let op = Op::ALL.iter().find(|&&op| op != Op::ScaledSum && op.name() == name);
    let op = op.ok_or_else(|| borrower.refuse(format_args!("`op` is {name:?}, not sum, prod, max, min or avg")))?;
    let wants_fnuz =
        || borrower.stream.and(raw::gpu_of(comm)).is_some_and(|gpu| raw::driver::hip::has_fnuz(gpu.info()));
    if array.element.is_fnuz().is_some_and(|is_fnuz| is_fnuz != wants_fnuz()) {
        let rule = "a gfx942 GPU reduces only the fnuz kinds of float8, and every other device only the others";
        return Err(borrower.refuse(format_args!("`{}` holds {}, but {rule}", array.name, array.type_name())));
    }
    array.element.reduction(*op).ok_or_else(|| {
        borrower.refuse(format_args!("`{}` holds {}, of which there is no {name}", array.name, array.type_name()))
    })
}

fn keep_apart(borrower: &Borrower<'_, '_>, input: &Array<'_, '_>, output: &Array<'_, '_>) -> PyResult<()> {
    if input.overlaps(output) {
        return Err(borrower.refuse(format_args!("`{}` overlaps `{}`, and not in place", input.name, output.name)));
    }
    Ok(())
}
