//! A rank's chunks to and from the ranks with its local rank on the other hosts.
//!
//! At a chunk's barrier a rank tells each peer that its slot is free, and which call it is in. A peer that is in the
//! same call then puts its data there. So no more than two chunks are ever under way.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use oxccl_bootstrap::{ControlPlane, Failure, FailureKind};
use oxccl_gpu::{COPY_SLOTS_BYTES, Chunk};
use oxccl_plan::Fingerprint;
use oxccl_proxy::{Put, Span, TaskPort, Ticket};

use crate::health::Health;
use crate::port::net_buffer::NetBuffer;

/// After the slots, each host has a line of words: the counts of chunks for which it is ready and that have come from
/// it, and for odd and even chunks the number and the fingerprint of its call.
const LINE_BYTES: usize = 64;
const READY: usize = 0;
const ARRIVED: usize = 8;
const CALLS: usize = 16;

/// The number and the fingerprint of a call.
pub type Label = (u64, Fingerprint);

struct Peer {
    rank: usize,
    host: usize,
    /// How many chunks have been put to it, and the tickets of the last two.
    sent: u64,
    tickets: [Option<Ticket>; 2],
}

pub struct Rail {
    control_plane: Arc<ControlPlane>,
    buffer: Arc<NetBuffer>,
    own_host: usize,
    /// In the order of the hosts.
    peers: Vec<Peer>,
    /// How many chunks have been started, and the last two.
    pub started: u64,
    chunks: [Chunk; 2],
    label: Label,
}

/// The communicator has been told why.
pub struct Failed;

fn word_at(host: usize, field: usize) -> usize {
    COPY_SLOTS_BYTES + host * LINE_BYTES + field
}

fn call_at(host: usize, chunk: u64) -> usize {
    word_at(host, CALLS + 16 * (chunk % 2) as usize)
}

impl Rail {
    /// The size of its buffer.
    pub fn bytes(hosts: usize) -> usize {
        word_at(hosts, 0)
    }

    /// `ranks` has one for each host.
    pub fn new(control_plane: Arc<ControlPlane>, buffer: Arc<NetBuffer>, ranks: impl Iterator<Item = usize>) -> Self {
        let own_host = control_plane.hosts()[control_plane.rank()] as usize;
        let others = ranks.enumerate().filter(|&(host, _)| host != own_host);
        let peers = others.map(|(host, rank)| Peer { rank, host, sent: 0, tickets: [None; 2] }).collect();
        Self { control_plane, buffer, own_host, peers, started: 0, chunks: Default::default(), label: Label::default() }
    }

    fn span(&self, offset: usize, bytes: usize) -> Span {
        Span { address: self.buffer.host_address().expect("it is pinned") + offset, bytes }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the lines are in the buffer, and aligned.
        unsafe { AtomicU64::from_ptr(self.span(offset, 8).address as *mut u64) }
    }

    /// Puts a range of the buffer to the offset `to` in a peer's, and then `count` to a field of this host's line there.
    fn put(&self, port: &mut TaskPort<'_>, peer: usize, source: Span, to: usize, field: usize, count: u64) -> Ticket {
        let signal = Some((self.buffer.place(word_at(self.own_host, field)), count));
        // SAFETY: the proxy keeps the buffer.
        unsafe { port.put(Put { peer, rail: 0, source, remote: self.buffer.place(to), signal }) }
    }

    /// Counts a call among the GPU's collectives, all of which have ended by now, and gives its number and fingerprint
    /// there. So the control plane finds a rank that runs it as a kernel.
    pub fn begin(&mut self, health: &Health, call: Fingerprint) -> Label {
        health.note_started_kernel();
        let call = call.call().map_or(call, |call| call.on_copy_engines().fingerprint());
        self.label = (self.control_plane.latest_collective(true) + 1, call);
        self.control_plane.record_collective(true, self.label.0, call.0);
        self.label
    }

    /// Starts a chunk whose slots the stream leaves alone until it is done. All but the last must be done.
    pub fn start(&mut self, port: &mut TaskPort<'_>, chunk: Chunk) {
        self.started += 1;
        let call = call_at(self.own_host, self.started);
        self.word(call).store(self.label.0, Relaxed);
        self.word(call + 8).store(self.label.1.0, Relaxed);
        for peer in &self.peers {
            self.put(port, peer.rank, self.span(call, 16), call, READY, self.started);
        }
        self.chunks[(self.started % 2) as usize] = chunk;
    }

    /// Sends the chunks for which peers have become ready.
    pub fn send(&mut self, port: &mut TaskPort<'_>, health: &Health) -> Result<(), Failed> {
        for index in 0..self.peers.len() {
            let Peer { rank, host, sent, .. } = self.peers[index];
            for count in sent + 1..=self.word(word_at(host, READY)).load(Acquire).min(self.started) {
                let [number, call] = [0, 8].map(|field| self.word(call_at(host, count) + field).load(Relaxed));
                if (number, Fingerprint(call)) != self.label {
                    return Err(explain(health, self.label, rank, (number, Fingerprint(call))));
                }
                let Chunk { bytes, offsets, .. } = &self.chunks[(count % 2) as usize];
                let ticket =
                    self.put(port, rank, self.span(offsets[index][0], *bytes), offsets[index][1], ARRIVED, count);
                let peer = &mut self.peers[index];
                (peer.sent, peer.tickets[(count % 2) as usize]) = (count, Some(ticket));
            }
        }
        Ok(())
    }

    /// A peer with which the first `count` chunks are not done.
    pub fn awaited(&self, port: &TaskPort<'_>, health: &Health, count: u64) -> Result<Option<usize>, Failed> {
        let mut awaited = None;
        for &Peer { rank, host, sent, tickets } in &self.peers {
            // What a peer sent before it left counts, so this is read first.
            let (has_ended, arrived) = (port.has_ended(rank), self.word(word_at(host, ARRIVED)).load(Acquire));
            if arrived < count && has_ended {
                health.publish_departure(rank, self.label.1);
                return Err(Failed);
            }
            let is_sent = sent >= count && tickets[(count % 2) as usize].is_none_or(|ticket| port.is_done(ticket));
            awaited = awaited.or((arrived < count || !is_sent).then_some(rank));
        }
        Ok(awaited)
    }
}

#[cold]
fn explain(health: &Health, (number, own): Label, peer: usize, (other, theirs): Label) -> Failed {
    if other == number {
        health.publish_mismatch(number, own, peer, theirs);
        return Failed;
    }
    let (table, peer_name) = (&health.rank_table, health.rank_table.describe(peer));
    let message = format!(
        "the calls on communicator {:?} differ between ranks: rank {} is in call {number}, {own}, but {peer_name} in call \
         {other}, {theirs}",
        table.name, table.rank,
    );
    health.control_block.fail(Failure::new(FailureKind::InvalidUsage, vec![peer], message));
    Failed
}
