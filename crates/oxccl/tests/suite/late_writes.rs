//! Once a call has failed, or a rank has given its memory up, no peer writes there, however late it is.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxccl::ErrorKind::{InvalidUsage, Remote};
use oxccl::{Collectives, Op};
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Memory, OneSided, Payload, Request};

use crate::harness::{EVERYWHERE, GPUS, Job, Target};
use crate::one_sided::{issue, put};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let job = |name: &str, target, ranks, scenario| {
        Job::new(&format!("late_writes::{name}"), target, ranks, scenario).in_processes()
    };
    let mut jobs = Vec::new();
    for target in EVERYWHERE {
        jobs.push(job("after_an_abort", target, 2, after_an_abort));
        jobs.push(Job::on_hosts("late_writes::after_an_abort", target, &[0, 0, 1], after_an_abort).in_processes());
    }
    jobs.push(job("after_a_death", Target::Cpu, 3, after_a_death).killing());
    jobs.push(job("of_puts", Target::Cpu, 2, of_puts));
    jobs.extend(GPUS.map(|target| job("of_puts_in_graphs", target, 2, of_puts_in_graphs)));
    jobs.extend(GPUS.map(|target| job("after_an_abort_over_gin", target, 2, after_an_abort).with("NCCL_ALGO", "GIN")));
    jobs
}

const COUNT: usize = 4 << 20;

/// Sends signals to the ranks of a job.
struct Processes(Vec<i32>);

impl Processes {
    fn of(setup: &Setup) -> Self {
        setup.post(&format!("pid-{}", setup.rank), &std::process::id().to_le_bytes());
        let pid = |rank| i32::from_le_bytes(setup.await_post(&format!("pid-{rank}")).try_into().unwrap());
        Self((0..setup.job.ranks).map(pid).collect())
    }

    fn signal(&self, rank: usize, signal: libc::c_int) {
        // SAFETY: the process is one of this job's, and waits for this one.
        assert_eq!(unsafe { libc::kill(self.0[rank], signal) }, 0);
    }
}

/// Rank 1 is stopped in some part of a call, and goes on once rank 0 has new data in its output.
fn after_an_abort(setup: &Setup) {
    let (parent, processes, mut random) = (setup.connect(), Processes::of(setup), setup.random());
    for round in 0..4 {
        let rank = Rank::new(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 4 * COUNT);
        let (data, call) =
            (rank.buffer(&vec![0u32; COUNT], true), Call::new(Collective::AllReduce, COUNT, DataType::U32));
        let submit = || match round % 2 {
            0 => rank.submit(call, data, data),
            // SAFETY: the buffer is in the rank's arena.
            _ => unsafe {
                Batch::with_spare(|batch| batch.push(&rank.comm, &Request::new(call, data, data, rank.stream)))
            },
        };
        let (comm, is_refilled, delay) = (&rank.comm, &AtomicBool::new(false), random.u64(10..30));
        rank.finish(submit()).unwrap();
        setup.meet(&format!("ready-{round}"));
        std::thread::scope(|scope| {
            if rank.rank == 0 {
                let processes = &processes;
                scope.spawn(move || {
                    std::thread::sleep(Duration::from_millis(delay));
                    processes.signal(1, libc::SIGSTOP);
                    scope.spawn(|| comm.abort());
                    // Only the test driver's kernels stop with their process, and a real GPU's are never so late.
                    let patience = Duration::from_millis(if setup.driver.is_some() { 150 } else { 20_000 });
                    let stopped = Instant::now();
                    while !is_refilled.load(Relaxed) && stopped.elapsed() < patience {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    processes.signal(1, libc::SIGCONT);
                });
            }
            while rank.finish(submit()).is_ok() {}
            if rank.rank == 0 {
                rank.write(data, &vec![7u32; COUNT]);
                is_refilled.store(true, Relaxed);
            }
        });
        setup.meet(&format!("failed-{round}"));
        assert!(rank.rank != 0 || rank.read::<u32>(data, COUNT).iter().all(|&element| element == 7));
    }
}

/// The same through the safe API, where a failed call's return already gives the memory back.
fn after_a_death(setup: &Setup) {
    let (comm, processes) = (setup.connect(), Processes::of(setup));
    let mut window = comm.window::<u32>(4 * COUNT).unwrap();
    comm.all_reduce_in_place(&mut window, Op::Sum).unwrap();
    setup.meet("ready");
    std::thread::scope(|scope| {
        if setup.rank == 0 {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(30));
                processes.signal(2, libc::SIGSTOP);
                processes.signal(1, libc::SIGKILL);
            });
        }
        let error = std::iter::repeat_with(|| comm.all_reduce_in_place(&mut window, Op::Sum)).find(Result::is_err);
        assert_eq!(assert_fails(error.unwrap(), Remote, &[]).ranks(), [1]);
    });
    if setup.rank == 2 {
        return setup.post("failed", &[]);
    }
    window.fill(7);
    processes.signal(2, libc::SIGCONT);
    setup.await_post("failed");
    assert!(window.iter().all(|&element| element == 7));
}

