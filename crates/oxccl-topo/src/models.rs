//! Built-in machines, after their makers' public specifications.

use serde::Serialize;

use crate::catalog::{GpuModel, Wiring};
use crate::error::quoted;
use crate::xml::{Element, class};
use crate::{BusId, Machine, TopoError, assemble};

/// A built-in machine.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Model {
    /// What [`Machine::model`] takes.
    pub name: &'static str,
    /// One line about it.
    pub description: &'static str,
    #[serde(skip)]
    layout: Layout,
}

/// Equal groups of GPUs with their NICs, each under a PCI switch, shared out evenly among the NUMA nodes.
#[derive(Clone, Copy, Debug)]
struct Layout {
    processor: Processor,
    numa_nodes: usize,
    gpu: &'static str,
    groups: usize,
    group_gpus: usize,
    group_nics: usize,
    nic_gigabits: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Processor {
    Epyc,
    SapphireRapids,
    Grace,
}

const POD_GPUS: u32 = 72;

const NIC_PER_GPU: Layout = Layout {
    processor: Processor::SapphireRapids,
    numa_nodes: 2,
    gpu: "h100",
    groups: 8,
    group_gpus: 1,
    group_nics: 1,
    nic_gigabits: 400,
};

const PAIRS: Layout = Layout { processor: Processor::Epyc, groups: 4, group_gpus: 2, nic_gigabits: 200, ..NIC_PER_GPU };

const MODELS: &[Model] = &[
    Model {
        name: "mi250x",
        description: "4 AMD MI250X as 8 GPUs with 1, 2 or 4 xGMI links to 3 neighbours, 4 NICs of 200 Gb/s",
        layout: Layout { gpu: "mi250x", numa_nodes: 4, ..PAIRS },
    },
    Model {
        name: "mi300x",
        description: "8 AMD MI300X in a full xGMI mesh, 8 NICs of 400 Gb/s",
        layout: Layout { gpu: "mi300x", ..NIC_PER_GPU },
    },
    Model {
        name: "mi355x",
        description: "8 AMD MI355X in a full xGMI mesh, 8 NICs of 400 Gb/s",
        layout: Layout { gpu: "mi355x", processor: Processor::Epyc, ..NIC_PER_GPU },
    },
    Model {
        name: "a100",
        description: "8 NVIDIA A100 with 12 NVLinks each to NVSwitches, 8 NICs of 200 Gb/s",
        layout: Layout { gpu: "a100", group_nics: 2, ..PAIRS },
    },
    Model {
        name: "h100",
        description: "8 NVIDIA H100 with 18 NVLinks each to NVSwitches, 8 NICs of 400 Gb/s",
        layout: NIC_PER_GPU,
    },
    Model {
        name: "pcie",
        description: "8 NVIDIA L40S on two PCIe 4 switches with no NVLink, 2 NICs of 200 Gb/s",
        layout: Layout { gpu: "l40s", groups: 2, group_gpus: 4, ..PAIRS },
    },
    Model {
        name: "pod",
        description: "one of the 18 hosts of an NVIDIA GB200 NVL72 rack: 4 GPUs with 18 NVLinks and C2C, 4 NICs of 400 Gb/s",
        layout: Layout { gpu: "gb200", processor: Processor::Grace, groups: 4, ..NIC_PER_GPU },
    },
    Model {
        name: "ualoe-pod",
        description: "one of the 18 hosts of an AMD MI455X rack: 4 GPUs on UALoE switches, 4 NICs of 800 Gb/s",
        layout: Layout {
            gpu: "mi455x",
            processor: Processor::Epyc,
            numa_nodes: 1,
            groups: 4,
            nic_gigabits: 800,
            ..NIC_PER_GPU
        },
    },
];

impl Machine {
    /// Every built-in machine.
    pub fn models() -> &'static [Model] {
        MODELS
    }

    /// The built-in machine with this name, in any letter case.
    pub fn model(name: &str) -> Result<Self, TopoError> {
        let model = MODELS.iter().find(|model| model.name.eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let known = MODELS.iter().map(|model| model.name).collect::<Vec<_>>().join(", ");
            TopoError::Argument(format!("unknown machine model {}; the models are {known}", quoted(name)))
        })?;
        let system = model.layout.system(GpuModel::named(model.layout.gpu)?);
        assemble::machine(system).map_err(|flaw| flaw.within(model.name))
    }
}

impl Processor {
    fn element(self) -> Element {
        let x86 = |vendor| Element::new("cpu").with("arch", "x86_64").with("vendor", vendor);
        match self {
            Self::Epyc => x86("AuthenticAMD").with("familyid", 25).with("modelid", 1),
            Self::SapphireRapids => x86("GenuineIntel").with("familyid", 6).with("modelid", 143),
            Self::Grace => Element::new("cpu").with("arch", "arm64"),
        }
    }
}

impl Layout {
    fn system(&self, model: &GpuModel) -> Element {
        let address = |group: usize, slot: usize| BusId {
            domain: 0,
            bus: (16 * (group + 1) + slot) as u8,
            device: 0,
            function: 0,
        };
        let pci = |bus_id: BusId, class| {
            let speed = format!("{}.0 GT/s PCIe", model.pcie_rate);
            Element::new("pci")
                .with("busid", bus_id)
                .with("class", class)
                .with("link_speed", speed)
                .with("link_width", 16)
        };
        let board: Vec<_> = (0..self.groups * self.group_gpus)
            .map(|index| address(index / self.group_gpus, 1 + index % self.group_gpus))
            .collect();
        let mut cpus: Vec<_> = (0..self.numa_nodes).map(|node| self.processor.element().with("numaid", node)).collect();
        for group in 0..self.groups {
            let gpus = (group * self.group_gpus..).take(self.group_gpus);
            let gpus = gpus.map(|index| pci(board[index], class::GPU).with_children([self.gpu(model, &board, index)]));
            let nics = (0..self.group_nics).map(|slot| {
                let index = group * self.group_nics + slot;
                let net = Element::net(&format!("net{index}"), Some(self.nic_gigabits * 1000), true).with("dev", index);
                pci(address(group, 8 + slot), class::NIC).with_children([Element::new("nic").with_children([net])])
            });
            let switch = pci(address(group, 0), class::BRIDGE).with("host_bridge", group);
            cpus[group * self.numa_nodes / self.groups].children.push(switch.with_children(gpus.chain(nics)));
        }
        Element::new("system").with_children(cpus)
    }

    fn gpu(&self, model: &GpuModel, board: &[BusId], index: usize) -> Element {
        let c2c = (self.processor == Processor::Grace).then(|| Element::new("c2c").with("count", 5).with("bw", 45_000));
        let gpu = model.element(board, index).with("dev", index).with_children(c2c);
        match model.wiring {
            Wiring::Rack(_) => gpu.with("fabric_pod", "pod").with("fabric_clique", 0).with("fabric_size", POD_GPUS),
            _ => gpu,
        }
    }
}
