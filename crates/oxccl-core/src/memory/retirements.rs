//! When a rank unmaps its peers' memory.
//!
//! Deregistering is local, so a peer may still offer its part of a window that this rank has given up. The mappings
//! therefore stay until every rank has given it up. Those of a peer's buffer stay until its owner has.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use oxccl_bootstrap::{ControlBlock, ControlPlane, Failure, LocalComm};
use oxccl_gpu::CAPTURED_SLOTS;
use oxccl_os::SharedMemory;
use parking_lot::Mutex;

use crate::config::log::logged;
use serde::{Deserialize, Serialize};

/// One of the windows or buffers that hold a slot in turn. A later one has a higher serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    pub slot: usize,
    pub serial: u64,
}

/// This rank's mappings of its peers' parts of a window, or of a peer's buffer. The watchdog drops those that are kept
/// here, so that must wait for nothing.
pub type Mappings = Box<dyn Send>;

pub struct Retirements {
    /// For each slot and rank, the serial number of the last tenant given up.
    table: SharedMemory,
    ranks: usize,
    /// The ranks of the whole job on the other hosts of this one's rack. They send what they would write in the table.
    across: Vec<usize>,
    control_plane: Weak<ControlPlane>,
    /// With the owner, for a buffer.
    waiting: Mutex<Vec<(Tenant, Option<usize>, Mappings)>>,
}

impl Retirements {
    /// With all ranks on this host.
    pub fn new(local: &LocalComm) -> Result<Self, Failure> {
        let table = local.share_memory("share the table of windows", 8 * CAPTURED_SLOTS.end * local.size())?;
        let (rack, is_here) =
            (local.of_gpus(), |rank: usize| (0..local.size()).any(|own| local.world_rank(own) == rank));
        let across = (0..rack.size()).map(|rank| rack.world_rank(rank)).filter(|&rank| !is_here(rank)).collect();
        let control_plane = rack.control_plane().map(Arc::downgrade).unwrap_or_default();
        Ok(Self { table, ranks: local.size(), across, control_plane, waiting: Mutex::default() })
    }

    /// Says that `rank` offers a window or buffer no more. A slot's buffers may end out of order.
    pub fn retire(&self, tenant: Tenant, rank: usize) {
        self.word(tenant.slot, rank).fetch_max(tenant.serial, Release);
        self.control_plane.upgrade().inspect(|it| it.raise_count(&self.across, tenant.slot as u16, tenant.serial));
    }

    /// Keeps `mappings` until `owner` has retired the tenant, or without an owner until all ranks have.
    pub fn keep(&self, tenant: Tenant, owner: Option<usize>, mappings: Mappings) {
        self.waiting.lock().push((tenant, owner, mappings));
    }

    /// Unmaps what no rank can use any more. After a failure, kernels may still be reading, so all is kept.
    pub fn sweep(&self, control_block: &ControlBlock) {
        // That a rank has left says nothing: its last offer may be unread, and its graphs may make more.
        let is_unused = |tenant, owner| match owner {
            Some(owner) => self.has_retired(tenant, owner),
            None => {
                (0..self.ranks).all(|rank| self.has_retired(tenant, rank))
                    && self.across.iter().all(|&rank| self.has_retired_across(tenant, rank))
            }
        };
        let mut waiting = self.waiting.lock();
        if !waiting.is_empty() {
            logged(|| waiting.retain(|&(tenant, owner, _)| !is_unused(tenant, owner) || control_block.has_failed()));
        }
    }

    pub fn has_retired(&self, tenant: Tenant, rank: usize) -> bool {
        self.word(tenant.slot, rank).load(Acquire) >= tenant.serial
    }

    /// Whether a rank on another host of the rack is known to have.
    pub fn has_retired_across(&self, tenant: Tenant, world_rank: usize) -> bool {
        self.control_plane.upgrade().is_some_and(|it| it.count_of(world_rank, tenant.slot as u16) >= tenant.serial)
    }

    fn word(&self, slot: usize, rank: usize) -> &AtomicU64 {
        &self.table.words()[slot * self.ranks + rank]
    }
}
