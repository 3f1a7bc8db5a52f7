//! Lets a language whose signal handlers run only between its own steps end a wait on host memory.

use std::sync::OnceLock;

static ASK: OnceLock<fn() -> bool> = OnceLock::new();

/// Has every waiting thread call `ask`, at least every 10 ms. If it says yes, the call's communicator fails as aborted.
pub fn interrupt_waits_with(ask: fn() -> bool) {
    ASK.get_or_init(|| ask);
}

pub(crate) fn is_interrupted() -> bool {
    ASK.get().is_some_and(|ask| ask())
}
