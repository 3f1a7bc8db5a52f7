//! The thread that carries out puts, gets and signals: over wires, and with the GPU's copy engines.
//!
//! - **The receiver's proxy writes the receiver's memory**, after checking every place against its own windows.
//! - **All that goes to one peer arrives in order**, so a signal vouches for every put before it.
//! - **Whoever waits for the proxy also drives it**, so a call on host memory costs no change of thread.

mod contact;
mod engines;
mod memory;
mod queue;
mod stream;
mod worker;

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use memory::{Miss, Region, place, split};
use oxccl_bootstrap::Failure;
use oxccl_gpu::device_api::Descriptor;
use oxccl_os::Bell;
use parking_lot::{Mutex, MutexGuard};
pub use queue::{Carrier, Queue, peer_of};
pub use stream::REHEARSAL_BYTES;
pub use worker::Worker;

use crate::config::log::logged;

/// How long after its last work the thread goes on polling.
const ALERT: Duration = Duration::from_millis(2);
/// A kernel cannot wake a thread, so this is the longest sleep while one may post.
const NAP: Duration = Duration::from_millis(1);
const SLEEP: Duration = Duration::from_millis(50);

/// One rank's proxy. Dropping it drops what has not been sent.
pub struct Proxy {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    bell: Bell,
}

struct State {
    worker: Worker,
    is_asleep: bool,
    is_stopped: bool,
}

impl Proxy {
    pub fn start(worker: Worker) -> std::io::Result<Self> {
        let bell = Bell::new()?;
        let shared =
            Arc::new(Shared { state: Mutex::new(State { worker, is_asleep: false, is_stopped: false }), bell });
        let own = shared.clone();
        let thread = oxccl_os::spawn("oxccl-proxy", move || logged(|| own.serve()))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn with<T>(&self, change: impl FnOnce(&mut Worker) -> T) -> T {
        let mut state = self.shared.state.lock();
        let outcome = change(&mut state.worker);
        self.shared.wake(&mut state);
        outcome
    }

    /// Works until `is_done`, or until the communicator fails.
    pub fn drive(&self, mut is_done: impl FnMut(&mut Worker) -> bool) -> Result<(), Failure> {
        let (mut state, mut idle_since) = (self.shared.state.lock(), Instant::now());
        let outcome = loop {
            if state.worker.step() {
                idle_since = Instant::now();
            }
            if is_done(&mut state.worker) {
                break Ok(());
            }
            if let Some(failure) = state.worker.failure() {
                break Err(failure);
            }
            MutexGuard::unlocked(&mut state, || match idle_since.elapsed() {
                idle if idle < ALERT => std::thread::yield_now(),
                idle => std::thread::sleep((idle / 16).min(NAP)),
            });
        };
        if state.worker.is_sending() {
            self.shared.wake(&mut state);
        }
        outcome
    }

    /// Sends from host memory, and returns when the sources may be reused.
    ///
    /// # Safety
    /// The sources must be readable.
    pub unsafe fn put(&self, descriptors: &[Descriptor]) -> Result<(), Failure> {
        let mut state = self.shared.state.lock();
        let ends: Vec<_> = descriptors.iter().map(|&descriptor| state.worker.submit(descriptor)).collect();
        drop(state);
        self.drive(|worker| worker.has_reached(&ends))
    }

    /// Waits until all that has been posted so far is done on this rank.
    pub fn flush(&self) -> Result<(), Failure> {
        let mut ends = None;
        self.drive(|worker| {
            let ends = ends.get_or_insert_with(|| worker.ends());
            worker.has_reached(ends)
        })
    }

    /// Waits until all that has been posted so far has reached its peers, or they have left.
    pub fn deliver(&self) -> Result<(), Failure> {
        self.flush()?;
        self.with(Worker::ask_for_receipts);
        self.flush()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.is_stopped = true;
        self.shared.wake(&mut state);
        drop(state);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn wake(&self, state: &mut State) {
        if std::mem::take(&mut state.is_asleep) {
            self.bell.ring();
        }
    }

    fn serve(&self) {
        let (mut state, mut idle_since, mut alarms) = (self.state.lock(), Instant::now(), Vec::new());
        state.worker.adopt_thread();
        while !state.is_stopped {
            let idle = idle_since.elapsed();
            alarms.clear();
            if idle >= ALERT {
                // Wires are polled once more after their alarms are set.
                alarms.push(libc::pollfd { fd: self.bell.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 });
                state.worker.set_alarms(&mut alarms);
            }
            if state.worker.step() {
                idle_since = Instant::now();
                MutexGuard::bump(&mut state);
            } else if alarms.is_empty() {
                MutexGuard::unlocked(&mut state, std::thread::yield_now);
            } else {
                let sleep = (idle / 32).min(if state.worker.serves_kernels() { NAP } else { SLEEP });
                let sleep = libc::timespec { tv_sec: 0, tv_nsec: sleep.as_nanos() as _ };
                state.is_asleep = true;
                // SAFETY: the list is that long. A descriptor that is closed meanwhile only ends the sleep.
                MutexGuard::unlocked(&mut state, || unsafe {
                    libc::ppoll(alarms.as_mut_ptr(), alarms.len() as _, &sleep, std::ptr::null())
                });
                state.is_asleep = false;
                if alarms[0].revents != 0 {
                    self.bell.clear();
                }
            }
        }
    }
}
