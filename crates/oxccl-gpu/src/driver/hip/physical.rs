//! Device memory and its way to other processes: a virtual-memory handle, or a plain allocation and its IPC handle.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::abi::*;
use super::runtime::{Gpu, Version, call, fetch, on_gpu};
use crate::driver::owned::log_if_failed;
use crate::driver::reaper::Kept;
use crate::driver::{Address, DriverError, FabricHandle, Result};

/// The headers of ROCm 6 and of early releases of 7 lack these.
pub(super) const FABRIC_SUPPORTED: hipDeviceAttribute_t = 95;
pub(super) const FABRIC: hipMemAllocationHandleType = 8;
const UNCACHED: c_int = 1 << 30;

/// Some memory, as one device of this process knows it.
pub(super) struct Memory {
    pub gpu: Gpu,
    pub kind: Kind,
    /// Virtual memory's one export. Once that is closed, ROCm 7.14 answers a second with the old number.
    exported: Mutex<Option<OwnedFd>>,
}

pub(super) enum Kind {
    /// It is mapped where we choose.
    Virtual(hipMemGenericAllocationHandle_t),
    /// The same, with a fabric handle. HIP then gives it no descriptor, so that handle serves within the host too.
    Fabric(hipMemGenericAllocationHandle_t),
    /// An allocation of this process's, with a random id.
    Own(Address, [u8; 16]),
    /// Another process's allocation.
    Opened(Address),
    /// An allocation of this process's that was imported, perhaps by another device.
    Sibling(Arc<Memory>),
}

/// What the descriptor of a plain allocation holds, so that it travels like that of virtual memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ticket {
    id: [u8; 16],
    handle: [u8; 64],
    /// How `hipIpcGetMemHandle` ended. Only another process needs the handle, so it is the one to complain.
    status: hipError_t,
}

/// Unlike CUDA's descriptors, an IPC handle cannot be opened by the process that made it.
static OWN: Mutex<BTreeMap<[u8; 16], Weak<Memory>>> = Mutex::new(BTreeMap::new());

pub(super) fn location(gpu: Gpu) -> hipMemLocation {
    hipMemLocation { r#type: hipMemLocationTypeDevice, id: gpu.ordinal }
}

fn system_error(action: &str, error: impl std::fmt::Display) -> DriverError {
    DriverError(format!("cannot {action} GPU memory: {error}"))
}

/// A program that the user starts must not keep the memory alive.
///
/// # Safety
///
/// The descriptor is open, and has no other owner.
unsafe fn adopt(number: c_int) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for it.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    let marked = rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC);
    marked.map(|()| descriptor).map_err(|error| system_error("export", error))
}

fn create(
    gpu: Gpu,
    len: usize,
    kind: c_int,
    handles: hipMemAllocationHandleType,
) -> Result<hipMemGenericAllocationHandle_t> {
    let properties = hipMemAllocationProp {
        r#type: kind,
        requestedHandleType: handles,
        location: location(gpu),
        ..Zeroable::zeroed()
    };
    on_gpu!(relaxed gpu, fetch!(gpu.runtime, hipMemCreate(len, &properties, 0)))
}

/// Its size tells an importer what it holds.
fn file_of<T: Pod>(content: &T) -> Result<OwnedFd> {
    let write = || {
        let mut file = File::from(memfd_create("oxccl-ipc-handle", MemfdFlags::CLOEXEC)?);
        file.write_all(bytemuck::bytes_of(content)).map(|()| file)
    };
    write().map(OwnedFd::from).map_err(|error| system_error("export", error))
}

fn content_of<T: Pod>(file: BorrowedFd<'_>) -> Result<T> {
    let mut content = T::zeroed();
    let read = rustix::io::pread(file, bytemuck::bytes_of_mut(&mut content), 0);
    read.map(|_| content).map_err(|error| system_error("import", error))
}

impl Memory {
    fn new(gpu: Gpu, kind: Kind) -> Arc<Self> {
        Arc::new(Self { gpu, kind, exported: Mutex::default() })
    }

    pub fn create_virtual(gpu: Gpu, len: usize) -> Result<Arc<Self>> {
        let handle = create(gpu, len, hipMemAllocationTypePinned, hipMemHandleTypePosixFileDescriptor)?;
        Ok(Self::new(gpu, Kind::Virtual(handle)))
    }

