//! One suite for transports: TCP, this host's RDMA ports, a stand-in for libibverbs, and a strict net plugin.

mod compiled;
mod conformance;
mod fake;
mod plugins;
mod rig;

use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use oxccl_transport::tcp::Tcp;
use oxccl_transport::verbs::{Options, Survey, Verbs};

macro_rules! tests {
    ($type:ty; $($name:ident),*) => {
        pub const TESTS: &[(&str, $type)] = &[$((stringify!($name), $name)),*];
    };
}
use tests;

fn trial(name: String, can_run: bool, test: impl FnOnce() + Send + 'static) -> Trial {
    let run = || {
        test();
        Ok(())
    };
    Trial::test(name, run).with_ignored_flag(!can_run)
}

fn main() {
    let arguments = Arguments::from_args();
    let ports = || Survey::take(&Options::default()).unwrap_or_default().ports;
    let has_ports = Survey::has_devices() && !ports().is_empty();
    // Looking takes a run of the compiler, which is slow in an emulator.
    let can_fake = arguments.filter.as_deref() != Some("verbs::") && fake::can_be_built();

    let mut trials = Vec::new();
    for &(name, test) in conformance::TESTS {
        for threads in 0..3 {
            let run = move || test(&|| Arc::new(Tcp::new(threads)));
            trials.push(trial(format!("tcp::pool_of_{threads}::{name}"), true, run));
        }
        trials.push(trial(format!("verbs::{name}"), has_ports, move || test(&|| Arc::new(Verbs::new(ports(), None)))));
        trials.push(trial(format!("plugin::{name}"), true, move || test(&|| plugins::transport(12))));
        for device in ["ib0", "paging0", "tight0"] {
            trials.push(trial(format!("fake::{device}::{name}"), can_fake, move || test(&|| fake::transport(device))));
        }
    }
    trials.extend(fake::TESTS.iter().map(|&(name, test)| trial(format!("fake::{name}"), can_fake, test)));
    for version in 7..=12 {
        let of_version =
            |&(name, test): &(_, fn(u32))| trial(format!("plugin::v{version}::{name}"), true, move || test(version));
        trials.extend(plugins::TESTS.iter().map(of_version));
    }
    libtest_mimic::run(&arguments, trials).exit();
}
