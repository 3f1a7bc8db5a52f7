//! Measures a job by looking at its control blocks many times a second, so that its calls need to time nothing.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use oxccl_bootstrap::status::{LiveComm, RankStatus, Search};
use oxccl_plan::Fingerprint;
use serde::Serialize;

use crate::output;

const PAUSE: Duration = Duration::from_micros(500);

/// One rank's figures. Rates are for the last period, and the rest since the watch began.
#[derive(Clone, Copy, Serialize)]
pub struct Pace {
    calls_per_second: f64,
    bytes_per_second: f64,
    /// The collectives in which it was seen to be the only rank missing, and those in which any rank was.
    times_last: u64,
    times_seen: u64,
    pub share_of_time_last: f64,
}

#[derive(Clone, Default)]
struct Tally {
    call_count: u64,
    /// In this period.
    calls: u64,
    bytes: f64,
    times_last: u64,
    looks_last: u64,
}

#[derive(Default)]
struct CommTally {
    ranks: Vec<Tally>,
    looks: u64,
    /// The last rank that was seen alone to be missing, and from which call.
    latest: Option<(usize, u64)>,
}

#[derive(Default)]
pub struct Watch {
    comms: BTreeMap<u64, CommTally>,
    period: Duration,
}

impl Watch {
    /// Looks for a `period` at the communicators that `is_shown` picks.
    pub fn observe(&mut self, search: Search, is_shown: impl Fn(u64) -> bool, period: Duration) {
        let (statuses, started) = (search.comms(), Instant::now());
        let with_status = |live: LiveComm| Some((statuses.iter().find(|it| it.instance == live.instance())?, live));
        let comms: Vec<_> =
            search.into_live().filter(|live| is_shown(live.instance())).filter_map(with_status).collect();
        self.comms.retain(|&instance, _| is_shown(instance));
        for (status, live) in &comms {
            let ranks = &mut self.comms.entry(status.instance).or_default().ranks;
            ranks.resize(status.ranks.len(), Tally::default());
            for (index, rank) in ranks.iter_mut().enumerate() {
                (rank.call_count, rank.calls, rank.bytes) = (live.calls(index).0, 0, 0.0);
            }
        }
        while started.elapsed() < period {
            std::thread::sleep(if comms.is_empty() { period } else { PAUSE });
            for (status, live) in &comms {
                self.comms.entry(status.instance).or_default().look(live, &status.ranks, status.size);
            }
        }
        self.period = started.elapsed();
    }

    pub fn pace(&self, instance: u64, index: usize) -> Option<Pace> {
        let (comm, seconds) = (self.comms.get(&instance)?, self.period.as_secs_f64());
        let rank = comm.ranks.get(index)?;
        Some(Pace {
            calls_per_second: rank.calls as f64 / seconds,
            bytes_per_second: rank.bytes / seconds,
            times_last: rank.times_last,
            times_seen: comm.ranks.iter().map(|rank| rank.times_last).sum(),
            share_of_time_last: rank.looks_last as f64 / comm.looks.max(1) as f64,
        })
    }
}

impl CommTally {
    fn look(&mut self, live: &LiveComm, ranks: &[RankStatus], size: usize) {
        self.looks += 1;
        let late = if ranks[0].has_gpu { awaited_by_kernels(live, ranks.len()) } else { behind(live, ranks.len()) };
        if let Some((index, _)) = late {
            self.ranks[index].looks_last += 1;
            self.ranks[index].times_last += u64::from(std::mem::replace(&mut self.latest, late) != late);
        }
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            let (count, recent) = live.calls(index);
            let new = count.saturating_sub(std::mem::replace(&mut rank.call_count, count));
            // The recent calls stand for any that have come and gone since the last look.
            let seen = &recent[recent.len().saturating_sub(new as usize)..];
            let bytes = seen.iter().filter_map(|&call| Fingerprint(call).call()).map(|call| call.size(size) as f64);
            rank.bytes += bytes.sum::<f64>() * new as f64 / seen.len().max(1) as f64;
            rank.calls += new;
        }
    }
}

/// The one rank that has not started a collective that all others have, and that collective.
fn behind(live: &LiveComm, ranks: usize) -> Option<(usize, u64)> {
    let counts = Vec::from_iter((0..ranks).map(|index| live.collectives(index)));
    let (index, &least) = counts.iter().enumerate().min_by_key(|&(_, count)| count)?;
    // A rank that was read early seems behind those that were read later.
    let is_alone = ranks > 1 && counts.iter().filter(|&&count| count == least).count() == 1;
    (is_alone && live.collectives(index) == least).then_some((index, least))
}

/// Threads run ahead of their GPUs, so only kernels know who is late. Each rank shows its last long wait for a while.
fn awaited_by_kernels(live: &LiveComm, ranks: usize) -> Option<(usize, u64)> {
    let waits = (0..ranks).filter_map(|index| live.waiting(index)).filter(|it| it.wait.missing.count_ones() == 1);
    let newest = waits.min_by_key(|waiting| waiting.age)?.wait;
    Some((newest.missing.trailing_zeros() as usize, newest.number)).filter(|&(index, _)| index < ranks)
}

impl fmt::Display for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, percent) = (output::bytes(self.bytes_per_second as u64), 100.0 * self.share_of_time_last);
        write!(f, "{:.1} calls/s, {bytes}/s; ", self.calls_per_second)?;
        write!(f, "last in {} of {} calls seen, and for {percent:.1}% of the time", self.times_last, self.times_seen)
    }
}
