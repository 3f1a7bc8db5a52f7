//! Queue pairs that a GPU drives: all that the host knows of mlx5 NICs, through their direct-verbs library.
//!
//! libibverbs makes and connects the queue pairs, in memory that the GPU can reach, and libmlx5 says where their parts
//! are. The host posts nothing. It only looks at the completions, for errors and for the end of the work.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{LazyLock, Mutex};

use libloading::os::unix;

use super::abi::{self, Context, Cq, Mr, Qp};
pub use super::queues::Address;
use oxccl_os::lock;

use super::library::{Owned, check};
use super::ports::Port;
use super::queues::{Completions, QueuePair};
use crate::Span;

/// Of a request and of a completion.
const ENTRY_BYTES: u32 = 64;
/// How many reads and atomic adds every mlx5 NIC lets a queue pair have under way.
const MOST_READS: u8 = 16;
/// Without relaxed ordering, since a signal must not pass its put.
const ACCESS: u32 = abi::ACCESS_REMOTE_WRITE | abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_ATOMIC;

/// The names and numbers of `mlx5dv.h`. A field whose name starts with `_` stands for unused ones.
mod dv {
    use super::*;

    pub const CTX_ATTR_BUF_ALLOCATORS: c_int = 1;
    pub const OBJ_QP: u64 = 1;
    pub const OBJ_CQ: u64 = 2;
    pub const CQE_REQ: u8 = 0;
    pub const CQE_INVALID: u8 = 15;
    pub const CQE_SYNDROME_WR_FLUSH_ERR: u8 = 5;

    #[repr(C)]
    pub struct CtxAllocators {
        pub alloc: unsafe extern "C" fn(usize, *const Mlx5) -> usize,
        pub free: unsafe extern "C" fn(usize, *const Mlx5),
        pub data: *const Mlx5,
    }

    #[derive(Default)]
    #[repr(C)]
    pub struct WorkQueue {
        pub buf: usize,
        pub wqe_cnt: u32,
        pub stride: u32,
    }

    #[derive(Default)]
    #[repr(C)]
    pub struct QpParts {
        pub dbrec: usize,
        pub sq: WorkQueue,
        _rq: WorkQueue,
        pub bf_reg: usize,
        _rest: [u64; 6],
    }

    #[derive(Default)]
    #[repr(C)]
    pub struct CqParts {
        pub buf: usize,
        pub dbrec: usize,
        pub cqe_cnt: u32,
        pub cqe_size: u32,
        _rest: [u64; 3],
    }

    #[repr(C)]
    pub struct Obj(pub *mut Qp, pub *mut QpParts, pub *mut Cq, pub *mut CqParts, pub [usize; 10]);

    pub struct Library {
        pub is_supported: unsafe extern "C" fn(*mut abi::Device) -> bool,
        pub set_context_attr: unsafe extern "C" fn(*mut Context, c_int, *const CtxAllocators) -> c_int,
        pub init_obj: unsafe extern "C" fn(*mut Obj, u64) -> c_int,
    }

    /// It is also libibverbs' provider for these NICs, so a host without it lists none of them.
    pub static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
        // SAFETY: its initialisers only register the provider, it is never unloaded, and these are the header's types.
        unsafe {
            let library = std::mem::ManuallyDrop::new(unix::Library::new("libmlx5.so.1").ok()?);
            Some(Library {
                is_supported: *library.get("mlx5dv_is_supported").ok()?,
                set_context_attr: *library.get("mlx5dv_set_context_attr").ok()?,
                init_obj: *library.get("mlx5dv_init_obj").ok()?,
            })
        }
    });
}

/// Whole pages of host memory that a GPU can reach.
#[allow(missing_docs)]
pub struct GpuPages {
    pub on_host: usize,
    pub on_gpu: u64,
    pub bytes: usize,
    pub owner: Box<dyn Send>,
}

/// What a NIC needs of the GPU that is to drive it.
pub trait Gpu: Send + Sync {
    /// At least `bytes`, with any content.
    fn allocate(&self, bytes: usize) -> io::Result<GpuPages>;
    /// Maps a page of the NIC's registers for good, and gives its address for kernels.
    fn map_registers(&self, page: Span) -> io::Result<u64>;
}

/// An mlx5 port for one GPU. Its doorbells stay mapped, so it is never closed.
pub struct Mlx5 {
    port: Port,
    library: &'static dv::Library,
    gpu: Box<dyn Gpu>,
    /// By their start on the host.
    buffers: Mutex<BTreeMap<usize, GpuPages>>,
    doorbells: Mutex<BTreeMap<usize, u64>>,
}

unsafe extern "C" fn allocate(bytes: usize, nic: *const Mlx5) -> usize {
    // SAFETY: the library passes on the pointer that it was given, and the NIC is never freed.
    let nic = unsafe { &*nic };
    let Ok(pages) = nic.gpu.allocate(bytes.max(1)) else { return 0 };
    lock(&nic.buffers).entry(pages.on_host).or_insert(pages).on_host
}

