//! Collectives on the copy engines: their results, their order among kernels, and their failures.

mod placed;

use std::time::Duration;

use oxccl::Communicator;
use oxccl::ErrorKind::{self, InvalidUsage, Remote, Timeout};
use oxccl_core::raw::{Batch, Call, Collective, DataType, Op, Request};
use placed::Placed;

use crate::harness::{Ending, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup};

const KINDS: [Collective; 7] = {
    use Collective::*;
    [AllGather, AllToAll, AllToAllV, Gather, Scatter, Broadcast, AllReduce]
};

pub fn jobs() -> Vec<Job> {
    let with_policy = |job: Job| {
        // Streams that a real driver queues behind one another would wait at their barriers for good.
        let patience = if job.target == Target::Cuda { "8" } else { "" };
        job.with("NCCL_CTA_POLICY", "ZERO").with("NCCL_DEBUG", "INFO").with("OXCCL_TIMEOUT", patience)
    };
    let job = |name: &str, target, ranks, scenario| {
        with_policy(Job::new(&format!("copy_engines_{name}"), target, ranks, scenario))
    };
    let on_hosts = |name: &str, target, hosts, scenario| {
        with_policy(Job::on_hosts(&format!("copy_engines_{name}"), target, hosts, scenario))
    };
    let mut jobs = Vec::new();
    for target in GPUS {
        jobs.extend([(1, 1), (2, 2), (8, 1)].map(|(ranks, together)| {
            job("results", target, ranks, results).in_processes_of(together).judged_by(used_no_kernel)
        }));
        jobs.extend([
            job("many_rounds", target, 3, many_rounds).in_processes().judged_by(used_no_kernel),
            job("among_kernels", target, 2, among_kernels).in_processes().judged_by(said_why_once),
            job("calls_differ", target, 3, calls_differ).in_processes(),
            job("a_rank_has_left", target, 2, a_rank_has_left),
            job("abort", target, 2, abort).in_processes(),
            job("timeout", target, 2, timeout).with("OXCCL_TIMEOUT", "2"),
            on_hosts("results", target, &[0, 0, 1, 1], across_hosts).in_processes().judged_by(declined_two_kinds),
            on_hosts("calls_differ", target, &[0, 1, 0, 1], differ_across_hosts).in_processes(),
        ]);
    }
    let wide = Target::Host { devices: 2, wave: 64 };
    jobs.push(job("results", wide, 3, results).judged_by(used_no_kernel));
    jobs.push(job("a_rank_dies", HOST, 2, a_rank_dies).in_processes().killing());
    jobs.extend([
        on_hosts("results", HOST, &[0, 1, 2, 2, 0, 1], across_hosts),
        on_hosts("results", wide, &[0, 1], across_hosts),
        on_hosts("results", HOST, &[0, 1, 1], across_hosts).judged_by(|ending| said(ending, "different numbers", 3)),
        on_hosts("a_rank_has_left", HOST, &[0, 1], a_rank_has_left),
        on_hosts("a_rank_dies", HOST, &[0, 1], a_rank_dies).in_processes().killing(),
        on_hosts("abort", HOST, &[0, 1], abort),
        on_hosts("timeout", HOST, &[0, 1], timeout).with("OXCCL_TIMEOUT", "2"),
    ]);
    let unwilling = Job::new("copy_engines_one_rank_is_unwilling", HOST, 2, one_rank_is_unwilling);
    jobs.push(unwilling.with("NCCL_DEBUG", "INFO").judged_by(|ending| said(ending, "not ZERO on rank 1", 1)));
    jobs
}

fn said(ending: &Ending, phrase: &str, times: usize) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches(phrase).count(), times, "{phrase}");
}

fn used_no_kernel(ending: &Ending) {
    said(ending, "not the copy engines", 0);
}

fn declined_two_kinds(ending: &Ending) {
    [("not the copy engines", 8), ("not in place", 4), ("only all_gather and all_to_all", 4)]
        .into_iter()
        .for_each(|(phrase, times)| said(ending, phrase, times));
}

fn said_why_once(ending: &Ending) {
    let reasons = ["it is being captured", "its output is not in a window", "no form made of copies"];
    reasons.iter().for_each(|reason| said(ending, reason, 2));
}

fn call_of(collective: Collective, count: usize, data_type: DataType, root: usize) -> Call {
    Call { root: if collective.is_rooted() { root } else { 0 }, ..Call::new(collective, count, data_type) }
}

