//! Communicators that are split, grown, and made and dropped without end.

use std::time::Instant;

use oxccl::{Communicator, ErrorKind, UniqueId};
use oxccl_core::raw::{Call, Collective, DataType};

use crate::harness::{EVERYWHERE, Ending, HOST, Job, Target, UNDER_MPS};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let for_target = |target| {
        [
            Job::new("split", target, 5, split).in_processes_of(3),
            Job::new("shrink_and_grow", target, 8, shrink_and_grow),
            Job::new("dropping_completes_calls", target, 3, dropping_completes_calls),
            Job::new("suspension", target, 3, suspension).in_processes(),
            Job::new("nothing_leaks", target, 2, nothing_leaks).in_processes(),
        ]
    };
    let no_mps = Job::new("processes_take_turns", Target::Cuda, 2, share_gpu_0)
        .in_processes()
        .judged_by(warned_unless_under_mps);
    let signals = [Target::Cpu, HOST]
        .map(|target| Job::new("signals_change_nothing", target, 3, signals_change_nothing).in_processes());
    EVERYWHERE.into_iter().flat_map(for_target).chain(signals).chain([no_mps]).collect()
}

fn share_gpu_0(setup: &Setup) {
    for _ in 0..2 {
        Rank::new(Communicator::new(&setup.id, setup.rank, 2, setup.config_of(0)).unwrap(), 1 << 20)
            .sum_ranks()
            .unwrap();
    }
}

fn warned_unless_under_mps(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches("take turns on one GPU").count(), usize::from(*UNDER_MPS == Some(false)));
}

fn split(setup: &Setup) {
    let color = [Some(7), Some(3), None, Some(7), Some(7)][setup.rank];
    let child = setup.connect().split(color, [5, 0, 0, -1, 5][setup.rank], setup.config()).unwrap();
    let place = child.as_ref().map(|child| (child.rank(), child.size()));
    assert_eq!(place, [Some((1, 3)), Some((0, 1)), None, Some((0, 3)), Some((2, 3))][setup.rank]);
    child.into_iter().for_each(|child| Rank::new(child, 1 << 20).sum_ranks().unwrap());
}

/// Rank 3 is left out, and comes back as the last.
fn shrink_and_grow(setup: &Setup) {
    let first = setup.connect();
    setup.meet("joined");
    let grown = if setup.rank == 3 {
        let id = UniqueId::from_bytes(&setup.await_post("growth").try_into().unwrap()).unwrap();
        Communicator::new(&id, 7, 8, setup.config()).unwrap()
    } else {
        first.abort();
        let started = Instant::now();
        let shrunk = first.shrink(&[3], setup.config()).unwrap();
        if setup.rank == 0 {
            println!("measured: shrinking 8 ranks on {:?} took {:.1?}", setup.job.target, started.elapsed());
            setup.post("growth", &shrunk.growth_id().to_bytes());
        }
        assert_eq!((shrunk.rank(), shrunk.size()), (setup.rank - usize::from(setup.rank > 3), 7));
        Rank::new(shrunk.clone(), 1 << 20).sum_ranks().unwrap();
        shrunk.grow(8, setup.config()).unwrap()
    };
    Rank::new(grown, 1 << 20).sum_ranks().unwrap();
}

fn dropping_completes_calls(setup: &Setup) {
    let rank = setup.join();
    let memory = rank.comm.memory_use().unwrap();
    assert!(memory.suspendable + memory.persistent <= 32 << 20);
    let data = rank.buffer(&vec![1u32; 1 << 18], true);
    std::thread::sleep(std::time::Duration::from_millis(100 * rank.rank as u64));
    (0..3).for_each(|_| rank.submit(Call::new(Collective::AllReduce, 1 << 18, DataType::U32), data, data).unwrap());
    rank.comm.close();
    assert!(rank.read::<u32>(data, 1 << 18).iter().all(|&sum| sum == 27));
}

