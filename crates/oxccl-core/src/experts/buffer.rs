//! An expert buffer, and the order of its calls.

use std::sync::{Arc, Weak};

use oxccl_gpu::driver::Stream;
use oxccl_plan::experts::{ExpertPlan, ExpertShape, Halves};
use oxccl_plan::{Call, DataType};

use super::check::ExpertWork;
use super::engines::ExpertEngine;
use super::setup::{create, discard_unused};
use crate::calls::in_call::{InCall, begin_observed};
use crate::communicator::state::CommState;
use crate::config::log::logged;
use crate::memory::windows::WindowId;
use crate::observe::Seen;
use crate::{Communicator, Error, Result};

/// The memory that tokens pass through. It keeps its rank in the communicator, and dropping it waits for its calls.
pub struct ExpertBuffer {
    comm: Communicator,
    plan: ExpertPlan,
    window: WindowId,
    engine: ExpertEngine,
    /// The call that has been sent and not received.
    sent: Option<ExpertWork>,
}

impl ExpertBuffer {
    /// With all ranks, which must give the same. If it is refused, it is on all, and the communicator still works.
    pub fn new(comm: &Communicator, shape: ExpertShape, data_type: DataType, on_gpu: bool) -> Result<Self> {
        let mut state = comm.0.lock()?;
        let created = logged(|| create(&comm.0, &mut state, (shape, data_type, on_gpu)));
        let (plan, window, engine) = created.map_err(|failure| comm.0.health.fail_here(failure))??;
        Ok(Self { comm: comm.clone(), plan, window, engine, sent: None })
    }

    /// Its sizes.
    pub fn plan(&self) -> &ExpertPlan {
        &self.plan
    }

    /// Checks a call, and runs it or enqueues it.
    ///
    /// # Safety
    /// The buffers must be valid, and used for nothing else, until the call has run; the stream must be live.
    pub unsafe fn run(&mut self, work: &ExpertWork, stream: Option<Stream>) -> Result<()> {
        self.check(work, stream)?;
        // SAFETY: the caller's promises are the same.
        unsafe { self.issue(work, Halves::Both, stream) }
    }

    /// As [`Self::run`], for the half of a call that waits for no peer. The buffer's next call must be
    /// [`Self::receive`].
    ///
    /// # Safety
    /// As for [`Self::run`], until the other half has run too, if it ever is issued.
    pub unsafe fn send(&mut self, work: &ExpertWork, stream: Option<Stream>) -> Result<()> {
        self.check(work, stream)?;
        // SAFETY: the caller's promises are the same.
        unsafe { self.issue(work, Halves::Send, stream) }?;
        self.sent = Some(*work);
        Ok(())
    }

    /// Completes the call that has been sent.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn receive(&mut self, stream: Option<Stream>) -> Result<()> {
        let Some(work) = self.sent else {
            // A failure makes the buffer forget its call.
            return self.comm.check().and(Err(Error::usage("receive: the expert buffer has sent nothing")));
        };
        self.check_device(&work, stream)?;
        // SAFETY: whoever sent the call vouches for its buffers.
        let outcome = unsafe { self.issue(&work, Halves::Receive, stream) };
        // A suspended communicator has only refused it.
        self.sent.take_if(|_| outcome.is_ok() || self.comm.check().is_err());
        outcome
    }

    fn check_device(&self, work: &ExpertWork, stream: Option<Stream>) -> Result<()> {
        match (&self.engine, stream) {
            (ExpertEngine::Cpu(_), Some(_)) => Err(work.refusal(&self.plan, "the buffer is for host memory")),
            (ExpertEngine::Gpu(_), None) => Err(work.refusal(&self.plan, "the buffer is for memory on the GPU")),
            _ => Ok(()),
        }
    }

    fn check(&self, work: &ExpertWork, stream: Option<Stream>) -> Result<()> {
        if let Some(sent) = &self.sent {
            let [name, earlier] = [work, sent].map(|work| work.call(&self.plan).name());
            return Err(Error::usage(format!("{name}: the buffer's last {earlier} has been sent but not received")));
        }
        self.check_device(work, stream)?;
        work.check(&self.comm.0, &self.plan, stream)
    }

    unsafe fn issue(&mut self, work: &ExpertWork, halves: Halves, stream: Option<Stream>) -> Result<()> {
        let (shared, plan) = (&*self.comm.0, &self.plan);
        // Calls are matched between ranks by the half that waits.
        let record = |state: &mut CommState| {
            let call = Call::of_experts(work.call(plan));
            shared.health.control_block.record_call(call.fingerprint().0);
            if let Some(observer) = &mut state.observer {
                let seen = Seen { call, path: None, buffers: [0; 2], stream };
                begin_observed(observer, shared, std::iter::once(seen));
            }
        };
        // SAFETY: the call is checked, and the caller vouches for its buffers and its stream.
        unsafe {
            let mut state = InCall::lock(shared).inspect_err(|_| work.poison(shared, plan, stream))?;
            match &mut self.engine {
                ExpertEngine::Gpu(gpu) => {
                    halves.receives().then(|| record(&mut state));
                    let stream = stream.expect("the device is checked");
                    gpu.enqueue(&mut state, plan, (work, halves), stream)
                        .map_err(|error| shared.health.fail_here(error))
                }
                ExpertEngine::Cpu(cpu) => {
                    if halves.sends() {
                        cpu.send(shared, &state, plan, work)?;
                    }
                    if !halves.receives() {
                        return Ok(());
                    }
                    record(&mut state);
                    cpu.receive(shared, &mut state, plan, work)
                }
            }
        }
    }
}

impl Drop for ExpertBuffer {
    fn drop(&mut self) {
        let mut graphs = Weak::new();
        if let ExpertEngine::Gpu(gpu) = &mut self.engine {
            // Its kernels have ended after an error too, unless the rank has left, which has given up the memory.
            drop(self.comm.await_eager_calls());
            graphs = Arc::downgrade(&std::mem::take(&mut gpu.lease));
        }
        if let Some(mut state) = self.comm.0.lock_to_release() {
            state.access.dropped.push((self.window, graphs));
            discard_unused(&mut state);
        }
    }
}
