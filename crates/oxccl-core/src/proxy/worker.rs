//! One round of the proxy's work, and all of its state.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_bootstrap::wire::Wire;
use oxccl_bootstrap::{ControlPlane, Failure, FailureKind};
use oxccl_gpu::device_api::Descriptor;
use oxccl_gpu::driver::Device;
use oxccl_os::Bell;

use super::contact::{Contact, Job};
use super::engines::Engines;
use super::memory::{Memory, Region, Target};
use super::queue::{Carrier, Mark, Queue, peer_of};
use crate::device_api::kernel_queues::lack_of_queues;
use crate::health::Health;
use crate::health::watchdog::{Cause, Stall, Watch};

/// The control plane's name for the proxies' wires.
const PURPOSE: u32 = 0x1000;
const HOST_QUEUE: usize = 0;
/// The key of the far end of a rank's wire to itself.
const OWN_FAR_END: usize = usize::MAX;
/// How long after its wire has closed a peer must be known to have left or died.
const TIME_TO_SAY_GOODBYE: Duration = Duration::from_secs(10);

/// A call's wait for a one-sided signal, which may outlast its peer or its time.
struct Awaited {
    peer: usize,
    place: u64,
    count: u64,
    since: Instant,
}

/// Fields are dropped in this order, so that nothing still uses the memory.
pub struct Worker {
    contacts: BTreeMap<usize, Contact>,
    engines: Option<Engines>,
    memory: Memory,
    queues: BTreeMap<usize, Queue>,
    queues_made: usize,
    finished: Vec<Job>,
    awaited: Vec<Awaited>,
    control_plane: Option<(Arc<ControlPlane>, Arc<Bell>)>,
    health: Arc<Health>,
    rank: usize,
    /// The oldest one, as of the last step.
    stall: Watch<Stall>,
}

impl Worker {
    pub fn new(health: &Arc<Health>, device: Option<&Arc<dyn Device>>) -> Result<Self, Failure> {
        let (rank, control_plane) = (health.rank_table.rank, health.control_plane.as_ref());
        let mut worker = Self {
            contacts: BTreeMap::new(),
            engines: None,
            memory: Memory::new(device, health)?,
            queues: BTreeMap::from([(HOST_QUEUE, Queue::for_host())]),
            queues_made: 1,
            finished: Vec::new(),
            awaited: Vec::new(),
            control_plane: control_plane
                .map(|control_plane| control_plane.news().map(|news| (control_plane.clone(), news)))
                .transpose()?,
            health: health.clone(),
            rank,
            stall: health.watches.add(None),
        };
        worker.contact(rank);
        Ok(worker)
    }

    /// For the proxy's own thread. If the driver refuses, the next copy says why.
    pub fn adopt_thread(&self) {
        let _ = self.memory.device.as_ref().map(|device| device.adopt_thread());
    }

    /// For a thread of the program's, whose waits an interrupt ends too.
    pub fn failure(&self) -> Option<Failure> {
        oxccl_cpu::Monitor::has_failed(&*self.health).then(|| self.health.control_block.failure()).flatten()
    }

    pub fn add_region(&mut self, key: u64, region: Region) {
        self.memory.regions.insert(key, region);
    }

    /// Ends all use of a window, and of the queues that belong to it.
    pub fn remove_region(&mut self, key: u64) {
        let channels = self.engines.iter_mut().flat_map(|engines| &mut engines.channels);
        if let Err(failure) = channels.map(|channel| channel.drain()).fold(self.memory.drain(), Result::and) {
            self.health.control_block.fail(failure);
        }
        self.memory.regions.remove(&key);
        self.queues.retain(|_, queue| queue.owner != key);
    }

    pub fn add_queue(&mut self, queue: Queue) {
        self.queues.insert(self.queues_made, queue);
        self.queues_made += 1;
    }

    /// Makes the channels, unless there are some. See [`Engines::new`].
    pub fn use_engines(
        &mut self,
        device: &Arc<dyn Device>,
        channels: usize,
        first_rank: usize,
        shares_gpu: Vec<bool>,
    ) -> Result<(), Failure> {
        if self.engines.is_none() {
            self.engines = Some(Engines::new(device, &self.health.watches, channels, first_rank, shares_gpu)?);
        }
        Ok(())
    }

    /// Readies all streams for kernels.
    ///
    /// # Safety
    /// `scratch` must have [`REHEARSAL_BYTES`](super::REHEARSAL_BYTES) on the GPU that nothing else uses.
    pub unsafe fn rehearse(&mut self, scratch: u64) -> Result<(), Failure> {
        let pinned = self.memory.rehearsal_room();
        let channels = self.engines.iter_mut().flat_map(|engines| &mut engines.channels);
        // SAFETY: the room is that long, and the caller vouches for the rest.
        channels.chain([self.memory.stream()?]).try_for_each(|stream| unsafe { stream.rehearse(scratch, pinned) })
    }

