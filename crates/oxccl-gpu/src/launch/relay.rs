//! The host's end of the kernel that serves calls across hosts.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Zeroable;
use oxccl_bootstrap::{Failure, FailureKind, Team};
use oxccl_plan::{Call, Collective, Op, Work};
use parking_lot::Mutex;

use crate::driver::{Address, Device, Kernel, Result, Stream};
use crate::engine::Engine;
use crate::kernels::relay_program;
use crate::launch::collective::plain_sum_factor;
use crate::layout::*;
use crate::memory::allocation::Allocation;
use crate::memory::device_status::DeviceStatus;
use crate::memory::heap::Heaps;
use crate::memory::pinned::PinnedPages;

/// Enough to fill PCIe.
const MOST_BLOCKS: usize = 16;
/// What a block moves in about the time that a command takes to reach it.
const SLICE_BYTES: usize = 64 << 10;
const PAGE_BYTES: usize = RELAY_RINGS + MOST_BLOCKS * RELAY_RING_BYTES;

/// The staging memory that the network reads and writes.
pub enum Far {
    /// This many bytes of the host's.
    Pinned(usize),
    /// Memory that the NICs reach.
    OnGpu(Allocation),
}

/// What the kernel uses.
struct Memory {
    /// The commands, and then the far staging memory unless that is on the GPU.
    pinned: PinnedPages,
    far_on_gpu: Option<Allocation>,
    near: Mutex<Heaps>,
}

/// Launches the kernel.
pub struct RelayLauncher {
    kernel: Kernel,
    memory: Arc<Memory>,
    most_blocks: usize,
}

/// Posts commands to the running kernel.
pub struct Relay {
    device: Arc<dyn Device>,
    memory: Arc<Memory>,
    device_status: Arc<DeviceStatus>,
    /// For each block, how many commands it has been given.
    posted: [u64; MOST_BLOCKS],
    /// The block and sequence number of each command that is not known to be done, oldest first.
    pending: VecDeque<(usize, u64)>,
    finished: u64,
    blocks: usize,
    next_block: usize,
}

impl Engine {
    /// With all ranks of the host: makes `near_bytes` for each that all can read.
    pub fn open_relay(
        &mut self,
        team: &Team,
        near_bytes: usize,
        far: Far,
    ) -> std::result::Result<(RelayLauncher, Relay), Failure> {
        let (program, names) = relay_program(self.device.info().block_threads);
        let kernel = self.device.load(&program, names)?[0];
        let granularity = team.all_gather("size staging memory", &self.device.info().granularity)?.into_iter().max();
        let stride = near_bytes.next_multiple_of(granularity.unwrap_or(1));
        let near = match self.through_host {
            true => Heaps::on_host(&self.device, team, stride)?,
            false => Heaps::on_devices(&self.device, team, &self.stream, stride)?
                .map_err(|reason| Failure::new(FailureKind::Device, Vec::new(), reason))?,
        };
        self.device_bytes[0] += if self.through_host { 0 } else { stride };
        let (far_bytes, far_on_gpu) = match far {
            Far::Pinned(bytes) => (bytes, None),
            Far::OnGpu(memory) => (0, Some(memory)),
        };
        self.device_bytes[1] += far_on_gpu.as_ref().map_or(0, Allocation::bytes);
        let pinned = PinnedPages::take(&self.device, PAGE_BYTES + far_bytes)?;
        pinned.words()[..PAGE_BYTES / 8].iter().for_each(|word| word.store(0, Relaxed));
        let memory = Arc::new(Memory { pinned, far_on_gpu, near: near.into() });
        self.keep_for_graphs(Box::new(memory.clone()));
        let relay = Relay {
            device: self.device.clone(),
            memory: memory.clone(),
            device_status: self.device_status().clone(),
            posted: [0; MOST_BLOCKS],
            pending: VecDeque::new(),
            finished: 0,
            blocks: 1,
            next_block: 0,
        };
        Ok((RelayLauncher { kernel, memory, most_blocks: self.geometry.channels().min(MOST_BLOCKS) }, relay))
    }

    /// For set-up: copies between the host and the GPU, and waits for that.
    ///
    /// # Safety
    /// Both ranges must be valid for `bytes`.
    pub unsafe fn copy_and_wait(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.stream.copy(to as Address, from as Address, bytes) }
    }
}

impl RelayLauncher {
    /// How many blocks a job that moves this many bytes can use.
    pub fn blocks_for(&self, bytes: usize) -> usize {
        bytes.div_ceil(SLICE_BYTES / 4).clamp(1, self.most_blocks)
    }

    /// Enqueues the kernel for `job`, which is not zero. If the job fails, it fills `outputs` with 0xFF.
    ///
    /// # Safety
    /// `stream` must be live, and the outputs valid until the kernel has run.
    pub unsafe fn enqueue(
        &self,
        engine: &mut Engine,
        mut job: u64,
        blocks: usize,
        outputs: &[Range<Address>],
        stream: Stream,
    ) -> Result<()> {
        let mut args = RelayArgs { page: self.memory.pinned.address(), ..RelayArgs::zeroed() };
        let shape = [blocks, engine.device.info().block_threads];
        // Outputs that one launch has no room for get launches without a job, which only look for a failure.
        let mut batches = outputs.chunks(args.output.len());
        for batch in [batches.next().unwrap_or_default()].into_iter().chain(batches) {
            (args.job, args.outputs) = (std::mem::take(&mut job), batch.len() as u64);
            for (index, output) in batch.iter().enumerate() {
                (args.output[index], args.output_bytes[index]) = (output.start, output.end - output.start);
            }
            // SAFETY: the argument is the kernel's; the caller vouches for the rest.
            unsafe { engine.launch(self.kernel, shape, stream, |team| RelayArgs { team, ..args }) }?;
        }
        Ok(())
    }

