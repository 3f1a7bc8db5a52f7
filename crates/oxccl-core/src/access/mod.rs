//! All that reaches a rank's windows apart from its collectives: its users' kernels, and its proxy thread.

pub mod driven;
pub mod kernel_queues;
pub mod reach;
pub mod registry;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::Zeroable;
use oxccl_bootstrap::{Failure, LocalComm};
use oxccl_gpu::device_api::{Flat, FlatWindow, MulticastWindow, PinnedPages, WindowHead, WindowTable};
use oxccl_gpu::driver::Device;
use oxccl_gpu::{Allocation, Engine};
use oxccl_plan::HostLayout;

use self::kernel_queues::KernelQueues;
use self::reach::Reach;
use self::registry::Registry;
use crate::config::log::logged;
use crate::health::Health;
use crate::memory::Span;
use crate::memory::windows::{RegisteredWindow, WindowId, Windows};
use crate::port::remote_signals::RemoteSignals;
use crate::{Config, port};
use oxccl_proxy::{NvidiaRings, Proxy, Region};
use oxccl_transport::Transport;
use oxccl_transport::tcp::Tcp;

/// The memory of a device communicator that has not been destroyed.
pub struct Held {
    pub window: WindowId,
    /// Their engines write to the memory, so they go first.
    pub queues: Option<KernelQueues>,
    pub _memory: Allocation,
    pub rings: Option<Arc<PinnedPages>>,
    pub nvidia_rings: Vec<NvidiaRings>,
    /// Keeps the proxy looking at them.
    pub expected: Option<oxccl_proxy::KernelsExpected>,
}

/// The proxy goes first, so that it has stopped before anything is freed.
pub struct Access {
    /// There is one once the communicator spans hosts, or uses GIN or the copy engines.
    pub proxy: Option<Proxy>,
    /// What `NCCL_NET` calls the transport between hosts.
    pub network: Option<String>,
    pub remote: Option<RemoteSignals>,
    pub reach: Reach,
    /// Made with the first window on the GPU.
    pub table: Option<WindowTable>,
    pub device_comms: Vec<Held>,
    /// What the windows of expert buffers need, which must outlast their kernels and graphs.
    pub kept: Vec<(WindowId, Box<dyn Send>)>,
    /// Those of them whose buffers have been dropped, each with what its graphs hold.
    pub dropped: Vec<(WindowId, Weak<()>)>,
    pub registry: Option<Registry>,
    /// Whether windows get multicast mappings.
    pub uses_multicast: bool,
    /// Whether the proxy has its sockets within this host.
    pub has_local_sockets: bool,
    /// Whether a device communicator has been made for kernels that were built with NVIDIA's headers.
    pub has_nvidia_kernels: bool,
    is_in_rack: bool,
    is_settled: bool,
}

impl Access {
    /// With all ranks, which must pass a barrier before they use it. The local communicator and the layout are those of
    /// the GPUs.
    pub fn new(
        local: &LocalComm,
        layout: &HostLayout,
        health: &Arc<Health>,
        engine: Option<&Engine>,
        config: &Config,
    ) -> Result<Self, Failure> {
        let (settings, device) = (&config.settings, engine.map(Engine::device));
        let mut access = Self {
            proxy: None,
            network: None,
            remote: None,
            reach: Reach::new(local, layout, health, engine, settings)?,
            table: None,
            device_comms: Vec::new(),
            kept: Vec::new(),
            dropped: Vec::new(),
            registry: None,
            uses_multicast: false,
            has_local_sockets: false,
            has_nvidia_kernels: false,
            is_in_rack: local.is_rack(),
            is_settled: false,
        };
        if let Some(control_plane) = &health.control_plane {
            let choose = || port::transport::choose(control_plane, settings, device.map(|it| it.info()));
            let network = config.transport.clone().map_or_else(choose, |given| Ok(given.into()))?;
            access.network = Some(network.transport.name());
            let proxy = access.proxy.insert(port::start(health, network, device)?);
            access.remote = Some(RemoteSignals::new(proxy, control_plane.rank(), control_plane.size(), engine)?);
        }
        Ok(access)
    }

