//! Checks calls, and hands them to the engines.

pub mod background;
pub mod check;
pub mod copy_engines;
pub mod cpu_arguments;
pub mod gin_collectives;
pub mod network;
pub mod on_cpu;
pub mod on_gpu;
pub mod plans;
pub mod recent_calls;
pub mod signals;

use oxccl_gpu::Scale;
use oxccl_gpu::driver::{Device, Stream, hip};
use oxccl_plan::{Call, Collective, DataType};

/// What the output of a failed call is filled with, as in the kernels.
pub fn nan_byte(gpu: &dyn Device, data_type: DataType) -> u8 {
    if matches!(data_type, DataType::F8E4M3 | DataType::F8E5M2) && hip::has_fnuz(gpu.info()) { 0x80 } else { 0xff }
}

/// One call with its buffers.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Its operator and root must be the defaults where the collective takes none.
    pub call: Call,
    /// NCCL's `sendbuff`.
    pub input: *const u8,
    /// NCCL's `recvbuff`.
    pub output: *mut u8,
    /// For [`oxccl_plan::Op::ScaledSum`].
    pub scale: Scale,
    /// The stream of a call on the GPU. Without one, the call is on host memory and is complete when it returns.
    pub stream: Option<Stream>,
}

impl Request {
    /// A request without a scalar.
    #[inline]
    pub fn new(call: Call, input: *const u8, output: *mut u8, stream: Option<Stream>) -> Self {
        Self { call, input, output, scale: Scale::Value(0), stream }
    }

    #[inline]
    /// Whether it is a send or a receive.
    pub fn is_transfer(&self) -> bool {
        matches!(self.call.collective, Collective::Send | Collective::Recv)
    }
}
