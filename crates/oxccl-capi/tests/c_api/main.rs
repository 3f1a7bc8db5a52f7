//! The built library, as C programs, linkers and readers of its documents meet it.
//!
//! `OXCCL_TEST_NCCL_INCLUDE` names a folder with NVIDIA's headers, and `OXCCL_TEST_CUDA_INCLUDE` one with CUDA's.
//! `OXCCL_TEST_NCCL_RELEASES` names one with a folder of headers for each release, as `.ci/nccl-headers` makes it.

mod headers;
mod nvidia_releases;
mod programs;
mod rig;
mod surface;

use libtest_mimic::Arguments;

fn main() {
    let rig = std::sync::Arc::new(rig::Rig::new());
    let trials = [programs::trials, headers::trials, nvidia_releases::trials, surface::trials]
        .into_iter()
        .flat_map(|trials| trials(&rig));
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials.collect());
    drop(rig);
    conclusion.exit();
}
