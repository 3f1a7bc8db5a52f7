//! The KFD's calls for SDMA queues, and a copy engine in software. It ends the process on any malformed packet, and on
//! any call that Linux would refuse.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io;
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use super::super::kfd::*;
use super::stand_in;
use crate::driver::Address;

/// How the engines differ from healthy ones, from their next packet on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum EngineFault {
    Healthy,
    Slow,
    Halted,
    LosesCopies,
}

static FAULT: Mutex<EngineFault> = Mutex::new(EngineFault::Healthy);
static COPIED_BYTES: AtomicU64 = AtomicU64::new(0);

/// For all engines of this process.
pub fn set_fault(fault: EngineFault) {
    *FAULT.lock() = fault;
}

/// What all engines of this process have copied.
pub fn copied_bytes() -> u64 {
    COPIED_BYTES.load(Relaxed)
}

/// An MI300X has 8 queues on each of 2 engines for PCIe and 14 for xGMI.
const QUEUES: [(u32, usize); 2] = [(KFD_IOC_QUEUE_TYPE_SDMA, 16), (KFD_IOC_QUEUE_TYPE_SDMA_XGMI, 112)];
const FIRST_GPU_ID: u32 = 1000;

struct Buffer {
    wanted: kfd_ioctl_alloc_memory_of_gpu_args,
    is_mapped: bool,
}

struct EngineQueue {
    wanted: kfd_ioctl_create_queue_args,
    /// Known once the doorbells are mapped.
    doorbell: Option<Address>,
    /// In bytes since the start: how far the doorbell has said, and how far the engine is.
    rung: u64,
    read: u64,
}

/// By their handles, which are their addresses.
static BUFFERS: Mutex<BTreeMap<Address, Buffer>> = Mutex::new(BTreeMap::new());
/// By their ids, which also number their doorbells.
static RUNNING: Mutex<BTreeMap<u32, EngineQueue>> = Mutex::new(BTreeMap::new());

pub(in super::super) const KFD: Kfd = Kfd {
    gpu_id: |bus_id| {
        let has_it = |&ordinal: &usize| stand_in().host.device(ordinal).unwrap().info().bus_id == bus_id;
        Ok(FIRST_GPU_ID + (0..).find(has_it).unwrap() as u32)
    },
    ioctl,
};

/// The start of the GPU's mapped buffer that `fits`.
fn mapped(gpu_id: u32, fits: impl Fn(&kfd_ioctl_alloc_memory_of_gpu_args) -> bool) -> Option<Address> {
    let buffers = BUFFERS.lock();
    let found = buffers.values().find(|it| it.is_mapped && it.wanted.gpu_id == gpu_id && fits(&it.wanted));
    found.map(|buffer| buffer.wanted.va_addr)
}

