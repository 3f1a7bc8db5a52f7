//! The one loop that waits: it polls batches until they are done, spinning, then yielding, then sleeping.

use std::time::{Duration, Instant};

use oxccl_plan::Fault;
use oxccl_proxy::Port;

use crate::presence::Alarm;
use crate::tuning::SPINS_WITH_PORT;
use crate::work::Progress;
use crate::{Engine, Work};

/// How long a wait yields before it sleeps.
const YIELD_TIME: Duration = Duration::from_millis(1);

/// The timeout of a sleep grows with the wait, between these. It bounds a lost wake-up, and the news of a failure.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// A long call that never waits must still notice an abort.
const MOVES_BETWEEN_CHECKS: u32 = 64;

/// One rank's share of a group, with what runs it.
pub struct Batch<'a> {
    /// The rank.
    pub engine: &'a mut Engine,
    /// What it runs.
    pub work: Work<'a>,
    /// Its connections, if the work crosses hosts. After a fault, puts may read its buffers until this is dropped.
    pub port: Option<Port<'a>>,
    /// Set by [`run_batches`].
    pub outcome: Result<(), Fault>,
}

/// Runs batches together until each is done or has faulted. `on_fault` hears of a fault at once, with its batch's index.
///
/// # Safety
/// As for [`Engine::run`], for every collective and transfer.
pub unsafe fn run_batches(batches: &mut [Batch<'_>], on_fault: &mut dyn FnMut(usize, &Fault)) {
    for (index, batch) in batches.iter_mut().enumerate() {
        // SAFETY: passed on from the caller.
        match unsafe { batch.engine.start(&batch.work) } {
            Ok(()) => batch.outcome = Ok(()),
            Err(fault) => batch.fail(fault, index, on_fault),
        }
    }
    // SAFETY: passed on from the caller.
    unsafe { drive(batches, on_fault) };
}

/// Finishes the batches that have been started.
#[inline]
pub(crate) unsafe fn drive(batches: &mut [Batch<'_>], on_fault: &mut dyn FnMut(usize, &Fault)) {
    let spins = |batches: &mut [Batch<'_>]| busy(batches).next().map_or(0, |(_, batch)| batch.spins());
    let (mut spins_left, mut moves) = (spins(batches), 0u32);
    let mut rest: Option<Rest> = None;
    loop {
        let (mut moved, mut is_busy) = (false, false);
        for (index, batch) in busy(batches) {
            // SAFETY: the engine was started with these lists.
            match unsafe { batch.engine.poll(&batch.work, batch.port.as_mut()) } {
                Ok(progress) => moved |= progress != Progress::Blocked,
                Err(fault) => batch.fail(fault, index, on_fault),
            }
            is_busy |= batch.engine.is_busy;
        }
        if (moved || !is_busy)
            && let Some(mut rest) = rest.take()
        {
            rest.disarm(batches);
        }
        if !is_busy {
            return;
        }
        if moved {
            (spins_left, moves) = (spins(batches), moves.wrapping_add(1));
            if moves.is_multiple_of(MOVES_BETWEEN_CHECKS) {
                consult_monitors(batches);
            }
        } else if spins_left > 0 {
            spins_left -= 1;
            std::hint::spin_loop();
        } else {
            rest.get_or_insert_with(|| Rest::new(batches)).give_way(batches);
            consult_monitors(batches);
        }
    }
}

impl Batch<'_> {
    #[inline]
    fn spins(&self) -> u32 {
        if self.port.is_some() { self.engine.spins.min(SPINS_WITH_PORT) } else { self.engine.spins }
    }

    #[cold]
    fn fail(&mut self, fault: Fault, index: usize, on_fault: &mut dyn FnMut(usize, &Fault)) {
        self.engine.give_up();
        on_fault(index, &fault);
        self.outcome = Err(fault);
    }
}

#[inline]
fn busy<'a, 'b>(batches: &'a mut [Batch<'b>]) -> impl Iterator<Item = (usize, &'a mut Batch<'b>)> {
    batches.iter_mut().enumerate().filter(|(_, batch)| batch.engine.is_busy)
}

#[inline(never)]
fn consult_monitors(batches: &mut [Batch<'_>]) {
    busy(batches).for_each(|(_, batch)| batch.engine.consult_monitor(&batch.work, batch.port.as_ref()));
}

/// A wait that has outlasted its spin.
struct Rest {
    since: Instant,
    /// The batch whose doorbell is armed, and for whom.
    armed: Option<(usize, Alarm)>,
}

impl Rest {
    fn new(batches: &mut [Batch<'_>]) -> Self {
        let core = rustix::thread::sched_getcpu();
        busy(batches).for_each(|(_, batch)| batch.engine.note_core(core));
        Self { since: Instant::now(), armed: None }
    }

    /// Gives up the core once. The caller polls between calls, and so between arming the doorbell and sleeping on it.
    #[cold]
    fn give_way(&mut self, batches: &mut [Batch<'_>]) {
        let waited = self.since.elapsed();
        if waited < YIELD_TIME {
            return std::thread::yield_now();
        }
        busy(batches).for_each(|(_, batch)| batch.engine.announce_wait(&batch.work));
        let is_alone = busy(batches).count() == 1;
        if let Some((_, Batch { engine, port: Some(port), .. })) = busy(batches).find(|(_, batch)| batch.port.is_some())
        {
            // No doorbell ends a sleep on connections, so it is short if one could ring.
            let is_undisturbed = is_alone && engine.awaited().is_empty();
            return port.sleep(if is_undisturbed { LONGEST_SLEEP } else { (waited / 16).min(SHORTEST_SLEEP) });
        }
        // A thread sleeps on one doorbell, so it keeps its sleeps short while other batches could be signalled.
        let longest = if is_alone { LONGEST_SLEEP } else { SHORTEST_SLEEP };
        let Some(wanted @ (index, alarm)) = busy(batches).next().map(|(index, batch)| (index, batch.engine.alarm()))
        else {
            return;
        };
        let Some(presence) = batches[index].engine.presence() else { return };
        if self.armed == Some(wanted) {
            presence.sleep(alarm, waited.clamp(SHORTEST_SLEEP, longest));
            self.disarm(batches);
        } else {
            self.disarm(batches);
            presence.arm(alarm);
            self.armed = Some(wanted);
        }
    }

    fn disarm(&mut self, batches: &[Batch<'_>]) {
        if let Some(presence) = self.armed.take().and_then(|(index, _)| batches[index].engine.presence()) {
            presence.disarm();
        }
    }
}
