//! GIN's back ends whose kernels drive the queue themselves, against engines in software.

mod choice;
mod gda;
mod sdma;

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl::ErrorKind::{InvalidUsage, System, Timeout};
use oxccl::{Communicator, DeviceRequirements};
use oxccl_core::raw::driver::Launch;
use oxccl_core::raw::{self, DevComm, Memory, WindowId, device_abi};

use crate::device_api::{self, Bench};
use crate::harness::{Ending, Job};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let jobs = [gda::jobs(), sdma::jobs()].concat();
    jobs.into_iter().map(|job| job.with("OXCCL_GIN_KERNEL_QUEUES", "1")).collect()
}

fn with_signal(contexts: u32, depth: u32) -> DeviceRequirements {
    let mut wanted = DeviceRequirements::default();
    (wanted.gin_signals, wanted.gin_contexts, wanted.gin_queue_depth) = (1, contexts, depth);
    wanted
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    comm: DevComm,
    window: u64,
    bytes: u64,
    rounds: u64,
}

/// A rank that is ready for the kernel in `bursts.cu`. Its window is registered after the queues are made.
struct Bursts {
    rank: Rank,
    args: Args,
    threads: usize,
    window: WindowId,
    memory: Memory,
}

impl Bursts {
    fn new(comm: Communicator, wanted: &DeviceRequirements, bytes: usize) -> Self {
        let rank = Rank::without_window(comm, 4096);
        let (comm, _) = raw::create_device_comm(&rank.comm, wanted, &[]).unwrap();
        let window_bytes = bytes * (1 + comm.contexts as usize * rank.ranks);
        let memory = Memory::new(rank.gpu.as_ref(), window_bytes).unwrap();
        rank.write(memory.address(), &Self::pattern(rank.rank, bytes));
        let window = rank.register_window(memory.address(), window_bytes).unwrap();
        let handle = raw::window_addresses(&rank.comm, window).unwrap().handle;
        Self { rank, args: Args { comm, window: handle, bytes: bytes as u64, rounds: 0 }, threads: 64, window, memory }
    }

    /// Its period divides no piece, and it has no zero.
    fn pattern(rank: usize, bytes: usize) -> Vec<u8> {
        let period: Vec<_> = (0..251).map(|index| 1 + ((index + 7 * rank) % 251) as u8).collect();
        let mut pattern = period.repeat(bytes.div_ceil(period.len()));
        pattern.truncate(bytes);
        pattern
    }

    fn run(&self, rounds: u64) -> oxccl::Result<()> {
        self.run_compiled(true, rounds)
    }

    fn run_compiled(&self, with_queues: bool, rounds: u64) -> oxccl::Result<()> {
        let (gpu, args) = (self.rank.gpu.as_ref().unwrap(), Args { rounds, ..self.args });
        let program = device_abi::user_program_with_queues(include_str!("bursts.cu"), with_queues);
        let kernel = gpu.load(&program, &["bursts"]).unwrap()[0];
        let (argument, stream) = (bytemuck::bytes_of(&args), self.rank.stream.unwrap());
        // SAFETY: the argument is the kernel's, and the stream is drained here.
        unsafe {
            gpu.launch(&Launch {
                kernel,
                blocks: 1,
                threads: self.threads,
                argument,
                stream,
                overlaps: false,
                padding_bytes: 0,
            })
        }
        .unwrap();
        self.rank.finish(Ok(()))?;
        let bytes = args.bytes as usize;
        for place in 0..args.comm.contexts as usize * self.rank.ranks {
            let found = self.rank.read::<u8>(self.memory.address().wrapping_add((1 + place) * bytes), bytes);
            assert!(found == Self::pattern(place % self.rank.ranks, bytes), "place {place} is wrong");
        }
        Ok(())
    }
}

impl Drop for Bursts {
    fn drop(&mut self) {
        raw::destroy_device_comm(&self.rank.comm, &self.args.comm).unwrap();
    }
}

type Scenario = fn(&Setup);

/// The jobs of the other back ends that need no engine to misbehave.
const SHARED_SCENARIOS: [(&str, Scenario); 4] = [
    ("timeouts", device_api::timeouts),
    ("a_barrier_misses_a_rank_that_left", device_api::a_barrier_misses_a_rank_that_left),
    ("an_abort_ends_all_waits", device_api::an_abort_ends_all_waits),
    ("bad_requests_are_named", device_api::bad_requests_are_named),
];

/// Strong signals, counters, fences and flushes must all wait for an engine that lags.
fn all_is_ordered(setup: &Setup) {
    let bench = Bench::new(setup.connect(), true);
    bench.run("gin_puts", 2, 1027).and(bench.run("gin_signals", 2, 0)).unwrap();
}

fn a_large_put_goes_in_pieces(setup: &Setup) {
    Bursts::new(setup.connect(), &with_signal(1, 1), (128 << 20) + 4099).run(1).unwrap();
}

fn other_kernels_are_refused(setup: &Setup, back_end: &str) {
    let outcome = Bursts::new(setup.connect(), &with_signal(1, 8), 100).run_compiled(false, 1);
    assert_fails(outcome, InvalidUsage, &[&format!("uses {back_end}, but lacks -DOXCCL_GIN_KERNEL_QUEUES=1")]);
}

const STALL: &str = "for its NIC or copy engine to end its puts or gets to rank 0";

/// With no timeout. The rank aborts some ticks after its warning, and must not have failed by then.
fn a_halted_engine_is_warned_of(setup: &Setup, halt: fn()) {
    let mut config = setup.config();
    raw::settings_of(&mut config).warn_after = Duration::from_millis(100);
    let comm = Communicator::new(&setup.id, 0, 1, config).unwrap();
    let bursts = Bursts::new(comm.clone(), &with_signal(2, 8), 2048);
    halt();
    let log = setup.folder.join("log");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut naps = std::iter::repeat_n(Duration::from_millis(10), 6000).map(std::thread::sleep);
            naps.find(|()| std::fs::read_to_string(&log).unwrap().contains(STALL));
            naps.take(30).for_each(drop);
            comm.check().unwrap();
            comm.abort();
        });
        bursts.run(1).unwrap_err();
    });
}

fn warned_once_of_the_stall(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.lines().filter(|line| line.contains("WARN") && line.contains(STALL)).count(), 1);
}

/// For one rank, whose set-up waits for nothing else. `halt` stops the engine.
fn a_halted_engine_is_timed(setup: &Setup, halt: fn()) {
    let with = |change: fn(&mut raw::Settings)| {
        let mut config = setup.config();
        change(raw::settings_of(&mut config));
        Communicator::new(&oxccl::UniqueId::new().unwrap(), 0, 1, config).unwrap()
    };
    let bursts = Bursts::new(with(|it| it.timeout = Some(Duration::from_millis(200))), &with_signal(1, 8), 2048);
    halt();
    assert_fails(bursts.run(1), Timeout, &[STALL]);

    let impatient = with(|it| it.setup_timeout = Duration::from_secs(2));
    assert_fails(impatient.device_comm(&with_signal(1, 8)), System, &["a put and its signal took over 2s"]);
    impatient.check().unwrap();
}
