//! How a rank's heap and state are divided. Every size follows from the numbers of ranks and channels.

use std::ops::Range;

use bytemuck::Zeroable;
use oxccl_plan::net::Staging;
use oxccl_plan::{LlSizes, SCHEDULE_STAGING_BYTES};

use crate::layout::{self, *};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// With the control blocks and the state, this keeps a rank within 32 MiB.
const SLOT_BYTES: usize = 29 * MIB;
/// More p2p channels than this would leave each too little room.
const MAX_P2P_CHANNELS: usize = 512;
/// What a wave copies at once, and what a block does.
const TILE_BYTES: usize = 4 * KIB;
const ROUND_BYTES: usize = 64 * KIB;
/// With less of the cache than this, steps would lose more to their signals than to memory.
const LEAST_CACHE_SHARE: usize = 4 * MIB;
/// A step this long costs twenty times its signal, so a longer one gains nothing.
const LONGEST_STEP_BYTES: usize = 512 * KIB;

/// For heaps in host memory: the blocks that fill PCIe, and the slot that a step has for each rank.
const CHANNELS_IN_HOST_MEMORY: usize = 16;
const HOST_SLOT_BYTES: usize = 32 * KIB;

/// The most buffers of one rank that its peers map at once. Their slots follow those of the windows.
pub const MAX_BUFFERS: usize = 1024;
/// The slots after those, for the buffers of captured calls. Such a slot's row is empty until the peers have mapped it.
pub const CAPTURED_SLOTS: Range<usize> = MAX_WINDOWS + MAX_BUFFERS..MAX_WINDOWS + MAX_BUFFERS + 512;

/// What a communicator's ranks have agreed on before they map their heaps.
#[derive(Clone, Copy)]
pub struct Needs {
    pub ranks: usize,
    pub channels: usize,
    /// The least [`cache_share`] of any rank.
    pub cache: usize,
    /// What calls across hosts need.
    pub staging: Staging,
    /// Whether large calls may run on schedules.
    pub is_uneven: bool,
    /// Whether the ranks are those of a rack. They keep all their blocks, and their heaps grow instead.
    pub is_rack: bool,
}

/// How much of a GPU's cache keeps the slots of one of `sharers` ranks, while the callers' data passes through the rest.
pub fn cache_share(cache_bytes: usize, sharers: usize) -> usize {
    (cache_bytes / 3 * 2 / sharers).max(LEAST_CACHE_SHARE)
}

impl Needs {
    /// For heaps on the GPUs if `all_map` one another's memory, and otherwise for heaps in host memory.
    pub fn geometry(&self, rank: usize, all_map: bool) -> Geometry {
        let across_hosts = if self.staging.is_wide { 0 } else { self.staging.bytes };
        let staging =
            across_hosts.max(if self.is_uneven && !self.staging.is_wide { SCHEDULE_STAGING_BYTES } else { 0 });
        let scale = if self.is_rack { (self.channels * (self.ranks - 1)).div_ceil(MAX_P2P_CHANNELS) } else { 1 };
        let Geometry(comm) = match all_map || self.ranks == 1 {
            true => Geometry::scaled(scale, rank, self.ranks, self.channels, self.cache, staging),
            false => Geometry::in_host_memory(rank, self.ranks, self.channels, staging),
        };
        let wide_channels = self.staging.wide_channels(comm.channels as usize) as u16;
        let wide_area_bytes = if self.ranks > 1 { self.staging.bytes.next_multiple_of(TILE_BYTES) as u32 } else { 0 };
        Geometry(KernelComm { wide_channels, wide_area_bytes, ..comm })
    }
}

/// A [`KernelComm`] without its addresses, and the sizes that follow from it.
#[derive(Clone, Copy, Debug)]
pub struct Geometry(pub layout::KernelComm);

impl Geometry {
    /// Staging fits in `cache` bytes, unless calls across hosts need staging areas of `least_staging` bytes.
    pub fn new(rank: usize, ranks: usize, most_channels: usize, cache: usize, least_staging: usize) -> Self {
        Self::scaled(1, rank, ranks, most_channels, cache, least_staging)
    }

    /// With `scale` times the usual room for slots.
    fn scaled(scale: usize, rank: usize, ranks: usize, blocks: usize, cache: usize, least_staging: usize) -> Self {
        let peers = ranks - 1;
        let channels = blocks.min(scale * MAX_P2P_CHANNELS / peers.max(1));
        let mut comm = KernelComm::zeroed();
        (comm.rank, comm.ranks, comm.channels) = (rank as u32, ranks as u32, channels as u32);
        comm.state_bytes = (16 + 32 * ranks).next_multiple_of(128) as u32;
        comm.least_transfer_share = TILE_BYTES as u32;
        if peers == 0 {
            return Self(comm);
        }
        let p2p_channels = channels * peers;
        let ll = round_down(scale * 4 * MIB / channels, 512).min(128 * KIB);
        let p2p_ll = round_down(scale * MIB / p2p_channels, SHARE_ALIGNMENT).min(8 * KIB);
        // Each chunk costs a fence, so collectives get half of the room that is left, and p2p channels the rest.
        let spare = scale * SLOT_BYTES - 2 * channels * (headers_bytes(ranks) + ll) - 4 * p2p_channels * p2p_ll;
        let staging_area = step_within((spare / 2).min(cache) / (2 * channels));
        let p2p_chunk = step_within((spare - 2 * channels * staging_area) / (2 * p2p_channels));
        let staging_area = staging_area.max(least_staging.next_multiple_of(TILE_BYTES));
        comm.least_transfer_share = p2p_ll.min(TILE_BYTES) as u32;
        Self::with_slots(comm, [ll, staging_area], [p2p_ll, p2p_chunk])
    }

