//! Takes plugins' messages into the log, from any of their threads.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::OnceLock;

use tracing::{Dispatch, dispatcher};

/// NCCL's `ncclDebugLogger_t`.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

unsafe extern "C" {
    static mut oxccl_plugin_log_sink: unsafe extern "C" fn(c_int, *const c_char);
    fn oxccl_plugin_log(
        level: c_int,
        subsystems: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

static LOG: OnceLock<Dispatch> = OnceLock::new();

thread_local! {
    /// A plugin's result says only that a call failed, and its warning says why.
    static LAST_WARNING: RefCell<Option<String>> = const { RefCell::new(None) };
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Its messages go where those of the first caller do.
pub fn logger() -> Logger {
    LOG.get_or_init(|| {
        // SAFETY: it is written once, before any plugin has the logger.
        unsafe { oxccl_plugin_log_sink = sink };
        dispatcher::get_default(Clone::clone)
    });
    oxccl_plugin_log
}

/// The last warning that a plugin gave on this thread.
pub fn take_warning() -> Option<String> {
    LAST_WARNING.take()
}

/// Logs warnings as information, while a plugin is asked whether it can work here. Many images have one that cannot.
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    IS_QUIET.set(true);
    (work(), IS_QUIET.set(false)).0
}

unsafe extern "C" fn sink(level: c_int, text: *const c_char) {
    // SAFETY: the logger has just written it.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let (text, is_warning) = (text.trim(), !matches!(level, 0 | 1 | 3 | 4 | 5));
    if is_warning {
        // A plugin may log while the thread ends.
        let _ = LAST_WARNING.try_with(|last| last.replace(Some(text.into())));
    }
    dispatcher::with_default(LOG.get().expect("the logger is given out after it"), || match level {
        5 => tracing::trace!("plugin: {text}"),
        _ if is_warning && !IS_QUIET.get() => tracing::warn!("plugin: {text}"),
        _ => tracing::info!("plugin: {text}"),
    });
}
