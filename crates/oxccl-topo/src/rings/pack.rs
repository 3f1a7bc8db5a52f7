//! Fits as many equal rings as it can into the edges, by negotiated congestion.
//!
//! For one size of ring, each edge has a whole number of slots. Rings are added one at a time as the cheapest tour at
//! the edges' prices, even if that overfills an edge. Overfull edges then grow dearer, and the rings on them are routed
//! again, until all fit. Sizes are tried from the largest, so that few rings are preferred.

use fastrand::Rng;

use super::Cut;
use super::graph::{Flow, Graph};
use super::tour::{Costs, steps};

/// The most rings, unless there are more vertices than this.
const MOST_RINGS: usize = 32;
/// Roughly in inner-loop steps: for the whole search, and for one size of ring.
const TOTAL_WORK: usize = 16_000_000;
const WORK_PER_SIZE: usize = 3_000_000;
/// How long a negotiation lasts, how many may fail before a size is given up, and how many rings each failure frees.
const MOVES_PER_RING: usize = 10;
const SETBACKS_PER_RING: usize = 6;
const RINGS_DROPPED: usize = 3;
/// More rings must gain this factor to be worth having.
const WORTHWHILE: f64 = 1.02;
const TOUR_TRIES: usize = 2;
const OVERFULL_FACTOR: f64 = 2.0;
const PRICE_RISE: f64 = 0.2;
const SLOTLESS_PRICE: f64 = 1e4;

pub(super) fn pack(graph: &Graph, bound: &Cut) -> Vec<Flow> {
    let total = |flows: &[Flow]| flows.iter().map(|flow| flow.bandwidth).sum::<f64>();
    let in_cut: Vec<_> = graph.edges.iter().filter(|edge| bound.hops.contains(&edge.hop)).collect();
    let (mut best, mut work) = (Vec::new(), 0);
    for size in sizes(graph, bound.bandwidth) {
        let most =
            in_cut.iter().map(|edge| slots(edge.capacity, size)).sum::<usize>().min(MOST_RINGS.max(graph.vertices));
        let to_beat = total(&best) * WORTHWHILE;
        if most as f64 * size <= to_beat {
            continue;
        }
        let mut packing = Packing::new(graph, size);
        let fitted = packing.fill(most);
        // Rings that still overfill an edge are an answer too, at a lower bandwidth.
        for rings in [fitted, packing.rings] {
            let flows = share_out(graph, rings);
            if total(&flows) > total(&best) * WORTHWHILE {
                best = flows;
            }
        }
        work += packing.work;
        if work > TOTAL_WORK {
            break;
        }
    }
    best
}

fn slots(capacity: f64, size: f64) -> usize {
    (capacity / size + 1e-9) as usize
}

/// The ring sizes that fill some edge exactly, largest first.
fn sizes(graph: &Graph, bound: f64) -> Vec<f64> {
    let mut capacities: Vec<_> = graph.edges.iter().map(|edge| edge.capacity).collect();
    capacities.sort_by(f64::total_cmp);
    capacities.dedup();
    let mut sizes: Vec<_> =
        capacities.iter().flat_map(|capacity| (1..=MOST_RINGS).map(move |parts| capacity / parts as f64)).collect();
    // No ring is wider than the best route out of its worst vertex.
    let mut widest = vec![0.0_f64; graph.vertices];
    for route in &graph.routes {
        let width = route.edges.iter().map(|&edge| graph.edges[edge].capacity).fold(f64::INFINITY, f64::min);
        widest[route.from] = widest[route.from].max(width);
    }
    let largest = widest.into_iter().fold(bound, f64::min);
    sizes.push(largest);
    sizes.retain(|&size| size <= largest);
    sizes.sort_by(|a, b| b.total_cmp(a));
    sizes.dedup_by(|smaller, larger| *smaller > *larger * (1.0 - 1e-9));
    sizes
}

/// Rings of one size, each as its routes.
struct Packing<'a> {
    graph: &'a Graph,
    rings: Vec<Vec<usize>>,
    slots: Vec<usize>,
    taken: Vec<usize>,
    /// Starts at the part of the edge that one ring takes, and rises whenever the edge is overfull.
    prices: Vec<f64>,
    rng: Rng,
    work: usize,
}

impl<'a> Packing<'a> {
    fn new(graph: &'a Graph, size: f64) -> Self {
        let slots: Vec<_> = graph.edges.iter().map(|edge| slots(edge.capacity, size)).collect();
        let price =
            |edge: usize| size / graph.edges[edge].capacity * if slots[edge] == 0 { SLOTLESS_PRICE } else { 1.0 };
        let prices = (0..slots.len()).map(|edge| price(edge).min(10.0 * SLOTLESS_PRICE)).collect();
        Self { graph, rings: Vec::new(), taken: vec![0; slots.len()], slots, prices, rng: Rng::with_seed(1), work: 0 }
    }

