//! One-sided calls to ranks on other hosts, which go through the proxies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_bootstrap::Failure;
use oxccl_gpu::device_api::{
    DESCRIPTOR_WORDS, Descriptor, PinnedPages, ProxyKernels, QUEUE_COUNTS_BYTES, QUEUE_DONE, RemoteCall,
};
use oxccl_gpu::driver::Stream;
use oxccl_gpu::{Allocation, Engine, SIGNALS};
use oxccl_os::SharedMemory;

use crate::health::waits::Waiter;
use crate::memory::Span;
use crate::memory::windows::OwnKey;
use oxccl_proxy::{Carrier, KernelsExpected, Proxy, Queue, REHEARSAL_BYTES, Region, place};

const DEPTH: usize = 256;

/// Signals arrive in a window of the library's own, one for calls on the host and one for those in streams.
fn key(on_gpu: bool) -> u64 {
    if on_gpu { OwnKey::GpuSignals } else { OwnKey::HostSignals }.key()
}

/// Who waits for the signal at a place, if it is one of these.
pub fn waiter_of(signal: u64) -> Option<Waiter> {
    let is_for = |on_gpu| (place(key(on_gpu), 0)..place(key(on_gpu) + 1, 0)).contains(&signal);
    is_for(false).then_some(Waiter::Thread).or(is_for(true).then_some(Waiter::Kernel))
}

fn offset(sender: usize, signal: usize) -> usize {
    8 * (sender * SIGNALS + signal)
}

pub struct RemoteSignals {
    rank: usize,
    /// The bytes of a word for each sender and signal.
    table_bytes: usize,
    _arrived: SharedMemory,
    /// How often calls on the host have waited for each signal, by its place.
    awaited: BTreeMap<u64, u64>,
    gpu: Option<OnGpu>,
}

struct OnGpu {
    kernels: ProxyKernels,
    /// The signals that have arrived, those that have been awaited, and the queue's counts.
    memory: Allocation,
    ring: Arc<PinnedPages>,
    /// The proxy gets the queue at the first call, since it must wake up often from then on.
    expected: Option<KernelsExpected>,
}

/// Zeroed room for `count` rings.
pub fn new_rings(engine: &Engine, count: usize, depth: usize) -> Result<Arc<PinnedPages>, Failure> {
    let pages = PinnedPages::take(engine.device(), 8 * DESCRIPTOR_WORDS * depth * count)?;
    pages.words().iter().for_each(|word| word.store(0, Relaxed));
    Ok(Arc::new(pages))
}

/// The proxy's end of ring `number` of those in `rings`, whose count of descriptors done is at `done`.
///
/// # Safety
/// That ring must be there, and the count must be in the region `owner` or last as long.
pub unsafe fn queue_in(
    rings: &Arc<PinnedPages>,
    number: usize,
    depth: usize,
    owner: u64,
    carrier: Carrier,
    done: u64,
) -> Queue {
    let ring = rings.words()[number * depth * DESCRIPTOR_WORDS..].as_ptr() as usize;
    // SAFETY: passed on from the caller.
    unsafe { Queue::of_region(owner, carrier, ring, depth, done, rings.clone()) }
}

impl RemoteSignals {
    /// The result must outlive the proxy.
    pub fn new(proxy: &Proxy, rank: usize, size: usize, engine: Option<&Engine>) -> Result<Self, Failure> {
        let table_bytes = offset(size, 0);
        let arrived = SharedMemory::create(table_bytes)?;
        let add_region = |address, on_gpu| {
            // SAFETY: the memory is that long, and is kept in the result.
            let region =
                unsafe { Region::window(oxccl_proxy::Span { address, bytes: table_bytes }, on_gpu, Vec::new()) };
            proxy.add_region(key(on_gpu), region);
        };
        let on_gpu = |engine: &Engine| {
            let (kernels, ring) = (ProxyKernels::load(engine)?, new_rings(engine, 1, DEPTH)?);
            let bytes = 2 * table_bytes + QUEUE_COUNTS_BYTES;
            let memory = Allocation::coherent(engine.device(), bytes + REHEARSAL_BYTES)?;
            // SAFETY: the allocation is that long.
            unsafe {
                engine.clear(memory.address(), bytes)?;
                proxy.rehearse(memory.address() + bytes as u64)?;
            }
            add_region(memory.address() as usize, true);
            Ok::<_, Failure>(OnGpu { kernels, memory, ring, expected: None })
        };
        let gpu = engine.map(on_gpu).transpose()?;
        add_region(arrived.as_ptr().addr(), false);
        Ok(Self { rank, table_bytes, _arrived: arrived, awaited: BTreeMap::new(), gpu })
    }

    /// Describes a put to a place in `peer`'s window.
    pub fn put(&self, peer: usize, input: Span, remote: u64, signal: usize, on_gpu: bool) -> Descriptor {
        Descriptor {
            flags: Descriptor::PUT_FROM_ADDRESS | Descriptor::RAISES_SIGNAL,
            peer: peer as u32,
            remote,
            local: input.address as u64,
            bytes: input.bytes as u64,
            signal: place(key(on_gpu), offset(self.rank, signal)),
            addend: 1,
            counter: 0,
        }
    }

    /// Describes a wait for `count` more of a signal.
    pub fn wait(&self, peer: usize, signal: usize, count: usize, on_gpu: bool) -> Descriptor {
        let local = self.gpu.as_ref().map_or(0, |gpu| gpu.memory.address()) + offset(peer, signal) as u64;
        let (remote, signal) = (local + self.table_bytes as u64, place(key(on_gpu), offset(peer, signal)));
        Descriptor {
            flags: Descriptor::AWAITS,
            peer: peer as u32,
            remote,
            local,
            signal,
            addend: count as u64,
            ..Descriptor::default()
        }
    }

    /// Enqueues puts or waits in a stream, or else runs them.
    ///
    /// # Safety
    /// The puts' inputs and the stream must be valid until the calls have run.
    pub unsafe fn issue(
        &mut self,
        proxy: &Proxy,
        descriptors: &[Descriptor],
        in_stream: Option<(&mut Engine, Stream)>,
    ) -> Result<(), Failure> {
        if let Some(((engine, stream), gpu)) = in_stream.zip(self.gpu.as_mut()) {
            let counts = gpu.memory.address() + 2 * self.table_bytes as u64;
            if gpu.expected.is_none() {
                // SAFETY: the room for rehearsals follows the counts, and this outlives the proxy.
                unsafe {
                    proxy.stage_for_kernels(counts + QUEUE_COUNTS_BYTES as u64)?;
                    proxy.add_queue(queue_in(
                        &gpu.ring,
                        0,
                        DEPTH,
                        key(true),
                        Carrier::OneSided,
                        counts + QUEUE_DONE as u64,
                    ));
                }
                gpu.expected = Some(proxy.handle().expect_kernels());
            }
            let queue = [counts, gpu.ring.address(), DEPTH as u64];
            // SAFETY: the queue is kept with the engine's graphs, and the caller vouches for the rest.
            return Ok(unsafe { gpu.kernels.enqueue(engine, RemoteCall { queue, descriptors, stream }) }?);
        }
        if descriptors.iter().all(|call| call.kind() != Descriptor::AWAITS) {
            // SAFETY: the caller vouches for the inputs.
            return unsafe { proxy.put_one_sided(descriptors) };
        }
        descriptors.iter().try_for_each(|wait| {
            let count = self.awaited.entry(wait.signal).or_default();
            *count += wait.addend;
            proxy.wait_for_signal(wait.peer as usize, wait.signal, *count)
        })
    }
}
