//! A connection that outlives its path.
//!
//! It uses one path at a time. An end whose path fails or is stuck tries the others in turn, and the lower rank also
//! keeps trying those that are better than the one in use. Both ends say hello on each new path, and the lower rank
//! decides whether to move there. Each end then gives up its old path, tells the other how many messages it has, and
//! sends again what the other lacks. A put may be written twice, but only while its signal has not been given.

mod backlog;
mod subflow;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_bootstrap::ControlPlane;
use oxccl_os::Alarm;
use oxccl_transport::{Error, Header, NicRoute, Progress, Stream, Transport};

use self::backlog::Backlog;
use self::subflow::{Arrivals, CONFIRM, HELLO, RESUME, Subflow, miscount};
use crate::receiver::Receiver;
use crate::routes::{Path, Routes};

/// How often [`Failover::look`] is to be called.
pub const LOOK: Duration = Duration::from_millis(100);
/// The head start of each path over the next, when the one in use has failed.
const STAGGER: Duration = Duration::from_millis(400);
/// The pauses between attempts to return to a better path double up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// How long a new path may take to carry its first messages.
const TRIAL: Duration = Duration::from_secs(5);
/// A peer that has closed a path is usually leaving or moving, and gets this long to say so.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(1);
/// How long it goes on without any path. By then the control plane has named a host that cannot be reached at all.
const PATIENCE: Duration = Duration::from_secs(30);

/// What it makes its paths with.
pub struct Context {
    pub plane: Arc<ControlPlane>,
    pub transport: Arc<dyn Transport>,
    pub routes: Arc<Routes>,
}

struct Trouble {
    since: Instant,
    port: String,
    /// Nothing if the peer has closed the path.
    cause: Option<io::Error>,
}

pub struct Failover {
    /// The path in use, one that is to follow once that has been given up, and those that are being tried.
    active: Option<Subflow>,
    next: Option<Subflow>,
    candidates: Vec<Subflow>,
    /// How many moves the lower rank has decided on.
    generation: u64,
    /// For the higher rank during a move: how many messages the lower has.
    peer_count: Option<u64>,
    /// Whether both ends have said where they resume, so that the path in use carries data.
    is_open: bool,
    /// Whether what does not count as sent must be given to it again.
    pub has_rewound: bool,
    is_finishing: bool,
    was_stuck: bool,
    has_asked: bool,
    backlog: Backlog,
    arrivals: Arrivals,
    trouble: Option<Trouble>,
    /// The trouble that a move is about to end.
    left_behind: Option<Trouble>,
    /// Best first.
    paths: Vec<Path>,
    attempts: u32,
    attempt_at: Instant,
    context: Context,
    peer: usize,
    rail: usize,
}

impl Failover {
    pub fn new(context: Context, peer: usize, rail: usize) -> Self {
        Self {
            active: None,
            next: None,
            candidates: Vec::new(),
            generation: 0,
            peer_count: None,
            is_open: false,
            has_rewound: false,
            is_finishing: false,
            was_stuck: false,
            has_asked: false,
            backlog: Backlog::default(),
            arrivals: Arrivals::default(),
            trouble: None,
            left_behind: None,
            paths: context.routes.paths([context.plane.rank(), peer], rail),
            attempts: 0,
            attempt_at: Instant::now(),
            context,
            peer,
            rail,
        }
    }

    fn decides(&self) -> bool {
        self.context.plane.rank() < self.peer
    }

    /// Lower is better.
    fn order_of(&self, subflow: &Subflow) -> usize {
        self.paths.iter().position(|&path| path == subflow.path).unwrap_or(self.paths.len())
    }

