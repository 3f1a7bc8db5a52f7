//! Slots of pinned memory, through which data passes between connections and a GPU's windows.
//!
//! Nothing waits for a copy. Each gives a ticket, and the stream writes the count of its copies to a pinned word when
//! someone has asked about one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use oxccl_bootstrap::Failure;

use crate::gpu::{CopyStream, Gpu, Pinned, REHEARSAL_BYTES};

/// The size of a slot.
pub const CHUNK_BYTES: usize = 256 << 10;
/// How many there are in each direction.
pub const SLOTS: usize = 8;

const REHEARSAL_AT: u64 = (2 * SLOTS * CHUNK_BYTES) as u64;
const COUNT_AT: u64 = REHEARSAL_AT + REHEARSAL_BYTES as u64;
const WORD_AT: u64 = COUNT_AT + 128;

/// Slots are named by their addresses.
pub struct Staging {
    /// Made when it is first needed, since streams that share a connection to the GPU hold each other up.
    stream: Option<Box<dyn CopyStream>>,
    /// The one that it has left for a stream apart, and whether it may still do that.
    left: Option<Box<dyn CopyStream>>,
    may_move: bool,
    pub gpu: Arc<dyn Gpu>,
    pages: Pinned,
    pub outgoing: Vec<u64>,
    incoming: Vec<u64>,
    /// Incoming slots that the stream may still be reading, with their tickets.
    uploading: VecDeque<(u64, u64)>,
    copies: u64,
    /// The last count that the stream has been told to write.
    marked: u64,
    /// Whether someone has found a copy unfinished. No descriptor tells of its end, so nobody may sleep for long.
    pub is_awaited: bool,
}

impl Staging {
    pub fn new(gpu: Arc<dyn Gpu>) -> Result<Self, Failure> {
        let pages = gpu.pin(WORD_AT as usize + 8)?;
        let slots = |first| (first..first + SLOTS).map(|slot| pages.on_host + (slot * CHUNK_BYTES) as u64).collect();
        let (outgoing, incoming, uploading) = (slots(0), slots(SLOTS), VecDeque::new());
        let staging = Self {
            stream: None,
            left: None,
            may_move: true,
            gpu,
            pages,
            outgoing,
            incoming,
            uploading,
            copies: 0,
            marked: 0,
            is_awaited: false,
        };
        staging.word(COUNT_AT).store(0, Relaxed);
        Ok(staging)
    }

    fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: both words are in the pages, and aligned.
        unsafe { AtomicU64::from_ptr((self.pages.on_host + offset) as *mut u64) }
    }

    pub fn stream(&mut self) -> Result<&mut dyn CopyStream, Failure> {
        let stream = self.stream.take().map_or_else(|| self.gpu.stream(), Ok)?;
        Ok(&mut **self.stream.insert(stream))
    }

    /// Goes on in a [stream apart](Gpu::stream_apart), and says whether that is a change.
    pub fn move_apart(&mut self) -> Result<bool, Failure> {
        let may_move = std::mem::take(&mut self.may_move);
        let Some(stream) = may_move.then(|| self.gpu.stream_apart()).transpose()?.flatten() else { return Ok(false) };
        self.drain()?;
        self.left = self.stream.replace(stream);
        Ok(true)
    }

    pub fn is_apart(&self) -> bool {
        self.left.is_some()
    }

    /// Keeps to an ordinary stream for good.
    pub fn move_back(&mut self) -> Result<(), Failure> {
        self.may_move = false;
        self.left.take().map_or(Ok(()), |stream| self.stream.replace(stream).map_or(Ok(()), |mut apart| apart.drain()))
    }

    pub fn drain(&mut self) -> Result<(), Failure> {
        self.stream.as_mut().map_or(Ok(()), |stream| stream.drain())
    }

    pub fn rehearsal_room(&self) -> [u64; 2] {
        [self.pages.on_host, self.pages.on_gpu].map(|start| start + REHEARSAL_AT)
    }

    /// Whether the copy with this ticket has ended. Zero stands for no copy.
    pub fn is_done(&mut self, ticket: u64) -> Result<bool, Failure> {
        if self.word(COUNT_AT).load(Acquire) >= ticket {
            return Ok(true);
        }
        if self.marked < ticket {
            let (to, count) = (self.pages.on_gpu + COUNT_AT, self.copies);
            // SAFETY: the pages outlive the stream.
            unsafe { self.stream()?.write(to, count) }?;
            self.marked = count;
        }
        self.is_awaited = true;
        Ok(false)
    }

    /// Starts a copy from the GPU to an outgoing slot, and gives its ticket.
    ///
    /// # Safety
    /// The source must have that many bytes, at most a chunk, until the copy has ended.
    pub unsafe fn download(&mut self, slot: u64, from: u64, bytes: usize) -> Result<u64, Failure> {
        // SAFETY: passed on from the caller.
        unsafe { self.stream()?.copy(slot, from, bytes) }?;
        self.copies += 1;
        Ok(self.copies)
    }

    /// As [`Self::download`], for [`Self::downloaded_word`].
    ///
    /// # Safety
    /// The word must be valid until the copy has ended.
    pub unsafe fn download_word(&mut self, from: u64) -> Result<u64, Failure> {
        // SAFETY: passed on from the caller.
        unsafe { self.download(self.pages.on_host + WORD_AT, from, 8) }
    }

    pub fn downloaded_word(&self) -> u64 {
        self.word(WORD_AT).load(Relaxed)
    }

    pub fn take_incoming_slot(&mut self) -> Result<Option<u64>, Failure> {
        // Asking costs a driver call, so it is put off until half are in use.
        if self.incoming.len() <= SLOTS / 2 {
            while let Some(&(slot, ticket)) = self.uploading.front()
                && self.is_done(ticket)?
            {
                self.uploading.pop_front();
                self.incoming.push(slot);
            }
        }
        Ok(self.incoming.pop())
    }

    pub fn release_incoming_slot(&mut self, slot: u64) {
        self.incoming.push(slot);
    }

    /// Starts a copy from an incoming slot to the GPU, after which the slot is free.
    ///
    /// # Safety
    /// The destination must have that many bytes, at most a chunk, until the stream has drained.
    pub unsafe fn upload(&mut self, to: u64, slot: u64, bytes: usize) -> Result<(), Failure> {
        // SAFETY: passed on from the caller.
        unsafe { self.stream()?.upload(to, slot, bytes) }?;
        self.copies += 1;
        self.uploading.push_back((slot, self.copies));
        Ok(())
    }
}
