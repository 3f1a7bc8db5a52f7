//! The search for flows that load the links evenly.
//!
//! Each piece in turn is taken out and routed again, at prices that rise steeply with a link's load. Then every piece is
//! cut in two, and the search goes on. It is bounded by work, and uses only arithmetic that gives the same bits on every
//! processor, so all ranks find the same flows.

use super::flow::{Demand, Flow};
use super::timing::{BLOCK_BANDWIDTH, WIDE_BLOCK_BANDWIDTH};
use super::{Schedule, programs};
use crate::program::Recipe;
use crate::{Links, RankSet};

/// Pieces are cut until there are this many flows, or until each of many demands has a few.
const MOST_FLOWS: usize = 128;
const FEW_PIECES: usize = 2;
/// For each sweep over the pieces, how many times a load is squared to give its price.
const STEEPNESS: [u32; 10] = [2, 3, 3, 4, 4, 4, 5, 5, 5, 5];
/// What a hop costs over idle links, as a part of what it does over the widest when that is full.
const HOP_PRICE: f64 = 0.02;

/// The best schedule that was found for each number of pieces.
pub(super) fn schedules(recipe: Recipe, links: &Links, channels: usize) -> Vec<Schedule> {
    let demands = Demand::all_of(&recipe, links.ranks);
    let mut network = Network::new(recipe, links, channels);
    let (mut flows, mut found) = (vec![Flow::default(); demands.len()], Vec::new());
    let mut times = Vec::new();
    loop {
        let fullest;
        (fullest, flows) = network.balance(&demands, flows);
        times.push(fullest / flows.len() as f64);
        found.push(programs::schedule(recipe, links, &demands, &flows));
        let has_stalled = matches!(times[..], [.., earlier, _, _, last] if earlier == last);
        if has_stalled || 2 * flows.len() > MOST_FLOWS && flows.len() >= FEW_PIECES * demands.len() {
            return found;
        }
        flows.extend_from_within(..);
    }
}

/// What flows compete for: the edges, then each rank's blocks, and then those blocks' work on wide sums.
struct Network<'a> {
    recipe: Recipe,
    links: &'a Links,
    /// Seconds for each byte.
    weights: Vec<f64>,
    /// In pieces.
    loads: Vec<f64>,
    /// What one more piece adds to the sum of [`Self::cost`] over all.
    prices: Vec<f64>,
    /// The seconds of the fullest when the sweep began.
    scale: f64,
    steepness: u32,
    hop_price: f64,
}

impl<'a> Network<'a> {
    fn new(recipe: Recipe, links: &'a Links, channels: usize) -> Self {
        let blocks = [BLOCK_BANDWIDTH, WIDE_BLOCK_BANDWIDTH].map(|each| vec![each * channels as f64; links.ranks]);
        let weights: Vec<_> = links.capacities.iter().chain(blocks.iter().flatten()).map(|it| 1.0 / it).collect();
        let zeros = vec![0.0; weights.len()];
        Self { recipe, links, weights, loads: zeros.clone(), prices: zeros, scale: 0.0, steepness: 0, hop_price: 0.0 }
    }

    /// Flow `i` is for demand `i` modulo their number. Gives the seconds of the fullest link too.
    fn balance(&mut self, demands: &[Demand], mut flows: Vec<Flow>) -> (f64, Vec<Flow>) {
        self.loads.fill(0.0);
        flows.iter().for_each(|flow| self.add(flow, 1.0));
        let is_new = self.fullest() == 0.0;
        let mut best = (if is_new { f64::INFINITY } else { self.fullest() }, flows.clone());
        for (sweep, steepness) in STEEPNESS.into_iter().enumerate() {
            self.set_prices(steepness);
            for (flow, demand) in flows.iter_mut().zip(demands.iter().cycle()) {
                let before = self.total_cost();
                self.add(flow, -1.0);
                let next = self.route(demand);
                // Prices take no account of a link that one flow crosses twice, so the new one may be worse.
                if self.total_cost() <= before || is_new && sweep == 0 {
                    *flow = next;
                } else {
                    self.add(&next, -1.0);
                    self.add(flow, 1.0);
                }
            }
            if self.fullest() <= best.0 {
                best = (self.fullest(), flows.clone());
            }
        }
        best
    }

    fn fullest(&self) -> f64 {
        self.loads.iter().zip(&self.weights).map(|(load, weight)| load * weight).fold(0.0, f64::max)
    }