    /// Adds up to `most` rings, and returns the largest set that fitted.
    fn fill(&mut self, most: usize) -> Vec<Vec<usize>> {
        let mut fitted = Vec::new();
        let opening_prices = self.prices.clone();
        let mut setbacks = 0;
        while fitted.len() < most && self.work < WORK_PER_SIZE {
            self.add_ring();
            if self.negotiate() {
                if self.rings.len() > fitted.len() {
                    fitted.clone_from(&self.rings);
                }
            } else if setbacks < SETBACKS_PER_RING * fitted.len() {
                // A tight packing can be a dead end that moving one ring at a time never leaves.
                setbacks += 1;
                self.prices.clone_from(&opening_prices);
                for _ in 0..self.rings.len().min(RINGS_DROPPED) {
                    let ring = self.rng.usize(..self.rings.len());
                    self.remove_ring(ring);
                }
            } else {
                break;
            }
        }
        fitted
    }

    fn is_overfull(&self, edge: usize) -> bool {
        self.taken[edge] > self.slots[edge]
    }

    /// Routes crowded rings again, and says whether all came to fit.
    fn negotiate(&mut self) -> bool {
        for _ in 0..MOVES_PER_RING * self.rings.len() {
            let crowds = |&ring: &usize| self.graph.edges_of(&self.rings[ring]).any(|edge| self.is_overfull(edge));
            let crowded: Vec<_> = (0..self.rings.len()).filter(crowds).collect();
            let Some(ring) = self.rng.choice(crowded) else { return true };
            if self.work > WORK_PER_SIZE {
                break;
            }
            self.work += 2 * self.rings.len() * self.graph.vertices;
            for edge in self.graph.edges_of(&self.rings[ring]) {
                if self.is_overfull(edge) {
                    self.prices[edge] += PRICE_RISE;
                }
            }
            self.remove_ring(ring);
            self.add_ring();
        }
        false
    }

    fn remove_ring(&mut self, ring: usize) {
        self.graph.edges_of(&self.rings.swap_remove(ring)).for_each(|edge| self.taken[edge] -= 1);
    }

    fn add_ring(&mut self) {
        let price = |edge: usize| {
            let excess = (self.taken[edge] + 1).saturating_sub(self.slots[edge]);
            self.prices[edge] * (1.0 + OVERFULL_FACTOR * excess as f64)
        };
        let prices: Vec<_> = (0..self.prices.len()).map(price).collect();
        let vertices = self.graph.vertices;
        let mut costs = Costs { vertices, matrix: vec![f64::INFINITY; vertices * vertices] };
        let mut cheapest = vec![0; vertices * vertices];
        for (index, route) in self.graph.routes.iter().enumerate() {
            let cost = route.edges.iter().map(|&edge| prices[edge]).sum();
            let pair = route.from * vertices + route.to;
            if cost < costs.matrix[pair] {
                (costs.matrix[pair], cheapest[pair]) = (cost, index);
            }
            self.work += 1 + route.edges.len();
        }
        let tour = costs.cheap_tour(TOUR_TRIES, &mut self.rng, &mut self.work);
        let ring: Vec<_> = steps(&tour).map(|(from, to)| cheapest[from * vertices + to]).collect();
        self.graph.edges_of(&ring).for_each(|edge| self.taken[edge] += 1);
        self.rings.push(ring);
    }
}

/// Gives each ring an equal share of its most crowded edge, then whatever is left on its way. Equal rings become one.
fn share_out(graph: &Graph, mut rings: Vec<Vec<usize>>) -> Vec<Flow> {
    for ring in &mut rings {
        let lowest = (0..ring.len()).min_by_key(|&position| ring[position]).unwrap_or(0);
        ring.rotate_left(lowest);
    }
    rings.sort();
    let capacities: Vec<_> = graph.edges.iter().map(|edge| edge.capacity).collect();
    let uses = |rings: &[Vec<usize>]| {
        let mut uses = vec![0.0; capacities.len()];
        rings.iter().flat_map(|ring| graph.edges_of(ring)).for_each(|edge| uses[edge] += 1.0);
        uses
    };
    // The edge of a ring with the least room for each use, and that room.
    let tightest = |ring: &[usize], room: &[f64], uses: &[f64]| {
        let shares = graph.edges_of(ring).map(|edge| (edge, (room[edge] / uses[edge]).max(0.0)));
        shares.min_by(|a, b| a.1.total_cmp(&b.1)).expect("a ring crosses a link")
    };
    let (all_uses, mut room) = (uses(&rings), capacities.clone());
    let mut flows = Vec::new();
    for equal in rings.chunk_by(|a, b| a == b) {
        let (limit, share) = tightest(&equal[0], &capacities, &all_uses);
        let bandwidth = share * equal.len() as f64;
        graph.edges_of(&equal[0]).for_each(|edge| room[edge] -= bandwidth);
        flows.push(Flow { routes: equal[0].clone(), bandwidth, limit });
    }
    for flow in &mut flows {
        let (limit, extra) = tightest(&flow.routes, &room, &uses(std::slice::from_ref(&flow.routes)));
        graph.edges_of(&flow.routes).for_each(|edge| room[edge] -= extra);
        (flow.bandwidth, flow.limit) = (flow.bandwidth + extra, limit);
    }
    flows
}