unsafe extern "C" fn free(start: usize, nic: *const Mlx5) {
    // SAFETY: as in `allocate`.
    lock(unsafe { &(*nic).buffers }).remove(&start);
}

impl Mlx5 {
    /// Whether a port is of this kind.
    pub fn supports(port: &Port) -> bool {
        // SAFETY: the device is open.
        dv::LIBRARY.as_ref().is_some_and(|dv| unsafe { (dv.is_supported)(port.device.context.fields().device) })
    }

    /// Takes a port whose device has been opened for this alone.
    pub fn open(port: Port, gpu: Box<dyn Gpu>) -> io::Result<&'static Self> {
        let library = dv::LIBRARY.as_ref().filter(|_| Self::supports(&port));
        let library = library.ok_or_else(|| io::Error::other(format!("{} is not an mlx5 NIC", port.name)))?;
        let (buffers, doorbells) = Default::default();
        let nic = &*Box::leak(Box::new(Self { port, library, gpu, buffers, doorbells }));
        let (context, allocators) =
            (nic.port.device.context.raw(), dv::CtxAllocators { alloc: allocate, free, data: nic });
        // SAFETY: the device is open, and the library copies the structure.
        let result = unsafe { (library.set_context_attr)(context, dv::CTX_ATTR_BUF_ALLOCATORS, &allocators) };
        check(result, "give libmlx5 memory that the GPU can reach").map(|()| nic)
    }

    /// The port that it uses.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Opens GPU memory to the queue pairs: through a dma-buf and an offset in it, or else a peer-memory module.
    pub fn register(&'static self, span: Span, dma_buf: Option<(BorrowedFd<'_>, u64)>) -> io::Result<Registration> {
        let (library, domain) = (&self.port.device.library, self.port.device.domain.raw());
        let (start, access) = (span.address as u64, ACCESS | abi::ACCESS_LOCAL_WRITE);
        // SAFETY: the kernel checks the range and the descriptor, and the domain is never freed.
        let made = unsafe {
            let made = match dma_buf {
                Some((file, offset)) => {
                    (library.ibv_reg_dmabuf_mr)(domain, offset, span.bytes, start, file.as_raw_fd(), access)
                }
                None => (library.ibv_reg_mr_iova2)(domain, span.address as *mut c_void, span.bytes, start, access),
            };
            Owned::new(made, library.ibv_dereg_mr, "register GPU memory with the NIC")
        };
        made.map(Registration)
    }

    /// A queue pair on which up to `depth` requests may be unfinished.
    pub fn queue(&'static self, depth: usize) -> io::Result<DirectQueue> {
        let completions = Completions::unwatched(&self.port.device, depth)?;
        let mut pair = QueuePair::new(&self.port, &completions, [depth, 0], ACCESS)?;
        pair.most_reads = MOST_READS;
        let (mut qp, mut cq) = <(dv::QpParts, dv::CqParts)>::default();
        let mut objects = dv::Obj(pair.raw(), &mut qp, completions.raw(), &mut cq, [0; 10]);
        // SAFETY: both objects are alive, and the library fills in the two structures.
        check(unsafe { (self.library.init_obj)(&mut objects, dv::OBJ_QP | dv::OBJ_CQ) }, "find a queue pair's rings")?;
        let fits = |count: u32, bytes| count.is_power_of_two() && count as usize >= depth && bytes == ENTRY_BYTES;
        if !fits(qp.sq.wqe_cnt, qp.sq.stride) || !fits(cq.cqe_cnt, cq.cqe_size) {
            return Err(io::Error::other(format!(
                "libmlx5 made {} requests of {} bytes and {} completions of {}, where {depth} of 64 are needed; is \
                 MLX5_CQE_SIZE set?",
                qp.sq.wqe_cnt, qp.sq.stride, cq.cqe_cnt, cq.cqe_size
            )));
        }
        let rings = Rings {
            requests: self.on_gpu(qp.sq.buf)?,
            slots: qp.sq.wqe_cnt,
            doorbell: self.doorbell(qp.bf_reg)?,
            posted: self.on_gpu(qp.dbrec)?,
            completions: self.on_gpu(cq.buf)?,
            entries: cq.cqe_cnt,
            consumed: self.on_gpu(cq.dbrec)?,
            number: pair.address.number,
        };
        Ok(DirectQueue { nic: self, pair, rings, posted: qp.dbrec, completions: cq.buf })
    }

    fn on_gpu(&self, address: usize) -> io::Result<u64> {
        let buffers = lock(&self.buffers);
        let found = buffers.range(..=address).next_back().filter(|(start, pages)| address - **start < pages.bytes);
        let (start, pages) =
            found.ok_or_else(|| io::Error::other("libmlx5 did not use the memory that it was given"))?;
        Ok(pages.on_gpu + (address - start) as u64)
    }

    /// Queue pairs share pages of doorbells.
    fn doorbell(&self, address: usize) -> io::Result<u64> {
        let (bytes, mut doorbells) = (rustix::param::page_size(), lock(&self.doorbells));
        let page = Span { address: address / bytes * bytes, bytes };
        let on_gpu = doorbells.get(&page.address).map_or_else(|| self.gpu.map_registers(page), |&known| Ok(known))?;
        doorbells.insert(page.address, on_gpu);
        Ok(on_gpu + (address % bytes) as u64)
    }
}

