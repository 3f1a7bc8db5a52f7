//! Hosts whose GPUs a fabric joins. The test driver passes fabric handles between pretended hosts.

use oxccl::Collectives;
use oxccl::ErrorKind::InvalidUsage;
use oxccl_core::raw::topo::Machine;
use oxccl_core::raw::{self, Call, Collective, DataType, Memory};

use crate::amd::STAND_IN;
use crate::case::Case;
use crate::harness::{HOST, Job, Target};
use crate::hosts::run_cases;
use crate::links::said;
use crate::rank::{Rank, Setup, assert_fails};
use crate::{failures, results};

const TRIO: &[usize] = &[0, 1, 0];
const NVL72: [usize; 72] = {
    let (mut hosts, mut rank) = ([0; 72], 0);
    while rank < 72 {
        hosts[rank] = rank / 4;
        rank += 1;
    }
    hosts
};

/// Jobs of one host, or of several on the network, that run again with all their ranks in one rack.
const REPEATED: [(&str, usize); 7] = [
    ("hosts::transfer_sizes_differ::on_010", 3),
    ("hosts::a_needed_rank_has_left::on_012", 3),
    ("hosts::kill::on_0011", 4),
    ("hosts::puts_to_all::on_010", 3),
    ("hosts::deadlocks::of_calls::on_011", 3),
    ("hosts::device_api::lsa::on_0011", 4),
    ("suspension", 3),
];
const REPEATED_IF_SLOW: [(&str, usize); 6] = [
    ("hosts::random_transfers::on_0011", 4),
    ("hosts::timeout::on_010", 3),
    ("hosts::abort_during_a_call::on_010", 3),
    ("hosts::device_api::gin::on_010", 3),
    ("hosts::experts_results::on_0102", 4),
    ("hosts::graphs_among_eager_calls::on_010", 3),
];

/// `others` are all other jobs. `OXCCL_TEST_SLOW` adds some, of which one has 72 ranks.
pub fn jobs(others: &[Job]) -> Vec<Job> {
    let repeat = |(name, ranks): (&str, usize)| {
        let job = others.iter().find(|job| job.name == name && job.ranks == ranks && job.target == HOST);
        let mut job = job.expect(name).clone().with("NCCL_SOCKET_IFNAME", "lo");
        job.hosts = if job.hosts.is_empty() { TRIO } else { job.hosts };
        job.in_racks(&[0; 4][..ranks])
    };
    let job = |name, hosts, scenario| Job::on_hosts(name, HOST, hosts, scenario);
    let on_pod = |name: &str, target| {
        Job::on_hosts(&format!("racks::{name}"), target, TRIO, stays_on_the_network)
            .on(|| Machine::model("pod").unwrap())
    };
    let whole = Job::on_hosts("every_collective", Target::Host { devices: 72, wave: 32 }, &NVL72, every_collective);
    let (mut jobs, is_slow) = (Vec::from(REPEATED.map(repeat)), std::env::var_os("OXCCL_TEST_SLOW").is_some());
    jobs.extend(REPEATED_IF_SLOW.map(|job| repeat(job).ignored_unless(is_slow)));
    jobs.extend([
        job("every_collective", TRIO, every_collective)
            .in_racks(&[0; 3])
            .with_multicast()
            .in_processes()
            .with("NCCL_DEBUG", "INFO")
            .judged_by(|ending| said(ending, "in a rack of ranks 0-2, using multicast", 3)),
        job("every_collective", &[0, 1, 2, 3, 4], every_collective).in_racks(&[0, 1, 0, 1, 2]),
        job("every_collective", TRIO, every_collective).in_racks(&[0; 3]).moved_to(STAND_IN).in_processes_of(2),
        job("one_rounding", &[0, 1, 2, 3, 4], results::one_rounding).in_racks(&[0; 5]),
        job("slow_rank", &[0, 1, 2], failures::slow_rank)
            .in_racks(&[0; 3])
            .with("OXCCL_WARN_AFTER", "2")
            .judged_by(failures::warned_once_of_slow_rank),
        job("a_window_is_unmapped_everywhere", TRIO, a_window_is_unmapped_everywhere).in_racks(&[0; 3]),
        whole.in_racks(&[0; 72]).with("NCCL_MAX_CTAS", "1").in_processes_of(12).ignored_unless(is_slow),
        on_pod("without_handles", HOST)
            .judged_by(|ending| said(ending, "but rank 0 cannot export memory to the fabric: the device has no", 1)),
        on_pod("with_lost_writes", HOST)
            .with_fabric()
            .dropping_peer_writes()
            .judged_by(|ending| said(ending, "share a fabric, but writes from ranks 1-2 to rank 0 are lost", 1)),
        on_pod("turned_off", HOST).with_fabric().with("NCCL_MNNVL_ENABLE", "0").judged_by(|it| said(it, "WARN", 0)),
        Job::on_hosts("racks::a_rack_or_a_reason", Target::Cuda, TRIO, a_rack_or_a_reason)
            .on(|| Machine::model("pod").unwrap())
            .in_processes()
            .with("NCCL_DEBUG", "INFO")
            .judged_by(|ending| {
                let warning = ending.output.lines().find(|line| line.contains("share a fabric, but"));
                println!("{}", warning.unwrap_or("the ranks are one rack"));
                said(ending, "in a rack of ranks 0-2", if warning.is_some() { 0 } else { 3 });
            }),
    ]);
    jobs
}

