//! AMD's GPUs: every GPU job again on a real one, and a few that cover the HIP driver on its stand-in.

use oxccl::{Communicator, ErrorKind};
use oxccl_core::raw::driver::hip::{Version, stand_in};
use oxccl_core::raw::driver::host::HostOptions;
use oxccl_core::raw::{self, Call, Collective, DataType, Request};

use crate::harness::{HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

pub const STAND_IN: Target = Target::Host { devices: 8, wave: 64 };

/// Between them: all kernels, FNUZ, heaps behind a table, both kinds of window, graphs, and the reports of faults.
/// The releases are the three ways to share a window: IPC handles, and descriptors behind a pointer or by value.
const COVERING: [(&str, usize, Version); 12] = [
    ("random_collectives", 5, Version(7, 2)),
    ("random_collectives", 3, Version(6, 2)),
    ("random_transfers", 2, Version(6, 4)),
    ("every_small_float", 2, Version(7, 2)),
    ("hosts::long_calls::on_010", 3, Version(7, 2)),
    ("device_api::gin_by_copy_engine", 3, Version(6, 2)),
    ("puts_to_all", 3, Version(6, 2)),
    ("changing_streams", 3, Version(7, 2)),
    ("graphs_among_eager_calls", 3, Version(7, 2)),
    ("suspension", 3, Version(7, 2)),
    ("calls_differ", 3, Version(7, 2)),
    ("transfer_sizes_differ", 3, Version(7, 2)),
];

/// `others` are all other jobs. `OXCCL_TEST_STAND_IN=1` runs each of the host driver's on the stand-in too.
pub fn jobs(others: &[Job]) -> Vec<Job> {
    let on_host = || others.iter().filter(|job| job.target == HOST);
    let mut jobs: Vec<_> = if std::env::var_os("OXCCL_TEST_STAND_IN").is_some() {
        // Threads share plain allocations without a mapping that could lose writes, or that a machine could refuse.
        on_host()
            .filter(|job| !job.drops_peer_writes && job.machine.is_none() && !job.has_multicast && job.shares_memory)
            .map(|job| job.clone().moved_to(STAND_IN))
            .collect()
    } else {
        let find = |(name, ranks, release)| {
            let job = on_host().find(|job| job.name == name && job.ranks == ranks).expect(name);
            job.clone().moved_to(STAND_IN).on_rocm(release)
        };
        COVERING.map(find).into()
    };
    let wrong_sum = Job::new("a_wrong_sum_fails_set_up", STAND_IN, 3, a_wrong_sum_fails_set_up);
    jobs.push(wrong_sum.in_processes_of(2).breaking("oxccl_bulk_sum_4"));
    jobs.push(Job::on_hosts("unlike_fp8_is_not_added", HOST, &[0, 1], unlike_fp8_is_not_added).in_processes());
    let lost_send = Job::new("a_lost_send_fails_set_up", STAND_IN, 4, a_lost_send_fails_set_up);
    jobs.push(lost_send.on(crate::links::bridged_pairs).breaking("oxccl_few_transfers"));
    jobs.push(Job::new("calls_beside_a_capture", STAND_IN, 2, calls_beside_a_capture));
    let is_portable = |job: &&Job| job.target == Target::Cuda && !job.needs_cuda;
    jobs.extend(others.iter().filter(is_portable).map(|job| job.clone().on_real_hip()));
    jobs
}

fn a_wrong_sum_fails_set_up(setup: &Setup) {
    let joined = Communicator::new(&setup.id, setup.rank, 3, setup.config());
    let phrases = ["failed its self-check", "131072 floats on rank 0 (stand-in, gfx942", "element 0 is 21 and not 189"];
    assert_fails(joined, ErrorKind::Device, &phrases);
}

fn unlike_fp8_is_not_added(setup: &Setup) {
    let host = HostOptions { devices: 2, wave: 64, ..Default::default() };
    let mi300 = || stand_in::load(stand_in::Options { host, version: Version(7, 2), broken_kernel: None });
    let config = if setup.rank == 1 { raw::with_driver(setup.config(), mi300()) } else { setup.config() };
    let rank = Rank::without_window(Communicator::new(&setup.id, setup.rank, 2, config).unwrap(), 1 << 10);
    let (data, call) = (rank.reserve(8, false), Call::new(Collective::AllReduce, 8, DataType::F8E4M3));
    assert_fails(rank.run(call, data, data), ErrorKind::InvalidArgument, &["FNUZ on some ranks' GPUs"]);
    rank.sum_ranks().unwrap();
}

/// Sums go through host memory here, so only sends try the heaps on the GPUs.
fn a_lost_send_fails_set_up(setup: &Setup) {
    let joined = Communicator::new(&setup.id, setup.rank, 4, setup.config());
    assert_fails(joined, ErrorKind::Device, &["failed its self-check", "of the message from rank 1"]);
}

/// HIP refuses a wait for an event while the stream that recorded it last is being captured.
fn calls_beside_a_capture(setup: &Setup) {
    let rank = setup.join();
    let (call, data) = (Call::new(Collective::AllReduce, 4, DataType::U32), rank.buffer(&[1u32; 4], false));
    let other = rank.gpu.as_ref().unwrap().create_stream().unwrap();
    let graph = rank.capture(|| rank.submit(call, data, data).unwrap());
    rank.submit(call, data, data).unwrap();
    rank.replay(graph);
    rank.capture(|| {
        rank.comm.synchronize().unwrap();
        rank.submit_request(&Request::new(call, data, data, Some(other))).unwrap();
    });
    rank.comm.synchronize().unwrap();
    assert_eq!(rank.read::<u32>(data, 4), [8; 4]);
}
