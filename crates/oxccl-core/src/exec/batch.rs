//! A group of calls, on any number of communicators, that make progress together.

use std::cell::Cell;
use std::sync::Arc;

use oxccl_gpu::driver::Stream;
use oxccl_plan::{Call, Collective, DataType};
use parking_lot::MappedMutexGuard;
use smallvec::SmallVec;

use super::one_sided::{self, Checked, OneSided};
use super::rms_norm::{self, Epilogue, RmsNorm};
use super::run::{
    check_self_transfers, enqueue_collective, enqueue_transfers, for_cpu, for_gpu, poison, transfer_for_cpu,
};
use super::{Request, across};
use crate::communicator::Shared;
use crate::communicator::state::{CommState, Cpu};
use crate::exec::check::{Planned, Transfer, refusal};
use crate::exec::gin_collectives::Places;
use crate::{CallOptions, Communicator, Result};

/// One side of an all-to-all-v: a count and an offset, in elements, for each rank.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Segments<'a> {
    pub start: *mut u8,
    pub counts: &'a [usize],
    pub offsets: &'a [usize],
}

/// One communicator's calls.
#[derive(Default)]
pub(super) struct Member {
    comm: Option<Communicator>,
    pub collectives: Vec<Planned>,
    /// The transfers of each all-to-all-v in turn: a send and a receive for every rank.
    pub exchanges: Vec<Transfer>,
    pub transfers: Vec<Transfer>,
    one_sided: Vec<Checked>,
    /// The norm of each fused allreduce in turn.
    pub norms: Vec<Epilogue>,
}

/// Checked calls that have not run yet. It keeps its room between groups.
#[derive(Default)]
pub struct Batch {
    /// Those with a communicator come first.
    members: Vec<Member>,
}

impl Batch {
    /// Checks a call and adds it. A call that is refused leaves the batch as it was.
    #[inline(always)]
    pub fn push(&mut self, comm: &Communicator, request: &Request) -> Result<()> {
        if !request.is_transfer() {
            return self.push_collective(comm, *request);
        }
        let transfer = comm.0.checker(request.stream)?.transfer(request)?;
        self.member(comm).transfers.push(transfer);
        Ok(())
    }

    #[inline(never)]
    fn push_collective(&mut self, comm: &Communicator, request: Request) -> Result<()> {
        assert_ne!(request.call.collective, Collective::AllToAllV, "an all-to-all-v has a method of its own");
        let work = comm.0.checker(request.stream)?.collective(&request)?;
        self.member(comm).collectives.push(work);
        Ok(())
    }

