//! One simulated device.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use oxccl_topo::{GpuId, PathKind};
use parking_lot::{Mutex, MutexGuard};
use rustix::mm::MapFlags;

use super::addresses::Mapping;
use super::compile::Compiler;
use super::connection::{Connection, Entrance};
use super::kernel::{self, Grid, KernelContext, MAX_THREADS};
use super::op::{Op, Task};
use super::physical::Allocation;
use super::streams::Streams;
use super::{BLOCKS_PER_MULTIPROCESSOR, GRANULARITY, Machine, multicast};
use crate::driver::api::*;
use crate::driver::cache::Key;
use crate::driver::cuda::ENGINE_UPLOAD_BYTES;
use crate::driver::library::Library;
use crate::driver::once_map::OnceMap;

pub(super) struct HostDevice {
    machine: Arc<Machine>,
    info: DeviceInfo,
    libraries: OnceMap<Key, Library>,
    kernels: OnceMap<(Key, String), Kernel>,
    connection: Option<Mutex<Connection>>,
}

fn uuid(ordinal: usize) -> [u8; 16] {
    let mut uuid = *b"oxccl host gpu #";
    uuid[15] = ordinal as u8;
    uuid
}

fn check_granular(len: usize) -> Result<()> {
    if len == 0 || !len.is_multiple_of(GRANULARITY) {
        return Err(DriverError(format!("{len} bytes are not a positive multiple of the granularity, {GRANULARITY}")));
    }
    Ok(())
}

impl HostDevice {
    pub fn new(machine: Arc<Machine>, ordinal: usize) -> Self {
        let info = DeviceInfo {
            ordinal,
            uuid: uuid(ordinal),
            // No real device is in this PCI domain.
            bus_id: format!("ffff:{ordinal:02x}:00.0"),
            name: "host test device".into(),
            architecture: "host".into(),
            multiprocessors: machine.options.multiprocessors,
            block_threads: machine.options.block_threads,
            memory_bandwidth: 10e9,
            cache_bytes: crate::driver::USUAL_CACHE_BYTES,
            granularity: GRANULARITY,
            shares_memory: machine.options.shares_memory,
            runs_processes_together: true,
        };
        let connection = machine.options.has_one_connection.then(Mutex::default);
        Self { machine, info, libraries: OnceMap::default(), kernels: OnceMap::default(), connection }
    }

