//! One HIP device.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;

use super::abi::*;
use super::memory::{Mappings, behind_handle, from_handle, into_handle};
use super::physical::Memory;
use super::runtime::{Gpu, Runtime, call, fetch, on_gpu};
use super::streams::{self, Priority, Streams};
use super::{hiprtc, kfd, probe};
use crate::driver::api::*;
use crate::driver::cache::{Entry, Key};
use crate::driver::library::c_string;
use crate::driver::once_map::OnceMap;

/// The one kernel of the driver's own, and its name.
pub fn counter_program() -> (Program<'static>, &'static [&'static str]) {
    let headers = &[
        ("platform.h", include_str!("../../../kernels/platform.h")),
        ("platform_device_api.h", include_str!("../../../kernels/platform_device_api.h")),
    ];
    let defines = vec!["OXCCL_THREADS=64".into(), "OXCCL_BUILT_IN=1".into()];
    (Program { source: include_str!("counter.cu"), headers, defines }, &["oxccl_await_count"])
}

pub(super) struct HipDevice {
    gpu: Gpu,
    runtime: &'static Runtime,
    info: DeviceInfo,
    cache_dir: Option<PathBuf>,
    mappings: Mappings,
    /// Whether all new memory has a fabric handle, or why none has.
    fabric: Result<()>,
    modules: OnceMap<Key, hipModule_t>,
    kernels: OnceMap<(hipModule_t, String), Kernel>,
    await_count: OnceLock<Kernel>,
    streams: Streams,
    sdma: OnceLock<Result<kfd::Engines>>,
}

impl HipDevice {
    pub fn open(runtime: &'static Runtime, ordinal: usize, cache_dir: Option<PathBuf>) -> Result<Self> {
        let count = runtime.device_count()?;
        let missing = || DriverError(format!("there is no HIP device {ordinal}: this process sees {count}"));
        let gpu = runtime.gpus()?.nth(ordinal).ok_or_else(missing)?;
        let info = gpu.info()?;
        if let Some(objection) = probe::objection(&info) {
            return Err(DriverError(format!("{objection}; HIP_VISIBLE_DEVICES can hide it")));
        }
        let (modules, kernels, await_count, streams, sdma) = Default::default();
        let (mappings, fabric) = (Mappings::new(gpu)?, Memory::try_fabric(gpu, info.granularity));
        Ok(Self { gpu, runtime, info, cache_dir, mappings, fabric, modules, kernels, await_count, streams, sdma })
    }

    fn load_module(&self, program: &Program<'_>, key: Key) -> Result<hipModule_t> {
        let (entry, target) = (Entry::new(self.cache_dir.as_deref(), key), &self.info.architecture);
        let binary = entry.get_or_compile(|| {
            tracing::info!("compiling kernels for {target} with hiprtc {}", self.runtime.version);
            Ok((self.runtime.compile)(self.runtime, program, target)?.binary)
        })?;
        // Unlike CUDA, HIP goes on pointing into the image.
        let image = binary.leak().as_ptr().cast();
        on_gpu!(relaxed self.gpu, fetch!(self.runtime, hipModuleLoadData(image))).inspect_err(|_| entry.evict())
    }

    /// HIP loads a module's code at once, so looking a kernel up is all that is left.
    fn load_kernels(&self, program: &Program<'_>, names: &[&str]) -> Result<Vec<Kernel>> {
        let key = hiprtc::cache_key(self.runtime, program, &self.info.architecture);
        let module = self.modules.get_or_make(key.clone(), || self.load_module(program, key))?;
        let find = |name: &str| {
            let symbol = c_string(name)?;
            on_gpu!(relaxed self.gpu, fetch!(self.runtime, hipModuleGetFunction(module, symbol.as_ptr())))
                .map(Kernel)
                .map_err(|error| DriverError(format!("kernel {name}: {error}")))
        };
        names.iter().map(|&name| self.kernels.get_or_make((module, name.into()), || find(name))).collect()
    }

    fn await_count(&self) -> Result<Kernel> {
        if let Some(&kernel) = self.await_count.get() {
            return Ok(kernel);
        }
        let (program, names) = counter_program();
        let kernel = self.load_kernels(&program, names)?[0];
        Ok(*self.await_count.get_or_init(|| kernel))
    }
}

impl Device for HipDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn needs_self_check(&self) -> bool {
        true
    }

    fn can_reach(&self, peer: &[u8; 16]) -> Result<Option<bool>> {
        self.runtime.find(peer)?.map(|peer| self.gpu.reaches(peer.ordinal)).transpose()
    }

    fn has_atomics_with(&self, peer: &[u8; 16]) -> Result<Option<bool>> {
        self.runtime.find(peer)?.map(|peer| self.gpu.has_atomics_with(peer.ordinal)).transpose()
    }

    fn create_sdma_queue(&self, depth: usize, leaves_gpu: bool) -> Result<Offer<Box<dyn SdmaQueue>>> {
        let architecture = self.info.architecture.split(':').next().unwrap_or_default();
        if !["gfx942", "gfx950"].contains(&architecture) {
            return Ok(Err(format!("it needs a gfx942 or a gfx950, and the GPU is {architecture}")));
        }
        let engines = self.sdma.get_or_init(|| kfd::Engines::new(self.runtime.kfd, &self.info.bus_id));
        engines.as_ref().map_err(Clone::clone)?.queue(depth, leaves_gpu).map(Ok)
    }
}

