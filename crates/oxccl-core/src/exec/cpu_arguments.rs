//! A checked call's arguments, in the form that the CPU's engine takes.

use oxccl_cpu::{Buffer, Collective};
use oxccl_gpu::Scale;
use oxccl_plan::{Call, DataType, Fingerprint, Plan};

use crate::exec::check::{Planned, Span};
use crate::memory::windows::Windows;

#[inline(always)]
pub fn host_buffer(span: Span, windows: &Windows, is_shareable: bool) -> Buffer {
    let window = if is_shareable && span.bytes > 0 { windows.locate(span.address, span.bytes, false) } else { None };
    Buffer { address: span.address as *mut u8, window }
}

#[inline(always)]
pub fn without_buffers(call: Call, fingerprint: Fingerprint, plan: Plan) -> Collective {
    let none = Buffer { address: std::ptr::null_mut(), window: None };
    Collective { call, fingerprint, plan, input: none, output: none, scale: 0 }
}

/// # Safety
/// A scalar that is given by address must be readable.
pub unsafe fn collective(work: &Planned, plan: Plan, windows: &Windows) -> Collective {
    let [input, output] = [work.input, work.output].map(|span| host_buffer(span, windows, plan.zero_copy));
    // SAFETY: the caller's promise is the same.
    let scale = unsafe { scale_bits(work.scale, work.call.data_type) };
    Collective { input, output, scale, ..without_buffers(work.call, work.call.fingerprint(), plan) }
}

/// # Safety
/// A scalar that is given by address must be readable.
#[inline(always)]
pub unsafe fn scale_bits(scale: Scale, data_type: DataType) -> u64 {
    match scale {
        Scale::Value(bits) => bits,
        Scale::At(address) => {
            let mut bytes = [0; 8];
            // SAFETY: the caller vouches for one element.
            unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, data_type.size()) };
            u64::from_le_bytes(bytes)
        }
    }
}
