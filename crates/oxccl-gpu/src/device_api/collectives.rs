//! Launches the collectives of `kernels/gin_collective.cu`.

use bytemuck::{Pod, Zeroable};
use oxccl_plan::cluster::{GIN_BOX_BYTES, GIN_SHARE_BYTES};
use oxccl_plan::{Call, HostLayout, MAX_RANKS};

use super::{DevComm, OFFSET_BITS, built_in_on_device_api};
use crate::driver::{Address, Kernel, Program, Result, Stream};
use crate::launch::Engine;
use crate::launch::collective::Buffer;
use crate::layout::{CollectiveArgs, KernelComm, SHARE_ALIGNMENT};
use crate::memory::geometry::even_share;

/// A word for each rank.
const ROW_BYTES: usize = 8 * MAX_RANKS;
/// A block has a row, an outbox and two inboxes.
const AREA_BYTES: usize = ROW_BYTES + 3 * GIN_BOX_BYTES;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GinArgs {
    comm: KernelComm,
    call: CollectiveArgs,
    dev_comm: DevComm,
    input_place: u64,
    output_place: u64,
    areas: u64,
    area_bytes: u64,
    host_ends: u64,
    ranks_by_host: [u8; MAX_RANKS],
}

/// The program of [`GinLauncher`], for blocks of up to `threads` threads.
pub fn gin_collective_program(threads: usize, drives_queues: bool) -> Program<'static> {
    let mut program = built_in_on_device_api(include_str!("../../kernels/gin_collective.cu"), threads);
    program.defines.push(format!("OXCCL_GIN_KERNEL_QUEUES={}", u8::from(drives_queues)));
    program
}

/// A device communicator of the library's own, and the kernel that uses it.
pub struct GinLauncher {
    kernel: Kernel,
    dev_comm: DevComm,
    /// Its offset among the resources.
    buffer: usize,
    /// The shape of the tree that sums are made by.
    host_ends: u64,
    ranks_by_host: [u8; MAX_RANKS],
}

impl GinLauncher {
    /// The buffer that so many blocks need. They also need a context each, with a signal for each rank.
    pub fn buffer_bytes(blocks: usize) -> usize {
        2 * ROW_BYTES + blocks * AREA_BYTES
    }

    /// For up to [`GIN_RANKS`](oxccl_plan::cluster::GIN_RANKS) ranks. It may wait for running kernels.
    pub fn load(engine: &Engine, dev_comm: DevComm, buffer: usize, layout: &HostLayout) -> Result<Self> {
        let (mut host_ends, mut ranks_by_host) = (0, [0; MAX_RANKS]);
        for rank in 0..layout.ranks() {
            ranks_by_host[layout.position_of(rank)] = rank as u8;
            host_ends |=
                u64::from(layout.members(layout.host_of(rank)).last() == Some(&rank)) << layout.position_of(rank);
        }
        let program = gin_collective_program(engine.device.info().block_threads, dev_comm.kernel_queues > 0);
        Ok(Self {
            kernel: engine.device.load(&program, &["oxccl_gin_collective"])?[0],
            dev_comm,
            buffer,
            host_ends,
            ranks_by_host,
        })
    }

    /// An input and an output, with room for an element of each rank, whose content does not matter.
    pub fn spare_rows(&self) -> [Address; 2] {
        [0, ROW_BYTES].map(|offset| self.dev_comm.resources + (self.buffer + offset) as u64)
    }

    /// Enqueues an alltoall, or an allreduce without scalars, that is not empty.
    ///
    /// # Safety
    /// The stream and the buffers must be valid until it has run. The engine's last launch must be a collective with
    /// this call's fingerprint, whose result depends on all ranks.
    pub unsafe fn enqueue(&self, engine: &mut Engine, call: &Call, buffers: [Buffer; 2], stream: Stream) -> Result<()> {
        let ([input, output], ranks, segment_bytes) = (buffers, self.dev_comm.ranks as usize, call.segment_bytes());
        let share =
            even_share(segment_bytes, segment_bytes.div_ceil(GIN_SHARE_BYTES).min(self.dev_comm.contexts as usize));
        let reduces = call.collective.reduces();
        // In an alltoall in place, peers would overwrite segments that are yet to be sent.
        let is_overwritten = !reduces && input.address.abs_diff(output.address) < (segment_bytes * ranks) as u64;
        let place =
            |buffer: Buffer| buffer.window.map_or(0, |(slot, offset)| ((1 + slot) << OFFSET_BITS | offset) as u64);
        let argument = |comm| GinArgs {
            comm,
            call: CollectiveArgs {
                comm: KernelComm { ranks: ranks as u32, ..KernelComm::zeroed() },
                input: input.address,
                output: output.address,
                segment_bytes: segment_bytes as u64,
                share_bytes: share as u64,
                slot_bytes: (GIN_BOX_BYTES / ranks / SHARE_ALIGNMENT * SHARE_ALIGNMENT) as u32,
                reduces: reduces.into(),
                op: call.op as u32,
                data_type: call.data_type as u32,
                ..CollectiveArgs::zeroed()
            },
            dev_comm: self.dev_comm,
            input_place: place(input),
            output_place: if is_overwritten { 0 } else { place(output) },
            areas: (self.buffer + 2 * ROW_BYTES) as u64,
            area_bytes: AREA_BYTES as u64,
            host_ends: self.host_ends,
            ranks_by_host: self.ranks_by_host,
        };
        let shape = [segment_bytes.div_ceil(share), engine.device.info().block_threads];
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe { engine.launch(self.kernel, shape, stream, argument) }
    }
}
