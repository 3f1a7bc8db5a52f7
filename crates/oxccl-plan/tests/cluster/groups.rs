//! A group's plan covers every call once, and its small calls share their messages.

use oxccl_plan::Collective::{AllReduce, Broadcast};
use oxccl_plan::{AlgorithmFilter, Call, DataType, Fingerprint, Op, Selector};
use proptest::prelude::*;

use crate::{COLLECTIVES, call, uniform};

fn selector(hosts: usize, ranks: usize) -> Selector {
    Selector::new(uniform(hosts, ranks), AlgorithmFilter::default())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn tasks_cover_every_bucket_once(
        calls in prop::collection::vec((0..9usize, 0..24, 0..99usize), 1..40),
        (hosts, ranks, channels) in (1..4usize, 2..4usize, 1..40usize),
    ) {
        let make = |&(kind, bits, salt): &(usize, i32, usize)| call(COLLECTIVES[kind], ((1 << bits) - 1 + salt) * usize::from(kind < 8), salt % 2);
        let calls: Vec<_> = calls.iter().map(make).collect();
        let plan = selector(hosts, ranks).plan_group(&calls, channels, 0);
        let mut planned: Vec<_> = plan.buckets.iter().flat_map(|bucket| &bucket.calls).map(|&(number, _)| number).collect();
        planned.sort_unstable();
        prop_assert!(planned.into_iter().eq(0..calls.len()));
        for (number, bucket) in plan.buckets.iter().enumerate() {
            let mut ranges = plan.tasks.iter().filter(|task| task.bucket == number).map(|task| &task.range).peekable();
            prop_assert!(ranges.peek().is_some());
            prop_assert_eq!(ranges.try_fold(0, |end, range| (range.start == end).then_some(range.end)), Some(bucket.bytes));
        }
        prop_assert!(plan.tasks[0].channel == 0 && plan.channels() <= channels.min(32));
        prop_assert!(plan.tasks.windows(2).all(|pair| (0..2).contains(&(pair[1].channel - pair[0].channel))));
    }
}

#[test]
fn small_calls_of_any_type_and_operator_are_one_bucket() {
    let kinds =
        [(DataType::F32, Op::Sum), (DataType::I64, Op::Max), (DataType::Bf16, Op::Avg), (DataType::U8, Op::Prod)];
    let calls: Vec<_> = (0..128)
        .map(|index| kinds[index % 4])
        .map(|(data_type, op)| Call { data_type, op, ..call(AllReduce, 5, 0) })
        .collect();
    let selector = selector(2, 4);
    let plan = selector.plan_group(&calls, usize::MAX, 0);
    assert_eq!((plan.buckets.len(), plan.tasks.len()), (1, 1));
    assert!(
        selector.predict_group(&oxccl_plan::GroupPath::Programs(plan)) < 2.0 * selector.predict(&calls[0]).seconds[0]
    );
}

#[test]
fn large_calls_fill_the_channels_evenly() {
    let plan = selector(1, 2).plan_group(&[call(Broadcast, 1 << 21, 0); 33], 16, 0);
    let bytes =
        |channel| plan.tasks.iter().filter(|task| task.channel == channel).map(|task| task.range.len()).sum::<usize>();
    assert!((0..16).all(|channel| bytes(channel).abs_diff((33 << 23) / 16) < 1 << 19));
}

#[test]
fn a_fingerprint_tells_groups_apart() {
    let selector = selector(1, 2);
    let of = |counts: &[usize], channels| {
        selector.fingerprint(counts.iter().map(|&count| call(AllReduce, count, 0)), channels)
    };
    let mut words: Vec<Fingerprint> =
        vec![of(&[1, 2], 8), of(&[2, 1], 8), of(&[1, 2], 4), of(&[1, 2, 0], 8), of(&[3], 8)];
    assert_eq!(
        (words[3].group_size(), words[3].call(), words[4]),
        (Some(3), None, call(AllReduce, 3, 0).fingerprint())
    );
    words.sort_unstable();
    words.dedup();
    assert_eq!(words.len(), 5);
}

