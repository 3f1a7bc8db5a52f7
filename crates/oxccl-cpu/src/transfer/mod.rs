//! The sends and receives of one batch: in order for each peer and direction, and otherwise all at once.
//!
//! # Safety
//! Every unsafe method here has one contract: the lists are those that [`Transfers::start`] was last given, and their
//! buffers are valid for their calls.

mod inbox;
mod outbox;
mod ping_pong;

use oxccl_plan::{Fault, RankSet};

use crate::kernel::{Store, copy};
use crate::layout::Layout;
use crate::pipe::Pipe;
use crate::protocol::RingShape;
use crate::stepper::Stepper;
use crate::tuning::{LEND_BYTES, RING_CELLS, ring_bytes};
use crate::windows::Windows;
use crate::work::Progress;
use crate::{Collective, Transfer};
use inbox::Inbox;
use outbox::Outbox;
use ping_pong::PingPong;

/// Both directions between this rank and one peer.
struct P2pChannel {
    outbox: Outbox,
    inbox: Inbox,
    ping_pong: PingPong,
    /// The index in the batch of the send, and of the receive, that is under way.
    send: usize,
    receive: usize,
}

pub(crate) struct Transfers {
    rank: usize,
    /// By rank; this rank's own entry is never used.
    channels: Box<[P2pChannel]>,
    sending: RankSet,
    receiving: RankSet,
}

impl Transfers {
    /// # Safety
    /// The layout's memory must be zeroed at first, outlive this, and be used only by the engines of its ranks.
    pub unsafe fn new(layout: &Layout, rank: usize, ranks: usize) -> Self {
        let shape = RingShape { cells: RING_CELLS as u32, bytes: ring_bytes(ranks) as u32 };
        let channel = |peer| P2pChannel {
            outbox: Outbox::new(Pipe { ring: layout.ring(rank, peer), shape }),
            inbox: Inbox::new(Pipe { ring: layout.ring(peer, rank), shape }),
            ping_pong: PingPong::new(layout, rank, peer, ranks),
            send: 0,
            receive: 0,
        };
        Self { rank, channels: (0..ranks).map(channel).collect(), sending: RankSet(0), receiving: RankSet(0) }
    }

    pub fn start_at(&mut self, sequence: u64) {
        for channel in &mut self.channels {
            channel.outbox.start_at(sequence);
            channel.inbox.start_at(sequence);
        }
    }

    pub fn has_message(&self, peer: usize) -> bool {
        self.channels[peer].inbox.has_message()
    }

    /// Finds the first transfer of each p2p channel, and does those from this rank to itself. The last batch must be
    /// done.
    #[inline]
    pub unsafe fn start(&mut self, transfers: &[Transfer]) {
        let (mut sending, mut receiving) = (RankSet(0), RankSet(0));
        for (index, transfer) in transfers.iter().enumerate().rev() {
            let (channel, peer) = (&mut self.channels[transfer.peer()], RankSet::only(transfer.peer()));
            match transfer.is_send() {
                true => (channel.send, sending) = (index, RankSet(sending.0 | peer.0)),
                false => (channel.receive, receiving) = (index, RankSet(receiving.0 | peer.0)),
            }
        }
        (self.sending, self.receiving) = (sending.without(self.rank), receiving.without(self.rank));
        if sending.contains(self.rank) {
            // SAFETY: the module's contract.
            unsafe { self.copy_to_self(transfers) };
        }
    }

