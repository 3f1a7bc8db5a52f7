//! What oxccl asks of Linux: shared memory, sockets that carry descriptors, threads, and ways to wake them.
//!
//! This crate is a part of `oxccl` and has no stable interface of its own.

mod doorbell;
mod fork;
mod memory;
mod poll;
pub mod socket_name;
mod thread;
pub mod unix_socket;

use std::io;

pub use doorbell::Doorbell;
pub use fork::{fork_count, in_forked_child, keep_from_children};
pub use memory::{READ_WRITE, SharedMemory, create_file};
pub use poll::{Alarm, sleep_on};
pub use thread::{lock, spawn, with_signals_blocked};

/// Says what was being done when a system call failed.
pub fn while_trying<E: Into<io::Error>>(action: &str) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        let hint = if error.raw_os_error() == Some(libc::EMFILE) { " (see `ulimit -n`)" } else { "" };
        io::Error::new(error.kind(), format!("cannot {action}: {error}{hint}"))
    }
}
