//! The memory that the proxy may touch.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use oxccl_bootstrap::Failure;
use oxccl_transport::{Registration, Span, split};

use crate::gpu::Keep;
use crate::refusal::Miss;
use crate::staging::Staging;

/// Memory that puts can name.
pub struct Region {
    own: Span,
    on_gpu: bool,
    pub(crate) is_in_context: bool,
    /// The parts of the ranks of the LSA team, if they are mapped.
    parts: Vec<Span>,
    /// The value of each word on the GPU that only this proxy writes, by its offset.
    totals: BTreeMap<u64, u64>,
    /// It goes first, so that the NICs let go before the memory is freed.
    registration: Option<Registration>,
    keep: Option<Keep>,
}

impl Region {
    /// This rank's part of a window, which may be removed. If it is on the GPU, its data is staged unless it is
    /// [registered](Self::with_registration).
    ///
    /// # Safety
    /// The memory must be valid for as long as the proxy has the region.
    pub unsafe fn window(own: Span, on_gpu: bool, parts: Vec<Span>) -> Self {
        Self { own, on_gpu, is_in_context: false, parts, totals: BTreeMap::new(), registration: None, keep: None }
    }

    /// A window that the proxy's transport has taken.
    pub fn with_registration(self, registration: Option<Registration>) -> Self {
        Self { registration, ..self }
    }

    /// Says whether a window on the GPU belongs to the program's context, as memory from `cudaMalloc` does.
    pub fn in_context(self, is_in_context: bool) -> Self {
        Self { is_in_context, ..self }
    }

    /// Memory that is registered with the proxy's transport, and stays until the proxy stops.
    ///
    /// # Safety
    /// `keep` must keep the memory valid.
    pub unsafe fn registered(own: Span, on_gpu: bool, registration: Registration, keep: Keep) -> Self {
        Self {
            own,
            on_gpu,
            is_in_context: false,
            parts: Vec::new(),
            totals: BTreeMap::new(),
            registration: Some(registration),
            keep: Some(keep),
        }
    }

    pub(crate) fn is_gpu_direct(&self) -> bool {
        self.on_gpu && self.registration.is_some()
    }
}

/// An address that has been checked.
#[derive(Clone, Copy, Default)]
pub struct Location {
    pub address: u64,
    pub on_gpu: bool,
    pub is_registered: bool,
    /// Whether it stays until the proxy stops.
    pub is_lasting: bool,
}

/// The staging goes first, so that its stream has drained before any region is freed.
pub struct Memory {
    pub staging: Option<Staging>,
    pub regions: BTreeMap<u64, Region>,
    /// The connection whose add to a user's word on the GPU is under way, and the ticket of the word's download.
    pub adder: Option<(usize, u64)>,
    /// Takes the data for windows that have gone.
    pub sink: Vec<u8>,
}

impl Memory {
    pub fn new(staging: Option<Staging>) -> Self {
        Self { staging, regions: BTreeMap::new(), adder: None, sink: Vec::new() }
    }

    pub fn staging(&mut self) -> &mut Staging {
        self.staging.as_mut().expect("only a rank with a GPU has memory on it")
    }

    /// A range of this rank's part of a region, or of the part of a rank of the LSA team.
    pub fn locate(&self, place: u64, bytes: u64, lsa_rank: Option<usize>) -> Result<Location, Miss> {
        let (key, offset) = split(place);
        let region = self.regions.get(&key).ok_or(Miss::Unregistered)?;
        let part = lsa_rank.map_or(Some(&region.own), |rank| region.parts.get(rank)).ok_or(Miss::Unshared)?;
        if offset.checked_add(bytes).is_none_or(|end| end > part.bytes as u64) {
            return Err(Miss::Overrun { offset, bytes, room: part.bytes });
        }
        let (on_gpu, is_registered, is_lasting) = (region.on_gpu, region.registration.is_some(), region.keep.is_some());
        Ok(Location { address: part.address as u64 + offset, on_gpu, is_registered, is_lasting })
    }

    /// The key of the region that the transport can read `source` through.
    pub fn registered_key(&self, source: Span) -> Option<u64> {
        let holds = |(_, region): &(&u64, &Region)| region.registration.is_some() && region.own.holds(source);
        self.regions.iter().find(holds).map(|(&key, _)| key)
    }

    /// Readies the staging for a source on the GPU that may be any memory. Only that of regions is known.
    pub fn expect_source(&mut self, source: Span) -> Result<(), Failure> {
        let is_unknown = self.staging().is_apart() && !self.regions.values().any(|region| region.own.holds(source));
        if is_unknown { self.staging().move_back() } else { Ok(()) }
    }

    pub fn locate_word(&self, place: u64, lsa_rank: Option<usize>) -> Result<Location, Miss> {
        let word = self.locate(place, 8, lsa_rank)?;
        if word.address.is_multiple_of(8) { Ok(word) } else { Err(Miss::Misaligned { offset: split(place).1 }) }
    }

    /// Writes a word after all earlier data for the same kind of memory.
    ///
    /// # Safety
    /// The word must be valid and aligned; on the GPU, until the stream has drained.
    pub unsafe fn store_word(&mut self, to: Location, value: u64) -> Result<(), Failure> {
        // SAFETY: the caller vouches for the word.
        unsafe {
            if to.on_gpu {
                return self.staging().stream()?.write(to.address, value);
            }
            AtomicU64::from_ptr(to.address as *mut u64).store(value, Release);
        }
        Ok(())
    }

    /// The sum of all that has been added to a word which only this proxy writes.
    pub fn total(&self, place: u64) -> u64 {
        let (key, offset) = split(place);
        match self.locate_word(place, None) {
            Ok(word) if word.on_gpu => self.regions[&key].totals.get(&offset).copied().unwrap_or(0),
            // SAFETY: the word is checked.
            Ok(word) => unsafe { AtomicU64::from_ptr(word.address as *mut u64) }.load(Acquire),
            Err(_) => 0,
        }
    }

    /// Adds to such a word, or to any in host memory. A host thread has no atomics on a GPU's.
    pub fn add(&mut self, place: u64, addend: u64) -> Result<Result<(), Miss>, Failure> {
        let (word, (key, offset)) = (self.locate_word(place, None), split(place));
        let (Ok(word), Some(region)) = (&word, self.regions.get_mut(&key)) else { return Ok(word.map(drop)) };
        if !word.on_gpu {
            // SAFETY: the word is checked.
            unsafe { AtomicU64::from_ptr(word.address as *mut u64) }.fetch_add(addend, Release);
            return Ok(Ok(()));
        }
        let total = region.totals.entry(offset).or_default();
        *total = total.wrapping_add(addend);
        let total = *total;
        // SAFETY: the word is checked, and its region is removed only after the stream has drained.
        unsafe { self.store_word(*word, total) }.map(Ok)
    }
}
