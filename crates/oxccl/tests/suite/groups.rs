//! Groups: one launch whatever their mix, with transfers that progress beside everything else.

use oxccl::ErrorKind::InvalidUsage;
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Request};

use crate::case::{Case, Placed};
use crate::failures;
use crate::harness::{EVERYWHERE, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    let mut add = |name: &str, target, scenario: fn(&Setup)| {
        jobs.push(Job::new(&format!("groups::{name}"), target, 3, scenario));
        jobs.push(Job::on_hosts(&format!("groups::{name}"), target, &[0, 1, 0], scenario));
    };
    for target in EVERYWHERE {
        add("many_small_calls", target, many_small_calls);
        add("transfers_are_grouped_differently", target, transfers_are_grouped_differently);
        add("collectives_are_grouped_differently", target, collectives_are_grouped_differently);
        add("overlapping_transfers_hold_nothing_back", target, overlapping_transfers_hold_nothing_back);
        add("calls_overlap_on_one_rank", target, calls_overlap_on_one_rank);
        add("dependent_calls_keep_their_order", target, dependent_calls_keep_their_order);
    }
    GPUS.into_iter().for_each(|target| add("in_graphs", target, in_graphs));
    jobs.extend(GPUS.into_iter().flat_map(|target| {
        [2, 3].map(|ranks| Job::new("groups::calls_of_two_kinds", target, ranks, calls_of_two_kinds))
    }));
    let through_host =
        |target| Job::new("groups::through_host", target, 2, calls_of_two_kinds).with("NCCL_P2P_DISABLE", "1");
    jobs.extend(GPUS.map(through_host));
    let ring = |target| Job::on_hosts("groups::a_ring_of_transfers", target, &[0, 0, 1, 1], a_ring_of_transfers);
    jobs.extend(EVERYWHERE.map(ring));
    let with_many_peers =
        |target| Job::on_hosts("groups::all_peers_progress", target, crate::hosts::EIGHTEEN, all_peers_progress);
    jobs.extend([Target::Cpu, HOST].map(with_many_peers));
    jobs
}

pub fn run_group(rank: &Rank, cases: &[Placed], transfers: &[Request]) -> oxccl::Result<()> {
    let fill = |batch: &mut Batch| {
        cases.iter().try_for_each(|case| case.push(rank, batch))?;
        transfers.iter().try_for_each(|request| batch.push(&rank.comm, request))
    };
    // SAFETY: the buffers are in the rank's arenas.
    unsafe { Batch::with_spare(fill) }
}

fn small_cases(rank: &Rank, random: &mut fastrand::Rng, calls: usize) -> Vec<Placed> {
    // Data that goes to a root and data that comes from the same root would keep a group's calls apart.
    let place = |_| {
        let mut case = Case::random(random, rank.ranks, 2000);
        case.call.root = match case.call.collective {
            Collective::Reduce | Collective::Gather => case.call.root.max(1),
            _ => 0,
        };
        case.place(rank)
    };
    (0..calls).map(place).collect()
}

fn all_reduce(rank: &Rank, count: usize) -> Placed {
    Case { call: Call::new(Collective::AllReduce, count, DataType::U32), data_seed: 1, placement_seed: 1 }.place(rank)
}

pub fn transfer(rank: &Rank, collective: Collective, peer: usize, content: &[u32]) -> Request {
    let (call, buffer) =
        (Call { root: peer, ..Call::new(collective, content.len(), DataType::U32) }, rank.buffer(content, false));
    Request::new(call, buffer, buffer, rank.stream)
}

/// The descriptions of these fit in a kernel's argument, in a block's shared memory, and in neither.
fn many_small_calls(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    for calls in [4, 30, 400] {
        rank.release_all();
        let (cases, before) =
            (small_cases(&rank, &mut random, calls), rank.gpu.as_ref().map(|_| raw::launched_blocks(&rank.comm)));
        rank.finish(run_group(&rank, &cases, &[])).unwrap();
        cases.iter().for_each(|case| case.verify(&rank));
        if let Some(before) = before {
            let one_launch = raw::gpu_of(&rank.comm).unwrap().info().multiprocessors.min(64);
            assert!((raw::launched_blocks(&rank.comm) - before) as usize <= one_launch);
        }
    }
}

