//! Short messages to the watchdogs of ranks on any host. They can be lost, so their senders repeat them.

use oxccl_bootstrap::{ControlBlock, ControlPlane};
use serde::{Deserialize, Serialize};

/// The most that a probe may take, which leaves room for its kind and its length.
pub const MOST_PROBE_BYTES: usize = ControlBlock::MAX_NOTE - 3;

#[derive(Serialize, Deserialize)]
pub enum Note {
    /// In search of a deadlock.
    Probe(Vec<u8>),
    /// This rank waits for the reader to make a pair with it.
    Invitation(usize),
}

impl Note {
    /// `local` has the ranks on this host.
    pub fn send(
        &self,
        peers: impl IntoIterator<Item = usize>,
        local: &[usize],
        control_block: &ControlBlock,
        control_plane: Option<&ControlPlane>,
    ) {
        let (note, mut readers) = (postcard::to_stdvec(self).expect("plain data always encodes"), 0);
        for peer in peers {
            match local.binary_search(&peer) {
                Ok(local_rank) => readers |= 1 << local_rank,
                Err(_) => control_plane.iter().for_each(|control_plane| control_plane.send_note(peer, &note)),
            }
        }
        if readers != 0 {
            control_block.send_note(readers, &note);
        }
    }

    /// Those for this rank that are new.
    pub fn take(control_block: &ControlBlock, control_plane: Option<&ControlPlane>) -> impl Iterator<Item = Self> {
        let remote = control_plane.map(ControlPlane::take_notes).unwrap_or_default();
        control_block.take_notes().into_iter().chain(remote).filter_map(|note| postcard::from_bytes(&note).ok())
    }
}
