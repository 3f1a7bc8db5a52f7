//! One CUDA device.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUevent, CUfunction, CUgraphExec, CUmodule, CUresult, CUstream};

use super::abi::{self, Attribute, LaunchConfig, call, check, fetch, status};
use super::context::Context;
use super::memory::{DESCRIPTOR, Memory};
use super::multicast::CudaMulticast;
use super::probe::{self, Probe};
use super::{ENGINE_UPLOAD_BYTES, Installation, capture};
use crate::driver::api::*;
use crate::driver::cache::{Entry, Key};
use crate::driver::library::c_string;
use crate::driver::nvrtc::{self, Nvrtc};
use crate::driver::once_map::OnceMap;

/// Room for two blocks of the largest kernel, as a share of the most that a multiprocessor can have.
const SHARED_MEMORY_PERCENT: c_int = 43;

pub(super) struct CudaDevice {
    installation: Installation,
    info: DeviceInfo,
    context: Context,
    memory: Memory,
    /// How many of the launch attributes the GPU and its driver have.
    launch_attributes: c_uint,
    multicast: OnceLock<Result<Option<CudaMulticast>>>,
    apart: OnceLock<Result<Arc<dyn Device>>>,
    modules: OnceMap<Key, usize>,
    kernels: OnceMap<(usize, String), Kernel>,
}

/// Makes driver calls with the device's context current. `relaxed` is for those that a capture may forbid.
macro_rules! in_context {
    (relaxed $device:ident, $calls:expr) => {
        in_context!(@ $device.context.enter_relaxed(), $calls)
    };
    ($device:ident, $calls:expr) => {
        in_context!(@ $device.context.enter(), $calls)
    };
    (@ $enter:expr, $calls:expr) => {{
        let _entered = $enter?;
        // SAFETY: the callers of `Device` vouch for handles and addresses, and every other pointer is to a local.
        unsafe { $calls }
    }};
}

impl CudaDevice {
    pub fn open(ordinal: usize, installation: Installation) -> Result<Self> {
        let devices = probe::devices()?;
        let &device = devices.get(ordinal).ok_or_else(|| {
            DriverError(format!("there is no CUDA device {ordinal}: this process sees {}", devices.len()))
        })?;
        Self::in_context(Context::retain(device)?, device, ordinal, installation)
    }

    fn in_context(context: Context, device: sys::CUdevice, ordinal: usize, installation: Installation) -> Result<Self> {
        let probe = Probe { functions: &installation.functions, device };
        let _entered = context.enter_relaxed()?;
        let memory = probe.memory(ordinal)?;
        let info = probe.info(ordinal, &memory)?;
        let launch_attributes = match probe.number(Attribute::CapabilityMajor)? {
            ..9 => 0,
            // Graphs cannot hold launches that overlap before then.
            _ if (installation.major, installation.minor) < (12, 3) => 1,
            _ => 2,
        };
        let (multicast, apart, modules, kernels) = Default::default();
        Ok(Self { installation, info, context, memory, launch_attributes, multicast, apart, modules, kernels })
    }

    fn load_module(&self, program: &Program<'_>, key: Key) -> Result<usize> {
        let Installation { compiler, major, .. } = &self.installation;
        let entry = Entry::new(compiler.cache_dir.as_deref(), key);
        let binary = entry.get_or_compile(|| {
            let nvrtc = Nvrtc::find(compiler, Some(*major))?;
            tracing::info!("compiling kernels for {} with {}", self.info.architecture, nvrtc.path.display());
            Ok(nvrtc.compile(program, &self.info.architecture)?.binary)
        })?;
        let mut module = ptr::null_mut();
        let result = in_context!(relaxed self, status!(cuModuleLoadData(&mut module, binary.as_ptr().cast())));
        check("cuModuleLoadData", result).map(|()| module as usize).map_err(|error| {
            entry.evict();
            if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
                return error;
            }
            DriverError(format!(
                "{error}; if NVRTC is newer than the driver (CUDA {major}), set OXCCL_NVRTC to an older one"
            ))
        })
    }

    /// Before `cuFuncLoad` existed, looking a function up was what loaded it.
    fn load_kernel(&self, module: usize, name: &str) -> Result<Kernel> {
        let symbol = c_string(name)?;
        in_context!(relaxed self, {
            let function = fetch!(cuModuleGetFunction(module as CUmodule, symbol.as_ptr()))
                .map_err(|error| DriverError(format!("kernel {name}: {error}")))?;
            if let Some(load) = self.installation.functions.load_function {
                check("cuFuncLoad", load(function))?;
            }
            // Blocks that wait must leave room for others on their multiprocessor.
            let split = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            check("cuFuncSetAttribute", status!(cuFuncSetAttribute(function, split, SHARED_MEMORY_PERCENT)))?;
            Ok(Kernel(function as usize))
        })
    }
}

