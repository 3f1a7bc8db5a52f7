//! The checker finds each kind of defect in programs that are otherwise right.

use oxccl_plan::program::{Defect, Phase, Place, Program, Recipe, Variant, check};
use oxccl_plan::{Call, Collective, DataType, HostLayout};

use crate::{COLLECTIVES, call};

/// Checks a direct collective on 3 hosts of 2 ranks, with the programs of the ranks that `picks` changed.
fn checked(collective: Collective, picks: fn(usize) -> bool, change: impl Fn(&mut Vec<Phase>)) -> Result<(), Defect> {
    let layout = HostLayout::uniform(3, 2).unwrap();
    let recipe = Recipe::of(&call(collective, 1, 0), &layout);
    check(&recipe, &layout, |rank| {
        let Program { mut phases } = recipe.program(&layout, rank, Variant::default());
        if picks(rank) {
            change(&mut phases);
        }
        Program { phases }
    })
}

fn all_reduce(change: impl Fn(&mut Vec<Phase>)) -> Result<(), Defect> {
    checked(Collective::AllReduce, |rank| rank == 2, change)
}

fn first_with_waits(phases: &mut [Phase]) -> &mut Phase {
    phases.iter_mut().find(|phase| !phase.waits.is_empty()).unwrap()
}

fn cause(outcome: Result<(), Defect>) -> String {
    outcome.unwrap_err().to_string()
}

#[test]
fn an_unchanged_program_passes() {
    assert_eq!(all_reduce(|_| {}), Ok(()));
}

/// Damages the step of that number, if the phase has one.
type Damage = fn(&mut Phase, usize) -> Option<()>;

#[test]
fn every_damaged_step_of_every_collective_is_found() {
    let damages: [Damage; 7] = [
        |phase, at| (at < phase.waits.len()).then(|| _ = phase.waits.remove(at)),
        |phase, at| (at < phase.puts.len()).then(|| _ = phase.puts.remove(at)),
        |phase, at| phase.puts.iter_mut().filter(|put| put.pieces > 0).nth(at).map(|put| put.pieces -= 1),
        |phase, at| phase.puts.iter_mut().filter(|put| put.pieces > 0).nth(at).map(|put| put.to += 1),
        |phase, at| phase.moves.get_mut(at).map(|step| step.pieces -= 1),
        |phase, at| phase.moves.get_mut(at).map(|step| _ = step.sources.pop()),
        |phase, at| phase.moves.get_mut(at).map(|step| _ = step.destinations.pop()),
    ];
    let (layout, mut tried) = (HostLayout::new([0, 1, 0, 2, 1]).unwrap(), 0);
    for (collective, is_zero_copy) in COLLECTIVES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        // Its partial sums are wider than its elements.
        let call = Call { data_type: DataType::F16, ..call(collective, 1, 1) };
        let recipe = Recipe { lanes: 2, ..Recipe::of(&call, &layout) };
        let variant = Variant { is_zero_copy, puts_input: false };
        let programs = Vec::from_iter((0..layout.ranks()).map(|rank| recipe.program(&layout, rank, variant)));
        assert_eq!(check(&recipe, &layout, |rank| programs[rank].clone()), Ok(()));
        let phases = (0..programs.len()).flat_map(|rank| (0..programs[rank].phases.len()).map(move |it| (rank, it)));
        for ((rank, phase), kind) in phases.flat_map(|place| (0..damages.len()).map(move |kind| (place, kind))) {
            for at in 0.. {
                let mut damaged = programs.clone();
                let Some(()) = damages[kind](&mut damaged[rank].phases[phase], at) else { break };
                let outcome = check(&recipe, &layout, |rank| damaged[rank].clone());
                assert!(outcome.is_err(), "damage {kind} to step {at} of phase {phase} of rank {rank} in {call}");
                tried += 1;
            }
        }
    }
    assert!(tried > 1000, "{tried}");
}

#[test]
fn a_piece_in_the_place_of_another_is_wrong() {
    let swap = |phases: &mut Vec<Phase>| {
        let [one, other, ..] = &mut phases.last_mut().unwrap().moves[..] else { panic!("a gather has more moves") };
        std::mem::swap(&mut one.sources, &mut other.sources);
    };
    let outcome = checked(Collective::AllGather, |rank| rank == 3, swap);
    assert!(matches!(outcome, Err(Defect::WrongOutput { rank: 3, .. })), "{outcome:?}");
}

#[test]
fn a_missing_put_is_a_deadlock() {
    assert!(matches!(all_reduce(|phases| _ = phases[1].puts.pop()), Err(Defect::Deadlock { .. })));
}

#[test]
fn data_is_not_there_without_its_wait_or_its_exchange() {
    assert!(cause(all_reduce(|phases| _ = first_with_waits(phases).waits.pop())).contains("may not have come"));
    assert!(cause(all_reduce(|phases| phases[0].exchanges = false)).contains("may not have come"));
}

#[test]
fn another_order_of_a_sum_is_wrong() {
    let outcome = all_reduce(|phases| first_with_waits(phases).moves[0].sources.swap(1, 2));
    assert!(matches!(outcome, Err(Defect::WrongOutput { piece: 1, .. })), "{outcome:?}");
}

#[test]
fn a_place_has_one_writer_and_stays_in_the_footprint() {
    assert!(cause(all_reduce(|phases| phases[1].puts[0].to = 0)).contains("a place that is in use"));
    assert!(cause(all_reduce(|phases| phases[1].puts[0].to = 99)).contains("more than its net buffer holds"));
    let overwrite = |phases: &mut Vec<Phase>| first_with_waits(phases).moves[0].destinations.push(Place::Net(0));
    assert!(cause(all_reduce(overwrite)).contains("overwrites the source of a put"));
}

#[test]
fn a_broadcast_without_its_barrier_lets_the_root_run_ahead() {
    let is_of_barrier = |signal: u32| signal >= 6;
    let outcome = checked(
        Collective::Broadcast,
        |_| true,
        |phases| {
            for phase in phases {
                phase.waits.retain(|wait| !is_of_barrier(wait.signal));
                phase.puts.retain(|put| !put.signal.is_some_and(is_of_barrier));
            }
        },
    );
    assert!(matches!(outcome, Err(Defect::RunsAhead { rank: 0, .. })), "{outcome:?}");
}

#[test]
fn where_the_root_may_run_ahead_no_other_rank_may() {
    let layout = HostLayout::uniform(3, 2).unwrap();
    let recipe = Recipe::of(&call(Collective::Broadcast, 1, 0), &layout);
    let with_barrier = check(&recipe.ahead(), &layout, |rank| recipe.program(&layout, rank, Variant::default()));
    assert!(cause(with_barrier).contains("puts before it has heard from the root"));
}

#[test]
fn a_signal_that_nobody_awaits_is_found() {
    let outcome = checked(Collective::Barrier, |rank| rank == 2, |phases| _ = first_with_waits(phases).waits.pop());
    assert!(matches!(outcome, Err(Defect::StrayPut { to: 2, .. })), "{outcome:?}");
}
