//! Hosts that are joined by a strict net plugin, and by RDMA devices that keep failing.

#[path = "../../../oxccl-transport/tests/transports/compiled.rs"]
mod compiled;

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use oxccl::ErrorKind::{InvalidUsage, Remote};
use oxccl::{Collectives, Communicator, Op, UniqueId};
use oxccl_core::raw;
use oxccl_transport::verbs::{Options, Survey, Verbs};

use crate::case::Case;
use crate::device_api::{BLOCKS, Bench};
use crate::harness::{Ending, HOST, Job, Target};
use crate::hosts::run_cases;
use crate::rank::{Rank, Setup, assert_fails};

fn on_plugin<const VERSION: u32>(job: Job) -> Job {
    let file = compiled::plugin_path(VERSION).to_str().unwrap().to_owned().leak();
    let mut job = job.with("NCCL_NET_PLUGIN", file).after(|| drop(compiled::plugin(VERSION)));
    job.name = format!("plugin_v{VERSION}::{}", job.name);
    job
}

/// `others` are all other jobs, of which some are repeated over a plugin.
pub fn jobs(others: &[Job]) -> Vec<Job> {
    let repeated = |name: &str, target| {
        let found = others.iter().find(|job| job.name.starts_with(&format!("hosts::{name}::")) && job.target == target);
        found.unwrap_or_else(|| panic!("there is no job {name}")).clone().with("NCCL_NET", "strict")
    };
    let pair = |name, target, scenario| on_plugin::<12>(Job::on_hosts(name, target, &[0, 1], scenario));
    let mut jobs = vec![
        on_plugin::<7>(repeated("device_api::gin", HOST)),
        on_plugin::<8>(repeated("random_transfers", Target::Cpu)).judged_by(ends_in_silence),
        on_plugin::<9>(repeated("graphs_among_eager_calls", HOST)),
        on_plugin::<10>(repeated("puts_to_all", HOST)).judged_by(ends_in_silence),
        on_plugin::<11>(repeated("kill", Target::Cpu)),
        on_plugin::<12>(repeated("a_needed_rank_has_left", Target::Cpu)),
        on_plugin::<12>(Job::on_hosts("separate_rails", HOST, &[0, 0, 1, 1], some_calls))
            .with("STRICT_RAILS", "1")
            .with("NCCL_DEBUG", "INFO")
            .judged_by(|ending| said(ending, 4, "within each rail of the fabric")),
        pair("host_memory_only", HOST, some_calls).with("STRICT_POINTERS", "1").judged_by(|ending| {
            said(ending, 1, "WARN all ranks do without GPUDirect");
        }),
        pair("its_log_is_ours", Target::Cpu, some_calls).in_processes().with("NCCL_DEBUG", "INFO").judged_by(
            |ending| {
                said(ending, 2, "INFO plugin: Strict version 12 has 2 devices of 12.5 Gb/s, and a 64");
                said(ending, 2, "on strict0, strict1");
            },
        ),
        pair("one_that_fails_is_passed_over", Target::Cpu, some_calls).with("STRICT_FAILS", "1").judged_by(|ending| {
            said(ending, 1, "WARN");
            said(ending, 1, "the plugin's init ended with a system error: no fabric on this host");
        }),
        pair("demanded_but_needs_kernels", Target::Cpu, |setup| is_refused(setup, "need NCCL's kernels"))
            .with("STRICT_FAILS", "2")
            .with("NCCL_NET", "Strict"),
        pair("another_is_demanded", Target::Cpu, |setup| is_refused(setup, "its network is \"Strict\""))
            .with("NCCL_NET", "AWS Libfabric"),
        pair("rdma_is_demanded", Target::Cpu, |setup| is_refused(setup, "NCCL_IB_DISABLE is set"))
            .with("NCCL_IB_DISABLE", "1")
            .with("NCCL_NET", "IB"),
        pair("cannot_encrypt", Target::Cpu, cannot_encrypt).with("NCCL_NET", "Strict"),
        pair("a_broken_connection_is_named", Target::Cpu, a_broken_connection_is_named).with("STRICT_FAILS", "300000"),
    ];
    for name in ["random_collectives", "random_transfers", "graphs_among_eager_calls", "device_api::gin", "kill"] {
        jobs.push(on_plugin::<12>(repeated(name, Target::Cuda)).with("STRICT_POINTERS", "1"));
    }
    let has_header = std::path::Path::new("/usr/include/infiniband/verbs.h").exists();
    let flaky = |name, scenario| Job::on_hosts(name, HOST, &[0, 1], scenario).ignored_unless(has_header);
    jobs.extend([
        flaky("calls_outlive_their_nics", calls_outlive_their_nics),
        flaky("gin_outlives_its_nic", gin_outlives_its_nic),
    ]);
    jobs
}

