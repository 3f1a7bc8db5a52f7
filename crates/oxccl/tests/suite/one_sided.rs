//! Puts and signals.

use oxccl::ErrorKind::{InvalidArgument, InvalidUsage, Remote, Timeout};
use oxccl_core::raw::{Batch, DataType, OneSided, Payload};

use crate::case::random_size;
use crate::harness::{EVERYWHERE, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails, beside_a_free};

pub fn jobs() -> Vec<Job> {
    let for_target = |target| {
        [
            Job::new("puts_to_all", target, 3, puts_to_all).in_processes_of(2),
            Job::new("puts_are_checked", target, 2, puts_are_checked),
            Job::on_hosts("puts_to_all", target, &[0, 1, 0], puts_to_all).in_processes(),
            Job::on_hosts("puts_are_checked", target, &[0, 1], puts_are_checked).in_processes(),
            Job::on_hosts("a_wait_for_a_signal_times_out", target, &[0, 1], a_wait_for_a_signal_times_out)
                .in_processes()
                .with("OXCCL_TIMEOUT", "0.2"),
        ]
    };
    let unshared =
        Job::new("puts_need_a_shared_window", HOST, 2, puts_need_a_shared_window).with("NCCL_P2P_DISABLE", "1");
    let on_cuda = Job::on_hosts("signals_beside_a_free", Target::Cuda, &[0, 1], signals_beside_a_free)
        .in_processes()
        .with("OXCCL_TIMEOUT", "20");
    EVERYWHERE
        .into_iter()
        .flat_map(for_target)
        .chain([unshared, on_cuda, Job::new("safe_puts", Target::Cpu, 2, safe_puts)])
        .collect()
}

pub fn issue(rank: &Rank, calls: impl IntoIterator<Item = OneSided>) -> oxccl::Result<()> {
    rank.finish(start(rank, calls))
}

fn start(rank: &Rank, calls: impl IntoIterator<Item = OneSided>) -> oxccl::Result<()> {
    // SAFETY: the buffers are in the rank's arenas.
    unsafe {
        Batch::with_spare(|batch| {
            calls.into_iter().try_for_each(|call| batch.push_one_sided(&rank.comm, call, rank.stream))
        })
    }
}

pub fn put(rank: &Rank, input: *const u8, count: usize, offset: usize, peer: usize, signal: usize) -> OneSided {
    let payload = Some(Payload { input, count, data_type: DataType::U8, window: rank.window.unwrap(), offset });
    OneSided::Put { payload, peer, signal }
}

/// Signal 0 announces data, and signal 31 says that it has been read.
fn puts_to_all(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    let (window, peers) = (rank.reserve(4 << 20, true), || 0..rank.ranks);
    let input = rank.reserve(1 << 20, false);
    for round in 0..20 {
        let (len, skew) = (random_size(&mut random, 1 << 20), random.usize(..3));
        let content =
            |sender: usize| (0..len).map(|index| (index * 7 + round + sender * 100) as u8).collect::<Vec<_>>();
        rank.write(input, &content(rank.rank));
        let half =
            |peer, start, count| put(&rank, input.wrapping_add(start), count, skew + rank.rank * len + start, peer, 0);
        let puts = peers().flat_map(|peer| [half(peer, 0, len / 2), half(peer, len / 2, len - len / 2)]);
        issue(&rank, peers().map(|peer| OneSided::Wait { count: 2, peer, signal: 0 }).chain(puts)).unwrap();
        assert!(
            rank.read::<u8>(window.wrapping_add(skew), rank.ranks * len)
                == peers().flat_map(content).collect::<Vec<_>>()
        );
        issue(&rank, peers().map(|peer| OneSided::Put { payload: None, peer, signal: 31 })).unwrap();
        peers().for_each(|peer| issue(&rank, [OneSided::Wait { count: 1, peer, signal: 31 }]).unwrap());
    }
}

fn puts_are_checked(setup: &Setup) {
    let rank = Rank::new(setup.connect(), 4096);
    let input = rank.reserve(100, false);
    assert_fails(
        issue(&rank, [put(&rank, input, 100, 4000, 1, 0)]),
        InvalidArgument,
        &["100 bytes at offset 4000 overrun the 4096"],
    );
    assert_fails(issue(&rank, [put(&rank, input, 1, usize::MAX, 1, 0)]), InvalidArgument, &["overrun"]);
    assert_fails(issue(&rank, [put(&rank, input, 1, 0, 2, 0)]), InvalidArgument, &["put: peer is 2"]);
    assert_fails(issue(&rank, [put(&rank, input, 1, 0, 1, 32)]), InvalidArgument, &["signal is 32"]);
    setup.meet("refused");
    if rank.rank == 1 {
        issue(&rank, [OneSided::Put { payload: None, peer: 0, signal: 3 }]).unwrap();
        return rank.comm.close();
    }
    let wait = OneSided::Wait { count: 1, peer: 1, signal: 3 };
    issue(&rank, [wait]).unwrap();
    assert_fails(issue(&rank, [wait]), Remote, &["rank 1 (host", "wait_signal(2, from 1)"]);
}

fn a_wait_for_a_signal_times_out(setup: &Setup) {
    let rank = Rank::without_window(setup.connect(), 4096);
    if rank.rank == 0 {
        assert_fails(issue(&rank, [OneSided::Wait { count: 1, peer: 1, signal: 0 }]), Timeout, &["rank 1 (host"]);
    }
    setup.meet("timed out");
}

fn signals_beside_a_free(setup: &Setup) {
    let (rank, peer) = (Rank::without_window(setup.connect(), 4096), 1 - setup.rank);
    let calls = [OneSided::Put { payload: None, peer, signal: 0 }, OneSided::Wait { count: 1, peer, signal: 0 }];
    beside_a_free(setup, &rank, "ready", || start(&rank, calls).unwrap());
    rank.finish(Ok(())).unwrap();
}

fn puts_need_a_shared_window(setup: &Setup) {
    let rank = setup.join();
    assert_fails(
        issue(&rank, [put(&rank, rank.reserve(1, false), 1, 0, 0, 0)]),
        InvalidUsage,
        &["the window is not shared"],
    );
}

fn safe_puts(setup: &Setup) {
    let (comm, peer) = (setup.connect(), 1 - setup.rank);
    let window = comm.window::<u32>(3).unwrap();
    // SAFETY: neither rank borrows its window until the signal has come.
    unsafe { comm.put(&[7 + setup.rank as u32; 2], &window, 1, peer, 5) }.unwrap();
    comm.signal(peer, 5).unwrap();
    comm.wait_signal(peer, 5, 2).unwrap();
    assert_eq!(window[..], [0, 7 + peer as u32, 7 + peer as u32]);
}
