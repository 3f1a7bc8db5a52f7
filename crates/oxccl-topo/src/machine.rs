//! One host.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::xml::{self, Element};
use crate::{
    BusId, Cpu, Gpu, GpuId, Hop, Link, LinkId, Nic, Node, PciSlot, PciSwitch, Probe, ReadOptions, TopoError, assemble,
    infer,
};

/// One host: its devices and the links between them.
///
/// Methods that take ids panic on those of another machine that are out of range.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Machine {
    pub(crate) cpus: Vec<Cpu>,
    pub(crate) pci_switches: Vec<PciSwitch>,
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) nics: Vec<Nic>,
    pub(crate) gpu_switches: Vec<BusId>,
    pub(crate) links: Vec<Link>,
    pub(crate) notes: Vec<String>,
    pub(crate) probes: Vec<Probe>,
    /// What the rest was made from.
    #[serde(skip)]
    pub(crate) system: Element,
    /// The hops out of each node over anything but PCIe, so that routing need not scan all links.
    #[serde(skip)]
    pub(crate) exits: BTreeMap<Node, Vec<Hop>>,
}

impl Machine {
    /// Reads an NCCL or RCCL topology file.
    pub fn from_file(path: impl AsRef<std::path::Path>) -> Result<Self, TopoError> {
        Self::from_file_with(path, &ReadOptions::default())
    }

    /// Reads a topology file, with `options` supplying what it leaves out.
    pub fn from_file_with(path: impl AsRef<std::path::Path>, options: &ReadOptions) -> Result<Self, TopoError> {
        let path = path.as_ref();
        Self::from_xml(xml::read(path)?, &path.display().to_string(), options)
    }

    /// Reads the contents of a topology file, which errors call `origin`.
    pub fn from_xml(xml: impl AsRef<[u8]>, origin: &str, options: &ReadOptions) -> Result<Self, TopoError> {
        let gpu_model = options.checked_gpu_model()?;
        let read = || {
            let mut system = xml::parse(xml.as_ref())?;
            infer::complete(&mut system, options, gpu_model)?;
            assemble::machine(system)
        };
        read().map_err(|flaw| flaw.within(origin))
    }

    /// The topology XML: RCCL's version 2 for AMD GPUs, else NCCL's version 1. All but the probes reads back the same.
    pub fn to_xml(&self) -> String {
        self.system.to_string()
    }

    /// The NUMA nodes.
    pub fn cpus(&self) -> &[Cpu] {
        &self.cpus
    }

    /// The PCI switches.
    pub fn pci_switches(&self) -> &[PciSwitch] {
        &self.pci_switches
    }

    /// The GPUs: in the order of their ranks in a file, and of their bus ids when discovered.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// The id of every GPU.
    pub fn gpu_ids(&self) -> Vec<GpuId> {
        (0..self.gpus.len()).map(GpuId).collect()
    }

    /// The NICs.
    pub fn nics(&self) -> &[Nic] {
        &self.nics
    }

    /// The NVSwitches behind [`Node::GpuSwitch`] that have an address on this host.
    pub fn gpu_switches(&self) -> &[BusId] {
        &self.gpu_switches
    }

    /// Every link.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// What was inferred, assumed or ignored in describing the machine.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// What discovery asked, and how each source answered. Empty for files and models.
    pub fn probes(&self) -> &[Probe] {
        &self.probes
    }

    /// The GPU at a bus id in any letter case. The id of a partition gives the GPU that it is part of.
    pub fn gpu_by_bus_id(&self, bus_id: &str) -> Option<GpuId> {
        let wanted: BusId = bus_id.parse().ok()?;
        let holds = |gpu: &Gpu| gpu.bus_id == wanted.card() && u32::from(wanted.function) < gpu.partitions;
        let exact = self.gpus.iter().position(|gpu| gpu.bus_id == wanted);
        exact.or_else(|| self.gpus.iter().position(holds)).map(GpuId)
    }

    /// Where a node sits in the PCI tree, if it has a parent there.
    pub fn slot(&self, node: Node) -> Option<&PciSlot> {
        match node {
            Node::PciSwitch(index) => Some(&self.pci_switches[index].slot),
            Node::Gpu(gpu) => Some(&self.gpus[gpu.0].slot),
            Node::Nic(nic) => Some(&self.nics[nic.0].slot),
            Node::Cpu(_) | Node::GpuSwitch | Node::Network => None,
        }
    }

    /// A short name, such as `GPU3`, `CPU1` or `PCI 0000:41:00.0`.
    pub fn name(&self, node: Node) -> String {
        match node {
            Node::Cpu(index) => format!("CPU{}", self.cpus[index].numa_id),
            Node::PciSwitch(index) => format!("PCI {}", self.pci_switches[index].bus_id),
            Node::Gpu(gpu) => self.gpus[gpu.0].name.clone(),
            Node::Nic(nic) => self.nics[nic.0].name.clone(),
            Node::GpuSwitch => "switch".to_owned(),
            Node::Network => "network".to_owned(),
        }
    }

    /// A link in words, such as `xGMI GPU0 - GPU1`.
    pub fn link_name(&self, link: LinkId) -> String {
        let Link { ends: [a, b], kind, .. } = self.links[link.0];
        format!("{kind} {} - {}", self.name(a), self.name(b))
    }
}
