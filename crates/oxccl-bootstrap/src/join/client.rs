//! One rank's way from its claim to the peer table.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use oxccl_os::sleep_on;

use super::registry::{BRANCHES, Parent, Registration, Verdict};
use super::tree::{Branch, News, part};
use crate::net::{Callee, DOZE, Inbox, Listener, Miss, dial};
use crate::peer_table::PeerTable;
use crate::secret::Secret;
use crate::set_up::{LINGER, SetUp, gave_up};
use crate::{Failure, FailureKind, Member};

pub(super) const STAGE: &str = "tree";
/// How long a rank that has timed out waits for the root to say who is missing.
const TIME_TO_BE_TOLD: Duration = Duration::from_secs(1);

pub(super) struct Client<'a> {
    pub set_up: &'a SetUp<'a>,
    pub listener: &'static Listener,
    pub secret: Secret,
    pub root: Vec<SocketAddr>,
    /// Whether the root is rank 0, which may be yet to start.
    pub is_root_awaited: bool,
}

impl Client<'_> {
    fn root(&self) -> Callee<'_> {
        Callee { addresses: &self.root, secret: self.secret, is_awaited: self.is_root_awaited }
    }

    /// Tells the root why this rank cannot take part, if the root can be found quickly.
    pub fn withdraw(&self, machine: u64, failure: Failure) -> Failure {
        let (started, failure) = (Instant::now(), failure.clipped());
        let registration = Registration { claim: self.set_up.claim.clone(), machine, endpoint: Err(failure.clone()) };
        let go_on = || if started.elapsed() < LINGER { Ok(()) } else { Err(failure.clone()) };
        let verdict = dial::<Verdict>(&self.listener.proven, &self.root(), &registration, &go_on);
        let first = verdict.ok().and_then(|(verdict, _)| verdict.err());
        first.filter(|_| failure.kind != FailureKind::Aborted).unwrap_or(failure)
    }

    /// Returns once all ranks have registered. Later ones attach themselves through `inbox`.
    pub fn register(&self, registration: &Registration, inbox: &Inbox) -> Result<PeerTable, Failure> {
        let pending_file = self.set_up.pending_file(&self.secret, if self.is_root_awaited { &[0] } else { &[] });
        let go_on = || {
            pending_file.keep_up();
            self.set_up.go_on()
        };
        let answer = dial::<Verdict>(&self.listener.proven, &self.root(), registration, &go_on);
        drop(pending_file);
        let (verdict, connection) = answer.map_err(|miss| match miss {
            Miss::Ended(failure, _) if failure.kind == FailureKind::Aborted => {
                self.withdraw(registration.machine, failure)
            }
            miss => self.no_root(miss),
        })?;
        let parent = verdict?;
        // The first leads towards the root.
        let mut branches = vec![Branch { connection, peer: None }];
        let outcome = self.attach(parent, &mut branches).and_then(|()| self.wait(&mut branches, inbox));
        match outcome {
            Ok(peer_table) => {
                branches.remove(0);
                part(branches, &News::PeerTable(peer_table.clone()), || self.set_up.go_on().is_ok());
                Ok(peer_table)
            }
            Err(mut failure) => {
                if self.is_root_awaited && failure.kind == FailureKind::Remote && failure.ranks.is_empty() {
                    // Only the root's connection has no rank to its name.
                    failure.ranks.push(0);
                }
                let failure = self.set_up.own(failure);
                part(branches, &News::Failed(failure.clone()), || false);
                Err(failure)
            }
        }
    }

    fn no_root(&self, miss: Miss) -> Failure {
        let (problem, report) = match miss {
            Miss::Ended(failure, report) if failure.kind == FailureKind::Timeout => {
                let (timeout, is_zero) = (self.set_up.options.timeout, self.is_root_awaited);
                let root = if is_zero { "rank 0" } else { "the process that made the unique id" };
                let message = format!("set-up timed out after {timeout:?}: {root} did not arrive or answer ({report})");
                return Failure::new(FailureKind::Timeout, Vec::from_iter(is_zero.then_some(0)), message);
            }
            Miss::Ended(failure, _) => return self.set_up.own(failure),
            Miss::Absent(report) if report.contains("encrypt") => ("differs from this one in its encryption", report),
            Miss::Absent(report) => ("has ended, but on several hosts it must stay until set-up is over", report),
            Miss::Unreachable(report) => ("cannot be reached; NCCL_SOCKET_IFNAME picks its interfaces", report),
        };
        Failure::new(FailureKind::Remote, vec![], format!("the process that made the unique id {problem} ({report})"))
    }

    fn attach(&self, parent: Option<Parent>, branches: &mut [Branch]) -> Result<(), Failure> {
        let root = &mut branches[0];
        let Some(Parent { rank, member, endpoint }) = parent else {
            root.connection.send(&News::Attached);
            return Ok(());
        };
        let (claim, to_root) = (&self.set_up.claim, std::cell::RefCell::new(root));
        let go_on = || match to_root.borrow_mut().hear() {
            Some(News::Failed(failure)) => Err(failure),
            _ => self.set_up.go_on(),
        };
        match dial(&self.listener.proven, &endpoint.callee(&self.secret, STAGE), &(claim.rank, &claim.member), &go_on) {
            Ok(((), connection)) => {
                let root = to_root.into_inner();
                root.connection.send(&News::Attached);
                *root = Branch { connection, peer: Some((rank, member)) };
                Ok(())
            }
            Err(Miss::Ended(failure, _)) if failure.kind == FailureKind::Timeout && failure.ranks.is_empty() => {
                Err(self.set_up.stuck(vec![rank], &member.describe(rank)))
            }
            Err(Miss::Ended(failure, _)) => Err(failure),
            Err(Miss::Absent(_)) => {
                // If it left because set-up had failed, the root knows why.
                sleep_on([to_root.borrow().connection.alarm()], Some(LINGER));
                go_on().and(Err(gave_up(rank, &member)))
            }
            Err(Miss::Unreachable(report)) => {
                let (who, own) = (member.describe(rank), claim.describe());
                let message =
                    format!("{who} cannot be reached from {own}; NCCL_SOCKET_IFNAME picks its interfaces ({report})");
                Err(Failure::new(FailureKind::Remote, vec![rank], message))
            }
        }
    }

    fn wait(&self, branches: &mut Vec<Branch>, inbox: &Inbox) -> Result<PeerTable, Failure> {
        let (mut overdue_since, pending_file) = (None, self.set_up.pending_file(&self.secret, &[]));
        loop {
            pending_file.keep_up();
            for caller in inbox.callers() {
                if let Some(peer) = caller.request::<(usize, Member)>().filter(|_| branches.len() <= BRANCHES) {
                    branches.push(Branch { connection: caller.answer(&()), peer: Some(peer) });
                }
            }
            for index in 0..branches.len() {
                match branches[index].hear() {
                    Some(News::PeerTable(peer_table)) if index == 0 => return Ok(peer_table),
                    Some(News::Failed(failure)) => return Err(failure),
                    Some(overdue @ News::Overdue(_)) => branches[0].connection.send(&overdue),
                    _ => {}
                }
            }
            self.set_up.cancelled().map_or(Ok(()), Err)?;
            match overdue_since {
                None if self.set_up.is_late() => {
                    branches[0].connection.send(&News::Overdue(self.set_up.options.timeout));
                    overdue_since = Some(Instant::now());
                }
                Some(since) if since.elapsed() > TIME_TO_BE_TOLD => {
                    return Err(self.set_up.stuck(vec![], "the root, or a rank on the way to it,"));
                }
                _ => {}
            }
            sleep_on(branches.iter().map(|branch| branch.connection.alarm()).chain([inbox.alarm()]), Some(DOZE));
        }
    }
}
