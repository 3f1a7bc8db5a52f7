//! Checks an element tree and makes a [`Machine`] of it.

use std::collections::{BTreeMap, BTreeSet};

use crate::catalog::{self, GpuModel};
use crate::error::Flaw;
use crate::xml::{Class, Element};
use crate::{
    BusId, Cpu, Fabric, Gpu, GpuId, Hop, Link, LinkId, LinkKind, Machine, Nic, NicId, Node, PciSlot, PciSwitch, Port,
    Vendor,
};

/// The most CPUs, GPUs or NICs in one host. It bounds the work over all pairs.
pub(crate) const MAX_DEVICES: usize = 256;
const MAX_PCI_SWITCHES: usize = 4096;
/// No port has this many megabits a second, but files from Slingshot hosts count kilobits.
const KILOBIT_SPEEDS: i64 = 10_000_000;
const BYTES_PER_MEGABIT: f64 = 125e3;

pub(crate) fn machine(mut system: Element) -> Result<Machine, Flaw> {
    number(devices(&mut system, "gpu"), "rank")?;
    number(devices(&mut system, "nic"), "index")?;
    let mut machine = Assembly::of(&system)?;
    let amd = machine.gpus.iter().any(|gpu| gpu.vendor == Some(Vendor::Amd));
    system.set("version", if amd { 2 } else { 1 });
    machine.system = system;
    Ok(machine)
}

pub(crate) fn require_cpu(system: &Element) -> Result<(), Flaw> {
    if system.has("cpu") {
        Ok(())
    } else {
        Err(system.flaw("<system> has no <cpu> element, so it describes no machine"))
    }
}

/// The `gpu` or `nic` elements that become devices: further GPUs in one slot are partitions, and a NIC needs a port.
fn devices<'a>(parent: &'a mut Element, name: &str) -> Vec<&'a mut Element> {
    let first_gpu = parent.children.iter().position(|child| child.name == "gpu");
    let mut found = Vec::new();
    for (position, child) in parent.children.iter_mut().enumerate() {
        if child.name != name {
            found.extend(devices(child, name));
        } else if Some(position) == first_gpu || child.has("net") {
            found.push(child);
        }
    }
    found
}

/// Gives every device its own number in `attribute`, keeping those that it has if they are all there and distinct.
fn number(mut devices: Vec<&mut Element>, attribute: &str) -> Result<(), Flaw> {
    if let Some(extra) = devices.get(MAX_DEVICES) {
        return Err(extra.flaw(format!("more than {MAX_DEVICES} <{}> elements, the limit for one host", extra.name)));
    }
    let mut numbers = BTreeSet::new();
    for device in &devices {
        numbers.extend(device.integer::<i64>(attribute)?.filter(|&number| number >= 0));
    }
    if numbers.len() < devices.len() {
        let driver_number = |element: &Element| element.get("dev")?.parse::<u32>().ok();
        devices.sort_by_key(|device| {
            driver_number(device).or_else(|| driver_number(device.all("net").next()?)).unwrap_or(u32::MAX)
        });
        for (number, device) in devices.into_iter().enumerate() {
            device.set(attribute, number);
        }
    }
    Ok(())
}

/// A GPU or NIC that the walk found, before it has its place in the order.
struct Found<'a> {
    number: i64,
    element: &'a Element,
    pci: Option<&'a Element>,
    parent: Node,
    cpu: usize,
    host_bridge: Option<&'a str>,
}

struct Assembly<'a> {
    machine: Machine,
    gpus: Vec<Found<'a>>,
    nics: Vec<Found<'a>>,
}

