//! What a GPU driver must offer. Every method may be called from any thread, whatever device is current there,
//! and leaves the thread's current device as it was.
//!
//! The unsafe methods take handles and addresses on trust: each must be live, of this device, and used by nothing
//! that outlasts its release.
#![allow(clippy::missing_safety_doc)]

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

/// A failed call to the driver or the kernel compiler, with the call's name and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DriverError(pub String);

/// The result of a driver call.
pub type Result<T> = std::result::Result<T, DriverError>;

/// An address that kernels can use.
pub type Address = u64;

/// A stream of the caller's or of ours; zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

/// An event without timing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub usize);

/// A kernel that is fully loaded, so that its first launch waits for nothing. It lives as long as the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(pub usize);

/// A handle to physical device memory, which lives until it is released and no longer mapped anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Physical(pub u64);

/// Names physical memory, or a multicast object, to every host of an NVLink or UALoE fabric.
pub type FabricHandle = [u64; 8];

/// An executable graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Graph(pub usize);

/// A graph's node that marks an event, and the node that it follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marker(pub usize, pub usize);

/// Source text to compile, which includes no toolkit header.
#[derive(Clone, Debug)]
pub struct Program<'a> {
    /// The file to compile.
    pub source: &'a str,
    /// The files that it may include, as (name, text).
    pub headers: &'a [(&'a str, &'a str)],
    /// Macros to define, as `NAME=VALUE`.
    pub defines: Vec<String>,
}

/// What stands for [`DeviceInfo::cache_bytes`] where that is not known: a data-centre GPU's.
pub const USUAL_CACHE_BYTES: usize = 48 << 20;

/// The fixed facts of one device.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Its number in this process.
    pub ordinal: usize,
    /// The same in every process.
    pub uuid: [u8; 16],
    /// Its PCI address, as `0000:3b:00.0`.
    pub bus_id: String,
    /// Its product name.
    pub name: String,
    /// The compiler's name for it, as `sm_90`.
    pub architecture: String,
    /// How many multiprocessors this process may use.
    pub multiprocessors: usize,
    /// The threads that our kernels should have in a block: a multiple of 64, and at least 128.
    pub block_threads: usize,
    /// Bytes a second to and from its own memory.
    pub memory_bandwidth: f64,
    /// The size of the cache that all multiprocessors share.
    pub cache_bytes: usize,
    /// Physical memory, its mappings and their addresses are multiples of this.
    pub granularity: usize,
    /// Whether it has physical memory that peers can map. Without, as under WSL, it has only [`PhysicalApi::allocate`].
    pub shares_memory: bool,
    /// Whether kernels of different processes run at the same time, as under MPS.
    pub runs_processes_together: bool,
}

/// Memory from [`PhysicalApi::find_physical`].
#[derive(Clone, Copy, Debug)]
pub struct Backing {
    /// A new handle to the physical memory, which the caller releases.
    pub physical: Physical,
    /// Where the mapping of it starts.
    pub start: Address,
    /// The mapping's length.
    pub len: usize,
}

/// One whole allocation, from [`PhysicalApi::extent_at`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Its first byte.
    pub start: Address,
    /// Its length.
    pub len: usize,
    /// Whether it is from the driver's allocator, as with `cudaMalloc`, and no mapping of physical memory.
    pub is_plain: bool,
}

/// One launch of a kernel that takes a single struct by value.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// What to run.
    pub kernel: Kernel,
    /// Blocks in the grid.
    pub blocks: usize,
    /// Threads in each block.
    pub threads: usize,
    /// The struct's bytes.
    pub argument: &'a [u8],
    /// Where to run it.
    pub stream: Stream,
    /// Whether the kernel itself waits for the one before it, so that the two launches may overlap
    /// (programmatic dependent launch). A device without that feature ignores it.
    pub overlaps: bool,
    /// Shared memory that each block takes up and does not use. Only NVIDIA's GPUs heed it.
    pub padding_bytes: u32,
}

/// A vendor's driver, loaded.
pub trait Driver: Send + Sync {
    /// Its name in `OXCCL_DEVICE`.
    fn name(&self) -> &'static str;
    /// How many devices this process sees.
    fn device_count(&self) -> Result<usize>;
    /// The calling thread's current device; device 0 if it has none.
    fn current_device(&self) -> Result<usize>;
    /// A device by number. Each is opened once and stays open.
    fn device(&self, ordinal: usize) -> Result<Arc<dyn Device>>;
}

