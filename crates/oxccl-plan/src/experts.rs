//! Where tokens lie on their way to experts and back, which the CPU and the kernels both follow.
//!
//! A rank's tokens are cut into one range for each block, and a block deals only with its counterparts.
//!
//! - **A dispatch is one message from each block to each host.** A message is a header and a slot for each token that it
//!   carries: the row, its scales, and a record for each of its ids. One for another host lands at a *gateway* there,
//!   and the one for the sender's host stays with the sender. A host's ranks read it from that *holder's* window. Where
//!   a host has so many ranks that each would skip most slots, its ranks write a message to each of the others instead.
//! - **The sender numbers everything.** A *bin* is what a token gets one row in: an expert, or in the other layouts a
//!   rank. A record says how many of the sender's tokens are ahead of this one in its bin, and the header how many each
//!   bin gets in all. So a row's place follows from the ids alone, and never from timing.
//! - **A combine writes each row to the return slot that its record named.** A block's return slots are sorted by rank,
//!   so what one rank gives back to another is one run.
//! - **A flat combine adds up a host's rows before they cross.** In each *round*, every gateway serves one of the senders
//!   that it holds: the host's ranks write their rows to its *relay*, and it returns one sum for each slot of that
//!   sender's message. All rounds use the same relay, so its size does not grow with the hosts.
//! - **Calls take turns with two areas.** A rank that has finished a call has heard from all ranks in it, so all have
//!   finished the call before.

use crate::call::mix;
use crate::{DataType, ExpertLayout, HostLayout, TokenFormat};

/// The channels that share an FP8 scale.
pub const SCALE_GROUP: usize = 128;
/// The least magnitude that a scale is worked out from, so that a group of zeros has one.
pub const LEAST_MAGNITUDE: f32 = 1e-4;

/// What all ranks' expert buffers have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertShape {
    /// On all ranks together. Each rank has as many, with consecutive ids.
    pub experts: usize,
    /// The ids that each token has.
    pub top_k: usize,
    /// The elements of a token.
    pub hidden: usize,
    /// The most tokens that a rank gives to one dispatch.
    pub max_tokens: usize,
}

#[allow(missing_docs)]
impl ExpertShape {
    // A block keeps a word for each expert, and three for each rank, in shared memory.
    pub const MAX_EXPERTS: usize = 1024;
    pub const MAX_RANKS: usize = 256;
    pub const MAX_TOP_K: usize = 32;
    pub const MAX_TOKENS: usize = u16::MAX as usize;
    pub const MAX_HIDDEN: usize = 1 << 16;

    /// Why so many ranks can have no buffer of this shape and type.
    pub fn flaw(&self, data_type: DataType, ranks: usize) -> Option<String> {
        let ranges = [
            ("ranks", ranks, 1, Self::MAX_RANKS),
            ("experts", self.experts, ranks, Self::MAX_EXPERTS),
            ("top_k", self.top_k, 1, Self::MAX_TOP_K),
            ("hidden", self.hidden, SCALE_GROUP, Self::MAX_HIDDEN),
            ("max_tokens", self.max_tokens, 1, Self::MAX_TOKENS),
        ];
        let outside = ranges.into_iter().find(|&(_, it, step, most)| it == 0 || it > most || it % step != 0);
        match outside {
            Some((name, value, 1, most)) => Some(format!("{name} is {value}, but must be from 1 to {most}")),
            Some((name, value, step, most)) => {
                Some(format!("{name} is {value}, but must be a multiple of {step} from {step} to {most}"))
            }
            None if matches!(data_type, DataType::Bf16 | DataType::F16) => None,
            None => Some(format!("the type is {data_type}, but must be bf16 or f16")),
        }
    }
}

/// How a rank deals with one rank, which may be itself. Offsets are those of the first area and the first block.
#[derive(Clone, Copy, Debug)]
pub struct ExpertPeer {
    /// Its number on this host, if it is here.
    pub local_rank: Option<usize>,
    /// The rank that takes this rank's messages for it, and where in that rank's window.
    pub carrier: usize,
    #[allow(missing_docs)]
    pub landing: usize,
    /// Where in a block's outbox such a message is put together, if the peer is on another host.
    pub draft: usize,
    /// The rank of this host that takes its messages for this rank, and where in that rank's window.
    pub holder: usize,
    #[allow(missing_docs)]
    pub inbox: usize,
    /// The round in which this host's rows for it are added up, from 1; or zero if they go straight to it.
    pub round: usize,
    /// The first return slot of the sums that come from its host; or zero if its rows come straight.
    pub sums: usize,
}

