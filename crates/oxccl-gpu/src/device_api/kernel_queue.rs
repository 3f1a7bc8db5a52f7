//! The host's side of `kernels/device/kernel_queue.h`: what kernels are told of a queue, and the kernel that tries it.
#![allow(missing_docs)]

use std::os::fd::OwnedFd;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::{DevComm, PinnedPages, user_program};
use crate::driver::{Address, Device, DriverError, Kernel, Launch, Program, Result};
use crate::launch::Engine;
use crate::memory::allocation::Handle;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct QueueRecord {
    /// The address of `own_counts`, here or in the record of another context that has the same queue.
    pub counts: Address,
    /// How many slots may be unfinished.
    pub depth: u64,
    pub ring: Address,
    pub slots: u64,
    pub doorbell: Address,
    pub posted: Address,
    /// This and the next three are for a NIC.
    pub completions: Address,
    pub entries: u64,
    pub consumed: Address,
    pub number: u64,
    pub padding: [u64; 6],
    pub own_counts: [u64; 16],
}

/// One rank's part of a window, as its NIC knows it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RegisteredPart {
    pub start: Address,
    pub bytes: u64,
    /// The remote one, then the local one.
    pub keys: [u32; 2],
    pub padding: u64,
}

/// A dma-buf of the allocation that holds `bytes` at `address`, and their offset in it.
pub fn dma_buf_around(device: &dyn Device, address: Address, bytes: usize) -> Result<(OwnedFd, u64)> {
    let found = device.find_physical(address)?.map(|backing| (Handle(device, backing.physical), backing));
    let (_handle, backing) = found
        .filter(|(_, backing)| (address - backing.start) as usize + bytes <= backing.len)
        .ok_or_else(|| DriverError("it is not within one allocation from ncclMemAlloc".into()))?;
    // SAFETY: the range is one whole mapping.
    Ok((unsafe { device.export_dma_buf(backing.start, backing.len) }?, address - backing.start))
}

/// As [`user_program`], with the code that drives queues if that is `wanted`.
pub fn user_program_with_queues(source: &str, wanted: bool) -> Program<'_> {
    let defines = wanted.then(|| "OXCCL_GIN_KERNEL_QUEUES=1".into());
    Program { defines: defines.into_iter().collect(), ..user_program(source) }
}

pub fn proof_program() -> Program<'static> {
    user_program(include_str!("../../kernels/proof.cu"))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ProofArgs {
    comm: DevComm,
    source: u64,
    marks: u64,
}

/// The kernel that sends a put and a signal through each of a rank's queues.
pub struct ProofKernel(Kernel);

impl ProofKernel {
    /// It may wait for running kernels.
    pub fn load(engine: &Engine) -> Result<Self> {
        Ok(Self(engine.device.load(&proof_program(), &["oxccl_prove_queues"])?[0]))
    }

    /// Runs it, and ends its waits once `is_hopeless`. Says whether all of its requests were done before that.
    ///
    /// # Safety
    /// The communicator's queues must be connected, and its resources must have what `proof.cu` says at both offsets.
    pub unsafe fn run(
        &self,
        engine: &Engine,
        comm: &DevComm,
        [source, marks]: [usize; 2],
        is_hopeless: impl Fn() -> bool,
    ) -> Result<bool> {
        use std::sync::atomic::Ordering::Relaxed;
        // Flags of its own, so that a failure here leaves the communicator as it was.
        let flags = PinnedPages::take(&engine.device, 16)?;
        let [abort, gave_up] = [0, 1].map(|word| &flags.words()[word]);
        [abort, gave_up].iter().for_each(|flag| flag.store(0, Relaxed));
        let comm = DevComm {
            abort_flag: flags.address(),
            gave_up: flags.address() + 8,
            store_bytes: 0,
            proxies_address_signals: 0,
            ..*comm
        };
        let (args, stream) = (ProofArgs { comm, source: source as u64, marks: marks as u64 }, engine.stream.handle);
        let argument = bytemuck::bytes_of(&args);
        // SAFETY: the argument is the kernel's, the stream is the engine's, and the caller vouches for the rest.
        unsafe {
            engine.device.launch(&Launch {
                kernel: self.0,
                blocks: 1,
                threads: 64,
                argument,
                stream,
                overlaps: false,
                padding_bytes: 0,
            })?;
            while !engine.device.is_idle(stream)? {
                abort.fetch_or(is_hopeless().into(), Relaxed);
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(gave_up.load(Relaxed) == 0)
    }
}
