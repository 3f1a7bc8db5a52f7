//! How a NIC reaches memory.
//!
//! A registration pins pages, so it would go stale if the program freed them and mapped others at the same address.
//! None is therefore kept beyond its message, except for regions and for on-demand paging, which pins nothing.
//!
//! A region has two. Peers write data through one with relaxed ordering. In the library's regions they write signals
//! through the other, which is strict, so that no signal passes its data. In a window the other is only read, so that a
//! message that is still leaving keeps no peer's key alive.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::abi::{self, Mr};
use super::library::{Owned, Pinning};
use super::ports::{Device, Port};
use super::queues::Remote;
use crate::{Memory, Span};

/// The most in one write.
pub const PIECE_BYTES: usize = 4 << 20;
/// Less than this is copied sooner than it is registered.
const WORTH_REGISTERING: usize = 256 << 10;
/// Less than this is copied, so that it can share a request or travel inside one.
const WORTH_A_REQUEST: usize = 256;
pub const WRITABLE: u32 = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE;

/// What libibverbs calls a memory region.
pub struct Keys {
    handle: Owned<Mr>,
    _device: Arc<Device>,
}

impl Keys {
    /// Registers memory by its address. For a GPU's, the kernel needs a peer memory module.
    pub fn at(device: &Arc<Device>, span: Span, access: u32) -> io::Result<Self> {
        let (library, start) = (&device.library, span.address);
        // SAFETY: the kernel checks the range, and only requests use it.
        let handle = unsafe {
            let made = (library.ibv_reg_mr_iova2)(device.domain.raw(), start as _, span.bytes, start as u64, access);
            Owned::new(made, library.ibv_dereg_mr, "register memory for RDMA")?
        };
        Ok(Self { handle, _device: device.clone() })
    }

    fn of(device: &Arc<Device>, memory: Memory<'_>, access: u32) -> io::Result<Self> {
        let (span, dma_buf) = match memory {
            Memory::Host(span) => return Self::at(device, span, access),
            Memory::Gpu(span, dma_buf) => (span, dma_buf.ok_or_else(|| io::Error::other("the GPU makes no dma-buf"))),
        };
        let (library, domain) = (&device.library, device.domain.raw());
        // SAFETY: the kernel checks the descriptor and the range.
        let handle = dma_buf.and_then(|(file, offset)| unsafe {
            let made =
                (library.ibv_reg_dmabuf_mr)(domain, offset, span.bytes, span.address as u64, file.as_raw_fd(), access);
            Owned::new(made, library.ibv_dereg_mr, "register GPU memory as a dma-buf")
        });
        handle.map(|handle| Self { handle, _device: device.clone() }).or_else(|first| {
            let remedy = "load nvidia-peermem, or use NVIDIA's open kernel modules on Linux 5.12 or later";
            let explain = |second| io::Error::other(format!("{first}, and by its address, {second}; {remedy}"));
            Self::at(device, span, access).map_err(explain)
        })
    }

    pub fn local(&self) -> u32 {
        self.handle.fields().lkey
    }

    /// What a peer needs in order to write to `address`.
    pub fn remote(&self, address: usize) -> Remote {
        Remote { address: address as u64, key: self.handle.fields().rkey }
    }
}

/// How a peer writes straight to a region.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Offer {
    pub data: Remote,
    /// A window has none, since its signals must be read before they are written.
    pub signals: Option<Remote>,
    pub bytes: u64,
}

struct Pinned {
    data: Arc<Keys>,
    signals: Option<Arc<Keys>>,
    source: Arc<Keys>,
}

struct Region {
    span: Span,
    on_gpu: bool,
    is_window: bool,
    /// Host memory is pinned at its first use, so that a region which is never used costs nothing.
    pinned: OnceLock<Option<Pinned>>,
}