fn results(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    for (count, in_place) in [(1, false), (1000, true), (4099, false)] {
        let mut place = |collective| {
            let data_type = *random.choice(DataType::ALL).unwrap();
            let mut call = call_of(collective, count, data_type, random.usize(..rank.ranks));
            if collective.reduces() {
                call.op = *random.choice(&Op::ALL[..5]).unwrap();
            }
            Placed::new(&rank, call, in_place)
        };
        let mut cases = Vec::from(KINDS.map(&mut place));
        cases.push(Placed::new(&rank, Call::new(Collective::AllReduce, 50 * count, DataType::Bf16), in_place));
        rank.finish(cases.iter().try_for_each(|case| case.submit(&rank))).unwrap();
        cases.iter().for_each(|case| case.verify(&rank));
    }
}

/// Three ranks have slots of 5.3 MiB, so each set is used again.
fn many_rounds(setup: &Setup) {
    let rank = Rank::new(setup.connect(), 80 << 20);
    let count = (11 << 20) / 4 + 3;
    for (collective, count) in [
        (Collective::AllToAll, count),
        (Collective::AllToAllV, count),
        (Collective::Scatter, count),
        (Collective::AllReduce, 3 * count),
    ] {
        rank.release_all();
        let case = Placed::new(&rank, call_of(collective, count, DataType::F32, 1), true);
        rank.finish(case.submit(&rank)).unwrap();
        case.verify(&rank);
    }
}

/// The last two calls take at least three rounds, and those between the copies are left to kernels.
fn across_hosts(setup: &Setup) {
    use Collective::*;
    let rank = Rank::new(setup.connect(), 64 << 20);
    let place =
        |(collective, count, in_place)| Placed::new(&rank, Call::new(collective, count, DataType::U8), in_place);
    let small = [(AllGather, 1, false), (Broadcast, 99, false), (AllToAll, 1001, false), (AllToAll, 64, true)];
    let cases = small.map(place);
    let group = |batch: &mut Batch| cases.iter().try_for_each(|case| batch.push(&rank.comm, &case.request(&rank)));
    // SAFETY: the buffers are in the rank's arena.
    rank.finish(unsafe { Batch::with_spare(group) }).unwrap();
    cases.iter().for_each(|case| case.verify(&rank));

    let hosts = setup.job.hosts.iter().max().unwrap() + 1;
    let long = (8 << 20) / (hosts - 1) + 77;
    for call in [(AllGather, long, true), (AllToAll, long / (rank.ranks / hosts), false)] {
        if !rank.ranks.is_multiple_of(hosts) {
            break;
        }
        rank.release_all();
        let case = place(call);
        rank.finish(case.submit(&rank)).unwrap();
        case.verify(&rank);
    }
}

/// The second host makes another call on the copy engines, and then the same call as a kernel.
fn differ_across_hosts(setup: &Setup) {
    let parent = setup.connect();
    let usual = Call::new(Collective::AllToAll, 100, DataType::I32);
    for (odd, in_place) in [(Call { count: 101, ..usual }, false), (usual, true)] {
        let rank = Rank::new(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 1 << 20);
        let is_odd = setup.job.hosts[setup.rank] == 1;
        let case = Placed::new(&rank, if is_odd { odd } else { usual }, is_odd && in_place);
        let submitted = case.submit(&rank);
        let phrases = ["all_to_all(100 x i32) on the copy engines", "ranks 1", &odd.to_string()];
        case.verify_lost(&rank, submitted, InvalidUsage, &phrases);
        setup.meet(&format!("failed-{in_place}"));
    }
}

/// Each call doubles what the one before has left, whatever its engine and stream. Rank 1 starts when rank 0 has
/// enqueued all of them.
fn among_kernels(setup: &Setup) {
    let rank = setup.join();
    let (gpu, data) = (rank.gpu.as_ref().unwrap(), rank.buffer(&[1u32; 999], true));
    let (sum, plain) = (Call::new(Collective::AllReduce, 999, DataType::U32), rank.buffer(&[0u32; 999], false));
    let other_stream = gpu.create_stream().unwrap();
    let submit = |collective, input, output, stream| {
        rank.submit_request(&Request::new(Call { collective, ..sum }, input, output, stream)).unwrap();
    };
    let eager_calls = || {
        submit(Collective::AllReduce, data, data, rank.stream);
        submit(Collective::AllReduce, data, plain, Some(other_stream));
        submit(Collective::AllReduce, plain, data, rank.stream);
        submit(Collective::Reduce, data, plain, Some(other_stream));
    };
    setup.meet("ready");
    if rank.rank == 1 {
        setup.await_post("enqueued");
    }
    eager_calls();
    setup.post("enqueued", &[]);
    rank.comm.suspend().unwrap();
    rank.comm.resume().unwrap();
    let graph = rank.capture(|| submit(Collective::AllReduce, data, data, rank.stream));
    setup.meet("captured");
    rank.replay(graph);
    eager_calls();
    rank.replay(graph);
    rank.comm.synchronize().unwrap();
    assert_eq!(rank.read::<u32>(data, 999), [1 << 8; 999]);
}

