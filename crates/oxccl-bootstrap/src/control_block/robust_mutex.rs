//! A robust mutex that only its rank ever locks. The kernel marks it when the holding thread dies, which comes before
//! the process's descriptors are closed, and has nothing to do with who else inherited them.

use std::cell::UnsafeCell;
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};

/// Which 32-bit word of a `pthread_mutex_t` is the futex: part of each C library's stable ABI.
const FUTEX_WORD: usize = if cfg!(target_env = "musl") { 1 } else { 0 };
const FUTEX_OWNER_DIED: u32 = 1 << 30;

#[repr(C)]
pub(crate) struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: a pthread mutex is made to be shared, and other threads only load its futex word atomically.
unsafe impl Sync for RobustMutex {}

/// Releases the robust mutex when dropped, on the thread that took it.
pub(crate) struct Held<'a>(&'a RobustMutex, PhantomData<*const ()>);

impl RobustMutex {
    /// # Safety
    /// At most one call for a robust mutex, over all processes, and the result must be dropped.
    pub unsafe fn hold(&self) -> io::Result<Held<'_>> {
        let check = |code| if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) };
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised before use, and the caller promises that the mutex is unused.
        unsafe {
            check(libc::pthread_mutexattr_init(attributes))?;
            let made = check(libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED))
                .and_then(|()| check(libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST)))
                .and_then(|()| check(libc::pthread_mutex_init(self.0.get(), attributes)));
            libc::pthread_mutexattr_destroy(attributes);
            made?;
            check(libc::pthread_mutex_lock(self.0.get()))?;
        }
        Ok(Held(self, PhantomData))
    }

    /// Whether the holder died. It reads the mark and does not try the lock, so it works on a read-only mapping.
    pub fn has_owner_died(&self) -> bool {
        // SAFETY: the word is inside the mutex and aligned, and libc and the kernel change it as a whole.
        let futex = unsafe { AtomicU32::from_ptr(self.0.get().cast::<u32>().add(FUTEX_WORD)) };
        futex.load(Ordering::Acquire) & FUTEX_OWNER_DIED != 0
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread locked the mutex, as `Held` cannot be sent.
        unsafe { libc::pthread_mutex_unlock(self.0.0.get()) };
    }
}
