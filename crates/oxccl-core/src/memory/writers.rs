//! Which ranks may be writing to their peers' windows.
//!
//! A rank says that it may write, and then looks whether it still should. An owner says that nobody should, and then
//! looks for those that may. So at least one of the two sees the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{ControlBlock, Failure, LocalComm};
use oxccl_gpu::{Engine, Refusals};
use oxccl_os::SharedMemory;

use crate::config::log::logged;

/// A writer that has not let go by then is taken to be stopped.
const PATIENCE: Duration = Duration::from_millis(250);
/// Each rank's words have cache lines of their own: its target on the host, and whether it has ever put on a GPU.
const STRIDE_WORDS: usize = 16;

/// What a rank may write to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Target(u64);

impl Target {
    /// The outputs that the peers offer in a collective.
    pub const OFFERED: Self = Self(u64::MAX);

    pub fn window(local_rank: usize, slot: usize) -> Self {
        Self((slot as u64 + 1) << 8 | local_rank as u64)
    }
}

pub struct Writers {
    table: SharedMemory,
    rank: usize,
    ranks: usize,
    /// For each rank of the GPUs' local communicator, its number on this host. A rack has ranks that are not here.
    gpu_ranks: Vec<Option<usize>>,
    /// The windows on the GPU that this rank has given up.
    pub refusals: Refusals,
}

impl Writers {
    /// With all ranks on this host.
    pub fn new(local: &LocalComm) -> Result<Self, Failure> {
        let table = local.share_memory("share the table of writers", 8 * STRIDE_WORDS * local.size())?;
        let (ranks, of_gpus) = (local.size(), local.of_gpus());
        let here = |peer| (0..ranks).find(|&rank| local.world_rank(rank) == of_gpus.world_rank(peer));
        let gpu_ranks = (0..of_gpus.size()).map(here).collect();
        Ok(Self { table, rank: local.rank(), ranks, gpu_ranks, refusals: Refusals::NONE })
    }

    #[inline]
    pub fn begin(&self, target: Target) {
        self.word(self.rank).store(target.0, Relaxed);
        fence(SeqCst);
    }

    #[inline]
    pub fn end(&self) {
        self.word(self.rank).store(0, Release);
    }

    /// As [`Self::begin`], for a put on a GPU. It has no end, since the put may be in a graph.
    pub fn begin_on_gpu(&self) {
        self.puts_on_gpu(self.rank).store(1, Relaxed);
        fence(SeqCst);
    }

    /// Returns once no put on a GPU can land where `refusals` say. Ranks that are known never to have made one need
    /// not be told.
    pub fn refuse_on_gpu(&self, refusals: &Refusals, engine: &Engine, control_block: &ControlBlock) {
        fence(SeqCst);
        let may_put = |here: &Option<usize>| here.is_none_or(|rank| self.puts_on_gpu(rank).load(Relaxed) != 0);
        for (peer, here) in self.gpu_ranks.iter().enumerate().filter(|(_, here)| may_put(here)) {
            let is_dead = || here.is_some_and(|rank| control_block.is_dead(rank));
            // An error means that the GPU runs nothing more.
            if let Err(error) = engine.refuse_puts(refusals, peer, is_dead) {
                logged(|| tracing::debug!("while refusing puts: {error}"));
            }
        }
    }

    /// Waits for the peers that may write to this rank's windows in `slots`, or with `in_call` to what it has offered.
    /// Gives one that has not let go in time.
    pub fn await_peers(&self, control_block: &ControlBlock, slots: &[usize], in_call: bool) -> Option<usize> {
        fence(SeqCst);
        let (started, targets) = (Instant::now(), slots.iter().map(|&slot| Target::window(self.rank, slot)));
        let targets: Vec<_> = targets.chain(in_call.then_some(Target::OFFERED)).collect();
        let may_write = |peer| targets.contains(&Target(self.word(peer).load(Acquire))) && !control_block.is_dead(peer);
        (0..self.ranks).filter(|&peer| peer != self.rank).find(|&peer| {
            while may_write(peer) && started.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_micros(200));
            }
            may_write(peer)
        })
    }

    fn puts_on_gpu(&self, rank: usize) -> &AtomicU64 {
        &self.table.words()[rank * STRIDE_WORDS + 1]
    }

    #[inline]
    fn word(&self, rank: usize) -> &AtomicU64 {
        &self.table.words()[rank * STRIDE_WORDS]
    }
}
