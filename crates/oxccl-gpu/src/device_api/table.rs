//! What kernels know of a communicator's windows. A window's handle is the address of its entry.

use std::ops::Range;

use super::{FlatWindow, WindowHead};
use crate::driver::{Address, Result};
use crate::peer_memory::flat::{Flat, LEAST_STRIDE};
use crate::{Allocation, Engine, MAX_WINDOWS};

/// An `ncclDevCommWindowTable` has this many entries of three words, and then the address of the next one.
const LINK_ENTRIES: usize = 32;
const LINK_BYTES: usize = 8 * (3 * LINK_ENTRIES + 1);
const LIST_BYTES: usize = LINK_BYTES * MAX_WINDOWS / LINK_ENTRIES;

/// A stride that leads out of the address space, so that a kernel faults and never takes its own part for a peer's.
const NO_STRIDE_4G: u32 = 1 << 16;
const STRIDES: usize = 1 + NO_STRIDE_4G.ilog2() as usize;

/// Kernels reach 16 TiB from the base of multicast addresses, and the first mapping is put in the middle of that.
const MULTIMEM_REACH: u64 = 1 << 44;

/// An unused entry, an entry for each slot, the list of them by address, and each world rank's distance at each stride.
pub struct WindowTable {
    memory: Allocation,
    entry_bytes: usize,
    lsa_team: Range<usize>,
    ranks: usize,
    links: usize,
    /// A bit for each stride whose distances have been written.
    strides: u32,
    multimem_base: Option<Address>,
}

impl WindowTable {
    /// For an LSA team among `ranks`.
    pub fn new(engine: &Engine, lsa_team: Range<usize>, ranks: usize) -> Result<Self> {
        // Entries share no cache line, since a running kernel may hold one while its neighbour is written.
        let entry_bytes = (size_of::<WindowHead>() + 16 * lsa_team.len()).next_multiple_of(128);
        let bytes = entry_bytes * (1 + MAX_WINDOWS) + LIST_BYTES + 4 * ranks * STRIDES;
        let memory = Allocation::new(engine.device(), bytes)?;
        let table = Self { memory, entry_bytes, lsa_team, ranks, links: 1, strides: 0, multimem_base: None };
        // SAFETY: the list is within the table.
        unsafe { engine.clear(table.list(), LIST_BYTES) }.map(|()| table)
    }

    /// Its start, and the bytes of an entry.
    pub fn layout(&self) -> (Address, usize) {
        (self.memory.address(), self.entry_bytes)
    }

    /// The handle of the window in `slot`.
    pub fn handle(&self, slot: usize) -> Address {
        assert!(slot < MAX_WINDOWS);
        self.memory.address() + ((1 + slot) * self.entry_bytes) as u64
    }

    /// The `ncclDevCommWindowTable`.
    pub fn list(&self) -> Address {
        self.memory.address() + ((1 + MAX_WINDOWS) * self.entry_bytes) as u64
    }

    /// What an `ncclMultimemHandle` holds, once any window has a multicast address.
    pub fn multimem_base(&self) -> Address {
        self.multimem_base.unwrap_or(0)
    }

    /// How NVIDIA's kernels find a window that starts at `own` on this rank, which is `lsa_rank`. `flat` starts at the
    /// part of LSA rank 0.
    pub fn flatten(&mut self, own: Address, lsa_rank: usize, flat: Option<Flat>, multimem: Address) -> FlatWindow {
        let stride_4g = flat.map_or(NO_STRIDE_4G, |flat| (flat.stride / LEAST_STRIDE) as u32);
        let base = flat.map_or(own.wrapping_sub((lsa_rank as u64 * u64::from(stride_4g)) << 32), |flat| flat.base);
        if multimem != 0 {
            self.multimem_base.get_or_insert(base_around(multimem));
        }
        FlatWindow { base, stride_4g, multimem_4k: pages_from(self.multimem_base(), multimem) }
    }

    /// Writes a slot's entry, with the start and length of each LSA rank's part.
    pub fn set(&mut self, engine: &Engine, slot: usize, mut head: WindowHead, parts: &[[u64; 2]]) -> Result<()> {
        if head.bytes > 0 {
            head.peer_deltas = self.peer_deltas(engine, head.stride_4g)?;
        }
        let entry = [bytemuck::bytes_of(&head), bytemuck::cast_slice(parts)].concat();
        assert!(entry.len() <= self.entry_bytes);
        let (list, handle) = (self.list(), self.handle(slot));
        let link = |number: usize| list + (number * LINK_BYTES) as u64;
        // SAFETY: the entry and the list are within the table.
        unsafe {
            engine.write(handle, &entry)?;
            let listed = link(slot / LINK_ENTRIES) + 24 * (slot % LINK_ENTRIES) as u64;
            engine.write(listed, &[head.start, head.bytes, handle])?;
            while self.links <= slot / LINK_ENTRIES {
                engine.write(link(self.links) - 8, &[link(self.links)])?;
                self.links += 1;
            }
        }
        Ok(())
    }

    /// The address of each world rank's distance from LSA rank 0, in units of 4 GiB.
    fn peer_deltas(&mut self, engine: &Engine, stride_4g: u32) -> Result<Address> {
        assert!(stride_4g.is_power_of_two() && stride_4g <= NO_STRIDE_4G);
        let row = self.list() + (LIST_BYTES + 4 * self.ranks * stride_4g.ilog2() as usize) as u64;
        if self.strides & stride_4g == 0 {
            let mut deltas = vec![i32::MIN; self.ranks];
            (0..).zip(&mut deltas[self.lsa_team.clone()]).for_each(|(rank, delta)| *delta = rank * stride_4g as i32);
            // SAFETY: the table has a row for each stride.
            unsafe { engine.write(row, &deltas) }?;
            self.strides |= stride_4g;
        }
        Ok(row)
    }
}

fn base_around(first: Address) -> Address {
    first.saturating_sub(MULTIMEM_REACH / 2).max(4096) & !4095
}

/// Zero if kernels cannot reach the address. They then fault, since nothing is mapped at the base.
fn pages_from(base: Address, address: Address) -> u32 {
    let distance = address.checked_sub(base).filter(|bytes| bytes.is_multiple_of(4096));
    distance.and_then(|bytes| (bytes >> 12).try_into().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multicast_mappings_are_reached_on_both_sides_of_the_first() {
        for first in [0x7f12_3420_0000, 0x3_0200_0000] {
            let base = base_around(first);
            for address in [first, first - (1 << 33), first + (1 << 40)] {
                assert_eq!(base + (u64::from(pages_from(base, address)) << 12), address);
            }
            assert_eq!([0, first + 256, first + (1 << 45)].map(|address| pages_from(base, address)), [0; 3]);
        }
    }
}
