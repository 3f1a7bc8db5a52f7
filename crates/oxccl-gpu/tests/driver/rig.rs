//! Safe wrappers for what most tests do with a device.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use oxccl_gpu::driver::hip::{Version, stand_in};
use oxccl_gpu::driver::host::{self, HostOptions};
use oxccl_gpu::driver::{Address, Device, Driver, Launch, Physical, Program, Result, Stream};

const ARGS: &str = "struct Args { volatile unsigned *data, *flag; unsigned long long value; };";

pub fn program() -> Program<'static> {
    Program { source: include_str!("kernels.cu"), headers: &[("args.h", ARGS)], defines: Vec::new() }
}

pub fn host_driver(options: HostOptions) -> Arc<dyn Driver> {
    let cache_dir = std::env::current_exe().unwrap().with_file_name("kernel-cache");
    host::load(HostOptions { cache_dir: Some(cache_dir), ..options })
}

pub fn hip_stand_in() -> Arc<dyn Driver> {
    let cache_dir = Some(std::env::current_exe().unwrap().with_file_name("kernel-cache"));
    let host = HostOptions { cache_dir, ..HostOptions::default() };
    stand_in::load(stand_in::Options { host, version: Version(7, 2), broken_kernel: None })
}

/// Host memory that any page size divides.
#[repr(C, align(65536))]
pub struct Page(pub [AtomicU32; 16384]);

impl Page {
    pub fn leak() -> &'static Self {
        Box::leak(Box::new(Self([const { AtomicU32::new(0) }; 16384])))
    }

    pub fn start(&self) -> *mut std::ffi::c_void {
        self.0.as_ptr().cast_mut().cast()
    }

    pub fn first(&self, count: usize) -> Vec<u32> {
        self.0[..count].iter().map(|word| word.load(SeqCst)).collect()
    }
}

/// A device with the test kernels loaded, and a stream. What it allocates lives as long as the process.
pub struct Rig {
    pub device: Arc<dyn Device>,
    pub stream: Stream,
    /// The size of every allocation.
    pub len: usize,
}

impl Rig {
    pub fn new(driver: &Arc<dyn Driver>, ordinal: usize) -> Self {
        let device = driver.device(ordinal).unwrap();
        device.load(&program(), &["add", "reverse", "hold", "echo"]).unwrap();
        Self { stream: device.create_stream().unwrap(), len: device.info().granularity, device }
    }

    pub fn map(&self, physical: Physical) -> Result<Address> {
        let start = self.device.reserve(self.len)?;
        // SAFETY: the reservation is new.
        unsafe { self.device.map(start, self.len, physical) }.map(|()| start)
    }

    pub fn zeroed(&self) -> Address {
        let start = self.map(self.device.create_physical(self.len).unwrap()).unwrap();
        // SAFETY: the memory was just mapped.
        unsafe { self.device.fill(start, 0, self.len, self.stream) }.unwrap();
        self.synchronize();
        start
    }

    pub fn pinned(&self) -> (&'static Page, Address) {
        let page = Page::leak();
        // SAFETY: the page is never freed.
        (page, unsafe { self.device.pin(page.start(), size_of::<Page>()) }.unwrap())
    }

    /// Launches blocks of 128 threads, with `args` as (data, flag, value).
    pub fn launch_on(&self, stream: Stream, name: &str, blocks: usize, args: [u64; 3]) -> Result<()> {
        let kernel = self.device.load(&program(), &[name])?[0];
        let argument = bytemuck::bytes_of(&args);
        // SAFETY: the tests pass memory that is never freed.
        unsafe {
            self.device.launch(&Launch {
                kernel,
                blocks,
                threads: 128,
                argument,
                stream,
                overlaps: false,
                padding_bytes: 0,
            })
        }
    }

    pub fn launch(&self, name: &str, blocks: usize, args: [u64; 3]) {
        self.launch_on(self.stream, name, blocks, args).unwrap();
    }

    pub fn synchronize(&self) {
        // SAFETY: the stream is never destroyed.
        unsafe { self.device.synchronize(self.stream) }.unwrap();
    }

    pub fn is_idle(&self) -> bool {
        // SAFETY: the stream is never destroyed.
        unsafe { self.device.is_idle(self.stream) }.unwrap()
    }

    pub fn read(&self, from: Address, count: usize) -> Vec<u32> {
        let mut words = vec![0u32; count];
        // SAFETY: the vector outlives the copy.
        unsafe { self.device.copy(words.as_mut_ptr() as Address, from, 4 * count, self.stream) }.unwrap();
        self.synchronize();
        words
    }

    pub fn write(&self, to: Address, words: &[u32]) {
        // SAFETY: pageable memory is read before the call returns.
        unsafe { self.device.copy(to, words.as_ptr() as Address, 4 * words.len(), self.stream) }.unwrap();
    }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Gives something that must not happen the time to happen.
pub fn linger() {
    std::thread::sleep(Duration::from_millis(40));
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err().0;
    assert!(error.contains(cause), "{error:?} does not mention {cause:?}");
}