    fn set_prices(&mut self, steepness: u32) {
        let used = self.links.ways.iter().flatten().map(|&edge| self.weights[usize::from(edge)]);
        let widest = used.fold(self.weights[self.weights.len() - 1], f64::min);
        (self.scale, self.steepness) = (self.fullest().max(widest), steepness);
        self.hop_price = HOP_PRICE * f64::from(1 << steepness) * widest / self.scale;
        (0..self.loads.len()).for_each(|index| self.load(index, 0.0));
    }

    fn cost(&self, index: usize, load: f64) -> f64 {
        (0..self.steepness).fold(load * self.weights[index] / self.scale, |power, _| power * power)
    }

    /// Every hop loads the blocks of the rank that it leads to, which is how hops are counted here.
    fn total_cost(&self) -> f64 {
        let hops: f64 = self.loads[self.links.capacities.len()..][..self.links.ranks].iter().sum();
        (0..self.loads.len()).map(|index| self.cost(index, self.loads[index])).sum::<f64>() + hops * self.hop_price
    }

    fn load(&mut self, index: usize, pieces: f64) {
        self.loads[index] += pieces;
        self.prices[index] = self.cost(index, self.loads[index] + 1.0) - self.cost(index, self.loads[index]);
    }

    fn used_by(&self, [from, to]: [usize; 2]) -> impl Iterator<Item = usize> + use<'a> {
        self.links.way(from, to).chain([self.links.capacities.len() + to])
    }

    /// The blocks' work at both ends of a hop of a running sum, if that is wider than its elements.
    fn widened_by(&self, hop: [usize; 2]) -> impl Iterator<Item = usize> + use<> {
        let first = self.links.capacities.len() + self.links.ranks;
        hop.map(|rank| first + rank).into_iter().take(if self.recipe.growth > 1 { 2 } else { 0 })
    }

    fn add_hop(&mut self, hop: [usize; 2], pieces: f64) {
        self.used_by(hop).for_each(|index| self.load(index, pieces));
    }

    fn add_partials(&mut self, flow: &Flow, pieces: f64) {
        for hop in flow.partials() {
            self.add_hop(hop, pieces * f64::from(self.recipe.growth));
            self.widened_by(hop).for_each(|index| self.load(index, pieces));
        }
    }

    fn add(&mut self, flow: &Flow, pieces: f64) {
        flow.hops().for_each(|hop| self.add_hop(hop, pieces));
        self.add_partials(flow, pieces);
    }

    fn price(&self, hop: [usize; 2]) -> f64 {
        self.used_by(hop).map(|index| self.prices[index]).sum::<f64>() + self.hop_price
    }

    /// Finds a cheap flow, and adds it.
    fn route(&mut self, demand: &Demand) -> Flow {
        let mut flow = Flow::default();
        let terms = if demand.source.is_none() { self.terms(demand.receivers) } else { Vec::new() };
        let adders = if terms.is_empty() { Vec::new() } else { self.adders(&terms, demand.receivers) };
        flow.inputs = terms.iter().zip(&adders).map(|(&rank, &adder)| self.add_path(rank, adder)).collect();
        self.add_partials(&flow, 1.0);
        let origin = demand.source.unwrap_or_else(|| adders[adders.len() - 1]);
        flow.spread = match demand.receivers.iter().next().filter(|_| demand.receivers.len() == 1) {
            Some(receiver) => self.add_path(origin, receiver).windows(2).map(|hop| [hop[0], hop[1]]).collect(),
            None => self.add_tree(origin),
        };
        flow
    }

    /// For each rank, the price of the cheapest path from `from`, and the rank before it there.
    fn paths_from(&self, from: usize) -> Vec<(f64, usize)> {
        let ranks = self.links.ranks;
        let (mut best, mut open) = (vec![(f64::INFINITY, from); ranks], RankSet::all(ranks));
        best[from].0 = 0.0;
        while let Some(nearest) = open.iter().min_by(|&a, &b| best[a].0.total_cmp(&best[b].0)) {
            open = open.without(nearest);
            for next in open.iter() {
                let price = best[nearest].0 + self.price([nearest, next]);
                if price < best[next].0 {
                    best[next] = (price, nearest);
                }
            }
        }
        best
    }

    fn add_path(&mut self, from: usize, to: usize) -> Vec<usize> {
        if from == to {
            return vec![from];
        }
        let best = self.paths_from(from);
        let mut path: Vec<_> = std::iter::successors(Some(to), |&rank| (rank != from).then(|| best[rank].1)).collect();
        path.reverse();
        path.windows(2).for_each(|hop| self.add_hop([hop[0], hop[1]], 1.0));
        path
    }

    /// Grows a tree to all ranks by its cheapest hop. A deep tree takes longer to fill, so depth has a price too.
    fn add_tree(&mut self, origin: usize) -> Vec<[usize; 2]> {
        let ranks = self.links.ranks;
        let (mut reached, mut open, mut tree) = (vec![(origin, 0.0)], RankSet::all(ranks).without(origin), Vec::new());
        while !open.is_empty() {
            let hops = reached.iter().flat_map(|&(from, depth)| open.iter().map(move |to| ([from, to], depth)));
            let priced = hops.map(|(hop, depth)| (self.price(hop) + depth * self.hop_price, hop, depth));
            let (_, hop, depth) = priced.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a rank is left");
            self.add_hop(hop, 1.0);
            reached.push((hop[1], depth + 1.0));
            open = open.without(hop[1]);
            tree.push(hop);
        }
        tree
    }

    /// The ranks in the order in which their inputs are reduced. Where any order gives the same bits, it is a walk by the
    /// cheapest hops that ends at a receiver.
    fn terms(&self, receivers: RankSet) -> Vec<usize> {
        if self.recipe.is_ordered {
            return (0..self.links.ranks).collect();
        }
        let (mut walk, mut open) = (Vec::from_iter(receivers.iter().take(1)), RankSet::all(self.links.ranks));
        while let Some(&last) = walk.last().filter(|_| walk.len() < self.links.ranks) {
            open = open.without(last);
            walk.extend(open.iter().min_by(|&a, &b| self.price([a, last]).total_cmp(&self.price([b, last]))));
        }
        walk.reverse();
        walk
    }

    /// For each of the `terms`, the rank that adds it most cheaply, given that the sum must then reach `receivers`.
    fn adders(&self, terms: &[usize], receivers: RankSet) -> Vec<usize> {
        let ranks = self.links.ranks;
        let paths: Vec<_> = (0..ranks).map(|rank| self.paths_from(rank)).collect();
        let carry = |hop: [usize; 2]| match () {
            () if hop[0] == hop[1] => 0.0,
            // The kernels find a rank's scalar by its place among a move's sources.
            () if self.recipe.scales => f64::INFINITY,
            () => {
                let widening: f64 = self.widened_by(hop).map(|index| self.prices[index]).sum();
                f64::from(self.recipe.growth) * self.price(hop) + widening
            }
        };
        let carries: Vec<Vec<_>> = (0..ranks).map(|to| (0..ranks).map(|from| carry([from, to])).collect()).collect();
        // The price of having the sum so far at each rank. The first input alone is no sum.
        let mut prices: Vec<_> = (0..ranks).map(|adder| paths[terms[0]][adder].0 + paths[terms[1]][adder].0).collect();
        let mut earlier = vec![(0..ranks).collect::<Vec<_>>()];
        for paths in terms[2..].iter().map(|&rank| &paths[rank]) {
            let step = |adder: usize| {
                let (from, price) = cheapest((0..ranks).map(|from| prices[from] + carries[adder][from]));
                (from, price + paths[adder].0)
            };
            let (from, next): (Vec<_>, Vec<_>) = (0..ranks).map(step).unzip();
            earlier.push(from);
            prices = next;
        }
        // A tree enters every rank but its origin, and must pay at least for the dearest of them.
        let entries: Vec<_> = (0..ranks)
            .map(|to| cheapest((0..ranks).filter(|&from| from != to).map(|from| self.price([from, to]))).1)
            .collect();
        let spreading = |origin: usize| {
            let others = receivers.without(origin).iter();
            let detour = others.clone().map(|to| paths[origin][to].0 - entries[to]).fold(0.0, f64::max);
            others.map(|to| entries[to]).sum::<f64>() + detour
        };
        let (last, _) = cheapest((0..ranks).map(|adder| prices[adder] + spreading(adder)));
        let mut adders = vec![last];
        earlier.iter().rev().for_each(|from| adders.push(from[adders[adders.len() - 1]]));
        adders.reverse();
        adders
    }
}

fn cheapest(prices: impl Iterator<Item = f64>) -> (usize, f64) {
    prices.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are several ranks")
}
