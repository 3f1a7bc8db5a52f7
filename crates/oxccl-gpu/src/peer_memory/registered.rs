//! Buffers that one rank registers by itself. Kernels find them as they do windows.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::driver::{self, Address, Device, Reaped, unless_exiting};
use crate::launch::Engine;
use crate::launch::drain::poll;
use crate::memory::allocation::Range;
use crate::peer_memory::window::find_backing;

/// This rank's mapping of the allocation that holds a peer's buffer. Dropping it waits for nothing.
pub struct PeerBuffer {
    /// Where the allocation starts.
    pub start: Address,
    /// Unmapping may wait for running kernels.
    _range: Reaped<Range>,
}

impl PeerBuffer {
    /// Maps the `len` bytes that [`Engine::export_buffer`] has exported. It never returns once the process exits.
    pub fn map(device: &Arc<dyn Device>, descriptor: BorrowedFd<'_>, len: usize) -> driver::Result<Self> {
        unless_exiting(|| {
            let mut range = Range::reserve(device, len)?;
            range.import(0, len, descriptor)?;
            Ok(Self { start: range.at(0), _range: Reaped::new(range) })
        })
    }
}

impl Engine {
    /// A descriptor of the allocation that holds `len` bytes at `address`, and where that lies; or why there is none.
    pub fn export_buffer(&self, address: Address, len: usize) -> Result<(OwnedFd, std::ops::Range<Address>), String> {
        let backing = find_backing(&*self.device, address, len).map_err(|error| error.0)?;
        let (own, backing) = backing.ok_or("it is not within one allocation from ncclMemAlloc")?;
        Ok((own.export().map_err(|error| error.0)?, backing.start..backing.start + backing.len as u64))
    }

    /// Tells the kernels where every rank sees the buffer in `slot`, which no call may be using.
    pub fn show_buffer(&mut self, slot: usize, views: Vec<Address>, patience: Duration) -> Result<(), String> {
        self.write_views(slot, views).map_err(|error| error.0)?;
        // A driver can queue the write behind a kernel that waits for a peer.
        // SAFETY: the stream is live.
        let is_idle = || unsafe { self.device.is_idle(self.stream.handle) };
        match poll(Some(Instant::now() + patience), is_idle).map_err(|error| error.0)? {
            true => Ok(()),
            false => Err(format!("the GPU did not do a small copy within {patience:?}")),
        }
    }
}
