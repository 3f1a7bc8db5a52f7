//! Two hosts with two links between them, each through a switch of its own. `OXCCL_TEST_CUTS` is how many to make.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use oxccl::{Collectives, Communicator, Config, Op};

use crate::actor::{Actor, all_ask, all_do, all_say, joined, sum};
use crate::namespaces::Namespace;
use crate::{Test, measured, seed};

pub const SLOW_TESTS: &[Test] = &[
    ("calls_outlive_cuts", calls_outlive_cuts),
    ("large_calls_use_both", large_calls_use_both),
    ("a_link_may_stay_cut", a_link_may_stay_cut),
    ("a_host_without_any_is_named", a_host_without_any_is_named),
    ("ranks_leave_and_die_during_a_cut", ranks_leave_and_die_during_a_cut),
];

struct Site {
    switches: Namespace,
    hosts: [Namespace; 2],
}

impl Site {
    fn new() -> Self {
        let (switches, hosts) = (Namespace::new().unwrap(), [(); 2].map(|()| Namespace::new().unwrap()));
        for link in 0..2 {
            switches.run(&format!("ip link add name switch{link} up type bridge"));
            for (number, host) in hosts.iter().enumerate() {
                let (port, pid) = (format!("port{link}{number}"), host.0.id());
                switches.run(&format!(
                    "ip link add name {port} up master switch{link} type veth peer name link{link} netns {pid}"
                ));
                host.run(&format!(
                    "echo host{number} > /proc/sys/kernel/hostname; ip link set lo up; ip link set link{link} up
                     ip address add 10.9.{link}.{}/24 dev link{link}
                     until ip link show link{link} | grep -q 'state UP'; do sleep 0.02; done",
                    number + 1
                ));
            }
        }
        Self { switches, hosts }
    }

    fn job(&self, hosts: &[usize], variables: &str) -> Vec<Actor> {
        joined(hosts.iter().map(|&host| self.hosts[host].actor(variables)).collect())
    }

    /// In one of three ways: the switch drops all, the cable is pulled, or the host's own interface goes down.
    fn cut(&self, link: usize, host: usize, way: usize) {
        match way {
            0 => self.switches.run(&format!("ip link set port{link}{host} nomaster")),
            1 => self.switches.run(&format!("ip link set port{link}{host} down")),
            _ => self.hosts[host].run(&format!("ip link set link{link} down")),
        }
    }

    fn mend(&self, link: usize, host: usize) {
        self.switches.run(&format!("ip link set port{link}{host} up master switch{link}"));
        self.hosts[host].run(&format!("ip link set link{link} up"));
    }

    /// The bytes that the first host has received on each link.
    fn received(&self) -> [u64; 2] {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.hosts[0].0.id())).unwrap();
        let count = |name| table.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
        ["link0:", "link1:"].map(count)
    }

    /// Waits until these links carry data. A loaded machine may take any time over that, so it fails only if the calls
    /// have stopped, or have long gone on without them.
    fn await_traffic(&self, links: &[usize]) {
        let (started, before) = (Instant::now(), self.received());
        let (mut total, mut grown_at) = (0, started);
        loop {
            let now = self.received();
            let new = [0, 1].map(|link| now[link] - before[link]);
            if links.iter().all(|&link| new[link] >= 2 << 20) {
                return;
            }
            if new[0] + new[1] > total + (256 << 10) {
                (total, grown_at) = (new[0] + new[1], Instant::now());
            }
            assert!(grown_at.elapsed() < Duration::from_secs(90), "the calls have stopped after {new:?} bytes");
            let is_passed_over = total > 64 << 20 && started.elapsed() > Duration::from_secs(25);
            assert!(!is_passed_over, "the links have carried {new:?} bytes, and {links:?} should");
            sleep(Duration::from_millis(20));
        }
    }
}

/// Runs `meanwhile` under checked traffic, whose calls have up to so many elements.
pub fn churning(actors: &mut [Actor], most: usize, meanwhile: impl FnOnce()) {
    let folder = tempfile::tempdir().unwrap();
    let stop = folder.path().join("stop");
    actors.iter_mut().for_each(|actor| actor.tell(&format!("churn-until {} {most}", stop.display())));
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
    std::fs::write(stop, "").unwrap();
    all_say(actors.iter_mut().map(Actor::answer), &["ok"]);
    outcome.unwrap();
}

pub fn cuts() -> usize {
    std::env::var("OXCCL_TEST_CUTS").map_or(4, |cuts| cuts.parse().expect("OXCCL_TEST_CUTS is a number"))
}

/// No actor has warned twice of any of the ports, and some actor has warned.
pub fn assert_warned_once(actors: &mut [Actor], ports: [&str; 2]) {
    let logs: Vec<_> = actors.iter_mut().map(Actor::log).collect();
    let count = |log: &str, port| {
        let names = |line: &&str| line.split(" through ").nth(1).is_some_and(|rest| rest.starts_with(port));
        log.lines().filter(|line| line.contains("WARN")).filter(names).count()
    };
    assert_eq!(logs.iter().flat_map(|log| ports.map(|port| count(log, port))).max(), Some(1), "{logs:?}");
}

