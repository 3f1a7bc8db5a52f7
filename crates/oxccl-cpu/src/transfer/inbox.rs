//! The receiving end of a ring.

use oxccl_plan::Fault;

use super::ping_pong::{PingPong, PingPongSlot};
use crate::Transfer;
use crate::kernel::{Store, claim_lines, copy};
use crate::pipe::Pipe;
use crate::presence::Presence;
use crate::protocol::RingReader;
use crate::tuning::PIECE_BYTES;
use crate::windows::{WindowPosition, Windows};
use crate::work::Progress;

pub(super) struct Inbox {
    pipe: Pipe,
    reader: RingReader,
    /// The bytes of the message under way that have been taken.
    offset: usize,
    received: u64,
}

impl Inbox {
    pub fn new(pipe: Pipe) -> Self {
        Self { pipe, reader: RingReader::new(pipe.shape, 0), offset: 0, received: 0 }
    }

    pub fn start_at(&mut self, sequence: u64) {
        self.reader = RingReader::new(self.pipe.shape, sequence);
    }

    /// The number of the message under way, from one.
    pub fn number(&self) -> u64 {
        self.received + 1
    }

    pub fn has_message(&self) -> bool {
        self.pipe.peek(&self.reader).is_some()
    }

    /// Whether a fragment has come for a long receive, and ends before byte `limit` of it.
    #[inline]
    pub fn has_long_fragment_before(&self, receive: &Transfer, limit: usize) -> bool {
        let bytes = receive.call.segment_bytes();
        Store::for_bytes(bytes) == Store::Streamed
            && self.offset + self.pipe.next_fragment(bytes - self.offset).bytes <= limit
            && self.pipe.peek(&self.reader).is_some()
    }

    /// `refill` may take over a ping-pong slot of a long receive, and says whether it has: it is given where the bytes
    /// go, and how many they are.
    ///
    /// # Safety
    /// The buffer must be valid, and `receive` the same until it is done.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        receive: &Transfer,
        ping_pong: &mut PingPong,
        sender: &Presence,
        windows: &Windows,
        refill: impl FnOnce(PingPongSlot, *mut u8, usize) -> bool,
    ) -> Result<Progress, Fault> {
        let Some((sent, argument)) = self.pipe.peek(&self.reader) else { return Ok(Progress::Blocked) };
        let place = WindowPosition(argument);
        if !sent.call().is_some_and(|send| send.fits(&receive.call)) {
            let expected = receive.call.fingerprint();
            return Err(Fault::TransferMismatch { number: self.number(), sender: receive.peer(), sent, expected });
        }
        // SAFETY: the cell is this rank's, and the message has the size of the buffer.
        Ok(unsafe {
            if place == WindowPosition::NOWHERE {
                self.take_fragment(receive)
            } else if let Some(slot) = ping_pong.named(argument) {
                self.unload(receive, slot, ping_pong, refill)
            } else {
                let source = windows.resolve(receive.peer(), place).expect("all ranks have added the window");
                self.pull_piece(receive, source, sender)
            }
        })
    }

    #[inline]
    unsafe fn take_fragment(&mut self, receive: &Transfer) -> Progress {
        let bytes = receive.call.segment_bytes();
        let fragment = self.pipe.next_fragment(bytes - self.offset);
        let cell = self.reader.cell(fragment.body_bytes);
        // SAFETY: the sender has put this fragment in the cell.
        unsafe { self.append(receive, self.pipe.data(cell, fragment), fragment.bytes) };
        self.reader.release(cell, self.pipe.credit());
        if self.offset == bytes { self.finish() } else { Progress::Moved }
    }

    #[inline]
    unsafe fn unload(
        &mut self,
        receive: &Transfer,
        slot: PingPongSlot,
        ping_pong: &mut PingPong,
        refill: impl FnOnce(PingPongSlot, *mut u8, usize) -> bool,
    ) -> Progress {
        let bytes = receive.call.segment_bytes();
        let fragment = self.pipe.next_fragment(bytes - self.offset);
        claim_lines(slot.data, fragment.bytes);
        let target = receive.buffer.address.wrapping_add(self.offset);
        if Store::for_bytes(bytes) == Store::Streamed && refill(slot, target, fragment.bytes) {
            self.offset += fragment.bytes;
        } else {
            ping_pong.keep(slot);
            // SAFETY: the sender has put this fragment in the ping-pong slot.
            unsafe { self.append(receive, slot.data, fragment.bytes) };
        }
        self.reader.release(self.reader.cell(0), self.pipe.credit());
        if self.offset == bytes { self.finish() } else { Progress::Moved }
    }

    /// The cell stays in the ring, and so the sender waits, until all of its buffer has been read.
    unsafe fn pull_piece(&mut self, receive: &Transfer, source: *const u8, sender: &Presence) -> Progress {
        let bytes = receive.call.segment_bytes();
        // SAFETY: the sender has lent `bytes` at `source`.
        unsafe { self.append(receive, source.add(self.offset), (bytes - self.offset).min(PIECE_BYTES)) };
        if sender.has_withdrawn() {
            return Progress::Blocked;
        }
        if self.offset < bytes {
            return Progress::Moved;
        }
        self.reader.release(self.reader.cell(0), self.pipe.credit());
        self.finish()
    }

    #[inline]
    unsafe fn append(&mut self, receive: &Transfer, source: *const u8, bytes: usize) {
        let store = Store::for_bytes(receive.call.segment_bytes());
        // SAFETY: the caller's bytes are readable, and no more than the buffer has left.
        unsafe { copy(source, receive.buffer.address.wrapping_add(self.offset), bytes, store) };
        self.offset += bytes;
    }

    #[inline]
    fn finish(&mut self) -> Progress {
        self.offset = 0;
        self.received += 1;
        Progress::Done
    }
}
