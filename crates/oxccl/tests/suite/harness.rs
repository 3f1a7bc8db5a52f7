//! Runs each job's ranks in child processes, so that a hang or a crash fails one test alone.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Failed, Trial};
use oxccl::UniqueId;
use oxccl_core::raw::driver::hip::{self, Version, stand_in};
use oxccl_core::raw::driver::host::{HostOptions, Traffic};
use oxccl_core::raw::driver::{self, CompilerOptions, Driver};
use oxccl_core::raw::topo::Machine;

use crate::rank::Setup;

const PATIENCE: Duration = Duration::from_secs(180);

/// Whether the real GPU is under MPS; none without one.
pub static UNDER_MPS: LazyLock<Option<bool>> = LazyLock::new(|| {
    let driver = driver::cuda::load(&CompilerOptions::default()).expect("the CUDA driver works or is absent")?;
    Some(driver.device(0).expect("GPU 0 opens").info().runs_processes_together)
});

static HAS_AMD_GPU: LazyLock<bool> =
    LazyLock::new(|| hip::load(&CompilerOptions::default()).expect("HIP works or is absent").is_ok());

/// Where ranks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    /// The host test driver, with ranks dealt out to this many devices. With waves of 64 it stands in for HIP.
    Host {
        devices: usize,
        wave: usize,
    },
    /// A real GPU. `amd.rs` repeats these jobs on AMD's.
    Cuda,
}

pub const HOST: Target = Target::Host { devices: 8, wave: 32 };
pub const GPUS: [Target; 2] = [HOST, Target::Cuda];
pub const EVERYWHERE: [Target; 3] = [Target::Cpu, HOST, Target::Cuda];

/// How a job's processes ended, and all that they wrote.
pub struct Ending {
    pub statuses: Vec<ExitStatus>,
    pub output: String,
}

#[derive(Clone)]
pub struct Job {
    pub name: String,
    pub target: Target,
    pub ranks: usize,
    pub ranks_in_process: usize,
    pub scenario: fn(&Setup),
    variables: Vec<(&'static str, &'static str)>,
    pub drops_peer_writes: bool,
    pub machine: Option<fn() -> Machine>,
    is_metered: bool,
    pub has_multicast: bool,
    pub shares_memory: bool,
    pub needs_cuda: bool,
    is_on_real_hip: bool,
    rocm: Version,
    broken_kernel: Option<&'static str>,
    upsets_mps: bool,
    is_ignored: bool,
    pub seed: u64,
    /// The host of each rank; empty if all are on one.
    pub hosts: &'static [usize],
    /// The rack that each rank is expected in; empty if the hosts stay apart.
    pub racks: &'static [usize],
    pub has_fabric: bool,
    /// The words that start each process in its container, where it must discover its GPU and sees no other.
    pub container: Option<Vec<String>>,
    preparation: fn(),
    verdict: fn(&Ending),
}

impl Job {
    /// With every rank a thread of one process.
    pub fn new(name: &str, target: Target, ranks: usize, scenario: fn(&Setup)) -> Self {
        let seed =
            std::env::var("OXCCL_TEST_SEED").map_or(1, |seed| seed.parse().expect("OXCCL_TEST_SEED is a number"));
        let verdict = |ending: &Ending| assert!(ending.statuses.iter().all(ExitStatus::success));
        let (name, variables) = (name.into(), Vec::new());
        Self {
            name,
            target,
            ranks,
            ranks_in_process: ranks,
            scenario,
            variables,
            drops_peer_writes: false,
            machine: None,
            is_metered: false,
            has_multicast: false,
            shares_memory: true,
            needs_cuda: false,
            is_on_real_hip: false,
            rocm: Version(7, 2),
            broken_kernel: None,
            upsets_mps: false,
            is_ignored: false,
            seed,
            hosts: &[],
            racks: &[],
            has_fabric: false,
            container: None,
            preparation: || {},
            verdict,
        }
    }

    pub fn in_processes_of(self, ranks_in_process: usize) -> Self {
        Self { ranks_in_process, ..self }
    }

    pub fn in_processes(self) -> Self {
        self.in_processes_of(1)
    }

    pub fn with(mut self, variable: &'static str, value: &'static str) -> Self {
        self.variables.push((variable, value));
        self
    }

    /// A job with a rank for each entry, which pretend to be on those hosts.
    pub fn on_hosts(name: &str, target: Target, hosts: &'static [usize], scenario: fn(&Setup)) -> Self {
        let layout: String = hosts.iter().take(10).map(usize::to_string).collect();
        let job = Self::new(&format!("hosts::{name}::on_{layout}"), target, hosts.len(), scenario);
        Self { hosts, ..job }.with("NCCL_SOCKET_IFNAME", "lo")
    }