    fn streams(&self) -> MutexGuard<'_, Streams> {
        self.machine.streams.lock()
    }

    fn check_counter(&self, counter: Address) -> Result<()> {
        if counter.is_multiple_of(4) && self.can_access(counter) {
            return Ok(());
        }
        Err(DriverError(format!("the counter at {counter:#x} is misaligned or out of the device's reach")))
    }

    fn enqueue(&self, entrance: Entrance, stream: Stream, op: Op) -> Result<()> {
        let (mut streams, device) = (self.streams(), self.info.ordinal);
        if let Some(connection) = &self.connection
            && streams.capture_id(device, stream)?.is_none()
            && let Some(mark) = connection.lock().admit(entrance, streams.end(device, stream)?)
        {
            streams.enqueue(device, stream, Op::Await(mark))?;
        }
        streams.enqueue(device, stream, op)
    }

    /// As in CUDA, pageable memory is done with when the call returns: a source is read at once, and a destination is
    /// waited for.
    ///
    /// # Safety
    /// As for [`CopyApi::copy`].
    unsafe fn copy_by(&self, entrance: Entrance, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        let is_live = self.streams().capture_id(self.info.ordinal, stream)?.is_none();
        if len == 0 {
            return Ok(());
        }
        let copy = Op::Task(Task::Copy { to, from, len });
        // SAFETY: the caller vouches for the source and the stream.
        unsafe {
            match (self.check_copy_side(to, len)?, self.check_copy_side(from, len)?) {
                (true, _) if is_live => self.enqueue(entrance, stream, copy).and_then(|()| self.synchronize(stream)),
                (_, true) if is_live => {
                    let bytes = std::slice::from_raw_parts(from as *const u8, len).into();
                    self.enqueue(entrance, stream, Op::Task(Task::Write { to, bytes }))
                }
                _ => self.enqueue(entrance, stream, copy),
            }
        }
    }

    fn check_shares_memory(&self) -> Result<()> {
        self.info.shares_memory.then_some(()).ok_or_else(|| DriverError("the device has no virtual memory".into()))
    }

    fn create_allocation(&self, len: usize, is_plain: bool) -> Result<Physical> {
        self.streams().check_not_capturing("allocating memory")?;
        check_granular(len)?;
        Allocation::create(len, self.info.ordinal)
            .and_then(|allocation| self.machine.handles.lock().adopt(Allocation { is_plain, ..allocation }))
            .map_err(|error| DriverError(format!("cannot allocate {len} bytes: {error}")))
    }

    /// Maps all of some memory at new addresses, and gives up its handle.
    fn place(&self, physical: Physical) -> Result<Address> {
        let len = self.machine.handles.lock().get(physical)?.len;
        let start = self.machine.addresses.write().reserve(len)?;
        // SAFETY: the handle is live, and the addresses are new.
        unsafe { self.map(start, len, physical).and(self.release(physical)) }.map(|()| start)
    }

    /// Where this device's own memory at an address is mapped.
    fn own_memory(&self, address: Address) -> Option<(Address, Arc<Allocation>)> {
        let addresses = self.machine.addresses.read();
        let (start, Mapping { allocation, .. }) = addresses.mapping(address)?;
        (self.info.shares_memory && allocation.owner == self.info.ordinal).then(|| (start, allocation.clone()))
    }

    fn reaches(&self, ordinal: usize) -> bool {
        let (options, own) = (&self.machine.options, self.info.ordinal);
        let is_near = |machine: &Arc<oxccl_topo::Machine>| {
            let [from, to] = [own, ordinal].map(|device| GpuId(device % machine.gpus().len()));
            machine.path(from, to).kind < PathKind::Phb
        };
        ordinal == own || options.peer_access && options.topology.as_ref().is_none_or(is_near)
    }

    /// Whether one side of a copy is pageable memory. If not, all of it must be there.
    fn check_copy_side(&self, start: Address, len: usize) -> Result<bool> {
        let addresses = self.machine.addresses.read();
        if start != 0 && addresses.is_pageable(start) {
            return Ok(true);
        }
        addresses.check_backed("copy", start, len).map(|()| false)
    }
}

impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn can_reach(&self, peer: &[u8; 16]) -> Result<Option<bool>> {
        let peer = (0..self.machine.options.devices).find(|&ordinal| uuid(ordinal) == *peer);
        Ok(peer.filter(|_| !self.machine.options.hides_peers).map(|peer| self.reaches(peer)))
    }

    fn multicast(&self) -> Result<Option<&dyn Multicast>> {
        Ok(self.machine.options.has_multicast.then_some(self))
    }
}

fn multicast_error(error: std::io::Error) -> DriverError {
    DriverError(format!("multicast: {error}"))
}

impl Multicast for HostDevice {
    fn create(&self, devices: usize, len: usize, _to_fabric: bool) -> Result<Physical> {
        check_granular(len)?;
        multicast::create(devices, len).and_then(|it| self.machine.handles.lock().adopt(it)).map_err(multicast_error)
    }

    unsafe fn add_device(&self, object: Physical) -> Result<()> {
        multicast::add_device(&*self.machine.handles.lock().get(object)?, self.info.ordinal).map_err(multicast_error)
    }

    unsafe fn bind(&self, object: Physical, memory: Physical, _len: usize) -> Result<()> {
        let handles = self.machine.handles.lock();
        multicast::bind(&*handles.get(object)?, &*handles.get(memory)?).map_err(multicast_error)
    }

    unsafe fn unbind(&self, object: Physical, _len: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.add_device(object) }
    }
}

