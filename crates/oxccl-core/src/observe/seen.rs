//! A call as its observers see it.

use oxccl_gpu::driver::Stream;
use oxccl_plan::{Call, Path, Selector};

use crate::exec::check::{Planned, Transfer};

#[derive(Clone, Copy)]
pub struct Seen {
    pub call: Call,
    /// Its usual path and what an executor does for it, if the selector has planned it.
    pub path: Option<(Path, Call)>,
    /// Its input and its output. A call that is no collective has only the first.
    pub buffers: [usize; 2],
    pub stream: Option<Stream>,
}

impl Seen {
    #[inline(always)]
    pub fn collective(work: &Planned) -> Self {
        let buffers = [work.input.address, work.output.address];
        Self { call: work.call, path: Some((work.usual_path, work.carried())), buffers, stream: work.stream }
    }

    /// From what the engine has in memory anyway, so that an unobserved call keeps no more values alive.
    #[inline(always)]
    pub fn on_host(work: &oxccl_cpu::Collective) -> Self {
        let buffers = [work.input.address.addr(), work.output.address.addr()];
        Self { call: work.call, path: Some((Path::Kernel(work.plan), work.call)), buffers, stream: None }
    }

    pub fn transfer(transfer: &Transfer) -> Self {
        Self { call: transfer.call, path: None, buffers: [transfer.buffer.address, 0], stream: transfer.stream }
    }

    /// Whether all ranks make it.
    #[inline(always)]
    pub fn is_collective(&self) -> bool {
        self.path.is_some() || self.call.experts().is_some()
    }

    /// The algorithm, the protocol and the number of channels that a collective has when it is made alone.
    pub fn describe_path(&self, selector: &Selector) -> Option<(String, String, usize)> {
        let (path, carried) = self.path?;
        Some(match path {
            Path::Kernel(plan) if !selector.goes_over_gin(&self.call) => {
                let or_zero_copy = if plan.zero_copy { " or zero-copy" } else { "" };
                (plan.algorithm.to_string(), format!("{}{or_zero_copy}", plan.protocol), plan.channels)
            }
            _ => {
                let estimate = selector.predict(&carried);
                (estimate.algorithm, estimate.protocol, estimate.channels)
            }
        })
    }
}
