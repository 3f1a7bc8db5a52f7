//! Every collective, on every path.

use oxccl_cpu::{Collective, Engine, domain};
use oxccl_plan::{Algorithm, Call, Collective as Kind, DataType, Op, RankSet};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::{Case, Placement};
use crate::world::{on_threads, run_together, world, world_with_windows_of};
use crate::{assert_same, noise, seeded};

const KINDS: &[Kind] = {
    use Kind::*;
    &[AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, Gather, Scatter]
};

const IN_WINDOW: Placement = Placement { in_place: false, in_window: true, misalignment: 0 };

#[derive(Clone, Debug)]
struct Shape {
    call: Call,
    two_shot: bool,
    zero_copy: bool,
    /// Bit `r` is for rank `r`.
    in_place: u64,
    in_window: u64,
    seed: u64,
}

impl Shape {
    fn case(&self, ranks: usize) -> Case {
        let root = if self.call.collective.is_rooted() { self.call.root % ranks } else { 0 };
        Case::random(Call { root, ..self.call }, ranks, self.seed).planned(self.two_shot, self.zero_copy)
    }

    fn placement(&self, rank: usize) -> Placement {
        Placement {
            in_place: RankSet(self.in_place.into()).contains(rank),
            in_window: RankSet(self.in_window.into()).contains(rank),
            misalignment: self.seed.rotate_right(2 * rank as u32) as usize % 4,
        }
    }
}

prop_compose! {
    /// Segments are within two elements of `bytes`.
    fn shapes(bytes: impl Strategy<Value = usize>)(
        (collective, data_type, op) in (select(KINDS), select(DataType::ALL), select(Op::ALL)),
        (bytes, nudge, root) in (bytes, -2isize..=2, 0usize..64),
        (two_shot, zero_copy, in_place, seed) in any::<(bool, bool, u64, u64)>(),
        in_window in prop_oneof![3 => Just(!0), 1 => Just(0), 1 => any::<u64>()],
    ) -> Shape {
        let count = (bytes / data_type.size()).saturating_add_signed(nudge);
        let op = if collective.reduces() { op } else { Op::Sum };
        let call = Call { op, root, ..Call::new(collective, count, data_type) };
        Shape { call, two_shot, zero_copy, in_place, in_window, seed }
    }
}

fn small_sizes() -> impl Strategy<Value = usize> {
    prop_oneof![select(&[0, 32, 40, 64, 128][..]), 0usize..2000]
}

/// Sequence numbers that wrap, in 32, 63 or 64 bits, within the first few steps.
pub fn first_sequences() -> impl Strategy<Value = u64> {
    (select(&[0u64, 1 << 32, 1 << 63][..]), 0u64..6).prop_map(|(edge, before)| edge.wrapping_sub(before))
}

fn run_on_threads(ranks: usize, first_sequence: u64, shapes: &[Shape]) {
    let cases: Vec<_> = shapes.iter().map(|shape| shape.case(ranks)).collect();
    on_threads(&mut world(ranks), |rank| {
        rank.engine.start_sequences_at(first_sequence);
        for (shape, case) in shapes.iter().zip(&cases) {
            case.run(rank, shape.placement(rank.index));
        }
    });
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn small_calls_match_the_reference(
        ranks in 1usize..=8,
        first_sequence in first_sequences(),
        shapes in prop::collection::vec(shapes(small_sizes()), 20),
    ) {
        run_on_threads(ranks, first_sequence, &shapes);
    }

    #[test]
    fn calls_around_chunk_edges_match_the_reference(
        ranks in 1usize..=4,
        shapes in prop::collection::vec(shapes((1usize..=9).prop_map(|chunks| chunks << 16)), 3),
    ) {
        run_on_threads(ranks, 0, &shapes);
    }

    #[test]
    fn one_thread_drives_all_ranks(
        ranks in 1usize..=5,
        shapes in prop::collection::vec(shapes(prop_oneof![9 => small_sizes(), 1 => Just(300_000)]), 0..5),
    ) {
        let cases: Vec<_> = shapes.iter().map(|shape| shape.case(ranks)).collect();
        let mut world = world(ranks);
        let prepared: Vec<Vec<_>> = world
            .iter_mut()
            .map(|rank| shapes.iter().zip(&cases).map(|(shape, case)| case.prepare(rank, shape.placement(rank.index))).collect())
            .collect();
        let lists: Vec<Vec<_>> = prepared.iter().map(|calls| calls.iter().map(|call| call.work).collect()).collect();
        let outcomes = run_together(world.iter_mut().zip(&lists).map(|(rank, list)| (rank, &list[..], &[][..])), |_, _| {});
        assert_eq!(outcomes, vec![Ok(()); ranks]);
        prepared.iter().flatten().for_each(|call| call.check());
    }
}

proptest! {
    #![proptest_config(seeded(2))]

    #[test]
    fn sixty_four_ranks_match_the_reference(
        shapes in prop::collection::vec(shapes(prop_oneof![4 => small_sizes(), 1 => Just(8192)]), 12),
    ) {
        run_on_threads(64, 0, &shapes);
    }
}

