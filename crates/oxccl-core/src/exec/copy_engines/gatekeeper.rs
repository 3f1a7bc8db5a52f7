//! The thread that opens a rank's gates: once the ranks' calls agree and all streams have come, or after a failure.
//!
//! Until a call fails it never calls the driver, so nothing that the program does there can hold it up.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::driver::{self, Device};
use oxccl_gpu::{DeviceStatus, Engine, Parcel};
use oxccl_plan::{Fault, Fingerprint, RankSet};

use super::rail::{Failed, Rail};
use super::scoreboard::{Place, Progress, Scoreboard};
use crate::exec::check::Span;
use crate::health::Health;

/// How long a wait only yields, and how long it then sleeps between looks.
const YIELD_TIME: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_micros(100);
/// How often an idle thread looks for a peer that waits at a gate in vain.
const IDLE_TICK: Duration = Duration::from_millis(100);
/// How long a kernel must miss a peer that is at a gate, to rule out that it has merely not seen it yet.
const DISAGREEMENT_TIME: Duration = Duration::from_millis(500);
/// A fill can be queued behind the very stream that it must precede, so the last gate waits no longer for it.
const POISON_PATIENCE: Duration = Duration::from_secs(2);

/// A call that is in a stream.
pub struct Pending {
    pub call: Fingerprint,
    pub place: Place,
    /// In an all-to-all-v, the send to each rank and then the receive from each.
    pub transfers: Vec<Fingerprint>,
    pub outputs: Vec<Span>,
    /// The number of the gate ahead of the call's own.
    pub gate_before: u32,
    pub gates: u32,
    pub parcels: Vec<Parcel>,
}

pub struct Gatekeeper {
    scoreboard: Scoreboard,
    /// If the communicator spans hosts.
    rail: Option<Rail>,
    health: Arc<Health>,
    device_status: Arc<DeviceStatus>,
    device: Arc<dyn Device>,
    /// Dead once the engine knows that its streams run nothing more.
    engine: Weak<()>,
    /// How many calls the stream has begun.
    number: u64,
    /// The present call, as waits and messages name it.
    label: (u64, Fingerprint),
    /// A kernel of this rank's that has been seen to wait for a peer at a gate, and since when.
    suspect: Option<(u64, Instant)>,
    can_poison: bool,
}

impl Gatekeeper {
    /// The thread ends when the sender is dropped and its calls are through.
    pub fn start(
        scoreboard: Scoreboard,
        rail: Option<Rail>,
        health: Arc<Health>,
        engine: &Engine,
    ) -> std::io::Result<Sender<Pending>> {
        let (alive, (sender, calls)) = (Arc::new(()), mpsc::channel());
        let (device_status, device) = (engine.device_status().clone(), engine.device().clone());
        let weak = Arc::downgrade(&alive);
        engine.keep_for_graphs(Box::new(alive));
        let keeper = Self {
            scoreboard,
            rail,
            health,
            device_status,
            device,
            engine: weak,
            number: 0,
            label: Default::default(),
            suspect: None,
            can_poison: true,
        };
        oxccl_os::spawn("oxccl-copies", move || keeper.run(&calls)).map(|_| sender)
    }

