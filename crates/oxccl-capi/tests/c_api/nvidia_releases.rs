//! Callers of the device API that are built with the headers of each release of NVIDIA's NCCL.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use libtest_mimic::Trial;

use crate::rig::{self, CRATE, Rig, output};

pub fn trials(rig: &Arc<Rig>) -> Vec<Trial> {
    let [releases, cuda] = ["OXCCL_TEST_NCCL_RELEASES", "OXCCL_TEST_CUDA_INCLUDE"].map(std::env::var_os);
    let Some((releases, cuda)) = releases.zip(cuda) else {
        return vec![Trial::test("nvidia_releases::are_served", || Ok(())).with_ignored_flag(true)];
    };
    let trial = |folder: std::fs::DirEntry| {
        let (name, cuda) = (folder.file_name().display().to_string(), cuda.clone());
        rig.trial(format!("nvidia_releases::{name}"), move |rig| is_served(rig, &name, &folder.path(), cuda.as_ref()))
    };
    let trials: Vec<_> = std::fs::read_dir(releases).unwrap().map(|folder| trial(folder.unwrap())).collect();
    assert!(!trials.is_empty(), "OXCCL_TEST_NCCL_RELEASES has no folder of headers");
    trials
}

fn is_served(rig: &Rig, name: &str, headers: &Path, cuda: &Path) {
    let (program, mut compiler) = (rig.path(name), Command::new("c++"));
    compiler
        .args(["-std=c++17", "-w", "-DNCCL_OS_LINUX", &format!("{CRATE}/tests/nvidia_caller.cc"), "-o"])
        .arg(&program);
    for folder in [headers, cuda, &cuda.join("cccl")] {
        compiler.arg("-I").arg(folder);
    }
    output(compiler.args(rig.libraries()));
    output(&mut rig::program(&program, "host"));
    // Between hosts, only the proxy's connections differ.
    if name.starts_with("2.32") {
        output(rig::program(&program, "host").arg("hosts"));
    }
}
