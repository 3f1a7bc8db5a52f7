//! Users' scripts read these keys, so a release may add to the lists but take nothing from them.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Finish, oxccl, stand_in};

/// Each object in `value` as its path and one of its keys.
fn gather(path: &str, value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| gather(path, item, found)),
        Value::Object(fields) => {
            for (key, field) in fields {
                found.insert(format!("{path} {key}"));
                gather(&format!("{path}.{key}"), field, found);
            }
        }
        _ => {}
    }
}

/// Holds the outputs of `command` to its lines in `json_keys.txt`, which give a path and then the keys there.
#[track_caller]
pub fn assert_keys(command: &str, outputs: &[Value]) {
    let mut found = BTreeSet::new();
    outputs.iter().for_each(|output| gather(command, output, &mut found));
    let lines = include_str!("json_keys.txt").lines().filter_map(|line| line.split_once(": "));
    let listed = lines.filter(|(path, _)| path.split('.').next() == Some(command));
    let listed = listed.flat_map(|(path, keys)| keys.split(' ').map(move |key| format!("{path} {key}"))).collect();
    let [new, lost] = [found.difference(&listed), listed.difference(&found)].map(Vec::from_iter);
    assert!(new.is_empty() && lost.is_empty(), "not listed: {new:#?}\nnot printed: {lost:#?}");
}

fn printed(words: &str) -> Value {
    oxccl(&format!("{words} --json")).finish().exited(0).json()
}

#[test]
fn of_topo() {
    let models = ["mi300x --hosts 2 --without gpu0-gpu1", "h100", "pcie", "ualoe-pod"];
    assert_keys("topo", &models.map(|model| printed(&format!("topo --model {model}"))));
    assert_keys("check", &[printed("topo --check --model h100 --hosts 1")]);
}

#[test]
fn of_bench() {
    let folder = tempfile::tempdir().unwrap();
    let mut against = oxccl("bench all-reduce --ranks 1 -e 16 -n 1 --predict --json --against");
    assert_keys("bench", &[against.arg(stand_in(folder.path().join("copies.so"), &[])).finish().exited(0).json()]);
    assert_keys("comparison", &[printed("bench gather,reduce --ranks 1 -e 16 -n 1")]);
}

#[test]
fn of_doctor() {
    assert_keys("doctor", &[printed("doctor")]);
}
