//! What a driver says of one GPU. A container's drivers show only its own GPUs, so each rank reports on the one it has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::BusId;
use crate::xml::{Element, class};

/// One GPU with its links, in a form that another process of the host can put into its [`Machine`](crate::Machine).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuReport {
    pub(super) bus_id: BusId,
    pub(super) gpu: Element,
    /// Its numbers in AMD's KFD, one for each partition.
    pub(super) nodes: Vec<u64>,
    /// How many xGMI links lead straight to each node. The KFD hides the address of a node in another container.
    pub(super) neighbours: BTreeMap<u64, u32>,
}

/// The GPUs, with the xGMI links among them.
pub(super) fn link_up(reports: &BTreeMap<BusId, GpuReport>) -> BTreeMap<BusId, Element> {
    let linked = |own: &GpuReport| {
        let link = |peer: &GpuReport| {
            let &count = peer.nodes.iter().rev().find_map(|node| own.neighbours.get(node))?;
            (peer.bus_id != own.bus_id).then(|| Element::gpu_link("xgmi", peer.bus_id, count, class::GPU))
        };
        (own.bus_id, own.gpu.clone().with_children(reports.values().filter_map(link)))
    };
    reports.values().map(linked).collect()
}
