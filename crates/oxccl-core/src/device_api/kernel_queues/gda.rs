//! Makes GDA's queues: picks a rank's NIC, and connects a queue pair for each context and each rank.

use std::sync::Arc;
use std::{fmt, io};

use oxccl_bootstrap::Failure;
use oxccl_gpu::device_api::PinnedPages;
use oxccl_gpu::driver::Device;
use oxccl_transport::Span;
use oxccl_transport::verbs::Survey;
use oxccl_transport::verbs::mlx5::{Address, DirectQueue, Gpu, GpuPages, Mlx5};
use parking_lot::Mutex;

use super::Settled;
use crate::access::driven::{Driven, Engine};
use crate::access::registry::Registry;
use crate::communicator::state::{CommState, engine_of, settle_complaints};
use crate::communicator::window::register_window;
use crate::config::settings::Settings;
use crate::config::values::GpuDirectLevel;
use crate::memory::windows::{RegisteredWindow, has_slot};
use crate::port::nics::{NoRdma, fastest, nearest, usable_ports};

/// So many fit into one rank's part of an all-gather.
const ADDRESSES_AT_ONCE: usize = 48;

/// Why a rank has no NIC for GDA.
#[derive(Debug)]
pub enum NoGda {
    /// Its NICs, by name, are of other makers.
    OtherMake(String),
    /// Any other reason.
    Unusable(String),
}

impl fmt::Display for NoGda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OtherMake(names) => write!(f, "kernels can drive only mlx5 NICs, and not {names}"),
            Self::Unusable(reason) => f.write_str(reason),
        }
    }
}

struct ForNic(Arc<dyn Device>);

impl Gpu for ForNic {
    fn allocate(&self, bytes: usize) -> io::Result<GpuPages> {
        let pages = PinnedPages::take(&self.0, bytes).map_err(io::Error::other)?;
        let (on_host, bytes) = (pages.words().as_ptr().expose_provenance(), size_of_val(pages.words()));
        Ok(GpuPages { on_host, on_gpu: pages.address(), bytes, owner: Box::new(pages) })
    }

    fn map_registers(&self, page: Span) -> io::Result<u64> {
        // SAFETY: the page is the NIC's, which is never closed.
        unsafe { self.0.pin_registers(page.address as _, page.bytes) }.map_err(|error| {
            let remedy = "NVIDIA's driver needs PeerMappingOverride=1, and AMD's must be the one from ROCm";
            io::Error::other(format!("cannot map the NIC's doorbell for the GPU: {error}; {remedy}"))
        })
    }
}

/// The NIC for the rank that has this number on its host. Each is opened once for a GPU, and stays open.
pub fn find_nic(settings: &Settings, device: &Arc<dyn Device>, local_rank: usize) -> Result<&'static Mlx5, NoGda> {
    static OPENED: Mutex<Vec<(Arc<dyn Device>, &Mlx5)>> = Mutex::new(Vec::new());
    let unusable = |reason: &dyn fmt::Display| NoGda::Unusable(reason.to_string());
    if settings.no_rdma {
        return Err(unusable(&NoRdma::Disabled));
    }
    if settings.gpu_direct_level == GpuDirectLevel::Loc {
        return Err(unusable(&"NCCL_NET_GDR_LEVEL keeps NICs from GPU memory"));
    }
    // libibverbs is asked even if the kernel lists no device, since it may have one in software.
    let survey = usable_ports(settings);
    let survey = survey.map_err(|reason| unusable(if Survey::has_devices() { &reason } else { &NoRdma::NoDevice }))?;
    let (ports, others): (Vec<_>, Vec<_>) = survey.ports.into_iter().partition(Mlx5::supports);
    if ports.is_empty() {
        return Err(NoGda::OtherMake(others.iter().map(|port| &*port.name).collect::<Vec<_>>().join(", ")));
    }
    let mut ports = fastest(ports);
    let names: Vec<_> = ports.iter().map(|port| (&*port.name, None)).collect();
    let (near, warning) = nearest(&names, settings, Some(&device.info().bus_id));
    warning.inspect(|warning| tracing::info!("for GDA, {warning}"));
    let (port, mut opened) = (ports.swap_remove(near[local_rank % near.len()]), OPENED.lock());
    let is_it = |(gpu, nic): &&(_, &Mlx5)| Arc::ptr_eq(gpu, device) && nic.port().to_string() == port.to_string();
    if let Some(&(_, nic)) = opened.iter().find(is_it) {
        return Ok(nic);
    }
    let nic = Mlx5::open(port, Box::new(ForNic(device.clone()))).map_err(|error| unusable(&error))?;
    opened.push((device.clone(), nic));
    Ok(nic)
}

