//! Runs the halves of a checked call on host memory, or enqueues them on a GPU.

use std::sync::Arc;

use oxccl_cpu::{ExpertPut, ExpertWindows};
use oxccl_gpu::ExpertLauncher;
use oxccl_gpu::driver::{self, Stream};
use oxccl_plan::experts::{Combine, ExpertPlan, Halves};
use oxccl_plan::{Call, Collective, DataType, ExpertFault, Fault};
use oxccl_proxy::{Descriptor, place};

use super::check::ExpertWork;
use crate::communicator::Shared;
use crate::communicator::state::CommState;
use crate::exec::check::{Calls, Planned};
use crate::exec::{Request, on_cpu};
use crate::{Error, Result};

pub enum ExpertEngine {
    Cpu(OnCpu),
    Gpu(Box<OnGpu>),
}

pub struct OnGpu {
    pub launcher: ExpertLauncher,
    /// Each graph that has one of its calls holds this, and the last of them has that id.
    pub lease: Arc<()>,
    pub capture: Option<u64>,
}

impl OnGpu {
    /// # Safety
    /// The call must be checked, and `stream` and its buffers valid until it has run.
    pub unsafe fn enqueue(
        &mut self,
        state: &mut CommState,
        plan: &ExpertPlan,
        (work, halves): (&ExpertWork, Halves),
        stream: Stream,
    ) -> driver::Result<()> {
        let engine = &mut state.gpu.as_mut().expect("the buffer is on a GPU").engine;
        let launch = match work {
            ExpertWork::Dispatch(call) => self.launcher.dispatch(plan, call),
            ExpertWork::Combine(call) => self.launcher.combine(plan, call),
        };
        // SAFETY: the caller's promises are the same.
        unsafe {
            let capture = engine.device().capture_id(stream)?;
            if capture.is_some() && capture != self.capture {
                engine.device().keep_with_capture(stream, Box::new(self.lease.clone()))?;
                self.capture = capture;
            }
            engine.enqueue_experts(&launch, Call::of_experts(work.call(plan)).fingerprint(), halves, stream)?;
        }
        state.access.proxy.iter().filter(|_| plan.spans_hosts()).for_each(|proxy| proxy.handle().kernel_enqueued());
        Ok(())
    }
}

pub struct OnCpu {
    /// Every rank's window, or zero for those on other hosts.
    starts: Vec<usize>,
    key: u64,
    /// The calls that are complete, and how many of them each rank on another host has made puts to this one in.
    calls: u32,
    arrivals: Vec<u64>,
}

impl OnCpu {
    pub fn new(starts: Vec<usize>, key: u64) -> Self {
        Self { arrivals: vec![0; starts.len()], starts, key, calls: 0 }
    }

    fn windows<'a>(&'a self, plan: &'a ExpertPlan) -> ExpertWindows<'a> {
        ExpertWindows { plan, starts: &self.starts, number: self.calls.wrapping_add(1) }
    }

    /// The place of the word that counts a sender's calls.
    fn arrivals_from(&self, sender: usize) -> u64 {
        place(self.key, sender * ExpertPlan::SIGNAL_BYTES + 8)
    }

    /// # Safety
    /// The call must be checked, and its buffers valid.
    pub unsafe fn send(&self, shared: &Shared, state: &CommState, plan: &ExpertPlan, work: &ExpertWork) -> Result<()> {
        // SAFETY: the caller's promises are the same, and the buffer has no other call under way.
        let puts = unsafe {
            match work {
                ExpertWork::Dispatch(call) => self.windows(plan).send_dispatch(call),
                ExpertWork::Combine(call) => self.windows(plan).send_rows(call, 0),
            }
        };
        let puts = puts.map_err(|flaw| Error::argument(flaw.to_string()))?;
        // SAFETY: the sources are in the call's buffers or in the outbox.
        unsafe { self.put(shared, state, plan, &puts) }
    }

