//! The process's worker threads. Jobs wait for one another, so each gets a thread at once and the pool has no limit.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::{Condvar, Mutex};

type Closure = Box<dyn FnOnce() + Send>;

struct Pool {
    closures: VecDeque<Closure>,
    idle: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { closures: VecDeque::new(), idle: 0 });
static POSTED: Condvar = Condvar::new();

pub(super) fn spawn(closure: impl FnOnce() + Send + 'static) {
    let mut pool = POOL.lock();
    pool.closures.push_back(Box::new(closure));
    let has_worker = pool.closures.len() <= pool.idle;
    pool.idle += usize::from(!has_worker);
    drop(pool);
    if has_worker {
        POSTED.notify_one();
    } else {
        std::thread::Builder::new().name("oxccl-host-gpu".into()).spawn(work).expect("a worker thread starts");
    }
}

fn work() {
    let mut pool = POOL.lock();
    loop {
        let Some(closure) = pool.closures.pop_front() else {
            POSTED.wait(&mut pool);
            continue;
        };
        pool.idle -= 1;
        drop(pool);
        // Whoever waits for this job would otherwise hang.
        if catch_unwind(AssertUnwindSafe(closure)).is_err() {
            std::process::abort();
        }
        pool = POOL.lock();
        pool.idle += 1;
    }
}
