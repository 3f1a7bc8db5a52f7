//! Dispatch to experts and combine.

mod case;

use case::Case;
use oxccl::ErrorKind::{InvalidArgument, InvalidUsage, Remote};
use oxccl::ExpertLayout::{ExpertMajor, Flat, RankMajor};
use oxccl::{Device, ExpertLayout, ExpertShape, F8E4M3, bf16, f16};
use oxccl_core::raw::experts::{Combine, Dispatch};
use oxccl_core::raw::{self, DataType, ExpertBuffer, ExpertWork, TokenFormat};

use crate::harness::{EVERYWHERE, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for target in EVERYWHERE {
        jobs.extend([
            Job::new("experts_results", target, 3, results),
            Job::new("experts_arguments", target, 2, arguments),
            Job::new("experts_bad_data", target, 2, bad_data),
            Job::new("experts_calls_differ", target, 3, calls_differ),
            Job::new("experts_dead_rank", target, 2, dead_rank).in_processes().killing(),
            Job::on_hosts("experts_results", target, &[0, 1, 0, 2], results),
            Job::on_hosts("experts_cross_to_a_host_once", target, &[0, 0, 1, 1, 1], cross_to_a_host_once)
                .in_processes(),
            Job::on_hosts("experts_calls_differ", target, &[0, 0, 1], calls_differ),
            Job::on_hosts("experts_bad_relay", target, &[0, 0, 1], bad_relay),
            Job::on_hosts("experts_departed_rank", target, &[0, 0, 1], departed_rank),
        ]);
    }
    for target in GPUS {
        jobs.push(Job::on_hosts("experts_in_graphs", target, &[0, 0, 1], in_graphs));
        jobs.push(
            Job::new("experts_without_peer_access", target, 2, without_peer_access).with("NCCL_P2P_DISABLE", "1"),
        );
    }
    jobs.extend([Target::Cpu, Target::Cuda].map(|target| Job::new("experts_results", target, 8, results)));
    jobs.push(Job::new("experts_results", HOST, 1, results));
    jobs.push(Job::new("experts_results", Target::Host { devices: 2, wave: 64 }, 2, results).in_processes());
    jobs.push(Job::new("experts_of_slices", Target::Cpu, 2, of_slices));
    jobs
}

fn small(ranks: usize) -> ExpertShape {
    ExpertShape { experts: 2 * ranks, top_k: 2, hidden: 128, max_tokens: 8 }
}

fn try_buffer(rank: &Rank, shape: ExpertShape, data_type: DataType) -> oxccl::Result<ExpertBuffer> {
    ExpertBuffer::new(&rank.comm, shape, data_type, rank.gpu.is_some())
}

/// A rank of a fresh communicator, with a small buffer and a case in which every rank has four tokens.
fn fresh(parent: &oxccl::Communicator, setup: &Setup, layout: ExpertLayout) -> (Rank, ExpertBuffer, Case) {
    let rank = Rank::without_window(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 1 << 20);
    let buffer = try_buffer(&rank, small(rank.ranks), DataType::Bf16).unwrap();
    let id = |random: &mut fastrand::Rng| random.i64(0..2 * rank.ranks as i64);
    let case = Case::new(buffer.plan(), (layout, TokenFormat::Plain), &vec![4; rank.ranks], &mut setup.random(), id);
    (rank, buffer, case)
}

fn issue(rank: &Rank, buffer: &mut ExpertBuffer, work: ExpertWork, is_split: bool) -> oxccl::Result<()> {
    // SAFETY: the buffers are in the arenas, which outlive their calls.
    unsafe {
        match is_split {
            true => buffer.send(&work, rank.stream).and_then(|()| buffer.receive(rank.stream)),
            false => buffer.run(&work, rank.stream),
        }
    }
}

fn dispatch(rank: &Rank, buffer: &mut ExpertBuffer, call: Dispatch) -> oxccl::Result<()> {
    rank.finish(issue(rank, buffer, ExpertWork::Dispatch(call), false))
}

fn combine(rank: &Rank, buffer: &mut ExpertBuffer, call: Combine) -> oxccl::Result<()> {
    rank.finish(issue(rank, buffer, ExpertWork::Combine(call), false))
}

/// Both calls, with no wait between them. Ranks differ in which they split.
fn step(rank: &Rank, buffer: &mut ExpertBuffer, case: &Case, turn: usize) -> Combine {
    let there = case.dispatch(rank, case.room());
    let (back, splits) = (case.combine(rank, &there), turn + rank.rank);
    issue(rank, buffer, ExpertWork::Dispatch(there), splits % 2 == 1).unwrap();
    rank.finish(issue(rank, buffer, ExpertWork::Combine(back), splits % 3 == 1)).unwrap();
    case.check_dispatch(rank, &there);
    case.check_combine(rank, &back);
    back
}