    pub fn create_on_fabric(gpu: Gpu, len: usize, is_uncached: bool) -> Result<Arc<Self>> {
        let handle = create(gpu, len, if is_uncached { UNCACHED } else { hipMemAllocationTypePinned }, FABRIC)?;
        Ok(Self::new(gpu, Kind::Fabric(handle)))
    }

    /// Whether a GPU's memory can have fabric handles, found by trying.
    pub fn try_fabric(gpu: Gpu, len: usize) -> Result<()> {
        if gpu.runtime.version < Version(7, 0) || !gpu.attribute(FABRIC_SUPPORTED).is_ok_and(|has| has != 0) {
            return Err(DriverError("the GPU or this ROCm has no fabric handles".into()));
        }
        let memory = Self::create_on_fabric(gpu, len, true)?;
        Self::import_from_fabric(gpu, memory.export_to_fabric()?).map(drop)
    }

    pub fn export_to_fabric(&self) -> Result<FabricHandle> {
        let (Kind::Fabric(handle), gpu) = (&self.kind, self.gpu) else {
            return Err(DriverError("the memory has no fabric handle".into()));
        };
        let mut exported = FabricHandle::default();
        let output = (&raw mut exported).cast();
        on_gpu!(relaxed gpu, call!(gpu.runtime, hipMemExportToShareableHandle(output, *handle, FABRIC, 0)))?;
        Ok(exported)
    }

    pub fn import_from_fabric(gpu: Gpu, mut exported: FabricHandle) -> Result<Arc<Self>> {
        let given = (&raw mut exported).cast();
        let handle = on_gpu!(relaxed gpu, fetch!(gpu.runtime, hipMemImportFromShareableHandle(given, FABRIC)))?;
        Ok(Self::new(gpu, Kind::Fabric(handle)))
    }

    /// `flags` are those of `hipExtMallocWithFlags`.
    pub fn allocate(gpu: Gpu, len: usize, flags: c_uint) -> Result<Arc<Self>> {
        let mut id = [0; 16];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| system_error("name", error))?;
        let start: *mut c_void = on_gpu!(relaxed gpu, fetch!(gpu.runtime, hipExtMallocWithFlags(len, flags)))?;
        let memory = Self::new(gpu, Kind::Own(start as Address, id));
        OWN.lock().insert(id, Arc::downgrade(&memory));
        Ok(memory)
    }

    /// Where HIP has put it, unless it is virtual.
    pub fn address(&self) -> Option<Address> {
        match &self.kind {
            Kind::Virtual(_) | Kind::Fabric(_) => None,
            Kind::Own(address, _) | Kind::Opened(address) => Some(*address),
            Kind::Sibling(memory) => memory.address(),
        }
    }

    pub fn export(&self) -> Result<OwnedFd> {
        let Self { gpu, kind, exported } = self;
        match *kind {
            Kind::Virtual(handle) => {
                let (mut exported, mut number, kind) =
                    (exported.lock(), -1 as c_int, hipMemHandleTypePosixFileDescriptor);
                let first = match exported.take() {
                    Some(first) => first,
                    None => on_gpu!(relaxed gpu, {
                        call!(gpu.runtime, hipMemExportToShareableHandle((&raw mut number).cast(), handle, kind, 0))?;
                        adopt(number)
                    })?,
                };
                exported.insert(first).try_clone().map_err(|error| system_error("export", error))
            }
            Kind::Own(address, id) => {
                let (mut handle, get) = (hipIpcMemHandle_t::zeroed(), gpu.runtime.functions.hipIpcGetMemHandle);
                let status = on_gpu!(relaxed gpu, get(&mut handle, address as _));
                if status != hipSuccess {
                    gpu.runtime.forget_error();
                }
                file_of(&Ticket { id, handle: handle.reserved, status })
            }
            Kind::Fabric(_) => file_of(&self.export_to_fabric()?),
            _ => Err(DriverError("a peer's memory cannot be exported again".into())),
        }
    }

    /// For memory that lies at `start`. The descriptor of virtual memory is a dma-buf already.
    pub fn export_dma_buf(&self, start: Address, len: usize) -> Result<OwnedFd> {
        if let Kind::Virtual(_) = self.kind {
            return self.export();
        }
        let export = self.gpu.runtime.export_dma_buf.ok_or_else(|| DriverError("this ROCm lacks dma-buf".into()))?;
        let (mut number, mut offset) = (-1, 0);
        let descriptor = on_gpu!(relaxed self.gpu, match export(start as _, len, &mut number, &mut offset) {
            0 => adopt(number),
            status => Err(DriverError(format!("hsa_amd_portable_export_dmabuf returned {status:#x}"))),
        })?;
        if offset == 0 { Ok(descriptor) } else { Err(DriverError("the memory does not start its dma-buf".into())) }
    }

    pub fn import(gpu: Gpu, descriptor: BorrowedFd<'_>) -> Result<Arc<Self>> {
        let size = rustix::fs::fstat(descriptor).map_err(|error| system_error("import", error))?.st_size;
        let kind = if size == size_of::<FabricHandle>() as _ {
            return Self::import_from_fabric(gpu, content_of(descriptor)?);
        } else if size == size_of::<Ticket>() as _ {
            redeem(gpu, content_of(descriptor)?)?
        } else {
            let (mut number, kind) = (descriptor.as_raw_fd(), hipMemHandleTypePosixFileDescriptor);
            // CUDA takes the descriptor in place of a pointer. HIP has since 7.1, and took it behind one before.
            let by_value = gpu.runtime.version >= Version(7, 1);
            let handle = if by_value { number as usize as *mut c_void } else { (&raw mut number).cast() };
            Kind::Virtual(on_gpu!(relaxed gpu, fetch!(gpu.runtime, hipMemImportFromShareableHandle(handle, kind)))?)
        };
        Ok(Self::new(gpu, kind))
    }
}

