//! The one check of a dispatch's or a combine's arguments.

use oxccl_gpu::driver::Stream;
use oxccl_plan::experts::{Combine, Dispatch, ExpertPlan, SCALE_GROUP};
use oxccl_plan::{Call, DataType, ExpertCall, ExpertLayout, TokenFormat};

use crate::communicator::Shared;
use crate::exec::nan_byte;
use crate::memory::Span;
use crate::{Error, Result};

/// A dispatch or a combine.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum ExpertWork {
    Dispatch(Dispatch),
    Combine(Combine),
}

/// One buffer of a call, as long as the call needs it to be.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Operand {
    pub name: &'static str,
    pub address: usize,
    pub len: usize,
    pub data_type: DataType,
    is_written: bool,
    is_optional: bool,
}

impl Operand {
    pub(super) fn span(&self) -> Span {
        Span { address: self.address, bytes: self.len * self.data_type.size() }
    }
}

/// A GPU moves rows in pieces of this size.
const ROW_ALIGNMENT: usize = 16;

impl ExpertWork {
    /// What the ranks compare.
    pub fn call(&self, plan: &ExpertPlan) -> ExpertCall {
        let (combines, layout, is_fp8) = match self {
            Self::Dispatch(call) => (false, call.layout, call.format != TokenFormat::Plain),
            Self::Combine(call) => (true, call.layout, false),
        };
        ExpertCall { combines, layout, is_fp8, buffer: plan.buffer }
    }

    pub(super) fn refusal(&self, plan: &ExpertPlan, flaw: impl std::fmt::Display) -> Error {
        Error::argument(format!("{}: {flaw}", self.call(plan).name()))
    }

    /// The buffers that the call uses, of which the first two are its output and its input.
    pub fn operands(&self, plan: &ExpertPlan) -> Result<Vec<Operand>> {
        let mut operands = self.all_operands(plan)?;
        operands.retain(|operand| !operand.is_optional || operand.address != 0);
        Ok(operands)
    }

    fn all_operands(&self, plan: &ExpertPlan) -> Result<Vec<Operand>> {
        let (Self::Dispatch(Dispatch { tokens, layout, room, route, .. })
        | Self::Combine(Combine { tokens, layout, room, route, .. })) = *self;
        let (shape, rows) = (&plan.shape, room.saturating_mul(plan.matrices(layout)));
        if tokens > shape.max_tokens {
            let flaw = format_args!("there are {tokens} tokens, but the buffer is for at most {}", shape.max_tokens);
            return Err(self.refusal(plan, flaw));
        }
        if rows > i32::MAX as usize {
            return Err(self.refusal(plan, format_args!("{room} rows for each matrix are 2^31 or more in all")));
        }
        let read = |name, address, len, data_type| Operand {
            name,
            address,
            len,
            data_type,
            is_written: false,
            is_optional: false,
        };
        let written =
            |name, address, len, data_type| Operand { is_written: true, ..read(name, address, len, data_type) };
        let optional = |operand: Operand| Some(Operand { is_optional: true, ..operand });
        let (entries, groups, route_len) = (tokens * shape.top_k, shape.hidden / SCALE_GROUP, plan.route(layout).len);
        let is_expert_major = layout == ExpertLayout::ExpertMajor;
        let operands = match *self {
            Self::Dispatch(call) if is_expert_major && call.output_ids | call.output_weights != 0 => {
                return Err(self.refusal(plan, "the expert-major layout has no output of ids or weights"));
            }
            Self::Combine(call) if !is_expert_major && call.weights != 0 => {
                let flaw = "a row of this layout is for several experts, so their rank must apply the weights";
                return Err(self.refusal(plan, flaw));
            }
            Self::Dispatch(call) => {
                let kind = |is_fp8| if is_fp8 { DataType::F8E4M3 } else { plan.data_type };
                let (takes_fp8, gives_fp8) = (call.format == TokenFormat::Fp8, call.format != TokenFormat::Plain);
                vec![
                    Some(written("output", call.output, rows * shape.hidden, kind(gives_fp8))),
                    Some(read("input", call.input, tokens * shape.hidden, kind(takes_fp8))),
                    takes_fp8.then(|| read("scales", call.scales, tokens * groups, DataType::F32)),
                    Some(read("ids", call.ids, entries, DataType::I64)),
                    Some(Operand {
                        is_optional: call.output_weights == 0,
                        ..read("weights", call.weights, entries, DataType::F32)
                    }),
                    gives_fp8.then(|| written("output_scales", call.output_scales, rows * groups, DataType::F32)),
                    optional(written("output_ids", call.output_ids, rows * shape.top_k, DataType::I64)),
                    optional(written("output_weights", call.output_weights, rows * shape.top_k, DataType::F32)),
                    optional(written("sources", call.sources, rows, DataType::I32)),
                    Some(written("counts", call.counts, plan.counts(layout), DataType::I32)),
                    Some(written("route", route, route_len, DataType::I32)),
                ]
            }
            Self::Combine(call) => vec![
                Some(written("output", call.output, tokens * shape.hidden, plan.data_type)),
                Some(read("input", call.input, rows * shape.hidden, plan.data_type)),
                optional(read("weights", call.weights, entries, DataType::F32)),
                Some(read("route", route, route_len, DataType::I32)),
            ],
        };
        Ok(operands.into_iter().flatten().collect())
    }

