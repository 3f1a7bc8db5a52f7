//! The links among one host's ranks, where sending straight to every peer may not be the best use of them.

use serde::{Deserialize, Serialize};

use crate::Collective;

/// The way from each rank to each other. Every rank must hold the same value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Links {
    pub(crate) ranks: usize,
    /// Bytes a second of each edge, which is one direction of one of the machine's links.
    pub(crate) capacities: Vec<f64>,
    /// For each sender, and each receiver in turn, the edges that a write crosses.
    pub(crate) ways: Vec<Vec<u16>>,
    /// Whether forwarding can gain. It cannot on a switch or a full mesh.
    pub(crate) is_uneven: bool,
    /// Whether some ranks map one another's memory over PCIe, which carries reads badly.
    pub(crate) maps_over_pcie: bool,
    /// The collectives whose sums the switch may make, although it does not keep the bits.
    pub(crate) summed_in_switch: Vec<Collective>,
}

impl Links {
    pub(crate) fn way(&self, from: usize, to: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
        self.ways[from * self.ranks + to].iter().map(|&edge| edge.into())
    }
}
