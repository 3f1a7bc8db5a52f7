//! The checker finds each kind of defect in programs that are otherwise right.

use oxccl_plan::program::{Defect, Phase, Place, Program, Recipe, Variant, check};
use oxccl_plan::{Collective, HostLayout};

use crate::call;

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
