//! Sends and receives between hosts, by the protocol that [`oxccl_plan::net`] describes. Sends need no staging here.

use std::collections::HashMap;
use std::ops::Range;

use oxccl_plan::net::{EAGER_CELLS, NetLayout, PEER_CREDIT, PEER_HEADERS, PEER_RING, PEER_STRIPES, RING_CELLS};
use oxccl_plan::{Call, Fault, Fingerprint, MAX_WORLD};
use oxccl_proxy::{Port, Span, Ticket};

use super::{Net, RemoteWait};
use crate::Transfer;
use crate::kernel::{Store, copy};

/// What lasts from group to group, for one stripe in one direction with one peer.
#[derive(Clone, Copy, Default)]
struct Counts {
    /// Only the first stripe has messages and cells.
    messages: u64,
    cells: u64,
    /// The last that a receiver has given. The copy that an unfinished queue leaves behind has the most.
    credit: u64,
    /// Granted chunks that have passed, and that a receiver has granted.
    chunks: u64,
    grants: u64,
}

impl Counts {
    /// The offset of the next message's header, in the block that `writer` writes.
    fn header(&self, net: &Net, writer: usize) -> usize {
        net.layout.peer_block(writer) + PEER_HEADERS + 8 * (self.messages as usize % RING_CELLS)
    }

    /// The send that `peer` has made for a receiver's next message, if its header has come.
    fn next_send(&self, peer: usize, net: &Net) -> Option<Call> {
        let send = Fingerprint(net.signal(self.header(net, peer))).call();
        send.filter(|send| send.root == (self.messages + 1) as usize % MAX_WORLD)
    }
}

/// One stripe of a group's transfers in one direction with one peer.
struct Stripe {
    key: (usize, bool, usize),
    counts: Counts,
    /// What is left of its part of the sorted list.
    waiting: Range<usize>,
    /// Where a receiver's two slots start in its pool.
    slots: usize,
    /// The present transfer's progress.
    has_header: bool,
    moved: usize,
    granted: usize,
}

#[derive(Default)]
pub(super) struct RemoteTransfers {
    counts: HashMap<(usize, bool, usize), Counts>,
    /// The transfers' numbers, by queue.
    sorted: Vec<usize>,
    queues: Vec<Stripe>,
    slot_bytes: usize,
    unsent: Vec<Ticket>,
}

