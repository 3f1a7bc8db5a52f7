//! The cost model's constants for ranks on GPUs, from the model of their machine.

use oxccl_topo::{GpuId, Machine, Path, PathKind, PeerLevel};

use crate::schedule::MOST_SCHEDULED_RANKS;
use crate::{Collective, Costs, Domain, Links, LlCosts, RankSet};

/// Launching a kernel from a graph, and its first loads.
const CALL_SECONDS: f64 = 1.3e-6;
/// A store's way to the next load of it, within one GPU.
const LOCAL_HOP_SECONDS: f64 = 0.7e-6;
/// The fence and barriers around a signal.
const SIGNAL_SECONDS: f64 = 2.8e-6;
/// What one block sends and receives in a second, unless memory or a link is slower.
const BLOCK_BANDWIDTH: f64 = 30e9;
/// What it sends to one rank in LL: 8 bytes for each thread and round trip to memory.
const BLOCK_LL_BANDWIDTH: f64 = 4.5e9;
/// The same between two ranks, whose threads have two units on their way at once.
const PAIR_LL_BANDWIDTH: f64 = 6e9;
/// A staged byte, and a byte read into a reduction, as multiples of one moved between windows.
const STAGED_TRAFFIC: f64 = 1.4;
const REDUCED_TRAFFIC: f64 = 0.2;
/// Through host memory where ranks share a GPU, or its links are not known: half a direction of PCIe 4 x16.
const HOST_STAGING_BANDWIDTH: f64 = 12e9;
const HOST_STAGING_HOP_SECONDS: f64 = 3e-6;

/// What the kernels' LL slots hold.
#[derive(Clone, Copy, Debug)]
pub struct LlSizes {
    /// See [`LlCosts::slot_bytes`].
    pub slot_bytes: usize,
    /// See [`LlCosts::round_bytes`].
    pub round_bytes: usize,
    /// See [`LlCosts::cached_bytes`].
    pub cached_bytes: usize,
}

/// Where a host's ranks are on its machine, and how they reach one another.
#[derive(Clone, Debug)]
pub struct Placement<'a> {
    /// Their machine.
    pub machine: &'a Machine,
    /// Each rank's GPU; several ranks may name the same one.
    pub gpus: Vec<GpuId>,
    /// For each rank, those that it maps, itself included. It reaches the others through host memory.
    pub peers: Vec<RankSet>,
}

/// What set-up has arrived at for a host's ranks.
#[derive(Clone, Debug)]
pub struct LocalGpus<'a> {
    /// Where they are.
    pub placement: Placement<'a>,
    /// The most blocks that a rank may launch.
    pub channels: usize,
    /// See [`Domain::helpers`].
    pub helpers: usize,
    /// Bytes a second between a GPU and its own memory.
    pub memory_bandwidth: f64,
    /// What the LL slots hold.
    pub ll: LlSizes,
    /// See [`Domain::staging_bytes`].
    pub staging_bytes: usize,
}

/// The domain of a call that has only so many blocks, which then bound its reductions before the memory does.
pub(crate) fn on_blocks(domain: &Domain, channels: usize) -> Domain {
    let reduced_byte = domain.costs.reduced_byte.max((REDUCED_TRAFFIC / (channels as f64 * BLOCK_BANDWIDTH)) as f32);
    Domain { channels, costs: Costs { reduced_byte, ..domain.costs }, ..*domain }
}

impl<'a> Placement<'a> {
    /// Ranks that map every peer that `level` allows.
    pub fn new(machine: &'a Machine, gpus: Vec<GpuId>, level: Option<PeerLevel>) -> Self {
        let maps = |a: usize, b: usize| a == b || machine.allows_peer_access(gpus[a], gpus[b], level);
        let peers = (0..gpus.len()).map(|rank| (0..gpus.len()).filter(|&peer| maps(rank, peer)).collect()).collect();
        Self { machine, gpus, peers }
    }

    /// Whether some pair goes through host memory. Then the signals and small calls of all pairs do.
    pub fn uses_host_memory(&self) -> bool {
        self.peers.iter().any(|peers| peers.len() < self.gpus.len())
    }

    /// The route of large messages from one rank to another.
    pub fn path(&self, from: usize, to: usize) -> Path {
        match self.peers[from].contains(to) {
            true => self.machine.path(self.gpus[from], self.gpus[to]),
            false => self.machine.host_path(self.gpus[from], self.gpus[to]),
        }
    }

    /// The peers that `rank` maps over PCIe, and so should not read from.
    pub fn pcie_peers(&self, rank: usize) -> RankSet {
        let is_over_pcie =
            |&peer: &usize| self.machine.knows_gpu_links() && self.path(rank, peer).kind >= PathKind::Pix;
        self.peers[rank].iter().filter(is_over_pcie).collect()
    }

    /// Whether schedules may beat sending straight to every peer.
    pub fn is_uneven(&self) -> bool {
        if !(3..=MOST_SCHEDULED_RANKS).contains(&self.gpus.len()) || !self.machine.knows_gpu_links() {
            return false;
        }
        let (first, is_mixed) = (self.path(0, 1), self.uses_host_memory() && self.peers.iter().any(|it| it.len() > 1));
        let is_alike = |path: Path| {
            (path.kind, path.hops.len(), path.bandwidth) == (first.kind, first.hops.len(), first.bandwidth)
        };
        let is_even = first.kind < PathKind::Pix && self.pairs().all(|[from, to]| is_alike(self.path(from, to)));
        is_mixed || self.has_distinct_gpus() && !is_even
    }

