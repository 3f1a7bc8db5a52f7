//! The allreduce that is fused with a residual add and an RMSNorm.

use oxccl_gpu::driver::Stream;
use oxccl_plan::experts::SCALE_GROUP;
use oxccl_plan::{Call, Collective, DataType, Fp8Output, MAX_COUNT, Norm};

use crate::Result;
use crate::communicator::Shared;
use crate::exec::Request;
use crate::exec::check::{Checker, Epilogue, Planned, Span, refusal};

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
    pub fp8: Option<Fp8Output>,
}

impl RmsNorm {
    /// Adds an FP8 output, from the address and the length of its values and of its scales.
    pub fn with_fp8(self, [(values, len), (scales, scales_len)]: [(usize, usize); 2], by_column: bool) -> Result<Self> {
        let (Self { tokens, hidden, .. }, groups) = (self, self.hidden.div_ceil(SCALE_GROUP));
        let rows = if by_column { tokens.max(scales_len / groups.max(1)) } else { tokens };
        if (len, scales_len) != (tokens * hidden, rows * groups) {
            let flaw = format_args!("{len} FP8 elements and {scales_len} scales are not for {tokens} rows of {hidden}");
            return Err(refusal(&Call::new(Collective::AllReduceRmsNorm, 0, self.data_type), flaw));
        }
        Ok(Self { fp8: Some(Fp8Output { values, scales, column_len: if by_column { rows } else { 0 } }), ..self })
    }

    pub(super) fn check(&self, shared: &Shared, stream: Option<Stream>) -> Result<(Planned, Epilogue)> {
        let Self { tokens, hidden, epsilon, data_type, fp8, .. } = *self;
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
        if let Some(((one, _), (other, _))) = apart.into_iter().chain(shifted).find(|(a, b)| a.1.overlaps(b.1)) {
            let rule = "an output may only be exactly the input or the residual";
            return Err(refusal(&call, format_args!("the {one} overlaps the {other}, but {rule}")));
        }

        // The sum must not replace the residual before that is read.
        let sum = if self.output.cast_const() == self.residual { self.new_residual } else { self.output };
        let reduction = Request::new(Call { collective: Collective::AllReduce, ..call }, self.input, sum, stream);
        let others = [input, residual, weight, output, new_residual];
        let [residual, weight, output, new_residual] = [residual, weight, output, new_residual].map(|it| it.1.address);
        let norm =
            Norm { sum: sum.addr(), residual, weight, output, new_residual, tokens, hidden, epsilon, data_type, fp8 };
        check_fp8(&checker, &norm, others)?;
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

/// `others` are the call's other buffers.
fn check_fp8(checker: &Checker<'_>, norm: &Norm, others: [(&str, Span); 5]) -> Result<()> {
    let Some(Fp8Output { values, scales, column_len }) = norm.fp8 else { return Ok(()) };
    let (call, Norm { tokens, hidden, data_type, .. }) = (norm.call(), *norm);
    if data_type.size() != 2 || !hidden.is_multiple_of(SCALE_GROUP) {
        let rule = "FP8 output needs f16 or bf16, in rows that are a multiple of";
        return Err(refusal(&call, format_args!("{rule} {SCALE_GROUP}, and not {hidden} x {data_type}")));
    }
    if column_len != 0 && !(tokens..=u32::MAX as usize).contains(&column_len) {
        return Err(refusal(&call, format_args!("a column of {column_len} scales is not for {tokens} tokens")));
    }
    let span = |name, address, count, data_type| {
        let call = Call { count, data_type, ..call };
        Ok((name, checker.buffer(&call, name, address, call.segment_bytes())?))
    };
    let own: [Result<_>; 2] = [
        span("FP8 output", values, tokens * hidden, DataType::F8E4M3),
        span("scales", scales, norm.scales(), DataType::F32),
    ];
    let [values, scales] = own;
    let (values, scales) = (values?, scales?);
    let mut pairs = others.into_iter().flat_map(|other| [(values, other), (scales, other)]).chain([(values, scales)]);
    if let Some(((one, _), (other, _))) = pairs.find(|(a, b)| a.1.overlaps(b.1)) {
        return Err(refusal(&call, format_args!("the {one} must not overlap the {other}")));
    }
    match others.iter().chain([&values]).find(|(_, span)| checker.gpu.is_some() && !span.address.is_multiple_of(16)) {
        Some((name, _)) => Err(refusal(&call, format_args!("with FP8 output, the {name} must be aligned to 16 bytes"))),
        None => Ok(()),
    }
}

impl Epilogue {
    /// The outputs, for a failed call to poison.
    pub fn outputs(&self) -> impl Iterator<Item = (Span, DataType, Option<Stream>)> + use<> {
        let (Norm { output, new_residual, tokens, hidden, data_type, fp8, .. }, stream) = (self.norm, self.stream);
        let outputs = [(output, data_type), (new_residual, data_type)].into_iter();
        let outputs = outputs.chain(fp8.map(|fp8| (fp8.values, DataType::F8E4M3)));
        outputs.map(move |(address, kind)| (Span { address, bytes: tokens * hidden * kind.size() }, kind, stream))
    }
}

/// Runs the norms on host memory, whose allreduces have succeeded.
///
/// # Safety
/// As for [`submit`](crate::raw::submit).
pub(super) unsafe fn finish(epilogues: &[Epilogue]) {
    for epilogue in epilogues.iter().filter(|epilogue| epilogue.stream.is_none()) {
        // SAFETY: the buffers are checked, and the caller vouches for them.
        unsafe { oxccl_cpu::normalize(&epilogue.norm) };
    }
}
