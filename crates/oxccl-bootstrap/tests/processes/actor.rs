//! The child's side: carries out orders from standard input, and answers each with a line.

use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, thread};

use oxccl_bootstrap::status::live_comms;
use oxccl_bootstrap::{Failure, FailureKind, JoinOptions, LocalComm, UniqueId};
use oxccl_os::SharedMemory;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Join {
        name: String,
        rank: usize,
        size: usize,
    },
    Barrier,
    /// Runs every kind of collective, this many times.
    Work(u32),
    Leave,
    ExitWithoutLeaving,
    /// Forks a child that keeps every descriptor until standard input closes.
    ForkLingerer,
    /// Forks a child that joins a local communicator of its own, drops or keeps its parent's, and exits; and waits for
    /// it.
    ForkAndExit {
        drops: bool,
    },
    StartSignalStorm,
    CountSignals,
    BecomeNobody,
    CountTeamsNamed(String),
    LimitDescriptors(u64),
    /// Runs whole local communicators of threads, one after the other.
    Cycle {
        size: usize,
        cycles: u32,
    },
    CountDescriptorsThreadsAndControlBlocks,
    MeasureResidentKib,
}

pub type Reply = Result<Vec<u64>, Failure>;

static SIGNALS: AtomicU64 = AtomicU64::new(0);

pub fn serve() {
    // SAFETY: restoring a default action is always sound. Rust ignores SIGPIPE, which a C program would not.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let mut local = None;
    let mut line = String::new();
    while io::stdin().read_line(&mut line).unwrap() > 0 {
        let reply = obey(serde_json::from_str(&std::mem::take(&mut line)).unwrap(), &mut local);
        println!("{}", serde_json::to_string(&reply).unwrap());
    }
}

fn obey(order: Order, local: &mut Option<LocalComm>) -> Reply {
    match order {
        Order::Join { name, rank, size } => *local = Some(join(&name, rank, size)?),
        Order::Barrier => local.as_ref().unwrap().barrier("barrier")?,
        Order::Work(times) => (0..times).try_for_each(|_| work(local.as_ref().unwrap()))?,
        Order::Leave => *local = None,
        Order::ExitWithoutLeaving => std::process::exit(0),
        Order::ForkLingerer => drop(fork(|| drop(io::stdin().read_to_end(&mut Vec::new())))),
        Order::ForkAndExit { drops } => {
            let child = fork(|| {
                let own = LocalComm::join(&UniqueId::generate().unwrap(), 0, 1, JoinOptions::default()).unwrap();
                assert!(local.as_ref().unwrap().members().iter().all(|old| old.process != own.members()[0].process));
                local.take_if(|_| drops);
            });
            let mut status = -1;
            // SAFETY: `status` is a valid place for the result.
            unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!(status, 0);
        }
        Order::StartSignalStorm => start_signal_storm(),
        Order::CountSignals => return Ok(vec![SIGNALS.load(Ordering::Relaxed)]),
        // SAFETY: no memory is involved.
        Order::BecomeNobody => assert_eq!(unsafe { libc::setuid(65534) }, 0),
        Order::CountTeamsNamed(name) => {
            return Ok(vec![live_comms()?.iter().filter(|local| local.name == name).count() as u64]);
        }
        Order::LimitDescriptors(limit) => {
            setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
        }
        Order::Cycle { size, cycles } => cycle(size, cycles)?,
        Order::CountDescriptorsThreadsAndControlBlocks => {
            let descriptors = fs::read_dir("/proc/self/fd")?.count() as u64;
            let mappings = fs::read_to_string("/proc/self/maps")?.matches("memfd:").count() as u64;
            return Ok(vec![descriptors, own_status("Threads:"), mappings]);
        }
        Order::MeasureResidentKib => return Ok(vec![own_status("VmRSS:")]),
    }
    Ok(Vec::new())
}

pub fn join(name: &str, rank: usize, size: usize) -> Result<LocalComm, Failure> {
    let options = JoinOptions { name: name.into(), timeout: Duration::from_secs(60), ..JoinOptions::default() };
    LocalComm::join(&UniqueId::from_name(name), rank, size, options)
}

pub fn work(local: &LocalComm) -> Result<(), Failure> {
    let (rank, size) = (local.rank(), local.size());
    assert_eq!(local.all_gather("ranks", &rank)?, (0..size).collect::<Vec<_>>());

    let memory = local.share_memory("marks", size * size_of::<AtomicU64>())?;
    // SAFETY: the region is aligned, this long, alive to the end of the function, and accessed only as atomics.
    let marks = unsafe { std::slice::from_raw_parts(memory.as_ptr().cast::<AtomicU64>(), size) };
    assert_eq!(marks[rank].swap(1, Ordering::Relaxed), 0);
    local.barrier("marked")?;
    assert!(marks.iter().all(|mark| mark.load(Ordering::Relaxed) == 1));

    let mut lengths = Vec::new();
    local.share_descriptors("lengths", SharedMemory::create(rank + 1)?.descriptor(), |owner, fd| {
        lengths.push((owner, SharedMemory::open(fd)?.len()));
        Ok(())
    })?;
    assert!(lengths.into_iter().eq((0..size).filter(|&owner| owner != rank).map(|owner| (owner, owner + 1))));
    Ok(())
}

/// Every other local communicator ends in a failure, which must not leak either.
fn cycle(size: usize, cycles: u32) -> Result<(), Failure> {
    let name = format!("{:?}", UniqueId::generate()?);
    let run = |rank| {
        (0..cycles).try_for_each(|cycle| {
            let local = join(&name, rank, size)?;
            work(&local)?;
            if cycle % 2 == 1 {
                assert_eq!(local.barrier(&rank.to_string()).unwrap_err().kind, FailureKind::InvalidUsage);
            }
            Ok(())
        })
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn own_status(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn fork(in_child: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the only other thread is the watcher, which holds none of the locks that the child takes.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        in_child();
        std::process::exit(0);
    }
    pid
}

/// Interrupts system calls 5,000 times a second, without restarting them.
fn start_signal_storm() {
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Ordering::Relaxed);
    }
    let interval = libc::timeval { tv_sec: 0, tv_usec: 200 };
    let timer = libc::itimerval { it_interval: interval, it_value: interval };
    // SAFETY: zeroes are a valid `sigaction`, the pointers are valid, and the handler only touches an atomic.
    unsafe {
        let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
        assert_eq!(libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, 0usize), 0);
    }
}