fn raw(stream: Stream) -> CUstream {
    stream.0 as CUstream
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn can_reach(&self, peer: &[u8; 16]) -> Result<Option<bool>> {
        probe::can_reach(self.memory.device, peer)
    }

    fn has_atomics_with(&self, peer: &[u8; 16]) -> Result<Option<bool>> {
        probe::has_atomics_with(self.memory.device, peer)
    }

    fn adopt_thread(&self) -> Result<()> {
        self.context.enter().map(std::mem::forget)
    }

    fn apart(&self) -> Result<Option<Arc<dyn Device>>> {
        let open = || {
            let (device, installation) = (self.memory.device, self.installation.clone());
            let context = Context::for_copies(&installation.functions, device)?;
            Ok(Arc::new(Self::in_context(context, device, self.info.ordinal, installation)?) as _)
        };
        // The driver copies all other memory in the context that has allocated it.
        self.info.shares_memory.then(|| self.apart.get_or_init(open).clone()).transpose()
    }

    fn multicast(&self) -> Result<Option<&dyn Multicast>> {
        let probe = Probe { functions: &self.installation.functions, device: self.memory.device };
        let found = self.multicast.get_or_init(|| CudaMulticast::find(&probe, self.info.granularity));
        Ok(found.as_ref().map_err(Clone::clone)?.as_ref().map(|multicast| multicast as _))
    }
}

impl KernelApi for CudaDevice {
    fn load(&self, program: &Program<'_>, names: &[&str]) -> Result<Vec<Kernel>> {
        let key = nvrtc::cache_key(program, &self.info.architecture, self.installation.major);
        let module = self.modules.get_or_make(key.clone(), || self.load_module(program, key))?;
        let kernel = |&name: &&str| self.kernels.get_or_make((module, name.into()), || self.load_kernel(module, name));
        names.iter().map(kernel).collect()
    }

    fn resident_blocks(&self, kernel: Kernel, threads: usize) -> Result<usize> {
        let (function, threads) = (kernel.0 as CUfunction, threads as c_int);
        let blocks =
            in_context!(relaxed self, fetch!(cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, 0)))?;
        Ok(blocks as usize)
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let mut attributes = abi::LAUNCH_ATTRIBUTES;
        let config = LaunchConfig {
            grid: [launch.blocks as c_uint, 1, 1],
            block: [launch.threads as c_uint, 1, 1],
            shared_bytes: launch.padding_bytes,
            stream: raw(launch.stream),
            attributes: attributes.as_mut_ptr(),
            attribute_count: self.launch_attributes.min(1 + c_uint::from(launch.overlaps)),
        };
        let mut arguments = [launch.argument.as_ptr().cast_mut().cast::<c_void>()];
        let (enqueue, function) = (self.installation.functions.launch, launch.kernel.0 as CUfunction);
        check(
            "cuLaunchKernelEx",
            in_context!(self, enqueue(&config, function, arguments.as_mut_ptr(), ptr::null_mut())),
        )
    }

    fn await_kernels(&self) -> Result<()> {
        in_context!(self, call!(cuCtxSynchronize()))
    }
}

impl PhysicalApi for CudaDevice {
    fn create_physical(&self, len: usize) -> Result<Physical> {
        let _entered = self.context.enter_relaxed()?;
        self.memory.create(len)
    }

    fn allocate(&self, len: usize) -> Result<Address> {
        in_context!(relaxed self, fetch!(cuMemAlloc_v2(len)))
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        in_context!(relaxed self, call!(cuMemFree_v2(address)))
    }

