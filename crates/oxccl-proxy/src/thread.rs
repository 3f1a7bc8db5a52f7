//! The progress thread: when it spins, naps and sleeps, and what wakes it.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use oxccl_bootstrap::ControlPlane;
use oxccl_os::{Alarm, Doorbell};
use parking_lot::{Mutex, MutexGuard};

use crate::worker::Worker;

/// How long after its last work a thread polls without a pause, and then with yields.
const SPIN: Duration = Duration::from_micros(30);
pub const ALERT: Duration = Duration::from_millis(2);
/// A kernel cannot wake a thread, so while one could come it looks this often; and less often after an idle second.
pub const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];
/// How often it looks at the rails otherwise, so that no sender waits for ever behind a full socket.
const SLEEP: Duration = Duration::from_millis(20);

/// What any thread may tell or ask the proxy, without a lock. It keeps nothing else of the proxy alive.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Signals>);

pub struct Signals {
    doorbell: Doorbell,
    is_asleep: AtomicBool,
    /// Set when a kernel is enqueued, and cleared by the thread.
    is_alerted: AtomicBool,
    /// Set when the thread's list of what to sleep on may be stale.
    is_stale: AtomicBool,
    /// Set by a rank that leaves, and cleared by the thread once it has nothing more to send.
    is_flushing: AtomicBool,
    pub is_stopped: AtomicBool,
    holds: AtomicUsize,
    pub has_eager_kernels: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    /// How often callers have polled.
    pub polls: AtomicU64,
    ended: Arc<[AtomicBool]>,
    is_watched: Box<[AtomicBool]>,
    control_plane: Option<Arc<ControlPlane>>,
}

/// While there is one, the progress thread looks for kernels' requests.
pub struct KernelsExpected(Handle);

impl Drop for KernelsExpected {
    fn drop(&mut self) {
        self.0.0.holds.fetch_sub(1, SeqCst);
    }
}

impl Handle {
    pub(crate) fn new(worker: &Worker) -> std::io::Result<Self> {
        Ok(Self(Arc::new(Signals {
            doorbell: Doorbell::new()?,
            is_asleep: false.into(),
            is_alerted: false.into(),
            is_stale: false.into(),
            is_flushing: false.into(),
            is_stopped: false.into(),
            holds: 0.into(),
            has_eager_kernels: OnceLock::new(),
            polls: 0.into(),
            ended: worker.ended.clone(),
            is_watched: worker.ended.iter().map(|_| false.into()).collect(),
            control_plane: worker.setup.control_plane.clone(),
        })))
    }

    /// Has the thread spin. It makes a system call only if the thread is asleep.
    #[inline]
    pub fn kernel_enqueued(&self) {
        self.0.is_alerted.store(true, SeqCst);
        self.0.ring();
    }

    /// For kernels that can start at any time, as those of a graph do.
    pub fn expect_kernels(&self) -> KernelsExpected {
        self.0.holds.fetch_add(1, SeqCst);
        self.kernel_enqueued();
        KernelsExpected(self.clone())
    }

    /// Waits, for at most `patience`, until the puts that kernels have posted are done or never will be.
    pub fn await_puts(&self, patience: Duration) {
        let (signals, started) = (&self.0, Instant::now());
        signals.is_flushing.store(true, SeqCst);
        signals.wake();
        while signals.is_flushing.load(SeqCst) && !signals.is_stopped.load(SeqCst) && started.elapsed() < patience {
            std::thread::sleep(NAPS[0]);
        }
    }

    /// Whether `peer` has left or died, and all that it ever sent has been delivered. Ask this before the last look at
    /// a signal. The first call starts to watch the peer, so keep it for waits that have been long.
    pub fn has_ended(&self, peer: usize) -> bool {
        if let Some(plane) = self.0.control_plane.as_ref().filter(|_| !self.0.is_watched[peer].swap(true, Relaxed)) {
            plane.watch(peer);
        }
        self.0.ended[peer].load(Acquire)
    }
}

/// What to sleep on. It holds descriptors by number, since one that is closed meanwhile only ends the sleep.
#[derive(Default)]
pub struct Alarms(Vec<libc::pollfd>, Option<Duration>);

impl Alarms {
    fn add(&mut self, (descriptor, events): Alarm<'_>) {
        self.0.push(libc::pollfd { fd: descriptor.as_raw_fd(), events: events.bits() as _, revents: 0 });
    }

