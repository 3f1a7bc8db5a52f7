use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::json_keys::assert_keys;
use crate::launched::{Launched, barrier};
use crate::support::{Finish, Outcome, eventually, oxccl, shared_library};

fn merge(folder: &Path, words: &str) -> Outcome {
    oxccl(&format!("trace {words} -o")).args([&folder.join("merged.json"), folder]).finish()
}

fn events(folder: &Path) -> Vec<Value> {
    let mut merged: Value = serde_json::from_slice(&fs::read(folder.join("merged.json")).unwrap()).unwrap();
    assert_eq!(merged["otherData"]["oxccl_trace_version"], 1);
    serde_json::from_value(merged["traceEvents"].take()).unwrap()
}

#[test]
fn a_trace_names_the_late_rank_and_outlives_a_kill() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, ring) = (folder.path(), ("OXCCL_TRACE_CALLS", "16".as_ref()));
    let mut job = Launched::new(&[("OXCCL_TRACE", folder.as_ref()), ring], |world| {
        (0..30).for_each(|_| barrier(&world, "", ""));
        if world.rank() == 2 {
            let others_wait = || {
                let comms = oxccl_bootstrap::status::live_comms().unwrap();
                let own = comms.iter().find(|comm| comm.ranks.iter().any(|it| it.member.pid == std::process::id()));
                own.unwrap().ranks.iter().filter(|rank| rank.waiting.is_some()).count() == 3
            };
            eventually("the others wait", || others_wait().then_some(()));
            thread::sleep(Duration::from_millis(200));
        }
        barrier(&world, "step \"</script>", "train.py:88");
        if world.rank() == 1 {
            // SAFETY: always sound.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        barrier(&world, "last", "train.py:89");
    });
    assert_eq!(job.0.wait().unwrap().code(), Some(128 + libc::SIGKILL));
    let summary = merge(folder, "--json").exited(0).json();
    assert_keys("trace", std::slice::from_ref(&summary));
    let killed = &summary["communicators"][0]["ranks"][1];
    assert_eq!([&killed["calls"], &killed["overwritten"]], [15, 16]);
    assert_eq!(killed["last_calls"][2], "#31 barrier()   step \"</script> at train.py:88");
    merge(folder, "").printed("4 ranks: failed: rank 1 (host").printed("#32 barrier()   last at train.py:89");

    let events = events(folder);
    let is_step = |(_, event): &(usize, &Value)| event["args"]["site"] == "train.py:88";
    let steps = Vec::from_iter(events.iter().enumerate().filter(is_step).map(|(index, _)| index));
    let arrival = |rank: usize| events[steps[rank]]["ts"].as_f64().unwrap();
    for rank in [0, 1, 3] {
        let wait = &events[steps[rank] + 1];
        assert_eq!(wait["name"], "waits for rank 2");
        let waited = wait["dur"].as_f64().unwrap();
        assert!(waited > 190e3 && arrival(rank) + waited < arrival(2) + 1.0, "{wait}");
    }
}

#[test]
fn kernels_are_timed_past_the_end_of_their_ring() {
    let folder = tempfile::tempdir().unwrap();
    let mut bench = oxccl("bench all-to-all --ranks 1 --threads -b 64 -e 64 -c 0 -w 0 -n 2100 --batches 1");
    bench.env("OXCCL_DEVICE", "host").env("OXCCL_TRACE", folder.path()).finish().exited(0);
    merge(folder.path(), "").exited(0).printed("all_to_all(16 x f32): one-shot, ");
    let mut events = events(folder.path());
    events.retain(|event| event["name"] == "all_to_all");
    let (on_host, on_device): (Vec<_>, Vec<_>) = events.iter().partition(|event| event["tid"] == events[0]["tid"]);
    // Those that are enqueued while 2048 have not ended are not timed.
    assert!(on_host.len() == 2100 && on_device.len() >= 2048, "{} and {}", on_host.len(), on_device.len());
    let time = |event: &Value, key: &str| event[key].as_f64().unwrap();
    assert!(on_device.windows(2).all(|pair| time(pair[0], "ts") + time(pair[0], "dur") <= time(pair[1], "ts")));
    let call_of = |kernel: &Value| {
        on_host[kernel["args"]["number"].as_u64().unwrap() as usize
            - on_host[0]["args"]["number"].as_u64().unwrap() as usize]
    };
    assert!(
        on_device.iter().all(|kernel| time(kernel, "dur") > 0.0 && time(kernel, "ts") >= time(call_of(kernel), "ts"))
    );
}

