//! The names by which a user knows a communicator and its calls, for messages, `oxccl status` and traces.

use oxccl_bootstrap::{Label, PendingFile};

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

/// Has `oxccl status` show that the user's call `name` waits for `peer` by other means, until the result is dropped.
pub fn show_wait(comm: &Communicator, name: &str, peer: usize) -> Result<PendingFile> {
    let members = &comm.0.health.rank_table.members;
    if peer >= members.len() {
        return Err(Error::argument(format!("the peer is {peer}, but the ranks are 0 to {}", members.len() - 1)));
    }
    let label = Label { name: name.into(), ..Label::default() };
    Ok(PendingFile::of_wait(
        name_of(comm),
        members.len(),
        label,
        [comm.rank(), peer].map(|rank| (rank, members[rank].clone())),
    ))
}
