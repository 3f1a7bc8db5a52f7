//! GDA, against the NIC in `soft_nic`.

use std::ffi::{CStr, c_char};
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;
use oxccl::ErrorKind::{InvalidArgument, Remote, System};
use oxccl::GinType;
use oxccl_core::raw::{self, Call, Collective, DataType};

use super::{Bursts, SHARED_SCENARIOS, with_signal};
use crate::case::Case;
use crate::device_api;
use crate::harness::{Ending, HOST, Job, Target};
use crate::hosts::run_cases;
use crate::rank::{Setup, assert_fails};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("soft_nic/", $name)))),*] };
}
const SOURCES: [(&str, &str); 5] = sources!("nic.h", "fabric.c", "library.c", "memory.c", "requester.c");

/// Where these sources are built. The loader forgets a folder that is not there when a process starts.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(SOURCES);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("soft-nic-{digest:x}"));
    fs::create_dir_all(&folder).unwrap();
    folder
});

static NIC: LazyLock<Library> = LazyLock::new(|| {
    let (lock, library) = (File::create(FOLDER.join("lock")).unwrap(), FOLDER.join("libibverbs.so.1"));
    lock.lock().unwrap();
    if !FOLDER.join("libmlx5.so.1").exists() {
        SOURCES.iter().for_each(|(name, text)| fs::write(FOLDER.join(name), text).unwrap());
        let mut cc = Command::new("cc");
        cc.current_dir(&*FOLDER).args("-std=gnu2x -O1 -shared -fPIC -pthread -Wall -Werror -o".split(' '));
        assert!(cc.arg(&library).args(SOURCES[1..].iter().map(|source| source.0)).status().unwrap().success());
        std::os::unix::fs::symlink(&library, FOLDER.join("libmlx5.so.1")).unwrap();
    }
    // SAFETY: it has no initialisers.
    unsafe { Library::new(library) }.unwrap()
});

pub fn set_fault(fault: &'static CStr) {
    // SAFETY: that is the function's type, and the text lasts.
    unsafe { NIC.get::<unsafe extern "C" fn(*const c_char)>("soft_nic_set_fault").unwrap()(fault.as_ptr()) }
}

pub fn requests() -> u64 {
    // SAFETY: that is the function's type.
    unsafe { NIC.get::<unsafe extern "C" fn() -> u64>("soft_nic_requests").unwrap()() }
}

pub fn jobs() -> Vec<Job> {
    let job =
        |name: &str, target, ranks, scenario| Job::new(&format!("gda::{name}"), target, ranks, scenario).in_processes();
    let warned_once = |ending: &Ending| {
        assert!(ending.statuses.iter().all(|status| status.success()));
        let warning = "GIN uses its proxy, and not GDA: on rank 1: kernels can drive only mlx5 NICs, and not bnxt_re0";
        assert_eq!(ending.output.matches(warning).count(), 1);
    };
    let mut jobs = vec![
        job("gin", HOST, 3, |setup| gin(setup, c"")),
        job("gin", Target::Cuda, 2, |setup| gin(setup, c"")).needing_cuda(),
        job("gin_without_dma_buf", Target::Host { devices: 2, wave: 64 }, 2, |setup| gin(setup, c"without-dma-buf")),
        Job::on_hosts("gda::gin", HOST, &[0, 1, 0], |setup| gin(setup, c"roomy")).with("NCCL_GIN_TYPE", "3"),
        job("a_slow_nic", HOST, 2, |setup| (set_fault(c"slow"), super::all_is_ordered(setup)).1),
        job("a_large_put_goes_in_pieces", HOST, 1, super::a_large_put_goes_in_pieces),
        job("other_kernels_are_refused", HOST, 1, |setup| super::other_kernels_are_refused(setup, "GDA")),
        Job::on_hosts("gda::collectives", HOST, &[0, 1, 0], collectives)
            .with("NCCL_GIN_TYPE", "6")
            .with("NCCL_ALGO", "gin"),
        job("small_pieces_are_stored", HOST, 2, small_pieces_are_stored).with("NCCL_ALGO", "gin"),
        job("counts_wrap", HOST, 1, counts_wrap),
        job("many_queue_pairs", HOST, 3, many_queue_pairs),
        job("a_death_ends_all_waits", HOST, 2, device_api::a_death_ends_all_waits).killing(),
        job("a_halted_nic_is_timed", HOST, 1, |setup| super::a_halted_engine_is_timed(setup, || set_fault(c"mute"))),
        job("a_halted_nic_is_warned_of", HOST, 1, |setup| {
            super::a_halted_engine_is_warned_of(setup, || set_fault(c"mute"));
        })
        .judged_by(super::warned_once_of_the_stall),
        job("a_faulty_nic_is_refused", HOST, 2, a_faulty_nic_is_refused),
        job("errors_have_their_cause", HOST, 2, errors_have_their_cause),
        job("other_nics_use_the_proxy", HOST, 2, other_nics_use_the_proxy).judged_by(warned_once),
    ];
    jobs.extend(SHARED_SCENARIOS.map(|(name, scenario)| job(name, HOST, 2, scenario)));
    jobs.extend(super::choice::jobs());

    let has_header = Path::new("/usr/include/infiniband/mlx5dv.h").exists();
    let others = std::env::var("LD_LIBRARY_PATH").map_or(String::new(), |path| format!(":{path}"));
    let path: &str = format!("{}{others}", FOLDER.display()).leak();
    let finish = |job: Job| {
        let job = if job.name.starts_with("hosts") { job } else { job.with("NCCL_GIN_TYPE", "6") };
        job.with("LD_LIBRARY_PATH", path).after(|| set_fault(c"")).ignored_unless(has_header)
    };
    jobs.into_iter().map(finish).collect()
}

