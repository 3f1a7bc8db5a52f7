//! Hands checked calls on host memory to the CPU's engine.

use std::sync::Arc;

use oxccl_cpu::{Batch, Compiled, Group, GroupCall, Work};
use oxccl_os::SharedMemory;
use oxccl_plan::{Call, Collective, DataType, HostLayout, Path, Selector};
use oxccl_proxy::Proxy;
use smallvec::SmallVec;

use crate::Result;
use crate::exec::check::{Calls, Planned, Transfer};
use crate::exec::cpu_arguments::{collective, host_buffer, scale_bits, without_buffers};
use crate::exec::plans::{Hazards, Plans};
use crate::exec::recent_calls::RecentCalls;
use crate::health::Health;
use crate::memory::windows::Windows;
use crate::memory::writers::Target;
use crate::port::net_buffer::NetBuffer;

/// The engine for host memory, which every rank has, and room to lay out a group for it.
pub struct Cpu {
    pub engine: oxccl_cpu::Engine,
    pub selector: Arc<Selector>,
    pub recent_calls: RecentCalls,
    layout: Arc<HostLayout>,
    collectives: Vec<oxccl_cpu::Collective>,
    groups: Vec<Group>,
    /// With peers on this host, and on others.
    transfers: [Vec<oxccl_cpu::Transfer>; 2],
    plans: Plans<Compiled>,
    hazards: Hazards,
    _memory: (Option<SharedMemory>, Option<Arc<NetBuffer>>),
}

// SAFETY: the pointers in the lists are only used during the call that puts them there.
unsafe impl Send for Cpu {}

impl Cpu {
    pub fn new(
        engine: oxccl_cpu::Engine,
        selector: Selector,
        memory: (Option<SharedMemory>, Option<Arc<NetBuffer>>),
    ) -> Self {
        let (recent_calls, collectives, groups, transfers, plans, hazards) = Default::default();
        Self {
            engine,
            layout: selector.cluster().layout().clone().into(),
            selector: selector.into(),
            recent_calls,
            collectives,
            groups,
            transfers,
            plans,
            hazards,
            _memory: memory,
        }
    }

    /// Takes the calls that have no stream, and says whether there are any.
    ///
    /// # Safety
    /// A scalar that is given by address must be readable.
    #[inline(always)]
    pub unsafe fn lay_out(&mut self, calls: &Calls, windows: &Windows, health: &Health) -> bool {
        self.collectives.clear();
        self.groups.clear();
        self.transfers.iter_mut().for_each(Vec::clear);
        for list in [&calls.exchanges, &calls.transfers] {
            for &Transfer { call, buffer, local_peer, .. } in list.iter().filter(|transfer| transfer.stream.is_none()) {
                let buffer = host_buffer(buffer, windows, call.collective == Collective::Send);
                // Field by field: a wider load would stall on the narrow stores that have just written them.
                let call = Call { root: local_peer.unwrap_or(call.root), ..call };
                self.transfers[usize::from(local_peer.is_none())].push(oxccl_cpu::Transfer { call, buffer });
            }
        }
        if !calls.collectives.is_empty() {
            // SAFETY: passed on from the caller.
            unsafe { self.lay_out_collectives(calls, windows, health) };
        }
        !(self.collectives.is_empty() && self.groups.is_empty() && self.transfers.iter().all(Vec::is_empty))
    }

