//! libibverbs, loaded at run time, and the ownership of what it makes.

use std::error::Error as _;
use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::path::Path;
use std::ptr::NonNull;

use libloading::os::unix;
use oxccl_os::while_trying;
use rustix::process::{Pid, Resource, getpid, getrlimit};

use super::abi::{self, Channel, Context, Cq, Device, DeviceAttr, GidEntry, Mr, Pd, PortAttr, Qp, QpAttr, QpInit};

/// How to lift the limit on locked memory.
pub const RAISE_LIMIT: &str = "raise it with `ulimit -l unlimited` (Docker: `--ulimit memlock=-1`; systemd and \
                               slurmd: `LimitMEMLOCK=infinity`)";

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's functions. It is never unloaded.
        #[derive(Clone, Copy)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn find(library: &unix::Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the types in `verbs.h`.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name))?,)* } })
            }
        }
    };
}

functions! {
    ibv_is_fork_initialized() -> c_int;
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut Device;
    ibv_free_device_list(*mut *mut Device);
    ibv_open_device(*mut Device) -> *mut Context;
    ibv_close_device(*mut Context) -> c_int;
    ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
    ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    _ibv_query_gid_ex(*mut Context, u32, u32, *mut GidEntry, u32, usize) -> c_int;
    ibv_alloc_pd(*mut Context) -> *mut Pd;
    ibv_dealloc_pd(*mut Pd) -> c_int;
    ibv_reg_mr_iova2(*mut Pd, *mut c_void, usize, u64, u32) -> *mut Mr;
    ibv_reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Mr;
    ibv_dereg_mr(*mut Mr) -> c_int;
    ibv_create_comp_channel(*mut Context) -> *mut Channel;
    ibv_destroy_comp_channel(*mut Channel) -> c_int;
    ibv_create_cq(*mut Context, c_int, *mut c_void, *mut Channel, c_int) -> *mut Cq;
    ibv_destroy_cq(*mut Cq) -> c_int;
    ibv_get_cq_event(*mut Channel, *mut *mut Cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut Cq, u32);
    ibv_create_qp(*mut Pd, *mut QpInit) -> *mut Qp;
    ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_destroy_qp(*mut Qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

/// What may be pinned without harm to a process that forks.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Pinning {
    /// Only the connections' own pages: another library has pinned memory, and it is too late for libibverbs to guard any.
    Own,
    /// The library's regions too. A child loses every page that is pinned, which the program's own data must not suffer.
    Regions,
    /// The kernel gives a child copies of pinned pages.
    Anything,
}

impl Library {
    pub fn load(path: &Path) -> io::Result<Self> {
        let refuse = |error: libloading::Error| {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            io::Error::other(format!("libibverbs from rdma-core 35 or later is needed: {cause}"))
        };
        // SAFETY: libibverbs' initialisers only register its providers.
        let library = unsafe { unix::Library::new(path.as_os_str()) }.map_err(refuse)?;
        Self::find(&std::mem::ManuallyDrop::new(library)).map_err(refuse)
    }

    /// Prepares for forks. It must come before the first registration.
    pub fn guard_forks(&self) -> Pinning {
        // SAFETY: neither call has conditions.
        unsafe {
            match (self.ibv_is_fork_initialized)() {
                abi::FORK_UNNEEDED => Pinning::Anything,
                _ if (self.ibv_fork_init)() == 0 => Pinning::Regions,
                _ => Pinning::Own,
            }
        }
    }
}

/// An object of the library. Its owner keeps what it was made from for longer.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    maker: Pid,
}

// SAFETY: libibverbs is safe to call from any threads.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T: Copy> Owned<T> {
    /// Takes the result of the call just made.
    ///
    /// # Safety
    /// `object` is null, or new and to be ended by `destroy`.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: &str,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(|| explain(io::Error::last_os_error(), action))?;
        Ok(Self { object, destroy, maker: getpid() })
    }

    pub fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// The fields that are mirrored, none of which change.
    pub fn fields(&self) -> &T {
        // SAFETY: the object lives as long as `self`.
        unsafe { self.object.as_ref() }
    }
}

impl<T> Owned<T> {
    /// Whether this is a forked child's copy. The kernel's object is still the parent's, so it must be left alone.
    pub fn is_inherited(&self) -> bool {
        getpid() != self.maker
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: as `new` was promised.
            unsafe { (self.destroy)(self.object.as_ptr()) };
        }
    }
}

/// The result of a call that returns an error number or, in some providers, its negative.
pub fn check(result: c_int, action: &str) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(explain(io::Error::from_raw_os_error(result.abs()), action)) }
}

/// Regions and queues all count as locked memory, and the error for too much of it names no limit.
fn explain(error: io::Error, action: &str) -> io::Error {
    let may_be_the_limit = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let error = while_trying(action)(error);
    match getrlimit(Resource::Memlock).current.filter(|_| may_be_the_limit) {
        Some(limit) => {
            let message = format!("{error}; the limit on locked memory is {} KiB, so {RAISE_LIMIT}", limit >> 10);
            io::Error::new(error.kind(), message)
        }
        None => error,
    }
}
