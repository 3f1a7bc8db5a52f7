//! The route between two devices, and what follows from it.

use std::collections::VecDeque;
use std::fmt;

use serde::{Serialize, Serializer};

use crate::{GpuId, LinkId, LinkKind, Machine, NicId, Node};

/// How two devices are connected, nearest first. It prints and serialises as in `nvidia-smi topo -m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PathKind {
    /// `X`: they are the same GPU.
    Local,
    /// `NV18`: by this many NVLinks, directly or through switches.
    Nvlink(u32),
    /// `XGMI`: by xGMI, directly, through other GPUs or through a fabric switch.
    Xgmi,
    /// `PIX`: through one PCI switch.
    Pix,
    /// `PXB`: through several PCI switches.
    Pxb,
    /// `PHB`: through a CPU, under one host bridge as far as is known.
    Phb,
    /// `NODE`: between the host bridges of one NUMA node.
    Node,
    /// `SYS`: between NUMA nodes.
    Sys,
}

impl PathKind {
    /// A rough figure for the seconds from a store until the other device sees it.
    fn latency(self) -> f64 {
        1e-6 * match self {
            Self::Local => 0.3,
            Self::Nvlink(_) => 0.7,
            Self::Xgmi => 0.8,
            Self::Pix => 1.0,
            Self::Pxb => 1.3,
            Self::Phb => 1.6,
            Self::Node => 1.8,
            Self::Sys => 2.2,
        }
    }
}

impl fmt::Display for PathKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.pad("X"),
            Self::Nvlink(count) => f.pad(&format!("NV{count}")),
            Self::Xgmi => f.pad("XGMI"),
            Self::Pix => f.pad("PIX"),
            Self::Pxb => f.pad("PXB"),
            Self::Phb => f.pad("PHB"),
            Self::Node => f.pad("NODE"),
            Self::Sys => f.pad("SYS"),
        }
    }
}

impl Serialize for PathKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A link, crossed in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Hop {
    /// The link.
    pub link: LinkId,
    /// The end that data enters.
    pub from: Node,
    /// The end that data leaves.
    pub to: Node,
}

impl Hop {
    pub(crate) fn reversed(self) -> Self {
        Self { link: self.link, from: self.to, to: self.from }
    }

    /// A number below twice the count of links, distinct for each direction of each.
    pub fn edge(self) -> usize {
        self.link.0 * 2 + usize::from(self.from > self.to)
    }
}

/// The route from one device to another.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Path {
    /// How they are connected.
    pub kind: PathKind,
    /// Bytes a second in one direction, with no other traffic. Within one GPU, the bandwidth of a copy.
    pub bandwidth: f64,
    /// Seconds from a store until the other end sees it, estimated from the kind.
    pub latency: f64,
    /// The links crossed, in order.
    pub hops: Vec<Hop>,
}

impl Machine {
    /// The route between two GPUs: NVLink or xGMI where the hardware routes over it, else PCIe.
    pub fn path(&self, a: GpuId, b: GpuId) -> Path {
        if a == b {
            let (kind, bandwidth) = (PathKind::Local, self.gpus[a.0].copy_bandwidth());
            return Path { kind, bandwidth, latency: kind.latency(), hops: Vec::new() };
        }
        self.gpu_link_path(a, b).unwrap_or_else(|| self.pci_path(Node::Gpu(a), Node::Gpu(b)))
    }

    /// The route from a GPU through a NIC to the network.
    pub fn nic_path(&self, gpu: GpuId, nic: NicId) -> Path {
        let Path { kind, mut hops, .. } = self.pci_path(Node::Gpu(gpu), Node::Nic(nic));
        hops.extend(self.hop(Node::Nic(nic), Node::Network));
        self.path_over(kind, hops)
    }

