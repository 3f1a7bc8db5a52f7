//! Alltoall and allreduce over GIN, where `NCCL_ALGO` names it or the selector finds it cheaper.
//!
//! - **The call alone decides**, so all ranks take the same path wherever their buffers are.
//! - **Nothing is set up unless some call would use it.**
//! - **A call of one element goes first**, by the usual path and with the real call's fingerprint. So a mismatch, a
//!   late rank or one that has left is found and named as always, before any peer's buffer is touched.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, FailureKind, name_ranks};
use oxccl_gpu::device_api::{DevComm, GinLauncher, RESOURCE_UNIT};
use oxccl_gpu::driver::{self, Stream};
use oxccl_gpu::{Buffer, Engine};
use oxccl_plan::cluster::{GIN_BLOCKS, GIN_COLLECTIVES, GinBackEnd, GinMeans, NetworkCosts};
use oxccl_plan::{Call, Collective, GinWish, MAX_RANKS, Selector};
use oxccl_transport::verbs::mlx5::Mlx5;

use crate::access::Access;
use crate::config::settings::Settings;
use crate::device_api::kernel_queues::find_nic;
use crate::device_api::{Resource, engine_of, gin_type_of, settle_complaints, try_device_comm};
use crate::exec::check::{Planned, Span};
use crate::exec::network::filter;
use crate::health::watchdog::{Hops, Watch};
use crate::memory::windows::Windows;
use crate::{Communicator, DeviceRequirements, GinType, Result};

/// Whether a rank forces GIN for allreduce, and for alltoall.
pub type Wishes = [bool; 2];

pub fn wishes(settings: &Settings) -> Wishes {
    let filter = filter(settings);
    GIN_COLLECTIVES.map(|collective| filter.gin(collective) == GinWish::Forced)
}

pub fn compare_wishes(all: &[Wishes]) -> std::result::Result<(), Failure> {
    let unlike: Vec<_> = (0..all.len()).filter(|&rank| all[rank] != all[0]).collect();
    let message = || format!("NCCL_ALGO names GIN for other collectives on {} than on rank 0", name_ranks(&unlike));
    if unlike.is_empty() { Ok(()) } else { Err(Failure::new(FailureKind::InvalidUsage, unlike.clone(), message())) }
}

/// What the selector may count on for the rank that has this number on its host, before anything has been tried.
fn offer(settings: &Settings, engine: &oxccl_gpu::Engine, local_rank: usize) -> Option<GinMeans> {
    if engine.is_through_host() {
        return None;
    }
    let kind = settings.gin_type.filter(|&number| number != -1).map(|number| gin_type_of(number, ""));
    match kind.unwrap_or(Ok(GinType::CopyEngine)).ok()? {
        GinType::Gda if settings.has_kernel_queues => find_nic(settings, engine.device(), local_rank).ok().map(by_nic),
        GinType::Gda => None,
        GinType::Proxy => Some(without_nic(GinBackEnd::Proxy)),
        GinType::CopyEngine => Some(without_nic(GinBackEnd::CopyEngine)),
    }
}

fn by_nic(nic: &Mlx5) -> GinMeans {
    let nic_byte = NetworkCosts::of_transport(Some(nic.port().gigabits()), true).byte;
    GinMeans { back_end: GinBackEnd::Gda, nic_byte }
}

fn without_nic(back_end: GinBackEnd) -> GinMeans {
    GinMeans { back_end, nic_byte: 0.0 }
}

/// What a device communicator has turned out to run on.
fn means_of(device_comm: &DevComm, access: &Access) -> GinMeans {
    match &access.registry {
        Some(registry) => by_nic(registry.nic),
        None if device_comm.lsa_back_end == GinType::Proxy as u32 => without_nic(GinBackEnd::Proxy),
        None if device_comm.kernel_queues > 0 => without_nic(GinBackEnd::Sdma),
        None => without_nic(GinBackEnd::CopyEngine),
    }
}

/// One rank's way to run collectives over GIN.
pub struct GinCollectives {
    launcher: GinLauncher,
    selector: Arc<Selector>,
    ranks: usize,
    _hops: Watch<Hops>,
}