/// One GPU: what it is and what it reaches. Its supertraits do the work.
pub trait Device: KernelApi + PhysicalApi + MappingApi + StreamApi + CopyApi + GraphApi + Send + Sync {
    /// Its fixed facts.
    fn info(&self) -> &DeviceInfo;
    /// Whether its back end has yet to be seen working on hardware, so that set-up should try a collective.
    fn needs_self_check(&self) -> bool {
        false
    }
    /// Whether it can map the memory of the device with this UUID; `None` if this process does not see that device.
    fn can_reach(&self, peer: &[u8; 16]) -> Result<Option<bool>>;
    /// Whether its kernels' atomics work on the memory of the device with this UUID; `None` if the driver cannot say.
    fn has_atomics_with(&self, _peer: &[u8; 16]) -> Result<Option<bool>> {
        Ok(None)
    }
    /// Gives the calling thread over to this device for good, which spares each later call some steps.
    fn adopt_thread(&self) -> Result<()> {
        Ok(())
    }
    /// The same device for copies and writes alone, if the program's driver calls can hold up its own streams. CUDA
    /// does so for all of a context while it loads a kernel or frees memory, which waits for the kernels that run.
    fn apart(&self) -> Result<Option<Arc<dyn Device>>> {
        Ok(None)
    }
    /// Its multicast, if it has any.
    fn multicast(&self) -> Result<Option<&dyn Multicast>> {
        Ok(None)
    }
    /// A queue of a copy engine that kernels feed, with `depth` unfinished slots at most, which is a power of two. It
    /// is best at copies to other GPUs if `leaves_gpu`. The inner error says why this kind of device has none.
    fn create_sdma_queue(&self, _depth: usize, _leaves_gpu: bool) -> Result<Offer<Box<dyn SdmaQueue>>> {
        Ok(Err(format!("it needs a gfx942 or a gfx950, and the GPU is {}", self.info().architecture)))
    }
}

/// Loads kernels and runs them.
pub trait KernelApi {
    /// Compiles a program, or takes it from the cache, and loads the named kernels. The first load of a program may
    /// wait for running kernels; later ones return the same kernels at once.
    fn load(&self, program: &Program<'_>, names: &[&str]) -> Result<Vec<Kernel>>;
    /// How many blocks of a kernel one multiprocessor holds at once.
    fn resident_blocks(&self, kernel: Kernel, threads: usize) -> Result<usize>;
    /// Enqueues a kernel. It allocates nothing and never waits.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;
    /// Waits for this process's kernels so far, in whatever stream. No capture may be under way.
    fn await_kernels(&self) -> Result<()>;
}

/// Physical memory, and its passing between processes.
pub trait PhysicalApi {
    /// New physical memory that other processes can import. Its content is undefined.
    fn create_physical(&self, len: usize) -> Result<Physical>;
    /// As [`Self::create_physical`], for flags and other memory that running kernels of several devices share. Only
    /// [`MappingApi::locate`] knows where a mapping of it lies, and it can be imported only while its maker has it.
    fn create_coherent(&self, len: usize) -> Result<Physical> {
        self.create_physical(len)
    }
    /// Memory at an address of the driver's choice, on a device that [shares none](DeviceInfo::shares_memory).
    fn allocate(&self, _len: usize) -> Result<Address> {
        Err(DriverError("this device has only physical memory".into()))
    }
    /// Undoes [`Self::allocate`]. It may wait for running kernels.
    unsafe fn free(&self, _address: Address) -> Result<()> {
        Ok(())
    }
    /// A descriptor that keeps the memory alive and that [`Self::import`] takes, in any process.
    unsafe fn export(&self, physical: Physical) -> Result<OwnedFd>;
    /// A dma-buf of a whole mapping, through which another device can reach it.
    unsafe fn export_dma_buf(&self, start: Address, len: usize) -> Result<OwnedFd>;
    /// A handle to exported memory.
    fn import(&self, descriptor: BorrowedFd<'_>) -> Result<Physical>;
    /// What [`Self::import_from_fabric`] takes, for as long as this process has the memory. The error says what a rack
    /// lacks.
    unsafe fn export_to_fabric(&self, physical: Physical) -> Result<FabricHandle>;
    /// A handle to memory of any process on this device's fabric.
    fn import_from_fabric(&self, exported: &FabricHandle) -> Result<Physical>;
    /// Gives up a handle.
    unsafe fn release(&self, physical: Physical) -> Result<()>;
    /// The exportable physical memory mapped at an address, if that is what is there.
    fn find_physical(&self, address: Address) -> Result<Option<Backing>>;
    /// The allocation of this device's own memory at an address. It never waits, and is allowed during any capture.
    fn extent_at(&self, address: Address) -> Option<Extent> {
        let Backing { physical, start, len } = self.find_physical(address).ok()??;
        // SAFETY: the handle was just made.
        unsafe { self.release(physical) }.ok().map(|()| Extent { start, len, is_plain: false })
    }
    /// What [`Self::open_plain`] takes for the [plain](Extent::is_plain) allocation at `start`.
    fn export_plain(&self, _start: Address) -> Result<Vec<u8>> {
        Err(DriverError("this device shares only physical memory".into()))
    }
    /// Maps a plain allocation of another process's.
    fn open_plain(&self, _handle: &[u8]) -> Result<Address> {
        Err(DriverError("this device shares only physical memory".into()))
    }
    /// Undoes [`Self::open_plain`]. It waits for running kernels, and holds up other threads' launches meanwhile.
    unsafe fn close_plain(&self, _start: Address) -> Result<()> {
        Ok(())
    }
}

/// The addresses at which kernels find device memory and pinned host memory.
pub trait MappingApi {
    /// Reserves addresses with nothing behind them.
    fn reserve(&self, len: usize) -> Result<Address>;
    /// Gives back a whole reservation in which nothing is mapped.
    unsafe fn unreserve(&self, start: Address, len: usize) -> Result<()>;
    /// Maps all of some physical memory at reserved addresses, for this device to read and write.
    unsafe fn map(&self, start: Address, len: usize, physical: Physical) -> Result<()>;
    /// Lets those of the process's other devices that reach this one use a whole mapping too.
    unsafe fn open_to_peers(&self, _start: Address, _len: usize) -> Result<()> {
        Ok(())
    }
    /// Where kernels and copies find what is mapped at a reserved address: there, unless the driver cannot place it.
    fn locate(&self, reserved: Address) -> Address {
        reserved
    }
    /// Undoes one [`Self::map`].
    unsafe fn unmap(&self, start: Address, len: usize) -> Result<()>;
    /// Pins whole pages of the host's memory, and gives their address for kernels.
    unsafe fn pin(&self, start: *mut c_void, len: usize) -> Result<Address>;
    /// As [`Self::pin`], for another device's registers.
    unsafe fn pin_registers(&self, start: *mut c_void, len: usize) -> Result<Address> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.pin(start, len) }
    }
    /// Undoes [`Self::pin`]. It may wait for running kernels.
    unsafe fn unpin(&self, start: *mut c_void) -> Result<()>;
    /// Whether this device's kernels can use the byte at a pointer of the user's. It is on every call's path, and is
    /// allowed during any capture.
    fn can_access(&self, address: Address) -> bool;
    /// What tells the exportable allocation at an address from all that were there before. It is allowed as that is.
    fn allocation_id(&self, _address: Address) -> Option<u64> {
        None
    }
}

