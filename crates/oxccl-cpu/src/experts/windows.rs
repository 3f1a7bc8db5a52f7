//! The memory that one call works on.

use oxccl_plan::experts::ExpertPlan;

/// The ranks' windows, in one call.
#[derive(Clone, Copy)]
pub struct ExpertWindows<'a> {
    /// It has one block.
    pub plan: &'a ExpertPlan,
    /// Every rank's window, or zero for those on other hosts.
    pub starts: &'a [usize],
    /// Counts the buffer's calls.
    pub number: u32,
}

/// Bytes at an address, for an offset in the window of a rank on another host.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ExpertPut {
    pub peer: usize,
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

impl ExpertWindows<'_> {
    pub(super) fn own(&self) -> usize {
        self.starts[self.plan.rank]
    }

    pub(super) fn area_shift(&self) -> usize {
        self.number as usize % 2 * self.plan.area_bytes
    }

    /// Where in a window `sender` leaves the number of the dispatch that it combines.
    pub fn stamp_from(&self, sender: usize) -> usize {
        (self.number as usize % 2 * self.starts.len() + sender) * ExpertPlan::SIGNAL_BYTES
    }
}

/// # Safety
/// The elements must be valid and aligned, unless there are none, and nothing else may write them meanwhile.
pub(super) unsafe fn elements<'a, T>(address: usize, len: usize) -> &'a [T] {
    // SAFETY: passed on from the caller.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const T, len) } }
}

/// Empty for a buffer that was left out.
///
/// # Safety
/// As for [`elements`], and nothing else may read them either.
pub(super) unsafe fn elements_mut<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    // SAFETY: passed on from the caller.
    if address == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) } }
}

/// # Safety
/// Both ranges must be valid, and apart.
pub(super) unsafe fn copy(to: usize, from: usize, bytes: usize) {
    // SAFETY: passed on from the caller.
    unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) }
}
