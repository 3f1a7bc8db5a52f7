//! What only the stand-in for libibverbs can show: many devices, GPU memory and faults.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use oxccl_bootstrap::wire::verbs::{Options, Survey, Verbs};
use oxccl_bootstrap::wire::{Lasting, Span, Transport, WireError};
use oxccl_bootstrap::{JoinOptions, UniqueId, join};
use rustix::event::Timespec;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::conformance::oddly_cut;
use crate::rig::*;

#[allow(dead_code)]
#[path = "../../src/wire/verbs/abi.rs"]
mod abi;

crate::tests! {
    fn();
    the_bindings_match_the_header, a_survey_says_why_a_port_is_unusable, the_gid_is_the_best_or_the_one_asked_for,
    rails_take_ports_in_turn, the_path_has_the_smaller_mtu, gpu_memory_is_flushed_before_it_counts,
    a_gpu_that_is_out_of_reach_is_refused, a_dead_path_ends_the_wire_with_its_cause,
    a_farewell_stands_in_for_lost_acknowledgements, junk_from_the_peer_stays_inside_what_was_expected,
    hosts_take_rdma_where_it_works, hosts_stay_on_tcp_where_it_does_not, a_port_is_tried_alone
}

/// Whether the C compiler accepts `source` after `verbs.h`.
fn compiles(source: &str, errors: Stdio) -> bool {
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-xc", "-include", "infiniband/verbs.h", "-"]).stdin(Stdio::piped()).stderr(errors);
    cc.spawn().is_ok_and(|mut cc| {
        let _ = cc.stdin.take().unwrap().write_all(source.as_bytes());
        cc.wait().unwrap().success()
    })
}

pub fn can_be_built() -> bool {
    compiles("enum ibv_fork_status status;", Stdio::null())
}

fn options(filter: &str) -> Options {
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let built = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/wires/fake_verbs.c");
        let flags = ["-std=gnu2x", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror", source, "-o"];
        assert!(Command::new("cc").args(flags).arg(&built).status().unwrap().success());
        let library = built.with_file_name("fake_verbs.so");
        built.persist(&library).unwrap();
        library
    });
    Options { library: LIBRARY.clone(), filter: filter.parse().unwrap(), ..Options::default() }
}

pub fn transport(filter: &str) -> Verbs {
    Verbs::new(Survey::take(&options(filter)).unwrap().ports, None)
}

fn survey(options: &Options) -> (Vec<String>, Vec<String>) {
    let Survey { ports, unusable } = Survey::take(options).unwrap();
    (ports.iter().map(ToString::to_string).collect(), unusable)
}

fn the_bindings_match_the_header() {
    let facts = abi::FACTS();
    assert!(facts.len() > 150);
    let assertions = facts.iter().map(|(text, value)| format!("_Static_assert({text} == {value}, \"{text}\");\n"));
    assert!(compiles(&assertions.collect::<String>(), Stdio::inherit()));
}

fn a_survey_says_why_a_port_is_unusable() {
    let (ports, unusable) = survey(&options("roce,i"));
    let roce = |name, mtu| format!("{name}:1 (RoCE v2, GID 9 192.0.2.1, 200 Gb/s, MTU {mtu})");
    assert_eq!(
        ports,
        ["ib0:1 (InfiniBand, LID 7, 200 Gb/s, MTU 4096)".into(), roce("roce9", 4096), roce("roce10", 1024)]
    );
    assert_eq!(unusable, ["roce9:2: the port is not active", "iwarp0: it is neither InfiniBand nor RoCE"]);
    let missing = Survey::take(&Options { library: "libnothing.so".into(), ..Options::default() }).err().unwrap();
    assert!(missing.to_string().contains("rdma-core 35 or later is needed: libnothing.so"), "{missing}");
}