    /// On one host the executor takes only what can be joined, since the hand-written code is faster on large calls.
    unsafe fn lay_out_collectives(&mut self, calls: &Calls, windows: &Windows, health: &Health) {
        let on_host = calls.collectives.iter().filter(|work| work.stream.is_none());
        let is_joinable = |work: &&Planned| work.usual_path == Path::Program || self.selector.joins(&work.carried());
        let are_joined =
            on_host.clone().filter(is_joinable).nth(1).is_some() && !self.hazards.among(on_host.clone(), [].iter());
        let mut members = SmallVec::<[&Planned; 4]>::new();
        for work in on_host {
            match work.usual_path {
                Path::Kernel(plan) if !(are_joined && is_joinable(&work)) => {
                    // SAFETY: the caller vouches for the scalar.
                    self.collectives.push(unsafe { collective(work, plan, windows) })
                }
                _ => members.push(work),
            }
        }
        for members in members.chunks(if are_joined { members.len() } else { 1 }) {
            let (selector, rank) = (&*self.selector, health.rank_table.rank);
            let calls = members.iter().map(|work| {
                let buffer = |span| host_buffer(span, windows, !selector.joins(&work.carried()));
                GroupCall {
                    call: work.carried(),
                    input: buffer(work.input),
                    output: buffer(work.output),
                    // SAFETY: the caller vouches for the scalar.
                    scale: unsafe { scale_bits(work.scale, work.call.data_type) },
                }
            });
            let compile =
                |calls: &[Call]| Compiled::new(selector.plan_group(calls, usize::MAX, rank), self.layout.clone(), rank);
            let (_, compiled) =
                self.plans.get((selector, health), members.iter().map(|work| work.carried()), usize::MAX, compile);
            let fingerprint = selector.fingerprint(members.iter().map(|work| work.call), usize::MAX);
            self.groups.push(Group { fingerprint, compiled, calls: calls.collect() });
            // On one host, a step of the hand-written code compares the group with whatever the other ranks call.
            let barrier = Call::new(Collective::Barrier, 0, DataType::U8);
            if let Path::Kernel(plan) = selector.usual_path(&barrier) {
                self.collectives.push(without_buffers(barrier, fingerprint, plan));
            }
        }
    }

    /// What has been laid out, as the engine runs it.
    #[inline(always)]
    pub fn batch<'a>(&'a mut self, proxy: Option<&'a Proxy>) -> Batch<'a> {
        let Self { engine, collectives, groups, transfers: [transfers, remote], .. } = self;
        let proxy = proxy.filter(|_| self.layout.hosts() > 1 && !(groups.is_empty() && remote.is_empty()));
        let work = Work { collectives, groups, transfers, remote };
        Batch { engine, work, port: proxy.map(Proxy::port), outcome: Ok(()) }
    }
}

/// Ahead of calls in which the ranks may write to one another's windows. If this succeeds, [`finish_sharing`] must follow.
#[inline]
pub fn start_sharing(windows: &Windows, health: &Health) -> Result<()> {
    windows.writers.begin(Target::OFFERED);
    health.check().inspect_err(|_| windows.writers.end())
}

/// After such calls, with their failure published. A peer may be stopped in the middle of one, and go on at any time.
#[inline]
pub fn finish_sharing(windows: &Windows, cpu: &Cpu, health: &Health) -> Result<()> {
    windows.writers.end();
    if cpu.engine.has_faulted() {
        windows.reclaim(&windows.registered, &health.control_block, true);
    }
    check_still_shared(windows, health)
}

/// A call that has succeeded may have missed what peers wrote, if another thread has taken the memory from them.
#[inline]
pub fn check_still_shared(windows: &Windows, health: &Health) -> Result<()> {
    if health.control_block.has_failed() && windows.has_private_memory() { Err(health.error()) } else { Ok(()) }
}

/// Runs the batches of ranks with these healths, all together, and gives the error of the first that failed.
///
/// # Safety
/// The calls' buffers must be valid, and used for nothing else meanwhile.
#[inline(always)]
pub unsafe fn run(healths: &[&Health], batches: &mut [Batch<'_>]) -> Result<()> {
    // SAFETY: the calls are checked, and the caller vouches for the memory.
    unsafe { oxccl_cpu::run_batches(batches, &mut |index, fault| healths[index].publish(fault)) };
    // The cause must be known before the ports go, so that no put reads a buffer afterwards.
    batches.iter().position(|batch| batch.outcome.is_err()).map_or(Ok(()), |index| Err(healths[index].error()))
}