impl KernelApi for HipDevice {
    /// The driver's own kernel is loaded with the first program, since an enqueue must not load anything.
    fn load(&self, program: &Program<'_>, names: &[&str]) -> Result<Vec<Kernel>> {
        self.await_count()?;
        self.load_kernels(program, names)
    }

    fn resident_blocks(&self, kernel: Kernel, threads: usize) -> Result<usize> {
        let (runtime, threads) = (self.runtime, threads as c_int);
        let blocks: c_int = on_gpu!(relaxed self.gpu, {
            fetch!(runtime, hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(kernel.0, threads, 0))
        })?;
        Ok(blocks as usize)
    }

    /// HIP has no programmatic dependent launch.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let Launch { kernel, blocks, threads, argument, stream, .. } = *launch;
        let (len, blocks, threads) = (argument.len(), blocks as c_uint, threads as c_uint);
        let mut extra = [
            HIP_LAUNCH_PARAM_BUFFER_POINTER as *mut c_void,
            argument.as_ptr() as _,
            HIP_LAUNCH_PARAM_BUFFER_SIZE as _,
            &raw const len as _,
            HIP_LAUNCH_PARAM_END as _,
        ];
        let (runtime, none, extra) = (self.runtime, ptr::null_mut(), extra.as_mut_ptr());
        on_gpu!(self.gpu, {
            call!(runtime, hipModuleLaunchKernel(kernel.0, blocks, 1, 1, threads, 1, 1, 0, stream.0, none, extra))
        })
    }

    fn await_kernels(&self) -> Result<()> {
        on_gpu!(self.gpu, call!(self.runtime, hipDeviceSynchronize()))
    }
}

impl PhysicalApi for HipDevice {
    fn create_physical(&self, len: usize) -> Result<Physical> {
        let memory = match self.fabric {
            Ok(()) => Memory::create_on_fabric(self.gpu, len, false),
            Err(_) if self.mappings.has_virtual_memory => Memory::create_virtual(self.gpu, len),
            Err(_) => Memory::allocate(self.gpu, len, hipDeviceMallocDefault),
        };
        memory.map(into_handle)
    }

    fn create_coherent(&self, len: usize) -> Result<Physical> {
        let memory = match self.fabric {
            Ok(()) => Memory::create_on_fabric(self.gpu, len, true),
            Err(_) => Memory::allocate(self.gpu, len, hipDeviceMallocUncached),
        };
        memory.map(into_handle)
    }

    unsafe fn export(&self, physical: Physical) -> Result<OwnedFd> {
        // SAFETY: the caller vouches for the handle.
        unsafe { behind_handle(physical) }.export()
    }

    unsafe fn export_dma_buf(&self, start: Address, len: usize) -> Result<OwnedFd> {
        let backing = self.mappings.find(start).ok_or_else(|| DriverError("nothing is mapped there".into()))?;
        // SAFETY: the handle was just made.
        unsafe { from_handle(backing.physical) }.export_dma_buf(backing.start, len)
    }

