//! The ways to make a communicator.

mod gin_collectives;
pub mod membership;

use oxccl_bootstrap::Parent;

use crate::config::device::Choice;
use crate::config::launcher;
use crate::config::log::logged;
use crate::{Communicator, Config, Result, UniqueId};

impl Communicator {
    /// Joins the job that a launcher started.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Config::new())
    }

    /// As [`Self::from_env`], with options.
    pub fn from_env_with(mut config: Config) -> Result<Self> {
        static JOINED: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        let Some(mut place) = launcher::place(|name| std::env::var_os(name))? else {
            return Self::new(&UniqueId::local()?, 0, 1, config);
        };
        if matches!(config.device, Choice::Current) {
            config.device = Choice::ForLocalRank(place.local_rank);
        }
        let number = JOINED.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let id = place.id(number, &config.settings).map_err(|error| config.blame(error))?;
        Self::new(&id, place.rank, place.size, config)
    }

    /// Joins, and waits for all ranks.
    pub fn new(id: &UniqueId, rank: usize, size: usize, config: Config) -> Result<Self> {
        logged(|| Self::connect(None, id, rank, size, config))
    }

    fn connect(parent: Option<Parent<'_>>, id: &UniqueId, rank: usize, size: usize, config: Config) -> Result<Self> {
        let comm = Self::join(parent, id, rank, size, config)?;
        gin_collectives::connect(&comm).map(|()| comm)
    }
}
