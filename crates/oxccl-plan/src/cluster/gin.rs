//! What alltoall and allreduce cost over GIN.
//!
//! A call is priced as though no buffer were in a window, since that can differ between ranks.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::network::{MESSAGE_SHARE_OF_HOP, RDMA_HOP_SECONDS, SOCKET_HOP_SECONDS};
use super::{Cluster, HostCosts, Limit};
use crate::{Call, Collective, Domain, PlanError};

/// The collectives that can go over GIN.
pub const GIN_COLLECTIVES: [Collective; 2] = [Collective::AllReduce, Collective::AllToAll];
/// The most blocks of GIN's kernel. Each takes three boxes and a context.
pub const GIN_BLOCKS: usize = 8;
/// The most ranks that it serves: a set of them is one word there.
pub const GIN_RANKS: usize = 64;
/// What a block stages in one round, for all peers together.
pub const GIN_BOX_BYTES: usize = 2 << 20;
/// The least share of a segment that is worth a block's puts.
pub const GIN_SHARE_BYTES: usize = 64 << 10;

/// Halves of round trips on an H100: by the kernel's own stores, and by a copy that the proxy starts.
const STORED_HOP_SECONDS: f64 = 3.7e-6 / 2.0;
const FED_COPY_HOP_SECONDS: f64 = 27e-6 / 2.0;
/// What the two proxies add to a wire's hop, from a round trip over TCP there.
const PROXY_SECONDS: f64 = 37e-6 / 2.0 - SOCKET_HOP_SECONDS;
/// Writing a put and its signal into a queue, and ringing the doorbell. It was measured for GDA, and stands for SDMA too.
const POST_SECONDS: f64 = 4.7e-6;
/// Assumed: one thread reads each queue's completion in turn, which for a NIC is across PCIe.
const COMPLETION_SECONDS: f64 = 1e-6;
/// Assumed: the proxy waits for a byte to cross PCIe, at 25 GB/s, on its way out and on its way in.
const PROXY_COPY_BYTE: f64 = 2.0 / 25e9;

/// How GIN reaches peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum GinBackEnd {
    /// A host thread sends to every peer.
    Proxy,
    /// That thread feeds the copy engines within a host, and sends to the rest.
    #[default]
    CopyEngine,
    /// The same, but kernels feed the copy engines.
    Sdma,
    /// Kernels post to a NIC, for every peer.
    Gda,
}

impl GinBackEnd {
    /// Every back end.
    pub const ALL: [Self; 4] = [Self::Proxy, Self::CopyEngine, Self::Sdma, Self::Gda];

    /// The name used in messages and options.
    pub const fn name(self) -> &'static str {
        ["proxy", "copy-engine", "sdma", "gda"][self as usize]
    }
}

impl FromStr for GinBackEnd {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let found = Self::ALL.into_iter().find(|back_end| back_end.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| PlanError(format!("GIN's back ends are {}", Self::ALL.map(Self::name).join(", "))))
    }
}

/// What GIN runs on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GinResources {
    /// How it reaches peers.
    pub back_end: GinBackEnd,
    /// The seconds for a byte through the NIC that kernels drive. Only GDA has one.
    pub nic_byte: f64,
}

impl GinResources {
    /// What all ranks can count on, if each has the same back end.
    pub fn common(offers: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let slower = |a: Option<Self>, b: Option<Self>| {
            let (a, b) = a.zip(b).filter(|(a, b)| a.back_end == b.back_end)?;
            Some(Self { nic_byte: a.nic_byte.max(b.nic_byte), ..a })
        };
        offers.into_iter().reduce(slower)?
    }
}

/// The way to some of a rank's peers.
#[derive(Clone, Copy)]
struct Way {
    /// Until a put and its signal have arrived.
    hop: f64,
    /// What each further put keeps a thread busy for that all blocks share.
    put: f64,
    byte: f64,
}

impl GinResources {
    /// The seconds of a call on the slowest kind of host, what takes most of them, and the kernel's blocks. `first_call` is
    /// the time of the call of one element that goes first.
    pub(crate) fn predict(&self, cluster: &Cluster, call: &Call, first_call: f64) -> (f64, Limit, usize) {
        let blocks = call.segment_bytes().div_ceil(GIN_SHARE_BYTES).min(GIN_BLOCKS).min(cluster.blocks());
        let predict = |kind| self.predict_on(kind, cluster.layout().ranks(), call, blocks, first_call);
        let slowest = cluster.kinds().iter().map(predict).max_by(|a, b| a.0.total_cmp(&b.0));
        slowest.map(|(seconds, limit)| (seconds, limit, blocks)).expect("a cluster has a host")
    }

