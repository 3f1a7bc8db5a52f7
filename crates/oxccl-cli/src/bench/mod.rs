//! `oxccl bench`: times a collective and checks its results. This file gets the ranks started.

pub mod args;
pub mod case;
mod cases;
pub mod check;
mod compare;
mod experts;
pub mod foreign;
pub mod library;
pub mod measure;
mod plot;
pub mod processor;
mod report;
mod run;
mod summary;
mod table;
pub mod values;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::{Arc, mpsc};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use oxccl::{Collectives, Communicator, Config, Device, UniqueId};
use oxccl_core::raw::driver::Driver;
use oxccl_core::raw::{self, Settings};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub use self::args::{Args, kind};
pub use self::case::Kind;
use self::foreign::Interface;
use crate::output;

/// With fewer than a queue for each stream, one rank's kernel can wait behind another's, which waits for it.
const QUEUES: [(&str, &str); 2] = [("CUDA_DEVICE_MAX_CONNECTIONS", "32"), ("GPU_MAX_HW_QUEUES", "24")];

/// One rank's part in a run, given the options, any other library, and whether ranks are `threads` or `processes`.
type Work = Box<dyn Fn(&Args, &Communicator, Option<&Interface>, &'static str) -> Result<ExitCode> + Send + Sync>;

pub fn main(mut args: Args) -> Result<ExitCode> {
    if args.is_comparison() && args.part.is_none() {
        if raw::job_size()?.is_none_or(|size| size == 1) {
            return compare::in_parts(&args);
        }
        ensure!(args.rank_counts.len() < 2, "a launcher has decided the number of ranks: give --ranks one at most");
    }
    args.ranks = args.rank_counts.get(args.part.unwrap_or(0)).copied();
    on_ranks(args, "bench", Box::new(run::run))
}

/// The variables that give both libraries the blocks and the hosts that the options ask for.
fn variables(args: &Args) -> Vec<(&'static str, String)> {
    const BLOCKS: [&str; 4] = ["NCCL_MAX_CTAS", "NCCL_MIN_CTAS", "NCCL_SYM_CTAS", "NCCL_MIN_P2P_NCHANNELS"];
    let names = &BLOCKS[..if args.only_cap { 1 } else { BLOCKS.len() }];
    let mut variables = Vec::from_iter(names.iter().filter_map(|&name| Some((name, args.blocks?.to_string()))));
    if let Some(host) = pretended_host(args) {
        variables.extend([("NCCL_HOSTID", host), ("NCCL_SOCKET_IFNAME", "lo".into()), ("NCCL_IB_DISABLE", "1".into())]);
    }
    variables
}

/// Of a rank that `oxccl run` has started.
fn pretended_host(args: &Args) -> Option<String> {
    let [rank, ranks] = ["OXCCL_RANK", "OXCCL_RANKS"].map(|name| env::var(name).ok()?.parse::<usize>().ok());
    Some(format!("host-{}", (rank? * args.hosts?).checked_div(ranks?)?))
}

/// Joins the launcher's job, or starts ranks that run this command again. The process must have a single thread.
pub fn on_ranks(mut args: Args, name: &'static str, work: Work) -> Result<ExitCode> {
    let job_size = raw::job_size()?;
    args.apply_ranks_per_process(job_size.is_some())?;
    // A job of one task, such as the shell that `srun --pty` gives, is a place to start ranks from.
    let wants_peers = args.ranks.is_some_and(|ranks| ranks > 1);
    let is_launched = job_size.is_some_and(|size| size != 1 || !wants_peers);
    let queues: Vec<_> = QUEUES.into_iter().filter(|(name, _)| !is_launched && env::var_os(name).is_none()).collect();
    // SAFETY: there is no other thread.
    unsafe {
        args.device.iter().for_each(|device| env::set_var("OXCCL_DEVICE", device));
        variables(&args).iter().for_each(|(name, value)| env::set_var(name, value));
        queues.iter().for_each(|(name, count)| env::set_var(name, count));
    }
    let driver = raw::load_driver(Settings::get()?)?;
    let other = args.against.as_deref().map(Interface::load).transpose()?;
    let bench = Bench { args, driver, other, name, work };
    if is_launched {
        return bench.join_job();
    }

    let gpus = bench.gpu_count()?;
    let ranks = bench.args.ranks.unwrap_or(gpus.clamp(2, oxccl_plan::MAX_HOST_RANKS));
    bench.check(ranks, ranks)?;
    let processes_take_turns = match &bench.driver {
        Some(driver) => ranks > gpus && !driver.device(0)?.info().runs_processes_together,
        None => false,
    };
    if bench.args.threads || (processes_take_turns && !bench.args.processes && bench.args.hosts.is_none()) {
        ensure!(bench.args.hosts.is_none(), "--hosts needs a process for each rank: leave out -g and -t");
        return bench.start_threads(ranks);
    }
    let this = env::current_exe().context("cannot find this program")?;
    let mut launcher = Command::new(&this);
    launcher.args(["run", "--no-prefix", "--grace=2", "-n", &ranks.to_string(), "--"]).arg(&this);
    for (name, _) in queues {
        launcher.env_remove(name);
    }
    Err(launcher.args(env::args_os().skip(1)).exec()).context("cannot start the ranks")
}

struct Bench {
    args: Args,
    driver: Option<Arc<dyn Driver>>,
    other: Option<Interface>,
    /// The communicator's.
    name: &'static str,
    work: Work,
}

impl Bench {
    fn gpu_count(&self) -> Result<usize> {
        Ok(self.driver.as_ref().map_or(Ok(0), |driver| driver.device_count())?)
    }

    /// Refuses now what would otherwise fail late, or on every rank.
    fn check(&self, ranks: usize, on_this_host: usize) -> Result<()> {
        self.args.check(ranks, self.driver.is_some())?;
        if let Some(path) = &self.args.plot {
            let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
            ensure!(is_svg, "--plot draws SVG, so {} must end in .svg", path.display());
            let probe = tempfile::tempfile_in(std::path::absolute(path)?.with_file_name(""));
            probe.map_err(|error| anyhow!("cannot write {}: {}", path.display(), error.kind()))?;
        }
        let system = rustix::system::sysinfo();
        let memory = system.totalram as u128 * u128::from(system.mem_unit);
        let largest = self.args.sizes()?.pop().unwrap_or(0);
        if self.driver.is_none() && (2 * on_this_host * largest) as u128 > memory {
            let [largest, memory] = [largest as u64, memory as u64].map(output::bytes);
            bail!("{} buffers of {largest} (-e) do not fit in this host's {memory} of memory", 2 * on_this_host);
        }
        Ok(())
    }

    fn join_job(&self) -> Result<ExitCode> {
        ensure!(!self.args.threads, "under a launcher each process is one rank: leave out --threads, -g and -t");
        let config = Config::new().name(self.name);
        let comm =
            if self.args.hosts.is_some() { self.join_as_hosts(config)? } else { Communicator::from_env_with(config)? };
        if let Some(ranks) = self.args.ranks.filter(|&ranks| ranks != comm.size()) {
            bail!("--ranks is {ranks}, but the launcher started {}", comm.size());
        }
        self.check(comm.size(), raw::place_on_host(&comm).1)?;
        self.run_rank(&comm, "processes")
    }

    /// The launcher's id serves one host, so the ranks meet there first and pass on another.
    fn join_as_hosts(&self, config: Config) -> Result<Communicator> {
        ensure!(pretended_host(&self.args).is_some(), "--hosts starts its own ranks, and takes no other launcher");
        let mut on_one_host = Config::new().device(Device::Cpu);
        raw::settings_of(&mut on_one_host).host_id = None;
        let (all, gpus) = (Communicator::from_env_with(on_one_host)?, self.gpu_count()?);
        let mut id = if all.rank() == 0 { UniqueId::new()?.to_bytes() } else { [0; 128] };
        all.broadcast_in_place(&mut id, 0)?;
        let device = all.rank().checked_rem(gpus).map_or(Device::Cpu, Device::Gpu);
        Ok(Communicator::new(&UniqueId::from_bytes(&id)?, all.rank(), all.size(), config.device(device))?)
    }

    /// The first error ends the process, since the other ranks may be waiting inside a library that never gives up.
    fn start_threads(self, ranks: usize) -> Result<ExitCode> {
        let (id, gpus, bench) = (UniqueId::local()?, self.gpu_count()?, Arc::new(self));
        let (sender, outcomes) = mpsc::channel();
        let start = |rank: usize| {
            let (bench, sender) = (bench.clone(), sender.clone());
            let config = Config::new().name(bench.name).device(rank.checked_rem(gpus).map_or(Device::Cpu, Device::Gpu));
            thread::Builder::new().spawn(move || match Communicator::new(&id, rank, ranks, config) {
                // The cause is sent before the rank leaves and others fail of that.
                Ok(comm) => drop(sender.send(bench.run_rank(&comm, "threads"))),
                Err(error) => drop(sender.send(Err(error.into()))),
            })
        };
        let threads = (0..ranks).map(start).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
        drop(sender);
        let statuses = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a rank panicked")))?;
        Ok(statuses.into_iter().find(|&status| status != ExitCode::SUCCESS).unwrap_or(ExitCode::SUCCESS))
    }

    fn run_rank(&self, comm: &Communicator, ranks_are: &'static str) -> Result<ExitCode> {
        let run = || {
            // As in any CUDA program, the rank's GPU is its thread's current one. That is how NCCL learns of it.
            match (comm.device(), &self.driver) {
                (Device::Gpu(ordinal), Some(driver)) if driver.name() == "cuda" => {
                    driver.device(ordinal)?.adopt_thread()?
                }
                (Device::Gpu(ordinal), Some(driver)) if driver.name() == "hip" => {
                    raw::driver::hip::set_current_device(ordinal)?
                }
                _ => {}
            }
            if self.driver.is_none() {
                take_own_cores(comm.rank(), comm.size());
            }
            (self.work)(&self.args, comm, self.other.as_ref(), ranks_are)
        };
        run().with_context(|| format!("rank {}", comm.rank()))
    }
}

/// Deals the cores out to the ranks, if there are enough. The scheduler is slow to part two that start on one core.
fn take_own_cores(rank: usize, ranks: usize) {
    let (allowed, mut own) = (sched_getaffinity(None).unwrap_or_default(), CpuSet::new());
    if allowed.count() as usize >= ranks {
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        cores.skip(rank).step_by(ranks).for_each(|core| own.set(core));
        // A refusal only costs steady timings.
        let _ = sched_setaffinity(None, &own);
    }
}
