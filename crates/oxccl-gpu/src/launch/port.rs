//! The executor's end of the port channel: a ring of descriptors for each block, and the state of its transfers.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use oxccl_plan::net::NetLayout;

use crate::driver::{Address, Result};
use crate::launch::Engine;
use crate::layout::{OFFER_BYTES, PORT_DEPTH, PORT_DONE_BYTES, PORT_STATE_BYTES, Port, RemoteState};
use crate::memory::allocation::Allocation;
use crate::memory::pinned::PinnedPages;

const RING_BYTES: usize = 64 * PORT_DEPTH;

/// What a rank has made for calls across hosts.
pub struct PortSetup {
    /// How its net buffer is divided.
    pub layout: NetLayout,
    /// Where kernels find that buffer, and the place by which puts name it.
    pub address: Address,
    #[allow(missing_docs)]
    pub place: u64,
    /// Its number among all ranks, and theirs.
    pub rank: usize,
    #[allow(missing_docs)]
    pub ranks: usize,
    /// The device memory that the buffer takes.
    pub device_bytes: usize,
}

/// One block's ring and its count of descriptors done, at their addresses on the host.
#[allow(missing_docs)]
pub struct PortQueue {
    pub ring: usize,
    pub depth: usize,
    pub done: usize,
    /// It keeps both valid.
    pub pages: Arc<PinnedPages>,
}

impl Engine {
    /// Readies the executor for calls across hosts, and gives the queues that the progress thread must drain.
    pub fn open_port(&mut self, setup: &PortSetup) -> Result<Vec<PortQueue>> {
        let NetLayout { channels, signals_bytes, data_bytes, stripes, pools, peers, peer_bytes, cell_bytes, .. } =
            setup.layout;
        let queues_bytes = channels * (RING_BYTES + PORT_DONE_BYTES);
        let pages = Arc::new(PinnedPages::take(&self.device, queues_bytes + 32 * setup.ranks)?);
        pages.words().iter().for_each(|word| word.store(0, Relaxed));
        self.device_status().transfer_counts.get_or_init(|| (pages.clone(), queues_bytes));
        let transfers_bytes = 2 * setup.ranks * stripes * size_of::<RemoteState>();
        let offers = (PORT_STATE_BYTES * channels + transfers_bytes).next_multiple_of(128);
        let state_bytes = offers + (1 + channels) * OFFER_BYTES;
        let state = Allocation::coherent(&self.device, state_bytes)?;
        // SAFETY: the allocation is that long, and the fill ends before it can be dropped.
        unsafe { self.device.fill(state.address(), 0, state_bytes, self.stream.handle) }?;
        self.stream.synchronize()?;
        let port = Port {
            net: setup.address,
            place: setup.place,
            rings: pages.address(),
            done: pages.address() + (channels * RING_BYTES) as u64,
            state: state.address(),
            offers: state.address() + offers as u64,
            backlogs: setup.layout.backlogs as u32,
            most_ahead: setup.layout.most_ahead as u32,
            pools: pools as u64,
            peers: peers as u64,
            area_bytes: (signals_bytes + data_bytes) as u32,
            signals_bytes: signals_bytes as u32,
            peer_bytes: peer_bytes as u32,
            cell_bytes: cell_bytes as u32,
            channels: channels as u32,
            stripes: stripes as u32,
            rank: setup.rank as u64,
        };
        self.groups.port = Some((port, setup.layout, setup.ranks));
        self.device_bytes[1] += state.bytes() + setup.device_bytes;
        self.keep_for_graphs(Box::new((state, pages.clone())));
        let start = pages.words().as_ptr().addr();
        let queue = |channel| PortQueue {
            ring: start + channel * RING_BYTES,
            depth: PORT_DEPTH,
            done: start + channels * RING_BYTES + channel * PORT_DONE_BYTES,
            pages: pages.clone(),
        };
        Ok((0..channels).map(queue).collect())
    }

    /// Says, with no driver call, whether an eager kernel that may post to those queues is unfinished.
    pub fn watch_port(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let (launched, status) = (self.groups.launched.clone(), self.device_status().clone());
        move || status.finished_group() < launched.load(SeqCst)
    }
}