    /// The last put for each peer counts as this rank's arrival there.
    ///
    /// # Safety
    /// The sources must be readable.
    unsafe fn put(&self, shared: &Shared, state: &CommState, plan: &ExpertPlan, puts: &[ExpertPut]) -> Result<()> {
        let Some(proxy) = state.access.proxy.as_ref().filter(|_| !puts.is_empty()) else { return Ok(()) };
        let describe = |(index, &ExpertPut { peer, from, to, bytes }): (usize, &ExpertPut)| {
            let is_last = puts.get(index + 1).is_none_or(|next| next.peer != peer);
            Descriptor {
                flags: Descriptor::PUT_FROM_ADDRESS | if is_last { Descriptor::RAISES_SIGNAL } else { 0 },
                peer: peer as u32,
                remote: place(self.key, to),
                local: from as u64,
                bytes: bytes as u64,
                signal: self.arrivals_from(plan.rank),
                addend: 1,
                counter: 0,
            }
        };
        let descriptors: Vec<_> = puts.iter().enumerate().map(describe).collect();
        // SAFETY: the caller vouches for the sources.
        unsafe { proxy.put_one_sided(&descriptors) }.map_err(|failure| shared.health.fail_here(failure))
    }

    /// # Safety
    /// As for [`Self::send`], and this host's ranks must have finished the call before.
    unsafe fn run_rounds(&self, shared: &Shared, state: &CommState, plan: &ExpertPlan, call: &Combine) -> Result<()> {
        let meet = || state.local.barrier("add up rows for other hosts").map_err(|it| shared.health.fail_here(it));
        for round in 1..=plan.rounds(call.layout) {
            (round > 1).then(meet).transpose()?;
            // SAFETY: the barriers keep the relays' writers and readers apart, and the puts read the route and the outbox.
            unsafe {
                self.windows(plan).send_rows(call, round).map_err(|flaw| fail(shared, flaw))?;
                meet()?;
                let puts = self.windows(plan).relay_sums(call, round).map_err(|flaw| fail(shared, flaw))?;
                self.put(shared, state, plan, &puts)?;
            }
        }
        Ok(())
    }

    /// A barrier with the call's fingerprint compares the calls, and shows that this host's ranks have sent.
    ///
    /// # Safety
    /// As for [`Self::send`], which must have run for the call.
    pub unsafe fn receive(
        &mut self,
        shared: &Shared,
        state: &mut CommState,
        plan: &ExpertPlan,
        work: &ExpertWork,
    ) -> Result<()> {
        let (health, call) = (&*shared.health, work.call(plan));
        let barrier = Call::new(Collective::Barrier, 0, DataType::U8);
        let barrier =
            shared.checker(None)?.collective(&Request::new(barrier, std::ptr::null(), std::ptr::null_mut(), None))?;
        let calls =
            Calls { collectives: vec![Planned { call: Call::of_experts(call), ..barrier }], ..Calls::default() };
        // SAFETY: a barrier has no buffers.
        unsafe {
            state.cpu.lay_out(&calls, &state.windows, health);
            on_cpu::run(&[health], &mut [state.cpu_batch()])?;
        }
        if let ExpertWork::Combine(call) = work {
            // SAFETY: the caller's promises are the same, and all ranks have come to the barrier.
            unsafe { self.run_rounds(shared, state, plan, call) }?;
        }
        if let Some(proxy) = state.access.proxy.as_ref().filter(|_| plan.spans_hosts()) {
            for (sender, peer) in plan.peers.iter().enumerate() {
                if peer.local_rank.is_none() && (call.combines || peer.holder == plan.rank) {
                    self.arrivals[sender] += 1;
                    let arrived = proxy.wait_for_signal(sender, self.arrivals_from(sender), self.arrivals[sender]);
                    arrived.map_err(|failure| health.fail_here(failure))?;
                }
            }
            if !call.combines {
                state.local.barrier("receive tokens from other hosts").map_err(|failure| health.fail_here(failure))?;
            }
        }
        // SAFETY: all ranks' data has come, and the caller vouches for the buffers.
        let received = unsafe {
            match work {
                ExpertWork::Dispatch(call) => self.windows(plan).receive_dispatch(call),
                ExpertWork::Combine(call) => self.windows(plan).receive_combine(call),
            }
        };
        self.calls = self.calls.wrapping_add(1);
        received.map_err(|flaw| fail(shared, flaw))
    }
}

fn fail(shared: &Shared, flaw: ExpertFault) -> Error {
    shared.health.publish(&Fault::Experts(flaw));
    shared.health.error()
}
