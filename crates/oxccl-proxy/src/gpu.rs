//! All that the proxy needs of a GPU, for memory there that no transport reaches.

use std::sync::Arc;

use oxccl_bootstrap::Failure;

/// The owner of some memory, held for as long as that is in use.
pub type Keep = Arc<dyn Send + Sync>;

/// The device memory that [`Proxy::rehearse`](crate::Proxy::rehearse) needs.
pub const REHEARSAL_BYTES: usize = 8192;

/// Host memory that the GPU reaches, with any content.
pub struct Pinned {
    /// Its first byte, for the host and for copies.
    pub on_host: u64,
    /// The same, for a stream's writes.
    pub on_gpu: u64,
    /// Its owner.
    pub keep: Keep,
}

/// A rank's GPU.
pub trait Gpu: Send + Sync {
    /// Gives the calling thread over to it for good.
    fn adopt_thread(&self);
    /// At least `bytes`, aligned to a page.
    fn pin(&self, bytes: usize) -> Result<Pinned, Failure>;
    /// A new stream, for work that running kernels wait for.
    fn stream(&self) -> Result<Box<dyn CopyStream>, Failure>;
    /// One that also goes on while the program waits in the driver, if that takes another. It costs much GPU memory,
    /// and serves only windows that [belong to no context](crate::Region::in_context).
    fn stream_apart(&self) -> Result<Option<Box<dyn CopyStream>>, Failure> {
        Ok(None)
    }
}

/// Operations that a GPU carries out in order. Dropping it waits for them.
///
/// # Safety
/// The ranges that the unsafe methods name must be valid until their operations have ended.
#[allow(clippy::missing_safety_doc)]
pub trait CopyStream: Send {
    /// Enqueues a copy between any two addresses.
    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<(), Failure>;
    /// Enqueues a copy from pinned memory to the GPU, which stays out of the queues of kernels.
    unsafe fn upload(&mut self, to: u64, from: u64, bytes: usize) -> Result<(), Failure>;
    /// Enqueues a write of a whole word. Whoever sees it also sees all that came before.
    unsafe fn write(&mut self, to: u64, value: u64) -> Result<(), Failure>;
    /// Waits for all so far. It is never on the path of data.
    fn drain(&mut self) -> Result<(), Failure>;
}

/// Does one of everything that a stream will do for kernels. A driver may load code or allocate at a first use, which
/// could later wait for the very kernel that waits for the copy. An upload comes last, so that writes follow it.
///
/// # Safety
/// `scratch` on the GPU, and `pinned` by its two addresses, must both have [`REHEARSAL_BYTES`] that nothing else uses.
pub unsafe fn rehearse(
    stream: &mut dyn CopyStream,
    scratch: u64,
    pinned: [u64; 2],
    only_stages: bool,
) -> Result<(), Failure> {
    let half = REHEARSAL_BYTES / 2;
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        for (skew, bytes) in [(0, half), (1, half - 3), (0, 8)] {
            if !only_stages {
                stream.copy(scratch + half as u64 + skew, scratch, bytes)?;
            }
            stream.copy(pinned[0], scratch + skew, bytes)?;
            stream.upload(scratch + skew, pinned[0], bytes)?;
        }
        stream.write(pinned[1], 0)?;
        stream.write(scratch, 0)?;
    }
    stream.drain()
}
