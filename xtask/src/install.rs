//! Builds the library and the command, and lays them out.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const HEADERS: &str = "crates/oxccl-capi/include";

const BUILD_SYSTEM_FILES: [(&str, &str); 5] = [
    ("lib/pkgconfig/nccl.pc", include_str!("../install/nccl.pc")),
    ("lib/cmake/NCCL/NCCLConfig.cmake", include_str!("../install/NCCLConfig.cmake")),
    ("lib/cmake/NCCL/NCCLConfigVersion.cmake", include_str!("../install/NCCLConfigVersion.cmake")),
    ("lib/cmake/rccl/rccl-config.cmake", include_str!("../install/rccl-config.cmake")),
    ("lib/cmake/rccl/rccl-config-version.cmake", include_str!("../install/NCCLConfigVersion.cmake")),
];

pub fn install(prefix: &Path, library_only: bool) -> Result<()> {
    let packages: &[&str] = if library_only { &["oxccl-capi"] } else { &["oxccl-capi", "oxccl-cli"] };
    let built = build(packages)?;
    let find = |name| built.iter().find(|path| path.ends_with(name)).with_context(|| format!("cargo built no {name}"));
    if !library_only {
        let command = find("oxccl")?;
        place(&prefix.join("bin/oxccl"), |path| fs::copy(command, path).map(drop))?;
    }
    lay_out_library(prefix, find("libnccl.so")?)?;
    println!("installed in {}", prefix.display());
    Ok(())
}

/// The files that cargo made, wherever its configuration puts them.
fn build(packages: &[&str]) -> Result<Vec<PathBuf>> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` sets these for this program. ring's build script watches them, so all would be built anew.
    let is_ours = |name: &str| name.starts_with("CARGO_MANIFEST_") || name.starts_with("CARGO_PKG_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
        cargo.env_remove(name);
    }
    let output = cargo
        .args(["build", "--release", "--message-format=json-render-diagnostics", "--manifest-path"])
        .arg(Path::new(WORKSPACE).join("Cargo.toml"))
        .args(packages.iter().map(|package| format!("--package={package}")))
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
    Ok(files)
}

fn lay_out_library(prefix: &Path, library: &Path) -> Result<()> {
    place(&prefix.join("lib/libnccl.so.2"), |path| fs::copy(library, path).map(drop))?;
    place(&prefix.join("lib/libnccl.so"), |path| std::os::unix::fs::symlink("libnccl.so.2", path))?;
    let for_rccl = with_rccl_soname(fs::read(library)?)?;
    place(&prefix.join("lib/librccl.so.1"), |path| {
        fs::write(path, for_rccl).and_then(|()| fs::set_permissions(path, library.metadata()?.permissions()))
    })?;
    place(&prefix.join("lib/librccl.so"), |path| std::os::unix::fs::symlink("librccl.so.1", path))?;
    copy_tree(&Path::new(WORKSPACE).join(HEADERS), &prefix.join("include"))?;
    let version = nccl_version(&fs::read_to_string(prefix.join("include/nccl.h"))?)?;
    for (name, template) in BUILD_SYSTEM_FILES {
        place(&prefix.join(name), |path| fs::write(path, template.replace("@VERSION@", &version)))?;
    }
    Ok(())
}

/// The two sonames have the same length, which spares a second link. The dynamic strings come ahead of all others.
fn with_rccl_soname(mut library: Vec<u8>) -> Result<Vec<u8>> {
    let [nccl, rccl] = [b"\0libnccl.so.2\0", b"\0librccl.so.1\0"];
    let at = library.windows(nccl.len()).position(|bytes| bytes == nccl).context("the library has no soname")?;
    library[at..][..rccl.len()].copy_from_slice(rccl);
    Ok(library)
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        return place(to, |path| fs::copy(from, path).map(drop));
    }
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(&name))
    })
}

/// The release of NCCL that the header stands for.
fn nccl_version(header: &str) -> Result<String> {
    let part = |name| {
        let value = header.lines().find_map(|line| line.strip_prefix(&format!("#define NCCL_{name} ")));
        value.with_context(|| format!("nccl.h defines no NCCL_{name}"))
    };
    Ok([part("MAJOR")?, part("MINOR")?, part("PATCH")?].join("."))
}

/// Makes a file beside `path` and renames it, so that a running program keeps the old one.
fn place(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let fresh = path.with_extension(format!("new{}", std::process::id()));
    let placed = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(&fresh));
    placed.and_then(|()| fs::rename(&fresh, path)).with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn installing_again_replaces_the_library_and_spares_its_users() {
        let folder = tempfile::tempdir().unwrap();
        let (prefix, built) = (folder.path().join("prefix"), folder.path().join("built"));
        let install = |content| {
            fs::write(&built, format!("{content}\0libnccl.so.2\0")).unwrap();
            lay_out_library(&prefix, &built).unwrap();
            fs::File::open(prefix.join("lib/libnccl.so")).unwrap()
        };
        let opened = [install("old"), install("new")];
        assert_eq!(opened.map(|file| std::io::read_to_string(file).unwrap()[..3].to_owned()), ["old", "new"]);
        assert_eq!(fs::read(prefix.join("lib/librccl.so")).unwrap(), b"new\0librccl.so.1\0");
        assert!(prefix.join("include/oxccl.h").is_file() && prefix.join("include/rccl/rccl.h").is_file());
        assert!(fs::read_to_string(prefix.join("lib/pkgconfig/nccl.pc")).unwrap().contains("Version: 2.32.7\n"));
    }
}
