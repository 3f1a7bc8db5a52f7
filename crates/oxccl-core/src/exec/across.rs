//! Hands a group's checked calls to the engines for several hosts.

use oxccl_gpu::Scale;
use oxccl_gpu::driver::{self, Stream};
use oxccl_net::{GpuEngine, Job};
use oxccl_plan::{Call, Collective};

use super::batch::Member;
use super::run::{among_streams, scale_bits};
use crate::communicator::Shared;
use crate::communicator::state::{CommState, Gpu};
use crate::exec::check::{Planned, Span, Transfer};
use crate::exec::copy_engines::CopyEngines;
use crate::exec::gin_collectives::{self, GinCollectives, Places};
use crate::memory::windows::Windows;
use crate::{Communicator, Result};

/// For a communicator that spans hosts: the algorithm of a collective with valid arguments, and its predicted seconds.
pub fn predict_across(comm: &Communicator, call: &Call) -> Option<(&'static str, f32)> {
    let planner = comm.0.planner.as_ref()?;
    let over_gin = gin_collectives::predict(&comm.0, call).map(|seconds| ("gin", seconds as f32));
    Some(over_gin.unwrap_or_else(|| (planner.plan(call).algorithm.name(), planner.predict(call).seconds as f32)))
}

impl Member {
    /// Enqueues the calls on the GPU, and lays out those on host memory.
    ///
    /// # Safety
    /// As for [`submit`](super::submit), and transfers with this rank itself must pair up.
    #[inline(never)]
    pub(super) unsafe fn start_across(&self, shared: &Shared, state: &mut CommState) -> Result<()> {
        let CommState { network: Some(network), gpu, windows, access, .. } = state else {
            unreachable!("the communicator spans hosts")
        };
        let calls = self.collectives.iter().map(|work| work.call).chain(self.transfers.iter().map(|one| one.call));
        calls.for_each(|call| shared.health.control_block.record_call(call.fingerprint().0));
        network.job.clear();
        for work in self.collectives.iter().filter(|work| work.stream.is_none()) {
            // SAFETY: the caller vouches for the scalar.
            network.job.collectives.push(collective(work, Scale::Value(unsafe { scale_bits(work) })));
        }
        network.job.transfers.extend(self.all_transfers().filter(|one| one.stream.is_none()).map(transfer));
        let (Some(gpu), Some(engine)) = (gpu, &mut network.engines.gpu) else { return Ok(()) };
        let streams = self.collectives.iter().map(|work| work.stream).chain(self.all_transfers().map(|one| one.stream));
        // SAFETY: the caller's promises are the same.
        unsafe {
            let Gpu { engine: gpu, copy_engines, gin, .. } = gpu;
            let gin = gin.as_ref().map(|gin| (gin, Places(windows, access)));
            let copies = copy_engines.as_mut().map(|copy_engines| (copy_engines, &*windows));
            among_streams(gpu, streams.flatten(), |gpu, stream| self.enqueue(engine, gpu, copies, gin, stream))
        }
        .map_err(|error| shared.health.fail_here(error))
    }

    /// One job takes the whole group, unless a norm, copies or GIN must come between its collectives.
    unsafe fn enqueue(
        &self,
        engine: &mut GpuEngine,
        gpu: &mut oxccl_gpu::Engine,
        mut copies: Option<(&mut CopyEngines, &Windows)>,
        gin: Option<(&GinCollectives, Places<'_>)>,
        stream: Stream,
    ) -> driver::Result<()> {
        let (mut job, mut norms) = (Job::default(), self.norms.iter().filter(|norm| norm.stream.is_some()));
        // SAFETY: the caller's promises are the same.
        unsafe {
            for work in self.collectives.iter().filter(|work| work.stream.is_some()) {
                if let Some((gin, places)) = gin
                    && let Some(herald) = gin.herald(work)
                {
                    let fingerprint = work.call.fingerprint();
                    job.collectives.push(oxccl_net::Collective { fingerprint, ..collective(&herald, work.scale) });
                    engine.enqueue(gpu, std::mem::take(&mut job), stream)?;
                    gin.enqueue(gpu, places, work, stream)?;
                    continue;
                }
                if let Some((copy_engines, windows)) = &mut copies
                    && let Some(accepted) = copy_engines.accept(gpu, windows, work, &[], stream)?
                {
                    if !job.is_empty() {
                        engine.enqueue(gpu, std::mem::take(&mut job), stream)?;
                    }
                    copy_engines.enqueue(gpu, accepted, stream)?;
                    continue;
                }
                job.collectives.push(collective(work, work.scale));
                if work.call.collective == Collective::AllReduceRmsNorm {
                    engine.enqueue(gpu, std::mem::take(&mut job), stream)?;
                    gpu.enqueue_norm(&norms.next().expect("its norm").norm, stream)?;
                }
            }
            job.transfers.extend(self.all_transfers().filter(|one| one.stream.is_some()).map(transfer));
            if job.is_empty() { Ok(()) } else { engine.enqueue(gpu, job, stream) }
        }
    }

    /// The cost model's seconds, if the communicator spans hosts.
    pub(super) fn predict_across(&self, shared: &Shared) -> Option<f32> {
        let planner = shared.planner.as_ref()?;
        let collectives = self
            .collectives
            .iter()
            .map(|work| work.predict_over_gin(shared).unwrap_or_else(|| planner.predict(&carried_out(work)).seconds));
        let transfers =
            self.all_transfers().map(|one| planner.predict_transfer(shared.health.rank_table.rank, &one.call));
        Some((collectives.sum::<f64>() + transfers.fold(0.0, f64::max)) as f32)
    }

    fn all_transfers(&self) -> impl Iterator<Item = &Transfer> + Clone {
        self.exchanges.iter().chain(&self.transfers)
    }
}

/// A fused call's norm is done apart.
fn carried_out(work: &Planned) -> Call {
    match work.call {
        Call { collective: Collective::AllReduceRmsNorm, data_type, .. } => {
            Call::new(Collective::AllReduce, work.input.bytes / data_type.size(), data_type)
        }
        call => call,
    }
}

fn collective(work: &Planned, scale: Scale) -> oxccl_net::Collective {
    let [input, output] = [work.input, work.output].map(|Span { address, bytes }| address..address + bytes);
    oxccl_net::Collective { call: carried_out(work), fingerprint: work.call.fingerprint(), input, output, scale }
}

fn transfer(checked: &Transfer) -> oxccl_net::Transfer {
    oxccl_net::Transfer { call: checked.call, address: checked.buffer.address }
}

/// Runs the jobs that have been laid out on host memory, and gives the error of the first that failed.
///
/// # Safety
/// As for [`submit`](super::submit).
pub(super) unsafe fn run_jobs<'a>(
    members: impl Iterator<Item = (&'a Shared, &'a mut crate::exec::network::Network)>,
) -> Result<()> {
    let (ranks, mut runs): (smallvec::SmallVec<[_; 2]>, smallvec::SmallVec<[_; 2]>) =
        members.map(|(shared, network)| (shared, (&mut network.engines.cpu, &network.job))).unzip();
    // SAFETY: passed on from the caller.
    unsafe { oxccl_net::run_jobs(&mut runs) }.map_err(|index| ranks[index].health.error())
}
