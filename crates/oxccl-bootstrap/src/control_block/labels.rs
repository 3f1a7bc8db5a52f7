//! The names that a rank gives to its communicator and to its calls.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_os::lock;

use super::ControlBlock;
use super::layout::{LABEL_BYTES, NAME_BYTES, RECENT_CALLS};
use crate::Label;
use crate::failure::clip;

/// Orders the labels of all of this process's ranks.
static STAMPS: AtomicU64 = AtomicU64::new(1);

impl ControlBlock {
    /// Gives the communicator another name. That of its lowest rank counts.
    pub fn rename(&self, name: &str) {
        let _writing = lock(&self.writing);
        self.slot().name.write(STAMPS.fetch_add(1, Relaxed), clip(name, NAME_BYTES).as_bytes());
    }

    /// Gives a [`Label`] to the calls that this rank records from now on.
    pub fn label_calls(&self, name: &str, site: &str) {
        let (_writing, slot, mut bytes) = (lock(&self.writing), self.slot(), [0; LABEL_BYTES]);
        bytes[..8].copy_from_slice(&slot.calls.0.count.load(Relaxed).to_le_bytes());
        let (length, given) = (8 + Label::pack(name, site, &mut bytes[8..]), slot.labels_given.load(Relaxed));
        slot.labels[given as usize % RECENT_CALLS].write(STAMPS.fetch_add(1, Relaxed), &bytes[..length]);
        slot.labels_given.store(given + 1, Relaxed);
    }

    /// A count that changes whenever this rank gives a label.
    #[inline]
    pub fn labels_given(&self) -> u64 {
        self.slot().labels_given.load(Relaxed)
    }

    /// The label that this rank gave last.
    pub fn latest_label(&self) -> Option<Label> {
        self.slot().given_label(self.labels_given().checked_sub(1)?)?.label
    }

    /// The label that `rank` gave to its recent call `call`, as far as that is certain.
    pub fn label_of(&self, rank: usize, call: u64) -> Option<Label> {
        self.layout.label_of(rank, call)
    }
}
