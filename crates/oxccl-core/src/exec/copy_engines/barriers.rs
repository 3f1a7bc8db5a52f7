//! Opens a rank's stream barriers, once the ranks' calls agree and all streams have come. The progress thread runs this.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant, UNIX_EPOCH};

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::{DeviceStatus, Engine};
use oxccl_plan::{Fault, RankSet};
use oxccl_proxy::{Task, TaskPort};

use super::Pending;
use super::abandon::Abandoner;
use super::rail::{Failed, Label, Rail};
use super::scoreboard::{Progress, Scoreboard};
use crate::health::Health;

/// A wait that has lasted this long is shown to the watchdog, and its cause is looked for.
const LONG: Duration = Duration::from_millis(10);
/// How long a kernel must miss a peer that is at a barrier, to rule out that it has merely not seen it yet.
const DISAGREEMENT_TIME: Duration = Duration::from_millis(500);

/// What a barrier waits for, in this order.
#[derive(Clone, Copy)]
enum Awaited {
    OwnStream,
    PeersStreams,
    /// That many chunks, which are all that earlier barriers have started.
    Chunks(u64),
}

pub struct StreamBarriers {
    scoreboard: Scoreboard,
    /// If the communicator spans hosts.
    rail: Option<Rail>,
    health: Arc<Health>,
    device_status: Arc<DeviceStatus>,
    /// The calls to come and who would end them, until one has failed.
    intake: Option<(Receiver<Pending>, Abandoner)>,
    present: Option<Pending>,
    /// How many calls have ended.
    ended: u64,
    /// The present call's next barrier, counted from one.
    barrier: u32,
    awaited: Awaited,
    /// The present call, as waits and messages name it.
    label: Label,
    moved_at: Instant,
    /// Whether the control block shows a wait for another host.
    shows_wait: bool,
    /// A kernel of this rank's that has been seen to wait for a peer at a barrier, and since when.
    suspect: Option<(u64, Instant)>,
}

impl StreamBarriers {
    pub(super) fn new(
        scoreboard: Scoreboard,
        rail: Option<Rail>,
        health: Arc<Health>,
        engine: &Engine,
        calls: Receiver<Pending>,
    ) -> Self {
        Self {
            scoreboard,
            rail,
            health,
            device_status: engine.device_status().clone(),
            intake: Some((calls, Abandoner::new(engine))),
            present: None,
            ended: 0,
            barrier: 1,
            awaited: Awaited::OwnStream,
            label: Label::default(),
            moved_at: Instant::now(),
            shows_wait: false,
            suspect: None,
        }
    }

    /// Takes the next step towards opening the barrier, and says whether it could.
    fn advance(&mut self, port: &mut TaskPort<'_>, call: &mut Pending) -> Result<bool, Failed> {
        let (number, is_long) = (self.ended + 1, self.moved_at.elapsed() > LONG);
        let own_barrier = call.barrier_before.wrapping_add(self.barrier);
        let progress = Progress::new(number, self.barrier, call.barriers);
        self.rail.as_mut().map_or(Ok(()), |rail| rail.send(port, &self.health))?;
        let awaited = self.awaited;
        self.awaited = match awaited {
            Awaited::OwnStream if self.device_status.is_at_barrier(own_barrier) => {
                if self.barrier == 1 {
                    self.note_time(call, false);
                    self.label =
                        self.rail.as_mut().map_or((number, call.call), |rail| rail.begin(&self.health, call.call));
                    self.scoreboard.show_call(call.call, call.place, &call.transfers[..call.transfers.len() / 2]);
                }
                self.scoreboard.reach(progress);
                Awaited::PeersStreams
            }
            Awaited::PeersStreams if self.have_all_come(progress, is_long)? => {
                if let Some(failure) = (self.barrier == 1).then(|| self.compare(call)).flatten() {
                    self.health.control_block.fail(failure);
                    return Err(Failed);
                }
                if self.scoreboard.is_given_up(number) {
                    return Err(Failed);
                }
                let earlier = self.rail.as_ref().map_or(0, |rail| rail.started);
                if let Some(rail) =
                    self.rail.as_mut().filter(|_| call.chunks.front().is_some_and(|it| it.barrier == self.barrier))
                {
                    rail.start(port, call.chunks.pop_front().expect("it has just been seen"));
                }
                Awaited::Chunks(earlier)
            }
            Awaited::Chunks(count) if self.are_chunks_done(port, count, is_long)? => {
                if self.barrier == call.barriers {
                    self.note_time(call, true);
                }
                self.device_status.open_barriers(own_barrier);
                self.barrier += 1;
                Awaited::OwnStream
            }
            _ => {
                let has_failed = self.device_status.is_aborted() || self.health.control_block.has_failed();
                if is_long {
                    self.look_for_disagreement();
                }
                return if has_failed || self.scoreboard.is_given_up(number) { Err(Failed) } else { Ok(false) };
            }
        };
        Ok(true)
    }

    /// A traced call lasts from its first barrier to its last, by the host's time of day.
    fn note_time(&self, call: &Pending, is_end: bool) {
        if call.timing != 0 {
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
            self.device_status.launch_times().write(call.timing, is_end, now);
        }
    }

    fn have_all_come(&self, progress: Progress, is_long: bool) -> Result<bool, Failed> {
        // What a rank showed before it left counts, so this is read first.
        let left = if is_long { self.health.left() } else { RankSet::default() };
        let (missing, (number, call)) = (self.scoreboard.short_of(progress), self.label);
        if let Some(peer) = missing.iter().find(|&peer| left.contains(peer)) {
            self.health.publish(&Fault::PeerLeft { peer, call });
            return Err(Failed);
        }
        if is_long {
            self.device_status.note_wait(number, call, missing);
        }
        Ok(missing.is_empty())
    }

