//! The paths that a connection to a peer may take, best first.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use oxccl_bootstrap::Interface;
use oxccl_transport::{NicRoute, Stream, Transport};
use parking_lot::Mutex;

/// Marks the purpose of a stream for a new path. It has the rail in its lowest byte, and the NIC in the next.
pub const SPARE_STREAM: u32 = 1 << 31;
const NO_NIC: u32 = 0xff;

/// One way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// By RDMA, on the [`NicRoute`] with this number.
    Nic(usize),
    /// By TCP, to this address of the peer's or to any.
    Socket(Option<IpAddr>),
}

/// What the ranks have to fall back on. All must be given the same, apart from their transports.
#[derive(Default)]
pub struct Routes {
    /// If the proxy's transport is RDMA: the most NICs that any rank's rails take in turn.
    pub nics: Option<usize>,
    /// The transport for TCP, unless that is forbidden.
    pub sockets: Option<Arc<dyn Transport>>,
    /// Each rank's.
    pub interfaces: Vec<Vec<Interface>>,
    /// The ports that a warning has named.
    pub named: Mutex<BTreeSet<String>>,
    /// By default its maker's. A caller that drives the connections has none of its own.
    pub log: tracing::Dispatch,
}

impl Path {
    pub fn purpose(self, rail: usize) -> u32 {
        SPARE_STREAM | (if let Self::Nic(nic) = self { nic as u32 } else { NO_NIC }) << 8 | rail as u32
    }

    /// The rail of a stream with this purpose, and its NIC if it is a spare one for RDMA.
    pub fn of_purpose(purpose: u32) -> (usize, Option<usize>) {
        let nic = purpose >> 8 & 0xff;
        ((purpose & 0xff) as usize, (purpose >= SPARE_STREAM && nic != NO_NIC).then_some(nic as usize))
    }
}

impl Routes {
    /// Whether there is more than one path between two ranks.
    pub(crate) fn has_choice(&self, ranks: [usize; 2]) -> bool {
        self.nics.is_some() || ranks.iter().all(|&rank| self.interfaces.get(rank).is_some_and(|all| all.len() > 1))
    }

    /// Rails start at different ones of the paths that are as fast as the first, which spreads large calls over them.
    pub(crate) fn paths(&self, [rank, peer]: [usize; 2], rail: usize) -> Vec<Path> {
        if let Some(nics) = self.nics {
            let own = (0..nics).map(|step| (rail + step) % nics).chain([NicRoute::SPARE]).map(Path::Nic);
            return own.chain(self.sockets.iter().map(|_| Path::Socket(None))).collect();
        }
        let equals = |all: &[Interface]| all.iter().filter(|it| it.megabits == all[0].megabits).count();
        let (own, mut theirs) = (&self.interfaces[rank], self.interfaces[peer].clone());
        let (spread, speed) = (equals(own).min(equals(&theirs)), theirs[0].megabits);
        theirs.sort_by_key(|interface| interface.megabits != speed);
        theirs[..spread].rotate_left(rail % spread);
        theirs.into_iter().map(|interface| Path::Socket(Some(interface.address))).collect()
    }

    /// The path of a stream that is not for RDMA.
    pub(crate) fn path_of(&self, stream: &Stream) -> Path {
        Path::Socket(stream.socket().peer_addr().ok().map(|peer| peer.ip()).filter(|_| self.nics.is_none()))
    }

    /// Names the interface of `rank` that a stream leaves through.
    pub(crate) fn describe(&self, rank: usize, stream: &Stream) -> String {
        let address = stream.socket().local_addr().ok().map(|own| own.ip());
        let mut own = self.interfaces.get(rank).into_iter().flatten();
        own.find(|it| Some(it.address) == address).map_or("TCP".into(), |it| format!("{} (TCP)", it.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_addresses(own: &[u32], theirs: &[u32]) -> Vec<u8> {
        let interface = |(index, &megabits)| Interface {
            name: String::new(),
            address: [10, 0, 0, index].into(),
            megabits: Some(megabits),
        };
        let interfaces = [own, theirs].map(|speeds| (0..).zip(speeds).map(interface).collect()).into();
        let routes = Routes { interfaces, ..Routes::default() };
        let first = |rail| match routes.paths([0, 1], rail)[0] {
            Path::Socket(Some(IpAddr::V4(address))) => address.octets()[3],
            other => panic!("{other:?}"),
        };
        (0..4).map(first).collect()
    }

    #[test]
    fn rails_are_spread_only_over_equal_links() {
        assert_eq!(first_addresses(&[100, 100], &[100, 100]), [0, 1, 0, 1]);
        assert_eq!(first_addresses(&[100, 1], &[100, 1]), [0; 4]);
        assert_eq!(first_addresses(&[100, 1], &[100, 100]), [0; 4]);
        assert_eq!(first_addresses(&[100, 100, 100], &[100, 1, 100]), [0, 2, 0, 2]);
    }
}
