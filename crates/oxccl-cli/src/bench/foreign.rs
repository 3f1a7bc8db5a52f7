//! Another library, driven through NCCL's C interface.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow, bail};
use oxccl::{Collectives, Communicator};
use oxccl_core::raw::{DataType, Op, Stream};

use super::args::Registration;
use super::case::{Case, Kind, Piece};
use super::library::Library;

type Handle = *mut c_void;
type Bytes = *mut u8;

const WINDOW_IS_SYMMETRIC: c_int = 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// Older libraries lack some of the functions, so a missing one is an error only when it is called.
macro_rules! interface {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// A loaded library. It is never unloaded, since its threads may outlive its communicators.
        #[allow(non_snake_case)]
        pub struct Interface {
            name: String,
            $($name: Option<unsafe extern "C" fn($($argument),*) -> $result>,)*
        }

        impl Interface {
            fn find(name: String, library: &'static libloading::Library) -> Self {
                // SAFETY: the types are those of nccl.h.
                unsafe { Self { name, $($name: library.get(stringify!($name)).ok().map(|symbol| *symbol),)* } }
            }
        }
    };
}

interface! {
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> c_int;
    ncclCommDestroy(Handle) -> c_int;
    ncclMemAlloc(*mut Bytes, usize) -> c_int;
    ncclMemFree(Bytes) -> c_int;
    ncclCommRegister(Handle, Bytes, usize, *mut Handle) -> c_int;
    ncclCommDeregister(Handle, Handle) -> c_int;
    ncclCommWindowRegister(Handle, Bytes, usize, *mut Handle, c_int) -> c_int;
    ncclCommWindowDeregister(Handle, Handle) -> c_int;
    ncclAllReduce(Bytes, Bytes, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclReduce(Bytes, Bytes, usize, c_int, c_int, c_int, Handle, Handle) -> c_int;
    ncclBroadcast(Bytes, Bytes, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclAllGather(Bytes, Bytes, usize, c_int, Handle, Handle) -> c_int;
    ncclReduceScatter(Bytes, Bytes, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclAlltoAll(Bytes, Bytes, usize, c_int, Handle, Handle) -> c_int;
    ncclGather(Bytes, Bytes, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclScatter(Bytes, Bytes, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclSend(Bytes, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclRecv(Bytes, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
}

macro_rules! call {
    ($interface:expr, $name:ident($($argument:expr),*)) => {
        match $interface.$name.map(|function| function($($argument),*)) {
            Some(0) => Ok(()),
            status => Err($interface.failure(stringify!($name), status)),
        }
    };
}

impl Interface {
    pub fn load(path: &Path) -> Result<Self> {
        // The loader looks for a bare name everywhere but here.
        let file = if path.is_file() { &std::path::absolute(path)? } else { path };
        // SAFETY: the user asked for this library to be run.
        let library = unsafe { libloading::Library::new(file) };
        let library = library.with_context(|| format!("cannot load {}", path.display()))?;
        let name = path.file_name().unwrap_or_default().display().to_string();
        let interface = Self::find(name, Box::leak(Box::new(library)));
        if interface.ncclCommInitRank.is_none() {
            bail!("{} does not have NCCL's C interface: it lacks ncclCommInitRank", path.display());
        }
        Ok(interface)
    }

    #[cold]
    fn failure(&self, function: &str, status: Option<c_int>) -> anyhow::Error {
        let Some(status) = status else { return anyhow!("{} lacks {function}", self.name) };
        // SAFETY: both give null or a string that the library keeps, and the second ignores its argument.
        let texts: Vec<_> = unsafe {
            let texts =
                [self.ncclGetErrorString.map(|get| get(status)), self.ncclGetLastError.map(|get| get(null_mut()))];
            texts.into_iter().flatten().filter(|text| !text.is_null()).map(|text| CStr::from_ptr(text)).collect()
        };
        let texts =
            texts.into_iter().filter(|text| !text.is_empty()).map(|text| format!(": {}", text.to_string_lossy()));
        anyhow!("{function} in {} returned {status}{}", self.name, texts.collect::<String>())
    }
}

/// It frees nothing when dropped: after an error, that could wait for ranks that are gone.
pub struct Foreign<'a> {
    interface: &'a Interface,
    comm: Handle,
    stream: Handle,
    buffers: [Bytes; 2],
    registration: Registration,
    registered: [Handle; 2],
}

impl<'a> Foreign<'a> {
    /// With all ranks of `control`. The buffers must outlive the result.
    pub fn join(
        interface: &'a Interface,
        control: &Communicator,
        stream: Option<Stream>,
        buffers: [Bytes; 2],
    ) -> Result<Self> {
        let (mut id, mut comm) = (UniqueId([0; 128]), null_mut());
        // SAFETY: each call writes one value.
        unsafe {
            if control.rank() == 0 {
                call!(interface, ncclGetUniqueId(&mut id))?;
            }
            control.broadcast_in_place(&mut id.0, 0)?;
            call!(interface, ncclCommInitRank(&mut comm, control.size() as c_int, id, control.rank() as c_int))?;
        }
        let stream = stream.unwrap_or_default().0 as Handle;
        Ok(Self { interface, comm, stream, buffers, registration: Registration::None, registered: [null_mut(); 2] })
    }

    /// With all ranks. A library registers memory of its own making, which takes the place of the given buffers.
    pub fn register(&mut self, registration: Registration, bytes: usize) -> Result<()> {
        self.registration = registration;
        let Self { interface, comm, .. } = *self;
        for (buffer, handle) in self.buffers.iter_mut().zip(&mut self.registered) {
            // SAFETY: the communicator is live, and the buffer has just been made with this length.
            unsafe {
                match registration {
                    Registration::None => {}
                    Registration::Local => {
                        call!(interface, ncclMemAlloc(buffer, bytes))?;
                        call!(interface, ncclCommRegister(comm, *buffer, bytes, handle))?;
                    }
                    Registration::Window => {
                        call!(interface, ncclMemAlloc(buffer, bytes))?;
                        call!(interface, ncclCommWindowRegister(comm, *buffer, bytes, handle, WINDOW_IS_SYMMETRIC))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// With all ranks, once their calls have ended.
    pub fn leave(self) -> Result<()> {
        let Self { interface, comm, .. } = self;
        // SAFETY: each handle is live until it is given up here.
        unsafe {
            for (buffer, handle) in self.buffers.into_iter().zip(self.registered) {
                match self.registration {
                    Registration::None => continue,
                    Registration::Local => call!(interface, ncclCommDeregister(comm, handle))?,
                    Registration::Window => call!(interface, ncclCommWindowDeregister(comm, handle))?,
                }
                call!(interface, ncclMemFree(buffer))?;
            }
            call!(interface, ncclCommDestroy(comm))
        }
    }

    /// A case as a group of sends and receives.
    unsafe fn exchange(&self, case: &Case, [sent, received]: &[Vec<Piece>; 2]) -> Result<()> {
        let (&Self { interface, comm, stream, .. }, data_type) = (self, case.data_type as c_int);
        let [input, output] = case.addresses(self.buffers);
        let at = |start: Bytes, piece: &Piece| start.wrapping_add(piece.offset * case.data_type.size());
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            call!(interface, ncclGroupStart())?;
            for piece in sent {
                let peer = piece.receiver.unwrap_or(0) as c_int;
                call!(interface, ncclSend(at(input, piece), piece.count, data_type, peer, comm, stream))?;
            }
            for piece in received {
                let peer = piece.sender.unwrap_or(0) as c_int;
                call!(interface, ncclRecv(at(output, piece), piece.count, data_type, peer, comm, stream))?;
            }
            call!(interface, ncclGroupEnd())
        }
    }
}

impl Library for Foreign<'_> {
    fn name(&self) -> &str {
        &self.interface.name
    }

    fn is_exact(&self) -> bool {
        false
    }

    fn buffers(&self) -> [*mut u8; 2] {
        self.buffers
    }

    fn enqueue(&self, case: &Case, calls: usize) -> Result<()> {
        let (api, members, pieces) = (self.interface, case.members(), [case.inputs(), case.outputs()]);
        (0..calls).try_for_each(|_| match case.group {
            1 => self.enqueue_call(case, &pieces),
            // SAFETY: neither takes an argument.
            _ => unsafe {
                call!(api, ncclGroupStart())?;
                members.clone().try_for_each(|member| self.enqueue_call(&member, &pieces))?;
                call!(api, ncclGroupEnd())
            },
        })
    }
}

impl Foreign<'_> {
    fn enqueue_call(&self, case: &Case, pieces: &[Vec<Piece>; 2]) -> Result<()> {
        let Self { interface: api, comm, stream, .. } = *self;
        let [from, to] = case.addresses(self.buffers);
        let (count, data_type, op, root) = (case.count, case.data_type as c_int, case.op as c_int, case.root as c_int);
        // SAFETY: the communicator and stream are live, and the buffers hold every case.
        unsafe {
            match case.kind {
                Kind::AllReduce => call!(api, ncclAllReduce(from, to, count, data_type, op, comm, stream)),
                Kind::Reduce => call!(api, ncclReduce(from, to, count, data_type, op, root, comm, stream)),
                Kind::Broadcast => call!(api, ncclBroadcast(from, to, count, data_type, root, comm, stream)),
                Kind::AllGather => call!(api, ncclAllGather(from, to, count, data_type, comm, stream)),
                Kind::ReduceScatter => call!(api, ncclReduceScatter(from, to, count, data_type, op, comm, stream)),
                Kind::AllToAll if api.ncclAlltoAll.is_some() => {
                    call!(api, ncclAlltoAll(from, to, count, data_type, comm, stream))
                }
                Kind::Gather if api.ncclGather.is_some() => {
                    call!(api, ncclGather(from, to, count, data_type, root, comm, stream))
                }
                Kind::Scatter if api.ncclScatter.is_some() => {
                    call!(api, ncclScatter(from, to, count, data_type, root, comm, stream))
                }
                // NCCL has no barrier, and this is what its clients do.
                Kind::Barrier => {
                    call!(api, ncclAllReduce(from, to, 1, DataType::U8 as c_int, Op::Sum as c_int, comm, stream))
                }
                _ => self.exchange(case, pieces),
            }
        }
    }
}
