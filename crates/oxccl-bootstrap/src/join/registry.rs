//! The root's decisions during set-up on several hosts. Events and the time since the start go in; there is no I/O.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::peer_table::{Endpoint, PeerTable};
use crate::set_up::{Claim, LINGER, never_arrived};
use crate::{Failure, FailureKind, MAX_RANKS, MAX_WORLD, Member};

/// How many later arrivals attach themselves to a rank.
pub(crate) const BRANCHES: usize = 4;
/// Hosts start seconds apart.
const LONG_LINGER: Duration = Duration::from_secs(30);

/// What a rank tells the root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Registration {
    pub claim: Claim,
    pub machine: u64,
    /// Or why the rank cannot take part.
    pub endpoint: Result<Endpoint, Failure>,
}

/// The earlier arrival to which a rank attaches itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parent {
    pub rank: usize,
    pub member: Member,
    pub endpoint: Endpoint,
}

/// The root's answer. The first rank has no parent, and stays attached to the root.
pub(crate) type Verdict = Result<Option<Parent>, Failure>;

#[derive(Default)]
pub(crate) struct Registry {
    /// The first to come sets the size and the version.
    first: Option<(Claim, u64)>,
    admitted: Vec<Option<(Member, Endpoint)>>,
    arrivals: Vec<usize>,
    attached: usize,
    ranks_on_host: HashMap<u64, usize>,
    /// A rank that only its own machine can call, and whether there is a second machine.
    on_loopback: Option<usize>,
    spans_machines: bool,
    heard: usize,
    largest_size: usize,
    /// The first failure, and when it came.
    failure: Option<(Failure, Duration)>,
}

impl Registry {
    pub fn register(&mut self, registration: Registration, now: Duration) -> Verdict {
        self.heard += 1;
        self.largest_size = self.largest_size.max(registration.claim.size);
        let verdict = self.failure().cloned().map_or_else(|| self.admit(registration), Err);
        verdict.inspect_err(|failure| self.fail(failure.clone(), now))
    }

    fn admit(&mut self, Registration { claim, machine, endpoint }: Registration) -> Verdict {
        let (endpoint, rank) = (endpoint?, claim.rank);
        let misuse = |rank, message| Err(Failure::new(FailureKind::InvalidUsage, vec![rank], message));
        if claim.size > MAX_WORLD || rank >= claim.size {
            return misuse(
                rank,
                format!("{} is outside a communicator of {}", claim.describe(), claim.size.min(MAX_WORLD)),
            );
        }
        let (first, first_machine) = self.first.get_or_insert_with(|| (claim.clone(), machine));
        if let Some(message) = first.disagreement(&claim) {
            // As on one host, the higher rank is the one that differs.
            return misuse(rank.max(first.rank), message);
        }
        self.admitted.resize(claim.size, None);
        if let Some((earlier, _)) = &self.admitted[rank] {
            return misuse(rank, claim.rivalry(earlier));
        }
        let crowd = self.ranks_on_host.entry(endpoint.host).or_default();
        *crowd += 1;
        if *crowd > MAX_RANKS {
            return misuse(rank, format!("{} is one too many: a host takes {MAX_RANKS} ranks", claim.describe()));
        }
        self.spans_machines |= machine != *first_machine;
        if endpoint.addresses.iter().map(SocketAddr::ip).all(|address| address.is_loopback()) {
            self.on_loopback.get_or_insert(rank);
        }
        self.admitted[rank] = Some((claim.member, endpoint));
        if let Some(Parent { rank, member, .. }) =
            self.on_loopback.filter(|_| self.spans_machines).and_then(|rank| self.entry(rank))
        {
            let who = member.describe(rank);
            return misuse(
                rank,
                format!("{who} has only loopback, which other hosts cannot reach; see NCCL_SOCKET_IFNAME"),
            );
        }
        self.arrivals.push(rank);
        Ok(self.arrivals.len().checked_sub(2).and_then(|earlier| self.entry(self.arrivals[earlier / BRANCHES])))
    }

    fn entry(&self, rank: usize) -> Option<Parent> {
        self.admitted[rank].clone().map(|(member, endpoint)| Parent { rank, member, endpoint })
    }

    /// An admitted rank is in the tree, where its life is watched from now on.
    pub fn attached(&mut self) {
        self.attached += 1;
    }

    /// A rank has waited for as long as it will.
    pub fn overdue(&mut self, timeout: Duration, now: Duration) {
        self.fail(never_arrived(self.missing().collect(), timeout), now);
    }

    pub fn size(&self) -> usize {
        self.admitted.len()
    }

    /// The ranks that have not registered.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.admitted[rank].is_none())
    }

    pub fn fail(&mut self, failure: Failure, now: Duration) {
        self.failure.get_or_insert((failure.clipped(), now));
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref().map(|(failure, _)| failure)
    }

    /// Whether nobody has registered.
    pub fn is_empty(&self) -> bool {
        self.heard == 0
    }

    /// Whether set-up has failed, and no more ranks are expected to come and hear why.
    pub fn is_spent(&self, now: Duration) -> bool {
        self.failure.as_ref().is_some_and(|(failure, since)| {
            // A program may try again with the same id, unless the fault lies in its own arguments or host.
            let may_pass = matches!(failure.kind, FailureKind::Timeout | FailureKind::Aborted | FailureKind::Remote);
            self.heard >= self.largest_size || now >= *since + if may_pass { LINGER } else { LONG_LINGER }
        })
    }

    /// The peer table, once every rank is in the tree.
    pub fn peer_table(&self) -> Option<PeerTable> {
        (self.failure.is_none() && self.attached > 0 && self.attached == self.admitted.len()).then(|| {
            let (members, endpoints) = self.admitted.iter().flatten().cloned().unzip();
            PeerTable { members, endpoints }
        })
    }
}
