//! Lays out the library, its headers and the command in a folder.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::build::{Built, WORKSPACE};

const HEADERS: &str = "crates/oxccl-capi/include";

const BUILD_SYSTEM_FILES: [(&str, &str); 5] = [
    ("lib/pkgconfig/nccl.pc", include_str!("../install/nccl.pc")),
    ("lib/cmake/NCCL/NCCLConfig.cmake", include_str!("../install/NCCLConfig.cmake")),
    ("lib/cmake/NCCL/NCCLConfigVersion.cmake", include_str!("../install/NCCLConfigVersion.cmake")),
    ("lib/cmake/rccl/rccl-config.cmake", include_str!("../install/rccl-config.cmake")),
    ("lib/cmake/rccl/rccl-config-version.cmake", include_str!("../install/NCCLConfigVersion.cmake")),
];

/// How the names that linkers look for lead to the libraries.
#[derive(Clone, Copy)]
pub enum Links {
    Symbolic,
    /// A wheel holds no links. A linker follows a script as well, and `oxccl exec` makes links for the loader.
    Scripts,
}

pub fn install(built: &Built, prefix: &Path, links: Links) -> Result<()> {
    if let Some(command) = &built.command {
        place(&prefix.join("bin/oxccl"), |path| fs::copy(command, path).map(drop))?;
    }
    for (library, name, soname) in
        [(&built.nccl, "libnccl.so", "libnccl.so.2"), (&built.rccl, "librccl.so", "librccl.so.1")]
    {
        place(&prefix.join("lib").join(soname), |path| fs::copy(library, path).map(drop))?;
        place(&prefix.join("lib").join(name), |path| match links {
            Links::Symbolic => std::os::unix::fs::symlink(soname, path),
            Links::Scripts => fs::write(path, format!("INPUT({soname})\n")),
        })?;
    }
    copy_tree(&Path::new(WORKSPACE).join(HEADERS), &prefix.join("include"))?;
    let version = nccl_version(&fs::read_to_string(prefix.join("include/nccl.h"))?)?;
    for (name, template) in BUILD_SYSTEM_FILES {
        place(&prefix.join(name), |path| fs::write(path, template.replace("@VERSION@", &version)))?;
    }
    Ok(())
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
        let [prefix, nccl, rccl] = ["prefix", "nccl", "rccl"].map(|name| folder.path().join(name));
        let built = Built { nccl, rccl, command: None };
        let install = |content| {
            fs::write(&built.nccl, content).unwrap();
            fs::write(&built.rccl, format!("{content} for RCCL")).unwrap();
            install(&built, &prefix, Links::Symbolic).unwrap();
            fs::File::open(prefix.join("lib/libnccl.so")).unwrap()
        };
        let opened = [install("old"), install("new")];
        assert_eq!(opened.map(|file| std::io::read_to_string(file).unwrap()), ["old", "new"]);
        assert_eq!(fs::read(prefix.join("lib/librccl.so")).unwrap(), b"new for RCCL");
        assert!(prefix.join("include/oxccl.h").is_file() && prefix.join("include/rccl/rccl.h").is_file());
        assert!(fs::read_to_string(prefix.join("lib/pkgconfig/nccl.pc")).unwrap().contains("Version: 2.32.7\n"));
    }
}
