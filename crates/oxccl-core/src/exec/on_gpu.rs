//! Hands checked calls in streams to the GPU's engine, in as few launches as may be.

use std::sync::Arc;

use oxccl_gpu::driver::{Result, Stream};
use oxccl_gpu::{Buffer, Collectives, Engine, GroupCall, Template, touched_by_peers};
use oxccl_plan::{Call, Collective, Fingerprint, GroupPath, Norm, Part, Path, Plan, Selector};

use crate::access::Access;
use crate::exec::check::{Calls, Planned, Span, Transfer};
use crate::exec::copy_engines::CopyEngines;
use crate::exec::gin_collectives::GinCollectives;
use crate::exec::plans::{Hazards, Plans};
use crate::health::Health;
use crate::memory::windows::Windows;

/// The engine for the GPU, and room to lay out a group for it.
pub struct Gpu {
    pub engine: Engine,
    pub selector: Arc<Selector>,
    pub copy_engines: Option<CopyEngines>,
    pub gin: Option<GinCollectives>,
    /// How many calls have taken the copy engines.
    pub copy_engine_calls: u64,
    joined: Vec<GroupCall>,
    /// With peers on this host, and on others.
    transfers: [Vec<oxccl_gpu::Transfer>; 2],
    plans: Plans<CompiledGroup>,
    hazards: Hazards,
}

/// How a group's collectives run.
struct CompiledGroup {
    code: GroupCode,
    /// For each call, whether it can go zero-copy.
    may_share: Vec<bool>,
    /// For each call, whether a graph gains if peers map its input, and its output.
    worth_mapping: Vec<[bool; 2]>,
}

enum GroupCode {
    Parts(Vec<Part>),
    Programs(Template),
}

impl CompiledGroup {
    fn new(selector: &Selector, calls: &[Call], blocks: usize, rank: usize) -> Self {
        let mut may_share: Vec<_> = calls.iter().map(|call| !selector.joins(call)).collect();
        let mut worth_mapping = vec![[false; 2]; calls.len()];
        let code = match selector.select_group(calls, blocks, rank) {
            GroupPath::Parts(parts) => {
                for Part { calls, plan, .. } in &parts {
                    may_share[calls[0].0] = plan.zero_copy;
                    worth_mapping[calls[0].0] = touched_by_peers(plan, rank);
                }
                GroupCode::Parts(parts)
            }
            GroupPath::Programs(plan) => {
                GroupCode::Programs(Template::new(calls, plan, selector.cluster().layout(), rank))
            }
        };
        Self { code, may_share, worth_mapping }
    }
}

/// The rest of the communicator, as a launch needs it.
#[derive(Clone, Copy)]
pub struct ExecContext<'a> {
    pub windows: &'a Windows,
    pub access: &'a Access,
    pub health: &'a Health,
}

/// The calls that wait for a launch.
#[derive(Default)]
struct Pending<'a> {
    collectives: Vec<&'a Planned>,
    /// Those of the all-to-all-v calls among them.
    exchanges: Vec<&'a Transfer>,
}

impl Gpu {
    pub fn new(engine: Engine, selector: Selector, copy_engines: Option<CopyEngines>) -> Self {
        let (joined, transfers, plans, hazards) = Default::default();
        Self {
            engine,
            selector: selector.into(),
            copy_engines,
            gin: None,
            copy_engine_calls: 0,
            joined,
            transfers,
            plans,
            hazards,
        }
    }

