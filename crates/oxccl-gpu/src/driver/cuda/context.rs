//! The thread state that a call needs, set for the length of a guard.

use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUlimit, CUstreamCaptureMode};

use super::abi::{Functions, call, check, fetch, status};
use crate::driver::Result;

/// A context that lasts for the life of the process.
pub(super) struct Context(usize);

impl Context {
    /// The device's primary one.
    pub fn retain(device: CUdevice) -> Result<Self> {
        // The driver may refuse this while no context is current.
        let _relaxed = Relaxed::new().ok();
        // SAFETY: the driver checks the device.
        unsafe { fetch!(cuDevicePrimaryCtxRetain(device)) }.map(|context| Self(context as usize))
    }

    /// A new one that runs no kernels, and so gives back the memory that the driver sets aside for them.
    pub fn for_copies(functions: &Functions, device: CUdevice) -> Result<Self> {
        let (_relaxed, mut context) = (Relaxed::new().ok(), ptr::null_mut());
        // SAFETY: the driver checks the device, and pushes the context.
        unsafe {
            check("cuCtxCreate", (functions.create_context)(&mut context, 0, device))?;
            let _entered = Entered { pushed: true };
            for limit in [CUlimit::CU_LIMIT_STACK_SIZE, CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE] {
                status!(cuCtxSetLimit(limit, 0));
            }
        }
        Ok(Self(context as usize))
    }

    /// Makes the context current, which it usually is already.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let context = self.0 as CUcontext;
        // SAFETY: the context is never released.
        unsafe {
            let pushed = fetch!(cuCtxGetCurrent())? != context;
            if pushed {
                call!(cuCtxPushCurrent_v2(context))?;
            }
            Ok(Entered { pushed })
        }
    }

    /// Also lifts the ban that a global capture, on any thread, puts on calls that may allocate or wait.
    pub fn enter_relaxed(&self) -> Result<(Relaxed, Entered)> {
        // In this order, the mode is both set and restored while the context is current.
        let entered = self.enter()?;
        Ok((Relaxed::new()?, entered))
    }
}

#[must_use]
pub(super) struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it pops what `enter` pushed.
            unsafe { status!(cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        }
    }
}

/// Holds the thread's earlier capture mode.
#[must_use]
pub(super) struct Relaxed(CUstreamCaptureMode);

impl Relaxed {
    fn new() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps a value of this thread's.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: it swaps the value back.
        unsafe { status!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}