/// One rank's plan of an expert buffer. The window opens with the signals, and has the same offsets on all ranks.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct ExpertPlan {
    pub shape: ExpertShape,
    pub data_type: DataType,
    /// Its window's number, once it has one.
    pub buffer: u64,
    pub rank: usize,
    pub peers: Vec<ExpertPeer>,
    pub blocks: usize,
    /// The most tokens that a block has.
    pub block_tokens: usize,
    pub header_bytes: usize,
    pub message_bytes: usize,
    /// Where the two areas start, and the size of each.
    pub areas: usize,
    pub area_bytes: usize,
    /// Where the blocks' outboxes start, and the size of each, which is zero on one host.
    pub outboxes: usize,
    pub outbox_bytes: usize,
    /// Where the blocks' relays start. Each has a row for each of its block's ids.
    pub relays: usize,
    pub window_bytes: usize,
    /// How many return slots a block has: one for each id, and then for each host one for each token.
    pub return_slots: usize,
    /// For each round, the sender that this rank serves.
    pub held: Vec<Option<usize>>,
    /// The first return slot of this host's sums.
    pub sums: usize,
}

/// Where the parts of a route start, in words. A route is what a dispatch leaves for its combine.
///
/// It opens with the dispatch's number, a tag and the number of tokens. Then come, for each block and sender, the first
/// return slot and the number of rows; the return slot of each id; and for each block and sender a list of those rows.
/// Last come, for each block and round, the held sender's number of slots, and for each of their ids a row of the relay.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct RouteLayout {
    pub slots: usize,
    pub lists: usize,
    pub list_len: usize,
    pub held: usize,
    pub held_len: usize,
    pub len: usize,
}

#[allow(missing_docs)]
impl RouteLayout {
    pub const RUNS: usize = 4;
    /// Marks the return slot of an id whose bin an earlier id of the token has.
    pub const REPEATED: u32 = 1 << 31;
    /// In place of a slot or a position.
    pub const NONE: u32 = u32::MAX;
}

const LINE_BYTES: usize = 128;
/// A block that has more rows than this for other hosts waits for the network in between.
const OUTBOX_ROWS: usize = 64;

impl ExpertPlan {
    /// There is a signal for each area, block and sender.
    pub const SIGNAL_BYTES: usize = 16;
    /// The id and the token in 16 bits each, the weight, the position in the bin, and the return slot.
    pub const RECORD_BYTES: usize = 16;
    /// A header has the number of slots. From this word on it has each rank's first return slot and number of rows,
    /// and then each bin's total.
    pub const HEADER_RUNS: usize = 2;

