//! A rank's proxy, as its communicator uses it.

use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_transport::Transport;
use parking_lot::{Mutex, MutexGuard};

use crate::descriptor::Descriptor;
use crate::engines::Engines;
use crate::gpu::rehearse;
use crate::link::Link;
use crate::memory::Region;
use crate::message::{Put, Ticket};
use crate::peer::ONE_SIDED;
use crate::queue::Queue;
use crate::thread::{ALERT, Alarms, Handle, NAPS, pause};
use crate::worker::{Setup, Task, Worker};

/// One rank's proxy. Dropping it stops its thread, and drops what has not been sent.
pub struct Proxy {
    worker: Arc<Mutex<Worker>>,
    handle: Handle,
    transport: Arc<dyn Transport>,
    thread: Option<JoinHandle<()>>,
}

/// A host thread's hold on the connections. What it leaves unsent, the progress thread sends.
pub struct Port<'a> {
    worker: MutexGuard<'a, Worker>,
    handle: &'a Handle,
    alarms: Alarms,
}

impl Proxy {
    /// Starts the progress thread.
    pub fn start(setup: Setup) -> Result<Self, Failure> {
        let (transport, control_block, rank) = (setup.transport.clone(), setup.control_block.clone(), setup.rank);
        let worker = Worker::new(setup)?;
        let (handle, worker) = (Handle::new(&worker)?, Arc::new(Mutex::new(worker)));
        let (signals, shared, log) = (handle.0.clone(), worker.clone(), tracing::dispatcher::get_default(Clone::clone));
        let serve = move || tracing::dispatcher::with_default(&log, || signals.serve(&shared));
        let thread = oxccl_os::spawn("oxccl-proxy", move || {
            if catch_unwind(AssertUnwindSafe(serve)).is_err() {
                let message = format!("the progress thread of rank {rank} panicked");
                control_block.fail(Failure::new(FailureKind::System, vec![rank], message));
            }
        })?;
        Ok(Self { worker, handle, transport, thread: Some(thread) })
    }

