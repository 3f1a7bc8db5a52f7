//! The memory in which an executor's data crosses between hosts.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use oxccl_bootstrap::{ControlPlane, Failure};
use oxccl_gpu::device_api::PinnedPages;
use oxccl_gpu::{Allocation, Engine};
use oxccl_os::SharedMemory;
use oxccl_proxy::{Proxy, Region, Span, place};
use oxccl_transport::trial::{self, Subject};
use oxccl_transport::{Memory, Registration, SOCKETS, Transport};

use crate::config::settings::Settings;
use crate::config::values::GpuDirectLevel;
use crate::memory::windows::OwnKey;

enum Backing {
    Plain(SharedMemory),
    Pinned(PinnedPages),
    Gpu(Allocation),
}

/// A zeroed region of the port channel, with the same key on all ranks. The proxy holds it until it stops.
pub struct NetBuffer {
    key: u64,
    bytes: usize,
    backing: Backing,
}

impl NetBuffer {
    /// With all ranks: the CPU executor's, which takes up memory only where it is used.
    pub fn for_cpu(proxy: &Proxy, control_plane: &ControlPlane, bytes: usize) -> Result<Arc<Self>, Failure> {
        let backing = Backing::Plain(SharedMemory::create(bytes)?);
        Self { key: OwnKey::CpuNetBuffer.key(), bytes, backing }.publish(proxy, control_plane, None)
    }

    /// With all ranks: the GPU executor's. It is on the GPU if GPUDirect works for every rank, and otherwise pinned.
    pub fn for_gpu(
        proxy: &Proxy,
        control_plane: &ControlPlane,
        engine: &Engine,
        settings: &Settings,
        bytes: usize,
    ) -> Result<Arc<Self>, Failure> {
        let key = OwnKey::GpuNetBuffer.key();
        let Some((registration, memory)) = try_gpu(&**proxy.transport(), control_plane, engine, settings, key, bytes)?
        else {
            return Self::pinned(proxy, control_plane, engine, OwnKey::GpuNetBuffer, bytes);
        };
        // SAFETY: the range is the whole allocation.
        unsafe { engine.clear(memory.address(), memory.bytes()) }?;
        Self { key, bytes, backing: Backing::Gpu(memory) }.publish(proxy, control_plane, Some(registration))
    }

    /// With all ranks: one in pinned host memory.
    pub(crate) fn pinned(
        proxy: &Proxy,
        control_plane: &ControlPlane,
        engine: &Engine,
        key: OwnKey,
        bytes: usize,
    ) -> Result<Arc<Self>, Failure> {
        let pages = PinnedPages::take(engine.device(), bytes)?;
        pages.words().iter().for_each(|word| word.store(0, Relaxed));
        Self { key: key.key(), bytes, backing: Backing::Pinned(pages) }.publish(proxy, control_plane, None)
    }

    fn publish(
        self,
        proxy: &Proxy,
        control_plane: &ControlPlane,
        on_gpu: Option<Registration>,
    ) -> Result<Arc<Self>, Failure> {
        let span = Span { address: self.host_address().unwrap_or(self.address() as usize), bytes: self.bytes };
        let (buffer, is_on_gpu) = (Arc::new(self), on_gpu.is_some());
        let registration = on_gpu.map_or_else(|| proxy.transport().register(buffer.key, Memory::Host(span)), Ok)?;
        // SAFETY: the buffer owns the memory.
        proxy.add_region(buffer.key, unsafe { Region::registered(span, is_on_gpu, registration, buffer.clone()) });
        control_plane.barrier("register a net buffer").map(|()| buffer)
    }

    /// Its first byte, for the executor that it was made for.
    pub fn address(&self) -> u64 {
        match &self.backing {
            Backing::Plain(memory) => memory.as_ptr() as u64,
            Backing::Pinned(pages) => pages.address(),
            Backing::Gpu(memory) => memory.address(),
        }
    }

    /// Its first byte for the host, unless it is on the GPU.
    pub fn host_address(&self) -> Option<usize> {
        match &self.backing {
            Backing::Plain(memory) => Some(memory.as_ptr() as usize),
            Backing::Pinned(pages) => Some(pages.words().as_ptr() as usize),
            Backing::Gpu(_) => None,
        }
    }

    /// Its region's key.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// How puts name one of its bytes, on any rank.
    pub fn place(&self, offset: usize) -> u64 {
        place(self.key, offset)
    }

    /// The device memory that it holds.
    pub fn device_bytes(&self) -> usize {
        if let Backing::Gpu(memory) = &self.backing { memory.bytes() } else { 0 }
    }
}

/// With all ranks: GPU memory that the NICs have been seen to reach, for every one of them or for none.
fn try_gpu(
    transport: &dyn Transport,
    control_plane: &ControlPlane,
    engine: &Engine,
    settings: &Settings,
    key: u64,
    bytes: usize,
) -> Result<Option<(Registration, Allocation)>, Failure> {
    let is_forbidden = settings.gpu_direct_level == GpuDirectLevel::Loc;
    let register = || -> Result<_, Box<dyn std::error::Error>> {
        let forbidden = is_forbidden.then_some("NCCL_NET_GDR_LEVEL forbids GPUDirect");
        forbidden.or(transport.gpu_obstacle()).map_or(Ok(()), Err)?;
        let memory = Allocation::coherent(engine.device(), bytes.max(trial::BYTES))?;
        let span = Span { address: memory.address() as usize, bytes: memory.bytes() };
        // SAFETY: the range is the whole of a live allocation.
        let export = || unsafe { engine.device().export_dma_buf(memory.address(), span.bytes) }.ok();
        let dma_buf = settings.allows_dma_buf.then(export).flatten();
        Ok((transport.register(key, Memory::Gpu(span, dma_buf.as_ref().map(|file| (file.as_fd(), 0))))?, memory))
    };
    let own = register().map_err(|error| error.to_string());
    let complaints = control_plane.all_gather("offer GPU memory to the network", &own.as_ref().err().cloned())?;
    if let Some((rank, cause)) = complaints.iter().enumerate().find_map(|(rank, it)| Some((rank, it.as_ref()?))) {
        tracing::info!("data between hosts is staged in pinned host memory: on rank {rank}, {cause}");
        static WARNED: Once = Once::new();
        if rank == control_plane.rank() && !is_forbidden && transport.name() != SOCKETS {
            WARNED.call_once(|| {
                tracing::warn!(
                    "all ranks do without GPUDirect, and stage their data between hosts in pinned host memory: on rank \
                     {rank}, {cause}. NCCL_NET_GDR_LEVEL=LOC accepts that"
                );
            });
        }
        return Ok(None);
    }
    let own = own.expect("no rank has complained");
    let start = own.1.address();
    // SAFETY: the allocation has all that a trial uses.
    let write = &|bytes: &[u8]| unsafe { engine.write(start, bytes) }.map_err(io::Error::other);
    // SAFETY: as above.
    let read = &|bytes: &mut [u8]| unsafe { engine.read(start, bytes) }.map_err(io::Error::other);
    let subject = Subject { key, address: start as usize, on_gpu: true, write, read };
    let Some((rank, cause)) = trial::between_hosts(control_plane, transport, &subject)? else { return Ok(Some(own)) };
    if control_plane.rank() == 0 {
        tracing::warn!(
            "a test of GPUDirect failed on rank {rank}: {cause}; all ranks stage their data between hosts in pinned host \
             memory instead"
        );
    }
    Ok(None)
}