impl RemoteTransfers {
    pub fn start(&mut self, transfers: &[Transfer], net: &Net) {
        let key = |&number: &usize| (transfers[number].is_send(), transfers[number].peer());
        self.sorted.clear();
        self.sorted.extend(0..transfers.len());
        // Starting after this rank keeps the ranks from all starting with the same peer.
        self.sorted.sort_by_key(|number| (key(number).0, key(number).1 < net.rank, key(number).1));
        let lists = || self.sorted.chunk_by(|a, b| key(a) == key(b));
        self.slot_bytes = NetLayout::slot_bytes(lists().filter(|list| !key(&list[0]).0).count());
        let mut start = 0;
        for (index, list) in lists().enumerate() {
            let (is_send, peer) = key(&list[0]);
            let stripes = |&number: &usize| {
                transfers[number].span().bytes.div_ceil(net.layout.stripe_bytes(transfers[number].span().bytes))
            };
            for stripe in 0..list.iter().map(stripes).fold(1, usize::max) {
                let (key, waiting) = ((peer, is_send, stripe), start..start + list.len());
                let kept = self.counts.entry(key).or_default();
                let (counts, slots) =
                    (std::mem::replace(kept, Counts { credit: u64::MAX, ..*kept }), 2 * index * self.slot_bytes);
                self.queues.push(Stripe { key, counts, waiting, slots, has_header: stripe > 0, moved: 0, granted: 0 });
            }
            start += list.len();
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.queues.is_empty() || !self.unsent.is_empty()
    }

    /// Goes as far as it can without waiting, and says whether anything moved.
    ///
    /// # Safety
    /// The transfers must be those that were started, with valid buffers.
    pub unsafe fn advance(&mut self, transfers: &[Transfer], net: &Net, port: &mut Port<'_>) -> Result<bool, Fault> {
        let unsent = self.unsent.len();
        self.unsent.retain(|&ticket| !port.is_done(ticket));
        let mut moved = self.unsent.len() < unsent;
        for queue in &mut self.queues {
            let (peer, is_send, stripe) = queue.key;
            let put = &mut |source, to, signal| {
                // SAFETY: the caller vouches for the sources, and the transfers are busy until their puts are done.
                self.unsent.push(unsafe { net.put(port, [peer, stripe], source, to, Some(signal)) })
            };
            while let Some(&number) = self.sorted[queue.waiting.clone()].first() {
                let (transfer, length) = (&transfers[number], net.layout.stripe_bytes(transfers[number].span().bytes));
                let [from, to] = [stripe, stripe + 1].map(|stripe| transfer.span().bytes.min(stripe * length));
                let share = Span { address: transfer.buffer.address.addr() + from, bytes: to - from };
                if queue.has_header && queue.moved == share.bytes {
                    queue.counts.messages += u64::from(stripe == 0);
                    (queue.waiting.start, queue.has_header, queue.moved, queue.granted) =
                        (queue.waiting.start + 1, stripe > 0, 0, 0);
                    moved = true;
                    continue;
                }
                let has_moved = match is_send {
                    true => queue.send(transfer, share, net, put),
                    // SAFETY: passed on from the caller.
                    false => unsafe { queue.receive(transfer, share, net, self.slot_bytes, put) }?,
                };
                if !has_moved {
                    break;
                }
                moved = true;
            }
        }
        self.counts.extend(
            self.queues.extract_if(.., |queue| queue.waiting.is_empty()).map(|queue| (queue.key, queue.counts)),
        );
        Ok(moved)
    }

    /// Whether the header of the next message from `peer` has come. No receive may be under way.
    pub fn has_message(&self, peer: usize, net: &Net) -> bool {
        self.counts.get(&(peer, false, 0)).copied().unwrap_or_default().next_send(peer, net).is_some()
    }

    /// The arguments for [`Monitor::shows_credit`](crate::Monitor::shows_credit).
    pub fn credits<'a>(&'a self, transfers: &'a [Transfer], net: &'a Net) -> impl Iterator<Item = (usize, bool, u64)> {
        let receives = transfers.iter().filter(|it| !it.is_send());
        let given = receives.map(|it| (it.peer(), false, self.counts[&(it.peer(), false, 0)].credit));
        given.chain(self.queues.iter().filter(|queue| matches!(queue.key, (_, true, 0))).map(|queue| {
            let send = &transfers[self.sorted[queue.waiting.start]];
            let least = (queue.counts.cells + Stripe::eager(net, send).1).saturating_sub(RING_CELLS as u64);
            (queue.key.0, true, if net.layout.is_eager(send.span().bytes) { least } else { u64::MAX })
        }))
    }

    pub fn waits<'a>(&'a self, transfers: &'a [Transfer]) -> impl Iterator<Item = RemoteWait> {
        self.queues.iter().map(|queue| RemoteWait {
            message: Some(queue.counts.messages + 1),
            call: transfers[self.sorted[queue.waiting.start]].call.fingerprint(),
            peer: queue.key.0,
        })
    }
}

/// Posts a put to the queue's peer: its source, its place, and its signal's place and value.
type Post<'a> = dyn FnMut(Span, usize, (usize, u64)) + 'a;

impl Stripe {
    /// The offset of the present message's cell, in the block that `writer` writes.
    fn cell(&self, net: &Net, writer: usize) -> usize {
        net.layout.peer_block(writer) + PEER_RING + self.counts.cells as usize % RING_CELLS * net.layout.cell_bytes
    }

    /// The signal that a granted chunk has come is two words further.
    fn grant(&self, net: &Net, writer: usize, chunk: u64) -> usize {
        net.layout.peer_block(writer) + PEER_STRIPES + 32 * self.key.2 + 8 * (chunk as usize % 2)
    }

    /// The bytes that go with a message's header, and the cells that it takes.
    fn eager(net: &Net, transfer: &Transfer) -> (usize, u64) {
        let bytes = Some(transfer.span().bytes).filter(|&bytes| net.layout.is_eager(bytes)).unwrap_or(0);
        (bytes, bytes.div_ceil(net.layout.cell_bytes).max(1) as u64)
    }

