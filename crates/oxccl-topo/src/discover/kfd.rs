//! AMD GPUs, their partitions and xGMI links from the KFD topology, and their UALoE fabric from amdgpu.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::report::GpuReport;
use super::sysfs::{Sysfs, list, read, unavailable};
use super::{Answer, Capability, Gpus};
use crate::catalog::{UALOE_LINKS, gpu_link_rate};
use crate::xml::{Element, class};
use crate::{BusId, LinkKind};

const NODES: &str = "class/kfd/kfd/topology/nodes";
const LINK_TYPE_XGMI: u64 = 11;
const ONE_HOP_WEIGHT: u64 = 15;

/// A `properties` file: a name and a number on each line.
struct Properties(String);

impl Properties {
    fn of(folder: &Path) -> io::Result<Self> {
        fs::read_to_string(folder.join("properties")).map(Self)
    }

    fn get(&self, name: &str) -> u64 {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.and_then(|value| value.trim().parse().ok()).unwrap_or(0)
    }

    /// A partition has its number in the function bits.
    fn address(&self) -> BusId {
        let [.., bus, slot] = self.get("location_id").to_be_bytes();
        BusId { domain: self.get("domain") as u32, bus, device: slot >> 3, function: slot & 7 }
    }
}

/// A GPU, or one partition of it.
struct KfdNode {
    folder: PathBuf,
    bus_id: BusId,
    arch: Option<String>,
    compute_units: u64,
}

impl KfdNode {
    fn new(sysfs: &Sysfs, folder: PathBuf, properties: &Properties) -> Self {
        let (bus_id, version) = (properties.address(), properties.get("gfx_target_version"));
        Self {
            folder,
            bus_id: if sysfs.is_gpu(bus_id) { bus_id } else { bus_id.card() },
            arch: (version > 0).then(|| format!("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100)),
            compute_units: properties.get("simd_count") / properties.get("simd_per_cu").max(1),
        }
    }

    /// How many xGMI links lead straight to each other node.
    fn neighbours(&self) -> Answer<BTreeMap<u64, u32>> {
        // KFD reports the published rate of a bundle in MB/s, and 0 for a peer that is several hops away.
        let published = gpu_link_rate(LinkKind::Xgmi, self.arch.as_deref()) / 0.75e6;
        let mut neighbours = BTreeMap::new();
        for (_, folder) in list(&self.folder.join("io_links"))? {
            let Some(link) = visible(&folder)? else { continue };
            let bandwidth = link.get("max_bandwidth");
            if link.get("type") == LINK_TYPE_XGMI && (bandwidth > 0 || link.get("weight") <= ONE_HOP_WEIGHT) {
                neighbours.insert(link.get("node_to"), ((bandwidth as f64 / published + 0.1) as u32).clamp(1, 255));
            }
        }
        Ok(neighbours)
    }
}

/// The properties of a node or link, unless it belongs to a GPU that this container was not given.
fn visible(folder: &Path) -> Answer<Option<Properties>> {
    match Properties::of(folder) {
        Ok(properties) => Ok(Some(properties)),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
        Err(error) => Err(Capability::Failed(format!("cannot read {}/properties: {error}", folder.display()))),
    }
}

pub(super) fn gpus(sysfs: &Sysfs) -> Answer<BTreeMap<BusId, GpuReport>> {
    let mut nodes = BTreeMap::new();
    let mut hidden = 0;
    for (name, folder) in list(&sysfs.path(NODES))? {
        let Ok(number) = name.parse::<u64>() else { continue };
        match visible(&folder)? {
            Some(node) if node.get("simd_count") > 0 => drop(nodes.insert(number, KfdNode::new(sysfs, folder, &node))),
            Some(_) => {}
            None => hidden += 1,
        }
    }
    match (nodes.len(), hidden) {
        (0, 0) => return Err(Capability::Absent("KFD lists no GPU".to_owned())),
        (0, _) => return Err(Capability::Failed(format!("permission denied for {hidden} KFD nodes"))),
        _ => {}
    }
    let mut gpus = BTreeMap::new();
    for node in nodes.values() {
        if gpus.contains_key(&node.bus_id) {
            continue;
        }
        let partitions = || nodes.iter().filter(|(_, other)| other.bus_id == node.bus_id);
        let neighbours = node.neighbours().map_err(|problem| match problem {
            Capability::Absent(reason) => Capability::Failed(reason),
            failed => failed,
        })?;
        let gpu = Element::gpu(node.arch.as_deref())
            .with("sm", partitions().map(|(_, part)| part.compute_units).sum::<u64>())
            .with_some("partitions", Some(partitions().count()).filter(|&count| count > 1));
        let nodes = partitions().map(|(&number, _)| number).collect();
        gpus.insert(node.bus_id, GpuReport { bus_id: node.bus_id, gpu, nodes, neighbours });
    }
    Ok(gpus)
}

/// A CPU's node has the number zero.
pub(super) fn gpu_id(sysfs: &Sysfs, address: BusId) -> io::Result<u32> {
    let id_of = |(_, folder): (_, PathBuf)| {
        let id = read(folder.join("gpu_id"))?.parse().ok()?;
        (id != 0 && Properties::of(&folder).ok()?.address() == address).then_some(id)
    };
    let nodes = list(&sysfs.path(NODES)).map_err(|problem| io::Error::other(problem.to_string()))?;
    match nodes.into_iter().filter_map(id_of).collect::<Vec<_>>()[..] {
        [id] => Ok(id),
        ref found => Err(io::Error::other(format!("it lists {} GPUs at {address}", found.len()))),
    }
}

/// Marks the GPUs that are active in a pod, and links them to its switches.
pub(super) fn join_fabric(sysfs: &Sysfs, gpus: &mut Gpus) -> Answer<()> {
    let answers: Vec<_> =
        gpus.iter_mut().map(|(&bus_id, gpu)| join(&sysfs.device(bus_id).join("ualink"), gpu)).collect();
    let telling = answers.into_iter().max_by_key(|answer| match answer {
        Err(Capability::Failed(_)) => 2,
        Ok(()) => 1,
        Err(_) => 0,
    });
    telling.unwrap_or_else(|| Err(Capability::Absent("there is no AMD GPU".to_owned())))
}

fn join(folder: &Path, gpu: &mut Element) -> Answer<()> {
    let path = folder.join("accel_state");
    let state = fs::read_to_string(&path).map_err(|error| unavailable(&path, &error))?.trim().to_ascii_lowercase();
    match state.as_str() {
        "active" => {}
        "error" => return Err(Capability::Failed(format!("{} says error", path.display()))),
        _ => return Err(Capability::Absent(format!("the accelerator is {state}, not active"))),
    }
    let number = |name| read(folder.join(name))?.parse::<u32>().ok();
    let (Some(pod), Some(clique)) = (read(folder.join("ppod_id")), number("vpod_id")) else {
        return Err(Capability::Failed(format!("{} has no valid ppod_id and vpod_id", folder.display())));
    };
    gpu.set("fabric_pod", pod);
    gpu.set("fabric_clique", clique);
    if let Some(size) = number("vpod_size") {
        gpu.set("fabric_size", size);
    }
    // Peers in one tray also talk through the switches, though KFD lists them as neighbours.
    let uplink = Element::gpu_link("xgmi", BusId::UNSEEN_SWITCH, UALOE_LINKS, class::GPU_SWITCH);
    gpu.children = vec![uplink.with("fabric_supported", 1)];
    Ok(())
}