    /// The bytes a second that `gpu` can send to all of `peers` together, in equal parts, while each of them does the
    /// same: the bound for a direct all-to-all.
    ///
    /// Repeats, and `gpu` itself, count for nothing in `peers`. With no other GPU it is the bandwidth of a local copy.
    pub fn egress_bandwidth(&self, gpu: GpuId, peers: &[GpuId]) -> f64 {
        let mut group = [peers, &[gpu]].concat();
        group.sort_unstable();
        group.dedup();
        self.egress_bandwidths(&group)[group.partition_point(|&other| other < gpu)]
    }

    /// The same for each of a group of distinct GPUs.
    pub fn egress_bandwidths(&self, group: &[GpuId]) -> Vec<f64> {
        let hops_from = |&from: &GpuId| Vec::from_iter(group.iter().flat_map(|&to| self.path(from, to).hops));
        let (hops, mut flows) = (Vec::from_iter(group.iter().map(hops_from)), vec![0.0; self.links.len() * 2]);
        hops.iter().flatten().for_each(|hop| flows[hop.edge()] += 1.0);
        let egress = |(gpu, own): (&GpuId, &Vec<Hop>)| {
            let slowest = own.iter().map(|hop| self.links[hop.link.0].bandwidth / flows[hop.edge()]).reduce(f64::min);
            slowest.map_or(self.gpus[gpu.0].copy_bandwidth(), |per_peer| per_peer * (group.len() - 1) as f64)
        };
        group.iter().zip(&hops).map(egress).collect()
    }

