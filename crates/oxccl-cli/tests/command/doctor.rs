#[allow(dead_code)]
#[path = "../../../oxccl-transport/tests/transports/compiled.rs"]
mod compiled;

use serde_json::Value;

use crate::support::{Finish, oxccl};

fn finding<'a>(diagnosis: &'a Value, name: &str) -> &'a Value {
    diagnosis["capabilities"].as_array().unwrap().iter().find(|finding| finding["name"] == name).unwrap()
}

#[test]
fn absences_have_reasons_and_are_no_failure() {
    let mut command = oxccl("doctor --json");
    command.env("OXCCL_CACHE_DIR", "/dev/null/cache").env("OXCCL_TIMEUOT", "1").env("NCCL_IB_DISABLE", "1");
    let outcome = command.finish().exited(0).printed("OXCCL_TIMEUOT is set, but");
    let diagnosis = outcome.json();
    assert_eq!(finding(&diagnosis, "collective")["state"], "present");
    let cache = finding(&diagnosis, "kernel cache");
    assert!(cache["state"] == "absent" && cache["remedy"].as_str().unwrap().contains("OXCCL_CACHE_DIR"), "{cache}");
    assert_eq!(finding(&diagnosis, "RDMA")["detail"], "NCCL_IB_DISABLE is set");
}

#[test]
fn the_settings_in_force_are_shown_but_not_the_secret() {
    let folder = tempfile::tempdir().unwrap();
    let [file, topology] = ["nccl.conf", "h100.xml"].map(|name| folder.path().join(name));
    oxccl("topo --model h100 --xml").arg(&topology).finish().exited(0);
    std::fs::write(&file, format!("OXCCL_GIN_KERNEL_QUEUES=1\nNCCL_TOPO_FILE={}", topology.display())).unwrap();
    let outcome = oxccl("doctor").env("NCCL_CONF_FILE", file).env("OXCCL_SECRET", "sesame").finish().exited(0);
    assert!(!outcome.stdout.contains("sesame") && !outcome.stdout.contains("FILE is set"), "{}", outcome.stdout);
    outcome.printed("OXCCL_SECRET=(hidden)").printed("OXCCL_GIN_KERNEL_QUEUES=1").printed("8 GPUs");
}

#[test]
fn the_transport_that_a_job_would_take_is_shown() {
    let doctor = |plugin: &std::path::Path, demand| {
        let mut command = oxccl("doctor");
        command.env("NCCL_IB_DISABLE", "1").env("NCCL_NET_PLUGIN", plugin).env("NCCL_NET", demand).finish()
    };
    let outcome = doctor(&compiled::plugin(11), "").exited(0).printed("Strict, version 11, from ");
    outcome.printed("a job would use the plugin Strict on strict0, strict1, since");
    doctor("absent".as_ref(), "")
        .exited(0)
        .printed("finds no absent or libnccl-net-absent.so")
        .printed("would use TCP");
    doctor("none".as_ref(), "IB")
        .exited(1)
        .printed("would fail, since NCCL_NET demands \"IB\": NCCL_IB_DISABLE is set");
}

#[test]
fn gpus_are_listed_and_tried() {
    let outcome = oxccl("doctor").env("OXCCL_DEVICE", "host").finish().exited(0);
    outcome.printed("between all 8 GPUs").printed("among 8 ranks on 8 x ").printed("oxccl works on this host");
}

#[test]
fn what_sdma_and_gda_lack_is_said() {
    let diagnosis = oxccl("doctor --json").env("OXCCL_DEVICE", "host").env("NCCL_IB_DISABLE", "1").finish().json();
    assert_eq!(finding(&diagnosis, "GIN by SDMA")["detail"], "it needs a gfx942 or a gfx950, and the GPU is host");
    assert_eq!(finding(&diagnosis, "GIN by GDA")["detail"], "NCCL_IB_DISABLE is set");
}

#[test]
fn a_failed_probe_is_not_an_absence() {
    let folder = tempfile::tempdir().unwrap();
    let nvrtc = folder.path().join("libnvrtc.so");
    std::fs::write(&nvrtc, "damaged").unwrap();
    let diagnosis = oxccl("doctor --json").env("OXCCL_NVRTC", nvrtc).finish().exited(1).json();
    assert_eq!(finding(&diagnosis, "kernel compiler")["state"], "failed");

    let outcome = oxccl("doctor").env("OXCCL_TIMEOUT", "long").finish().exited(1);
    outcome.printed(r#"OXCCL_TIMEOUT is "long""#).printed("These failed: settings, collective.");
}

#[test]
fn what_nccl_would_pass_over_is_a_warning() {
    let outcome = oxccl("doctor").env("NCCL_MAX_CTAS", "many").env("NCCL_CONF_FILE", "/no/file").finish().exited(0);
    outcome.printed(r#"NCCL_MAX_CTAS is "many""#).printed("ignoring the configuration file /no/file");
    let job = oxccl("bench all-reduce --threads -b 8 -e 8").env("NCCL_MAX_CTAS", "many").finish().exited(0);
    assert_eq!(job.stderr.matches(r#"NCCL_MAX_CTAS is "many""#).count(), 1, "{}", job.stderr);
}

#[test]
fn the_verdict_and_an_interface_that_does_not_exist_come_first() {
    let text = oxccl("doctor").env("NCCL_SOCKET_IFNAME", "=lo,nosuch0").finish().exited(0).stdout;
    let (head, rest) = text.split_once("\n\n").unwrap();
    assert!(head.starts_with("oxccl works on this host: all-reduce among 2 ranks"), "{text}");
    assert!(head.contains("warning: NCCL_SOCKET_IFNAME names \"nosuch0\"") && !head.contains("\"lo\""), "{text}");
    assert!(!rest.contains("no GPU is in use") && rest.contains("not needed here: GPUs, "), "{text}");
    oxccl("doctor").env("NCCL_SOCKET_IFNAME", "nosuch").finish().printed("warning: a job on several hosts would fail");
}
