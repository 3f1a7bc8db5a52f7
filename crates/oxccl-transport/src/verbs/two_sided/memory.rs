//! How a NIC reaches memory.
//!
//! A registration pins pages, so it would go stale if the program freed them and mapped others at the same address.
//! None is therefore kept beyond its message, except for adopted memory and for on-demand paging, which pins nothing.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use oxccl_os::lock;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::abi::{self, Mr};
use super::format::PLACE_BYTES;
use super::library::{Owned, Pinning};
use super::ports::{Device, Port};
use oxccl_bootstrap::wire::Span;

/// Less than this is copied sooner than it is registered.
const WORTH_REGISTERING: usize = 256 << 10;
/// Less than this is copied sooner than it gets a request of its own.
const WORTH_A_REQUEST: usize = 2048;
/// Only completions say that data has come, so the order of its parts is free.
const WRITABLE: u32 = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE | abi::ACCESS_RELAXED_ORDERING;

/// Registered memory.
pub struct Region {
    handle: Owned<Mr>,
    _device: Arc<Device>,
    pub span: Span,
    pub on_gpu: bool,
}

impl Region {
    fn register(device: &Arc<Device>, span: Span, access: u32) -> io::Result<Self> {
        let (library, start) = (&device.library, span.address);
        // SAFETY: the kernel checks the range, and only requests use it.
        let handle = unsafe {
            let made = (library.ibv_reg_mr_iova2)(device.domain.raw(), start as _, span.bytes, start as u64, access);
            Owned::new(made, library.ibv_dereg_mr, "register memory for RDMA")?
        };
        Ok(Self { handle, _device: device.clone(), span, on_gpu: false })
    }

    pub fn of_host(device: &Arc<Device>, span: Span) -> io::Result<Self> {
        Self::register(device, span, WRITABLE)
    }

    /// Strictly ordered, since the read that flushes it must not pass a write. Peers' queue pairs allow no reads.
    pub fn of_gpu(device: &Arc<Device>, span: Span, dma_buf: BorrowedFd<'_>) -> io::Result<Self> {
        let access = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_WRITE | abi::ACCESS_REMOTE_READ;
        let (library, domain, file) = (&device.library, device.domain.raw(), dma_buf.as_raw_fd());
        // SAFETY: the kernel checks the descriptor and the range.
        let handle = unsafe {
            let made = (library.ibv_reg_dmabuf_mr)(domain, 0, span.bytes, span.address as u64, file, access);
            Owned::new(made, library.ibv_dereg_mr, "register GPU memory as a dma-buf")?
        };
        Ok(Self { handle, _device: device.clone(), span, on_gpu: true })
    }

    pub fn local_key(&self) -> u32 {
        self.handle.fields().lkey
    }

    pub fn remote_key(&self) -> u32 {
        self.handle.fields().rkey
    }
}

/// A wire's own pages.
pub struct Pages {
    region: Option<Region>,
    span: Span,
}

impl Pages {
    pub fn new(device: &Arc<Device>, bytes: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE)? };
        let mut pages = Self { region: None, span: Span { address: start as usize, bytes } };
        // SAFETY: a child never uses them. Were they shared with it, the NIC could be left with the child's copy.
        unsafe { mm::madvise(start, bytes, Advice::LinuxDontFork)? };
        pages.region = Some(Region::of_host(device, pages.span)?);
        Ok(pages)
    }

    pub fn region(&self) -> &Region {
        self.region.as_ref().expect("registered when made")
    }

    pub fn at(&self, offset: usize) -> usize {
        self.span.address + offset
    }

    /// A copy of bytes that the peer wrote, and may write again at any time.
    pub fn read<const N: usize>(&self, offset: usize) -> [u8; N] {
        assert!(offset + N <= self.span.bytes);
        // SAFETY: they are in the mapping.
        unsafe { (self.at(offset) as *const [u8; N]).read_volatile() }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.region.take().is_some_and(|region| region.handle.is_inherited()) {
            // SAFETY: the mapping is ours, and the NIC has let go of it.
            let _ = unsafe { mm::munmap(self.span.address as _, self.span.bytes) };
        }
    }
}