fn calls_differ(setup: &Setup) {
    use Collective::*;
    let parent = setup.connect();
    let child = || Rank::new(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 1 << 20);
    let is_odd = setup.rank == 2;
    for (collective, odd, phrase) in [
        (AllGather, (AllGather, 5000), "all_gather(5000 x i32)"),
        (AllReduce, (AllToAll, 100), "all_to_all(100 x i32)"),
        (Scatter, (AllToAllV, 100), "all_to_all_v(i32)"),
        (AllToAllV, (AllToAllV, 1), "differs in size"),
        (AllGather, (ReduceScatter, 0), "as a kernel, but rank"),
    ] {
        let (rank, (collective, count)) = (child(), if is_odd { odd } else { (collective, 100) });
        let case = Placed::new(&rank, Call::new(collective, count, DataType::I32), false);
        let submitted = case.submit(&rank);
        case.verify_lost(&rank, submitted, InvalidUsage, &["copy", phrase]);
        setup.meet(&phrase.replace(' ', "-"));
    }

    let rank = child();
    rank.reserve(usize::from(is_odd), true);
    let case = Placed::new(&rank, Call::new(AllGather, 4, DataType::I32), true);
    let submitted = case.submit(&rank);
    case.verify_lost(&rank, submitted, InvalidUsage, &["offset 16 of window 0 on rank 0", "offset 272"]);
    setup.meet("done");
}

/// Rank 0 enqueues two calls that rank 1 never makes, and then rank 1 does `instead`.
fn stand_up(setup: &Setup, kind: ErrorKind, phrases: &[&str], instead: impl FnOnce(&Rank)) {
    let rank = setup.join();
    let cases = [Collective::AllGather, Collective::AllToAll]
        .map(|collective| Placed::new(&rank, Call::new(collective, 300, DataType::F32), false));
    setup.meet("ready");
    if rank.rank == 1 {
        setup.await_post("enqueued");
        instead(&rank);
        return drop(setup.await_post("failed"));
    }
    let submitted = cases.each_ref().map(|case| case.submit(&rank));
    setup.post("enqueued", &[]);
    cases.into_iter().zip(submitted).for_each(|(case, submitted)| case.verify_lost(&rank, submitted, kind, phrases));
    setup.post("failed", &[]);
}

fn a_rank_has_left(setup: &Setup) {
    stand_up(setup, Remote, &["rank 1", "has left", "all_gather"], |rank| rank.comm.close());
}

fn timeout(setup: &Setup) {
    stand_up(setup, Timeout, &["all_gather(300 x f32)", "rank 1"], |_| ());
}

fn a_rank_dies(setup: &Setup) {
    // SAFETY: it ends this process alone.
    stand_up(setup, Remote, &["rank 1"], |_| _ = unsafe { libc::raise(libc::SIGKILL) });
}

fn abort(setup: &Setup) {
    let rank = setup.join();
    let case = Placed::new(&rank, Call::new(Collective::AllToAll, 300, DataType::U8), false);
    setup.meet("ready");
    if rank.rank == 1 {
        setup.await_post("aborted");
        let submitted = case.submit(&rank);
        return case.verify_lost(&rank, submitted, Remote, &["rank 0", "aborted"]);
    }
    case.submit(&rank).unwrap();
    std::thread::sleep(Duration::from_millis(50));
    rank.comm.abort();
    case.verify_lost(&rank, Ok(()), ErrorKind::Aborted, &["aborted"]);
    setup.post("aborted", &[]);
}

/// The kernels take over, and they need no common offset.
fn one_rank_is_unwilling(setup: &Setup) {
    let config = setup.config().copy_engines(setup.rank == 0);
    let rank = Rank::new(Communicator::new(&setup.id, setup.rank, 2, config).unwrap(), 1 << 20);
    rank.reserve(setup.rank, true);
    let case = Placed::new(&rank, Call::new(Collective::AllGather, 300, DataType::U8), false);
    rank.finish(case.submit(&rank)).unwrap();
    case.verify(&rank);
}