/// The hand-written code takes these. It joins the small calls of each kind, and gives the large ones some channels each.
fn calls_of_two_kinds(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    for (calls, most) in [(2, 9), (7, 300), (5, 40_000), (300, 20), (30, 9000)].repeat(3) {
        rank.release_all();
        let kinds = [(); 2].map(|()| Case::random(&mut random, rank.ranks, 2000));
        let place = |number: usize| {
            let kind = kinds[usize::from(number % 4 == 1)].call;
            let call =
                Call { count: if kind.collective == Collective::Barrier { 0 } else { random.usize(..most) }, ..kind };
            Case { call, data_seed: random.u64(..), placement_seed: random.u64(..) }.place(&rank)
        };
        let cases: Vec<_> = (0..calls).map(place).collect();
        rank.finish(run_group(&rank, &cases, &[])).unwrap();
        cases.iter().for_each(|case| case.verify(&rank));
    }
}

fn in_graphs(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    let mut groups = [3, 60].map(|calls| small_cases(&rank, &mut random, calls));
    // A graph keeps the scalars that it was captured with.
    groups.iter_mut().for_each(|cases| cases.retain(|it| it.case.call.op != raw::Op::ScaledSum));
    let graph = rank.capture(|| groups.iter().for_each(|cases| run_group(&rank, cases, &[]).unwrap()));
    for seed in 1..4 {
        // An eager group's description must not take the place of the graph's.
        let eager = small_cases(&rank, &mut random, 60);
        groups.iter_mut().flatten().for_each(|case| case.refill(&rank, seed));
        run_group(&rank, &eager, &[]).unwrap();
        rank.replay(graph);
        rank.finish(Ok(())).unwrap();
        groups.iter().flatten().chain(&eager).for_each(|case| case.verify(&rank));
    }
    // SAFETY: the graph is this rank's, and its replays are done.
    unsafe { rank.gpu.as_ref().unwrap().destroy_graph(graph) }.unwrap();
}

/// Rank 0 has its sends in one group with the collectives. The others take them one by one, before they call those.
fn transfers_are_grouped_differently(setup: &Setup) {
    let rank = setup.join();
    for (collectives, count, messages, length) in
        [(1, 8, 2, 300_000), (1, 200_000, 90, 9), (2, 8, 1, 300_000), (2, 200_000, 3, 70)]
    {
        rank.release_all();
        let cases: Vec<_> = (0..collectives).map(|_| all_reduce(&rank, count)).collect();
        let content = |message: u32| (message..message + length).collect::<Vec<_>>();
        let to_all = |message| (1..rank.ranks).map(move |peer| (message, peer));
        let (sends, receives): (Vec<_>, Vec<_>) = match rank.rank {
            0 => (
                (0..messages)
                    .flat_map(to_all)
                    .map(|(message, peer)| transfer(&rank, Collective::Send, peer, &content(message)))
                    .collect(),
                vec![],
            ),
            _ => (
                vec![],
                (0..messages).map(|_| transfer(&rank, Collective::Recv, 0, &vec![0; length as usize])).collect(),
            ),
        };
        receives.iter().for_each(|request| rank.submit_request(request).unwrap());
        rank.finish(run_group(&rank, &cases, &sends)).unwrap();
        cases.iter().for_each(|case| case.verify(&rank));
        assert!(
            (0..).zip(&receives).all(|(message, it)| rank.read::<u32>(it.output, length as usize) == content(message))
        );
    }
}

fn collectives_are_grouped_differently(setup: &Setup) {
    let parent = setup.connect();
    for (odd_rank, cut) in [(1, 1), (2, 2)] {
        let rank = failures::child(&parent, setup);
        rank.sum_ranks().unwrap();
        let cases = [5, 6, 6].map(|count| all_reduce(&rank, count));
        failures::parent_barrier(&parent);
        let outcome = rank.finish(run_group(&rank, &cases[..if rank.rank == odd_rank { cut } else { 3 }], &[]));
        let own = if rank.rank == odd_rank { "all_reduce(sum, 5 x u32)" } else { "all_reduce(sum, 6 x u32), 2 times" };
        let error = assert_fails(
            outcome,
            InvalidUsage,
            &["call 2 on communicator \"test\" differs", "a group of 3 collectives", own],
        );
        assert_eq!(error.ranks(), [odd_rank]);
        cases[0].verify_failed(&rank);
        failures::parent_barrier(&parent);
    }
}

