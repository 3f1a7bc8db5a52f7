//! The library's errors as the exceptions of `oxccl._errors`.

use oxccl_core::{Error, ErrorKind};
use pyo3::prelude::*;

#[cold]
pub fn raise(error: Error) -> PyErr {
    let class = match error.kind() {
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
        let arguments = (error.to_string(), error.ranks());
        let exception = py.import("oxccl._errors").and_then(|errors| errors.call_method1(class, arguments));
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
