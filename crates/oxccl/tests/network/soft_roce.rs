//! Two hosts that share the two devices of `.ci/soft-roce-vm`, whose interfaces are taken down and up.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::actor::{Actor, joined};
use crate::links::{assert_warned_once, churning, cuts};
use crate::{Test, seed};

pub const TESTS: &[Test] = &[("calls_outlive_cuts", calls_outlive_cuts)];

/// Only that machine says so, since no other's interfaces are the tests' to cut.
pub fn is_here() -> bool {
    std::env::var_os("OXCCL_SOFT_ROCE_VM").is_some()
}

fn set(device: usize, state: &str) {
    assert!(Command::new("ip").args(["link", "set", &format!("fabric{device}"), state]).status().unwrap().success());
}

fn await_traffic(device: usize) {
    let file = format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/rcvd_pkts");
    let packets = || std::fs::read_to_string(&file).unwrap().trim().parse::<u64>().unwrap();
    let (started, before) = (Instant::now(), packets());
    while packets() < before + 200 {
        assert!(started.elapsed() < Duration::from_secs(60), "no traffic on rxe{device}");
        sleep(Duration::from_millis(50));
    }
}

fn calls_outlive_cuts() {
    let actor = |host| Actor::start(Actor::command().envs([("NCCL_HOSTID", host), ("NCCL_SOCKET_IFNAME", "=lo")]));
    let (mut actors, mut random) = (joined(["a", "b"].map(actor).into()), fastrand::Rng::with_seed(seed()));
    churning(&mut actors, 1 << 15, || {
        await_traffic(0);
        for cut in 0..cuts() {
            // Every call uses the first device, so that is always cut. With both down, TCP carries the data.
            let both = random.u8(..4) == 0;
            (0..=usize::from(both)).for_each(|device| set(device, "down"));
            if both {
                sleep(Duration::from_millis(random.u64(..2000)))
            } else {
                await_traffic(1)
            }
            (0..=usize::from(both)).for_each(|device| set(device, "up"));
            await_traffic(0);
            if cut % 20 == 19 {
                println!("{} cuts", cut + 1);
            }
        }
    });
    assert_warned_once(&mut actors, ["rxe0", "rxe1"]);
}