fn the_gid_is_the_best_or_the_one_asked_for() {
    let with = |index| survey(&Options { gid_index: Some(index), ..options("=roce10,ib0") });
    assert_eq!(with(4).0[1], "roce10:1 (RoCE v1, GID 4 2001:db8::1, 200 Gb/s, MTU 1024)");
    let (ports, unusable) = with(6);
    assert!(ports.len() == 1 && ports[0].starts_with("ib0"), "InfiniBand has no use for the index");
    assert_eq!(unusable, ["roce10:1: it has no GID at NCCL_IB_GID_INDEX=6"]);
}

fn rails_take_ports_in_turn() {
    let (both, roce) = (transport("ib0,roce9"), transport("roce9"));
    let on_rail = |rail| try_open([&both, &roce], streams(), rail);
    assert!(on_rail(2).err().unwrap().to_string().contains("InfiniBand and the other on RoCE"));
    carry(on_rail(3).unwrap(), &mut Message::whole([1]));
}

fn the_path_has_the_smaller_mtu() {
    carry(try_open([&transport("roce9"), &transport("roce10")], streams(), 0).unwrap(), &mut Message::whole([5000]));
}

/// Memory that the CPU cannot touch at its address, and whose file is its dma-buf.
struct Gpu {
    span: Span,
    file: File,
}

