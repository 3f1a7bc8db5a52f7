//! Waits with the GIL released, which a signal handler can end by raising, as Ctrl-C does.

use std::cell::Cell;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::{bad_usage, raise};

/// How often a wait takes the GIL to run signal handlers.
pub const POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum State {
    Idle,
    /// In a call, which last looked for signals then. Most calls end before they read the clock.
    Calling(Option<Instant>),
    Handling,
    Interrupted,
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::Idle) };
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// The engines ask this while they wait.
pub fn is_interrupted() -> bool {
    match STATE.get() {
        State::Calling(None) => STATE.set(State::Calling(Some(Instant::now()))),
        State::Calling(Some(looked)) if looked.elapsed() >= POLL => {
            let raised = run_handlers();
            STATE.set(if raised.is_some() { State::Interrupted } else { State::Calling(None) });
            RAISED.set(raised);
        }
        _ => {}
    }
    matches!(STATE.get(), State::Interrupted)
}

fn run_handlers() -> Option<PyErr> {
    let before = STATE.replace(State::Handling);
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    STATE.set(before);
    raised
}

/// Whether this is a signal handler under which a call is waiting, and holds its communicator.
pub fn is_in_handler() -> bool {
    matches!(STATE.get(), State::Handling)
}

#[inline]
fn refuse_in_handler() -> PyResult<()> {
    if is_in_handler() {
        return Err(bad_usage("a signal handler that runs during a call can abort or close, but make no other call"));
    }
    Ok(())
}

/// Runs calls on this thread. An interruption fails their communicator.
#[inline]
pub fn in_engine(py: Python<'_>, calls: impl FnOnce() -> oxccl_core::Result<()> + Send) -> PyResult<()> {
    refuse_in_handler()?;
    STATE.set(State::Calling(None));
    let outcome = py.detach(calls);
    match STATE.replace(State::Idle) {
        State::Interrupted => Err(RAISED.take().expect("an interruption has an exception")),
        _ => outcome.map_err(raise),
    }
}

/// Runs slow work that does not ask about interruptions on a thread of its own. An interruption calls `cancel`.
pub fn on_thread<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> oxccl_core::Result<T> + Send + 'static,
    cancel: impl FnOnce() + Send,
) -> PyResult<T> {
    refuse_in_handler()?;
    let (answer, outcome) = channel();
    let thread = std::thread::Builder::new().name("oxccl-wait".into()).spawn(move || drop(answer.send(work())))?;
    py.detach(move || {
        loop {
            match outcome.recv_timeout(POLL) {
                Ok(outcome) => return outcome.map_err(raise),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    std::panic::resume_unwind(thread.join().expect_err("only a panic leaves no answer"))
                }
            }
            if let Some(raised) = run_handlers() {
                cancel();
                return Err(raised);
            }
        }
    })
}