fn redeem(gpu: Gpu, ticket: Ticket) -> Result<Kind> {
    let runtime = gpu.runtime;
    let sibling = OWN.lock().get(&ticket.id).and_then(Weak::upgrade);
    let Some(sibling) = sibling else {
        let handle = hipIpcMemHandle_t { reserved: ticket.handle };
        let opened = on_gpu!(relaxed gpu, runtime
            .check("the peer's hipIpcGetMemHandle", ticket.status)
            .and_then(|()| fetch!(runtime, hipIpcOpenMemHandle(handle, hipIpcMemLazyEnablePeerAccess))));
        let advice = "with an upstream kernel's amdgpu driver, set HSA_ENABLE_IPC_MODE_LEGACY=0";
        return opened
            .map(|start: *mut c_void| Kind::Opened(start as Address))
            .map_err(|error| DriverError(format!("{error}; {advice}")));
    };
    if sibling.gpu.ordinal != gpu.ordinal {
        match on_gpu!(relaxed gpu, (runtime.functions.hipDeviceEnablePeerAccess)(sibling.gpu.ordinal, 0)) {
            status if status == hipErrorPeerAccessAlreadyEnabled => runtime.forget_error(),
            status => runtime.check("hipDeviceEnablePeerAccess", status)?,
        }
    }
    Ok(Kind::Sibling(sibling))
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (gpu, functions) = (self.gpu, &self.gpu.runtime.functions);
        let release = || match self.kind {
            Kind::Virtual(handle) | Kind::Fabric(handle) => {
                on_gpu!(relaxed gpu, call!(gpu.runtime, hipMemRelease(handle)))
            }
            Kind::Own(address, id) => {
                OWN.lock().remove(&id);
                Release::later(gpu, functions.hipFree, address)
            }
            Kind::Opened(address) => Release::later(gpu, functions.hipIpcCloseMemHandle, address),
            Kind::Sibling(_) => Ok(()),
        };
        log_if_failed(release());
    }
}

type Free = unsafe extern "C" fn(*mut c_void) -> hipError_t;

/// Frees a plain allocation when it is dropped. That waits for every stream of the device, in which a kernel may be
/// waiting for the thread that frees; so the reaper does it.
struct Release(Gpu, Free, Address);

impl Release {
    fn later(gpu: Gpu, free: Free, address: Address) -> Result<()> {
        Kept::new(Box::new(Self(gpu, free, address))).map(Kept::let_go)
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        let Self(gpu, free, address) = &*self;
        let release = || on_gpu!(relaxed gpu, gpu.runtime.check("freeing GPU memory", free(*address as _)));
        log_if_failed(release());
    }
}
