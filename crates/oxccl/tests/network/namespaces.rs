//! Hosts that are network namespaces, each with a cable to one switch. Host `n` is 10.9.0.n+1 and fd09::n+1.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use crate::actor::{Actor, ROLE, all_ask, all_do, all_say, joined};
use crate::{Test, measured};

pub const TESTS: &[Test] = &[
    ("hosts_meet_over_ipv4_and_ipv6", hosts_meet_over_ipv4_and_ipv6),
    ("an_interface_that_leads_nowhere_is_passed_over", an_interface_that_leads_nowhere_is_passed_over),
    ("an_interface_that_cannot_work_is_named", an_interface_that_cannot_work_is_named),
    ("one_host_needs_no_network", one_host_needs_no_network),
    ("hosts_without_a_shared_home_fail_at_once", hosts_without_a_shared_home_fail_at_once),
    ("the_variables_of_torchrun_and_srun_suffice", the_variables_of_torchrun_and_srun_suffice),
];

pub const SLOW_TESTS: &[Test] = &[
    ("a_partition_is_named_while_idle", || a_cut_is_named("nomaster", "await-failure")),
    ("a_partition_is_named_during_calls", || a_cut_is_named("nomaster", "sum-for-ever")),
    ("a_pulled_cable_is_named_during_calls", || a_cut_is_named("down", "sum-for-ever")),
];

/// A network and a host name, which last as long as the process that holds them.
pub struct Namespace(pub Child);

impl Namespace {
    pub fn new() -> Option<Self> {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "--uts", "sh", "-c", "echo && exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut namespace = Self(holder.stderr(Stdio::null()).spawn().ok()?);
        std::io::Read::read_exact(namespace.0.stdout.as_mut()?, &mut [0]).ok().map(|()| namespace)
    }

    fn enter(&self, inner: &Command) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--uts", "--target", &self.0.id().to_string()]).arg(inner.get_program());
        command.args(inner.get_args()).envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    fn try_run(&self, script: &str) -> bool {
        self.enter(Command::new("sh").args(["-ec", script])).status().is_ok_and(|status| status.success())
    }

    pub fn run(&self, script: &str) {
        assert!(self.try_run(script), "{script}");
    }

