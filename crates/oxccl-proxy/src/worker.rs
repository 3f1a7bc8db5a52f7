//! One round of the proxy's work, and all of its state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{ControlBlock, ControlPlane, Failure, FailureKind};
use oxccl_transport::Transport;

use crate::descriptor::Descriptor;
use crate::engines::Engines;
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::message::{Origin, Outgoing, Put, Ticket};
use crate::peer::ONE_SIDED;
use crate::peers::Peers;
use crate::queue::{Carrier, Queue};
use crate::refusal::{lack_of_queues, peer_of};
use crate::routes::Routes;
use crate::staging::Staging;

/// Most calls use few of the channels, and a look at every queue takes as long as a system call. So one that has been
/// empty for so many steps is looked at only once in a period.
const WARM_STEPS: u64 = 1 << 12;
const COLD_PERIOD: u64 = 8;

/// How long after its connection has closed a peer must be known to have left or died.
const TIME_TO_SAY_GOODBYE: Duration = Duration::from_secs(10);
/// If a peer that is gone without a goodbye has died, its neighbours have told by then.
const TIME_TO_HEAR_OF_DEATH: Duration = Duration::from_millis(500);

/// A call's wait for the one-sided signal at `place` to reach `count`, which may outlast its peer or its time.
#[allow(missing_docs)]
pub struct SignalWait {
    pub peer: usize,
    pub place: u64,
    pub count: u64,
    pub since: Instant,
}

/// The communicator, as the proxy sees it.
pub trait Monitor: Send + Sync {
    /// Names a rank in a message.
    fn describe(&self, rank: usize) -> String;
    /// Takes the peer on whose connection nothing has moved for longest, and since when.
    fn report(&self, stall: Option<(usize, Instant)>);
    /// Hears of a wait after each look that was in vain, and of its end.
    fn shows_wait(&self, _wait: &SignalWait, _is_over: bool) {}
    /// Hears of each put from an address that raises a peer's signal, before it leaves.
    fn raises_signal(&self, _peer: usize, _place: u64) {}
    /// Fails the communicator if the program has interrupted the calling thread.
    fn heed_interrupt(&self);
}

/// Work for the host that a stream waits for, as it would for a kernel. Whoever drives the proxy runs it.
pub trait Task: Send {
    /// Does what it can without waiting, and says whether there was any. It is told whether any data has just moved, and
    /// is also called after a failure.
    fn poll(&mut self, port: &mut TaskPort<'_>, has_moved: bool) -> bool;
}

/// The part of a [`Port`](crate::Port) that a [`Task`] may use.
pub struct TaskPort<'a>(&'a mut Worker);

impl TaskPort<'_> {
    /// Queues a put.
    ///
    /// # Safety
    /// The source must stay readable until the put is done, or the proxy has stopped.
    pub unsafe fn put(&mut self, put: Put) -> Ticket {
        self.0.put(put)
    }

    /// Whether the put's source may be reused.
    pub fn is_done(&self, ticket: Ticket) -> bool {
        self.0.is_done(ticket)
    }

    /// As [`Handle::has_ended`](crate::Handle::has_ended), for a peer to which the task has made a put.
    pub fn has_ended(&self, peer: usize) -> bool {
        self.0.ended[peer].load(Acquire)
    }
}

/// What a proxy is made from.
#[allow(missing_docs)]
pub struct Setup {
    pub rank: usize,
    pub ranks: usize,
    pub control_block: Arc<ControlBlock>,
    /// Makes the connections. Without one, they must be [added](crate::Proxy::add_socket).
    pub control_plane: Option<Arc<ControlPlane>>,
    pub transport: Arc<dyn Transport>,
    pub routes: Arc<Routes>,
    pub gpu: Option<Arc<dyn Gpu>>,
    pub monitor: Arc<dyn Monitor>,
}

/// Fields are dropped in this order, so that nothing still uses the memory.
pub struct Worker {
    pub task: Option<Box<dyn Task>>,
    pub peers: Peers,
    pub engines: Option<Engines>,
    pub memory: Memory,
    pub queues: BTreeMap<usize, Queue>,
    pub queues_made: usize,
    finished: Vec<Outgoing>,
    /// Each with the index of its peer state.
    awaited: Vec<(usize, SignalWait)>,
    /// Whether stalls on the rails count. Until the rank leaves, its collectives time their own waits.
    pub is_leaving: bool,
    /// Whether another step follows at once, so that this one may pass over queues that have long been empty.
    pub is_spinning: bool,
    steps: u64,
    has_stall: bool,
    is_halted: bool,
    /// For each rank: whether it has left, and all that it sent has been delivered.
    pub ended: Arc<[AtomicBool]>,
    pub setup: Setup,
}

