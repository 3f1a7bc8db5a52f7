//! The cost model's constants for ranks on GPUs, from the model of their machine.

use oxccl_topo::{GpuId, Machine};

use crate::{Costs, Domain, PacketCosts};

/// Launching a kernel from a graph, and its first loads.
const CALL_SECONDS: f64 = 1.3e-6;
/// A store's way to the next load of it, within one GPU.
const LOCAL_HOP_SECONDS: f64 = 0.7e-6;
/// The fence and barriers around a signal.
const SIGNAL_SECONDS: f64 = 2.8e-6;
/// What one block sends and receives in a second, unless memory or a link is slower.
const BLOCK_BANDWIDTH: f64 = 30e9;
/// What it sends to one rank in packets: 8 bytes for each thread and round trip to memory.
const BLOCK_PACKET_BANDWIDTH: f64 = 4.5e9;
/// A staged byte, and a byte read into a reduction, as multiples of one moved between windows.
const STAGED_TRAFFIC: f64 = 1.4;
const REDUCED_TRAFFIC: f64 = 0.2;
/// A direction of PCIe 4 x16, shared between the write to host memory and the read from it.
const HOST_STAGING_BANDWIDTH: f64 = 12e9;
const HOST_STAGING_HOP_SECONDS: f64 = 3e-6;

/// What the kernels' packet slots hold.
#[derive(Clone, Copy, Debug)]
pub struct PacketSizes {
    /// See [`PacketCosts::slot_bytes`].
    pub slot_bytes: usize,
    /// See [`PacketCosts::round_bytes`].
    pub round_bytes: usize,
    /// See [`PacketCosts::cached_bytes`].
    pub cached_bytes: usize,
}

/// Where a communicator's ranks run.
#[derive(Clone, Copy, Debug)]
pub struct GpuTeam<'a> {
    /// Each rank's GPU; several ranks may name the same one.
    pub gpus: &'a [GpuId],
    /// The most blocks that a rank may launch.
    pub channels: usize,
    /// Bytes a second between a GPU and its own memory.
    pub memory_bandwidth: f64,
    /// Whether data passes through host memory because the GPUs cannot map one another's.
    pub through_host: bool,
    /// What the packet slots hold.
    pub packets: PacketSizes,
    /// See [`Domain::staging_bytes`].
    pub staging_bytes: usize,
}

/// The domain of a call that has only so many blocks, which then bound its reductions before the memory does.
pub(crate) fn on_blocks(domain: &Domain, channels: usize) -> Domain {
    let reduced_byte = domain.costs.reduced_byte.max((REDUCED_TRAFFIC / (channels as f64 * BLOCK_BANDWIDTH)) as f32);
    Domain { channels, costs: Costs { reduced_byte, ..domain.costs }, ..*domain }
}

impl GpuTeam<'_> {
    /// The domain that these ranks form on `machine`.
    pub fn domain(&self, machine: &Machine) -> Domain {
        let Limits { link, memory, hop } = self.slowest_rank(machine);
        // Staging costs more passes over local memory, but crosses a link only once.
        let local_byte = 1.0 / memory.min(self.channels as f64 * BLOCK_BANDWIDTH);
        let byte = local_byte.max(1.0 / link);
        let staged_byte = (STAGED_TRAFFIC * local_byte).max(1.0 / link);
        let PacketSizes { slot_bytes, round_bytes, cached_bytes } = self.packets;
        let costs = Costs {
            call: CALL_SECONDS as f32,
            signal: (hop + SIGNAL_SECONDS) as f32,
            staged_byte: staged_byte as f32,
            zero_copy_byte: byte as f32,
            reduced_byte: (REDUCED_TRAFFIC / memory) as f32,
            channel_bytes: 16 << 10,
            zero_copy_bytes: if self.through_host { usize::MAX } else { 0 },
            packets: Some(PacketCosts {
                hop: hop as f32,
                // Half of every packet is flags.
                byte: (2.0 * byte) as f32,
                serial_byte: (1.0 / BLOCK_PACKET_BANDWIDTH) as f32,
                cached_bytes,
                slot_bytes,
                round_bytes,
            }),
        };
        Domain { ranks: self.gpus.len(), channels: self.channels, staging_bytes: self.staging_bytes, costs }
    }

    fn slowest_rank(&self, machine: &Machine) -> Limits {
        let mut distinct = self.gpus.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let mut limits = Limits { link: f64::INFINITY, memory: f64::INFINITY, hop: LOCAL_HOP_SECONDS };
        for &gpu in &distinct {
            let peers: Vec<GpuId> = distinct.iter().copied().filter(|&peer| peer != gpu).collect();
            let ranks_on_it = self.gpus.iter().filter(|&&other| other == gpu).count() as f64;
            // A byte that is moved is read once and written once.
            limits.memory = limits.memory.min(self.memory_bandwidth / 2.0 / ranks_on_it);
            if self.through_host {
                limits = Limits { link: HOST_STAGING_BANDWIDTH, hop: HOST_STAGING_HOP_SECONDS, ..limits };
            } else if !peers.is_empty() {
                limits.link = limits.link.min(machine.egress_bandwidth(gpu, &peers) / ranks_on_it);
                limits.hop = peers.iter().map(|&peer| machine.path(gpu, peer).latency).fold(limits.hop, f64::max);
            }
        }
        limits
    }
}

/// The least bytes a second that any rank moves over its links and through its memory, and the longest hop.
struct Limits {
    link: f64,
    memory: f64,
    hop: f64,
}
