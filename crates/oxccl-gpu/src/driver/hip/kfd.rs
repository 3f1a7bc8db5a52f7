//! Queues of the copy engines, straight from Linux's KFD. ROCm's own wrapper for it, libhsakmt, is a static library.
//!
//! The KFD knows a process by its address space, so a second descriptor reaches the GPU memory that HIP has set up.
#![allow(non_camel_case_types)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use rustix::ioctl::opcode;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::driver::owned::log_if_failed;
use crate::driver::{Address, DriverError, Result, SdmaQueue, SdmaRing};

/// Declares what `linux/kfd_ioctl.h` has, by its names. An `ioctl` has its number and the type of its argument.
macro_rules! mirror {
    (
        $(const $constant:ident = $value:expr;)*
        $(ioctl $request:ident = $direction:ident($number:literal, $argument:ident);)*
        $(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*
    ) => {
        $(pub const $constant: u32 = $value;)*
        $(pub const $request: u32 = opcode::$direction::<$argument>(b'K', $number) as u32;)*
        $(
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*

        /// C++ that compiles after the header if all of that agrees with it. A later header's structures may be longer.
        #[cfg(feature = "host-driver")]
        pub fn assertions() -> String {
            let mut facts = vec![$(format!("unsigned({}) == {}u", stringify!($constant), $constant)),*];
            $(facts.push(format!("(({} ^ {}u) & ~IOCSIZE_MASK) == 0", stringify!($request), $request));)*
            $($(facts.push(format!(
                "offsetof({0}, {1}) == {2} && sizeof({0}::{1}) == {3}",
                stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()
            ));)*)*
            facts.iter().map(|fact| format!("static_assert({fact});\n")).collect()
        }
    };
}

mirror! {
    const KFD_IOC_QUEUE_TYPE_SDMA = 1;
    const KFD_IOC_QUEUE_TYPE_SDMA_XGMI = 3;
    const KFD_MAX_QUEUE_PERCENTAGE = 100;
    const KFD_MAX_QUEUE_PRIORITY = 15;
    const KFD_IOC_ALLOC_MEM_FLAGS_USERPTR = 1 << 2;
    const KFD_IOC_ALLOC_MEM_FLAGS_DOORBELL = 1 << 3;
    const KFD_IOC_ALLOC_MEM_FLAGS_UNCACHED = 1 << 25;
    const KFD_IOC_ALLOC_MEM_FLAGS_COHERENT = 1 << 26;
    const KFD_IOC_ALLOC_MEM_FLAGS_EXECUTABLE = 1 << 30;
    const KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE = 1 << 31;

    ioctl AMDKFD_IOC_CREATE_QUEUE = read_write(0x02, kfd_ioctl_create_queue_args);
    ioctl AMDKFD_IOC_DESTROY_QUEUE = read_write(0x03, kfd_ioctl_destroy_queue_args);
    ioctl AMDKFD_IOC_ALLOC_MEMORY_OF_GPU = read_write(0x16, kfd_ioctl_alloc_memory_of_gpu_args);
    ioctl AMDKFD_IOC_FREE_MEMORY_OF_GPU = write(0x17, kfd_ioctl_free_memory_of_gpu_args);
    ioctl AMDKFD_IOC_MAP_MEMORY_TO_GPU = read_write(0x18, kfd_ioctl_map_memory_to_gpu_args);
    ioctl AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU = read_write(0x19, kfd_ioctl_map_memory_to_gpu_args);

    struct kfd_ioctl_create_queue_args {
        ring_base_address: u64, write_pointer_address: u64, read_pointer_address: u64, doorbell_offset: u64,
        ring_size: u32, gpu_id: u32, queue_type: u32, queue_percentage: u32, queue_priority: u32, queue_id: u32,
        eop_buffer_address: u64, eop_buffer_size: u64, ctx_save_restore_address: u64, ctx_save_restore_size: u32,
        ctl_stack_size: u32,
    }
    struct kfd_ioctl_destroy_queue_args { queue_id: u32, pad: u32 }
    struct kfd_ioctl_alloc_memory_of_gpu_args {
        va_addr: u64, size: u64, handle: u64, mmap_offset: u64, gpu_id: u32, flags: u32,
    }
    struct kfd_ioctl_free_memory_of_gpu_args { handle: u64 }
    struct kfd_ioctl_map_memory_to_gpu_args { handle: u64, device_ids_array_ptr: u64, n_devices: u32, n_success: u32 }
}

/// A process has 1,024 doorbells of 8 bytes on each GPU.
pub const DOORBELLS_BYTES: usize = 8192;
const SLOT_BYTES: usize = 64;

/// The kernel's driver.
#[derive(Clone, Copy)]
pub struct Kfd {
    /// Its number for the GPU with this PCI address.
    pub gpu_id: fn(&str) -> io::Result<u32>,
    pub ioctl: unsafe fn(u32, *mut c_void) -> io::Result<()>,
}

pub const LINUX: Kfd = Kfd { gpu_id: oxccl_topo::kfd_gpu_id, ioctl };

unsafe fn ioctl(request: u32, argument: *mut c_void) -> io::Result<()> {
    static FILE: LazyLock<io::Result<File>> = LazyLock::new(|| File::options().read(true).write(true).open("/dev/kfd"));
    let file = FILE.as_ref().map_err(|error| io::Error::other(format!("/dev/kfd: {error}")))?;
    // SAFETY: the caller vouches for the argument.
    while unsafe { libc::ioctl(file.as_raw_fd(), request as _, argument) } != 0 {
        let error = io::Error::last_os_error();
        if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN)) {
            return Err(error);
        }
    }
    Ok(())
}