/// Streams, and the events that order one after another.
pub trait StreamApi {
    /// A new stream that does not synchronise with the default one.
    fn create_stream(&self) -> Result<Stream>;
    /// As [`Self::create_stream`], for work that running kernels wait for: it goes ahead of other streams' where it
    /// can.
    fn create_urgent_stream(&self) -> Result<Stream> {
        self.create_stream()
    }
    /// Destroys a stream once its work is done, without waiting.
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()>;
    /// What tells a stream from an earlier one that had its handle, if the driver gives that away while the earlier one
    /// still has work. HIP finishes a stream before it destroys it. It is on every eager call's path.
    unsafe fn stream_id(&self, _stream: Stream) -> Result<u64> {
        Ok(0)
    }
    /// Whether all work in a stream is done.
    unsafe fn is_idle(&self, stream: Stream) -> Result<bool>;
    /// Waits until all work in a stream is done.
    unsafe fn synchronize(&self, stream: Stream) -> Result<()>;
    /// A new event.
    fn create_event(&self) -> Result<Event>;
    /// Destroys an event without waiting.
    unsafe fn destroy_event(&self, event: Event) -> Result<()>;
    /// Marks the present end of a stream.
    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()>;
    /// Whether an event's last mark has been reached. It is needed only where plain allocations are shared.
    unsafe fn has_reached(&self, _event: Event) -> Result<bool> {
        Err(DriverError("this driver cannot query events".into()))
    }
    /// Holds a stream until an event's last mark is reached.
    unsafe fn wait_for_event(&self, stream: Stream, event: Event) -> Result<()>;
}