    fn arrival(&self, transfer: &Transfer) -> u64 {
        Fingerprint(transfer.span().bytes as u64).in_round(self.counts.chunks + 1)
    }

    /// Says whether it could take a step.
    fn send(&mut self, transfer: &Transfer, share: Span, net: &Net, put: &mut Post<'_>) -> bool {
        let (peer, _, stripe) = self.key;
        if !self.has_header {
            let (bytes, cells) = Self::eager(net, transfer);
            let (header, cell) = (self.counts.header(net, net.rank), self.cell(net, net.rank));
            if self.counts.cells + cells - net.signal(net.layout.peer_block(peer) + PEER_CREDIT) > RING_CELLS as u64 {
                return false;
            }
            put(Span { bytes, ..share }, cell, (header, NetLayout::header(&transfer.call, self.counts.messages + 1).0));
            (self.counts.cells, self.has_header, self.moved) = (self.counts.cells + cells, true, bytes);
            return true;
        }
        let grant = net.signal(self.grant(net, peer, self.counts.chunks));
        if grant >> 48 != u64::from((self.counts.chunks + 1) as u16) {
            return false;
        }
        let [offset, room] = [grant >> 24, grant].map(|field| field as usize % (1 << 24));
        let source = Span { address: share.address + self.moved, bytes: room.min(share.bytes - self.moved) };
        put(
            source,
            net.layout.pool(stripe, false) + offset,
            (self.grant(net, net.rank, self.counts.chunks) + 16, self.arrival(transfer)),
        );
        (self.counts.chunks, self.moved) = (self.counts.chunks + 1, self.moved + source.bytes);
        true
    }

    /// As [`Self::send`].
    unsafe fn receive(
        &mut self,
        transfer: &Transfer,
        share: Span,
        net: &Net,
        slot_bytes: usize,
        put: &mut Post<'_>,
    ) -> Result<bool, Fault> {
        let ((peer, _, stripe), slots, total) = (self.key, self.slots, transfer.span().bytes);
        let slot = |chunk: u64| slots + chunk as usize % 2 * slot_bytes;
        if !net.layout.is_eager(total) && self.granted < share.bytes && self.counts.grants - self.counts.chunks < 2 {
            let (number, room) = (self.counts.grants, slot_bytes.min(share.bytes - self.granted));
            put(
                Span::default(),
                0,
                (self.grant(net, net.rank, number), (number + 1) << 48 | (slot(number) << 24 | room) as u64),
            );
            (self.counts.grants, self.granted) = (number + 1, self.granted + room);
            return Ok(true);
        }
        let before = self.counts.cells;
        let (from, bytes) = if self.has_header {
            if net.signal(self.grant(net, peer, self.counts.chunks) + 16) != self.arrival(transfer) {
                return Ok(false);
            }
            self.counts.chunks += 1;
            (net.layout.pool(stripe, false) + slot(self.counts.chunks - 1), slot_bytes.min(share.bytes - self.moved))
        } else {
            let ((bytes, cells), cell, number) =
                (Self::eager(net, transfer), self.cell(net, peer), self.counts.messages + 1);
            let Some(send) = self.counts.next_send(peer, net) else { return Ok(false) };
            if !send.fits(&transfer.call) {
                let (sent, expected) = (send.fingerprint(), transfer.call.fingerprint());
                return Err(Fault::RemoteTransferMismatch { number, sender: peer, sent, expected });
            }
            (self.counts.cells, self.has_header) = (before + cells, true);
            (cell, bytes)
        };
        // SAFETY: the caller vouches for the buffer, and the slot or the cells hold that many bytes.
        unsafe {
            copy(
                (net.address + from) as *const u8,
                (share.address + self.moved) as *mut u8,
                bytes,
                Store::for_bytes(total),
            )
        };
        self.moved += bytes;
        if before / EAGER_CELLS as u64 != self.counts.cells / EAGER_CELLS as u64 {
            self.counts.credit = self.counts.cells;
            put(Span::default(), 0, (net.layout.peer_block(net.rank) + PEER_CREDIT, self.counts.credit));
        }
        Ok(true)
    }
}