    /// The hosts are those of a GB200 fabric, in which each rank has this clique.
    pub fn in_racks(self, racks: &'static [usize]) -> Self {
        let layout: String = racks.iter().take(10).map(usize::to_string).collect();
        let name = format!("racks::{}::in_{layout}", self.name);
        Self { name, racks, has_fabric: true, ..self }.on(|| Machine::model("pod").unwrap())
    }

    pub fn in_containers(self, words: Vec<String>) -> Self {
        Self { container: Some(words), ..self }.in_processes()
    }

    pub fn with_fabric(self) -> Self {
        Self { has_fabric: true, ..self }
    }

    pub fn dropping_peer_writes(self) -> Self {
        Self { drops_peer_writes: true, ..self }
    }

    /// The ranks plan for this machine's first GPUs, and the test driver refuses what it would.
    pub fn on(self, machine: fn() -> Machine) -> Self {
        Self { machine: Some(machine), ..self }
    }

    /// The test driver counts the bytes over that machine's links.
    pub fn metered(self) -> Self {
        Self { is_metered: true, ..self }
    }

    pub fn with_multicast(self) -> Self {
        Self { has_multicast: true, ..self }
    }

    pub fn without_virtual_memory(self) -> Self {
        Self { shares_memory: false, ..self }
    }

    pub fn needing_cuda(self) -> Self {
        Self { needs_cuda: true, ..self }
    }

    pub fn on_real_hip(self) -> Self {
        // As with CUDA's connections, streams that share a queue wait for one another.
        let queues = if self.ranks_in_process == 1 { "8" } else { "24" };
        Self { is_on_real_hip: true, ..self }.with("OXCCL_DEVICE", "hip").with("GPU_MAX_HW_QUEUES", queues)
    }

    pub fn moved_to(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// For HIP's stand-in.
    pub fn on_rocm(self, rocm: Version) -> Self {
        Self { rocm, ..self }
    }

    /// On HIP's stand-in, launches of this kernel do nothing.
    pub fn breaking(self, kernel: &'static str) -> Self {
        Self { broken_kernel: Some(kernel), ..self }
    }

    /// One process ends while its kernel runs. Under MPS that can take the others down, so there the job is skipped.
    pub fn abandoning_a_kernel(self) -> Self {
        Self { upsets_mps: true, ..self }
    }

    /// One process ends by SIGKILL.
    pub fn killing(self) -> Self {
        let verdict = |ending: &Ending| {
            let unsuccessful = ending.statuses.iter().filter(|status| !status.success());
            assert_eq!(unsuccessful.map(ExitStatus::signal).collect::<Vec<_>>(), [Some(libc::SIGKILL)]);
        };
        self.abandoning_a_kernel().judged_by(verdict)
    }

    /// Each process does this before its ranks start.
    pub fn after(self, preparation: fn()) -> Self {
        Self { preparation, ..self }
    }

    pub fn judged_by(self, verdict: fn(&Ending)) -> Self {
        Self { verdict, ..self }
    }

    pub fn ignored_unless(self, condition: bool) -> Self {
        Self { is_ignored: !condition, ..self }
    }

    fn title(&self) -> String {
        let place = match self.target {
            Target::Cpu => "cpu".into(),
            Target::Host { devices, wave: 64 } => format!("host::{devices}_devices_wave_64_rocm_{}", self.rocm),
            Target::Host { devices, wave } => format!("host::{devices}_devices_wave_{wave}"),
            Target::Cuda if self.is_on_real_hip => "hip".into(),
            Target::Cuda => "cuda".into(),
        };
        format!(
            "{place}::{}::{}_ranks_in_{}_processes",
            self.name,
            self.ranks,
            self.ranks.div_ceil(self.ranks_in_process)
        )
    }

    fn lacks_hardware(&self) -> bool {
        if self.is_on_real_hip {
            return !*HAS_AMD_GPU;
        }
        self.target == Target::Cuda && UNDER_MPS.is_none_or(|under_mps| under_mps && self.upsets_mps)
    }

    fn run(&self) -> Result<(), Failed> {
        // Jobs that know nothing of one another would not all fit on a GPU at once.
        static GPU: Mutex<()> = Mutex::new(());
        let _turn = (self.target == Target::Cuda).then(|| GPU.lock());
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("id"), UniqueId::new()?.to_bytes())?;
        let log = File::options().create(true).append(true).open(folder.path().join("log"))?;
        let start = |first: usize| {
            let words = self.container.iter().flatten().map(Into::into).chain([std::env::current_exe()?]);
            let words: Vec<std::path::PathBuf> = words.collect();
            let mut command = Command::new(&words[0]);
            command
                .args(&words[1..])
                .env("SUITE_JOB", self.title())
                .env("SUITE_FIRST_RANK", first.to_string())
                .env("SUITE_FOLDER", folder.path());
            // Streams that share a connection wait for one another, and MPS has about a hundred for all.
            let processes = self.ranks.div_ceil(self.ranks_in_process);
            let connections = (16 * self.ranks_in_process).min(32).min(96 / processes).max(1).to_string();
            command.env("CUDA_DEVICE_MAX_CONNECTIONS", connections).envs(self.variables.iter().copied());
            command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()
        };
        let mut children = (0..self.ranks).step_by(self.ranks_in_process).map(start).collect::<Result<Vec<_>, _>>()?;
        let statuses = reap(&mut children)?;
        let ending = Ending { statuses, output: std::fs::read_to_string(folder.path().join("log"))? };
        ending.output.lines().filter(|line| line.starts_with("measured")).for_each(|line| println!("{line}"));
        let verdict = std::panic::catch_unwind(|| (self.verdict)(&ending));
        verdict.map_err(|_| format!("seed {}: {:?}\n{}", self.seed, ending.statuses, ending.output).into())
    }

