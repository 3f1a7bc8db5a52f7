//! Collectives that the GPU's copy engines carry out: copies in the caller's stream, between barriers that the host opens.

mod barriers;
mod hierarchy;
mod schedule;

use std::sync::Arc;

use bytemuck::Zeroable;
use hierarchy::Rails;
pub use hierarchy::{COPY_SLOTS_BYTES, MAX_COPY_HOSTS};
use oxccl_bootstrap::{Failure, FailureKind, LocalComm};
use oxccl_plan::Call;
use parking_lot::Mutex;
pub use schedule::{Chunk, Schedule, Segment};
use schedule::{Slots, Step};

use crate::driver::{Address, Device, Kernel, Launch, Result, Stream};
use crate::kernels::slots_program;
use crate::launch::Engine;
use crate::launch::collective::plain_sum_factor;
use crate::layout::{
    self, CollectiveArgs, STATE_FINISHED_BLOCKS, STATUS_BARRIER_OPEN, STATUS_BARRIER_REACHED, SlotArgs,
};
use crate::memory::device_heaps::DeviceHeaps;
use crate::memory::first_complaint;
use crate::memory::geometry::even_share;

/// Both sets of a rank's slots.
const STAGING_BYTES: usize = 32 << 20;
const SLOT_ALIGNMENT: usize = 4096;

/// Makes schedules and enqueues them.
pub struct Copier {
    staging: Staging,
    slots: Slots,
    last_barrier: u32,
}

enum Staging {
    OneHost { staging: Arc<Mutex<DeviceHeaps>>, reduce: Kernel },
    Hosts(Rails),
}

impl Engine {
    /// Why this rank's copy engines cannot carry out collectives, if they cannot.
    pub fn obstacle_to_copies(&self) -> Option<String> {
        if self.through_host {
            return Some("the GPUs do not map one another's memory".into());
        }
        let reached = self.device_status().address() + STATUS_BARRIER_REACHED as u64;
        // SAFETY: the word is in the device status, and zero already.
        let probe = unsafe { self.device.write_count(self.stream.handle, reached, 0) };
        probe.and_then(|()| self.stream.synchronize()).err().map(|error| error.0)
    }

    /// With all ranks, which are on one host and have no obstacle.
    pub fn open_copier(&mut self, local: &LocalComm) -> std::result::Result<Copier, Failure> {
        let (program, names) = slots_program(self.device.info().block_threads);
        let reduce = self.device.load(&program, names)?[0];
        let stride = STAGING_BYTES.next_multiple_of(self.device.info().granularity);
        let heaps = DeviceHeaps::new(&self.device, local, &self.stream, stride, self.mapped_peers)?;
        if let Some(reason) = first_complaint(local, "map staging slots", heaps.complaint.clone())? {
            return Err(Failure::new(FailureKind::Device, Vec::new(), reason));
        }
        let (rank, ranks) = (local.rank(), local.size());
        let slot_bytes = STAGING_BYTES / 2 / ranks / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
        let slots = Slots { start: heaps.start(), stride, slot_bytes, rank, ranks };
        let staging = Arc::new(Mutex::new(heaps));
        self.keep_for_graphs(Box::new(staging.clone()));
        self.device_bytes[0] += stride;
        Ok(Copier { staging: Staging::OneHost { staging, reduce }, slots, last_barrier: 0 })
    }
}

impl Copier {
    /// For a rank of `own_host`, where `hosts` lists equally many ranks for each, by local rank. Its slots are
    /// [`COPY_SLOTS_BYTES`] of pinned memory at `start`.
    pub fn across(local: &LocalComm, hosts: Vec<Vec<usize>>, own_host: usize, start: Address) -> Self {
        let slots = Slots { rank: local.rank(), ranks: local.size(), ..Slots::default() };
        Self { staging: Staging::Hosts(Rails::new(hosts, own_host, start)), slots, last_barrier: 0 }
    }

    /// What fills in schedules if there are several hosts. A schedule's own methods are for one.
    pub fn rails(&self) -> Option<&Rails> {
        if let Staging::Hosts(rails) = &self.staging { Some(rails) } else { None }
    }

