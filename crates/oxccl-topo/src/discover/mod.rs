//! Describes the machine that the process runs on.

mod kfd;
mod merge;
mod nics;
mod nvml;
mod report;
mod sysfs;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use serde::Serialize;

pub use self::report::GpuReport;
use self::sysfs::Sysfs;
use crate::xml::{self, Class, Element};
use crate::{BusId, Machine, ReadOptions, TopoError, assemble, infer};

/// How a source of facts answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "state", content = "reason")]
pub enum Capability {
    /// It answered.
    Present,
    /// It is not there, or was not needed, for this reason.
    Absent(String),
    /// It should have answered and gave this error, so the description may lack what it knows.
    Failed(String),
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Present => f.write_str("present"),
            Self::Absent(reason) => write!(f, "absent: {reason}"),
            Self::Failed(error) => write!(f, "failed: {error}"),
        }
    }
}

/// One source that discovery asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Probe {
    /// `PCI`, `KFD`, `UALoE`, `NVML` or `RDMA`; `ranks`, if they have reported on their GPUs; or `GPU links`, if
    /// some of those are unknown.
    pub name: &'static str,
    /// Its answer.
    pub capability: Capability,
}

/// A probe that is there only if the drivers describe some GPUs and not others.
pub(crate) const GPU_LINKS: &str = "GPU links";

/// The `gpu` element of each GPU that a driver knows.
type Gpus = BTreeMap<BusId, Element>;

/// A source's answer. The error is never [`Capability::Present`].
type Answer<T> = Result<T, Capability>;

impl Machine {
    /// Describes this host from sysfs, AMD's KFD and, loaded at run time, NVML.
    pub fn discover() -> Result<Self, TopoError> {
        Self::discover_with(None, None)
    }

    /// As [`Self::discover`], but with `gpus` it has only those, which may repeat. Every one of them is in the result,
    /// with a note if sysfs does not show it. NVML, which is slow to start, is left alone unless there are at least two.
    ///
    /// A topology file gives the devices their places, and discovery supplies what it leaves out.
    pub fn discover_with(file: Option<&Path>, gpus: Option<&[&str]>) -> Result<Self, TopoError> {
        Self::discover_reported(file, gpus, Vec::new())
    }

    /// The same, with the word of other processes on some of the GPUs.
    pub fn discover_reported(
        file: Option<&Path>,
        gpus: Option<&[&str]>,
        reports: Vec<GpuReport>,
    ) -> Result<Self, TopoError> {
        let wanted = gpus.map(|gpus| gpus.iter().map(|text| text.parse()).collect()).transpose()?;
        discover(Path::new("/"), Path::new(nvml::LIBRARY), file, wanted, reports)
    }
}

impl GpuReport {
    /// The GPU at this PCI address, if a driver here shows it.
    pub fn of(bus_id: &str) -> Option<Self> {
        report_on(Path::new("/"), Path::new(nvml::LIBRARY), bus_id.parse().ok()?)
    }
}

fn report_on(root: &Path, nvml_library: &Path, bus_id: BusId) -> Option<GpuReport> {
    let mut amd = kfd::gpus(&Sysfs::new(root)).unwrap_or_default();
    amd.remove(&bus_id).or_else(|| amd.remove(&bus_id.card())).or_else(|| {
        let gpu = nvml::gpus(nvml_library, Some(&vec![bus_id])).ok()?.remove(&bus_id)?;
        Some(GpuReport { bus_id, gpu, nodes: Vec::new(), neighbours: BTreeMap::new() })
    })
}

/// The number by which AMD's KFD knows the GPU, or the partition of one, that HIP shows at this PCI address.
pub fn kfd_gpu_id(bus_id: &str) -> std::io::Result<u32> {
    kfd::gpu_id(&Sysfs::new(Path::new("/")), bus_id.parse().map_err(std::io::Error::other)?)
}

/// The NUMA node of the device at this PCI address, if sysfs gives it one.
pub fn numa_node(bus_id: &str) -> Option<usize> {
    sysfs::read(Sysfs::new(Path::new("/")).device(bus_id.parse().ok()?).join("numa_node"))?.parse().ok()
}

#[derive(Default)]
struct Probes(Vec<Probe>);

impl Probes {
    fn record<T: Default>(&mut self, name: &'static str, answer: Answer<T>) -> T {
        let capability = answer.as_ref().err().cloned().unwrap_or(Capability::Present);
        self.0.push(Probe { name, capability });
        answer.unwrap_or_default()
    }
}

