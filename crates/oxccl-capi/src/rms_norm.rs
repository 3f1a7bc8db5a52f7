//! The fused allreduce, residual add and RMSNorm.

use std::ffi::c_int;

use oxccl_core::raw::RmsNorm;

use crate::boundary::guarded;
use crate::collectives::{batched, stream_of};
use crate::error::Code;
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
        batched(comm, |_, core, batch| {
            let data_type = operator::data_type(kind)?;
            let request = RmsNorm { input, residual, weight, output, new_residual, tokens, hidden, epsilon, data_type };
            Ok(batch.push_rms_norm(core, &request, stream_of(core, stream))?)
        })
    })
}
