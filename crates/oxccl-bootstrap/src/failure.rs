//! The error that ranks share with one another.

use std::io;

use serde::{Deserialize, Serialize};

/// The longest message that reaches other ranks, in bytes.
const MAX_MESSAGE: usize = 4096;
const CRASH: &str = "crashed or was killed";
const DEADLOCK: &str = "deadlock on communicator";

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FailureKind {
    /// An argument is wrong in itself.
    InvalidArgument,
    /// Calls or ranks contradict one another.
    InvalidUsage,
    /// Another rank died, or left while it was needed.
    Remote,
    /// Another rank did not come in time.
    Timeout,
    /// The program asked to stop.
    Aborted,
    /// The operating system refused something.
    System,
    /// A GPU or its driver failed.
    Device,
}

/// Why something failed, and which ranks are the cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What sort of thing went wrong.
    pub kind: FailureKind,
    /// The ranks at fault; empty if none is.
    pub ranks: Vec<usize>,
    /// The cause, for a person.
    pub message: String,
}

impl Failure {
    /// A failure that `ranks` caused.
    pub fn new(kind: FailureKind, ranks: Vec<usize>, message: impl Into<String>) -> Self {
        Self { kind, ranks, message: message.into() }
    }

    /// Ranks of the communicator `name` that wait for one another, with a line for each in `calls`.
    pub fn deadlock(name: &str, mut ranks: Vec<usize>, calls: &str) -> Self {
        ranks.sort_unstable();
        Self::new(
            FailureKind::InvalidUsage,
            ranks,
            format!("{DEADLOCK} {name:?}: these ranks wait for one another:{calls}"),
        )
    }

    /// Whether it is from [`Self::deadlock`].
    pub fn is_deadlock(&self) -> bool {
        self.message.starts_with(DEADLOCK)
    }

    /// Whether its ranks' processes have died.
    pub fn is_crash(&self) -> bool {
        self.message.ends_with(CRASH)
    }

    pub(crate) fn invalid_argument(message: impl Into<String>) -> Self {
        Self::new(FailureKind::InvalidArgument, Vec::new(), message)
    }

    /// Cuts the failure down to what the control block has room for.
    pub(crate) fn clipped(mut self) -> Self {
        self.ranks.truncate(crate::MAX_RANKS);
        self.message.truncate(clip(&self.message, MAX_MESSAGE).len());
        self
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(FailureKind::System, Vec::new(), error.to_string())
    }
}

pub(crate) fn crashed(ranks: Vec<usize>, described: &str) -> Failure {
    Failure::new(FailureKind::Remote, ranks, format!("{described} {CRASH}"))
}

/// Describes the first few of `ranks`, which are in ascending order, and names the rest.
pub(crate) fn describe_all(ranks: &[usize], describe: impl Fn(usize) -> String) -> String {
    let (first, rest) = ranks.split_at(ranks.len().min(8));
    let rest = (!rest.is_empty()).then(|| name_ranks(rest));
    first.iter().map(|&rank| describe(rank)).chain(rest).collect::<Vec<_>>().join(" and ")
}

/// Reads "rank 3" or "ranks 0-2, 5", for ranks in ascending order. A long list is cut short.
pub fn name_ranks(ranks: &[usize]) -> String {
    const MAX_RUNS: usize = 32;
    let mut runs = ranks.chunk_by(|a, b| a + 1 == *b);
    let name = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let list = runs.by_ref().take(MAX_RUNS).map(name).collect::<Vec<_>>().join(", ");
    match runs.map(<[usize]>::len).sum::<usize>() {
        0 if ranks.len() == 1 => format!("rank {list}"),
        0 => format!("ranks {list}"),
        rest => format!("ranks {list} and {rest} more"),
    }
}

/// The longest start of `text` that fits in `bytes`.
pub(crate) fn clip(text: &str, bytes: usize) -> &str {
    (0..=bytes.min(text.len())).rev().find_map(|end| text.get(..end)).unwrap_or_default()
}