/// With all ranks of a new communicator, whose wishes are alike.
pub fn connect(comm: &Communicator) -> Result<()> {
    let (shared, reach, fail) = (&*comm.0, comm.0.reach, |failure| comm.0.health.fail_here(failure));
    let is_forced = wishes(&shared.config.settings).contains(&true) && reach.size > 1;
    let offered = {
        let state = shared.lock_even_if_failed()?;
        let Some(gpu) = &state.gpu else { return Ok(()) };
        // A user who has asked for the copy engines wants no kernels.
        let own = gpu
            .copy_engines
            .is_none()
            .then(|| offer(&shared.config.settings, &gpu.engine, state.team.rank()))
            .flatten();
        let all = state.control_plane.as_ref().map(|control_plane| control_plane.all_gather("offer GIN", &own));
        all.transpose().map_err(fail)?.and_then(GinMeans::common)
    };
    if !is_forced && !offered.is_some_and(|means| shared.selector(true).with_gin(means).uses_gin()) {
        return Ok(());
    }
    let obstacle = (reach.obstacle.map(String::from))
        .or_else(|| reach.gin_type().is_none().then(|| "NCCL_GIN_TYPE is 0".into()))
        .or_else(|| (reach.size > MAX_RANKS).then(|| format!("there are more than {MAX_RANKS} ranks")));
    if let Some(reason) = settle_complaints(&*shared.lock()?, "ask for GIN", obstacle).map_err(fail)? {
        tracing::info!("no collective uses GIN: {reason}");
        return Ok(());
    }
    let blocks = shared.selector(true).cluster().channels().min(GIN_BLOCKS);

    let wanted =
        DeviceRequirements { gin_signals: reach.size as u32, gin_contexts: blocks as u32, ..Default::default() };
    let buffer = Resource { bytes: GinLauncher::buffer_bytes(blocks), ..Resource::default() };
    let (device_comm, granted) = match try_device_comm(comm, &wanted, &[buffer])? {
        Ok(created) => created,
        Err(refusal) if is_forced => return Err(refusal),
        Err(refusal) => {
            if reach.rank == 0 {
                tracing::warn!("no collective uses GIN, although some would be faster: {refusal}");
            }
            return Ok(());
        }
    };
    let mut state = shared.lock()?;
    let launcher = GinLauncher::load(
        engine_of(&state),
        device_comm,
        granted[0].buffer as usize * RESOURCE_UNIT,
        shared.selector(true).cluster().layout(),
    );
    let launcher = launcher.map_err(|error| fail(error.into()))?;
    let means = state.all_gather("finish setting up collectives over GIN", &means_of(&device_comm, &state.access));
    let means = GinMeans::common(means.map_err(fail)?.into_iter().map(Some)).expect("all have one back end");
    let selector = shared.gin.get_or_init(|| Arc::new(shared.selector(true).with_gin(means)));
    let hops =
        shared.health.watches.add(Some(Hops::new(shared.health.clone(), engine_of(&state).device_status().clone())));
    let gpu = state.gpu.as_mut().expect("there is a device API");
    gpu.selector = selector.clone();
    gpu.gin = Some(GinCollectives { launcher, selector: selector.clone(), ranks: reach.size, _hops: hops });
    let when = if is_forced { "where NCCL_ALGO names it" } else { "where that is predicted to be faster" };
    tracing::info!("collectives use GIN {when}, with back end {} and {blocks} blocks", means.back_end.name());
    Ok(())
}

impl GinCollectives {
    /// The call of one element that must go before `work`.
    pub fn first_call(&self, work: &Planned) -> Planned {
        let segments = if work.call.collective == Collective::AllToAll { self.ranks } else { 1 };
        let (call, bytes) = (Call { count: 1, max_blocks: 0, ..work.call }, segments * work.call.data_type.size());
        let [input, output] = self.launcher.spare_rows().map(|address| Span { address: address as usize, bytes });
        Planned { call, usual_path: self.selector.usual_path(&call), input, output, most_blocks: usize::MAX, ..*work }
    }

    /// # Safety
    /// The call must be checked, its buffers valid until it has run, and its first call the engine's last launch.
    pub unsafe fn enqueue(
        &self,
        engine: &mut Engine,
        windows: &Windows,
        access: &Access,
        work: &Planned,
        stream: Stream,
    ) -> driver::Result<()> {
        let is_reachable = |&(slot, _): &(usize, usize)| {
            let window = windows.registered.iter().find(|window| window.id.slot == slot).expect("it has been located");
            access.registry.as_ref().is_none_or(|registry| registry.obstacle(window.id.key()).is_none())
        };
        let buffer = |span: Span| Buffer {
            address: span.address as u64,
            window: windows.locate(span.address, span.bytes, true).filter(is_reachable),
        };
        // SAFETY: the caller's promises are the same.
        unsafe { self.launcher.enqueue(engine, &work.call, [work.input, work.output].map(buffer), stream) }
    }
}