#[test]
fn outputs_beyond_the_cache_match_the_reference() {
    for collective in [Kind::AllReduce, Kind::AllGather] {
        let case = Case::random(Call::new(collective, (1 << 20) + 13, DataType::U64), 2, 1);
        on_threads(&mut world_with_windows_of(256 << 20, 2), |rank| {
            for in_window in [false, true] {
                // The ranks' outputs reach the alignment for streaming together, and then apart.
                for misalignment in [3, 2 + rank.index] {
                    case.run(rank, Placement { in_place: false, in_window, misalignment });
                }
            }
        });
    }
}

/// Slots are refilled as they are emptied; the last chunk of a slice is short, or for the last owner empty.
#[test]
fn an_all_reduce_of_many_chunks_matches_the_reference() {
    for (ranks, count) in [(2, (1 << 18) + 1), (3, 500_001), (3, (3 << 17) + 1)] {
        let case = Case::random(Call::new(Kind::AllReduce, count, DataType::F32), ranks, 1).planned(true, false);
        on_threads(&mut world(ranks), |rank| {
            for in_place in [false, true] {
                case.run(rank, Placement { in_place, in_window: false, misalignment: rank.index });
            }
        });
    }
}

/// A sender fills one shared slot while slower ranks still read its other.
#[test]
fn many_chunks_for_many_receivers_match_the_reference() {
    for collective in [Kind::AllGather, Kind::AllReduce, Kind::Broadcast] {
        let case = Case::random(Call::new(collective, 200_001, DataType::I32), 6, 1).planned(false, false);
        on_threads(&mut world(6), |rank| {
            case.run(rank, Placement { in_place: rank.index % 2 == 0, ..Placement::default() })
        });
    }
}

#[test]
fn buffers_in_windows_are_used_in_place() {
    let call = Call::new(Kind::AllReduce, 1 << 16, DataType::U8);
    let mut world = world(2);
    let regions: Vec<_> = world.iter_mut().map(|rank| rank.holding(&[3; 1 << 16])).collect();
    // The addresses are wrong on purpose: only a peer, which goes by the window, finds the data.
    let decoy = world[1].holding(&[4; 1 << 16]);
    let buffers =
        [regions[0].in_window(), oxccl_cpu::Buffer { address: decoy.plain().address, ..regions[1].in_window() }];
    let lists = buffers.map(|buffer| {
        [Collective {
            call,
            fingerprint: call.fingerprint(),
            plan: domain(2, false).plan(&call),
            input: buffer,
            output: buffer,
            scale: 0,
        }]
    });
    let outcomes = run_together(world.iter_mut().zip(&lists).map(|(rank, list)| (rank, &list[..], &[][..])), |_, _| {});
    assert_eq!(outcomes, [Ok(()), Ok(())]);
    assert_same(regions[0].read(), &[[6; 1 << 15], [7; 1 << 15]].concat(), "each owner's slice");
}

#[test]
fn a_rank_with_plain_buffers_is_reached_through_staging() {
    let case = Case::random(Call::new(Kind::AllReduce, 5000, DataType::I32), 3, 1).planned(true, true);
    on_threads(&mut world(3), |rank| {
        case.run(rank, Placement { in_window: rank.index != 1, ..IN_WINDOW });
    });
}

#[test]
fn partly_overlapping_buffers_stay_within_their_bounds() {
    const BYTES: usize = 200_000;
    on_threads(&mut world(2), |rank| {
        for collective in [Kind::AllToAll, Kind::AllReduce] {
            let call = Call::new(collective, BYTES, DataType::U8);
            let region = rank.holding(&noise(1, 2 * BYTES + 100));
            let (input, output) = (region.buffer(0, true), region.buffer(100, true));
            assert_eq!(
                rank.run(&Collective {
                    call,
                    fingerprint: call.fingerprint(),
                    plan: domain(2, false).plan(&call),
                    input,
                    output,
                    scale: 0
                }),
                Ok(())
            );
            assert_same(&region.read()[..100], &noise(1, 100), "the input before the output");
        }
    });
}

#[test]
fn costs_lead_to_each_algorithm() {
    for ranks in [2, 8, 64] {
        let plan = |count| domain(ranks, false).plan(&Call::new(Kind::AllReduce, count, DataType::F32));
        assert_eq!((plan(8).algorithm, plan(8).zero_copy), (Algorithm::OneShot, false));
        assert_eq!((plan(1 << 20).algorithm, plan(1 << 20).zero_copy), (Algorithm::TwoShot, true));
    }
}

#[test]
fn shared_memory_is_bounded() {
    assert_eq!(Engine::shared_bytes(1, false), 0);
    assert!((2..=64).all(|ranks| Engine::shared_bytes(ranks, false) <= 160 << 20));
}

#[test]
#[ignore = "needs 8 GiB of memory"]
fn counts_past_32_bits_reach_the_last_element() {
    let call = Call::new(Kind::AllReduce, (1 << 32) + 77, DataType::U8);
    on_threads(&mut world_with_windows_of(5 << 30, 2), |rank| {
        let region = rank.allocate(call.count, 0);
        region.write(call.count - 100, &[rank.index as u8 + 1; 100]);
        for (buffer, sum) in [(region.plain(), 3), (region.in_window(), 6)] {
            let work = Collective {
                call,
                fingerprint: call.fingerprint(),
                plan: domain(2, false).plan(&call),
                input: buffer,
                output: buffer,
                scale: 0,
            };
            assert_eq!(rank.run(&work), Ok(()));
            assert_same(&region.read()[call.count - 100..], &[sum; 100], "the end");
            assert_same(&region.read()[..100], &[0; 100], "the start");
        }
    });
}
