//! NUMA nodes and the PCI tree, from sysfs.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use super::{Answer, Capability};
use crate::BusId;
use crate::catalog::{AMD_PCI_VENDOR, NVIDIA_PCI_VENDOR, pcie_transfers};
use crate::xml::{Class, Element, class, parse_hex};

pub(super) struct Sysfs {
    root: PathBuf,
}

/// The text of a one-value file.
pub(super) fn read(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// Tells a file that is not there from one that cannot be read.
pub(super) fn unavailable(path: &Path, error: &io::Error) -> Capability {
    match error.kind() {
        io::ErrorKind::NotFound => Capability::Absent(format!("there is no {}", path.display())),
        _ => Capability::Failed(format!("cannot read {}: {error}", path.display())),
    }
}

/// A folder's entries as name and path, with `mlx5_2` before `mlx5_10`.
pub(super) fn list(folder: &Path) -> Answer<Vec<(String, PathBuf)>> {
    let entry = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|next| next.map(entry)).collect());
    let mut entries: Vec<(String, PathBuf)> = entries.map_err(|error| unavailable(folder, &error))?;
    entries.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    Ok(entries)
}

/// The address in the last part of a path, if it has one.
pub(super) fn bus_id_of(folder: &Path) -> Option<BusId> {
    folder.file_name()?.to_str()?.parse().ok()
}

impl Sysfs {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    pub fn path(&self, below_sys: &str) -> PathBuf {
        self.root.join("sys").join(below_sys)
    }

    pub fn device(&self, bus_id: BusId) -> PathBuf {
        self.path("bus/pci/devices").join(bus_id.to_string())
    }

    pub fn pci_devices(&self) -> Answer<Vec<BusId>> {
        Ok(list(&self.path("bus/pci/devices"))?.iter().filter_map(|(_, path)| bus_id_of(path)).collect())
    }

    pub fn is_gpu(&self, bus_id: BusId) -> bool {
        let hex = |name| parse_hex(&read(self.device(bus_id).join(name))?);
        hex("class").map(Class::of) == Some(Class::Gpu)
            && matches!(hex("vendor"), Some(NVIDIA_PCI_VENDOR | AMD_PCI_VENDOR))
    }

    /// A `system` element with each NUMA node that has cores, and at least one.
    pub fn system(&self) -> Element {
        let processor = self.processor();
        let nodes = list(&self.path("devices/system/node")).unwrap_or_default();
        let cpus = nodes.iter().filter_map(|(name, path)| {
            let numa_id: u32 = name.strip_prefix("node")?.parse().ok()?;
            let cores = read(path.join("cpumap")).filter(|mask| mask.contains(|c| !matches!(c, '0' | ',')))?;
            Some(processor.clone().with("numaid", numa_id).with("affinity", cores))
        });
        let system = Element::new("system").with_children(cpus);
        if system.has("cpu") { system } else { system.with_children([processor.with("numaid", 0)]) }
    }

    /// A `cpu` element for the first processor of `/proc/cpuinfo`, which is slow to read in full.
    fn processor(&self) -> Element {
        let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { std::env::consts::ARCH };
        let mut cpu = Element::new("cpu").with("arch", arch);
        let lines = File::open(self.root.join("proc/cpuinfo")).map(|file| BufReader::with_capacity(512, file).lines());
        for line in lines.into_iter().flatten().map_while(Result::ok).take_while(|line| !line.is_empty()) {
            match line.split_once(':').map(|(key, value)| (key.trim(), value)) {
                Some(("vendor_id", value)) => cpu.set("vendor", value),
                Some(("cpu family", value)) => cpu.set("familyid", value),
                Some(("model", value)) => cpu.set("modelid", value),
                _ => {}
            }
        }
        cpu
    }

    /// The `pci` element of a device, if sysfs shows it.
    pub fn slot(&self, bus_id: BusId) -> Option<Element> {
        fs::canonicalize(self.device(bus_id)).ok().map(|folder| pci_element(&folder))
    }

    /// Adds a `gpu` or `nic` element with the switches above it, and says whether sysfs shows its place.
    pub fn insert(&self, system: &mut Element, bus_id: BusId, device: Element) -> bool {
        let Ok(folder) = fs::canonicalize(self.device(bus_id)) else {
            let class = if device.name == "gpu" { class::GPU } else { class::NIC };
            let pci = Element::new("pci").with("busid", bus_id).with("class", class);
            system.find_mut("cpu")[0].children.push(pci.with_children([device]));
            return false;
        };
        let numa_id = read(folder.join("numa_node"));
        let mut cpus = system.find_mut("cpu");
        let mut parent =
            cpus.swap_remove(cpus.iter().position(|cpu| cpu.get("numaid") == numa_id.as_deref()).unwrap_or(0));
        // Below the root port, each switch shows as two bridges: its upstream port, then one downstream port.
        let mut bridges: Vec<_> = folder.ancestors().skip(1).take_while(|path| bus_id_of(path).is_some()).collect();
        bridges.reverse();
        let root_complex = bridges.first().map_or(folder.parent(), |port| port.parent());
        let mut host_bridge = root_complex.and_then(|path| path.file_name()?.to_str()?.strip_prefix("pci"));
        for switch in bridges.into_iter().skip(1).step_by(2) {
            let element = pci_element(switch).with_some("host_bridge", host_bridge.take());
            let known = parent.children.iter().position(|child| child.get("busid") == element.get("busid"));
            let index = known.unwrap_or(parent.children.len());
            parent.children.extend(known.is_none().then_some(element));
            parent = &mut parent.children[index];
        }
        let pci = pci_element(&folder).with("busid", bus_id).with_some("host_bridge", host_bridge);
        parent.children.push(pci.with_children([device]));
        true
    }
}

fn pci_element(folder: &Path) -> Element {
    let mut pci = Element::new("pci").with_some("busid", bus_id_of(folder));
    for name in ["class", "vendor", "device", "subsystem_vendor", "subsystem_device"] {
        pci = pci.with_some(name, read(folder.join(name)));
    }
    // An idle link drops its speed, so take the most that both ends can do. Lanes lost in training stay lost.
    let speeds = folder.ancestors().take(2).filter_map(|end| pcie_transfers(&read(end.join("max_link_speed"))?));
    let lanes = |name| read(folder.join(name))?.parse::<u8>().ok().filter(|lanes| (1..255).contains(lanes));
    pci.with_some("link_speed", speeds.reduce(f64::min).map(|speed| format!("{speed:.1} GT/s PCIe")))
        .with_some("link_width", lanes("current_link_width").or_else(|| lanes("max_link_width")))
}
