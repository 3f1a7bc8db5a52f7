//! Views of a whole machine: the device tree, the path between each pair, and each GPU's NIC.

use serde::Serialize;

use crate::{GpuId, LinkId, Machine, NicId, Node, Path};

/// A node of the device tree.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Branch {
    /// A CPU, PCI switch, GPU or NIC.
    pub node: Node,
    /// Its [`Machine::name`].
    pub name: String,
    /// The link to its parent; a CPU has none.
    pub uplink: Option<LinkId>,
    /// What is below it: switches, then GPUs, then NICs.
    pub children: Vec<Branch>,
}

/// The NIC that a GPU uses.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NearestNic {
    /// The GPU.
    pub gpu: GpuId,
    /// Its NIC.
    pub nic: NicId,
    /// The route through that NIC to the network.
    pub path: Path,
}

impl Machine {
    /// The PCI tree under each CPU.
    pub fn tree(&self) -> Vec<Branch> {
        (0..self.cpus.len()).map(|index| self.branch(Node::Cpu(index))).collect()
    }

    fn branch(&self, node: Node) -> Branch {
        let devices = (0..self.pci_switches.len())
            .map(Node::PciSwitch)
            .chain((0..self.gpus.len()).map(|index| Node::Gpu(GpuId(index))))
            .chain((0..self.nics.len()).map(|index| Node::Nic(NicId(index))));
        let below = devices.filter(|&device| self.slot(device).is_some_and(|slot| slot.parent == node));
        let children = below.map(|child| self.branch(child)).collect();
        Branch { node, name: self.name(node), uplink: self.slot(node).map(|slot| slot.uplink), children }
    }

    /// The path from each GPU (the row) to each GPU.
    pub fn paths(&self) -> Vec<Vec<Path>> {
        let gpus = self.gpu_ids();
        gpus.iter().map(|&from| gpus.iter().map(|&to| self.path(from, to)).collect()).collect()
    }

    /// The NICs that carry GPU traffic: those that reach GPU memory, or all of them if none does.
    pub fn data_nics(&self) -> Vec<NicId> {
        let any_direct = self.nics.iter().any(|nic| nic.gpu_direct());
        (0..self.nics.len()).filter(|&index| self.nics[index].gpu_direct() == any_direct).map(NicId).collect()
    }

    /// Each GPU's NIC: the one with the widest path, then the nearest, then the least used. Empty without NICs.
    pub fn nearest_nics(&self) -> Vec<NearestNic> {
        let nics = self.data_nics();
        let mut options: Vec<Vec<_>> = (self.gpu_ids().into_iter())
            .map(|gpu| nics.iter().map(|&nic| NearestNic { gpu, nic, path: self.nic_path(gpu, nic) }).collect())
            .collect();
        // GPUs with a NIC beside them choose first, so that those without spread over what is least used.
        options.sort_by_key(|choices| choices.iter().map(|choice| choice.path.kind).min());
        let mut users = vec![0_usize; self.nics.len()];
        let mut chosen = Vec::new();
        for choices in options {
            let rank = |choice: &NearestNic| (choice.path.kind, users[choice.nic.0]);
            let wider = |a: &NearestNic, b: &NearestNic| b.path.bandwidth.total_cmp(&a.path.bandwidth);
            if let Some(best) = choices.into_iter().min_by(|a, b| wider(a, b).then(rank(a).cmp(&rank(b)))) {
                users[best.nic.0] += 1;
                chosen.push(best);
            }
        }
        chosen.sort_by_key(|choice| choice.gpu);
        chosen
    }

    /// Every NIC that each GPU uses: its nearest, and then as many more for all GPUs alike as are just as near and would
    /// otherwise be idle. Large messages are striped over them.
    pub fn nic_shares(&self) -> Vec<NearestNic> {
        let nearest = self.nearest_nics();
        let mut shares = nearest.clone();
        loop {
            let mut next = shares.clone();
            for first in &nearest {
                let idle = self.data_nics().into_iter().filter(|&nic| next.iter().all(|taken| taken.nic != nic));
                let mut choices =
                    idle.map(|nic| NearestNic { gpu: first.gpu, nic, path: self.nic_path(first.gpu, nic) });
                let is_as_good =
                    |it: &NearestNic| (it.path.kind, it.path.bandwidth) == (first.path.kind, first.path.bandwidth);
                let found = choices.find(is_as_good);
                next.extend(found);
            }
            if nearest.is_empty() || next.len() < shares.len() + nearest.len() {
                shares.sort_by_key(|share| share.gpu);
                return shares;
            }
            shares = next;
        }
    }
}
