//! A broadcast can end on some ranks before the others have made it. A later collective shows whether they all made the
//! same one, and if there is none, these waits do.

use std::time::{Duration, Instant};

use oxccl_bootstrap::ControlPlane;
use oxccl_cpu::{Monitor, Need};
use oxccl_plan::{Collective, Fault, Fingerprint};

use crate::communicator::state::CommState;
use crate::health::Health;

const LONGEST_NAP: Duration = Duration::from_millis(5);
/// How long the ranks on all hosts have to answer, before those that have not are asked whether they have left.
const WAIT_FOR_ANSWERS: Duration = Duration::from_millis(20);

/// Returns once all ranks are known to have made this rank's last calls, or the communicator has failed. Its kernels
/// must have ended.
pub fn confirm(state: &CommState, health: &Health) {
    match &state.control_plane {
        None => confirm_on_host(&state.cpu.engine, health),
        Some(control_plane) => {
            health.note_started_kernel();
            [false, true].into_iter().for_each(|on_gpu| confirm_across(control_plane, on_gpu, health));
        }
    }
}

fn confirm_on_host(engine: &oxccl_cpu::Engine, health: &Health) {
    let started = Instant::now();
    loop {
        // What a rank took before it left counts, so this is read first.
        let left = health.left();
        let Some((number, call, missing)) = engine.unconfirmed().filter(|_| !health.has_failed()) else { break };
        missing
            .iter()
            .filter(|&peer| left.contains(peer))
            .for_each(|peer| health.publish(&Fault::PeerLeft { peer, call }));
        health.waiting(number, call, missing);
        health.still_waiting(&mut missing.iter().map(|peer| Need { number, call, peer, is_remote: false }));
        std::thread::sleep((started.elapsed() / 8).min(LONGEST_NAP));
    }
    Monitor::resumed(health);
}

fn confirm_across(control_plane: &ControlPlane, on_gpu: bool, health: &Health) {
    let number = control_plane.latest_collective(on_gpu);
    let call = Fingerprint(control_plane.recorded_call(on_gpu, number).unwrap_or(0));
    if call.call().is_none_or(|call| call.collective != Collective::Broadcast) {
        return;
    }
    while !health.has_failed()
        && control_plane.failure().is_none()
        && let Some(arrivals) = control_plane.arrivals(number, call.0, WAIT_FOR_ANSWERS)
    {
        if let Some(&(peer, theirs)) = arrivals.calls.iter().find(|(_, theirs)| *theirs != call.0) {
            health.publish_mismatch(number, call, peer, Fingerprint(theirs));
        }
        let absent = arrivals.missing.iter().find(|&&peer| !control_plane.has_left(peer));
        // A rank that has left has made this check itself, unless it has left too early, which its neighbours know.
        control_plane.left_before(on_gpu, number).into_iter().for_each(|peer| health.publish_departure(peer, call));
        let Some(&peer) = absent else { break };
        control_plane.watch(peer);
        health.waiting_across(number, call, peer);
        if !on_gpu {
            health.still_waiting(&mut [Need { number, call, peer, is_remote: true }].into_iter());
        }
    }
    // An earlier broadcast may have differed, too.
    if let Some(found) = control_plane.mismatch().filter(|_| !health.control_block.has_failed()) {
        health.publish_mismatch(found.number, Fingerprint(found.own), found.peer, Fingerprint(found.theirs));
    }
    Monitor::resumed(health);
}