fn said(ending: &Ending, times: usize, text: &str) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches(text).count(), times, "{text}");
}

/// The plugin warns of a connection that is closed with open requests.
fn ends_in_silence(ending: &Ending) {
    said(ending, 0, "WARN");
}

fn some_calls(setup: &Setup) {
    let mut random = setup.random();
    run_cases(&setup.join(), (0..8).map(|_| Case::random(&mut random, setup.job.ranks, 256 << 10)));
}

fn is_refused(setup: &Setup, cause: &str) {
    let joined = Communicator::new(&setup.id, setup.rank, setup.job.ranks, setup.config());
    assert_fails(joined.map(drop), InvalidUsage, &["NCCL_NET demands the network", cause]);
}

/// The harness's own id would not do, since its process has no key.
fn cannot_encrypt(setup: &Setup) {
    static ID: LazyLock<UniqueId> =
        LazyLock::new(|| oxccl::set_encryption(Some(b"a key")).and_then(|()| UniqueId::new()).unwrap());
    assert_fails(Communicator::new(&ID, setup.rank, 2, setup.config()), InvalidUsage, &["only TCP can encrypt"]);
}

fn a_broken_connection_is_named(setup: &Setup) {
    let comm = Communicator::new(&setup.id, setup.rank, 2, setup.config()).unwrap();
    let outcome = (0..100).try_for_each(|_| comm.all_reduce_in_place(&mut vec![1u8; 1 << 20], Op::Sum));
    assert_fails(outcome, Remote, &["broke: cannot reach the peer from strict", "the cable is out"]);
}

/// Repeats `work` until the stand-in for libibverbs has cut the devices so often.
fn until_cut<T>(
    setup: &Setup,
    devices: &str,
    cuts: u32,
    start: impl FnOnce(Communicator) -> T,
    mut work: impl FnMut(&T),
) {
    let options = Options { library: compiled::verbs(), filter: devices.parse().unwrap(), ..Options::default() };
    let verbs = Arc::new(Verbs::new(Survey::take(&options).unwrap().ports, None));
    // SAFETY: the library is loaded for good, and has this count.
    let count = unsafe { *libloading::Library::new(&options.library).unwrap().get::<&AtomicU32>("fake_cuts").unwrap() };
    let comm = Communicator::new(&setup.id, setup.rank, 2, raw::with_transport(setup.config(), verbs)).unwrap();
    let (state, cuts) = (start(comm.clone()), std::env::var("OXCCL_TEST_CUTS").map_or(cuts, |it| it.parse().unwrap()));
    let mut so_far = [0];
    while so_far[0] < cuts {
        work(&state);
        so_far[0] = count.load(Relaxed);
        comm.all_reduce_in_place(&mut so_far, Op::Max).unwrap();
    }
}

fn calls_outlive_their_nics(setup: &Setup) {
    let mut random = setup.random();
    until_cut(
        setup,
        "flaky",
        2,
        |comm| Rank::without_window(comm, 16 << 20),
        |rank| {
            run_cases(rank, (0..4).map(|_| Case::random(&mut random, 2, 600 << 10)));
        },
    );
}

fn gin_outlives_its_nic(setup: &Setup) {
    until_cut(
        setup,
        "flaky0",
        2,
        |comm| Bench::new(comm, true),
        |bench| {
            [5, 1027, (1 << 20) + 4099].into_iter().for_each(|bytes| bench.run("gin_puts", BLOCKS, bytes).unwrap());
        },
    );
}
