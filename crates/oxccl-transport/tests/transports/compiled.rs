//! Builds the stand-ins that are written in C, once for all tests and their processes.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

const PLUGIN: &str = include_str!("strict_plugin.c");
const VERBS: &str = include_str!("fake_verbs.c");

fn path_of(name: &str, source: &str) -> PathBuf {
    let mut hash = DefaultHasher::new();
    source.hash(&mut hash);
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{:x}.so", hash.finish()))
}

fn build(library: PathBuf, source: &str, flags: &[&str]) -> PathBuf {
    let lock = File::create(library.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !library.exists() {
        let [text, unfinished] = ["c", "unfinished"].map(|extension| library.with_extension(extension));
        fs::write(&text, source).unwrap();
        let mut cc = Command::new("cc");
        cc.args("-std=gnu2x -shared -fPIC -pthread -Wall -Werror -o".split(' ')).args([&unfinished, &text]);
        assert!(cc.args(flags).status().unwrap().success());
        fs::rename(unfinished, &library).unwrap();
    }
    library
}

/// Where [`plugin`] puts it.
pub fn plugin_path(version: u32) -> PathBuf {
    path_of(&format!("strict-v{version}"), PLUGIN)
}

pub fn plugin(version: u32) -> PathBuf {
    build(plugin_path(version), PLUGIN, &[&format!("-DVERSION={version}")])
}

/// It needs `verbs.h`.
pub fn verbs() -> PathBuf {
    build(path_of("fake-verbs", VERBS), VERBS, &[])
}
