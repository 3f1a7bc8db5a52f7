//! Users' kernels: LSA and GIN, on each back end, within a host and between hosts.

use bytemuck::{Pod, Zeroable};
use oxccl::ErrorKind::{Aborted, InvalidArgument, InvalidUsage, Remote, System};
use oxccl::{Communicator, DeviceRequirements, GinType};
use oxccl_core::raw::driver::{Kernel, Launch};
use oxccl_core::raw::{self, DevComm, Memory, Resource, WindowId, device_abi};

use crate::harness::{GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails, beside_a_free};

const THREADS: usize = 128;
pub const BLOCKS: usize = 2;
const WINDOW_BYTES: usize = 13 << 20;
const KERNELS: [&str; 8] =
    ["lsa", "ll_a2a", "reduce_copy", "gin_puts", "gin_signals", "gin_functions", "timeouts", "in_vain"];

pub fn jobs() -> Vec<Job> {
    let job = |name: &str, target, ranks, scenario| {
        Job::new(&format!("device_api::{name}"), target, ranks, scenario).in_processes()
    };
    let on_hosts = |name: &str, target, hosts, scenario| {
        Job::on_hosts(&format!("device_api::{name}"), target, hosts, scenario).in_processes()
    };
    let for_target = |target| {
        [
            job("lsa", target, 3, lsa),
            job("gin_by_copy_engine", target, 3, gin).with("NCCL_GIN_ANVIL_SDMA_NUM_CHANNELS", "2"),
            job("gin_by_proxy", target, 3, gin).with("NCCL_GIN_TYPE", "2"),
            on_hosts("gin", target, &[0, 0, 1, 1], gin),
            job("gin_back_to_back", target, 2, gin_back_to_back)
                .with("NCCL_GIN_TYPE", "2")
                .with("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
            job("timeouts", target, 2, timeouts),
            job("a_barrier_misses_a_rank_that_left", target, 2, a_barrier_misses_a_rank_that_left),
            job("an_abort_ends_all_waits", target, 2, an_abort_ends_all_waits),
        ]
    };
    let one_wide_gpu = Target::Host { devices: 1, wave: 64 };
    let on_the_test_driver = [
        job("lsa", one_wide_gpu, 2, lsa),
        job("gin_on_a_crowded_gpu", one_wide_gpu, 2, gin).in_processes_of(2).with("NCCL_GIN_ANVIL_SDMA_THRESHOLD", "0"),
        job("a_lost_mark_fails_all_ranks", one_wide_gpu, 2, a_lost_mark_fails_all_ranks).breaking("oxccl_stamp"),
        on_hosts("gin", HOST, &[0, 1, 0], gin),
        on_hosts("lsa", HOST, &[0, 0, 1, 1], lsa),
        on_hosts("an_abort_ends_all_waits", HOST, &[0, 1], an_abort_ends_all_waits),
        job("a_death_ends_all_waits", HOST, 2, a_death_ends_all_waits).killing(),
        job("bad_requests_are_named", HOST, 2, bad_requests_are_named),
        on_hosts("bad_requests_are_named", HOST, &[0, 1], bad_requests_are_named),
        job("requirements_are_checked", HOST, 2, requirements_are_checked).with("NCCL_GIN_TYPE", "5"),
        job("needs_peer_access", HOST, 2, needs_peer_access).with("NCCL_P2P_DISABLE", "1"),
    ];
    let on_cuda = on_hosts("gin_beside_a_free", Target::Cuda, &[0, 1], gin_beside_a_free)
        .with("NCCL_GIN_TYPE", "2")
        .with("OXCCL_TIMEOUT", "20");
    GPUS.into_iter().flat_map(for_target).chain(on_the_test_driver).chain([on_cuda]).collect()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    comm: DevComm,
    window: u64,
    ll_buffer: u32,
    ll_slots: u32,
    tile_barriers: u32,
    number: u32,
}

/// A rank with a window, which starts at a different offset in each rank's allocation, and a device communicator.
pub struct Bench {
    rank: Rank,
    kernels: Vec<Kernel>,
    args: Args,
    start: *mut u8,
    window: WindowId,
    _memory: Memory,
}

impl Bench {
    pub fn new(comm: Communicator, uses_gin: bool) -> Self {
        let rank = Rank::without_window(comm, 4096);
        let gpu = rank.gpu.clone().unwrap();
        let (source, has_queues) = (include_str!("device_kernels.cu"), raw::reach_of(&rank.comm).has_kernel_queues);
        let kernels = gpu.load(&device_abi::user_program_with_queues(source, has_queues), &KERNELS).unwrap();
        let memory = Memory::new(Some(&gpu), WINDOW_BYTES + 4096).unwrap();
        let start = memory.address().wrapping_add(256 * rank.rank);
        rank.write(start, &[0u8; 1024]);
        let window = rank.register_window(start, WINDOW_BYTES).unwrap();

        let mut wanted = DeviceRequirements::default();
        wanted.lsa_barriers = BLOCKS as u32;
        if uses_gin {
            (wanted.barriers, wanted.world_gin_barriers) = (BLOCKS as u32, BLOCKS as u32);
            (wanted.gin_signals, wanted.gin_counters, wanted.gin_contexts, wanted.gin_queue_depth) = (3, 1, 2, 8);
        }
        let lsa_size = raw::reach_of(&rank.comm).lsa_size;
        let ll_slots = 2 * THREADS * lsa_size;
        let resources =
            [BLOCKS * device_abi::ll_a2a_block_bytes(ll_slots), 64 * device_abi::lsa_barrier_bytes(lsa_size)]
                .map(|bytes| Resource { bytes, alignment: 512, ..Resource::default() });
        let (comm, granted) = raw::create_device_comm(&rank.comm, &wanted, &resources).unwrap();
        assert!(granted.iter().all(|granted| granted.buffer % 4 == 0));
        let handle = raw::window_addresses(&rank.comm, window).unwrap().handle;
        let args = Args {
            comm,
            window: handle,
            ll_buffer: granted[0].buffer,
            ll_slots: ll_slots as u32,
            tile_barriers: granted[1].buffer,
            number: 0,
        };
        Self { rank, kernels, args, start, window, _memory: memory }
    }

    fn start(&self, name: &str, blocks: usize, number: u32) {
        let (kernel, args) =
            (self.kernels[KERNELS.iter().position(|&known| known == name).unwrap()], Args { number, ..self.args });
        let (argument, stream) = (bytemuck::bytes_of(&args), self.rank.stream.unwrap());
        // SAFETY: the argument is the kernel's, and the stream is drained before anything is freed.
        unsafe {
            self.rank.gpu.as_ref().unwrap().launch(&Launch {
                kernel,
                blocks,
                threads: THREADS,
                argument,
                stream,
                overlaps: false,
                padding_bytes: 0,
            })
        }
        .unwrap();
    }

    fn finish(&self, blocks: usize) -> oxccl::Result<()> {
        self.rank.drain_stream();
        assert_eq!(
            self.rank.read::<u64>(self.start, 2),
            [0, blocks as u64],
            "the failed line, and the blocks that ended"
        );
        self.rank.write(self.start.wrapping_add(8), &[0u64]);
        self.rank.comm.check()
    }

    pub fn run(&self, name: &str, blocks: usize, number: u32) -> oxccl::Result<()> {
        self.start(name, blocks, number);
        self.finish(blocks)
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        raw::destroy_device_comm(&self.rank.comm, &self.args.comm).unwrap();
        raw::close_window(&self.rank.comm, self.window).unwrap();
    }
}

fn lsa(setup: &Setup) {
    let bench = Bench::new(setup.connect(), false);
    for (name, number) in [("lsa", 1), ("lsa", 50), ("ll_a2a", u32::MAX - 8), ("ll_a2a", 0), ("reduce_copy", 0)] {
        bench.run(name, BLOCKS, number).unwrap();
    }
}

pub fn gin(setup: &Setup) {
    let comm = setup.connect();
    // The second one has the first one's slots and rings.
    for sizes in [&[0, 5, 8, 1024, 1027][..], &[(1 << 20) + 4099]] {
        let bench = Bench::new(comm.clone(), true);
        sizes.iter().for_each(|&bytes| bench.run("gin_puts", BLOCKS, bytes).unwrap());
        (0..sizes.len().min(2)).for_each(|round| bench.run("gin_signals", BLOCKS, round as u32).unwrap());
    }
}

/// Each kernel waits for the proxy while the next launch already fills the connection.
fn gin_back_to_back(setup: &Setup) {
    let (bench, sizes) = (Bench::new(setup.connect(), true), [0, 2, 5, 1027, (32 << 10) - 1, 32 << 10, 8]);
    sizes.into_iter().for_each(|bytes| bench.start("gin_puts", BLOCKS, bytes));
    bench.finish(sizes.len() * BLOCKS).unwrap();
}

/// Through the proxy alone. The copy engine's puts, such as a large one to the rank itself, still stall there.
fn gin_beside_a_free(setup: &Setup) {
    let bench = Bench::new(setup.connect(), true);
    for bytes in [5, 1 << 20] {
        beside_a_free(setup, &bench.rank, &bytes.to_string(), || bench.start("gin_puts", BLOCKS, bytes));
        bench.finish(BLOCKS).unwrap();
    }
}

pub fn timeouts(setup: &Setup) {
    let bench = Bench::new(setup.connect(), true);
    bench.run("timeouts", 1, 0).unwrap();
    bench.run("gin_functions", 1, 0).unwrap();
}

pub fn a_barrier_misses_a_rank_that_left(setup: &Setup) {
    let bench = Bench::new(setup.connect(), true);
    if setup.rank == 0 {
        assert_fails(bench.run("in_vain", 1, 1), Remote, &["rank 1"]);
    }
}

pub fn an_abort_ends_all_waits(setup: &Setup) {
    let bench = Bench::new(setup.connect(), true);
    bench.start("in_vain", 1, 0);
    setup.meet("started");
    if setup.rank == 1 {
        bench.rank.comm.abort();
    }
    assert_fails(bench.finish(1), if setup.rank == 1 { Aborted } else { Remote }, &["aborted"]);
}

pub fn a_death_ends_all_waits(setup: &Setup) {
    let bench = Bench::new(setup.connect(), true);
    setup.meet("ready");
    if setup.rank == 1 {
        // SAFETY: it ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    assert_fails(bench.run("in_vain", 1, 0), Remote, &["rank 1"]);
}

pub fn bad_requests_are_named(setup: &Setup) {
    let cases = [
        (2, "a put of rank 0 is refused: 16 bytes at offset 67109888 overrun the 13631488 of rank 1's window"),
        (3, "overrun the 13631488 of rank 0's window"),
        (4, "names peer 2, but the ranks are 0 to 1"),
        (5, "a signal of rank 0 is refused: its index or offset is out of range"),
        (6, "offset 68 of rank 1's window is not aligned"),
        (7, "a get of rank 0 is refused: 16 bytes at offset 67108864 overrun"),
    ];
    let parent = setup.connect();
    for (number, phrase) in cases {
        let bench = Bench::new(parent.split(Some(0), 0, parent.config()).unwrap().unwrap(), true);
        setup.meet(&format!("ready-{number}"));
        assert_fails(bench.run("in_vain", 1, number), InvalidArgument, &[phrase]);
        setup.meet(&format!("done-{number}"));
    }
}

fn requirements_are_checked(setup: &Setup) {
    let comm = setup.connect();
    let ask = |change: &dyn Fn(&mut DeviceRequirements)| {
        let mut wanted = DeviceRequirements::default();
        change(&mut wanted);
        comm.device_comm(&wanted)
    };
    assert_fails(
        ask(&|wanted| wanted.multimem = true),
        InvalidUsage,
        &["there is no multimem: a GPU has no multicast"],
    );
    assert_fails(ask(&|wanted| wanted.gin = true), InvalidUsage, &["NCCL_GIN_TYPE is 5", "2 (proxy), 3 or 6"]);
    let gda = ask(&|wanted| (wanted.gin, wanted.gin_type) = (true, Some(GinType::Gda)));
    assert_fails(gda, InvalidUsage, &["only with OXCCL_GIN_KERNEL_QUEUES=1"]);
    assert_fails(ask(&|wanted| wanted.lsa_barriers = 1 + setup.rank as u32), InvalidUsage, &["of rank 1 differ"]);
    assert_fails(
        ask(&|wanted| wanted.lsa_barriers = setup.rank as u32 * u32::MAX),
        InvalidUsage,
        &["on rank 1", "above the limit"],
    );
    // None of that has failed the communicator, and a requirement goes before the setting.
    ask(&|wanted| (wanted.gin, wanted.gin_type) = (true, Some(GinType::Proxy))).unwrap();
    assert_fails(
        comm.compile("#include <nccl_device.h>\nnot_a_type x;", "x"),
        oxccl::ErrorKind::Device,
        &["not_a_type"],
    );
}

fn a_lost_mark_fails_all_ranks(setup: &Setup) {
    let (comm, mut wanted) = (setup.connect(), DeviceRequirements::default());
    wanted.gin = true;
    assert_fails(comm.device_comm(&wanted), System, &["copy-engine back end does not work", "atomic add from rank 0"]);
    wanted.gin_type = Some(GinType::Proxy);
    comm.device_comm(&wanted).unwrap();
}

fn needs_peer_access(setup: &Setup) {
    let comm = setup.connect();
    assert_eq!(raw::reach_of(&comm).lsa_size, 1);
    assert_fails(comm.device_comm(&DeviceRequirements::default()), InvalidUsage, &["do not map one another's memory"]);
}
