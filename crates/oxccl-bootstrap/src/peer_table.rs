//! Who is in a job on several hosts, and how each is reached.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::failure::name_ranks;
use crate::net::{Callee, SILENCE};
use crate::secret::Secret;
use crate::{Failure, FailureKind, Member};

/// How a rank is reached.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    /// Equal for ranks that are to share memory.
    pub host: u64,
    pub addresses: Vec<SocketAddr>,
    /// Random: tells the rank from the others of its process, and from earlier users of the id.
    pub token: u64,
}

impl Endpoint {
    /// The secret of the rank's inbox for `stage`.
    pub fn secret(&self, of_id: &Secret, stage: &str) -> Secret {
        of_id.derive(stage, &self.token.to_le_bytes())
    }

    pub fn callee(&self, of_id: &Secret, stage: &str) -> Callee<'_> {
        Callee { addresses: &self.addresses, secret: self.secret(of_id, stage), is_awaited: false }
    }
}

/// Every rank, in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PeerTable {
    pub members: Vec<Member>,
    pub endpoints: Vec<Endpoint>,
}

impl PeerTable {
    /// The most that one rank adds to the encoding.
    pub const BYTES_FOR_A_RANK: usize = 256;

    pub fn is_for(&self, size: usize) -> bool {
        self.members.len() == size && self.endpoints.len() == size
    }

    /// Each rank's host, where hosts are numbered by their lowest ranks.
    pub fn hosts(&self) -> Vec<u32> {
        let mut numbers = HashMap::new();
        let number = |endpoint: &Endpoint| {
            let next = numbers.len() as u32;
            *numbers.entry(endpoint.host).or_insert(next)
        };
        self.endpoints.iter().map(number).collect()
    }

    /// The ranks on `rank`'s host, itself included.
    pub fn beside(&self, rank: usize) -> Vec<usize> {
        (0..self.endpoints.len()).filter(|&other| self.endpoints[other].host == self.endpoints[rank].host).collect()
    }

    pub fn describe(&self, rank: usize) -> String {
        self.members[rank].describe(rank)
    }

    /// Why `rank`'s connection to `peer` broke, though the peer did not close it.
    pub fn loss(&self, rank: usize, peer: usize, error: &io::Error) -> Failure {
        if error.kind() == io::ErrorKind::InvalidData {
            return self.junk_from(peer);
        }
        self.out_of_reach(rank, peer, &format!("no answer for {SILENCE:?}"))
    }

    pub fn junk_from(&self, peer: usize) -> Failure {
        Failure::new(FailureKind::Remote, vec![peer], format!("{} sent a malformed message", self.describe(peer)))
    }

    pub fn out_of_reach(&self, rank: usize, peer: usize, evidence: &str) -> Failure {
        let (ranks, host) = (self.beside(peer), &self.members[peer].host);
        let message = format!(
            "host {host}, with {}, cannot be reached from {}: it is down, or the network is cut ({evidence})",
            name_ranks(&ranks),
            self.describe(rank)
        );
        Failure::new(FailureKind::Remote, ranks, message)
    }
}
