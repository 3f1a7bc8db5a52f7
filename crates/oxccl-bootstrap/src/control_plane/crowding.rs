//! Two ranks, of which the second's listener hangs up on callers as a crowded one does.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{io, thread};

use oxccl_os::lock;

use super::shared::Use;
use super::{ControlPlane, STAGE};
use crate::Member;
use crate::net::Listener;
use crate::peer_table::{Endpoint, PeerTable};
use crate::secret::Secret;

/// Several times as many as one dial puts up with.
const MANY_HANG_UPS: usize = 20;

/// Gives an address that leads to `target`, except for the next `hang_ups` callers.
fn relay(target: SocketAddr, hang_ups: Arc<AtomicUsize>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let forward = |from: &TcpStream, to: &TcpStream| {
        let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
        thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
    };
    thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            if hang_ups.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_err() {
                let callee = TcpStream::connect(target).unwrap();
                forward(&caller, &callee);
                forward(&callee, &caller);
            }
        }
    });
    address
}

/// The ranks, with their control connection made, and the count of hang-ups to come.
fn pair() -> ([ControlPlane; 2], Arc<AtomicUsize>) {
    let (listener, secret, hang_ups) = (Listener::start().unwrap(), Secret::generate().unwrap(), Arc::default());
    let listen = || listener.presence(Secret::generate().unwrap(), &Some("=lo").into()).unwrap();
    let (_listening, addresses) = listen();
    let direct = addresses[0];
    let endpoint = |(token, address)| Endpoint { host: token, addresses: vec![address], token };
    let endpoints = (0..).zip([direct, relay(direct, Arc::clone(&hang_ups))]).map(endpoint).collect();
    let peer_table = PeerTable {
        members: vec![Member { host: "node".into(), pid: 1, process: 1, ..Member::default() }; 2],
        endpoints,
    };
    let planes = [0, 1].map(|rank| {
        let inbox = listener.inbox(peer_table.endpoints[rank].secret(&secret, STAGE)).unwrap();
        ControlPlane::start(listener, secret, rank, peer_table.clone(), (inbox, listen().0)).unwrap()
    });
    let shared = &planes[0].shared;
    shared.post(|state| shared.connect(state, 1, Use::Control));
    eventually("the ranks meet", || lock(&shared.state).node.linked.contains(&1));
    (planes, hang_ups)
}

fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let started = Instant::now();
    while !has_happened() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_stream_that_is_turned_away_is_dialled_again() {
    let ([caller, callee], hang_ups) = pair();
    hang_ups.store(MANY_HANG_UPS, SeqCst);
    caller.dial(1, 7);
    eventually("the caller gets its stream", || caller.take_streams(7..8).len() == 1);
    eventually("the callee gets its end", || callee.take_streams(7..8).len() == 1);
    assert_eq!((hang_ups.load(SeqCst), caller.failure(), caller.has_left(1)), (0, None, false));
}

#[test]
fn the_dialling_ends_when_the_callee_leaves() {
    let ([caller, callee], hang_ups) = pair();
    hang_ups.store(usize::MAX, SeqCst);
    caller.dial(1, 7);
    eventually("the caller insists", || hang_ups.load(SeqCst) <= usize::MAX - MANY_HANG_UPS);
    callee.shared.uplink.leave();
    eventually("the caller gives up", || caller.has_left(1));
    assert_eq!(caller.failure(), None);
}
