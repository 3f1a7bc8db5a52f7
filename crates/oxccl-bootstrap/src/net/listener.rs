//! A process's one listening thread. It has callers prove themselves, and passes them on to whoever they ask for.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use oxccl_os::{Alarm, Bell, lock, sleep_on, spawn, while_trying};
use rustix::event::PollFlags;

use super::handshake::{self, Caller, Greeting, Hello, Name, Reply, name_of};
use super::{Connection, SILENCE, interfaces, socket};
use crate::secret::Secret;

/// Beyond this many silent connections the oldest makes room. If it was a rank after all, it calls again.
const MAX_UNPROVEN: usize = 128;
/// The time that a connection has to prove itself even so.
const GRACE: Duration = Duration::from_millis(100);
/// How many of its latest unique ids a process answers for.
const MAX_ON_DEMAND: usize = 1 << 14;

/// Starts to serve the callers of an inbox.
type Opener = fn(&'static Listener, Inbox);

pub(crate) struct Listener {
    bell: Bell,
    routes: Mutex<Routes>,
    /// For each host, the address at which it last answered, which is tried first.
    pub(super) proven: Mutex<HashMap<u64, IpAddr>>,
    /// Since when, and why, no caller can be accepted.
    blockage: Mutex<Option<(Instant, io::Error)>>,
}

#[derive(Default)]
struct Routes {
    /// For each filter of interfaces, listeners that last as long as the process.
    lasting: Vec<(Option<String>, Vec<Arc<Port>>)>,
    ports: Vec<Weak<Port>>,
    inboxes: HashMap<Name, Arc<Backlog>>,
    /// Secrets whose inbox opens with their first caller, newest first.
    on_demand: VecDeque<(Name, Secret, Opener)>,
}

struct Port {
    listener: TcpListener,
    address: SocketAddr,
}

struct Backlog {
    secret: Secret,
    callers: Mutex<Vec<Caller>>,
    bell: Bell,
}

/// The callers who know one secret. They are turned away once it is dropped.
pub(crate) struct Inbox {
    listener: &'static Listener,
    backlog: Arc<Backlog>,
}

/// Keeps a secret served on demand, and fixed ports open.
pub(crate) struct Service {
    listener: &'static Listener,
    name: Name,
    ports: Vec<Arc<Port>>,
}

struct Unproven {
    connection: Connection,
    greeting: Greeting,
    since: Instant,
}

impl Listener {
    /// It stays for the rest of the process's life.
    pub fn start() -> io::Result<&'static Self> {
        let listener =
            Self { bell: Bell::new()?, routes: Mutex::default(), proven: Mutex::default(), blockage: Mutex::default() };
        let listener: &'static Self = Box::leak(Box::new(listener));
        spawn("oxccl-listener", || listener.serve())?;
        Ok(listener)
    }

    /// Where this process listens on the interfaces that `filter` allows.
    pub fn addresses(&self, filter: Option<&str>) -> io::Result<Vec<SocketAddr>> {
        let mut routes = lock(&self.routes);
        let known = routes.lasting.iter().position(|(other, _)| other.as_deref() == filter);
        let index = known.unwrap_or(routes.lasting.len());
        if known.is_none() {
            let ports = self.open(&mut routes, interfaces::chosen(filter)?.into_iter().map(|ip| (ip, 0).into()))?;
            routes.lasting.push((filter.map(Into::into), ports));
        }
        Ok(routes.lasting[index].1.iter().map(|port| port.address).collect())
    }

    /// Listens at as many of `addresses` as it can, which must be one at least.
    fn open(&self, routes: &mut Routes, addresses: impl Iterator<Item = SocketAddr>) -> io::Result<Vec<Arc<Port>>> {
        routes.ports.retain(|port| port.strong_count() > 0);
        let mut open = |address| {
            if let Some(port) = routes.ports.iter().filter_map(Weak::upgrade).find(|port| port.address == address) {
                return Ok(port);
            }
            let listener = socket::listen(address).map_err(while_trying(&format!("listen at {address}")))?;
            let port = Arc::new(Port { address: listener.local_addr()?, listener });
            routes.ports.push(Arc::downgrade(&port));
            Ok(port)
        };
        let (opened, refused): (Vec<_>, Vec<_>) = addresses.map(&mut open).partition(io::Result::is_ok);
        self.bell.ring();
        if opened.is_empty() { refused } else { opened }.into_iter().collect()
    }

    pub fn inbox(&'static self, secret: Secret) -> io::Result<Inbox> {
        self.add_inbox(&mut lock(&self.routes), secret)
    }

    fn add_inbox(&'static self, routes: &mut Routes, secret: Secret) -> io::Result<Inbox> {
        let backlog = Arc::new(Backlog { secret, callers: Mutex::default(), bell: Bell::new()? });
        routes.inboxes.insert(name_of(&secret), backlog.clone());
        Ok(Inbox { listener: self, backlog })
    }

    /// From now on, a caller who knows `secret` and finds no inbox has `opener` serve a new one.
    pub fn serve_on_demand(&self, secret: Secret, opener: Opener) {
        let on_demand = &mut lock(&self.routes).on_demand;
        on_demand.truncate(MAX_ON_DEMAND - 1);
        on_demand.push_front((name_of(&secret), secret, opener));
    }

    /// As [`Self::serve_on_demand`] until the result is dropped, and at fixed addresses too: one of the `needed` at
    /// least.
    pub fn receive(
        &'static self,
        secret: Secret,
        opener: Opener,
        needed: &[SocketAddr],
        spare: &[SocketAddr],
    ) -> io::Result<Service> {
        let open = |addresses: &[SocketAddr]| self.open(&mut lock(&self.routes), addresses.iter().copied());
        let ports = [open(needed)?, open(spare).unwrap_or_default()].concat();
        self.serve_on_demand(secret, opener);
        Ok(Service { listener: self, name: name_of(&secret), ports })
    }

    fn serve(&'static self) {
        let mut unproven = VecDeque::<Unproven>::new();
        let mut is_blocked = false;
        loop {
            let has_room =
                |unproven: &VecDeque<Unproven>| unproven.len() < MAX_UNPROVEN || unproven[0].since.elapsed() >= GRACE;
            let is_accepting = has_room(&unproven) && !std::mem::take(&mut is_blocked);
            let ports: Vec<_> =
                lock(&self.routes).ports.iter().filter(|_| is_accepting).filter_map(Weak::upgrade).collect();
            let alarms = unproven.iter().map(|caller| caller.connection.alarm());
            let alarms = alarms.chain(ports.iter().map(|port| (port.listener.as_fd(), PollFlags::IN)));
            let limit = if is_accepting { (!unproven.is_empty()).then_some(SILENCE) } else { Some(GRACE / 4) };
            let mut news = sleep_on(alarms.chain([self.bell.alarm()]), limit).into_iter();
            self.bell.clear();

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
                    let (Some(stream), Ok(greeting)) = (self.note_blockage(accepted), Greeting::new()) else { break };
                    let mut connection = Connection::new(stream);
                    connection.send(&greeting);
                    unproven.drain(..(unproven.len() + 1).saturating_sub(MAX_UNPROVEN));
                    unproven.push_back(Unproven { connection, greeting, since: Instant::now() });
                }
            }
            // So that a port is either closed or found, by whoever opens its address next.
            let _routes = lock(&self.routes);
            drop(ports);
        }
    }

    fn note_blockage(&self, accepted: io::Result<Option<TcpStream>>) -> Option<TcpStream> {
        let mut blockage = lock(&self.blockage);
        let since = blockage.take().map_or_else(Instant::now, |(since, _)| since);
        accepted.map_err(|error| *blockage = Some((since, error))).ok()?
    }

    /// Why callers have long been kept waiting, as they would be for ever.
    pub fn blockage(&self) -> Option<String> {
        let blockage = lock(&self.blockage);
        let (_, error) = blockage.as_ref().filter(|(since, _)| since.elapsed() > SILENCE / 4)?;
        Some(format!("cannot accept a connection: {error} (see `ulimit -n`)"))
    }

    fn pass_on(&'static self, Unproven { mut connection, greeting, .. }: Unproven, hello: Hello) {
        let (name, mut routes) = (hello.to, lock(&self.routes));
        let addressee = match routes.inboxes.get(&name) {
            Some(backlog) => Some((backlog.secret, None)),
            None => {
                routes.on_demand.iter().find(|entry| entry.0 == name).map(|&(_, secret, opener)| (secret, Some(opener)))
            }
        };
        let proof = addressee.and_then(|(secret, _)| greeting.verify(secret, hello));
        let Some(((secret, opener), (request, session))) = addressee.zip(proof) else {
            return connection.send(&Reply::None);
        };
        let opened = opener.and_then(|opener| Some((opener, self.add_inbox(&mut routes, secret).ok()?)));
        if let Some(backlog) = routes.inboxes.get(&name) {
            lock(&backlog.callers).push(Caller { connection, request, session });
            backlog.bell.ring();
        }
        drop(routes);
        if let Some((opener, inbox)) = opened {
            opener(self, inbox);
        }
    }

    /// Every address at which this process listens for good.
    pub fn lasting_addresses(&self) -> Vec<SocketAddr> {
        let routes = lock(&self.routes);
        routes.lasting.iter().flat_map(|(_, ports)| ports).map(|port| port.address).collect()
    }
}

impl Inbox {
    pub fn secret(&self) -> &Secret {
        &self.backlog.secret
    }

    /// Those who have come since the last call.
    pub fn callers(&self) -> Vec<Caller> {
        self.backlog.bell.clear();
        std::mem::take(&mut lock(&self.backlog.callers))
    }

    pub fn alarm(&self) -> Alarm<'_> {
        self.backlog.bell.alarm()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        lock(&self.listener.routes).inboxes.remove(&name_of(&self.backlog.secret));
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let mut routes = lock(&self.listener.routes);
        if let Some(index) = routes.on_demand.iter().position(|entry| entry.0 == self.name) {
            routes.on_demand.remove(index);
        }
        self.ports.clear();
        // The listening thread holds the ports while it sleeps.
        self.listener.bell.ring();
    }
}