    fn run_ranks(&self, first: usize, folder: &Path) {
        // One rank's panic must not leave the other threads waiting for it.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort();
        }));
        (self.preparation)();
        crate::reference::HOSTS.get_or_init(|| if self.racks.is_empty() { self.hosts } else { self.racks });
        let machine = self.machine.map(|machine| Arc::new(machine()));
        let traffic = machine.clone().filter(|_| self.is_metered).map(|machine| Arc::new(Traffic::new(machine)));
        let driver: Option<Arc<dyn Driver>> = match self.target {
            Target::Cpu => None,
            Target::Host { devices, wave } => {
                let options = HostOptions {
                    devices,
                    wave,
                    seed: self.seed,
                    topology: machine.clone(),
                    traffic: traffic.clone(),
                    has_multicast: self.has_multicast,
                    has_fabric: self.has_fabric,
                    hides_peers: self.container.is_some(),
                    block_threads: if self.ranks > 64 { 256 } else { 128 },
                    shares_memory: self.shares_memory,
                    drop_peer_writes: self.drops_peer_writes,
                    has_one_connection: self.variables.contains(&("CUDA_DEVICE_MAX_CONNECTIONS", "1")),
                    ..Default::default()
                };
                let (version, broken_kernel) = (self.rocm, self.broken_kernel);
                Some(match wave {
                    64 => stand_in::load(stand_in::Options { host: options, version, broken_kernel }),
                    _ => driver::host::load(HostOptions { reuses_stream_handles: true, ..options }),
                })
            }
            Target::Cuda => oxccl_core::raw::load_driver(oxccl_core::raw::Settings::get().unwrap()).unwrap(),
        };
        crate::reference::IS_FNUZ.get_or_init(|| driver.iter().any(|it| hip::has_fnuz(it.device(0).unwrap().info())));
        let id = UniqueId::from_bytes(&std::fs::read(folder.join("id")).unwrap().try_into().unwrap()).unwrap();
        std::thread::scope(|scope| {
            for rank in first..self.ranks.min(first + self.ranks_in_process) {
                let (driver, machine, traffic) = (driver.clone(), machine.clone(), traffic.clone());
                let setup = Setup { job: self, rank, id, driver, machine, traffic, folder };
                let thread = std::thread::Builder::new().name(format!("rank {rank}"));
                thread.spawn_scoped(scope, move || (self.scenario)(&setup)).unwrap();
            }
        });
    }
}

/// Waits for the children, and ends those that outstay the time limit, or a sibling's panic by a few seconds.
fn reap(children: &mut [Child]) -> std::io::Result<Vec<ExitStatus>> {
    let mut deadline = Instant::now() + PATIENCE;
    loop {
        let statuses = children.iter_mut().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
        if let Some(statuses) = statuses.iter().copied().collect() {
            return Ok(statuses);
        }
        if statuses.iter().flatten().any(|status| status.signal().is_some_and(|signal| signal != libc::SIGKILL)) {
            deadline = deadline.min(Instant::now() + Duration::from_secs(3));
        }
        if Instant::now() > deadline {
            for (child, _) in children.iter().zip(statuses).filter(|(_, status)| status.is_none()) {
                // SAFETY: the child has not been waited for, so the id is still its own.
                unsafe { libc::kill(child.id() as i32, libc::SIGTERM) };
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn main(jobs: Vec<Job>) {
    let variable = |name| std::env::var(name).unwrap();
    if let Ok(title) = std::env::var("SUITE_JOB") {
        let job = jobs.iter().find(|job| job.title() == title).unwrap();
        return job.run_ranks(variable("SUITE_FIRST_RANK").parse().unwrap(), variable("SUITE_FOLDER").as_ref());
    }
    let trial = |job: Job| {
        let is_ignored = job.is_ignored || job.lacks_hardware();
        Trial::test(job.title(), move || job.run()).with_ignored_flag(is_ignored)
    };
    // Jobs spend much of their time waiting, so one more than there are cores keeps those busy.
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(std::thread::available_parallelism().map_or(1, usize::from) + 1);
    libtest_mimic::run(&arguments, jobs.into_iter().map(trial).collect()).exit();
}