    /// As [`Self::push`], for an all-to-all-v.
    pub fn push_all_to_all_v(
        &mut self,
        comm: &Communicator,
        data_type: DataType,
        [input, output]: [Segments<'_>; 2],
        stream: Option<Stream>,
    ) -> Result<()> {
        let (call, checker) = (Call::new(Collective::AllToAllV, 0, data_type), comm.0.checker(stream)?);
        let work = checker.collective(&Request::new(call, std::ptr::null(), std::ptr::null_mut(), stream))?;
        let mut transfers = SmallVec::<[Transfer; 16]>::new();
        for (collective, side) in [(Collective::Send, input), (Collective::Recv, output)] {
            if side.counts.len() != comm.size() || side.offsets.len() != comm.size() {
                return Err(refusal(
                    &call,
                    format_args!("there must be a count and an offset for each of the {} ranks", comm.size()),
                ));
            }
            for (peer, (&count, &offset)) in side.counts.iter().zip(side.offsets).enumerate() {
                let address =
                    offset.checked_mul(data_type.size()).and_then(|bytes| side.start.addr().checked_add(bytes));
                let address = match address {
                    _ if count == 0 || side.start.is_null() => std::ptr::null_mut(),
                    Some(address) => side.start.with_addr(address),
                    None => {
                        return Err(refusal(&call, format_args!("the offset for rank {peer}, {offset}, overflows")));
                    }
                };
                let request = Request::new(Call { collective, count, root: peer, ..call }, address, address, stream);
                let checked = checker.transfer(&request);
                transfers.push(checked.map_err(|error| refusal(&call, format_args!("for rank {peer}, {error}")))?);
            }
        }
        check_self_transfers(comm.rank(), &transfers)?;
        let member = self.member(comm);
        member.collectives.push(work);
        member.exchanges.extend(transfers);
        Ok(())
    }

    /// As [`Self::push`], for a one-sided call. A group's puts come before its other calls, and its waits after them.
    pub fn push_one_sided(&mut self, comm: &Communicator, call: OneSided, stream: Option<Stream>) -> Result<()> {
        let checked = call.check(&comm.0, stream)?;
        self.member(comm).one_sided.push(checked);
        Ok(())
    }

    /// As [`Self::push`], for a fused allreduce and norm.
    pub fn push_rms_norm(&mut self, comm: &Communicator, request: &RmsNorm, stream: Option<Stream>) -> Result<()> {
        let (work, norm) = request.check(&comm.0, stream)?;
        let member = self.member(comm);
        member.collectives.push(work);
        member.norms.push(norm);
        Ok(())
    }

    /// Gives options to the collective that was last added for `comm`.
    pub fn set_options(&mut self, comm: &Communicator, options: CallOptions) {
        self.member(comm).collectives.last_mut().into_iter().for_each(|work| options.apply(&comm.0, work));
    }

    /// The cost model's seconds for the communicator whose collectives take longest.
    pub fn predict(&self) -> f32 {
        let seconds = |(shared, member): (&Shared, &Member)| {
            if let Some(seconds) = member.predict_across(shared) {
                return seconds;
            }
            let of_plan = |stream, plan: &dyn Fn(&oxccl_plan::Domain) -> oxccl_plan::Plan| {
                shared.checker(stream).map_or(0.0, |checker| checker.domain.predict(&plan(checker.domain), false))
            };
            let collectives = member.collectives.iter().map(|work| {
                work.predict_over_gin(shared).map_or_else(|| of_plan(work.stream, &|_| work.plan), |it| it as f32)
            });
            let transfers = member.exchanges.iter().chain(&member.transfers).map(|transfer| {
                // A transfer is a broadcast between two ranks.
                let call = Call { collective: Collective::Broadcast, root: 0, ..transfer.call };
                of_plan(transfer.stream, &|domain| oxccl_plan::Domain { ranks: 2, ..*domain }.plan(&call))
            });
            collectives.sum::<f32>() + transfers.fold(0.0, f32::max)
        };
        self.used().map(seconds).fold(0.0, f32::max)
    }

    /// Forgets the calls.
    #[inline]
    pub fn clear(&mut self) {
        for member in &mut self.members {
            if member.comm.take().is_none() {
                break;
            }
            member.collectives.clear();
            member.exchanges.clear();
            member.transfers.clear();
            member.one_sided.clear();
            member.norms.clear();
        }
    }

    /// Enqueues the calls that have a stream, runs the others to their end, and empties the batch. An error on one
    /// communicator does not hold back the others; the first is returned.
    ///
    /// # Safety
    /// As for [`submit`](crate::raw::submit), for every call.
    pub unsafe fn run(&mut self) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        let outcome = unsafe { self.run_members() };
        self.clear();
        outcome
    }