    fn open(&self, stream: Stream, nic: Option<usize>) -> Result<Subflow, (String, io::Error)> {
        let Context { plane, transport, routes } = &self.context;
        let route = NicRoute { peer: self.peer, nic: nic.unwrap_or(0) };
        let (transport, path, port) = match nic {
            Some(nic) => (Some(transport), Path::Nic(nic), transport.describe(route)),
            None => (routes.sockets.as_ref(), routes.path_of(&stream), routes.describe(plane.rank(), &stream)),
        };
        match transport.ok_or_else(|| io::Error::other("TCP is forbidden")).and_then(|it| it.open(stream, route)) {
            Ok(connection) => Ok(Subflow::new(connection, path, port)),
            Err(error) => Err((port, error)),
        }
    }

    /// Takes the stream that the connection starts on, unless it has gone on without.
    pub fn add_first(&mut self, stream: Stream) {
        if self.generation == 0 {
            match self.open(stream, self.context.routes.nics.map(|nics| self.rail % nics)) {
                Ok(subflow) => (self.active, self.is_open) = (Some(subflow), true),
                Err((port, error)) => self.note_trouble(port, Some(error)),
            }
            self.try_a_path();
        }
    }

    /// Takes a stream that either end has dialled in order to try a path.
    pub fn add_spare(&mut self, stream: Stream, nic: Option<usize>) {
        if let Ok(mut subflow) = self.open(stream, nic) {
            subflow.tell(HELLO, self.trouble.is_some().into(), self.generation);
            self.candidates.push(subflow);
        }
    }

    /// Whether the path in use can send from registered GPU memory.
    pub fn reaches_gpu(&self) -> bool {
        let reaches = |nic| self.context.transport.reaches_gpu(NicRoute { peer: self.peer, nic });
        self.active.as_ref().is_some_and(|subflow| matches!(subflow.path, Path::Nic(nic) if reaches(nic)))
    }

    /// As [`Connection::send`](oxccl_transport::Connection::send).
    pub fn send(&mut self, header: Header, source: usize) {
        self.backlog.push(header, source);
    }

    fn note_trouble(&mut self, port: String, cause: Option<io::Error>) {
        if self.trouble.is_none() {
            let since = Instant::now();
            (self.attempts, self.attempt_at) = (0, if cause.is_some() { since } else { since + BENEFIT_OF_DOUBT });
            self.trouble = Some(Trouble { since, port, cause });
        }
    }

    /// Sees whether the path in use has stopped, and tries others if it is time. Says whether a poll is needed.
    pub fn look(&mut self) -> bool {
        if let Some(subflow) = self.active.as_mut().filter(|_| self.next.is_none()) {
            // One look may fall between a probe and its answer.
            let is_stuck = subflow.connection.is_stuck();
            match (std::mem::replace(&mut self.was_stuck, is_stuck) && is_stuck).then(|| subflow.port.clone()) {
                Some(port) => self.note_trouble(port, Some(io::Error::other("the peer's host does not answer"))),
                None => self.trouble = None,
            }
        }
        self.candidates.retain(|subflow| subflow.opened_at.elapsed() < TRIAL);
        self.try_a_path();
        self.lacks_a_path()
    }

    fn lacks_a_path(&self) -> bool {
        self.trouble.is_some() || self.active.is_none()
    }

    fn try_a_path(&mut self) {
        let (now, order) = (Instant::now(), self.active.as_ref().map(|subflow| self.order_of(subflow)));
        let attempts = self.attempts as usize;
        let (index, pause) = match (&self.trouble, order) {
            _ if now < self.attempt_at || self.next.is_some() || self.context.plane.has_left(self.peer) => return,
            (Some(_), _) => ((self.left_at(order) + attempts) % self.paths.len(), STAGGER),
            (None, Some(order @ 1..)) if self.decides() && self.is_open => {
                (attempts % order, (LOOK * 2u32.pow((attempts / order).min(8) as u32)).min(LONGEST_PAUSE))
            }
            _ => return,
        };
        let path = self.paths[index];
        let address = if let Path::Socket(address) = path { address } else { None };
        self.context.plane.dial_spare(self.peer, path.purpose(self.rail), address);
        (self.attempts, self.attempt_at) = (self.attempts.wrapping_add(1), now + pause);
    }

