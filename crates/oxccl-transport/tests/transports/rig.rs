//! Pairs of connections, with memory at each end whose every byte is checked.

use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_os::sleep_on;
use oxccl_transport::{
    Connection, Error, Header, Memory, NicRoute, Registration, Room, Span, Target, Transport, place, split,
};

/// Only turns a hang, or an alarm that never rings, into a failed test.
const HANG: Duration = Duration::from_secs(90);
pub const UNTOUCHED: u8 = 0xa5;
/// The keys of an end's regions. The transport is not told of the window.
pub const REGISTERED: u64 = 0;
pub const WINDOW: u64 = 1;
pub const SIGNALS: u64 = 2;
/// A kind of message that no NIC knows.
pub const REQUEST: u64 = 77;

/// Makes one rank's transport.
pub type Make<'a> = &'a dyn Fn() -> Arc<dyn Transport>;

/// An end's memory, and what it has been shown.
pub struct Regions {
    pub data: [Vec<u8>; 2],
    signals: Box<[AtomicU64; 2]>,
    pub requests: Vec<Header>,
    /// How many bytes of a message it takes at a time.
    pub appetite: usize,
    pub is_held: bool,
}

impl Regions {
    fn span(&mut self, key: u64) -> Option<Span> {
        match key {
            SIGNALS => Some(Span { address: self.signals.as_ptr() as usize, bytes: 16 }),
            _ => self.data.get_mut(key as usize).map(|data| span_of(data)),
        }
    }

    fn locate(&mut self, place: u64, bytes: u64) -> Result<usize, Failure> {
        let (key, offset) = split(place);
        let span = self.span(key).filter(|span| offset.saturating_add(bytes) <= span.bytes as u64);
        span.map(|span| span.address + offset as usize).ok_or(Failure::new(FailureKind::Remote, vec![], "out of range"))
    }
}

// SAFETY: every room is checked.
unsafe impl Target for Regions {
    fn room(&mut self, header: &Header, done: u64) -> Result<Option<Room>, Failure> {
        let address = if header.bytes > 0 { self.locate(header.place, header.bytes)? + done as usize } else { 0 };
        let span = Span { address, bytes: self.appetite.min((header.bytes - done) as usize) };
        Ok((!self.is_held).then_some(Room { span, is_lasting: split(header.place).0 == REGISTERED }))
    }

    fn landed(&mut self, header: &Header, done: u64) -> Result<(), Failure> {
        match header.kind {
            _ if done < header.bytes => {}
            Header::PUT => {}
            Header::PUT_SIGNAL if header.signal == place(SIGNALS, 8) => self.signals[1].store(header.value, Release),
            _ => self.requests.push(*header),
        }
        Ok(())
    }
}

pub struct End {
    // First, so that it lets go before any memory does.
    pub connection: Option<Box<dyn Connection>>,
    _registrations: [Registration; 2],
    pub transport: Arc<dyn Transport>,
    pub regions: Regions,
    pub queued: u64,
    pub sent: u64,
}

impl End {
    pub fn new(transport: Arc<dyn Transport>, stream: TcpStream, rail: usize, bytes: usize) -> Self {
        let data = [(); 2].map(|()| vec![UNTOUCHED; bytes]);
        let mut regions =
            Regions { data, signals: Box::default(), requests: Vec::new(), appetite: usize::MAX, is_held: false };
        let register = |key| transport.register(key, Memory::Host(regions.span(key).unwrap())).unwrap();
        let _registrations = [REGISTERED, SIGNALS].map(register);
        let connection = Some(transport.open(stream.into(), NicRoute { peer: 0, nic: rail }).unwrap());
        Self { connection, _registrations, transport, regions, queued: 0, sent: 0 }
    }

    /// The count of the last message whose signal has come.
    pub fn signal(&self) -> u64 {
        self.regions.signals[1].load(Acquire)
    }

    /// Tests keep each source until its message is sent or the connection is dropped.
    pub fn send(&mut self, kind: u64, to: u64, source: Span) {
        self.queued += 1;
        let header =
            Header { kind, place: to, bytes: source.bytes as u64, signal: place(SIGNALS, 8), value: self.queued };
        // SAFETY: as above.
        unsafe { self.connection.as_mut().unwrap().send(header, source.address) }
    }

    /// With the count of messages so far as its signal.
    pub fn put(&mut self, to: u64, source: &[u8]) {
        self.send(Header::PUT_SIGNAL, to, Span { address: source.as_ptr() as usize, bytes: source.len() });
    }