/// Rank 1 puts without end, and is stopped while rank 0 deregisters the window or leaves.
fn of_puts(setup: &Setup) {
    let (parent, processes) = (setup.connect(), Processes::of(setup));
    for leaves in [false, true] {
        let rank = Rank::without_window(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), 1 << 10);
        let (memory, ones) = (Memory::new(None, 4 * COUNT).unwrap(), vec![1u32; COUNT]);
        let window = rank.register_window(memory.address(), 4 * COUNT).unwrap();
        let payload =
            Some(Payload { input: ones.as_ptr().cast(), count: COUNT, data_type: DataType::U32, window, offset: 0 });
        let push =
            |batch: &mut Batch| batch.push_one_sided(&rank.comm, OneSided::Put { payload, peer: 0, signal: 0 }, None);
        // SAFETY: the input outlives the call.
        let put = || unsafe { Batch::with_spare(push) };
        setup.meet(&format!("ready-{leaves}"));
        if rank.rank == 0 {
            rank.comm.wait_signal(1, 0, 2).unwrap();
            processes.signal(1, libc::SIGSTOP);
            if leaves {
                rank.comm.abort()
            } else {
                raw::close_window(&rank.comm, window).unwrap()
            }
            rank.write(memory.address(), &vec![7u32; COUNT]);
            setup.post(&format!("refilled-{leaves}"), &[]);
            processes.signal(1, libc::SIGCONT);
        } else if leaves {
            while !setup.folder.join("refilled-true").exists() {
                put().unwrap();
            }
            put().unwrap();
        } else {
            assert_fails(
                std::iter::repeat_with(put).find(Result::is_err).unwrap(),
                InvalidUsage,
                &["has deregistered"],
            );
        }
        setup.meet(&format!("ended-{leaves}"));
        assert!(rank.rank != 0 || rank.read::<u32>(memory.address(), COUNT).iter().all(|&element| element == 7));
    }
}

/// A graph's put is past all checks on the host, as one in a stream is.
fn of_puts_in_graphs(setup: &Setup) {
    const BYTES: usize = 256 << 10;
    let parent = setup.connect();
    for leaves in [false, true] {
        let mut rank = Rank::new(parent.split(Some(0), 0, setup.config()).unwrap().unwrap(), BYTES);
        let (ones, target) = (rank.buffer(&[1u8; BYTES], false), rank.reserve(BYTES, true));
        let wait = |rank: &Rank, count| issue(rank, [OneSided::Wait { count, peer: 1, signal: 0 }]);
        // The slot's first window is refused, and its second must not be.
        let first = if rank.rank == 0 { wait(&rank, 1) } else { issue(&rank, [put(&rank, ones, 1, 0, 0, 0)]) };
        first.and_then(|()| raw::close_window(&rank.comm, rank.window.unwrap())).unwrap();
        rank.open_window().unwrap();
        let refilled = format!("refilled-{leaves}");
        if rank.rank == 0 {
            wait(&rank, 2).unwrap();
            assert!(rank.read::<u8>(target, BYTES) == [1; BYTES]);
            if leaves {
                rank.comm.abort()
            } else {
                raw::close_window(&rank.comm, rank.window.unwrap()).unwrap()
            }
            rank.write(target, &[7u8; BYTES]);
            setup.post(&refilled, &[]);
        } else {
            let push =
                |batch: &mut Batch| batch.push_one_sided(&rank.comm, put(&rank, ones, BYTES, 0, 0, 0), rank.stream);
            // SAFETY: the input is in the rank's arena.
            let graph = rank.capture(|| unsafe { Batch::with_spare(push) }.unwrap());
            while !setup.folder.join(&refilled).exists() {
                rank.replay(graph);
                rank.drain_stream();
            }
            rank.replay(graph);
            match rank.finish(Ok(())) {
                outcome if leaves => outcome.unwrap(),
                outcome => drop(assert_fails(outcome, InvalidUsage, &["rank 1 puts into a window that rank 0 (host"])),
            }
        }
        setup.meet(&format!("ended-{leaves}"));
        assert!(rank.rank != 0 || rank.read::<u8>(target, BYTES) == [7; BYTES]);
    }
}