    fn run(mut self, calls: &Receiver<Pending>) {
        loop {
            match calls.recv_timeout(IDLE_TICK) {
                Ok(pending) => {
                    let number = self.number + 1;
                    if self.serve(number, &pending).is_none() {
                        self.abandon(number, &pending);
                    }
                }
                Err(RecvTimeoutError::Timeout) => self.look_for_disagreement(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Gives nothing if the call has failed, with its last gate still shut.
    fn serve(&mut self, number: u64, pending: &Pending) -> Option<()> {
        let mut parcels = pending.parcels.iter().peekable();
        for gate in 1..=pending.gates {
            let own_gate = pending.gate_before.wrapping_add(gate);
            self.wait(number, |keeper, _| Some(keeper.device_status.is_at_gate(own_gate)))?;
            if gate == 1 {
                self.number = number;
                self.label = self.rail.as_mut().map_or((number, pending.call), |rail| rail.begin(pending.call));
                self.scoreboard.show_call(
                    pending.call,
                    pending.place,
                    &pending.transfers[..pending.transfers.len() / 2],
                );
            }
            let progress = Progress::new(number, gate, pending.gates);
            self.scoreboard.reach(progress);
            self.wait(number, |keeper, is_long| keeper.have_all_come(progress, is_long))?;
            if let Some(failure) = (gate == 1).then(|| self.compare(pending)).flatten() {
                self.health.control_block.fail(failure);
                return None;
            }
            if self.scoreboard.is_given_up(number) {
                return None;
            }
            self.exchange(parcels.next_if(|parcel| parcel.gate == gate))?;
            self.device_status.open_gates(own_gate);
        }
        Some(())
    }

    /// Starts a gate's parcel, and waits for the one before.
    fn exchange(&mut self, parcel: Option<&Parcel>) -> Option<()> {
        let Some(earlier) = self.rail.as_ref().map(|rail| rail.posted) else { return Some(()) };
        if let Some(parcel) = parcel {
            self.wait_across(Rail::connect)?;
            // SAFETY: the stream leaves these slots alone until the next gate, and they are never freed.
            unsafe { self.rail.as_mut()?.post(parcel) };
        }
        self.wait_across(|rail, health| rail.poll(health, earlier))
    }

    /// Polls until `awaited` gives no more peer.
    fn wait_across(&mut self, awaited: impl Fn(&mut Rail, &Health) -> Result<Option<usize>, Failed>) -> Option<()> {
        let mut is_shown = false;
        self.wait(self.number, |Self { rail, health, label, .. }, is_long| {
            let peer = awaited(rail.as_mut()?, health).ok()?;
            match peer.filter(|_| is_long) {
                Some(peer) => health.waiting_across(label.0, label.1, peer),
                None if is_shown => health.resumed(),
                None => {}
            }
            is_shown = is_long;
            Some(peer.is_none())
        })
    }

    /// Polls until `is_done`, which is told whether the wait has been long, and keeps parcels moving. Gives nothing if
    /// it must end sooner.
    fn wait(&mut self, number: u64, mut is_done: impl FnMut(&mut Self, bool) -> Option<bool>) -> Option<()> {
        let mut since = Instant::now();
        loop {
            let is_long = since.elapsed() > YIELD_TIME;
            if is_done(self, is_long)? {
                return Some(());
            }
            if self.device_status.is_aborted()
                || self.health.control_block.has_failed()
                || self.scoreboard.is_given_up(number)
            {
                return None;
            }
            if self.rail.as_mut().map_or(Ok(false), |rail| rail.has_moved(&self.health)).ok()? {
                since = Instant::now();
            } else if is_long {
                self.look_for_disagreement();
                std::thread::sleep(NAP);
            } else {
                std::thread::yield_now();
            }
        }
    }

    fn have_all_come(&self, progress: Progress, is_long: bool) -> Option<bool> {
        // What a rank showed before it left counts, so this is read first.
        let left = if is_long { self.health.left() } else { RankSet::default() };
        let (missing, (number, call)) = (self.scoreboard.short_of(progress), self.label);
        if let Some(peer) = missing.iter().find(|&peer| left.contains(peer)) {
            self.health.publish(&Fault::PeerLeft { peer, call });
            return None;
        }
        if is_long {
            self.device_status.note_wait(number, call, missing);
        }
        Some(missing.is_empty())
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

    /// A peer at a gate has finished all its earlier kernels. If one of this rank's still misses it, neither can go on.
    fn look_for_disagreement(&mut self) {
        let behind = self.scoreboard.short_of(Progress::new(self.number + 1, 1, 2));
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

    /// Lets the copies run, since nothing can withdraw them, and then overwrites what they have left.
    fn abandon(&mut self, number: u64, pending: &Pending) {
        self.number = number;
        self.scoreboard.give_up(number);
        self.device_status.give_up();
        self.rail = None;
        let last_gate = pending.gate_before.wrapping_add(pending.gates);
        self.device_status.open_gates(last_gate.wrapping_sub(1));
        while !self.device_status.is_at_gate(last_gate) {
            if self.engine.strong_count() == 0 {
                return;
            }
            std::thread::sleep(NAP);
        }
        if self.can_poison {
            let (device, outputs, (done, outcome)) = (self.device.clone(), pending.outputs.clone(), mpsc::channel());
            // The driver may block a thread until the stream moves on.
            let filler = std::thread::Builder::new().spawn(move || done.send(poison(&*device, &outputs)));
            self.can_poison = filler.is_ok() && outcome.recv_timeout(POISON_PATIENCE) == Ok(Ok(()));
        }
        self.device_status.open_gates(last_gate);
    }
}

/// Calls on the copy engines have numbers of their own.
fn of_copy_engines(failure: Failure) -> Failure {
    Failure { message: format!("copy-engine {}", failure.message), ..failure }
}

fn poison(device: &dyn Device, outputs: &[Span]) -> driver::Result<()> {
    let stream = device.create_stream()?;
    // SAFETY: this stream is owned here, and the outputs' call is held at its last gate. Only a fill that the driver
    // delays beyond `POISON_PATIENCE` lands behind the call, in the windows of a communicator that has failed.
    unsafe {
        let filled =
            outputs.iter().try_for_each(|output| device.fill(output.address as u64, 0xff, output.bytes, stream));
        filled.and(device.synchronize(stream)).and(device.destroy_stream(stream))
    }
}
