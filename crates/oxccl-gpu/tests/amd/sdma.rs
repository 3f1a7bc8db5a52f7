//! Compares GIN's SDMA back end with the headers of Linux and ROCr.

use std::process::Command;

use oxccl_gpu::device_api::user_program;
use oxccl_gpu::driver::{Program, hip};

use crate::llvm::{FOR_THE_HOST, lay_out, output};

pub const KFD_HEADER: &str = "/usr/include/linux/kfd_ioctl.h";

pub fn kfd_calls_agree() {
    let source = format!("#include <cstddef>\n#include <{KFD_HEADER}>\n{}", hip::kfd_assertions());
    // It takes only the integer types from this header, which Debian does not install there.
    let headers = &[("drm/drm.h", "#include <linux/types.h>")];
    let folder = lay_out(&Program { source: &source, headers, defines: Vec::new() });
    let mut compiler = Command::new("c++");
    compiler.current_dir(&folder).args(["-std=c++17", "-I.", "-fsyntax-only", "program.cc"]);
    output(&mut compiler).unwrap_or_else(|text| panic!("{text}"));
}

/// `include` holds ROCr's `sdma_registers.h`.
pub fn packets_agree(include: &str) {
    let (folder, mut compiler) = (lay_out(&user_program(include_str!("sdma_packets.cc"))), Command::new("c++"));
    compiler.current_dir(&folder).args(["-std=c++17", "-I."]).args(FOR_THE_HOST);
    output(compiler.args(["-isystem", include, "program.cc", "-o", "packets"])).unwrap_or_else(|text| panic!("{text}"));
    assert_eq!(output(&mut Command::new(folder.path().join("packets"))).as_deref(), Ok("put 1, get 1, add 1\n"));
}