impl<'a> Assembly<'a> {
    fn of(system: &'a Element) -> Result<Machine, Flaw> {
        let machine = Machine {
            cpus: Vec::new(),
            pci_switches: Vec::new(),
            gpus: Vec::new(),
            nics: Vec::new(),
            gpu_switches: Vec::new(),
            links: Vec::new(),
            notes: system.all("note").filter_map(|note| note.get("text")).map(str::to_owned).collect(),
            probes: Vec::new(),
            system: Element::new("system"),
            exits: BTreeMap::new(),
        };
        let mut this = Self { machine, gpus: Vec::new(), nics: Vec::new() };
        for cpu in system.all("cpu") {
            this.add_cpu(cpu)?;
        }
        require_cpu(system)?;
        let (mut gpus, mut nics) = (std::mem::take(&mut this.gpus), std::mem::take(&mut this.nics));
        gpus.sort_by_key(|found| found.number);
        nics.sort_by_key(|found| found.number);
        gpus.iter().try_for_each(|found| this.add_gpu(found))?;
        nics.iter().try_for_each(|found| this.add_nic(found))?;
        this.add_gpu_links(&gpus)?;
        Ok(this.machine)
    }

    fn link(&mut self, ends: [Node; 2], kind: LinkKind, count: u32, bandwidth: f64) -> LinkId {
        let id = LinkId(self.machine.links.len());
        self.machine.links.push(Link { ends, kind, count, bandwidth });
        if kind != LinkKind::Pcie {
            let hop = Hop { link: id, from: ends[0], to: ends[1] };
            for hop in [hop, hop.reversed()] {
                self.machine.exits.entry(hop.from).or_default().push(hop);
            }
        }
        id
    }

    fn add_cpu(&mut self, element: &'a Element) -> Result<(), Flaw> {
        let index = self.machine.cpus.len();
        if index == MAX_DEVICES {
            return Err(element.flaw(format!("more than {MAX_DEVICES} <cpu> elements, the limit for one host")));
        }
        let numa_id = element.integer("numaid")?.unwrap_or(index as i32);
        // A second element for one NUMA node adds to the first.
        let cpu = self.machine.cpus.iter().position(|cpu| cpu.numa_id == numa_id).unwrap_or(index);
        if cpu == index {
            let text = |name| element.get(name).map(str::to_owned);
            self.machine.cpus.push(Cpu {
                numa_id,
                affinity: text("affinity"),
                arch: text("arch"),
                vendor: text("vendor"),
            });
            let rate = catalog::cpu_interconnect_rate(element);
            for other in 0..index {
                self.link([Node::Cpu(other), Node::Cpu(index)], LinkKind::CpuInterconnect, 1, rate);
            }
        }
        self.walk(element, Node::Cpu(cpu), cpu, None)
    }

    /// Visits what `element`, a CPU or a switch, holds.
    fn walk(&mut self, element: &'a Element, node: Node, cpu: usize, bridge: Option<&'a str>) -> Result<(), Flaw> {
        let found = |element: &'a Element, attribute, pci, host_bridge| -> Result<Found<'a>, Flaw> {
            let number = element.integer(attribute)?.unwrap_or_default();
            Ok(Found { number, element, pci, parent: node, cpu, host_bridge })
        };
        let nics = |element: &'a Element| element.all("nic").filter(|nic| nic.has("net"));
        if element.name == "cpu" {
            for nic in nics(element) {
                self.nics.push(found(nic, "index", None, bridge)?);
            }
        }
        for pci in element.all("pci") {
            let bridge = bridge.or(pci.get("host_bridge"));
            if let Some(gpu) = pci.all("gpu").next() {
                self.gpus.push(found(gpu, "rank", Some(pci), bridge)?);
            }
            for nic in nics(pci) {
                self.nics.push(found(nic, "index", Some(pci), bridge)?);
            }
            if pci.has("pci") {
                let index = self.machine.pci_switches.len();
                if index == MAX_PCI_SWITCHES {
                    return Err(pci.flaw(format!("more than {MAX_PCI_SWITCHES} PCI switches, the limit for one host")));
                }
                let slot = self.plug(Node::PciSwitch(index), node, pci, bridge)?;
                self.machine.pci_switches.push(PciSwitch { bus_id: pci.bus_id("busid")?, slot });
                self.walk(pci, Node::PciSwitch(index), cpu, bridge)?;
            }
        }
        Ok(())
    }

