//! What a rank's watcher thread does on each tick: it relays news between the local communicator and the kernels, and
//! times waits.

mod deadlock;
mod hops;
mod kernel_needs;
mod stalls;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use hops::Hops;
use kernel_needs::KernelNeeds;
use oxccl_bootstrap::{LocalComm, Mismatch, Wait, Waiting};
use oxccl_gpu::{DeviceStatus, KernelWait};
use oxccl_plan::{Fingerprint, RankSet};
use stalls::Timer;
pub use stalls::{Cause, Stall, Watch, Watched, Watches};

use crate::config::log::logged;
use crate::config::settings::Settings;
use crate::health::explain::in_job;
use crate::health::notes::Note;
use crate::health::waits::{Need, Waiter};
use crate::health::{Health, Occasion, WAIT_FOR_CAUSE};
use crate::memory::buffers::Mapper;
use crate::memory::retirements::Retirements;
use crate::memory::windows::Windows;

/// How long a program has to read the error of a failed GPU call.
const TIME_TO_READ_ERROR: Duration = Duration::from_secs(10);
/// A waiting kernel says so many times a tick, unless its process is between turns on the GPU.
const SILENCE_OF_A_WAITING_KERNEL: Duration = Duration::from_millis(200);
/// How long a failed zero-copy call waits for a peer's kernel to let go of its buffers. Kernels run on while their
/// process is stopped, so one that takes longer is on a GPU that has hung; and those of a dead process end with it.
const WAIT_FOR_KERNELS: Duration = Duration::from_secs(5);
const WAIT_FOR_DEAD_KERNELS: Duration = Duration::from_millis(100);
/// How long the ranks on all hosts have to say that they have reached a call.
const WAIT_FOR_ARRIVALS: Duration = Duration::from_millis(300);

pub struct Watchdog {
    health: Arc<Health>,
    /// None during set-up.
    retirements: Option<Arc<Retirements>>,
    mapper: Option<Arc<Mapper>>,
    settings: Settings,
    /// The wait that a kernel last told of, and when.
    kernel_wait: Option<(Wait, Instant)>,
    /// The ranks that had not come to that call, if it is a collective of one rack.
    latecomers: Vec<usize>,
    kernel_needs: KernelNeeds,
    failed_at: Option<Instant>,
    lost_a_call_at: Option<Instant>,
    warned_of: Option<(u64, u64)>,
    stalls: Timer,
}

impl Watchdog {
    /// Watches the local communicator from now on, in place of any earlier watchdog.
    pub fn start(local: &LocalComm, health: Arc<Health>, windows: Option<&Windows>, settings: Settings) {
        if windows.is_some() {
            deadlock::register(&health);
        }
        let mut watchdog = Self {
            health,
            retirements: windows.map(|windows| windows.retirements.clone()),
            mapper: windows.and_then(|windows| windows.buffers.mapper()),
            settings,
            kernel_wait: None,
            latecomers: Vec::new(),
            kernel_needs: KernelNeeds::default(),
            failed_at: None,
            lost_a_call_at: None,
            warned_of: None,
            stalls: Timer::default(),
        };
        local.on_tick(Box::new(move |_| watchdog.tick()));
    }

    fn tick(&mut self) {
        let health = self.health.clone();
        self.settings.timeout = health.new_timeout.lock().take().or(self.settings.timeout);
        if let Some(device_status) = health.device_status.get() {
            self.relay(device_status);
            self.insist_on_lost_call();
        }
        if !health.control_block.has_failed() {
            if let Some(Mismatch { number, own, peer, theirs }) =
                health.control_plane.as_ref().and_then(|control_plane| control_plane.mismatch())
            {
                health.publish_mismatch(number, Fingerprint(own), peer, Fingerprint(theirs));
            } else if let Some(waiting) = health.control_block.waiting(health.local_rank) {
                self.time_wait(waiting);
            }
            self.time_stalls();
            for note in Note::take(&health.control_block, health.control_plane.as_deref()) {
                match note {
                    Note::Probe(probe) => deadlock::receive(&health, &probe),
                    Note::Invitation(from) => health.on_invitation.lock().iter().for_each(|hook| hook(from)),
                }
            }
            deadlock::tick(&health);
        }
        health.catch_up.get().inspect(|catch_up| catch_up(&health, Occasion::Tick));
        self.mapper.iter().for_each(Mapper::wake);
        self.retirements.iter().for_each(|retirements| retirements.sweep(&health.control_block));
    }

