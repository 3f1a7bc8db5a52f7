//! How a NIC reaches memory.
//!
//! A registration pins pages, so it would go stale if the program freed them and mapped others at the same address.
//! None is therefore kept beyond its message, except for the library's regions and for on-demand paging, which pins
//! nothing.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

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
/// Without relaxed ordering, since a signal must not pass its put.
const WRITABLE: u32 = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE;

/// What libibverbs calls a memory region.
pub struct Keys {
    handle: Owned<Mr>,
    _device: Arc<Device>,
}

impl Keys {
    fn of_host(device: &Arc<Device>, span: Span, access: u32) -> io::Result<Self> {
        let (library, start) = (&device.library, span.address);
        // SAFETY: the kernel checks the range, and only requests use it.
        let handle = unsafe {
            let made = (library.ibv_reg_mr_iova2)(device.domain.raw(), start as _, span.bytes, start as u64, access);
            Owned::new(made, library.ibv_dereg_mr, "register memory for RDMA")?
        };
        Ok(Self { handle, _device: device.clone() })
    }

    fn of_gpu(device: &Arc<Device>, span: Span, dma_buf: BorrowedFd<'_>) -> io::Result<Self> {
        let (library, domain, file) = (&device.library, device.domain.raw(), dma_buf.as_raw_fd());
        // SAFETY: the kernel checks the descriptor and the range.
        let handle = unsafe {
            let made = (library.ibv_reg_dmabuf_mr)(domain, 0, span.bytes, span.address as u64, file, WRITABLE);
            Owned::new(made, library.ibv_dereg_mr, "register GPU memory as a dma-buf")?
        };
        Ok(Self { handle, _device: device.clone() })
    }

    pub fn local(&self) -> u32 {
        self.handle.fields().lkey
    }

    /// What a peer needs in order to write to `address`.
    pub fn remote(&self, address: usize) -> Remote {
        Remote { address: address as u64, key: self.handle.fields().rkey }
    }
}

/// A connection's own pages.
pub struct Pages {
    keys: Option<Keys>,
    span: Span,
}

impl Pages {
    pub fn new(device: &Arc<Device>, bytes: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE)? };
        let mut pages = Self { keys: None, span: Span { address: start as usize, bytes } };
        // SAFETY: a child never uses them. Were they shared with it, the NIC could be left with the child's copy.
        unsafe { mm::madvise(start, bytes, Advice::LinuxDontFork)? };
        pages.keys = Some(Keys::of_host(device, pages.span, WRITABLE)?);
        Ok(pages)
    }

    pub fn keys(&self) -> &Keys {
        self.keys.as_ref().expect("registered when made")
    }

    pub fn at(&self, offset: usize) -> usize {
        self.span.address + offset
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.keys.take().is_some_and(|keys| keys.handle.is_inherited()) {
            // SAFETY: the mapping is ours, and the NIC has let go of it.
            let _ = unsafe { mm::munmap(self.span.address as _, self.span.bytes) };
        }
    }
}

struct Region {
    span: Span,
    on_gpu: bool,
    /// Host memory is pinned at its first use, so that a region which is never used costs nothing.
    keys: OnceLock<Option<Arc<Keys>>>,
}

/// A port, and the memory that it can reach.
pub struct Nic {
    pub port: Port,
    regions: Mutex<BTreeMap<u64, Region>>,
    /// The whole address space, where the device can follow the page tables. It is only read: a key that let peers
    /// write would open all of the process to them.
    on_demand: Option<Arc<Keys>>,
}

impl Nic {
    pub fn new(port: Port) -> Self {
        let everything = Span { address: 0, bytes: usize::MAX };
        let on_demand = Keys::of_host(&port.device, everything, abi::ACCESS_ON_DEMAND).ok().map(Arc::new);
        Self { port, regions: Mutex::default(), on_demand }
    }

    pub fn add_region(&self, key: u64, memory: Memory<'_>) -> io::Result<()> {
        let region = match memory {
            Memory::Host(span) => Region { span, on_gpu: false, keys: OnceLock::new() },
            Memory::Gpu(span, dma_buf) => {
                let keys = Arc::new(Keys::of_gpu(&self.port.device, span, dma_buf)?);
                Region { span, on_gpu: true, keys: Some(keys).into() }
            }
        };
        self.regions.lock().insert(key, region);
        Ok(())
    }

    pub fn remove_region(&self, key: u64) {
        self.regions.lock().remove(&key);
    }

    fn keys_of(&self, region: &Region) -> Option<Arc<Keys>> {
        let pin = || {
            let pinned = Keys::of_host(&self.port.device, region.span, WRITABLE).map(Arc::new);
            pinned.inspect_err(|error| tracing::warn!("messages between hosts will be slower: {error}")).ok()
        };
        region.keys.get_or_init(|| (self.port.device.pinning >= Pinning::Regions).then(pin).flatten()).clone()
    }

    /// The start and the length of a region, if peers can write straight to it.
    pub fn offer(&self, key: u64) -> Option<(Remote, u64)> {
        let regions = self.regions.lock();
        let region = regions.get(&key)?;
        Some((self.keys_of(region)?.remote(region.span.address), region.span.bytes as u64))
    }

    /// The keys through which the NIC is to read a piece, unless it is to be copied.
    pub fn reach(&self, piece: Span) -> Option<Arc<Keys>> {
        let holds = |region: &&Region| {
            piece.address >= region.span.address
                && piece.address + piece.bytes <= region.span.address + region.span.bytes
        };
        if let Some(region) = self.regions.lock().values().find(holds) {
            return (region.on_gpu || piece.bytes >= WORTH_A_REQUEST).then(|| self.keys_of(region))?;
        }
        let device = &self.port.device;
        // What cannot be pinned, for the limit on locked memory or for its kind, is copied.
        match &self.on_demand {
            _ if piece.bytes < WORTH_REGISTERING => None,
            Some(everything) => Some(everything.clone()),
            None if device.pinning < Pinning::Anything => None,
            None => Keys::of_host(device, piece, abi::ACCESS_RELAXED_ORDERING).ok().map(Arc::new),
        }
    }
}
