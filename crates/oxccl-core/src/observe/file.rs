//! Writes one rank's trace file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use oxccl_os::{READ_WRITE, SharedMemory};
use parking_lot::Mutex;
use rustix::time::ClockId;

use super::clock::{Clock, nanoseconds};
use super::format::*;

/// The other notes leave so many words of notes for a failure and for names.
const RESERVED_WORDS: usize = 1024;

pub struct TraceFile {
    pub path: PathBuf,
    pub clock: Clock,
    memory: SharedMemory,
    /// A power of two.
    capacity: usize,
    noting: Mutex<()>,
}

impl TraceFile {
    pub fn create(folder: &Path, owner: Owner, calls: usize) -> io::Result<Self> {
        let (host, capacity) = (owner.member.host.replace('/', "_"), calls.next_power_of_two());
        let path =
            folder.join(format!("{:016x}-{}-{host}-{}.{EXTENSION}", owner.communicator, owner.rank, owner.member.pid));
        let clock = Clock::new();
        let first = clock.reading();
        fs::create_dir_all(folder)?;
        // A reader must never find it half made.
        let draft = path.with_extension("new");
        let mut file = File::options().read(true).write(true).create_new(true).open(&draft)?;
        let fill = || {
            // With its blocks there, a full disk is an error now and not a signal later.
            file.write_all(&vec![0; 8 * words_for(capacity)])?;
            let memory = SharedMemory::map(file.as_fd(), READ_WRITE)?;
            let epoch = nanoseconds(ClockId::Realtime).wrapping_sub(nanoseconds(ClockId::Monotonic));
            memory.words().iter().step_by(512).for_each(|word| word.store(0, Relaxed));
            let header = [MAGIC, VERSION, capacity as u64, epoch, first[0], first[1]];
            memory.words().iter().zip(header).for_each(|(word, value)| word.store(value, Relaxed));
            let this = Self { path, clock, memory, capacity, noting: Mutex::default() };
            this.note(&Note::Owner(owner));
            this.read_clock();
            fs::rename(&draft, &this.path).map(|()| this)
        };
        fill().inspect_err(|_: &io::Error| drop(fs::remove_file(&draft)))
    }

    /// Gives the note's place, or zero if there is no room.
    pub(super) fn note(&self, note: &Note) -> u16 {
        let (bytes, words) = (postcard::to_stdvec(note).expect("plain data always encodes"), self.memory.words());
        let (_noting, place) = (self.noting.lock(), at::NOTES + words[at::NOTE_WORDS].load(Relaxed) as usize);
        let reserved =
            if matches!(note, Note::Label(_) | Note::Algorithm(_) | Note::Captured(_)) { RESERVED_WORDS } else { 0 };
        let end = place + 1 + bytes.len().div_ceil(8);
        if end + reserved > at::CALLS {
            return 0;
        }
        words[place].store(bytes.len() as u64, Relaxed);
        for (word, chunk) in words[place + 1..].iter().zip(bytes.chunks(8)) {
            word.store(chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
        }
        words[at::NOTE_WORDS].store((end - at::NOTES) as u64, Release);
        place as u16
    }

    /// The longer after the start, the better the length of a tick is known. One thread at a time calls it.
    pub fn read_clock(&self) {
        let words = self.memory.words();
        let count = words[at::READINGS].load(Relaxed) + 1;
        let places = &words[at::LATER_READINGS + 2 * (count as usize % 2)..];
        places.iter().zip(self.clock.reading()).for_each(|(word, value)| word.store(value, Relaxed));
        words[at::READINGS].store(count, Release);
    }

    /// The words of the call with this index.
    #[inline(always)]
    pub fn call(&self, index: u64) -> &[AtomicU64; CALL_WORDS] {
        let start = at::CALLS + (index as usize & (self.capacity - 1)) * CALL_WORDS;
        self.memory.words()[start..].first_chunk().expect("the file holds the ring")
    }

    #[inline(always)]
    pub fn add_call(&self, index: u64, values: [u64; CALL_WORDS]) {
        // The ring outgrows the core's cache, and a store that misses holds up those of the next call behind it.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every such processor has the instruction.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.call(index + 16).as_ptr().cast());
        }
        let words = self.call(index);
        (0..CALL_WORDS).for_each(|word| words[word].store(values[word], Relaxed));
        self.memory.words()[at::CALL_COUNT].store(index + 1, Release);
    }

    /// With `is_new` it adds a replay, and otherwise it replaces the last one. One thread at a time calls it.
    pub fn set_replay(&self, is_new: bool, values: [u64; REPLAY_WORDS]) {
        let words = self.memory.words();
        let count = words[at::REPLAY_COUNT].load(Relaxed) + u64::from(is_new);
        let place = words.len() - (self.capacity - (count - 1) as usize % self.capacity) * REPLAY_WORDS;
        words[place..].iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        words[at::REPLAY_COUNT].store(count, Release);
    }

    pub fn set_launch(&self, number: u64, [start, end]: [u64; 2]) {
        let place = at::CALLS + self.capacity * CALL_WORDS + (number as usize & (self.capacity - 1)) * LAUNCH_WORDS;
        let words = &self.memory.words()[place..];
        words[1].store(start, Relaxed);
        words[2].store(end, Relaxed);
        words[0].store(number, Release);
    }
}
