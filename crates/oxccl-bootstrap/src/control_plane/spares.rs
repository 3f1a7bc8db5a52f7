//! Connections that replace those whose path has failed. A miss here fails nothing, since the old connections' silence
//! is what tells of a host that is out of reach.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use oxccl_os::spawn;

use super::shared::{Request, Shared, State, Use};
use super::{ControlPlane, STAGE};
use crate::Failure;
use crate::net::interfaces::{self, Interface};
use crate::net::{Callee, Connection, Miss, dial};

/// Enough to try every address. A path may fail during a call, and then a new call is sooner than its timeouts.
const PATIENCE: Duration = Duration::from_millis(1500);

impl ControlPlane {
    /// Tries once for one more stream to `peer`, at that address of its [interfaces](Self::interfaces) or at any. If
    /// that works, both ranks can [take](Self::take_streams) their ends.
    pub fn dial_spare(&self, peer: usize, purpose: u32, address: Option<IpAddr>) {
        self.shared.spawn_spare(peer, Use::SpareStream(purpose), address, |_, _| {});
    }

    /// A random number that all ranks have.
    pub fn job_id(&self) -> u64 {
        interfaces::digest(self.shared.peer_table.endpoints[0].token)
    }

    /// The interfaces at which this rank listens and that lead to a network of their own, best first.
    pub fn interfaces(&self) -> Vec<Interface> {
        interfaces::physical(self.shared.peer_table.endpoints[self.rank()].addresses.iter().map(|address| address.ip()))
    }
}

impl Shared {
    pub fn has_several_addresses(&self, peer: usize) -> bool {
        self.peer_table.endpoints[peer].addresses.len() > 1
    }

    pub fn call_spare(
        &self,
        peer: usize,
        used_for: Use,
        address: Option<IpAddr>,
        goes_on: &dyn Fn() -> bool,
    ) -> Result<Connection, Miss> {
        let (callee, started) = (self.peer_table.endpoints[peer].callee(&self.secret, STAGE), Instant::now());
        let named = callee.addresses.iter().find(|known| Some(known.ip()) == address);
        let callee = Callee { addresses: named.map_or(callee.addresses, std::slice::from_ref), ..callee };
        let late = || Failure::invalid_argument("no more time");
        let go_on = || if started.elapsed() < PATIENCE && goes_on() { Ok(()) } else { Err(late()) };
        let request = Request { from: self.rank, used_for };
        dial::<bool>(&self.listener.proven, &callee, &request, &go_on).map(|(_, connection)| connection)
    }

    /// Calls on a thread of its own, and then tells `ended` whether the peer's host has said that the peer is not there.
    fn spawn_spare(
        self: &Arc<Self>,
        peer: usize,
        used_for: Use,
        address: Option<IpAddr>,
        ended: impl FnOnce(&mut State, bool) + Send + 'static,
    ) -> bool {
        let shared = self.clone();
        let body = move || {
            let called = shared.call_spare(peer, used_for, address, &|| !shared.uplink.is_leaving.load(Acquire));
            shared.post(|state| {
                ended(state, matches!(called, Err(Miss::Absent(_))));
                if let Some(connection) = called.ok().filter(|_| !shared.uplink.is_leaving.load(Acquire)) {
                    shared.take_on(state, peer, used_for, connection);
                }
            });
        };
        spawn("oxccl-connect", body).is_ok()
    }

    /// Dials one more control connection. If the peer has `hung_up_at` an address, a refusal there means that it died.
    pub fn redial(self: &Arc<Self>, state: &mut State, peer: usize, hung_up_at: Option<IpAddr>) {
        let shared = self.clone();
        let ended = move |state: &mut State, is_absent: bool| {
            state.redialled.retain(|&other| other != peer);
            if is_absent && hung_up_at.is_some() && state.node.linked.contains(&peer) && !state.lost.contains(&peer) {
                shared.report_death(state, peer);
            }
        };
        if self.spawn_spare(peer, Use::SpareControl, hung_up_at, ended) {
            state.redialled.push(peer);
        }
    }
}
