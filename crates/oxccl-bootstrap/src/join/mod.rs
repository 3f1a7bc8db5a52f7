//! Set-up of a job that may span hosts.
//!
//! Ranks on the root's machine start the bootstrap of one host at once, which needs no network. Any other registers at
//! the root, whose marker then calls them away to register too. The root gives each an earlier arrival to attach itself
//! to, and sends the peer table down that tree. With it, each rank connects to its neighbours and joins its own host's
//! local communicator.

mod admission;
mod client;
mod keys;
mod local;
mod marker;
mod parent;
mod poller;
pub(crate) mod registry;
pub(crate) mod root;
pub(crate) mod tree;

use std::net::SocketAddr;

use self::client::{Client, STAGE};
use self::keys::compare_keys;
use self::local::is_detour;
use self::marker::Marker;
pub use self::parent::Parent;
use self::parent::watch_root;
use self::poller::with_poller;
use self::registry::Registration;
use crate::id::RootKind;
use crate::local_socket::keep_trying;
use crate::net::{Inbox, Listener, Presence, Service, encryption, interfaces};
use crate::peer_table::{Endpoint, PeerTable};
use crate::secret::random;
use crate::set_up::{SetUp, never_arrived};
use crate::{
    ControlPlane, Failure, FailureKind, JoinOptions, LocalComm, MAX_RANKS, MAX_WORLD, UniqueId, control_plane,
};

/// Waits until all `size` ranks have joined with the same `id`, which is then free to be used again. Gives the local
/// communicator of those on this host, in the order of their ranks, and the control plane of all if there are other
/// hosts.
pub fn join(
    id: &UniqueId,
    rank: usize,
    size: usize,
    options: JoinOptions,
) -> Result<(LocalComm, Option<ControlPlane>), Failure> {
    join_from(None, id, rank, size, options)
}

/// As [`join`], for ranks that come from a `parent` job. It fails as soon as one of those is gone.
pub fn join_from(
    parent: Option<Parent<'_>>,
    id: &UniqueId,
    rank: usize,
    size: usize,
    options: JoinOptions,
) -> Result<(LocalComm, Option<ControlPlane>), Failure> {
    encryption::check()?;
    let set_up = SetUp::new(rank, size, MAX_WORLD, &options)?;
    let (local, control_plane) = match parent {
        _ if size == 1 => (set_up.comm(id)?, None),
        Some(parent) => with_poller(|poller| parent.watch(&set_up, poller), || bootstrap(&set_up, id))
            .map_err(|failure| parent.first_cause(rank, failure))?,
        None if id.key.is_some() => with_poller(|poller| compare_keys(id, &set_up, poller), || bootstrap(&set_up, id))?,
        None if id.root.kind == RootKind::RankZero => {
            with_poller(|poller| watch_root(id, &set_up, poller), || bootstrap(&set_up, id))?
        }
        None => bootstrap(&set_up, id)?,
    };
    if control_plane.is_none() {
        id.retire(&set_up);
    }
    Ok((local, control_plane))
}

fn bootstrap(set_up: &SetUp<'_>, id: &UniqueId) -> Result<(LocalComm, Option<ControlPlane>), Failure> {
    let (rank, size) = (set_up.claim.rank, set_up.claim.size);
    let mut bootstrap = Bootstrap { set_up, id, machine: interfaces::machine(), service: None };
    let marker = Marker::of(&id.secret);
    if rank == 0 && matches!(id.root.kind, RootKind::RankZero | RootKind::RankZeroAtPort) {
        bootstrap.become_root()?;
    }
    if size <= MAX_RANKS && (id.root.kind == RootKind::None || id.root.machine == bootstrap.machine) {
        match set_up.comm_unless(id, &|| marker.is_bound()) {
            Ok(local) => return Ok((local, None)),
            Err(failure) if is_detour(&failure) => {}
            Err(failure) if marker.is_bound() => {
                return Err(bootstrap.client(&marker)?.withdraw(bootstrap.machine, failure));
            }
            Err(failure) => return Err(failure),
        }
    }
    let client = bootstrap.client(&marker)?;
    let (endpoint, tree_inbox, for_control_plane) = (bootstrap.endpoint(client.listener))
        .map_err(|error| client.withdraw(bootstrap.machine, set_up.own(error.into())))?;
    let registration = Registration { claim: set_up.claim.clone(), machine: bootstrap.machine, endpoint: Ok(endpoint) };
    let peer_table = client.register(&registration, &tree_inbox).inspect_err(|_| bootstrap.linger(&marker))?;
    if !peer_table.is_for(size) || registration.endpoint.as_ref() != Ok(&peer_table.endpoints[rank]) {
        return Err(set_up.own(Failure::new(FailureKind::Remote, vec![], "the peer table from the root is malformed")));
    }
    bootstrap.service = None;
    bootstrap.connect(client.listener, peer_table, for_control_plane)
}

struct Bootstrap<'a> {
    set_up: &'a SetUp<'a>,
    id: &'a UniqueId,
    machine: u64,
    /// Held by a rank 0 that is the root.
    service: Option<Service>,
}

