//! The cost model's constants between hosts.

use oxccl_topo::{Hop, Machine};
use serde::{Deserialize, Serialize};

/// From one host thread to another; with RDMA, through a switched fabric.
pub(super) const RDMA_HOP_SECONDS: f64 = 3e-6;
pub(super) const SOCKET_HOP_SECONDS: f64 = 8e-6;
/// What one rank's sockets carry in a second.
const SOCKET_BANDWIDTH: f64 = 4e9;
/// A kernel's messages wait for its copies, so it needs two channels for each of a peer's sockets.
pub(super) const SOCKET_CHANNELS: usize = 8;
/// The part of a port's line rate that is data.
const RDMA_EFFICIENCY: f64 = 0.9;
/// What a kernel adds to a hop: its put's way to the progress thread, and its reads of the signal and the data.
const GPU_STEP_SECONDS: f64 = 5e-6;
/// What one block, and one thread of the CPU, moves to or from the net buffer in a second.
const BLOCK_BANDWIDTH: f64 = 20e9;
/// The same for a block whose net buffer is across PCIe, as it is for sockets.
const PINNED_BANDWIDTH: f64 = 5e9;
/// The part of a hop that keeps the sender busy.
pub(super) const MESSAGE_SHARE_OF_HOP: f64 = 0.4;
/// Flows to ever different hosts collide in the switches, which those between fixed neighbours mostly escape.
const SCATTERED_EFFICIENCY: f64 = 0.8;

/// What the network costs one rank, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkCosts {
    /// From a put until the remote rank sees its signal.
    pub hop: f64,
    /// Each message, of which many can be on their way at once.
    pub message: f64,
    /// What the executor adds to each hop, whatever its size.
    pub step: f64,
    /// Each byte that one channel moves to or from the net buffer.
    pub channel_byte: f64,
    /// Each byte that one block reads within the host. On the CPU, one thread runs all channels, and this is zero.
    pub block_byte: f64,
    /// Each byte to or from a fixed neighbour, while all of the host's ranks use their NICs.
    pub byte: f64,
    /// The same when the peer keeps changing.
    pub scattered_byte: f64,
    /// Over sockets, one of which cannot fill the network: how many channels keep enough of them busy.
    pub socket_channels: Option<usize>,
    /// Whether traffic within the host crosses the links to the NICs, so that the two cannot overlap.
    pub shares_links: bool,
}

impl NetworkCosts {
    /// For a transport with these seconds for a hop and for a byte.
    pub fn new([hop, byte]: [f64; 2], on_gpu: bool, shares_links: bool) -> Self {
        let (message, step) = (hop * MESSAGE_SHARE_OF_HOP, if on_gpu { GPU_STEP_SECONDS } else { 0.0 });
        let (channel_byte, scattered_byte) = (1.0 / BLOCK_BANDWIDTH, byte / SCATTERED_EFFICIENCY);
        let block_byte = if on_gpu { channel_byte } else { 0.0 };
        Self { hop, message, step, channel_byte, block_byte, byte, scattered_byte, socket_channels: None, shares_links }
    }

    /// For a running rank, whose connections use an RDMA port of so many gigabits a second, or else sockets.
    pub fn of_transport(rdma_gigabits: Option<f64>, on_gpu: bool) -> Self {
        let rdma = rdma_gigabits.map(|gigabits| [RDMA_HOP_SECONDS, 8e-9 / (RDMA_EFFICIENCY * gigabits)]);
        let costs = Self::new(rdma.unwrap_or([SOCKET_HOP_SECONDS, 1.0 / SOCKET_BANDWIDTH]), on_gpu, !on_gpu);
        let channel_byte = if on_gpu && rdma.is_none() { 1.0 / PINNED_BANDWIDTH } else { costs.channel_byte };
        Self {
            channel_byte,
            socket_channels: rdma.is_none().then_some(if on_gpu { SOCKET_CHANNELS } else { 2 }),
            ..costs
        }
    }

    /// For a rank on each GPU of `machine`, with the link that limits them. `None` without a GPU or a NIC.
    pub fn of(machine: &Machine) -> Option<(Self, Hop)> {
        let nics = machine.nic_shares();
        let (limit, bandwidth) = machine.bottleneck(nics.iter().map(|nearest| &nearest.path))?;
        let bandwidth = bandwidth * (nics.len() / machine.gpus().len()) as f64;
        let has_rdma = nics.iter().all(|nearest| machine.nics()[nearest.nic.0].gpu_direct());
        let hop = if has_rdma { RDMA_HOP_SECONDS } else { SOCKET_HOP_SECONDS };
        let mut leads_to_nic = vec![false; machine.links().len()];
        nics.iter().flat_map(|nearest| &nearest.path.hops).for_each(|hop| leads_to_nic[hop.link.0] = true);
        let mut inner_hops = machine.paths().into_iter().flatten().flat_map(|path| path.hops);
        let shares_links = inner_hops.any(|hop| leads_to_nic[hop.link.0]);
        Some((Self::new([hop, 1.0 / bandwidth], true, shares_links), limit))
    }
}
