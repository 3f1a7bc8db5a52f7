//! The checker proves every recipe, on hosts of any number and size.

use oxccl_plan::cluster::Cluster;
use oxccl_plan::program::{Recipe, Variant, check, tree_parent};
use oxccl_plan::{Call, Collective, DataType, HostLayout, NetworkAlgorithm, Op};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{COLLECTIVES, call, cluster, plan_with, uniform};

/// Types and operators whose partial results travel as they are, in any order, wider, and scaled.
const ARITHMETIC: [(DataType, Op); 4] =
    [(DataType::Bf16, Op::Sum), (DataType::I32, Op::Sum), (DataType::F8E4M3, Op::Avg), (DataType::F32, Op::ScaledSum)];

/// Each host has a variant of its own.
fn prove(recipe: &Recipe, layout: &HostLayout, salt: usize) {
    let variant = |rank| {
        let bits = salt + layout.host_of(rank);
        Variant { is_zero_copy: bits % 2 == 1, puts_input: bits / 2 % 2 == 1 }
    };
    let program_of = recipe.programs(layout);
    let proof = check(recipe, layout, |rank| program_of(rank, variant(rank)));
    assert_eq!(proof, Ok(()), "{recipe:?}, salt {salt}, on {layout:?}");
}

fn check_every_plan(cluster: &Cluster, count: usize, root: usize, arithmetic: &[(DataType, Op)]) {
    for collective in COLLECTIVES {
        let kinds = if collective.reduces() { arithmetic } else { &[(DataType::F32, Op::Sum)] };
        for (&(data_type, op), algorithm) in kinds.iter().flat_map(|kind| NetworkAlgorithm::ALL.map(|it| (kind, it))) {
            if let Some(plan) = plan_with(cluster, &Call { data_type, op, ..call(collective, count, root) }, algorithm)
            {
                prove(&plan.recipe, cluster.layout(), count + root);
                if collective == Collective::Broadcast {
                    prove(&plan.recipe.ahead(), cluster.layout(), count + root);
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn random_layouts(hosts in prop::collection::vec(0..7usize, 2..18), root in 0..18usize, bits in 0..20) {
        let layout = HostLayout::new(hosts.iter().chain([&7])).unwrap();
        check_every_plan(&cluster(layout), (1usize << bits) + root / 2, root % hosts.len(), &ARITHMETIC);
    }
}

#[test]
fn every_number_of_hosts_up_to_two_levels_of_the_tree() {
    for hosts in (2..=20).chain([31, 33, 48]) {
        check_every_plan(&uniform(hosts, 1), 1, hosts * 2 / 3, &ARITHMETIC[..3]);
    }
}

#[test]
fn three_levels_of_the_tree_and_hosts_of_64_ranks() {
    check_every_plan(&uniform(275, 1), 1, 273, &ARITHMETIC[..1]);
    check_every_plan(&cluster(HostLayout::new((0..67).map(|rank| rank / 64)).unwrap()), 1 << 20, 9, &ARITHMETIC[..1]);
}

#[test]
fn single_host_programs() {
    for (ranks, collective) in [1, 2, 3, 8].into_iter().flat_map(|ranks| COLLECTIVES.map(|it| (ranks, it))) {
        let layout = HostLayout::uniform(1, ranks).unwrap();
        let recipe = Recipe::of(&call(collective, 1, ranks - 1), &layout);
        (0..2).for_each(|salt| prove(&Recipe { lanes: ranks, ..recipe }, &layout, salt));
        if recipe.shape().has_one_result() {
            prove(&recipe, &layout, 0);
        }
    }
}

#[test]
fn a_sum_on_4096_hosts_takes_six_hops() {
    let (layout, call) = (HostLayout::uniform(4096, 2).unwrap(), call(Collective::AllReduce, 1, 0));
    let recipe = Recipe { algorithm: NetworkAlgorithm::HalvingDoubling, lanes: 2, ..Recipe::of(&call, &layout) };
    let phases = recipe.program(&layout, 5001, Variant::default()).phases;
    let puts = phases.iter().flat_map(|phase| &phase.puts);
    assert_eq!(phases.iter().filter(|phase| !phase.waits.is_empty()).count(), 6);
    assert_eq!((puts.clone().count(), puts.map(|put| put.pieces).sum::<u32>()), (6 * 15, 2 * 4095));
}

#[test]
fn the_tree_joins_sixteen_at_a_time() {
    assert_eq!(
        [0, 15, 16, 17, 272, 256].map(|host| tree_parent(300, host)),
        [None, Some(0), Some(0), Some(16), Some(256), Some(0)]
    );
}

#[test]
fn layouts_are_checked() {
    let layout = HostLayout::new(["b", "a", "b", "c", "a"]).unwrap();
    assert_eq!([layout.members(0), layout.members(1), layout.members(2)], [&[0, 2][..], &[1, 4], &[3]]);
    assert!(HostLayout::uniform(0, 8).unwrap_err().to_string().contains("at least one rank"));
    assert!(HostLayout::uniform(2, 73).unwrap_err().to_string().contains("73 ranks"));
    assert!(Cluster::new(layout, Vec::new()).unwrap_err().to_string().contains("a host of 1 ranks"));
}

#[test]
fn a_fabric_is_cut_between_hosts_into_racks_of_even_size() {
    let sizes = |hosts: usize, fabric_of: fn(usize) -> Option<usize>| {
        let racks = HostLayout::uniform(hosts, 4).unwrap().in_racks(fabric_of, usize::MAX);
        Vec::from_iter((0..racks.hosts()).map(|rack| racks.members(rack).len()))
    };
    assert_eq!(sizes(18, |_| Some(0)), [72]);
    assert_eq!(sizes(19, |_| Some(0)), [40, 36]);
    assert_eq!(sizes(144, |_| Some(0)), [72; 8]);
    assert_eq!(sizes(6, |host| (host > 1).then_some(host % 2)), [4, 4, 8, 8]);
}
