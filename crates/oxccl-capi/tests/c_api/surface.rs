//! What the library exports, and that the headers and documents tell the truth about it.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::Arc;

use libtest_mimic::Trial;
use oxccl_core::raw::Settings;

use crate::rig::{self, CRATE, INCLUDE, Rig, find_all, output};

/// How the one name with C++'s linkage starts.
const DUMP: &str = "_Z12ncclCommDump";

pub fn trials(rig: &Arc<Rig>) -> Vec<Trial> {
    let tests: [(_, fn(&Rig)); 7] = [
        ("exports_come_in_twins_under_the_soname", exports_come_in_twins_under_the_soname),
        ("all_that_is_declared_is_exported", all_that_is_declared_is_exported),
        ("the_page_lists_every_symbol", the_page_lists_every_symbol),
        ("the_page_knows_what_is_refused", the_page_knows_what_is_refused),
        ("the_page_knows_which_variables_work", the_page_knows_which_variables_work),
        ("rccl_s_undeclared_calls_link_and_answer", rccl_s_undeclared_calls_link_and_answer),
        ("the_guide_s_example_runs", the_guide_s_example_runs),
    ];
    tests.into_iter().map(|(name, test)| rig.trial(format!("surface::{name}"), test)).collect()
}

/// The status of each name that starts with one of `prefixes` in the first column of the compatibility page.
fn statuses(prefixes: &[&str]) -> BTreeMap<String, String> {
    let page = rig::read(format!("{CRATE}/../../docs/reference/compatibility.md"));
    let mut statuses = BTreeMap::new();
    for [names, status] in find_all(r"(?m)^\| (`[^|]*) \| (works|refused|ignored) \|", &page) {
        for [name] in find_all(r"`(\w+)`", names) {
            assert!(statuses.insert(name.to_owned(), status.to_owned()).is_none(), "{name} is listed twice");
        }
    }
    statuses.retain(|name, _| prefixes.iter().any(|prefix| name.starts_with(prefix)));
    statuses
}

fn exports_come_in_twins_under_the_soname(rig: &Rig) {
    let exports = rig.exports();
    for name in exports.iter().filter(|name| !["oxccl", "rccl", DUMP].iter().any(|start| name.starts_with(start))) {
        let plain = name.strip_prefix('p').unwrap_or(name);
        assert!(plain.starts_with("nccl"), "{name} is exported");
        assert!(exports.contains(plain) && exports.contains(&format!("p{plain}")), "{name} has no twin");
    }
    let dynamic = output(Command::new("readelf").arg("--dynamic").arg(rig.path("libnccl.so")));
    assert!(dynamic.contains("[libnccl.so.2]"), "{dynamic}");
}

fn all_that_is_declared_is_exported(rig: &Rig) {
    let headers = ["oxccl.h", "nccl_device.h"].map(|name| format!("{INCLUDE}/{name}"));
    let declarations = output(Command::new("cc").args(["-E", "-P", "-DOXCCL_NO_CUDA"]).args(headers));
    let mut exports = rig.exports();
    exports.extend(find_all(r"static inline \w+ (\w+)", &declarations).iter().map(|[name]| name.to_string()));
    for [name] in find_all(r"\b((?:p?nccl|oxccl)\w+) *\(", &declarations) {
        assert!(exports.contains(name), "{name} is not exported");
    }
}

fn the_page_lists_every_symbol(rig: &Rig) {
    let listed: BTreeSet<_> = statuses(&["nccl", "oxccl", "rccl"]).into_keys().collect();
    let plain = |name: String| if name.starts_with(DUMP) { "ncclCommDump".into() } else { name };
    let exported: BTreeSet<_> = rig.exports().into_iter().filter(|name| !name.starts_with('p')).map(plain).collect();
    let differences: Vec<_> = listed.symmetric_difference(&exported).collect();
    assert!(differences.is_empty(), "listed or exported, but not both: {differences:?}");
}

/// Calls each symbol with nothing but zeros, which must never crash.
fn the_page_knows_what_is_refused(rig: &Rig) {
    for (name, status) in statuses(&["nccl", "oxccl", "rccl"]).into_iter().filter(|(name, _)| name != "ncclCommDump") {
        let said = output(rig::program(rig.cases(), "cpu").args(["--call", &name]));
        let is_refused = said.contains("oxccl does not offer");
        assert_eq!(is_refused, status == "refused", "{name} is listed as {status}, and says {said:?}");
    }
}

fn the_page_knows_which_variables_work(_: &Rig) {
    let mut statuses = statuses(&["NCCL_"]);
    statuses.retain(|_, status| status != "ignored");
    let read = Settings::VARIABLES.iter().copied().filter(|variable| variable.starts_with("NCCL_"));
    assert_eq!(statuses.keys().map(String::as_str).collect::<BTreeSet<_>>(), read.chain(["NCCL_CONF_FILE"]).collect());
}

fn rccl_s_undeclared_calls_link_and_answer(rig: &Rig) {
    let (program, log, source) = (rig.path("rccl_client"), rig.path("dump"), format!("{CRATE}/tests/rccl_client.cc"));
    output(rig::compiler("c++").args(["-I", INCLUDE, &source, "-o"]).arg(&program).args(rig.libraries()));
    let said = output(rig::program(&program, "cpu").env("NCCL_DEBUG_FILE", &log));
    assert_eq!(said, "one-shot staged 1\ntwo-shot staged 1\n");
    assert!(rig::read(log).contains("the communicator of rank 1 of 4 has not failed"));
}

fn the_guide_s_example_runs(rig: &Rig) {
    let guide = rig::read(format!("{CRATE}/../../docs/reference/c-api.md"));
    let [source] = find_all(r"(?s)```c\n(#include.*?)```", &guide)[0];
    let example = rig.link("example", &[rig.write("example.c", source)]);
    let said = output(&mut rig::program(&example, "cpu"));
    assert!(guide.contains(&format!("prints `{}`", said.trim())), "the example prints {said:?}");
}
