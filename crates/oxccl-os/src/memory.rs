//! Anonymous memory that several processes map.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::while_trying;

const HUGE_PAGE: usize = 2 << 20;
/// The access of an ordinary mapping.
pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// One mapping of a region that starts zeroed, takes up memory only where it is touched, and is gone with its last
/// user.
#[derive(Debug)]
pub struct SharedMemory {
    start: *mut u8,
    len: usize,
    descriptor: Option<OwnedFd>,
}

// SAFETY: a mapping belongs to no thread, and this type never reads or writes through its pointer.
unsafe impl Send for SharedMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes and maps a region of `len` bytes, at least one.
    pub fn create(len: usize) -> io::Result<Self> {
        let file = create_file("oxccl-memory", len)?;
        let mut memory = Self::map(file.as_fd(), READ_WRITE)?;
        memory.descriptor = Some(file);
        Ok(memory)
    }

    /// Maps all of the region behind `fd`, and closes `fd`.
    pub fn open(fd: OwnedFd) -> io::Result<Self> {
        Self::map(fd.as_fd(), READ_WRITE)
    }

    /// Maps all of the region behind `file`.
    pub fn map(file: BorrowedFd<'_>, access: ProtFlags) -> io::Result<Self> {
        let len = usize::try_from(fstat(file)?.st_size).map_err(io::Error::other)?;
        // SAFETY: the kernel picks a free address, so no existing memory is affected.
        let start = unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }
            .map_err(while_trying(&format!("map {len} bytes of shared memory")))?;
        if len >= HUGE_PAGE {
            // SAFETY: the range was just mapped, and this advice leaves its contents alone.
            // Kernels without huge pages refuse it, which only costs speed.
            let _ = unsafe { madvise(start, len, Advice::LinuxHugepage) };
        }
        Ok(Self { start: start.cast(), len, descriptor: None })
    }

    /// The first byte, aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The region as words, for one that is only ever used atomically.
    #[inline]
    pub fn words(&self) -> &[std::sync::atomic::AtomicU64] {
        // SAFETY: the mapping is aligned, initialised and that long; other access to it takes `unsafe` of its own.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / 8) }
    }

    /// The size in bytes.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Asks that the pages of a part, which starts on a page, lie on a NUMA node, whichever process touches them first.
    pub fn prefer_node(&self, part: std::ops::Range<usize>, node: usize) -> io::Result<()> {
        assert!(part.end <= self.len, "the part lies within the region");
        let mut mask = vec![0u64; node / 64 + 1];
        mask[node / 64] = 1 << (node % 64);
        let (start, bits) = (self.start.wrapping_add(part.start), 64 * mask.len() + 1);
        // SAFETY: the range is mapped, the mask has all but the last of those bits, and no content changes.
        let result =
            unsafe { libc::syscall(libc::SYS_mbind, start, part.len(), libc::MPOL_PREFERRED, mask.as_ptr(), bits, 0) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Gives this mapping a copy of its content that no other reaches. This process's threads may go on using it
    /// meanwhile. The region must be from [`create`](Self::create). A second call would bring back the shared content.
    pub fn make_private(&self) -> io::Result<()> {
        let file = self.descriptor().expect("the region was created here");
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: in one step, it replaces this mapping by one with the same content.
        unsafe { mmap(self.start.cast(), self.len, READ_WRITE, flags, file, 0) }
            .map_err(while_trying("remap shared memory"))?;
        for at in (0..self.len).step_by(rustix::param::page_size()) {
            // SAFETY: the byte is mapped, and keeps its value. Only a write makes the kernel copy a page.
            unsafe { AtomicU8::from_ptr(self.start.add(at)) }.fetch_add(std::hint::black_box(0), Relaxed);
        }
        Ok(())
    }

    /// What others [`open`](Self::open); only a region from [`create`](Self::create) has it.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.as_ref().map(AsFd::as_fd)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` got, and it is unmapped only here.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// Makes a zeroed anonymous file. `name` shows only under /proc.
pub fn create_file(name: &str, len: usize) -> io::Result<OwnedFd> {
    let create = || {
        if len == 0 {
            return Err(rustix::io::Errno::INVAL);
        }
        let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::io::retry_on_intr(|| ftruncate(&file, len as u64))?;
        // Shrinking would turn peers' accesses into SIGBUS. Nothing here does it, so a sandbox without seals is fine.
        let _ = fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW);
        Ok(file)
    };
    create().map_err(while_trying(&format!("create {len} bytes of shared memory")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preferred_node_holds_for_its_part_in_every_mapping() {
        let (page, memory) = (rustix::param::page_size(), SharedMemory::create(1 << 20).unwrap());
        memory.prefer_node(page..2 * page, 0).unwrap();
        let other = SharedMemory::map(memory.descriptor().unwrap(), READ_WRITE).unwrap();
        let policy_at = |offset| {
            const OF_ADDRESS: usize = 2;
            let (mut policy, address) = (-1, other.as_ptr().wrapping_add(offset));
            // SAFETY: the call fills one int.
            unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, 0usize, 0usize, address, OF_ADDRESS) };
            policy
        };
        assert_eq!([0, page].map(policy_at), [libc::MPOL_DEFAULT, libc::MPOL_PREFERRED]);
    }
}
