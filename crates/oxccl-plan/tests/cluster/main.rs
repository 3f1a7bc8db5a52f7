//! Programs, their checker, their cost model and the selector.

mod broken;
mod costs;
mod gin;
mod groups;
mod layouts;
mod schedules;

use oxccl_plan::cluster::{Cluster, HostCosts, NetworkCosts, ProgramPlan};
use oxccl_plan::program::Recipe;
use oxccl_plan::{Call, Collective, Costs, DataType, Domain, HostLayout, NetworkAlgorithm};

const COLLECTIVES: [Collective; 9] = {
    use Collective::*;
    [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, Gather, Scatter, Barrier]
};

fn call(collective: Collective, count: usize, root: usize) -> Call {
    Call { root: if collective.is_rooted() { root } else { 0 }, ..Call::new(collective, count, DataType::F32) }
}

/// Ranks with 300 GB/s to one another.
fn domain(ranks: usize) -> Domain {
    let costs = Costs {
        call: 1e-6,
        signal: 2e-6,
        staged_byte: 1.0 / 300e9,
        zero_copy_byte: 1.0 / 300e9,
        reduced_byte: 0.0,
        channel_bytes: 1 << 14,
        zero_copy_bytes: 0,
        ll: None,
    };
    Domain { ranks, channels: 32, helpers: 0, staging_bytes: 1 << 20, costs }
}

/// Every rank has a NIC of 50 GB/s.
fn cluster(layout: HostLayout) -> Cluster {
    let network = NetworkCosts::new([2e-6, 2e-11], true, false);
    let kinds = layout.host_sizes().iter().map(|&ranks| HostCosts { domain: domain(ranks), network }).collect();
    Cluster::new(layout, kinds).unwrap()
}

fn uniform(hosts: usize, ranks_per_host: usize) -> Cluster {
    cluster(HostLayout::uniform(hosts, ranks_per_host).unwrap())
}

fn plan_with(cluster: &Cluster, call: &Call, algorithm: NetworkAlgorithm) -> Option<ProgramPlan> {
    cluster.plan_with(Recipe::of(call, cluster.layout()), call.segment_bytes(), algorithm)
}
