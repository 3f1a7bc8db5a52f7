//! Broadcasts that keep their root, and so go through the broadcast ring.

use std::sync::atomic::Ordering::SeqCst;

use oxccl_plan::{Call, Collective as Kind, DataType, Fault, RankSet};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::{Case, Placement};
use crate::collectives::first_sequences;
use crate::seeded;
use crate::world::{Rank, on_threads, run_together, world};

const BARRIER: Call = Call::new(Kind::Barrier, 0, DataType::U8);

fn broadcast(root: usize, bytes: usize) -> Call {
    Call { root, ..Call::new(Kind::Broadcast, bytes, DataType::U8) }
}

/// A world whose first call was a broadcast from rank 0.
fn world_with_a_root(ranks: usize) -> Vec<Rank> {
    let (mut world, case) = (world(ranks), Case::random(broadcast(0, 8), ranks, 1));
    on_threads(&mut world, |rank| case.run(rank, Placement::default()));
    world
}

fn attempt(rank: &mut Rank, ranks: usize, call: Call) -> Result<(), Fault> {
    let prepared = Case::random(call, ranks, 1).prepare(rank, Placement::default());
    let before = prepared.snapshot();
    let outcome = rank.run(&prepared.work);
    match outcome {
        Ok(()) => prepared.check(),
        Err(Fault::Mismatch { .. }) => assert!(prepared.snapshot() == before, "{call} touched a buffer"),
        Err(_) => {}
    }
    outcome
}

prop_compose! {
    /// Mostly broadcasts from one root; and for each, the ranks whose buffers are in place, and in windows.
    fn calls()(
        (collective, root) in (prop_oneof![5 => Just(Kind::Broadcast), 1 => Just(Kind::AllGather)], 0usize..40),
        bytes in prop_oneof![select(&[0usize, 40, 41, 1 << 17][..]), 0usize..5000, 0usize..700_000],
        (in_place, in_window) in (any::<u128>(), prop_oneof![Just(0), Just(!0), any::<u128>()]),
    ) -> (Call, RankSet, RankSet) {
        let root = if collective.is_rooted() { root.saturating_sub(32) } else { 0 };
        (Call { collective, ..broadcast(root, bytes) }, RankSet(in_place), RankSet(in_window))
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn runs_of_broadcasts_match_the_reference(
        ranks in 1usize..=5,
        first_sequence in first_sequences(),
        calls in prop::collection::vec(calls(), 25),
    ) {
        let case = |(&(call, ..), seed): (&(Call, _, _), _)| Case::random(Call { root: call.root % ranks, ..call }, ranks, seed);
        let cases: Vec<_> = calls.iter().zip(1..).map(case).collect();
        on_threads(&mut world(ranks), |rank| {
            rank.engine.start_sequences_at(first_sequence);
            for (case, (_, in_place, in_window)) in cases.iter().zip(&calls) {
                let (in_place, in_window) = (in_place.contains(rank.index), in_window.contains(rank.index));
                case.run(rank, Placement { in_place, in_window, misalignment: rank.index });
            }
        });
    }
}

#[test]
fn small_broadcasts_wait_only_for_their_root_and_outlive_it() {
    for mut rank in world_with_a_root(3) {
        for bytes in [0, 8, 1000, 4096] {
            assert_eq!(attempt(&mut rank, 3, broadcast(0, bytes)), Ok(()));
        }
        rank.leave();
    }
}

#[test]
fn a_root_waits_for_its_slowest_receiver() {
    for (calls, bytes) in [(1000, 8), (3, 300_000)] {
        let cases: Vec<_> = (0..calls).map(|seed| Case::random(broadcast(0, bytes), 3, 1 + seed)).collect();
        let mut world = world_with_a_root(3);
        world[0].health.waits.lock().unwrap().clear();
        on_threads(&mut world, |rank| {
            if rank.index == 2 {
                rank.health.await_wait_for(2);
            }
            cases.iter().for_each(|case| case.run(rank, Placement::default()));
        });
    }
}

#[test]
fn a_broadcast_names_the_rank_that_left() {
    let call = broadcast(0, 1 << 20);
    for leaver in [0, 1] {
        let mut world = world_with_a_root(2);
        world[leaver].leave();
        let fault = Fault::PeerLeft { peer: leaver, call: call.fingerprint() };
        assert_eq!(attempt(&mut world[1 - leaver], 2, call), Err(fault));
    }
}

/// The others have gone on to the very call that the odd rank makes, and must not take it for theirs.
#[test]
fn a_rank_that_differs_from_the_root_names_every_call() {
    let (common, gather) = (broadcast(0, 100), Call::new(Kind::AllGather, 100, DataType::U8));
    for odd in [broadcast(0, 101), broadcast(0, 1 << 20), broadcast(2, 100), broadcast(1, 100), gather] {
        let mut world = world_with_a_root(3);
        (0..2).for_each(|rank| assert_eq!(attempt(&mut world[rank], 3, common), Ok(())));
        let next = [gather, gather, odd].map(|call| Case::random(call, 3, 1));
        let lists: Vec<_> =
            world.iter_mut().zip(&next).map(|(rank, case)| [case.prepare(rank, Placement::default()).work]).collect();
        let health = world[0].health.clone();
        let work = world.iter_mut().zip(&lists).map(|(rank, list)| (rank, &list[..], &[][..]));
        let outcomes = run_together(work, |_, _| health.failed.store(true, SeqCst));
        let calls = [common, common, odd].map(|call| Some(call.fingerprint())).into();
        assert_eq!(outcomes, [Err(Fault::Aborted), Err(Fault::Aborted), Err(Fault::Mismatch { number: 2, calls })]);
    }
}

#[test]
fn receivers_name_a_root_that_has_made_another_call() {
    let common = broadcast(0, 100);
    // The root's leaving races with the receivers' first look, so that case is repeated.
    for odd in std::iter::repeat_n(broadcast(0, 101), 300).chain([broadcast(1, 100), BARRIER]) {
        let calls = [odd, common, common];
        let fault = Fault::Mismatch { number: 2, calls: calls.map(|call| Some(call.fingerprint())).into() };
        on_threads(&mut world_with_a_root(3), |rank| {
            let hears_later = rank.index == 0 && odd == broadcast(0, 101);
            assert_eq!(attempt(rank, 3, calls[rank.index]), if hears_later { Ok(()) } else { Err(fault.clone()) });
            rank.leave();
        });
    }
}

#[test]
fn a_rank_that_has_posted_and_left_is_named_as_different() {
    let (mut world, call) = (world_with_a_root(2), broadcast(0, 8));
    assert_eq!(attempt(&mut world[0], 2, call), Ok(()));
    world[0].leave();
    let calls = vec![Some(call.fingerprint()), Some(BARRIER.fingerprint())];
    assert_eq!(attempt(&mut world[1], 2, BARRIER), Err(Fault::Mismatch { number: 2, calls }));
}