    fn import(&self, descriptor: BorrowedFd<'_>) -> Result<Physical> {
        Memory::import(self.gpu, descriptor).map(into_handle)
    }

    unsafe fn export_to_fabric(&self, physical: Physical) -> Result<FabricHandle> {
        // SAFETY: the caller vouches for the handle.
        self.fabric.clone().and_then(|()| unsafe { behind_handle(physical) }.export_to_fabric())
    }

    fn import_from_fabric(&self, exported: &FabricHandle) -> Result<Physical> {
        Memory::import_from_fabric(self.gpu, *exported).map(into_handle)
    }

    unsafe fn release(&self, physical: Physical) -> Result<()> {
        // SAFETY: the caller gives the handle up.
        drop(unsafe { from_handle(physical) });
        Ok(())
    }

    fn find_physical(&self, address: Address) -> Result<Option<Backing>> {
        Ok(self.mappings.find(address))
    }
}

impl MappingApi for HipDevice {
    fn reserve(&self, len: usize) -> Result<Address> {
        self.mappings.reserve(len)
    }

    unsafe fn unreserve(&self, start: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.mappings.unreserve(start, len) }
    }

    unsafe fn map(&self, start: Address, len: usize, physical: Physical) -> Result<()> {
        // SAFETY: the caller vouches for the range and the handle.
        unsafe { self.mappings.map(start, len, behind_handle(physical)) }
    }

    fn locate(&self, reserved: Address) -> Address {
        self.mappings.locate(reserved)
    }

    unsafe fn unmap(&self, start: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.mappings.unmap(start, len) }
    }

    /// Such memory is fine-grained unless a flag says otherwise, so a running kernel sees the host's writes. From ROCm 7,
    /// a data-centre GPU can also keep it out of its caches, as it does for RCCL.
    unsafe fn pin(&self, start: *mut c_void, len: usize) -> Result<Address> {
        // ROCm 6's headers lack `hipExtHostRegisterUncached`.
        const UNCACHED: u32 = 1 << 31;
        let runtime = self.runtime;
        let is_uncached = runtime.version >= super::Version(7, 0) && self.info.architecture.starts_with("gfx9");
        let flags = hipHostRegisterPortable | hipHostRegisterMapped | if is_uncached { UNCACHED } else { 0 };
        let seen_at: *mut c_void = on_gpu!(relaxed self.gpu, {
            call!(runtime, hipHostRegister(start, len, flags))?;
            fetch!(runtime, hipHostGetDevicePointer(start, 0))
                .inspect_err(|_| _ = call!(runtime, hipHostUnregister(start)))
        })?;
        Ok(seen_at as Address)
    }

    unsafe fn unpin(&self, start: *mut c_void) -> Result<()> {
        on_gpu!(relaxed self.gpu, call!(self.runtime, hipHostUnregister(start)))
    }

    fn allocation_id(&self, address: Address) -> Option<u64> {
        self.mappings.id_at(address)
    }

    fn can_access(&self, address: Address) -> bool {
        self.mappings.can_access(address)
    }
}

impl StreamApi for HipDevice {
    fn create_stream(&self) -> Result<Stream> {
        self.streams.take(self.gpu, Priority::Normal)
    }

    fn create_urgent_stream(&self) -> Result<Stream> {
        self.streams.take(self.gpu, Priority::High)
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.streams.give_back(stream);
        Ok(())
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        unsafe { streams::is_idle(self.gpu, stream) }
    }

    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        on_gpu!(relaxed self.gpu, call!(self.runtime, hipStreamSynchronize(stream.0)))
    }

    fn create_event(&self) -> Result<Event> {
        on_gpu!(relaxed self.gpu, fetch!(self.runtime, hipEventCreateWithFlags(hipEventDisableTiming))).map(Event)
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        on_gpu!(relaxed self.gpu, call!(self.runtime, hipEventDestroy(event.0)))
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        on_gpu!(self.gpu, call!(self.runtime, hipEventRecord(event.0, stream.0)))
    }

    unsafe fn wait_for_event(&self, stream: Stream, event: Event) -> Result<()> {
        on_gpu!(self.gpu, call!(self.runtime, hipStreamWaitEvent(stream.0, event.0, 0)))
    }
}

