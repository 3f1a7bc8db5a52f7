//! Versions 7 to 12 of `ncclNet_t`, as one set of calls.
//!
//! All versions have their functions in one order, and differ in the arguments of a few.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{NonNull, null_mut};

use libloading::os::unix::Library;

use super::log::{self, Logger};
use crate::{DmaBuf, Span};

/// What a listener gives to the one that is to connect to it.
pub type Address = [u64; 16];
/// A listener, a connection, a registration or a request.
pub type Object = NonNull<c_void>;
type Raw = *mut c_void;

const POINTER_HOST: c_int = 1;
const POINTER_GPU: c_int = 2;
const POINTER_DMA_BUF: c_int = 4;

/// The positions in the table, after its name.
#[derive(Clone, Copy, Debug)]
pub enum Function {
    Init = 1,
    Devices,
    GetProperties,
    Listen,
    Connect,
    Accept,
    RegMr,
    RegMrDmaBuf,
    DeregMr,
    Isend,
    Irecv,
    Iflush,
    Test,
    CloseSend,
    CloseRecv,
    CloseListen,
    Finalize = 20,
}

/// One of a plugin's NICs.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its number, for the plugin.
    pub index: c_int,
    /// As the plugin calls it.
    pub name: String,
    /// Its PCI address, if it has one.
    pub bus_id: Option<String>,
    /// Its line rate.
    pub megabits: u32,
    pointers: c_int,
    pub(super) needs_kernels: bool,
}

impl Device {
    /// Whether it takes GPU memory, by its address or as a dma-buf.
    pub fn takes_gpu_memory(&self) -> bool {
        self.pointers & (POINTER_GPU | POINTER_DMA_BUF) != 0
    }

    pub(super) fn for_host_memory(self) -> Self {
        Self { pointers: POINTER_HOST, ..self }
    }
}

/// A plugin's table, in a library that is never unloaded.
#[derive(Clone, Copy)]
pub struct Table {
    pub entries: *const Raw,
    pub version: u32,
    /// What `init` gave, from version 11 on.
    context: Raw,
}

// SAFETY: plugins take calls from any thread, if no object is used by two at once.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

/// Calls a function with these types and values.
macro_rules! call {
    ($table:expr, $function:expr; $($value:expr => $type:ty),*) => {{
        let function: unsafe extern "C" fn($($type),*) -> c_int = std::mem::transmute($table.entry($function)?);
        check($function, function($($value),*))
    }};
}

fn check(function: Function, result: c_int) -> io::Result<()> {
    let kind = match result {
        0 => return Ok(()),
        1 => "an error of the GPU",
        2 => "a system error",
        3 => "an internal error",
        4 | 5 => "a refusal",
        6 => "a remote error",
        _ => "an unknown error",
    };
    let (name, cause) = (format!("{function:?}"), log::take_warning().map(|text| format!(": {text}")));
    let name = name[..1].to_lowercase() + &name[1..];
    Err(io::Error::other(format!("the plugin's {name} ended with {kind}{}", cause.unwrap_or_default())))
}

/// # Safety
/// `text` is null or a C string.
unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: passed on from the caller.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// # Safety
/// For all unsafe methods: the objects are alive, of the right kind and of this table, and memory stays valid for as
/// long as the plugin has it.
#[allow(clippy::missing_transmute_annotations)]
impl Table {
    /// The newest that the library has.
    pub fn find(library: &Library) -> Option<Self> {
        (7..=12).rev().find_map(|version| {
            // SAFETY: the symbol is only taken as an address.
            let entries = unsafe { *library.get::<*const Raw>(format!("ncclNetPlugin_v{version}")).ok()? };
            Some(Self { entries, version, context: null_mut() })
        })
    }

    /// Whether `init` is called for each communicator, and not once.
    pub fn has_contexts(&self) -> bool {
        self.version >= 11
    }

    pub fn name(&self) -> String {
        // SAFETY: it is the first entry.
        unsafe { string((*self.entries).cast()) }.unwrap_or_default()
    }

    fn entry(&self, function: Function) -> io::Result<Object> {
        // SAFETY: only the versions that have a function are asked for it.
        NonNull::new(unsafe { *self.entries.add(function as usize) })
            .ok_or_else(|| io::Error::other(format!("the plugin lacks the function {function:?}")))
    }

    /// Gives the table for the communicator whose ranks all have this `id`.
    pub fn init(mut self, id: u64) -> io::Result<Self> {
        extern "C" fn profile(_: *mut Raw, _: c_int, _: Raw, _: i64, _: Raw) -> c_int {
            0
        }
        let (logger, profiler, mut traffic_class) = (log::logger(), profile as Raw, -1);
        log::take_warning();
        // SAFETY: these are the arguments of each version.
        unsafe {
            match self.version {
                ..=9 => call!(self, Function::Init; logger => Logger),
                10 => call!(self, Function::Init; logger => Logger, profiler => Raw),
                _ => call!(self, Function::Init; &mut self.context => *mut Raw, id => u64,
                    &mut traffic_class => *mut c_int, logger => Logger, profiler => Raw),
            }
        }
        .map(|()| self)
    }

