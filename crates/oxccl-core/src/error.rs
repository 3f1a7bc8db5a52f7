//! What goes wrong, and which ranks are the cause.

use std::fmt;

use oxccl_bootstrap::{Failure, FailureKind};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is wrong in itself. A call that is refused for this has done nothing.
    InvalidArgument,
    /// Calls or ranks contradict one another.
    InvalidUsage,
    /// Another rank died, or left while it was needed.
    Remote,
    /// Another rank did not come in time.
    Timeout,
    /// This rank aborted or closed the communicator.
    Aborted,
    /// The operating system refused something.
    System,
    /// A GPU, its driver or the kernel compiler failed.
    Device,
}

/// Why a call failed.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Failure>);

impl Error {
    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        match self.0.kind {
            FailureKind::InvalidArgument => ErrorKind::InvalidArgument,
            FailureKind::InvalidUsage => ErrorKind::InvalidUsage,
            FailureKind::Remote => ErrorKind::Remote,
            FailureKind::Timeout => ErrorKind::Timeout,
            FailureKind::Aborted => ErrorKind::Aborted,
            FailureKind::System => ErrorKind::System,
            FailureKind::Device => ErrorKind::Device,
        }
    }

    /// The ranks that are the cause: dead, missing, or out of step with the most. Empty if none is.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    #[cold]
    pub(crate) fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self::of(Failure::new(kind, Vec::new(), message))
    }

    #[cold]
    #[doc(hidden)]
    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(FailureKind::InvalidArgument, message)
    }

    #[cold]
    #[doc(hidden)]
    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(FailureKind::InvalidUsage, message)
    }

    #[cold]
    #[doc(hidden)]
    pub fn of(failure: impl Into<Failure>) -> Self {
        Self(Box::new(failure.into()))
    }

    pub(crate) fn into_failure(self) -> Failure {
        *self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Keeps the message's lines, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}