impl<'a> Bootstrap<'a> {
    fn become_root(&mut self) -> Result<(), Failure> {
        let (mut needed, mut spare) = (Vec::new(), Vec::new());
        if self.id.root.kind == RootKind::None {
            let own =
                interfaces::chosen(&self.set_up.options.filter()).map_err(|error| self.set_up.own(error.into()))?;
            needed.extend(own.into_iter().map(|address| SocketAddr::new(address, 0)));
        } else if self.id.root.kind == RootKind::RankZeroAtPort {
            let own = interfaces::chosen(&self.set_up.options.filter()).unwrap_or_default();
            for named in self.id.root.addresses() {
                let on_interfaces = own.iter().map(|&address| SocketAddr::new(address, named.port()));
                if interfaces::is_own(named.ip()) {
                    needed.push(named);
                    // A host's name often means another address to the host itself than to others.
                    spare.extend(on_interfaces);
                } else {
                    // It may be forwarded to this host.
                    needed.extend(on_interfaces);
                }
            }
        }
        let receive = |listener: &'static Listener| listener.receive(self.id.secret, root::open, &needed, &spare);
        let service = self.set_up.process.listener().and_then(receive);
        self.service = Some(service.map_err(|error| self.set_up.own(error.into()))?);
        Ok(())
    }

    /// A root that is a rank stays after a failure, to tell the cause to ranks that are on their way.
    fn linger(&self, marker: &Marker) {
        let started = std::time::Instant::now();
        let is_over = || self.service.is_none() || !marker.is_bound() || started.elapsed() > crate::set_up::LINGER;
        let _ = keep_trying(&|| Ok(()), || Ok(is_over().then_some(())));
    }

    fn client(&mut self, marker: &Marker) -> Result<Client<'a>, Failure> {
        let (set_up, kind) = (self.set_up, self.id.root.kind);
        let own = |error: std::io::Error| set_up.own(error.into());
        let listener = set_up.process.listener().map_err(own)?;
        let root = match kind {
            // Ranks on one machine, which count as several hosts.
            RootKind::None if set_up.claim.rank == 0 && !marker.is_bound() => {
                self.become_root()?;
                listener.addresses_of(&self.id.secret)
            }
            RootKind::None => {
                let late = || set_up.is_late().then(|| never_arrived(vec![0], set_up.options.timeout));
                let go_on = || set_up.cancelled().or_else(late).map_or(Ok(()), Err);
                keep_trying(&go_on, || marker.read(&go_on))?
            }
            _ => self.id.root.addresses().collect(),
        };
        let is_far = kind == RootKind::Maker && self.id.root.machine != self.machine;
        if root.iter().all(|address| is_far && address.ip().is_loopback()) {
            let message = "the process that made the unique id has no interface that other hosts can reach; see NCCL_SOCKET_IFNAME there";
            return Err(set_up.own(Failure::new(FailureKind::InvalidUsage, vec![], message)));
        }
        Ok(Client { set_up, listener, secret: self.id.secret, root, is_root_awaited: kind != RootKind::Maker })
    }

    /// All that peers will call is there before they can know of it.
    fn endpoint(&self, listener: &'static Listener) -> std::io::Result<(Endpoint, Inbox, (Inbox, Presence))> {
        let host = interfaces::digest((self.machine, &self.set_up.options.host_id));
        let mut endpoint = Endpoint { host, addresses: Vec::new(), token: u64::from_le_bytes(random()?) };
        let [tree, control, presence] =
            [STAGE, control_plane::STAGE, control_plane::PRESENCE].map(|stage| endpoint.secret(&self.id.secret, stage));
        let (presence, addresses) = listener.presence(presence, &self.set_up.options.filter())?;
        endpoint.addresses = addresses;
        Ok((endpoint, listener.inbox(tree)?, (listener.inbox(control)?, presence)))
    }

    fn connect(
        &self,
        listener: &'static Listener,
        peer_table: PeerTable,
        routes: (Inbox, Presence),
    ) -> Result<(LocalComm, Option<ControlPlane>), Failure> {
        let (set_up, rank) = (self.set_up, self.set_up.claim.rank);
        let beside = peer_table.beside(rank);
        let local_id = self.id.derive(&peer_table.endpoints[beside[0]].token.to_le_bytes());
        if beside.len() == set_up.claim.size {
            return Ok((set_up.comm(&local_id)?, None));
        }
        let control_plane = ControlPlane::start(listener, self.id.secret, rank, peer_table, routes)
            .map_err(|error| set_up.own(error.into()))?;
        let local = control_plane
            .await_neighbours(set_up)
            .and_then(|()| set_up.local_comm(&local_id, &beside, &|| control_plane.failure()));
        match local {
            Ok(local) => {
                control_plane.attach(local.control_block());
                Ok((local, Some(control_plane)))
            }
            Err(failure) => Err(control_plane.abandon(set_up.own(failure))),
        }
    }
}
