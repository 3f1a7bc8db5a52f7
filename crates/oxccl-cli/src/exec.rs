//! `oxccl exec`: runs a program on oxccl in place of NCCL or RCCL.

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use oxccl_core::raw::Settings;

/// The soname, and the name that cudarc and linkers look for.
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
const RCCL_NAMES: [&str; 2] = ["librccl.so.1", "librccl.so"];

#[derive(clap::Args)]
pub struct Args {
    /// oxccl's libnccl.so.2 [default: the one installed or built with this command]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let library = std::path::absolute(args.library.map_or_else(find_library, Ok)?)?;
    check_library(&library)?;
    let library = if suits_loader(&library) && has_all_names(&library) { library } else { link_from_cache(&library)? };
    // PyTorch's wheels load NCCL by its path, so only a preload wins. vLLM and cudarc search for themselves.
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env("VLLM_NCCL_SO_PATH", &library);
    prepend(&mut command, "LD_PRELOAD", library.as_os_str());
    prepend(&mut command, "LD_LIBRARY_PATH", library.parent().unwrap_or(&library).as_os_str());
    Ok(crate::run::cannot_start(&args.command[0], &command.exec()))
}

fn find_library() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find this program")?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let (installed, built) = (prefix.join("lib").join(NAMES[0]), program.with_file_name(NAMES[1]));
    [&installed, &built].into_iter().find(|path| path.exists()).cloned().with_context(|| {
        format!(
            "oxccl's library is at neither {} nor {}. In oxccl's source tree, `cargo build --release` builds it beside \
             this command and `cargo xtask install --prefix DIR` installs both; or name it with --library",
            installed.display(),
            built.display()
        )
    })
}

/// The loader passes over a preload that it cannot load, and the program would then run on NCCL or RCCL.
fn check_library(path: &Path) -> Result<()> {
    // SAFETY: the user is about to run this library anyway.
    let library =
        unsafe { libloading::Library::new(path) }.with_context(|| format!("cannot load {}", path.display()))?;
    // SAFETY: the function is not called.
    let is_ours = unsafe { library.get::<unsafe extern "C" fn()>("oxcclGetVersion") }.is_ok();
    // Not every library survives being unloaded.
    std::mem::forget(library);
    ensure!(
        is_ours,
        "{} is not oxccl's library: it lacks oxcclGetVersion; name oxccl's with --library",
        path.display()
    );
    Ok(())
}

/// An installed librccl is the same code under another soname. The folder may also hold the real one.
fn has_all_names(library: &Path) -> bool {
    library.with_file_name(NAMES[1]).canonicalize().ok() == library.canonicalize().ok()
        && RCCL_NAMES.iter().all(|name| check_library(&library.with_file_name(name)).is_ok())
}

/// The loader's variables have separators and substitutions, but no quoting.
fn suits_loader(path: &Path) -> bool {
    !path.as_os_str().as_encoded_bytes().iter().any(|byte| b" :;$".contains(byte))
}

/// Gives the library all of its names, in a folder that the loader can be told of.
fn link_from_cache(library: &Path) -> Result<PathBuf> {
    let cache = crate::cache::folder(Settings::get()?).map(std::path::absolute).transpose()?;
    let cache = cache.filter(|cache| suits_loader(cache)).with_context(|| {
        format!(
            "the loader cannot take {} as it is, so it needs a link from a folder whose path has no space, colon, \
             semicolon or dollar sign: set OXCCL_CACHE_DIR to one",
            library.display()
        )
    })?;
    let folder = cache.join(format!("exec-{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(library)));
    let link = |name| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        // An earlier run, or another rank, may have made it.
        let path = folder.join(name);
        symlink(library, &path)
            .or_else(|error| if path.read_link().is_ok_and(|to| to == library) { Ok(()) } else { Err(error) })
    };
    let failed = || format!("cannot link to the library from {}; set OXCCL_CACHE_DIR", folder.display());
    NAMES.into_iter().chain(RCCL_NAMES).try_for_each(link).with_context(failed)?;
    Ok(folder.join(NAMES[0]))
}

/// An empty entry would mean the working directory.
fn prepend(command: &mut Command, variable: &str, first: &OsStr) {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    command.env(variable, [first].into_iter().chain(rest.as_deref()).collect::<Vec<_>>().join(OsStr::new(":")));
}
