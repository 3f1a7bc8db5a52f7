//! Puts into a peer's window, and waits for their signals.

use oxccl_plan::{Call, Collective, DataType, MAX_RANKS};

use crate::driver::{Address, Result, Stream};
use crate::kernels::RANK_THREADS;
use crate::launch::Engine;
use crate::layout::{PutArgs, WaitArgs};

impl Engine {
    /// Enqueues a copy to where this rank maps `peer`'s window in `slot`, followed by one of `peer`'s signals.
    ///
    /// # Safety
    /// `stream` must be live, both ranges valid until the call has run, and `signal` below [`crate::SIGNALS`].
    pub unsafe fn enqueue_put(
        &mut self,
        [from, to]: [Address; 2],
        bytes: usize,
        [peer, slot]: [usize; 2],
        signal: usize,
        stream: Stream,
    ) -> Result<()> {
        let blocks = bytes.div_ceil(self.domain.costs.channel_bytes).clamp(1, self.geometry.channels());
        let (bytes, peer, signal, slot) = (bytes as u64, peer as u32, signal as u16, slot as u16);
        let argument = |comm| PutArgs { comm, from, to, bytes, peer, signal, slot };
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe { self.launch(self.kernels.put, [blocks, self.device.info().block_threads], stream, argument) }
    }

    /// Holds `stream` until each rank has raised `signal` as many more times as `counts` says.
    ///
    /// # Safety
    /// `stream` must be live, and `signal` below [`crate::SIGNALS`].
    pub unsafe fn enqueue_wait(&mut self, counts: [u32; MAX_RANKS], signal: usize, stream: Stream) -> Result<()> {
        let call = Call::new(Collective::WaitSignal, 0, DataType::U8).fingerprint().0;
        let argument = |comm| WaitArgs { comm, call, signal: signal as u64, counts };
        // SAFETY: as above.
        unsafe { self.launch(self.kernels.wait, [1, RANK_THREADS], stream, argument) }
    }
}
