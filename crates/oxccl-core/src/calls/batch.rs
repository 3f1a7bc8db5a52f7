//! A group of calls, on any number of communicators, that make progress together.

use std::cell::Cell;
use std::sync::Arc;

use oxccl_gpu::driver::Stream;
use oxccl_plan::{Bias, Call, Collective, DataType, Path};
use smallvec::SmallVec;

use super::bias;
use super::in_call::{InCall, begin_observed};
use super::one_sided::{self, Checked, OneSided};
use super::rms_norm::{self, RmsNorm};
use crate::communicator::Shared;
use crate::communicator::state::CommState;
use crate::exec::check::{Calls, Epilogue, Planned, Span, Transfer, refusal};
use crate::exec::on_cpu;
use crate::exec::on_gpu::{ExecContext, most_blocks};
use crate::exec::{Request, nan_byte};
use crate::observe::Seen;
use crate::{CallOptions, Communicator, Error, Result};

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
struct Member {
    comm: Option<Communicator>,
    calls: Calls,
    one_sided: Vec<Checked>,
    biases: Vec<(Bias, Option<Stream>)>,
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
        self.member(comm).calls.transfers.push(transfer);
        Ok(())
    }

    #[inline(never)]
    fn push_collective(&mut self, comm: &Communicator, request: Request) -> Result<()> {
        assert_ne!(request.call.collective, Collective::AllToAllV, "an all-to-all-v has a method of its own");
        let work = comm.0.checker(request.stream)?.collective(&request)?;
        self.member(comm).calls.collectives.push(work);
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
        member.calls.collectives.push(work);
        member.calls.exchanges.extend(transfers);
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
        member.calls.collectives.push(work);
        member.calls.norms.push(norm);
        Ok(())
    }

    /// As [`Self::push`], for an allreduce into whose result this rank folds `bias`.
    pub fn push_with_bias(&mut self, comm: &Communicator, request: &Request, bias: *const u8) -> Result<()> {
        let (work, bias) = bias::check(&comm.0, request, bias)?;
        let member = self.member(comm);
        member.calls.collectives.push(work);
        member.biases.push((bias, request.stream));
        Ok(())
    }

    /// Gives options to the collective that was last added for `comm`.
    pub fn set_options(&mut self, comm: &Communicator, options: CallOptions) {
        self.member(comm).calls.collectives.last_mut().into_iter().for_each(|work| options.apply(&comm.0, work));
    }

    /// The cost model's seconds for the communicator whose calls take longest.
    pub fn predict(&self) -> f32 {
        let seconds = |(shared, member): (&Shared, &Member)| {
            [false, true].map(|on_gpu| member.predict(shared, on_gpu)).iter().sum()
        };
        self.used().map(seconds).fold(0.0, f64::max) as f32
    }

    /// Forgets the calls.
    #[inline]
    pub fn clear(&mut self) {
        for member in &mut self.members {
            if member.comm.take().is_none() {
                break;
            }
            member.calls.collectives.clear();
            member.calls.exchanges.clear();
            member.calls.transfers.clear();
            member.one_sided.clear();
            member.calls.norms.clear();
            member.biases.clear();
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
        self.used().try_for_each(|(shared, member)| {
            check_self_transfers(shared.health.rank_table.rank, &member.calls.transfers)
        })?;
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
                if unsafe { member.start(shared, &mut state) }? {
                    on_host.push((shared, state));
                }
                under_way.push((shared, member));
                Ok(())
            });
            outcome = outcome.and(started);
        }
        let (healths, mut batches): (SmallVec<[_; 2]>, SmallVec<[_; 2]>) =
            on_host.iter_mut().map(|(shared, state)| (&*shared.health, state.cpu_batch())).unzip();
        // SAFETY: `start` has laid out checked calls, and the caller vouches for their memory.
        outcome = outcome.and(unsafe { on_cpu::run(&healths, &mut batches) });
        drop((healths, batches));
        // This thread's ranks must not wait for one another.
        on_host.iter().for_each(|(_, state)| state.windows.writers.end());
        for (shared, state) in on_host {
            outcome = outcome.and(on_cpu::finish_sharing(&state.windows, &state.cpu, &shared.health));
        }
        let none_has_failed = outcome.is_ok();
        let completed = under_way.into_iter().filter(|(shared, _)| none_has_failed || shared.health.check().is_ok());
        // SAFETY: the caller's promises are the same.
        completed.map(|(shared, member)| unsafe { member.finish(shared) }).fold(outcome, Result::and)
    }
}