    fn predict_on(
        &self,
        host: &HostCosts,
        all_ranks: usize,
        call: &Call,
        blocks: usize,
        first_call: f64,
    ) -> (f64, Limit) {
        let (Domain { ranks: near_ranks, channels, costs, .. }, ranks) = (host.domain, all_ranks as f64);
        let segment = call.segment_bytes() as f64;
        // The hops in a round, and the bytes of all blocks: that are cut into rounds, and that the kernel copies or adds.
        let (hops, cut, copied) = match call.collective.reduces() {
            true => (2.0, segment, segment * (3.0 - 2.0 / ranks)),
            false => (1.0, segment * ranks, segment * (2.0 * ranks - 1.0)),
        };
        let rounds = (cut / (blocks * GIN_BOX_BYTES) as f64).ceil();
        let peers = [near_ranks - 1, all_ranks - near_ranks].map(|peers| peers as f64);
        // One hop of all blocks: its latency, and how long it takes up the ways within the host and out of it.
        let hop = |bytes_to_peer: f64, is_word| {
            let (ways, is_used) = (self.ways(host, all_ranks, is_word), |&way: &usize| peers[way] > 0.0);
            let latency = (0..2).filter(is_used).map(|way| ways[way].hop - ways[way].put).fold(0.0, f64::max);
            let load = |way: usize| peers[way] * (blocks as f64 * ways[way].put + bytes_to_peer * ways[way].byte);
            (latency, [0, 1].map(load))
        };

        // The ranks first tell one another where their outputs are.
        let (latency, [near, far]) = hop(0.0, true);
        let opening = first_call + f64::from(costs.call) + latency + near + far;
        let (latency, [near, far]) = hop(cut / ranks / rounds, false);
        let (latency, wire) = (hops * latency, hops * (near + far));
        let copying = copied / rounds * f64::from(costs.staged_byte) * channels as f64 / blocks as f64;
        // A block does one thing at a time, so only its neighbours' puts overlap its copies, once they are out of step.
        let pace = wire.max(latency + copying + wire / blocks as f64);
        let seconds = opening + latency + copying + wire + (rounds - 1.0) * pace;
        let limit = match () {
            () if opening + rounds * latency > seconds / 2.0 => Limit::Latency,
            () if wire > copying && (far > near || self.back_end == GinBackEnd::Gda) => Limit::Network,
            () => Limit::Host,
        };
        (seconds, limit)
    }

    /// To the peers on this host, and to the rest. A kernel stores a word itself where it can.
    fn ways(&self, HostCosts { domain, network }: &HostCosts, all_ranks: usize, is_word: bool) -> [Way; 2] {
        let by_thread = |hop, byte| Way { hop, put: hop * MESSAGE_SHARE_OF_HOP, byte };
        let by_kernel = |hop, byte| Way { hop, put: 0.0, byte };
        let has_one_peer_host = all_ranks <= 2 * domain.ranks;
        let scattering = if has_one_peer_host { 1.0 } else { network.scattered_byte / network.byte };
        let link_byte = f64::from(domain.costs.zero_copy_byte);
        let far = by_thread(network.hop + PROXY_SECONDS, network.byte * scattering + PROXY_COPY_BYTE);
        match self.back_end {
            GinBackEnd::Gda => {
                // A hop ends with a flush, which waits for the way back too.
                let hop = POST_SECONDS + 2.0 * RDMA_HOP_SECONDS + all_ranks as f64 * COMPLETION_SECONDS;
                [by_kernel(hop, self.nic_byte), by_kernel(hop, self.nic_byte * scattering)]
            }
            GinBackEnd::Proxy => [far; 2],
            _ if is_word => [by_kernel(STORED_HOP_SECONDS, link_byte), far],
            GinBackEnd::CopyEngine => [by_thread(FED_COPY_HOP_SECONDS, link_byte), far],
            GinBackEnd::Sdma => [by_kernel(POST_SECONDS + STORED_HOP_SECONDS, link_byte), far],
        }
    }
}