    /// Moves a fragment or two in each p2p channel and direction, without waiting. Returns whether any moved.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        transfers: &[Transfer],
        collectives: &[Collective],
        stepper: &Stepper,
        windows: &Windows,
    ) -> Result<bool, Fault> {
        let mut moved = false;
        for peer in self.sending.iter() {
            let channel = &mut self.channels[peer];
            let send = &transfers[channel.send];
            // A send that is ahead waits to refill the ping-pong slots as they come, so that memory is read and written
            // at once.
            if self.receiving.contains(peer)
                && channel.ping_pong.last().is_none()
                && channel.inbox.has_long_fragment_before(&transfers[channel.receive], channel.outbox.copied())
            {
                continue;
            }
            let may_lend = || may_lend(send, transfers, collectives, self.rank);
            // SAFETY: the module's contract.
            let progress = unsafe { channel.outbox.advance(send, &mut channel.ping_pong, may_lend) };
            moved |= settle(progress, transfers, &mut channel.send, &mut self.sending, stepper);
        }
        for peer in self.receiving.iter() {
            let channel = &mut self.channels[peer];
            let (receive, sender) = (&transfers[channel.receive], stepper.presence(peer));
            let send = self.sending.contains(peer).then(|| &transfers[channel.send]);
            // SAFETY: the module's contract; the inbox gives a ping-pong slot that has come, and a part of its buffer.
            let progress = unsafe {
                channel.inbox.advance(receive, &mut channel.ping_pong, sender, windows, |slot, target, bytes| {
                    send.is_some_and(|send| channel.outbox.refill(send, slot, target, bytes))
                })
            }?;
            if progress == Progress::Done {
                channel.outbox.prepare_reply();
            }
            moved |= settle(progress, transfers, &mut channel.receive, &mut self.receiving, stepper);
        }
        Ok(moved)
    }

    /// The peers with which a transfer is under way.
    #[inline]
    pub fn awaited(&self) -> RankSet {
        RankSet(self.sending.0 | self.receiving.0)
    }

    /// The transfers under way, receives first, each with its number among the messages of its pair and direction.
    pub fn current<'a>(&'a self, transfers: &'a [Transfer]) -> impl Iterator<Item = (u64, &'a Transfer)> {
        let of = |peers: RankSet| peers.iter().map(|peer| &self.channels[peer]);
        let receives = of(self.receiving).map(|channel| (channel.inbox.number(), &transfers[channel.receive]));
        receives.chain(of(self.sending).map(|channel| (channel.outbox.number(), &transfers[channel.send])))
    }

    unsafe fn copy_to_self(&self, transfers: &[Transfer]) {
        let own = |is_send| transfers.iter().filter(move |t| t.peer() == self.rank && t.is_send() == is_send);
        for (send, receive) in own(true).zip(own(false)) {
            let (source, target) = (send.span(), receive.span());
            let store = Store::for_output(target, source);
            // SAFETY: both buffers hold that many bytes.
            unsafe { copy(source.start, receive.buffer.address, source.bytes.min(target.bytes), store) };
        }
    }
}

/// Tells the peer of any progress with the `current` transfer, and goes on to the next one when it is done.
/// Returns whether anything moved.
#[inline]
fn settle(
    progress: Progress,
    transfers: &[Transfer],
    current: &mut usize,
    active: &mut RankSet,
    stepper: &Stepper,
) -> bool {
    if progress == Progress::Blocked {
        return false;
    }
    let (peer, is_send) = (transfers[*current].peer(), transfers[*current].is_send());
    stepper.presence(peer).ring(stepper.rank);
    if progress == Progress::Done {
        match transfers[*current + 1..].iter().position(|next| next.peer() == peer && next.is_send() == is_send) {
            Some(skipped) => *current += skipped + 1,
            None => *active = active.without(peer),
        }
    }
    true
}

/// Whether the receiver may read a send in place, which it must not while this rank writes there.
#[inline]
fn may_lend(send: &Transfer, transfers: &[Transfer], collectives: &[Collective], rank: usize) -> bool {
    let received = transfers.iter().filter(|transfer| !transfer.is_send()).map(Transfer::span);
    let mut written = received.chain(collectives.iter().map(|collective| collective.output_span(rank)));
    send.buffer.window.is_some() && send.span().bytes >= LEND_BYTES && !written.any(|span| span.overlaps(send.span()))
}
