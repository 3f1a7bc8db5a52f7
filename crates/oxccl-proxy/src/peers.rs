//! A rank's connections: how they are made, and which of them a poll looks at.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{ControlPlane, Failure};
use oxccl_os::{Alarm, Doorbell};
use oxccl_transport::tcp::Tcp;
use oxccl_transport::{NicRoute, RAILS, Stream, Transport};
use rustix::event::{Timespec, epoll};

use crate::failover::{Context, Failover, LOOK};
use crate::link::Link;
use crate::memory::Memory;
use crate::message::Outgoing;
use crate::peer::{ONE_SIDED, PeerState};
use crate::routes::{Path, Routes, SPARE_STREAM};

/// The rail of the far end of a rank's connection to itself.
const OWN_FAR_END: usize = ONE_SIDED + 1;
/// The token of the control plane's doorbell. A stream's is its index.
const NEWS: u64 = u64::MAX;
/// A stream that has been the only readable one this often is read without asking, which saves a system call on each
/// message. The others are then asked about in one poll out of as many.
const STREAK: u32 = 4;
/// Streams are asked about as seldom once data has moved this often with none readable, as it does beside a NIC's.
const QUIET: u32 = 16;

pub struct Peers {
    pub all: Vec<PeerState>,
    /// By peer and rail.
    indices: BTreeMap<(usize, usize), usize>,
    /// Those that are polled whether or not they are readable.
    pub listed: Vec<usize>,
    /// Those that have closed, and whose peer is not yet known to have left.
    pub closed: Vec<usize>,
    /// The ranks to which no more connections will be made, and those of them that still have an open one.
    departed: BTreeSet<usize>,
    pub leaving: Vec<usize>,
    /// Whether there are new connections to sleep on.
    pub has_changed: bool,
    /// Whether anything has moved that is not on a rail.
    pub has_served_users: bool,
    epoll: OwnedFd,
    /// The last stream that was readable, and how many times in a row.
    streak: (usize, u32),
    unasked_polls: u32,
    quiet_moves: u32,
    control_plane: Option<(Arc<ControlPlane>, Arc<Doorbell>)>,
    transport: Arc<dyn Transport>,
    /// How many rails there are.
    pub rails: usize,
    routes: Arc<Routes>,
    /// Once a connection has several paths: when they were last looked at.
    looked_at: Option<Instant>,
    rank: usize,
}