fn dependent_calls_keep_their_order(setup: &Setup) {
    let rank = setup.join();
    let data = rank.buffer(&[1u32; 100], false);
    let sum = Request::new(Call::new(Collective::AllReduce, 100, DataType::U32), data, data, rank.stream);
    rank.finish(run_group(&rank, &[], &[sum; 3])).unwrap();
    assert_eq!(rank.read::<u32>(data, 100), [27; 100]);
}

/// Rank 0 drops two messages in one buffer, beside a collective that rank 1 calls only once it has sent them.
fn overlapping_transfers_hold_nothing_back(setup: &Setup) {
    let rank = setup.join();
    let (cases, content) = ([all_reduce(&rank, 8)], vec![7; 2 << 20]);
    let mut transfers = Vec::new();
    match rank.rank {
        0 => transfers = vec![transfer(&rank, Collective::Recv, 1, &vec![0; content.len()]); 2],
        1 => [transfer(&rank, Collective::Send, 0, &content); 2].iter().for_each(|it| rank.submit_request(it).unwrap()),
        _ => {}
    }
    rank.finish(run_group(&rank, &cases, &transfers)).unwrap();
    cases[0].verify(&rank);
    assert!(transfers.iter().all(|it| rank.read::<u32>(it.output, content.len()) == content));
}

fn calls_overlap_on_one_rank(setup: &Setup) {
    let rank = setup.join();
    let [input, sum, output] = [1u32, 0, 0].map(|value| rank.buffer(&[value; 100], false));
    let request = |collective, from, to| Request::new(Call::new(collective, 100, DataType::U32), from, to, rank.stream);
    // Only the root has the sum, so only there does the broadcast depend on it.
    let calls = [request(Collective::Reduce, input, sum), request(Collective::Broadcast, sum, output)];
    rank.finish(run_group(&rank, &[], &calls)).unwrap();
    assert_eq!(rank.read::<u32>(output, 100), [3; 100]);

    // Here the others cannot know, and they have not waited to hear.
    let second_input = if rank.rank == 0 { sum } else { input };
    let calls = [request(Collective::AllReduce, input, sum), request(Collective::AllReduce, second_input, output)];
    setup.meet("ready");
    assert_fails(rank.finish(run_group(&rank, &[], &calls)), InvalidUsage, &["one of them writes what another uses"]);
}

/// At the edge of a host, a rank has one peer on it and one beyond, and each connection is first used by one side alone.
fn a_ring_of_transfers(setup: &Setup) {
    let rank = Rank::without_window(setup.connect(), 8 << 20);
    let [next, last] = [1, rank.ranks - 1].map(|distance| (rank.rank + distance) % rank.ranks);
    for length in [256, 16 << 10, 128 << 10, 512 << 10] {
        rank.release_all();
        let send = transfer(&rank, Collective::Send, next, &vec![rank.rank as u32; length]);
        let receive = transfer(&rank, Collective::Recv, last, &vec![u32::MAX; length]);
        rank.finish((0..5).try_for_each(|_| run_group(&rank, &[], &[send, receive]))).unwrap();
        assert!(rank.read::<u32>(receive.output, length) == vec![last as u32; length]);
    }
}

/// Rank 0 receives from all in one group. They send in turn, from the farthest to the nearest and then the other way.
fn all_peers_progress(setup: &Setup) {
    const LENGTH: usize = 20_000;
    let rank = Rank::without_window(setup.connect(), 4 << 20);
    for turns in [(1..rank.ranks).rev().collect::<Vec<_>>(), (1..rank.ranks).collect()] {
        rank.release_all();
        let Some(turn) = turns.iter().position(|&it| it == rank.rank) else {
            let receives: Vec<_> =
                (1..rank.ranks).map(|peer| transfer(&rank, Collective::Recv, peer, &[0; LENGTH])).collect();
            rank.finish(run_group(&rank, &[], &receives)).unwrap();
            assert!((1..).zip(&receives).all(|(peer, it)| rank.read::<u32>(it.output, LENGTH) == [peer; LENGTH]));
            continue;
        };
        let before = turn.checked_sub(1).map(|turn| transfer(&rank, Collective::Recv, turns[turn], &[0]));
        let after = turns.get(turn + 1).map(|&next| transfer(&rank, Collective::Send, next, &[0]));
        let own = transfer(&rank, Collective::Send, 0, &[rank.rank as u32; LENGTH]);
        rank.finish([before, Some(own), after].iter().flatten().try_for_each(|it| rank.submit_request(it))).unwrap();
    }
}