    /// For heaps in host memory, and at least two ranks. Its steps are short, so that one chunk's reads cross PCIe
    /// beside the next one's writes.
    pub fn in_host_memory(rank: usize, ranks: usize, most_channels: usize, least_staging: usize) -> Self {
        let Self(comm) = Self::new(rank, ranks, most_channels.min(CHANNELS_IN_HOST_MEMORY), usize::MAX, least_staging);
        let wanted = (ranks * HOST_SLOT_BYTES).max(least_staging.next_multiple_of(TILE_BYTES));
        let slots = [comm.ll_area_bytes - comm.headers_bytes, comm.staging_area_bytes.min(wanted as u32)];
        let p2p_slots = [comm.p2p_ll_bytes, comm.p2p_chunk_bytes];
        let [slots, p2p_slots] = [slots, p2p_slots].map(|sizes| sizes.map(|bytes| bytes as usize));
        Self::with_slots(KernelComm { is_in_host_memory: 1, ..comm }, slots, p2p_slots)
    }

    /// Lays out a channel, from the room for packets and for staging of its collectives and of each p2p channel.
    fn with_slots(comm: KernelComm, [ll, staging_area]: [usize; 2], [p2p_ll, p2p_chunk]: [usize; 2]) -> Self {
        let ranks = comm.ranks as usize;
        let ll_area = headers_bytes(ranks) + ll;
        let p2p = P2P_CONTROL_BYTES + 4 * p2p_ll + 2 * p2p_chunk;
        let ll_offset = (ranks * SIGNAL_BYTES).next_multiple_of(SHARE_ALIGNMENT);
        let staging_offset = ll_offset + 2 * ll_area;
        let p2p_offset = staging_offset + 2 * staging_area;
        Self(KernelComm {
            channel_bytes: (p2p_offset + (ranks - 1) * p2p) as u32,
            ll_offset: ll_offset as u32,
            ll_area_bytes: ll_area as u32,
            headers_bytes: headers_bytes(ranks) as u32,
            staging_offset: staging_offset as u32,
            staging_area_bytes: staging_area as u32,
            p2p_offset: p2p_offset as u32,
            p2p_bytes: p2p as u32,
            p2p_ll_bytes: p2p_ll as u32,
            p2p_chunk_bytes: p2p_chunk as u32,
            ..comm
        })
    }

    pub fn ranks(&self) -> usize {
        self.0.ranks as usize
    }

    pub fn channels(&self) -> usize {
        self.0.channels as usize
    }

    pub fn heap_bytes(&self) -> usize {
        let wide_areas = 2 * usize::from(self.0.wide_channels) * self.0.wide_area_bytes as usize;
        CONTROL_BYTES + self.channels() * self.0.channel_bytes as usize + wide_areas
    }

    /// What a program hands over in one exchange.
    pub fn staging_bytes(&self) -> usize {
        (if self.0.wide_channels > 0 { self.0.wide_area_bytes } else { self.0.staging_area_bytes }) as usize
    }

    /// The blocks that have no channel for programs, and so help those that have.
    pub fn helpers(&self) -> usize {
        if self.0.wide_channels > 0 { self.channels() - usize::from(self.0.wide_channels) } else { 0 }
    }

    /// The state ends with a row for each window and registered buffer, of where every rank sees this rank's part of
    /// it.
    pub fn views_offset(&self, window: usize) -> usize {
        STATE_CHANNELS + self.channels() * self.0.state_bytes as usize + 8 * self.ranks() * window
    }

    pub fn state_bytes(&self) -> usize {
        self.views_offset(CAPTURED_SLOTS.end)
    }

    /// The data that a channel's packets carry from one rank to another in a call; two-shot halves it.
    pub fn ll_slot_bytes(&self) -> usize {
        round_down((self.0.ll_area_bytes - self.0.headers_bytes) as usize / 2 / self.ranks(), 2 * SHARE_ALIGNMENT)
    }

    /// What the cost model needs to know of the LL slots, for a rank with `cache` bytes.
    pub fn ll_sizes(&self, cache: usize) -> LlSizes {
        // Flags double the data, and there are two areas. The caller's buffers need the other half of the cache.
        LlSizes { slot_bytes: self.ll_slot_bytes(), round_bytes: 1024, cached_bytes: cache / 8 }
    }

