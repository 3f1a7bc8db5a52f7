//! The wires from a rank to those with its local rank on the other hosts, which carry its parcels.

use std::ops::Range;
use std::sync::Arc;

use oxccl_bootstrap::wire::{Span, Tag, Wire, WireError};
use oxccl_bootstrap::{ControlPlane, Failure, FailureKind};
use oxccl_gpu::Parcel;
use oxccl_plan::Fingerprint;

use crate::health::Health;

/// Tells these wires from the others between the same ranks.
const PURPOSE: u32 = 0x2000;

pub struct Rail {
    control_plane: Arc<ControlPlane>,
    local_rank: usize,
    /// In the order of the hosts. Wires are made when the first call needs them.
    peers: Vec<(usize, Option<Box<dyn Wire>>)>,
    /// How many parcels have been posted.
    pub posted: u64,
    /// The number and fingerprint of the present call.
    tag: Tag,
    /// The wires' activity when it was last asked for, and last polled.
    activity: [u64; 2],
}

/// The communicator has been told why.
pub struct Failed;

impl Rail {
    pub fn new(control_plane: Arc<ControlPlane>, local_rank: usize, peers: impl Iterator<Item = usize>) -> Self {
        Self {
            control_plane,
            local_rank,
            peers: peers.map(|peer| (peer, None)).collect(),
            posted: 0,
            tag: [0; 2],
            activity: [0; 2],
        }
    }

    /// Counts a call among the GPU's collectives, all of which have ended by now, and gives its number and fingerprint
    /// there. So the control plane finds a rank that runs it as a kernel.
    pub fn begin(&mut self, call: Fingerprint) -> (u64, Fingerprint) {
        let call = call.call().map_or(call, |call| call.on_copy_engines().fingerprint());
        self.tag = [self.control_plane.latest_collective(true) + 1, call.0];
        self.control_plane.record_collective(true, self.tag[0], call.0);
        (self.tag[0], call)
    }

    /// Gives a peer that there is no wire to yet.
    pub fn connect(&mut self, health: &Health) -> Result<Option<usize>, Failed> {
        let mut missing = None;
        for (peer, wire) in self.peers.iter_mut().filter(|(_, wire)| wire.is_none()) {
            let has_left = self.control_plane.has_left(*peer);
            *wire = self.control_plane.wire(*peer, PURPOSE, self.local_rank);
            if wire.is_none() && has_left {
                return Err(explain(health, self.tag, *peer, &WireError::Closed));
            }
            missing = missing.or(wire.is_none().then_some(*peer));
        }
        Ok(missing)
    }

    /// # Safety
    /// All wires must be connected, and the parcel's memory left to them until it is done or this is dropped.
    pub unsafe fn post(&mut self, parcel: &Parcel) {
        let span = |range: &Range<usize>| [Span { address: range.start, bytes: range.len() }];
        for (wire, [sent, received]) in self.peers.iter_mut().filter_map(|(_, wire)| wire.as_mut()).zip(&parcel.ranges)
        {
            // SAFETY: passed on from the caller.
            unsafe {
                wire.expect(self.tag, &span(received));
                wire.put(self.tag, &span(sent));
            }
        }
        self.posted += 1;
    }

    /// Moves what can be moved, and gives a peer with which the first `parcels` are not done.
    pub fn poll(&mut self, health: &Health, parcels: u64) -> Result<Option<usize>, Failed> {
        let (mut missing, mut activity) = (None, 0u64);
        for (peer, wire) in self.peers.iter_mut().filter_map(|(peer, wire)| Some((*peer, wire.as_mut()?))) {
            let signals = wire.poll().map_err(|error| explain(health, self.tag, peer, &error))?;
            missing = missing.or((signals.sent.min(signals.received) < parcels).then_some(peer));
            activity = activity.wrapping_add(signals.activity);
        }
        self.activity[1] = activity;
        Ok(missing)
    }

    /// Polls, and says whether any byte has moved since this was last asked.
    pub fn has_moved(&mut self, health: &Health) -> Result<bool, Failed> {
        self.poll(health, 0)?;
        let [earlier, now] = &mut self.activity;
        Ok(std::mem::replace(earlier, *now) != *now)
    }
}

#[cold]
fn explain(health: &Health, [number, own]: Tag, peer: usize, error: &WireError) -> Failed {
    let (rank_table, own) = (&health.rank_table, Fingerprint(own));
    let fail = |kind, what: String| _ = health.control_block.fail(Failure::new(kind, vec![peer], what));
    match *error {
        WireError::Closed => health.publish_departure(peer, own),
        WireError::Unexpected { tag: [other, theirs], .. } if other == number => {
            health.publish_mismatch(number, own, peer, Fingerprint(theirs));
        }
        WireError::Unexpected { tag: [other, theirs], .. } => fail(
            FailureKind::InvalidUsage,
            format!(
                "the calls on communicator {:?} differ between ranks: rank {} is in call {number}, {own}, but {} in call \
                 {other}, {}",
                rank_table.name,
                rank_table.rank,
                rank_table.describe(peer),
                Fingerprint(theirs)
            ),
        ),
        WireError::Broken(ref cause) => {
            let [from, to] = [rank_table.rank, peer].map(|rank| rank_table.describe(rank));
            fail(FailureKind::Remote, format!("the connection from {from} to {to} has failed: {cause}"));
        }
    }
    Failed
}
