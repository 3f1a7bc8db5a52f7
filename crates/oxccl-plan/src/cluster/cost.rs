//! The cost model of programs: the single-host model before and after the network, in a pipeline of chunks.

use serde::{Deserialize, Serialize};

use super::NetworkCosts;
use super::network::SOCKET_CHANNELS;
use super::traffic::Traffic;
use crate::net::{ALIGNMENT, HELPER_SHARE_BYTES, NetLayout};
use crate::program::Recipe;
use crate::{Algorithm, Call, Collective, DataType, Domain, HostLayout, NetworkAlgorithm, Plan, PlanError, Shape};

/// The fewest bytes that are worth a lane of their own.
const LANE_BYTES: usize = 16 << 10;
/// More channels would make each one's area of the net buffer, and so its messages, too small.
const MOST_NETWORK_CHANNELS: usize = 32;
/// With one rank on each host, channels serve only to keep several sockets busy. Shorter messages than this do not go to
/// the socket thread pool.
const SOCKET_CHANNEL_BYTES: usize = 128 << 10;
/// What it adds to a phase to offer its moves to the helpers, and to hear that they are done.
const TICKET_SECONDS: f64 = 3e-6;
/// What a block has in flight at once, and so reads within the latency of its moves.
const FLIGHT_BYTES: f64 = 65536.0;
/// Beyond this many hosts, one shot never repays its messages.
const MOST_HOSTS_IN_ONE_SHOT: usize = 16;

/// What work costs on one kind of host.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostCosts {
    /// Among its ranks.
    pub domain: Domain,
    /// Between one of them and other hosts.
    pub network: NetworkCosts,
}

/// Ranks on one host or several, and what their work costs. Every rank must hold the same value.
#[derive(Clone, Debug)]
pub struct Cluster {
    layout: HostLayout,
    kinds: Vec<HostCosts>,
    net: NetLayout,
    blocks: usize,
    staging_bytes: usize,
}

/// What takes most of a call's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Costs that do not grow with the size.
    Latency,
    /// The bytes within a host.
    Host,
    /// The bytes between hosts.
    Network,
}

/// A program for a call, and how many channels run it side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct ProgramPlan {
    pub recipe: Recipe,
    pub channels: usize,
}

/// What the model expects of a plan, on the slowest kind of host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    /// The whole call.
    pub seconds: f64,
    /// What takes most of that.
    pub limit: Limit,
    /// The most bytes that one rank sends to other hosts, or receives from them.
    pub network_bytes: f64,
}

impl Cluster {
    /// `kinds` needs an entry for each number of ranks that a host has. Of those with the same, the first gives the costs.
    pub fn new(layout: HostLayout, mut kinds: Vec<HostCosts>) -> Result<Self, PlanError> {
        if let Some(ranks) =
            layout.host_sizes().iter().find(|&&size| kinds.iter().all(|kind| kind.domain.ranks != size))
        {
            return Err(PlanError(format!("no costs are given for a host of {ranks} ranks")));
        }
        let most = if layout.hosts() > 1 { MOST_NETWORK_CHANNELS } else { usize::MAX };
        let channels = kinds.iter().map(|kind| kind.domain.channels - kind.domain.helpers).min().unwrap_or(1).min(most);
        // Lone ranks take no more over sockets, and fewer channels have larger areas.
        let is_lone = layout.hosts() > 1 && layout.most_ranks() == 1 && kinds[0].network.socket_channels.is_some();
        let channels = if is_lone { channels.min(SOCKET_CHANNELS) } else { channels };
        // No host may launch more blocks than it has room for, and all hosts plan with the same numbers.
        let blocks = kinds.iter().map(|kind| kind.domain.channels).min().unwrap_or(1).min(most);
        let helpers = kinds.iter().map(|kind| kind.domain.helpers).fold(blocks - channels, usize::min);
        kinds.iter_mut().for_each(|kind| kind.domain.helpers = helpers);
        let staging_bytes =
            kinds.iter().filter(|kind| kind.domain.ranks > 1).map(|kind| kind.domain.staging_bytes).min();
        let staging_bytes = staging_bytes.unwrap_or(usize::MAX);
        if staging_bytes < crate::net::least_staging_bytes(&layout) {
            let (hosts, fewest, most) = (layout.hosts(), layout.host_sizes()[0], layout.most_ranks());
            return Err(PlanError(format!(
                "{hosts} hosts of {fewest} to {most} ranks need more staging memory than a rank has; make them more equal"
            )));
        }
        kinds.sort_by_key(|kind| kind.domain.ranks);
        kinds.dedup_by_key(|kind| kind.domain.ranks);
        Ok(Self { net: NetLayout::new(&layout, channels), layout, kinds, blocks, staging_bytes })
    }

