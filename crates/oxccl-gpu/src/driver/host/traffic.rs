//! Counts the bytes that kernels' plain loads and stores send over each link of a machine.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use oxccl_topo::{GpuId, Hop, Machine};
use parking_lot::Mutex;

/// Whose memory an address is.
#[derive(Clone, Copy)]
pub(super) enum Home {
    Device(usize),
    /// The length of a pinned range and the offset in it, which are the same in every mapping of shared memory.
    Host(usize, u64),
}

/// The counts of one machine, whose GPUs are the driver's devices. It sees the kernels of one process.
#[derive(Debug)]
pub struct Traffic {
    machine: Arc<Machine>,
    counts: Mutex<Counts>,
}

#[derive(Debug, Default)]
struct Counts {
    /// By the device that data leaves, the one that it reaches, and whether it passes through host memory.
    bytes: BTreeMap<(usize, usize, bool), u64>,
    remote_reads: u64,
    /// The device that last wrote each 8 bytes of host memory.
    writers: HashMap<(usize, u64), usize>,
}

impl Traffic {
    /// With nothing counted.
    pub fn new(machine: Arc<Machine>) -> Self {
        Self { machine, counts: Mutex::default() }
    }

    /// Data in host memory is counted when it is read, and taken to lie beside its reader.
    pub(super) fn count(&self, device: usize, home: Home, bytes: u64, is_write: bool) {
        if matches!(home, Home::Device(owner) if owner == device) {
            return;
        }
        let counts = &mut *self.counts.lock();
        let way = match (home, is_write) {
            (Home::Device(owner), true) => Some((device, owner, false)),
            (Home::Device(owner), false) => {
                counts.remote_reads += bytes;
                Some((owner, device, false))
            }
            (Home::Host(len, offset), true) => {
                counts.writers.extend((offset / 8..(offset + bytes).div_ceil(8)).map(|word| ((len, word), device)));
                None
            }
            (Home::Host(len, offset), false) => {
                counts.writers.get(&(len, offset / 8)).map(|&from| (from, device, true))
            }
        };
        way.into_iter().for_each(|way| *counts.bytes.entry(way).or_default() += bytes);
    }

    /// Since the last call: the bytes over each direction of each link, and those that devices read from their peers.
    pub fn take(&self) -> (BTreeMap<Hop, u64>, u64) {
        let (Counts { bytes, remote_reads, .. }, mut by_hop) =
            (std::mem::take(&mut *self.counts.lock()), BTreeMap::new());
        for ((from, to, through_host), bytes) in bytes {
            let route = if through_host { Machine::host_path } else { Machine::path };
            for hop in route(&self.machine, GpuId(from), GpuId(to)).hops {
                *by_hop.entry(hop).or_default() += bytes;
            }
        }
        (by_hop, remote_reads)
    }
}
