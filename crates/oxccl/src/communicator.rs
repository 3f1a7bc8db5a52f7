//! A rank's handle to a communicator. Its typed calls are in the files beside this one.

use std::fmt;
use std::ops::Deref;

use crate::{Config, Device, MemoryUse, Result, UniqueId};

/// One rank of a group of up to 32,768 threads or processes, with at most 64 on a host. Its calls are those of
/// [`Collectives`](crate::Collectives), and every rank must make the same ones in the same order.
///
/// Clones are the same rank. Dropping the last one completes the calls issued so far, and leaves.
#[derive(Clone)]
pub struct Communicator(oxccl_core::Communicator);

impl Communicator {
    /// Joins the job that `oxccl run`, torchrun, mpirun or srun started, with each host's GPUs dealt out to its
    /// ranks. Without a launcher, this process is the only rank.
    pub fn from_env() -> Result<Self> {
        oxccl_core::Communicator::from_env().map(Self)
    }

    /// As [`Self::from_env`], with options.
    pub fn from_env_with(config: Config) -> Result<Self> {
        oxccl_core::Communicator::from_env_with(config).map(Self)
    }

    /// Joins as `rank`, and returns when all `size` ranks have joined with the same `id`.
    pub fn new(id: &UniqueId, rank: usize, size: usize, config: Config) -> Result<Self> {
        oxccl_core::Communicator::new(id, rank, size, config).map(Self)
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// This rank's device.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// The options that this rank was made with, without its name: a start for those of a child.
    pub fn config(&self) -> Config {
        self.0.config()
    }

    /// The error that has failed the communicator, if any. It does not wait for calls that are in a stream.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Waits for every call so far that is in a stream, in a graph's replay or in the background.
    ///
    /// If the last collective was a broadcast, which can end early, it also waits until all ranks have made it. So its
    /// result covers every collective so far. A drop waits likewise, but can only log a mismatch.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Ends this rank's calls, from any thread, and leaves. It waits neither for peers nor for graphs.
    ///
    /// Peers get an error from any call that needs this rank. [`Self::shrink`] still works afterwards.
    pub fn abort(&self) {
        self.0.abort()
    }

    /// With all ranks: makes a communicator for each `color`, with ranks in the order of their `key` and then of their
    /// number here. A rank without a color gets none.
    pub fn split(&self, color: Option<u32>, key: i64, config: Config) -> Result<Option<Self>> {
        self.0.split(color, key, config).map(|child| child.map(Self))
    }

    /// With all ranks but the `excluded`: makes a communicator of them, in their present order. It works on a
    /// communicator that has failed or been aborted. If another rank is dead too, the error names it by its number
    /// here, as those of [`Self::split`] and [`Self::grow`] do.
    pub fn shrink(&self, excluded: &[usize], config: Config) -> Result<Self> {
        self.0.shrink(excluded, config).map(Self)
    }

    /// The id with which newcomers join the next [`Self::grow`], through [`Self::new`]. If they bring the communicator
    /// its second host, only one rank may ask for it.
    pub fn growth_id(&self) -> UniqueId {
        self.0.growth_id()
    }

    /// With all ranks: makes a communicator of `size` ranks, in which they keep their numbers and newcomers take the rest.
    pub fn grow(&self, size: usize, config: Config) -> Result<Self> {
        self.0.grow(size, config).map(Self)
    }

    /// With all ranks: completes the calls so far and frees the staging memory on the GPU. Calls are refused, and graphs
    /// must not be replayed, until [`Self::resume`]. Messages that are sent but not yet received are kept.
    pub fn suspend(&self) -> Result<()> {
        self.0.suspend()
    }

    /// With all ranks: undoes [`Self::suspend`]. Addresses are as before, so graphs that were captured earlier work.
    pub fn resume(&self) -> Result<()> {
        self.0.resume()
    }

    /// The device memory that this rank holds, apart from windows.
    pub fn memory_use(&self) -> Result<MemoryUse> {
        self.0.memory_use()
    }
}

/// For `oxccl_core::raw`, which is not stable.
#[doc(hidden)]
impl Deref for Communicator {
    type Target = oxccl_core::Communicator;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