fn refusal(action: &str, error: impl std::fmt::Display) -> DriverError {
    DriverError(format!("the KFD cannot {action}: {error}"))
}

/// One GPU of the KFD's.
#[derive(Clone, Copy)]
struct Node {
    kfd: Kfd,
    gpu_id: u32,
}

impl Node {
    /// # Safety
    /// The argument must be the request's, and what it names must be this file's own.
    unsafe fn call<T>(self, request: u32, mut argument: T, action: &str) -> Result<T> {
        // SAFETY: as the caller promises.
        unsafe { (self.kfd.ioctl)(request, (&raw mut argument).cast()) }.map_err(|error| refusal(action, error))?;
        Ok(argument)
    }
}

/// Addresses that the GPU has mapped: to the host's pages at the same addresses, or to the doorbells.
struct Buffer {
    node: Node,
    start: Address,
    bytes: usize,
    handle: Option<u64>,
}

impl Buffer {
    fn new(node: Node, bytes: usize, kind: u32) -> Result<Self> {
        let (bytes, access) = (bytes.next_multiple_of(rustix::param::page_size()), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new.
        let pages = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
        let pages = pages.map_err(|error| refusal("get memory", error))?;
        let mut buffer = Self { node, start: pages.expose_provenance() as Address, bytes, handle: None };
        let wanted = kfd_ioctl_alloc_memory_of_gpu_args {
            va_addr: buffer.start,
            size: bytes as u64,
            handle: 0,
            mmap_offset: if kind & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR != 0 { buffer.start } else { 0 },
            gpu_id: node.gpu_id,
            flags: kind | KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE | KFD_IOC_ALLOC_MEM_FLAGS_COHERENT,
        };
        // SAFETY: the pages are this buffer's. A fork that shared them would stop all of the process's queues.
        unsafe {
            mm::madvise(pages, bytes, Advice::LinuxDontFork).map_err(|error| refusal("get memory", error))?;
            buffer.handle =
                Some(node.call(AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, wanted, "register a queue's memory")?.handle);
        }
        buffer.change_mapping(AMDKFD_IOC_MAP_MEMORY_TO_GPU, "map a queue's memory").map(|()| buffer)
    }

    fn in_host_memory(node: Node, bytes: usize) -> Result<Self> {
        let kind = KFD_IOC_ALLOC_MEM_FLAGS_USERPTR | KFD_IOC_ALLOC_MEM_FLAGS_UNCACHED;
        Self::new(node, bytes, kind | KFD_IOC_ALLOC_MEM_FLAGS_EXECUTABLE)
    }

    fn change_mapping(&self, request: u32, action: &str) -> Result<()> {
        let (handle, device_ids_array_ptr) = (self.handle.unwrap_or_default(), &raw const self.node.gpu_id as u64);
        let argument = kfd_ioctl_map_memory_to_gpu_args { handle, device_ids_array_ptr, n_devices: 1, n_success: 0 };
        // SAFETY: both requests have this layout, and the list outlives the call.
        unsafe { self.node.call(request, argument, action) }.map(drop)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the memory is this buffer's, and its queue has gone.
        unsafe {
            if let Some(handle) = self.handle {
                log_if_failed(self.change_mapping(AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU, "unmap a queue's memory"));
                let argument = kfd_ioctl_free_memory_of_gpu_args { handle };
                log_if_failed(self.node.call(AMDKFD_IOC_FREE_MEMORY_OF_GPU, argument, "free memory").map(drop));
            }
            let _ = mm::munmap(self.start as _, self.bytes);
        }
    }
}

/// The copy engines of one GPU. It must outlive its queues, as a device does.
pub struct Engines {
    node: Node,
    /// Mapped with the first queue, which gives the process its doorbells.
    doorbells: parking_lot::Mutex<Option<Buffer>>,
}

impl Engines {
    pub fn new(kfd: Kfd, bus_id: &str) -> Result<Self> {
        let gpu_id = (kfd.gpu_id)(bus_id).map_err(|error| refusal("find the GPU", error))?;
        Ok(Self { node: Node { kfd, gpu_id }, doorbells: Default::default() })
    }

