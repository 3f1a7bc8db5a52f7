//! The cost model, and the choice of a plan by it.

use serde::{Deserialize, Serialize};

use crate::{Algorithm, Call, Plan, Protocol, RankSet};

/// Ranks that reach one another by load and store, and what that costs.
///
/// Every rank must hold the same value, since plans follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    /// How many ranks there are.
    pub ranks: usize,
    /// The most channels that a call may use.
    pub channels: usize,
    /// How many of those blocks have no channel in programs across hosts, and take shares of the others' moves.
    pub helpers: usize,
    /// The staging memory that a channel hands over in one exchange.
    pub staging_bytes: usize,
    /// What one rank's work costs.
    pub costs: Costs,
}

/// The constants of the cost model, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    /// Starting a call.
    pub call: f32,
    /// One exchange of signals after staged data.
    pub signal: f32,
    /// Each byte that a rank sends, or receives, through staging.
    pub staged_byte: f32,
    /// Each byte that a rank sends, or receives, between windows.
    pub zero_copy_byte: f32,
    /// Each byte that a rank reads into a reduction.
    pub reduced_byte: f32,
    /// The fewest bytes sent or received that are worth a channel of their own.
    pub channel_bytes: usize,
    /// The fewest bytes sent or received for which zero-copy repays its closing signal.
    pub zero_copy_bytes: usize,
    /// The LL protocol, where there is one.
    pub ll: Option<LlCosts>,
}

/// What the LL protocol costs and holds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LlCosts {
    /// Seconds from a packet's store until its receiver sees it.
    pub hop: f32,
    /// Seconds for each byte of data that a rank sends or receives.
    pub byte: f32,
    /// Seconds for each byte that one channel carries to a rank, since a thread waits for each of its packets in turn.
    pub serial_byte: f32,
    /// The most bytes that a rank sends or receives before packets outgrow the cache, and lose to staging.
    pub cached_bytes: usize,
    /// The most bytes that one channel carries from one rank to another in one call.
    pub slot_bytes: usize,
    /// The fewest bytes from one rank to another that are worth a channel of their own.
    pub round_bytes: usize,
}

impl LlCosts {
    /// Seconds for a rank's `moved_bytes`, of which a channel carries `serial_bytes` to one rank; unless they are too
    /// many for the cache.
    #[inline]
    pub fn moving_seconds(&self, moved_bytes: usize, serial_bytes: usize) -> Option<f32> {
        let seconds = (moved_bytes as f32 * self.byte).max(serial_bytes as f32 * self.serial_byte);
        (moved_bytes <= self.cached_bytes).then_some(seconds)
    }
}

/// The work of the busiest rank under one algorithm.
#[derive(Clone, Copy)]
struct Load {
    hops: f32,
    /// The hops through staging, where a broadcast's owners have nothing to do.
    signals: f32,
    /// The most bytes from one rank to another in LL, where every rank owns a slice.
    pair_bytes: usize,
    moved_bytes: usize,
    reduced_bytes: usize,
}

impl Domain {
    /// The cheapest plan for a collective.
    #[inline(always)]
    pub fn plan(&self, call: &Call) -> Plan {
        let plan = Plan::of(call, self.ranks);
        let owners = self.owners(&plan, call.root);
        let mut best = self.cheapest_protocol(Algorithm::OneShot, self.one_shot_load(&plan));
        // Below the price of its second hop, two-shot cannot win.
        let second_hop = self.costs.ll.map_or(self.costs.signal, |ll| ll.hop);
        if plan.shape.has_one_result() && best.seconds > 2.0 * second_hop && self.ranks > 1 {
            let two_shot = self.cheapest_protocol(Algorithm::TwoShot, self.two_shot_load(&plan, owners));
            if two_shot.seconds < best.seconds {
                best = two_shot;
            }
        }
        let Choice { algorithm, protocol, load, .. } = best;
        // Packets are bound by latency, which is least when every rank takes a slice.
        let owners = if protocol == Protocol::Ll { RankSet::all(self.ranks) } else { owners };
        let zero_copy = protocol == Protocol::Staged && load.moved_bytes >= self.costs.zero_copy_bytes;
        Plan { algorithm, protocol, zero_copy, owners, channels: self.channels_for(&plan, protocol, load), ..plan }
    }

