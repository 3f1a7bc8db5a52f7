//! SDMA, against the copy engines of HIP's stand-in.

use oxccl::ErrorKind::System;
use oxccl::GinType;
use oxccl_core::raw::driver::hip::stand_in::sdma::{EngineFault, copied_bytes, set_fault};

use super::{Bursts, SHARED_SCENARIOS, with_signal};
use crate::device_api;
use crate::harness::{Job, Target};
use crate::rank::{Setup, assert_fails};

const STAND_IN: Target = Target::Host { devices: 8, wave: 64 };
const CHANNELS: &str = "NCCL_GIN_ANVIL_SDMA_NUM_CHANNELS";

pub fn jobs() -> Vec<Job> {
    let job =
        |name: &str, ranks, scenario| Job::new(&format!("sdma::{name}"), STAND_IN, ranks, scenario).in_processes();
    let storing_nothing = |job: Job| job.with("NCCL_GIN_ANVIL_SDMA_THRESHOLD", "0");
    let mut jobs = vec![
        job("gin", 3, gin).with(CHANNELS, "2").with("NCCL_GIN_TYPE", "7"),
        storing_nothing(Job::on_hosts("sdma::gin", STAND_IN, &[0, 0, 1, 1], gin).in_processes()),
        job("slow_engines", 2, |setup| (set_fault(EngineFault::Slow), super::all_is_ordered(setup)).1),
        job("a_large_put_goes_in_pieces", 1, super::a_large_put_goes_in_pieces),
        job("many_writers_share_a_tiny_ring", 2, many_writers_share_a_tiny_ring),
        job("more_than_64_queues", 9, more_than_64_queues)
            .in_processes_of(9)
            .moved_to(Target::Host { devices: 9, wave: 64 })
            .with(CHANNELS, "8"),
        job("other_kernels_are_refused", 1, |setup| super::other_kernels_are_refused(setup, "SDMA")),
        job("collectives", 2, collectives).with("NCCL_ALGO", "gin"),
        job("queues_run_out", 1, queues_run_out).with(CHANNELS, "8"),
        job("a_halted_engine_is_timed", 1, |setup| {
            super::a_halted_engine_is_timed(setup, || set_fault(EngineFault::Halted))
        }),
        job("a_halted_engine_is_warned_of", 1, |setup| {
            super::a_halted_engine_is_warned_of(setup, || set_fault(EngineFault::Halted));
        })
        .judged_by(super::warned_once_of_the_stall),
        job("a_faulty_engine_is_refused", 2, a_faulty_engine_is_refused),
        job("other_gpus_use_the_proxy", 2, other_gpus_use_the_proxy).moved_to(Target::Host { devices: 2, wave: 32 }),
    ];
    jobs.extend(SHARED_SCENARIOS.map(|(name, scenario)| storing_nothing(job(name, 2, scenario))));
    jobs
}

fn gin(setup: &Setup) {
    device_api::gin(setup);
    // Two blocks each send a MiB in four ways, to two ranks at least.
    assert!(copied_bytes() > 16 << 20);
}

fn many_writers_share_a_tiny_ring(setup: &Setup) {
    Bursts::new(setup.connect(), &with_signal(3, 1), 2000).run(200).unwrap();
    assert_eq!(copied_bytes(), 3 * 2 * (8 + 200 * 2000));
}

fn more_than_64_queues(setup: &Setup) {
    Bursts::new(setup.connect(), &with_signal(8, 8), 2000).run(1).unwrap();
    setup.meet("done");
    assert_eq!(copied_bytes(), 9 * 8 * 9 * (8 + 2000));
}

fn collectives(setup: &Setup) {
    crate::gin_collectives::random_calls(setup);
    assert!(copied_bytes() > 100_000);
}

fn queues_run_out(setup: &Setup) {
    let (comm, wanted) = (setup.connect(), with_signal(8, 8));
    let mut held: Vec<_> = (0..16).map(|_| comm.device_comm(&wanted).unwrap()).collect();
    assert_fails(comm.device_comm(&wanted), System, &["the KFD cannot make another SDMA queue", "it takes 8 queues"]);
    held.pop();
    Bursts::new(comm, &wanted, 2000).run(1).unwrap();
}

fn a_faulty_engine_is_refused(setup: &Setup) {
    let (comm, mut wanted) = (setup.connect(), with_signal(2, 8));
    set_fault(if setup.rank == 1 { EngineFault::LosesCopies } else { EngineFault::Healthy });
    assert_fails(
        comm.device_comm(&wanted),
        System,
        &["GIN's SDMA back end does not work", "a put from rank 1 left 0x0"],
    );
    wanted.gin_type = Some(GinType::Proxy);
    Bursts::new(comm, &wanted, 2000).run(1).unwrap();
}

fn other_gpus_use_the_proxy(setup: &Setup) {
    let bursts = Bursts::new(setup.connect(), &with_signal(1, 8), 2000);
    assert_eq!(bursts.args.comm.kernel_queues, 0);
    bursts.run(3).unwrap();
}
