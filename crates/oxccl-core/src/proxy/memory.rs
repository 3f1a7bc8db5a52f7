//! The memory that the proxy may touch, and the staging between it and wires.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_gpu::device_api::{OFFSET_BITS, PinnedPages};
use oxccl_gpu::driver::Device;
use oxccl_os::SharedMemory;

use super::stream::{CopyStream, REHEARSAL_BYTES};
use crate::exec::check::Span;
use crate::health::Health;

/// The most data in one message.
pub const PIECE_BYTES: usize = 256 << 10;
/// How many pieces can be staged in each direction.
pub const SLOTS: usize = 8;

/// How many values of up to 8 bytes can be on their way to or from the GPU.
const WORDS: usize = 512;

/// A place is a window's key above an offset.
pub fn place(key: u64, offset: usize) -> u64 {
    key << OFFSET_BITS | offset as u64
}

pub fn split(place: u64) -> (u64, u64) {
    (place >> OFFSET_BITS, place % (1 << OFFSET_BITS))
}

/// This rank's part of a window.
pub struct Region {
    own: Span,
    on_gpu: bool,
    /// The parts of the ranks of the LSA team, if they are mapped.
    parts: Vec<Span>,
    /// The value of each word that only this proxy writes, by its offset.
    totals: BTreeMap<u64, u64>,
}

impl Region {
    /// # Safety
    /// The memory must be valid for as long as the proxy has the region.
    pub unsafe fn new(own: Span, on_gpu: bool, parts: Vec<Span>) -> Self {
        Self { own, on_gpu, parts, totals: BTreeMap::new() }
    }
}

/// An address that has been checked.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: u64,
    pub on_gpu: bool,
}

/// Why a range of a window cannot be used.
pub enum Miss {
    Unregistered,
    Unshared,
    Overrun { offset: u64, bytes: u64, room: usize },
    Misaligned { offset: u64 },
}

impl Miss {
    /// `owner` has the window, and `culprit` made the request.
    pub fn blame(&self, culprit: usize, what: &str, owner: usize) -> Failure {
        let why = match *self {
            Self::Unregistered => format!("rank {owner} has no such window"),
            Self::Unshared => format!("rank {owner}'s window is not mapped, since it is not from ncclMemAlloc"),
            Self::Overrun { offset, .. } if offset >> (OFFSET_BITS - 1) == 1 => {
                "its index or offset is out of range".into()
            }
            Self::Overrun { offset, bytes, room } => {
                format!("{bytes} bytes at offset {offset} overrun the {room} of rank {owner}'s window")
            }
            Self::Misaligned { offset } => {
                format!("offset {offset} of rank {owner}'s window is not aligned to 8 bytes")
            }
        };
        Failure::new(FailureKind::InvalidArgument, vec![culprit], format!("{what} of rank {culprit} is refused: {why}"))
    }
}

/// Slots are named by their addresses.
pub struct Memory {
    pub regions: BTreeMap<u64, Region>,
    pub device: Option<Arc<dyn Device>>,
    /// Made when it is first needed, since streams that share a connection to the GPU hold each other up.
    stream: Option<CopyStream>,
    health: Arc<Health>,
    pub outgoing_slots: Vec<u64>,
    incoming_slots: Vec<u64>,
    /// Incoming slots that the stream may still be reading.
    copying_slots: Vec<u64>,
    /// Where the words for small values start, after which there is room for a rehearsal.
    words: u64,
    /// How many of them the stream may still be using.
    used_words: usize,
    _staging: Box<dyn Send>,
}

impl Memory {
    pub fn new(device: Option<&Arc<dyn Device>>, health: &Arc<Health>) -> Result<Self, Failure> {
        let bytes = 2 * SLOTS * PIECE_BYTES + 8 * WORDS + REHEARSAL_BYTES;
        let (start, staging): (u64, Box<dyn Send>) = match device {
            Some(device) => {
                PinnedPages::take(device, bytes).map(|pages| (pages.words().as_ptr() as u64, Box::new(pages) as _))?
            }
            None => SharedMemory::create(bytes).map(|memory| (memory.as_ptr() as u64, Box::new(memory) as _))?,
        };
        let slots = |first| (first..first + SLOTS).map(|slot| start + (slot * PIECE_BYTES) as u64).collect();
        Ok(Self {
            regions: BTreeMap::new(),
            device: device.cloned(),
            stream: None,
            health: health.clone(),
            outgoing_slots: slots(0),
            incoming_slots: slots(SLOTS),
            copying_slots: Vec::new(),
            words: start + (2 * SLOTS * PIECE_BYTES) as u64,
            used_words: 0,
            _staging: staging,
        })
    }

    pub fn stream(&mut self) -> Result<&mut CopyStream, Failure> {
        if self.stream.is_none() {
            let device = self.device.as_ref().expect("only a rank with a GPU has memory on it");
            self.stream = Some(CopyStream::new(device, &self.health.watches)?);
        }
        Ok(self.stream.as_mut().expect("it has just been made"))
    }

