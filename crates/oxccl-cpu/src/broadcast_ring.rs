//! One ring that the root of the last broadcast writes, and every other rank reads.

use oxccl_plan::{Fingerprint, RankSet};

use crate::kernel::{Stager, Store, copy};
use crate::layout::Layout;
use crate::pipe::Pipe;
use crate::protocol::{RingReader, RingShape, RingWriter};
use crate::tuning::{BROADCAST_RING_BYTES, BROADCAST_RING_CELLS};

/// What a fragment says of the call that it belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub call: Fingerprint,
    /// The call's number among the collectives.
    pub number: u64,
}

pub(crate) struct BroadcastRing {
    /// The only rank that may post, once there has been a broadcast.
    pub root: Option<usize>,
    /// The last that this rank has finished.
    pub last_call: Option<Fingerprint>,
    peers: RankSet,
    pipe: Pipe,
    /// The same ring with each rank's credit.
    pipes: Box<[Pipe]>,
    /// The root's too keeps up, since the next root may be another.
    reader: RingReader,
    writer: RingWriter,
    stager: Stager,
}

impl BroadcastRing {
    /// # Safety
    /// The layout's memory must be zeroed at first, outlive this, and be used only by the engines of its ranks.
    pub unsafe fn new(layout: &Layout, rank: usize, ranks: usize) -> Self {
        let shape = RingShape { cells: BROADCAST_RING_CELLS as u32, bytes: BROADCAST_RING_BYTES as u32 };
        let pipes: Box<[_]> = (0..ranks).map(|reader| Pipe { ring: layout.broadcast_ring(reader), shape }).collect();
        Self {
            root: None,
            last_call: None,
            peers: RankSet::all(ranks).without(rank),
            pipe: pipes[rank],
            pipes,
            reader: RingReader::new(shape, 0),
            writer: RingWriter::new(shape, 0),
            stager: Stager::NEW,
        }
    }

    pub fn start_at(&mut self, sequence: u64) {
        self.reader = RingReader::new(self.pipe.shape, sequence);
    }

    /// Hands the ring to `root`. Before it posts, a step with all ranks must show that they have read what is there.
    pub fn appoint(&mut self, root: usize) {
        self.root = (!self.peers.is_empty()).then_some(root);
        self.writer = RingWriter::following(&self.reader);
    }

    /// Posts a fragment of the `bytes_left` at `source`, and gives its size; or the ranks that have left no room.
    ///
    /// # Safety
    /// This rank must be the root, and the bytes readable.
    #[inline]
    pub unsafe fn post(&mut self, label: Label, source: *const u8, bytes_left: usize) -> Result<usize, RankSet> {
        let fragment = self.pipe.next_fragment(bytes_left);
        let credits = self.peers.iter().map(|peer| (peer, self.pipes[peer].credit()));
        let cell = self.writer.reserve_among(fragment.body_bytes, credits)?;
        // SAFETY: the fragment is inside the caller's bytes, and the cell is reserved for it.
        unsafe { self.stager.copy(source, self.pipe.data(cell, fragment), fragment.bytes) };
        self.pipe.post(&mut self.writer, cell, label.call, label.number);
        self.reader.release(cell, self.pipe.credit());
        self.pipe.claim_next(&self.writer, fragment);
        Ok(fragment.bytes)
    }

    /// The label of the first fragment that this rank has not taken.
    #[inline]
    pub fn peek(&self) -> Option<Label> {
        self.root.and_then(|_| self.pipe.peek(&self.reader)).map(|(call, number)| Label { call, number })
    }

    /// Copies that fragment to `target`, and gives its size.
    ///
    /// # Safety
    /// It must have arrived, the root must have had the same `bytes_left`, and those must be writable.
    #[inline]
    pub unsafe fn take(&mut self, target: *mut u8, bytes_left: usize, store: Store) -> usize {
        let fragment = self.pipe.next_fragment(bytes_left);
        let cell = self.reader.cell(fragment.body_bytes);
        // SAFETY: the root has put this fragment in the cell.
        unsafe { copy(self.pipe.data(cell, fragment), target, fragment.bytes, store) };
        self.reader.release(cell, self.pipe.credit());
        fragment.bytes
    }

    /// The peers that have not taken all that this rank has.
    pub fn laggards(&self) -> RankSet {
        self.peers.iter().filter(|&peer| self.reader.is_ahead(self.pipes[peer].credit())).collect()
    }

    /// Whether `peer` has taken a fragment that this rank has not.
    pub fn is_ahead(&self, peer: usize) -> bool {
        self.reader.is_behind(self.pipes[peer].credit())
    }
}
