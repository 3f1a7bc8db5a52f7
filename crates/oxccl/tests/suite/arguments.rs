//! Bad arguments are named and do no harm, and nothing that NCCL allows is refused.

use std::fs;
use std::path::PathBuf;
use std::ptr::null_mut;

use oxccl::ErrorKind::{InvalidArgument, InvalidUsage};
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Request};

use crate::harness::{EVERYWHERE, HOST, Job};
use crate::rank::{Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let for_target = |target| {
        [
            Job::new("bad_arguments", target, 2, bad_arguments),
            Job::new("overlapping_buffers", target, 3, overlapping_buffers),
        ]
    };
    let on_gpu = [
        Job::new("unreachable_pointers", HOST, 1, unreachable_pointers),
        Job::on_hosts("topology_files", HOST, &[0, 1], topology_files),
    ];
    EVERYWHERE.into_iter().flat_map(for_target).chain(on_gpu).collect()
}

/// Rank 0 alone dumps, a dump reads back the same, and a broken file fails all ranks.
fn topology_files(setup: &Setup) {
    let (parent, path) = (setup.connect(), |name: &str, rank: usize| setup.folder.join(format!("{name}-{rank}.xml")));
    let split = |file: Option<PathBuf>, dump: &str| {
        let mut config = setup.config();
        let settings = raw::settings_of(&mut config);
        (settings.topology_file, settings.topology_dump) = (file, Some(path(dump, setup.rank)));
        parent.split(Some(0), 0, config)
    };
    split(None, "found").unwrap();
    assert_eq!([0, 1].map(|rank| path("found", rank).exists()), [true, false]);
    split((setup.rank == 0).then(|| path("found", 0)), "read").unwrap();
    assert_eq!(fs::read_to_string(path("read", 0)).unwrap(), fs::read_to_string(path("found", 0)).unwrap());

    fs::write(path("broken", setup.rank), "<system>").unwrap();
    let outcome = split((setup.rank == 1).then(|| path("broken", 1)), "unused");
    assert_fails(outcome, InvalidArgument, &["NCCL_TOPO_FILE", "broken-1.xml"]);
}

fn bad_arguments(setup: &Setup) {
    let rank = setup.join();
    let (data, call) = (rank.reserve(4096, false), |collective, count| Call::new(collective, count, DataType::F32));
    let refuses =
        |call, input, output, phrase| assert_fails(rank.submit(call, input, output), InvalidArgument, &[phrase]);
    let sum = call(Collective::AllReduce, 4);
    // A call that has passed once is checked again.
    rank.run(sum, data, data).unwrap();
    refuses(sum, null_mut(), data, "all_reduce: sendbuff is null");
    refuses(sum, data, null_mut(), "all_reduce: recvbuff is null");
    refuses(sum, data.wrapping_add(2), data, "is not aligned for f32");
    refuses(call(Collective::AllGather, usize::MAX / 2), data, data, "all_gather: count is");
    refuses(
        Call { root: 2, ..call(Collective::Broadcast, 4) },
        data,
        data,
        "broadcast: root is 2, but the ranks are 0 to 1",
    );
    refuses(Call { root: -1isize as usize, ..call(Collective::Send, 4) }, data, data, "send: peer is -1");
    assert_fails(
        rank.submit(Call { root: rank.rank, ..call(Collective::Send, 4) }, data, data),
        InvalidUsage,
        &["must pair up"],
    );
    rank.run(call(Collective::AllReduce, 0), null_mut(), null_mut()).unwrap();
    rank.sum_ranks().unwrap();
}

fn unreachable_pointers(setup: &Setup) {
    let rank = setup.join();
    let (data, on_host) = (rank.reserve(4096, false), [0f32; 4]);
    let sum = |count| Call::new(Collective::AllReduce, count, DataType::F32);
    assert_fails(rank.submit(sum(4), on_host.as_ptr().cast(), data), InvalidArgument, &["sendbuff", "GPU 0 can reach"]);
    assert_fails(rank.submit(sum(1 << 37), data, data), InvalidArgument, &["sendbuff", "does not hold"]);
}

/// As nccl-tests runs them. The result is undefined, but the calls end and the communicator goes on.
fn overlapping_buffers(setup: &Setup) {
    let rank = setup.join();
    for (count, in_window) in [(100, false), (400_000, false), (400_000, true)] {
        let data = rank.reserve(4 * count, in_window);
        let call = |collective, root| Call { root, ..Call::new(collective, count, DataType::U8) };
        rank.run(call(Collective::AllToAll, 0), data, data.wrapping_add(count / 2)).unwrap();
        let ring = [call(Collective::Send, (rank.rank + 1) % 3), call(Collective::Recv, (rank.rank + 2) % 3)];
        let push = |batch: &mut Batch| {
            ring.iter().try_for_each(|&call| batch.push(&rank.comm, &Request::new(call, data, data, rank.stream)))
        };
        // SAFETY: the buffer is in the rank's arena.
        rank.finish(unsafe { Batch::with_spare(push) }).unwrap();
        rank.sum_ranks().unwrap();
    }
}
