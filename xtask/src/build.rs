//! Builds the libraries and the command for release.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// What rustc tells the linker for the library with NCCL's soname, with RCCL's in its place.
const RCCL_OPTIONS: [&str; 7] = [
    "-shared",
    "-Wl,-soname,librccl.so.1",
    "-Wl,-z,nodelete,-z,relro,-z,now,-z,noexecstack",
    "-Wl,--no-undefined",
    "-Wl,--gc-sections",
    "-Wl,--strip-debug",
    "-Wl,--as-needed",
];
/// Those that Rust's standard library needs.
const SYSTEM_LIBRARIES: [&str; 6] = ["-lgcc_s", "-lutil", "-lrt", "-lpthread", "-lm", "-ldl"];

/// A target, with the C compiler that builds and links for it.
pub struct Cross {
    pub target: String,
    pub compiler: PathBuf,
}

/// Where the build has left its files.
pub struct Built {
    pub nccl: PathBuf,
    pub rccl: PathBuf,
    pub command: Option<PathBuf>,
}

/// Cargo, or a program that runs it, for this machine or for `cross`.
pub fn builder(program: impl AsRef<OsStr>, cross: Option<&Cross>) -> Command {
    let mut command = Command::new(program);
    // `cargo run` sets these for this program. ring's build script watches them, so all would be built anew.
    let is_ours = |name: &str| name.starts_with("CARGO_MANIFEST_") || name.starts_with("CARGO_PKG_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
        command.env_remove(name);
    }
    command.args(["build", "--release"]);
    if let Some(Cross { target, compiler }) = cross {
        let name = target.replace('-', "_");
        command.args(["--target", target]).env(format!("CC_{name}"), compiler);
        command.env(format!("CARGO_TARGET_{}_LINKER", name.to_uppercase()), compiler);
    }
    command
}

pub fn build(cross: Option<&Cross>, with_command: bool) -> Result<Built> {
    let output = builder(std::env::var_os("CARGO").unwrap_or("cargo".into()), cross)
        .args(["--message-format=json-render-diagnostics", "--package=oxccl-capi"])
        .args(with_command.then_some("--package=oxccl-cli"))
        .arg("--manifest-path")
        .arg(Path::new(WORKSPACE).join("Cargo.toml"))
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the release build failed");
    let mut files = Vec::new();
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>() {
        let message = message.context("cannot read cargo's output")?;
        files.extend(
            message["filenames"].as_array().into_iter().flatten().filter_map(|name| name.as_str()).map(PathBuf::from),
        );
    }
    let find =
        |name| files.iter().find(|it| it.ends_with(name)).cloned().with_context(|| format!("cargo built no {name}"));
    let compiler = cross.map_or(Path::new("cc"), |cross| &cross.compiler);
    let (nccl, command) = (find("libnccl.so")?, with_command.then(|| find("oxccl")).transpose()?);
    Ok(Built { nccl, rccl: link_for_rccl(compiler, &find("libnccl.a")?)?, command })
}

fn link_for_rccl(compiler: &Path, archive: &Path) -> Result<PathBuf> {
    let library = archive.with_file_name("librccl.so");
    let mut link = Command::new(compiler);
    link.args(RCCL_OPTIONS).args(["-Xlinker", "--version-script", "-Xlinker"]);
    link.arg(Path::new(WORKSPACE).join("xtask/install/exports.map"));
    link.arg("-Wl,--whole-archive").arg(archive).arg("-Wl,--no-whole-archive").args(SYSTEM_LIBRARIES);
    run(link.arg("-o").arg(&library)).map(|()| library)
}

pub fn run(command: &mut Command) -> Result<()> {
    let program = Path::new(command.get_program()).display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed");
    Ok(())
}