impl Peers {
    pub fn new(
        rank: usize,
        plane: Option<Arc<ControlPlane>>,
        transport: Arc<dyn Transport>,
        routes: Arc<Routes>,
    ) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let control_plane = plane.map(|plane| plane.news().map(|news| (plane, news))).transpose()?;
        if let Some((_, news)) = &control_plane {
            epoll::add(&epoll, news, epoll::EventData::new_u64(NEWS), epoll::EventFlags::IN)?;
            // A peer may have called already.
            news.ring();
        }
        Ok(Self {
            all: Vec::new(),
            indices: BTreeMap::new(),
            listed: Vec::new(),
            closed: Vec::new(),
            departed: BTreeSet::new(),
            leaving: Vec::new(),
            has_changed: false,
            has_served_users: false,
            epoll,
            streak: (0, 0),
            unasked_polls: 0,
            quiet_moves: 0,
            control_plane,
            rails: transport.rails(),
            transport,
            routes,
            looked_at: None,
            rank,
        })
    }

    /// The index of a peer state, and whether it is new.
    fn entry(&mut self, peer: usize, rail: usize) -> (usize, bool) {
        let (count, rank) = (self.all.len(), self.rank);
        let index = *self.indices.entry((peer, rail)).or_insert(count);
        self.all.extend((index == count).then(|| PeerState::new(index, rank, peer, rail)));
        (index, index == count)
    }

    /// The index of a peer state, which is listed. The first call asks for its connection.
    pub fn find(&mut self, peer: usize, rail: usize) -> Result<usize, Failure> {
        let (index, is_new) = self.entry(peer, rail);
        self.list(index);
        if is_new && peer == self.rank {
            let (near, far) = UnixStream::pair()?;
            self.add_local(peer, rail, near)?;
            self.add_local(peer, OWN_FAR_END + rail, far)?;
        } else if let Some((plane, news)) = self.control_plane.as_ref().filter(|_| is_new) {
            plane.dial(peer, rail as u32);
            if self.departed.contains(&peer) {
                news.ring();
            }
        }
        Ok(index)
    }

    /// Takes a stream within this host.
    pub fn add_local(&mut self, peer: usize, rail: usize, socket: UnixStream) -> Result<(), Failure> {
        let (index, stream) = (self.entry(peer, rail).0, Stream::from(TcpStream::from(OwnedFd::from(socket))));
        self.open(index, stream, &Tcp::new(0), false)
    }

    fn watch(&mut self, index: usize, stream: &Stream) -> Result<(), Failure> {
        self.mark_readable(index);
        self.has_changed = true;
        let watched = epoll::add(&self.epoll, stream, epoll::EventData::new_u64(index as u64), epoll::EventFlags::IN);
        watched.map_err(|error| self.all[index].broken(&error.into()))
    }

    fn open(
        &mut self,
        index: usize,
        stream: Stream,
        transport: &dyn Transport,
        is_remote: bool,
    ) -> Result<(), Failure> {
        self.watch(index, &stream)?;
        let state = &mut self.all[index];
        let route = NicRoute { peer: state.peer, nic: state.rail % RAILS };
        let connection = transport.open(stream, route).map_err(|error| state.broken(&error))?;
        state.connection = Some(Link::Single(connection, is_remote && transport.reaches_gpu(route)));
        Ok(())
    }

    /// Takes a stream from the control plane.
    fn adopt(&mut self, plane: &Arc<ControlPlane>, peer: usize, purpose: u32, stream: Stream) -> Result<(), Failure> {
        let ((rail, nic), transport) = (Path::of_purpose(purpose), self.transport.clone());
        let (index, _) = self.entry(peer, rail.min(ONE_SIDED));
        if !self.routes.has_choice([self.rank, peer]) {
            return self.open(index, stream, &*transport, true);
        }
        self.watch(index, &stream)?;
        self.looked_at.get_or_insert_with(Instant::now);
        let state = &mut self.all[index];
        if state.connection.is_none() && state.closed_at.is_none() {
            let context = Context { plane: plane.clone(), transport, routes: self.routes.clone() };
            state.connection = Some(Link::Several(Failover::new(context, peer, rail).into()));
        }
        match state.connection.as_mut().and_then(Link::failover) {
            Some(failover) if purpose < SPARE_STREAM => failover.add_first(stream),
            Some(failover) => failover.add_spare(stream, nic),
            None => {}
        }
        Ok(())
    }

    fn look_at_paths(&mut self) {
        self.looked_at = Some(Instant::now());
        for index in 0..self.all.len() {
            if self.all[index].connection.as_mut().and_then(Link::failover).is_some_and(Failover::look) {
                self.mark_readable(index);
            }
        }
    }

    pub fn list(&mut self, index: usize) {
        if !std::mem::replace(&mut self.all[index].is_listed, true) {
            self.listed.push(index);
        }
    }

    pub fn has_connection_to(&self, peer: usize) -> bool {
        self.indices.range((peer, 0)..(peer + 1, 0)).any(|(_, &index)| self.all[index].connection.is_some())
    }

    pub fn is_sending(&self) -> bool {
        self.listed.iter().any(|&index| self.all[index].is_sending())
    }

    fn hear_news(&mut self, memory: &mut Memory, finished: &mut Vec<Outgoing>) -> Result<(), Failure> {
        let Some((plane, news)) = self.control_plane.clone() else { return Ok(()) };
        news.clear();
        // A rank's streams are all ready by the time that it counts as having left, so that is read first.
        self.leaving.extend((0..plane.size()).filter(|&rank| plane.has_left(rank) && self.departed.insert(rank)));
        for purposes in [0..ONE_SIDED as u32 + 1, SPARE_STREAM..u32::MAX] {
            for (peer, purpose, stream) in plane.take_streams(purposes) {
                self.adopt(&plane, peer, purpose, stream)?;
            }
        }
        for (index, state) in self.all.iter_mut().enumerate() {
            if state.connection.is_none() && state.closed_at.is_none() && self.departed.contains(&state.peer) {
                state.close(memory, finished);
                self.closed.push(index);
            }
        }
        Ok(())
    }

    fn poll_listed(&mut self, memory: &mut Memory, finished: &mut Vec<Outgoing>) -> Result<bool, Failure> {
        let mut has_moved = false;
        for &index in &self.listed {
            let state = &mut self.all[index];
            let was_open = state.connection.is_some();
            if state.poll(memory, finished)? {
                has_moved = true;
                self.has_served_users |= state.rail >= ONE_SIDED;
                if was_open && state.connection.is_none() {
                    self.closed.push(index);
                    // The peer may have left before its control connection was made.
                    self.control_plane.iter().for_each(|(plane, _)| plane.watch(state.peer));
                }
            }
        }
        self.listed.retain(|&index| {
            let state = &mut self.all[index];
            state.is_listed = !state.is_at_rest();
            state.is_listed
        });
        Ok(has_moved)
    }

    fn mark_readable(&mut self, index: usize) {
        self.all[index].is_readable = true;
        self.list(index);
    }

    /// Moves what can be moved, and says whether anything did. Connections at rest share one system call.
    pub fn poll(&mut self, memory: &mut Memory, finished: &mut Vec<Outgoing>) -> Result<bool, Failure> {
        let has_favourite = self.streak.1 >= STREAK;
        if has_favourite {
            self.mark_readable(self.streak.0);
        }
        let has_moved = self.poll_listed(memory, finished)?;
        self.unasked_polls = self.unasked_polls.saturating_add(1);
        // A caller that has just been given its message is kept waiting by the question, so that is put off for longer.
        self.quiet_moves = self.quiet_moves.saturating_add(has_moved.into());
        let is_spared =
            (has_favourite || self.quiet_moves >= QUIET) && self.unasked_polls < STREAK * if has_moved { 2 } else { 1 };
        if is_spared || self.all.is_empty() && self.control_plane.is_none() {
            return Ok(has_moved);
        }
        self.unasked_polls = 0;
        if self.looked_at.is_some_and(|time| time.elapsed() >= LOOK) {
            self.look_at_paths();
        }
        let mut room = [MaybeUninit::<epoll::Event>::uninit(); 64];
        // A signal is the only error, and the next poll asks again.
        let events = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())).map_or(&[][..], |found| found.0);
        let mut has_news = false;
        for token in events.iter().map(|event| event.data.u64()) {
            if token == NEWS {
                has_news = true;
                self.hear_news(memory, finished)?;
            } else {
                let index = token as usize;
                self.quiet_moves = 0;
                self.streak = (index, if self.streak.0 == index { self.streak.1.saturating_add(1) } else { 1 });
                self.mark_readable(index);
            }
        }
        Ok((!events.is_empty() && self.poll_listed(memory, finished)?) | has_moved | has_news)
    }

    /// Gives what to sleep on, with or without the rails, and for how long at most. The caller polls once more before it
    /// sleeps.
    pub fn alarms(&mut self, with_rails: bool, add: &mut dyn FnMut(Alarm<'_>)) -> Option<Duration> {
        self.unasked_polls = 2 * STREAK;
        self.control_plane.iter().for_each(|(_, news)| add(news.alarm()));
        let states = self.all.iter_mut().filter(|state| with_rails || state.rail >= ONE_SIDED);
        let watch = |connection: &mut Link| {
            connection.alarms(add);
            connection.longest_sleep()
        };
        states.filter_map(|state| state.connection.as_mut()).filter_map(watch).min()
    }
}
