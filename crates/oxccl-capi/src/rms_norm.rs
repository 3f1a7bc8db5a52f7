//! The fused allreduce, residual add and RMSNorm.

use std::ffi::c_int;

use oxccl_core::raw::{DataType, Fp8Output, RmsNorm};

use crate::boundary::guarded;
use crate::collectives::{batched, stream_of};
use crate::error::{Code, Result};
use crate::handle::Handle;
use crate::operator;

#[unsafe(no_mangle)]
extern "C" fn oxcclAllReduceRmsNorm(
    input: *const u8,
    residual: *const u8,
    weight: *const u8,
    output: *mut u8,
    new_residual: *mut u8,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    kind: c_int,
    comm: Handle,
    stream: usize,
) -> Code {
    guarded("oxcclAllReduceRmsNorm", || {
        submit(comm, kind, stream, |data_type| RmsNorm {
            input,
            residual,
            weight,
            output,
            new_residual,
            tokens,
            hidden,
            epsilon,
            data_type,
            fp8: None,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclAllReduceRmsNormFp8(
    input: *const u8,
    residual: *const u8,
    weight: *const u8,
    output: *mut u8,
    new_residual: *mut u8,
    values: usize,
    scales: usize,
    column_len: usize,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    kind: c_int,
    comm: Handle,
    stream: usize,
) -> Code {
    let fp8 = Some(Fp8Output { values, scales, column_len });
    guarded("oxcclAllReduceRmsNormFp8", || {
        submit(comm, kind, stream, |data_type| RmsNorm {
            input,
            residual,
            weight,
            output,
            new_residual,
            tokens,
            hidden,
            epsilon,
            data_type,
            fp8,
        })
    })
}

fn submit(comm: Handle, kind: c_int, stream: usize, request: impl FnOnce(DataType) -> RmsNorm) -> Result<()> {
    batched(comm, |_, core, batch| {
        Ok(batch.push_rms_norm(core, &request(operator::data_type(kind)?), stream_of(core, stream))?)
    })
}
