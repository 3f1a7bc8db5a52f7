//! GIN for kernels that were built with NVIDIA's headers, which take the proxy for NCCL's own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_bootstrap::Failure;
use oxccl_gpu::Engine;
use oxccl_gpu::device_api::{DevComm, PinnedPages};
use oxccl_proxy::{NvidiaRings, NvidiaShape, NvidiaSignals, Proxy, Queue, place};

use crate::access::reach::GinType;

/// NCCL's own depth, and the pinned memory beyond which rings get shorter than that.
const MOST_DEPTH: usize = 256;
const RING_BYTES: usize = 64 << 20;
const LEAST_DEPTH: usize = 8;
/// The words of an `ncclGinProxyGpuCtx_t` in the newest release.
const CONTEXT_WORDS: usize = 10;

/// The contexts' memory. On the GPU it is each one's description, signals, their offsets and shadows, and the indices
/// that kernels keep for each peer.
#[derive(Hash)]
pub struct NvidiaPlan {
    release: u32,
    contexts: usize,
    signals: usize,
    shape: NvidiaShape,
}

impl NvidiaPlan {
    pub fn new(release: u32, ranks: usize, contexts: usize, depth: usize, [signals, counters]: [usize; 2]) -> Self {
        let fitting = RING_BYTES / contexts / NvidiaShape { ranks, depth: 1, counters }.done();
        let depth = depth.min(MOST_DEPTH).min(1 << fitting.max(LEAST_DEPTH).ilog2());
        Self { release, contexts, signals, shape: NvidiaShape { ranks, depth, counters } }
    }

    /// What it needs among the resources.
    pub fn bytes(&self) -> usize {
        self.signals
            .saturating_mul(3)
            .saturating_add(CONTEXT_WORDS + 2 * self.shape.ranks)
            .saturating_mul(8 * self.contexts)
    }

    /// Lays the contexts out at `offset` in the resources of `comm`, and hands their queues to the proxy.
    pub fn connect(
        &self,
        engine: &Engine,
        proxy: &Proxy,
        offset: usize,
        comm: &mut DevComm,
    ) -> Result<Vec<NvidiaRings>, Failure> {
        let (&Self { contexts, signals, shape, .. }, ranks) = (self, self.shape.ranks);
        let pages = Arc::new(PinnedPages::take(engine.device(), contexts * shape.bytes())?);
        pages.words().iter().for_each(|word| word.store(0, Relaxed));
        let array =
            |number: usize, context| offset + 8 * (contexts * (CONTEXT_WORDS + number * signals) + context * signals);
        let (resources, are_overwritten) = (comm.resources, self.release < 23007);
        let on_gpu = |offset: usize| resources + offset as u64;
        let (mut descriptions, mut all_rings) = (Vec::new(), Vec::new());
        for context in 0..contexts {
            let start = context * shape.bytes();
            let (pinned, indices) =
                (|offset| pages.address() + (start + offset) as u64, array(3, 0) + 16 * ranks * context);
            let description: [u64; CONTEXT_WORDS] = [
                (ranks | shape.depth << 32) as u64,
                pinned(0),
                // The slots that have been taken and those known to be consumed.
                on_gpu(indices),
                pinned(shape.consumed()),
                pinned(shape.counters()),
                on_gpu(array(0, context)),
                on_gpu(array(1, context)),
                // The last get that was issued, and the last that is known to have landed.
                on_gpu(indices + 8 * ranks),
                on_gpu(indices + 12 * ranks),
                // A signal vouches for no other rank's puts.
                0,
            ];
            let words = if are_overwritten { 6 } else { CONTEXT_WORDS - usize::from(self.release < 23200) };
            descriptions.extend(&description[..words]);
            let (first, count) = (place(comm.resource_key, array(0, context)), signals as u64);
            // SAFETY: the pages are zeroed, have room for each context, and are kept by the rings.
            unsafe {
                let rings = NvidiaRings::new(pages.words().as_ptr() as usize + start, shape, pages.clone());
                let signals = NvidiaSignals { first, count, are_overwritten };
                proxy.add_queue(Queue::of_nvidia(comm.resource_key, rings.clone(), pinned(0), signals));
                all_rings.push(rings);
            }
        }
        // SAFETY: the resources have room for them.
        unsafe { engine.write::<u64>(on_gpu(offset), &descriptions) }?;
        (comm.connections, comm.connection_types[0]) = (1, GinType::Proxy as u8);
        (comm.connection_handles[0], comm.signal_shadows) = (on_gpu(offset), on_gpu(array(2, 0)));
        Ok(all_rings)
    }
}
