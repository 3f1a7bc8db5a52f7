//! The ranks on one host, once they have joined; or those of a rack, whose GPUs share memory across hosts.

mod collectives;
pub mod export;
pub mod watcher;

use std::fmt;
use std::sync::{Arc, Mutex};

use self::watcher::Watcher;
use crate::{Alias, ControlBlock, ControlPlane, Failure, Member, UniqueId};

/// One rank's membership of a local communicator. Dropping it leaves cleanly, as does a normal exit of the process.
pub struct LocalComm {
    id: UniqueId,
    members: Vec<Member>,
    rank: usize,
    world_ranks: Vec<usize>,
    span: Span,
    /// The last round of its collectives. Locked for the whole of a collective.
    round: Mutex<u64>,
}

enum Span {
    /// With the local communicator of its rack, if it is in one.
    Host(Watcher, Option<Box<LocalComm>>),
    /// With the control block of this rank's host.
    Rack(Arc<ControlPlane>, Arc<ControlBlock>),
}

impl LocalComm {
    pub(crate) fn new(id: &UniqueId, watcher: Watcher) -> Result<LocalComm, Failure> {
        let size = watcher.control_block().layout().size();
        let members = (0..size).map(|rank| watcher.control_block().layout().member(rank)).collect::<Option<_>>();
        let members =
            members.ok_or_else(|| std::io::Error::other("the local communicator's control block was overwritten"))?;
        let block = watcher.control_block();
        let (rank, world_ranks) = (block.rank(), (0..size).map(|rank| block.world_rank(rank)).collect());
        Ok(Self { id: *id, members, rank, world_ranks, span: Span::Host(watcher, None), round: Mutex::new(0) })
    }

    /// A local communicator of these ranks of the whole job, in ascending order, which include this one. Each of them
    /// makes one. Its steps go over the control plane, so it shares no descriptors and no host memory. It fails with
    /// this local communicator.
    pub fn across_hosts(&self, control_plane: &Arc<ControlPlane>, ranks: &[usize]) -> LocalComm {
        Self {
            id: self.id,
            members: ranks.iter().map(|&rank| control_plane.members()[rank].clone()).collect(),
            rank: ranks.binary_search(&control_plane.rank()).expect("the rank is a member"),
            world_ranks: ranks.to_vec(),
            span: Span::Rack(control_plane.clone(), self.control_block().clone()),
            round: Mutex::new(0),
        }
    }

    /// Makes a local communicator from [`Self::across_hosts`] that of this rank's GPU.
    pub fn set_rack(&mut self, rack: LocalComm) {
        if let Span::Host(_, own) = &mut self.span {
            *own = Some(rack.into());
        }
    }

    /// The ranks whose GPUs may map this one's memory: those of its rack, or else this local communicator.
    pub fn of_gpus(&self) -> &LocalComm {
        if let Span::Host(_, Some(rack)) = &self.span { rack } else { self }
    }

    /// What joins its ranks, if they are a rack.
    pub fn control_plane(&self) -> Option<&Arc<ControlPlane>> {
        if let Span::Rack(control_plane, _) = &self.span { Some(control_plane) } else { None }
    }

    /// Whether its ranks are on several hosts.
    pub fn is_rack(&self) -> bool {
        self.control_plane().is_some()
    }

    /// This rank's number in the local communicator.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The number in the whole job of the local communicator's `rank`.
    #[inline]
    pub fn world_rank(&self, rank: usize) -> usize {
        self.world_ranks[rank]
    }

    /// The local communicator's `ranks` for a message, by their numbers in the whole job and under the launcher.
    pub fn name_ranks(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        Alias::name_all(ranks.into_iter().map(|rank| (self.world_rank(rank), self.members[rank].alias)))
    }

    /// The id that the local communicator joined with.
    pub fn id(&self) -> &UniqueId {
        &self.id
    }

    /// Where each rank runs.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The state that all ranks of this host share.
    #[inline]
    pub fn control_block(&self) -> &Arc<ControlBlock> {
        match &self.span {
            Span::Host(watcher, _) => watcher.control_block(),
            Span::Rack(_, control_block) => control_block,
        }
    }

    /// Has the watcher thread call `callback` now and about every 20 ms, in place of any earlier one, also after a
    /// failure. Dropping the local communicator waits for a running call, then drops the callback. A panic in it fails
    /// the communicator.
    pub fn on_tick(&self, callback: Box<dyn FnMut(&ControlBlock) + Send>) {
        let Span::Host(watcher, _) = &self.span else { panic!("only a host's local communicator has a watcher") };
        watcher.on_tick(callback);
    }
}

impl fmt::Debug for LocalComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalComm").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
