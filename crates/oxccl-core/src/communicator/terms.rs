//! The names by which a user knows a communicator and its calls, for messages, `oxccl status` and traces.

use std::time::{Duration, Instant};

use oxccl_bootstrap::{Label, PendingFile};

use crate::config::log::logged;
use crate::{Communicator, Error, Result};

/// What this rank calls the communicator.
pub fn name_of(comm: &Communicator) -> String {
    comm.0.health.rank_table.name.get()
}

/// Gives the communicator another name on this rank, for a caller that learns it only after set-up.
pub fn rename(comm: &Communicator, name: &str) -> Result<()> {
    comm.0.check_process()?;
    comm.0.health.control_block.rename(name);
    *comm.0.health.rank_table.name.0.lock() = name.into();
    Ok(())
}

/// Says that this rank's calls from now on serve the user's call `name`, made at `site`. Either may be empty.
pub fn label_calls(comm: &Communicator, name: &str, site: &str) -> Result<()> {
    comm.0.check_process().map(|()| comm.0.health.control_block.label_calls(name, site))
}

/// As "rank 3" or "global rank 3 (group rank 1)".
pub fn name_rank(comm: &Communicator, rank: usize) -> String {
    comm.0.health.rank_table.name_ranks(&[rank])
}

/// A wait by other means than the communicator's, which `oxccl status` shows until it is dropped.
pub struct ShownWait {
    _file: PendingFile,
    since: Instant,
    /// How long after that it is due, unless it has been given.
    warning: Option<(Duration, String)>,
}

impl ShownWait {
    /// The user's call `name` waits for `peer`.
    pub fn new(comm: &Communicator, name: &str, peer: usize) -> Result<Self> {
        let (members, after) = (&comm.0.health.rank_table.members, comm.0.config.settings.warn_after);
        if peer >= members.len() {
            return Err(Error::argument(format!("the peer is {peer}, but the ranks are 0 to {}", members.len() - 1)));
        }
        let (title, own, other) = (name_of(comm), name_rank(comm, comm.rank()), members[peer].describe(peer));
        let warning = format!("{own} has waited {after:.1?} in {name} on communicator {title:?} for {other}");
        let (label, ends) = (Label { name: name.into(), ..Label::default() }, [comm.rank(), peer]);
        let file = PendingFile::of_wait(title, members.len(), label, ends.map(|rank| (rank, members[rank].clone())));
        Ok(Self { _file: file, since: Instant::now(), warning: Some((after, warning)) })
    }

    /// To be called on each turn of the wait.
    pub fn warn_if_long(&mut self) {
        if let Some((_, warning)) = self.warning.take_if(|(after, _)| self.since.elapsed() >= *after) {
            logged(|| tracing::warn!("{warning}"));
        }
    }
}