impl Member {
    /// What follows the group's other calls: norms on the host, biases, and waits for signals.
    #[inline(always)]
    unsafe fn finish(&self, shared: &Shared) -> Result<()> {
        // SAFETY: the calls are checked, and the caller vouches for the memory and the streams.
        unsafe {
            rms_norm::finish(&self.calls.norms);
            self.biases.iter().try_for_each(|(bias, stream)| bias::finish(shared, bias, *stream))?;
            if self.one_sided.is_empty() {
                Ok(())
            } else {
                let mut state = InCall::lock(shared)?;
                if let Some(observer) = &mut state.observer {
                    begin_observed(observer, shared, self.seen_one_sided(Collective::WaitSignal));
                }
                one_sided::wait(shared, &mut state, &self.one_sided)
            }
        }
    }

    /// Most groups are on one communicator, and need no lists of locks and batches.
    #[inline(always)]
    unsafe fn run_alone(&self, shared: &Shared) -> Result<()> {
        // SAFETY: the calls are checked, and the caller vouches for the memory.
        unsafe {
            let mut state = self.lock_or_poison(shared)?;
            if !self.start(shared, &mut state)? {
                return Ok(());
            }
            let outcome = on_cpu::run(&[&shared.health], &mut [state.cpu_batch()]);
            outcome.and(on_cpu::finish_sharing(&state.windows, &state.cpu, &shared.health))
        }
    }

    /// Enqueues the calls on the GPU, and lays out those on host memory. Says whether there are any of those.
    #[inline(always)]
    unsafe fn start(&self, shared: &Shared, state: &mut CommState) -> Result<bool> {
        if let Some(observer) = &mut state.observer {
            let (collectives, transfers) = (self.calls.collectives.iter(), self.calls.transfers.iter());
            let others = collectives.map(Seen::collective).chain(transfers.map(Seen::transfer));
            begin_observed(observer, shared, self.seen_one_sided(Collective::Put).chain(others));
        }
        if !self.one_sided.is_empty() {
            self.one_sided
                .iter()
                .for_each(|work| shared.health.control_block.record_pairwise_call(work.call.fingerprint().0));
            // SAFETY: the caller's promises are the same.
            unsafe { one_sided::put(shared, state, &self.one_sided) }?;
        }
        let (CommState { cpu, gpu, windows, access, .. }, health, calls) = (state, &*shared.health, &self.calls);
        calls.collectives.iter().for_each(|work| health.control_block.record_call(work.call.fingerprint().0));
        calls
            .transfers
            .iter()
            .for_each(|transfer| health.control_block.record_pairwise_call(transfer.call.fingerprint().0));
        // SAFETY: the caller's promises are the same, and transfers with this rank itself were paired.
        unsafe {
            if let Some(gpu) = gpu {
                gpu.enqueue_group(ExecContext { windows, access, health }, calls)
                    .map_err(|error| health.fail_here(error))?;
            }
            let has_work = cpu.lay_out(calls, windows, health);
            if has_work && !calls.collectives.is_empty() && windows.shares_host_memory() {
                on_cpu::start_sharing(windows, health)?;
            }
            Ok(has_work)
        }
    }

    fn seen_one_sided(&self, kind: Collective) -> impl Iterator<Item = Seen> + Clone {
        self.one_sided.iter().filter(move |work| work.call.collective == kind).map(Checked::seen)
    }

