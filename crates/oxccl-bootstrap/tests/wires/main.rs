//! One suite for wires, on TCP, on this host's RDMA ports, and on a stand-in for libibverbs.

mod conformance;
mod fake;
mod rig;

use libtest_mimic::{Arguments, Trial};
use oxccl_bootstrap::wire::verbs::{Options, Survey, Verbs};
use oxccl_bootstrap::wire::{Crew, Lasting, Tcp, Transport, Wire};

macro_rules! tests {
    ($type:ty; $($name:ident),*) => {
        pub const TESTS: &[(&str, $type)] = &[$((stringify!($name), $name)),*];
    };
}
use tests;

struct TcpWithCrew(Crew);

impl Transport for TcpWithCrew {
    fn describe(&self) -> String {
        Tcp.describe()
    }

    fn open(&self, stream: std::net::TcpStream, rail: usize) -> std::io::Result<Box<dyn Wire>> {
        Tcp.open(stream, rail).map(|wire| self.0.assist(wire))
    }

    fn adopt(&self, memory: Lasting<'_>) -> std::io::Result<Box<dyn Send + Sync>> {
        Tcp.adopt(memory)
    }
}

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
        trials.push(trial(format!("tcp::{name}"), true, move || test(&Tcp)));
        for threads in [1, 2] {
            let run = move || test(&TcpWithCrew(Crew::new(threads)));
            trials.push(trial(format!("tcp::crew_of_{threads}::{name}"), true, run));
        }
        trials.push(trial(format!("verbs::{name}"), has_ports, move || test(&Verbs::new(ports(), None))));
        for device in ["ib0", "paging0", "tight0"] {
            let run = move || test(&fake::transport(device) as &dyn Transport);
            trials.push(trial(format!("fake::{device}::{name}"), can_fake, run));
        }
    }
    trials.extend(fake::TESTS.iter().map(|&(name, test)| trial(format!("fake::{name}"), can_fake, test)));
    libtest_mimic::run(&arguments, trials).exit();
}
