//! `ncclResult_t`, and the text of the last error.

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;

use oxccl_core::{ErrorKind, raw};
use parking_lot::Mutex;

use crate::handle::Handle;

pub type Result<T> = std::result::Result<T, Error>;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
    Timeout,
}

/// Why a function does not return `ncclSuccess`. It is one word, so that a result stays in a register.
#[derive(Clone, Debug)]
pub struct Error(Box<(Code, String)>);

impl Error {
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Box::new((code, message.into())))
    }

    #[cold]
    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    #[cold]
    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidUsage, message)
    }

    #[cold]
    pub fn null(argument: &str) -> Self {
        Self::argument(format!("{argument} is null"))
    }

    /// `argument` has a `value` that is not `expected`.
    #[cold]
    pub fn range(argument: &str, value: impl Display, expected: impl Display) -> Self {
        Self::argument(format!("{argument} is {value}, but must be {expected}"))
    }

    /// No failure: a non-blocking communicator goes on in the background.
    pub fn in_progress() -> Self {
        Self::new(Code::InProgress, "")
    }

    pub fn into_parts(self) -> (Code, String) {
        *self.0
    }

    pub fn is_in_progress(&self) -> bool {
        self.0.0 == Code::InProgress
    }

    #[cold]
    pub fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        Self::new(Code::InternalError, format!("a bug in oxccl: {}", text.unwrap_or("a panic")))
    }

    /// Makes this the last error, and logs it unless that has been done.
    #[cold]
    pub fn report(self, function: &str) -> Code {
        let (code, message) = self.into_parts();
        if code != Code::InProgress && HISTORY.lock().record(&message) {
            raw::logged(|| tracing::warn!("{function}: {message}"));
        }
        code
    }
}

impl From<oxccl_core::Error> for Error {
    #[cold]
    fn from(error: oxccl_core::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::InvalidUsage | ErrorKind::Aborted => Code::InvalidUsage,
            ErrorKind::Remote => Code::RemoteError,
            ErrorKind::Timeout => Code::Timeout,
            ErrorKind::System => Code::SystemError,
            ErrorKind::Device => Code::UnhandledCudaError,
            _ => Code::InternalError,
        };
        Self::new(code, error.to_string())
    }
}

static HISTORY: Mutex<History> = Mutex::new(History { texts: BTreeMap::new(), clock: 0 });

thread_local! {
    /// Names the thread's own latest error by when its text was first seen. Ranks may be threads.
    static OWN_ERROR: Cell<u64> = const { Cell::new(0) };
}

/// The process's latest distinct errors. C may still be reading one when another thread fails, so they are kept.
struct History {
    texts: BTreeMap<CString, Seen>,
    clock: u64,
}

struct Seen {
    first: u64,
    last: u64,
}

impl History {
    const CAPACITY: usize = 256;

    /// True if the message is new.
    fn record(&mut self, message: &str) -> bool {
        self.clock += 1;
        let (text, now) = (CString::new(message.replace('\0', " ")).unwrap_or_default(), self.clock);
        let first =
            self.texts.entry(text).and_modify(|seen| seen.last = now).or_insert(Seen { first: now, last: now }).first;
        OWN_ERROR.set(first);
        if self.texts.len() > Self::CAPACITY {
            let oldest = self.texts.values().map(|seen| seen.last).min();
            self.texts.retain(|_, seen| Some(seen.last) != oldest);
        }
        first == now
    }

    /// The thread's latest error, or else the process's.
    fn last(&self) -> &CStr {
        let latest = self.texts.iter().max_by_key(|(_, seen)| (seen.first == OWN_ERROR.get(), seen.last));
        latest.map_or(c"", |(text, _)| text)
    }
}

const DESCRIPTIONS: [&CStr; 9] = [
    c"no error",
    c"unhandled cuda error (ncclGetLastError has the cause)",
    c"unhandled system error (ncclGetLastError has the cause)",
    c"internal error (a bug in oxccl; ncclGetLastError has more)",
    c"invalid argument (ncclGetLastError names it)",
    c"invalid usage (ncclGetLastError has the cause)",
    c"remote process exited or left (ncclGetLastError names it)",
    c"operation in progress",
    c"timeout (ncclGetLastError says who is missing)",
];

export!(plain fn ncclGetErrorString(result: c_int) -> *const c_char {
    DESCRIPTIONS.get(result as usize).unwrap_or(&c"unknown result code").as_ptr()
});

export!(plain fn ncclGetLastError(_comm: Handle) -> *const c_char {
    HISTORY.lock().last().as_ptr()
});
