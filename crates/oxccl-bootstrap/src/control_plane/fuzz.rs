//! Damaged messages, cut up at random, go through the decoder and into the logic that acts on them. Nothing may panic.
//!
//! `OXCCL_TEST_SEED` changes the seed.

use std::io::{self, Read};
use std::time::Duration;

use fastrand::Rng;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::history::Sequence;
use super::node::Message;
use super::shared::{Request, Use};
use super::simulation::{Job, registration};
use crate::join::registry::{Registration, Registry, Verdict};
use crate::join::tree::News;
use crate::net::connection::{Decoder, frame};
use crate::net::handshake::{Greeting, Hello, Reply};
use crate::peer_table::PeerTable;
use crate::secret::Secret;
use crate::{Failure, FailureKind, encode};

const LIMIT: usize = 4096;
const CASES: usize = 4000;

/// Gives a few bytes at a time, and often none.
struct Trickle<'a>(&'a [u8], Rng);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.1.usize(..64).min(buffer.len()) {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => self.0.read(&mut buffer[..count]),
        }
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8], random: &mut Rng) -> io::Result<T> {
    let (mut decoder, mut source) = (Decoder::default(), Trickle(bytes, random.fork()));
    std::iter::repeat_with(|| decoder.next(&mut source, LIMIT).transpose()).flatten().next().unwrap()
}

/// Shows `each` the damaged copies of `samples` that still decode.
fn fuzz<T: Serialize + DeserializeOwned>(samples: &[T], mut each: impl FnMut(T, &mut Rng)) {
    let random = &mut Rng::with_seed(std::env::var("OXCCL_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()));
    for sample in samples {
        assert_eq!(encode(&decode::<T>(&frame(sample), random).unwrap()), encode(sample));
    }
    let mut accepted = 0;
    for _ in 0..CASES {
        let mut bytes = frame(&samples[random.usize(..samples.len())]);
        for _ in 0..random.usize(1..4) {
            let at = random.usize(4..=bytes.len());
            let replacement = match random.u8(..4) {
                0 => encode(&(u64::MAX >> random.u32(..64))),
                1 => Vec::new(),
                2 => vec![random.u8(..8)],
                _ => vec![random.u8(..)],
            };
            bytes.splice(at..bytes.len().min(at + 1), replacement);
        }
        let length = if random.u8(..16) == 0 { u32::MAX >> random.u32(..32) } else { bytes.len() as u32 - 4 };
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        if let Ok(value) = decode(&bytes, random) {
            accepted += 1;
            each(value, random);
        }
    }
    assert!((CASES / 50..CASES).contains(&accepted), "{accepted} cases reached the logic");
}

#[test]
fn a_length_past_the_limit_is_refused_before_any_more_is_read() {
    let bytes = [(LIMIT as u32 + 1).to_le_bytes(), [0; 4]].concat();
    let mut source = &bytes[..];
    assert_eq!(Decoder::default().next::<u8>(&mut source, LIMIT).unwrap_err().kind(), io::ErrorKind::InvalidData);
    assert_eq!(source.len(), 4);
}

#[test]
fn no_damaged_handshake_is_believed() {
    let (secret, greeting) = (Secret::generate().unwrap(), Greeting::new().unwrap());
    let (hello, session) = greeting.hello(secret, &"request").unwrap();
    let (name, genuine) = (hello.to, encode(&hello));
    fuzz(&[hello], |hello: Hello, _| {
        let is_genuine = encode(&hello) == genuine;
        assert_eq!(hello.to == name && greeting.verify(secret, hello).is_some(), is_genuine);
    });
    let genuine = encode(&session.reply(&"answer"));
    fuzz(&[session.reply(&"answer")], |reply: Reply, _| {
        assert_eq!(encode(&reply) == genuine, session.answer_in::<String>(reply).is_some());
    });
    fuzz(&[Greeting::new().unwrap()], |greeting, _| drop(greeting.hello(secret, &())));
}

#[test]
fn the_bootstrap_survives_damaged_messages() {
    let mut registry = Registry::default();
    let verdicts: Vec<Verdict> = (0..3).map(|rank| registry.register(registration(rank, 3), Duration::ZERO)).collect();
    (0..3).for_each(|_| registry.attached());
    fuzz(&verdicts, |verdict, _| drop(format!("{verdict:?}")));
    fuzz(&[News::PeerTable(registry.peer_table().unwrap()), News::Overdue(Duration::MAX)], |pending_file, _| {
        match pending_file {
            News::PeerTable(peer_table) if PeerTable::is_for(&peer_table, 3) => {
                assert!((0..3).all(|rank| peer_table.hosts()[rank] as usize <= rank
                    && !peer_table.out_of_reach(0, rank, "").ranks.is_empty()));
            }
            News::Overdue(timeout) => Registry::default().overdue(timeout, Duration::ZERO),
            _ => {}
        }
    });
    fuzz(&[registration(1, 3)], |damaged: Registration, random| {
        let (mut registry, mut registrations) =
            (Registry::default(), [registration(0, 3), damaged, registration(2, 3)]);
        random.shuffle(&mut registrations);
        for registration in registrations {
            let _ = registry.register(registration, Duration::ZERO).map(|_| registry.attached());
        }
        assert!(registry.peer_table().map_or(registry.failure().is_some(), |peer_table| peer_table.is_for(3)));
    });
    fuzz(&[Request { from: 1, used_for: Use::Stream(2) }], |_, _| {});
}

#[test]
fn a_rank_survives_damaged_messages() {
    const SIZE: usize = 5;
    let started = || {
        let mut job = Job::new(SIZE);
        for (node, histories) in job.nodes.iter_mut().zip(&job.histories) {
            histories[Sequence::Host as usize].record(1, 7);
            node.start("step", Some(vec![1, 2]));
            node.ask(Sequence::Host, 1);
            node.tell_calls(&Sequence::ALL);
            node.tell_queries();
        }
        job
    };
    let mut samples: Vec<_> = started().nodes.swap_remove(1).outbox.into_iter().map(|(_, message)| message).collect();
    samples.dedup();
    samples.extend([Message::Goodbye, Message::Failed(Failure::new(FailureKind::Remote, vec![1], "cause"))]);
    samples.push(Message::Note(vec![1, 2, 3]));
    let mut node = started().nodes.swap_remove(0);
    fuzz(&samples, |message, random| {
        node.receive(random.usize(1..3), message);
        node.tell_queries();
        node.tell_calls(&Sequence::ALL);
        let named = node.arrivals(Sequence::Host, 1).into_iter().flat_map(|arrivals| arrivals.calls).map(|call| call.0);
        assert!(named.chain(node.failure.iter().flat_map(|failure| failure.ranks.clone())).all(|rank| rank < SIZE));
        if node.failure.is_some() {
            node = started().nodes.swap_remove(0);
        }
    });
}
