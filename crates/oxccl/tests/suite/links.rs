//! Machines that are no full mesh, and multicast. On a real GPU the machine is only pretended.

use std::collections::BTreeMap;
use std::sync::Arc;

use oxccl::ErrorKind;
use oxccl_core::raw::topo::{GpuId, Hop, Machine, PathKind, ReadOptions};
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Op, Path};

use crate::case::Case;
use crate::harness::{Ending, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};
use crate::results::{random_collectives, random_transfers};

const COLLECTIVES: [Collective; 8] = {
    use Collective::*;
    [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter]
};

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for target in GPUS {
        let job = |name, ranks, scenario| Job::new(&format!("links::{name}"), target, ranks, scenario);
        jobs.extend([
            job("schedules_on_a_cube_mesh", 8, schedules).on(cube_mesh).in_processes_of(4),
            job("schedules_on_bridged_pairs", 4, schedules).on(bridged_pairs),
            job("wide_running_sums", 6, wide_running_sums)
                .on(|| two_sockets(3, |_| String::new(), &ReadOptions::default())),
            job("collectives_on_bridged_pairs", 4, random_collectives).on(bridged_pairs).in_processes_of(2),
            job("transfers_on_bridged_pairs", 4, random_transfers).on(bridged_pairs),
            job("a_schedule_meets_another_call", 4, a_schedule_meets_another_call).on(bridged_pairs),
            job("graphs_outlive_suspension", 4, graphs_outlive_suspension).on(bridged_pairs),
        ]);
    }
    let job = |name, ranks, scenario| Job::new(&format!("links::{name}"), HOST, ranks, scenario);
    let twelve = Job::new("links::wide_running_sums", Target::Host { devices: 12, wave: 32 }, 12, wide_running_sums);
    jobs.push(twelve.on(|| two_sockets(6, |_| String::new(), &ReadOptions::default())));
    let h100 = || Machine::model("h100").unwrap();
    jobs.extend([
        job("traffic_on_mi250x", 8, traffic).on(|| Machine::model("mi250x").unwrap()).metered(),
        job("traffic_on_bridged_pairs", 4, traffic).on(bridged_pairs).metered(),
        job("traffic_on_a_pcie_switch", 3, traffic).on(|| Machine::model("pcie").unwrap()).metered(),
        job("traffic_on_nvswitch", 3, traffic).on(h100).metered(),
        job("a_send_keeps_its_link", 4, a_send_keeps_its_link).on(bridged_pairs).metered(),
        job("a_level_turns_links_off", 3, a_level_turns_links_off)
            .on(|| Machine::model("pcie").unwrap())
            .with("NCCL_P2P_LEVEL", "NVL")
            .metered(),
        job("without_virtual_memory", 1, without_virtual_memory).without_virtual_memory(),
        job("without_virtual_memory", 3, without_virtual_memory).without_virtual_memory(),
        job("multicast_keeps_the_bits", 3, random_collectives).on(h100).with_multicast().in_processes_of(2),
        job("sums_in_the_switch", 3, sums_in_the_switch).on(h100).with_multicast().with("NCCL_NVLS_ENABLE", "1"),
        job("multicast_outlives_suspension", 4, graphs_outlive_suspension)
            .on(h100)
            .with_multicast()
            .with("NCCL_ALGO", "NVLS")
            .with("NCCL_DEBUG", "INFO")
            .judged_by(|ending| said(ending, "using multicast", 4)),
        job("multicast_can_be_turned_off", 3, |setup| setup.join().sum_ranks().unwrap())
            .with_multicast()
            .with("NCCL_NVLS_ENABLE", "0")
            .with("NCCL_DEBUG", "INFO")
            .judged_by(|ending| said(ending, "using multicast", 0)),
        job("lost_multicast_is_not_used", 3, |setup| setup.join().sum_ranks().unwrap())
            .with_multicast()
            .dropping_peer_writes()
            .with("NCCL_NVLS_ENABLE", "1")
            .judged_by(|ending| said(ending, "multicast does not work: a multicast store from rank 2 is lost", 1)),
    ]);
    jobs
}

pub fn said(ending: &Ending, phrase: &str, times: usize) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches(phrase).count(), times);
}

