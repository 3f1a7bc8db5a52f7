//! Builds and runs C programs against the library.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};

use libtest_mimic::Trial;
use regex_lite::Regex;
use tempfile::TempDir;

pub const CRATE: &str = env!("CARGO_MANIFEST_DIR");
pub const INCLUDE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include");

pub struct Rig {
    folder: TempDir,
    cases: OnceLock<PathBuf>,
}

impl Rig {
    /// Lays the library out under its real names.
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let built = std::env::current_exe().unwrap().with_file_name("libnccl_under_test.so");
        for name in ["libnccl.so.2", "libnccl.so"] {
            std::os::unix::fs::symlink(&built, folder.path().join(name)).unwrap();
        }
        Self { folder, cases: OnceLock::new() }
    }

    pub fn trial(self: &Arc<Self>, name: impl Into<String>, test: impl FnOnce(&Self) + Send + 'static) -> Trial {
        let rig = self.clone();
        Trial::test(name, move || {
            test(&rig);
            Ok(())
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        std::fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// The flags that link a program to our library.
    pub fn libraries(&self) -> [String; 3] {
        let folder = self.folder.path().display();
        [format!("-L{folder}"), format!("-Wl,-rpath,{folder}"), "-lnccl".into()]
    }

    /// Builds a program with our headers and library.
    pub fn link(&self, name: &str, sources: &[PathBuf]) -> PathBuf {
        let program = self.path(name);
        let flags = ["-std=gnu11", "-DOXCCL_NO_CUDA", "-pthread", "-I", INCLUDE, "-o"];
        output(compiler("cc").args(flags).arg(&program).args(sources).args(self.libraries()));
        program
    }

    /// The program of all cases in `tests/programs`.
    pub fn cases(&self) -> &Path {
        self.cases.get_or_init(|| self.link("cases", &case_files()))
    }

    pub fn exports(&self) -> BTreeSet<String> {
        let mut nm = Command::new("nm");
        let table = output(nm.args(["--dynamic", "--defined-only"]).arg(self.path("libnccl.so.2")));
        table.lines().filter_map(|line| line.split(' ').next_back()).map(String::from).collect()
    }
}

pub fn case_files() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(Path::new(CRATE).join("tests/programs")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "c")).collect()
}

pub fn compiler(name: &str) -> Command {
    let mut command = Command::new(name);
    command.args(["-Wall", "-Wextra", "-Werror"]);
    command
}

/// A program on `device` that sees none of the tester's own settings.
pub fn program(path: &Path, device: &str) -> Command {
    let mut command = Command::new(path);
    for variable in oxccl_core::raw::Settings::VARIABLES {
        command.env_remove(variable);
    }
    // Another libnccl.so.2 on this path would win over the program's own.
    command.env_remove("LD_LIBRARY_PATH").env("NCCL_CONF_FILE", "/dev/null");
    command.env("OXCCL_DEVICE", device);
    command
}

/// What a command prints. It must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{out}{errors}", output.status);
    out
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

/// The groups of each match. There must be one.
pub fn find_all<'a, const N: usize>(pattern: &str, text: &'a str) -> Vec<[&'a str; N]> {
    let found: Vec<_> = Regex::new(pattern).unwrap().captures_iter(text).map(|found| found.extract().1).collect();
    assert!(!found.is_empty(), "nothing matches {pattern}");
    found
}