    /// Takes a wire to a rank on this host. A rank's wire to itself comes with both of its ends.
    pub fn add_wire(&mut self, peer: usize, wire: Box<dyn Wire>) {
        let key = if self.contact(peer).wire.is_some() { OWN_FAR_END } else { peer };
        self.contacts.entry(key).or_insert_with(|| Contact::new(self.rank, peer)).wire = Some(wire);
    }

    fn contact(&mut self, peer: usize) -> &mut Contact {
        self.contacts.entry(peer).or_insert_with(|| Contact::new(self.rank, peer))
    }

    /// Queues a request of a host thread's, and gives the mark at which it is done.
    pub fn submit(&mut self, request: Descriptor) -> Mark {
        let ticket = self.queues.get_mut(&HOST_QUEUE).expect("it is never removed").admit();
        let job = Job { request, origin: Some((HOST_QUEUE, ticket)), on_gpu: false, moved: 0 };
        self.contact(request.peer as usize).jobs.push_back(job);
        (HOST_QUEUE, ticket + 1)
    }

    /// A get of no bytes is answered after all that came before it.
    pub fn ask_for_receipts(&mut self) {
        let contacts = self.contacts.values_mut().filter(|contact| contact.peer != self.rank);
        let peers: Vec<_> =
            contacts.filter_map(|contact| std::mem::take(&mut contact.lacks_receipt).then_some(contact.peer)).collect();
        for peer in peers {
            self.submit(Descriptor { flags: Descriptor::GET, peer: peer as u32, ..Descriptor::default() });
        }
    }

    pub fn ends(&self) -> Vec<Mark> {
        self.queues.iter().map(|(&number, queue)| (number, queue.taken())).collect()
    }

    pub fn has_reached(&self, marks: &[Mark]) -> bool {
        marks.iter().all(|(number, count)| self.queues.get(number).is_none_or(|queue| queue.done() >= *count))
    }

    /// Fails the communicator if `peer` leaves, or the time runs out, before the signal at `place` reaches `count`.
    pub fn watch(&mut self, peer: usize, place: u64, count: u64) {
        self.contact(peer);
        self.awaited.push(Awaited { peer, place, count, since: Instant::now() });
    }

    pub fn total(&self, place: u64) -> u64 {
        self.memory.total(place)
    }

    pub fn is_sending(&self) -> bool {
        self.contacts.values().any(Contact::is_sending)
    }

    pub fn serves_kernels(&self) -> bool {
        self.queues.len() > 1 && !self.health.control_block.has_failed()
    }

    pub fn set_alarms(&mut self, alarms: &mut Vec<libc::pollfd>) {
        if let Some((_, news)) = &self.control_plane {
            news.clear();
            alarms.push(libc::pollfd { fd: news.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 });
        }
        for wire in self
            .contacts
            .values_mut()
            .filter_map(|contact| contact.wire.as_mut())
            .filter(|_| !self.health.control_block.has_failed())
        {
            let (descriptor, events) = wire.alarm();
            alarms.push(libc::pollfd { fd: descriptor.as_raw_fd(), events: events.bits() as _, revents: 0 });
        }
    }

    /// Says whether there was anything to do. After a failure there never is, so no memory is touched any more.
    pub fn step(&mut self) -> bool {
        if self.health.control_block.has_failed() {
            return false;
        }
        let stepped = self.take_requests().and_then(|took| {
            // What the copy engines have taken must not wait for the wires' system calls.
            self.publish()?;
            Ok(self.serve_links()? | took)
        });
        let outcome = stepped.and_then(|has_worked| self.publish().and(self.review()).map(|()| has_worked));
        outcome.unwrap_or_else(|failure| {
            self.health.control_block.fail(failure);
            // A source that is an address may be freed as soon as its call has failed.
            let _ = self.memory.drain();
            false
        })
    }

    fn take_requests(&mut self) -> Result<bool, Failure> {
        let (rank, mut has_taken, mut waits) = (self.rank, false, Vec::new());
        for (&number, queue) in &mut self.queues {
            while let Some((request, ticket)) = queue.take() {
                has_taken = true;
                if request.has(Descriptor::LACKS_QUEUES) {
                    return Err(lack_of_queues(rank, "SDMA"));
                }
                let peer = peer_of(&request, rank, self.health.rank_table.members.len())?;
                match (queue.carrier, &mut self.engines) {
                    (Carrier::Engine(channel), Some(engines)) => {
                        engines.start(channel, &request, &self.memory, rank)?
                    }
                    (_, Some(engines)) if request.has(Descriptor::REFUSED) => {
                        return Err(engines.explain_refusal(&request, &self.memory, rank));
                    }
                    _ if request.kind() == Descriptor::AWAITS => waits.push(request),
                    _ => {
                        let job = Job { request, origin: Some((number, ticket)), on_gpu: true, moved: 0 };
                        self.contacts.entry(peer).or_insert_with(|| Contact::new(rank, peer)).jobs.push_back(job);
                        continue;
                    }
                }
                queue.finish(ticket);
            }
        }
        waits.into_iter().for_each(|wait| self.watch(wait.peer as usize, wait.signal, wait.addend));
        Ok(has_taken)
    }

