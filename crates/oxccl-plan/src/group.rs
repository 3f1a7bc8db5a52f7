//! The plan of a group: its collectives are joined into buckets, and the buckets are dealt out to the channels.
//!
//! No result depends on an element's offset, so small calls with the same recipe can be laid end to end and run as one,
//! whatever their types and operators. They then share every exchange and every message.

use std::collections::HashMap;
use std::ops::Range;

use crate::cluster::ProgramPlan;
use crate::net::{AHEAD_CHANNELS, ALIGNMENT, NetLayout};
use crate::program::{Footprint, Recipe};
use crate::{Call, Collective, Domain, Fingerprint, HostLayout, Lead, Part, Protocol, ScheduledPlan, Selector};

/// From this size of its larger buffer on, a call is a bucket of its own, which can go zero-copy.
const JOINED_BYTES: usize = 256 << 10;
/// Where buckets must share channels, one is not cut into parts smaller than this.
const LEAST_TASK_BYTES: usize = 64 << 10;
/// Between hosts, packets are for tasks with no more than this in one exchange: a unit or two for each thread.
const MOST_LL_BYTES: usize = 4 << 10;

/// One or more calls that run as one.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    /// Its program, and the channels that it would take alone.
    pub plan: ProgramPlan,
    /// Each call's number in the group, and where its segment starts in the bucket's.
    pub calls: Vec<(usize, usize)>,
    /// The length of the bucket's segment.
    pub bytes: usize,
    /// Whether a host's ranks use one another's buffers if their headers show that all can.
    pub may_share: bool,
    /// What it runs in place of its recipe's own programs. It then has one call.
    pub scheduled: Option<ScheduledPlan>,
}

impl Bucket {
    /// What its programs use.
    pub fn footprint(&self, layout: &HostLayout) -> Footprint {
        self.scheduled.as_ref().map_or_else(|| self.plan.recipe.footprint(layout), |plan| plan.schedule.footprint)
    }
}

/// One channel's share of a bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// Who runs it.
    pub channel: usize,
    /// The bucket's number.
    pub bucket: usize,
    /// Its bytes of every segment.
    pub range: Range<usize>,
    /// The size of a piece when data is staged, and when it goes zero-copy.
    pub piece_bytes: [usize; 2],
    /// How staged data moves on this host. In LL, the task is one chunk.
    pub protocol: Protocol,
    /// Set if its chunks may run ahead.
    pub lead: Option<Lead>,
}

/// What one launch does for a group's collectives. Only the protocols and the helpers may differ between hosts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupPlan {
    /// The buckets, in the order of their first calls.
    pub buckets: Vec<Bucket>,
    /// By channel, each of which runs its own in order.
    pub tasks: Vec<Task>,
    /// How many more blocks take shares of their moves.
    pub helpers: usize,
}

/// How collectives run together.
#[derive(Clone, Debug, PartialEq)]
pub enum GroupPath {
    /// By the hand-written code.
    Parts(Vec<Part>),
    /// By the executor.
    Programs(GroupPlan),
}

impl GroupPlan {
    /// How many channels have tasks.
    pub fn channels(&self) -> usize {
        self.tasks.last().map_or(0, |task| task.channel + 1)
    }

    /// Whether any chunk may run ahead. The group is then one broadcast.
    pub fn may_run_ahead(&self) -> bool {
        self.tasks.iter().any(|task| task.lead.is_some())
    }
}

impl Selector {
    /// Whether a call is small enough to be joined with others.
    #[inline]
    pub fn joins(&self, call: &Call) -> bool {
        call.larger_buffer_bytes(self.cluster().layout().ranks()) < JOINED_BYTES
    }

    /// What ranks compare for collectives that run together on at most `channels`.
    pub fn fingerprint(&self, mut calls: impl ExactSizeIterator<Item = Call>, channels: usize) -> Fingerprint {
        match calls.len() {
            0 | 1 => calls.next().map(|call| call.fingerprint()).unwrap_or_default(),
            _ => Fingerprint::of_group(calls, channels.min(self.cluster().channels())),
        }
    }

    /// The path on `rank`'s host of collectives that do not depend on one another, on at most `channels`.
    pub fn select_group(&self, calls: &[Call], channels: usize, rank: usize) -> GroupPath {
        let has_schedule = calls.iter().any(|call| self.scheduled(call).is_some());
        let parts = (!has_schedule).then(|| self.plan_parts(calls, channels)).flatten().map(GroupPath::Parts);
        parts.unwrap_or_else(|| GroupPath::Programs(self.plan_group(calls, channels, rank)))
    }