impl KernelApi for HostDevice {
    fn load(&self, program: &Program<'_>, names: &[&str]) -> Result<Vec<Kernel>> {
        let options = &self.machine.options;
        let compiler = Compiler { wave: options.wave, cache_dir: options.cache_dir.as_deref() };
        let key = compiler.key(program);
        let library = self.libraries.get_or_make(key.clone(), || {
            self.streams().check_not_capturing("loading a program")?;
            let library = compiler.library(program, key.clone())?;
            self.machine.scheduler.wait_for_kernels(self.info.ordinal);
            Ok(library)
        })?;
        let load = |name: &str| kernel::load(library, name, self.info.ordinal);
        names.iter().map(|&name| self.kernels.get_or_make((key.clone(), name.into()), || load(name))).collect()
    }

    fn resident_blocks(&self, _kernel: Kernel, threads: usize) -> Result<usize> {
        Ok(if threads <= MAX_THREADS { BLOCKS_PER_MULTIPROCESSOR } else { 0 })
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let (addresses, traffic) = (self.machine.addresses.clone(), self.machine.options.traffic.clone());
        // SAFETY: the caller vouches for the kernel and its argument.
        let grid = unsafe {
            Grid::new(
                launch,
                self.info.ordinal,
                KernelContext { addresses, traffic, link_faults: self.machine.options.link_faults.clone() },
            )
        }?;
        self.enqueue(Entrance::Connection, launch.stream, Op::Kernel(Arc::new(grid)))
    }

    fn await_kernels(&self) -> Result<()> {
        self.machine.scheduler.wait_for_kernels(self.info.ordinal);
        Ok(())
    }
}

impl PhysicalApi for HostDevice {
    fn create_physical(&self, len: usize) -> Result<Physical> {
        self.check_shares_memory().and_then(|()| self.create_allocation(len, false))
    }

    fn allocate(&self, len: usize) -> Result<Address> {
        self.place(self.create_allocation(len, true)?)
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        self.machine.scheduler.wait_for_kernels(self.info.ordinal);
        let len = self.machine.addresses.read().mapping(address).map_or(0, |(_, mapping)| mapping.allocation.len);
        // SAFETY: the caller no longer uses the range.
        unsafe { self.unmap(address, len).and_then(|()| self.unreserve(address, len)) }
    }

    unsafe fn export(&self, physical: Physical) -> Result<OwnedFd> {
        let file = self.machine.handles.lock().get(physical)?.file.try_clone();
        file.map(OwnedFd::from).map_err(|error| DriverError(format!("cannot export memory: {error}")))
    }

    unsafe fn export_dma_buf(&self, start: Address, _: usize) -> Result<OwnedFd> {
        let backing = self.find_physical(start)?.ok_or_else(|| DriverError("nothing is mapped there".into()))?;
        // SAFETY: the handle was just made, and is given up here.
        unsafe { self.export(backing.physical).and_then(|file| self.release(backing.physical).map(|()| file)) }
    }

    fn import(&self, descriptor: BorrowedFd<'_>) -> Result<Physical> {
        Allocation::import(descriptor)
            .and_then(|allocation| self.machine.handles.lock().adopt(allocation))
            .map_err(|error| DriverError(format!("cannot import memory: {error}")))
    }

    unsafe fn export_to_fabric(&self, physical: Physical) -> Result<FabricHandle> {
        if !self.machine.options.has_fabric {
            return Err(DriverError("the device has no fabric handles".into()));
        }
        let name = self.machine.handles.lock().get(physical)?.name();
        name.map_err(|error| DriverError(format!("cannot export memory: {error}")))
    }

    fn import_from_fabric(&self, exported: &FabricHandle) -> Result<Physical> {
        let file =
            Allocation::open(exported).map_err(|error| DriverError(format!("the exporter has let go: {error}")))?;
        self.import(file.as_fd())
    }

    unsafe fn release(&self, physical: Physical) -> Result<()> {
        self.machine.handles.lock().release(physical)
    }

    fn find_physical(&self, address: Address) -> Result<Option<Backing>> {
        Ok(self.own_memory(address).filter(|(_, it)| !it.is_plain).map(|(start, allocation)| Backing {
            len: allocation.len,
            physical: self.machine.handles.lock().retain(allocation),
            start,
        }))
    }

    fn extent_at(&self, address: Address) -> Option<Extent> {
        self.own_memory(address).map(|(start, it)| Extent { start, len: it.len, is_plain: it.is_plain })
    }