    /// The size of each slot when a staging area is cut into `slots`: whole tiles if possible.
    pub fn staging_slot_bytes(&self, slots: usize) -> usize {
        let bytes = self.0.staging_area_bytes as usize / slots.max(1);
        round_down(bytes, if bytes >= TILE_BYTES { TILE_BYTES } else { SHARE_ALIGNMENT })
    }

    /// Whether a send is too long for the slots, so that it ends only once its receive has begun.
    pub fn outgrows_p2p_slots(&self, bytes: usize) -> bool {
        even_share(bytes, self.channels()) > 2 * self.0.p2p_chunk_bytes as usize
    }

    /// The blocks that have a share of a send or receive, as the kernels' `share_size` deals them out.
    pub fn transfer_channels(&self, bytes: usize) -> usize {
        let share = even_share(bytes, self.channels()).max(self.0.least_transfer_share as usize);
        bytes.div_ceil(share).max(1)
    }
}

/// The size of each of `parts` aligned parts that together cover `bytes`.
pub fn even_share(bytes: usize, parts: usize) -> usize {
    bytes.max(1).div_ceil(parts).next_multiple_of(SHARE_ALIGNMENT)
}

/// As [`even_share`], but long parts are whole tiles, which memory serves faster than rows that straddle its pages.
pub fn tiled_share(bytes: usize, parts: usize) -> usize {
    let share = even_share(bytes, parts);
    if share >= 4 * ROUND_BYTES { share.next_multiple_of(TILE_BYTES) } else { share }
}

fn headers_bytes(ranks: usize) -> usize {
    (ranks * HEADER_BYTES).next_multiple_of(SHARE_ALIGNMENT)
}

/// The best length for a step's data that fits in `room`: one that keeps all waves busy to its end, if possible.
fn step_within(room: usize) -> usize {
    round_down(room, if room >= ROUND_BYTES { ROUND_BYTES } else { TILE_BYTES }).min(LONGEST_STEP_BYTES)
}

fn round_down(bytes: usize, multiple: usize) -> usize {
    bytes / multiple * multiple
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_fits_in_32_mib_and_has_room_in_its_slots() {
        for ranks in 2..=64 {
            let on_gpus = |cache| (1..=160).map(move |channels| Geometry::new(0, ranks, channels, cache, 0));
            let in_host_memory = (1..=17).map(|channels| Geometry::in_host_memory(0, ranks, channels, 0));
            for geometry in on_gpus(cache_share(256 * MIB, 1)).chain(on_gpus(cache_share(MIB, 8))).chain(in_host_memory)
            {
                let pages = |bytes: usize| bytes.next_multiple_of(2 * MIB);
                assert!(pages(geometry.heap_bytes()) + pages(geometry.state_bytes()) <= 32 * MIB, "{geometry:?}");
                assert!(geometry.ll_slot_bytes() >= 2 * SHARE_ALIGNMENT, "{geometry:?}");
                assert!(geometry.staging_slot_bytes(ranks) >= SHARE_ALIGNMENT, "{geometry:?}");
                assert!(geometry.0.p2p_chunk_bytes > 0 && geometry.0.p2p_ll_bytes > 0, "{geometry:?}");
            }
        }
    }

    #[test]
    fn a_rack_keeps_its_blocks_and_has_room_in_its_slots() {
        for (ranks, channels) in (2..=72).flat_map(|ranks| (1..=64).map(move |channels| (ranks, channels))) {
            let needs = Needs {
                ranks,
                channels,
                cache: 32 * MIB,
                staging: Staging::default(),
                is_uneven: false,
                is_rack: true,
            };
            let geometry = needs.geometry(0, true);
            assert!(geometry.channels() == channels && geometry.heap_bytes() <= 264 * MIB, "{geometry:?}");
            assert!(geometry.ll_slot_bytes() >= 2 * SHARE_ALIGNMENT, "{geometry:?}");
            assert!(geometry.staging_slot_bytes(ranks) >= SHARE_ALIGNMENT, "{geometry:?}");
            assert!(geometry.0.p2p_chunk_bytes > 0 && geometry.0.p2p_ll_bytes > 0, "{geometry:?}");
        }
    }

    #[test]
    fn staging_follows_the_cache() {
        let area = |cache, sharers| Geometry::new(0, 8, 16, cache_share(cache, sharers), 0).staging_bytes() / KIB;
        assert_eq!([area(50 * MIB, 1), area(50 * MIB, 8), area(12 * MIB, 1), area(126 * MIB, 8)], [320, 128, 256, 320]);
        assert_eq!(area(6 * MIB, 1), 128);
    }

    #[test]
    fn one_rank_has_no_staging() {
        assert_eq!(Geometry::new(0, 1, 132, MIB, 0).heap_bytes(), CONTROL_BYTES);
    }
}