    fn plug(&mut self, node: Node, parent: Node, pci: &Element, bridge: Option<&str>) -> Result<PciSlot, Flaw> {
        // The kernel reports 0 or 255 lanes for a link that it cannot see.
        let lanes = pci.integer::<u8>("link_width")?.filter(|lanes| (1..255).contains(lanes)).unwrap_or(16);
        let bandwidth = f64::from(lanes) * catalog::pcie_lane_rate(pci.get("link_speed"));
        let uplink = self.link([node, parent], LinkKind::Pcie, lanes.into(), bandwidth);
        Ok(PciSlot { parent, uplink, host_bridge: bridge.map(str::to_owned) })
    }

    fn add_gpu(&mut self, found: &Found<'_>) -> Result<(), Flaw> {
        let (gpu, pci) = (found.element, found.pci.expect("a GPU is only found in a slot"));
        let bus_id = pci.bus_id("busid")?;
        if self.machine.gpus.iter().any(|other| other.bus_id == bus_id) {
            return Err(pci.flaw(format!("two GPUs have the bus id {bus_id}")));
        }
        let model = gpu.get("model").and_then(|name| GpuModel::named(name).ok()).or_else(|| GpuModel::of_pci(pci));
        let arch = architecture(gpu, Vendor::of_pci(pci))?.or(model.map(|model| model.arch.to_owned()));
        let fabric = match gpu.get("fabric_pod") {
            Some(pod) => {
                let clique = gpu.integer("fabric_clique")?.unwrap_or(0);
                Some(Fabric { pod: pod.to_owned(), clique, size: gpu.integer("fabric_size")? })
            }
            None => None,
        };
        let slot = self.plug(Node::Gpu(GpuId(self.machine.gpus.len())), found.parent, pci, found.host_bridge)?;
        self.machine.gpus.push(Gpu {
            name: format!("GPU{}", found.number),
            bus_id,
            vendor: arch.as_deref().map(Vendor::of_arch).or(Vendor::of_pci(pci)),
            memory_bandwidth: catalog::memory_rate(model.or_else(|| GpuModel::of_arch(arch.as_deref()?))),
            arch,
            model: model.map(|model| model.name.to_owned()),
            partitions: gpu.integer("partitions")?.unwrap_or(0).max(pci.all("gpu").count() as u32),
            fabric,
            slot,
        });
        Ok(())
    }

    fn add_nic(&mut self, found: &Found<'_>) -> Result<(), Flaw> {
        let node = Node::Nic(NicId(self.machine.nics.len()));
        let ports = found.element.all("net").map(port).collect::<Result<Vec<_>, _>>()?;
        if found.element.all("net").any(|net| matches!(net.integer("speed"), Ok(Some(KILOBIT_SPEEDS..)))) {
            self.machine.notes.push(format!("read NIC{}'s speed as kb/s: in Mb/s it is over 10 Tb/s", found.number));
        }
        let bandwidth = ports.iter().map(|port| port.bandwidth).sum();
        self.link([node, Node::Network], LinkKind::Network, ports.len() as u32, bandwidth);
        let slot = match found.pci {
            Some(pci) => self.plug(node, found.parent, pci, found.host_bridge)?,
            None => {
                let uplink = self.link([node, found.parent], LinkKind::Pcie, 16, bandwidth);
                PciSlot { parent: found.parent, uplink, host_bridge: None }
            }
        };
        let bus_id = found.pci.map(|pci| pci.bus_id("busid")).transpose()?;
        self.machine.nics.push(Nic { name: format!("NIC{}", found.number), bus_id, ports, slot });
        Ok(())
    }

