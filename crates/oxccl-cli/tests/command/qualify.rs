use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::json_keys::assert_keys;
use crate::support::{Finish, OXCCL, Outcome, oxccl, stand_in};

/// Gives the JSON and the HTML too.
fn qualify(command: &mut Command) -> (Outcome, Value, String) {
    let folder = tempfile::tempdir().unwrap();
    let outcome = command.arg("-o").arg(folder.path().join("report.html")).finish();
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap_or_else(|_| panic!("no {name}: {outcome:?}"));
    let (report, page) = (serde_json::from_str(&read("report.json")).unwrap(), read("report.html"));
    (outcome, report, page)
}

fn items<'a>(value: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    value[key].as_array().unwrap().iter()
}

/// The ends of the links that have findings of this severity, worst first.
fn blamed(report: &Value, severity: &str) -> Vec<Value> {
    let findings = items(report, "findings").filter(|finding| finding["severity"] == severity);
    let links = findings.filter_map(|finding| Some(&report["links"][finding["link"].as_u64()? as usize]));
    links.map(|link| json!([link["from"], link["to"], link["nics"]])).collect()
}

#[test]
fn a_sound_host_has_no_fault() {
    let folder = tempfile::tempdir().unwrap();
    let other = stand_in(folder.path().join("<b>copies.so"), &[]);
    let (outcome, report, page) = qualify(oxccl("qualify --ranks 3 -e 2K --rounds 2 --against").arg(&other));
    // A loaded machine can make any link slow.
    assert!(matches!(outcome.code, Some(0 | 3)) && report["verdict"] != "faulty", "{outcome:?}");
    assert_eq!((&report["format_version"], items(&report, "links").count()), (&json!(1), 6));
    assert!(items(&report, "links").all(|link| ["messages", "puts"].iter().all(|key| link["measured"][key] != 0)));
    assert_eq!(
        Vec::from_iter(items(&report, "modes").map(|mode| &mode["name"])),
        ["plain buffers", "groups", "windows"]
    );
    assert!(page.contains("the other library was not timed: ncclCommInitRank in &lt;b&gt;copies.so"));

    // The stand-in has one rank, for which a copy is the right result.
    let (outcome, alone, _) = qualify(oxccl("qualify --ranks 1 --threads -e 1K --rounds 1 --against").arg(&other));
    outcome.exited(0).printed("PASSED: 1 rank on 1 host; 0 links and ").printed("lacks ncclReduce");
    let is_compared = |path: &Value| path["against_us"].is_number() && path["predicted_us"].is_number();
    assert!(is_compared(&alone["modes"][0]["paths"][0]), "{alone}");
    assert_keys("qualify", &[report]);
    oxccl("qualify -o /no/such/folder/report")
        .finish()
        .exited(1)
        .complained("cannot write /no/such/folder/report.html");
}

fn on_test_driver(words: &str, faults: &str) -> (Outcome, Value, String) {
    let mut command = oxccl(&format!("qualify --threads --rounds 1 {words}"));
    qualify(command.env("OXCCL_DEVICE", "host").env("OXCCL_TEST_LINKS", faults).env("NCCL_MAX_CTAS", "1"))
}

#[test]
fn a_slow_link_of_the_test_driver_is_named() {
    let (outcome, report, _) = on_test_driver("--ranks 2 --only links -e 256K", "1-0:slow");
    outcome.exited(3).printed("slow: the link from rank 1 (host");
    assert_eq!(blamed(&report, "slow")[0], json!([1, 0, null]));
}

#[test]
fn links_of_the_test_driver_that_lose_some_writes_or_all_are_named() {
    let (outcome, report, page) = on_test_driver("--ranks 3 --only links -e 64K", "2-0:lossy,1-2:dead");
    outcome.exited(1).printed("lost or reordered writes in ").printed("writes from global rank 1 (group rank 0) to");
    assert_eq!(blamed(&report, "faulty"), [json!([2, 0, null]), json!([1, 2, null])]);
    assert!(page.contains(r#"<td class="faulty">"#));
}

#[test]
#[ignore = "it needs root for namespaces, and .ci/network runs it"]
fn a_throttled_nic_between_namespaces_is_named() {
    let mut command = Command::new("unshare");
    command.args([
        "--net",
        "--mount",
        "sh",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/three_hosts.sh"),
        OXCCL,
    ]);
    let (outcome, report, _) = qualify(command.args("qualify --device cpu --only links -e 1M --rounds 1".split(' ')));
    outcome.exited(3).printed("all 2 links from eth1 of host host2 are slow");
    let mut of_nics = Vec::from_iter(blamed(&report, "slow").into_iter().filter(|link| link[2].is_array()).take(2));
    of_nics.sort_by_key(|link| link[1].as_u64());
    assert_eq!(of_nics, [0, 1].map(|to| json!([2, to, ["eth1", "eth1"]])));
}