    /// Starts the proxy of a communicator on one host, unless it has one.
    pub fn ensure_proxy(
        &mut self,
        windows: &[RegisteredWindow],
        health: &Arc<Health>,
        device: &Arc<dyn Device>,
    ) -> Result<&Proxy, Failure> {
        if self.proxy.is_none() {
            let sockets: Arc<dyn Transport> = Arc::new(Tcp::new(0));
            self.proxy = Some(port::start(health, sockets.into(), Some(device))?);
            windows.iter().for_each(|window| self.add_region(window, Some(device)));
        }
        Ok(self.proxy.as_ref().expect("it has just been started"))
    }

    /// A window in host memory has no parts on the other hosts of a rack.
    pub fn lsa_parts<'w>(&self, window: &'w RegisteredWindow) -> Option<&'w [Span]> {
        let (parts, _) = window.shared.as_ref().ok().filter(|_| window.on_gpu || !self.is_in_rack)?;
        Some(&parts[self.reach.first_local_rank..][..self.reach.lsa_size])
    }

    fn add_region(&self, window: &RegisteredWindow, device: Option<&Arc<dyn Device>>) {
        let Some(proxy) = &self.proxy else { return };
        let span = |&Span { address, bytes }| oxccl_proxy::Span { address, bytes };
        let parts = self.lsa_parts(window).unwrap_or_default().iter().map(span).collect();
        let (key, own) = (window.id.key(), span(&window.own));
        let gpu = device.filter(|_| window.on_gpu);
        // SAFETY: whoever registers memory keeps it until the window is withdrawn, or the proxy has stopped.
        let region = unsafe { Region::window(own, window.on_gpu, parts) }
            .with_registration(port::register_window(proxy, key, own, gpu))
            .in_context(gpu.is_some_and(|gpu| port::mapping_around(&**gpu, own).is_none()));
        proxy.add_region(key, region);
    }

    /// With all ranks of `local`: makes a new window known to kernels and to the proxy.
    pub fn publish(
        &mut self,
        window: &mut RegisteredWindow,
        local: &LocalComm,
        engine: Option<&Engine>,
    ) -> Result<(), Failure> {
        if let Some(engine) = engine.filter(|_| window.on_gpu) {
            if self.uses_multicast {
                self.add_multicast(window, local, engine)?
                    .unwrap_or_else(|reason| window.warn_of_no_multicast(&reason));
            }
            self.describe(window, engine)?;
            self.warn_unless_flat(window);
        }
        self.add_region(window, engine.map(Engine::device));
        Ok(())
    }

    /// With all ranks of `local`. The inner error is the same on all of them.
    pub fn add_multicast(
        &mut self,
        window: &mut RegisteredWindow,
        local: &LocalComm,
        engine: &Engine,
    ) -> Result<Result<(), String>, Failure> {
        if window.multicast.is_none() {
            match MulticastWindow::new(engine.device(), local, window.own.address as u64, window.own.bytes)? {
                Ok(multicast) => window.multicast = Some(multicast),
                Err(reason) => return Ok(Err(reason)),
            }
        }
        self.describe(window, engine).map(Ok)
    }

    pub fn describe(&mut self, window: &RegisteredWindow, engine: &Engine) -> Result<(), Failure> {
        let Reach { rank, size, lsa_rank, lsa_size, .. } = self.reach;
        if self.table.is_none() {
            self.table = Some(WindowTable::new(engine, rank - lsa_rank..rank - lsa_rank + lsa_size, size)?);
        }
        let pair = |part: &Span| [part.address as u64, part.bytes as u64];
        let mut parts = self.lsa_parts(window).map_or(vec![[0; 2]; lsa_size], |parts| parts.iter().map(pair).collect());
        parts[lsa_rank] = pair(&window.own);
        let ([start, bytes], flat) = (parts[lsa_rank], self.flatten(window));
        let head = WindowHead {
            flat_base: flat.base,
            stride_4g: flat.stride_4g,
            multimem_4k: flat.multimem_4k,
            gin_handles: [window.id.key() + 1; 4],
            segments: 1,
            start,
            bytes,
            multimem: window.multicast.as_ref().map_or(0, |multicast| multicast.start),
            key: window.id.key(),
            lsa_rank: lsa_rank as u32,
            world_rank: rank as u32,
            ..self.empty_head(window)
        };
        Ok(self.table.as_mut().expect("it was made above").set(engine, window.id.slot, head, &parts)?)
    }

    /// How NVIDIA's kernels find a window that has been described.
    pub fn flatten(&mut self, window: &RegisteredWindow) -> FlatWindow {
        let Reach { lsa_rank, first_local_rank, .. } = self.reach;
        let flat = window.flat.map(|flat| Flat { base: flat.base + (first_local_rank * flat.stride) as u64, ..flat });
        let multimem = window.multicast.as_ref().map_or(0, |multicast| multicast.start);
        self.table.as_mut().expect("there is a window").flatten(window.own.address as u64, lsa_rank, flat, multimem)
    }

    pub fn warn_unless_flat(&self, window: &RegisteredWindow) {
        if self.has_nvidia_kernels && window.on_gpu && window.flat.is_none() && self.reach.lsa_size > 1 {
            let (address, need) = (window.own.address, "at the same offset in memory from ncclMemAlloc on all ranks");
            logged(|| {
                tracing::warn!(
                    "NVIDIA's kernels fault on peers' parts of the window at {address:#x}: it must be {need}"
                )
            });
        }
    }

    fn empty_head(&self, window: &RegisteredWindow) -> WindowHead {
        let registrations = self.registry.as_ref().map_or(0, |registry| registry.row(window.id));
        WindowHead { registrations, ..WindowHead::zeroed() }
    }

    /// Ends the proxy's use of a window, after what kernels have asked of it, and hides it from `ncclFindWindow`.
    pub fn withdraw(&mut self, window: &RegisteredWindow, engine: Option<&Engine>) {
        if let Some(proxy) = &self.proxy {
            proxy.remove_region(window.id.key());
        }
        self.device_comms.iter().filter_map(|held| held.queues.as_ref()).for_each(KernelQueues::drain);
        self.registry.iter().zip(engine).for_each(|(registry, engine)| registry.withdraw(window.id, engine));
        let empty = self.empty_head(window);
        if let Some((table, engine)) = self.table.as_mut().zip(engine).filter(|_| window.on_gpu)
            && let Err(error) = table.set(engine, window.id.slot, empty, &[])
        {
            logged(|| tracing::debug!("while giving up a window: {error}"));
        }
    }

    /// For a rank that is about to leave in good order: has its puts delivered.
    pub fn settle(&mut self) {
        // A failure has ended them too.
        let _ = self.proxy.as_ref().map(Proxy::deliver);
        self.device_comms.iter().filter_map(|held| held.queues.as_ref()).for_each(KernelQueues::drain);
        self.is_settled = true;
    }

    /// Stops the proxy. Nobody knows whom users' kernels wait for, so an abort among them fails all ranks.
    pub fn leave(&mut self, health: &Health) {
        if !self.is_settled && !self.device_comms.is_empty() {
            health.control_block.fail(health.rank_table.abortion());
        }
        self.proxy = None;
        self.device_comms.iter_mut().filter_map(|held| held.queues.as_mut()).for_each(KernelQueues::retire);
        self.registry.iter().for_each(Registry::close);
    }

    /// What must outlast this rank's graphs. Users' kernels are in streams that the library does not know, so where
    /// some may be running, all is first held until the GPU has been idle.
    pub fn remains(self, windows: Windows, engine: &Engine, has_gin_collectives: bool) -> Box<dyn Send> {
        // The collectives over GIN have one, but the engine counts their kernels.
        let has_kernels = self.device_comms.len() > usize::from(has_gin_collectives);
        let rings: Vec<_> = self.device_comms.iter().flat_map(|held| held.nvidia_rings.clone()).collect();
        let remains = Arc::new(parking_lot::Mutex::new((self, windows, engine.device_status().clone())));
        if has_kernels {
            let (device, held) = (engine.device().clone(), remains.clone());
            let discarding = (!rings.is_empty()).then(|| keep_discarding(rings));
            oxccl_gpu::driver::finish_in_background(move || match (device.await_kernels(), discarding) {
                (Ok(()), _) => drop(held),
                (Err(_), _) => std::mem::forget(held),
            });
        }
        Box::new(remains)
    }
}

/// Makes room in rings that have no proxy any more, until the result is dropped.
fn keep_discarding(rings: Vec<NvidiaRings>) -> mpsc::Sender<()> {
    let (sender, end) = mpsc::channel();
    let discard = move || {
        while end.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
            rings.iter().for_each(|rings| _ = rings.discard());
        }
    };
    if let Err(error) = oxccl_os::spawn("oxccl-discard", discard) {
        logged(|| tracing::warn!("a kernel that waits for room in a GIN queue will not end: {error}"));
    }
    sender
}
