//! The port channel between ranks that pretend to be on hosts of their own.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use oxccl_bootstrap::{JoinOptions, LocalComm, UniqueId, join};
use oxccl_os::SharedMemory;
use oxccl_proxy::{Descriptor, Monitor, Port, Proxy, Put, Queue, Region, Setup, Span, place};
use oxccl_transport::tcp::Tcp;

const KEY: u64 = 5;
const BYTES: usize = 32 << 20;

struct Unwatched;

impl Monitor for Unwatched {
    fn describe(&self, rank: usize) -> String {
        format!("rank {rank}")
    }

    fn report(&self, _: Option<(usize, Instant)>) {}

    fn heed_interrupt(&self) {}
}

struct Rank {
    proxy: Proxy,
    memory: Arc<SharedMemory>,
    local: LocalComm,
}

impl Rank {
    fn word(&self, index: usize) -> u64 {
        self.memory.words()[index].load(Acquire)
    }
}

fn job(ranks: usize) -> Vec<Rank> {
    let id = UniqueId::generate().unwrap().served_here(Some("=lo")).unwrap();
    let start = |rank: usize| {
        let options =
            JoinOptions { host_id: Some(rank.to_string()), interfaces: Some("=lo".into()), ..Default::default() };
        let (local, control_plane) = join(&id, rank, ranks, options).unwrap();
        let (control_block, control_plane) = (local.control_block().clone(), control_plane.map(Arc::new));
        let (transport, monitor) = (Arc::new(Tcp::new(rank % 2)), Arc::new(Unwatched));
        let proxy = Proxy::start(Setup {
            rank,
            ranks,
            control_block,
            control_plane,
            transport,
            routes: Arc::default(),
            gpu: None,
            monitor,
        });
        let (proxy, memory) = (proxy.unwrap(), Arc::new(SharedMemory::create(BYTES).unwrap()));
        let span = Span { address: memory.as_ptr() as usize, bytes: BYTES };
        // SAFETY: the region holds its memory.
        proxy.add_region(KEY, unsafe { Region::registered(span, false, Box::new(()), memory.clone()) });
        Rank { proxy, memory, local }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || start(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn eventually(mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Sleeps without a limit that matters, so that an alarm which never rings fails the test.
fn drive(port: &mut Port<'_>, mut is_done: impl FnMut(&Port<'_>) -> bool) {
    let (started, limit) = (Instant::now(), Duration::from_secs(30));
    while !is_done(port) {
        assert!(started.elapsed() < limit, "it never happened");
        port.sleep(limit);
    }
}

/// Puts `words` after the peer's first word, which then gets `signal`.
fn put(port: &mut Port<'_>, peer: usize, rail: usize, words: &[u64], signal: u64) {
    let source = Span { address: words.as_ptr() as usize, bytes: size_of_val(words) };
    // SAFETY: the source outlives the put.
    let ticket =
        unsafe { port.put(Put { peer, rail, source, remote: place(KEY, 8), signal: Some((place(KEY, 0), signal)) }) };
    drive(port, |port| port.is_done(ticket));
}

#[test]
fn callers_play_ping_pong_on_every_rail() {
    let job = job(2);
    std::thread::scope(|scope| {
        for (own, rank) in job.iter().enumerate() {
            scope.spawn(move || {
                for turn in 1..=600 {
                    let (mut port, count) = (rank.proxy.port(), 1 << (turn % 18));
                    if turn % 2 == own {
                        put(&mut port, 1 - own, turn / 50, &vec![turn as u64; count], turn as u64);
                    } else {
                        drive(&mut port, |_| rank.word(0) == turn as u64);
                        assert_eq!([rank.word(1), rank.word(count)], [turn as u64; 2]);
                    }
                }
            });
        }
    });
}

#[test]
fn callers_traffic_does_not_wake_the_thread() {
    let (job, wakings) = (job(2), Arc::new(AtomicU64::new(0)));
    let counted = wakings.clone();
    // The thread asks this whenever it has woken.
    job[0].proxy.watch_kernels(move || {
        counted.fetch_add((std::thread::current().name() == Some("oxccl-proxy")).into(), Relaxed);
        false
    });
    let started = Instant::now();
    for turn in 1..=1000 {
        put(&mut job[1].proxy.port(), 0, 0, &[turn], turn);
        std::thread::sleep(Duration::from_micros(50));
        drive(&mut job[0].proxy.port(), |_| job[0].word(0) == turn);
    }
    let looks = started.elapsed().as_millis() as u64 / 20;
    assert!(wakings.load(Relaxed) < 20 + 2 * looks, "{wakings:?} in {looks} looks");
}

#[test]
fn more_than_a_socket_holds_arrives_with_no_call_on_the_target() {
    let job = job(2);
    put(&mut job[0].proxy.port(), 1, 0, &vec![7; BYTES / 8 - 1], 1);
    eventually(|| job[1].word(0) == 1);
    assert_eq!(job[1].word(BYTES / 8 - 1), 7);
}

#[test]
fn the_thread_sends_what_a_caller_has_left() {
    let (job, source) = (job(2), Span::default());
    // SAFETY: the source is empty.
    unsafe { job[0].proxy.port().put(Put { peer: 1, rail: 2, source, remote: 0, signal: Some((place(KEY, 0), 9)) }) };
    eventually(|| job[1].word(0) == 9);
}

#[test]
fn a_kernels_queue_wraps_and_counts() {
    const DEPTH: u64 = 4;
    let (job, ring) = (job(3), Arc::new([const { AtomicU64::new(0) }; 8 * DEPTH as usize + 1]));
    let (done, is_running) = (&ring[8 * DEPTH as usize], Arc::new(AtomicBool::new(true)));
    // SAFETY: the queue holds its ring.
    let queue =
        unsafe { Queue::on_rail(7, ring.as_ptr() as usize, DEPTH as usize, done.as_ptr() as usize, ring.clone()) };
    job[0].proxy.add_queue(queue);
    job[0].proxy.watch_kernels(move || is_running.load(Relaxed));
    job[0].proxy.handle().kernel_enqueued();
    for ticket in 0..50 {
        eventually(|| done.load(Acquire) + DEPTH > ticket);
        let (at, peer) = (place(KEY, 8 * (1 + ticket as usize)), 1 + ticket % 2);
        job[0].memory.words()[1 + ticket as usize].store(100 + ticket, Relaxed);
        let head = peer << 16 | u64::from(Descriptor::PUT | Descriptor::SETS_SIGNAL);
        for (word, value) in
            ring[8 * (ticket % DEPTH) as usize..].iter().zip([head, at, at, 8, place(KEY, 0), ticket, 0, 0])
        {
            word.store(value | u64::from(ticket & DEPTH == 0) << 63, Release);
        }
    }
    eventually(|| (done.load(Acquire), job[1].word(0), job[2].word(0)) == (50, 48, 49));
    assert!((0..50).all(|ticket| job[1 + ticket % 2].word(1 + ticket) == 100 + ticket as u64));
}

#[test]
fn a_peer_has_ended_only_after_all_that_it_sent() {
    let mut job = job(8);
    assert!(!job[0].proxy.handle().has_ended(3));
    let leaver = job.remove(3);
    put(&mut leaver.proxy.port(), 0, 1, &vec![7; 1 << 20], 1);
    leaver.proxy.deliver().unwrap();
    drop(leaver);
    drive(&mut job[0].proxy.port(), |port| port.has_ended(3));
    assert_eq!([job[0].word(0), job[0].word(1 << 20)], [1, 7]);

    // Rank 6 is no neighbour of rank 3, and has never heard from it.
    eventually(|| job[5].proxy.handle().has_ended(3));
    [0, 5].into_iter().for_each(|index| put(&mut job[index].proxy.port(), 3, 0, &[1], 1));
    assert!(job.iter().all(|rank| !rank.local.control_block().has_failed() && !rank.proxy.handle().has_ended(4)));
}

#[test]
fn a_refused_put_fails_both_ranks() {
    for (remote, signal, why) in [
        (place(KEY, BYTES - 7), place(KEY, 0), "a put of rank 0 is refused: 8 bytes at offset 33554425 overrun"),
        (place(KEY + 1, 0), place(KEY, 0), "rank 1 has no such window"),
        (place(KEY, 8), place(KEY, 4), "a signal of rank 0 is refused: offset 4"),
    ] {
        let job = job(2);
        let source = Span { address: job[0].memory.as_ptr() as usize, bytes: 8 };
        // SAFETY: the source is the region.
        unsafe { job[0].proxy.port().put(Put { peer: 1, rail: 0, source, remote, signal: Some((signal, 1)) }) };
        eventually(|| job.iter().all(|rank| rank.local.control_block().has_failed()));
        let failure = job[0].local.control_block().failure().unwrap();
        assert!(failure.message.contains(why) && job[1].word(0) == 0, "{failure}");
    }
}
