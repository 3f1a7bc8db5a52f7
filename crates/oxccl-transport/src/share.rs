//! Which of a host's NICs a route goes through.

use crate::NicRoute;

/// A rank's part of its host's NICs, by their indices.
#[derive(Clone, Debug)]
pub struct Share {
    /// Those that its rails take in turn. Only they reach its GPU.
    pub(crate) own: Vec<usize>,
    /// If a NIC reaches only those with its index on other hosts: this rank, and every rank's own.
    separate_rails: Option<(usize, Vec<Vec<usize>>)>,
}

impl Share {
    /// All of `count` NICs.
    pub fn whole(count: usize) -> Self {
        Self::new(0, vec![(0..count).collect()], true)
    }

    /// That of `rank`, given every rank's own, of which each has one at least. Unless the fabric's rails `are_joined`, two
    /// ranks meet on the lower one's rail, for which the other borrows a neighbour's NIC.
    pub fn new(rank: usize, all: Vec<Vec<usize>>, are_joined: bool) -> Self {
        assert!(all.iter().all(|own| !own.is_empty()));
        Self { own: all[rank].clone(), separate_rails: (!are_joined).then_some((rank, all)) }
    }

    pub(crate) fn pick<'a, T>(&self, nics: &'a [T], NicRoute { peer, nic }: NicRoute) -> &'a T {
        let own = self.separate_rails.as_ref().map_or(&self.own, |(rank, all)| &all[peer.min(*rank)]);
        &nics[if nic == NicRoute::SPARE { own[0] + 1 } else { own[nic % own.len()] } % nics.len()]
    }

    /// Whether both ends use NICs of their own.
    pub(crate) fn reaches_gpu(&self, NicRoute { peer, nic }: NicRoute) -> bool {
        nic != NicRoute::SPARE && self.separate_rails.as_ref().is_none_or(|(rank, all)| all[peer] == all[*rank])
    }
}