fn gpus() -> Selector {
    let ll = oxccl_plan::LlCosts {
        hop: 1e-6,
        byte: 1e-11,
        serial_byte: 1e-10,
        cached_bytes: 1 << 20,
        slot_bytes: 8 << 10,
        round_bytes: 1024,
    };
    let domain = crate::domain(4);
    let costs = oxccl_plan::Costs { ll: Some(ll), ..domain.costs };
    Selector::new(
        oxccl_plan::cluster::Cluster::of_host(oxccl_plan::Domain { channels: 16, costs, ..domain }),
        Default::default(),
    )
}

#[test]
fn parts_join_small_calls_of_one_kind_and_hold_every_call_once() {
    let mut calls = vec![call(AllReduce, 3, 0); 300];
    calls.extend([call(Broadcast, 3, 1), call(AllReduce, 1 << 22, 0)]);
    let parts = gpus().plan_parts(&calls, usize::MAX).unwrap();
    assert_eq!(parts.iter().map(|part| part.calls.len()).collect::<Vec<_>>(), [256, 44, 1, 1]);
    assert!(parts.iter().flat_map(|part| &part.calls).map(|call| call.0).eq(0..calls.len()));
    assert_eq!(parts[0].calls[..3], [(0, 0), (1, 16), (2, 32)]);
    assert_eq!(parts[0].first_channel, 0);
    assert!(parts.iter().all(|part| part.first_channel + part.plan.channels <= 16));
    assert!(parts[3].plan.channels >= 15);
}

#[test]
fn parts_of_equal_size_load_the_channels_evenly() {
    for (count, most_rounds) in [(32, 2.0), (17, 1.25), (3, 0.25)] {
        let parts = gpus().plan_parts(&vec![call(AllReduce, 1 << 22, 0); count], usize::MAX).unwrap();
        let mut rounds = [0.0; 16];
        for part in &parts {
            let own = &mut rounds[part.first_channel..][..part.plan.channels];
            own.iter_mut().for_each(|rounds| *rounds += 1.0 / part.plan.channels as f64);
        }
        assert!(rounds.iter().all(|&rounds| rounds <= most_rounds), "{count}: {rounds:?}");
    }
}

#[test]
fn parts_beyond_a_whole_round_share_all_channels() {
    let parts = gpus().plan_parts(&[call(AllReduce, 1 << 18, 0); 20], usize::MAX).unwrap();
    let widths: Vec<_> = parts.iter().map(|part| part.plan.channels).collect();
    assert_eq!(widths, [vec![1; 16], vec![4; 4]].concat());
}

#[test]
fn more_kinds_of_small_calls_than_channels_are_left_to_programs() {
    let calls: Vec<_> = (0..3).map(|root| call(Broadcast, 3, root)).collect();
    assert_eq!([2, 3].map(|channels| gpus().plan_parts(&calls, channels).is_some()), [false, true]);
}

#[test]
fn channels_and_helpers_fit_in_the_blocks_of_every_host() {
    use oxccl_plan::cluster::{Cluster, HostCosts, NetworkCosts};
    let launched = |blocks: [usize; 3]| {
        let host = |blocks: usize| HostCosts {
            domain: oxccl_plan::Domain { channels: blocks, helpers: blocks - (blocks / 2).min(8), ..crate::domain(1) },
            network: NetworkCosts::new([2e-6, 2e-11], true, false),
        };
        let cluster = Cluster::new(oxccl_plan::HostLayout::uniform(3, 1).unwrap(), blocks.map(host).into()).unwrap();
        let plan = Selector::new(cluster, AlgorithmFilter::default()).plan_group(
            &[call(AllReduce, 1 << 28, 0)],
            usize::MAX,
            2,
        );
        plan.channels() + plan.helpers
    };
    assert_eq!([[132; 3], [32, 32, 4]].map(launched), [32, 4]);
}