    fn export_plain(&self, start: Address) -> Result<Vec<u8>> {
        let own = self.own_memory(start).filter(|(at, it)| *at == start && it.is_plain);
        let (_, allocation) = own.ok_or_else(|| DriverError("no plain allocation starts there".into()))?;
        Ok(format!("/proc/{}/fd/{}", std::process::id(), allocation.file.as_raw_fd()).into_bytes())
    }

    fn open_plain(&self, handle: &[u8]) -> Result<Address> {
        let path = String::from_utf8_lossy(handle);
        if path.starts_with(&format!("/proc/{}/", std::process::id())) {
            return Err(DriverError("a process cannot open its own allocation".into()));
        }
        let file = File::options().read(true).write(true).open(&*path);
        self.place(self.import(file.map_err(|error| DriverError(format!("cannot open {path}: {error}")))?.as_fd())?)
    }

    unsafe fn close_plain(&self, start: Address) -> Result<()> {
        let _no_launches = self.streams();
        // SAFETY: the caller's promise is the same.
        unsafe { self.free(start) }
    }
}

impl MappingApi for HostDevice {
    fn reserve(&self, len: usize) -> Result<Address> {
        self.check_shares_memory().and(check_granular(len))?;
        self.machine.addresses.write().reserve(len)
    }

    unsafe fn unreserve(&self, start: Address, len: usize) -> Result<()> {
        // SAFETY: the caller no longer uses the range.
        unsafe { self.machine.addresses.write().unreserve(start, len) }
    }

    unsafe fn map(&self, start: Address, len: usize, physical: Physical) -> Result<()> {
        let allocation = self.machine.handles.lock().get(physical)?;
        let (device, owner) = (self.info.ordinal, allocation.owner);
        let options = &self.machine.options;
        if owner == multicast::OWNER {
            let mut copies = multicast::map_copies(&allocation).map_err(multicast_error)?;
            copies.truncate(if options.drop_peer_writes { 1 } else { usize::MAX });
            self.machine.addresses.write().map_multicast(start, len, copies);
            return Ok(());
        }
        if !self.reaches(owner) {
            return Err(DriverError(format!(
                "device {device} cannot map the memory of device {owner}: no peer access"
            )));
        }
        let loses_writes = owner != device && options.drop_peer_writes && !options.has_multicast;
        let sharing = if loses_writes || options.link_faults.is_dead([device, owner]) {
            MapFlags::PRIVATE
        } else {
            MapFlags::SHARED
        };
        self.machine.addresses.write().map(
            start,
            len,
            Mapping { device, is_open: false, id: physical.0, allocation },
            sharing,
        )
    }

    unsafe fn open_to_peers(&self, start: Address, len: usize) -> Result<()> {
        self.machine.addresses.write().open(start, len)
    }

    unsafe fn unmap(&self, start: Address, len: usize) -> Result<()> {
        // SAFETY: the caller no longer uses the range.
        unsafe { self.machine.addresses.write().unmap(start, len) }
    }

    unsafe fn pin(&self, start: *mut c_void, len: usize) -> Result<Address> {
        self.streams().check_not_capturing("pinning memory")?;
        self.machine.addresses.write().pin(start as Address, len).map(|()| start as Address)
    }

    unsafe fn unpin(&self, start: *mut c_void) -> Result<()> {
        self.machine.scheduler.wait_for_kernels(self.info.ordinal);
        self.machine.addresses.write().unpin(start as Address)
    }

    fn allocation_id(&self, address: Address) -> Option<u64> {
        self.machine.addresses.read().mapping(address).map(|(_, mapping)| mapping.id)
    }

    fn can_access(&self, address: Address) -> bool {
        let addresses = self.machine.addresses.read();
        addresses.mapping(address).map_or_else(
            || addresses.is_pinned(address),
            |(_, at)| at.device == self.info.ordinal || at.is_open && self.reaches(at.device),
        )
    }
}

impl StreamApi for HostDevice {
    fn create_stream(&self) -> Result<Stream> {
        Ok(self.streams().create(self.info.ordinal, self.machine.options.reuses_stream_handles))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.streams().destroy(self.info.ordinal, stream)
    }

