//! A communicator's side of the [port channel](oxccl_proxy): its transport, its GPU, its buffers and its signals.

mod gpu;
pub mod net_buffer;
pub mod remote_signals;
pub mod transport;

use std::sync::Arc;
use std::time::Instant;

use oxccl_bootstrap::Failure;
use oxccl_gpu::driver::Device;
use oxccl_proxy::{Monitor, Proxy, Setup};
use oxccl_transport::Transport;

use self::gpu::ProxyGpu;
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
    transport: Arc<dyn Transport>,
    device: Option<&Arc<dyn Device>>,
) -> Result<Proxy, Failure> {
    Proxy::start(Setup {
        rank: health.rank_table.rank,
        ranks: health.rank_table.members.len(),
        control_block: health.control_block.clone(),
        control_plane: health.control_plane.clone(),
        transport,
        gpu: device.map(|device| Arc::new(ProxyGpu { device: device.clone(), health: health.clone() }) as _),
        monitor: Arc::new(Reporter { health: health.clone(), stall: health.watches.add(None) }),
    })
}