/// Two sockets with so many GPUs each, each of which holds what `gpu` writes for a GPU's number.
fn two_sockets(gpus: usize, gpu: impl Fn(usize) -> String, options: &ReadOptions) -> Machine {
    let pci = |number| {
        let link = r#"link_speed="8.0 GT/s PCIe" link_width="16""#;
        format!(r#"<pci busid="0000:1{number:x}:00.0" class="0x030200" {link}>{}</pci>"#, gpu(number))
    };
    let cpu = |numa: usize| {
        let devices: String = (numa * gpus..).take(gpus).map(pci).collect();
        format!(r#"<cpu numaid="{numa}" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="79">{devices}</cpu>"#)
    };
    Machine::from_xml(format!(r#"<system version="1">{}{}</system>"#, cpu(0), cpu(1)), "test", options).unwrap()
}

fn cube_mesh() -> Machine {
    two_sockets(4, |_| String::new(), &ReadOptions { gpu: Some("v100".into()), ..Default::default() })
}

/// GPUs 0 and 1 have a bridge, and so have 2 and 3.
pub fn bridged_pairs() -> Machine {
    let gpu = |number: usize| {
        let link = format!(r#"<nvlink target="0000:1{}:00.0" count="4" tclass="0x030200"/>"#, number ^ 1);
        format!(r#"<gpu dev="{number}" rank="{number}" sm="86">{link}</gpu>"#)
    };
    two_sockets(2, gpu, &ReadOptions::default())
}

/// With `bytes` in the larger buffer.
fn call_of(collective: Collective, data_type: DataType, bytes: usize, ranks: usize) -> Call {
    let segments = if raw::Shape::of(collective).has_one_result() { 1 } else { ranks };
    let call = Call::new(collective, bytes / segments / data_type.size(), data_type);
    Call { root: if collective.is_rooted() { ranks - 2 } else { 0 }, ..call }
}

pub fn run(rank: &Rank, call: Call, seed: u64) {
    rank.release_all();
    let case = Case { call, data_seed: seed, placement_seed: seed }.place(rank);
    rank.finish(case.submit(rank)).unwrap();
    case.verify(rank);
}

/// A real GPU has more channels, over which a schedule repays its hops only with more data.
fn scale(setup: &Setup) -> usize {
    if setup.job.target == Target::Cuda { 15 } else { 1 }
}

/// Every collective gives the bits of one fold in rank order.
fn schedules(setup: &Setup) {
    use DataType::*;
    let (rank, mut random) = (setup.join(), setup.random());
    let sums =
        [(Bf16, Op::Sum), (F16, Op::Avg), (F8E4M3, Op::Sum), (F32, Op::ScaledSum), (I64, Op::Avg), (F16, Op::Max)];
    let reductions = [Collective::AllReduce, Collective::ReduceScatter, Collective::Reduce].into_iter().cycle();
    let kinds = COLLECTIVES.map(|collective| (collective, (F32, Op::Sum))).into_iter().chain(reductions.zip(sums));
    for (collective, (data_type, op)) in kinds {
        let call = Call {
            op,
            ..call_of(collective, data_type, scale(setup) * (384 << 10) + random.usize(..64 << 10), rank.ranks)
        };
        run(&rank, call, random.u64(..));
        let is_scheduled = raw::selector_of(&rank.comm).scheduled(&call).is_some();
        // With a real GPU's blocks, forwarding wide sums does not always repay.
        let may_go_direct = collective == Collective::AllToAll || setup.job.target == Target::Cuda && data_type != F32;
        assert!(is_scheduled || may_go_direct, "{call} has no schedule");
    }

    // Several in a group share the channels, beside a small call.
    rank.release_all();
    let sizes = [(Collective::AllReduce, 400_000), (Collective::AllGather, 500_000), (Collective::Broadcast, 1000)];
    let cases = sizes.map(|(collective, bytes)| {
        Case { call: call_of(collective, F32, bytes, rank.ranks), data_seed: 1, placement_seed: 2 }.place(&rank)
    });
    // SAFETY: the buffers are in the rank's arenas.
    rank.finish(unsafe { Batch::with_spare(|batch| cases.iter().try_for_each(|case| case.push(&rank, batch))) })
        .unwrap();
    cases.iter().for_each(|case| case.verify(&rank));
}

/// A socket's sum crosses to the other in f32. That is less than three inputs of 16 bits, or six of 8.
fn wide_running_sums(setup: &Setup) {
    use DataType::*;
    let rank = setup.join();
    let sums: &[_] = match rank.ranks {
        6 => &[(Bf16, Op::Sum), (F16, Op::Avg), (Bf16, Op::Prod), (F32, Op::Avg)],
        _ => &[(F8E4M3, Op::Sum)],
    };
    for (seed, &(data_type, op)) in (1..).zip(sums) {
        let call = Call {
            op,
            root: rank.ranks - 1,
            ..Call::new(Collective::Reduce, scale(setup) * 300_003 / data_type.size(), data_type)
        };
        let schedule = raw::selector_of(&rank.comm).scheduled(&call).unwrap().schedule;
        let mut moves = schedule.programs.iter().flat_map(|it| &it.phases).flat_map(|phase| &phase.moves);
        assert!(moves.any(|step| step.fold.is_some_and(|fold| fold.continues)), "{call} has no running sum");
        run(&rank, call, seed);
    }
}

fn a_schedule_meets_another_call(setup: &Setup) {
    let rank = setup.join();
    let call = Call::new(Collective::AllReduce, if rank.rank == 2 { 10 } else { 1 << 17 }, DataType::F32);
    assert_eq!(raw::selector_of(&rank.comm).usual_path(&call) == Path::Program, rank.rank != 2);
    let case = Case { call, data_seed: 1, placement_seed: 1 }.place(&rank);
    assert_fails(rank.finish(case.submit(&rank)), ErrorKind::InvalidUsage, &["rank 2", "10 x f32"]);
    case.verify_failed(&rank);
}

fn graphs_outlive_suspension(setup: &Setup) {
    let rank = setup.join();
    let counts = [100, 1 << 19];
    let buffers = counts.map(|count| rank.buffer(&vec![1f32; count], false));
    let calls = counts.map(|count| Call::new(Collective::AllReduce, count, DataType::F32));
    assert_eq!(raw::selector_of(&rank.comm).usual_path(&calls[1]), Path::Program);
    let graph =
        rank.capture(|| calls.iter().zip(buffers).for_each(|(&call, data)| rank.submit(call, data, data).unwrap()));
    rank.replay(graph);
    rank.drain_stream();
    rank.comm.suspend().unwrap();
    rank.comm.resume().unwrap();
    rank.replay(graph);
    for (count, data) in counts.into_iter().zip(buffers) {
        assert!(rank.read::<f32>(data, count).iter().all(|&sum| sum == 16.0));
    }
}

/// What all ranks' `calls` send over each link, and read from their peers. Only rank 0 gets it.
fn metered(setup: &Setup, name: &str, calls: impl FnOnce()) -> Option<(BTreeMap<Hop, u64>, u64)> {
    let take = || (setup.rank == 0).then(|| setup.traffic.as_ref().unwrap().take());
    setup.meet(&format!("{name}-idle"));
    take();
    setup.meet(&format!("{name}-started"));
    calls();
    setup.meet(&format!("{name}-ended"));
    take()
}

/// The bytes that kernels really send over each link are those that the plan says, and its time has room for them.
fn traffic(setup: &Setup) {
    let (rank, machine) = (setup.join(), setup.machine.as_ref().unwrap());
    let selector = raw::selector_of(&rank.comm);
    let (input, output) = (rank.reserve(2 << 20, false), rank.reserve(2 << 20, false));
    for collective in COLLECTIVES {
        let call = call_of(collective, DataType::F32, rank.ranks << if rank.ranks == 8 { 16 } else { 18 }, rank.ranks);
        let Some((counted, read)) = metered(setup, collective.name(), || rank.run(call, input, output).unwrap()) else {
            continue;
        };
        let (scheduled, direct) = (selector.scheduled(&call), selector.single_host().unwrap().plan(&call));
        let is_far = |from, to| machine.path(GpuId(from), GpuId(to)).kind >= PathKind::Phb;
        let mut planned = BTreeMap::<Hop, f64>::new();
        for (from, to) in
            (0..rank.ranks).flat_map(|from| (0..rank.ranks).map(move |to| (from, to))).filter(|(a, b)| a != b)
        {
            let (segments, through_host) = match &scheduled {
                Some(plan) => (plan.schedule.segments_sent(from, to), is_far(from, to)),
                None => (direct.segments_sent(from, to), is_far(0, rank.ranks - 1)),
            };
            let route = if through_host { Machine::host_path } else { Machine::path };
            for hop in route(machine, GpuId(from), GpuId(to)).hops.into_iter().filter(|_| segments > 0.0) {
                *planned.entry(hop).or_default() += segments * call.segment_bytes() as f64;
            }
        }
        assert!(counted.keys().eq(planned.keys()), "{call} uses {counted:?}, not {planned:?}");
        let large = Call { count: call.count << 12, ..call };
        for (hop, bytes) in counted {
            // Pieces are rounded up, so the last of a chunk are a little short.
            assert!(
                (bytes as f64 / planned[&hop] - 1.0).abs() < 0.05,
                "{call}: {bytes} over {hop:?}, not {}",
                planned[&hop]
            );
            let least = (bytes << 12) as f64 / machine.links()[hop.link.0].bandwidth;
            assert!(
                selector.predict(&large).seconds[0] > 0.95 * least,
                "{large} is predicted faster than {hop:?} allows"
            );
        }
        assert!(
            read == 0 || machine.path(GpuId(0), GpuId(1)).kind < PathKind::Pix,
            "{call} reads {read} bytes over PCIe"
        );
    }
}

/// The links that a large message from rank 0 crosses, by name.
pub fn links_of_send(setup: &Setup, rank: &Rank, machine: &Arc<Machine>, to: usize) -> Option<Vec<String>> {
    let (bytes, data) = (1 << 18, rank.reserve(1 << 18, true));
    let transfer =
        |collective, root| rank.run(Call { root, ..Call::new(collective, bytes, DataType::U8) }, data, data).unwrap();
    let (counted, read) = metered(setup, &format!("send-to-{to}"), || match rank.rank {
        0 => transfer(Collective::Send, to),
        own if own == to => transfer(Collective::Recv, 0),
        _ => {}
    })?;
    assert!(read == 0 && counted.values().all(|&counted| counted == bytes as u64), "{counted:?}, {read} read");
    Some(counted.keys().map(|hop| machine.link_name(hop.link)).collect())
}

fn a_send_keeps_its_link(setup: &Setup) {
    let rank = setup.join();
    let [near, far] = [1, 2].map(|to| links_of_send(setup, &rank, setup.machine.as_ref().unwrap(), to));
    assert!(near.as_ref().is_none_or(|links| links == &["NVLink GPU0 - GPU1"]), "{near:?}");
    assert!(far.as_ref().is_none_or(|links| links.iter().any(|link| link.starts_with("CPU interconnect"))), "{far:?}");
}

fn a_level_turns_links_off(setup: &Setup) {
    let links = links_of_send(setup, &setup.join(), setup.machine.as_ref().unwrap(), 1);
    assert!(links.as_ref().is_none_or(|links| links.iter().any(|link| link.ends_with("CPU0"))), "{links:?}");
}

/// As under WSL. Windows and registered buffers are then staged.
fn without_virtual_memory(setup: &Setup) {
    let rank = setup.join();
    for (seed, collective) in (1..).zip(COLLECTIVES) {
        run(&rank, Call { root: 0, ..call_of(collective, DataType::F32, 300_000, rank.ranks.max(2)) }, seed);
    }
    rank.comm.suspend().and_then(|()| rank.comm.resume()).unwrap();
    rank.sum_ranks().unwrap();
}

/// Small whole numbers have the same sum in any order. These floats do not, which shows who has added them.
fn sums_in_the_switch(setup: &Setup) {
    let rank = setup.join();
    let (selector, count) = (raw::selector_of(&rank.comm), 3 * 100_001);
    for data_type in [DataType::F32, DataType::F16, DataType::Bf16] {
        for collective in [Collective::AllReduce, Collective::ReduceScatter] {
            rank.release_all();
            let call = call_of(collective, data_type, count * data_type.size(), 3);
            assert_eq!(selector.predict(&call).algorithm, "nvls");
            let bytes = |numbers: &mut dyn Iterator<Item = usize>| -> Vec<u8> {
                let bits = numbers.map(|number| crate::reference::narrow(data_type, number as f32).to_le_bytes());
                bits.flat_map(|bits| bits.into_iter().take(data_type.size())).collect()
            };
            let input = rank.buffer(&bytes(&mut (0..count).map(|index| index % 13 * (rank.rank + 1))), false);
            let (output, first) = (rank.reserve(4 * count + 4, false).wrapping_add(4), rank.rank * call.count % count);
            rank.run(call, input, output).unwrap();
            let expected = bytes(&mut (first..first + call.count).map(|index| index % 13 * 6));
            assert!(rank.read::<u8>(output, expected.len()) == expected, "{call}");
        }
    }
    let data = rank.buffer(&vec![[1.0f32, 1e10, -1e10][rank.rank]; count], false);
    rank.run(Call::new(Collective::AllReduce, count, DataType::F32), data, data).unwrap();
    assert_eq!(rank.read::<f32>(data, 1), [1.0]);
    run(&rank, Call { op: Op::Max, ..Call::new(Collective::AllReduce, count, DataType::F32) }, 1);
}