    /// The same calls as programs, which is their only path where there are no packets.
    pub fn plan_group(&self, calls: &[Call], channels: usize, rank: usize) -> GroupPlan {
        let (cluster, channels) = (self.cluster(), channels.min(self.cluster().channels()));
        let mut buckets = self.join(calls);
        for bucket in &mut buckets {
            bucket.plan = match (&bucket.scheduled, self.single_host()) {
                (Some(plan), _) => ProgramPlan { recipe: plan.schedule.recipe, channels: plan.channels },
                (None, Some(_)) => {
                    cluster.plan_within_host(bucket.plan.recipe, bucket.bytes, channels, bucket.may_share)
                }
                (None, None) => self.across_hosts(bucket.plan.recipe, bucket.bytes),
            };
            bucket.plan.channels = bucket.plan.channels.min(channels);
            bucket.may_share &= bucket.bytes > 0;
        }
        let domain = &cluster.kind_of(rank).domain;
        let task = |(channel, bucket, range): (usize, usize, Range<usize>)| {
            let (plan, bytes) = (&buckets[bucket].plan, range.len());
            let pieces = buckets[bucket].footprint(cluster.layout()).chunk;
            if let Some(scheduled) = &buckets[bucket].scheduled {
                let piece_bytes = [piece_bytes(pieces, bytes, scheduled.piece_bytes); 2];
                return Task { channel, bucket, range, piece_bytes, protocol: Protocol::Staged, lead: None };
            }
            let staged = piece_bytes(pieces, bytes, cluster.most_piece_bytes(&plan.recipe));
            // Other hosts may stage, and all must cut alike.
            let shared = self.single_host().map_or(staged, |_| piece_bytes(pieces, bytes, 1 << 24));
            let is_small =
                !buckets[bucket].may_share && self.protocol_of(domain, plan, buckets[bucket].bytes) == Protocol::Ll;
            let protocol =
                if is_small && self.fits_ll(domain, &plan.recipe, bytes) { Protocol::Ll } else { Protocol::Staged };
            // A rank that leaves confirms its last call only if that is a lone broadcast.
            let lead = self.lead_of(plan, staged).filter(|_| calls.len() == 1);
            Task { channel, bucket, range, piece_bytes: [staged, shared], protocol, lead }
        };
        let tasks: Vec<_> = self.deal(&buckets, channels).into_iter().map(task).collect();
        let wanted = |task: &Task| {
            cluster.shares(&buckets[task.bucket].plan.recipe, task.range.len(), domain.ranks).saturating_sub(1)
        };
        let by_channel = tasks.chunk_by(|a, b| a.channel == b.channel).filter(|_| domain.helpers > 0);
        let helpers = by_channel.filter_map(|tasks| tasks.iter().map(wanted).max()).sum::<usize>().min(domain.helpers);
        GroupPlan { buckets, tasks, helpers }
    }

    /// The model's seconds for a group: those of its busiest channel, with one launch for all.
    pub fn predict_group(&self, path: &GroupPath) -> f64 {
        let plan = match path {
            GroupPath::Parts(parts) => return self.predict_parts(parts),
            GroupPath::Programs(plan) => plan,
        };
        let launch = f64::from(self.cluster().kinds()[0].domain.costs.call);
        let seconds = |task: &Task| {
            let bucket = &plan.buckets[task.bucket];
            match &bucket.scheduled {
                Some(plan) => (plan.seconds - launch) * (task.range.len() * plan.channels) as f64 / bucket.bytes as f64,
                None => self.cluster().predict(&bucket.plan, task.range.len() * bucket.plan.channels).seconds - launch,
            }
        };
        let by_channel = plan.tasks.chunk_by(|a, b| a.channel == b.channel);
        by_channel.map(|tasks| launch + tasks.iter().map(seconds).sum::<f64>()).fold(0.0, f64::max)
    }

    /// It pays only if several chunks fit in a backlog area.
    fn lead_of(&self, ProgramPlan { recipe, channels }: &ProgramPlan, piece_bytes: usize) -> Option<Lead> {
        let bytes = (recipe.footprint(self.cluster().layout()).net * piece_bytes).next_multiple_of(128);
        let fits = *channels <= AHEAD_CHANNELS && (1..=NetLayout::AHEAD_BYTES / 4).contains(&bytes);
        (recipe.collective == Collective::Broadcast && fits).then_some(Lead { root: recipe.root, bytes })
    }

