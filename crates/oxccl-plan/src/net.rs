//! How a rank's net buffer is divided. It is the same on all ranks, so a put's place follows from the plan.
//!
//! | Part | For | Holds |
//! |---|---|---|
//! | areas | each channel, twice | the signals and the data of one chunk of a collective |
//! | backlog areas | each of the first channels | the signals, and then the data, of broadcasts that [run ahead](crate::Rounds) |
//! | pools | each stripe, twice | the staged chunks of sends, and those of receives |
//! | peer blocks | each rank | what that rank's sends and receives write without being asked |
//!
//! A send opens with a header in its peer block at the receiver. Up to [`EAGER_CELLS`] cells of data go with that, into a
//! ring for which the receiver returns credits. More is cut into stripes, and for each chunk of a stripe the receiver
//! first grants a slot of its pool. A group shares the pools out among its peers, so all of them progress together.

use crate::program::Recipe;
use crate::{Call, Collective, DataType, Fingerprint, HostLayout, NetworkAlgorithm};

/// Pieces and slots are multiples of this.
pub const ALIGNMENT: usize = 16;
/// The most channels that share one send or receive between hosts, and the fewest bytes that are worth one.
pub const MOST_STRIPES: usize = 4;
#[allow(missing_docs)]
pub const STRIPE_BYTES: usize = 128 << 10;
/// The cells of a peer's ring, and the most that one message takes. A credit is returned for every so many.
pub const RING_CELLS: usize = 64;
/// A message that needs more cells than this goes only once its receive has started.
pub const EAGER_CELLS: usize = 16;
/// The bytes of one pool, and of its largest slot. Each peer has two slots in it.
pub const POOL_BYTES: usize = 1 << 20;
#[allow(missing_docs)]
pub const MOST_SLOT_BYTES: usize = 256 << 10;

/// The most chunks that a root runs ahead on a channel, and the channels on which it does.
pub const MOST_AHEAD: usize = 32;
pub(crate) const AHEAD_CHANNELS: usize = 8;
/// On thousands of hosts, fewer chunks have room for their signals.
const AHEAD_SIGNALS_BYTES: usize = 64 << 10;

/// What a helper reads for one ticket, at least.
pub const HELPER_SHARE_BYTES: usize = 64 << 10;
/// A message this long keeps a fast NIC busy while the next is posted.
const MESSAGE_BYTES: usize = 64 << 10;
/// What one exchange of all wide channels hands over at most, and how few of them still overlap their work and waits.
const WIDE_STAGING_BYTES: usize = 32 << 20;
const LEAST_WIDE_CHANNELS: usize = 4;

/// A peer block opens with a header for each message that can be under way.
pub const PEER_HEADERS: usize = 0;
/// How many cells the peer has taken out of its ring.
pub const PEER_CREDIT: usize = 8 * RING_CELLS;
/// For each stripe, two grants from the peer, and then two signals that granted chunks have come.
pub const PEER_STRIPES: usize = PEER_CREDIT + 64;
/// The ring. A message does not wrap, but runs on past the last cell.
pub const PEER_RING: usize = PEER_STRIPES + 32 * MOST_STRIPES + 64;

/// What the channels' areas take together, and the rings, unless there are so many ranks that they need more.
const AREAS_BYTES: usize = 32 << 20;
/// The largest area with two hosts, and with more.
const MOST_AREA_BYTES: [usize; 2] = [1 << 20, 4 << 20];
const RINGS_BYTES: usize = 8 << 20;
const MOST_CELL_BYTES: usize = 4 << 10;

/// Offsets and sizes in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct NetLayout {
    pub channels: usize,
    /// An area has its signals, and then its data.
    pub signals_bytes: usize,
    pub data_bytes: usize,
    pub backlogs: usize,
    pub most_ahead: usize,
    pub stripes: usize,
    pub pools: usize,
    pub peers: usize,
    pub peer_bytes: usize,
    pub cell_bytes: usize,
    pub total_bytes: usize,
}

impl NetLayout {
    /// The data that a backlog area holds.
    pub const AHEAD_BYTES: usize = 512 << 10;