    pub fn actor(&self, variables: &str) -> Actor {
        let variables = variables.split(' ').filter_map(|pair| pair.split_once('='));
        Actor::start(&mut self.enter(Actor::command().envs(variables)))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn can_be_made() -> bool {
    Namespace::new()
        .is_some_and(|trial| trial.try_run("exec 2>&-; ip link add name switch type bridge; ip link add type veth"))
}

pub struct Site {
    switch: Namespace,
    pub hosts: Vec<Namespace>,
}

impl Site {
    pub fn new(hosts: usize, has_ipv4: bool) -> Self {
        let switch = Namespace::new().unwrap();
        switch.run("ip link add name switch up type bridge");
        let host = |number: usize| {
            let host = Namespace::new().unwrap();
            switch.run(&format!(
                "ip link add name port{number} up master switch type veth peer name eth0 netns {}",
                host.0.id()
            ));
            let address = if has_ipv4 { format!("10.9.0.{number}/24") } else { format!("fd09::{number}/64 nodad") };
            // The name is the address, so that it needs no resolver.
            host.run(&format!(
                "echo 10.9.0.{number} > /proc/sys/kernel/hostname; ip link set lo up; ip link set eth0 up
                 ip address add {address} dev eth0; until ip link show eth0 | grep -q 'state UP'; do sleep 0.02; done"
            ));
            host
        };
        Self { hosts: (1..=hosts).map(host).collect(), switch }
    }

    pub fn actors(&self, hosts: &[usize], variables: &str) -> Vec<Actor> {
        hosts.iter().map(|&host| self.hosts[host].actor(variables)).collect()
    }
}

fn hosts_meet_over_ipv4_and_ipv6() {
    for (has_ipv4, root) in [(true, "10.9.0.2:4000"), (false, "[fd09::2]:4000")] {
        let site = Site::new(3, has_ipv4);
        for variables in ["", &format!("NCCL_COMM_ID={root}")] {
            all_do(&mut joined(site.actors(&[1, 0, 1, 2, 0, 1], variables)), "sum 100000");
        }
    }
}

/// Each host's preferred addresses are a black hole to the others, and one that all have, as Docker's is.
fn an_interface_that_leads_nowhere_is_passed_over() {
    let site = Site::new(2, true);
    for (number, host) in site.hosts.iter().enumerate() {
        host.run(&format!(
            "ip link add name ib0 up type veth peer name ib1; ip link set ib1 up
             ip address add 10.8.0.1{number}/24 dev ib0; ip address add 172.17.0.1/16 dev ib1
             until ip link show ib0 | grep -q 'state UP'; do sleep 0.02; done"
        ));
    }
    all_do(&mut joined(site.actors(&[0, 1, 0, 1], "")), "sum 100000");
}

fn an_interface_that_cannot_work_is_named() {
    let site = Site::new(2, true);
    for (first, second, cause) in
        [("lo", "eth", "has no interface that other hosts can reach"), ("eth", "^eth", "has only loopback")]
    {
        let mut actors = [(0, first), (1, second)]
            .map(|(host, filter)| site.hosts[host].actor(&format!("NCCL_SOCKET_IFNAME={filter}")));
        let id = actors[0].ask("id");
        crate::actor::start_joining(&mut actors, 2, &id);
        all_say([actors[1].answer()], &["InvalidUsage [1]", cause, "NCCL_SOCKET_IFNAME"]);
    }
}

/// Not even loopback is up.
fn one_host_needs_no_network() {
    let host = Namespace::new().unwrap();
    all_do(&mut joined(Vec::from_iter((0..3).map(|_| host.actor("")))), "sum 1000");
}

fn the_variables_of_torchrun_and_srun_suffice() {
    let site = Site::new(2, true);
    for variables in [
        "RANK=# WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=10.9.0.1 MASTER_PORT=29500",
        // Its store does not answer.
        "RANK=# WORLD_SIZE=4 MASTER_ADDR=10.9.0.1 MASTER_PORT=29501 TORCHELASTIC_USE_AGENT_STORE=True",
        "WORLD_SIZE=4 SLURM_PROCID=# SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2 \
         SLURM_STEP_NODELIST=10.9.0.[1-2] OXCCL_SECRET=sesame",
    ] {
        let actor = |rank: usize| site.hosts[rank / 2].actor(&variables.replace('#', &rank.to_string()));
        let mut actors = Vec::from_iter((0..4).map(actor));
        for _ in 0..3 {
            all_do(&mut actors, "join-job");
            all_do(&mut actors, "sum 1000");
        }
    }
}

/// With PyTorch's own store, on a host that has no rank 0, and then on one that has no rank at all.
pub fn torchruns_store_need_not_be_with_rank_zero(python: &str) {
    let site = Site::new(3, true);
    let script = "import sys, torch.distributed as d
store = d.TCPStore('127.0.0.1', 29400, is_master=True, wait_for_workers=False)
print(flush=True)
for _ in sys.stdin: print(store.num_keys(), flush=True)";
    let mut store = Actor::start(&mut site.hosts[0].enter(Command::new(python).args(["-c", script])));
    store.answer();
    let keys = store.ask("");
    for hosts in [[1, 1, 0, 0], [2, 2, 1, 1], [0, 0, 2, 2]] {
        let job =
            "WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=10.9.0.1 MASTER_PORT=29400 TORCHELASTIC_USE_AGENT_STORE=True";
        let mut actors =
            Vec::from_iter((0..4).map(|rank| site.hosts[hosts[rank]].actor(&format!("RANK={rank} {job}"))));
        for _ in 0..2 {
            all_do(&mut actors, "join-job");
            all_do(&mut actors, "sum 1000");
        }
        assert_eq!(store.ask(""), keys, "a restarted job would find where rank 0 used to be");
    }
}

fn hosts_without_a_shared_home_fail_at_once() {
    let (site, homes) = (Site::new(2, true), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let actor = |rank: usize| {
        let job = "WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=10.9.0.1 MASTER_PORT=29500";
        site.hosts[rank / 2].actor(&format!("RANK={rank} HOME={} {job}", homes[rank / 2].path().display()))
    };
    all_say(all_ask(&mut Vec::from_iter((0..4).map(actor)), "join-job"), crate::secrets::DISAGREEMENT);
}

/// Host 2, with ranks 4 and 5, is cut off.
fn a_cut_is_named(how: &str, order: &str) {
    let site = Site::new(3, true);
    let mut actors = joined(site.actors(&[0, 0, 1, 1, 2, 2], ""));
    all_do(&mut actors, "sum 1000");
    actors.iter_mut().for_each(|actor| actor.tell(order));
    site.switch.run(&format!("sleep 0.3; ip link set port3 {how}"));
    let started = Instant::now();
    let (survivors, cut_off) = actors.split_at_mut(4);
    all_say(
        survivors.iter_mut().map(Actor::answer),
        &["Remote [4, 5] host 10.9.0.3, with ranks 4-5, cannot be reached"],
    );
    all_say(cut_off.iter_mut().map(Actor::answer), &["Remote", "cannot be reached from rank"]);
    measured("news of a cut", started);
    all_do(survivors, "shrink 4 5");
    all_say(all_ask(survivors, "sum 1000"), &["ok"]);
}

/// A real `mpirun`, with an `ssh` that enters the namespaces.
pub fn mpirun_starts_a_job(mpirun: &str) {
    let (site, folder) = (Site::new(3, true), tempfile::tempdir().unwrap());
    let ssh = folder.path().join("enter");
    let cases: String =
        (1..).zip(&site.hosts).map(|(number, host)| format!("10.9.0.{number}) pid={};; ", host.0.id())).collect();
    let script =
        format!("#!/bin/sh\ncase $1 in {cases} esac\nshift\nexec nsenter --net --uts --target $pid sh -c \"$*\"\n");
    std::fs::write(&ssh, script).unwrap();
    std::fs::set_permissions(&ssh, PermissionsExt::from_mode(0o755)).unwrap();

    let version = String::from_utf8(Command::new(mpirun).arg("--version").output().unwrap().stdout).unwrap();
    // Rank 0 is not on mpirun's own host. Open MPI 4 may keep its PMIx to itself, and Hydra has none.
    let (options, names_root) = match version.contains("HYDRA") {
        true => ("-launcher rsh -launcher-exec SSH -hosts", false),
        false => ("--allow-run-as-root --bind-to none --mca plm_rsh_agent SSH --host", !version.contains("MPI) 4.")),
    };
    for (hosts, is_one) in [("10.9.0.2:2,10.9.0.3:2", false), ("10.9.0.2:4", true)] {
        let mut command = Command::new(mpirun);
        command.args(options.replace("SSH", ssh.to_str().unwrap()).split(' ')).args([hosts, "-n", "4", "env"]);
        command.args([&format!("{ROLE}=launched"), "OXCCL_DEVICE=cpu", "OXCCL_SETUP_TIMEOUT=60"]);
        let home = tempfile::tempdir().unwrap();
        command.arg(format!("HOME={}", home.path().display()));
        command.args((!names_root && !is_one).then_some("NCCL_COMM_ID=10.9.0.2:4000"));
        command.arg(std::env::current_exe().unwrap()).env("TMPDIR", folder.path());
        let output = site.hosts[0].enter(&command).stdin(Stdio::null()).output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && (0..4).all(|rank| said.contains(&format!("{rank} of 4"))), "{output:?}");
        let has_channel = if version.contains("HYDRA") { !is_one } else { names_root };
        assert!(!has_channel || !home.path().join(".config").exists(), "the secret did not come from the launcher");
    }
}