    /// Fills the thread's spare batch and runs it.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn with_spare(fill: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        thread_local!(static SPARE: Cell<Batch> = Cell::default());
        let mut batch = SPARE.try_with(Cell::take).unwrap_or_default();
        fill(&mut batch)?;
        // SAFETY: the caller's promises are the same.
        let outcome = unsafe { batch.run() };
        // A thread that is ending has no spare.
        let _ = SPARE.try_with(|spare| spare.set(batch));
        outcome
    }

    #[inline(always)]
    fn member(&mut self, comm: &Communicator) -> &mut Member {
        let fits = |member: &Member| member.comm.as_ref().is_none_or(|other| Arc::ptr_eq(&other.0, &comm.0));
        let index = self.members.iter().position(fits).unwrap_or_else(|| {
            self.members.push(Member::default());
            self.members.len() - 1
        });
        let member = &mut self.members[index];
        member.comm.get_or_insert_with(|| comm.clone());
        member
    }

    #[inline]
    fn used(&self) -> impl Iterator<Item = (&Shared, &Member)> {
        self.members.iter().map_while(|member| Some((&*member.comm.as_ref()?.0, member)))
    }

    unsafe fn run_members(&self) -> Result<()> {
        self.used()
            .try_for_each(|(shared, member)| check_self_transfers(shared.health.rank_table.rank, &member.transfers))?;
        let mut used = self.used();
        // SAFETY: the caller's promises are the same.
        unsafe {
            match (used.next(), used.next()) {
                (Some((shared, member)), None) => member.run_alone(shared).and_then(|()| member.finish(shared)),
                _ => self.run_together(),
            }
        }
    }

    #[inline(never)]
    unsafe fn run_together(&self) -> Result<()> {
        let mut outcome = Ok(());
        let (mut on_host, mut under_way) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 2]>::new());
        for (shared, member) in self.used() {
            // SAFETY: the caller vouches for the memory and the streams.
            let started = unsafe { member.lock_or_poison(shared) }.and_then(|mut state| {
                // SAFETY: the calls are checked, and the caller vouches for the memory.
                unsafe { member.start(shared, &mut state) }?;
                if has_work(&state.cpu) || state.network.as_ref().is_some_and(|network| !network.job.is_empty()) {
                    on_host.push((shared, state));
                }
                under_way.push((shared, member));
                Ok(())
            });
            outcome = outcome.and(started);
        }
        // SAFETY: `start` has laid out checked calls, and the caller vouches for their memory.
        outcome = outcome.and(unsafe { Self::run_on_host(on_host) });
        let none_has_failed = outcome.is_ok();
        let completed = under_way.into_iter().filter(|(shared, _)| none_has_failed || shared.health.check().is_ok());
        // SAFETY: the caller's promises are the same.
        completed.map(|(shared, member)| unsafe { member.finish(shared) }).fold(outcome, Result::and)
    }

    /// Runs what each communicator has laid out for host memory, and gives up their locks.
    unsafe fn run_on_host(mut on_host: SmallVec<[(&Shared, MappedMutexGuard<'_, CommState>); 2]>) -> Result<()> {
        let (mut ranks, mut batches, mut jobs) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 2]>::new(), Vec::new());
        for (shared, state) in &mut on_host {
            match &mut **state {
                CommState { network: Some(network), .. } => jobs.push((*shared, network)),
                CommState { cpu, .. } => {
                    ranks.push(*shared);
                    batches.push(host_batch(cpu));
                }
            }
        }
        // SAFETY: `start` has laid out checked calls, and the caller vouches for their memory.
        let (has_jobs, run_jobs) = (!jobs.is_empty(), || unsafe { across::run_jobs(jobs.into_iter()) });
        let has_batches = !batches.is_empty();
        // SAFETY: `start` has laid out checked calls, and the caller vouches for their memory.
        let mut run_batches = || unsafe { run_host_batches(&ranks, &mut batches) };
        match (has_batches, has_jobs) {
            (_, false) => run_batches(),
            (false, true) => run_jobs(),
            // The two kinds of engine sleep in different ways, so each needs a thread.
            (true, true) => std::thread::scope(|scope| {
                let across = scope.spawn(run_jobs);
                run_batches().and(across.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            }),
        }
    }
}

#[inline(always)]
fn has_work(cpu: &Cpu) -> bool {
    !cpu.collectives.is_empty() || !cpu.transfers.is_empty()
}

#[inline(always)]
fn host_batch(Cpu { engine, collectives, transfers, .. }: &mut Cpu) -> oxccl_cpu::Batch<'_> {
    oxccl_cpu::Batch { engine, collectives, transfers, outcome: Ok(()) }
}

