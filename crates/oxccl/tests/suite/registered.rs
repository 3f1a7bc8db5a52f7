//! Buffers that one rank registers by itself.

use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind};
use oxccl_core::raw::driver::hip::Version;
use oxccl_core::raw::{self, Batch, BufferId, Call, Collective, DataType, Request};

use crate::case::Case;
use crate::harness::{EVERYWHERE, Ending, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};
use crate::results::most_bytes;

pub fn jobs() -> Vec<Job> {
    let job = |name: &str, target, ranks, scenario| Job::new(&format!("registered_{name}"), target, ranks, scenario);
    let mut jobs = Vec::from(EVERYWHERE.map(|target| job("results", target, 3, results).in_processes()));
    for target in GPUS {
        jobs.extend([
            job("calls_are_zero_copy", target, 3, calls_are_zero_copy).in_processes(),
            job("calls_are_zero_copy", target, 2, calls_are_zero_copy),
            job("a_reused_address_is_staged", target, 2, a_reused_address_is_staged).in_processes(),
            job("while_a_kernel_waits", target, 2, while_a_kernel_waits).in_processes(),
            job("calls_outlast_it", target, 2, calls_outlast_it).in_processes(),
            job("at_an_abort", target, 2, at_an_abort).in_processes(),
            Job::new("a_window_outlasts_an_exit", target, 2, a_window_outlasts_an_exit)
                .in_processes()
                .abandoning_a_kernel(),
            job("is_no_window", target, 2, is_no_window)
                .in_processes()
                .with("NCCL_CTA_POLICY", "ZERO")
                .with("NCCL_DEBUG", "INFO")
                .judged_by(|ending| said(ending, "its output is not in a window", 2)),
        ]);
    }
    jobs.extend([
        job("calls_are_zero_copy", Target::Host { devices: 2, wave: 64 }, 2, calls_are_zero_copy).in_processes(),
        job("results", Target::Host { devices: 2, wave: 64 }, 2, results).in_processes().on_rocm(Version(6, 2)),
        job("results_over_gin", HOST, 2, results).with("NCCL_ALGO", "GIN"),
        job("results_through_host", HOST, 2, results).with("NCCL_P2P_DISABLE", "1"),
        Job::on_hosts("registered_results", HOST, &[0, 0, 1], results),
        job("beside_a_waiting_call", HOST, 2, beside_a_waiting_call).in_processes(),
        job("falls_back", HOST, 2, falls_back)
            .in_processes()
            .with("NCCL_DEBUG", "INFO")
            .judged_by(|ending| said(ending, "are staged: rank 1 gave no answer within 2s", 1)),
    ]);
    jobs
}

fn said(ending: &Ending, phrase: &str, times: usize) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches(phrase).count(), times, "{phrase}");
}

fn register_buffer(comm: &Communicator, start: *mut u8, bytes: usize) -> oxccl::Result<Result<BufferId, String>> {
    // SAFETY: the tests register memory of their own.
    unsafe { raw::register_buffer(comm, start, bytes) }
}

/// Elements in a segment that is too long for packets.
pub const COUNT: usize = 1 << 20;
pub const MAPPED: u32 = 1;
pub const OWN: u32 = 100;

/// Memory that tells whether peers read it where they have mapped it: after [`Self::diverge`] they find [`MAPPED`]
/// there, while its owner, and so staging, finds [`OWN`]. It lasts until the process ends.
pub struct Telltale {
    pub start: *mut u8,
    bytes: usize,
}

impl Telltale {
    /// No other allocation is as long, so [`Self::await_mappings`] can tell it.
    pub const BYTES: usize = 14 << 20;

    pub fn new(rank: &Rank) -> Self {
        Self::in_pieces(rank, 1)
    }

    /// That many mappings, side by side.
    pub fn in_pieces(rank: &Rank, pieces: usize) -> Self {
        let start = rank.gpu.as_ref().unwrap().reserve(pieces * Self::BYTES).unwrap();
        let telltale = Self { start: start as *mut u8, bytes: pieces * Self::BYTES };
        telltale.back(rank, MAPPED);
        telltale
    }