fn results(setup: &Setup) {
    let (rank, mut random) = (Rank::without_window(setup.connect(), 256 << 20), setup.random());
    // The first has several steps in a block and more rows than an outbox, and the second several tiles in a row.
    // With the second's one id, three ranks of a host write a message to each other.
    let mut shapes =
        vec![(DataType::Bf16, 5, 7, 128, 150), (DataType::F16, 1, if rank.ranks == 3 { 1 } else { 3 }, 4224, 3)];
    shapes.extend((setup.job.target == Target::Cuda).then_some((DataType::Bf16, 32, 8, 7168, 128)));
    for (data_type, rank_experts, top_k, hidden, max_tokens) in shapes {
        let shape = ExpertShape { experts: rank_experts * rank.ranks, top_k, hidden, max_tokens };
        let (mut buffer, experts) = (try_buffer(&rank, shape, data_type).unwrap(), shape.experts as i64);
        // Three layouts and four formats meet in every pair.
        for turn in 0..12 {
            let kind = (ExpertLayout::ALL[turn % 3], TokenFormat::ALL[turn % 4]);
            let count = |sender: usize| match turn {
                0 | 4 | 8 => max_tokens,
                2 => 0,
                _ => (turn + 5 * sender) % 7 * 3 % (max_tokens + 1),
            };
            let id = |random: &mut fastrand::Rng| match turn {
                4 | 6 => experts - 1,
                7 => -1,
                _ => random.i64(-1..experts),
            };
            let case = Case::new(buffer.plan(), kind, &Vec::from_iter((0..rank.ranks).map(count)), &mut random, id);
            rank.release_all();
            let batch = step(&rank, &mut buffer, &case, turn);
            if turn % 8 == 0 {
                let mut alone = case.clone();
                alone.tokens.iter_mut().for_each(|tokens| *tokens = tokens.split_off(max_tokens - 1));
                let row = |address: usize| rank.read::<u16>(address as *const u8, hidden);
                let last = batch.output + 2 * hidden * (max_tokens - 1);
                assert_eq!(row(step(&rank, &mut buffer, &alone, turn).output), row(last));
            }
        }
        rank.sum_ranks().unwrap();
    }
}

/// What this process's TCP sockets have received, as Linux counts it.
fn received_bytes() -> u64 {
    const BYTES_RECEIVED: usize = 16;
    let count = |descriptor| {
        let mut info = [0u64; BYTES_RECEIVED + 1];
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the array is that long. Any other kind of descriptor leaves it as it is.
        unsafe { libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len) };
        info[BYTES_RECEIVED]
    };
    let names = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| count(name.to_str().unwrap().parse().unwrap())).sum()
}

/// Every token has an expert on every rank, so all ranks of the other host have a row for it. The first host needs two
/// rounds, and one of its gateways has nobody to serve in the second.
fn cross_to_a_host_once(setup: &Setup) {
    let (rank, mut random) = (Rank::without_window(setup.connect(), 16 << 20), setup.random());
    let shape = ExpertShape { experts: 5, top_k: 5, hidden: 2048, max_tokens: 16 };
    let mut buffer = try_buffer(&rank, shape, DataType::Bf16).unwrap();
    let mut case = Case::new(buffer.plan(), (Flat, TokenFormat::Plain), &[16; 5], &mut random, |_| 0);
    case.tokens.iter_mut().flatten().for_each(|token| token.ids = vec![2, 0, 4, 3, 1]);
    // The first step makes the connections.
    step(&rank, &mut buffer, &case, 0);
    let there = case.dispatch(&rank, case.room());
    let back = case.combine(&rank, &there);
    let held = buffer.plan().held.iter().flatten().count();
    for (name, work, tokens) in
        [("dispatch", ExpertWork::Dispatch(there), 16 * held), ("combine", ExpertWork::Combine(back), 16)]
    {
        let before = received_bytes();
        setup.meet(&format!("before the {name}"));
        rank.finish(issue(&rank, &mut buffer, work, false)).unwrap();
        let rows = (received_bytes() - before) as usize / (2 * shape.hidden);
        assert!((tokens..tokens + 8).contains(&rows), "in the {name}, {rows} rows' worth came for {tokens} tokens");
        setup.meet(&format!("after the {name}"));
    }
    case.check_combine(&rank, &back);
}