    /// For waking it, and for asking about peers.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// What it makes its connections with.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.transport
    }

    /// Takes the connections over.
    #[inline]
    pub fn port(&self) -> Port<'_> {
        Port { worker: self.worker.lock(), handle: &self.handle, alarms: Alarms::default() }
    }

    /// Gives the thread a cheap way, with no driver call, to ask whether any eager kernel that posts to its queues is
    /// unfinished. Only the first counts.
    pub fn watch_kernels(&self, has_eager_kernels: impl Fn() -> bool + Send + Sync + 'static) {
        let _ = self.handle.0.has_eager_kernels.set(Box::new(has_eager_kernels));
    }

    /// From now on, puts can name it by this key.
    pub fn add_region(&self, key: u64, region: Region) {
        let worker = &mut *self.port().worker;
        if let Some(Err(failure)) = region.is_in_context.then(|| worker.memory.staging().move_back()) {
            worker.setup.control_block.fail(failure);
        }
        worker.memory.regions.insert(key, region);
    }

    /// Whether its transport has been trusted with a region on the GPU.
    pub fn has_gpu_direct(&self) -> bool {
        self.port().worker.memory.regions.values().any(Region::is_gpu_direct)
    }

    /// Ends all use of a window, and of the queues that belong to it, after what kernels have asked so far.
    pub fn remove_region(&self, key: u64) {
        let mut port = self.port();
        // After a failure, nothing more is done anyway.
        let _ = port.flush(|queue| queue.owner.is_some());
        let _ = port.wait_until(|port| !port.worker.peers.all.iter().any(|state| state.reads(key)));
        if let Err(failure) = port.worker.drain() {
            port.worker.setup.control_block.fail(failure);
        }
        port.worker.memory.regions.remove(&key);
        port.worker.queues.retain(|_, queue| queue.owner != Some(key));
    }

    /// From now on, its descriptors are carried out.
    pub fn add_queue(&self, queue: Queue) {
        let worker = &mut *self.port().worker;
        worker.queues.insert(worker.queues_made, queue);
        worker.queues_made += 1;
    }

    /// Has it run `task` in every round of its work, until it stops.
    pub fn set_task(&self, task: Box<dyn Task>) {
        self.port().worker.task = Some(task);
    }

    /// Takes a stream for users' puts and gets to a rank on this host, where there is no control plane to make one.
    pub fn add_socket(&self, peer: usize, socket: UnixStream) -> Result<(), Failure> {
        self.port().worker.peers.add_local(peer, ONE_SIDED, socket)
    }

    /// Makes that many channels for the copy engines, unless there are some. `shares_gpu` says, for each rank of the LSA
    /// team from `first_rank` on, whether it is on this rank's GPU.
    pub fn use_engines(&self, channels: usize, first_rank: usize, shares_gpu: Vec<bool>) -> Result<(), Failure> {
        let worker = &mut *self.port().worker;
        if worker.engines.is_none() {
            worker.engines = Some(Engines::new(&*worker.memory.staging().gpu, channels, first_rank, shares_gpu)?);
        }
        Ok(())
    }

    /// Readies all streams for kernels that wait for their copies.
    ///
    /// # Safety
    /// `scratch` must have [`REHEARSAL_BYTES`](crate::REHEARSAL_BYTES) on the GPU that nothing else uses.
    pub unsafe fn rehearse(&self, scratch: u64) -> Result<(), Failure> {
        let Worker { engines, memory, .. } = &mut *self.port().worker;
        let pinned = memory.staging().rehearsal_room();
        let channels = engines.iter_mut().flat_map(|engines| &mut engines.channels);
        // SAFETY: the room is that long, and the caller vouches for the rest.
        unsafe {
            channels.into_iter().try_for_each(|stream| rehearse(&mut **stream, scratch, pinned, false))?;
            rehearse(memory.staging().stream()?, scratch, pinned, true)
        }
    }

    /// From now on, kernels may wait for staged data and signals, so no driver call of the program's may hold those up.
    ///
    /// # Safety
    /// As for [`Self::rehearse`], which comes first.
    pub unsafe fn stage_for_kernels(&self, scratch: u64) -> Result<(), Failure> {
        let mut port = self.port();
        let staging = port.worker.memory.staging();
        let pinned = staging.rehearsal_room();
        // SAFETY: as there.
        if staging.move_apart()? { unsafe { rehearse(staging.stream()?, scratch, pinned, true) } } else { Ok(()) }
    }

    /// Carries out users' puts from addresses in host memory, and returns when they are done.
    ///
    /// # Safety
    /// The sources must be readable.
    pub unsafe fn put_one_sided(&self, puts: &[Descriptor]) -> Result<(), Failure> {
        let mut port = self.port();
        for put in puts.iter().filter(|put| put.has(Descriptor::RAISES_SIGNAL)) {
            port.worker.setup.monitor.raises_signal(put.peer as usize, put.signal);
        }
        let tickets: Vec<_> = puts.iter().map(|&put| port.worker.submit(put, ONE_SIDED)).collect();
        port.wait_until(|port| tickets.iter().all(|&ticket| port.is_done(ticket)))
    }

    /// Waits until what `peer` has added to the word at `place` has reached `count`.
    pub fn wait_for_signal(&self, peer: usize, place: u64, count: u64) -> Result<(), Failure> {
        let mut port = self.port();
        if port.worker.memory.total(place) < count {
            port.worker.watch(peer, place, count)?;
        }
        port.wait_until(|port| port.worker.memory.total(place) >= count)
    }

    /// For a rank that is about to leave: waits until all its puts are sure to arrive, or their peers have left.
    pub fn deliver(&self) -> Result<(), Failure> {
        let mut port = self.port();
        port.worker.is_leaving = true;
        port.flush(|_| true)?;
        // A user's kernel may stop waiting once this rank has left, so its puts must be in memory by then. A get of no
        // bytes is answered after all that came before it.
        let (rank, states) = (port.worker.setup.rank, port.worker.peers.all.iter());
        let peers: Vec<_> = states.filter(|it| it.lacks_receipt && it.peer != rank).map(|it| it.peer as u32).collect();
        for peer in peers {
            port.worker.submit(Descriptor { flags: Descriptor::GET, peer, ..Descriptor::default() }, ONE_SIDED);
        }
        let mut started = None;
        port.wait_until(|port| {
            let peers = &mut port.worker.peers;
            if peers.all.iter().any(|state| state.done < state.issued) {
                return false;
            }
            for index in 0..peers.all.len() {
                peers.all[index].connection.iter_mut().for_each(Link::finish);
                peers.list(index);
            }
            let mut open = peers.all.iter().filter_map(|state| Some((state.peer, state.connection.as_ref()?)));
            let late = open.find(|(_, connection)| !connection.is_delivered()).map(|(peer, _)| peer);
            let since = *started.get_or_insert_with(Instant::now);
            port.worker.setup.monitor.report(late.map(|peer| (peer, since)));
            late.is_none()
        })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.handle.0.is_stopped.store(true, SeqCst);
        self.handle.0.wake();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Port<'_> {
    /// Queues a put, which starts to leave at the next poll.
    ///
    /// # Safety
    /// The source must stay readable until the put is done, or the communicator has failed and a port has been dropped.
    #[inline]
    pub unsafe fn put(&mut self, put: Put) -> Ticket {
        self.worker.put(put)
    }

    /// Whether the put's source may be reused.
    #[inline]
    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.worker.is_done(ticket)
    }

    /// Moves what can be moved now, and says whether anything did.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let polls = &self.handle.0.polls;
        polls.store(polls.load(Relaxed) + 1, Relaxed);
        self.worker.step()
    }

    /// Returns when something has moved or may move, a peer has left, the communicator has failed, or `limit` has passed.
    pub fn sleep(&mut self, limit: Duration) {
        self.alarms.set(&mut self.worker, true);
        if !self.poll() && !self.worker.halt_if_failed() {
            // No descriptor tells of a copy's end, of a kernel's request, or that a closed connection's time is up.
            let must_nap = self.worker.awaits_gpu() || self.handle.0.may_get_kernels();
            let nap = must_nap.then_some(NAPS[0]).or((!self.worker.peers.closed.is_empty()).then_some(NAPS[1]));
            self.alarms.sleep(nap.map_or(limit, |nap| nap.min(limit)));
        }
    }

    /// As [`Handle::has_ended`].
    pub fn has_ended(&self, peer: usize) -> bool {
        self.handle.has_ended(peer)
    }

    /// Works until `is_done`, or until the communicator fails.
    fn wait_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) -> Result<(), Failure> {
        let mut busy_at = Instant::now();
        loop {
            if self.poll() {
                busy_at = Instant::now();
            }
            if is_done(self) {
                return Ok(());
            }
            self.worker.setup.monitor.heed_interrupt();
            if let Some(failure) = self.worker.halt_if_failed().then(|| self.worker.setup.control_block.failure()) {
                return failure.map_or(Ok(()), Err);
            }
            match busy_at.elapsed() {
                idle if idle < ALERT => pause(idle),
                _ => self.sleep(NAPS[1]),
            }
        }
    }

    /// Waits until all that kernels have posted so far to some of the queues is done.
    fn flush(&mut self, counts: impl Fn(&Queue) -> bool) -> Result<(), Failure> {
        self.poll();
        let queues = self.worker.queues.iter().filter(|(_, queue)| counts(queue));
        let ends: Vec<_> = queues.map(|(&number, queue)| (number, queue.taken())).collect();
        self.wait_until(|port| ends.iter().all(|(number, end)| port.worker.queues[number].done >= *end))
    }
}

impl Drop for Port<'_> {
    fn drop(&mut self) {
        let worker = &mut *self.worker;
        if !worker.halt_if_failed() && (worker.peers.has_changed || worker.peers.is_sending() || worker.awaits_gpu()) {
            self.handle.0.wake();
        }
    }
}