    fn pieces(&self) -> impl Iterator<Item = u64> {
        (self.start as u64..self.start as u64 + self.bytes as u64).step_by(Self::BYTES)
    }

    fn back(&self, rank: &Rank, content: u32) {
        let gpu = rank.gpu.as_ref().unwrap();
        for piece in self.pieces() {
            let physical = gpu.create_physical(Self::BYTES).unwrap();
            // SAFETY: the addresses are reserved and empty, and the mapping keeps the memory.
            unsafe { gpu.map(piece, Self::BYTES, physical).and_then(|()| gpu.release(physical)) }.unwrap();
        }
        rank.write(self.start, &vec![content; self.bytes / 4]);
    }

    pub fn diverge(&self, rank: &Rank) {
        BufferId::trust_addresses();
        self.replace(rank);
    }

    /// As if it were freed, and another allocation got its address.
    pub fn replace(&self, rank: &Rank) {
        // SAFETY: each is one whole mapping, which no call of this rank's is using.
        self.pieces().for_each(|piece| unsafe { rank.gpu.as_ref().unwrap().unmap(piece, Self::BYTES) }.unwrap());
        self.back(rank, OWN);
    }

    fn register(&self, rank: &Rank, offset: usize, bytes: usize) -> BufferId {
        register_buffer(&rank.comm, self.start.wrapping_add(offset), bytes).unwrap().unwrap()
    }

