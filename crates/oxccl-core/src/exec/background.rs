//! The thread that runs a communicator's calls while the program computes.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex};

type Closure = Box<dyn FnOnce() + Send>;

/// A communicator's background thread, which starts with its first job and ends with the communicator.
#[derive(Default)]
pub struct Background {
    thread: OnceLock<(ThreadId, Sender<Closure>)>,
    unfinished: AtomicUsize,
    finishing: Mutex<()>,
    finished: Condvar,
}

impl Background {
    /// Keeps a call behind the jobs that were started before it.
    #[inline(always)]
    pub fn wait_until_idle(&self) {
        if self.unfinished.load(Acquire) != 0 {
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        if self.thread.get().is_some_and(|(own, _)| *own != thread::current().id()) {
            self.finished.wait_while(&mut self.finishing.lock(), |()| self.unfinished.load(Acquire) != 0);
        }
    }

    /// Runs `closure`, which must call [`Self::finish_job`], after those pushed before.
    pub fn push(&self, closure: Closure) {
        let (_, closures) = self.thread.get_or_init(|| {
            let (sender, closures) = channel::<Closure>();
            (thread::spawn(move || closures.into_iter().for_each(|closure| closure())).thread().id(), sender)
        });
        self.unfinished.fetch_add(1, Release);
        closures.send(closure).expect("the thread outlives its sender");
    }

    /// Lets the calls that wait behind the running job go on.
    pub fn finish_job(&self) {
        let _guard = self.finishing.lock();
        self.unfinished.fetch_sub(1, Release);
        self.finished.notify_all();
    }
}