impl Worker {
    pub fn new(setup: Setup) -> Result<Self, Failure> {
        Ok(Self {
            peers: Peers::new(setup.rank, setup.control_plane.clone(), setup.transport.clone(), setup.routes.clone())?,
            task: None,
            engines: None,
            memory: Memory::new(setup.gpu.clone().map(Staging::new).transpose()?),
            queues: BTreeMap::new(),
            queues_made: 0,
            finished: Vec::new(),
            awaited: Vec::new(),
            is_leaving: false,
            is_spinning: false,
            steps: 0,
            has_stall: false,
            is_halted: false,
            ended: (0..setup.ranks).map(|_| false.into()).collect(),
            setup,
        })
    }

    /// Waits for the copies and writes in all streams.
    pub fn drain(&mut self) -> Result<(), Failure> {
        let channels = self.engines.iter_mut().flat_map(|engines| &mut engines.channels);
        let staged = self.memory.staging.as_mut().map_or(Ok(()), Staging::drain);
        channels.map(|channel| channel.drain()).fold(staged, Result::and)
    }

    /// Queues a request of a host thread's.
    pub fn submit(&mut self, request: Descriptor, rail: usize) -> Ticket {
        let found = self.peers.find(request.peer as usize, rail);
        let Ok(index) = found.map_err(|failure| self.setup.control_block.fail(failure)) else {
            return Ticket(usize::MAX, 0);
        };
        let state = &mut self.peers.all[index];
        state.jobs.push_back(Outgoing::new(request, Origin::Host(index)));
        state.issued += 1;
        Ticket(index, state.issued)
    }

    pub fn put(&mut self, put: Put) -> Ticket {
        let (signal, addend) = put.signal.unwrap_or_default();
        let flags = Descriptor::PUT_FROM_ADDRESS | put.signal.map_or(0, |_| Descriptor::SETS_SIGNAL);
        let (peer, remote, local, bytes) =
            (put.peer as u32, put.remote, put.source.address as u64, put.source.bytes as u64);
        self.submit(
            Descriptor { flags, peer, remote, local, bytes, signal, addend, counter: 0 },
            put.rail % self.peers.rails,
        )
    }

    pub fn is_done(&self, Ticket(index, count): Ticket) -> bool {
        self.peers.all.get(index).is_some_and(|state| state.done >= count)
    }

    /// Fails the communicator if `peer` leaves, or the time runs out, before the signal at `place` reaches `count`.
    pub fn watch(&mut self, peer: usize, place: u64, count: u64) -> Result<(), Failure> {
        let index = self.peers.find(peer, ONE_SIDED)?;
        self.awaited.push((index, SignalWait { peer, place, count, since: Instant::now() }));
        Ok(())
    }

    /// Whether the last step has left work that no descriptor tells of.
    pub fn awaits_gpu(&self) -> bool {
        self.memory.staging.as_ref().is_some_and(|staging| staging.is_awaited)
    }

    /// Says whether the communicator has failed. If so, no memory is touched after this.
    pub fn halt_if_failed(&mut self) -> bool {
        if !self.is_halted && self.setup.control_block.has_failed() {
            self.is_halted = true;
            self.peers.all.iter_mut().for_each(|state| state.connection = None);
            // A source that is an address may be freed as soon as its call has failed.
            let _ = self.memory.staging.as_mut().map(Staging::drain);
        }
        self.is_halted
    }

    /// Says whether there was anything to do. After a failure, requests are only dropped.
    pub fn step(&mut self) -> bool {
        let outcome = match self.halt_if_failed() {
            true => Ok(self.queues.values_mut().fold(false, |has_any, queue| queue.discard() | has_any)),
            false => self.advance(),
        };
        let has_moved = outcome.unwrap_or_else(|failure| {
            self.setup.control_block.fail(failure);
            !self.halt_if_failed()
        });
        let Some(mut task) = self.task.take() else { return has_moved };
        let has_advanced = task.poll(&mut TaskPort(self), has_moved);
        self.task = Some(task);
        has_moved || has_advanced
    }

    fn advance(&mut self) -> Result<bool, Failure> {
        self.memory.staging.iter_mut().for_each(|staging| staging.is_awaited = false);
        let has_taken = self.take_requests()?;
        if has_taken && self.engines.is_some() {
            // What the copy engines have taken must not wait for the connections' system calls.
            self.publish()?;
        }
        let has_worked = self.peers.poll(&mut self.memory, &mut self.finished)? | has_taken;
        if has_worked {
            self.publish()?;
        }
        let has_news = self.review_departures()?;
        self.review_stalls().map(|()| has_worked | has_news)
    }