/// With all ranks: finds their NICs, and registers their windows. False if some NIC is of another make.
pub fn open_registry(state: &mut CommState, settings: &Settings) -> Settled<bool> {
    if state.access.registry.is_some() {
        return Ok(Ok(true));
    }
    let found = find_nic(settings, engine_of(state).device(), state.local.rank());
    let complaint = |of_make: bool| {
        found.as_ref().err().filter(|why| matches!(why, NoGda::OtherMake(_)) == of_make).map(ToString::to_string)
    };
    if let Some(reason) = settle_complaints(state, "look for NICs for GDA", complaint(false))? {
        return Ok(Err(reason));
    }
    if let Some(reason) = settle_complaints(state, "compare NICs for GDA", complaint(true))? {
        if state.access.reach.rank == 0 {
            tracing::warn!("GIN uses its proxy, and not GDA: {reason}");
        }
        return Ok(Ok(false));
    }
    let nic = found.expect("no rank has complained");
    tracing::info!("the kernels of rank {} drive {}", state.access.reach.rank, nic.port());
    state.access.registry = Some(Registry::new(nic, engine_of(state), state.access.reach.size)?);
    register_windows(state).map(|()| Ok(true))
}

/// With all ranks: opens the windows that they all still have to the NICs.
fn register_windows(state: &mut CommState) -> Result<(), Failure> {
    let held = state.all_gather("compare windows for GDA", &state.windows.held_slots())?;
    state.windows.registered.sort_by_key(|window| window.id.serial);
    let is_everywhere = |window: &&RegisteredWindow| held.iter().all(|slots| has_slot(slots, window.id.slot));
    state.windows.registered.iter().filter(is_everywhere).try_for_each(|window| register_window(state, window))?;
    let CommState { windows, access, gpu: Some(gpu), .. } = state else { return Ok(()) };
    windows.registered.iter().filter(|it| it.on_gpu).try_for_each(|window| access.describe(window, &gpu.engine))
}

/// With all ranks, whose registry is open and has the window of the resources with that key.
pub fn connect(state: &CommState, contexts: usize, depth: usize, resource_key: u64) -> Settled<Vec<Driven>> {
    let (reach, registry) = (state.access.reach, state.access.registry.as_ref().expect("it has been opened"));
    let made = registry.obstacle(resource_key).map_or(Ok(()), Err).and_then(|()| {
        let made: io::Result<Vec<_>> = (0..contexts * reach.size).map(|_| registry.nic.queue(depth)).collect();
        made.map_err(|error| error.to_string())
    });
    if let Some(reason) = settle_complaints(state, "make queue pairs for GDA", made.as_ref().err().cloned())? {
        return Ok(Err(reason));
    }
    let (made, mut complaint) = (made.expect("no rank has complained"), None);
    for (batch, offered) in made.chunks(ADDRESSES_AT_ONCE).enumerate() {
        let addresses: Vec<Address> = offered.iter().map(DirectQueue::address).collect();
        let offers = state.all_gather("swap queue pairs for GDA", &addresses)?;
        // Each rank's queue pair of this number is for this rank, in the context that the number gives.
        let first = batch * ADDRESSES_AT_ONCE;
        for number in (first..first + offered.len()).filter(|number| number % reach.size == reach.rank) {
            let mut row = made[number - reach.rank..].iter().zip(&offers);
            complaint = complaint.or_else(|| row.find_map(|(own, offer)| own.connect(&offer[number - first]).err()));
        }
    }
    let complaint = complaint.map(|error| error.to_string());
    let drive = |(number, queue)| Driven { peer: number % reach.size, engine: Engine::Nic(queue) };
    Ok(match settle_complaints(state, "connect queue pairs for GDA", complaint)? {
        Some(reason) => Err(reason),
        None => Ok(made.into_iter().enumerate().map(drive).collect()),
    })
}