    unsafe fn export(&self, physical: Physical) -> Result<OwnedFd> {
        let mut descriptor: c_int = -1;
        let descriptor = in_context!(relaxed self, {
            call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), physical.0, DESCRIPTOR, 0))?;
            OwnedFd::from_raw_fd(descriptor)
        });
        // A program that the user starts must not keep the memory alive.
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)
            .map_err(|error| DriverError(format!("cannot mark exported memory close-on-exec: {error}")))?;
        Ok(descriptor)
    }

    unsafe fn export_dma_buf(&self, start: Address, len: usize) -> Result<OwnedFd> {
        let (mut descriptor, kind): (c_int, _) = (-1, sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        Ok(in_context!(relaxed self, {
            call!(cuMemGetHandleForAddressRange((&raw mut descriptor).cast(), start, len, kind, 0))?;
            OwnedFd::from_raw_fd(descriptor)
        }))
    }

    fn import(&self, descriptor: BorrowedFd<'_>) -> Result<Physical> {
        // The descriptor is passed in place of a pointer, not behind one.
        let descriptor = descriptor.as_raw_fd() as usize as *mut c_void;
        in_context!(relaxed self, fetch!(cuMemImportFromShareableHandle(descriptor, DESCRIPTOR))).map(Physical)
    }

    unsafe fn export_to_fabric(&self, physical: Physical) -> Result<FabricHandle> {
        in_context!(relaxed self, self.memory.export_to_fabric(physical))
    }

    fn import_from_fabric(&self, exported: &FabricHandle) -> Result<Physical> {
        let _entered = self.context.enter_relaxed()?;
        self.memory.import_from_fabric(*exported)
    }

    unsafe fn release(&self, physical: Physical) -> Result<()> {
        in_context!(relaxed self, call!(cuMemRelease(physical.0)))
    }

    fn find_physical(&self, address: Address) -> Result<Option<Backing>> {
        let _entered = self.context.enter_relaxed()?;
        if self.info.shares_memory { self.memory.find(address) } else { Ok(None) }
    }

    fn extent_at(&self, address: Address) -> Option<Extent> {
        self.context.enter_relaxed().ok().and_then(|_entered| self.memory.extent_at(address))
    }

    fn export_plain(&self, start: Address) -> Result<Vec<u8>> {
        in_context!(relaxed self, fetch!(cuIpcGetMemHandle(start))).map(|it| bytemuck::bytes_of(&it.reserved).to_vec())
    }

    fn open_plain(&self, handle: &[u8]) -> Result<Address> {
        let reserved = bytemuck::try_pod_read_unaligned(handle).map_err(|_| DriverError("no IPC handle".into()))?;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        in_context!(relaxed self, fetch!(cuIpcOpenMemHandle_v2(sys::CUipcMemHandle { reserved }, flags)))
    }

    unsafe fn close_plain(&self, start: Address) -> Result<()> {
        in_context!(relaxed self, call!(cuIpcCloseMemHandle(start)))
    }
}

impl MappingApi for CudaDevice {
    fn reserve(&self, len: usize) -> Result<Address> {
        in_context!(relaxed self, fetch!(cuMemAddressReserve(len, self.info.granularity, 0, 0)))
    }

    unsafe fn unreserve(&self, start: Address, len: usize) -> Result<()> {
        in_context!(relaxed self, call!(cuMemAddressFree(start, len)))
    }

    unsafe fn map(&self, start: Address, len: usize, physical: Physical) -> Result<()> {
        in_context!(relaxed self, self.memory.map(start, len, physical))
    }

    unsafe fn open_to_peers(&self, start: Address, len: usize) -> Result<()> {
        let peers = probe::devices()?;
        in_context!(relaxed self, self.memory.open_to(&peers, start, len))
    }

    unsafe fn unmap(&self, start: Address, len: usize) -> Result<()> {
        in_context!(relaxed self, call!(cuMemUnmap(start, len)))
    }

    unsafe fn pin(&self, start: *mut c_void, len: usize) -> Result<Address> {
        in_context!(relaxed self, {
            call!(cuMemHostRegister_v2(start, len, sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
            fetch!(cuMemHostGetDevicePointer_v2(start, 0)).inspect_err(|_| _ = status!(cuMemHostUnregister(start)))
        })
    }

    /// A NIC in software has ordinary memory in their place.
    unsafe fn pin_registers(&self, start: *mut c_void, len: usize) -> Result<Address> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        in_context!(relaxed self, match call!(cuMemHostRegister_v2(start, len, flags | sys::CU_MEMHOSTREGISTER_IOMEMORY)) {
            Ok(()) => fetch!(cuMemHostGetDevicePointer_v2(start, 0)),
            Err(error) => self.pin(start, len).map_err(|_| error),
        })
    }

    unsafe fn unpin(&self, start: *mut c_void) -> Result<()> {
        in_context!(relaxed self, call!(cuMemHostUnregister(start)))
    }

    fn can_access(&self, address: Address) -> bool {
        self.context.enter().is_ok_and(|_entered| self.memory.can_access(address))
    }

    fn allocation_id(&self, address: Address) -> Option<u64> {
        self.context.enter().ok().and_then(|_entered| self.memory.allocation_id(address))
    }
}

impl StreamApi for CudaDevice {
    fn create_stream(&self) -> Result<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        in_context!(relaxed self, fetch!(cuStreamCreate(flags))).map(|stream| Stream(stream as usize))
    }

