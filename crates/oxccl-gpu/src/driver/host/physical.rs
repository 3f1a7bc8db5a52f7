//! Physical memory: an anonymous file, with one byte past its end that names the owning device.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Weak};

use rustix::fs::{MemfdFlags, memfd_create};

use super::GRANULARITY;
use crate::driver::{DriverError, FabricHandle, Physical, Result};

const JUNK_SPAN: usize = 256 << 10;
static JUNK: [u8; JUNK_SPAN] = [0xa5; JUNK_SPAN];

pub(super) struct Allocation {
    pub file: File,
    pub len: usize,
    pub owner: usize,
    /// Whether it stands for memory from `cudaMalloc`, which has no physical handle to export.
    pub is_plain: bool,
}

impl Allocation {
    /// Junk covers both ends and a page of every span between: all of it would cost a page fault for each 4 KiB.
    pub fn create(len: usize, owner: usize) -> io::Result<Self> {
        let file = File::from(memfd_create("oxccl-host-device", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&[owner as u8], len as u64)?;
        let end = &JUNK[..len.min(JUNK_SPAN)];
        file.write_all_at(end, 0)?;
        file.write_all_at(end, (len - end.len()) as u64)?;
        for offset in (JUNK_SPAN..len).step_by(JUNK_SPAN.max(len / 256 / JUNK_SPAN * JUNK_SPAN)) {
            file.write_all_at(&JUNK[..4096], offset as u64)?;
        }
        Ok(Self { file, len, owner, is_plain: false })
    }

    /// What lets any process [open](Self::open) it, while this one has it.
    pub fn name(&self) -> io::Result<FabricHandle> {
        Ok([std::process::id().into(), self.file.as_raw_fd() as u64, self.file.metadata()?.ino(), 0, 0, 0, 0, 0])
    }

    pub fn open(&[process, descriptor, inode, ..]: &FabricHandle) -> io::Result<File> {
        let file = File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"))?;
        if file.metadata()?.ino() == inode { Ok(file) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    pub fn import(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        let file = File::from(descriptor.try_clone_to_owned()?);
        let size = file.metadata()?.len() as usize;
        if size % GRANULARITY != 1 {
            return Err(io::Error::other("the descriptor is not exported device memory"));
        }
        let (len, mut owner) = (size - 1, [0]);
        file.read_exact_at(&mut owner, len as u64)?;
        Ok(Self { file, len, owner: owner[0].into(), is_plain: false })
    }
}

#[derive(Default)]
pub(super) struct Handles {
    last: u64,
    live: BTreeMap<u64, Arc<Allocation>>,
    /// Handles to one allocation share a descriptor, or 64 threads that import from each other would run out.
    by_inode: BTreeMap<u64, Weak<Allocation>>,
}

impl Handles {
    pub fn adopt(&mut self, allocation: Allocation) -> io::Result<Physical> {
        let inode = allocation.file.metadata()?.ino();
        let allocation = self.by_inode.get(&inode).and_then(Weak::upgrade).unwrap_or_else(|| {
            self.by_inode.retain(|_, known| known.strong_count() > 0);
            Arc::new(allocation)
        });
        self.by_inode.insert(inode, Arc::downgrade(&allocation));
        Ok(self.retain(allocation))
    }

    pub fn retain(&mut self, allocation: Arc<Allocation>) -> Physical {
        self.last += 1;
        self.live.insert(self.last, allocation);
        Physical(self.last)
    }

    pub fn get(&self, physical: Physical) -> Result<Arc<Allocation>> {
        let allocation = self.live.get(&physical.0).cloned();
        allocation.ok_or_else(|| DriverError(format!("there is no physical memory with handle {}", physical.0)))
    }

    pub fn release(&mut self, physical: Physical) -> Result<()> {
        self.get(physical).map(|_| drop(self.live.remove(&physical.0)))
    }
}