    fn relay(&mut self, device_status: &DeviceStatus) {
        let (health, local) = (&self.health, self.health.local_ranks(true));
        let on_host = |rank: usize| health.rank_table.local.binary_search(&rank).ok();
        health.publish_kernel_fault();
        if health.control_block.has_failed() {
            // The program may end as soon as its kernels have.
            health.log_lost_call();
            device_status.abort();
            let since_failure = self.failed_at.get_or_insert_with(Instant::now).elapsed();
            let is_dead = |rank| match (on_host(rank), &health.control_plane) {
                (Some(local_rank), _) => health.control_block.is_dead(local_rank),
                (None, plane) => plane.iter().any(|plane| plane.has_left(rank) && !plane.has_said_goodbye(rank)),
            };
            let patience = |rank| if is_dead(rank) { WAIT_FOR_DEAD_KERNELS } else { WAIT_FOR_KERNELS };
            device_status.excuse((0..local.len()).filter(|&peer| since_failure >= patience(local[peer])).collect());
        }
        device_status.set_left((0..local.len()).filter(|&peer| health.knows_to_have_left(local[peer])).collect());
        let started = health.note_started_kernel();
        let mut waits = device_status.take_waits();
        for wait in &mut waits {
            if !wait.is_remote {
                (wait.call, wait.peer) = (in_job(local, wait.call), local[wait.peer]);
            } else if health.port.get().is_some_and(|port| port.has_ended(wait.peer)) {
                device_status.set_ended(wait.peer);
            }
            wait.number = started.filter(|_| is_collective(wait.call)).unwrap_or(wait.number);
        }
        // Block 0 has a share of every call, and another block may only be waiting for its counterpart to get room.
        let needs = waits.iter().filter(|wait| wait.is_first_block).map(
            |&KernelWait { peer, number, call, is_remote, .. }| match is_remote {
                true => health.need_across(Waiter::Kernel, peer, number, call),
                false => Need { peer, number, call: call.0, detail: 0 },
            },
        );
        if let Some(needs) = self.kernel_needs.update(needs.collect()) {
            health.waits.show(Waiter::Kernel, "", needs);
        }
        // A collective comes ahead of a transfer, and then a rank of this host ahead of one on another.
        if let Some(first) = waits.iter().min_by_key(|wait| (!is_collective(wait.call), wait.is_remote, wait.kind)) {
            let alike = waits.iter().filter(|wait| !first.is_remote && !wait.is_remote && wait.kind == first.kind);
            let peers = BTreeSet::from_iter(alike.chain([first]).map(|wait| wait.peer));
            let missing = peers.iter().filter_map(|&peer| on_host(peer)).collect::<RankSet>().words()[0];
            let wait = Wait { number: first.number, call: first.call.0, missing };
            match peers.iter().find(|&&peer| on_host(peer).is_none()) {
                Some(&peer) => health.control_block.set_waiting_across(wait, peer),
                None => health.control_block.set_waiting(Some(wait)),
            }
            let awaits_arrivals = health.is_one_rack() && is_collective(first.call) && first.kind == 0;
            self.latecomers = peers.into_iter().filter(|_| awaits_arrivals).collect();
            self.kernel_wait = Some((wait, Instant::now()));
        } else if let Some((wait, _)) = self.kernel_wait.take_if(|(_, at)| at.elapsed() > SILENCE_OF_A_WAITING_KERNEL)
            // The host may have begun a wait of its own since.
            && health.control_block.waiting(health.local_rank).is_some_and(|shown| shown.wait == wait)
        {
            health.control_block.set_waiting(None);
        }
    }

