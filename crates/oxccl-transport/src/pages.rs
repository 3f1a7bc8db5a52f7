//! Memory that a connection has to itself, and lets a NIC reach.

use std::io;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Pid, getpid};

use crate::Span;

pub struct Pages {
    pub span: Span,
    maker: Pid,
}

impl Pages {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), bytes, access, MapFlags::PRIVATE)? };
        let pages = Self { span: Span { address: start as usize, bytes }, maker: getpid() };
        // SAFETY: a child never uses them. Were they shared with it, the NIC could be left with the child's copy.
        unsafe { mm::madvise(start, bytes, Advice::LinuxDontFork)? };
        Ok(pages)
    }

    pub fn at(&self, offset: usize) -> usize {
        self.span.address + offset
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if getpid() == self.maker {
            // SAFETY: the mapping is ours, and its owner has had the NIC let go of it.
            let _ = unsafe { mm::munmap(self.span.address as _, self.span.bytes) };
        }
    }
}
