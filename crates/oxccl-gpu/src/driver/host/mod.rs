//! A stand-in for a machine with several GPUs, for tests. It compiles kernels as C++ for the host, and runs each
//! resident block on a thread and the block's threads as fibers, in seeded order.
//!
//! It is strict where a GPU is: streams are asynchronous, few blocks are resident, an unmapped address faults, a first
//! load and an unpin wait for the kernels launched so far, and a capture refuses what CUDA refuses. It shows logic, not
//! memory ordering or speed. `prelude.h` has what kernels may assume.

mod addresses;
mod compile;
mod connection;
mod device;
mod graph;
mod kernel;
mod link_faults;
mod multicast;
mod op;
mod physical;
mod pool;
mod scheduler;
mod streams;
mod traffic;

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use self::addresses::Addresses;
use self::device::HostDevice;
pub use self::link_faults::LinkFaults;
use self::physical::Handles;
use self::scheduler::Scheduler;
use self::streams::Streams;
pub use self::traffic::Traffic;
use super::{Device, Driver, DriverError, Result};

const GRANULARITY: usize = 64 << 10;
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;

/// The machine to simulate.
#[derive(Clone, Debug)]
pub struct HostOptions {
    /// How many devices it has, at most 255.
    pub devices: usize,
    /// How many multiprocessors each has. A multiprocessor holds two blocks.
    pub multiprocessors: usize,
    /// The threads in a wave: 32 or 64.
    pub wave: usize,
    /// The threads in a block of the built-in kernels. A communicator has at most half as many ranks.
    pub block_threads: usize,
    /// Decides the order in which a block's threads run.
    pub seed: u64,
    /// Whether devices can map one another's memory.
    pub peer_access: bool,
    /// Whether a device cannot say which others it reaches, as when they are in other containers.
    pub hides_peers: bool,
    /// Whether they have physical memory at all.
    pub shares_memory: bool,
    /// A machine whose GPUs the devices are. Those that it joins only across a host bridge then cannot map each other.
    pub topology: Option<Arc<oxccl_topo::Machine>>,
    /// Where kernels' accesses are counted.
    pub traffic: Option<Arc<Traffic>>,
    /// Whether devices have multicast. With `drop_peer_writes` its stores are lost, and no others.
    pub has_multicast: bool,
    /// Whether they have fabric handles. Devices beyond the GPUs of the `topology` are those of other such hosts.
    pub has_fabric: bool,
    /// Whether writes to another device's memory are silently lost, as behind a misconfigured PCIe switch.
    pub drop_peer_writes: bool,
    /// Single links that are slow or lose writes.
    pub link_faults: Arc<LinkFaults>,
    /// Whether all streams of a device share one queue of launches, as under `CUDA_DEVICE_MAX_CONNECTIONS=1`.
    pub has_one_connection: bool,
    /// Whether a new stream gets the handle of the last one destroyed, as in CUDA.
    pub reuses_stream_handles: bool,
    /// Where compiled kernels are cached; by default in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
}

impl Default for HostOptions {
    fn default() -> Self {
        Self {
            devices: 8,
            multiprocessors: 4,
            wave: 32,
            block_threads: 128,
            seed: 0,
            peer_access: true,
            hides_peers: false,
            shares_memory: true,
            topology: None,
            traffic: None,
            has_multicast: false,
            has_fabric: false,
            drop_peer_writes: false,
            link_faults: Arc::default(),
            has_one_connection: false,
            reuses_stream_handles: false,
            cache_dir: None,
        }
    }
}

/// A new machine. Ranks that are to share devices and addresses within a process must share the one driver.
///
/// # Panics
///
/// If an option is out of its range.
pub fn load(options: HostOptions) -> Arc<dyn Driver> {
    assert!(
        options.devices <= 255 && options.multiprocessors > 0 && matches!(options.wave, 32 | 64),
        "the host driver has at most 255 devices, at least one multiprocessor, and waves of 32 or 64: {options:?}"
    );
    let scheduler = Scheduler::new(options.devices, options.multiprocessors * BLOCKS_PER_MULTIPROCESSOR, options.seed);
    let streams = Mutex::new(Streams::new(Arc::clone(&scheduler), options.devices));
    let machine =
        Arc::new(Machine { options, scheduler, streams, handles: Mutex::default(), addresses: Arc::default() });
    let open = |ordinal| Arc::new(HostDevice::new(Arc::clone(&machine), ordinal)) as _;
    Arc::new(Host { devices: (0..machine.options.devices).map(open).collect() })
}

thread_local!(static CURRENT_DEVICE: Cell<usize> = const { Cell::new(0) });

/// Picks the calling thread's current device, as `cudaSetDevice` does.
pub fn set_current_device(ordinal: usize) {
    CURRENT_DEVICE.set(ordinal);
}

/// What all devices have in common.
struct Machine {
    options: HostOptions,
    scheduler: Arc<Scheduler>,
    streams: Mutex<Streams>,
    handles: Mutex<Handles>,
    addresses: Arc<RwLock<Addresses>>,
}

struct Host {
    devices: Vec<Arc<dyn Device>>,
}

impl Driver for Host {
    fn name(&self) -> &'static str {
        "host"
    }

    fn device_count(&self) -> Result<usize> {
        Ok(self.devices.len())
    }

    fn current_device(&self) -> Result<usize> {
        Ok(CURRENT_DEVICE.get())
    }

    fn device(&self, ordinal: usize) -> Result<Arc<dyn Device>> {
        let missing =
            || DriverError(format!("there is no host device {ordinal}: this process sees {}", self.devices.len()));
        self.devices.get(ordinal).cloned().ok_or_else(missing)
    }
}