unsafe fn ioctl(request: u32, argument: *mut c_void) -> io::Result<()> {
    match request {
        AMDKFD_IOC_ALLOC_MEMORY_OF_GPU => {
            let wanted = &mut *argument.cast::<kfd_ioctl_alloc_memory_of_gpu_args>();
            match wanted.flags & 0xff {
                KFD_IOC_ALLOC_MEM_FLAGS_USERPTR => assert_eq!(wanted.mmap_offset, wanted.va_addr),
                KFD_IOC_ALLOC_MEM_FLAGS_DOORBELL => assert_eq!(wanted.size, DOORBELLS_BYTES as u64),
                kind => panic!("the host cannot reach memory of kind {kind}"),
            }
            assert!(wanted.flags & KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE != 0 && (wanted.va_addr | wanted.size) % 4096 == 0);
            wanted.handle = wanted.va_addr;
            assert!(BUFFERS.lock().insert(wanted.handle, Buffer { wanted: *wanted, is_mapped: false }).is_none());
        }
        AMDKFD_IOC_MAP_MEMORY_TO_GPU | AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU => {
            let (wanted, maps) =
                (*argument.cast::<kfd_ioctl_map_memory_to_gpu_args>(), request == AMDKFD_IOC_MAP_MEMORY_TO_GPU);
            let uses_it = |it: &EngineQueue| {
                [it.wanted.ring_base_address, it.wanted.write_pointer_address].contains(&wanted.handle)
            };
            assert!(!RUNNING.lock().values().any(uses_it), "a queue has the buffer");
            let mut buffers = BUFFERS.lock();
            let buffer = buffers.get_mut(&wanted.handle).unwrap();
            assert_eq!((wanted.n_devices, *(wanted.device_ids_array_ptr as *const u32)), (1, buffer.wanted.gpu_id));
            assert_ne!(std::mem::replace(&mut buffer.is_mapped, maps), maps);
        }
        AMDKFD_IOC_FREE_MEMORY_OF_GPU => {
            let handle = (*argument.cast::<kfd_ioctl_free_memory_of_gpu_args>()).handle;
            assert!(!BUFFERS.lock().remove(&handle).unwrap().is_mapped);
        }
        AMDKFD_IOC_CREATE_QUEUE => return create_queue(&mut *argument.cast()),
        AMDKFD_IOC_DESTROY_QUEUE => {
            let id = (*argument.cast::<kfd_ioctl_destroy_queue_args>()).queue_id;
            // A doorbell keeps nothing for the next queue that gets it.
            let mut running = RUNNING.lock();
            running.remove(&id).unwrap().doorbell.inspect(|&doorbell| word(doorbell).store(0, Relaxed));
        }
        _ => panic!("the KFD has no request {request:#x}"),
    }
    Ok(())
}

fn create_queue(wanted: &mut kfd_ioctl_create_queue_args) -> io::Result<()> {
    let (gpu_id, kind, ring_bytes) = (wanted.gpu_id, wanted.queue_type, u64::from(wanted.ring_size));
    let is_whole =
        |start: Address, bytes| mapped(gpu_id, |it| (it.va_addr, it.size) == (start & !4095, bytes)).is_some();
    assert!(ring_bytes.is_power_of_two() && is_whole(wanted.ring_base_address, ring_bytes));
    assert!(is_whole(wanted.write_pointer_address, 4096) && is_whole(wanted.read_pointer_address, 4096));
    assert!(wanted.queue_percentage <= KFD_MAX_QUEUE_PERCENTAGE && wanted.queue_priority <= KFD_MAX_QUEUE_PRIORITY);
    let mut running = RUNNING.lock();
    let alike = running.values().filter(|it| (it.wanted.gpu_id, it.wanted.queue_type) == (gpu_id, kind)).count();
    if alike == QUEUES.iter().find(|(known, _)| *known == kind).unwrap().1 {
        return Err(io::Error::from_raw_os_error(libc::ENOMEM));
    }
    wanted.queue_id = (0..).find(|id| !running.contains_key(id)).unwrap();
    // The high bits are an offset for mmap.
    wanted.doorbell_offset = 3 << 62 | u64::from(gpu_id) << 46 | u64::from(8 * wanted.queue_id);
    running.insert(wanted.queue_id, EngineQueue { wanted: *wanted, doorbell: None, rung: 0, read: 0 });
    static ENGINES: Once = Once::new();
    ENGINES.call_once(|| {
        drop(std::thread::spawn(|| std::panic::catch_unwind(serve).unwrap_or_else(|_| std::process::abort())))
    });
    Ok(())
}

fn word(address: Address) -> &'static AtomicU64 {
    assert!(address.is_multiple_of(8), "{address:#x} is misaligned");
    // SAFETY: it is aligned. Like a real engine, this one trusts a queue's owner to keep its words mapped.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

/// One thread plays all engines, a packet of each queue at a time.
fn serve() {
    let mut idle_rounds = 0;
    loop {
        let fault = *FAULT.lock();
        let busy_queues = RUNNING.lock().values_mut().filter_map(|queue| queue.step(fault)).count();
        idle_rounds = if busy_queues > 0 { 0 } else { (idle_rounds + 1).min(100) };
        std::thread::sleep(Duration::from_micros(20 * idle_rounds));
    }
}