    /// Where the search starts after trouble: at the best path, unless that is the one that has it.
    fn left_at(&self, order: Option<usize>) -> usize {
        let describe = |nic| self.context.transport.describe(NicRoute { peer: self.peer, nic });
        let has_failed = |nic| self.trouble.as_ref().is_some_and(|trouble| trouble.port == describe(nic));
        usize::from(order == Some(0) || matches!(self.paths[0], Path::Nic(nic) if has_failed(nic)))
    }

    /// Polls the paths that are being tried, and takes one of them as the next if that is decided.
    fn poll_candidates(&mut self) -> bool {
        let (mut has_moved, mut index) = (false, 0);
        while index < self.candidates.len() {
            let polled = self.candidates[index].poll_idle();
            has_moved |= !matches!(polled, Ok(false));
            let (heard, subflow) = (self.candidates[index].heard.pop(), &self.candidates[index]);
            let is_wanted = match heard {
                _ if polled.is_err() => false,
                Some(Header { kind: HELLO, signal: has_trouble, value: generation, .. }) if self.decides() => {
                    let is_better = |active| self.is_open && self.order_of(subflow) < self.order_of(active);
                    let is_needed = self.trouble.is_some() || has_trouble == 1 && generation == self.generation;
                    self.next.is_none() && (is_needed || self.active.as_ref().is_some_and(is_better))
                }
                Some(Header { kind: RESUME, signal: generation, .. }) => {
                    !self.decides() && generation > self.generation
                }
                _ => {
                    index += 1;
                    continue;
                }
            };
            let mut subflow = self.candidates.remove(index);
            if let Some(Header { kind, signal, value, .. }) = heard.filter(|_| is_wanted) {
                subflow.heard.clear();
                self.generation = if kind == RESUME { signal } else { self.generation + 1 };
                self.peer_count = (kind == RESUME).then_some(value);
                self.move_to(subflow);
            }
        }
        has_moved
    }

    fn move_to(&mut self, subflow: Subflow) {
        (self.next, self.is_open) = (Some(subflow), false);
        self.left_behind = self.left_behind.take().or(self.trouble.take());
        self.trouble = None;
        if self.active.as_mut().is_some_and(|active| !active.connection.halt()) {
            self.drop_active();
        }
    }

    fn drop_active(&mut self) -> Option<String> {
        let subflow = self.active.take()?;
        self.arrivals.count += subflow.connection.unseen();
        self.is_open = false;
        Some(subflow.port)
    }

    /// Goes on over the path in use, after the `count` of messages that the peer has.
    fn resume(&mut self, count: u64) -> Result<(), Error> {
        if !self.backlog.resume(count) {
            return Err(miscount());
        }
        (self.is_open, self.has_rewound, self.has_asked) = (true, true, false);
        (self.attempts, self.attempt_at) = (0, Instant::now() + STAGGER);
        let (rank, peer, now) =
            (self.context.plane.rank(), self.peer, self.active.as_ref().map_or("", |subflow| &subflow.port));
        tracing::dispatcher::with_default(&self.context.routes.log, || match self.left_behind.take() {
            Some(Trouble { port, cause: Some(cause), .. }) if port != now => {
                let message = format!(
                    "rank {rank} cannot reach rank {peer} through {port}: {cause}. Its data goes through {now} until that \
                     path is back"
                );
                match self.context.routes.named.lock().insert(port) {
                    true => tracing::warn!("{message}"),
                    false => tracing::info!("{message}"),
                }
            }
            _ => tracing::info!("rank {rank} now reaches rank {peer} through {now}, on rail {}", self.rail),
        });
        Ok(())
    }