    /// Ends what [`Self::init`] began, once all its objects are closed.
    pub unsafe fn finalize(&self) -> io::Result<()> {
        // SAFETY: see the block.
        if self.has_contexts() { unsafe { call!(self, Function::Finalize; self.context => Raw) } } else { Ok(()) }
    }

    pub fn devices(&self) -> io::Result<Vec<Device>> {
        #[repr(C)]
        struct Properties {
            name: *const c_char,
            pci_path: *const c_char,
            guid: u64,
            pointers: c_int,
            /// Room for the rest in any version.
            rest: [c_int; 64],
        }
        let mut count = 0;
        // SAFETY: it fills one int.
        unsafe { call!(self, Function::Devices; &mut count => *mut c_int) }?;
        // SAFETY: the plugin fills the properties, whose strings it keeps.
        let describe = |index| unsafe {
            let mut found: Properties = std::mem::zeroed();
            call!(self, Function::GetProperties; index => c_int, &mut found => *mut Properties)?;
            // Versions 8 and 9 each put a field before the speed.
            let [speed, _port, _latency, _most_connections, _most_receives, kind, ..] =
                found.rest[(self.version as usize - 7).min(2)..]
            else {
                unreachable!("there is room for more");
            };
            let bus_id =
                string(found.pci_path).and_then(|path| Some(path.rsplit('/').find(|it| it.contains(':'))?.into()));
            let (name, megabits) = (string(found.name).unwrap_or_default(), speed.max(0) as u32);
            Ok(Device { index, name, bus_id, megabits, pointers: found.pointers, needs_kernels: kind != 0 })
        };
        (0..count).map(describe).collect()
    }

    pub fn listen(&self, device: &Device, address: &mut Address) -> io::Result<Object> {
        let mut listener = null_mut();
        // SAFETY: the address has the room that the interface promises.
        unsafe {
            match self.version {
                ..=10 => {
                    call!(self, Function::Listen; device.index => c_int, address => *mut Address, &mut listener => *mut Raw)
                }
                _ => call!(self, Function::Listen; self.context => Raw, device.index => c_int, address => *mut Address,
                    &mut listener => *mut Raw),
            }
        }?;
        NonNull::new(listener).ok_or_else(|| io::Error::other("the plugin's listen gave no listener"))
    }

    /// Nothing until it is ready. The plugin may keep its progress in `address`, which must not move until then.
    pub unsafe fn connect(&self, device: &Device, address: &mut Address) -> io::Result<Option<Object>> {
        let (mut sender, mut offload, mut traffic_class) = (null_mut(), null_mut(), -1);
        // SAFETY: see the block.
        unsafe {
            match self.version {
                ..=9 => call!(self, Function::Connect; device.index => c_int, address => *mut Address,
                    &mut sender => *mut Raw, &mut offload => *mut Raw),
                10 => call!(self, Function::Connect; device.index => c_int, &mut traffic_class => *mut c_int,
                    address => *mut Address, &mut sender => *mut Raw, &mut offload => *mut Raw),
                _ => {
                    call!(self, Function::Connect; self.context => Raw, device.index => c_int, address => *mut Address,
                    &mut sender => *mut Raw, &mut offload => *mut Raw)
                }
            }
        }
        .map(|()| NonNull::new(sender))
    }

    pub unsafe fn accept(&self, listener: Object) -> io::Result<Option<Object>> {
        let (mut receiver, mut offload) = (null_mut(), null_mut());
        // SAFETY: see the block.
        unsafe {
            call!(self, Function::Accept; listener => Object, &mut receiver => *mut Raw, &mut offload => *mut Raw)
        }
        .map(|()| NonNull::new(receiver))
    }

    /// `function` is the one that closes its kind.
    pub unsafe fn close(&self, function: Function, object: Object) -> io::Result<()> {
        // SAFETY: see the block.
        unsafe { call!(self, function; object => Object) }
    }

    /// The handle may be null, where a plugin needs none.
    pub unsafe fn register(&self, connection: Object, span: Span, on_gpu: bool) -> io::Result<Raw> {
        let (kind, mut handle) = (if on_gpu { POINTER_GPU } else { POINTER_HOST }, null_mut());
        let small = || c_int::try_from(span.bytes).map_err(|_| io::Error::other("version 7 registers under 2 GiB"));
        // SAFETY: see the block.
        unsafe {
            match self.version {
                7 => call!(self, Function::RegMr; connection => Object, span.address => usize, small()? => c_int,
                    kind => c_int, &mut handle => *mut Raw),
                _ => call!(self, Function::RegMr; connection => Object, span.address => usize, span.bytes => usize,
                    kind => c_int, &mut handle => *mut Raw),
            }
        }
        .map(|()| handle)
    }

