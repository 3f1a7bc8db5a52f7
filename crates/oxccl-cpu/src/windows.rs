//! The windows that this rank has mapped, and places in them as ranks name them to one another.

use crate::Buffer;

const SLOT_BITS: u32 = 12;

/// A window's slot and an offset in it, in one word.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct WindowPosition(pub u64);

impl WindowPosition {
    pub const NOWHERE: Self = Self(u64::MAX);

    #[inline]
    pub fn of(buffer: &Buffer) -> Self {
        buffer.window.map_or(Self::NOWHERE, |(slot, offset)| Self((offset as u64) << SLOT_BITS | slot as u64))
    }
}

#[derive(Default)]
pub(crate) struct Windows {
    /// For each slot, every rank's region in the last window that had it.
    bases: Vec<Vec<*mut u8>>,
}

impl Windows {
    pub fn add(&mut self, slot: usize, bases: Vec<*mut u8>) {
        assert!(slot < 1 << SLOT_BITS, "window slot {slot} does not fit in a place");
        if self.bases.len() <= slot {
            self.bases.resize(slot + 1, Vec::new());
        }
        self.bases[slot] = bases;
    }

    /// Where a place of `rank` is mapped here, unless it is nowhere.
    #[inline]
    pub fn resolve(&self, rank: usize, place: WindowPosition) -> Option<*mut u8> {
        let (slot, offset) = (place.0 as usize & ((1 << SLOT_BITS) - 1), (place.0 >> SLOT_BITS) as usize);
        let base = self.bases.get(slot)?.get(rank)?;
        (place != WindowPosition::NOWHERE).then(|| base.wrapping_add(offset))
    }
}