    /// As [`Engine::suspend`], for the near staging memory.
    pub fn suspend(&self, engine: &Engine) -> std::result::Result<(), Failure> {
        Ok(self.memory.near.lock().suspend(engine.geometry.0.rank as usize, &engine.stream)?)
    }

    /// With all ranks of the host: undoes [`Self::suspend`].
    pub fn resume(&self, engine: &Engine, team: &Team) -> std::result::Result<(), Failure> {
        self.memory.near.lock().resume(&engine.device, team, &engine.stream)
    }
}

impl Relay {
    /// Where the host's first rank has its near staging memory, and how much further each next rank's is. Only
    /// [`Self::post`] takes these addresses.
    pub fn near(&self) -> [usize; 2] {
        let near = self.memory.near.lock();
        [near.start as usize, near.stride]
    }

    /// The far staging memory, as the kernel and as the network see it.
    pub fn far(&self) -> [usize; 2] {
        let Memory { pinned, far_on_gpu, .. } = &*self.memory;
        let on_host = [pinned.address() as usize, pinned.words().as_ptr().addr()].map(|start| start + PAGE_BYTES);
        far_on_gpu.as_ref().map_or(on_host, |memory| [memory.address() as usize; 2])
    }

    /// The job that a kernel has started, once.
    pub fn take_request(&self) -> Option<u64> {
        let request = self.word(RELAY_REQUEST);
        Some(request.load(Acquire)).filter(|&job| job != 0).inspect(|_| request.store(0, Relaxed))
    }

    /// Starts to serve a kernel of this many blocks.
    pub fn begin(&mut self, blocks: usize) {
        (self.blocks, self.next_block) = (blocks, 0);
    }

    /// Lets the kernel end.
    pub fn finish(&mut self) {
        (0..self.blocks)
            .for_each(|block| self.push(block, RelayCommand { kind: RELAY_FINISH as u32, ..Zeroable::zeroed() }));
    }

    /// Spreads work over the blocks, and gives the number of commands so far.
    ///
    /// # Safety
    /// The kernel must be able to reach every address until the work is done.
    pub unsafe fn post(&mut self, &Work { formula, count, sources, destinations }: &Work<'_>) -> u64 {
        let [from, to] = formula.types;
        let (kind, data_type) = match formula.op {
            None => (RELAY_COPY, from),
            _ if from == to => (RELAY_REDUCE, from),
            _ if from.size() < to.size() => (RELAY_WIDEN, from),
            _ => (RELAY_NARROW, to),
        };
        let call = Call { op: formula.op.unwrap_or(Op::Sum), ..Call::new(Collective::AllReduce, 0, data_type) };
        let mut command = RelayCommand {
            scale: formula.scale,
            scale_bytes: if formula.scale_is_address { from.size() as u32 } else { 0 },
            kind: kind as u32,
            data_type: data_type as u32,
            op: call.op as u32,
            ranks: formula.ranks.into(),
            plain_sum_factor: plain_sum_factor(&call, formula.ranks.into()),
            source_count: sources.len() as u32,
            destination_count: destinations.len() as u32,
            ..Zeroable::zeroed()
        };
        // A reduction has fewer bytes of each source in flight than a copy.
        let slice = SLICE_BYTES / sources.len().next_power_of_two().min(8) / from.size().max(to.size());
        for first in (0..count).step_by(slice) {
            command.bytes = (slice.min(count - first) * data_type.size()) as u64;
            let aim = |words: &mut [u64], addresses: &[usize], size: usize| {
                (0..addresses.len())
                    .for_each(|index| words[index] = self.device.locate((addresses[index] + first * size) as u64));
            };
            aim(&mut command.sources, sources, from.size());
            aim(&mut command.destinations, destinations, to.size());
            self.push(self.next_block, command);
            self.next_block = (self.next_block + 1) % self.blocks;
        }
        self.finished + self.pending.len() as u64
    }

    /// How many commands are done, without a gap. It stops once the kernel has begun to fill its outputs with 0xFF,
    /// so that those bytes are never passed on as data.
    pub fn finished(&mut self) -> u64 {
        let done = self.pending.iter().take_while(|&&(block, sequence)| self.done(block) >= sequence).count();
        if done > 0 && !self.device_status.has_given_up() {
            self.pending.drain(..done);
            self.finished += done as u64;
        }
        self.finished
    }

    fn push(&mut self, block: usize, command: RelayCommand) {
        let number = self.posted[block];
        // A running kernel empties its rings without help from any peer.
        while number - self.done(block) >= RELAY_RING_LENGTH as u64 {
            if self.device_status.has_given_up() || self.device_status.is_aborted() {
                return self.pending.push_back((block, u64::MAX));
            }
            std::thread::yield_now();
        }
        let start = RELAY_RINGS + block * RELAY_RING_BYTES + RELAY_COMMANDS;
        let start = start + number as usize % RELAY_RING_LENGTH * RELAY_COMMAND_BYTES;
        let used = std::mem::offset_of!(RelayCommand, sources) / 8 + command.source_count as usize;
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&command));
        (1..used).for_each(|index| self.word(start + 8 * index).store(words[index], Relaxed));
        self.word(start).store(number + 1, Release);
        self.posted[block] += 1;
        self.pending.push_back((block, number + 1));
    }

    fn done(&self, block: usize) -> u64 {
        self.word(RELAY_RINGS + block * RELAY_RING_BYTES + RELAY_DONE).load(Acquire)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.memory.pinned.words()[offset / 8]
    }
}