    /// Enqueues a collective that is made alone, and is no all-to-all-v.
    ///
    /// # Safety
    /// The call must be checked for `stream`, which must be live, and its buffers valid until it has run.
    #[inline(always)]
    pub unsafe fn enqueue(&mut self, around: ExecContext<'_>, work: &Planned, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe {
            match work.usual_path {
                Path::Kernel(plan) if self.gin.is_none() && self.copy_engines.is_none() => {
                    self.engine.enqueue(&collective(work, plan, around.windows), stream)
                }
                _ if self.enqueue_apart(around, work, &[], None, &mut Pending::default())? => Ok(()),
                _ => self.launch(around, &[work], [].iter()),
            }
        }
    }

    /// Enqueues the calls of a group that have a stream.
    ///
    /// # Safety
    /// As for [`Self::enqueue`], for every call, and transfers with this rank itself must pair up.
    pub unsafe fn enqueue_group(&mut self, around: ExecContext<'_>, calls: &Calls) -> Result<()> {
        let is_ours = |transfer: &&Transfer| transfer.stream.is_some();
        let (collectives, transfers) =
            (calls.collectives.iter().filter(|work| work.stream.is_some()), calls.transfers.iter().filter(is_ours));
        let all_exchanges = calls.exchanges.iter().filter(is_ours);
        // Calls that depend on one another keep their order, so each is a launch.
        let are_joined =
            collectives.clone().nth(1).is_none() || !self.hazards.among(collectives.clone(), all_exchanges.clone());
        let (mut pending, mut exchanges) =
            (Pending::default(), calls.exchanges.chunks(2 * around.health.rank_table.members.len()));
        let mut norms = calls.norms.iter();
        // SAFETY: the caller's promises are the same.
        unsafe {
            for work in &calls.collectives {
                let own = if work.call.collective == Collective::AllToAllV {
                    exchanges.next().unwrap_or_default()
                } else {
                    &[]
                };
                let norm = (work.call.collective == Collective::AllReduceRmsNorm)
                    .then(|| &norms.next().expect("its norm").norm);
                if work.stream.is_none() || self.enqueue_apart(around, work, own, norm, &mut pending)? {
                    continue;
                }
                if !are_joined {
                    self.flush(around, &mut pending)?;
                }
                pending.collectives.push(work);
                pending.exchanges.extend(own);
            }
            let has_both = !pending.collectives.is_empty() && transfers.clone().next().is_some();
            if has_both
                && self.hazards.between(
                    pending.collectives.iter().copied(),
                    pending.exchanges.iter().copied(),
                    transfers.clone(),
                )
            {
                self.flush(around, &mut pending)?;
            }
            self.launch(around, &pending.collectives, pending.exchanges.iter().copied().chain(transfers))
        }
    }

    unsafe fn flush(&mut self, around: ExecContext<'_>, pending: &mut Pending<'_>) -> Result<()> {
        let Pending { collectives, exchanges } = std::mem::take(pending);
        // SAFETY: the caller's promises are the same.
        unsafe { self.launch(around, &collectives, exchanges.iter().copied()) }
    }

    /// Enqueues a collective behind the pending ones if its path has launches of its own, and says whether it has.
    /// `exchanges` are those of an all-to-all-v: a send to each rank, and then a receive from each.
    unsafe fn enqueue_apart(
        &mut self,
        around: ExecContext<'_>,
        work: &Planned,
        exchanges: &[Transfer],
        norm: Option<&Norm>,
        pending: &mut Pending<'_>,
    ) -> Result<bool> {
        let (stream, windows) = (work.stream.expect("the call is on the GPU"), around.windows);
        // SAFETY: the caller's promises are the same.
        unsafe {
            if let Some(norm) = norm {
                self.flush(around, pending)?;
                return match work.usual_path {
                    Path::Kernel(plan) => self.engine.enqueue_with_norm(&collective(work, plan, windows), norm, stream),
                    _ => self
                        .launch_as(work.call.fingerprint(), around, work)
                        .and_then(|()| self.engine.enqueue_norm(norm, stream)),
                }
                .map(|()| true);
            }
            let copy_engines = self.copy_engines.as_mut().filter(|_| !self.selector.goes_over_gin(&work.call));
            let offer =
                copy_engines.map(|it| it.accept(&self.engine, windows, work, exchanges, stream)).transpose()?.flatten();
            match (
                self.selector.select(&work.call, offer.is_some()),
                offer,
                self.gin.as_ref().map(|gin| gin.first_call(work)),
            ) {
                (Path::CopyEngines, Some(offer), _) => {
                    self.flush(around, pending)?;
                    self.copy_engine_calls += 1;
                    self.copy_engines.as_mut().expect("they have accepted it").enqueue(
                        &mut self.engine,
                        offer,
                        stream,
                    )?;
                }
                (Path::Gin, _, Some(first)) => {
                    self.flush(around, pending)?;
                    self.launch_as(work.call.fingerprint(), around, &first)?;
                    self.gin.as_ref().expect("it has a first call").enqueue(
                        &mut self.engine,
                        windows,
                        around.access,
                        work,
                        stream,
                    )?;
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// One launch for collectives that do not depend on one another and for transfers, as though it were in all their
    /// streams.
    unsafe fn launch<'a>(
        &mut self,
        around: ExecContext<'_>,
        collectives: &[&Planned],
        transfers: impl Iterator<Item = &'a Transfer> + Clone,
    ) -> Result<()> {
        let mut streams =
            collectives.iter().map(|work| work.stream).chain(transfers.clone().map(|one| one.stream)).flatten();
        let Some(stream) = streams.next() else { return Ok(()) };
        let mut others: Vec<Stream> = streams.filter(|&other| other != stream).collect();
        others.sort_unstable_by_key(|other| other.0);
        others.dedup();
        self.transfers.iter_mut().for_each(Vec::clear);
        // SAFETY: the caller's promises are the same.
        unsafe {
            others.iter().try_for_each(|&other| self.engine.follow(stream, other))?;
            for &Transfer { call, buffer, local_peer, .. } in transfers {
                let reader = local_peer.filter(|_| call.collective == Collective::Send);
                let is_worth_mapping = reader.is_some_and(|peer| self.engine.gains_by_pulling(peer, buffer.bytes));
                let buffer = gpu_buffer(buffer, around.windows, reader.map(|_| stream), is_worth_mapping);
                let call = Call { root: local_peer.unwrap_or(call.root), ..call };
                self.transfers[usize::from(local_peer.is_none())].push(oxccl_gpu::Transfer { call, buffer });
            }
            self.launch_laid_out(None, around, collectives, stream)?;
            others.iter().try_for_each(|&other| self.engine.follow(other, stream))
        }
    }

    /// Launches a collective that stands for another, which the ranks compare in its place.
    unsafe fn launch_as(&mut self, fingerprint: Fingerprint, around: ExecContext<'_>, work: &Planned) -> Result<()> {
        self.transfers.iter_mut().for_each(Vec::clear);
        // SAFETY: the caller's promises are the same.
        unsafe {
            self.launch_laid_out(Some(fingerprint), around, &[work], work.stream.expect("the call is on the GPU"))
        }
    }

    unsafe fn launch_laid_out(
        &mut self,
        fingerprint: Option<Fingerprint>,
        ExecContext { windows, access, health }: ExecContext<'_>,
        collectives: &[&Planned],
        stream: Stream,
    ) -> Result<()> {
        let (selector, layout) = (&*self.selector, self.selector.cluster().layout());
        let (lone, path);
        // SAFETY: the caller's promises are the same.
        unsafe {
            let collectives = match *collectives {
                [] => Collectives::None,
                [work @ &Planned { usual_path: Path::Kernel(plan), .. }] => {
                    // The engine takes the fingerprint from the call, and the lengths from the plan.
                    let call = fingerprint.and_then(Fingerprint::call).unwrap_or(work.call);
                    lone = oxccl_gpu::Collective { call, ..collective(work, plan, windows) };
                    Collectives::Lone(&lone)
                }
                _ => {
                    let (blocks, rank) = (most_blocks(collectives), health.rank_table.rank);
                    let make = |calls: &[Call]| CompiledGroup::new(selector, calls, blocks, rank);
                    let own;
                    (own, path) =
                        self.plans.get((selector, health), collectives.iter().map(|work| work.carried()), blocks, make);
                    self.joined.clear();
                    self.joined.extend(collectives.iter().enumerate().map(|(number, work)| {
                        let shareable_in = path.may_share[number].then_some(stream);
                        let [input, output] = gpu_buffers(work, windows, shareable_in, path.worth_mapping[number]);
                        GroupCall { call: work.carried(), input, output, scale: work.scale }
                    }));
                    match &path.code {
                        GroupCode::Parts(parts) => Collectives::Parts(fingerprint.unwrap_or(own), parts, &self.joined),
                        GroupCode::Programs(template) => {
                            Collectives::Planned(fingerprint.unwrap_or(own), template, &self.joined, layout)
                        }
                    }
                }
            };
            let crosses_hosts =
                matches!(collectives, Collectives::Planned(..)) && layout.hosts() > 1 || !self.transfers[1].is_empty();
            self.engine.enqueue_group(collectives, [&self.transfers[0], &self.transfers[1]], stream)?;
            if let Some(proxy) = access.proxy.as_ref().filter(|_| crosses_hosts) {
                let device = self.engine.device();
                match device.capture_id(stream)? {
                    Some(_) => device.keep_with_capture(stream, Box::new(proxy.handle().expect_kernels()))?,
                    None => proxy.handle().kernel_enqueued(),
                }
            }
        }
        Ok(())
    }
}

/// A group takes as many blocks as its least capped call may.
pub fn most_blocks(collectives: &[&Planned]) -> usize {
    collectives.iter().map(|work| work.most_blocks).max().unwrap_or(usize::MAX)
}

/// # Safety
/// The stream must be live.
#[inline]
unsafe fn gpu_buffer(span: Span, windows: &Windows, shareable_in: Option<Stream>, is_worth_mapping: bool) -> Buffer {
    let find = |stream| {
        // SAFETY: the caller's promise is the same.
        windows
            .locate(span.address, span.bytes, true)
            .or_else(|| unsafe { windows.buffers.offer(span, stream, is_worth_mapping) })
    };
    Buffer { address: span.address as u64, window: shareable_in.filter(|_| span.bytes > 0).and_then(find) }
}

/// # Safety
/// The stream must be live.
#[inline]
unsafe fn gpu_buffers(
    work: &Planned,
    windows: &Windows,
    shareable_in: Option<Stream>,
    worth_mapping: [bool; 2],
) -> [Buffer; 2] {
    // SAFETY: the caller's promise is the same.
    let buffer = |span, is_worth_mapping| unsafe { gpu_buffer(span, windows, shareable_in, is_worth_mapping) };
    [buffer(work.input, worth_mapping[0]), buffer(work.output, worth_mapping[1])]
}

/// # Safety
/// The call's stream must be live.
#[inline]
unsafe fn collective(work: &Planned, plan: Plan, windows: &Windows) -> oxccl_gpu::Collective {
    let touched = touched_by_peers(&plan, windows.buffers.local_rank);
    // SAFETY: the caller's promise is the same.
    let [input, output] = unsafe { gpu_buffers(work, windows, work.stream.filter(|_| plan.zero_copy), touched) };
    oxccl_gpu::Collective { call: work.call, plan, input, output, scale: work.scale }
}
