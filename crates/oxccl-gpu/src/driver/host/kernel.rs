//! Loaded kernels, and the running of one block of a launch.

use std::cell::OnceCell;
use std::ffi::{CString, c_char, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use parking_lot::RwLock;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::addresses::Addresses;
use super::link_faults::LinkFaults;
use super::traffic::{Home, Traffic};
use crate::driver::library::{Library, c_string};
use crate::driver::{Address, DriverError, Kernel, Launch, Result};

pub(super) const MAX_THREADS: usize = 1024;
const MAX_ARGUMENT_BYTES: usize = 4096;
/// Not a power of two, so that the stacks' tops fall in different cache sets.
const STACK_BYTES: usize = (128 << 10) + 320;

type Entry = unsafe extern "C" fn(*const c_void);

/// Mirrors `OxcclHostBlockJob` in fibers.cc.
#[repr(C)]
struct BlockJob {
    kernel: Entry,
    name: *const c_char,
    argument: *const c_void,
    stacks: *mut c_void,
    stack_bytes: usize,
    seed: u64,
    grid: *const c_void,
    find_copies: unsafe extern "C" fn(*const c_void, Address, *mut Address) -> c_uint,
    meter: Option<unsafe extern "C" fn(*const c_void, Address, c_uint, bool) -> bool>,
    index: c_uint,
    blocks: c_uint,
    threads: c_uint,
}

/// What a [`Kernel`] points to.
struct Loaded {
    name: CString,
    device: usize,
    entry: Entry,
    run_block: unsafe extern "C" fn(&BlockJob),
}

pub(super) fn load(library: Library, name: &str, device: usize) -> Result<Kernel> {
    // SAFETY: these are the types that the prelude's contract and fibers.cc give.
    let (entry, run_block) = unsafe { (library.function(name), library.function("oxccl_host_run_block")?) };
    let entry = entry.map_err(|error| DriverError(format!("kernel {name}: {error}")))?;
    Ok(Kernel(Box::into_raw(Box::new(Loaded { name: c_string(name)?, device, entry, run_block })) as usize))
}

/// A launch, with its own copy of the argument.
pub(super) struct Grid {
    pub blocks: usize,
    threads: usize,
    kernel: &'static Loaded,
    argument: Vec<u128>,
    context: KernelContext,
}

/// What a running kernel asks about.
#[derive(Clone)]
pub(super) struct KernelContext {
    pub addresses: Arc<RwLock<Addresses>>,
    pub traffic: Option<Arc<Traffic>>,
    pub link_faults: Arc<LinkFaults>,
}

unsafe extern "C" fn find_copies(grid: *const c_void, address: Address, copies: *mut Address) -> c_uint {
    // SAFETY: `run_block` passed its grid.
    let found = unsafe { &*grid.cast::<Grid>() }.context.addresses.read().copies_of(address);
    // SAFETY: the kernel has room for as many copies as a multicast object can have.
    unsafe { copies.copy_from_nonoverlapping(found.as_ptr(), found.len()) };
    found.len() as c_uint
}

/// Says whether the access arrives.
unsafe extern "C" fn meter(grid: *const c_void, address: Address, bytes: c_uint, is_write: bool) -> bool {
    // SAFETY: `run_block` passed its grid.
    let Grid { kernel, context: KernelContext { addresses, traffic, link_faults }, .. } =
        unsafe { &*grid.cast::<Grid>() };
    let home = addresses.read().home_of(address);
    if let Some((traffic, home)) = traffic.as_ref().zip(home) {
        traffic.count(kernel.device, home, bytes.into(), is_write);
    }
    let Some(Home::Device(owner)) = home else { return true };
    link_faults.carry([kernel.device, owner], bytes.into(), is_write)
}

impl Grid {
    /// # Safety
    ///
    /// The kernel comes from [`load`], and is safe to run with the argument.
    pub unsafe fn new(launch: &Launch<'_>, device: usize, context: KernelContext) -> Result<Self> {
        let &Launch { blocks, threads, argument: bytes, .. } = launch;
        // SAFETY: `load` leaked it.
        let kernel = unsafe { &*(launch.kernel.0 as *const Loaded) };
        let refuse = |why: String| Err(DriverError(format!("cannot launch {:?}: {why}", kernel.name)));
        if kernel.device != device {
            return refuse(format!("it was loaded on device {}, not {device}", kernel.device));
        }
        if !(1..=i32::MAX as usize).contains(&blocks) || !(1..=MAX_THREADS).contains(&threads) {
            return refuse(format!("no device runs {blocks} blocks of {threads} threads"));
        }
        if bytes.len() > MAX_ARGUMENT_BYTES {
            return refuse(format!("its argument has {} bytes, and the limit is {MAX_ARGUMENT_BYTES}", bytes.len()));
        }
        let mut argument = vec![0; bytes.len().div_ceil(size_of::<u128>())];
        bytemuck::cast_slice_mut(&mut argument)[..bytes.len()].copy_from_slice(bytes);
        Ok(Self { blocks, threads, kernel, argument, context })
    }

    /// Runs one block to its end on this thread.
    pub fn run_block(&self, index: usize, seed: u64) {
        let job = BlockJob {
            kernel: self.kernel.entry,
            name: self.kernel.name.as_ptr(),
            argument: self.argument.as_ptr().cast(),
            stacks: fiber_stacks(),
            stack_bytes: STACK_BYTES,
            seed,
            grid: ptr::from_ref(self).cast(),
            find_copies,
            meter: (self.context.traffic.is_some() || !self.context.link_faults.is_empty()).then_some(meter),
            index: index as c_uint,
            blocks: self.blocks as c_uint,
            threads: self.threads as c_uint,
        };
        // SAFETY: `new` checked the shape, its caller vouched for the kernel, and the stacks are this thread's alone.
        unsafe { (self.kernel.run_block)(&job) }
    }
}

/// This thread's stacks for fibers. Only the pages that are touched take memory, and the pool's threads never end.
fn fiber_stacks() -> *mut c_void {
    thread_local!(static STACKS: OnceCell<*mut c_void> = const { OnceCell::new() });
    let map = || {
        let (len, flags) = (MAX_THREADS * STACK_BYTES, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the mapping is new.
        unsafe {
            let stacks = mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, flags);
            let stacks = stacks.expect("there is address space for a block's stacks");
            let _ = mm::madvise(stacks, len, Advice::LinuxNoHugepage);
            stacks
        }
    };
    STACKS.with(|stacks| *stacks.get_or_init(map))
}