fn gin(setup: &Setup, fault: &'static CStr) {
    set_fault(fault);
    device_api::gin(setup);
    // In each of three rounds, 256 threads send a value and a signal to each rank.
    assert!(requests() > 3 * 256 * 2 * setup.job.ranks as u64);
}

fn collectives(setup: &Setup) {
    crate::gin_collectives::random_calls(setup);
    assert!(requests() > 500);
}

/// Each hop has a signal, and a write only above the threshold. A word and its signal go before the hops.
fn small_pieces_are_stored(setup: &Setup) {
    use Collective::{AllReduce, AllToAll};
    let rank = setup.join();
    for (collective, bytes, expected) in
        [(AllToAll, 1024, 3), (AllToAll, 1025, 4), (AllReduce, 2048, 4), (AllReduce, 4096, 6)]
    {
        let (call, before) = (Call::new(collective, bytes, DataType::U8), requests());
        run_cases(&rank, (0..6).map(|seed| Case { call, data_seed: seed, placement_seed: seed }));
        assert_eq!(requests() - before, 6 * expected, "{call}");
    }
}

fn counts_wrap(setup: &Setup) {
    let mut bursts = Bursts::new(setup.connect(), &with_signal(1, 4096), 16);
    bursts.threads = 1;
    bursts.run(33_000).unwrap();
    assert_eq!(requests(), 2 + 66_000);
}

/// Their addresses take more than one exchange.
fn many_queue_pairs(setup: &Setup) {
    let comm = setup.connect();
    assert_eq!(raw::reach_of(&comm).gin_type(), Some(GinType::Gda));
    Bursts::new(comm, &with_signal(37, 1), 100).run(2).unwrap();
}

fn a_faulty_nic_is_refused(setup: &Setup) {
    let comm = setup.connect();
    for (fault, cause) in [
        (c"unregistering", "on rank 1: as a dma-buf, cannot register GPU memory with the NIC"),
        (c"lossy", "on rank 1: a put from rank 0 left 0x0, and not 0x123456789abcdef"),
        (c"big-endian", "on rank 1: a signal from rank 0 left 0x100000000000000, and not 0x1"),
        (c"cut", "mlx5_soft ended a request with too many retries, so the peer's NIC does not answer (syndrome 0x15"),
    ] {
        set_fault(if setup.rank == 1 { fault } else { c"" });
        assert_fails(comm.device_comm(&with_signal(2, 8)), System, &["GIN's GDA back end does not work", cause]);
    }
    set_fault(c"");
    Bursts::new(comm, &with_signal(2, 8), 100).run(3).unwrap();
}

fn errors_have_their_cause(setup: &Setup) {
    let parent = setup.connect();
    let cases: [(fn(&Bursts), _, _); 3] = [
        (|_| set_fault(c"cut"), Remote, "failed: mlx5_soft ended a request with too many retries"),
        (|it| raw::close_window(&it.rank.comm, it.window).unwrap(), Remote, "a remote access error"),
        (|_| {}, InvalidArgument, "names a window that GDA cannot use: on rank 1: as a dma-buf"),
    ];
    for (number, (spoil, kind, cause)) in cases.into_iter().enumerate() {
        set_fault(c"");
        let mut bursts =
            Bursts::new(parent.split(Some(0), 0, parent.config()).unwrap().unwrap(), &with_signal(1, 8), 100);
        if kind == InvalidArgument {
            set_fault(if setup.rank == 1 { c"unregistering" } else { c"" });
            let window = bursts.rank.register_window(bursts.memory.address(), 300).unwrap();
            bursts.args.window = raw::window_addresses(&bursts.rank.comm, window).unwrap().handle;
        }
        if setup.rank == 1 {
            spoil(&bursts);
        }
        setup.meet(&format!("ready-{number}"));
        // A rank that has given up its window runs no kernel on it.
        if (number, setup.rank) != (1, 1) {
            assert_fails(bursts.run(20), kind, &[cause]);
        }
        setup.meet(&format!("done-{number}"));
    }
}

fn other_nics_use_the_proxy(setup: &Setup) {
    set_fault(if setup.rank == 1 { c"broadcom" } else { c"" });
    Bursts::new(setup.connect(), &with_signal(1, 8), 100).run(3).unwrap();
    assert_eq!(requests(), 0);
}