    fn are_chunks_done(&mut self, port: &TaskPort<'_>, count: u64, is_long: bool) -> Result<bool, Failed> {
        let awaited = self.rail.as_ref().map_or(Ok(None), |rail| rail.awaited(port, &self.health, count))?;
        match awaited.filter(|_| is_long) {
            Some(peer) => self.health.waiting_across(self.label.0, self.label.1, peer),
            None if self.shows_wait => self.health.resumed(),
            None => {}
        }
        self.shows_wait = is_long && awaited.is_some();
        Ok(awaited.is_none())
    }

    /// How the ranks' calls differ, if they do.
    fn compare(&self, pending: &Pending) -> Option<Failure> {
        let (scoreboard, rank_table, number) = (&self.scoreboard, &self.health.rank_table, self.label.0);
        let mut ranks = 0..scoreboard.ranks;
        if ranks.clone().any(|rank| scoreboard.call(rank) != pending.call) {
            let calls = ranks.map(|rank| Some(scoreboard.call(rank))).collect();
            return rank_table.fault(&Fault::Mismatch { number, calls }).map(of_copy_engines);
        }
        for (sender, &expected) in pending.transfers[pending.transfers.len() / 2..].iter().enumerate() {
            let sent = scoreboard.sent_by(sender);
            if sent.call().map(|call| call.count) != expected.call().map(|call| call.count) {
                return rank_table
                    .fault(&Fault::TransferMismatch { number, sender, sent, expected })
                    .map(of_copy_engines);
            }
        }
        let odd = ranks.find(|&rank| scoreboard.place(rank) != scoreboard.place(0))?;
        let [first, other] =
            [0, odd].map(|local_rank| match (scoreboard.place(local_rank), rank_table.local[local_rank]) {
                (Some((slot, offset)), rank) => format!("offset {offset} of window {slot} on rank {rank}"),
                (None, rank) => format!("no window that peers can read on rank {rank}"),
            });
        let message = format!(
            "call {number} on communicator {:?}, {}, needs its buffer at one place on all ranks, but has {first} and {other}",
            rank_table.name, pending.call
        );
        Some(of_copy_engines(Failure::new(FailureKind::InvalidUsage, vec![rank_table.local[odd]], message)))
    }

    /// A peer at a barrier has finished all its earlier kernels. If one of this rank's still misses it, neither can go on.
    fn look_for_disagreement(&mut self) {
        let has_begun = self.barrier > 1 || !matches!(self.awaited, Awaited::OwnStream);
        let behind = self.scoreboard.short_of(Progress::new(self.ended + u64::from(has_begun) + 1, 1, 2));
        let mut ahead = (0..self.scoreboard.ranks).filter(|&rank| !behind.contains(rank));
        let Some((peer, (number, call))) =
            ahead.find_map(|peer| Some((peer, self.device_status.kernel_awaiting(peer)?)))
        else {
            return;
        };
        match self.suspect {
            Some((earlier, since)) if earlier == number && since.elapsed() > DISAGREEMENT_TIME => {
                let (rank_table, rank) = (&self.health.rank_table, self.scoreboard.rank);
                let message = format!(
                    "on communicator {:?}, rank {rank} runs {call} as a kernel, but rank {peer} runs {} on the copy \
                     engines: ranks must make the same call with the same CTA policy, all or none with windows, \
                     and all or none in a graph",
                    rank_table.name,
                    self.scoreboard.call(peer)
                );
                let ranks = vec![rank.min(peer), rank.max(peer)];
                self.health.control_block.fail(Failure::new(FailureKind::InvalidUsage, ranks, message));
            }
            Some((earlier, _)) if earlier == number => {}
            _ => self.suspect = Some((number, Instant::now())),
        }
    }

    /// Leaves the present call and all later ones to the abandoner, with the present one's last barrier still shut.
    fn give_up(&mut self) {
        if let Some((call, (later, abandoner))) = self.present.take().zip(self.intake.take()) {
            self.scoreboard.give_up(self.ended + 1);
            abandoner.start(call, later);
        }
    }

    fn take_call(&mut self) {
        if self.present.is_none() {
            self.present = self.intake.as_ref().and_then(|(calls, _)| calls.try_recv().ok());
        }
    }
}

impl Task for StreamBarriers {
    fn poll(&mut self, port: &mut TaskPort<'_>, has_moved: bool) -> bool {
        self.take_call();
        let Some(mut call) = self.present.take() else {
            if self.intake.is_some() && self.moved_at.elapsed() > LONG {
                self.moved_at = Instant::now();
                self.look_for_disagreement();
            }
            return false;
        };
        let has_advanced = self.advance(port, &mut call);
        if has_moved || matches!(has_advanced, Ok(true)) {
            self.moved_at = Instant::now();
        }
        if self.barrier > call.barriers {
            (self.ended, self.barrier) = (self.ended + 1, 1);
            return true;
        }
        self.present = Some(call);
        has_advanced.unwrap_or_else(|Failed| {
            self.give_up();
            true
        })
    }
}

/// The rank is leaving.
impl Drop for StreamBarriers {
    fn drop(&mut self) {
        self.take_call();
        self.give_up();
    }
}

/// Calls on the copy engines have numbers of their own.
fn of_copy_engines(failure: Failure) -> Failure {
    Failure { message: format!("copy-engine {}", failure.message), ..failure }
}