/// Discovery with `root` in place of `/`.
fn discover(
    root: &Path,
    nvml_library: &Path,
    file: Option<&Path>,
    wanted: Option<BTreeSet<BusId>>,
    reports: Vec<GpuReport>,
) -> Result<Machine, TopoError> {
    let origin = file.map_or("this machine".into(), |file| file.display().to_string());
    let read = |file| {
        let mut system = xml::parse(&xml::read(file)?).map_err(|flaw| flaw.within(&origin))?;
        infer::keep_first_host(&mut system);
        assemble::require_cpu(&system).map(|()| system).map_err(|flaw| flaw.within(&origin))
    };
    let described = file.map(read).transpose()?;
    let sysfs = Sysfs::new(root);
    let mut probes = Probes::default();
    let devices = probes.record("PCI", sysfs.pci_devices());
    let mut reported = probes.record("KFD", kfd::gpus(&sysfs));
    if !reports.is_empty() {
        reported.extend(probes.record("ranks", Ok(reports)).into_iter().map(|report| (report.bus_id, report)));
    }
    let mut known = report::link_up(&reported);
    // A partition has an address of its own in HIP, but not on the bus.
    let physical = |id: BusId| if !known.contains_key(&id) && known.contains_key(&id.card()) { id.card() } else { id };
    let restricted = wanted.is_some();
    let mut bus_ids: BTreeSet<_> = match wanted {
        Some(wanted) => wanted.into_iter().map(physical).collect(),
        None => devices.iter().copied().filter(|&id| sysfs.is_gpu(id)).chain(known.keys().copied()).collect(),
    };
    known.retain(|id, _| bus_ids.contains(id));
    probes.record("UALoE", kfd::join_fabric(&sysfs, &mut known));
    let others: Vec<_> = bus_ids.iter().copied().filter(|id| !known.contains_key(id)).collect();
    let nvidia = match others.len() {
        0 | 1 if restricted => {
            Err(Capability::Absent("not asked, with fewer than two GPUs that may be NVIDIA's".into()))
        }
        _ => nvml::gpus(nvml_library, restricted.then_some(&others)),
    };
    known.extend(probes.record("NVML", nvidia));
    bus_ids.extend(known.keys());
    if let Some(hidden) = bus_ids.iter().find(|id| !known.is_empty() && !known.contains_key(id)) {
        probes.record::<()>(GPU_LINKS, Err(Capability::Absent(format!("no driver here shows the GPU at {hidden}"))));
    }

    let mut system = described.unwrap_or_else(|| sysfs.system());
    if !restricted {
        let whole = system.endpoints_mut().into_iter().filter(|pci| pci.has("gpu"));
        bus_ids.extend(whole.filter_map(|pci| pci.bus_id("busid").ok()));
    }
    let (mut unseen, mut unlisted) = (Vec::new(), Vec::new());
    for (index, &bus_id) in bus_ids.iter().enumerate() {
        let numbered = |gpu: Element| gpu.with("dev", index).with("rank", index);
        let gpu = known.remove(&bus_id).map(numbered);
        if !merge::place_gpu(&mut system, &sysfs, bus_id, gpu.as_ref()) {
            unlisted.push(bus_id.to_string());
            if !sysfs.insert(&mut system, bus_id, gpu.unwrap_or_else(|| numbered(Element::gpu(None)))) {
                unseen.push(bus_id);
            }
        }
    }
    let mut ports = probes.record("RDMA", nics::rdma(&sysfs));
    if ports.is_empty() {
        ports = nics::ethernet(&sysfs);
    }
    let mut cards: Vec<_> = nics::cards(ports).collect();
    cards.retain(|(bus_id, nic)| !merge::place_nic(&mut system, &sysfs, *bus_id, nic));
    cards.retain(|(_, nic)| !merge::names_nic(&mut system, nic));
    for (bus_id, nic) in cards {
        sysfs.insert(&mut system, bus_id, nic);
    }
    merge::keep_devices(&mut system, &bus_ids);
    system.find_mut("gpu").into_iter().for_each(|gpu| gpu.children.retain(|link| leads_within(link, &bus_ids)));
    if file.is_some() && !unlisted.is_empty() {
        system.note(format!("the topology file lacks these GPUs, which discovery placed: {}", unlisted.join(", ")));
    }
    for bus_id in unseen {
        system.note(format!("sysfs does not show GPU {bus_id}; placed it under the first CPU, on 16 lanes of PCIe 3"));
    }
    for Probe { name, capability } in &probes.0 {
        if let Capability::Failed(error) = capability {
            system.note(format!("the {name} probe failed, so devices or links may be missing: {error}"));
        }
    }
    let machine = infer::complete(&mut system, &ReadOptions::default(), None).and_then(|()| assemble::machine(system));
    let machine = machine.map_err(|flaw| flaw.within(&origin))?;
    Ok(Machine { probes: probes.0, ..machine })
}

/// Whether a link leads to anything but a GPU that is left out.
fn leads_within(link: &Element, gpus: &BTreeSet<BusId>) -> bool {
    link.class("tclass") != Some(Class::Gpu) || link.bus_id("target").is_ok_and(|id| gpus.contains(&id))
}
