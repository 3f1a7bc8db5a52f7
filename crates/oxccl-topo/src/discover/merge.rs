//! Fills a topology file in with what discovery finds. What the file says holds, since a virtual machine's sysfs often
//! hides the switches and NUMA nodes that the file is there to give.

use std::collections::BTreeSet;

use super::sysfs::Sysfs;
use crate::BusId;
use crate::xml::{Element, class};

/// The file's slot whose address `matches`, with what sysfs knows of the device at `bus_id` and the file leaves out.
fn slot<'a>(
    system: &'a mut Element,
    sysfs: &Sysfs,
    bus_id: BusId,
    matches: impl Fn(BusId) -> bool,
) -> Option<&'a mut Element> {
    let pci = system.endpoints_mut().into_iter().find(|pci| pci.bus_id("busid").is_ok_and(&matches))?;
    sysfs.slot(bus_id).iter().for_each(|found| pci.fill_from(found));
    Some(pci)
}

/// Says whether the file has a slot for the GPU. Without a driver's word on it, it is inferred as in any skeleton.
pub(super) fn place_gpu(system: &mut Element, sysfs: &Sysfs, bus_id: BusId, found: Option<&Element>) -> bool {
    let Some(pci) = slot(system, sysfs, bus_id, |other| other == bus_id) else { return false };
    pci.fill_from(&Element::new("pci").with("class", class::GPU));
    match (pci.children.iter_mut().find(|child| child.name == "gpu"), found) {
        (Some(gpu), Some(found)) => {
            gpu.fill_from(found);
            if gpu.children.is_empty() {
                gpu.children.clone_from(&found.children);
            }
        }
        (None, found) => pci.children.extend(found.cloned()),
        (Some(_), None) => {}
    }
    true
}

/// Says whether the file has a slot at any address of the NIC's card. Names differ between boots, so they are the NIC's own.
pub(super) fn place_nic(system: &mut Element, sysfs: &Sysfs, bus_id: BusId, found: &Element) -> bool {
    let Some(pci) = slot(system, sysfs, bus_id, |other| other.card() == bus_id.card()) else { return false };
    if !pci.has("nic") {
        pci.children.push(Element::new("nic"));
    }
    let nic = pci.find_mut("nic").swap_remove(0);
    let mut described = std::mem::take(&mut nic.children).into_iter();
    for port in &found.children {
        let mut net = described.next().unwrap_or_else(|| port.clone()).with_some("name", port.get("name"));
        net.fill_from(port);
        nic.children.push(net);
    }
    true
}

/// Whether the file has one of the NIC's ports by name, wherever that may be.
pub(super) fn names_nic(system: &mut Element, found: &Element) -> bool {
    let is_named = |name| found.children.iter().any(|port| port.get("name") == name);
    system.find_mut("net").iter().any(|net| is_named(net.get("name")))
}

/// Drops the slots that hold neither one of `gpus` nor a NIC with a port, and the switches that are then empty.
pub(super) fn keep_devices(parent: &mut Element, gpus: &BTreeSet<BusId>) {
    parent.children.retain_mut(|child| {
        // A slot whose address is broken stays, so that it is reported.
        let is_wanted_gpu = child.bus_id("busid").ok().is_none_or(|bus_id| gpus.contains(&bus_id));
        keep_devices(child, gpus);
        child.name != "pci" || child.has("pci") || is_wanted_gpu || child.all("nic").any(|nic| nic.has("net"))
    });
}
