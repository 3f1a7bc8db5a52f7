//! The cost model counts what the programs move, and chooses by it.

use oxccl_plan::Collective::{self, AllGather, AllReduce, AllToAll, Broadcast};
use oxccl_plan::NetworkAlgorithm::{self, Direct, HalvingDoubling, OneShot, Ring, Tree};
use oxccl_plan::cluster::{Cluster, Limit, NetworkCosts, ProgramPlan};
use oxccl_plan::program::{Recipe, Variant};
use oxccl_plan::{AlgorithmFilter, Call, DataType, HostLayout, Selector};
use oxccl_topo::Machine;

use crate::{COLLECTIVES, call, cluster, plan_with, uniform};

/// What each rank's program sends to other hosts, and receives from them, as a multiple of a segment.
fn traffic(recipe: &Recipe, layout: &HostLayout) -> Vec<[f64; 2]> {
    let (mut traffic, chunk) = (vec![[0.0; 2]; layout.ranks()], recipe.footprint(layout).chunk as f64);
    for rank in 0..layout.ranks() {
        for put in recipe.program(layout, rank, Variant::default()).phases.iter().flat_map(|phase| &phase.puts) {
            traffic[rank][0] += f64::from(put.pieces) / chunk;
            traffic[put.peer as usize][1] += f64::from(put.pieces) / chunk;
        }
    }
    traffic
}

#[test]
fn the_model_counts_the_bytes_that_the_programs_move() {
    for (hosts, band) in [(8, 0.999..1.001), (16, 0.999..1.001), (7, 0.8..2.0), (11, 0.8..2.0), (24, 0.75..2.0)] {
        let cluster = uniform(hosts, 4);
        for (collective, algorithm) in COLLECTIVES[..8].iter().flat_map(|&c| NetworkAlgorithm::ALL.map(|a| (c, a))) {
            let call = call(collective, 1 << 20, 0);
            let Some(plan) = plan_with(&cluster, &call, algorithm) else { continue };
            let busiest = traffic(&plan.recipe, cluster.layout()).into_iter().flatten().fold(0.0, f64::max);
            let bytes = call.segment_bytes();
            let ratio = cluster.predict(&plan, bytes).network_bytes / (busiest * bytes as f64);
            assert!(band.contains(&ratio), "{hosts} hosts, {plan:?}: {ratio}");
        }
    }
}

#[test]
fn sums_of_f32_and_bf16_send_what_a_ring_sends() {
    for (hosts, data_type) in [(2, DataType::Bf16), (5, DataType::F32), (17, DataType::Bf16), (100, DataType::F32)] {
        let cluster = uniform(hosts, 2);
        let plan = chosen_plan(&cluster, &Call { data_type, ..call(AllReduce, 1 << 28, 0) }, "");
        let sent: f64 = traffic(&plan.recipe, cluster.layout()).iter().map(|[sent, _]| sent).sum();
        assert!((sent - 2.0 * (hosts - 1) as f64).abs() < 1e-6, "{hosts} hosts, {plan:?}: {sent}");
    }
}

fn chosen_plan(cluster: &Cluster, call: &Call, filter: &str) -> ProgramPlan {
    Selector::new(cluster.clone(), filter.parse().unwrap()).plan_group(&[*call], usize::MAX, 0).buckets[0].plan
}

/// For integers, which every algorithm serves.
fn chosen(hosts: usize, collective: Collective, count: usize, filter: &str) -> NetworkAlgorithm {
    let call = Call { data_type: DataType::I32, ..call(collective, count, 0) };
    chosen_plan(&uniform(hosts, 8), &call, filter).recipe.algorithm
}

#[test]
fn each_algorithm_wins_somewhere() {
    assert_eq!(chosen(4, AllReduce, 256, ""), OneShot);
    assert_eq!(chosen(8, AllGather, 256, ""), Direct);
    assert_eq!(chosen(1024, AllReduce, 1 << 20, ""), HalvingDoubling);
    assert_eq!(chosen(1024, Broadcast, 256, ""), Tree);
    assert_eq!(chosen_plan(&uniform(4, 2), &call(AllGather, 1 << 28, 0), "").recipe.algorithm, Ring);
}

#[test]
fn names_override_the_choice() {
    assert_eq!(chosen(4, AllReduce, 256, "Ring"), Ring);
    assert_eq!(chosen(4, AllReduce, 256, "^direct, Halving_Doubling,ring,NVLS,OneShot"), Tree);
    assert_eq!(chosen(4, AllReduce, 256, "ring;allreduce:tree"), Tree);
    assert_eq!(chosen(4, Broadcast, 256, "ring;allreduce:tree"), Ring);
    assert_eq!(chosen(4, AllGather, 256, "tree"), chosen(4, AllGather, 256, ""));
    assert_eq!(chosen(4, AllToAll, 256, "^direct"), Direct);
    assert_eq!(chosen(4, AllReduce, 256, "GIN"), chosen(4, AllReduce, 256, ""));
    assert_eq!(chosen_plan(&uniform(4, 8), &call(AllReduce, 256, 0), "ring").recipe.algorithm, OneShot);
    let error = |text: &str| text.parse::<AlgorithmFilter>().unwrap_err().to_string();
    assert!(error("rings").contains("\"rings\"; the algorithms are ring, tree, halving-doubling, direct"));
    assert!(error("everything:ring").contains("\"everything\" is not a collective"));
}

#[test]
fn a_host_with_few_ranks_has_few_nics_and_limits_the_call() {
    let predict = |hosts: &[usize]| {
        let cluster = cluster(HostLayout::new(hosts).unwrap());
        cluster.predict(&chosen_plan(&cluster, &call(AllReduce, 1 << 28, 0), ""), 1 << 30)
    };
    let (even, uneven) = (predict(&[0, 0, 0, 0, 1, 1, 1, 1]), predict(&[0, 0, 0, 0, 1]));
    assert_eq!((uneven.limit, uneven.network_bytes), (Limit::Network, 4.0 * even.network_bytes));
    assert!(uneven.seconds > 3.0 * even.seconds);
}

#[test]
fn gpus_share_their_nics() {
    let costs = |model| NetworkCosts::of(&Machine::model(model).unwrap()).unwrap().0;
    assert_eq!((costs("h100").byte, costs("h100").shares_links), (1.0 / 48e9, false));
    assert_eq!((costs("pcie").byte, costs("pcie").shares_links), (1.0 / 6e9, true));
}