/// Runs a batch for each of `ranks`, and gives the error of the first that failed.
#[inline(always)]
unsafe fn run_host_batches(ranks: &[&Shared], batches: &mut [oxccl_cpu::Batch<'_>]) -> Result<()> {
    // SAFETY: the calls are checked, and the caller vouches for the memory.
    unsafe { oxccl_cpu::run_batches(batches, &mut |index, fault| ranks[index].health.publish(fault)) };
    batches.iter().position(|batch| batch.outcome.is_err()).map_or(Ok(()), |index| Err(ranks[index].health.error()))
}

impl Member {
    /// What follows the group's other calls: norms on the host, and waits for signals.
    #[inline(always)]
    unsafe fn finish(&self, shared: &Shared) -> Result<()> {
        // SAFETY: the calls are checked, and the caller vouches for the memory and the streams.
        unsafe {
            rms_norm::finish(&self.norms);
            if self.one_sided.is_empty() {
                Ok(())
            } else {
                one_sided::wait(shared, &mut *shared.lock()?, &self.one_sided)
            }
        }
    }

    /// Most groups are on one communicator, and need no lists of locks and batches.
    #[inline(always)]
    unsafe fn run_alone(&self, shared: &Shared) -> Result<()> {
        // SAFETY: the calls are checked, and the caller vouches for the memory.
        unsafe {
            let mut state = self.lock_or_poison(shared)?;
            self.start(shared, &mut state)?;
            let CommState { network, cpu, .. } = &mut *state;
            match network {
                Some(network) if !network.job.is_empty() => across::run_jobs([(shared, network)].into_iter()),
                _ if has_work(cpu) => run_host_batches(&[shared], &mut [host_batch(cpu)]),
                _ => Ok(()),
            }
        }
    }

    /// Enqueues the calls on the GPU, and lays out those on host memory.
    #[inline(always)]
    unsafe fn start(&self, shared: &Shared, state: &mut CommState) -> Result<()> {
        if !self.one_sided.is_empty() {
            self.one_sided.iter().for_each(|work| shared.health.control_block.record_call(work.call.fingerprint().0));
            // SAFETY: the caller's promises are the same.
            unsafe { one_sided::put(shared, state, &self.one_sided) }?;
        }
        if state.network.is_some() {
            // SAFETY: the caller's promises are the same.
            return unsafe { self.start_across(shared, state) };
        }
        let CommState { team, cpu, gpu, windows, access, .. } = state;
        let control_block = &shared.health.control_block;
        cpu.collectives.clear();
        for work in &self.collectives {
            control_block.record_call(work.call.fingerprint().0);
            if work.stream.is_none() {
                // SAFETY: the caller vouches for the scalars.
                cpu.collectives.push(unsafe { for_cpu(work, windows) });
            }
        }
        for transfer in &self.transfers {
            control_block.record_call(transfer.call.fingerprint().0);
        }
        cpu.transfers.clear();
        for list in [&self.exchanges, &self.transfers] {
            for transfer in list.iter().filter(|transfer| transfer.stream.is_none()) {
                cpu.transfers.push(transfer_for_cpu(transfer, windows));
            }
        }

        let Some(gpu) = gpu else { return Ok(()) };
        let mut exchanges = self.exchanges.chunks(2 * team.size());
        let mut norms = self.norms.iter().filter(|norm| norm.stream.is_some());
        // SAFETY: the caller's promises are the same, and transfers with this rank itself were paired.
        let enqueued = unsafe {
            let collectives = self.collectives.iter().try_for_each(|work| match (work.call.collective, work.stream) {
                (Collective::AllToAllV, _) => {
                    let transfers = exchanges.next().unwrap_or_default();
                    let as_copies = gpu.try_copy_engines(windows, work, transfers);
                    as_copies
                        .unwrap_or_else(|| enqueue_transfers(gpu, windows, transfers, Some(work.call.fingerprint())))
                }
                (Collective::AllReduceRmsNorm, Some(stream)) => {
                    gpu.engine.enqueue_with_norm(&for_gpu(work, windows), &norms.next().expect("its norm").norm, stream)
                }
                (_, Some(stream)) => enqueue_collective(gpu, Places(windows, access), work, stream),
                (_, None) => Ok(()),
            });
            collectives.and_then(|()| enqueue_transfers(gpu, windows, &self.transfers, None))
        };
        enqueued.map_err(|error| shared.health.fail_here(error))
    }

    #[inline(always)]
    unsafe fn lock_or_poison<'s>(&self, shared: &'s Shared) -> Result<MappedMutexGuard<'s, CommState>> {
        // SAFETY: the caller's promises are the same.
        shared.lock().inspect_err(|_| unsafe { self.poison(shared) })
    }

    unsafe fn poison(&self, shared: &Shared) {
        let receives = self
            .exchanges
            .iter()
            .chain(&self.transfers)
            .filter(|transfer| transfer.call.collective == Collective::Recv);
        let outputs = self.collectives.iter().map(|work| (work.output, work.stream));
        let outputs = outputs.chain(self.norms.iter().flat_map(Epilogue::outputs));
        // SAFETY: the outputs are checked, and the caller vouches for them and for their streams.
        unsafe { poison(shared, outputs.chain(receives.map(|transfer| (transfer.buffer, transfer.stream)))) }
    }
}
