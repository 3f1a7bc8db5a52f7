//! Completes the PCI skeletons that cloud vendors publish, which NCCL fills in from the live machine.

use std::collections::BTreeSet;

use crate::assemble::MAX_DEVICES;
use crate::catalog::{self, GpuModel, Wiring};
use crate::error::Flaw;
use crate::xml::{Class, Element, class};
use crate::{BusId, TopoError, Vendor};

/// The PCI vendor ids of Mellanox, Broadcom, Amazon, Cray, Pensando and Google.
const NIC_VENDORS: [u32; 6] = [0x15b3, 0x14e4, 0x1d0f, 0x17db, 0x1dd8, 0x1ae0];

/// What a topology file may leave out. Errors and notes name each field by the flag given here.
///
/// Options apply only to devices that the file does not describe with a `gpu` or `nic` element.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReadOptions {
    /// `--gpu MODEL`: the model of the GPUs, such as `h100`. It implies their links.
    pub gpu: Option<String>,
    /// `--gpu-at BUS_ID`: the devices without a class that are GPUs. If empty, `gpu` takes all that are not NICs.
    pub gpu_at: Vec<BusId>,
    /// `--nic-at BUS_ID`: the devices without a class that are NICs.
    pub nic_at: Vec<BusId>,
    /// `--nic-speed GBITS`: the speed of each NIC in gigabits a second.
    pub nic_speed: Option<u32>,
}

impl ReadOptions {
    fn named_devices(&self) -> [(&str, &[BusId]); 2] {
        [("--gpu-at", &self.gpu_at), ("--nic-at", &self.nic_at)]
    }

    pub(crate) fn checked_gpu_model(&self) -> Result<Option<&'static GpuModel>, TopoError> {
        if self.nic_speed.is_some_and(|speed| !(1..10_000).contains(&speed)) {
            return Err(TopoError::Argument("--nic-speed GBITS takes 1 to 9999 gigabits a second".to_owned()));
        }
        if let Some(both) = self.gpu_at.iter().find(|bus_id| self.nic_at.contains(bus_id)) {
            return Err(TopoError::Argument(format!("{both} is given to both --gpu-at and --nic-at")));
        }
        self.gpu.as_deref().map(GpuModel::named).transpose()
    }
}