    fn join(&self, calls: &[Call]) -> Vec<Bucket> {
        let (mut buckets, mut open) = (Vec::<Bucket>::new(), HashMap::new());
        for (number, call) in calls.iter().enumerate() {
            let (recipe, is_small) = (Recipe::of(call, self.cluster().layout()), self.joins(call));
            let scheduled = self.scheduled(call);
            // A bucket has one scalar for each rank.
            let index = match is_small && !recipe.scales && scheduled.is_none() {
                true => *open.entry(Recipe { is_ordered: false, ..recipe }).or_insert(buckets.len()),
                false => buckets.len(),
            };
            if index == buckets.len() {
                let plan = ProgramPlan { recipe, channels: 1 };
                buckets.push(Bucket {
                    plan,
                    calls: Vec::new(),
                    bytes: 0,
                    may_share: !is_small && scheduled.is_none(),
                    scheduled,
                });
            }
            let bucket = &mut buckets[index];
            let start = bucket.bytes.next_multiple_of(ALIGNMENT);
            bucket.calls.push((number, start));
            bucket.bytes = start + call.segment_bytes();
            bucket.plan.recipe.is_ordered |= recipe.is_ordered;
        }
        buckets
    }

    /// Lays the buckets end to end by their cost, and cuts that line evenly into channel, bucket and bytes.
    fn deal(&self, buckets: &[Bucket], channels: usize) -> Vec<(usize, usize, Range<usize>)> {
        let have_their_own = buckets.iter().map(|bucket| bucket.plan.channels).sum::<usize>() <= channels;
        let cost = |bucket: &Bucket| {
            let passes = bucket.footprint(self.cluster().layout());
            let weight = (passes.staging + passes.net).max(passes.chunk) as f64 / passes.chunk as f64;
            bucket.bytes as f64 * weight + LEAST_TASK_BYTES as f64 / 4.0
        };
        let per_channel = buckets.iter().map(cost).sum::<f64>() / channels as f64;
        let (mut parts, mut line) = (Vec::<(usize, usize, Range<usize>)>::new(), 0.0);
        for (number, bucket) in buckets.iter().enumerate() {
            let even = bucket.bytes.div_ceil(bucket.plan.channels).next_multiple_of(128).max(128);
            let quantum =
                if have_their_own { even } else { even.min(LEAST_TASK_BYTES.max(even / 64).next_multiple_of(128)) };
            let quanta = bucket.bytes.div_ceil(quantum).max(1);
            for index in 0..quanta {
                let range = index * quantum..bucket.bytes.min((index + 1) * quantum);
                let middle = line + cost(bucket) * (index as f64 + 0.5) / quanta as f64;
                let next = parts.last().map_or(0, |last| last.0 + 1);
                // No channel is left out, so the first has a task.
                let channel =
                    if have_their_own { next } else { ((middle / per_channel) as usize).min(next).min(channels - 1) };
                match parts.last_mut().filter(|last| (last.0, last.1) == (channel, number)) {
                    Some(last) => last.2.end = range.end,
                    None => parts.push((channel, number, range)),
                }
            }
            line += cost(bucket);
        }
        parts
    }

    /// Whether a task is one chunk, whose exchanges all fit in a channel's LL slots.
    fn fits_ll(&self, domain: &Domain, recipe: &Recipe, bytes: usize) -> bool {
        let (layout, most) = (self.cluster().layout(), self.cluster().most_piece_bytes(recipe));
        let (footprint, room) =
            (recipe.footprint(layout), domain.costs.ll.map_or(0, |it| it.slot_bytes * domain.ranks));
        let exchanges =
            if layout.hosts() == 1 && (recipe.lanes == 1 || !recipe.shape().has_one_result()) { 1 } else { 2 };
        bytes <= most * footprint.chunk
            && exchanges * footprint.staging * piece_bytes(footprint.chunk, bytes, most) <= room
    }

    /// How a bucket of `bytes` is best staged on a host with this domain.
    pub(crate) fn protocol_of(&self, domain: &Domain, plan: &ProgramPlan, bytes: usize) -> Protocol {
        let ProgramPlan { recipe, channels } = plan;
        if self.single_host().is_some() {
            let call = Call { root: recipe.root, ..Call::new(recipe.collective, bytes, crate::DataType::U8) };
            return domain.plan(&call).protocol;
        }
        let footprint = recipe.footprint(self.cluster().layout());
        let is_small = bytes.div_ceil(channels * footprint.chunk) * footprint.staging <= MOST_LL_BYTES;
        if is_small && domain.ranks > 1 && domain.costs.ll.is_some() { Protocol::Ll } else { Protocol::Staged }
    }
}

/// Cuts `bytes` into as few equal chunks as may be, each of so many `pieces` of at most `most` bytes.
fn piece_bytes(pieces: usize, bytes: usize, most: usize) -> usize {
    let piece = bytes.div_ceil(bytes.div_ceil(most * pieces).max(1) * pieces);
    piece.next_multiple_of(if piece >= 1024 { 128 } else { ALIGNMENT }).min(most)
}

impl Call {
    /// The size of the larger of a rank's two buffers, which is what the call costs the channels together.
    #[inline]
    pub(crate) fn larger_buffer_bytes(&self, ranks: usize) -> usize {
        self.segment_bytes() * if crate::Shape::of(self.collective).has_one_result() { 1 } else { ranks }
    }
}