    fn take_requests(&mut self) -> Result<bool, Failure> {
        let (rank, mut has_taken, mut waits) = (self.setup.rank, false, Vec::new());
        self.steps += 1;
        for (&number, queue) in &mut self.queues {
            let is_cold = self.steps - queue.taken_at > WARM_STEPS;
            if is_cold && self.is_spinning && !(self.steps + number as u64).is_multiple_of(COLD_PERIOD) {
                continue;
            }
            while let Some((request, ticket)) = queue.take() {
                (has_taken, queue.taken_at) = (true, self.steps);
                if request.has(Descriptor::LACKS_QUEUES) {
                    return Err(lack_of_queues(rank, "SDMA"));
                }
                let peer = peer_of(&request, rank, self.setup.ranks)?;
                if request.kind() == Descriptor::PUT_FROM_ADDRESS && request.has(Descriptor::RAISES_SIGNAL) {
                    self.setup.monitor.raises_signal(peer, request.signal);
                }
                match (queue.carrier, &mut self.engines) {
                    (Carrier::Engine(channel), Some(engines)) => {
                        engines.start(channel, &request, &self.memory, rank)?
                    }
                    (_, Some(engines)) if request.has(Descriptor::REFUSED) => {
                        return Err(engines.explain_refusal(&request, &self.memory, rank));
                    }
                    _ if request.kind() == Descriptor::AWAITS => waits.push(request),
                    (carrier, _) => {
                        let rail = if let Carrier::Rail(rail) = carrier { rail % self.peers.rails } else { ONE_SIDED };
                        let index = self.peers.find(peer, rail)?;
                        self.peers.all[index].jobs.push_back(Outgoing::new(request, Origin::Queue(number, ticket)));
                        continue;
                    }
                }
                queue.finish(ticket);
            }
        }
        waits.into_iter().try_for_each(|wait| self.watch(wait.peer as usize, wait.signal, wait.addend))?;
        Ok(has_taken)
    }

    /// Tells kernels and host threads what is done. A count on the GPU is written by the stream that has the work.
    fn publish(&mut self) -> Result<(), Failure> {
        let rank = self.setup.rank;
        for Outgoing { request, origin, .. } in self.finished.drain(..) {
            if request.has(Descriptor::RAISES_COUNTER) {
                self.memory.add(request.counter, 1)?.map_err(|miss| miss.blame(rank, "a counter", rank))?;
            }
            match origin {
                Origin::Queue(number, ticket) => _ = self.queues.get_mut(&number).map(|queue| queue.finish(ticket)),
                Origin::Host(index) => self.peers.all[index].done += 1,
                Origin::Peer => {}
            }
        }
        for queue in self.queues.values_mut().filter(|queue| queue.published < queue.done) {
            queue.published = queue.done;
            // SAFETY: the queue's maker vouches for the count, and its region is removed only after streams have drained.
            unsafe {
                match (queue.carrier, &mut self.engines) {
                    (Carrier::Engine(channel), Some(engines)) => {
                        engines.channels[channel].write(queue.done_at.address, queue.done)
                    }
                    _ => self.memory.store_word(queue.done_at, queue.done),
                }
            }?;
        }
        Ok(())
    }

    fn blame(&self, peer: usize, what: &str) -> Failure {
        Failure::new(FailureKind::Remote, vec![peer], format!("{} {what}", self.setup.monitor.describe(peer)))
    }

    /// Settles what depends on peers that have gone, and says whether there was any such news.
    fn review_departures(&mut self) -> Result<bool, Failure> {
        let (Setup { control_plane, control_block, rank, .. }, mut has_news) = (&self.setup, false);
        for index in std::mem::take(&mut self.peers.closed) {
            let state = &mut self.peers.all[index];
            let (peer, age) = (state.peer, state.closed_at.map(|since| since.elapsed()).unwrap_or_default());
            state.is_gone = match control_plane {
                Some(plane) => plane.has_left(peer) && (age > TIME_TO_HEAR_OF_DEATH || plane.has_said_goodbye(peer)),
                None => control_block.has_left(peer),
            };
            if state.is_gone {
                has_news = true;
            } else if age > TIME_TO_SAY_GOODBYE {
                return Err(self.blame(peer, &format!("has lost its connection to rank {rank}")));
            } else {
                self.peers.closed.push(index);
            }
        }
        for peer in std::mem::take(&mut self.peers.leaving) {
            if self.peers.has_connection_to(peer) {
                self.peers.leaving.push(peer);
            } else {
                self.ended[peer].store(true, Release);
                has_news = true;
            }
        }
        Ok(has_news)
    }

    /// Shows the monitor what is held up.
    fn review_stalls(&mut self) -> Result<(), Failure> {
        self.awaited.retain(|(_, wait)| {
            let is_over = self.memory.total(wait.place) >= wait.count;
            self.setup.monitor.shows_wait(wait, is_over);
            !is_over
        });
        let all = &self.peers.all;
        if let Some(&(_, SignalWait { peer, count, .. })) = self.awaited.iter().find(|(index, _)| all[*index].is_gone) {
            let rank = self.setup.rank;
            return Err(self.blame(peer, &format!("has left, but rank {rank} is in wait_signal({count}, from {peer})")));
        }
        let states = self.peers.listed.iter().map(|&index| &all[index]);
        let connections = states
            .filter(|state| state.rail >= ONE_SIDED || self.is_leaving)
            .filter_map(|state| Some((state.peer, state.stalled_at?)));
        let oldest = connections.min_by_key(|&(_, since)| since);
        if std::mem::replace(&mut self.has_stall, oldest.is_some()) || oldest.is_some() {
            self.setup.monitor.report(oldest);
        }
        Ok(())
    }
}
