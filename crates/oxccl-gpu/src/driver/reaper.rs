//! A thread that drops values where dropping them in place is forbidden, or would wait for running kernels.

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::sync::mpsc::{self, Sender};

use parking_lot::Mutex;

use super::{DriverError, Result, unless_exiting, watch_for_exit};

/// A value that goes to the reaper when it is let go.
pub(super) struct Kept {
    value: Box<dyn Send>,
    reaper: Sender<Box<dyn Send>>,
}

impl Kept {
    pub fn new(value: Box<dyn Send>) -> Result<Self> {
        Ok(Self { value, reaper: reaper()? })
    }

    pub fn let_go(self) {
        // If a panic has ended the reaper, a leak is better than a drop here.
        let _ = self.reaper.send(self.value).map_err(std::mem::forget);
    }

    /// For a graph's user object, with [`let_go`] as its destructor, in which drivers forbid their own calls.
    pub fn into_raw(self) -> *mut c_void {
        Box::into_raw(Box::new(self)).cast()
    }
}

/// # Safety
///
/// `kept` is from [`Kept::into_raw`], and is not used again.
pub(super) unsafe extern "C" fn let_go(kept: *mut c_void) {
    // SAFETY: the caller vouches for the box.
    unsafe { Box::from_raw(kept.cast::<Kept>()) }.let_go();
}

/// Dropping it waits for nothing: the reaper drops the value. Without a reaper it is leaked.
pub struct Reaped<T: Send + 'static>(Option<T>);

impl<T: Send> Reaped<T> {
    /// Holds `value` until then.
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Reaped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes the value")
    }
}

impl<T: Send> DerefMut for Reaped<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only a drop takes the value")
    }
}

impl<T: Send> Drop for Reaped<T> {
    fn drop(&mut self) {
        let value = Box::new(self.0.take());
        match reaper() {
            Ok(reaper) => Kept { value, reaper }.let_go(),
            Err(_) => std::mem::forget(value),
        }
    }
}

fn reaper() -> Result<Sender<Box<dyn Send>>> {
    static REAPER: Mutex<Option<Sender<Box<dyn Send>>>> = Mutex::new(None);
    let mut reaper = REAPER.lock();
    if let Some(sender) = &*reaper {
        return Ok(sender.clone());
    }
    let (sender, values) = mpsc::channel();
    watch_for_exit();
    oxccl_os::spawn("oxccl-reaper", move || values.into_iter().for_each(|value| unless_exiting(|| drop(value))))
        .map_err(|error| DriverError(format!("cannot start the thread that frees GPU resources: {error}")))?;
    Ok(reaper.insert(sender).clone())
}