    /// Waits for the copies and writes so far.
    pub fn drain(&mut self) -> Result<(), Failure> {
        self.stream.as_mut().map_or(Ok(()), CopyStream::drain)?;
        self.incoming_slots.append(&mut self.copying_slots);
        self.used_words = 0;
        Ok(())
    }

    pub fn rehearsal_room(&self) -> u64 {
        self.words + 8 * WORDS as u64
    }

    /// Puts a value where the GPU can copy it from or to, until the next [`Self::drain`] has returned.
    pub fn hold_word(&mut self, value: u64) -> Result<u64, Failure> {
        if self.used_words == WORDS {
            self.drain()?;
        }
        let word = self.words + 8 * self.used_words as u64;
        self.used_words += 1;
        // SAFETY: the word is in the staging memory, and the stream is done with it.
        unsafe { (word as *mut u64).write(value) };
        Ok(word)
    }

    /// A range of this rank's part of a window, or of the part of a rank of the LSA team.
    pub fn locate(&self, place: u64, bytes: u64, lsa_rank: Option<usize>) -> Result<Target, Miss> {
        let (key, offset) = split(place);
        let region = self.regions.get(&key).ok_or(Miss::Unregistered)?;
        let part = lsa_rank.map_or(Some(&region.own), |rank| region.parts.get(rank)).ok_or(Miss::Unshared)?;
        if offset.checked_add(bytes).is_none_or(|end| end > part.bytes as u64) {
            return Err(Miss::Overrun { offset, bytes, room: part.bytes });
        }
        Ok(Target { address: part.address as u64 + offset, on_gpu: region.on_gpu })
    }

    pub fn locate_word(&self, place: u64, lsa_rank: Option<usize>) -> Result<Target, Miss> {
        let word = self.locate(place, 8, lsa_rank)?;
        if word.address.is_multiple_of(8) { Ok(word) } else { Err(Miss::Misaligned { offset: split(place).1 }) }
    }

    pub fn take_incoming_slot(&mut self) -> Result<Option<u64>, Failure> {
        if self.incoming_slots.is_empty() {
            self.drain()?;
        }
        Ok(self.incoming_slots.pop())
    }

    /// Gives back a slot that [`Self::store`] may have been asked to read.
    pub fn release_incoming_slot(&mut self, slot: u64) {
        self.copying_slots.push(slot);
    }

    /// Copies to a slot, by the next [`Self::drain`].
    ///
    /// # Safety
    /// The source must have that many bytes, at most a piece.
    pub unsafe fn load(&mut self, slot: u64, from: Target, bytes: usize) -> Result<(), Failure> {
        // SAFETY: the caller vouches for both.
        unsafe {
            if from.on_gpu {
                return self.stream()?.copy(slot, from.address, bytes);
            }
            (slot as *mut u8).copy_from(from.address as *const u8, bytes);
        }
        Ok(())
    }

    /// Copies from a slot or a held word.
    ///
    /// # Safety
    /// Both must have that many bytes.
    pub unsafe fn store(&mut self, to: Target, from: u64, bytes: usize) -> Result<(), Failure> {
        // SAFETY: the caller vouches for both.
        unsafe {
            if to.on_gpu {
                return self.stream()?.upload(to.address, from, bytes);
            }
            (to.address as *mut u8).copy_from(from as *const u8, bytes);
        }
        Ok(())
    }

    /// Writes a word after all earlier stores.
    ///
    /// # Safety
    /// The word must be valid and aligned.
    pub unsafe fn store_word(&mut self, to: Target, value: u64) -> Result<(), Failure> {
        // SAFETY: the caller vouches for the word.
        unsafe {
            if to.on_gpu {
                return self.stream()?.write(to.address, value);
            }
            AtomicU64::from_ptr(to.address as *mut u64).store(value, Release);
        }
        Ok(())
    }

    pub fn total(&self, place: u64) -> u64 {
        let (key, offset) = split(place);
        self.regions.get(&key).and_then(|region| region.totals.get(&offset)).copied().unwrap_or(0)
    }

    /// Adds to the word at `place`. One `in_place` is the user's, who may have changed it, so it is read first.
    pub fn raise(&mut self, place: u64, addend: u64, in_place: bool) -> Result<Result<(), Miss>, Failure> {
        let word = match self.locate_word(place, None) {
            Ok(word) => word,
            Err(miss) => return Ok(Err(miss)),
        };
        let mut value = self.total(place);
        if in_place {
            let copy = self.hold_word(0)?;
            // SAFETY: the word is checked, and the copy has ended before it is read.
            value =
                unsafe { self.load(copy, word, 8).and_then(|()| self.drain()).map(|()| (copy as *const u64).read()) }?;
        }
        value = value.wrapping_add(addend);
        let (key, offset) = split(place);
        if let Some(region) = self.regions.get_mut(&key).filter(|_| !in_place) {
            region.totals.insert(offset, value);
        }
        // SAFETY: the word is checked.
        unsafe { self.store_word(word, value) }.map(Ok)
    }
}
