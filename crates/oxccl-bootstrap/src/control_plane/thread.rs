//! The thread that carries a rank's messages over its control connections.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use oxccl_os::{lock, sleep_on};

use super::history::Sequence;
use super::link::ControlLink;
use super::node::Message;
use super::shared::{Shared, State, Use};
use crate::net::{Inbox, SILENCE, handshake, socket};
use crate::step::MAX_VALUE;
use crate::{Failure, FailureKind};

/// How often neighbours hear of new calls, and the control block is looked at for the failures of the host's other
/// ranks.
const TICK: Duration = Duration::from_millis(100);
/// The least time between two messages of one query.
const QUERY_PAUSE: Duration = Duration::from_millis(5);
/// How long a rank that leaves waits for its last messages to arrive.
const PARTING: Duration = Duration::from_millis(300);
/// How long it then looks for other paths to the peers that they have not reached.
const DETOURS: Duration = Duration::from_secs(1);

pub(super) struct ControlThread {
    shared: Arc<Shared>,
    inbox: Inbox,
    links: BTreeMap<usize, ControlLink>,
}

/// Says whether a period has passed since it last said so.
struct Every(Duration, Instant);

impl Every {
    fn is_due(&mut self) -> bool {
        let is_due = self.1.elapsed() >= self.0;
        if is_due {
            self.1 = Instant::now();
        }
        is_due
    }
}

impl ControlThread {
    pub fn new(shared: Arc<Shared>, inbox: Inbox) -> Self {
        Self { shared, inbox, links: BTreeMap::new() }
    }

    pub fn run(mut self) {
        let shared = self.shared.clone();
        let [mut tick, mut query, mut probe] =
            [TICK, QUERY_PAUSE, SILENCE / 10].map(|period| Every(period, Instant::now()));
        let mut limit = Duration::ZERO;
        while !shared.uplink.is_leaving.load(Acquire) {
            let alarms = self
                .links
                .values()
                .flat_map(ControlLink::alarms)
                .chain([self.inbox.alarm(), shared.uplink.doorbell.alarm()]);
            let news = sleep_on(alarms, Some(limit));
            shared.uplink.doorbell.clear();
            let heard = self.listen(&news, probe.is_due());
            shared.update(|state| {
                heard.into_iter().for_each(|(peer, message)| self.deliver(state, peer, message));
                self.take_on(state);
                if tick.is_due() {
                    if let Some(shortage) = shared.listener.shortage() {
                        let message = format!("{} {shortage}", shared.peer_table.describe(shared.rank));
                        state.node.fail(Failure::new(FailureKind::System, vec![shared.rank], message));
                    }
                    state.node.tell_calls(&[Sequence::Host, Sequence::Gpu]);
                    self.mend_links(state);
                }
                limit = TICK.saturating_sub(tick.1.elapsed());
                if state.node.is_counting() && (!query.is_due() || state.node.tell_queries()) {
                    limit = QUERY_PAUSE;
                }
            });
            self.send();
        }
        self.leave();
    }

    fn listen(&mut self, news: &[bool], probes: bool) -> Vec<(usize, io::Result<Message>)> {
        let limit = handshake::MAX_BYTES + self.shared.has_left.len() * (MAX_VALUE + 2) / 2;
        let (mut heard, mut news) = (Vec::new(), news.iter().copied());
        for (&peer, link) in &mut self.links {
            heard.extend(link.listen(&mut news, probes, limit).into_iter().map(|message| (peer, message)));
        }
        heard
    }

    fn mend_links(&mut self, state: &mut State) {
        for (&peer, link) in &mut self.links {
            link.confirm();
            let is_stuck = self.shared.has_several_addresses(peer) && !link.find_a_way();
            if (is_stuck || link.hung_up_at.is_some()) && !state.redialled.contains(&peer) {
                self.shared.redial(state, peer, link.hung_up_at.take());
            }
        }
    }

    fn deliver(&mut self, state: &mut State, peer: usize, message: io::Result<Message>) {
        match message {
            Ok(message) => {
                if message == Message::Goodbye {
                    self.links.remove(&peer);
                    state.said_goodbye.push(peer);
                }
                state.node.receive(peer, message);
            }
            Err(error) => {
                self.links.remove(&peer);
                if !socket::is_hang_up(&error) {
                    state.node.fail(self.shared.peer_table.loss(self.shared.rank, peer, &error));
                } else if state.node.linked.contains(&peer) {
                    return self.shared.report_death(state, peer);
                }
                // A peer that leaves while it dials says no goodbye. If it died, its neighbours tell.
                state.node.depart(peer);
            }
        }
    }

    fn take_on(&mut self, state: &mut State) {
        for caller in self.inbox.callers() {
            if let Some((peer, connection)) = self.shared.accept(state, caller) {
                self.links.entry(peer).or_default().add(connection);
            }
        }
        for (peer, connection) in state.dialled.drain(..) {
            let link = self.links.entry(peer).or_default();
            link.add(connection);
            link.send(Message::Ready);
            state.node.link(peer);
        }
        for (peer, connection) in state.spares.drain(..) {
            self.links.get_mut(&peer).into_iter().zip([connection]).for_each(|(link, connection)| link.add(connection));
        }
    }

    fn send(&mut self) {
        let outbox = std::mem::take(&mut lock(&self.shared.state).node.outbox);
        for (peer, message) in outbox {
            // What is told again and again must not pile up for a peer that is stopped.
            let is_routine = matches!(message, Message::Calls(..) | Message::Query(_) | Message::Note(_));
            if let Some(link) = self.links.get_mut(&peer).filter(|link| !is_routine || !link.is_backed_up()) {
                link.send(message);
            }
        }
    }

    fn leave(mut self) {
        let (shared, started) = (self.shared.clone(), Instant::now());
        shared.update(|state| {
            self.take_on(state);
            // A caller that is not yet ready must hear of a failure too.
            let unready: Vec<_> = self.links.keys().filter(|peer| !state.node.linked.contains(peer)).collect();
            unready.into_iter().for_each(|&peer| state.node.link(peer));
            // Neighbours answer for this rank in any later query.
            state.node.tell_calls(&Sequence::ALL);
            state.node.tell_queries();
        });
        self.send();
        drop(self.inbox);
        let mut links = self.links;
        links.values_mut().for_each(ControlLink::say_goodbye);
        await_delivery(&mut links, started + PARTING);
        links.retain(|&peer, link| {
            let goes_on = || started.elapsed() < PARTING + DETOURS;
            let may_help = shared.has_several_addresses(peer) && goes_on();
            let spare = may_help.then(|| shared.call_spare(peer, Use::SpareControl, None, &goes_on).ok()).flatten();
            spare.map(|connection| link.add(connection)).is_some()
        });
        await_delivery(&mut links, Instant::now() + PARTING);
        drop(links);

        let connectors =
            shared.changed.wait_timeout_while(lock(&shared.state), PARTING, |state| !state.connectors.is_empty());
        drop(connectors);
        shared.update(|state| {
            state.spares.clear();
            (std::mem::take(&mut state.links), std::mem::take(&mut state.streams), std::mem::take(&mut state.dialled))
        });
    }
}

/// Closes each link once what was sent on it has arrived, until the deadline.
fn await_delivery(links: &mut BTreeMap<usize, ControlLink>, deadline: Instant) {
    loop {
        links.retain(|_, link| !link.is_done());
        if links.is_empty() || Instant::now() >= deadline {
            return;
        }
        sleep_on(links.values().flat_map(ControlLink::alarms), Some(Duration::from_millis(5)));
    }
}