    /// The worker must take one more step before the sleep.
    pub fn set(&mut self, worker: &mut Worker, with_rails: bool) {
        self.0.clear();
        self.1 = (!worker.halt_if_failed()).then(|| worker.peers.alarms(with_rails, &mut |it| self.add(it))).flatten();
    }

    /// Says whether an alarm has gone off, or a connection has slept for as long as it may.
    pub fn sleep(&mut self, limit: Duration) -> bool {
        let limit = self.1.map_or(limit, |longest| longest.min(limit));
        let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
        // SAFETY: the list is that long.
        unsafe {
            libc::ppoll(self.0.as_mut_ptr(), self.0.len() as _, &limit, std::ptr::null()) != 0 || self.1.is_some()
        }
    }
}

/// Lets others run, once a spin has found nothing to do for a while.
pub fn pause(idle: Duration) {
    if idle < SPIN { std::hint::spin_loop() } else { std::thread::yield_now() }
}

impl Signals {
    fn ring(&self) {
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            self.doorbell.ring();
        }
    }

    /// Has the thread take a step.
    pub fn wake(&self) {
        self.is_stale.store(true, SeqCst);
        self.ring();
    }

    pub fn may_get_kernels(&self) -> bool {
        self.holds.load(SeqCst) > 0 || self.has_eager_kernels.get().is_some_and(|has_any| has_any())
    }

    pub fn serve(&self, shared: &Mutex<Worker>) {
        // The default slack would double a nap.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
        let (mut worker, mut alarms, mut busy_at) = (shared.lock(), Alarms::default(), None::<Instant>);
        worker.setup.gpu.iter().for_each(|gpu| gpu.adopt_thread());
        while !self.is_stopped.load(SeqCst) {
            if self.is_alerted.load(Relaxed) && self.is_alerted.swap(false, SeqCst) {
                busy_at = Some(Instant::now());
            }
            if self.is_flushing.load(SeqCst) {
                worker.step();
                self.is_flushing.store(worker.peers.is_sending() && !worker.halt_if_failed(), SeqCst);
            }
            let idle = busy_at.map_or(Duration::MAX, |since| since.elapsed());
            if idle < ALERT {
                worker.is_spinning = true;
                let has_worked = worker.step();
                worker.is_spinning = false;
                if has_worked {
                    busy_at = Some(Instant::now());
                    MutexGuard::bump(&mut worker);
                } else {
                    MutexGuard::unlocked_fair(&mut worker, || pause(idle));
                }
                continue;
            }

            // This is asked before the step, since a kernel may post its last request and end at any time.
            let may_get_kernels = self.may_get_kernels() && !worker.halt_if_failed();
            let with_rails = may_get_kernels || worker.peers.is_sending();
            self.is_stale.store(false, SeqCst);
            (worker.peers.has_changed, worker.peers.has_served_users) = (false, false);
            alarms.set(&mut worker, with_rails);
            alarms.add(self.doorbell.alarm());
            if worker.step() {
                // What comes early for a collective on the CPU is no reason to take a core from its caller.
                if may_get_kernels || worker.peers.has_served_users {
                    busy_at = Some(Instant::now());
                }
                MutexGuard::bump(&mut worker);
                continue;
            }
            let nap = match worker.awaits_gpu() && !worker.halt_if_failed() {
                true => Some(NAPS[0]),
                false => may_get_kernels.then(|| NAPS[usize::from(idle.as_secs() > 0)]),
            };
            MutexGuard::unlocked(&mut worker, || self.sleep(&mut alarms, nap, shared));
        }
    }

    fn sleep(&self, alarms: &mut Alarms, nap: Option<Duration>, shared: &Mutex<Worker>) {
        self.is_asleep.store(true, SeqCst);
        while !self.is_alerted.load(SeqCst) && !self.is_stale.load(SeqCst) {
            let polls = self.polls.load(Relaxed);
            let has_rung = alarms.sleep(nap.unwrap_or(SLEEP));
            // A caller that polls does the thread's work.
            if has_rung || nap.is_some() || self.polls.load(Relaxed) == polls && !shared.is_locked() {
                break;
            }
        }
        self.is_asleep.store(false, SeqCst);
        if alarms.0.last().is_some_and(|doorbell| doorbell.revents != 0) {
            self.doorbell.clear();
        }
    }
}
