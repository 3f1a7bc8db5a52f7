//! The library's errors as the exceptions of `oxccl._errors`.

use oxccl_core::{Error, ErrorKind};
use pyo3::prelude::*;

/// An error that any thread can make and keep, without the GIL.
#[derive(Clone)]
pub struct Failure {
    pub kind: ErrorKind,
    pub message: String,
    pub ranks: Vec<usize>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { kind: error.kind(), message: error.to_string(), ranks: error.ranks().to_vec() }
    }
}

#[cold]
pub fn raise(failure: impl Into<Failure>) -> PyErr {
    let Failure { kind, message, ranks } = failure.into();
    let class = match kind {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::InvalidUsage => "InvalidUsageError",
        ErrorKind::Remote => "RemoteError",
        ErrorKind::Timeout => "RankTimeoutError",
        ErrorKind::Aborted => "AbortedError",
        ErrorKind::System => "SystemCallError",
        ErrorKind::Device => "DeviceError",
        _ => "Error",
    };
    Python::attach(|py| {
        let exception = py.import("oxccl._errors").and_then(|errors| errors.call_method1(class, (message, ranks)));
        exception.map_or_else(|failure| failure, PyErr::from_value)
    })
}

#[cold]
pub fn bad_argument(message: impl Into<String>) -> PyErr {
    raise(Error::argument(message))
}

#[cold]
pub fn bad_usage(message: impl Into<String>) -> PyErr {
    raise(Error::usage(message))
}

/// For an argument of the call `call`.
#[cold]
pub fn refusal(call: &str, flaw: std::fmt::Arguments<'_>) -> PyErr {
    bad_argument(format!("{call}: {flaw}"))
}
