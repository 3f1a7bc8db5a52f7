//! Sets the predicted bandwidth of large calls beside what the rings carry, for every built-in model and the given files.
//!
//! It also bounds what any schedule could reach. Give each link a price for a byte, so that the links together earn one
//! in a second when all are full. A call then takes at least as many seconds as its cheapest routes cost. That holds for
//! any prices, and the search for good ones only makes the bound tighter.

use oxccl_explorer::{Question, Report};
use oxccl_plan::Placement;
use oxccl_topo::Machine;

const ROUNDS: usize = 4000;

/// The price of the cheapest way from each rank to each other, and the rank that comes next on it.
type Ways = Vec<Vec<(f64, usize)>>;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let models = Machine::models().iter().map(|model| (model.name.to_owned(), Machine::model(model.name)));
    let files = std::env::args()
        .skip(1)
        .map(|file| (file.rsplit('/').next().unwrap_or_default().to_owned(), Machine::from_file(file)));
    println!(
        "GB/s of the rings, and as a percentage of that: allreduce, allgather, reduce-scatter, alltoall, broadcast,"
    );
    println!("reduce, gather and scatter; then the bounds on reduce-scatter in rank order, and on alltoall");
    for (name, machine) in models.chain(files) {
        let Ok(machine) = machine.inspect_err(|error| eprintln!("{error}")) else { continue };
        let report = Report::new(machine, &Question::about(&name))?;
        let Some(rings) = report.host_rings.map(|rings| rings.bandwidth) else { continue };
        let largest = report.collectives.iter().filter_map(|plans| Some(plans.sizes.last()?.bus_bandwidth));
        let bounds = [reduce_scatter, all_to_all].map(|routes| bound(&report.machine, routes));
        let shares: String = largest.chain(bounds).map(|it| format!("{:7.1}", 100.0 * it / rings)).collect();
        println!("{name:28} {:5.0} {shares}", rings / 1e9);
    }
    Ok(())
}

/// A bus bandwidth that no schedule exceeds, if `routes` gives the cheapest transfers of a call with segments of a byte.
fn bound(machine: &Machine, routes: fn(&Ways) -> Vec<[usize; 2]>) -> f64 {
    let (placement, ranks) = (Placement::new(machine, machine.gpu_ids(), None), machine.gpus().len());
    let edges_of = |from, to| Vec::from_iter(placement.path(from, to).hops.iter().map(|hop| hop.edge()));
    let edges = Vec::from_iter((0..ranks).map(|from| Vec::from_iter((0..ranks).map(|to| edges_of(from, to)))));
    let capacities = Vec::from_iter(machine.links().iter().flat_map(|link| [link.bandwidth; 2]));
    let (mut earnings, mut seconds) = (vec![1.0 / capacities.len() as f64; capacities.len()], 0f64);
    for round in 0..ROUNDS {
        let price = |edges: &[usize]| edges.iter().map(|&edge| earnings[edge] / capacities[edge]).sum();
        let mut ways: Ways = edges.iter().map(|row| row.iter().map(|it| price(it)).zip(0..).collect()).collect();
        for (via, from, to) in (0..ranks.pow(3)).map(|at| (at / ranks / ranks, at / ranks % ranks, at % ranks)) {
            if ways[from][via].0 + ways[via][to].0 < ways[from][to].0 {
                ways[from][to] = (ways[from][via].0 + ways[via][to].0, ways[from][via].1);
            }
        }
        let (transfers, mut busy) = (routes(&ways), vec![0.0; capacities.len()]);
        seconds = seconds.max(transfers.iter().map(|&[from, to]| ways[from][to].0).sum());
        for [mut from, to] in transfers {
            while from != to {
                let next = ways[from][to].1;
                edges[from][next].iter().for_each(|&edge| busy[edge] += 1.0 / capacities[edge]);
                from = next;
            }
        }
        // The busier a link, the dearer it becomes, by ever smaller steps.
        let step = 0.5 / (1.0 + round as f64 / 50.0) / seconds;
        earnings.iter_mut().zip(busy).for_each(|(earning, busy)| *earning *= (step * busy).min(1.0).exp());
        let total: f64 = earnings.iter().sum();
        earnings.iter_mut().for_each(|earning| *earning /= total);
    }
    (ranks - 1) as f64 / seconds
}

fn all_to_all(ways: &Ways) -> Vec<[usize; 2]> {
    (0..ways.len()).flat_map(|from| (0..ways.len()).map(move |to| [from, to])).collect()
}

/// Each addition happens on some rank, which needs the next input and the sum so far.
fn reduce_scatter(ways: &Ways) -> Vec<[usize; 2]> {
    let ranks = 0..ways.len();
    let cheapest = |prices: &[f64], to: usize| {
        let offers = ranks.clone().map(|from| (prices[from] + ways[from][to].0, from));
        offers.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
    };
    // For each number of inputs, the price of their sum on each rank.
    let mut prices = vec![Vec::from_iter(ways[0].iter().map(|way| way.0))];
    for input in &ways[1..] {
        prices.push(ranks.clone().map(|adder| cheapest(&prices[prices.len() - 1], adder).0 + input[adder].0).collect());
    }
    let mut transfers = Vec::new();
    for mut holder in ranks.clone() {
        for input in ranks.clone().rev() {
            let adder = cheapest(&prices[input], holder).1;
            transfers.extend([[input, adder], [adder, holder]]);
            holder = adder;
        }
    }
    transfers
}