    unsafe fn stream_id(&self, stream: Stream) -> Result<u64> {
        self.streams().id(self.info.ordinal, stream)
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        let end = self.streams().end(self.info.ordinal, stream)?;
        Ok(self.machine.scheduler.is_reached(end))
    }

    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        let end = self.streams().end(self.info.ordinal, stream)?;
        self.machine.scheduler.wait(end);
        Ok(())
    }

    fn create_event(&self) -> Result<Event> {
        Ok(self.streams().create_event(self.info.ordinal))
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        self.streams().destroy_event(event)
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        self.streams().record(self.info.ordinal, event, stream)
    }

    unsafe fn has_reached(&self, event: Event) -> Result<bool> {
        let mark = self.streams().mark_of(event)?;
        Ok(mark.is_none_or(|mark| self.machine.scheduler.is_reached(mark)))
    }

    unsafe fn wait_for_event(&self, stream: Stream, event: Event) -> Result<()> {
        self.streams().wait_for_event(self.info.ordinal, stream, event)
    }
}

impl CopyApi for HostDevice {
    unsafe fn copy(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        let is_mapped = |address| self.machine.addresses.read().mapping(address).is_some();
        let takes_engine = !is_mapped(to) || (!is_mapped(from) && len >= ENGINE_UPLOAD_BYTES);
        // SAFETY: the caller's promises are the same.
        unsafe {
            self.copy_by(if takes_engine { Entrance::CopyEngine } else { Entrance::Connection }, to, from, len, stream)
        }
    }

    unsafe fn upload_past_kernels(&self, to: Address, from: Address, len: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe {
            self.copy_by(if len > 1 { Entrance::CopyEngine } else { Entrance::Connection }, to, from, len, stream)
        }
    }

    unsafe fn fill(&self, to: Address, byte: u8, len: usize, stream: Stream) -> Result<()> {
        self.machine.addresses.read().check_backed("fill", to, len)?;
        if len == 0 {
            Ok(())
        } else {
            self.enqueue(Entrance::Connection, stream, Op::Task(Task::Fill { to, byte, len }))
        }
    }

    unsafe fn wait_for_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()> {
        self.check_counter(counter)?;
        self.enqueue(Entrance::Unchanged, stream, Op::Task(Task::WaitForCount { counter, value }))
    }

    unsafe fn write_count(&self, stream: Stream, counter: Address, value: u32) -> Result<()> {
        self.check_counter(counter)?;
        self.enqueue(Entrance::Unchanged, stream, Op::Task(Task::WriteCount { counter, value }))
    }

    unsafe fn write_word(&self, stream: Stream, word: Address, value: u64) -> Result<()> {
        // An odd address fails the check.
        self.check_counter(word | u64::from(!word.is_multiple_of(8)))?;
        self.enqueue(Entrance::Unchanged, stream, Op::Task(Task::WriteWord { word, value }))
    }
}

impl GraphApi for HostDevice {
    unsafe fn capture_id(&self, stream: Stream) -> Result<Option<u64>> {
        self.streams().capture_id(self.info.ordinal, stream)
    }

    unsafe fn keep_with_capture(&self, stream: Stream, value: Box<dyn Send>) -> Result<()> {
        // A refused value may call the driver as it drops, so the lock is let go first.
        let kept = Arc::clone(&self.streams().recording(self.info.ordinal, stream)?.kept);
        kept.add(value);
        Ok(())
    }

    unsafe fn wait_in_replays(&self, stream: Stream, event: Event) -> Result<()> {
        self.streams().recording(self.info.ordinal, stream).map(|recording| recording.awaited.push(event))
    }

    unsafe fn record_in_replays(&self, event: Event, stream: Stream, earlier: Option<Marker>) -> Result<Marker> {
        self.streams().recording(self.info.ordinal, stream)?.marked.extend(earlier.is_none().then_some(event));
        Ok(Marker::default())
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        self.streams().begin_capture(self.info.ordinal, stream)
    }

    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        self.streams().end_capture(self.info.ordinal, stream)
    }

    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()> {
        self.streams().replay(self.info.ordinal, graph, stream)
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        self.streams().destroy_graph(graph)
    }
}