/// A port, and the memory that it can reach.
pub struct Nic {
    pub port: Port,
    pub adopted: Mutex<Vec<Arc<Region>>>,
    /// The whole address space, where the device can follow the page tables. It is only read: a key that let peers
    /// write would open all of the process to them.
    on_demand: Option<Arc<Region>>,
}

/// Which way a message's bytes go.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Source,
    Target,
}

/// A part of a span that is all reached in one way: by the NIC through `region`, or else by copying.
#[derive(Clone)]
pub struct Piece {
    pub span: Span,
    pub region: Option<Arc<Region>>,
}

impl Piece {
    /// Splits off up to `bytes` from the start.
    pub fn take(&mut self, bytes: usize) -> Self {
        let Span { address, bytes: all } = self.span;
        let bytes = bytes.min(all);
        self.span = Span { address: address + bytes, bytes: all - bytes };
        Self { span: Span { address, bytes }, region: self.region.clone() }
    }

    pub fn is_on_gpu(&self) -> bool {
        self.region.as_ref().is_some_and(|region| region.on_gpu)
    }
}

impl Nic {
    pub fn new(port: Port) -> Self {
        let everything = Span { address: 0, bytes: usize::MAX };
        let on_demand = Region::register(&port.device, everything, abi::ACCESS_ON_DEMAND).ok().map(Arc::new);
        Self { port, adopted: Mutex::default(), on_demand }
    }

    /// The first piece of `span`.
    fn reach(&self, mut span: Span, usage: Use) -> Piece {
        span.bytes = span.bytes.min(PLACE_BYTES);
        for region in lock(&self.adopted).iter() {
            match span.address.checked_sub(region.span.address) {
                Some(offset) if offset < region.span.bytes => {
                    span.bytes = span.bytes.min(region.span.bytes - offset);
                    let is_direct = region.on_gpu || span.bytes >= WORTH_A_REQUEST;
                    return Piece { span, region: is_direct.then(|| region.clone()) };
                }
                Some(_) => {}
                None => span.bytes = span.bytes.min(region.span.address - span.address),
            }
        }
        let device = &self.port.device;
        // What cannot be pinned, for the limit on locked memory or for its kind, is copied.
        let pin = |access| Region::register(device, span, access).ok().map(Arc::new);
        let region = match usage {
            _ if span.bytes < WORTH_REGISTERING => None,
            Use::Source if self.on_demand.is_some() => self.on_demand.clone(),
            _ if device.pinning < Pinning::Anything => None,
            Use::Source => pin(abi::ACCESS_RELAXED_ORDERING),
            Use::Target => pin(WRITABLE),
        };
        Piece { span, region }
    }
}

/// The bytes of one direction's messages that have not had their turn. Pieces are registered only when it comes.
#[derive(Default)]
pub struct Backlog {
    started: Option<Piece>,
    spans: VecDeque<Span>,
}

impl Backlog {
    /// Adds a message, and returns its length.
    pub fn push(&mut self, spans: &[Span]) -> usize {
        let earlier = self.spans.len();
        for &span in spans.iter().filter(|span| span.bytes > 0) {
            let has_begun = self.spans.len() > earlier;
            match self.spans.back_mut() {
                Some(last) if has_begun && last.address + last.bytes == span.address => last.bytes += span.bytes,
                _ => self.spans.push_back(span),
            }
        }
        spans.iter().map(|span| span.bytes).sum()
    }

    /// The next piece, from which the caller takes what it needs. No piece crosses from one message to the next.
    pub fn next(&mut self, nic: &Nic, usage: Use) -> &mut Piece {
        self.started.get_or_insert_with(|| {
            let span = self.spans.pop_front().expect("a message with bytes left has a span");
            let piece = nic.reach(span, usage);
            if piece.span.bytes < span.bytes {
                let Span { address, bytes } = piece.span;
                self.spans.push_front(Span { address: address + bytes, bytes: span.bytes - bytes });
            }
            piece
        })
    }

    /// Up to `bytes` of the next piece.
    pub fn take(&mut self, nic: &Nic, usage: Use, bytes: usize) -> Piece {
        let piece = self.next(nic, usage);
        if bytes < piece.span.bytes { piece.take(bytes) } else { self.started.take().expect("just started") }
    }
}
