//! Buffers that one rank registers by itself. Its peers map them in the background, and its calls then offer them as
//! they do its part of a window.
//!
//! A peer touches a buffer only in a call of its owner's that offers it, and that call ends after the peer is done. So
//! the owner alone says when the mappings may go: once its [`Lease`] has no more holders.

mod mapper;

use std::cell::Cell;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use mapper::Mapper;
use oxccl_bootstrap::{Failure, Team};
use oxccl_gpu::driver::{Address, Device, Stream};
use oxccl_gpu::{DeviceStatus, Engine, MAX_BUFFERS, MAX_WINDOWS};

use crate::memory::Span;
use crate::memory::identity::Identity;
use crate::memory::retirements::{Retirements, Tenant};

/// The CPU's engine names a peer's buffer by a slot that all ranks must hold alike.
pub const ONLY_ON_GPUS: &str = "host memory is shared only as a window";

/// How long a registration waits for the peers' threads, and then for the GPU.
const PATIENCE: Duration = Duration::from_secs(2);

/// Names a buffer that peers have mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(Tenant);

#[cfg(feature = "host-driver")]
impl BufferId {
    /// For tests: from now on, this process offers whatever is at a registered address.
    pub fn trust_addresses() {
        crate::memory::identity::TRUSTS_ADDRESSES.store(true, std::sync::atomic::Ordering::Relaxed);
    }
}

/// Keeps a buffer's slot, and the peers' mappings of it.
struct Lease {
    id: Tenant,
    local_rank: usize,
    retirements: Arc<Retirements>,
    device_status: Arc<DeviceStatus>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A kernel that gave up has not waited for the peers to be done.
        if !self.device_status.has_given_up() {
            self.retirements.retire(self.id, self.local_rank);
        }
    }
}

struct Offered {
    own: Span,
    identity: Identity,
    lease: Arc<Lease>,
    device: Arc<dyn Device>,
    is_in_eager_call: Cell<bool>,
    /// The last capture that was given the lease.
    capture: Cell<Option<u64>>,
}

/// This rank's own registered buffers. Their slots follow the windows', and each rank numbers them for itself.
pub struct Buffers {
    /// Or why calls could not use what it would map.
    pub mapper: Result<Arc<Mapper>, &'static str>,
    retirements: Arc<Retirements>,
    /// Oldest first.
    offered: Vec<Offered>,
    leases: Vec<Weak<Lease>>,
    last_serial: u64,
}

impl Buffers {
    /// With all ranks on this host.
    pub fn new(team: &Team, engine: Option<&Engine>, retirements: &Arc<Retirements>) -> Result<Self, Failure> {
        let mapper = match engine {
            None => Err(ONLY_ON_GPUS),
            Some(_) if team.size() == 1 => Err("the communicator has one rank on this host"),
            Some(engine) if engine.is_through_host() => Err("the GPUs do not map one another's memory"),
            Some(engine) => Ok(Arc::new(Mapper::new(team, engine.device().clone(), retirements.clone())?)),
        };
        Ok(Self { mapper, retirements: retirements.clone(), offered: Vec::new(), leases: Vec::new(), last_serial: 0 })
    }

    /// Has the peers map a buffer on the GPU. The error says why its calls are staged.
    pub fn add(&mut self, own: Span, engine: &mut Engine, local_rank: usize) -> Result<BufferId, String> {
        let mapper = self.mapper.as_ref().map_err(|&reason| reason)?;
        let (descriptor, allocation) = engine.export_buffer(own.address as Address, own.bytes)?;
        let index = self.leases.iter().position(|lease| lease.strong_count() == 0).unwrap_or(self.leases.len());
        if index == MAX_BUFFERS {
            return Err(format!("its peers already map {MAX_BUFFERS} buffers of this rank's"));
        }
        self.last_serial += 1;
        let id = Tenant { slot: MAX_WINDOWS + index, serial: self.last_serial };
        // From here on, an error drops the lease, and so tells the peers to unmap; even one that maps later.
        let (retirements, device_status) = (self.retirements.clone(), engine.device_status().clone());
        let lease = Arc::new(Lease { id, local_rank, retirements, device_status });
        self.leases.resize(self.leases.len().max(index + 1), Weak::new());
        self.leases[index] = Arc::downgrade(&lease);

        let mut starts = mapper.ask_peers(id, (allocation.end - allocation.start) as usize, descriptor.as_fd())?;
        starts[local_rank] = allocation.start;
        let views = starts.iter().map(|start| start + (own.address as Address - allocation.start)).collect();
        engine.show_buffer(id.slot, views, PATIENCE)?;
        let device = engine.device().clone();
        let identity = Identity::of(&device, own.address);
        self.offered.push(Offered {
            own,
            identity,
            lease,
            device,
            is_in_eager_call: false.into(),
            capture: None.into(),
        });
        Ok(BufferId(id))
    }

    /// Offers a buffer no more, without waiting for the calls that do. False if there is no such buffer.
    pub fn remove(&mut self, BufferId(id): BufferId, engine: &Engine) -> bool {
        let Some(index) = self.offered.iter().position(|buffer| buffer.lease.id == id) else { return false };
        let Offered { lease, is_in_eager_call, .. } = self.offered.remove(index);
        if is_in_eager_call.get() {
            engine.keep_for_eager_calls(Box::new(lease));
        }
        true
    }

    /// For a checked call that is about to be launched in `stream`: the slot of the newest buffer that holds all of
    /// `span`, and the offset in it. The peers' mappings then last as long as the call, or its graph.
    ///
    /// # Safety
    /// The stream must be live.
    #[inline]
    pub unsafe fn offer(&self, span: Span, stream: Stream) -> Option<(usize, usize)> {
        let (buffer, offset) = self
            .offered
            .iter()
            .rev()
            .find_map(|it| Some((it, it.own.offset_of(span).filter(|_| it.identity.holds())?)))?;
        // SAFETY: the caller vouches for the stream. One that the driver refuses fails the launch.
        unsafe {
            match buffer.device.capture_id(stream).ok()? {
                None => buffer.is_in_eager_call.set(true),
                capture if capture == buffer.capture.get() => {}
                capture => {
                    buffer.device.keep_with_capture(stream, Box::new(buffer.lease.clone())).ok()?;
                    buffer.capture.set(capture);
                }
            }
        }
        Some((buffer.lease.id.slot, offset))
    }
}
