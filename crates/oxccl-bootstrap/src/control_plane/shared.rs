//! What a control plane's callers and its threads share, and the making of connections.
//!
//! Either rank of a pair may dial. If both do at once, the lower rank's call is the one that counts.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::Duration;

use oxccl_os::{Doorbell, lock, spawn};
use serde::{Deserialize, Serialize};

use super::STAGE;
use super::history::History;
use super::node::Node;
use crate::control_block::uplink::Uplink;
use crate::net::handshake::Caller;
use crate::net::{Connection, Listener, Miss, Stream, dial, socket};
use crate::peer_table::PeerTable;
use crate::secret::Secret;
use crate::{ControlBlock, Failure, FailureKind};

const REDIAL: Duration = Duration::from_millis(100);

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Use {
    Control,
    Stream(u32),
    /// One more connection for the control messages, and one more stream. There may be any number of these.
    SpareControl,
    SpareStream(u32),
}

/// What a rank asks when it dials. The answer is whether this connection is the one that counts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub from: usize,
    pub used_for: Use,
}

pub(super) enum Link {
    Dialled,
    InUse,
}

pub(super) struct State {
    pub node: Node,
    pub links: BTreeMap<(Use, usize), Link>,
    /// Control connections that this rank dialled, until the control thread takes them on.
    pub dialled: Vec<(usize, Connection)>,
    /// Spare control connections, likewise, and the peers to which one is being dialled.
    pub spares: Vec<(usize, Connection)>,
    pub redialled: Vec<usize>,
    /// Streams that have not been handed over, with their peers and purposes.
    pub streams: Vec<(usize, u32, Stream)>,
    /// How many threads are making connections to each peer.
    pub connectors: HashMap<usize, usize>,
    pub listeners: Vec<Weak<Doorbell>>,
    pub said_goodbye: Vec<usize>,
    /// The peers whose connections closed without a goodbye, until their death is told.
    pub lost: Vec<usize>,
    pub has_told_of_failure: bool,
}

pub(super) struct Shared {
    pub listener: &'static Listener,
    pub secret: Secret,
    pub rank: usize,
    pub peer_table: Arc<PeerTable>,
    pub histories: Arc<[History; 3]>,
    pub uplink: Arc<Uplink>,
    /// Empty until the host's local communicator has met.
    pub block: OnceLock<Arc<ControlBlock>>,
    pub has_left: Vec<AtomicBool>,
    pub state: Mutex<State>,
    pub changed: Condvar,
}

impl State {
    fn ring_listeners(&mut self) {
        self.listeners.retain(|doorbell| doorbell.upgrade().inspect(|doorbell| doorbell.ring()).is_some());
    }
}

