//! Pairs of wires, and messages whose every byte is checked.

use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;
use std::thread;

use oxccl_bootstrap::wire::{Signals, Span, Tag, Transport, Wire, WireError};
use rustix::event::{PollFd, Timespec, poll};

/// Only turns a hang, or an alarm that never rings, into a failed test.
const HANG: Timespec = Timespec { tv_sec: 90, tv_nsec: 0 };
const UNTOUCHED: u8 = 0xa5;
pub const TAG: Tag = [7, u64::MAX];

pub type Wires = [Box<dyn Wire>; 2];

pub fn streams() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

pub fn try_open(ends: [&dyn Transport; 2], [near, far]: [TcpStream; 2], rail: usize) -> std::io::Result<Wires> {
    thread::scope(|scope| {
        let other = scope.spawn(|| ends[1].open(far, rail));
        Ok([ends[0].open(near, rail)?, other.join().unwrap()?])
    })
}

pub fn open(transport: &dyn Transport) -> Wires {
    try_open([transport; 2], streams(), 0).unwrap()
}

/// Polls until `is_done`, and sleeps on the alarms whenever the contract allows. It is false after `patience` asleep.
pub fn run_for(
    wires: &mut [Box<dyn Wire>],
    patience: Timespec,
    is_done: impl Fn(&[Signals]) -> bool,
) -> Result<bool, WireError> {
    let poll_all =
        |wires: &mut [Box<dyn Wire>]| wires.iter_mut().map(|wire| wire.poll()).collect::<Result<Vec<_>, _>>();
    let mut before = poll_all(wires)?;
    while !is_done(&before) {
        let alarms =
            wires.iter_mut().map(|wire| wire.alarm()).map(|(fd, events)| (fd.try_clone_to_owned().unwrap(), events));
        let alarms: Vec<_> = alarms.collect();
        let after = poll_all(wires)?;
        for (old, new) in before.iter().zip(&after) {
            assert!(new.sent >= old.sent && new.received >= old.received);
        }
        let mut alarms: Vec<_> = alarms.iter().map(|(fd, events)| PollFd::new(fd, *events)).collect();
        if after == before && poll(&mut alarms, Some(&patience)) == Ok(0) {
            return Ok(false);
        }
        before = after;
    }
    Ok(true)
}

pub fn run(wires: &mut [Box<dyn Wire>], is_done: impl Fn(&[Signals]) -> bool) -> Result<(), WireError> {
    run_for(wires, HANG, is_done).map(|is_done| assert!(is_done, "no alarm rang"))
}

/// Runs until the first wire has sent that many messages, and the second has received them.
pub fn deliver(wires: &mut Wires, count: usize) {
    run(wires, |signals| (signals[0].sent, signals[1].received) == (count as u64, count as u64)).unwrap();
}

pub fn error_of(wires: &mut [Box<dyn Wire>]) -> WireError {
    run(wires, |_| false).unwrap_err()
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

/// Lengths from 0 to `longest` that add up to `bytes`.
pub fn cuts(random: &mut fastrand::Rng, mut bytes: usize, longest: usize) -> Vec<usize> {
    let next = || (bytes > 0).then(|| random.usize(..=longest).min(bytes)).inspect(|cut| bytes -= cut);
    std::iter::from_fn(next).collect()
}

/// Memory for one message: spans with untouched bytes between them, so that no two can be joined.
pub struct Scattered {
    memory: Vec<u8>,
    cuts: Vec<usize>,
}

impl Scattered {
    const GAP: usize = 3;

    pub fn empty(cuts: &[usize]) -> Self {
        let bytes = cuts.iter().map(|cut| cut + Self::GAP).sum::<usize>() + Self::GAP;
        Self { memory: vec![UNTOUCHED; bytes], cuts: cuts.to_vec() }
    }

    pub fn filled(seed: u64, cuts: &[usize]) -> Self {
        let (mut made, content, mut taken) = (Self::empty(cuts), content(seed, cuts.iter().sum()), 0);
        for range in made.ranges() {
            made.memory[range.clone()].copy_from_slice(&content[taken..][..range.len()]);
            taken += range.len();
        }
        made
    }

    pub fn ranges(&self) -> Vec<std::ops::Range<usize>> {
        let next = |end: &mut usize, cut: &usize| {
            *end += Self::GAP + cut;
            Some(*end - cut..*end)
        };
        self.cuts.iter().scan(0, next).collect()
    }

    pub fn memory(&mut self) -> &mut [u8] {
        &mut self.memory
    }

    /// Its spans, were its memory at `start`.
    pub fn spans_at(&self, start: usize) -> Vec<Span> {
        self.ranges().into_iter().map(|range| Span { address: start + range.start, bytes: range.len() }).collect()
    }

    /// Tests keep each of these until its message is complete or its wire is dropped.
    pub fn put(&self, wire: &mut Box<dyn Wire>, tag: Tag) {
        // SAFETY: as above.
        unsafe { wire.put(tag, &self.spans_at(self.memory.as_ptr() as usize)) }
    }

    pub fn expect(&mut self, wire: &mut Box<dyn Wire>, tag: Tag) {
        let start = self.memory.as_mut_ptr() as usize;
        // SAFETY: as for `put`.
        unsafe { wire.expect(tag, &self.spans_at(start)) }
    }

    pub fn holds(&self, seed: u64) -> bool {
        self.memory == Self::filled(seed, &self.cuts).memory
    }

    pub fn is_untouched(&self) -> bool {
        self.memory == Self::empty(&self.cuts).memory
    }

    pub fn has_its_gaps(&self) -> bool {
        let ends = self.ranges().into_iter().map(|range| range.end);
        ends.chain([0]).all(|end| self.memory[end..][..Self::GAP] == [UNTOUCHED; Self::GAP])
    }
}

/// A message at both of its ends.
pub struct Message {
    seed: u64,
    pub source: Scattered,
    pub target: Scattered,
}

impl Message {
    pub fn new(seed: usize, source: &[usize], target: &[usize]) -> Self {
        Self { seed: seed as u64, source: Scattered::filled(seed as u64, source), target: Scattered::empty(target) }
    }

    /// One of each size, in one span at each end.
    pub fn whole(sizes: impl IntoIterator<Item = usize>) -> Vec<Self> {
        sizes.into_iter().enumerate().map(|(seed, bytes)| Self::new(seed, &[bytes], &[bytes])).collect()
    }

    pub fn put(&self, wire: &mut Box<dyn Wire>) {
        self.source.put(wire, [self.seed, !self.seed]);
    }

    pub fn expect(&mut self, wire: &mut Box<dyn Wire>) {
        self.target.expect(wire, [self.seed, !self.seed]);
    }

    pub fn has_arrived(&self) -> bool {
        self.target.holds(self.seed)
    }
}

pub fn queue(messages: &mut [Message], from: &mut Box<dyn Wire>, to: &mut Box<dyn Wire>) {
    for message in messages {
        message.put(from);
        message.expect(to);
    }
}

pub fn assert_arrived(messages: &[Message]) {
    assert_eq!(messages.iter().position(|message| !message.has_arrived()), None);
}

/// Sends `messages` over new wires, and checks them.
pub fn carry(mut wires: Wires, messages: &mut [Message]) {
    let [from, to] = &mut wires;
    queue(messages, from, to);
    deliver(&mut wires, messages.len());
    assert_arrived(messages);
}
