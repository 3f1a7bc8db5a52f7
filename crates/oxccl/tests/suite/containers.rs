//! Ranks in containers, each of which has a name, pids, users and a `/dev/shm` of its own, and shows one GPU.

use std::process::{Command, Stdio};

use oxccl::{ErrorKind, UniqueId};
use oxccl_core::raw::{self, Call, Collective, DataType};

use crate::harness::{Ending, HOST, Job};
use crate::links::{bridged_pairs, links_of_send, run};
use crate::rank::{Setup, assert_fails};

const UNSHARE: &str = "unshare --map-root-user --uts --ipc --mount --pid --mount-proc --kill-child";

pub fn jobs() -> Vec<Job> {
    let job = |name: &str, flags: &str| {
        let unshare = Vec::from_iter(format!("{UNSHARE} {flags}").split_whitespace().map(String::from));
        let can_be_made = || {
            let trial = Command::new("unshare").args(&unshare[1..]).arg("true").stderr(Stdio::null()).status();
            trial.is_ok_and(|status| status.success())
        };
        // The first process of a namespace cannot kill itself, so a shell takes that place.
        let shell = ["sh", "-c", "\"$0\"; exit $?"].map(String::from);
        Job::new(&format!("containers::{name}"), HOST, 4, one_host)
            .on(bridged_pairs)
            .metered()
            .in_containers([&unshare[..], &shell].concat())
            .after(furnish)
            .judged_by(one_was_killed_and_no_link_was_lost)
            .ignored_unless(std::env::var_os("SUITE_JOB").is_some() || can_be_made())
    };
    let rack = Job::on_hosts("lone_gpus_find_their_fabric", HOST, &[0, 1], one_rack).with_fabric();
    vec![
        job("on_one_network", ""),
        job("with_networks_of_their_own", "--net").with("NCCL_IPC_USE_ABSTRACT_SOCKET", "0"),
        rack.in_containers(Vec::new()).after(|| load_nvml("POD")),
    ]
}

fn number() -> String {
    std::env::var("SUITE_FIRST_RANK").unwrap()
}

fn furnish() {
    rustix::system::sethostname(format!("box{}", number()).as_bytes()).unwrap();
    assert!(Command::new("mount").args(["-t", "tmpfs", "none", "/dev/shm"]).status().unwrap().success());
    load_nvml("BRIDGED");
}

/// Discovery then finds the stand-in for NVML by its name, and it shows this process's GPU alone.
fn load_nvml(machine: &str) {
    let folder = tempfile::tempdir().unwrap();
    let [source, library] = ["nvml.c", "nvml.so"].map(|name| folder.path().join(name));
    std::fs::write(&source, include_str!("../../../oxccl-topo/src/discover/tests/nvml.c")).unwrap();
    let flags =
        ["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-D", machine, "-D", &format!("ONLY={}", number())];
    assert!(Command::new("cc").args(flags).arg(source).arg("-o").arg(&library).status().unwrap().success());
    // SAFETY: the library has no initialisers.
    std::mem::forget(unsafe { libloading::Library::new(&library) }.unwrap());
}

fn one_host(setup: &Setup) {
    if setup.rank == 0 {
        setup.post("own-id", &UniqueId::new().unwrap().to_bytes());
    }
    let id = UniqueId::from_bytes(&setup.await_post("own-id").try_into().unwrap()).unwrap();
    let rank = Setup { id, ..setup.clone() }.join();
    let links = links_of_send(setup, &rank, setup.machine.as_ref().unwrap(), 1);
    assert!(links.as_ref().is_none_or(|links| links == &["NVLink GPU0 - GPU1"]), "{links:?}");

    // A schedule needs the links of the GPUs that rank 0 does not see.
    let call = Call::new(Collective::AllReduce, 100_000, DataType::F32);
    assert!(raw::selector_of(&rank.comm).scheduled(&call).is_some());
    run(&rank, call, 1);

    setup.meet("summed");
    if rank.rank == 3 {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    }
    assert_fails(rank.sum_ranks(), ErrorKind::Remote, &["rank 3 (host box3, pid 2)"]);
}

/// A pair that tried to map across the CPUs would have given a warning.
fn one_was_killed_and_no_link_was_lost(ending: &Ending) {
    assert!(ending.statuses.iter().map(|status| status.code()).eq([0, 0, 0, 128 + libc::SIGKILL].map(Some)));
    assert!(!ending.output.contains("in host memory instead"));
}

fn one_rack(setup: &Setup) {
    let rank = setup.join();
    assert!(raw::selector_of(&rank.comm).single_host().is_some());
    rank.sum_ranks().unwrap();
}