/// Small and large calls have the bits of hosts that are as large as the racks, and a mismatch names its rank.
fn every_collective(setup: &Setup) {
    use Collective::*;
    let (rank, racks) = (Rank::new(setup.connect(), 8 << 20), setup.job.racks);
    let layout = raw::selector_of(&rank.comm).cluster().layout().clone();
    assert_eq!(Vec::from_iter((0..rank.ranks).map(|peer| layout.host_of(peer))), racks);
    assert_eq!(raw::reach_of(&rank.comm).lsa_size, if layout.hosts() == 1 { rank.ranks } else { 1 });
    let kinds = [AllReduce, ReduceScatter, AllGather, AllToAll, AllToAllV, Broadcast, Reduce, Gather, Scatter];
    let calls = kinds.into_iter().flat_map(|collective| {
        let segments = if raw::Shape::of(collective).has_one_result() { 1 } else { rank.ranks };
        let root = if collective.is_rooted() { rank.ranks - 2 } else { 0 };
        // The reference takes its time for each element of each rank.
        let (data_type, large) = if rank.ranks > 8 { (DataType::F64, 4001) } else { (DataType::Bf16, 60_001) };
        let large = if segments > 1 { (large / segments).max(101) } else { large };
        [3, large].map(|count| Call { root, ..Call::new(collective, count, data_type) })
    });
    run_cases(&rank, calls.zip(1..).map(|(call, seed)| Case { call, data_seed: 3 * seed + 1, placement_seed: seed }));

    // Host memory is still reached through the network.
    let mut numbers = [1u32; 3];
    rank.comm.all_reduce_in_place(&mut numbers[..], oxccl::Op::Sum).unwrap();
    assert_eq!(numbers, [rank.ranks as u32; 3]);

    let (odd, data) = (rank.ranks - 2, rank.buffer(&[0u32; 2], false));
    setup.meet("before the mismatch");
    let outcome = rank.run(Call::new(AllReduce, 1 + usize::from(rank.rank == odd), DataType::U32), data, data);
    assert_eq!(assert_fails(outcome, InvalidUsage, &["differs between ranks"]).ranks(), [odd]);
}

fn stays_on_the_network(setup: &Setup) {
    let rank = setup.join();
    assert_eq!(raw::selector_of(&rank.comm).cluster().layout().hosts(), 2);
    let call = Call::new(Collective::AllReduce, 1000, DataType::Bf16);
    run_cases(&rank, [Case { call, data_seed: 1, placement_seed: 1 }].into_iter());
}

/// A real GPU has fabric handles only where its process has an IMEX channel.
fn a_rack_or_a_reason(setup: &Setup) {
    setup.join().sum_ranks().unwrap();
}

/// A peer's part stays mapped while that peer has the window, and no longer, though it is on another host.
fn a_window_is_unmapped_everywhere(setup: &Setup) {
    let rank = Rank::without_window(setup.connect(), 1 << 16);
    let (gpu, memory) = (rank.gpu.as_ref().unwrap(), Memory::new(rank.gpu.as_ref(), 1 << 16).unwrap());
    let window = rank.register_window(memory.address(), 1 << 16).unwrap();
    let (part, _) = raw::window_addresses(&rank.comm, window).unwrap().parts[(rank.rank + 1) % 3].unwrap();
    let nap = |milliseconds| std::thread::sleep(std::time::Duration::from_millis(milliseconds));
    if rank.rank == 1 {
        setup.await_post("looked");
    }
    raw::close_window(&rank.comm, window).unwrap();
    if rank.rank == 0 {
        nap(200);
        assert!(gpu.can_access(part as u64));
        setup.post("looked", &[]);
    }
    while gpu.can_access(part as u64) {
        nap(2);
    }
    setup.meet("unmapped");
}