/// What a stream does to memory without a kernel of ours.
pub trait CopyApi {
    /// Enqueues a copy between any two addresses of the host or a device.
    unsafe fn copy(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()>;
    /// As [`Self::copy`] from pinned memory, and out of the queues of kernels if the driver allows. There it could land
    /// behind a launch that follows the very kernel that waits for it. Writes that come next in the stream stay out
    /// too.
    unsafe fn upload_past_kernels(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.copy(to, from, len, stream) }
    }
    /// A stream for short copies that no spinning kernel may hold up, if an ordinary one will not do and
    /// another can be had.
    fn stream_past_kernels(&self) -> Option<Stream> {
        None
    }
    /// As [`Self::copy`], on a copy engine even where the driver would rather use a kernel.
    unsafe fn copy_on_engine(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.copy(to, from, len, stream) }
    }
    /// Enqueues a fill of device memory with one byte.
    unsafe fn fill(&self, to: Address, byte: u8, len: usize, stream: Stream) -> Result<()>;
    /// Holds a stream, using no multiprocessor, until the 32-bit counter at `counter` has reached `value`:
    /// until `(counter - value) as i32 >= 0`.
    unsafe fn wait_for_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()>;
    /// Enqueues a write of `value` to the 32-bit counter at `counter`, using no multiprocessor. Whoever sees it, on the
    /// host or any device, also sees all that the stream did before.
    unsafe fn write_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()>;
    /// As [`Self::write_count`], for an aligned 64-bit word, which changes as a whole.
    unsafe fn write_word(&self, stream: Stream, word: Address, value: u64) -> Result<()>;
}

/// Stream capture and graphs.
pub trait GraphApi: StreamApi {
    /// The id of the capture that a stream is in, if any. It is on every call's path.
    unsafe fn capture_id(&self, stream: Stream) -> Result<Option<u64>>;
    /// Keeps `value` until the graph that `stream` is being captured into, and every executable made from it, is
    /// destroyed and has finished. It is then dropped on a thread that may call the driver.
    unsafe fn keep_with_capture(&self, stream: Stream, value: Box<dyn Send>) -> Result<()>;
    /// Makes each replay of the graph that `stream` is being captured into wait, at this point, for the mark that
    /// `event` has when the replay is enqueued.
    unsafe fn wait_in_replays(&self, stream: Stream, event: Event) -> Result<()>;
    /// Makes each replay mark `event` after the kernel that was just captured in `stream`, without holding up what
    /// follows it. An `earlier` marker of the same capture is moved here.
    unsafe fn record_in_replays(&self, event: Event, stream: Stream, earlier: Option<Marker>) -> Result<Marker>;
    /// As [`StreamApi::wait_for_event`] outside a capture, for an event that replays mark too. The stream that recorded
    /// it last may be in a capture by now, or destroyed.
    unsafe fn wait_for_replays(&self, stream: Stream, event: Event) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.wait_for_event(stream, event) }
    }
    /// Starts a capture in the strictest mode (global).
    unsafe fn begin_capture(&self, stream: Stream) -> Result<()>;
    /// Ends a capture and makes it executable.
    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph>;
    /// Enqueues one replay.
    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()>;
    /// Destroys a graph without waiting for its replays.
    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()>;
}

/// Something, or why the device has no such thing.
pub type Offer<T> = std::result::Result<T, String>;

/// Where kernels find the parts of an [`SdmaQueue`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct SdmaRing {
    pub start: Address,
    /// How many slots of 64 bytes it has.
    pub slots: usize,
    pub write_pointer: Address,
    pub doorbell: Address,
}

/// A queue of one of AMD's copy engines. Dropping it stops the engine's work on it.
pub trait SdmaQueue: Send + Sync {
    /// Its parts.
    fn ring(&self) -> SdmaRing;
    /// How many slots kernels have posted.
    fn posted(&self) -> u64;
    /// How many the engine has gone past.
    fn consumed(&self) -> u64;
}

/// Objects that stand for memory on several devices at once. A [`Device`] exports, imports, maps and releases them as
/// it does physical memory, in the same granularity and under the same rules of safety.
pub trait Multicast: Send + Sync {
    /// A new object of `len` bytes for that many devices, to be exported by a descriptor or `to_fabric`.
    fn create(&self, devices: usize, len: usize, to_fabric: bool) -> Result<Physical>;
    /// Makes this device one of them. All must be added before any binds or maps.
    unsafe fn add_device(&self, object: Physical) -> Result<()>;
    /// Makes the first `len` bytes of `memory` this device's copy.
    unsafe fn bind(&self, object: Physical, memory: Physical, len: usize) -> Result<()>;
    /// Undoes [`Self::bind`].
    unsafe fn unbind(&self, object: Physical, len: usize) -> Result<()>;
}