/// A graph follows the ids that it finds at each replay, and outlives its buffer.
fn in_graphs(setup: &Setup) {
    let (rank, mut buffer, first) = fresh(&setup.connect(), setup, ExpertMajor);
    let there = first.dispatch(&rank, 4 * rank.ranks);
    let back = first.combine(&rank, &there);
    let graph = rank.capture(|| {
        issue(&rank, &mut buffer, ExpertWork::Dispatch(there), true).unwrap();
        issue(&rank, &mut buffer, ExpertWork::Combine(back), false).unwrap();
    });
    let (mut buffer, mut case) = (Some(buffer), first.clone());
    let copy = |to: usize, from: usize, bytes| rank.write(to as *mut u8, &rank.read::<u8>(from as *const u8, bytes));
    for turn in 0..3 {
        let ids = case.tokens.iter_mut().flatten().flat_map(|token| &mut token.ids);
        ids.for_each(|id| *id = (*id + 3) % (2 * rank.ranks as i64));
        let (next, rows_bytes) = (case.dispatch(&rank, there.room), 2 * there.room * 256);
        copy(there.ids, next.ids, 4 * 2 * 8);
        copy(there.output, next.output, rows_bytes);
        copy(there.sources, next.sources, 2 * there.room * 4);
        copy(back.input, case.combine(&rank, &next).input, rows_bytes);
        rank.replay(graph);
        rank.sum_ranks().unwrap();
        case.check_dispatch(&rank, &there);
        case.check_combine(&rank, &back);
        buffer.take_if(|_| turn == 1);
        // One more call, so that the next replay has the other area.
        buffer.iter_mut().for_each(|buffer| dispatch(&rank, buffer, next).unwrap());
    }
    // Once all ranks' graphs have gone, a new buffer frees the old one's window.
    let next_slot = || {
        let window = rank.register_window(there.output as *mut u8, 1).unwrap();
        raw::close_window(&rank.comm, window).unwrap();
        format!("{window:?}").split(',').next().unwrap().to_owned()
    };
    let beside_buffer = next_slot();
    // SAFETY: the graph is this rank's.
    unsafe { rank.gpu.as_ref().unwrap().destroy_graph(graph) }.unwrap();
    let mut tries = 0..1000;
    while next_slot() == beside_buffer {
        tries.next().expect("the window is freed");
        drop(ExpertBuffer::new(&rank.comm, small(rank.ranks), DataType::Bf16, true).unwrap());
    }
}

fn arguments(setup: &Setup) {
    let (rank, mut buffer, case) = fresh(&setup.connect(), setup, ExpertMajor);
    let shape = small(2);
    for (shape, data_type, phrase) in [
        (ExpertShape { experts: 5, ..shape }, DataType::Bf16, "experts is 5, but must be a multiple of 2"),
        (ExpertShape { hidden: 192, ..shape }, DataType::Bf16, "hidden is 192"),
        (ExpertShape { top_k: 33 * rank.rank + 1, ..shape }, DataType::Bf16, "on rank 1: top_k is 34"),
        (ExpertShape { max_tokens: 0, ..shape }, DataType::Bf16, "max_tokens is 0"),
        (shape, DataType::F32, "bf16 or f16"),
    ] {
        assert_fails(try_buffer(&rank, shape, data_type), InvalidArgument, &[phrase]);
    }
    let unlike = try_buffer(&rank, ExpertShape { max_tokens: 8 + rank.rank, ..shape }, DataType::Bf16);
    assert_fails(unlike, InvalidUsage, &["rank 1: top 2 of 4 experts for 9 tokens"]);

    let valid = case.dispatch(&rank, 8);
    let back = case.combine(&rank, &valid);
    for (call, phrase) in [
        (Dispatch { tokens: 9, ..valid }, "9 tokens, but the buffer is for at most 8"),
        (Dispatch { room: usize::MAX, ..valid }, "2^31 or more"),
        (Dispatch { ids: 0, ..valid }, "ids is null"),
        (Dispatch { format: TokenFormat::Quantize, output_scales: 0, ..valid }, "output_scales is null"),
        (Dispatch { input: valid.input + 1, ..valid }, "not aligned"),
        (Dispatch { counts: valid.ids, ..valid }, "ids overlaps counts"),
        (Dispatch { output_ids: valid.sources, ..valid }, "no output of ids"),
    ] {
        assert_fails(dispatch(&rank, &mut buffer, call), InvalidArgument, &["dispatch: ", phrase]);
    }
    let weighted = Combine { layout: Flat, weights: valid.weights, ..back };
    assert_fails(combine(&rank, &mut buffer, weighted), InvalidArgument, &["combine: ", "must apply the weights"]);

    // SAFETY: as in `issue`.
    unsafe {
        assert_fails(buffer.receive(rank.stream), InvalidUsage, &["has sent nothing"]);
        // A send waits for nobody, and other calls may come before its receive.
        (rank.rank == 1).then(|| setup.await_post("sent"));
        rank.finish(buffer.send(&ExpertWork::Dispatch(valid), rank.stream)).unwrap();
        setup.post("sent", &[]);
        assert_fails(combine(&rank, &mut buffer, back), InvalidUsage, &["sent but not received"]);
        rank.sum_ranks().unwrap();
        rank.finish(buffer.receive(rank.stream)).unwrap();
    }
    case.check_dispatch(&rank, &valid);
}

