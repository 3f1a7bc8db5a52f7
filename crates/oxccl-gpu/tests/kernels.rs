//! The real NVRTC compiles the built-in kernels for each generation of GPU.

use libtest_mimic::{Arguments, Failed, Trial};
use oxccl_gpu::device_api;
use oxccl_gpu::driver::{CompilerOptions, nvrtc};

const USER_KERNEL: &str = "#include <nccl_device.h>
    __global__ void kernel(ncclDevComm comm, ncclSymPtr<int> data) {
      ncclGin gin(comm, 0);
      gin.put(ncclTeamWorld(comm), 0, data, data + 1, 1, ncclGin_WeakSignalInc{0});
      ncclBarrier(ncclCoopCta(), ncclTeamTagWorld(), gin, 0);
    }";

fn compiles(options: &CompilerOptions, architecture: &str) -> Result<(), Failed> {
    // The kernels for groups take longest, and are made of the same code as the others.
    let takes_all = architecture == "sm_90" || std::env::var_os("OXCCL_TEST_SLOW").is_some();
    let is_for_groups = |name: &str| name == "oxccl_group" || name.contains("parts");
    let built_in =
        oxccl_gpu::kernels::programs(512).into_iter().filter(|(_, names)| takes_all || !is_for_groups(names[0]));
    let built_in = built_in.map(|(program, _)| program);
    let on_device_api = [device_api::proxy_program(512), device_api::user_program(USER_KERNEL)];
    // These have nothing that differs between generations, and take long.
    let on_gin = [
        device_api::proof_program(),
        device_api::user_program(include_str!("kernel_queue_forms.cu")),
        device_api::gin_collective_program(512, false),
    ];
    let on_gin = on_gin.into_iter().filter(|_| takes_all);
    for program in on_device_api.into_iter().chain(on_gin).chain(built_in) {
        let compiled = nvrtc::compile(options, &program, architecture)?;
        assert_eq!(compiled.log.trim(), "", "the compiler has warnings");
        assert!(compiled.binary.starts_with(b"\x7fELF"));
    }
    Ok(())
}

fn main() {
    let options = CompilerOptions { nvrtc: std::env::var_os("OXCCL_NVRTC").map(Into::into), cache_dir: None };
    let is_missing = options.nvrtc.is_none() && nvrtc::version(&options).is_err();
    let trials = ["sm_80", "sm_90", "sm_100"].map(|architecture| {
        let options = options.clone();
        Trial::test(format!("compiles_for_{architecture}"), move || compiles(&options, architecture))
            .with_ignored_flag(is_missing)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}
