//! Short messages between the ranks of a local communicator. Nobody waits for them or makes room for them, so they can
//! be lost.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use oxccl_os::lock;

use super::ControlBlock;
use super::layout::{NOTES, age_of, monotonic_nanos};

impl ControlBlock {
    /// The longest note, in bytes.
    pub const MAX_NOTE: usize = 512;

    /// Leaves a note for the ranks of the local communicator that have a bit in `readers`.
    pub fn send_note(&self, readers: u64, note: &[u8]) {
        let (_writing, slot) = (lock(&self.writing), self.slot());
        let number = slot.notes_sent.load(Relaxed) + 1;
        slot.notes[number as usize % NOTES].write(number, &[&readers.to_le_bytes(), note].concat());
        slot.notes_sent.store(number, Release);
    }

    /// The notes for this rank that are new.
    pub fn take_notes(&self) -> Vec<Vec<u8>> {
        let mut notes = Vec::new();
        for (slot, read) in self.layout.slots[..self.layout.size()].iter().zip(lock(&self.notes_read).iter_mut()) {
            let sent = slot.notes_sent.load(Acquire);
            for number in std::mem::replace(read, sent).max(sent.saturating_sub(NOTES as u64)) + 1..=sent {
                if let Some((_, bytes)) = slot.notes[number as usize % NOTES].read().filter(|note| note.0 == number)
                    && let Some((readers, note)) = bytes.split_first_chunk()
                    && u64::from_le_bytes(*readers) >> self.rank & 1 == 1
                {
                    notes.push(note.to_vec());
                }
            }
        }
        notes
    }

    /// Says which child this rank is still trying to join. It works after the rank has left, too.
    pub(crate) fn show_intent(&self, intent: &[u8]) {
        let _writing = lock(&self.writing);
        self.slot().intent.write(monotonic_nanos(), intent);
    }

    /// What `rank` has last shown, and how long ago.
    pub(crate) fn intent(&self, rank: usize) -> Option<(Vec<u8>, Duration)> {
        let (shown, intent) = self.layout.slots[rank].intent.read()?;
        Some((intent, age_of(shown)))
    }
}