    /// The link that fills first when all of `paths` carry equal traffic, and the bytes a second that each then gets.
    pub fn bottleneck<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) -> Option<(Hop, f64)> {
        let mut flows = vec![None; self.links.len() * 2];
        for &hop in paths.into_iter().flat_map(|path| &path.hops) {
            flows[hop.edge()].get_or_insert((hop, 0.0)).1 += 1.0;
        }
        let shares = flows.into_iter().flatten().map(|(hop, flows)| (hop, self.links[hop.link.0].bandwidth / flows));
        shares.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn path_over(&self, kind: PathKind, hops: Vec<Hop>) -> Path {
        Path { kind, bandwidth: self.narrowest(&hops), latency: kind.latency(), hops }
    }

    pub(crate) fn narrowest(&self, hops: &[Hop]) -> f64 {
        hops.iter().map(|hop| self.links[hop.link.0].bandwidth).fold(f64::INFINITY, f64::min)
    }

    /// The hops out of a node over anything but PCIe.
    pub(crate) fn exits(&self, from: Node) -> impl Iterator<Item = Hop> {
        self.exits.get(&from).into_iter().flatten().copied()
    }

    pub(crate) fn hop(&self, from: Node, to: Node) -> Option<Hop> {
        self.exits(from).find(|hop| hop.to == to)
    }

    fn gpu_link_path(&self, a: GpuId, b: GpuId) -> Option<Path> {
        let towards = |gpu, to| self.hop(Node::Gpu(gpu), to);
        let direct = towards(a, Node::Gpu(b)).map(|hop| vec![hop]);
        let switched = towards(a, Node::GpuSwitch).zip(towards(b, Node::GpuSwitch)).filter(|_| self.same_clique(a, b));
        let switched = switched.map(|(up, down)| vec![up, down.reversed()]);
        let widest = switched.into_iter().chain(direct).max_by(|x, y| self.narrowest(x).total_cmp(&self.narrowest(y)));
        let hops = widest.or_else(|| self.relayed(a, b))?;
        let gpus_entered = hops.iter().filter(|hop| hop.to != Node::GpuSwitch).count();
        let links = hops.iter().map(|hop| &self.links[hop.link.0]);
        let kind = match self.links[hops[0].link.0].kind {
            LinkKind::Nvlink => PathKind::Nvlink(links.map(|link| link.count).min()?),
            _ => PathKind::Xgmi,
        };
        Some(Path { latency: kind.latency() * gpus_entered as f64, ..self.path_over(kind, hops) })
    }

    fn same_clique(&self, a: GpuId, b: GpuId) -> bool {
        match (&self.gpus[a.0].fabric, &self.gpus[b.0].fabric) {
            (Some(a), Some(b)) => (&a.pod, a.clique) == (&b.pod, b.clique),
            _ => true,
        }
    }

    /// The widest of the shortest routes through other GPUs. An xGMI hive forwards in hardware; NVLink does not.
    fn relayed(&self, a: GpuId, b: GpuId) -> Option<Vec<Hop>> {
        // For each GPU reached: the distance, the width and the last hop.
        let mut reached: Vec<Option<(usize, f64, Option<Hop>)>> = vec![None; self.gpus.len()];
        reached[a.0] = Some((0, f64::INFINITY, None));
        let mut queue = VecDeque::from([a]);
        while let Some(gpu) = queue.pop_front().filter(|&gpu| gpu != b) {
            let (distance, width, _) = reached[gpu.0]?;
            for hop in self.exits(Node::Gpu(gpu)) {
                let link = &self.links[hop.link.0];
                let (Node::Gpu(next), LinkKind::Xgmi) = (hop.to, link.kind) else { continue };
                let width = width.min(link.bandwidth);
                match reached[next.0] {
                    None => queue.push_back(next),
                    Some((old_distance, old_width, _)) if old_distance > distance && old_width < width => {}
                    Some(_) => continue,
                }
                reached[next.0] = Some((distance + 1, width, Some(hop)));
            }
        }
        let last_hop_to = |node| match node {
            Node::Gpu(gpu) => reached[gpu.0]?.2,
            _ => None,
        };
        let mut hops: Vec<_> = std::iter::successors(last_hop_to(Node::Gpu(b)), |hop| last_hop_to(hop.from)).collect();
        hops.reverse();
        (!hops.is_empty()).then_some(hops)
    }

    /// The PCIe hops from a device up to its CPU.
    pub(crate) fn ascent(&self, node: Node) -> Vec<Hop> {
        let up = |from| self.slot(from).map(|slot| Hop { link: slot.uplink, from, to: slot.parent });
        std::iter::successors(up(node), |hop| up(hop.to)).collect()
    }

    /// A GPU's own link to its CPU, which it prefers to PCIe.
    pub(crate) fn cpu_shortcut(&self, node: Node) -> Option<Hop> {
        self.exits(node).find(|hop| matches!(hop.to, Node::Cpu(_)))
    }

    fn pci_path(&self, a: Node, b: Node) -> Path {
        let (mut up, mut down) = (self.ascent(a), self.ascent(b));
        while up.len() > 1 && up.last() == down.last() {
            up.pop();
            down.pop();
        }
        let kind = match up[up.len() - 1].to {
            Node::PciSwitch(_) if up.len() + down.len() == 2 => PathKind::Pix,
            Node::PciSwitch(_) => PathKind::Pxb,
            _ => return self.path_through_cpus(a, b),
        };
        up.extend(down.into_iter().rev().map(Hop::reversed));
        self.path_over(kind, up)
    }

    pub(crate) fn path_through_cpus(&self, a: Node, b: Node) -> Path {
        let [(cpu_a, mut up), (cpu_b, down)] = [a, b].map(|node| {
            let ascent = self.ascent(node);
            (ascent[ascent.len() - 1].to, self.cpu_shortcut(node).map_or(ascent, |hop| vec![hop]))
        });
        let bridge = |node| self.slot(node).and_then(|slot| slot.host_bridge.as_deref());
        let kind = match () {
            () if cpu_a != cpu_b => PathKind::Sys,
            () if bridge(a).zip(bridge(b)).is_some_and(|(a, b)| a != b) => PathKind::Node,
            () => PathKind::Phb,
        };
        if kind == PathKind::Sys {
            up.extend(self.hop(cpu_a, cpu_b));
        }
        up.extend(down.into_iter().rev().map(Hop::reversed));
        self.path_over(kind, up)
    }
}