/// For an actor: calls of all sizes, in which no element repeats an earlier call's, until the file exists.
pub fn churn(comm: &Communicator, stop: &Path, most: usize) -> oxccl::Result<String> {
    let (rank, ranks, mut random) = (comm.rank(), comm.size(), fastrand::Rng::with_seed(seed()));
    let values: Vec<u64> = (0..2 * most).map(|_| random.u64(..1 << 40)).collect();
    let (mut output, mut is_over) = (vec![0; most], [0u8]);
    while is_over == [0] {
        // SAFETY: a plain call, which gives the actor more time.
        unsafe { libc::alarm(100) };
        let (count, first) = (random.usize(1..most) >> (4 * random.usize(..4)), random.usize(..most - 1000));
        let (input, output) = (|rank: usize| &values[first + rank..][..count], &mut output[..count]);
        match random.u8(..8) {
            0 => drop(comm.split(None, 0, Config::new())?),
            1 | 2 => {
                let from = random.usize(..ranks);
                let to = (from + random.usize(1..ranks)) % ranks;
                if rank == from {
                    comm.send(input(from), to)?;
                } else if rank == to {
                    comm.recv(&mut *output, from)?;
                    assert!(output == input(from));
                }
            }
            _ => {
                comm.all_reduce(input(rank), &mut *output, Op::Sum)?;
                // Each sum is the last, less its first term and with a new last one.
                let (mut expected, mut index) = (values[first..][..ranks].iter().sum::<u64>(), first);
                for &found in &*output {
                    assert!(found == expected);
                    (expected, index) = (expected + values[index + ranks] - values[index], index + 1);
                }
            }
        }
        sleep(Duration::from_millis(3));
        is_over = [stop.exists().into()];
        comm.all_reduce_in_place(&mut is_over, Op::Max)?;
    }
    Ok("ok".into())
}

/// For an actor: the seconds of one sum, after another that has let its connections settle.
pub fn time_sums(comm: &Communicator, count: usize) -> oxccl::Result<String> {
    sum(comm, count / 8)?;
    let mut data = vec![1u64; count];
    sum(comm, 1)?;
    let started = Instant::now();
    comm.all_reduce_in_place(&mut data, Op::Sum).map(|()| started.elapsed().as_secs_f64().to_string())
}

fn calls_outlive_cuts() {
    let (site, mut random) = (Site::new(), fastrand::Rng::with_seed(seed()));
    let (mut actors, mut waits) = (site.job(&[0, 1, 1], ""), Vec::new());
    churning(&mut actors, 1 << 18, || {
        site.await_traffic(&[0, 1]);
        for cut in 0..cuts() {
            let (link, host) = (random.usize(..2), random.usize(..2));
            site.cut(link, host, random.usize(..3));
            let started = Instant::now();
            // One in four ends at any moment, perhaps in the middle of a move.
            if cut % 4 == 3 {
                sleep(Duration::from_millis(random.u64(..1200)));
            } else {
                site.await_traffic(&[1 - link]);
                waits.push(started.elapsed());
            }
            site.mend(link, host);
            site.await_traffic(&[link]);
        }
    });
    waits.sort();
    println!(
        "measured: after a cut, 2 MiB more had crossed in {:.1?} in the median, and {:.1?} at most",
        waits[waits.len() / 2],
        waits[waits.len() - 1]
    );
    assert_warned_once(&mut actors, ["link0", "link1"]);
}

fn large_calls_use_both() {
    let site = Site::new();
    for (host, link) in site.hosts.iter().flat_map(|host| [(host, 0), (host, 1)]) {
        host.run(&format!("tc qdisc add dev link{link} root tbf rate 200mbit burst 128kb latency 100ms"));
    }
    let time = |variables| all_ask(&mut site.job(&[0, 1], variables), "time-sums 4000000")[0].parse::<f64>().unwrap();
    let (both, [first, second]) = (time(""), site.received());
    assert!(first.max(second) < first.min(second) * 2, "{first} and {second}");
    let one = time("NCCL_SOCKET_IFNAME=link0");
    println!(
        "measured: 32 MB took {one:.3} s on one link and {both:.3} s on two, which is {:.2} times as fast",
        one / both
    );
}

/// For longer than a host may be silent.
fn a_link_may_stay_cut() {
    let site = Site::new();
    let mut actors = site.job(&[0, 1, 0, 1], "");
    all_do(&mut actors, "sum 1000");
    site.cut(0, 1, 0);
    sleep(Duration::from_secs(25));
    ["sum 1000000", "split 4", "sum 1000000", "check"].into_iter().for_each(|order| all_do(&mut actors, order));
}

fn a_host_without_any_is_named() {
    let site = Site::new();
    let mut actors = site.job(&[0, 1], "");
    all_do(&mut actors, "sum 1000000");
    (0..2).for_each(|link| site.cut(link, 1, 0));
    let started = Instant::now();
    all_say(all_ask(&mut actors, "sum-for-ever"), &["Remote", "cannot be reached from rank"]);
    measured("news of two cuts", started);
}

fn ranks_leave_and_die_during_a_cut() {
    for dies in [false, true] {
        let site = Site::new();
        let mut actors = Vec::from_iter(site.hosts.iter().map(|host| host.actor("")));
        // New paths must be encrypted too, or their listeners would refuse them.
        all_do(&mut actors, "encrypt sesame");
        let mut actors = joined(actors);
        all_do(&mut actors, "sum 1000000");
        site.cut(0, 0, 0);
        if dies {
            // The calls have the control connection move too.
            all_do(&mut actors, "sum 1");
            sleep(Duration::from_secs(2));
            all_do(&mut actors, "sum 1000000");
            drop(actors.pop());
            all_say(all_ask(&mut actors, "await-failure"), &["Remote [1]", "crashed or was killed"]);
        } else {
            ["send 0 100", "leave"].into_iter().for_each(|order| all_do(&mut actors[1..], order));
            all_do(&mut actors[..1], "recv 1 100");
            all_say(all_ask(&mut actors[..1], "sum 1"), &["Remote [1]", "left"]);
        }
    }
}
