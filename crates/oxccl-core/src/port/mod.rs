//! A communicator's side of the [port channel](oxccl_proxy): its transport, its GPU, its buffers and its signals.

mod gpu;
pub mod net_buffer;
pub mod nics;
pub mod remote_signals;
pub mod transport;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Failure, Wait};
use oxccl_gpu::driver::Device;
use oxccl_plan::{Call, Collective, DataType, MAX_COUNT};
use oxccl_proxy::{Monitor, Proxy, Setup, SignalWait, Span};
use oxccl_transport::{Memory, Registration};

use self::gpu::ProxyGpu;
use self::remote_signals::waiter_of;
use self::transport::Network;
use crate::health::Health;
use crate::health::waits::Need;
use crate::health::watchdog::{Cause, Stall, Watch};

/// A shorter wait for a signal is shown to nobody.
const BRIEF: Duration = Duration::from_millis(5);

struct Reporter {
    health: Arc<Health>,
    /// The oldest one, as of the proxy's last step.
    stall: Watch<Stall>,
}

impl Monitor for Reporter {
    fn describe(&self, rank: usize) -> String {
        self.health.rank_table.describe(rank)
    }

    fn report(&self, stall: Option<(usize, Instant)>) {
        *self.stall.lock() = stall.map(|(peer, since)| Stall::new(Cause::Connection { peer }, since));
    }

    fn shows_wait(&self, &SignalWait { peer, place, count, since }: &SignalWait, is_over: bool) {
        if since.elapsed() < BRIEF {
            return;
        }
        let Health { control_block, waits, local_rank, .. } = &*self.health;
        let call = Call::new(Collective::WaitSignal, count as usize & MAX_COUNT, DataType::U8);
        let wait = Wait { number: count, call: Call { root: peer, ..call }.fingerprint().0, missing: 0 };
        let need = (!is_over).then_some(Need { peer, number: count, call: wait.call, detail: place });
        waiter_of(place).into_iter().for_each(|waiter| waits.show(waiter, "", need.into_iter().collect()));
        if !is_over {
            control_block.set_waiting_across(wait, peer);
        } else if control_block.waiting(*local_rank).is_some_and(|shown| shown.wait == wait) {
            control_block.set_waiting(None);
        }
    }

    fn raises_signal(&self, peer: usize, place: u64) {
        if waiter_of(place).is_some() {
            *self.health.waits.raised.lock().entry((peer, place)).or_default() += 1;
        }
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

/// The start and length of the mapping of physical memory that `span` starts in.
pub fn mapping_around(gpu: &dyn Device, span: Span) -> Option<(u64, usize)> {
    let backing = gpu.find_physical(span.address as u64).ok()??;
    // SAFETY: the handle is new.
    unsafe { gpu.release(backing.physical) }.ok().map(|()| (backing.start, backing.len))
}

/// A dma-buf of the mapping that holds all of `span`, and its offset there.
fn dma_buf_around(gpu: &dyn Device, span: Span) -> Option<(OwnedFd, u64)> {
    let (start, len) = mapping_around(gpu, span)?;
    // SAFETY: the mapping lasts as long as the window in it.
    let (file, offset) = (unsafe { gpu.export_dma_buf(start, len) }, span.address as u64 - start);
    file.ok().filter(|_| offset as usize + span.bytes <= len).map(|file| (file, offset))
}
