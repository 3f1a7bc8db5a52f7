//! Which ranks are on which host.

use std::collections::{BTreeMap, BTreeSet};

use crate::MAX_RANKS;

/// Why ranks cannot be planned for as they are placed or set up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanError(pub(crate) String);

impl std::fmt::Display for PlanError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for PlanError {}

/// The ranks of each host. Hosts are numbered in the order of their lowest ranks. For calls on GPUs, a whole
/// [rack](Self::in_racks) counts as one host, here and in all plans.
///
/// A rank's *position* is its place when all ranks are sorted by host, and then by rank. A host's ranks have consecutive
/// positions, whatever their numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostLayout {
    rank_at: Vec<usize>,
    position_of: Vec<usize>,
    host_of: Vec<usize>,
    /// Each host's first position, and then the number of ranks.
    starts: Vec<usize>,
    /// The distinct sizes of the hosts, from the smallest.
    sizes: Vec<usize>,
}

impl HostLayout {
    /// From anything that names the host of each rank, in rank order.
    pub fn new<Host: Ord>(host_of_rank: impl IntoIterator<Item = Host>) -> Result<Self, PlanError> {
        let mut by_name = BTreeMap::<Host, Vec<usize>>::new();
        for (rank, host) in host_of_rank.into_iter().enumerate() {
            by_name.entry(host).or_default().push(rank);
        }
        let mut hosts: Vec<_> = by_name.into_values().collect();
        hosts.sort_unstable();
        if hosts.is_empty() {
            return Err(PlanError("a cluster needs at least one rank".to_owned()));
        }
        if let Some(crowd) = hosts.iter().find(|ranks| ranks.len() > MAX_RANKS) {
            let (first, ranks) = (crowd[0], crowd.len());
            return Err(PlanError(format!("the host of rank {first} has {ranks} ranks; the most is {MAX_RANKS}")));
        }
        let sizes = Vec::from_iter(hosts.iter().map(Vec::len).collect::<BTreeSet<_>>());
        let (mut rank_at, mut starts) = (Vec::new(), vec![0]);
        let mut host_of = vec![0; hosts.iter().map(Vec::len).sum()];
        for (host, ranks) in hosts.into_iter().enumerate() {
            ranks.iter().for_each(|&rank| host_of[rank] = host);
            rank_at.extend(ranks);
            starts.push(rank_at.len());
        }
        let mut position_of = vec![0; rank_at.len()];
        for (position, &rank) in rank_at.iter().enumerate() {
            position_of[rank] = position;
        }
        Ok(Self { rank_at, position_of, host_of, starts, sizes })
    }

    /// Equal hosts with consecutive ranks.
    pub fn uniform(hosts: usize, ranks_per_host: usize) -> Result<Self, PlanError> {
        Self::new((0..hosts).flat_map(|host| std::iter::repeat_n(host, ranks_per_host)))
    }

    /// The layout in which the hosts of each fabric are one. A fabric of more than `most_ranks` is cut between hosts
    /// into parts of about equal size.
    pub fn in_racks<Fabric: Ord>(&self, fabric_of_host: impl Fn(usize) -> Option<Fabric>, most_ranks: usize) -> Self {
        let (mut fabrics, most) = (BTreeMap::<Fabric, Vec<usize>>::new(), most_ranks.min(MAX_RANKS));
        for (host, fabric) in (0..self.hosts()).filter_map(|host| Some((host, fabric_of_host(host)?))) {
            fabrics.entry(fabric).or_default().push(host);
        }
        let (mut first_in_rack, size) = (Vec::from_iter(0..self.hosts()), |host: usize| self.members(host).len());
        for hosts in fabrics.values() {
            let all: usize = hosts.iter().map(|&host| size(host)).sum();
            let (even, mut first, mut ranks) = (all.div_ceil(all.div_ceil(most)), hosts[0], 0);
            for &host in hosts {
                if ranks >= even || ranks + size(host) > most {
                    (first, ranks) = (host, 0);
                }
                (first_in_rack[host], ranks) = (first, ranks + size(host));
            }
        }
        Self::new((0..self.ranks()).map(|rank| first_in_rack[self.host_of(rank)])).expect("no rack is too large")
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.rank_at.len()
    }

    /// How many hosts there are.
    pub fn hosts(&self) -> usize {
        self.starts.len() - 1
    }

    /// How many ranks the largest host has.
    pub fn most_ranks(&self) -> usize {
        self.sizes[self.sizes.len() - 1]
    }

    /// The distinct numbers of ranks that hosts have, from the smallest.
    pub fn host_sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The host of a rank.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// The ranks of a host, in rank order.
    pub fn members(&self, host: usize) -> &[usize] {
        &self.rank_at[self.starts[host]..self.starts[host + 1]]
    }

    /// The position of a rank.
    pub fn position_of(&self, rank: usize) -> usize {
        self.position_of[rank]
    }

    /// The number of a rank among those of its host.
    pub fn local_rank(&self, rank: usize) -> usize {
        self.position_of[rank] - self.starts[self.host_of(rank)]
    }
}
