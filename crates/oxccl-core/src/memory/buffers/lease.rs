//! A buffer's hold on a slot, and on the peers' mappings of it.

use std::ops::Range;
use std::sync::{Arc, Weak};

use oxccl_gpu::DeviceStatus;

use crate::memory::retirements::{Retirements, Tenant};

pub struct Lease {
    pub id: Tenant,
    lessor: Lessor,
}

#[derive(Clone)]
pub struct Lessor {
    pub local_rank: usize,
    pub retirements: Arc<Retirements>,
    pub device_status: Arc<DeviceStatus>,
}

impl Lease {
    /// Tells the peers to unmap; even one that maps later. The slot stays taken.
    pub fn end(&self) {
        // A kernel that gave up has not waited for the peers to be done.
        if !self.lessor.device_status.has_given_up() {
            self.lessor.retirements.retire(self.id, self.lessor.local_rank);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.end();
    }
}

/// Some slots, which each rank deals out for itself.
pub struct Slots {
    range: Range<usize>,
    lessor: Lessor,
    leases: Vec<Weak<Lease>>,
    last_serial: u64,
}

impl Slots {
    pub fn new(range: Range<usize>, lessor: Lessor) -> Self {
        Self { range, lessor, leases: Vec::new(), last_serial: 0 }
    }

    /// `None` if all are taken.
    pub fn lease(&mut self) -> Option<Arc<Lease>> {
        let index = self.leases.iter().position(|lease| lease.strong_count() == 0).unwrap_or(self.leases.len());
        self.last_serial += 1;
        let id = Tenant { slot: self.range.clone().nth(index)?, serial: self.last_serial };
        let lease = Arc::new(Lease { id, lessor: self.lessor.clone() });
        self.leases.resize(self.leases.len().max(index + 1), Weak::new());
        self.leases[index] = Arc::downgrade(&lease);
        Some(lease)
    }
}
