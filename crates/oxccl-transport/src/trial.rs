//! Shows that a transport carries data, which no query of a NIC can. A failure here is an answer, and fails no job.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{ControlPlane, Failure, FailureKind};
use oxccl_os::{SharedMemory, sleep_on};

use crate::{Connection, Error, Header, Memory, NicRoute, RAILS, Room, Span, Stream, Target, Transport, place};

/// Enough for full packets, which a switch with a smaller MTU drops.
const MESSAGE_BYTES: usize = 64 << 10;
/// The memory that a trial needs: a message to send, and room for one on each rail.
pub const BYTES: usize = (1 + RAILS) * MESSAGE_BYTES;
/// About as long as a NIC takes to give up.
const PATIENCE: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(100);
/// The kind of the message that follows a put, since the put alone may go unseen.
const LAST: u64 = 2;

/// A registered region of at least [`BYTES`], whose key is the same on all ranks and is tried only once.
pub struct Subject<'a> {
    /// Its key.
    pub key: u64,
    /// Its first byte.
    pub address: usize,
    /// Whether it is on the GPU.
    pub on_gpu: bool,
    /// Writes to its start.
    pub write: &'a dyn Fn(&[u8]) -> io::Result<()>,
    /// Reads from its start.
    pub read: &'a dyn Fn(&mut [u8]) -> io::Result<()>,
}

/// One connection's share of a trial.
struct Swap {
    /// The place and the address at which messages on its rail arrive.
    inbox: (u64, usize),
    has_come: bool,
    is_sent: bool,
    /// Whether the peer has gone on, after all was done.
    is_closed: bool,
}

fn pattern() -> Vec<u8> {
    (0..MESSAGE_BYTES).map(|index| (1 + index % 251) as u8).collect()
}

fn damage() -> io::Error {
    io::Error::other("a test message was lost or damaged")
}

// SAFETY: the only room is the inbox, which is a part of the subject.
unsafe impl Target for Swap {
    fn room(&mut self, header: &Header, done: u64) -> Result<Option<Room>, Failure> {
        if header.bytes > 0 && (header.place, header.bytes) != (self.inbox.0, MESSAGE_BYTES as u64) {
            return Err(Failure::new(FailureKind::Remote, Vec::new(), damage().to_string()));
        }
        let span = Span { address: self.inbox.1 + done as usize, bytes: MESSAGE_BYTES - done as usize };
        Ok(Some(Room { span, is_lasting: false }))
    }

    fn landed(&mut self, header: &Header, _: u64) -> Result<(), Failure> {
        self.has_come |= header.kind == LAST;
        Ok(())
    }
}

struct Trial<'a> {
    transport: &'a dyn Transport,
    subject: &'a Subject<'a>,
    swaps: Vec<(Box<dyn Connection>, Swap)>,
}

impl Trial<'_> {
    fn prepare(&self) -> io::Result<()> {
        (self.subject.write)(&[pattern(), vec![0; BYTES - MESSAGE_BYTES]].concat())
    }

    fn open(&mut self, stream: Stream, route: NicRoute) -> io::Result<()> {
        let (mut connection, offset) = (self.transport.open(stream, route)?, (1 + route.nic) * MESSAGE_BYTES);
        let inbox = (place(self.subject.key, offset), self.subject.address + offset);
        let put = Header { kind: Header::PUT, place: inbox.0, bytes: MESSAGE_BYTES as u64, ..Header::default() };
        // SAFETY: the subject outlives the connection.
        unsafe {
            connection.send(put, self.subject.address);
            connection.send(Header { kind: LAST, ..Header::default() }, 0);
        }
        self.swaps.push((connection, Swap { inbox, has_come: false, is_sent: false, is_closed: false }));
        Ok(())
    }

    /// Polls until all swaps are done, and then until their connections can be dropped.
    fn run(&mut self, may_go_on: impl Fn() -> bool) -> io::Result<()> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE && may_go_on() {
            let (mut alarms, mut limit, mut has_moved, mut is_over) = (Vec::new(), TICK, false, true);
            for (connection, swap) in self.swaps.iter_mut().filter(|(_, swap)| !swap.is_closed) {
                connection.alarms(&mut |(descriptor, events)| alarms.push((descriptor.as_raw_fd(), events)));
                match connection.poll(swap, true) {
                    Ok(progress) => (swap.is_sent, has_moved) = (progress.sent == 2, has_moved || progress.has_moved),
                    Err(Error::Closed) if swap.is_sent && swap.has_come => swap.is_closed = true,
                    Err(Error::Closed) => return Err(io::ErrorKind::UnexpectedEof.into()),
                    Err(Error::Refused(_)) => return Err(damage()),
                    Err(Error::Broken(error)) => return Err(error),
                }
                if swap.is_sent && swap.has_come {
                    connection.finish();
                }
                is_over &= swap.is_sent && swap.has_come && (swap.is_closed || connection.is_delivered());
                limit = limit.min(connection.longest_sleep().unwrap_or(TICK));
            }
            if is_over {
                return Ok(());
            }
            if !has_moved {
                // SAFETY: the connections are open.
                let alarms = alarms.into_iter().map(|(raw, events)| (unsafe { BorrowedFd::borrow_raw(raw) }, events));
                sleep_on(alarms, Some(limit));
            }
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("no test message arrived within {PATIENCE:?}")))
    }

    fn check(&self, rails: usize) -> io::Result<()> {
        let rails = if self.swaps.is_empty() { 0 } else { rails };
        let mut found = vec![0; (1 + rails) * MESSAGE_BYTES];
        (self.subject.read)(&mut found)?;
        if found == pattern().repeat(1 + rails) { Ok(()) } else { Err(damage()) }
    }
}