    /// Predicted seconds for a plan, on ordinary buffers or with all buffers in windows.
    pub fn predict(&self, plan: &Plan, in_windows: bool) -> f32 {
        let zero_copy = in_windows && plan.zero_copy;
        let two_shot = if zero_copy { plan.shape.has_one_result() } else { plan.algorithm == Algorithm::TwoShot };
        let load = if two_shot { self.two_shot_load(plan, plan.owners) } else { self.one_shot_load(plan) };
        self.costs.call
            + match self.ll_seconds(load).filter(|_| plan.protocol == Protocol::Ll) {
                Some(seconds) => seconds,
                None if zero_copy => self.signalled_seconds(Load { signals: 2.0, ..load }, self.costs.zero_copy_byte),
                None => self.signalled_seconds(load, self.costs.staged_byte),
            }
    }

    /// Among three or more ranks a root owns no slice: its link already carries the whole segment once.
    #[inline]
    fn owners(&self, plan: &Plan, root: usize) -> RankSet {
        let all = RankSet::all(self.ranks);
        if plan.senders != plan.receivers && self.ranks > 2 { all.without(root) } else { all }
    }

    #[inline]
    fn one_shot_load(&self, plan: &Plan) -> Load {
        let bytes = plan.segment_bytes;
        let reduced_bytes = if plan.shape.reduces { bytes * self.ranks } else { 0 };
        Load { hops: 1.0, signals: 1.0, pair_bytes: bytes, moved_bytes: bytes * (self.ranks - 1), reduced_bytes }
    }

    #[inline]
    fn two_shot_load(&self, plan: &Plan, owners: RankSet) -> Load {
        let slice = plan.segment_bytes.div_ceil(owners.len());
        let moved_bytes =
            if plan.senders == plan.receivers { 2 * slice * (self.ranks - 1) } else { plan.segment_bytes };
        let (signals, reduced_bytes) = if plan.shape.reduces { (2.0, slice * self.ranks) } else { (1.0, 0) };
        Load { hops: 2.0, signals, pair_bytes: 2 * plan.segment_bytes.div_ceil(self.ranks), moved_bytes, reduced_bytes }
    }

    #[inline(always)]
    fn cheapest_protocol(&self, algorithm: Algorithm, load: Load) -> Choice {
        let staged = self.signalled_seconds(load, self.costs.staged_byte);
        match self.ll_seconds(load) {
            Some(seconds) if seconds < staged => Choice { algorithm, protocol: Protocol::Ll, load, seconds },
            _ => Choice { algorithm, protocol: Protocol::Staged, load, seconds: staged },
        }
    }

    #[inline]
    fn ll_seconds(&self, load: Load) -> Option<f32> {
        let ll = self.costs.ll.filter(|_| self.ranks > 1)?;
        let fits = load.pair_bytes <= ll.slot_bytes * self.channels;
        let moving = fits.then(|| ll.moving_seconds(load.moved_bytes, load.pair_bytes / self.channels))??;
        Some(load.hops * ll.hop + moving + load.reduced_bytes as f32 * self.costs.reduced_byte)
    }

    #[inline]
    fn signalled_seconds(&self, load: Load, byte: f32) -> f32 {
        let Costs { signal, reduced_byte, .. } = self.costs;
        load.signals * signal + load.moved_bytes as f32 * byte + load.reduced_bytes as f32 * reduced_byte
    }

    #[inline]
    fn channels_for(&self, plan: &Plan, protocol: Protocol, load: Load) -> usize {
        if self.channels == 1 {
            return 1;
        }
        let wanted = match self.costs.ll.filter(|_| protocol == Protocol::Ll) {
            Some(ll) => {
                let hop_bytes = load.pair_bytes / load.hops as usize;
                hop_bytes.div_ceil(ll.round_bytes).max(load.pair_bytes.div_ceil(ll.slot_bytes))
            }
            None => load.moved_bytes.max(plan.segment_bytes).div_ceil(self.costs.channel_bytes),
        };
        wanted.clamp(1, self.channels)
    }
}

struct Choice {
    algorithm: Algorithm,
    protocol: Protocol,
    load: Load,
    seconds: f32,
}