    /// A stream runs on past a failed call, and some programs only replay a graph and never ask.
    fn insist_on_lost_call(&mut self) {
        if !self.health.has_lost_a_call() {
            return;
        }
        let lost_at = *self.lost_a_call_at.get_or_insert_with(Instant::now);
        if self.health.control_block.has_failed() || lost_at.elapsed() > WAIT_FOR_CAUSE {
            self.health.log_lost_call();
        }
        if self.settings.exits_on_unread_error
            && !self.health.is_acknowledged()
            && lost_at.elapsed() > TIME_TO_READ_ERROR
        {
            let failure = self.health.error();
            logged(|| {
                tracing::error!(
                    "ending the process, since it has not read this error for {TIME_TO_READ_ERROR:?} \
                     (OXCCL_ON_ERROR=return lets it run on): {failure}"
                );
            });
            // SAFETY: always sound. Exit handlers are skipped, since they could wait for the GPU or for peers.
            unsafe { libc::_exit(1) };
        }
    }

    fn time_stalls(&mut self) {
        let Health { rank_table, control_block, watches, .. } = &*self.health;
        let judged = watches.look().and_then(|stalls| self.stalls.judge(&stalls, rank_table, &self.settings));
        match judged {
            Ok(warnings) => warnings.iter().for_each(|warning| logged(|| tracing::warn!("{warning}"))),
            Err(failure) => drop(control_block.fail(failure)),
        }
    }

    fn time_wait(&mut self, mut waiting: Waiting) {
        let (Health { rank_table, control_block, local_rank, control_plane, .. }, wait) = (&*self.health, waiting.wait);
        // A kernel's wait is only known to have lasted until it last said so.
        waiting.age = waiting.age.saturating_sub(
            self.kernel_wait.filter(|(told, _)| *told == wait).map_or(Duration::ZERO, |(_, at)| at.elapsed()),
        );
        let identity = |wait: Wait| (wait.number, wait.call);
        let is_over = self.settings.timeout.is_some_and(|timeout| waiting.age >= timeout);
        let is_news =
            waiting.age >= self.settings.warn_after && self.warned_of.replace(identity(wait)) != Some(identity(wait));
        if !is_over && !is_news {
            return;
        }
        // One warning for the job: on one host, the lowest rank in the call speaks for all.
        let waits_here =
            |local_rank| control_block.waiting(local_rank).is_some_and(|other| identity(other.wait) == identity(wait));
        let (mut is_speaker, mut are_late) = (!(0..*local_rank).any(waits_here), false);
        if !self.latecomers.is_empty() && self.kernel_wait.is_some_and(|(told, _)| told == wait) {
            is_speaker = (0..rank_table.rank).all(|rank| self.latecomers.contains(&rank));
            (waiting.awaited, are_late) = (self.latecomers.clone(), true);
        } else if let Some(control_plane) = control_plane.as_ref().filter(|_| involves_all_hosts(wait))
            && let Some(arrivals) = control_plane.arrivals(wait.number, wait.call, WAIT_FOR_ARRIVALS)
        {
            if !waits_here(*local_rank) || control_block.has_failed() {
                return;
            }
            is_speaker = arrivals.is_speaker;
            if !arrivals.missing.is_empty() {
                (waiting.awaited, are_late) = (arrivals.missing, true);
            }
        }
        if is_over {
            control_block.fail(rank_table.delay(control_block, waiting, are_late));
        } else if is_speaker {
            logged(|| tracing::warn!("{}", rank_table.delay(control_block, waiting, are_late)));
        }
    }
}

/// Not so a message, a signal, or a step of this host's local communicator.
fn involves_all_hosts(wait: Wait) -> bool {
    if wait.call == 0 { wait.missing == 0 } else { is_collective(Fingerprint(wait.call)) }
}

/// Or a group of them.
fn is_collective(call: Fingerprint) -> bool {
    Need { call: call.0, ..Need::default() }.pairwise().is_none()
}
