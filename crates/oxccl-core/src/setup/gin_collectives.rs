//! Set-up of collectives over GIN, which happens only if some call would use it.

use std::sync::Arc;

use oxccl_gpu::device_api::{DevComm, GinLauncher, RESOURCE_UNIT};
use oxccl_plan::cluster::{GIN_BLOCKS, GIN_RANKS, GinBackEnd, GinResources, NetworkCosts};
use oxccl_transport::verbs::mlx5::Mlx5;

use crate::access::Access;
use crate::access::reach::gin_type_of;
use crate::communicator::state::{engine_of, settle_complaints};
use crate::config::settings::Settings;
use crate::device_api::kernel_queues::find_nic;
use crate::device_api::{Resource, try_device_comm};
use crate::exec::gin_collectives::{GinCollectives, wishes};
use crate::health::watchdog::Hops;
use crate::{Communicator, DeviceRequirements, GinType, Result};

/// What the selector may count on for the rank that has this number on its host, before anything has been tried.
fn offer(settings: &Settings, engine: &oxccl_gpu::Engine, local_rank: usize) -> Option<GinResources> {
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

fn by_nic(nic: &Mlx5) -> GinResources {
    let nic_byte = NetworkCosts::of_transport(Some(nic.port().gigabits()), true).byte;
    GinResources { back_end: GinBackEnd::Gda, nic_byte }
}

fn without_nic(back_end: GinBackEnd) -> GinResources {
    GinResources { back_end, nic_byte: 0.0 }
}

/// What a device communicator has turned out to run on.
fn resources_of(device_comm: &DevComm, access: &Access) -> GinResources {
    match &access.registry {
        Some(registry) => by_nic(registry.nic),
        None if device_comm.lsa_back_end == GinType::Proxy as u32 => without_nic(GinBackEnd::Proxy),
        None if device_comm.kernel_queues > 0 => without_nic(GinBackEnd::Sdma),
        None => without_nic(GinBackEnd::CopyEngine),
    }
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
            .then(|| offer(&shared.config.settings, &gpu.engine, state.local.rank()))
            .flatten();
        let all = state.control_plane.as_ref().map(|control_plane| control_plane.all_gather("offer GIN", &own));
        all.transpose().map_err(fail)?.and_then(GinResources::common)
    };
    if !is_forced && !offered.is_some_and(|resources| shared.selector(true).with_gin(resources).uses_gin()) {
        return Ok(());
    }
    let obstacle = (reach.obstacle.map(String::from))
        .or_else(|| reach.gin_type().is_none().then(|| "NCCL_GIN_TYPE is 0".into()))
        .or_else(|| (reach.size > GIN_RANKS).then(|| format!("there are more than {GIN_RANKS} ranks")));
    if let Some(reason) = settle_complaints(&*shared.lock()?, "ask for GIN", obstacle).map_err(fail)? {
        tracing::info!("no collective uses GIN: {reason}");
        return Ok(());
    }
    let blocks = shared.selector(true).cluster().blocks().min(GIN_BLOCKS);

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
    let resources =
        state.all_gather("finish setting up collectives over GIN", &resources_of(&device_comm, &state.access));
    let resources =
        GinResources::common(resources.map_err(fail)?.into_iter().map(Some)).expect("all have one back end");
    let selector = shared.gin.get_or_init(|| Arc::new(shared.selector(true).with_gin(resources)));
    let hops =
        shared.health.watches.add(Some(Hops::new(shared.health.clone(), engine_of(&state).device_status().clone())));
    let gpu = state.gpu.as_mut().expect("there is a device API");
    gpu.selector = selector.clone();
    gpu.gin = Some(GinCollectives { launcher, selector: selector.clone(), ranks: reach.size, _hops: hops });
    let when = if is_forced { "where NCCL_ALGO names it" } else { "where that is predicted to be faster" };
    tracing::info!("collectives use GIN {when}, with back end {} and {blocks} blocks", resources.back_end.name());
    Ok(())
}
