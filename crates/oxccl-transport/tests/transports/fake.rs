//! What only the stand-in for libibverbs can show: many devices, GPU memory and faults.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use std::time::Duration;

use oxccl_bootstrap::{JoinOptions, UniqueId, join};
use oxccl_transport::verbs::{Options, QueueOptions, Survey, Verbs};
use oxccl_transport::{Error, Header, Memory, Registration, Share, Span, Transport, place, trial};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::compiled;
use crate::rig::*;

#[allow(dead_code)]
#[path = "../../src/verbs/abi.rs"]
mod abi;

crate::tests! {
    fn();
    the_bindings_match_the_header, a_survey_says_why_a_port_is_unusable, the_gid_is_the_best_or_the_one_asked_for,
    rails_take_ports_in_turn, the_path_has_the_smaller_mtu, gpu_memory_is_reached_by_the_nic_alone,
    a_gpu_that_is_out_of_reach_is_refused, a_dead_path_ends_the_connection_with_its_cause,
    a_put_to_a_region_needs_no_poll_of_its_peer, junk_from_the_peer_stays_inside_the_regions,
    hosts_take_rdma_where_it_works, hosts_stay_on_tcp_where_it_does_not, a_port_is_tried_alone,
    gpu_memory_is_reached_without_a_dma_buf, the_settings_reach_the_queue_pair, a_slow_lookup_is_tried_again,
    a_window_is_written_by_the_nic, rails_that_are_not_joined_carry_all_pairs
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
    Options { library: compiled::verbs(), filter: filter.parse().unwrap(), ..Options::default() }
}