    /// The seconds of its calls on one kind of memory, where the transfers run beside the collectives.
    fn predict(&self, shared: &Shared, on_gpu: bool) -> f64 {
        let (selector, rank, calls) = (shared.selector(on_gpu), shared.health.rank_table.rank, &self.calls);
        let is_joined = |work: &&Planned| match selector.select(&work.call, false) {
            Path::Kernel(_) if !on_gpu => selector.joins(&work.carried()),
            path => path != Path::Gin && !(on_gpu && work.call.collective == Collective::AllReduceRmsNorm),
        };
        let collectives = calls.collectives.iter().filter(|work| work.stream.is_some() == on_gpu);
        let (mut joined, mut alone): (Vec<&Planned>, Vec<_>) = collectives.partition(is_joined);
        if joined.len() == 1 {
            alone.append(&mut joined);
        }
        let (together, blocks): (Vec<_>, _) =
            (joined.iter().map(|work| work.carried()).collect(), most_blocks(&joined));
        let together = selector.predict_group(&selector.select_group(&together, blocks, rank));
        let alone: f64 = alone.iter().map(|work| selector.predict(&work.carried()).seconds[0]).sum();
        let transfers = calls.exchanges.iter().chain(&calls.transfers).filter(|one| one.stream.is_some() == on_gpu);
        transfers.map(|one| selector.predict_transfer(rank, &one.call)).fold(alone + together, f64::max)
    }

    #[inline(always)]
    unsafe fn lock_or_poison<'s>(&self, shared: &'s Shared) -> Result<InCall<'s>> {
        // SAFETY: the caller's promises are the same.
        InCall::lock(shared).inspect_err(|_| unsafe { self.poison(shared) })
    }

    unsafe fn poison(&self, shared: &Shared) {
        let receives = self
            .calls
            .exchanges
            .iter()
            .chain(&self.calls.transfers)
            .filter(|transfer| transfer.call.collective == Collective::Recv);
        let outputs = self.calls.collectives.iter().map(|work| (work.output, work.call.data_type, work.stream));
        let outputs = outputs.chain(self.calls.norms.iter().flat_map(Epilogue::outputs));
        // SAFETY: the outputs are checked, and the caller vouches for them and for their streams.
        unsafe { poison(shared, outputs.chain(receives.map(|one| (one.buffer, one.call.data_type, one.stream)))) }
    }
}

/// A stream runs on past a refused call, so its output must not look like a result.
///
/// # Safety
/// Each output must be valid until its stream, which must be live, has filled it.
#[cold]
pub(super) unsafe fn poison(shared: &Shared, outputs: impl IntoIterator<Item = (Span, DataType, Option<Stream>)>) {
    // A call that was refused for another reason than a failure must lose nothing.
    if shared.health.check().is_ok() {
        return;
    }
    for (output, data_type, stream) in outputs {
        if let (Some((gpu, _)), Some(stream), 1..) = (&shared.gpu, stream, output.bytes) {
            // SAFETY: the caller vouches for both. The error to report is the call's own.
            let _ = unsafe { gpu.fill(output.address as u64, nan_byte(&**gpu, data_type), output.bytes, stream) };
        }
    }
}

/// Sends to this rank itself and receives from it are matched here, since no peer will.
#[inline]
fn check_self_transfers(rank: usize, transfers: &[Transfer]) -> Result<()> {
    if transfers.iter().any(|transfer| transfer.call.root == rank) { pair_up(rank, transfers) } else { Ok(()) }
}

fn pair_up(rank: usize, transfers: &[Transfer]) -> Result<()> {
    let own = |is_send| transfers.iter().filter(move |one| one.call.root == rank && one.is_send() == is_send);
    let fit = |(send, receive): (&Transfer, &Transfer)| {
        send.call.fits(&receive.call) && send.stream.is_some() == receive.stream.is_some()
    };
    if own(true).count() == own(false).count() && own(true).zip(own(false)).all(fit) {
        return Ok(());
    }
    let list = |is_send| {
        Vec::from_iter(own(is_send).map(|one| format!("{} x {}", one.call.count, one.call.data_type))).join(", ")
    };
    Err(Error::usage(format!(
        "rank {rank}'s sends to itself ([{}]) must pair up with its receives from itself ([{}]) in one group",
        list(true),
        list(false)
    )))
}
