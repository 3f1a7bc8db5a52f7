//! The connections that hold arrived ranks together until the last has come. Failures spread over them in both
//! directions and the peer table downwards, and one that closes unannounced is a death.

use std::io;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::net::{Connection, handshake, hang_up, socket};
use crate::peer_table::PeerTable;
use crate::set_up::gave_up;
use crate::{Failure, FailureKind, MAX_WORLD, Member};

const MAX_NEWS: usize = handshake::MAX_BYTES + MAX_WORLD * PeerTable::BYTES_FOR_A_RANK;
/// How long a failure may take to leave.
const PARTING: Duration = Duration::from_millis(300);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum News {
    /// To the root: this rank is in the tree.
    Attached,
    /// Towards the root, which knows who is missing: a rank has waited this long.
    Overdue(Duration),
    Failed(Failure),
    PeerTable(PeerTable),
}

pub(super) struct Branch {
    pub connection: Connection,
    /// The rank at the other end, or none for the root.
    pub peer: Option<(usize, Member)>,
}

impl Branch {
    /// The next news. A lost connection reads as the failure that it is.
    pub fn hear(&mut self) -> Option<News> {
        let heard = match self.connection.receive(MAX_NEWS) {
            Ok(None) if socket::is_ignored(self.connection.stream.socket()) => Err(io::ErrorKind::TimedOut.into()),
            heard => heard,
        };
        heard.unwrap_or_else(|error| Some(News::Failed(self.loss(&error))))
    }

    fn loss(&self, error: &io::Error) -> Failure {
        let (ranks, message) = match &self.peer {
            Some((rank, member)) if socket::is_hang_up(error) => return gave_up(*rank, member),
            Some((rank, member)) => {
                (vec![*rank], format!("{} went out of reach during set-up: {error}", member.describe(*rank)))
            }
            None => (vec![], format!("the process at which the ranks meet was lost during set-up: {error}")),
        };
        Failure::new(FailureKind::Remote, ranks, message)
    }
}

/// Sends the last news on every branch, and closes them.
pub(super) fn part(branches: Vec<Branch>, news: &News, is_patient: impl Fn() -> bool) {
    let mut connections: Vec<_> = branches.into_iter().map(|branch| branch.connection).collect();
    connections.iter_mut().for_each(|connection| connection.send(news));
    let started = Instant::now();
    hang_up(connections, || started.elapsed() < PARTING || is_patient());
}