impl Shared {
    /// Makes a change, and tells whom it concerns.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        if !state.has_told_of_failure {
            self.share_failure(&mut state);
        }
        // A stream that is still being dialled may hold the peer's last messages.
        let is_news =
            |&&peer: &&usize| !state.connectors.contains_key(&peer) && !self.has_left[peer].swap(true, Release);
        if state.node.departed.iter().filter(is_news).count() > 0 {
            state.ring_listeners();
        }
        self.changed.notify_all();
        result
    }

    /// As [`Self::update`], from another thread than the control thread, which has to send what comes of it.
    pub fn post<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = self.update(change);
        self.uplink.doorbell.ring();
        result
    }

    /// A failure from the network goes on the control block, and one on the control block goes to the network.
    fn share_failure(&self, state: &mut State) {
        if let Some(block) = self.block.get()
            && let Some(failure) =
                state.node.failure.clone().map(|failure| block.fail(failure)).or_else(|| block.failure())
        {
            state.node.fail(failure);
            state.has_told_of_failure = true;
            state.ring_listeners();
        }
    }

    /// Why this rank makes no more connections or steps.
    pub fn obstacle(&self, state: &State) -> Option<Failure> {
        let failure = self.block.get().and_then(|block| block.failure()).or_else(|| state.node.failure.clone());
        let left = || Failure::new(FailureKind::Aborted, vec![self.rank], "this rank has left");
        failure.or_else(|| self.uplink.is_leaving.load(Acquire).then(left))
    }

    fn own_failure(&self, peer: usize, error: impl std::fmt::Display) -> Failure {
        let [own, other] = [self.rank, peer].map(|rank| self.peer_table.describe(rank));
        Failure::new(FailureKind::System, vec![self.rank], format!("{own} cannot connect to {other}: {error}"))
    }

    /// Runs `connector` on a thread of its own, since it may wait for `peer`.
    pub fn spawn_connector(
        self: &Arc<Self>,
        state: &mut State,
        peer: usize,
        connector: impl FnOnce(&Self) + Send + 'static,
    ) {
        let shared = self.clone();
        let body = move || {
            connector(&shared);
            shared.post(|state| {
                let count = state.connectors.remove(&peer).unwrap_or(1) - 1;
                state.connectors.extend((count > 0).then_some((peer, count)));
            });
        };
        match spawn("oxccl-connect", body) {
            Ok(_) => *state.connectors.entry(peer).or_default() += 1,
            Err(error) => state.node.fail(self.own_failure(peer, error)),
        }
    }

    /// Dials, unless there is such a connection already or there can be none.
    pub fn connect(self: &Arc<Self>, state: &mut State, peer: usize, used_for: Use) {
        let is_needed = !state.links.contains_key(&(used_for, peer)) && !state.node.departed.contains(&peer);
        if is_needed && self.obstacle(state).is_none() {
            state.links.insert((used_for, peer), Link::Dialled);
            self.spawn_connector(state, peer, move |shared| shared.call(peer, Request { from: shared.rank, used_for }));
        }
    }

    fn call(&self, peer: usize, request: Request) {
        let go_on = || self.obstacle(&lock(&self.state)).map_or(Ok(()), Err);
        let answer = loop {
            let answer = dial(
                &self.listener.proven,
                &self.peer_table.endpoints[peer].callee(&self.secret, STAGE),
                &request,
                &go_on,
            );
            // The peer's own call is on its way, or its listener is crowded; unless the peer leaves first.
            let is_absent = matches!(answer, Err(Miss::Absent(_)));
            if !(matches!(answer, Ok((false, _))) || is_absent && self.is_in_touch(peer)) {
                break answer;
            }
            let is_open = |state: &mut State| matches!(state.links.get(&(request.used_for, peer)), Some(Link::Dialled));
            let waited = self.changed.wait_timeout_while(lock(&self.state), REDIAL, is_open);
            if !waited.is_ok_and(|(_, wait)| wait.timed_out()) {
                break answer;
            }
        };
        self.post(|state| {
            match answer {
                Ok((false, _)) => {}
                Ok((true, connection)) => {
                    let control = self.take_on(state, peer, request.used_for, connection);
                    state.dialled.extend(control);
                }
                // Its own call may have got through, and may bring its last words.
                Err(Miss::Absent(_)) if matches!(state.links.get(&(Use::Control, peer)), Some(Link::InUse)) => {}
                Err(Miss::Absent(_)) => state.node.depart(peer),
                Err(Miss::Unreachable(report)) => {
                    state.node.fail(self.peer_table.out_of_reach(self.rank, peer, &report))
                }
                Err(Miss::Ended(..)) if self.obstacle(state).is_some() => {}
                Err(Miss::Ended(failure, _)) => state.node.fail(self.own_failure(peer, failure)),
            }
        });
    }

    /// Whether a control connection shows that `peer` is there, and this rank still has a use for it.
    fn is_in_touch(&self, peer: usize) -> bool {
        let state = lock(&self.state);
        let has_control = matches!(state.links.get(&(Use::Control, peer)), Some(Link::InUse));
        has_control && !state.node.departed.contains(&peer) && self.obstacle(&state).is_none()
    }

    /// Answers a peer's call. A control connection is given back, for the control thread.
    pub fn accept(&self, state: &mut State, caller: Caller) -> Option<(usize, Connection)> {
        let is_peer = |request: &Request| request.from < self.has_left.len() && request.from != self.rank;
        let request = caller.request().filter(is_peer)?;
        let (peer, key) = (request.from, (request.used_for, request.from));
        let counts = state.links.get(&key).is_none_or(|link| matches!(link, Link::Dialled) && peer < self.rank);
        if request.used_for == Use::SpareControl
            && matches!(state.links.get(&(Use::Control, peer)), Some(Link::Dialled))
        {
            // The answer to this rank's own call was lost with its path.
            let control = self.take_on(state, peer, Use::Control, caller.answer(&true));
            state.dialled.extend(control);
            return None;
        }
        let connection = Some(caller.answer(&counts)).filter(|_| counts)?;
        self.take_on(state, peer, request.used_for, connection)
    }

    /// Keeps a new stream until it is asked for. A control connection is given back.
    pub fn take_on(
        &self,
        state: &mut State,
        peer: usize,
        used_for: Use,
        connection: Connection,
    ) -> Option<(usize, Connection)> {
        if matches!(used_for, Use::Control | Use::Stream(_)) {
            state.links.insert((used_for, peer), Link::InUse);
        }
        let purpose = match used_for {
            Use::Control => return Some((peer, connection)),
            Use::SpareControl => {
                state.spares.push((peer, connection));
                return None;
            }
            Use::Stream(purpose) | Use::SpareStream(purpose) => purpose,
        };
        if self.obstacle(state).is_none() {
            match socket::release(connection.stream.socket()) {
                Ok(()) => state.streams.push((peer, purpose, connection.stream)),
                Err(error) => state.node.fail(self.own_failure(peer, error)),
            }
            state.ring_listeners();
        }
        None
    }
}