/// GPU memory that the NIC reaches until this is dropped.
pub struct Registration(Owned<Mr>);

impl Registration {
    /// The key for peers' requests, and that for this rank's own.
    pub fn keys(&self) -> [u32; 2] {
        [self.0.fields().rkey, self.0.fields().lkey]
    }
}

/// Where kernels find the parts of a queue pair.
#[derive(Clone, Copy, Debug)]
pub struct Rings {
    /// The ring of requests.
    pub requests: u64,
    /// How many it has.
    pub slots: u32,
    /// The register.
    pub doorbell: u64,
    /// The record of how many requests are posted.
    pub posted: u64,
    /// The ring of completions.
    pub completions: u64,
    /// How many it has.
    pub entries: u32,
    /// The record of how many completions have been read.
    pub consumed: u64,
    /// The queue pair's number.
    pub number: u32,
}

/// A queue pair on which a kernel posts, with a completion for every request.
pub struct DirectQueue {
    nic: &'static Mlx5,
    pair: QueuePair,
    rings: Rings,
    /// On the host.
    posted: usize,
    completions: usize,
}

/// The fields at the end of a completion.
struct Completion {
    opcode: u8,
    request: u16,
    syndrome: u8,
    vendor_code: u8,
}

impl DirectQueue {
    /// What the other end needs.
    pub fn address(&self) -> Address {
        self.pair.address
    }

    /// What kernels need.
    pub fn rings(&self) -> Rings {
        self.rings
    }

    /// The other end does the same, and may be this one.
    pub fn connect(&self, peer: &Address) -> io::Result<()> {
        self.pair.connect(&self.nic.port, peer)
    }

    /// How many requests kernels have posted, in the NIC's 16 bits.
    pub fn posted(&self) -> u16 {
        // SAFETY: the record lives as long as the queue pair, and its second word is for sends.
        let word = unsafe { AtomicU32::from_ptr(with_exposed_provenance_mut(self.posted + 4)) };
        u32::from_be(word.load(Acquire)) as u16
    }

    fn completion(&self, index: u16) -> Completion {
        let start = self.completions + (u32::from(index) % self.rings.entries * ENTRY_BYTES) as usize;
        // SAFETY: the words are in the ring, which lives as long as the queue pair.
        let bytes =
            |at| unsafe { AtomicU64::from_ptr(with_exposed_provenance_mut(start + at)) }.load(Acquire).to_ne_bytes();
        let ([.., high, low, _, last], [.., vendor_code, syndrome]) = (bytes(56), bytes(48));
        Completion { opcode: last >> 4, request: u16::from_be_bytes([high, low]), syndrome, vendor_code }
    }

    /// Whether the NIC has ended, in any way, the requests that [`Self::posted`] counted a short while ago.
    pub fn has_ended(&self, count: u16) -> bool {
        let last = count.wrapping_sub(1);
        match self.completion(last) {
            Completion { opcode: dv::CQE_INVALID, .. } => count == 0,
            Completion { request, .. } => request.wrapping_sub(last) as i16 >= 0,
        }
    }

    /// Why a request has failed, if one has.
    pub fn fault(&self) -> Option<String> {
        // All requests after a failed one are flushed, and kernels never free its entry.
        let has_failed = |entry: &Completion| !matches!(entry.opcode, dv::CQE_REQ | dv::CQE_INVALID);
        Some(self.completion(self.posted().wrapping_sub(1))).filter(has_failed)?;
        let failed = (0..self.rings.entries).map(|index| self.completion(index as u16)).filter(has_failed);
        let Completion { syndrome, vendor_code, .. } =
            failed.min_by_key(|entry| entry.syndrome == dv::CQE_SYNDROME_WR_FLUSH_ERR)?;
        let cause = match syndrome {
            0x01 => "a local length error",
            0x02 => "a local operation error",
            0x04 | 0x11 => "a local protection error",
            dv::CQE_SYNDROME_WR_FLUSH_ERR => "a flush, since the queue pair had stopped",
            0x10 => "a bad response",
            0x12 => "a request that the peer's NIC found invalid",
            0x13 => "a remote access error, as when the peer has given up the window",
            0x14 | 0x22 => "a remote operation error",
            0x15 | 0x16 => "too many retries, so the peer's NIC does not answer",
            _ => "an unknown error",
        };
        let name = &self.nic.port.name;
        Some(format!("{name} ended a request with {cause} (syndrome {syndrome:#x}, vendor code {vendor_code:#x})"))
    }
}
