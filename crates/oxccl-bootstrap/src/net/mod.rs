//! TCP between ranks that know one secret: where a process listens, how it is called, and how both prove themselves.

pub(crate) mod connection;
mod dial;
pub(crate) mod encryption;
pub(crate) mod handshake;
pub(crate) mod interfaces;
mod listener;
pub(crate) mod socket;
mod stream;

use std::time::Duration;

pub(crate) use connection::{Connection, hang_up};
pub(crate) use dial::{Callee, Miss, Proven, dial};
pub(crate) use listener::{Inbox, Listener, Presence, Service};
pub use stream::Stream;

/// How long a host may go without answering before it counts as vanished. Its kernel answers for a stopped process.
pub(crate) const SILENCE: Duration = Duration::from_secs(20);

/// How long a wait that any message ends goes without looking at its cancel flag and its deadline.
pub(crate) const DOZE: Duration = Duration::from_millis(100);
