//! Keeps background threads out of a driver that takes itself apart as the process exits.

use std::mem::ManuallyDrop;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::RwLock;

/// How long an exit waits for work that has begun, which may itself wait for a kernel.
const PATIENCE: Duration = Duration::from_secs(1);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// Read during such work, so that an exit can wait for it.
static DRIVERS: RwLock<()> = RwLock::new(());

/// Does `work` on a loaded driver, or never returns once the process exits. For threads that nothing waits for.
pub fn unless_exiting<T>(work: impl FnOnce() -> T) -> T {
    watch_for_exit();
    let at_work = DRIVERS.read();
    if IS_EXITING.load(SeqCst) {
        drop(at_work);
        loop {
            std::thread::park();
        }
    }
    work()
}

/// Does `work` on a thread of its own, unless the process exits first. Without a thread, all that it holds is leaked.
pub fn finish_in_background(work: impl FnOnce() + Send + 'static) {
    watch_for_exit();
    let work = ManuallyDrop::new(work);
    let _ = oxccl_os::spawn("oxccl-leave", move || unless_exiting(ManuallyDrop::into_inner(work)));
}

/// Whoever starts such a thread calls this first, since the process may exit before the thread runs.
pub(crate) fn watch_for_exit() {
    extern "C" fn shut_out() {
        IS_EXITING.store(true, SeqCst);
        drop(DRIVERS.try_write_for(PATIENCE));
    }
    static HOOK: Once = Once::new();
    // SAFETY: the handler touches only a static. It runs ahead of the driver's, which were registered earlier.
    HOOK.call_once(|| _ = unsafe { libc::atexit(shut_out) });
}