pub fn transport(filter: &str) -> Arc<dyn Transport> {
    Arc::new(Verbs::new(Survey::take(&options(filter)).unwrap().ports, None))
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

fn open_between(filters: [&str; 2], rail: usize, bytes: usize) -> [End; 2] {
    let mut filters = filters.into_iter();
    streams().map(|stream| End::new(transport(filters.next().unwrap()), stream, rail, bytes))
}

fn broken(ends: &mut [End]) -> String {
    let Error::Broken(error) = error_of(ends) else { panic!("the peer has not closed") };
    error.to_string()
}

fn rails_take_ports_in_turn() {
    let filters = ["ib0,roce9", "roce9"];
    assert!(broken(&mut open_between(filters, 2, 1)).contains("InfiniBand and the other on RoCE"));
    Messages::new([1]).carry(|bytes| open_between(filters, 3, bytes));
}

fn the_path_has_the_smaller_mtu() {
    Messages::new([5000]).carry(|bytes| open_between(["roce9", "roce10"], 0, bytes));
}

/// Memory whose file is its dma-buf. The CPU cannot touch it at its address, unless it is to be reached there.
pub struct Gpu {
    pub span: Span,
    pub file: File,
    is_mapped: bool,
}

impl Gpu {
    pub const KEY: u64 = 9;

    pub fn holding(bytes: &[u8], is_mapped: bool) -> Self {
        let file = File::from(rustix::fs::memfd_create("gpu", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(bytes, 0).unwrap();
        let access = if is_mapped { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::empty() };
        // SAFETY: the mapping is new.
        let start = unsafe { mmap(std::ptr::null_mut(), bytes.len(), access, MapFlags::SHARED, &file, 0) };
        Self { span: Span { address: start.unwrap() as usize, bytes: bytes.len() }, file, is_mapped }
    }

    pub fn register(&self, transport: &dyn Transport) -> std::io::Result<Registration> {
        transport.register(Self::KEY, Memory::Gpu(self.span, (!self.is_mapped).then(|| (self.file.as_fd(), 0))))
    }
}

fn gpu_memory_is_reached_by_the_nic_alone() {
    let mut messages = Messages::new([1, 0, 300, 60_000, 5 << 20]);
    let bytes = messages.image.len();
    for (from_gpu, key) in [(false, Gpu::KEY), (true, Gpu::KEY), (true, REGISTERED), (true, WINDOW)] {
        let [source, target] = [&messages.image, &vec![UNTOUCHED; bytes]].map(|bytes| Gpu::holding(bytes, false));
        let mut ends = open_between(["roce9"; 2], 0, bytes);
        let _kept = [source.register(&*ends[0].transport).unwrap(), target.register(&*ends[1].transport).unwrap()];
        let start = if from_gpu { source.span } else { span_of(&mut messages.image) }.address;
        for range in &messages.ranges {
            let source = Span { address: start + range.start, bytes: range.len() };
            ends[0].send(Header::PUT_SIGNAL, place(key, range.start), source);
        }
        deliver(&mut ends);
        if key == Gpu::KEY {
            target.file.read_exact_at(&mut ends[1].regions.data[REGISTERED as usize], 0).unwrap();
        }
        messages.assert_arrived(&ends[1], if key == Gpu::KEY { REGISTERED } else { key });
    }
}

fn a_gpu_that_is_out_of_reach_is_refused() {
    let refusal = Gpu::holding(&[0; 1 << 20], false).register(&*transport("tight0")).err().unwrap().to_string();
    assert!(refusal.starts_with("cannot reach GPU memory from tight0: cannot register GPU memory"), "{refusal}");
    assert!(refusal.contains("load nvidia-peermem"), "{refusal}");
}

fn gpu_memory_is_reached_without_a_dma_buf() {
    let ([source, target], mut found) = ([[7; 9], [0; 9]].map(|bytes| Gpu::holding(&bytes, true)), [0; 9]);
    let mut ends = open_between(["ib0"; 2], 0, 1);
    let _kept = [source.register(&*ends[0].transport).unwrap(), target.register(&*ends[1].transport).unwrap()];
    ends[0].send(Header::PUT_SIGNAL, place(Gpu::KEY, 0), source.span);
    deliver(&mut ends);
    target.file.read_exact_at(&mut found, 0).unwrap();
    assert_eq!(found, [7; 9]);
}

fn with_queues(queues: QueueOptions, filter: &str) -> Arc<dyn Transport> {
    Arc::new(Verbs::new(Survey::take(&Options { queues, ..options(filter) }).unwrap().ports, None))
}

/// The device carries only what has partition 3, timeout 22, 5 retries and strict ordering.
fn the_settings_reach_the_queue_pair() {
    let right = QueueOptions { partition: 3, timeout: 22, retries: 5, is_relaxed: false, ..Default::default() };
    trial::alone(&*with_queues(right, "picky0")).unwrap();
    let QueueOptions { partition, timeout, retries, is_relaxed, .. } = QueueOptions::default();
    for wrong in [
        QueueOptions { partition, ..right },
        QueueOptions { timeout, ..right },
        QueueOptions { retries, ..right },
        QueueOptions { is_relaxed, ..right },
    ] {
        assert!(trial::alone(&*with_queues(wrong, "picky0")).is_err(), "{wrong:?}");
    }
    assert_eq!([1, 3, 128].map(|per_rail| with_queues(QueueOptions { per_rail, ..right }, "ib0").rails()), [4, 12, 64]);
}

fn a_slow_lookup_is_tried_again() {
    trial::alone(&*transport("slow0")).unwrap();
}

fn a_window_is_written_by_the_nic() {
    let (source, mut ends) = (content(0, 1 << 20), open_between(["ib0"; 2], 0, 1 << 20));
    let window = Memory::Host(span_of(&mut ends[1].regions.data[WINDOW as usize]));
    let _kept = ends[1].transport.register_window(WINDOW, window).unwrap();
    ends[1].regions.is_held = true;
    ends[0].put(place(WINDOW, 0), &source);
    deliver(&mut ends);
    assert!(ends[1].regions.data[WINDOW as usize] == source);
}

fn rails_that_are_not_joined_carry_all_pairs() {
    let ranks = ["a", "a", "b", "b"].map(|host| (host, "rail"));
    let with = |are_joined| {
        try_shares(&ranks, &|rank| Share::new(rank, [0, 1, 0, 1].map(|nic| vec![nic]).into(), are_joined).into())
    };
    assert!(with(true)[0].as_ref().is_some_and(|(_, reason)| reason.ends_with("does not answer")));
    assert_eq!(with(false), vec![None; 4]);
}

fn a_dead_path_ends_the_connection_with_its_cause() {
    let mut ends = open_between(["cut0"; 2], 0, 1);
    ends[0].put(place(REGISTERED, 0), &[1]);
    let error = broken(&mut ends);
    assert!(error.starts_with("cannot reach the peer from cut0:1") && error.ends_with("does not answer"), "{error}");
}

fn a_put_to_a_region_needs_no_poll_of_its_peer() {
    let messages = Messages::new([1, 70_000, 0, 3 << 20]);
    let mut ends = open_between(["ib0"; 2], 0, messages.image.len());
    ends[0].put(place(REGISTERED, 0), &[UNTOUCHED]);
    deliver(&mut ends);
    messages.put(&mut ends[0], REGISTERED);
    run(&mut ends[..1], |ends| ends[0].sent == 5).unwrap();
    assert_eq!(ends[1].signal(), 5);
    messages.assert_arrived(&ends[1], REGISTERED);
}

/// The device flips bits in what it writes and in immediate data, with the traffic class as its seed.
fn junk_from_the_peer_stays_inside_the_regions() {
    let (mut errors, mut refusals) = (std::collections::BTreeSet::new(), 0);
    let messages = Messages::new([70_000, 10, 300_000, 0, 20_000, 9000].repeat(2));
    for traffic_class in 0..100 {
        let queues = QueueOptions { traffic_class, ..Default::default() };
        let mut ends = open(&|| with_queues(queues, "noisy0"), messages.image.len());
        messages.put(&mut ends[0], WINDOW);
        // Junk may also leave both ends waiting.
        match run_for(&mut ends, Duration::from_millis(10), |ends| ends[1].signal() == 12) {
            Err(Error::Broken(error)) => _ = errors.insert(error.to_string()),
            Err(Error::Refused(_)) => refusals += 1,
            _ => {}
        }
    }
    assert!(
        refusals > 0 && errors.iter().filter(|error| error.starts_with("the peer sent")).count() >= 2,
        "{errors:?}"
    );
}

/// What each rank finds, given its host and ports. Whatever that is, the job must not have failed.
fn try_hosts(ranks: &[(&str, &str)]) -> Vec<Option<(usize, String)>> {
    try_shares(ranks, &|_| None)
}

fn try_shares(ranks: &[(&str, &str)], share: &(dyn Fn(usize) -> Option<Share> + Sync)) -> Vec<Option<(usize, String)>> {
    let id = UniqueId::generate().unwrap().served_here(Some("=lo")).unwrap();
    let rank = |rank: usize| {
        let (host, ports) = (ranks[rank].0, Survey::take(&options(ranks[rank].1)).unwrap().ports);
        let share = share(rank).unwrap_or(Share::whole(ports.len()));
        let transport = Arc::new(Verbs::new(ports, None).with_share(share));
        let options = JoinOptions { host_id: Some(host.into()), interfaces: Some("=lo".into()), ..Default::default() };
        let (_local, Some(plane)) = join(&id, rank, ranks.len(), options).unwrap() else { panic!("there is one host") };
        let outcome =
            trial::in_host_memory(&*transport, 0, |subject| trial::between_hosts(&plane, &*transport, subject));
        plane.barrier("go on").and(outcome.unwrap()).unwrap()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks.len()).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn hosts_take_rdma_where_it_works() {
    let ranks = [("a", "roce"), ("b", "roce9"), ("a", "paging0"), ("c", "roce10"), ("b", "tight0")];
    assert_eq!(try_hosts(&ranks), vec![None; 5]);
}

fn hosts_stay_on_tcp_where_it_does_not() {
    for (ranks, cause) in [
        (&[("a", "roce9"), ("b", "roce9"), ("c", "cut0")][..], "cannot reach the peer from"),
        (&[("a", "roce9,cut0"), ("b", "roce9")], "cannot reach the peer from"),
        // Counterparts reach each other, and no others do.
        (&[("a", "ib0"), ("a", "roce9"), ("b", "ib0"), ("b", "roce9")], "one end is on InfiniBand"),
    ] {
        let outcomes = try_hosts(ranks);
        assert!(outcomes[0].as_ref().is_some_and(|(_, reason)| reason.contains(cause)), "{outcomes:?}");
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    }
}

fn a_port_is_tried_alone() {
    trial::alone(&*transport("roce,ib")).unwrap();
    assert!(trial::alone(&*transport("ib0,cut0")).unwrap_err().to_string().contains("from cut0"));
}
