//! The thread that runs a GPU's jobs as their kernels start.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_gpu::driver::{self, Address, Stream};
use oxccl_gpu::{Relay, RelayLauncher};
use parking_lot::Mutex;

use crate::worker::Worker;
use crate::{Engine, Fault, Job, run_jobs};

/// After a job, or news of one, the thread stays awake for this long.
const YIELD_TIME: Duration = Duration::from_millis(2);
/// No signal says that a stream has reached a kernel, so the thread looks this often while one could come; and less
/// often once none has for a second.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];

struct Entry {
    job: Job,
    blocks: usize,
    /// If so, it stays for as long as its graph does.
    is_captured: bool,
}

#[derive(Default)]
struct Backlog {
    jobs: Mutex<HashMap<u64, Arc<Entry>>>,
    is_closed: AtomicBool,
}

/// A graph's hold on its job.
struct Captured(Weak<Backlog>, u64);

impl Drop for Captured {
    fn drop(&mut self) {
        self.0.upgrade().map(|backlog| backlog.jobs.lock().remove(&self.1));
    }
}

/// Enqueues one rank's jobs. Dropping it waits for the running one, unless the communicator has failed.
pub struct GpuEngine {
    /// Starts the kernels, and holds their staging memory.
    pub launcher: RelayLauncher,
    backlog: Arc<Backlog>,
    thread: Option<JoinHandle<()>>,
    last_job: u64,
}

impl GpuEngine {
    pub(crate) fn start(launcher: RelayLauncher, mut engine: Engine) -> std::io::Result<Self> {
        let backlog = Arc::new(Backlog::default());
        let shared = backlog.clone();
        let thread = oxccl_os::spawn("oxccl-network", move || {
            if catch_unwind(AssertUnwindSafe(|| serve(&mut engine, &shared))).is_err() {
                engine.monitor.publish(Fault::Broken { peer: None, cause: "the network's thread panicked".into() });
            }
        })?;
        Ok(Self { launcher, backlog, thread: Some(thread), last_job: 0 })
    }

    /// Enqueues a job without waiting for anything.
    ///
    /// # Safety
    /// `stream` must be live, and the buffers valid until the job has run.
    pub unsafe fn enqueue(&mut self, gpu: &mut oxccl_gpu::Engine, job: Job, stream: Stream) -> driver::Result<()> {
        let buffers = job.collectives.iter().map(|work| work.input.len().max(work.output.len()));
        let blocks = self.launcher.blocks_for(buffers.chain(job.transfers.iter().map(|one| one.buffer().len())).sum());
        let outputs = outputs(&job);
        self.last_job += 1;
        // SAFETY: passed on from the caller.
        unsafe {
            let is_captured = gpu.device().capture_id(stream)?.is_some();
            self.backlog.jobs.lock().insert(self.last_job, Arc::new(Entry { job, blocks, is_captured }));
            if is_captured {
                gpu.device()
                    .keep_with_capture(stream, Box::new(Captured(Arc::downgrade(&self.backlog), self.last_job)))?;
            }
            self.thread.iter().for_each(|thread| thread.thread().unpark());
            self.launcher.enqueue(gpu, self.last_job, blocks, &outputs, stream)
        }
    }
}

impl Drop for GpuEngine {
    fn drop(&mut self) {
        self.backlog.is_closed.store(true, Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

/// What a job writes, in as few ranges as may be.
fn outputs(job: &Job) -> Vec<Range<Address>> {
    let receives = job.transfers.iter().filter(|one| !one.is_send()).map(|one| one.buffer());
    let mut merged: Vec<Range<Address>> = Vec::new();
    for output in
        job.collectives.iter().map(|work| work.output.clone()).chain(receives).filter(|range| !range.is_empty())
    {
        match merged.last_mut() {
            Some(last) if last.end == output.start as Address => last.end = output.end as Address,
            _ => merged.push(output.start as Address..output.end as Address),
        }
    }
    merged
}

fn relay(engine: &mut Engine) -> &mut Relay {
    let Worker::Gpu(relay) = &mut engine.means.worker else { unreachable!("this thread serves a GPU") };
    relay
}

/// After a failure the kernels end by themselves.
fn serve(engine: &mut Engine, backlog: &Backlog) {
    let mut idle_since = Instant::now();
    while !backlog.is_closed.load(Acquire) && !engine.monitor.has_failed() {
        let Some(number) = relay(engine).take_request() else {
            match idle_since.elapsed() {
                idle if idle < YIELD_TIME => thread::yield_now(),
                _ if backlog.jobs.lock().is_empty() => {
                    thread::park();
                    idle_since = Instant::now();
                }
                idle => thread::park_timeout(NAPS[usize::from(idle.as_secs() > 0)]),
            }
            continue;
        };
        let entry = {
            let mut jobs = backlog.jobs.lock();
            let entry = jobs[&number].clone();
            if !entry.is_captured {
                jobs.remove(&number);
            }
            entry
        };
        relay(engine).begin(entry.blocks);
        // SAFETY: the job's kernel is running, so its caller's promises hold.
        if unsafe { run_jobs(&mut [(engine, &entry.job)]) }.is_err() {
            return;
        }
        relay(engine).finish();
        idle_since = Instant::now();
    }
}
