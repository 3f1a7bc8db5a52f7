//! Allocations, registered buffers, windows, and the suspension of a communicator's own memory.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Weak};

use oxccl_core::Communicator;
use oxccl_core::raw::{self, Memory, WindowAddresses, WindowId};
use parking_lot::Mutex;

use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::pointer::Out;
use crate::task::Task;
use crate::{group, refused};

const SUSPEND_MEMORY: c_int = 1;
const WINDOW_FLAGS: c_int = 0xf;
const WINDOW_FOR_CFT: c_int = 0x8;

static ALLOCATIONS: Mutex<BTreeMap<usize, Memory>> = Mutex::new(BTreeMap::new());

/// Every window's communicator, for the calls that name none.
static OWNERS: Mutex<BTreeMap<Handle, Weak<Comm>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
pub struct Window {
    address: usize,
    pub id: WindowId,
}

impl Window {
    pub fn locate(handle: Handle) -> Result<(Communicator, WindowAddresses)> {
        let comm = OWNERS.lock().get(&handle).and_then(Weak::upgrade).filter(|comm| !comm.has_ended());
        let comm = comm.ok_or_else(|| Error::argument(format!("window ({handle}) is not a registered window")))?;
        let core = comm.idle_core()?;
        Ok((core.clone(), raw::window_addresses(core, comm.windows.get(handle)?.id)?))
    }

    /// With all ranks. On a GPU, the handle is an address at which kernels read of the window.
    fn open(comm: &Arc<Comm>, core: &Communicator, address: usize, bytes: usize) -> Result<Handle> {
        // SAFETY: NCCL's interface has the program keep the memory until it deregisters it.
        let id = unsafe { raw::open_window(core, address as *mut u8, bytes, raw::gpu_of(core).is_some()) }?;
        let window = Self { address, id };
        let handle = match raw::window_addresses(core, window.id)?.handle {
            0 => comm.windows.insert(window),
            address => comm.windows.insert_at(Handle(address as usize), window),
        };
        let mut owners = OWNERS.lock();
        owners.retain(|_, comm| comm.strong_count() > 0);
        owners.insert(handle, Arc::downgrade(comm));
        Ok(handle)
    }
}

/// Makes a task of the method that `change` picks.
fn with_all_ranks(
    comm: Handle,
    change: impl FnOnce() -> Result<fn(&Communicator) -> oxccl_core::Result<()>>,
) -> Result<()> {
    group::perform(|tasks| {
        let comm = Comm::find(comm)?;
        let (core, change) = (comm.idle_core()?.clone(), change()?);
        tasks.push(Task::new(&comm, move || Ok(change(&core)?)));
        Ok(())
    })
}

fn register_window(comm: Handle, address: usize, bytes: usize, out: Out<Handle>, flags: c_int) -> Result<()> {
    group::perform(|tasks| {
        out.set("win", Handle::NULL)?;
        let comm = Comm::find(comm)?;
        let core = comm.idle_core()?.clone();
        if flags & !WINDOW_FLAGS != 0 {
            return Err(Error::range("winFlags", flags, "made of NCCL_WIN_ flags"));
        }
        if flags & WINDOW_FOR_CFT != 0 {
            return Err(Error::usage(refused::NO_CFT));
        }
        if bytes == 0 {
            return Ok(());
        }
        if address == 0 {
            return Err(Error::null("buff"));
        }
        tasks.push(Task::new(&comm.clone(), move || out.set("win", Window::open(&comm, &core, address, bytes)?)));
        Ok(())
    })
}

export! {
    fn ncclMemAlloc(pointer: Out<usize>, bytes: usize) {
        pointer.set("ptr", 0)?;
        if bytes == 0 {
            return Ok(());
        }
        let memory = Memory::on_current_device(bytes)?;
        let address = memory.address() as usize;
        ALLOCATIONS.lock().insert(address, memory);
        pointer.set("ptr", address)
    }

    fn ncclMemFree(address: usize) {
        // It is freed outside the lock, since the driver may take its time.
        let memory = ALLOCATIONS.lock().remove(&address);
        if memory.is_none() && address != 0 {
            return Err(Error::argument(format!("ptr ({address:#x}) is not a live allocation from ncclMemAlloc")));
        }
        Ok(())
    }

    fn ncclCommRegister(comm: Handle, address: usize, bytes: usize, handle: Out<Handle>) {
        handle.set("handle", Handle::NULL)?;
        let comm = Comm::find(comm)?;
        if address == 0 && bytes > 0 {
            return Err(Error::null("buff"));
        }
        let id = match bytes {
            0 => None,
            _ if comm.is_revoked() => None,
            // SAFETY: the program vouches that the memory is its own.
            _ => unsafe { raw::register_buffer(comm.idle_core()?, address as *mut u8, bytes) }?.ok(),
        };
        handle.set("handle", comm.buffers.insert(id))
    }

    fn ncclCommDeregister(comm: Handle, handle: Handle) {
        let comm = Comm::find(comm)?;
        if handle == Handle::NULL {
            return Ok(());
        }
        // Work in the background holds the communicator until its peers come.
        let mapped = comm.buffers.get(handle)?.map(|id| comm.idle_core().map(|core| (core, id))).transpose()?;
        comm.buffers.remove(handle)?;
        mapped.map_or(Ok(()), |(core, id)| Ok(raw::deregister_buffer(core, id)?))
    }

    fn ncclCommWindowRegister(comm: Handle, address: usize, bytes: usize, window: Out<Handle>, flags: c_int) {
        register_window(comm, address, bytes, window, flags)
    }

    fn ncclCommWindowDeregister(comm: Handle, handle: Handle) {
        group::perform(|tasks| {
            let comm = Comm::find(comm)?;
            if handle != Handle::NULL {
                let (core, window) = (comm.idle_core()?.clone(), comm.windows.get(handle)?);
                tasks.push(Task::blocking(&comm.clone(), move || {
                    comm.windows.remove(handle)?;
                    OWNERS.lock().remove(&handle);
                    Ok(raw::close_window(&core, window.id)?)
                }));
            }
            Ok(())
        })
    }

    fn ncclCommSuspend(comm: Handle, flags: c_int) {
        with_all_ranks(comm, || match flags {
            SUSPEND_MEMORY => Ok(Communicator::suspend),
            _ => Err(Error::range("flags", flags, "NCCL_SUSPEND_MEM")),
        })
    }

    fn ncclCommResume(comm: Handle) {
        with_all_ranks(comm, || Ok(Communicator::resume))
    }

    fn ncclWinGetUserPtr(comm: Handle, window: Handle, pointer: Out<usize>) {
        pointer.set("outUserPtr", Comm::find(comm)?.windows.get(window)?.address)
    }
}
