//! A communicator's windows as the NICs know them: the keys for kernels, and why a kernel has refused a request.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::device_api::{Descriptor, PinnedPages, RegisteredPart, dma_buf_around};
use oxccl_gpu::driver::Device;
use oxccl_gpu::{Allocation, Engine, MAX_WINDOWS};
use oxccl_transport::Span;
use oxccl_transport::verbs::mlx5::{Mlx5, Registration};
use parking_lot::Mutex;

use crate::config::log::logged;
use crate::memory::windows::WindowId;
use crate::port::remote_signals::queue_in;
use oxccl_proxy::{Carrier, Miss, Queue, lack_of_queues, peer_of, split};

/// Every rank's part and this rank's registration, or why the NICs cannot reach the window.
pub type Entry = Result<(Vec<RegisteredPart>, Registration), String>;

/// There is one from a communicator's first use of GDA on.
pub struct Registry {
    pub nic: &'static Mlx5,
    /// By the windows' keys.
    entries: Arc<Mutex<BTreeMap<u64, Entry>>>,
    /// For kernels: a row of parts for each slot, which is zero unless the NICs reach its window.
    table: Allocation,
    row_bytes: usize,
}

impl Registry {
    /// One without any window.
    pub fn new(nic: &'static Mlx5, engine: &Engine, ranks: usize) -> Result<Self, Failure> {
        // Rows share no cache line, since a running kernel may hold one while its neighbour is written.
        let row_bytes = (ranks * size_of::<RegisteredPart>()).next_multiple_of(128);
        let table = Allocation::new(engine.device(), MAX_WINDOWS * row_bytes)?;
        // SAFETY: the allocation is that long.
        unsafe { engine.clear(table.address(), table.bytes()) }?;
        Ok(Self { nic, entries: Arc::default(), table, row_bytes })
    }

    /// Notes how the NICs reach a window, or why they cannot.
    pub fn add(&self, id: WindowId, entry: Entry) {
        self.entries.lock().insert(id.key(), entry);
    }

    /// Where kernels find a window's parts.
    pub fn row(&self, id: WindowId) -> u64 {
        self.table.address() + (id.slot * self.row_bytes) as u64
    }

    /// Why the NICs cannot reach the window with this key.
    pub fn obstacle(&self, key: u64) -> Option<String> {
        self.entries.lock().get(&key)?.as_ref().err().cloned()
    }

    /// Closes a window to the NIC.
    pub fn withdraw(&self, id: WindowId, engine: &Engine) {
        self.entries.lock().remove(&id.key());
        // SAFETY: the row is in the table. Unlike a fill, a copy needs no free multiprocessor.
        if let Err(error) = unsafe { engine.write(self.row(id), &vec![0u8; self.row_bytes]) } {
            logged(|| tracing::debug!("while giving up a window: {error}"));
        }
    }

    /// Closes all of them.
    pub fn close(&self) {
        self.entries.lock().clear();
    }

    /// A kernel hands what it refuses to its context's queue for the proxy, which has no other use under GDA.
    pub fn refusals(&self, contexts: usize, depth: usize, rings: &Arc<PinnedPages>) -> Refusals {
        // SAFETY: no proxy gets these, so their counts are never written.
        let queue = |context| unsafe { queue_in(rings, 2 * context + 1, depth, 0, Carrier::OneSided, 0) };
        Refusals { queues: (0..contexts).map(queue).collect(), entries: self.entries.clone() }
    }
}

/// Opens a range of a GPU's memory to a NIC, or says why neither way works.
///
/// # Safety
/// The memory must outlive the registration, through which the NIC may write to it.
pub unsafe fn register(
    nic: &'static Mlx5,
    device: &dyn Device,
    address: usize,
    bytes: usize,
) -> Result<Registration, String> {
    let span = Span { address, bytes };
    let dma_buf = dma_buf_around(device, address as u64, bytes).map_err(|error| error.0);
    let registered = dma_buf
        .and_then(|(file, offset)| nic.register(span, Some((file.as_fd(), offset))).map_err(|error| error.to_string()));
    registered.or_else(|first| {
        let explain = |second| format!("as a dma-buf, {first}; and through a peer-memory module, {second}");
        nic.register(span, None).map_err(explain)
    })
}

/// The requests that a device communicator's kernels would not post.
pub struct Refusals {
    queues: Vec<Queue>,
    entries: Arc<Mutex<BTreeMap<u64, Entry>>>,
}

impl Refusals {
    /// What is wrong with the next one, if there is one.
    pub fn take(&mut self, rank: usize, ranks: usize) -> Option<Failure> {
        let (request, _) = self.queues.iter_mut().find_map(Queue::take)?;
        let entries = self.entries.lock();
        let invalid = |message| Failure::new(FailureKind::InvalidArgument, vec![rank], message);
        if !request.has(Descriptor::REFUSED) {
            return Some(lack_of_queues(rank, "GDA"));
        }
        let peer = match peer_of(&request, rank, ranks) {
            Ok(peer) => peer,
            Err(failure) => return Some(failure),
        };
        let check = |what: &str, place: u64, bytes: u64, owner: usize, alignment: u64| {
            let (key, offset) = split(place);
            let miss = match entries.get(&key).map(|entry| entry.as_ref().map(|it| it.0[owner])) {
                None => Miss::Unregistered,
                Some(Err(why)) => {
                    return Some(invalid(format!("{what} of rank {rank} names a window that GDA cannot use: {why}")));
                }
                Some(Ok(part)) if offset.saturating_add(bytes) > part.bytes => {
                    Miss::Overrun { offset, bytes, room: part.bytes as usize }
                }
                Some(Ok(part)) if !(part.start + offset).is_multiple_of(alignment) => Miss::Misaligned { offset },
                Some(Ok(_)) => return None,
            };
            Some(miss.blame(rank, what, owner))
        };
        let (what, bytes) = (if request.kind() == Descriptor::GET { "a get" } else { "a put" }, request.bytes);
        let places = [
            (bytes > 0, what, request.remote, bytes, peer, 1),
            (bytes > 0 && request.kind() != Descriptor::PUT_VALUE, what, request.local, bytes, rank, 1),
            (request.has(Descriptor::RAISES_SIGNAL), "a signal", request.signal, 8, peer, 8),
            (request.has(Descriptor::RAISES_COUNTER), "a counter", request.counter, 8, rank, 8),
        ];
        let found = (places.into_iter().filter(|place| place.0))
            .find_map(|(_, what, place, bytes, owner, alignment)| check(what, place, bytes, owner, alignment));
        // A kernel reads the source of a few bytes itself, so the descriptor no longer names it.
        found.or_else(|| Some(invalid(format!("the source of a put of rank {rank} is a window that GDA cannot use"))))
    }
}
