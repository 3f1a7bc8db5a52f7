//! The sending end of a ring.

use super::ping_pong::{PingPong, PingPongSlot};
use crate::Transfer;
use crate::kernel::{Stager, Store, claim_lines, copy, copy_and_refill};
use crate::layout::LINE;
use crate::pipe::Pipe;
use crate::protocol::{Cell, RingWriter};
use crate::windows::WindowPosition;
use crate::work::Progress;

#[derive(Clone, Copy)]
enum State {
    Idle,
    /// This many bytes have gone into the ring.
    Copying(usize),
    /// The receiver has been told where to read the message.
    Lent,
}

pub(super) struct Outbox {
    pipe: Pipe,
    writer: RingWriter,
    stager: Stager,
    state: State,
    sent: u64,
}

impl Outbox {
    pub fn new(pipe: Pipe) -> Self {
        Self { pipe, writer: RingWriter::new(pipe.shape, 0), stager: Stager::NEW, state: State::Idle, sent: 0 }
    }

    pub fn start_at(&mut self, sequence: u64) {
        self.writer = RingWriter::new(self.pipe.shape, sequence);
    }

    /// The number of the message under way, from one.
    pub fn number(&self) -> u64 {
        self.sent + 1
    }

    /// # Safety
    /// The buffer must be valid, and `send` the same until it is done.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        send: &Transfer,
        ping_pong: &mut PingPong,
        may_lend: impl FnOnce() -> bool,
    ) -> Progress {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.state {
                State::Idle if may_lend() => self.lend(send),
                State::Idle => self.copy_fragment(send, ping_pong, 0),
                State::Copying(offset) => self.copy_fragment(send, ping_pong, offset),
                State::Lent if self.writer.is_drained(self.pipe.credit()) => self.finish(),
                State::Lent => Progress::Blocked,
            }
        }
    }

    /// The bytes of the message under way that have been copied.
    #[inline]
    pub fn copied(&self) -> usize {
        if let State::Copying(offset) = self.state { offset } else { 0 }
    }

    /// Empties `slot` into `target`, and sends it back with the next `bytes` of `send`. False, with nothing done,
    /// unless those are a whole fragment between the first and the last.
    ///
    /// # Safety
    /// As for [`Self::advance`]. This rank must hold the ping-pong slot, and `target` be valid for `bytes`.
    pub unsafe fn refill(&mut self, send: &Transfer, slot: PingPongSlot, target: *mut u8, bytes: usize) -> bool {
        let State::Copying(offset) = self.state else { return false };
        let bytes_left = send.call.segment_bytes() - offset;
        let fits = bytes < bytes_left && bytes == self.pipe.next_fragment(bytes_left).bytes;
        let Some(cell) = fits.then(|| self.writer.reserve(0, self.pipe.credit())).flatten() else { return false };
        // SAFETY: passed on from the caller, and the fragment is inside the buffer.
        unsafe { copy_and_refill(slot.data, target, send.buffer.address.add(offset), bytes, Store::Streamed) };
        self.post(cell, send, slot.name);
        self.state = State::Copying(offset + bytes);
        true
    }

    /// Fetches the next header: a rank that has received from a peer often sends to it next.
    #[inline]
    pub fn prepare_reply(&self) {
        if let Some(next) = self.writer.free_cell(0) {
            claim_lines(self.pipe.header(next.header).cast(), LINE);
        }
    }

    #[inline]
    unsafe fn copy_fragment(&mut self, send: &Transfer, ping_pong: &mut PingPong, offset: usize) -> Progress {
        let bytes_left = send.call.segment_bytes() - offset;
        let (fragment, source) = (self.pipe.next_fragment(bytes_left), send.buffer.address.wrapping_add(offset));
        let slot = ping_pong.last().filter(|_| fragment.body_bytes > 0);
        let ring_bytes = if slot.is_some() { 0 } else { fragment.body_bytes };
        let Some(cell) = self.writer.reserve(ring_bytes, self.pipe.credit()) else { return Progress::Blocked };
        if let Some(slot) = slot {
            // SAFETY: the fragment is inside the buffer, and fits in the ping-pong slot, which this rank holds.
            unsafe { copy(source, slot.data, fragment.bytes, Store::Cached) };
            self.post(cell, send, slot.name);
            ping_pong.give_last();
        } else {
            // SAFETY: the fragment is inside the buffer, and the cell is reserved for it.
            unsafe { self.stager.copy(source, self.pipe.data(cell, fragment), fragment.bytes) };
            self.post(cell, send, WindowPosition::NOWHERE.0);
            self.pipe.claim_next(&self.writer, fragment);
        }
        if fragment.bytes == bytes_left {
            return self.finish();
        }
        self.state = State::Copying(offset + fragment.bytes);
        Progress::Moved
    }

    fn lend(&mut self, send: &Transfer) -> Progress {
        let Some(cell) = self.writer.reserve(0, self.pipe.credit()) else { return Progress::Blocked };
        self.post(cell, send, WindowPosition::of(&send.buffer).0);
        self.state = State::Lent;
        Progress::Moved
    }

    #[inline]
    fn post(&mut self, cell: Cell, send: &Transfer, argument: u64) {
        self.pipe.post(&mut self.writer, cell, send.call.fingerprint(), argument);
    }

    #[inline]
    fn finish(&mut self) -> Progress {
        self.state = State::Idle;
        self.sent += 1;
        Progress::Done
    }
}
