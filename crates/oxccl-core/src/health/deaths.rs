//! The processes that this one knows to have died.
//!
//! Each communicator finds a death for itself. A program that hears of one may leave its other communicators before those
//! have, and would then be blamed there in the dead rank's place.

use std::collections::BTreeSet;

use oxccl_bootstrap::{Failure, Member};
use parking_lot::Mutex;

static DEAD: Mutex<BTreeSet<u128>> = Mutex::new(BTreeSet::new());

/// For a failure that the program is about to hear of.
pub fn note(failure: &Failure, members: &[Member]) {
    if failure.is_crash() {
        DEAD.lock().extend(failure.ranks.iter().filter_map(|&rank| Some(members.get(rank)?.process)));
    }
}

/// The failure of a communicator that still counts on some of them.
pub fn among(members: &[Member], has_left: impl Fn(usize) -> bool) -> Option<Failure> {
    let dead = DEAD.lock().clone();
    let ranks =
        Vec::from_iter((0..members.len()).filter(|&rank| dead.contains(&members[rank].process) && !has_left(rank)));
    (!ranks.is_empty()).then(|| Member::deaths(members, ranks))
}