    /// As a dma-buf if both sides can, and otherwise by its address.
    pub unsafe fn register_gpu(
        &self,
        device: &Device,
        connection: Object,
        span: Span,
        dma_buf: Option<DmaBuf<'_>>,
    ) -> io::Result<Raw> {
        let mut handle = null_mut();
        // SAFETY: see the block.
        let as_dma_buf = |(file, offset): DmaBuf<'_>| unsafe {
            call!(self, Function::RegMrDmaBuf; connection => Object, span.address => usize, span.bytes => usize,
                POINTER_GPU => c_int, offset => u64, file.as_raw_fd() => c_int, &mut handle => *mut Raw)
        };
        match dma_buf.filter(|_| device.pointers & POINTER_DMA_BUF != 0).map(as_dma_buf) {
            Some(Ok(())) => Ok(handle),
            // SAFETY: see the block.
            _ if device.pointers & POINTER_GPU != 0 => unsafe { self.register(connection, span, true) },
            Some(Err(error)) => Err(error),
            None => Err(io::Error::other("the plugin takes GPU memory only as a dma-buf, and the GPU makes none")),
        }
    }

    pub unsafe fn deregister(&self, connection: Object, handle: Raw) -> io::Result<()> {
        // SAFETY: see the block.
        unsafe { call!(self, Function::DeregMr; connection => Object, handle => Raw) }
    }

    /// Nothing if it must be tried again. Like all transfers, it has under 2 GiB.
    pub unsafe fn send(&self, sender: Object, span: Span, handle: Raw) -> io::Result<Option<Object>> {
        let mut request = null_mut();
        // SAFETY: see the block.
        unsafe {
            match self.version {
                ..=8 => {
                    call!(self, Function::Isend; sender => Object, span.address => usize, span.bytes as c_int => c_int,
                    0 => c_int, handle => Raw, &mut request => *mut Raw)
                }
                9 => call!(self, Function::Isend; sender => Object, span.address => usize, span.bytes => usize,
                    0 => c_int, handle => Raw, &mut request => *mut Raw),
                _ => call!(self, Function::Isend; sender => Object, span.address => usize, span.bytes => usize,
                    0 => c_int, handle => Raw, null_mut() => Raw, &mut request => *mut Raw),
            }
        }
        .map(|()| NonNull::new(request))
    }

    /// As [`Self::send`].
    pub unsafe fn receive(&self, receiver: Object, mut span: Span, mut handle: Raw) -> io::Result<Option<Object>> {
        let (mut request, mut small, mut tag, mut event) = (null_mut(), span.bytes as c_int, 0, null_mut());
        let size: Raw = if self.version <= 8 { (&raw mut small).cast() } else { (&raw mut span.bytes).cast() };
        // SAFETY: see the block.
        unsafe {
            match self.version {
                ..=9 => call!(self, Function::Irecv; receiver => Object, 1 => c_int, &mut span.address => *mut usize,
                    size => Raw, &mut tag => *mut c_int, &mut handle => *mut Raw, &mut request => *mut Raw),
                _ => call!(self, Function::Irecv; receiver => Object, 1 => c_int, &mut span.address => *mut usize,
                    size => Raw, &mut tag => *mut c_int, &mut handle => *mut Raw, &mut event => *mut Raw,
                    &mut request => *mut Raw),
            }
        }
        .map(|()| NonNull::new(request))
    }

    /// Makes what was received visible to the GPU. Without a request, there is nothing to wait for.
    pub unsafe fn flush(&self, receiver: Object, mut span: Span, mut handle: Raw) -> io::Result<Option<Object>> {
        let (mut request, mut size) = (null_mut(), span.bytes as c_int);
        // SAFETY: see the block.
        unsafe {
            call!(self, Function::Iflush; receiver => Object, 1 => c_int, &mut span.address => *mut usize,
                &mut size => *mut c_int, &mut handle => *mut Raw, &mut request => *mut Raw)
        }
        .map(|()| NonNull::new(request))
    }

    /// The size of a request that is done, which also ends it.
    pub unsafe fn test(&self, request: Object) -> io::Result<Option<usize>> {
        // A plugin may fill a size for each buffer that a receive could have.
        let (mut is_done, mut sizes) = (0, [0; 8]);
        // SAFETY: see the block.
        unsafe {
            call!(self, Function::Test; request => Object, &mut is_done => *mut c_int, sizes.as_mut_ptr() => *mut c_int)
        }
        .map(|()| (is_done != 0).then_some(sizes[0] as usize))
    }
}
