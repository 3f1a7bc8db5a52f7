//! Work that is outside any call's wait, and so can be held up unseen: puts, gets and signals, and the hops that
//! collectives over GIN make of them.
//!
//! Whoever carries it out only says what is held up. The watchdog alone warns of that, and times it out.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Failure, FailureKind};
use parking_lot::Mutex;

use crate::config::settings::Settings;
use crate::health::explain::RankTable;

/// What is held up.
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    /// Nothing moves on the connection to a peer.
    Connection { peer: usize },
    /// A driver can put a copy behind a launch that follows the very kernel that waits for the copy.
    Copy,
    /// A NIC or a copy engine does not end what kernels have posted for a peer.
    Queue { peer: usize },
    /// A collective over GIN waits for a peer's signal.
    Hop { peer: usize },
}

#[derive(Clone, Copy, Debug)]
pub struct Stall {
    cause: Cause,
    /// It also tells one stall from the next.
    since: Instant,
    /// As last seen. An observer that is itself held up may have missed its end.
    age: Duration,
}

impl Stall {
    /// One that still lasts now.
    pub fn new(cause: Cause, since: Instant) -> Self {
        Self::until(cause, since, Instant::now())
    }

    /// One that was last seen then.
    pub fn until(cause: Cause, since: Instant, last_seen: Instant) -> Self {
        Self { cause, since, age: last_seen - since }
    }

    fn explain(&self, rank_table: &RankTable) -> Failure {
        let (Self { cause, age, .. }, rank) = (*self, rank_table.rank);
        let own = rank_table.name_ranks(&[rank]);
        let (blamed, what) = match cause {
            Cause::Connection { peer } => (peer, format!("has not taken the puts or gets of {own} for {age:.1?}")),
            Cause::Hop { peer } => {
                (peer, format!("has not sent {own} its next part of a collective over GIN for {age:.1?}"))
            }
            Cause::Copy => (
                rank,
                format!(
                    "has waited {age:.1?} for its GPU to do a copy for a put, get or signal. A kernel may wait for the \
                     copy while the program frees memory or loads a kernel: set CUDA_MODULE_LOADING=EAGER. Or the two may \
                     share a queue: raise CUDA_DEVICE_MAX_CONNECTIONS, or GPU_MAX_HW_QUEUES on AMD"
                ),
            ),
            Cause::Queue { peer } => (
                rank,
                format!(
                    "has waited {age:.1?} for its NIC or copy engine to end its puts or gets to {}",
                    rank_table.name_ranks(&[peer])
                ),
            ),
        };
        Failure::new(FailureKind::Timeout, vec![blamed], format!("{} {what}", rank_table.describe(blamed)))
    }
}

/// What the watchdog looks at on each tick. It must not block.
pub trait Watched: Send {
    /// The oldest stall, or an error that fails the communicator.
    fn look(&mut self) -> Result<Option<Stall>, Failure>;
}

/// For a thread that looks by itself, and leaves what it has seen.
impl Watched for Stall {
    fn look(&mut self) -> Result<Option<Stall>, Failure> {
        Ok(Some(*self))
    }
}

impl<T: Watched> Watched for Option<T> {
    fn look(&mut self) -> Result<Option<Stall>, Failure> {
        self.as_mut().map_or(Ok(None), T::look)
    }
}

/// A place that is watched until it is dropped. The watchdog holds nothing of what has been taken out of it.
pub type Watch<T> = Arc<Mutex<Option<T>>>;

/// All that one rank has watched.
#[derive(Default)]
pub struct Watches(Mutex<Vec<Weak<Mutex<dyn Watched>>>>);

impl Watches {
    pub fn add<T: Watched + 'static>(&self, watched: Option<T>) -> Watch<T> {
        let watch = Arc::new(Mutex::new(watched));
        self.0.lock().push(Arc::downgrade(&watch) as _);
        watch
    }

    pub(super) fn look(&self) -> Result<Vec<Stall>, Failure> {
        let mut watches = self.0.lock();
        watches.retain(|watch| watch.strong_count() > 0);
        watches.iter().filter_map(|watch| watch.upgrade()?.lock().look().transpose()).collect()
    }
}

/// Remembers which stalls have been warned of.
#[derive(Default)]
pub(super) struct Timer(Vec<Instant>);

impl Timer {
    /// The warnings that are due, or the failure if time has run out.
    pub fn judge(
        &mut self,
        stalls: &[Stall],
        rank_table: &RankTable,
        settings: &Settings,
    ) -> Result<Vec<Failure>, Failure> {
        let oldest = stalls.iter().max_by_key(|stall| stall.age);
        if let Some(stall) = oldest.filter(|stall| settings.timeout.is_some_and(|timeout| stall.age >= timeout)) {
            return Err(stall.explain(rank_table));
        }
        let long = stalls.iter().filter(|stall| stall.age >= settings.warn_after);
        let warned_of = std::mem::replace(&mut self.0, long.clone().map(|stall| stall.since).collect());
        Ok(long.filter(|stall| !warned_of.contains(&stall.since)).map(|stall| stall.explain(rank_table)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Communicator, Config, Device, ErrorKind, UniqueId, raw};

    const SECOND: Duration = Duration::from_secs(1);

    fn alone(timeout: Option<Duration>) -> Communicator {
        let mut config = Config::new().device(Device::Cpu);
        raw::settings_of(&mut config).timeout = timeout;
        Communicator::new(&UniqueId::local().unwrap(), 0, 1, config).unwrap()
    }

    #[test]
    fn every_kind_of_stall_is_warned_of_once_and_times_out() {
        let (comm, start) = (alone(None), Instant::now());
        let settings = Settings { warn_after: 2 * SECOND, timeout: Some(5 * SECOND), ..Settings::default() };
        for cause in [Cause::Connection { peer: 0 }, Cause::Copy, Cause::Queue { peer: 0 }, Cause::Hop { peer: 0 }] {
            let mut timer = Timer::default();
            let mut judge = |ages: &[u32]| {
                let stall = |(later, &age)| Stall { cause, since: start + later * SECOND, age: age * SECOND };
                let stalls: Vec<_> = (0..).zip(ages).map(stall).collect();
                let judged = timer.judge(&stalls, &comm.0.health.rank_table, &settings);
                judged.map(|warnings| warnings.len()).map_err(|failure| failure.kind)
            };
            let outcomes = [judge(&[1]), judge(&[2, 1]), judge(&[3, 2]), judge(&[4, 3]), judge(&[5, 4])];
            assert_eq!(outcomes, [Ok(0), Ok(1), Ok(1), Ok(0), Err(FailureKind::Timeout)], "{cause:?}");
        }
    }

    #[test]
    fn the_proxys_wait_times_out_only_as_far_as_it_has_seen_it() {
        let timeout = Duration::from_secs(1);
        let comm = alone(Some(timeout));
        let since = Instant::now();
        let seen_now = || Stall::new(Cause::Connection { peer: 0 }, since);
        let watch = comm.0.health.watches.add(Some(seen_now()));
        std::thread::sleep(timeout * 5 / 4);
        comm.check().unwrap();

        *watch.lock() = Some(seen_now());
        let naps = std::iter::repeat_n(Duration::from_millis(10), 3000).map(std::thread::sleep);
        let error = naps.filter_map(|()| comm.check().err()).next().expect("the stall is noticed");
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.to_string().contains("has not taken the puts or gets of rank 0"), "{error}");
    }
}
