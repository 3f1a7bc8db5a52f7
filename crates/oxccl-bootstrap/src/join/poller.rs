//! Threads that look for the reason why a slow set-up will never end.

use std::sync::{Condvar, Mutex};
use std::thread::{self, Scope};
use std::time::Duration;

use oxccl_os::{lock, with_signals_blocked};

/// Most set-ups are over within the first pause, and so pay only for a thread.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Poller {
    is_over: Mutex<bool>,
    ended: Condvar,
}

impl Poller {
    pub fn goes_on(&self) -> bool {
        !*lock(&self.is_over)
    }

    /// Sleeps between two rounds, and says whether set-up still goes on.
    pub fn pause(&self) -> bool {
        self.ended
            .wait_timeout_while(lock(&self.is_over), PAUSE, |is_over| !*is_over)
            .is_ok_and(|(is_over, _)| !*is_over)
    }
}

/// Runs `set_up`, and beside it `look` if it takes long.
pub(super) fn with_poller<T>(look: impl FnOnce(&Poller) + Send, set_up: impl FnOnce() -> T) -> T {
    struct Ending<'a>(&'a Poller);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            *lock(&self.0.is_over) = true;
            self.0.ended.notify_all();
        }
    }
    let poller = &Poller::default();
    thread::scope(|scope| {
        let _ending = Ending(poller);
        spawn(scope, || {
            if poller.pause() {
                look(poller);
            }
        });
        set_up()
    })
}

/// Without the thread, the timeout ends a set-up that cannot finish.
pub(super) fn spawn<'s>(scope: &'s Scope<'s, '_>, body: impl FnOnce() + Send + 's) {
    let _ = with_signals_blocked(|| thread::Builder::new().name("oxccl-poller".into()).spawn_scoped(scope, body));
}
