//! The plan of a group for the hand-written kernels of a single host, which are faster there than the executor.
//!
//! The group becomes a list of parts. Each is a collective on some of the channels, and a channel runs its parts in order.

use std::collections::HashMap;

use crate::gpus::on_blocks;
use crate::{Call, Costs, Domain, Op, Plan, Protocol, Selector};

/// The most calls that one part joins.
pub const MOST_JOINED_CALLS: usize = 256;
/// Joined calls start on a unit of the packets.
const UNIT_BYTES: usize = 8;
/// A channel moves about this much in the time that it takes to start and to end a part.
const PART_BYTES: usize = 64 << 10;

/// One call, or small ones of one kind that are laid end to end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// The call, or one as long as all of them.
    pub call: Call,
    /// Its plan, for the channels from `first_channel` on. Joined calls go in LL.
    pub plan: Plan,
    /// See `plan`.
    pub first_channel: usize,
    /// Each call's number in the group, and where its segment starts in the part's.
    pub calls: Vec<(usize, usize)>,
}

impl Selector {
    /// The parts of collectives that do not depend on one another, on at most `channels`. `None` where programs are
    /// better: across hosts, without packets, and for more kinds of small calls than channels, which programs can join.
    pub fn plan_parts(&self, calls: &[Call], channels: usize) -> Option<Vec<Part>> {
        let whole = self.single_host().filter(|domain| domain.ranks > 1 && domain.costs.ll.is_some())?;
        let domain = Domain { channels: channels.min(whole.channels), ..*whole };
        let (mut parts, mut open) = (Vec::<Part>::new(), HashMap::new());
        for (number, &call) in calls.iter().enumerate() {
            let call = Call { max_blocks: 0, ..call };
            if uses_ll(&domain, 1, &call).is_some() {
                // A part has one scalar for each rank.
                let kind = (Call { count: 0, ..call }.fingerprint(), (call.op == Op::ScaledSum).then_some(number));
                let index = open.entry(kind).or_insert(parts.len());
                if parts.get_mut(*index).is_some_and(|part| part.join(&domain, number, &call)) {
                    continue;
                }
                *index = parts.len();
            }
            parts.push(Part { call, plan: domain.plan(&call), first_channel: 0, calls: vec![(number, 0)] });
        }
        if parts.is_empty() || open.len() > domain.channels {
            return None;
        }
        let (count, whole_rounds) = (parts.len(), parts.len() - parts.len() % domain.channels);
        let ways = [1, 2, 4, 8, count].map(|fineness| (fineness, count)).into_iter().chain([(1, whole_rounds)]);
        ways.map(|(fineness, split)| deal(&domain, parts.clone(), fineness, split))
            .min_by_key(|(_, load)| *load)
            .map(|(parts, _)| parts)
    }

    pub(crate) fn predict_parts(&self, parts: &[Part]) -> f64 {
        let whole = self.cluster().kinds()[0].domain;
        let mut seconds = vec![whole.costs.call; whole.channels];
        for Part { call, plan, first_channel, .. } in parts {
            // The model's rates are those of all the channels that a call would take alone.
            let moving = whole.predict(plan, false) - whole.costs.call;
            let alone = whole.plan(call).channels.max(plan.channels);
            let own = moving * alone as f32 / plan.channels as f32;
            seconds[*first_channel..][..plan.channels].iter_mut().for_each(|sum| *sum += own);
        }
        seconds.into_iter().fold(0.0, f32::max).into()
    }
}

impl Part {
    /// Appends a call of the same kind, if there is room.
    fn join(&mut self, domain: &Domain, number: usize, call: &Call) -> bool {
        let start = self.call.segment_bytes().next_multiple_of(UNIT_BYTES);
        let longer = Call { count: start / call.data_type.size() + call.count, ..*call };
        let Some(plan) = uses_ll(domain, domain.channels, &longer).filter(|_| self.calls.len() < MOST_JOINED_CALLS)
        else {
            return false;
        };
        self.calls.push((number, start));
        (self.call, self.plan) = (longer, plan);
        true
    }
}

/// The best plan in LL on so many channels, if the call fits.
fn uses_ll(domain: &Domain, channels: usize, call: &Call) -> Option<Plan> {
    let plan = Domain { channels, costs: Costs { signal: f32::MAX / 4.0, ..domain.costs }, ..*domain }.plan(call);
    (plan.protocol == Protocol::Ll).then_some(plan)
}

/// Gives each part `fineness` times its fair share of the channels, where they have least to do so far. The parts
/// from `split` on share the channels among themselves, as do those before. The second result is the busiest channel's
/// load.
fn deal(domain: &Domain, mut parts: Vec<Part>, fineness: usize, split: usize) -> (Vec<Part>, usize) {
    let total_of = |parts: &[Part]| parts.iter().map(|it| it.call.larger_buffer_bytes(domain.ranks) + PART_BYTES).sum();
    let totals: [usize; 2] = [&parts[..split], &parts[split..]].map(total_of);
    let mut loads = vec![0; domain.channels];
    for (index, part) in parts.iter_mut().enumerate() {
        let (weight, total) = (part.call.larger_buffer_bytes(domain.ranks), totals[usize::from(index >= split)]);
        let channels = ((weight + PART_BYTES) * fineness * domain.channels / total).clamp(1, domain.channels);
        part.plan = match part.calls.len() {
            1 => on_blocks(domain, channels).plan(&part.call),
            _ => uses_ll(domain, channels, &part.call).unwrap_or(part.plan),
        };
        let busiest = loads.windows(part.plan.channels).map(|loads| loads.iter().copied().max().unwrap_or(0));
        let (start, first) = busiest.zip(0..).min().expect("a part has no more channels than there are");
        part.first_channel = first;
        loads[first..][..part.plan.channels].fill(start + weight / part.plan.channels + PART_BYTES);
    }
    (parts, loads.into_iter().max().unwrap_or(0))
}