impl EngineQueue {
    /// Gives nothing if it has no packet to run.
    fn step(&mut self, fault: EngineFault) -> Option<()> {
        let is_doorbells = |it: &kfd_ioctl_alloc_memory_of_gpu_args| it.flags & KFD_IOC_ALLOC_MEM_FLAGS_DOORBELL != 0;
        let find = || Some(mapped(self.wanted.gpu_id, is_doorbells)? + u64::from(8 * self.wanted.queue_id));
        self.doorbell = self.doorbell.or_else(find);
        if let end @ 1.. = word(self.doorbell?).swap(0, Acquire) {
            assert!(end > self.rung, "the doorbell went from {} to {end}", self.rung);
            assert!(word(self.wanted.write_pointer_address).load(Acquire) >= end, "the write pointer is behind");
            assert!(end - self.read < self.wanted.ring_size.into(), "the ring is overrun");
            self.rung = end;
        }
        (self.read < self.rung && fault != EngineFault::Halted).then(|| {
            self.run_packet(fault);
            word(self.wanted.read_pointer_address).store(self.read, Release);
        })
    }

    /// The packet's next words. Junk takes their place, so that a slot that is not written again is noticed.
    fn take<const N: usize>(&mut self) -> [u32; N] {
        let (offset, ring_bytes) = (self.read % u64::from(self.wanted.ring_size), u64::from(self.wanted.ring_size));
        self.read += 4 * N as u64;
        assert!(self.read <= self.rung && offset + 4 * N as u64 <= ring_bytes, "a packet is cut off");
        let first = (self.wanted.ring_base_address + offset) as *mut u32;
        // SAFETY: the words are within the ring.
        std::array::from_fn(|index| unsafe { AtomicU32::from_ptr(first.add(index)) }.swap(u32::MAX, Relaxed))
    }

    fn address(&self, low: u32, high: u32, bytes: usize) -> Address {
        let start = u64::from(high) << 32 | u64::from(low);
        // Within a process, GPUs share plain allocations without a mapping of their own.
        let mut devices = (0..stand_in().options.host.devices).map(|ordinal| stand_in().host.device(ordinal).unwrap());
        let is_mapped = devices.any(|device| device.can_access(start) && device.can_access(start + bytes as u64 - 1));
        assert!(is_mapped, "a packet names {bytes} bytes at {start:#x}, which no GPU has mapped");
        start
    }

    fn run_packet(&mut self, fault: EngineFault) {
        let [header] = self.take();
        if fault == EngineFault::Slow && header != 0 {
            std::thread::sleep(Duration::from_micros(300));
        }
        // The operation is in the lowest byte, and the kind of an atomic in the highest 7 bits.
        match (header & 0xff, header >> 8 & 0x1ffff, header >> 25) {
            (0, 0, 0) => {}
            (1, 0, 0) => {
                let [count, swaps, from_low, from_high, to_low, to_high] = self.take();
                let bytes = count as usize + 1;
                assert!(bytes <= 128 << 20 && swaps == 0, "a copy has {bytes} bytes and parameters {swaps:#x}");
                let (from, to) = (self.address(from_low, from_high, bytes), self.address(to_low, to_high, bytes));
                if fault != EngineFault::LosesCopies {
                    // SAFETY: both ranges are mapped.
                    unsafe { (to as *mut u8).copy_from(from as *const u8, bytes) };
                    COPIED_BYTES.fetch_add(bytes as u64, Relaxed);
                }
            }
            (5, 0, 0) => {
                let [low, high, value] = self.take();
                assert!(low % 4 == 0, "a fence is misaligned");
                // SAFETY: the word is mapped and aligned.
                unsafe { AtomicU32::from_ptr(self.address(low, high, 4) as *mut u32) }.store(value, Release);
            }
            (10, 0, 47) => {
                let [low, high, addend_low, addend_high, unused @ ..] = self.take::<7>();
                assert_eq!(unused, [0; 3], "an add has a comparand or a loop");
                word(self.address(low, high, 8))
                    .fetch_add(u64::from(addend_high) << 32 | u64::from(addend_low), Release);
            }
            _ => panic!("a packet starts with {header:#x}"),
        }
    }
}
