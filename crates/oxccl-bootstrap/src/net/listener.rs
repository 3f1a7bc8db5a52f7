//! A process's one listening thread. It has callers prove themselves, and passes them on to whoever they ask for.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use oxccl_os::{Alarm, Doorbell, lock, sleep_on, spawn, while_trying};
use rustix::event::PollFlags;

use super::handshake::{self, Caller, Greeting, Hello, Name, Reply, name_of};
use super::{Connection, Proven, SILENCE, interfaces, socket};
use crate::InterfaceFilter;
use crate::secret::Secret;

/// Beyond this many silent connections the oldest makes room. If it was a rank after all, it calls again.
const MAX_UNPROVEN: usize = 128;
/// The time that a connection has to prove itself even so.
const GRACE: Duration = Duration::from_millis(100);
/// How long callers wait for a descriptor to come free, before the reserve is given up for them.
const BLOCKAGE: Duration = Duration::from_millis(500);
/// Enough for a root to tell a failure, while a rank in its process hears it.
const RESERVE: usize = 8;
/// How many of its latest unique ids a process answers for.
const MAX_ON_DEMAND: usize = 1 << 14;

/// Starts to serve the callers of an inbox.
type Opener = fn(&'static Listener, Inbox);

pub(crate) struct Listener {
    doorbell: Doorbell,
    bindings: Mutex<Bindings>,
    pub proven: Proven,
    /// Descriptors that are given up when the process runs out, so that it can still tell its peers so.
    reserve: Mutex<Vec<Doorbell>>,
}

#[derive(Default)]
struct Bindings {
    /// For each filter of interfaces, the ports that the kernel picked.
    shared: HashMap<InterfaceFilter, Vec<Weak<Port>>>,
    ports: Vec<Weak<Port>>,
    inboxes: HashMap<Name, Arc<Backlog>>,
    /// Secrets whose inbox opens with their first caller, newest first.
    on_demand: VecDeque<(Name, Opener, Binding)>,
    /// Secrets whose callers are only told that they have found it.
    present: HashMap<Name, Binding>,
}

/// A port stays open for as long as some binding has it.
struct Binding {
    secret: Secret,
    ports: Vec<Arc<Port>>,
}

struct Port {
    listener: TcpListener,
    address: SocketAddr,
}

struct Backlog {
    secret: Secret,
    callers: Mutex<Vec<Caller>>,
    doorbell: Doorbell,
}

/// The callers who know one secret. They are turned away once it is dropped.
pub(crate) struct Inbox {
    listener: &'static Listener,
    backlog: Arc<Backlog>,
}

/// Keeps a secret served on demand.
pub(crate) struct Service {
    listener: &'static Listener,
    name: Name,
}

/// Shows ranks on other hosts that a rank's handle exists.
pub(crate) struct Presence {
    listener: &'static Listener,
    name: Name,
}

struct Unproven {
    connection: Connection,
    greeting: Greeting,
    since: Instant,
}

impl Listener {
    /// It stays for the rest of the process's life.
    pub fn start() -> io::Result<&'static Self> {
        let listener = Self {
            doorbell: Doorbell::new()?,
            bindings: Mutex::default(),
            proven: Proven::default(),
            reserve: Mutex::new(reserve()?),
        };
        let listener: &'static Self = Box::leak(Box::new(listener));
        spawn("oxccl-listener", || listener.serve())?;
        Ok(listener)
    }

    /// Ports on the interfaces that `filter` allows.
    fn shared_ports(&self, bindings: &mut Bindings, filter: &InterfaceFilter) -> io::Result<Vec<Arc<Port>>> {
        let key = filter.clone();
        if let Some(ports) = bindings.shared.get(&key).and_then(|ports| ports.iter().map(Weak::upgrade).collect()) {
            return Ok(ports);
        }
        let ports = self.open(bindings, interfaces::chosen(filter)?.into_iter().map(|ip| (ip, 0).into()))?;
        bindings.shared.insert(key, ports.iter().map(Arc::downgrade).collect());
        Ok(ports)
    }

    /// Listens at as many of `addresses` as it can, which must be one at least.
    fn open(&self, bindings: &mut Bindings, addresses: impl Iterator<Item = SocketAddr>) -> io::Result<Vec<Arc<Port>>> {
        bindings.ports.retain(|port| port.strong_count() > 0);
        let mut open = |address| {
            if let Some(port) = bindings.ports.iter().filter_map(Weak::upgrade).find(|port| port.address == address) {
                return Ok(port);
            }
            let listener = socket::listen(address).map_err(while_trying(&format!("listen at {address}")))?;
            let port = Arc::new(Port { address: listener.local_addr()?, listener });
            bindings.ports.push(Arc::downgrade(&port));
            Ok(port)
        };
        let (opened, refused): (Vec<_>, Vec<_>) = addresses.map(&mut open).partition(io::Result::is_ok);
        self.doorbell.ring();
        if opened.is_empty() { refused } else { opened }.into_iter().collect()
    }

    pub fn inbox(&'static self, secret: Secret) -> io::Result<Inbox> {
        self.add_inbox(&mut lock(&self.bindings), secret)
    }

    fn add_inbox(&'static self, bindings: &mut Bindings, secret: Secret) -> io::Result<Inbox> {
        let backlog = Arc::new(Backlog { secret, callers: Mutex::default(), doorbell: Doorbell::new()? });
        bindings.inboxes.insert(name_of(&secret), backlog.clone());
        Ok(Inbox { listener: self, backlog })
    }

    /// Until it is [retired](Self::retire), a caller who knows `secret` and finds no inbox has `opener` serve a new
    /// one. It gives the addresses, of which there are none without a network.
    pub fn serve_on_demand(&self, secret: Secret, opener: Opener, filter: &InterfaceFilter) -> Vec<SocketAddr> {
        let mut bindings = lock(&self.bindings);
        let ports = self.shared_ports(&mut bindings, filter).unwrap_or_default();
        bindings.add_on_demand(opener, Binding { secret, ports }).addresses()
    }

    /// Stops serving `secret` on demand, and says whether it was served.
    pub fn retire(&self, secret: &Secret) -> bool {
        let (on_demand, name) = (&mut lock(&self.bindings).on_demand, name_of(secret));
        let before = on_demand.len();
        on_demand.retain(|entry| entry.0 != name);
        // The listening thread holds the ports while it sleeps.
        self.doorbell.ring();
        on_demand.len() < before
    }

    /// As [`Self::serve_on_demand`] until the result is dropped, at one of the `needed` addresses at least.
    pub fn receive(
        &'static self,
        secret: Secret,
        opener: Opener,
        needed: &[SocketAddr],
        spare: &[SocketAddr],
    ) -> io::Result<Service> {
        let mut bindings = lock(&self.bindings);
        let mut open = |addresses: &[SocketAddr]| self.open(&mut bindings, addresses.iter().copied());
        let ports = [open(needed)?, open(spare).unwrap_or_default()].concat();
        bindings.add_on_demand(opener, Binding { secret, ports });
        Ok(Service { listener: self, name: name_of(&secret) })
    }

    /// Where `secret` is served on demand.
    pub fn addresses_of(&self, secret: &Secret) -> Vec<SocketAddr> {
        lock(&self.bindings).on_demand(&name_of(secret)).map(|(_, binding)| binding.addresses()).unwrap_or_default()
    }

    /// Listens on the interfaces that `filter` allows, and answers those who call with `secret`, until the result is
    /// dropped.
    pub fn presence(
        &'static self,
        secret: Secret,
        filter: &InterfaceFilter,
    ) -> io::Result<(Presence, Vec<SocketAddr>)> {
        let (name, mut bindings) = (name_of(&secret), lock(&self.bindings));
        let binding = Binding { secret, ports: self.shared_ports(&mut bindings, filter)? };
        let addresses = binding.addresses();
        bindings.present.insert(name, binding);
        Ok((Presence { listener: self, name }, addresses))
    }

    fn serve(&'static self) {
        let mut unproven = VecDeque::<Unproven>::new();
        let (mut is_blocked, mut blocked_since) = (false, None);
        loop {
            let has_room =
                |unproven: &VecDeque<Unproven>| unproven.len() < MAX_UNPROVEN || unproven[0].since.elapsed() >= GRACE;
            let is_accepting = has_room(&unproven) && !std::mem::take(&mut is_blocked);
            let ports: Vec<_> =
                lock(&self.bindings).ports.iter().filter(|_| is_accepting).filter_map(Weak::upgrade).collect();
            let alarms = unproven.iter().map(|caller| caller.connection.alarm());
            let alarms = alarms.chain(ports.iter().map(|port| (port.listener.as_fd(), PollFlags::IN)));
            let limit = if is_accepting { (!unproven.is_empty()).then_some(SILENCE) } else { Some(GRACE / 4) };
            let mut news = sleep_on(alarms.chain([self.doorbell.alarm()]), limit).into_iter();
            self.doorbell.clear();

            for (mut caller, has_news) in std::mem::take(&mut unproven).into_iter().zip(&mut news) {
                match if has_news { caller.connection.receive(handshake::MAX_BYTES) } else { Ok(None) } {
                    Ok(Some(hello)) => self.pass_on(caller, hello),
                    Ok(None) if caller.since.elapsed() < SILENCE => unproven.push_back(caller),
                    // Whatever a stranger does costs only its own connection.
                    Ok(None) | Err(_) => {}
                }
            }
            for (port, _) in ports.iter().zip(news).filter(|&(_, has_news)| has_news) {
                // Bounded, so that a flood of connections cannot keep those already here from being heard.
                for _ in 0..MAX_UNPROVEN / 8 {
                    let accepted = if has_room(&unproven) { socket::accept(&port.listener) } else { Ok(None) };
                    is_blocked |= accepted.is_err();
                    blocked_since = accepted.is_err().then(|| blocked_since.unwrap_or_else(Instant::now));
                    let (Ok(Some(stream)), Ok(greeting)) = (accepted, Greeting::new()) else { break };
                    let mut connection = Connection::new(stream);
                    connection.send(&greeting);
                    if greeting.secure(&mut connection, false).is_err() {
                        continue;
                    }
                    unproven.drain(..(unproven.len() + 1).saturating_sub(MAX_UNPROVEN));
                    unproven.push_back(Unproven { connection, greeting, since: Instant::now() });
                }
            }
            if blocked_since.take_if(|since| since.elapsed() > BLOCKAGE).is_some() {
                self.make_room();
            }
            // So that a port is either closed or found, by whoever opens its address next.
            let _bindings = lock(&self.bindings);
            drop(ports);
        }
    }

    /// Gives up the reserve, if the process has no such number of descriptors besides.
    pub fn make_room(&self) {
        if reserve().is_err() {
            lock(&self.reserve).clear();
        }
    }

    /// What is wrong, if the reserve was given up and cannot be had back.
    pub fn shortage(&self) -> Option<io::Error> {
        let mut kept = lock(&self.reserve);
        let error = kept.is_empty().then(|| reserve().map(|new| *kept = new))?.err()?;
        Some(io::Error::other(format!("has run out of descriptors: {error}")))
    }

    fn pass_on(&'static self, Unproven { mut connection, greeting, .. }: Unproven, hello: Hello) {
        let (name, mut bindings) = (hello.to, lock(&self.bindings));
        let addressee = (bindings.inboxes.get(&name).map(|backlog| backlog.secret))
            .or_else(|| bindings.present.get(&name).map(|binding| binding.secret))
            .map(|secret| (secret, None))
            .or_else(|| bindings.on_demand(&name).map(|(opener, binding)| (binding.secret, Some(opener))));
        let proof = addressee.and_then(|(secret, _)| greeting.verify(secret, hello));
        let Some(((secret, opener), (request, session))) = addressee.zip(proof) else {
            return connection.send(&Reply::None);
        };
        // A caller without a request asks for a presence, or tells an id's maker that the ranks have met without it.
        if request.is_empty() {
            bindings.on_demand.retain(|entry| entry.0 != name);
            return connection.send(&session.reply(&()));
        }
        // If there is no room for an inbox, the caller is dropped and calls again.
        let mut open = || self.add_inbox(&mut bindings, secret).inspect_err(|_| self.make_room()).ok();
        let opened = opener.and_then(|opener| Some((opener, open()?)));
        if let Some(backlog) = bindings.inboxes.get(&name) {
            lock(&backlog.callers).push(Caller { connection, request, session });
            backlog.doorbell.ring();
        }
        drop(bindings);
        if let Some((opener, inbox)) = opened {
            opener(self, inbox);
        }
    }
}

