//! The communicator from end to end: every scenario on the CPU, on the host test driver and, where there is one, on a
//! real GPU, with ranks that are threads, processes or both.
//!
//! `OXCCL_TEST_SEED` changes the seed, `OXCCL_TEST_SOAK` the number of chaos runs, and `OXCCL_TEST_LARGE=1` adds the
//! test of more than 2^32 elements on the CPU, which needs 9 GiB.

mod amd;
mod api;
mod arguments;
mod call_options;
mod captured;
mod case;
mod chaos;
mod containers;
mod copy_engines;
mod cuda;
mod deadlocks;
mod device_api;
mod experts;
mod failures;
mod gin_collectives;
mod gpu_direct;
mod groups;
mod harness;
mod hosts;
mod kernel_queues;
mod last_calls;
mod late_writes;
mod lifecycle;
mod links;
mod networks;
mod one_sided;
mod racks;
mod rank;
mod recovery;
mod reference;
mod registered;
mod results;
mod rms_norm;
mod streams;

use harness::Job;

fn main() {
    let modules = [
        results::jobs,
        groups::jobs,
        links::jobs,
        rms_norm::jobs,
        experts::jobs,
        copy_engines::jobs,
        streams::jobs,
        registered::jobs,
        captured::jobs,
        call_options::jobs,
        one_sided::jobs,
        device_api::jobs,
        kernel_queues::jobs,
        gin_collectives::jobs,
        arguments::jobs,
        api::jobs,
        cuda::jobs,
        failures::jobs,
        deadlocks::jobs,
        last_calls::jobs,
        late_writes::jobs,
        hosts::jobs,
        gpu_direct::jobs,
        lifecycle::jobs,
        chaos::jobs,
        recovery::jobs,
    ];
    let jobs: Vec<Job> = modules.into_iter().flat_map(|jobs| jobs()).collect();
    harness::main([amd::jobs(&jobs), networks::jobs(&jobs), racks::jobs(&jobs), containers::jobs(), jobs].concat());
}
