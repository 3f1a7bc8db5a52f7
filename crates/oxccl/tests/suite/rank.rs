//! One rank of a job, with the same few operations on every target.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oxccl::{Communicator, Config, Device, Error, ErrorKind, UniqueId};
use oxccl_core::raw::driver::{self, Driver, Graph};
use oxccl_core::raw::{self, Call, Collective, DataType, Memory, Request, Stream};

use crate::harness::{Job, Target};

/// A rank before it joins.
#[derive(Clone)]
pub struct Setup<'a> {
    pub job: &'a Job,
    pub rank: usize,
    pub id: UniqueId,
    pub driver: Option<Arc<dyn Driver>>,
    pub machine: Option<Arc<raw::topo::Machine>>,
    pub traffic: Option<Arc<driver::host::Traffic>>,
    pub folder: &'a Path,
}

impl Setup<'_> {
    pub fn config(&self) -> Config {
        self.config_of(self.rank)
    }

    pub fn config_of(&self, rank: usize) -> Config {
        let mut config = Config::new().name("test");
        if let Some(host) = self.job.hosts.get(rank) {
            raw::settings_of(&mut config).host_id = Some(format!("host-{host}"));
        }
        if let Some(&rack) = self.job.racks.get(rank) {
            raw::settings_of(&mut config).clique = Some(rack as u32);
        }
        if let (Some(machine), None) = (&self.machine, &self.job.container) {
            config = raw::with_machine(config, machine.clone());
        }
        match &self.driver {
            Some(driver) => {
                raw::with_driver(config.device(Device::Gpu(rank % driver.device_count().unwrap())), driver.clone())
            }
            None => config.device(Device::Cpu),
        }
    }

    pub fn connect(&self) -> Communicator {
        Communicator::new(&self.id, self.rank, self.job.ranks, self.config()).unwrap()
    }

    pub fn join(&self) -> Rank {
        let arena_bytes = if self.job.target == Target::Cuda { 256 << 20 } else { 32 << 20 };
        Rank::new(self.connect(), arena_bytes)
    }

    /// The same numbers on every rank.
    pub fn random(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.job.seed * 1000 + self.job.ranks as u64)
    }

    /// Tells the other ranks something without the communicator.
    pub fn post(&self, name: &str, bytes: &[u8]) {
        let draft = self.folder.join(format!("{name}.{}", self.rank));
        std::fs::write(&draft, bytes).unwrap();
        std::fs::rename(draft, self.folder.join(name)).unwrap();
    }

    pub fn await_post(&self, name: &str) -> Vec<u8> {
        loop {
            match std::fs::read(self.folder.join(name)) {
                Ok(bytes) => return bytes,
                Err(_) => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    /// A barrier without the communicator.
    pub fn meet(&self, name: &str) {
        self.post(&format!("{name}-{}", self.rank), &[]);
        (0..self.job.ranks).for_each(|rank| drop(self.await_post(&format!("{name}-{rank}"))));
    }
}

/// A joined rank with two arenas, of which the second is a window.
pub struct Rank {
    pub comm: Communicator,
    pub rank: usize,
    pub ranks: usize,
    pub gpu: Option<Arc<dyn driver::Device>>,
    pub stream: Option<Stream>,
    pub window: Option<raw::WindowId>,
    arenas: [(Memory, Cell<usize>); 2],
    arena_bytes: usize,
}

impl Rank {
    pub fn new(comm: Communicator, arena_bytes: usize) -> Self {
        let mut rank = Self::without_window(comm, arena_bytes);
        rank.open_window().unwrap();
        rank
    }

    pub fn open_window(&mut self) -> oxccl::Result<()> {
        self.window = Some(self.register_window(self.arenas[1].0.address(), self.arena_bytes)?);
        Ok(())
    }

    pub fn register_window(&self, start: *mut u8, bytes: usize) -> oxccl::Result<raw::WindowId> {
        // SAFETY: the tests keep their memory for as long as peers put into it.
        unsafe { raw::open_window(&self.comm, start, bytes, self.gpu.is_some()) }
    }

    pub fn without_window(comm: Communicator, arena_bytes: usize) -> Self {
        let gpu = raw::gpu_of(&comm).cloned();
        let arenas = [(); 2].map(|()| (Memory::new(gpu.as_ref(), arena_bytes).unwrap(), Cell::new(0)));
        let stream = gpu.as_ref().map(|gpu| gpu.create_stream().unwrap());
        Self { rank: comm.rank(), ranks: comm.size(), comm, gpu, stream, window: None, arenas, arena_bytes }
    }

    /// Room for `bytes`, aligned to 256.
    pub fn reserve(&self, bytes: usize, in_window: bool) -> *mut u8 {
        let (memory, used) = &self.arenas[usize::from(in_window)];
        let start = used.replace((used.get() + bytes).next_multiple_of(256));
        assert!(used.get() <= self.arena_bytes, "the arena is full");
        memory.address().wrapping_add(start)
    }

    pub fn release_all(&self) {
        self.arenas.iter().for_each(|(_, used)| used.set(0));
    }

    pub fn buffer<T: bytemuck::Pod>(&self, content: &[T], in_window: bool) -> *mut u8 {
        let address = self.reserve(size_of_val(content), in_window);
        self.write(address, content);
        address
    }

    pub fn write<T: bytemuck::Pod>(&self, to: *mut u8, content: &[T]) {
        self.copy(to, content.as_ptr().cast(), size_of_val(content));
    }

    pub fn read<T: bytemuck::Pod>(&self, from: *const u8, len: usize) -> Vec<T> {
        let mut content = vec![T::zeroed(); len];
        self.copy(content.as_mut_ptr().cast(), from, len * size_of::<T>());
        content
    }

    fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the tests pass ranges of their own, and the copy has ended on return.
        unsafe {
            match &self.gpu {
                _ if bytes == 0 => {}
                Some(gpu) => gpu.copy(to as u64, from as u64, bytes, self.stream.unwrap()).unwrap(),
                None => to.copy_from(from, bytes),
            }
        }
        self.drain_stream();
    }

    pub fn drain_stream(&self) {
        // SAFETY: the stream is this rank's.
        self.gpu.iter().for_each(|gpu| unsafe { gpu.synchronize(self.stream.unwrap()) }.unwrap());
    }

    pub fn submit(&self, call: Call, input: *const u8, output: *mut u8) -> oxccl::Result<()> {
        self.submit_request(&Request::new(call, input, output, self.stream))
    }

    pub fn submit_request(&self, request: &Request) -> oxccl::Result<()> {
        // SAFETY: the tests' buffers are in the arenas, which outlive their calls.
        unsafe { raw::submit(&self.comm, request) }
    }

    /// The outcome of the calls so far, of which `submitted` is the last.
    pub fn finish(&self, submitted: oxccl::Result<()>) -> oxccl::Result<()> {
        self.drain_stream();
        // On the CPU a call's own result says all, and a later failure does not undo it.
        submitted.and_then(|()| if self.gpu.is_some() { self.comm.check() } else { Ok(()) })
    }

    pub fn run(&self, call: Call, input: *const u8, output: *mut u8) -> oxccl::Result<()> {
        self.finish(self.submit(call, input, output))
    }

    /// Sums every rank's number, and checks the result.
    pub fn sum_ranks(&self) -> oxccl::Result<()> {
        let data = self.buffer(&[self.rank as u32; 5], false);
        self.run(Call::new(Collective::AllReduce, 5, DataType::U32), data, data)?;
        assert_eq!(self.read::<u32>(data, 5), [(0..self.ranks as u32).sum::<u32>(); 5]);
        Ok(())
    }

    pub fn capture(&self, calls: impl FnOnce()) -> Graph {
        let (gpu, stream) = (self.gpu.as_ref().unwrap(), self.stream.unwrap());
        // SAFETY: the stream is this rank's.
        unsafe {
            gpu.begin_capture(stream).unwrap();
            calls();
            gpu.end_capture(stream).unwrap()
        }
    }

    pub fn replay(&self, graph: Graph) {
        // SAFETY: the graph and the stream are this rank's.
        unsafe { self.gpu.as_ref().unwrap().replay(graph, self.stream.unwrap()) }.unwrap();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.drain_stream();
        // SAFETY: the stream is this rank's.
        self.gpu.iter().for_each(|gpu| unsafe { gpu.destroy_stream(self.stream.unwrap()) }.unwrap());
    }
}

/// Checks that something failed in this way, with a message that has each of the phrases.
#[track_caller]
pub fn assert_fails<T>(outcome: oxccl::Result<T>, kind: ErrorKind, phrases: &[&str]) -> Error {
    let error = outcome.err().expect("it fails");
    assert_eq!(error.kind(), kind, "{error}");
    phrases.iter().for_each(|phrase| assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}"));
    error
}

/// Rank 0 frees memory while its kernel waits for the others'. Like the first launch of a kernel, which loads it, that
/// waits in the driver for the kernel, and holds up every other thread's use of the context.
pub fn beside_a_free(setup: &Setup, rank: &Rank, name: &str, launch: impl FnOnce()) {
    let gpu = rank.gpu.as_ref().unwrap();
    let memory = gpu.allocate(4 << 20).unwrap();
    setup.meet(name);
    if setup.rank != 0 {
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    launch();
    // SAFETY: nothing uses it.
    unsafe { gpu.free(memory) }.unwrap();
}