fn without_peer_access(setup: &Setup) {
    let rank = setup.join();
    assert_fails(try_buffer(&rank, small(2), DataType::F16), InvalidUsage, &["do not map one another's memory"]);
    rank.sum_ranks().unwrap();
}

/// Rank 1 has the flaw. The CPU refuses what it can see before it sends, and a GPU can only fail the communicator.
fn bad_data(setup: &Setup) {
    let parent = setup.connect();
    let judge = |rank: &Rank, is_refusable: bool, phrase: &str, call: &mut dyn FnMut() -> oxccl::Result<()>| {
        if is_refusable && rank.gpu.is_none() {
            (rank.rank == 1).then(|| assert_fails(call(), InvalidArgument, &[phrase]));
            return rank.sum_ranks().unwrap();
        }
        assert_fails(call().and_then(|()| rank.sum_ranks()), InvalidUsage, &[phrase]);
    };
    for id in [4, -2, i64::MIN, 1 << 32] {
        let (rank, mut buffer, mut case) = fresh(&parent, setup, ExpertMajor);
        case.tokens[1][3].ids[1] = id;
        let call = case.dispatch(&rank, 8);
        judge(&rank, true, &format!("token 3 has id {id},"), &mut || dispatch(&rank, &mut buffer, call));
        assert!(rank.gpu.is_none() || rank.read::<i32>(call.counts as *const u8, 2) == [0, 0]);
    }
    for layout in [ExpertMajor, RankMajor] {
        let (rank, mut buffer, mut case) = fresh(&parent, setup, layout);
        case.tokens.iter_mut().flatten().for_each(|token| token.ids = vec![3, 2]);
        let call = case.dispatch(&rank, 3);
        judge(&rank, false, "that has room for 3, on rank 1", &mut || dispatch(&rank, &mut buffer, call));
        assert_eq!(rank.read::<u8>((call.output + 2 * 3 * 256) as *const u8, 16), [0x5a; 16]);
    }
    // The tag, a run, the ids' slots and the lists of rows.
    for part in 0..4 {
        let (rank, mut buffer, case) = fresh(&parent, setup, Flat);
        let (there, route) = (case.dispatch(&rank, 8), buffer.plan().route(Flat));
        dispatch(&rank, &mut buffer, there).unwrap();
        setup.meet(&format!("dispatched {part}"));
        let words = [1..2, 4..5, route.slots..route.lists, route.lists..route.len][part].clone();
        (rank.rank == 1).then(|| rank.write((there.route + 4 * words.start) as *mut u8, &vec![1 << 30; words.len()]));
        let back = case.combine(&rank, &there);
        judge(&rank, part != 2, "the route is not that of a dispatch", &mut || combine(&rank, &mut buffer, back));
    }
    let (rank, mut buffer, case) = fresh(&parent, setup, Flat);
    let calls = [(); 2].map(|()| case.dispatch(&rank, 8));
    calls.iter().for_each(|&call| dispatch(&rank, &mut buffer, call).unwrap());
    setup.meet("dispatched twice");
    let back = case.combine(&rank, &calls[rank.rank]);
    judge(&rank, false, "has given the route of another dispatch", &mut || combine(&rank, &mut buffer, back));
    assert!(rank.gpu.is_none() || rank.read::<bf16>(back.output as *const u8, 4 * 128).iter().all(|it| it.is_nan()));
}

