//! Reads a process's place in its job from its launcher's variables.

use std::ffi::OsString;

use super::pmi;
use super::torch_store::Store;
use crate::config::values::{read, text, whole_number};
use crate::{Error, Result};

/// One launcher's variables.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// Together they tell the job from others.
    job: &'static [&'static str],
    /// Where rank 0 is, given the job's size.
    hosts: fn(&Variables<'_>, usize) -> Result<Hosts>,
    channel: Channel,
}

/// How a launcher's ranks can agree on a secret that nobody else sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Channel {
    /// The job's name is random, and is only in its ranks' environment.
    Name,
    Pmix,
    Pmi,
    None,
}

/// Inner launchers come first, since mpirun may itself have been started by srun. [`Launcher::is_around_torch`] decides for
/// torchrun's variables, which many others set too.
const LAUNCHERS: &[Launcher] = &[
    Launcher {
        rank: "OXCCL_RANK",
        size: "OXCCL_RANKS",
        local_rank: "OXCCL_RANK",
        job: &["OXCCL_JOB"],
        hosts: |_, _| Ok(Hosts::One),
        channel: Channel::Name,
    },
    Launcher {
        rank: "RANK",
        size: TORCH_SIZE,
        local_rank: "LOCAL_RANK",
        job: &["MASTER_ADDR", "MASTER_PORT"],
        hosts: |variables, size| {
            let master = variables.text("MASTER_ADDR")?.unwrap_or_default();
            Ok(match variables.number("LOCAL_WORLD_SIZE")? {
                Some(here) if here == size => Hosts::One,
                None if ["localhost", "127.0.0.1", "::1"].contains(&&*master) => Hosts::Unstated,
                _ if variables.text("TORCHELASTIC_USE_AGENT_STORE")?.is_some_and(|is_used| is_used == "True") => {
                    let port =
                        read("MASTER_PORT", variables.0("MASTER_PORT"), |port| port.parse().map_err(|_| "a port"))?;
                    Hosts::KnownToStore(master, port.unwrap_or_default())
                }
                _ => Hosts::FirstIs(master),
            })
        },
        channel: Channel::None,
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        job: &["PMIX_NAMESPACE"],
        hosts: |variables, size| variables.by_local_size("OMPI_COMM_WORLD_LOCAL_SIZE", size, Hosts::KnownToPmix),
        channel: Channel::Pmix,
    },
    Launcher {
        rank: "PMI_RANK",
        size: HYDRA_SIZE,
        local_rank: "MPI_LOCALRANKID",
        job: &[],
        hosts: |variables, size| variables.by_local_size("MPI_LOCALNRANKS", size, Hosts::Unknown),
        channel: Channel::Pmi,
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: SLURM_SIZE,
        local_rank: "SLURM_LOCALID",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        hosts: |variables, _| {
            let several = |list: String| Hosts::FirstIs(first_of_host_list(&list));
            Ok(match variables.number("SLURM_STEP_NUM_NODES")? {
                None => Hosts::Unstated,
                Some(1) => Hosts::One,
                Some(_) => variables.text("SLURM_STEP_NODELIST")?.map_or(Hosts::Unknown, several),
            })
        },
        channel: Channel::None,
    },
];

/// srun can set it too.
const HYDRA_SIZE: &str = "PMI_SIZE";
const TORCH_SIZE: &str = "WORLD_SIZE";
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";

impl Launcher {
    /// Whether `RANK` and `WORLD_SIZE` were set for this very process, after this launcher had started it or an
    /// ancestor; and not for a whole node or job, before. All ranks must answer alike, so no rank's number counts.
    fn is_around_torch(&self, variables: &Variables<'_>) -> Result<bool> {
        let (world, own) = (variables.number(TORCH_SIZE)?, variables.number(self.size)?);
        Ok(match self.channel {
            _ if variables.text("TORCHELASTIC_RUN_ID")?.is_some() => true,
            // `oxccl run` sets them itself.
            Channel::Name => world > own,
            _ => world >= own && variables.text("LOCAL_RANK")?.is_some() || world > own && self.size == SLURM_SIZE,
        })
    }
}