    /// On the test driver: waits until this process maps that many telltales.
    pub fn await_mappings(setup: &Setup, count: usize) {
        let is_one = |line: &&str| {
            let mut ends = line.split([' ', '-']).map(|end| usize::from_str_radix(end, 16).unwrap());
            line.contains("oxccl-host-device") && ends.next().unwrap() + Self::BYTES == ends.next().unwrap()
        };
        let (mapped, started) =
            (|| std::fs::read_to_string("/proc/self/maps").unwrap().lines().filter(is_one).count(), Instant::now());
        while setup.job.target != Target::Cuda && mapped() != count {
            assert!(started.elapsed() < Duration::from_secs(20), "{} are mapped, not {count}", mapped());
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn transfer(collective: Collective, peer: usize) -> Call {
    Call { root: peer, ..Call::new(collective, COUNT, DataType::U32) }
}

#[track_caller]
pub fn assert_holds(rank: &Rank, output: *const u8, expected: u32) {
    assert_eq!(rank.read::<u32>(output, COUNT).into_iter().find(|&found| found != expected), None, "not {expected}");
}

fn receive(rank: &Rank, peer: usize, expected: u32) {
    let output = rank.reserve(4 * COUNT, false);
    rank.run(transfer(Collective::Recv, peer), output, output).unwrap();
    assert_holds(rank, output, expected);
}

/// The program frees a buffer, and then a window, without deregistering it.
fn a_reused_address_is_staged(setup: &Setup) {
    let rank = setup.join();
    for is_window in [false, true] {
        let telltale = Telltale::new(&rank);
        match is_window {
            true => drop(rank.register_window(telltale.start, telltale.bytes).unwrap()),
            false => drop(telltale.register(&rank, 0, telltale.bytes)),
        }
        let (call, output) = (Call::new(Collective::AllReduce, COUNT, DataType::U32), rank.reserve(4 * COUNT, true));
        rank.run(call, telltale.start, output).unwrap();
        assert_holds(&rank, output, 2 * MAPPED);
        setup.meet(&format!("used-{is_window}"));
        if rank.rank == 0 {
            telltale.replace(&rank);
        }
        setup.meet(&format!("replaced-{is_window}"));
        rank.run(call, telltale.start, output).unwrap();
        assert_holds(&rank, output, OWN + MAPPED);
        match rank.rank {
            0 => rank.run(transfer(Collective::Send, 1), telltale.start, telltale.start).unwrap(),
            _ => receive(&rank, 0, OWN),
        }
    }
}

/// Random calls on windows and registered buffers, before and after a suspension, which end with the communicator.
fn results(setup: &Setup) {
    const ARENA: usize = 64 << 20;
    let (rank, mut random) = (Rank::new(setup.connect(), ARENA), setup.random());
    let obstacle = match setup.job.target {
        Target::Cpu => Some("host memory is shared only as a window"),
        _ if setup.job.hosts.iter().filter(|&&host| host == setup.job.hosts[setup.rank]).count() == 1 => {
            Some("the communicator has one rank on this host")
        }
        _ => setup.job.name.contains("through_host").then_some("the GPUs do not map one another's memory"),
    };
    for _ in 0..2 {
        rank.release_all();
        let id = register_buffer(&rank.comm, rank.reserve(0, false), ARENA).unwrap();
        assert_eq!(id.err().as_deref(), obstacle);
        setup.meet("registered");
        rank.comm.suspend().unwrap();
        rank.comm.resume().unwrap();
        for _ in 0..15 {
            rank.release_all();
            let case = Case::random(&mut random, rank.ranks, 2 * most_bytes(setup)).place(&rank);
            rank.finish(case.submit(&rank)).unwrap();
            case.verify(&rank);
        }
    }
}

fn calls_are_zero_copy(setup: &Setup) {
    let rank = setup.join();
    let (telltale, output, ranks) = (Telltale::new(&rank), rank.reserve(4 * COUNT, false), rank.ranks);
    // Ranks differ in when, where and how often they register, and wait for one another outside the library.
    let (offset, bytes) = (4096 * rank.rank + 16, 4 * COUNT * ranks);
    if let Some(earlier) = rank.rank.checked_sub(1) {
        setup.await_post(&format!("registered-{earlier}"));
    }
    let ids: Vec<_> =
        (0..rank.rank + 2).map(|more| telltale.register(&rank, offset - 4 * more, bytes + 4 * more)).collect();
    let [twice, _too_short] = [bytes, bytes - 4].map(|bytes| telltale.register(&rank, offset, bytes));
    setup.meet("registered");
    telltale.diverge(&rank);
    setup.meet("diverged");

    let input = telltale.start.wrapping_add(offset);
    let sum_is = |expected| {
        rank.run(Call::new(Collective::ReduceScatter, COUNT, DataType::U32), input, output).unwrap();
        assert_holds(&rank, output, expected);
    };
    let (next, previous) = ((rank.rank + 1) % ranks, (rank.rank + ranks - 1) % ranks);
    // Only the registrations that hold the whole input hold its last segment.
    let last_segment = input.wrapping_add(bytes - 4 * COUNT);
    let ring_gives = |expected| {
        let calls = [transfer(Collective::Send, next), transfer(Collective::Recv, previous)];
        let push =
            |batch: &mut Batch, call| batch.push(&rank.comm, &Request::new(call, last_segment, output, rank.stream));
        // SAFETY: the buffers outlive the calls.
        rank.finish(unsafe { Batch::with_spare(|batch| calls.into_iter().try_for_each(|call| push(batch, call))) })
            .unwrap();
        assert_holds(&rank, output, expected);
    };
    let zero_copy_sum = OWN + (ranks as u32 - 1) * MAPPED;
    sum_is(zero_copy_sum);
    ring_gives(MAPPED);

    ids.into_iter().for_each(|id| raw::deregister_buffer(&rank.comm, id).unwrap());
    sum_is(zero_copy_sum);
    if rank.rank == 0 {
        raw::deregister_buffer(&rank.comm, twice).unwrap();
        assert_fails(raw::deregister_buffer(&rank.comm, twice), ErrorKind::InvalidArgument, &["not registered"]);
    }
    sum_is(ranks as u32 * OWN);
    ring_gives(if previous == 0 { OWN } else { MAPPED });
}

/// Rank 1 maps one buffer and unmaps another while its kernel waits, and registers one itself.
fn while_a_kernel_waits(setup: &Setup) {
    let rank = setup.join();
    if rank.rank == 1 {
        let output = rank.reserve(4 * COUNT, false);
        rank.submit(transfer(Collective::Recv, 0), output, output).unwrap();
        register_buffer(&rank.comm, output, 4 * COUNT).unwrap().unwrap();
        setup.post("waiting", &[]);
        setup.await_post("sent");
        return assert_holds(&rank, output, MAPPED);
    }
    let telltale = Telltale::new(&rank);
    setup.await_post("waiting");
    raw::deregister_buffer(&rank.comm, telltale.register(&rank, 0, 4)).unwrap();
    std::thread::sleep(Duration::from_millis(100));
    telltale.register(&rank, 0, 4 * COUNT);
    telltale.diverge(&rank);
    rank.run(transfer(Collective::Send, 1), telltale.start, telltale.start).unwrap();
    setup.post("sent", &[]);
}

/// Rank 0 deregisters with a send enqueued, and then with one in a graph. Rank 1 unmaps after each, and not before.
fn calls_outlast_it(setup: &Setup) {
    let rank = setup.join();
    for round in ["eager", "captured"] {
        let [deregistered, unmapped] = ["deregistered", "unmapped"].map(|event| format!("{round}-{event}"));
        if rank.rank == 1 {
            setup.await_post(&deregistered);
            std::thread::sleep(Duration::from_millis(200));
            Telltale::await_mappings(setup, 1);
            receive(&rank, 0, MAPPED);
            Telltale::await_mappings(setup, 0);
            setup.post(&unmapped, &[]);
            continue;
        }
        let telltale = Telltale::new(&rank);
        let [unused, used] = [4, 4 * COUNT].map(|bytes| telltale.register(&rank, 0, bytes));
        telltale.diverge(&rank);
        let send = || rank.submit(transfer(Collective::Send, 1), telltale.start, telltale.start).unwrap();
        let graph = (round == "captured").then(|| rank.capture(send));
        graph.is_none().then(send);
        [unused, used].into_iter().for_each(|id| raw::deregister_buffer(&rank.comm, id).unwrap());
        setup.post(&deregistered, &[]);
        if let Some(graph) = graph {
            rank.replay(graph);
            // SAFETY: the graph is this rank's, and is not used again.
            unsafe { rank.gpu.as_ref().unwrap().destroy_graph(graph) }.unwrap();
        }
        rank.finish(Ok(())).unwrap();
        setup.await_post(&unmapped);
    }
}

/// Rank 1 unmaps its peer's buffer while one of its own, deregistered, still waits for a call.
fn beside_a_waiting_call(setup: &Setup) {
    let rank = setup.join();
    if rank.rank == 0 {
        setup.await_post("waiting");
        raw::deregister_buffer(&rank.comm, Telltale::new(&rank).register(&rank, 0, 4)).unwrap();
        setup.post("deregistered", &[]);
        setup.await_post("unmapped");
        return receive(&rank, 1, OWN);
    }
    let input = rank.buffer(&vec![OWN; COUNT], false);
    let id = register_buffer(&rank.comm, input, 4 * COUNT).unwrap().unwrap();
    rank.submit(transfer(Collective::Send, 0), input, input).unwrap();
    raw::deregister_buffer(&rank.comm, id).unwrap();
    setup.post("waiting", &[]);
    setup.await_post("deregistered");
    Telltale::await_mappings(setup, 0);
    setup.post("unmapped", &[]);
    rank.finish(Ok(())).unwrap();
}

/// Rank 0 has offered its part of a window when it exits. Rank 1 has deregistered its own, and reads the offer later.
fn a_window_outlasts_an_exit(setup: &Setup) {
    let rank = setup.join();
    let telltale = Telltale::new(&rank);
    let window = rank.register_window(telltale.start, telltale.bytes).unwrap();
    if rank.rank == 0 {
        rank.submit(transfer(Collective::Send, 1), telltale.start, telltale.start).unwrap();
        std::thread::sleep(Duration::from_millis(500));
        setup.post("exiting", &[]);
        std::process::exit(0);
    }
    raw::close_window(&rank.comm, window).unwrap();
    setup.await_post("exiting");
    std::thread::sleep(Duration::from_millis(300));
    let output = rank.reserve(4 * COUNT, false);
    // On a busy machine, the offer may not have been made.
    match rank.run(transfer(Collective::Recv, 0), output, output) {
        Ok(()) => assert_holds(&rank, output, MAPPED),
        failed => _ = assert_fails(failed, ErrorKind::Remote, &["left"]),
    }
}

/// Rank 0 has offered its buffer when it aborts, so rank 1's kernel may still read it.
fn at_an_abort(setup: &Setup) {
    let rank = setup.join();
    if rank.rank == 0 {
        let telltale = Telltale::new(&rank);
        let id = telltale.register(&rank, 0, 4 * COUNT);
        rank.submit(transfer(Collective::Send, 1), telltale.start, telltale.start).unwrap();
        rank.comm.abort();
        raw::deregister_buffer(&rank.comm, id).unwrap();
        assert!(register_buffer(&rank.comm, telltale.start, 4).is_err());
        return setup.post("aborted", &[]);
    }
    setup.await_post("aborted");
    std::thread::sleep(Duration::from_millis(200));
    Telltale::await_mappings(setup, 1);
    let reason = register_buffer(&rank.comm, rank.reserve(4, false), 4).unwrap().unwrap_err();
    assert!(reason.contains("aborted"), "{reason}");
    rank.comm.abort();
    Telltale::await_mappings(setup, 0);
}

/// The copy engines would fetch from the same offset on every rank.
fn is_no_window(setup: &Setup) {
    let rank = setup.join();
    rank.reserve(4096 * rank.rank, false);
    let (input, output) = (rank.buffer(&vec![rank.rank as u32; COUNT], false), rank.reserve(8 * COUNT, false));
    register_buffer(&rank.comm, output, 8 * COUNT).unwrap().unwrap();
    rank.run(Call::new(Collective::AllGather, COUNT, DataType::U32), input, output).unwrap();
    (0..2).for_each(|peer| assert_holds(&rank, output.wrapping_add(4 * COUNT * peer), peer as u32));
}

fn falls_back(setup: &Setup) {
    let rank = setup.join();
    if rank.rank == 1 {
        setup.post("pid", &std::process::id().to_le_bytes());
        receive(&rank, 0, OWN);
        setup.await_post("gave-up");
        Telltale::await_mappings(setup, 0);
        rank.comm.close();
        return setup.post("left", &[]);
    }
    let (telltale, comm) = (Telltale::new(&rank), &rank.comm);
    let refusal = |comm: &Communicator, address, bytes| register_buffer(comm, address, bytes).unwrap().unwrap_err();
    assert!(refusal(comm, [0u8; 4].as_mut_ptr(), 4).contains("not within one allocation"));
    assert!(refusal(comm, telltale.start, telltale.bytes + 1).contains("not within one allocation"));
    assert_fails(register_buffer(comm, telltale.start, usize::MAX), ErrorKind::InvalidArgument, &["cannot be"]);

    let small = rank.reserve(4, false);
    let ids: Vec<_> = (0..1024).map(|_| register_buffer(comm, small, 4).unwrap().unwrap()).collect();
    assert!(refusal(comm, small, 4).contains("already map 1024"));
    ids.into_iter().for_each(|id| raw::deregister_buffer(comm, id).unwrap());

    let peer = i32::from_le_bytes(setup.await_post("pid").try_into().unwrap());
    // SAFETY: the process is this job's other rank, which waits for this one.
    let signal = |signal| assert_eq!(unsafe { libc::kill(peer, signal) }, 0);
    signal(libc::SIGSTOP);
    std::thread::sleep(Duration::from_millis(200));
    let late = register_buffer(comm, telltale.start, 4 * COUNT);
    signal(libc::SIGCONT);
    assert!(late.unwrap().is_err());
    telltale.diverge(&rank);
    rank.run(transfer(Collective::Send, 1), telltale.start, telltale.start).unwrap();
    raw::deregister_buffer(comm, telltale.register(&rank, 0, 4)).unwrap();
    setup.post("gave-up", &[]);

    setup.await_post("left");
    assert!(refusal(comm, small, 4).contains("left"));
    comm.check().unwrap();
}