    /// An empty schedule for a call.
    pub fn schedule(&self, call: Call) -> Schedule {
        Schedule::new(call, self.slots)
    }

    /// The number of the last barrier that was enqueued.
    pub fn last_barrier(&self) -> u32 {
        self.last_barrier
    }

    /// Enqueues a schedule behind the communicator's earlier calls. Its barriers follow [`Self::last_barrier`].
    ///
    /// # Safety
    /// `stream` must be live and in no capture, and the schedule's addresses valid until it has run.
    pub unsafe fn enqueue(&mut self, engine: &mut Engine, schedule: &Schedule, stream: Stream) -> Result<()> {
        let (device, comm) = (&*engine.device, engine.geometry.0);
        // To the order of calls, a schedule is a launch of one block.
        let finished_blocks = engine.order.launched_blocks().wrapping_add(1);
        // SAFETY: the counters are the engine's; the caller vouches for the rest.
        unsafe {
            engine.order.eager(stream, 1, || {
                schedule.steps.iter().try_for_each(|&step| match step {
                    Step::Copy { from, to } => {
                        device.copy_on_engine(device.locate(to.address), device.locate(from), to.bytes, stream)
                    }
                    Step::CrossBus { from, to } => {
                        device.copy(device.locate(to.address), device.locate(from), to.bytes, stream)
                    }
                    Step::Reduce { own, slots, to } => {
                        self.reduce(device, comm, &schedule.call, [own, device.locate(slots)], to, stream)
                    }
                    Step::Barrier => {
                        self.last_barrier = self.last_barrier.wrapping_add(1);
                        device.write_count(
                            stream,
                            comm.device_status + STATUS_BARRIER_REACHED as u64,
                            self.last_barrier,
                        )?;
                        device.wait_for_count(
                            stream,
                            comm.device_status + STATUS_BARRIER_OPEN as u64,
                            self.last_barrier,
                        )
                    }
                })?;
                device.write_count(stream, comm.state + STATE_FINISHED_BLOCKS as u64, finished_blocks)
            })
        }
    }

    unsafe fn reduce(
        &self,
        device: &dyn Device,
        comm: layout::KernelComm,
        call: &Call,
        [own, slots]: [Address; 2],
        to: Segment,
        stream: Stream,
    ) -> Result<()> {
        let Staging::OneHost { reduce: kernel, .. } = self.staging else { unreachable!("only one host reduces") };
        let share = even_share(to.bytes, comm.channels as usize).max(16 << 10);
        let call = CollectiveArgs {
            comm,
            input: own,
            output: device.locate(to.address),
            segment_bytes: to.bytes as u64,
            share_bytes: share as u64,
            senders: comm.ranks,
            reduces: 1,
            op: call.op as u32,
            data_type: call.data_type as u32,
            plain_sum_factor: plain_sum_factor(call, comm.ranks as usize),
            ..Zeroable::zeroed()
        };
        let argument = SlotArgs { slots, slot_bytes: self.slots.slot_bytes as u64, call };
        let (blocks, threads) = (to.bytes.div_ceil(share), device.info().block_threads);
        let argument = bytemuck::bytes_of(&argument);
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe {
            device.launch(&Launch { kernel, blocks, threads, argument, stream, overlaps: false, padding_bytes: 0 })
        }
    }

    /// As [`Engine::suspend`], for the slots.
    pub fn suspend(&self, engine: &Engine) -> std::result::Result<(), Failure> {
        let Staging::OneHost { staging, .. } = &self.staging else { return Ok(()) };
        Ok(staging.lock().suspend(self.slots.rank, &engine.stream)?)
    }

    /// With all ranks: undoes [`Self::suspend`].
    pub fn resume(&self, engine: &Engine, local: &LocalComm) -> std::result::Result<(), Failure> {
        let Staging::OneHost { staging, .. } = &self.staging else { return Ok(()) };
        staging.lock().resume(&engine.device, local, &engine.stream)
    }
}
