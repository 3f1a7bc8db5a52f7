//! Makes the wheel and the archive that users can install without a compiler.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::build::{Cross, WORKSPACE, build, builder, run};
use crate::install::{Links, install};

/// The oldest glibc that the packages run on, which is also that of PyTorch's wheels.
const GLIBC: &str = "2.28";
const LICENSES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

pub fn dist(architecture: &str, out: &Path) -> Result<()> {
    let (workspace, out) = (Path::new(WORKSPACE), std::path::absolute(out)?);
    let has_zig = Command::new("maturin").args(["zig", "cc", "--", "--version"]).stdout(Stdio::null()).status();
    ensure!(has_zig.is_ok_and(|it| it.success()), "maturin or Zig is missing: run `pip install maturin ziglang`");
    let scratch = std::env::current_exe()?.with_file_name("dist");
    fs::create_dir_all(&scratch).and_then(|()| fs::create_dir_all(&out)).context("cannot make the output folders")?;
    let cross = zig_for(architecture, &scratch)?;
    let built = build(Some(&cross), true)?;

    let name = format!("oxccl-{}-{architecture}-linux", env!("CARGO_PKG_VERSION"));
    let (tree, home) = (scratch.join(&name), workspace.join("python/oxccl/home"));
    for (prefix, links) in [(&tree, Links::Symbolic), (&home, Links::Scripts)] {
        if prefix.exists() {
            fs::remove_dir_all(prefix).with_context(|| format!("cannot remove {}", prefix.display()))?;
        }
        install(&built, prefix, links)?;
    }
    LICENSES.iter().try_for_each(|name| fs::copy(workspace.join(name), tree.join(name)).map(drop))?;
    let archive = out.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--file"]);
    run(tar.arg(&archive).arg("--directory").arg(&scratch).arg(&name))?;

    let policy = format!("--compatibility=manylinux_{}", GLIBC.replace('.', "_"));
    let mut maturin = builder("maturin", Some(&cross));
    run(maturin.args([&policy, "--auditwheel=check", "--out"]).arg(&out).current_dir(workspace))?;
    println!("the wheel and {name}.tar.gz are in {}", out.display());
    Ok(())
}

/// Zig has the symbols of every glibc for every processor. maturin adapts rustc's arguments to it.
fn zig_for(architecture: &str, folder: &Path) -> Result<Cross> {
    let compiler = folder.join(format!("zig-cc-{architecture}-{GLIBC}"));
    let script = format!("#!/bin/sh\nexec maturin zig cc -- -target {architecture}-linux-gnu.{GLIBC} \"$@\"\n");
    fs::write(&compiler, script).and_then(|()| fs::set_permissions(&compiler, fs::Permissions::from_mode(0o755)))?;
    Ok(Cross { target: format!("{architecture}-unknown-linux-gnu"), compiler })
}