    /// For a shape without a flaw.
    pub fn new(shape: ExpertShape, data_type: DataType, hosts: &HostLayout, rank: usize, blocks: usize) -> Self {
        let (ranks, blocks) = (hosts.ranks(), blocks.min(shape.max_tokens));
        let (block_tokens, row_bytes) = (shape.max_tokens.div_ceil(blocks), 2 * shape.hidden);
        let header_bytes = (4 * (Self::HEADER_RUNS + 2 * ranks + shape.experts)).next_multiple_of(LINE_BYTES);
        let message_bytes = header_bytes + block_tokens * slot_bytes(&shape, TokenFormat::Plain);
        let areas = (2 * blocks * ranks * Self::SIGNAL_BYTES).next_multiple_of(LINE_BYTES);

        // On each host, the rank that holds each sender's messages, the number of its inbox for them, and their round.
        let landings_on = |host: usize| -> Vec<(Option<usize>, usize, usize)> {
            let members = hosts.members(host);
            let senders_hold = members.len() <= 2 * shape.top_k;
            let (local_inboxes, mut held) = (if senders_hold { 1 } else { members.len() }, vec![0; members.len()]);
            let mut land = |sender: usize| {
                if hosts.host_of(sender) == host {
                    return if senders_hold { (Some(sender), 0, 0) } else { (None, hosts.local_rank(sender), 0) };
                }
                let gateway = hosts.position_of(sender) % members.len();
                held[gateway] += 1;
                let round = if members.len() > 1 { held[gateway] } else { 0 };
                (Some(members[gateway]), local_inboxes + held[gateway] - 1, round)
            };
            (0..ranks).map(&mut land).collect()
        };
        let landings: Vec<_> = (0..hosts.hosts()).map(landings_on).collect();
        let (own_host, offset) = (hosts.host_of(rank), |inbox: usize| areas + inbox * blocks * message_bytes);
        let sums_of = |host: usize| (shape.top_k + host) * block_tokens;
        let peer = |peer: usize| {
            let host = hosts.host_of(peer);
            let ((carrier, landing, round_there), (holder, inbox, round)) =
                (landings[host][rank], landings[own_host][peer]);
            ExpertPeer {
                local_rank: (host == own_host).then(|| hosts.local_rank(peer)),
                carrier: carrier.unwrap_or(peer),
                landing: offset(landing),
                draft: (host - usize::from(host > own_host)) * message_bytes,
                holder: holder.unwrap_or(rank),
                inbox: offset(inbox),
                round,
                sums: if round_there > 0 { sums_of(host) } else { 0 },
            }
        };
        let peers: Vec<_> = (0..ranks).map(peer).collect();
        let rounds = peers.iter().map(|peer| peer.round).max().unwrap_or(0);
        let held = (1..=rounds).map(|round| peers.iter().position(|it| (it.holder, it.round) == (rank, round)));

        let inboxes = landings.iter().flatten().map(|&(_, inbox, _)| inbox + 1).max().unwrap_or(0);
        let has_rounds = landings.iter().flatten().any(|&(.., round)| round > 0);
        let return_slots = sums_of(if has_rounds { hosts.hosts() } else { 0 });
        let area_bytes = blocks * (inboxes * message_bytes).max(return_slots * row_bytes);
        let relay_bytes = if has_rounds { block_tokens * shape.top_k * row_bytes } else { 0 };
        let outbox_bytes = match hosts.hosts() - 1 {
            0 => 0,
            others => (others * message_bytes).max(OUTBOX_ROWS * row_bytes),
        };
        let outboxes = areas + 2 * area_bytes;
        let relays = outboxes + blocks * outbox_bytes;
        Self {
            shape,
            data_type,
            buffer: 0,
            rank,
            held: held.collect(),
            peers,
            blocks,
            block_tokens,
            header_bytes,
            message_bytes,
            areas,
            area_bytes,
            outboxes,
            outbox_bytes,
            relays,
            window_bytes: relays + blocks * relay_bytes,
            return_slots,
            sums: sums_of(own_host),
        }
    }

    /// The experts that each rank has.
    pub fn rank_experts(&self) -> usize {
        self.shape.experts / self.peers.len()
    }

    /// The experts that share a bin.
    pub fn bin_experts(&self, layout: ExpertLayout) -> usize {
        if layout == ExpertLayout::ExpertMajor { 1 } else { self.rank_experts() }
    }

    /// The bins that each rank has.
    pub fn rank_bins(&self, layout: ExpertLayout) -> usize {
        self.rank_experts() / self.bin_experts(layout)
    }

    /// Whether any rank is on another host.
    pub fn spans_hosts(&self) -> bool {
        self.outbox_bytes > 0
    }

    /// The rounds that a combine has on this host.
    pub fn rounds(&self, layout: ExpertLayout) -> usize {
        if layout == ExpertLayout::Flat { self.held.len() } else { 0 }
    }

    /// What a route must have been made with.
    pub fn route_tag(&self, layout: ExpertLayout, room: usize) -> u32 {
        mix(mix(self.buffer, layout as u64), room as u64) as u32
    }

    /// The matrices that a dispatch's output has.
    pub fn matrices(&self, layout: ExpertLayout) -> usize {
        [self.rank_experts(), self.peers.len(), 1][layout as usize]
    }

    /// The counts that a dispatch gives: of each expert's rows, or else of each sender's.
    pub fn counts(&self, layout: ExpertLayout) -> usize {
        if layout == ExpertLayout::ExpertMajor { self.rank_experts() } else { self.peers.len() }
    }