    /// See [`Device::create_sdma_queue`](crate::driver::Device::create_sdma_queue).
    pub fn queue(&self, depth: usize, leaves_gpu: bool) -> Result<Box<dyn SdmaQueue>> {
        // The KFD wants the ring and the page of the pointers each to be one whole buffer. A ring must never be full.
        let (node, ring) = (self.node, Buffer::in_host_memory(self.node, 2 * depth * SLOT_BYTES)?);
        let pointers = Buffer::in_host_memory(node, 1)?;
        let create = |queue_type| {
            let wanted = kfd_ioctl_create_queue_args {
                ring_base_address: ring.start,
                write_pointer_address: pointers.start,
                read_pointer_address: pointers.start + KfdQueue::READ_POINTER,
                ring_size: ring.bytes as u32,
                gpu_id: node.gpu_id,
                queue_type,
                queue_percentage: KFD_MAX_QUEUE_PERCENTAGE,
                queue_priority: KFD_MAX_QUEUE_PRIORITY,
                ..Default::default()
            };
            // SAFETY: the buffers are kept for as long as the queue.
            unsafe { node.call(AMDKFD_IOC_CREATE_QUEUE, wanted, "make another SDMA queue") }
        };
        // Either kind of engine reaches all memory, and a partition of a GPU has only the second.
        let kinds = [KFD_IOC_QUEUE_TYPE_SDMA_XGMI, KFD_IOC_QUEUE_TYPE_SDMA];
        let made = create(kinds[usize::from(!leaves_gpu)]).or_else(|_| create(kinds[usize::from(leaves_gpu)]))?;
        let mut queue = KfdQueue { id: made.queue_id, ring, pointers, doorbell: 0 };

        let mut doorbells = self.doorbells.lock();
        let map = || Buffer::new(node, DOORBELLS_BYTES, KFD_IOC_ALLOC_MEM_FLAGS_DOORBELL);
        let doorbells = doorbells.take().map_or_else(map, Ok).map(|mapped| doorbells.insert(mapped))?;
        queue.doorbell = doorbells.start + made.doorbell_offset % doorbells.bytes as u64;
        Ok(Box::new(queue))
    }
}

struct KfdQueue {
    id: u32,
    ring: Buffer,
    pointers: Buffer,
    doorbell: Address,
}

impl KfdQueue {
    /// In another cache line than the write pointer.
    const READ_POINTER: u64 = 128;

    fn slots_at(&self, offset: u64) -> u64 {
        // SAFETY: the word is in the page.
        unsafe { AtomicU64::from_ptr((self.pointers.start + offset) as *mut u64) }.load(Acquire) / SLOT_BYTES as u64
    }
}

impl SdmaQueue for KfdQueue {
    fn ring(&self) -> SdmaRing {
        let (start, slots) = (self.ring.start, self.ring.bytes / SLOT_BYTES);
        SdmaRing { start, slots, write_pointer: self.pointers.start, doorbell: self.doorbell }
    }

    fn posted(&self) -> u64 {
        self.slots_at(0)
    }

    fn consumed(&self) -> u64 {
        self.slots_at(Self::READ_POINTER)
    }
}

impl Drop for KfdQueue {
    fn drop(&mut self) {
        let argument = kfd_ioctl_destroy_queue_args { queue_id: self.id, pad: 0 };
        // SAFETY: the queue is this one's own.
        log_if_failed(
            unsafe { self.ring.node.call(AMDKFD_IOC_DESTROY_QUEUE, argument, "end an SDMA queue") }.map(drop),
        );
    }
}
