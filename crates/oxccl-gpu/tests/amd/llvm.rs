//! LLVM's tools.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use oxccl_gpu::driver::{Program, hip};
use tempfile::TempDir;

pub static LLVM: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::var_os("OXCCL_TEST_LLVM").map(Into::into));

/// The compiler's arguments with which a program can run the kernels' functions, as the test driver does.
pub const FOR_THE_HOST: [&str; 5] = [
    "-DOXCCL_HOST",
    "-DOXCCL_WAVE=64",
    "-include",
    concat!(env!("CARGO_MANIFEST_DIR"), "/src/driver/host/prelude.h"),
    concat!(env!("CARGO_MANIFEST_DIR"), "/src/driver/host/fibers.cc"),
];

pub fn tool(name: &str) -> Command {
    Command::new(LLVM.as_ref().expect("OXCCL_TEST_LLVM is set").join(name))
}

/// What a command prints; or its complaints, if it fails or has any.
pub fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [printed, complaints] = [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if output.status.success() && complaints.is_empty() { Ok(printed) } else { Err(printed + &complaints) }
}

/// A folder with a program's headers, and its source as `program.cc`.
pub fn lay_out(program: &Program<'_>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for &(name, text) in program.headers.iter().chain(&[("program.cc", program.source)]) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }
    folder
}

/// With the options that hiprtc gets.
pub fn compile(program: &Program<'_>, target: &str) -> Result<Vec<u8>, String> {
    let (folder, mut clang) = (lay_out(program), tool("clang++"));
    clang
        .current_dir(&folder)
        .args(hip::flags(target))
        .args(program.defines.iter().map(|define| format!("-D{define}")));
    clang.args("-xhip -Wall -nogpuinc -nogpulib --offload-device-only --no-gpu-bundle-output -I.".split(' '));
    clang.args(["-include", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/amd/prelude.h"), "program.cc", "-oprogram.co"]);
    output(&mut clang).map(|_| fs::read(folder.path().join("program.co")).unwrap())
}

/// What a tool prints about machine code.
pub fn inspect(name: &str, option: &str, binary: &[u8]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, binary).unwrap();
    output(tool(name).arg(option).arg(file.path())).unwrap()
}
