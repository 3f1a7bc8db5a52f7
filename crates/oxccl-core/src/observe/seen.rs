//! A call as its observers see it.

use oxccl_gpu::driver::Stream;
use oxccl_plan::{Call, Path, Selector};

use crate::exec::check::{Planned, Transfer};

#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub call: Call,
    /// If it is a collective.
    pub planned: Option<&'a Planned>,
    /// Its input, or the only buffer of a call that is no collective.
    pub address: usize,
    pub stream: Option<Stream>,
}

impl<'a> Seen<'a> {
    #[inline(always)]
    pub fn collective(work: &'a Planned) -> Self {
        Self { call: work.call, planned: Some(work), address: work.input.address, stream: work.stream }
    }

    pub fn transfer(transfer: &Transfer) -> Self {
        Self { call: transfer.call, planned: None, address: transfer.buffer.address, stream: transfer.stream }
    }

    /// The algorithm, the protocol and the number of channels that a collective has when it is made alone.
    pub fn path(&self, selector: &Selector) -> Option<(String, String, usize)> {
        let work = self.planned?;
        Some(match work.usual_path {
            Path::Kernel(plan) if !selector.goes_over_gin(&work.call) => {
                let or_zero_copy = if plan.zero_copy { " or zero-copy" } else { "" };
                (plan.algorithm.to_string(), format!("{}{or_zero_copy}", plan.protocol), plan.channels)
            }
            _ => {
                let estimate = selector.predict(&work.carried());
                (estimate.algorithm, estimate.protocol, estimate.channels)
            }
        })
    }
}
