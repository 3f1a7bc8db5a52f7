//! The allreduce that is fused with a residual add and an RMSNorm.

use oxccl_gpu::driver::Stream;
use oxccl_plan::{Call, Collective, DataType, MAX_COUNT, Norm};

use crate::Result;
use crate::communicator::Shared;
use crate::exec::Request;
use crate::exec::check::{Epilogue, Planned, Span, refusal};

/// One call with its buffers. `weight` has `hidden` elements, and the others `tokens` rows of as many.
///
/// Either output may be exactly `input` or `residual`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct RmsNorm {
    pub input: *const u8,
    pub residual: *const u8,
    pub weight: *const u8,
    pub output: *mut u8,
    pub new_residual: *mut u8,
    pub tokens: usize,
    pub hidden: usize,
    pub epsilon: f32,
    pub data_type: DataType,
}

impl RmsNorm {
    pub(super) fn check(&self, shared: &Shared, stream: Option<Stream>) -> Result<(Planned, Epilogue)> {
        let Self { tokens, hidden, epsilon, data_type, .. } = *self;
        let checker = shared.checker(stream)?;
        let call = Call::new(Collective::AllReduceRmsNorm, self.count()?, data_type);
        let rows =
            |name, start: *const u8| Ok((name, checker.buffer(&call, name, start.addr(), call.segment_bytes())?));
        let buffers: [Result<_>; 4] = [
            rows("output", self.output),
            rows("new residual", self.new_residual),
            rows("input", self.input),
            rows("residual", self.residual),
        ];
        let [output, new_residual, input, residual] = buffers;
        let (output, new_residual, input, residual) = (output?, new_residual?, input?, residual?);
        let row = Call { count: hidden * tokens.min(1), ..call };
        let weight = ("weight", checker.buffer(&row, "weight", self.weight.addr(), row.segment_bytes())?);

        let apart = [(output, new_residual), (output, weight), (new_residual, weight)];
        let apart_or_same = [(output, input), (output, residual), (new_residual, input), (new_residual, residual)];
        let shifted = apart_or_same.into_iter().filter(|((_, one), (_, other))| one.address != other.address);
        if let Some(((one, _), (other, _))) = apart.into_iter().chain(shifted).find(|(a, b)| overlap(a.1, b.1)) {
            let rule = "an output may only be exactly the input or the residual";
            return Err(refusal(&call, format_args!("the {one} overlaps the {other}, but {rule}")));
        }

        // The sum must not replace the residual before that is read.
        let sum = if self.output.cast_const() == self.residual { self.new_residual } else { self.output };
        let reduction = Request::new(Call { collective: Collective::AllReduce, ..call }, self.input, sum, stream);
        let [residual, weight, output, new_residual] = [residual, weight, output, new_residual].map(|it| it.1.address);
        let norm = Norm { sum: sum.addr(), residual, weight, output, new_residual, tokens, hidden, epsilon, data_type };
        Ok((Planned { call: norm.call(), ..checker.collective(&reduction)? }, Epilogue { norm, stream }))
    }

    /// The elements of all tokens, if the arguments other than buffers are valid.
    fn count(&self) -> Result<usize> {
        let Self { tokens, hidden, epsilon, data_type, .. } = *self;
        let flaw = match tokens.checked_mul(hidden) {
            _ if !matches!(data_type, DataType::F32 | DataType::F16 | DataType::Bf16) => {
                format!("the type is {data_type}, but must be f32, f16 or bf16")
            }
            _ if !(1..=Norm::MAX_HIDDEN).contains(&hidden) => {
                format!("the hidden size is {hidden}, but must be from 1 to {}", Norm::MAX_HIDDEN)
            }
            _ if !(0.0..f32::INFINITY).contains(&epsilon) => {
                format!("epsilon is {epsilon}, but must be finite and not negative")
            }
            Some(count @ ..=MAX_COUNT) => return Ok(count),
            _ => format!("{tokens} tokens of {hidden} are above the limit of {MAX_COUNT} elements"),
        };
        Err(refusal(&Call::new(Collective::AllReduceRmsNorm, 0, data_type), format_args!("{flaw}")))
    }
}

fn overlap(one: Span, other: Span) -> bool {
    one.address.max(other.address) < (one.address + one.bytes).min(other.address + other.bytes)
}

impl Epilogue {
    /// Both outputs, for a failed call to poison.
    pub fn outputs(&self) -> [(Span, Option<Stream>); 2] {
        let bytes = self.norm.tokens * self.norm.row_bytes();
        [self.norm.output, self.norm.new_residual].map(|address| (Span { address, bytes }, self.stream))
    }
}

/// Runs the norms on host memory, whose allreduces have succeeded.
///
/// # Safety
/// As for [`all_reduce_rms_norm`].
pub(super) unsafe fn finish(epilogues: &[Epilogue]) {
    for epilogue in epilogues.iter().filter(|epilogue| epilogue.stream.is_none()) {
        // SAFETY: the buffers are checked, and the caller vouches for them.
        unsafe { oxccl_cpu::normalize(&epilogue.norm) };
    }
}