impl Gpu {
    fn holding(bytes: &[u8]) -> Self {
        let file = File::from(rustix::fs::memfd_create("gpu", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(bytes, 0).unwrap();
        // SAFETY: the mapping is new.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), bytes.len(), ProtFlags::empty(), MapFlags::PRIVATE) };
        Self { span: Span { address: start.unwrap() as usize, bytes: bytes.len() }, file }
    }

    fn adopt(&self, transport: &Verbs) -> std::io::Result<Box<dyn Send + Sync>> {
        transport.adopt(Lasting::Gpu(self.span, self.file.as_fd()))
    }
}

fn gpu_memory_is_flushed_before_it_counts() {
    let transport = transport("roce9");
    for (from_gpu, to_gpu) in [(false, true), (true, false), (true, true)] {
        let mut wires = open(&transport);
        for (count, mut message) in (1..).zip(oddly_cut().into_iter().chain(Message::whole([1, 0, 5 << 20]))) {
            let [source, target] = [&mut message.source, &mut message.target].map(|end| Gpu::holding(end.memory()));
            let _kept = [source.adopt(&transport).unwrap(), target.adopt(&transport).unwrap()];
            let place = |end: &mut Scattered, gpu: &Gpu, is_on_gpu| {
                let start = if is_on_gpu { gpu.span } else { span_of(end.memory()) };
                end.spans_at(start.address)
            };
            // SAFETY: both ends stay until the message is complete.
            unsafe {
                wires[0].put(TAG, &place(&mut message.source, &source, from_gpu));
                wires[1].expect(TAG, &place(&mut message.target, &target, to_gpu));
            }
            deliver(&mut wires, count);
            if to_gpu {
                target.file.read_exact_at(message.target.memory(), 0).unwrap();
            }
            assert!(message.has_arrived(), "message {count}, from GPU {from_gpu}, to GPU {to_gpu}");
        }
    }
}

fn a_gpu_that_is_out_of_reach_is_refused() {
    let refusal = |transport| Gpu::holding(&[0]).adopt(&transport).err().unwrap().to_string();
    assert!(
        refusal(transport("tight0")).starts_with("cannot reach GPU memory from tight0: cannot register GPU memory")
    );
    assert!(refusal(transport("cut0")).starts_with("cannot reach GPU memory from cut0: an RDMA request ended"));
    assert_eq!(refusal(Verbs::new(Survey::take(&options("ib0")).unwrap().ports, Some("far".into()))), "far");
}

fn a_dead_path_ends_the_wire_with_its_cause() {
    let message = Message::new(0, &[1], &[1]);
    let mut wires = open(&transport("cut0"));
    message.put(&mut wires[0]);
    let WireError::Broken(error) = error_of(&mut wires) else { panic!("the peer has not closed") };
    let error = error.to_string();
    assert!(error.starts_with("cannot reach the peer from cut0:1") && error.ends_with("does not answer"), "{error}");
}

fn a_farewell_stands_in_for_lost_acknowledgements() {
    let mut messages = Message::whole([1, 2]);
    let mut wires = open(&transport("mute0"));
    messages.iter().for_each(|message| message.put(&mut wires[0]));
    messages[0].expect(&mut wires[1]);
    run(&mut wires, |signals| signals[1].received == 1).unwrap();
    let [near, far] = wires;
    drop(far);
    let mut near = [near];
    run(&mut near, |signals| signals[0].sent == 1).unwrap();
    assert!(matches!(error_of(&mut near), WireError::Closed));
}

/// The device flips bits in records, grants and notices, with the traffic class as its seed.
fn junk_from_the_peer_stays_inside_what_was_expected() {
    let mut errors = std::collections::BTreeSet::new();
    for traffic_class in 0..100 {
        let transport = Verbs::new(Survey::take(&Options { traffic_class, ..options("noisy0") }).unwrap().ports, None);
        let mut messages = Message::whole([70_000, 10, 300_000, 0, 20_000, 9000].repeat(2));
        let mut wires = open(&transport);
        let [near, far] = &mut wires;
        queue(&mut messages, near, far);
        // Junk may also leave both ends waiting.
        match run_for(&mut wires, Timespec { tv_sec: 0, tv_nsec: 10_000_000 }, |signals| signals[1].received == 12) {
            Err(WireError::Broken(error)) => errors.insert(error.to_string()),
            _ => false,
        };
        drop(wires);
        assert!(messages.iter().all(|message| message.target.has_its_gaps()), "seed {traffic_class}");
    }
    assert!(errors.iter().filter(|error| error.starts_with("the peer sent")).count() >= 2, "{errors:?}");
}

/// What each rank finds, given its host and ports. The first and last ranks then send a message, which must arrive.
fn trial(ranks: &[(&str, &str)]) -> Vec<Result<(), String>> {
    let id = UniqueId::generate().unwrap().served_here(Some("=lo")).unwrap();
    let rank = |rank: usize| {
        let (host, filter) = ranks[rank];
        let options = JoinOptions { host_id: Some(host.into()), interfaces: Some("=lo".into()), ..Default::default() };
        let (team, control_plane) = join(&id, rank, ranks.len(), options).unwrap();
        (
            control_plane.as_ref().unwrap().adopt_rdma(&Arc::new(transport(filter))).unwrap(),
            control_plane.unwrap(),
            team,
        )
    };
    let joined: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks.len()).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let wire = |own: usize, peer| {
        let attempts = std::iter::repeat_with(|| std::thread::sleep(std::time::Duration::from_millis(1)));
        attempts.take(60_000).find_map(|()| joined[own].1.wire(peer, 0, 0)).unwrap()
    };
    carry([wire(0, ranks.len() - 1), wire(ranks.len() - 1, 0)], &mut Message::whole([100_000]));
    joined.into_iter().map(|(outcome, ..)| outcome).collect()
}

fn hosts_take_rdma_where_it_works() {
    let ranks = [("a", "roce"), ("b", "roce9"), ("a", "paging0"), ("c", "roce10"), ("b", "tight0")];
    assert_eq!(trial(&ranks), vec![Ok(()); 5]);
}

fn hosts_stay_on_tcp_where_it_does_not() {
    for (ranks, cause) in [
        (&[("a", "roce9"), ("b", "roce9"), ("c", "cut0")][..], "cannot reach the peer from"),
        (&[("a", "roce9,cut0"), ("b", "roce9")], "cannot reach the peer from"),
        // Counterparts reach each other, and no others do.
        (&[("a", "ib0"), ("a", "roce9"), ("b", "ib0"), ("b", "roce9")], "one end is on InfiniBand"),
    ] {
        let outcomes = trial(ranks);
        assert!(outcomes[0].as_ref().is_err_and(|reason| reason.contains(cause)), "{outcomes:?}");
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    }
}

fn a_port_is_tried_alone() {
    transport("roce,ib").try_alone().unwrap();
    assert!(transport("ib0,cut0").try_alone().unwrap_err().to_string().contains("from cut0"));
}