/// A port, and the memory that it can reach.
pub struct Nic {
    pub port: Port,
    regions: Mutex<BTreeMap<u64, Region>>,
    /// Counts the changes to those. All ranks change theirs alike, and use keys again, so it dates the peers' offers.
    pub changes: AtomicU64,
    /// The whole address space, where the device can follow the page tables. It is only read: a key that let peers
    /// write would open all of the process to them.
    on_demand: OnceLock<Option<Arc<Keys>>>,
}

impl Nic {
    pub fn new(port: Port) -> Self {
        Self { port, regions: Mutex::default(), changes: 0.into(), on_demand: OnceLock::new() }
    }

    fn relaxed(&self) -> u32 {
        if self.port.queues.is_relaxed { abi::ACCESS_RELAXED_ORDERING } else { 0 }
    }

    fn pin(&self, memory: Memory<'_>, is_window: bool) -> io::Result<Pinned> {
        let keys = |access| Keys::of(&self.port.device, memory, access).map(Arc::new);
        if is_window {
            return Ok(Pinned { data: keys(WRITABLE | self.relaxed())?, signals: None, source: keys(self.relaxed())? });
        }
        let strict = keys(WRITABLE)?;
        // It counts twice as locked memory, and is only slower without the second.
        let relaxed = self.port.queues.is_relaxed.then(|| keys(WRITABLE | self.relaxed()).ok()).flatten();
        let data = relaxed.unwrap_or_else(|| strict.clone());
        Ok(Pinned { source: data.clone(), data, signals: Some(strict) })
    }

    pub fn add_region(&self, key: u64, memory: Memory<'_>, is_window: bool) -> io::Result<()> {
        let (span, on_gpu, pinned) = match memory {
            Memory::Host(span) => (span, false, OnceLock::new()),
            Memory::Gpu(span, _) => (span, true, Some(self.pin(memory, is_window)?).into()),
        };
        self.regions.lock().insert(key, Region { span, on_gpu, is_window, pinned });
        self.changes.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn remove_region(&self, key: u64) {
        self.regions.lock().remove(&key);
        self.changes.fetch_add(1, Relaxed);
    }

    fn pinned<'r>(&self, region: &'r Region) -> Option<&'r Pinned> {
        let pin = || {
            let pinned = self.pin(Memory::Host(region.span), region.is_window);
            pinned.inspect_err(|error| tracing::warn!("messages between hosts will be slower: {error}")).ok()
        };
        let needed = if region.is_window { Pinning::Anything } else { Pinning::Regions };
        region.pinned.get_or_init(|| (self.port.device.pinning >= needed).then(pin).flatten()).as_ref()
    }

    /// How peers can write straight to a region, if they can.
    pub fn offer(&self, key: u64) -> Option<Offer> {
        let regions = self.regions.lock();
        let region = regions.get(&key)?;
        let (Pinned { data, signals, .. }, Span { address, bytes }) = (self.pinned(region)?, region.span);
        let signals = signals.as_ref().map(|keys| keys.remote(address));
        Some(Offer { data: data.remote(address), signals, bytes: bytes as u64 })
    }

    /// The keys through which the NIC is to read a piece, unless it is to be copied.
    pub fn reach(&self, piece: Span) -> Option<Arc<Keys>> {
        if let Some(region) = self.regions.lock().values().find(|region| region.span.holds(piece)) {
            let pinned = (region.on_gpu || piece.bytes >= WORTH_A_REQUEST).then(|| self.pinned(region))?;
            return pinned.map(|pinned| pinned.source.clone());
        }
        if piece.bytes < WORTH_REGISTERING {
            return None;
        }
        let (device, everything) = (&self.port.device, Span { address: 0, bytes: usize::MAX });
        // What cannot be pinned, for the limit on locked memory or for its kind, is copied.
        match self.on_demand.get_or_init(|| Keys::at(device, everything, abi::ACCESS_ON_DEMAND).ok().map(Arc::new)) {
            Some(everything) => Some(everything.clone()),
            None if device.pinning < Pinning::Anything => None,
            None => Keys::at(device, piece, self.relaxed()).ok().map(Arc::new),
        }
    }
}