    fn serve_links(&mut self) -> Result<bool, Failure> {
        if let Some(control_plane) = self.control_plane.as_ref().map(|(control_plane, _)| control_plane.clone()) {
            control_plane.take_wires(PURPOSE).into_iter().for_each(|(peer, wire)| self.contact(peer).wire = Some(wire));
            let lacks_wire = |contact: &&mut Contact| {
                contact.wire.is_none() && contact.closed_at.is_none() && contact.peer != self.rank
            };
            for contact in self.contacts.values_mut().filter(lacks_wire) {
                let has_left = control_plane.has_left(contact.peer);
                contact.wire = control_plane.wire(contact.peer, PURPOSE, self.health.local_rank);
                if has_left && contact.wire.is_none() {
                    contact.close(&mut self.memory, &mut self.finished);
                }
            }
        }
        let mut uses_gpu = false;
        for contact in self.contacts.values_mut() {
            uses_gpu |= contact.stage(&mut self.memory)?;
        }
        if uses_gpu {
            self.memory.drain()?;
        }
        let mut has_moved = false;
        for contact in self.contacts.values_mut() {
            has_moved |= contact.exchange(&mut self.memory, &mut self.finished)?;
        }
        Ok(has_moved)
    }

    /// Tells kernels what is done, in the stream that has the work.
    fn publish(&mut self) -> Result<(), Failure> {
        for Job { request, origin, .. } in self.finished.drain(..) {
            if request.has(Descriptor::RAISES_COUNTER) {
                let raised = self.memory.raise(request.counter, 1, false)?;
                raised.map_err(|miss| miss.blame(self.rank, "a counter", self.rank))?;
            }
            if let Some((queue, ticket)) =
                origin.and_then(|(number, ticket)| Some((self.queues.get_mut(&number)?, ticket)))
            {
                queue.finish(ticket);
            }
        }
        for queue in self.queues.values_mut().filter(|queue| queue.published < queue.done()) {
            queue.published = queue.done();
            let Some(done_at) = queue.done_at else { continue };
            // SAFETY: the count is in the memory of the queue's owner, which is given up only after the stream has
            // drained.
            unsafe {
                match (queue.carrier, &mut self.engines) {
                    (Carrier::Engine(channel), Some(engines)) => {
                        engines.channels[channel].write(done_at, queue.published)
                    }
                    _ => self.memory.store_word(Target { address: done_at, on_gpu: true }, queue.published),
                }
            }?;
        }
        Ok(())
    }

    /// Settles what depends on peers that have gone, and shows the watchdog what is held up.
    fn review(&mut self) -> Result<(), Failure> {
        self.awaited.retain(|wait| self.memory.total(wait.place) < wait.count);
        let Health { rank_table, control_block, control_plane, .. } = &*self.health;
        let blame = |peer: usize, what: String| {
            Err(Failure::new(FailureKind::Remote, vec![peer], format!("{} {what}", rank_table.describe(peer))))
        };
        for contact in self.contacts.values_mut() {
            let (peer, Some(closed_at)) = (contact.peer, contact.closed_at) else { continue };
            if control_plane
                .as_ref()
                .map_or_else(|| control_block.has_left(peer), |control_plane| control_plane.has_said_goodbye(peer))
            {
                contact.discard(&mut self.finished)?;
                if let Some(wait) = self.awaited.iter().find(|wait| wait.peer == peer) {
                    let (rank, count) = (rank_table.rank, wait.count);
                    return blame(peer, format!("has left, but rank {rank} is in wait_signal({count}, from {peer})"));
                }
            } else if closed_at.elapsed() > TIME_TO_SAY_GOODBYE {
                return blame(peer, format!("has lost its connection to rank {}", rank_table.rank));
            }
        }
        let waits =
            self.awaited.iter().map(|&Awaited { peer, count, since, .. }| (Cause::Signal { peer, count }, since));
        let wires = self
            .contacts
            .values()
            .filter_map(|contact| Some((Cause::Wire { peer: contact.peer }, contact.stalled_at?)));
        let oldest = waits.chain(wires).min_by_key(|&(_, since)| since);
        *self.stall.lock() = oldest.map(|(cause, since)| Stall::new(cause, since));
        Ok(())
    }
}