    /// The ranks of a single host. Only GIN's proxy has a use for its network, which is sockets.
    pub fn of_host(domain: Domain) -> Self {
        let kinds = vec![HostCosts { domain, network: NetworkCosts::of_transport(None, true) }];
        HostLayout::uniform(1, domain.ranks)
            .and_then(|layout| Self::new(layout, kinds))
            .expect("a domain fits on a host")
    }

    /// Where the ranks are.
    #[inline]
    pub fn layout(&self) -> &HostLayout {
        &self.layout
    }

    /// How the net buffers are divided.
    pub fn net(&self) -> &NetLayout {
        &self.net
    }

    /// The most channels that all ranks have.
    pub fn channels(&self) -> usize {
        self.net.channels
    }

    /// The most blocks in a launch, which all ranks have.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// How many blocks' worth of moves a chunk has, in a task of `bytes` on a host of so many `ranks`.
    pub(crate) fn shares(&self, recipe: &Recipe, bytes: usize, ranks: usize) -> usize {
        let chunk_bytes = bytes.min(self.most_piece_bytes(recipe) * recipe.footprint(&self.layout).chunk);
        let read = self.led_bytes(recipe, chunk_bytes, ranks) * reads_in_host(recipe, ranks).max(2.0);
        // A chunk's moves come in two to four phases.
        (read / 2.0) as usize / HELPER_SHARE_BYTES
    }

    /// All the data in the lanes that a rank leads, for segments of `bytes`.
    fn led_bytes(&self, recipe: &Recipe, bytes: usize, ranks: usize) -> f64 {
        let (layout, led) = (&self.layout, bytes as f64 * recipe.lanes.div_ceil(ranks) as f64 / recipe.lanes as f64);
        match recipe.collective {
            Collective::AllToAll => (bytes * layout.ranks()) as f64 * layout.most_ranks() as f64 / ranks as f64,
            _ if recipe.shape().has_one_result() => led,
            _ => led * layout.ranks() as f64,
        }
    }

    /// One for each size of host.
    #[inline]
    pub fn kinds(&self) -> &[HostCosts] {
        &self.kinds
    }

    /// The largest piece that a recipe has room for; zero if it does not fit.
    pub(crate) fn most_piece_bytes(&self, recipe: &Recipe) -> usize {
        let footprint = recipe.footprint(&self.layout);
        let room = |bytes: usize, pieces| bytes.checked_div(pieces).unwrap_or(usize::MAX);
        // Sizes within a chunk are 32-bit.
        let chunk_room = room(1 << 30, footprint.chunk.max(footprint.staging));
        let bytes =
            room(self.staging_bytes, footprint.staging).min(room(self.net.data_bytes, footprint.net)).min(chunk_room);
        bytes - bytes % if bytes >= 1024 { 128 } else { ALIGNMENT }
    }

    /// The cheapest plan with one algorithm, if that serves `recipe`'s collective and has room. A segment has `bytes`.
    pub fn plan_with(&self, recipe: Recipe, bytes: usize, algorithm: NetworkAlgorithm) -> Option<ProgramPlan> {
        let (layout, shape, most) = (&self.layout, recipe.shape(), self.layout.most_ranks());
        let is_too_wide = algorithm == NetworkAlgorithm::OneShot && layout.hosts() > MOST_HOSTS_IN_ONE_SHOT;
        if is_too_wide || !algorithm.serves(recipe.collective, recipe.is_ordered) {
            return None;
        }
        let lanes = match bytes {
            _ if shape.has_one_result() => (bytes / LANE_BYTES).clamp(1, most),
            _ if bytes * layout.ranks() < 2 * LANE_BYTES && recipe.collective != Collective::AllToAll => 1,
            _ => most,
        };
        let fits = |recipe: &Recipe| self.most_piece_bytes(recipe) > 0;
        let recipe = [lanes, most].map(|lanes| Recipe { algorithm, lanes, ..recipe }).into_iter().find(fits)?;
        if let Some(enough) = self.kinds[0].network.socket_channels.filter(|_| most == 1) {
            let channels = (bytes / SOCKET_CHANNEL_BYTES).clamp(1, self.channels().min(enough));
            return Some(ProgramPlan { recipe, channels });
        }
        let counts =
            std::iter::successors(Some(1), |&count| (count < self.channels()).then(|| self.channels().min(2 * count)));
        self.cheapest(counts.map(|channels| ProgramPlan { recipe, channels }), bytes)
    }

