//! Callers' memory that peers map: windows and registered buffers.

pub mod allocation;
pub mod buffers;
pub mod host;
pub mod identity;
pub mod retirements;
pub mod windows;
pub mod writers;

/// A checked buffer; null and empty where it is unused.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.bytes).min(other.address + other.bytes)
    }

    /// Where `part` starts in this span, if all of it lies there.
    #[inline]
    pub fn offset_of(self, part: Self) -> Option<usize> {
        part.address
            .checked_sub(self.address)
            .filter(|&offset| offset < self.bytes && part.bytes <= self.bytes - offset)
    }
}
