//! A communicator's side of the [port channel](oxccl_proxy): its transport, its GPU, its buffers and its signals.

mod gpu;
pub mod net_buffer;
pub mod nics;
pub mod remote_signals;
pub mod transport;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use oxccl_bootstrap::Failure;
use oxccl_gpu::driver::Device;
use oxccl_proxy::{Monitor, Proxy, Setup, Span};
use oxccl_transport::{Memory, Registration};

use self::gpu::ProxyGpu;
use self::transport::Network;
use crate::health::Health;
use crate::health::watchdog::{Cause, Stall, Watch};

struct Reporter {
    health: Arc<Health>,
    /// The oldest one, as of the proxy's last step.
    stall: Watch<Stall>,
}

impl Monitor for Reporter {
    fn describe(&self, rank: usize) -> String {
        self.health.rank_table.describe(rank)
    }

    fn report(&self, stall: Option<(oxccl_proxy::Stall, Instant)>) {
        *self.stall.lock() = stall.map(|(stall, since)| Stall::new(Cause::Port(stall), since));
    }

    fn heed_interrupt(&self) {
        oxccl_cpu::Monitor::has_failed(&*self.health);
    }
}

/// Starts a rank's progress thread.
pub fn start(
    health: &Arc<Health>,
    Network { transport, routes }: Network,
    device: Option<&Arc<dyn Device>>,
) -> Result<Proxy, Failure> {
    Proxy::start(Setup {
        rank: health.rank_table.rank,
        ranks: health.rank_table.members.len(),
        control_block: health.control_block.clone(),
        control_plane: health.control_plane.clone(),
        transport,
        routes: routes.into(),
        gpu: device.map(|device| Arc::new(ProxyGpu { device: device.clone(), health: health.clone() }) as _),
        monitor: Arc::new(Reporter { health: health.clone(), stall: health.watches.add(None) }),
    })
}

/// Lets the NICs reach a window by themselves, where they can. `gpu` is its GPU, if it is on one.
pub fn register_window(proxy: &Proxy, key: u64, span: Span, gpu: Option<&Arc<dyn Device>>) -> Option<Registration> {
    let transport = proxy.transport();
    if !transport.takes_windows() || gpu.is_some() && !proxy.has_gpu_direct() {
        return None;
    }
    let allows_dma_buf = crate::config::settings::Settings::get().is_ok_and(|settings| settings.allows_dma_buf);
    let exported = gpu.filter(|_| allows_dma_buf).and_then(|gpu| dma_buf_around(&**gpu, span));
    let dma_buf = exported.as_ref().map(|(file, offset)| (file.as_fd(), *offset));
    let memory = if gpu.is_some() { Memory::Gpu(span, dma_buf) } else { Memory::Host(span) };
    let registered = transport.register_window(key, memory);
    registered.inspect_err(|error| tracing::info!("a window's data between hosts is staged: {error}")).ok()
}

/// A dma-buf of the mapping that holds all of `span`, and its offset there.
fn dma_buf_around(gpu: &dyn Device, span: Span) -> Option<(OwnedFd, u64)> {
    let backing = gpu.find_physical(span.address as u64).ok()??;
    // SAFETY: the handle is new, and the mapping lasts as long as the window in it.
    let file = unsafe { gpu.release(backing.physical).and_then(|()| gpu.export_dma_buf(backing.start, backing.len)) };
    let offset = span.address as u64 - backing.start;
    file.ok().filter(|_| offset as usize + span.bytes <= backing.len).map(|file| (file, offset))
}
