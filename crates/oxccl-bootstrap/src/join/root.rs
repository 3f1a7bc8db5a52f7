//! The thread that takes the ranks' claims, from the first until the peer table has left. It keeps a connection to the
//! first rank, and to each other only until that is in the tree.

use std::io;
use std::time::Instant;

use oxccl_os::{sleep_on, spawn};

use super::marker::Marker;
use super::registry::{Registration, Registry};
use super::tree::{Branch, News, part};
use crate::id::{Root, RootKind};
use crate::net::{Callee, DOZE, Inbox, Listener, Proven, SILENCE, dial, interfaces, socket};
use crate::pending::{Pending, PendingFile};
use crate::process::Process;
use crate::set_up::SetUp;
use crate::{InterfaceFilter, MAX_RANKS, Member, UniqueId};

impl UniqueId {
    /// This id for ranks on any hosts, which meet at this process on the interfaces that `filter` allows, as in
    /// [`JoinOptions::interfaces`](crate::JoinOptions::interfaces). Without a network it still works on this machine.
    pub fn served_here(&self, filter: impl Into<InterfaceFilter>) -> io::Result<Self> {
        let listener = Process::current()?.listener()?;
        let addresses = listener.serve_on_demand(self.secret, open, &filter.into());
        Ok(Self { root: Root::new(RootKind::Maker, interfaces::machine(), &addresses), ..*self })
    }

    /// Has the id's maker stop listening for it, once its ranks are known to be on one host.
    pub(super) fn retire(&self, set_up: &SetUp<'_>) {
        let is_served_here = set_up.process.running_listener().is_some_and(|listener| listener.retire(&self.secret));
        if !is_served_here && set_up.claim.rank == 0 && self.root.kind == RootKind::Maker {
            let (addresses, started) = (&Vec::from_iter(self.root.addresses()), Instant::now());
            let go_on = || if started.elapsed() < DOZE { Ok(()) } else { Err(set_up.stuck(vec![], "the maker")) };
            // A maker that has ended needs no telling, and one that is stopped must not hold the job up.
            let _ = dial::<()>(
                &Proven::default(),
                &Callee { addresses, secret: self.secret, is_awaited: false },
                &(),
                &go_on,
            );
        }
    }
}

/// Without a thread the inbox closes, and its callers try again.
pub(crate) fn open(listener: &'static Listener, inbox: Inbox) {
    let _ = spawn("oxccl-root", move || serve(listener, inbox));
}

fn serve(listener: &Listener, inbox: Inbox) {
    socket::allow_many();
    let (started, mut registry) = (Instant::now(), Registry::default());
    let (mut marker, pending_file) = (None, PendingFile::new(Pending::of(inbox.secret())));
    let addresses = listener.addresses_of(inbox.secret());
    // The flag marks the tree's trunk.
    let mut branches: Vec<(Branch, bool)> = Vec::new();
    let peer_table = loop {
        let now = started.elapsed();
        if let Some(error) = registry.failure().is_none().then(|| listener.shortage()).flatten() {
            let message = format!("the process at which the ranks meet (pid {}) {error}", std::process::id());
            registry.fail(io::Error::other(message).into(), now);
        }
        // Tried again after a failure, since the ranks on this machine hear of that only through it.
        if marker.is_none() {
            marker = Marker::of(inbox.secret()).bind().unwrap_or_else(|error| {
                registry.fail(error.into(), now);
                None
            });
        }
        if let Some(Err(error)) = marker.as_ref().map(|marker| marker.show(&addresses)) {
            registry.fail(error.into(), now);
        }
        for caller in inbox.callers() {
            let Some(registration) = caller.request::<Registration>() else { continue };
            let peer = Some((registration.claim.rank, registration.claim.member.clone()));
            let verdict = registry.register(registration, now);
            let connection = caller.answer(&verdict);
            branches.extend(verdict.map(|parent| (Branch { connection, peer }, parent.is_none())));
        }
        branches.retain_mut(|(branch, is_trunk)| match branch.hear() {
            Some(News::Attached) => {
                registry.attached();
                *is_trunk
            }
            Some(News::Overdue(timeout)) => {
                registry.overdue(timeout, now);
                true
            }
            Some(News::Failed(failure)) => {
                registry.fail(failure, now);
                false
            }
            Some(News::PeerTable(_)) | None => true,
        });
        if let Some(failure) = registry.failure() {
            part(branches.drain(..).map(|(branch, _)| branch).collect(), &News::Failed(failure.clone()), || false);
        }
        let peer_table = registry.peer_table();
        if peer_table.is_some() || registry.is_spent(now) || registry.is_empty() {
            break peer_table;
        }
        let missing = || registry.missing().take(MAX_RANKS).map(|rank| (rank, Member::default())).collect();
        pending_file.update(|pending| (pending.size, pending.missing) = (registry.size(), missing()));
        let alarms = branches.iter().map(|(branch, _)| branch.connection.alarm());
        sleep_on(alarms.chain(marker.iter().map(|marker| marker.alarm())).chain([inbox.alarm()]), Some(DOZE));
    };
    // Closed before any rank can return, so that the id is free to be used again. The next root needs the marker.
    drop((marker, inbox, pending_file));
    if let Some(peer_table) = peer_table {
        let sent = Instant::now();
        let trunk = branches.into_iter().map(|(branch, _)| branch).collect();
        part(trunk, &News::PeerTable(peer_table), || sent.elapsed() < SILENCE);
    }
}