    /// The blocks that a rank needs to fill its links with staged data, where the switch may make the given sums.
    pub fn blocks_for_links(&self, summed_in_switch: &[Collective]) -> usize {
        // The switch nearly halves an allreduce's traffic, which gains nothing while the blocks are the bound.
        if summed_in_switch.contains(&Collective::AllReduce) {
            return usize::MAX;
        }
        let egress = self.machine.egress_bandwidth(self.gpus[0], &self.gpus);
        let has_links = self.gpus.len() > 1 && self.has_distinct_gpus();
        if has_links { (STAGED_TRAFFIC * egress / BLOCK_BANDWIDTH).ceil() as usize } else { 0 }
    }

    fn pairs(&self) -> impl Iterator<Item = [usize; 2]> {
        let ranks = self.gpus.len();
        (0..ranks).flat_map(move |from| (0..ranks).filter(move |&to| to != from).map(move |to| [from, to]))
    }

    fn has_distinct_gpus(&self) -> bool {
        self.pairs().all(|[a, b]| self.gpus[a] != self.gpus[b])
    }

    fn maps_over_pcie(&self) -> bool {
        (0..self.gpus.len()).any(|rank| !self.pcie_peers(rank).is_empty())
    }

    /// What schedules need to know, if any could serve. The switch may make the sums of the given collectives.
    pub fn links(&self, summed_in_switch: Vec<Collective>) -> Option<Links> {
        let (ranks, is_uneven) = (self.gpus.len(), self.is_uneven());
        let way =
            |pair: usize| self.path(pair / ranks, pair % ranks).hops.iter().map(|hop| hop.edge() as u16).collect();
        (is_uneven || !summed_in_switch.is_empty()).then(|| Links {
            ranks,
            capacities: self.machine.links().iter().flat_map(|link| [link.bandwidth; 2]).collect(),
            ways: (0..ranks * ranks).map(way).collect(),
            is_uneven,
            maps_over_pcie: self.maps_over_pcie() && !self.uses_host_memory(),
            summed_in_switch,
        })
    }

    /// What each rank sends in a second through host memory, while all send to all.
    fn host_bandwidth(&self) -> f64 {
        let paths: Vec<_> = self.pairs().map(|[a, b]| self.machine.host_path(self.gpus[a], self.gpus[b])).collect();
        let known =
            self.machine.bottleneck(&paths).filter(|_| self.machine.knows_gpu_links() && self.has_distinct_gpus());
        known.map_or(HOST_STAGING_BANDWIDTH, |(_, to_each)| to_each * (self.gpus.len() - 1) as f64)
    }
}

impl LocalGpus<'_> {
    /// The domain that these ranks form, whose costs are those of sending straight to every peer.
    pub fn domain(&self) -> Domain {
        let Limits { link, memory, hop } = self.slowest_rank();
        // Zero-copy reads the peers' buffers, and over PCIe staging costs no bandwidth.
        let stages = self.placement.uses_host_memory() || self.placement.maps_over_pcie();
        // Staging costs more passes over local memory, but crosses a link only once.
        let local_byte = 1.0 / memory.min(self.channels as f64 * BLOCK_BANDWIDTH);
        let byte = local_byte.max(1.0 / link);
        let staged_byte = (STAGED_TRAFFIC * local_byte).max(1.0 / link);
        let LlSizes { slot_bytes, round_bytes, cached_bytes } = self.ll;
        let costs = Costs {
            call: CALL_SECONDS as f32,
            signal: (hop + SIGNAL_SECONDS) as f32,
            staged_byte: staged_byte as f32,
            zero_copy_byte: byte as f32,
            reduced_byte: (REDUCED_TRAFFIC / memory) as f32,
            channel_bytes: 16 << 10,
            zero_copy_bytes: if stages { usize::MAX } else { 0 },
            ll: Some(LlCosts {
                hop: hop as f32,
                // Half of every packet is flags.
                byte: (2.0 * byte) as f32,
                serial_byte: (1.0 / if self.placement.gpus.len() == 2 { PAIR_LL_BANDWIDTH } else { BLOCK_LL_BANDWIDTH })
                    as f32,
                cached_bytes,
                slot_bytes,
                round_bytes,
            }),
        };
        Domain {
            ranks: self.placement.gpus.len(),
            channels: self.channels,
            helpers: self.helpers,
            staging_bytes: self.staging_bytes,
            costs,
        }
    }

    fn slowest_rank(&self) -> Limits {
        let Placement { machine, gpus, .. } = &self.placement;
        let through_host = self.placement.uses_host_memory().then(|| self.placement.host_bandwidth());
        let mut distinct = gpus.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let mut limits = Limits { link: f64::INFINITY, memory: f64::INFINITY, hop: LOCAL_HOP_SECONDS };
        for (&gpu, egress) in distinct.iter().zip(machine.egress_bandwidths(&distinct)) {
            let peers: Vec<GpuId> = distinct.iter().copied().filter(|&peer| peer != gpu).collect();
            let ranks_on_it = gpus.iter().filter(|&&other| other == gpu).count() as f64;
            // A byte that is moved is read once and written once.
            limits.memory = limits.memory.min(self.memory_bandwidth / 2.0 / ranks_on_it);
            if let Some(link) = through_host {
                limits = Limits { link, hop: HOST_STAGING_HOP_SECONDS, ..limits };
            } else if !peers.is_empty() {
                limits.link = limits.link.min(egress / ranks_on_it);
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