impl CopyApi for HipDevice {
    unsafe fn copy(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        on_gpu!(relaxed self.gpu, {
            call!(self.runtime, hipMemcpyAsync(to as _, from as _, len, hipMemcpyDefault, stream.0))
        })
    }

    fn stream_past_kernels(&self) -> Option<Stream> {
        self.create_urgent_stream().ok()
    }

    /// HIP takes a peer's memory, once it is opened here, for this device's own, and would copy it with a kernel.
    unsafe fn copy_on_engine(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        on_gpu!(relaxed self.gpu, {
            call!(self.runtime, hipMemcpyAsync(to as _, from as _, len, hipMemcpyDeviceToDeviceNoCU, stream.0))
        })
    }

    unsafe fn fill(&self, to: Address, byte: u8, len: usize, stream: Stream) -> Result<()> {
        on_gpu!(relaxed self.gpu, call!(self.runtime, hipMemsetAsync(to as _, byte.into(), len, stream.0)))
    }

    /// It takes one wave, as HIP's own way does; see `counter.cu`.
    unsafe fn wait_for_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()> {
        let (kernel, argument) = (self.await_count()?, [counter, value.into()]);
        let argument = bytemuck::bytes_of(&argument);
        // SAFETY: the argument is the kernel's, and the caller vouches for the stream and the counter.
        unsafe {
            self.launch(&Launch { kernel, blocks: 1, threads: 1, argument, stream, overlaps: false, padding_bytes: 0 })
        }
    }

    unsafe fn write_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()> {
        on_gpu!(
            self.gpu,
            match self.runtime.capture(stream)? {
                // Unlike CUDA, HIP would write at once.
                Some(_) => Err(DriverError("HIP cannot capture a stream's write to memory".into())),
                None => call!(self.runtime, hipStreamWriteValue32(stream.0, counter as _, value, 0)),
            }
        )
    }

    unsafe fn write_word(&self, stream: Stream, word: Address, value: u64) -> Result<()> {
        on_gpu!(relaxed self.gpu, call!(self.runtime, hipStreamWriteValue64(stream.0, word as _, value, 0)))
    }
}

impl GraphApi for HipDevice {
    unsafe fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(on_gpu!(self.gpu, self.runtime.capture(stream))?.map(|capture| capture.id))
    }

    unsafe fn keep_with_capture(&self, stream: Stream, value: Box<dyn Send>) -> Result<()> {
        on_gpu!(relaxed self.gpu, self.runtime.keep(stream, value))
    }

    unsafe fn wait_in_replays(&self, stream: Stream, event: Event) -> Result<()> {
        let add = ("hipGraphAddEventWaitNode", self.runtime.functions.hipGraphAddEventWaitNode);
        on_gpu!(relaxed self.gpu, self.runtime.append(add, event, stream))
    }

    unsafe fn record_in_replays(&self, event: Event, stream: Stream, _earlier: Option<Marker>) -> Result<Marker> {
        let add = ("hipGraphAddEventRecordNode", self.runtime.functions.hipGraphAddEventRecordNode);
        on_gpu!(relaxed self.gpu, self.runtime.append(add, event, stream)).map(|()| Marker::default())
    }

    unsafe fn wait_for_replays(&self, stream: Stream, event: Event) -> Result<()> {
        on_gpu!(relaxed self.gpu, self.runtime.wait_by_graph(stream, event))
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        on_gpu!(self.gpu, call!(self.runtime, hipStreamBeginCapture(stream.0, hipStreamCaptureModeGlobal)))
    }

    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let (runtime, mut graph) = (self.runtime, 0);
        on_gpu!(self.gpu, call!(runtime, hipStreamEndCapture(stream.0, &mut graph)))?;
        on_gpu!(relaxed self.gpu, {
            let executable = fetch!(runtime, hipGraphInstantiateWithFlags(graph, 0));
            call!(runtime, hipGraphDestroy(graph)).and(executable.map(Graph))
        })
    }

    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()> {
        on_gpu!(relaxed self.gpu, call!(self.runtime, hipGraphLaunch(graph.0, stream.0)))
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        on_gpu!(relaxed self.gpu, call!(self.runtime, hipGraphExecDestroy(graph.0)))
    }
}