    pub(crate) fn cheapest(&self, plans: impl Iterator<Item = ProgramPlan>, bytes: usize) -> Option<ProgramPlan> {
        let priced = plans.map(|plan| (plan, self.predict(&plan, bytes).seconds));
        priced.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(plan, _)| plan)
    }

    /// The program that follows the single-host model's choice. Only one with a lane for each rank can go zero-copy.
    pub(crate) fn plan_within_host(
        &self,
        recipe: Recipe,
        bytes: usize,
        channels: usize,
        may_share: bool,
    ) -> ProgramPlan {
        let domain = Domain { channels, ..self.kinds[0].domain };
        let plan = domain.plan(&stand_in(&recipe, bytes));
        let is_pair_with_root = domain.ranks == 2 && recipe.shape().is_rooted();
        let has_one_lane = recipe.shape().has_one_result()
            && plan.algorithm == Algorithm::OneShot
            && (!may_share || is_pair_with_root);
        ProgramPlan {
            recipe: Recipe { lanes: if has_one_lane { 1 } else { domain.ranks }, ..recipe },
            channels: plan.channels,
        }
    }

    /// What a plan costs on ordinary buffers whose segments have `bytes`.
    pub fn predict(&self, plan: &ProgramPlan, bytes: usize) -> Prediction {
        let predictions = self.kinds.iter().map(|kind| self.predict_on(kind, plan, bytes));
        predictions.max_by(|a, b| a.seconds.total_cmp(&b.seconds)).expect("a cluster has a host")
    }

    /// The seconds of a send or a receive with `peer`, which is a broadcast between two ranks if that is on `rank`'s host.
    pub(crate) fn transfer_seconds(&self, rank: usize, peer: usize, bytes: usize) -> f64 {
        let (host, HostCosts { domain, network }) = (self.layout.host_of(rank), *self.kind_of(rank));
        if host == self.layout.host_of(peer) {
            let pair = Domain { ranks: 2, ..domain };
            return pair.predict(&pair.plan(&Call::new(Collective::Broadcast, bytes, DataType::U8)), false).into();
        }
        let hops = if self.net.is_eager(bytes) { 1.0 } else { 2.0 };
        f64::from(domain.costs.call) + hops * (network.step + network.hop) + bytes as f64 * network.byte
    }

    pub(crate) fn kind_of(&self, rank: usize) -> &HostCosts {
        let size = self.layout.members(self.layout.host_of(rank)).len();
        self.kinds.iter().find(|kind| kind.domain.ranks == size).expect("every size of host has its costs")
    }

    fn predict_on(&self, HostCosts { domain, network }: &HostCosts, plan: &ProgramPlan, bytes: usize) -> Prediction {
        let (ProgramPlan { recipe, channels }, layout) = (plan, &self.layout);
        if layout.hosts() == 1 {
            let seconds = domain.predict(&domain.plan(&stand_in(recipe, bytes)), false).into();
            return Prediction { seconds, limit: Limit::Host, network_bytes: 0.0 };
        }
        let (shape, traffic) = (recipe.shape(), Traffic::of(recipe, layout.hosts()));
        let chunk_bytes = self.most_piece_bytes(recipe) * recipe.footprint(layout).chunk;
        let rounds = bytes.div_ceil(channels * chunk_bytes).max(1) as f64;
        let chunks = rounds * *channels as f64;
        let lanes_led = recipe.lanes.div_ceil(domain.ranks) as f64;
        let whole = self.led_bytes(recipe, bytes, domain.ranks);

        let phase = |collective, bytes: f64| domain.plan(&Call::new(collective, bytes.ceil() as usize, DataType::U8));
        let (before, after) = match shape {
            _ if recipe.collective == Collective::AllToAll => {
                (Some(phase(Collective::AllToAll, whole / domain.ranks as f64)), None)
            }
            Shape { only_root_sends, split_output, only_root_receives, split_input, .. } => (
                (!split_output).then(|| {
                    phase(if only_root_sends { Collective::Scatter } else { Collective::ReduceScatter }, whole)
                }),
                (!split_input)
                    .then(|| phase(if only_root_receives { Collective::Gather } else { Collective::AllGather }, whole)),
            ),
        };
        let launch = f64::from(domain.costs.call);
        let (mut latency, mut host) = (traffic.hops * (network.hop + network.step), 0.0);
        for phase in [before, after].iter().flatten().filter(|_| domain.ranks > 1) {
            let empty = Plan { segment_bytes: 0, ..*phase };
            let fixed = f64::from(domain.predict(&empty, false));
            latency += fixed - launch;
            host += f64::from(domain.predict(phase, false)) - fixed;
        }
        host += traffic.reduced * whole * f64::from(domain.costs.staged_byte);

        let has_neighbours = matches!(recipe.algorithm, NetworkAlgorithm::Ring | NetworkAlgorithm::Tree);
        let byte = if has_neighbours || layout.hosts() == 2 { network.byte } else { network.scattered_byte };
        let (wire, posting) = (traffic.load * whole * byte, chunks * lanes_led * traffic.messages * network.message);
        // A hop includes its first message. A channel writes its data to the net buffer, and reads what comes there.
        let one_posting = (posting / chunks - traffic.hops * network.message).max(0.0);
        let reading =
            (reads_in_host(recipe, domain.ranks) * whole - chunks * FLIGHT_BYTES).max(0.0) * network.block_byte;
        let by_one_block = reading.max((2.0 + traffic.reduced) * whole * network.channel_byte);
        let shares = self.shares(recipe, bytes.div_ceil(*channels), domain.ranks).clamp(1, 1 + domain.helpers);
        let (copying, blocks) =
            (host.max(by_one_block / shares as f64), (channels * shares).min(channels + domain.helpers));
        if shares > 1 {
            latency += (traffic.hops + 2.0) * TICKET_SECONDS;
        }
        let one_chunk = latency + one_posting + (copying + wire) / chunks;
        // A NIC sends while the next message is posted, but a socket's bytes and its calls take the same thread.
        let sending = if network.socket_channels.is_some() { wire + posting } else { wire.max(posting) };
        let steady = if network.shares_links { host + sending } else { host.max(sending) };
        let steady = steady.max(reading / blocks as f64);
        // One chunk goes all the way on its own and the rest follow at the pace of the slowest stage, but a channel has
        // only one under way.
        let seconds = launch + (one_chunk + steady * (chunks - 1.0) / chunks).max(rounds * one_chunk);
        let limit = match () {
            () if host.max(wire) < seconds / 2.0 => Limit::Latency,
            () if host > wire => Limit::Host,
            () => Limit::Network,
        };
        // The root of a tree receives on the way up what it sends on the way down.
        let is_two_way = (recipe.collective, recipe.algorithm) == (Collective::AllReduce, NetworkAlgorithm::Tree);
        Prediction { seconds, limit, network_bytes: traffic.load * whole / if is_two_way { 2.0 } else { 1.0 } }
    }
}

/// What a rank's moves within its host read, as a multiple of the data in its lanes.
fn reads_in_host(recipe: &Recipe, ranks: usize) -> f64 {
    let (shape, ranks) = (recipe.shape(), ranks as f64);
    let collecting = match shape {
        Shape { split_output: true, .. } => 0.0,
        Shape { reduces: true, .. } => 2.0 * ranks - 1.0,
        _ => ranks,
    };
    match recipe.collective {
        Collective::AllToAll => 3.0,
        _ => collecting + if shape.split_input { 0.0 } else { ranks },
    }
}

/// A call that the single-host model prices as it would this recipe on segments of `bytes`.
fn stand_in(recipe: &Recipe, bytes: usize) -> Call {
    Call { root: recipe.root, ..Call::new(recipe.collective, bytes, DataType::U8) }
}