    /// For callers that know their buffers' lengths, from which the numbers of tokens and of rows follow. `given` has
    /// the name, the address and the length of each. Without a format, the call is a combine.
    pub fn of_buffers(
        plan: &ExpertPlan,
        (layout, format, scales_by_column): (ExpertLayout, Option<TokenFormat>, bool),
        given: &[(&str, usize, usize)],
    ) -> Result<Self> {
        let find = |name| given.iter().find(|it| it.0 == name && it.2 > 0).map_or((0, 0), |it| (it.1, it.2));
        let (at, rows) = (|name| find(name).0, |name| find(name).1 / plan.shape.hidden);
        let (input, weights, output, route) = (at("input"), at("weights"), at("output"), at("route"));
        let work = match format {
            Some(format) => Self::Dispatch(Dispatch {
                tokens: rows("input"),
                format,
                input,
                scales: at("scales"),
                ids: at("ids"),
                weights,
                layout,
                room: rows("output") / plan.matrices(layout),
                output,
                output_scales: at("output_scales"),
                scales_by_column,
                output_ids: at("output_ids"),
                output_weights: at("output_weights"),
                sources: at("sources"),
                counts: at("counts"),
                route,
            }),
            None => {
                let (tokens, room) = (rows("output"), rows("input") / plan.matrices(layout));
                Self::Combine(Combine { tokens, layout, room, route, input, weights, output })
            }
        };
        let is_meant = |operand: &&Operand| !operand.is_optional || given.iter().any(|it| it.0 == operand.name);
        match work.all_operands(plan)?.iter().filter(is_meant).find(|it| find(it.name).1 != it.len) {
            Some(Operand { name, len, .. }) => {
                Err(work.refusal(plan, format_args!("{name} has {} elements, not {len}", find(name).1)))
            }
            None => Ok(work),
        }
    }

    /// A stream runs on past a call that a failed communicator refuses, so this leaves what a failed kernel would.
    ///
    /// # Safety
    /// The call must be checked, and its buffers and its stream valid.
    pub(super) unsafe fn poison(&self, shared: &Shared, plan: &ExpertPlan, stream: Option<Stream>) {
        let (Some((gpu, _)), Some(stream), Err(_)) = (&shared.gpu, stream, shared.health.check()) else { return };
        for operand in self.operands(plan).into_iter().flatten().filter(|operand| operand.len > 0) {
            let byte = match operand.name {
                "output" | "output_ids" => nan_byte(&**gpu, operand.data_type),
                "counts" => 0,
                _ => continue,
            };
            // SAFETY: the caller vouches for both. The error to report is the call's own.
            let _ = unsafe { gpu.fill(operand.address as u64, byte, operand.span().bytes, stream) };
        }
    }

    pub(super) fn check(&self, shared: &Shared, plan: &ExpertPlan, stream: Option<Stream>) -> Result<()> {
        let (checker, operands) = (shared.checker(stream)?, self.operands(plan)?);
        for (index, operand) in operands.iter().enumerate() {
            let Operand { name, address, len, data_type, .. } = *operand;
            let call = Call { count: len, data_type, ..Call::of_experts(self.call(plan)) };
            let span = checker.buffer(&call, name, address, operand.span().bytes)?;
            if index < 2 && stream.is_some() && !span.address.is_multiple_of(ROW_ALIGNMENT) {
                let flaw = format_args!("{name} ({address:#x}) must start on a multiple of {ROW_ALIGNMENT} bytes");
                return Err(self.refusal(plan, flaw));
            }
            let clashes = |other: &&Operand| (other.is_written || operand.is_written) && other.span().overlaps(span);
            if let Some(other) = operands[..index].iter().find(clashes) {
                return Err(self.refusal(plan, format_args!("{} overlaps {name}", other.name)));
            }
        }
        Ok(())
    }
}