    fn create_urgent_stream(&self) -> Result<Stream> {
        // The driver clamps the priority to its highest.
        let (flags, priority) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint, -100);
        in_context!(relaxed self, fetch!(cuStreamCreateWithPriority(flags, priority)))
            .map(|stream| Stream(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        in_context!(relaxed self, call!(cuStreamDestroy_v2(raw(stream))))
    }

    unsafe fn stream_id(&self, stream: Stream) -> Result<u64> {
        let mut id = 0;
        in_context!(self, call!(cuStreamGetId(raw(stream), &mut id))).map(|()| id)
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        match in_context!(relaxed self, status!(cuStreamQuery(raw(stream)))) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuStreamQuery", result).map(|()| true),
        }
    }

    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        in_context!(relaxed self, call!(cuStreamSynchronize(raw(stream))))
    }

    fn create_event(&self) -> Result<Event> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        in_context!(relaxed self, fetch!(cuEventCreate(flags))).map(|event| Event(event as usize))
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        in_context!(relaxed self, call!(cuEventDestroy_v2(event.0 as CUevent)))
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        in_context!(self, call!(cuEventRecord(event.0 as CUevent, raw(stream))))
    }

    unsafe fn has_reached(&self, event: Event) -> Result<bool> {
        match in_context!(relaxed self, status!(cuEventQuery(event.0 as CUevent))) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    unsafe fn wait_for_event(&self, stream: Stream, event: Event) -> Result<()> {
        in_context!(self, call!(cuStreamWaitEvent(raw(stream), event.0 as CUevent, 0)))
    }
}

impl CopyApi for CudaDevice {
    unsafe fn copy(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        in_context!(relaxed self, call!(cuMemcpyAsync(to, from, len, raw(stream))))
    }

    /// The driver puts a short upload in a queue of kernels, unless it has several rows. A lone byte cannot.
    unsafe fn upload_past_kernels(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        if !(2..ENGINE_UPLOAD_BYTES).contains(&len) {
            // SAFETY: the caller's promises are the same.
            return unsafe { self.copy(to, from, len, stream) };
        }
        let last_two = len as u64 - 2;
        in_context!(relaxed self, {
            call!(cuMemcpy2DAsync_v2(&abi::two_rows(to, from, len / 2), raw(stream)))?;
            if len % 2 == 1 {
                call!(cuMemcpy2DAsync_v2(&abi::two_rows(to + last_two, from + last_two, 1), raw(stream)))?;
            }
        });
        Ok(())
    }

    unsafe fn fill(&self, to: Address, byte: u8, len: usize, stream: Stream) -> Result<()> {
        in_context!(relaxed self, call!(cuMemsetD8Async(to, byte, len, raw(stream))))
    }

    unsafe fn wait_for_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()> {
        const AT_LEAST: c_uint = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as c_uint;
        let wait = self.installation.functions.wait_value;
        check("cuStreamWaitValue32", in_context!(self, wait(raw(stream), counter, value, AT_LEAST)))
    }

    unsafe fn write_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()> {
        // Without flags, a fence of system scope goes ahead of the write.
        let write = self.installation.functions.write_value;
        check("cuStreamWriteValue32", in_context!(self, write(raw(stream), counter, value, 0)))
    }

    unsafe fn write_word(&self, stream: Stream, word: Address, value: u64) -> Result<()> {
        let write = self.installation.functions.write_word;
        check("cuStreamWriteValue64", in_context!(relaxed self, write(raw(stream), word, value, 0)))
    }
}

impl GraphApi for CudaDevice {
    unsafe fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(in_context!(self, capture::current(&self.installation.functions, raw(stream)))?.map(|(id, _)| id))
    }

    unsafe fn keep_with_capture(&self, stream: Stream, value: Box<dyn Send>) -> Result<()> {
        in_context!(relaxed self, match capture::current(&self.installation.functions, raw(stream))? {
            Some((_, graph)) => capture::keep(graph, value),
            None => Err(DriverError("the stream is not being captured".into())),
        })
    }

    unsafe fn wait_in_replays(&self, stream: Stream, event: Event) -> Result<()> {
        let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        in_context!(self, call!(cuStreamWaitEvent(raw(stream), event.0 as CUevent, external)))
    }

    unsafe fn record_in_replays(&self, event: Event, stream: Stream, earlier: Option<Marker>) -> Result<Marker> {
        in_context!(relaxed self, capture::mark(&self.installation.functions, event, raw(stream), earlier))
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        in_context!(self, call!(cuStreamBeginCapture_v2(raw(stream), mode)))
    }

    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let mut graph = ptr::null_mut();
        in_context!(self, call!(cuStreamEndCapture(raw(stream), &mut graph)))?;
        in_context!(relaxed self, {
            let executable = fetch!(cuGraphInstantiateWithFlags(graph, 0));
            status!(cuGraphDestroy(graph));
            executable.map(|executable| Graph(executable as usize))
        })
    }

    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()> {
        in_context!(relaxed self, call!(cuGraphLaunch(graph.0 as CUgraphExec, raw(stream))))
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        in_context!(relaxed self, call!(cuGraphExecDestroy(graph.0 as CUgraphExec)))
    }
}
