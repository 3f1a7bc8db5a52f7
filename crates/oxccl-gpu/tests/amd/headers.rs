//! Compares oxccl with HIP's real headers.

use std::process::Command;

use oxccl_gpu::driver::hip;

use crate::code::like_built_in;
use crate::llvm::{FOR_THE_HOST, lay_out, output, tool};

/// Each takes the list of folders that hold `hip/`.
type Test = fn(&str);

pub const TESTS: [(&str, Test); 2] = [("bindings_agree", bindings_agree), ("fp8_agrees", fp8_agrees)];

/// The calls that `driver/rtc.rs` makes.
const HIPRTC: &str = "#include <hip/hiprtc.h>
    using Program = hiprtcProgram; using Result = hiprtcResult;
    static_assert(sizeof(Program) == sizeof(void*) && sizeof(Result) == sizeof(int) && HIPRTC_SUCCESS == 0);
    constexpr const char* text = nullptr;
    Result create(Program* out, const char** texts) { return hiprtcCreateProgram(out, text, text, 1, texts, texts); }
    Result compile(Program program, const char** texts) { return hiprtcCompileProgram(program, 1, texts); }
    Result (*destroy)(Program*) = hiprtcDestroyProgram;
    const char* (*describe)(Result) = hiprtcGetErrorString;
    Result (*sizes[])(Program, size_t*) = {hiprtcGetProgramLogSize, hiprtcGetCodeSize};
    Result (*contents[])(Program, char*) = {hiprtcGetProgramLog, hiprtcGetCode};";

fn clang(include: &str, folder: &tempfile::TempDir) -> Command {
    let mut clang = tool("clang++");
    clang.current_dir(folder).args(["-std=c++17", "-D__HIP_PLATFORM_AMD__", "-isystem", include, "program.cc"]);
    clang
}

fn bindings_agree(includes: &str) {
    let folder = lay_out(&like_built_in(&(hip::assertions() + HIPRTC)));
    for include in includes.split(':') {
        output(clang(include, &folder).arg("-fsyntax-only"))
            .unwrap_or_else(|complaints| panic!("{include}: {complaints}"));
    }
}

/// Before ROCm 7, the conversions do not compile as plain C++.
fn fp8_agrees(includes: &str) {
    let include = includes.rsplit(':').next().unwrap();
    let folder = lay_out(&like_built_in(include_str!("fp8.cc")));
    let built = output(clang(include, &folder).args(FOR_THE_HOST).args(["-O1", "-ffp-contract=off", "-o", "fp8"]));
    built.unwrap_or_else(|complaints| panic!("{include}: {complaints}"));
    assert_eq!(output(&mut Command::new(folder.path().join("fp8"))).as_deref(), Ok("4 formats agree\n"), "{include}");
}
