//! The ranks on one host, once they have joined.

mod collectives;
pub mod export;
pub mod watcher;

use std::fmt;
use std::sync::{Arc, Mutex};

use self::watcher::Watcher;
use crate::{Alias, ControlBlock, Failure, Member, UniqueId};

/// One rank's membership of a team. Dropping it leaves cleanly, as does a normal exit of the process.
pub struct Team {
    id: UniqueId,
    members: Vec<Member>,
    watcher: Watcher,
    /// The last round of its collectives. Locked for the whole of a collective.
    round: Mutex<u64>,
}

impl Team {
    pub(crate) fn new(id: &UniqueId, watcher: Watcher) -> Result<Team, Failure> {
        let size = watcher.control_block().layout().size();
        let members = (0..size).map(|rank| watcher.control_block().layout().member(rank)).collect::<Option<_>>();
        let members = members.ok_or_else(|| std::io::Error::other("the team's control block was overwritten"))?;
        Ok(Self { id: *id, members, watcher, round: Mutex::new(0) })
    }

    /// This rank's number in the team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.control_block().rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The number in the whole job of the team's `rank`.
    #[inline]
    pub fn world_rank(&self, rank: usize) -> usize {
        self.control_block().world_rank(rank)
    }

    /// The team's `ranks` for a message, by their numbers in the whole job and under the launcher.
    pub fn name_ranks(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        Alias::name_all(ranks.into_iter().map(|rank| (self.world_rank(rank), self.members[rank].alias)))
    }

    /// The id that the team joined with.
    pub fn id(&self) -> &UniqueId {
        &self.id
    }

    /// Where each rank runs.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The state that all ranks share.
    #[inline]
    pub fn control_block(&self) -> &Arc<ControlBlock> {
        self.watcher.control_block()
    }

    /// Has the watcher thread call `callback` now and about every 20 ms, in place of any earlier one, also after a
    /// failure. Dropping the team waits for a running call, then drops the callback. A panic in it fails the team.
    pub fn on_tick(&self, callback: Box<dyn FnMut(&ControlBlock) + Send>) {
        self.watcher.on_tick(callback);
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
