//! The socket thread pool, which moves large messages since one thread's system calls cannot fill a fast network.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use oxccl_os::{Alarm, Doorbell, sleep_on};
use parking_lot::Mutex;
use rustix::event::PollFlags;

use super::socket;
use crate::Span;

/// The most that one system call sends. Filling the socket's buffer instead would push the data out of the cache
/// before it is read, and keep the other direction waiting.
pub const BURST_BYTES: usize = 192 << 10;
/// How long a thread polls after its last work, before it sleeps.
const ALERT: Duration = Duration::from_micros(200);
/// How long a thread may sleep on a socket whose transfer has been withdrawn.
const NAP: Duration = Duration::from_millis(20);

pub struct Pool {
    idle: Mutex<Vec<Worker>>,
    unstarted: AtomicUsize,
}

/// Its thread ends when it is dropped.
struct Worker {
    shared: Arc<Shared>,
    thread: Thread,
}

struct Shared {
    /// Locked for each system call, so that the owner can withdraw it between two.
    transfer: Mutex<Option<Transfer>>,
    moved: AtomicUsize,
    is_done: AtomicBool,
    /// Whether the owner may be asleep on the doorbell.
    is_awaited: AtomicBool,
    is_retired: AtomicBool,
    doorbell: Doorbell,
}

pub struct Transfer {
    pub socket: Arc<TcpStream>,
    pub span: Span,
    pub is_write: bool,
}

/// A thread of the pool, until this is dropped. That withdraws its transfer.
pub struct Lease {
    pool: Arc<Pool>,
    worker: Option<Worker>,
    counted: usize,
}

impl Pool {
    pub fn new(threads: usize) -> Self {
        Self { idle: Mutex::default(), unstarted: threads.into() }
    }

    /// A free thread, if there is one.
    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let idle = self.idle.lock().pop();
        let worker = idle.or_else(|| {
            self.unstarted.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok()?;
            Worker::start().inspect_err(|error| tracing::warn!("large messages will be slower: {error}")).ok()
        });
        Some(Lease { worker: Some(worker?), pool: self.clone(), counted: 0 })
    }
}

impl Worker {
    fn start() -> io::Result<Self> {
        let ([is_done, is_awaited, is_retired], doorbell) = (Default::default(), Doorbell::new()?);
        let shared = Shared { transfer: Mutex::new(None), moved: 0.into(), is_done, is_awaited, is_retired, doorbell };
        let shared = Arc::new(shared);
        let own = shared.clone();
        Ok(Self { shared, thread: oxccl_os::spawn("oxccl-socket", move || own.serve())?.thread().clone() })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.is_retired.store(true, SeqCst);
        self.thread.unpark();
    }
}

impl Shared {
    fn serve(&self) {
        let mut moved_at = Instant::now();
        while !self.is_retired.load(SeqCst) {
            let mut held = self.transfer.lock();
            let Some(Transfer { socket, span, is_write }) = &mut *held else {
                drop(held);
                if moved_at.elapsed() < ALERT {
                    thread::yield_now();
                } else {
                    thread::park();
                    moved_at = Instant::now();
                }
                continue;
            };
            let burst = Span { bytes: span.bytes.div_ceil(span.bytes.div_ceil(BURST_BYTES)), ..*span };
            // SAFETY: whoever started the transfer vouches for the span until it is withdrawn, which takes this lock.
            let outcome = unsafe {
                match is_write {
                    true => socket::write(socket, &[socket::vector(burst)], false),
                    false => socket::read(socket, &[socket::vector(*span)]),
                }
            };
            if let Ok(count @ 1..) = outcome {
                (span.address, span.bytes, moved_at) = (span.address + count, span.bytes - count, Instant::now());
                self.moved.fetch_add(count, SeqCst);
            }
            // After an error the owner goes on by itself, and meets the socket's end.
            if span.bytes == 0 || outcome.is_err() {
                *held = None;
                self.is_done.store(true, SeqCst);
                if self.is_awaited.swap(false, SeqCst) {
                    self.doorbell.ring();
                }
            } else if let Ok(0) = outcome {
                let (socket, events) = (socket.clone(), if *is_write { PollFlags::OUT } else { PollFlags::IN });
                drop(held);
                if moved_at.elapsed() < ALERT {
                    thread::yield_now();
                } else {
                    sleep_on([(socket.as_fd(), events)], Some(NAP));
                }
            }
        }
    }
}

impl Lease {
    fn worker(&self) -> &Worker {
        self.worker.as_ref().expect("it is taken only on drop")
    }

    /// # Safety
    /// The span must not be empty, and must stay valid until the transfer is done or the lease is dropped.
    pub unsafe fn start(self, transfer: Transfer) -> Self {
        let Worker { shared, thread } = self.worker();
        shared.moved.store(0, SeqCst);
        shared.is_done.store(false, SeqCst);
        *shared.transfer.lock() = Some(transfer);
        thread.unpark();
        self
    }

    /// The bytes that have moved since the last call, and whether they are the last.
    pub fn progress(&mut self) -> (usize, bool) {
        let shared = &self.worker().shared;
        let (is_done, moved) = (shared.is_done.load(SeqCst), shared.moved.load(SeqCst));
        (moved - std::mem::replace(&mut self.counted, moved), is_done)
    }

    /// Rings when the transfer is done.
    pub fn alarm(&self) -> Alarm<'_> {
        let shared = &self.worker().shared;
        shared.doorbell.clear();
        shared.is_awaited.store(true, SeqCst);
        shared.doorbell.alarm()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.worker().shared.transfer.lock().take();
        self.pool.idle.lock().extend(self.worker.take());
    }
}
