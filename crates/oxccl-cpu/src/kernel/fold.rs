//! The reduction loop: a tile of every source is folded in registers, then stored to every target.

use std::num::NonZeroU16;

use super::copy::{STREAM_UNIT, Store, write};
use super::element::Element;
use super::number::Number;
use super::prefetch::{read_ahead, walk};

/// Every kernel handles this many bytes or more.
pub(super) const GRAIN: usize = 32;

/// One reduction. A target may be one of the sources.
pub(super) struct FoldArgs<'a> {
    /// By rank; at least one.
    pub sources: &'a [*const u8],
    /// By rank.
    pub scales: &'a [u64],
    /// What an average divides by.
    pub ranks: NonZeroU16,
    /// Streamed targets are aligned for it.
    pub targets: &'a [(*mut u8, Store)],
    /// Streamed if any target is.
    pub store: Store,
    /// Whole elements, and at least [`GRAIN`].
    pub bytes: usize,
}

pub(super) const SUM: u8 = 0;
pub(super) const PRODUCT: u8 = 1;
pub(super) const GREATEST: u8 = 2;
pub(super) const LEAST: u8 = 3;
pub(super) const AVERAGE: u8 = 4;
pub(super) const SCALED_SUM: u8 = 5;

/// Runs a job in tiles of `LARGE` elements, and its end in tiles of `SMALL`, which divide [`GRAIN`].
///
/// # Safety
/// The job's sources and targets must be valid for its bytes, and the processor have what `E` and `HAS_AVX` call for.
#[inline(always)]
pub(super) unsafe fn fold<E: Element, const OP: u8, const LARGE: usize, const SMALL: usize, const HAS_AVX: bool>(
    job: &FoldArgs<'_>,
) {
    let (large, small) = (size_of::<[E::Bits; LARGE]>(), size_of::<[E::Bits; SMALL]>());
    const { assert!(GRAIN.is_multiple_of(size_of::<[E::Bits; SMALL]>())) };
    const { assert!(size_of::<[E::Bits; LARGE]>().is_multiple_of(STREAM_UNIT)) };
    // SAFETY: every tile lies within the job's bytes, and large ones start at multiples of the streaming unit.
    unsafe {
        // The last tile overlaps the one before it, whose stores may change a source, so it is folded first.
        let last_offset = job.bytes - small;
        let last =
            if job.bytes.is_multiple_of(small) { None } else { Some(fold_tile::<E, OP, SMALL>(job, last_offset)) };
        for offset in walk::<[E::Bits; LARGE]>(job.bytes, job.store) {
            let tile = fold_tile::<E, OP, LARGE>(job, offset);
            for &(target, store) in job.targets {
                keep_rolled();
                write::<_, HAS_AVX>(target.add(offset), tile, store);
            }
        }
        let mut offset = job.bytes - job.bytes % large;
        while offset <= last_offset {
            write_cached::<_, HAS_AVX>(job, offset, fold_tile::<E, OP, SMALL>(job, offset));
            offset += small;
        }
        if let Some(tile) = last {
            write_cached::<_, HAS_AVX>(job, last_offset, tile);
        }
    }
}

#[inline(always)]
unsafe fn write_cached<Tile: Copy, const HAS_AVX: bool>(job: &FoldArgs<'_>, offset: usize, tile: Tile) {
    for &(target, _) in job.targets {
        keep_rolled();
        // SAFETY: passed on from the caller.
        unsafe { write::<_, HAS_AVX>(target.add(offset), tile, Store::Cached) };
    }
}

#[inline(always)]
unsafe fn fold_tile<E: Element, const OP: u8, const N: usize>(job: &FoldArgs<'_>, offset: usize) -> [E::Bits; N] {
    // SAFETY: passed on from the caller.
    unsafe {
        let mut total = load::<E, OP, N>(job, 0, offset);
        for rank in 1..job.sources.len() {
            keep_rolled();
            let term = load::<E, OP, N>(job, rank, offset);
            for lane in 0..N {
                total[lane] = match OP {
                    PRODUCT => total[lane].multiply(term[lane]),
                    GREATEST => total[lane].greatest(term[lane]),
                    LEAST => total[lane].least(term[lane]),
                    _ => total[lane].add(term[lane]),
                };
            }
        }
        if OP == AVERAGE {
            for value in &mut total {
                *value = value.divide(job.ranks);
            }
        }
        E::narrow_tile(total)
    }
}

#[inline(always)]
unsafe fn load<E: Element, const OP: u8, const N: usize>(
    job: &FoldArgs<'_>,
    rank: usize,
    offset: usize,
) -> [E::Wide; N] {
    read_ahead::<[E::Bits; N]>(job.sources[rank], offset, job.bytes);
    // SAFETY: passed on from the caller.
    let mut term = unsafe { E::widen_tile(job.sources[rank].add(offset).cast::<[E::Bits; N]>().read_unaligned()) };
    if OP == SCALED_SUM {
        let scale = E::widen(E::truncate(job.scales[rank]));
        for value in &mut term {
            *value = value.multiply(scale);
        }
    }
    term
}

/// Stops the compiler from unrolling a loop over ranks, which makes every kernel larger and none faster.
#[inline(always)]
fn keep_rolled() {
    // SAFETY: it has no instructions.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags))
    };
}
