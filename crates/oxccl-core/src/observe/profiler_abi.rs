//! Version 5 of NCCL's interface to profiler plugins, and the loading of one.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_transport::plugin::{Logger, files_of_kind, logger, open_library};

/// The kinds of event, as bits.
pub const GROUP: u64 = 1;
pub const COLLECTIVE: u64 = 1 << 1;
pub const TRANSFER: u64 = 1 << 2;
pub const KERNEL_CHANNEL: u64 = 1 << 6;
pub const GROUP_API: u64 = 1 << 8;
pub const COLLECTIVE_API: u64 = 1 << 9;
pub const TRANSFER_API: u64 = 1 << 10;
pub const KERNEL_LAUNCH: u64 = 1 << 11;

const KERNEL_CHANNEL_STOP: c_int = 22;

/// The kinds that the plugin wants. It keeps the address, and may change them at any time.
static MASK: AtomicI32 = AtomicI32::new(0);

/// The plugin's word for a context or an event; zero for none.
pub type Handle = usize;
type Text = *const c_char;

/// The function, the count, the type, the root, the stream, and whether it is captured.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollectiveApi(pub Text, pub usize, pub Text, pub c_int, pub usize, pub bool);

/// As [`CollectiveApi`], without the root.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TransferApi(pub Text, pub usize, pub Text, pub usize, pub bool);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollectiveEvent {
    pub sequence: u64,
    pub function: Text,
    pub buffers: [usize; 2],
    pub count: usize,
    pub root: c_int,
    pub data_type: Text,
    pub channels: u8,
    pub warps: u8,
    pub algorithm: Text,
    pub protocol: Text,
    pub group: Handle,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct TransferEvent {
    pub function: Text,
    pub buffer: usize,
    pub data_type: Text,
    pub count: usize,
    pub peer: c_int,
    pub channels: u8,
    pub group: Handle,
}

/// Whether it is captured, and its depth.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GroupApi(pub bool, pub c_int);

/// The channel, and its start in nanoseconds.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelChannel(pub u8, pub u64);

#[repr(C)]
pub union Details {
    pub none: (),
    pub group_api: GroupApi,
    pub collective_api: CollectiveApi,
    pub transfer_api: TransferApi,
    pub stream: usize,
    pub collective: CollectiveEvent,
    pub transfer: TransferEvent,
    pub kernel_channel: KernelChannel,
}

#[repr(C)]
struct Descriptor {
    kind: u64,
    parent: Handle,
    rank: c_int,
    details: Details,
}

#[repr(C)]
pub struct Table {
    name: Option<&'static c_char>,
    init: Option<unsafe extern "C" fn(*mut Handle, u64, *mut c_int, Text, c_int, c_int, c_int, Logger) -> c_int>,
    start: Option<unsafe extern "C" fn(Handle, *mut Handle, *mut Descriptor) -> c_int>,
    stop: Option<unsafe extern "C" fn(Handle) -> c_int>,
    record: Option<unsafe extern "C" fn(Handle, c_int, *mut c_void) -> c_int>,
    finalize: Option<unsafe extern "C" fn(Handle) -> c_int>,
}

/// The process's plugin, by `NCCL_PROFILER_PLUGIN`. What is wrong with one is logged once.
pub fn load(entry: Option<&str>, is_amd: bool) -> Option<&'static Table> {
    static TABLE: OnceLock<Option<&Table>> = OnceLock::new();
    let find = || {
        let files = files_of_kind("profiler", entry, is_amd);
        let Some((file, library)) = files.iter().find_map(|file| Some((file, open_library(file)?))) else {
            return entry.map_or(Ok(None), |_| Err(format!("the loader finds no {}", files.join(" or "))));
        };
        // SAFETY: the symbol is such a table, and the library is never unloaded.
        let table = unsafe { library?.get::<*const Table>(b"ncclProfiler_v5").ok().and_then(|table| table.as_ref()) };
        table.map(Some).ok_or(format!("{file} has no ncclProfiler_v5"))
    };
    *TABLE.get_or_init(|| match entry {
        Some(entry) if entry.eq_ignore_ascii_case("none") => None,
        _ => find().inspect_err(|why| tracing::warn!("the profiler plugin is not used: {why}")).ok()?,
    })
}

/// The plugin, started for one rank. As in NCCL, its errors never fail a call.
pub struct Context {
    table: &'static Table,
    handle: Handle,
    rank: c_int,
    /// A plugin may keep the pointer.
    _name: CString,
}

impl Context {
    pub fn new(table: &'static Table, id: u64, name: &str, [hosts, ranks, rank]: [usize; 3]) -> Option<Self> {
        let (name, mut handle) = (CString::new(name).unwrap_or_default(), 0);
        let [hosts, ranks, rank] = [hosts, ranks, rank].map(|number| number as c_int);
        // SAFETY: the arguments are as the interface has them, and outlive the context.
        let (result, title) = unsafe {
            let title = table.name.map_or(c"", |name| CStr::from_ptr(name));
            (table.init?(&mut handle, id, MASK.as_ptr(), name.as_ptr(), hosts, ranks, rank, logger()), title)
        };
        match result {
            0 => tracing::info!("the profiler plugin {title:?} has started"),
            _ => tracing::warn!("the profiler plugin {title:?} is not used: its init gave the error {result}"),
        }
        (result == 0).then(|| Self { table, handle, rank, _name: name })
    }

    pub fn wants(kinds: u64) -> bool {
        MASK.load(Relaxed) as u64 & kinds != 0
    }

    /// Starts an event if the plugin wants its `kind`, or one of the `descendants` for which it needs a parent.
    pub fn start(&self, [kind, descendants]: [u64; 2], parent: Handle, details: Details) -> Handle {
        let (mut descriptor, mut event) = (Descriptor { kind, parent, rank: self.rank, details }, 0);
        if let Some(start) = self.table.start.filter(|_| Self::wants(kind | descendants)) {
            // SAFETY: the details are those of the kind, and their texts are static.
            unsafe { start(self.handle, &mut event, &mut descriptor) };
        }
        event
    }

    pub fn stop(&self, event: Handle) {
        if let Some(stop) = self.table.stop.filter(|_| event != 0) {
            // SAFETY: the plugin has given the handle.
            unsafe { stop(event) };
        }
    }

    /// Tells of the one channel of a collective or a transfer, whose own event may have stopped.
    pub fn tell_times(&self, parent: Handle, [start, mut end]: [u64; 2]) {
        let event = self.start([KERNEL_CHANNEL, 0], parent, Details { kernel_channel: KernelChannel(0, start) });
        if let Some(record) = self.table.record.filter(|_| event != 0) {
            // SAFETY: the plugin has given the handle, and this state's argument is one word.
            unsafe { record(event, KERNEL_CHANNEL_STOP, (&raw mut end).cast()) };
        }
        self.stop(event);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is not used again.
        self.table.finalize.inspect(|finalize| _ = unsafe { finalize(self.handle) });
    }
}