/// The gateways' routes are wrong in a held sender's number of slots, and then in its rows.
fn bad_relay(setup: &Setup) {
    let parent = setup.connect();
    for first in 0..2 {
        let (rank, mut buffer, case) = fresh(&parent, setup, Flat);
        let (there, route) = (case.dispatch(&rank, 12), buffer.plan().route(Flat));
        dispatch(&rank, &mut buffer, there).unwrap();
        setup.meet(&format!("dispatched {first}"));
        for table in (route.held..route.len).step_by(route.held_len) {
            rank.write((there.route + 4 * (table + first)) as *mut u8, &vec![1 << 30; route.held_len - first]);
        }
        let outcome = combine(&rank, &mut buffer, case.combine(&rank, &there)).and_then(|()| rank.sum_ranks());
        assert_fails(outcome, InvalidUsage, &["the route is not that of a dispatch"]);
        setup.meet(&format!("failed {first}"));
    }
}

fn calls_differ(setup: &Setup) {
    let parent = setup.connect();
    for odd in ["dispatch(flat, fp8, buffer 1)", "combine(flat, buffer 1)", "all_reduce(sum, 5 x u32)"] {
        let (rank, mut buffer, mut case) = fresh(&parent, setup, Flat);
        let there = case.dispatch(&rank, 12);
        dispatch(&rank, &mut buffer, there).unwrap();
        setup.meet(odd);
        let outcome = match &odd[..1] {
            _ if rank.rank != 2 => dispatch(&rank, &mut buffer, there),
            "d" => {
                case.format = TokenFormat::Quantize;
                dispatch(&rank, &mut buffer, case.dispatch(&rank, 12))
            }
            "c" => combine(&rank, &mut buffer, case.combine(&rank, &there)),
            _ => rank.sum_ranks(),
        };
        assert_fails(outcome, InvalidUsage, &["call 2 on", "dispatch(flat, buffer 1)", odd]);
        setup.meet(&format!("after {odd}"));
    }
}

/// The last rank goes in this way between a dispatch and its combine, or before a second dispatch.
fn lose_a_rank(setup: &Setup, combines: bool, go: fn()) {
    let (rank, mut buffer, case) = fresh(&setup.connect(), setup, ExpertMajor);
    let there = case.dispatch(&rank, 12);
    dispatch(&rank, &mut buffer, there).unwrap();
    setup.meet("dispatched");
    if rank.rank == rank.ranks - 1 {
        return go();
    }
    let outcome = match combines {
        true => combine(&rank, &mut buffer, case.combine(&rank, &there)),
        false => dispatch(&rank, &mut buffer, there),
    };
    assert_eq!(assert_fails(outcome, Remote, &[]).ranks(), [rank.ranks - 1]);
}

fn dead_rank(setup: &Setup) {
    // SAFETY: the process ends itself.
    lose_a_rank(setup, true, || _ = unsafe { libc::raise(libc::SIGKILL) });
}

fn departed_rank(setup: &Setup) {
    lose_a_rank(setup, false, || {});
}

fn of_slices(setup: &Setup) {
    use oxccl::{Collectives, Combine, Dispatch};
    let comm = setup.connect();
    let mut buffer = comm.expert_buffer::<f16>(small(2), Device::Cpu).unwrap();
    let (tokens, ids, weights) = ([f16::from_f32(7.0 + 7.0 * comm.rank() as f32); 128], [3i64, 0], [0.5f32, 0.25]);
    let (mut rows, mut scales) = ([F8E4M3::ZERO; 2 * 128], [0f32; 2]);
    let (mut own_ids, mut own_weights, mut sources) = ([9i64; 4], [9f32; 4], [9; 2]);
    let (mut counts, mut route) = ([0; 2], vec![0; buffer.route_len(Flat)]);
    let call = Dispatch::quantizing(Flat, &tokens, &ids, (&mut rows, &mut scales), &mut counts, &mut route);
    let call = call.ids_to(&mut own_ids).weights_to(&weights, &mut own_weights).sources_to(&mut sources);
    buffer.run_around(call, || comm.barrier()).unwrap().unwrap();
    assert_eq!((rows[200].to_f32(), scales, counts, sources), (448.0, [1.0 / 64.0, 1.0 / 32.0], [1, 1], [0, 8]));
    let expected = [([-1, 0, -1, 0], [0.0, 0.25, 0.0, 0.25]), ([1, -1, 1, -1], [0.5, 0.0, 0.5, 0.0])];
    assert_eq!((own_ids, own_weights), expected[comm.rank()]);

    let (results, mut output) = ([f16::from_f32(1.0 + comm.rank() as f32); 2 * 128], [f16::ZERO; 128]);
    let refused = buffer.run(Combine::new(Flat, &results, &route[1..], &mut output));
    assert_fails(refused, InvalidArgument, &["combine: route has"]);
    buffer.run(Combine::new(Flat, &results, &route, &mut output)).unwrap();
    assert_eq!(output, [f16::from_f32(3.0); 128]);
}