impl Bindings {
    fn add_on_demand(&mut self, opener: Opener, binding: Binding) -> &Binding {
        self.on_demand.truncate(MAX_ON_DEMAND - 1);
        self.on_demand.push_front((name_of(&binding.secret), opener, binding));
        &self.on_demand[0].2
    }

    fn on_demand(&self, name: &Name) -> Option<(Opener, &Binding)> {
        self.on_demand.iter().find(|entry| entry.0 == *name).map(|(_, opener, binding)| (*opener, binding))
    }
}

impl Binding {
    fn addresses(&self) -> Vec<SocketAddr> {
        self.ports.iter().map(|port| port.address).collect()
    }
}

fn reserve() -> io::Result<Vec<Doorbell>> {
    (0..RESERVE).map(|_| Doorbell::new()).collect()
}

impl Inbox {
    pub fn secret(&self) -> &Secret {
        &self.backlog.secret
    }

    /// Those who have come since the last call.
    pub fn callers(&self) -> Vec<Caller> {
        self.backlog.doorbell.clear();
        std::mem::take(&mut lock(&self.backlog.callers))
    }

    pub fn alarm(&self) -> Alarm<'_> {
        self.backlog.doorbell.alarm()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        lock(&self.listener.bindings).inboxes.remove(&name_of(&self.backlog.secret));
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let mut bindings = lock(&self.listener.bindings);
        if let Some(index) = bindings.on_demand.iter().position(|entry| entry.0 == self.name) {
            bindings.on_demand.remove(index);
        }
        self.listener.doorbell.ring();
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        lock(&self.listener.bindings).present.remove(&self.name);
        self.listener.doorbell.ring();
    }
}
