//! What can be checked of AMD's back end without a GPU. Each test is ignored unless its tool is named:
//!
//! - `OXCCL_TEST_LLVM`: the folder of clang++, llvm-objdump and llvm-readelf, version 20 or later;
//! - `OXCCL_TEST_HIP_INCLUDE`: folders that hold `hip/`, with colons between them and the newest last;
//! - `OXCCL_TEST_ROCR_INCLUDE`: the folder of ROCr's `sdma_registers.h`;
//! - `ROCM_PATH`, or any other place where oxccl finds HIP's runtime.

mod code;
mod headers;
mod llvm;
mod sdma;

use libtest_mimic::{Arguments, Trial};
use oxccl_gpu::device_api;
use oxccl_gpu::driver::hip::{self, ARCHITECTURES, Support, Version};
use oxccl_gpu::driver::{CompilerOptions, Program};

use crate::llvm::LLVM;

/// For targets other than gfx942, programs whose first kernels have one of these in their names are compiled only with
/// `OXCCL_TEST_SLOW`.
const SLOW_PROGRAMS: [&str; 7] = ["concatenate", "bulk", "group", "parts", "norm", "dispatch", "gin_collective"];

/// Machine code for a target id, or the compiler's complaints.
type Compile = fn(&Program<'_>, &str) -> Result<Vec<u8>, String>;

fn with_hiprtc(program: &Program<'_>, target: &str) -> Result<Vec<u8>, String> {
    let compiled = hip::compile(program, target).map_err(|error| error.0)?;
    if compiled.log.is_empty() { Ok(compiled.binary) } else { Err(compiled.log) }
}

fn programs() -> impl Iterator<Item = (Program<'static>, &'static str)> {
    let listed = oxccl_gpu::kernels::programs(512).into_iter().chain([hip::counter_program()]);
    listed.map(|(program, names)| (program, names[0])).chain([
        (device_api::proxy_program(512), "oxccl_remote"),
        (device_api::gin_collective_program(512, true), "oxccl_gin_collective"),
        (device_api::proof_program(), "oxccl_prove_queues"),
        (device_api::user_program(include_str!("../kernel_queue_forms.cu")), "gda_and_sdma"),
    ])
}

fn no_source_is_left_out() {
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
        let path = file.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "cu") {
            let source = std::fs::read_to_string(&path).unwrap();
            assert!(programs().any(|(program, _)| program.source == source), "{path:?} is not compiled for AMD");
        }
    }
}

/// Those of the end-to-end suite, which use most of the device API.
fn check_users_kernels(target: code::Target) {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../oxccl/tests/suite/device_kernels.cu");
    let source = std::fs::read_to_string(file).unwrap();
    target.build(&device_api::user_program(&source)).unwrap_or_else(|complaints| panic!("{complaints}"));
}

fn main() {
    let mut trials = Vec::new();
    let mut add = |name: String, is_possible: bool, test: Box<dyn FnOnce() + Send>| {
        let run = || {
            test();
            Ok(())
        };
        trials.push(Trial::test(name, run).with_ignored_flag(!is_possible));
    };
    add("no_source_is_left_out".into(), true, Box::new(no_source_is_left_out));
    let runs_slow_tests = std::env::var_os("OXCCL_TEST_SLOW").is_some();
    let release = hip::version().expect("HIP works or is absent");
    for architecture in ARCHITECTURES {
        // An older hiprtc crashes on a target that it does not know.
        let knows_it = release
            >= Some(match architecture {
                "gfx90a" | "gfx942" | "gfx1100" => Version(6, 2),
                "gfx950" | "gfx1201" => Version(7, 0),
                _ => Version(8, 0),
            });
        let compilers: [(_, Compile, _); 2] = [("clang", llvm::compile, true), ("hiprtc", with_hiprtc, knows_it)];
        for (compiler, compile, is_there) in compilers {
            let target = code::Target { architecture, compile };
            let mut add = |name: &str, test| {
                let is_slow = SLOW_PROGRAMS.iter().any(|part| name.contains(part));
                let is_spared = architecture != "gfx942" && is_slow && !runs_slow_tests;
                add(format!("{compiler}::{architecture}::{name}"), is_there && LLVM.is_some() && !is_spared, test);
            };
            // The programs take long, so each target gets them from one compiler: its own, if that knows it.
            for (program, name) in programs().filter(|_| (compiler == "hiprtc") == knows_it) {
                add(name, Box::new(move || target.check_program(&program)));
            }
            add("flags_have_system_scope", Box::new(move || target.check_ordering()));
            if architecture == "gfx942" {
                add("other_atomics_are_banned", Box::new(move || target.check_ban()));
            }
            if (compiler, architecture) == ("hiprtc", "gfx942") {
                add("device_api", Box::new(move || check_users_kernels(target)));
            }
        }
    }
    let folders = std::env::var("OXCCL_TEST_HIP_INCLUDE").ok().filter(|_| LLVM.is_some());
    for (name, test) in headers::TESTS {
        let list = folders.clone().unwrap_or_default();
        add(format!("headers::{name}"), folders.is_some(), Box::new(move || test(&list)));
    }
    add(
        "sdma::kfd_calls_agree".into(),
        std::path::Path::new(sdma::KFD_HEADER).exists(),
        Box::new(sdma::kfd_calls_agree),
    );
    let rocr = std::env::var("OXCCL_TEST_ROCR_INCLUDE");
    add("sdma::packets_agree".into(), rocr.is_ok(), Box::new(|| sdma::packets_agree(&rocr.unwrap())));
    let lacks_gpu = release.is_some() && !std::path::Path::new("/dev/kfd").exists();
    add("runtime::every_symbol_resolves_and_no_gpu_is_an_absence".into(), lacks_gpu, Box::new(no_gpu_is_an_absence));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

/// The runtime is asked for its devices only once every function has been found in it.
fn no_gpu_is_an_absence() {
    let reason = format!("HIP {} sees no GPU", hip::version().unwrap().unwrap());
    assert_eq!(hip::load(&CompilerOptions::default()).unwrap().err().as_ref(), Some(&reason));
    assert_eq!(hip::features(), [("HIP runtime", Ok(Support::Absent(reason)))]);
}