    /// Polls the path in use. Its end is no error.
    fn poll_active(&mut self, receiver: &mut Receiver<'_>, may_be_readable: bool) -> Result<(bool, bool), Error> {
        let Some(subflow) = &mut self.active else { return Ok((false, true)) };
        if self.is_open {
            subflow.post(&mut self.backlog);
            if self.is_finishing && !self.has_asked && !subflow.is_rdma() && !self.backlog.is_empty() {
                subflow.tell(CONFIRM, 1, self.arrivals.count);
                self.has_asked = true;
            }
        }
        let polled = subflow.poll((receiver, &mut self.arrivals), &mut self.backlog, may_be_readable);
        let is_rdma = subflow.is_rdma();
        for Header { kind, signal, value, .. } in std::mem::take(&mut subflow.heard) {
            match kind {
                _ if self.next.is_some() => {}
                RESUME if !self.is_open => self.resume(value)?,
                CONFIRM if !self.backlog.confirm(value) => return Err(miscount()),
                CONFIRM if signal == 1 => self.arrivals.ask(),
                CONFIRM => self.has_asked = false,
                _ => {}
            }
        }
        let cause = match polled {
            Ok(progress) => {
                if !is_rdma {
                    self.backlog.copy_small();
                }
                return Ok((progress.has_moved, progress.is_idle));
            }
            Err(Error::Closed) => None,
            Err(Error::Broken(error)) if error.kind() != io::ErrorKind::InvalidData => Some(error),
            Err(error) => return Err(error),
        };
        if let Some(port) = self.drop_active().filter(|_| self.next.is_none()) {
            self.context.plane.watch(self.peer);
            self.note_trouble(port, cause);
            self.try_a_path();
        }
        Ok((true, false))
    }

    /// As [`Connection::poll`](oxccl_transport::Connection::poll).
    pub fn poll(&mut self, receiver: &mut Receiver<'_>, may_be_readable: bool) -> Result<Progress, Error> {
        let (mut has_moved, mut is_idle) = self.poll_active(receiver, may_be_readable)?;
        if let Some(subflow) =
            self.active.as_mut().filter(|subflow| self.is_open && !subflow.is_rdma() && !self.has_rewound)
            && self.arrivals.take_due()
        {
            // This may be the last poll of a call, and the peer's call waits for it.
            subflow.tell(CONFIRM, 0, self.arrivals.count);
            (has_moved, is_idle) = (true, self.poll_active(receiver, false)?.1);
        }
        has_moved |= self.poll_candidates();
        if let Some(mut subflow) = self.next.take_if(|_| self.active.is_none()) {
            receiver.abandon_message().map_err(Error::Refused)?;
            subflow.tell(RESUME, self.generation, self.arrivals.count);
            (self.active, has_moved) = (Some(subflow), true);
            self.peer_count.take().map(|count| self.resume(count)).transpose()?;
        }
        if self.lacks_a_path() && !has_moved {
            self.give_up_if_hopeless()?;
        }
        let is_settled = self.is_open && self.candidates.is_empty() && !self.has_rewound;
        Ok(Progress { sent: self.backlog.sent, has_moved, is_idle: is_idle && is_settled })
    }

    fn give_up_if_hopeless(&mut self) -> Result<(), Error> {
        // A peer leaves only once this end has all of its messages. An RDMA connection may have yet to deliver them.
        if self.context.plane.has_left(self.peer)
            && !self.active.as_mut().is_some_and(|subflow| subflow.connection.halt())
        {
            return Err(Error::Closed);
        }
        match self.trouble.take_if(|trouble| self.active.is_none() && trouble.since.elapsed() > PATIENCE) {
            Some(Trouble { cause: Some(cause), .. }) => {
                Err(Error::Broken(io::Error::other(format!("{cause}; no other path has worked for {PATIENCE:?}"))))
            }
            Some(_) => Err(Error::Closed),
            None => Ok(()),
        }
    }

    pub fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>)) {
        self.active.iter_mut().chain(&mut self.candidates).for_each(|subflow| subflow.connection.alarms(add));
    }

    pub fn longest_sleep(&self) -> Option<Duration> {
        self.active.iter().chain(&self.candidates).filter_map(|subflow| subflow.connection.longest_sleep()).min()
    }

    pub fn finish(&mut self) {
        self.is_finishing = true;
    }

    pub fn is_delivered(&self) -> bool {
        self.backlog.is_empty()
    }
}
