//! NVRTC, and the CUDA driver's start against a fake `libcuda.so.1`.

use std::fs;
use std::path::Path;
use std::process::Command;

use oxccl_gpu::driver::{CompilerOptions, Program, cuda, nvrtc};
use tempfile::TempDir;

use crate::rig::{assert_refused, program};

pub const TESTS: &[(&str, fn())] = crate::named![a_missing_nvrtc_says_what_to_do, an_absent_gpu_is_not_a_broken_driver];

pub const NVRTC_TESTS: &[(&str, fn())] =
    crate::named![kernels_compile_to_machine_code, errors_and_warnings_have_the_log, a_warm_cache_does_not_load_nvrtc];

pub fn options() -> CompilerOptions {
    let path = |name| std::env::var_os(name).map(Into::into);
    CompilerOptions { nvrtc: path("OXCCL_NVRTC"), cache_dir: path("OXCCL_CACHE_DIR") }
}

/// One that is named but does not work fails the tests.
pub fn is_present() -> bool {
    options().nvrtc.is_some() || nvrtc::version(&options()).is_ok()
}

fn a_missing_nvrtc_says_what_to_do() {
    let folder = tempfile::tempdir().unwrap();
    let options = CompilerOptions { nvrtc: Some(folder.path().into()), cache_dir: None };
    for advice in ["pip install nvidia-cuda-nvrtc", "OXCCL_NVRTC", folder.path().to_str().unwrap()] {
        assert_refused(nvrtc::compile(&options, &program(), "sm_90"), advice);
    }
    fs::write(folder.path().join("libnvrtc.so.12"), "not a library").unwrap();
    assert_refused(nvrtc::version(&options), "libnvrtc.so.12: ");
}

fn kernels_compile_to_machine_code() {
    let (major, _, file) = nvrtc::version(&options()).unwrap();
    assert!(major >= 12 && file.is_file());
    let by_file = CompilerOptions { nvrtc: Some(file), cache_dir: None };
    let [older, newer] = ["sm_80", "sm_90"].map(|target| nvrtc::compile(&by_file, &program(), target).unwrap());
    assert!(newer.binary.starts_with(b"\x7fELF") && newer.binary != older.binary);
    assert_eq!(newer.log, "");
}

fn errors_and_warnings_have_the_log() {
    let source = "__global__ void kernel() { int unused_name = VALUE; }";
    let compile = |value: &str, target| {
        nvrtc::compile(&options(), &Program { source, headers: &[], defines: vec![format!("VALUE={value}")] }, target)
    };
    assert!(compile("1", "sm_90").unwrap().log.contains("unused_name"));
    assert_refused(compile("undeclared_name", "sm_90"), "undeclared_name");
    assert_refused(compile("1", "sm_1"), "cannot compile for sm_1");
    assert_refused(compile("1", "compute_90"), "no machine code");
    assert_refused(compile("\0", "sm_90"), "NUL");
}

/// A folder with a driver whose `cuInit` and `cuDriverGetVersion` give these answers.
fn fake_driver(init: i32, version: i32) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("fake.cc"), include_str!("fake_cuda.cc")).unwrap();
    let mut compile = Command::new("c++");
    compile.current_dir(&folder).args(["-shared", "-fPIC", "fake.cc", "-o", "libcuda.so.1"]);
    assert!(compile.args([format!("-DINIT={init}"), format!("-DVERSION={version}")]).status().unwrap().success());
    std::os::unix::fs::symlink("libcuda.so.1", folder.path().join("libcuda.so")).unwrap();
    folder
}

fn report_of(child: &mut Command, driver: &Path) -> String {
    let output = child.env("LD_LIBRARY_PATH", driver).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn report_start() {
    match cuda::load(&options()) {
        Ok(Some(driver)) => print!("{:?}", driver.device(0).unwrap().info()),
        Ok(None) => print!("absent"),
        Err(error) => print!("{error}"),
    }
}

fn an_absent_gpu_is_not_a_broken_driver() {
    let assert_reports = |driver: &TempDir, expected: &str| {
        let report = report_of(&mut crate::child("start-cuda"), driver.path());
        assert!(report.contains(expected), "{report:?} does not mention {expected:?}");
    };
    assert_reports(&fake_driver(100, 13000), "absent");
    assert_reports(&fake_driver(803, 13000), "cuInit failed: a fake failure (FAKE_ERROR, 803)");
    assert_reports(&fake_driver(0, 11080), "supports CUDA 11.8");
    let (stub, working) = (fake_driver(34, 0), fake_driver(0, 12000));
    assert_reports(&stub, "absent");
    assert_reports(&working, r#"bus_id: "0000:3b:00.0", name: "Fake", architecture: "sm_90""#);

    fs::rename(stub.path().join("libcuda.so.1"), working.path().join("libcuda.so")).unwrap();
    assert_reports(&working, r#"name: "Fake""#);
    fs::write(working.path().join("libcuda.so.1"), "not a library").unwrap();
    assert_reports(&working, "installed but does not work");
}

pub fn report_load() {
    cuda::load(&options()).unwrap().unwrap().device(0).unwrap().load(&program(), &["add"]).unwrap();
    print!("{}", if fs::read_to_string("/proc/self/maps").unwrap().contains("libnvrtc") { "cold" } else { "warm" });
}

fn a_warm_cache_does_not_load_nvrtc() {
    let (driver, cache) = (fake_driver(0, 13000), tempfile::tempdir().unwrap());
    let nvrtc = nvrtc::version(&options()).unwrap().2;
    let load = || {
        let mut child = crate::child("load-kernel");
        report_of(child.env("OXCCL_NVRTC", &nvrtc).env("OXCCL_CACHE_DIR", cache.path()), driver.path())
    };
    let mut reports = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(load)).map(|rank| rank.join().unwrap()));
    reports.sort();
    assert_eq!(reports, ["cold", "warm", "warm", "warm"]);
    assert_eq!(load(), "warm");
}
