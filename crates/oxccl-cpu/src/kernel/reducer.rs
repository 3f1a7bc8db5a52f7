//! Reduces one run of bytes from every rank into any number of targets.

use std::mem::MaybeUninit;
use std::num::NonZeroU16;

use oxccl_plan::{DataType, MAX_RANKS, Op, Plan};

use super::copy::{STREAM_UNIT, Store, copy, finish_streaming};
use super::float_mode::FloatMode;
use super::fold::{FoldArgs, GRAIN};
use super::select::{Kernel, Kernels, kernels};
use crate::layout::LINE;

/// A kernel, and room for its operands so that a call allocates nothing.
pub(crate) struct Reducer {
    /// Each rank's scalar, for a scaled sum.
    pub scales: Box<[u64]>,
    /// What an average divides by.
    pub ranks: NonZeroU16,
    kernels: Kernels,
    kernel: Kernel,
    sources: Vec<*const u8>,
    targets: Vec<(*mut u8, Store)>,
    /// Streamed if any target is.
    store: Store,
    caller_mode: FloatMode,
}

impl Reducer {
    pub fn new(ranks: usize) -> Self {
        let kernels = kernels();
        Self {
            scales: vec![0; ranks].into(),
            ranks: NonZeroU16::new(ranks as u16).unwrap_or(NonZeroU16::MIN),
            kernels,
            kernel: (kernels.select)(DataType::F32, Op::Sum),
            sources: vec![std::ptr::null(); ranks],
            targets: Vec::with_capacity(ranks),
            store: Store::Cached,
            caller_mode: FloatMode::current(),
        }
    }

    /// Changes the number of sources, to no more than the ranks that it was made for.
    pub fn set_sources(&mut self, sources: usize) {
        self.sources.resize(sources, std::ptr::null());
    }

    /// Starts a call, which stays on this thread.
    #[inline]
    pub fn select(&mut self, data_type: DataType, op: Op) {
        self.kernel = (self.kernels.select)(data_type, op);
        self.caller_mode = FloatMode::current();
    }

    /// Makes `bytes` of the one result of a call: a reduction, or a copy of its only sender's data.
    ///
    /// # Safety
    /// As for [`Self::reduce`].
    #[inline]
    pub unsafe fn combine(
        &mut self,
        plan: &Plan,
        source: impl Fn(usize) -> *const u8,
        targets: impl Iterator<Item = (*mut u8, Store)>,
        bytes: usize,
    ) {
        // SAFETY: passed on from the caller.
        unsafe {
            match (plan.shape.reduces, plan.senders.iter().next()) {
                (false, Some(root)) => {
                    targets.for_each(|(target, store)| copy(source(root), target, bytes, store));
                }
                _ => self.reduce(source, targets, bytes),
            }
        }
    }

    /// Folds the ranks' sources in rank order. A target may be one of the sources.
    ///
    /// # Safety
    /// Unless `bytes` is zero, every source and target must be valid for that many, and aligned for the elements.
    #[inline]
    pub unsafe fn reduce(
        &mut self,
        source: impl Fn(usize) -> *const u8,
        targets: impl IntoIterator<Item = (*mut u8, Store)>,
        bytes: usize,
    ) {
        self.aim(source, targets);
        // SAFETY: passed on from the caller.
        unsafe { self.fire(bytes) };
    }

    /// The first half of [`Self::reduce`], which touches no data.
    #[inline(always)]
    pub fn aim(&mut self, source: impl Fn(usize) -> *const u8, targets: impl IntoIterator<Item = (*mut u8, Store)>) {
        for (rank, slot) in self.sources.iter_mut().enumerate() {
            *slot = source(rank);
        }
        self.targets.clear();
        targets.into_iter().for_each(|target| self.targets.push(target));
        let streams = self.targets.iter().any(|&(_, store)| store == Store::Streamed);
        self.store = if streams { Store::Streamed } else { Store::Cached };
    }

    /// The second half of [`Self::reduce`], once for each aim.
    ///
    /// # Safety
    /// As for [`Self::reduce`].
    #[inline(always)]
    pub unsafe fn fire(&mut self, bytes: usize) {
        let _mode = self.caller_mode.suspend();
        // SAFETY: passed on from the caller.
        unsafe { if self.store == Store::Streamed { self.stream(bytes) } else { self.fold(bytes) } }
    }

    /// Takes the bytes before a streamed target's first line by themselves. Targets that are aligned otherwise are cached:
    /// a line that two tiles share would go to memory in halves.
    unsafe fn stream(&mut self, bytes: usize) {
        let streamed = self.targets.iter().find(|&&(_, store)| store == Store::Streamed);
        let head = streamed.map_or(0, |(target, _)| target.addr().wrapping_neg() % LINE).min(bytes);
        for offset in (0..head).step_by(GRAIN) {
            // SAFETY: this is whole elements of the caller's bytes, and no longer than a grain.
            unsafe { self.fold_padded(offset, GRAIN.min(head - offset)) };
        }
        self.sources.iter_mut().for_each(|source| *source = source.wrapping_add(head));
        for (target, store) in &mut self.targets {
            *target = target.wrapping_add(head);
            if !target.addr().is_multiple_of(LINE) {
                *store = Store::Cached;
            }
        }
        // SAFETY: these are the rest of the caller's bytes, and streamed targets are aligned.
        unsafe { self.fold(bytes - head) };
        finish_streaming();
    }

    #[inline(always)]
    unsafe fn fold(&self, bytes: usize) {
        // SAFETY: passed on from the caller.
        unsafe {
            match bytes {
                0 => {}
                1..GRAIN => self.fold_padded(0, bytes),
                _ => self.run(&self.sources, &self.targets, bytes),
            }
        }
    }

    /// Pads less than a grain to a whole one, which spares every kernel a scalar loop.
    #[inline(never)]
    unsafe fn fold_padded(&self, offset: usize, bytes: usize) {
        let mut grains = [MaybeUninit::<[u8; GRAIN]>::uninit(); MAX_RANKS];
        let mut padded = [MaybeUninit::<*const u8>::uninit(); MAX_RANKS];
        let mut result = [0u8; GRAIN];
        // SAFETY: the bytes are inside every source and target, and fit in a grain; every source gets one.
        unsafe {
            for ((source, grain), padded) in self.sources.iter().zip(&mut grains).zip(&mut padded) {
                let grain = grain.write([0; GRAIN]).as_mut_ptr();
                copy(source.wrapping_add(offset), grain, bytes, Store::Cached);
                padded.write(grain);
            }
            let padded = std::slice::from_raw_parts(padded.as_ptr().cast(), self.sources.len());
            self.run(padded, &[(result.as_mut_ptr(), Store::Cached)], GRAIN);
            for &(target, _) in &self.targets {
                copy(result.as_ptr(), target.wrapping_add(offset), bytes, Store::Cached);
            }
        }
    }

    #[inline]
    unsafe fn run(&self, sources: &[*const u8], targets: &[(*mut u8, Store)], bytes: usize) {
        // SAFETY: passed on from the caller.
        unsafe {
            (self.kernel)(&FoldArgs {
                sources,
                scales: &self.scales,
                ranks: self.ranks,
                targets,
                store: self.store,
                bytes,
            })
        };
    }
}

const _: () = assert!(LINE.is_multiple_of(STREAM_UNIT));