/// The device memory in use: on a real GPU by all processes, and otherwise as mapped into this one.
fn device_bytes_in_use(setup: &Setup, rank: &Rank) -> usize {
    if setup.job.target != Target::Cuda {
        let size = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
        };
        return std::fs::read_to_string("/proc/self/maps")
            .unwrap()
            .lines()
            .filter(|line| line.contains("memfd:"))
            .filter_map(size)
            .sum();
    }
    let context = oxccl::cudarc::driver::CudaContext::new(rank.gpu.as_ref().unwrap().info().ordinal).unwrap();
    context.bind_to_thread().unwrap();
    oxccl::cudarc::driver::result::mem_get_info().map(|(free, total)| total - free).unwrap()
}

/// A message and a graph from before are still good afterwards.
fn suspension(setup: &Setup) {
    let rank = setup.join();
    let (message, data) = (rank.buffer(&[rank.rank as u8], false), rank.buffer(&vec![1u32; 1 << 18], false));
    let (transfer, sum) = (
        |collective, root| Call { root, ..Call::new(collective, 1, DataType::U8) },
        Call::new(Collective::AllReduce, 1 << 18, DataType::U32),
    );
    rank.run(transfer(Collective::Send, (rank.rank + 1) % 3), message, message).unwrap();
    let graph = rank.gpu.is_some().then(|| rank.capture(|| rank.submit(sum, data, data).unwrap()));
    assert_fails(rank.comm.resume(), ErrorKind::InvalidUsage, &["not suspended"]);
    setup.meet("ready");

    // HIP's memory is freed in the background, and only CUDA's is measured on a real GPU.
    let is_hip = setup.driver.as_ref().is_some_and(|driver| driver.name() == "hip");
    let before = (!is_hip).then(|| device_bytes_in_use(setup, &rank));
    rank.comm.suspend().unwrap();
    let memory = rank.comm.memory_use().unwrap();
    assert!(memory.is_suspended && (memory.suspendable > 0) == rank.gpu.is_some());
    assert!(before.is_none_or(|before| before - device_bytes_in_use(setup, &rank) >= memory.suspendable));
    assert_fails(rank.submit(sum, data, data), ErrorKind::InvalidUsage, &["suspended"]);
    setup.meet("measured");
    rank.comm.resume().unwrap();

    graph.map_or_else(|| rank.submit(sum, data, data).unwrap(), |graph| rank.replay(graph));
    rank.run(transfer(Collective::Recv, (rank.rank + 2) % 3), message, message).unwrap();
    assert_eq!(rank.read::<u8>(message, 1), [(rank.rank as u8 + 2) % 3]);
    assert!(rank.read::<u32>(data, 1 << 18).iter().all(|&sum| sum == 3));
}

/// Descriptors, threads, mappings, and resident MiB.
fn usage() -> [usize; 4] {
    let entries = |folder| std::fs::read_dir(folder).unwrap().count();
    let text = |file| std::fs::read_to_string(file).unwrap();
    let pages: usize = text("/proc/self/statm").split(' ').nth(1).unwrap().parse().unwrap();
    [entries("/proc/self/fd"), entries("/proc/self/task"), text("/proc/self/maps").lines().count(), pages >> 8]
}

fn nothing_leaks(setup: &Setup) {
    let cycle = |number: usize| {
        let rank = Rank::new(setup.connect(), 1 << 16);
        rank.sum_ranks().unwrap();
        if number % 2 == 1 {
            rank.comm.abort();
        }
    };
    (0..20).for_each(cycle);
    let before = usage();
    (0..if setup.job.target == Target::Cuda { 100 } else { 1000 }).for_each(cycle);
    let (slack, started) = ([2, 8, 48, 16], Instant::now());
    // HIP's memory is freed in the background.
    while usage().into_iter().enumerate().any(|(kind, after)| after > before[kind] + slack[kind]) {
        assert!(started.elapsed().as_secs() < 10, "{before:?} grew to {:?}", usage());
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

fn signals_change_nothing(setup: &Setup) {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and is installed without SA_RESTART so that system calls are interrupted.
    let own = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        libc::pthread_self()
    };
    let is_done = std::sync::OnceLock::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while is_done.get().is_none() {
                // SAFETY: the thread outlives this scope.
                unsafe { libc::pthread_kill(own, libc::SIGUSR1) };
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        let rank = setup.join();
        for round in 0..30 {
            std::thread::sleep(std::time::Duration::from_millis(if round % 3 == rank.rank { 10 } else { 0 }));
            rank.sum_ranks().unwrap();
        }
        is_done.set(()).unwrap();
    });
}