    pub fn poll(&mut self) -> Result<bool, Error> {
        let Some(connection) = &mut self.connection else { return Ok(false) };
        let progress = connection.poll(&mut self.regions, true)?;
        assert!((self.sent..=self.queued).contains(&progress.sent));
        self.sent = progress.sent;
        Ok(progress.has_moved)
    }
}

pub fn streams() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

/// Two ends with regions of `bytes`.
pub fn open(make: Make, bytes: usize) -> [End; 2] {
    streams().map(|stream| End::new(make(), stream, 0, bytes))
}

/// Polls until `is_done`, and sleeps on the alarms whenever the contract allows. It is false after `patience` asleep.
pub fn run_for(ends: &mut [End], patience: Duration, mut is_done: impl FnMut(&[End]) -> bool) -> Result<bool, Error> {
    let (started, mut moved_at) = (Instant::now(), Instant::now());
    while !is_done(ends) {
        let mut alarms = Vec::new();
        for connection in ends.iter_mut().filter_map(|end| end.connection.as_mut()) {
            connection
                .alarms(&mut |(descriptor, events)| alarms.push((descriptor.try_clone_to_owned().unwrap(), events)));
        }
        let has_moved = ends.iter_mut().try_fold(false, |any, end| end.poll().map(|has_moved| any | has_moved))?;
        let alarms = alarms.iter().map(|(descriptor, events)| (std::os::fd::AsFd::as_fd(descriptor), *events));
        let nap = ends.iter().filter_map(|end| end.connection.as_ref()?.longest_sleep()).min();
        if has_moved || is_done(ends) || sleep_on(alarms, nap.or(Some(patience))).contains(&true) {
            moved_at = Instant::now();
        } else if nap.is_none() || moved_at.elapsed() > patience {
            return Ok(false);
        }
        if started.elapsed() > HANG {
            return Ok(false);
        }
    }
    Ok(true)
}

pub fn run(ends: &mut [End], is_done: impl FnMut(&[End]) -> bool) -> Result<(), Error> {
    run_for(ends, HANG, is_done).map(|is_done| assert!(is_done, "no alarm rang"))
}

/// Runs until all is sent, and the last message of each end, which must have a signal, has arrived.
pub fn deliver(ends: &mut [End; 2]) {
    run(ends, |ends| (0..2).all(|end| [ends[end].sent, ends[1 - end].signal()] == [ends[end].queued; 2])).unwrap();
}

pub fn error_of(ends: &mut [End]) -> Error {
    run(ends, |_| false).unwrap_err()
}

/// Bytes without a period that divides any size in a transport.
pub fn content(seed: u64, bytes: usize) -> Vec<u8> {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; 100_003];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    let start = (seed * 977 % 100_003) as usize;
    NOISE.repeat((start + bytes).div_ceil(NOISE.len())).split_off(start)[..bytes].to_vec()
}

pub fn span_of(bytes: &mut [u8]) -> Span {
    Span { address: bytes.as_mut_ptr() as usize, bytes: bytes.len() }
}

/// Messages that lie side by side in a region, with untouched bytes between them.
pub struct Messages {
    pub ranges: Vec<std::ops::Range<usize>>,
    /// What the region is to hold. It is their source too.
    pub image: Vec<u8>,
}

impl Messages {
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let (mut ranges, mut image) = (Vec::new(), vec![UNTOUCHED; 3]);
        for (seed, bytes) in (0..).zip(sizes) {
            ranges.push(image.len()..image.len() + bytes);
            image.extend(content(seed, bytes).into_iter().chain([UNTOUCHED; 3]));
        }
        Self { ranges, image }
    }

    pub fn put(&self, from: &mut End, key: u64) {
        self.ranges.iter().for_each(|range| from.put(place(key, range.start), &self.image[range.clone()]));
    }

    pub fn assert_arrived(&self, at: &End, key: u64) {
        assert!(at.regions.data[key as usize][..self.image.len()] == self.image);
    }

    /// Sends them over new connections to each kind of region, and checks each as soon as its signal has come.
    pub fn carry(&self, mut open: impl FnMut(usize) -> [End; 2]) {
        for key in [REGISTERED, WINDOW] {
            let (mut ends, mut checked) = (open(self.image.len()), 0);
            self.put(&mut ends[0], key);
            let is_done = |ends: &[End]| {
                let signal = ends[1].signal() as usize;
                for range in &self.ranges[std::mem::replace(&mut checked, signal)..signal] {
                    assert!(
                        ends[1].regions.data[key as usize][range.clone()] == self.image[range.clone()],
                        "{range:?}"
                    );
                }
                [signal, ends[0].sent as usize] == [self.ranges.len(); 2]
            };
            run(&mut ends, is_done).unwrap();
            self.assert_arrived(&ends[1], key);
        }
    }
}