pub(crate) fn complete(system: &mut Element, options: &ReadOptions, model: Option<&GpuModel>) -> Result<(), Flaw> {
    keep_first_host(system);
    let mut notes = Vec::new();
    if !system.find_mut("pcilink").is_empty() {
        notes.push("ignored the <pcilink> elements: routes do not use links between PCI switches".to_owned());
    }
    let [has_gpus, has_nics] = ["gpu", "net"].map(|name| !system.find_mut(name).is_empty());
    let (mut gpus, mut nics, mut unclassed, mut seen) = (Vec::new(), Vec::new(), Vec::new(), BTreeSet::new());
    let mut unclassed_gpus = 0;
    for pci in system.endpoints_mut() {
        let bus_id = pci.bus_id("busid")?;
        seen.insert(bus_id);
        let is_whole = pci.has("gpu") || pci.all("nic").any(|nic| nic.has("net"));
        for (flag, named) in options.named_devices() {
            if named.contains(&bus_id) && (is_whole || pci.class("class").is_some()) {
                notes.push(format!("{flag} {bus_id} has no effect: the file says what that device is"));
            }
        }
        if is_whole {
            continue;
        }
        match pci.class("class") {
            // A server's management controller is a display device too.
            Some(Class::Gpu) if Vendor::of_pci(pci).is_none() && is_real_id(pci.hex("vendor")) => {}
            Some(Class::Gpu) => gpus.push(pci),
            Some(Class::Nic) => nics.push(pci),
            Some(_) => {}
            None if options.nic_at.contains(&bus_id) || pci.has("nic") => nics.push(pci),
            None if options.gpu_at.contains(&bus_id) || GpuModel::of_pci(pci).is_some() => gpus.push(pci),
            None if pci.hex("vendor").is_some_and(|vendor| NIC_VENDORS.contains(&vendor)) => nics.push(pci),
            None if options.gpu_at.is_empty() && options.gpu.is_some() && !has_gpus => {
                unclassed_gpus += 1;
                gpus.push(pci);
            }
            None => unclassed.push(pci),
        }
    }
    for (flag, named) in options.named_devices() {
        if let Some(absent) = named.iter().find(|bus_id| !seen.contains(bus_id)) {
            return Err(Flaw::new(format!("{flag} {absent}: the file has no device with that bus id")));
        }
    }
    if let Some(first) = unclassed.first() {
        let count = unclassed.len();
        if gpus.is_empty() && nics.is_empty() && !has_gpus && !has_nics {
            let listed: Vec<_> = unclassed.iter().take(20).filter_map(|pci| pci.get("busid")).collect();
            return Err(first.flaw(format!(
                "{count} PCI devices have no class, so the file does not tell GPUs from NICs ({}); name the GPUs' \
                 model with --gpu MODEL and each NIC with --nic-at BUS_ID, or each GPU with --gpu-at BUS_ID",
                listed.join(", ")
            )));
        }
        notes.push(format!("ignored {count} PCI devices without a class; --gpu-at or --nic-at BUS_ID names them"));
    }
    if unclassed_gpus > 0 {
        notes.push(format!("took {unclassed_gpus} PCI devices without a class for GPUs; --nic-at BUS_ID names a NIC"));
    }
    if let Some(extra) = gpus.get(MAX_DEVICES).or(nics.get(MAX_DEVICES)) {
        return Err(extra.flaw(format!("more than {MAX_DEVICES} GPUs or NICs, the limit for one host")));
    }
    for (flag, is_given, inferred, kind) in
        [("--gpu", model.is_some(), &gpus, "GPU"), ("--nic-speed", options.nic_speed.is_some(), &nics, "NIC")]
    {
        if is_given && inferred.is_empty() {
            notes.push(format!("{flag} has no effect: the file has no {kind} that it does not describe itself"));
        }
    }
    notes.extend(add_gpus(&mut gpus, model, has_gpus)?);
    notes.extend(add_nics(&mut nics, options.nic_speed));
    notes.iter().for_each(|note| system.note(note));
    Ok(())
}

/// Skeletons fill unknown ids with zeros or ones.
fn is_real_id(id: Option<u32>) -> bool {
    !matches!(id, None | Some(0 | 0xffff))
}

/// NCCL merges the hosts of an NVLink fabric into one dump.
pub(crate) fn keep_first_host(system: &mut Element) {
    let hosts: Vec<_> = system.all("cpu").filter_map(|cpu| cpu.get("host_hash")).map(str::to_owned).collect();
    let count = hosts.iter().collect::<BTreeSet<_>>().len();
    system.children.retain(|child| child.get("host_hash").is_none_or(|host| Some(host) == hosts.first().map(|h| &**h)));
    if count > 1 {
        system.note(format!("the file describes {count} hosts; took the first"));
    }
}

