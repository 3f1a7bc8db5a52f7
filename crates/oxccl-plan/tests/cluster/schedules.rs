//! Schedules on whole and broken machines are proved, and the same for everyone who searches.

use oxccl_plan::cluster::Cluster;
use oxccl_plan::{AlgorithmFilter, Call, Collective, DataType, LlSizes, LocalGpus, Op, Path, Placement, Selector};
use oxccl_topo::{GpuId, Machine, PeerLevel};

use crate::{COLLECTIVES, call};

fn selector(machine: &Machine, gpus: &[usize], level: Option<PeerLevel>, in_switch: &[Collective]) -> Selector {
    let placement = Placement::new(machine, gpus.iter().map(|&gpu| GpuId(gpu)).collect(), level);
    let links = placement.links(in_switch.into());
    let ll = LlSizes { slot_bytes: 8 << 10, round_bytes: 1024, cached_bytes: 4 << 20 };
    let local = LocalGpus { placement, channels: 32, helpers: 0, memory_bandwidth: 2e12, ll, staging_bytes: 256 << 10 };
    Selector::new(Cluster::of_host(local.domain()), AlgorithmFilter::default()).with_links(links)
}

#[test]
fn every_kind_of_call_is_proved_on_ranks_in_any_order() {
    let machines = [
        ("mi250x", &[6, 1, 4, 0, 3][..], None),
        ("pcie", &[0, 1, 2, 3, 5], None),
        ("pcie", &[4, 0, 1], Some(PeerLevel::Loc)),
    ];
    for (model, gpus, level) in machines {
        let machine = Machine::model(model).unwrap();
        let [one, other] = [(); 2].map(|()| selector(&machine, gpus, level, &[]));
        let sums = [
            (DataType::Bf16, Op::Sum),
            (DataType::F8E5M2, Op::Avg),
            (DataType::F16, Op::ScaledSum),
            (DataType::F32, Op::Max),
        ];
        let plain = COLLECTIVES[..8].iter().map(|&collective| call(collective, 1 << 24, gpus.len() - 1));
        let reductions = plain.clone().filter(|call| call.collective.reduces());
        for call in plain.chain(reductions.flat_map(|call| sums.map(|(data_type, op)| Call { data_type, op, ..call })))
        {
            let plan = one.best_schedule(&call).unwrap();
            assert_eq!(plan.schedule.check(), Ok(()), "{call} on {model}");
            assert!(Some(plan) == other.best_schedule(&call), "{call} on {model} has two schedules");
        }
    }
}

#[test]
fn an_operator_that_knows_no_order_follows_the_links_and_not_the_ranks() {
    let selector = selector(&Machine::model("mi250x").unwrap(), &[0, 7, 1, 6, 2, 5, 3, 4], None, &[]);
    let sum = call(Collective::ReduceScatter, 1 << 28, 0);
    let [ordered, others @ ..] = [sum, Call { op: Op::Min, ..sum }, Call { data_type: DataType::I32, ..sum }]
        .map(|call| 7.0 * call.segment_bytes() as f64 / selector.predict(&call).seconds[0]);
    assert!(others.iter().all(|&other| other > 0.9 * 180e9 && other > 1.5 * ordered), "{ordered:e}, {others:?}");
}

#[test]
fn small_calls_and_even_machines_keep_the_hand_written_code() {
    let path = |model, count| {
        let selector = selector(&Machine::model(model).unwrap(), &[0, 1, 2, 3, 4, 5, 6, 7], None, &[]);
        selector.usual_path(&call(Collective::AllGather, count, 0))
    };
    assert_eq!(path("mi250x", 1 << 24), Path::Program);
    for (model, count) in [("mi250x", 256), ("pcie", 256), ("mi300x", 1 << 24), ("h100", 1 << 24)] {
        assert!(matches!(path(model, count), Path::Kernel(_)), "{count} on {model}");
    }
}

#[test]
fn the_switch_makes_only_large_plain_sums_that_it_was_given() {
    let selector =
        selector(&Machine::model("h100").unwrap(), &[0, 1, 2, 3, 4, 5, 6, 7], None, &[Collective::AllReduce]);
    let large = call(Collective::AllReduce, 1 << 28, 0);
    let plan = selector.scheduled(&large).unwrap();
    assert!(plan.schedule.is_in_switch() && plan.schedule.check().is_ok());
    let others = [
        Call { count: 1 << 10, ..large },
        Call { op: Op::Max, ..large },
        Call { data_type: DataType::I32, ..large },
        Call { collective: Collective::ReduceScatter, ..large },
    ];
    assert!(others.iter().all(|call| selector.scheduled(call).is_none()));
}

#[test]
fn peers_are_mapped_as_far_as_the_level_allows() {
    let machine = Machine::model("pcie").unwrap();
    let peers = |level| Placement::new(&machine, machine.gpu_ids(), level).peers[0].len();
    let levels = [
        None,
        Some(PeerLevel::Loc),
        Some(PeerLevel::Nvl),
        Some(PeerLevel::Pix),
        Some(PeerLevel::Phb),
        Some(PeerLevel::Sys),
    ];
    assert_eq!(levels.map(peers), [4, 1, 1, 4, 4, 8]);
    let pair = machine.without(&["gpu1", "gpu2", "gpu3", "gpu5", "gpu6", "gpu7"]).unwrap();
    assert!(!Placement::new(&pair, pair.gpu_ids(), None).uses_host_memory());
}