    /// The most rows that can come for one matrix.
    pub fn most_rows(&self, layout: ExpertLayout) -> usize {
        self.shape.max_tokens * if layout == ExpertLayout::RankMajor { 1 } else { self.peers.len() }
    }

    /// The bytes of a token's row.
    pub fn row_bytes(&self, format: TokenFormat) -> usize {
        row_bytes(&self.shape, format)
    }

    /// The bytes of its scales.
    pub fn scale_bytes(&self, format: TokenFormat) -> usize {
        scale_bytes(&self.shape, format)
    }

    /// The bytes of its slot, which has the row, the records and the scales in turn.
    pub fn slot_bytes(&self, format: TokenFormat) -> usize {
        slot_bytes(&self.shape, format)
    }

    /// The parts of a route.
    pub fn route(&self, layout: ExpertLayout) -> RouteLayout {
        let pairs = self.blocks * self.peers.len();
        let slots = RouteLayout::RUNS + 2 * pairs;
        let lists = slots + self.shape.max_tokens * self.shape.top_k;
        let list_len = self.block_tokens * self.shape.top_k.min(self.rank_bins(layout));
        let (held, held_len) = (lists + pairs * list_len, 1 + self.block_tokens * self.shape.top_k);
        RouteLayout { slots, lists, list_len, held, held_len, len: held + self.blocks * self.rounds(layout) * held_len }
    }
}

fn row_bytes(shape: &ExpertShape, format: TokenFormat) -> usize {
    if format == TokenFormat::Plain { 2 * shape.hidden } else { shape.hidden }
}

fn scale_bytes(shape: &ExpertShape, format: TokenFormat) -> usize {
    if format == TokenFormat::Plain { 0 } else { 4 * shape.hidden / SCALE_GROUP }
}

fn slot_bytes(shape: &ExpertShape, format: TokenFormat) -> usize {
    let bytes = row_bytes(shape, format) + shape.top_k * ExpertPlan::RECORD_BYTES + scale_bytes(shape, format);
    bytes.next_multiple_of(LINE_BYTES)
}

/// One rank's dispatch, with the addresses of its buffers. Those that may be left out are zero then.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    /// How many rows `input` has, and how many rows of `top_k` the ids and the weights have.
    pub tokens: usize,
    #[allow(missing_docs)]
    pub format: TokenFormat,
    /// The tokens.
    pub input: usize,
    /// With [`TokenFormat::Fp8`], a row of `f32` for each token.
    pub scales: usize,
    /// Of `i64`.
    pub ids: usize,
    /// Of `f32`; only for `output_weights`.
    pub weights: usize,
    #[allow(missing_docs)]
    pub layout: ExpertLayout,
    /// The rows in each matrix of the output.
    pub room: usize,
    /// The received rows.
    pub output: usize,
    /// Their scales, if they are FP8.
    pub output_scales: usize,
    /// Whether each matrix of scales is column-major.
    pub scales_by_column: bool,
    /// Optional, and not for the expert-major layout: each row's ids among this rank's experts, or -1.
    pub output_ids: usize,
    /// Likewise: each row's weights for this rank's experts, or 0.
    pub output_weights: usize,
    /// Optional, of `i32`: each row's sender times `max_tokens`, plus its token.
    pub sources: usize,
    /// Of `i32`.
    pub counts: usize,
    /// Likewise.
    pub route: usize,
}

/// One rank's combine, with the addresses of its buffers.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Combine {
    /// As in the dispatch, and so are the next three.
    pub tokens: usize,
    pub layout: ExpertLayout,
    pub room: usize,
    pub route: usize,
    /// The experts' results, where the dispatch put their tokens.
    pub input: usize,
    /// Optional, and only for the expert-major layout: a row of `top_k` in `f32` for each token.
    pub weights: usize,
    pub output: usize,
}

/// What is issued of a call. The sending half waits for no peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Halves {
    Send,
    Receive,
    Both,
}

#[allow(missing_docs)]
impl Halves {
    pub fn sends(self) -> bool {
        self != Self::Receive
    }

    pub fn receives(self) -> bool {
        self != Self::Send
    }
}