/// Each launcher sets one of these.
pub fn size_variables() -> impl Iterator<Item = &'static str> {
    LAUNCHERS.iter().map(|launcher| launcher.size)
}

/// What a launcher says of the job's hosts.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Hosts {
    One,
    /// One, unless `NCCL_COMM_ID` is set.
    Unstated,
    /// Several, and rank 0 is on this one.
    FirstIs(String),
    /// Several, and torchrun has a store at this host and port.
    KnownToStore(String, u16),
    KnownToPmix,
    Unknown,
}

/// A process's place in its job.
pub struct Launched {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub(super) job: String,
    pub(super) hosts: Hosts,
    pub(super) channel: Channel,
    /// Rank 0 keeps it until the ranks have met.
    pub(super) store: Option<Store>,
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn number(&self, name: &str) -> Result<Option<usize>> {
        read(name, self.0(name), whole_number)
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        read(name, self.0(name), text::<String>)
    }

    fn by_local_size(&self, name: &str, size: usize, several: Hosts) -> Result<Hosts> {
        Ok(self.number(name)?.map_or(Hosts::Unstated, |here| if here == size { Hosts::One } else { several }))
    }
}

/// The launcher that started this process itself, among those whose variables it has.
fn innermost(variables: &Variables<'_>) -> Result<Option<&'static Launcher>> {
    let is_set = |name: &str| variables.text(name) != Ok(None);
    let is_plain_srun = is_set(SLURM_SIZE) && !is_set("MPI_LOCALNRANKS");
    let sized = || LAUNCHERS.iter().filter(|it| is_set(it.size) && (it.size != HYDRA_SIZE || !is_plain_srun));
    let whole = |is_torch| sized().find(|it| is_set(it.rank) && (it.size == TORCH_SIZE) == is_torch);
    Ok(match (whole(true), whole(false)) {
        (Some(torch), Some(other)) => Some(if other.is_around_torch(variables)? { torch } else { other }),
        // A size without a rank is an error.
        (torch, other) => torch.or(other).or(sized().next()),
    })
}

/// The size of the job that a launcher has started this process in.
pub fn job_size() -> Result<Option<usize>> {
    let variables = Variables(&|name| std::env::var_os(name));
    innermost(&variables)?.map_or(Ok(None), |launcher| variables.number(launcher.size))
}

/// The rank that a launcher has given this process, for messages.
pub fn global_rank() -> Option<u32> {
    let variables = Variables(&|name| std::env::var_os(name));
    // A job of one task may have started the ranks by itself.
    let launcher = innermost(&variables).ok()?.filter(|it| variables.number(it.size) != Ok(Some(1)))?;
    variables.number(launcher.rank).ok()??.try_into().ok()
}

/// This process's place, unless no launcher started it.
pub fn place(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Option<Launched>> {
    let variables = Variables(&lookup);
    let Some(launcher) = innermost(&variables)? else { return Ok(None) };
    let unset = |variable: &str| Error::argument(format!("{} is set, so {variable} must be too", launcher.size));
    let number = |variable| variables.number(variable)?.ok_or_else(|| unset(variable));
    let (size, rank) = (number(launcher.size)?, number(launcher.rank)?);
    let part = |variable: &&str| variables.text(variable)?.ok_or_else(|| unset(variable));
    let mut job = launcher.job.iter().map(part).collect::<Result<Vec<_>>>()?.join(" ");
    let hosts = (launcher.hosts)(&variables, size)?;
    if launcher.size == HYDRA_SIZE && hosts == Hosts::One {
        // Hydra gives a job no name. On one host, the process at the other end of its socket stands for it.
        job = format!("{:?}", pmi::proxy().map(|(_, pid)| pid).or_else(rustix::process::getppid));
    }
    let local_rank = variables.number(launcher.local_rank)?.unwrap_or(rank);
    Ok(Some(Launched { rank, size, local_rank, job, hosts, channel: launcher.channel, store: None }))
}

/// Slurm writes `gpu[07-09,12],login1` for five hosts.
fn first_of_host_list(list: &str) -> String {
    let (mut is_in_brackets, mut is_past_first) = (false, false);
    let mut name = String::new();
    for letter in list.chars() {
        match letter {
            '[' | ']' => (is_in_brackets, is_past_first) = (letter == '[', false),
            ',' | '-' if is_in_brackets => is_past_first = true,
            ',' => break,
            _ if is_past_first => {}
            _ => name.push(letter),
        }
    }
    name
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    const SRUN: &str = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_JOB_ID=7 SLURM_STEP_ID=2 \
                        SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu-[07-08] PMI_RANK=9 PMI_SIZE=16";
    const NODE: &str = "RANK=3 WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=29500";
    const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=3 WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=29500";

    /// The first value of a variable counts.
    pub fn place_in(variables: &str) -> Result<Option<Launched>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        place(|name| pairs().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let first_is = |host: &str| Hosts::FirstIs(host.into());
        let open_mpi = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 PMIX_NAMESPACE=n";
        for (inner, rank, size, local_rank, job, hosts) in [
            (String::new(), 9, 16, 1, "7 2", first_is("gpu-07")),
            ("SLURM_STEP_NUM_NODES=1".into(), 9, 16, 1, "7 2", Hosts::One),
            (TORCHRUN.into(), 3, 4, 3, "node1 29500", first_is("node1")),
            (format!("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 {TORCHRUN}"), 3, 4, 1, "node1 29500", first_is("node1")),
            (format!("LOCAL_WORLD_SIZE=4 {TORCHRUN}"), 3, 4, 3, "node1 29500", Hosts::One),
            (format!("MASTER_ADDR=localhost {TORCHRUN}"), 3, 4, 3, "localhost 29500", Hosts::Unstated),
            (format!("OMPI_COMM_WORLD_LOCAL_SIZE=2 {open_mpi}"), 2, 4, 0, "n", Hosts::KnownToPmix),
            // What a batch script or a pod has set for all of its processes.
            ("WORLD_SIZE=16".into(), 9, 16, 1, "7 2", first_is("gpu-07")),
            (format!("WORLD_SIZE=16 {NODE}"), 9, 16, 1, "7 2", first_is("gpu-07")),
            (format!("{NODE} {open_mpi}"), 2, 4, 0, "n", Hosts::Unstated),
            (format!("WORLD_SIZE=32 {NODE} {open_mpi}"), 2, 4, 0, "n", Hosts::Unstated),
            // What a wrapper or a spawning parent has set for each.
            (format!("LOCAL_RANK=1 {NODE} {open_mpi}"), 3, 4, 1, "node1 29500", first_is("node1")),
            (format!("WORLD_SIZE=32 {NODE}"), 3, 32, 3, "node1 29500", first_is("node1")),
            (format!("LOCAL_RANK=3 {NODE} OXCCL_RANK=3 OXCCL_RANKS=4 OXCCL_JOB=j"), 3, 4, 3, "j", Hosts::One),
            (format!("{TORCHRUN} OXCCL_RANK=0 OXCCL_RANKS=4 OXCCL_JOB=j"), 3, 4, 3, "node1 29500", first_is("node1")),
            ("PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=3 MPI_LOCALRANKID=2".into(), 5, 6, 2, "", Hosts::Unknown),
        ] {
            let found = place_in(&format!("{inner} {SRUN}")).unwrap().unwrap();
            let found = (found.rank, found.size, found.local_rank, &*found.job, found.hosts);
            assert_eq!(found, (rank, size, local_rank, job, hosts), "{inner}");
        }
        assert!(place_in("RANK=7").unwrap().is_none());
        let refusal = |variables| place_in(variables).err().unwrap().to_string();
        assert_eq!(refusal("RANK=3 WORLD_SIZE=4"), "WORLD_SIZE is set, so MASTER_ADDR must be too");
        assert_eq!(refusal("WORLD_SIZE=4"), "WORLD_SIZE is set, so RANK must be too");
    }

    #[test]
    fn slurms_lists_give_their_first_host() {
        for (list, first) in
            [("a", "a"), ("a-1,b", "a-1"), ("gpu[07-09,12],x", "gpu07"), ("r[1,3]-n[04-05].ib", "r1-n04.ib")]
        {
            assert_eq!(first_of_host_list(list), first);
        }
    }
}
