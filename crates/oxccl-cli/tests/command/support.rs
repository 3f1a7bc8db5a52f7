use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

pub const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");

/// The command with these words as arguments, on the CPU.
pub fn oxccl(words: &str) -> Command {
    let mut command = Command::new(OXCCL);
    command.args(words.split_whitespace()).env("OXCCL_DEVICE", "cpu").env("OXCCL_TIMEOUT", "60");
    command
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Finish {
    fn finish(&mut self) -> Outcome;
}

impl Finish for Command {
    fn finish(&mut self) -> Outcome {
        let output = self.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Outcome { code: output.status.code(), stdout, stderr }
    }
}

impl Outcome {
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn printed(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in:\n{}", self.stdout);
        self
    }

    #[track_caller]
    pub fn complained(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}", self.stderr);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Builds `stand_in.c` as `file`.
pub fn stand_in(file: PathBuf, defines: &[&str]) -> PathBuf {
    shared_library("stand_in.c", file, defines)
}

pub fn shared_library(source: &str, file: PathBuf, defines: &[&str]) -> PathBuf {
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/command").join(source);
    Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&file, &source]).args(defines).finish().exited(0);
    file
}

/// An output that nobody reads.
pub fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}
