//! Calls another process at whichever of its addresses really connects.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use oxccl_os::{lock, sleep_on, while_trying};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake::{self, Greeting, Session};
use super::{Connection, SILENCE, interfaces, socket};
use crate::secret::Secret;
use crate::{Failure, PATIENCE};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);
/// A crowded listener drops connections, so one hang-up does not show that nobody is there.
const MAX_HANG_UPS: u32 = 5;

/// For each host, the address at which it last answered, which is tried first.
#[derive(Default)]
pub(crate) struct Proven(Mutex<HashMap<u64, IpAddr>>);

pub(crate) struct Callee<'a> {
    pub addresses: &'a [SocketAddr],
    pub secret: Secret,
    /// Whether it may be yet to start, so that only `go_on` ends the attempts.
    pub is_awaited: bool,
}

const STRANGER: &str = "the process there does not know this job's secret";

/// Why there was no answer, with what happened at each address.
#[derive(Debug)]
pub(crate) enum Miss {
    /// The host is there, but the callee is not.
    Absent(String),
    Unreachable(String),
    /// This process gave up, or could not call.
    Ended(Failure, String),
}

impl Miss {
    /// Whether a process has answered in the callee's place, as its own does once it has dropped its handle.
    pub fn has_met_process(&self) -> bool {
        matches!(self, Self::Absent(report) if report.contains(STRANGER))
    }
}

struct Attempt {
    address: SocketAddr,
    /// When it starts, or started.
    at: Instant,
    connection: Option<Connection>,
    session: Option<Session>,
    error: Option<io::Error>,
    hang_ups: u32,
    is_over: bool,
}

impl Attempt {
    fn advance<A: DeserializeOwned>(&mut self, secret: Secret, request: &impl Serialize) -> io::Result<Option<A>> {
        let Some(connection) = &mut self.connection else {
            if self.at <= Instant::now() {
                self.connection = Some(Connection::new(socket::connect(self.address)?));
            }
            return Ok(None);
        };
        if let Some(session) = &self.session {
            let stranger = || io::Error::new(ErrorKind::NotFound, STRANGER);
            let reply = connection.receive(handshake::MAX_BYTES)?;
            if reply.is_none() && socket::is_ignored(connection.stream.socket()) {
                return Err(ErrorKind::TimedOut.into());
            }
            return reply.map(|reply| session.answer_in(reply).ok_or_else(stranger)).transpose();
        }
        match connection.receive::<Greeting>(handshake::MAX_BYTES)? {
            Some(greeting) => {
                let (hello, session) = greeting.hello(secret, request)?;
                greeting.secure(connection, true)?;
                connection.send(&hello);
                self.session = Some(session);
            }
            // Once connected, it may wait for ever: the kernel accepts for a process that is stopped.
            None if self.at.elapsed() > SILENCE && connection.stream.socket().peer_addr().is_err() => {
                return Err(ErrorKind::TimedOut.into());
            }
            None => {}
        }
        Ok(None)
    }

    fn shows_absence(&self) -> bool {
        self.error.as_ref().is_some_and(|error| {
            let kinds = [ErrorKind::ConnectionRefused, ErrorKind::NotFound, ErrorKind::InvalidData];
            socket::is_hang_up(error) || kinds.contains(&error.kind())
        })
    }
}

/// Makes `request` of `callee` once, and gives its answer with the connection.
pub(crate) fn dial<A: DeserializeOwned>(
    known: &Proven,
    callee: &Callee<'_>,
    request: &impl Serialize,
    go_on: &dyn Fn() -> Result<(), Failure>,
) -> Result<(A, Connection), Miss> {
    let started = Instant::now();
    // Hosts share some addresses, such as Docker's, so an address is proven only for the host that has all of these.
    let host = interfaces::digest(Vec::from_iter(callee.addresses.iter().map(SocketAddr::ip)));
    let proven = lock(&known.0).get(&host).copied();
    let is_proven = |address: &SocketAddr| Some(address.ip()) == proven;
    let mut addresses = callee.addresses.to_vec();
    addresses.sort_by_key(|address| !is_proven(address));
    let attempt = |(index, address)| {
        let at = started + STAGGER * index;
        Attempt { address, at, connection: None, session: None, error: None, hang_ups: 0, is_over: false }
    };
    let mut attempts: Vec<_> = (0..).zip(addresses).map(attempt).collect();
    loop {
        for index in 0..attempts.len() {
            if !is_live(&attempts, index) {
                continue;
            }
            let attempt = &mut attempts[index];
            let error = match attempt.advance(callee.secret, request) {
                Ok(None) => continue,
                Ok(Some(answer)) => {
                    lock(&known.0).insert(host, attempt.address.ip());
                    return Ok((answer, attempt.connection.take().expect("the answer came over it")));
                }
                Err(error) => error,
            };
            if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                return Err(Miss::Ended(while_trying("open a socket")(error).into(), String::new()));
            }
            attempt.hang_ups += u32::from(socket::is_hang_up(&error));
            attempt.is_over = !callee.is_awaited && (!socket::is_hang_up(&error) || attempt.hang_ups == MAX_HANG_UPS);
            attempt.at = Instant::now() + (started.elapsed() / 8).clamp(Duration::from_millis(1), STAGGER);
            (attempt.connection, attempt.session, attempt.error) = (None, None, Some(error));
            if attempt.is_over && attempt.shows_absence() && is_proven(&attempt.address) {
                return Err(Miss::Absent(report(&attempts)));
            }
            if let Some(next) = attempts.iter_mut().find(|next| next.connection.is_none() && next.error.is_none()) {
                next.at = Instant::now();
            }
        }
        if attempts.iter().all(|attempt| attempt.is_over) {
            let is_absent = proven.is_none() && all_show_absence(&attempts);
            return Err(if is_absent { Miss::Absent } else { Miss::Unreachable }(report(&attempts)));
        }
        go_on().map_err(|failure| Miss::Ended(failure, report(&attempts)))?;
        let live = || (0..attempts.len()).filter(|&index| is_live(&attempts, index)).map(|index| &attempts[index]);
        let next_start = live().filter(|attempt| attempt.connection.is_none()).map(|attempt| attempt.at).min();
        let limit = next_start.map_or(PATIENCE, |at| at.saturating_duration_since(Instant::now()).min(PATIENCE));
        sleep_on(live().filter_map(|attempt| attempt.connection.as_ref()).map(Connection::alarm), Some(limit));
    }
}

/// Whether the callee's host has refused, on the evidence of addresses none of which is known to lead to it.
fn all_show_absence(attempts: &[Attempt]) -> bool {
    let far: Vec<_> = attempts.iter().filter(|attempt| !interfaces::is_own(attempt.address.ip())).collect();
    let witnesses = if far.is_empty() { attempts.iter().collect() } else { far };
    let has_timed_out = |attempt: &&Attempt| attempt.error.iter().any(|error| error.kind() == ErrorKind::TimedOut);
    witnesses.iter().any(|attempt| attempt.shows_absence()) && !witnesses.iter().any(has_timed_out)
}

/// While one attempt has made the request the others rest, so that the callee never gets it twice.
fn is_live(attempts: &[Attempt], index: usize) -> bool {
    !attempts[index].is_over && attempts.iter().position(|other| other.session.is_some()).is_none_or(|at| at == index)
}

fn report(attempts: &[Attempt]) -> String {
    let line = |attempt: &Attempt| match &attempt.error {
        Some(error) => format!("{}: {error}", attempt.address),
        None => format!("{}: no answer", attempt.address),
    };
    attempts.iter().map(line).collect::<Vec<_>>().join("; ")
}