fn add_gpus(slots: &mut [&mut Element], given: Option<&GpuModel>, beside_others: bool) -> Result<Option<String>, Flaw> {
    let Some(first) = slots.first() else { return Ok(None) };
    let shared = GpuModel::of_pci(first)
        .filter(|model| slots.iter().all(|pci| GpuModel::of_pci(pci).is_some_and(|other| other.name == model.name)));
    let model = given.or(shared);
    let bus_ids = slots.iter().map(|pci| pci.bus_id("busid")).collect::<Result<Vec<_>, _>>()?;
    let mut wired = false;
    for (index, pci) in slots.iter_mut().enumerate() {
        let mut gpu = model.map_or(Element::gpu(None), |model| model.element(&bus_ids, index));
        if beside_others {
            gpu.children.clear();
        }
        wired |= !gpu.children.is_empty();
        if let (Some(model), None) = (model, pci.get("link_speed")) {
            pci.set("link_speed", format!("{} GT/s", model.pcie_rate));
        }
        pci.children.push(gpu);
    }
    let count = slots.len();
    Ok(Some(match (model, wired) {
        (Some(model), true) => {
            format!("inferred {count} {} GPUs, and the links of their usual board, from a PCI skeleton", model.name)
        }
        (Some(model), false) => {
            format!("inferred {count} {} GPUs, joined by PCIe only, from a PCI skeleton", model.name)
        }
        (None, _) => format!(
            "inferred {count} GPUs from a PCI skeleton that does not tell their model, so they have no NVLink or xGMI; \
             --gpu MODEL supplies it"
        ),
    }))
}

impl GpuModel {
    /// The `gpu` element of the GPU at `board[index]`, with the links that its usual board has.
    pub(crate) fn element(&self, board: &[BusId], index: usize) -> Element {
        let name = if self.vendor() == Vendor::Amd { "xgmi" } else { "nvlink" };
        let to_gpu = |peer: usize, count| Element::gpu_link(name, board[peer], count, class::GPU);
        let mesh = |count| (0..board.len()).filter(|&peer| peer != index).map(|peer| to_gpu(peer, count)).collect();
        let links: Vec<_> = match (self.wiring, board.len()) {
            (Wiring::Baseboard(links), ..=4) => mesh(links / 3),
            (Wiring::Baseboard(links) | Wiring::Rack(links), _) => {
                vec![Element::gpu_link(name, BusId::UNSEEN_SWITCH, links, class::GPU_SWITCH)]
            }
            (Wiring::Mesh(count), ..=8) => mesh(count),
            (Wiring::Eight(links), 8) => {
                let mine = links.iter().filter(|&&(a, b, _)| a == index || b == index);
                mine.map(|&(a, b, count)| to_gpu(a + b - index, count)).collect()
            }
            _ => Vec::new(),
        };
        Element::gpu(Some(self.arch)).with("model", self.name).with_children(links)
    }
}

fn add_nics(slots: &mut [&mut Element], given: Option<u32>) -> Option<String> {
    let mut speeds = BTreeSet::new();
    for (index, pci) in slots.iter_mut().enumerate() {
        let gigabits = given.map_or_else(|| fastest_port(pci), u64::from);
        speeds.insert(gigabits);
        if given.is_some() && pci.get("link_speed").is_none() {
            // The slowest generation whose 16 lanes carry that speed.
            pci.set("link_speed", format!("{} GT/s", gigabits.div_ceil(100).next_power_of_two() * 8));
        }
        let net = Element::net(&format!("net{index}"), Some(gigabits * 1000), true);
        pci.children.push(Element::new("nic").with_children([net]));
    }
    let speeds = speeds.iter().map(u64::to_string).collect::<Vec<_>>().join(" or ");
    let why = if given.is_some() { "" } else { ", the most that their PCIe links suit; --nic-speed GBITS supplies it" };
    let noun = if slots.len() == 1 { "NIC" } else { "NICs" };
    (!slots.is_empty()).then(|| format!("inferred {} {noun} from a PCI skeleton, at {speeds} Gb/s{why}", slots.len()))
}

/// In Gb/s: 100 for 16 lanes of generation 3, doubling with each generation.
fn fastest_port(pci: &Element) -> u64 {
    let transfers = pci.get("link_speed").and_then(catalog::pcie_transfers).unwrap_or(8.0);
    let lanes = pci.integer::<u8>("link_width").ok().flatten().filter(|lanes| (1..=16).contains(lanes)).unwrap_or(16);
    (transfers * f64::from(lanes) * 100.0 / 128.0).clamp(1.0, 1600.0) as u64
}