    fn add_gpu_links(&mut self, gpus: &[Found<'_>]) -> Result<(), Flaw> {
        // What each GPU says that it has to each other node: kind, count and bandwidth.
        let mut claims = BTreeMap::<(Node, Node), (LinkKind, u32, f64)>::new();
        let mut switches = BTreeSet::new();
        let (mut to_self, mut to_absent) = (0, 0);
        for (index, found) in gpus.iter().enumerate() {
            let from = Node::Gpu(GpuId(index));
            for element in &found.element.children {
                let kind = match element.name.as_str() {
                    "nvlink" => LinkKind::Nvlink,
                    "xgmi" => LinkKind::Xgmi,
                    _ => LinkKind::C2c,
                };
                let to = match element.class("tclass") {
                    class if kind == LinkKind::C2c || class == Some(Class::Cpu) => Some(Node::Cpu(found.cpu)),
                    Some(Class::GpuSwitch) => {
                        switches.extend(element.bus_id("target").ok().filter(|id| id.bus != 0xff || id.device != 0xff));
                        Some(Node::GpuSwitch)
                    }
                    _ => self.gpu_at(element.bus_id("target")?),
                };
                let count = u32::from(element.integer::<u8>("count")?.unwrap_or(1));
                let rate = match element.integer::<u32>("bw")? {
                    Some(megabytes @ 1..) => f64::from(megabytes) * 1e6,
                    _ => catalog::gpu_link_rate(kind, self.machine.gpus[index].arch.as_deref()),
                };
                match to {
                    None => to_absent += 1,
                    Some(to) if to == from => to_self += 1,
                    Some(_) if count == 0 => {}
                    Some(to) => {
                        let claim = claims.entry((from, to)).or_insert((kind, 0, 0.0));
                        *claim = (kind, claim.1 + count, claim.2 + f64::from(count) * rate);
                    }
                }
            }
        }
        self.machine.gpu_switches = switches.into_iter().collect();
        for (ignored, target) in [(to_self, "the GPU itself"), (to_absent, "a device that is not described")] {
            if ignored > 0 {
                self.machine.notes.push(format!("ignored {ignored} GPU link entries whose target is {target}"));
            }
        }
        self.add_agreed(&claims);
        Ok(())
    }

    fn gpu_at(&self, bus_id: BusId) -> Option<Node> {
        self.machine.gpus.iter().position(|gpu| gpu.bus_id == bus_id).map(|index| Node::Gpu(GpuId(index)))
    }

    /// A link between GPUs works only as far as both ends report it.
    fn add_agreed(&mut self, claims: &BTreeMap<(Node, Node), (LinkKind, u32, f64)>) {
        for (&(from, to), &(kind, count, bandwidth)) in claims {
            if !matches!(to, Node::Gpu(_)) {
                self.link([from, to], kind, count, bandwidth);
                continue;
            }
            let (_, back_count, back_bandwidth) = claims.get(&(to, from)).copied().unwrap_or((kind, 0, 0.0));
            if back_count < count {
                let (from, to) = (self.machine.name(from), self.machine.name(to));
                let note = format!("{from} lists {count} {kind} to {to}, which lists {back_count}; took {back_count}");
                self.machine.notes.push(note);
            }
            if from < to && back_count > 0 {
                self.link([from, to], kind, count.min(back_count), bandwidth.min(back_bandwidth));
            }
        }
    }
}

/// `sm90` or `gfx942`. On AMD GPUs `sm` counts compute units, and old files spell gfx90a as 910.
fn architecture(gpu: &Element, vendor: Option<Vendor>) -> Result<Option<String>, Flaw> {
    if let Some(gcn) = gpu.get("gcn") {
        let target = gcn.split(':').next().unwrap_or(gcn).to_ascii_lowercase();
        return Ok(Some(match target.trim_start_matches("gfx") {
            "910" => "gfx90a".to_owned(),
            number => format!("gfx{number}"),
        }));
    }
    let nvidia = vendor != Some(Vendor::Amd) && !gpu.has("xgmi");
    Ok(gpu.integer::<i32>("sm")?.filter(|&sm| nvidia && sm > 0).map(|sm| format!("sm{sm}")))
}

fn port(net: &Element) -> Result<Port, Flaw> {
    let megabits = match net.integer::<i64>("speed")? {
        Some(kilobits @ KILOBIT_SPEEDS..) => kilobits / 1000,
        Some(megabits @ 1..) => megabits,
        _ => 10_000,
    };
    Ok(Port {
        name: net.get("name").unwrap_or("net").to_owned(),
        bandwidth: megabits as f64 * BYTES_PER_MEGABIT,
        gpu_direct: net.integer::<i32>("gdr")?.is_some_and(|gdr| gdr > 0),
    })
}
