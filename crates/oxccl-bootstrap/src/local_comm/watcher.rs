//! The thread that stands for a rank's life, and watches the others'.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use oxccl_os::{while_trying, with_signals_blocked};

use crate::process::Process;
use crate::{ControlBlock, Failure, FailureKind, Member};

const TICK: Duration = Duration::from_millis(20);

pub(crate) type Callback = Box<dyn FnMut(&ControlBlock) + Send>;

/// A rank's place in its local communicator: taken on start, and left on drop.
pub(crate) struct Watcher {
    block: Arc<ControlBlock>,
    process: &'static Process,
    /// Dropping the sender ends the thread.
    running: Option<(Sender<Callback>, JoinHandle<()>)>,
}

impl Watcher {
    /// Returns once the rank has joined. An error also fails the communicator.
    pub fn start(block: ControlBlock, process: &'static Process, member: &Member) -> Result<Self, Failure> {
        let mut watcher = Self { block: Arc::new(block), process, running: None };
        process.leave_at_exit(&watcher.block);
        match watcher.spawn(member.clone()) {
            Ok(()) => Ok(watcher),
            Err(error) => {
                let rank = watcher.block.world_rank(watcher.block.rank());
                let message = format!("{}: {error}", member.describe(rank));
                Err(watcher.block.fail(Failure::new(FailureKind::System, vec![rank], message)))
            }
        }
    }

    fn spawn(&mut self, member: Member) -> io::Result<()> {
        let (callbacks, inbox) = mpsc::channel();
        let (report, joined) = mpsc::channel();
        let block = self.block.clone();
        let body = move || {
            // SAFETY: admission gives a rank's slot to one caller, whose `ControlBlock` this one watcher has taken
            // over.
            let slot = unsafe { block.join(&member) };
            match slot {
                Ok(_held) => {
                    let _ = report.send(Ok(()));
                    watch(&block, &inbox);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let thread = with_signals_blocked(|| thread::Builder::new().name("oxccl-watcher".into()).spawn(body))
            .map_err(while_trying("start the watcher thread"))?;
        self.running = Some((callbacks, thread));
        joined.recv().map_err(io::Error::other)?
    }

    #[inline]
    pub fn control_block(&self) -> &Arc<ControlBlock> {
        &self.block
    }

    pub fn on_tick(&self, callback: Callback) {
        if let Some((callbacks, _)) = &self.running {
            let _ = callbacks.send(callback);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let running = self.running.take();
        if !self.process.is_current() {
            // A forked child has a copy of this value, but neither the rank nor the thread.
            return std::mem::forget(running);
        }
        self.block.leave();
        self.process.forget(&self.block);
        if let Some((callbacks, thread)) = running {
            drop(callbacks);
            // The callback may be the local communicator's last owner.
            if thread.thread().id() != thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}

fn watch(block: &ControlBlock, inbox: &Receiver<Callback>) {
    let mut callback = None;
    loop {
        match inbox.recv_timeout(TICK) {
            Ok(replacement) => callback = Some(replacement),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        block.report_deaths();
        // Unwinding would release the robust mutex, and hide this rank's later death.
        if callback.as_mut().is_some_and(|callback| catch_unwind(AssertUnwindSafe(|| callback(block))).is_err()) {
            callback = None;
            let message = format!("the watcher's callback panicked on {}", block.describe_rank(block.rank()));
            block.fail(Failure::new(FailureKind::System, vec![block.world_rank(block.rank())], message));
        }
    }
}