#[test]
fn replays_and_the_copy_engines_are_timed() {
    let on_device = |words: &str, policy: &str| {
        let folder = tempfile::tempdir().unwrap();
        let mut bench = oxccl(&format!("bench all-to-all --threads -b 64 -e 64 -c 0 -w 0 --batches 1 {words}"));
        bench.env("OXCCL_DEVICE", "host").env("OXCCL_TRACE", folder.path()).env("NCCL_CTA_POLICY", policy);
        bench.finish().exited(0);
        merge(folder.path(), "").exited(0);
        let events = events(folder.path());
        let is_gpu = |event: &&Value| event["args"]["name"].as_str().is_some_and(|name| name.contains("rank 0, GPU"));
        let track = &events.iter().find(is_gpu).unwrap()["tid"];
        let calls =
            Vec::from_iter(events.iter().filter(|it| it["tid"] == *track && it["name"] == "all_to_all").cloned());
        let time = |event: &Value, key: &str| event[key].as_f64().unwrap();
        assert!(calls.iter().all(|call| (1e-3..100e6).contains(&time(call, "dur")) && time(call, "ts") < 100e6));
        assert!(calls.windows(2).all(|pair| time(&pair[0], "ts") + time(&pair[0], "dur") <= time(&pair[1], "ts")));
        (calls, events.iter().any(|event| event["name"].as_str().unwrap().starts_with("waits for rank")))
    };
    let (replays, has_waits) = on_device("--ranks 2 -n 3 -G 4", "DEFAULT");
    assert!(replays.len() >= 12 && replays.iter().all(|call| call["args"]["replay"] == true) && has_waits);
    let (copies, has_waits) = on_device("--ranks 2 -n 3 -R 2", "ZERO");
    assert!(copies.len() == 3 && copies.iter().all(|call| call["args"]["algorithm"] == "copy engines") && has_waits);
}

#[test]
fn dispatch_and_combine_go_by_their_own_names() {
    let folder = tempfile::tempdir().unwrap();
    let mut bench = oxccl("bench experts --threads --ranks 2 --experts 4 --top-k 2 --hidden 128 --tokens 3 -n 2");
    bench.env("OXCCL_TRACE", folder.path()).finish().exited(0);
    merge(folder.path(), "").exited(0).printed("dispatch(expert-major, ").printed("combine(expert-major, ");
    let events = events(folder.path());
    assert!(["dispatch", "combine"].iter().all(|name| events.iter().any(|event| event["name"] == *name)));
}

#[test]
fn what_is_no_trace_is_refused_and_nothing_is_lost() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, bench) = (folder.path(), || oxccl("bench send-recv --threads -b 8 -e 8 -n 2"));
    fs::write(folder.join("merged.json"), "precious").unwrap();
    merge(folder, "").exited(1).complained("there is no trace");
    assert_eq!(fs::read(folder.join("merged.json")).unwrap(), b"precious");
    bench().env("OXCCL_TRACE", "/dev/null/traces").finish().exited(0).complained("OXCCL_TRACE: cannot write in");

    bench().env("OXCCL_TRACE", folder).env("OXCCL_TRACE_CALLS", "64").finish().exited(0);
    let is_trace = |path: &std::path::PathBuf| path.extension().unwrap() == "oxtrace";
    let mut bytes = fs::read(folder.read_dir().unwrap().map(|it| it.unwrap().path()).find(is_trace).unwrap()).unwrap();
    fs::write(folder.join("short.oxtrace"), &bytes[..5000]).unwrap();
    bytes[8] = 9;
    fs::write(folder.join("later.oxtrace"), bytes).unwrap();
    let outcome =
        merge(folder, "").exited(1).complained("cut short").complained("has version 9, and this oxccl reads 1");
    outcome.printed("a group of 2 calls");
    assert!(
        events(folder)
            .iter()
            .any(|event| event["args"]["calls"] == json!(["send(2 x f32, to 1)", "recv(2 x f32, from 1)"]))
    );
}

#[test]
fn a_profiler_plugin_and_an_nvtx_tool_hear_of_every_call() {
    let folder = tempfile::tempdir().unwrap();
    let library = shared_library("observers.c", folder.path().join("observers.so"), &[]);
    let bench = |kind: &str, device: &str, plugin: &Path| {
        let mut command = oxccl(&format!("bench {kind} --ranks 2 --threads -b 64 -e 64 -n 2 --batches 1"));
        command.env("OXCCL_DEVICE", device).env("NVTX_INJECTION64_PATH", &library).env("NCCL_PROFILER_PLUGIN", plugin);
        command.finish().exited(0)
    };
    for (kind, device, event, range) in [
        ("all-gather", "cpu", "rank 1 timed AllGather 2 of 8 ncclFloat32 by one-shot", "all_gather(8 x f32)"),
        ("all-gather", "host", "rank 1 timed AllGather 2 of 8 ncclFloat32 by one-shot", "all_gather(8 x f32)"),
        ("send-recv", "host", "rank 0 timed Recv of 16 ncclFloat32 with 1", "a group of 2 calls"),
    ] {
        let outcome = bench(kind, device, &library).complained("init bench: rank 1 of 2 on 1").complained(event);
        assert_eq!(outcome.stderr.matches("finalize with 0 open and 0 untimed").count(), 2, "{}", outcome.stderr);
        outcome.complained(&format!("push {range} on \"bench\""));
    }
    bench("barrier", "cpu", "absent".as_ref()).complained("finds no absent or libnccl-profiler-absent.so");
}