/// Each rank calls two ranks on the next host: its counterpart, and that one's neighbour, whose NIC may be on a network
/// of its own. This gives those that `rank` calls, and those that call it.
fn partners(hosts: &[u32], rank: usize) -> Vec<usize> {
    let count = hosts.iter().max().map_or(1, |last| last + 1);
    let on = |host: u32| (0..hosts.len()).filter(|&rank| hosts[rank] == host % count).collect::<Vec<_>>();
    let pairs = |callers: Vec<usize>, called: Vec<usize>| {
        (0..2 * callers.len()).map(move |index| (callers[index / 2], called[index.div_ceil(2) % called.len()]))
    };
    let own = hosts[rank];
    let pairs = pairs(on(own), on(own + 1)).chain(pairs(on(own + count - 1), on(own)));
    let mut partners: Vec<_> =
        pairs.filter(|pair| pair.0 == rank || pair.1 == rank).map(|(a, b)| a + b - rank).collect();
    partners.sort_unstable();
    partners.dedup();
    partners
}

/// With all ranks: swaps checked messages with ranks on the neighbouring hosts, through every NIC. If that goes wrong,
/// all are given the same rank and cause.
pub fn between_hosts(
    plane: &ControlPlane,
    transport: &dyn Transport,
    subject: &Subject<'_>,
) -> Result<Option<(usize, String)>, Failure> {
    let mut trial = Trial { transport, subject, swaps: Vec::new() };
    let prepared = trial.prepare();
    let rails = plane.all_gather("prepare a trial", &transport.nics())?.into_iter().fold(1, usize::max).min(RAILS);
    let (first, mut partners) = ((subject.key as u32 + 1) << 8, partners(plane.hosts(), plane.rank()));
    partners.retain(|&peer| !subject.on_gpu || transport.reaches_gpu(NicRoute { peer, nic: 0 }));
    let purposes = first..first + rails as u32;
    partners.iter().for_each(|&peer| purposes.clone().for_each(|purpose| plane.dial(peer, purpose)));
    // All streams are taken before any is used, so that closing them after an error ends every partner's wait.
    let (mut streams, news) = (Vec::new(), plane.news()?);
    while streams.len() < partners.len() * rails && !partners.iter().any(|&peer| plane.has_left(peer)) {
        plane.failure().map_or(Ok(()), Err)?;
        news.clear();
        streams.extend(plane.take_streams(purposes.clone()));
        if streams.len() < partners.len() * rails {
            sleep_on([news.alarm()], Some(TICK));
        }
    }
    let opened = prepared.and_then(|()| {
        let route = |peer, purpose: u32| NicRoute { peer, nic: (purpose - first) as usize };
        streams.into_iter().try_for_each(|(peer, purpose, stream)| trial.open(stream, route(peer, purpose)))
    });
    let outcome = opened.and_then(|()| trial.run(|| plane.failure().is_none()));
    if outcome.is_err() {
        trial.swaps.clear();
    }
    let first_error = |step, outcome: io::Result<()>| {
        // A hang-up only echoes an error at the other end.
        let own = outcome.err().map(|error| (error.kind() == io::ErrorKind::UnexpectedEof, error.to_string()));
        let errors = plane.all_gather(step, &own)?.into_iter().enumerate().filter_map(|(rank, it)| Some((rank, it?)));
        Ok::<_, Failure>(errors.min_by_key(|(_, (is_echo, _))| *is_echo).map(|(rank, (_, error))| (rank, error)))
    };
    match first_error("compare trials", outcome)? {
        None => first_error("compare test messages", trial.check(rails)),
        error => Ok(error),
    }
}

/// Runs a trial on some fresh host memory, with a small `key` that no other trial of the job has.
pub fn in_host_memory<T>(transport: &dyn Transport, key: u64, trial: impl FnOnce(&Subject<'_>) -> T) -> io::Result<T> {
    let memory = SharedMemory::create(BYTES)?;
    let start = memory.as_ptr();
    let _registration = transport.register(key, Memory::Host(Span { address: start as usize, bytes: BYTES }))?;
    let copy = |to: *mut u8, from: *const u8, bytes| {
        // SAFETY: a trial reads and writes no more than its memory has.
        unsafe { to.copy_from(from, bytes) };
        Ok(())
    };
    let write = &|bytes: &[u8]| copy(start, bytes.as_ptr(), bytes.len());
    let read = &|bytes: &mut [u8]| copy(bytes.as_mut_ptr(), start, bytes.len());
    Ok(trial(&Subject { key, address: start as usize, on_gpu: false, write, read }))
}

/// Sends a checked message through each NIC to itself.
pub fn alone(transport: &dyn Transport) -> io::Result<()> {
    in_host_memory(transport, 0, |subject| {
        let (mut trial, rails) = (Trial { transport, subject, swaps: Vec::new() }, transport.nics().min(RAILS));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        trial.prepare()?;
        for nic in 0..rails {
            trial.open(TcpStream::connect(listener.local_addr()?)?.into(), NicRoute { peer: 0, nic })?;
            trial.open(listener.accept()?.0.into(), NicRoute { peer: 0, nic })?;
        }
        trial.run(|| true).and_then(|()| trial.check(rails))
    })?
}
