//! Sorts sends and receives within a host into queues, and launches a group that has nothing else.

use bytemuck::Zeroable;
use oxccl_plan::{Call, Collective, MAX_RANKS};

use crate::driver::{Result, Stream};
use crate::launch::Engine;
use crate::launch::collective::Buffer;
use crate::layout::{self, FewTransfers, ManyTransfers, TransferGroup};

/// A checked send or receive.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Its root is the peer.
    pub call: Call,
    /// What is sent, or where it is received.
    pub buffer: Buffer,
}

/// A transfer and the number of its queue. Sends have the lower numbers, as the kernels require.
pub(crate) type Queued = (usize, layout::Transfer);

impl Engine {
    /// The blocks that have a share of some transfer.
    pub(crate) fn transfer_blocks(&self, transfers: &[Transfer]) -> usize {
        transfers
            .iter()
            .map(|transfer| self.geometry.transfer_channels(transfer.call.segment_bytes()))
            .max()
            .unwrap_or(0)
    }

    /// Whether the peer may as well read a send from its buffer. One that fits in the slots ends without its receive,
    /// which a program may count on.
    pub fn gains_by_pulling(&self, peer: usize, bytes: usize) -> bool {
        peer != self.geometry.0.rank as usize
            && !self.pcie_peers.contains(peer)
            && self.geometry.outgrows_p2p_slots(bytes)
    }

    /// Whether a kernel's argument has room for this many transfers.
    pub(crate) fn has_kernel_for(transfers: usize) -> bool {
        transfers <= ManyTransfers::zeroed().transfers.len()
    }

    /// Enqueues transfers within the host, by the kernels that do nothing else. If they carry out a collective, its
    /// fingerprint is compared too; otherwise that is zero.
    ///
    /// # Safety
    /// As for [`Self::enqueue_group`], and there must be a [kernel for them](Self::has_kernel_for).
    pub(crate) unsafe fn enqueue_transfers(
        &mut self,
        transfers: &[Transfer],
        fingerprint: u64,
        stream: Stream,
    ) -> Result<()> {
        let mut queued = std::mem::take(&mut self.queued);
        self.fill_queues(transfers, &mut queued);
        // SAFETY: the caller's promises are the same.
        let outcome =
            unsafe { self.launch_transfers(&queued, fingerprint, self.transfer_blocks(transfers).max(1), stream) };
        self.queued = queued;
        outcome
    }

    pub(crate) fn fill_queues(&self, transfers: &[Transfer], queued: &mut Vec<Queued>) {
        let (rank, ranks) = (self.geometry.0.rank as usize, self.geometry.ranks());
        let is_send = |transfer: &Transfer| transfer.call.collective == Collective::Send;
        let mut from_self = transfers.iter().filter(|transfer| transfer.call.root == rank && !is_send(transfer));
        queued.clear();
        for transfer @ Transfer { call, buffer } in transfers {
            let peer = call.root;
            let remote = match (is_send(transfer), peer == rank) {
                (true, true) => from_self.next().expect("the caller paired them").buffer.address,
                (true, false) if self.pcie_peers.contains(peer) => 0,
                (true, false) if buffer.may_be_unmapped() => self.views_of(buffer).0 | 1 << layout::REMOTE_IS_ROW_SHIFT,
                (true, false) => buffer.window.map_or(0, |(slot, offset)| self.views[slot][peer] + offset as u64),
                (false, true) => continue,
                (false, false) => 0,
            };
            // Counting from this rank keeps the ranks from all starting with the same peer.
            let queue = (peer + ranks - rank) % ranks + if is_send(transfer) { 0 } else { MAX_RANKS };
            queued.push((queue, layout::Transfer { call: call.fingerprint().0, address: buffer.address, remote }));
        }
        queued.sort_by_key(|&(queue, _)| queue);
    }

    unsafe fn launch_transfers(
        &mut self,
        queued: &[Queued],
        fingerprint: u64,
        blocks: usize,
        stream: Stream,
    ) -> Result<()> {
        let shape = [blocks, self.device.info().block_threads];
        let mut few = FewTransfers::zeroed();
        // SAFETY: each kernel gets its own argument; the caller vouches for the rest.
        unsafe {
            if queued.len() <= few.transfers.len() {
                let queues = pack(queued, &mut few.starts, &mut few.transfers);
                let argument = |comm| FewTransfers { group: TransferGroup { comm, fingerprint, queues }, ..few };
                self.launch(self.kernels.few_transfers, shape, stream, argument)
            } else {
                let mut many = ManyTransfers::zeroed();
                let queues = pack(queued, &mut many.starts, &mut many.transfers);
                let argument = |comm| ManyTransfers { group: TransferGroup { comm, fingerprint, queues }, ..many };
                self.launch(self.kernels.many_transfers, shape, stream, argument)
            }
        }
    }
}

pub(crate) fn queues(queued: &[Queued]) -> impl Iterator<Item = &[Queued]> {
    queued.chunk_by(|a, b| a.0 == b.0)
}

/// Writes the kernel's lists, and returns the number of queues.
fn pack(queued: &[Queued], starts: &mut [u8], transfers: &mut [layout::Transfer]) -> u64 {
    transfers.iter_mut().zip(queued).for_each(|(to, from)| *to = from.1);
    let mut count = 0;
    for queue in queues(queued) {
        starts[count + 1] = starts[count] + queue.len() as u8;
        count += 1;
    }
    count as u64
}