    pub(crate) fn new(layout: &HostLayout, channels: usize) -> Self {
        let signals_bytes = (8 * Recipe::signals(layout)).next_multiple_of(128);
        let least = ALIGNMENT * widest(layout, |footprint| footprint.net);
        let data_bytes = (AREAS_BYTES / (2 * channels))
            .min(MOST_AREA_BYTES[usize::from(layout.hosts() > 2)])
            .max(least)
            .next_multiple_of(128);
        let (stripes, backlogs) = (channels.min(MOST_STRIPES), 2 * channels * (signals_bytes + data_bytes));
        let most_ahead = (AHEAD_SIGNALS_BYTES / signals_bytes).min(MOST_AHEAD);
        let areas = Self { channels, signals_bytes, data_bytes, backlogs, most_ahead, ..Self::default() };
        let pools = backlogs + channels.min(AHEAD_CHANNELS) * areas.backlog_bytes();
        let cells = RING_CELLS + EAGER_CELLS;
        let cell_bytes = 1 << (RINGS_BYTES / cells / layout.ranks()).clamp(ALIGNMENT, MOST_CELL_BYTES).ilog2();
        let (peers, peer_bytes) = (pools + 2 * stripes * POOL_BYTES, PEER_RING + cells * cell_bytes);
        let total_bytes = peers + layout.ranks() * peer_bytes;
        Self { stripes, pools, peers, peer_bytes, cell_bytes, total_bytes, ..areas }
    }

    /// The size of a backlog area.
    #[inline]
    pub fn backlog_bytes(&self) -> usize {
        self.most_ahead * self.signals_bytes + Self::AHEAD_BYTES
    }

    /// The block that `peer` writes.
    #[inline]
    pub fn peer_block(&self, peer: usize) -> usize {
        self.peers + peer * self.peer_bytes
    }

    /// A stripe's pool for sends, or for receives.
    #[inline]
    pub fn pool(&self, stripe: usize, is_send: bool) -> usize {
        self.pools + (2 * stripe + usize::from(is_send)) * POOL_BYTES
    }

    /// Whether a message goes with its header.
    #[inline]
    pub fn is_eager(&self, bytes: usize) -> bool {
        bytes <= EAGER_CELLS * self.cell_bytes
    }

    /// The bytes of a message that each stripe carries, until there are none left.
    #[inline]
    pub fn stripe_bytes(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.stripes).next_multiple_of(128).max(STRIPE_BYTES)
    }

    /// The size of the slots when a group has so many peers in one direction.
    #[inline]
    pub fn slot_bytes(peers: usize) -> usize {
        (POOL_BYTES / 2 / peers.next_power_of_two()).min(MOST_SLOT_BYTES)
    }

    /// The header of the `number`-th message between two ranks: its send, with that number in place of the peer.
    #[inline]
    pub fn header(send: &Call, number: u64) -> Fingerprint {
        Call { root: number as usize % crate::MAX_WORLD, ..*send }.fingerprint()
    }
}

/// The staging memory that a channel needs for every collective to have a plan on these hosts.
pub(crate) fn least_staging_bytes(layout: &HostLayout) -> usize {
    if layout.hosts() > 1 { ALIGNMENT * widest(layout, |footprint| footprint.staging) } else { 0 }
}

/// The staging memory that a GPU's channels should have, so that their messages are long enough.
#[derive(Clone, Copy, Debug, Default)]
pub struct Staging {
    /// For each exchange of a channel; zero on a single host.
    pub bytes: usize,
    /// Whether there are then only a few channels, and the other blocks help those.
    pub is_wide: bool,
}

impl Staging {
    /// A chunk has a piece for each rank, and a piece may be a message. Two hosts' fit in ordinary channels.
    pub fn of(layout: &HostLayout) -> Self {
        let (is_wide, most) = (layout.hosts() > 2, layout.most_ranks());
        let wanted = match is_wide {
            true => (most * layout.hosts() * MESSAGE_BYTES).min(WIDE_STAGING_BYTES / LEAST_WIDE_CHANNELS),
            false => (most * MESSAGE_BYTES).min(512 << 10),
        };
        let bytes = if layout.hosts() > 1 { least_staging_bytes(layout).max(wanted).max(256 << 10) } else { 0 };
        Self { bytes, is_wide }
    }

    /// How many of a rank's `blocks` have wide channels.
    pub fn wide_channels(&self, blocks: usize) -> usize {
        let most = || (WIDE_STAGING_BYTES / self.bytes).clamp(LEAST_WIDE_CHANNELS, 2 * LEAST_WIDE_CHANNELS);
        if self.is_wide { most().min(blocks.div_ceil(2)) } else { 0 }
    }
}

/// The most pieces that any collective's direct recipe with a lane for each rank takes. That is the one to fall back on.
fn widest(layout: &HostLayout, of: impl Fn(crate::program::Footprint) -> usize) -> usize {
    use Collective::*;
    let pieces = |collective| {
        let recipe = Recipe::of(&Call::new(collective, 1, DataType::F8E4M3), layout);
        of(Recipe { algorithm: NetworkAlgorithm::Direct, lanes: layout.most_ranks(), ..recipe }.footprint(layout))
    };
    [AllReduce, ReduceScatter, AllGather, AllToAll].map(pieces).into_iter().max().unwrap_or(0)
}
