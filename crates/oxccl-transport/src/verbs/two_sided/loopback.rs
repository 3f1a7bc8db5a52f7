//! A queue pair connected to itself, through which the NIC copies into GPU memory and flushes it.
//!
//! A completion says that the NIC has sent data to the GPU, not that it has arrived. PCIe lets no read pass a write, so
//! the data is there once a later read of that GPU has returned.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::{self, Completion, Segment};
use super::format::Remote;
use super::memory::{Pages, Piece};
use super::ports::Port;
use super::queues::{Completions, LOOPBACK, Operation, QueuePair};

/// The most unfinished requests.
pub const DEPTH: usize = 64;
/// Longer than a request takes to fail by itself.
const PATIENCE: Duration = Duration::from_secs(40);

pub struct Loopback {
    pair: QueuePair,
    unfinished: VecDeque<Piece>,
    finished: u64,
}

impl Loopback {
    pub fn new(port: &Port, completions: &Arc<Completions>) -> io::Result<Self> {
        let pair = QueuePair::new(port, completions, [DEPTH, 1], abi::ACCESS_REMOTE_WRITE | abi::ACCESS_REMOTE_READ)?;
        pair.connect(port, &pair.address)?;
        Ok(Self { pair, unfinished: VecDeque::new(), finished: 0 })
    }

    /// Shows that the NIC reaches the GPU, which a PCIe switch or an IOMMU may forbid although registration worked.
    pub fn try_reading(port: &Port, gpu: Piece) -> io::Result<()> {
        let (pages, completions) = (Pages::new(&port.device, 1)?, Completions::new(&port.device, DEPTH)?);
        let mut loopback = Self::new(port, &completions)?;
        // SAFETY: the pages outlive the queue pair.
        unsafe { loopback.flush(&pages, 0, gpu)? };
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let [completion] = completions.take(&mut [Completion::default()])? {
                return completions.outcome(completion);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    pub fn has_room(&self) -> bool {
        self.unfinished.len() < DEPTH
    }

    /// How many requests have completed, and how many were posted.
    pub fn counts(&self) -> (u64, u64) {
        (self.finished, self.finished + self.unfinished.len() as u64)
    }

    pub fn complete(&mut self) {
        self.unfinished.pop_front();
        self.finished += 1;
    }

    /// Copies from `offset` in `pages` to the GPU.
    ///
    /// # Safety
    /// The pages outlive `self`, and the piece may be written until the request completes.
    pub unsafe fn copy(&mut self, pages: &Pages, offset: usize, gpu: Piece) -> io::Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.post(Operation::Write, pages, offset, gpu) }
    }

    /// Reads a byte of the GPU to `offset` in `pages`.
    ///
    /// # Safety
    /// The pages outlive `self`.
    pub unsafe fn flush(&mut self, pages: &Pages, offset: usize, mut gpu: Piece) -> io::Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.post(Operation::Read, pages, offset, gpu.take(1)) }
    }

    unsafe fn post(&mut self, operation: Operation, pages: &Pages, offset: usize, gpu: Piece) -> io::Result<()> {
        let key = gpu.region.as_ref().expect("GPU memory is registered").remote_key();
        let local =
            Segment { addr: pages.at(offset) as u64, length: gpu.span.bytes as u32, lkey: pages.region().local_key() };
        // SAFETY: the callers vouch for the pages.
        unsafe { self.pair.post(LOOPBACK, operation, local, Remote { address: gpu.span.address as u64, key }, false)? };
        self.unfinished.push_back(gpu);
        Ok(())
    }
}
