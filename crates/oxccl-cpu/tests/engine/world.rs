//! A domain of engines in one process, with a window for each rank and a monitor that tests control.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxccl_cpu::{Batch, Buffer, Collective, Engine, Monitor, Transfer, run_batches};
use oxccl_plan::{Fault, Fingerprint, RankSet};
use rustix::{fs, mm};

pub const WINDOW_SLOT: usize = 4095;

/// Bytes that no call may touch lie on both sides of every buffer.
const GUARD: [u8; 64] = [0xA5; 64];

/// A test that waits this long has hung; failing the world makes it end.
const PATIENCE: Duration = Duration::from_secs(100);

struct Mapping {
    base: *mut u8,
    bytes: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: sharing it only shares its address.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn file(bytes: usize) -> OwnedFd {
        let file = fs::memfd_create("oxccl-test", fs::MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&file, bytes as u64).unwrap();
        file
    }

    fn new(file: &OwnedFd, bytes: usize) -> Self {
        let access = mm::ProtFlags::READ | mm::ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), bytes, access, mm::MapFlags::SHARED, file, 0) };
        Self { base: base.unwrap().cast(), bytes }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and its rank has finished.
        unsafe { mm::munmap(self.base.cast(), self.bytes) }.unwrap();
    }
}

/// One monitor for all ranks.
pub struct Health {
    pub failed: AtomicBool,
    pub left: AtomicU64,
    /// Each announced wait, and `None` for each resumption.
    pub waits: Mutex<Vec<Option<(u64, Fingerprint, RankSet)>>>,
    born: Instant,
}

impl Health {
    /// Returns once some rank has gone to sleep.
    pub fn await_sleeper(&self) {
        self.await_wait(|_| true);
    }

    /// Returns once some rank has gone to sleep for want of `rank` alone.
    pub fn await_wait_for(&self, rank: usize) {
        self.await_wait(|missing| missing == RankSet::only(rank));
    }

    fn await_wait(&self, is_wanted: impl Fn(RankSet) -> bool) {
        while !self.waits.lock().unwrap().iter().flatten().any(|&(_, _, missing)| is_wanted(missing)) {
            assert!(self.born.elapsed() < PATIENCE, "no rank announced a wait");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Monitor for Health {
    fn has_failed(&self) -> bool {
        self.failed.load(SeqCst) || self.born.elapsed() > PATIENCE
    }

    fn has_left(&self, rank: usize) -> bool {
        RankSet(self.left.load(SeqCst).into()).contains(rank)
    }

    fn waiting(&self, number: u64, call: Fingerprint, missing: RankSet) {
        self.waits.lock().unwrap().push(Some((number, call, missing)));
    }

    fn resumed(&self) {
        self.waits.lock().unwrap().push(None);
    }
}

/// Guarded bytes in a rank's window.
#[derive(Clone, Copy)]
pub struct Region {
    address: *mut u8,
    offset: usize,
    bytes: usize,
}

impl Region {
    pub fn plain(&self) -> Buffer {
        self.buffer(0, false)
    }

    pub fn in_window(&self) -> Buffer {
        self.buffer(0, true)
    }

    pub fn buffer(&self, start: usize, in_window: bool) -> Buffer {
        let window = in_window.then_some((WINDOW_SLOT, self.offset + start));
        Buffer { address: self.address.wrapping_add(start), window }
    }

    pub fn write(&self, start: usize, content: &[u8]) {
        assert!(start + content.len() <= self.bytes);
        // SAFETY: the bytes are inside the region, and no call is using it.
        unsafe { self.address.add(start).copy_from(content.as_ptr(), content.len()) };
    }

    /// The content, after a look at the guards.
    #[track_caller]
    pub fn read(&self) -> &[u8] {
        // SAFETY: the region and its guards are mapped while the world lives, and no call is using them.
        let all = unsafe { std::slice::from_raw_parts(self.address.sub(GUARD.len()), self.bytes + 2 * GUARD.len()) };
        assert!(all.starts_with(&GUARD) && all.ends_with(&GUARD), "a call wrote outside its buffer");
        &all[GUARD.len()..][..self.bytes]
    }
}

pub struct Rank {
    pub index: usize,
    pub engine: Engine,
    pub health: Arc<Health>,
    windows: Arc<Mapping>,
    window_bytes: usize,
    used: usize,
    _shared: Mapping,
}

impl Rank {
    /// Zeroed bytes that start `misalignment` past a line.
    pub fn allocate(&mut self, bytes: usize, misalignment: usize) -> Region {
        let offset = self.used.next_multiple_of(64) + GUARD.len() + misalignment;
        self.used = offset + bytes + GUARD.len();
        assert!(self.used <= self.window_bytes, "the test's window is full");
        let address = self.windows.base.wrapping_add(self.index * self.window_bytes + offset);
        for guard in [address.wrapping_sub(GUARD.len()), address.wrapping_add(bytes)] {
            // SAFETY: these bytes of the rank's window were unused.
            unsafe { guard.copy_from(GUARD.as_ptr(), GUARD.len()) };
        }
        Region { address, offset, bytes }
    }

    pub fn holding(&mut self, content: &[u8]) -> Region {
        let region = self.allocate(content.len(), 0);
        region.write(0, content);
        region
    }

    pub fn run(&mut self, work: &Collective) -> Result<(), Fault> {
        // SAFETY: tests make their buffers from regions that are large enough.
        unsafe { self.engine.run(work, || ()) }
    }

    pub fn run_batch(&mut self, collectives: &[Collective], transfers: &[Transfer]) -> Result<(), Fault> {
        run_together([(self, collectives, transfers)], |_, _| {}).remove(0)
    }

    pub fn leave(&self) {
        self.health.left.fetch_or(1 << self.index, SeqCst);
    }
}

/// Drives several ranks from this thread.
pub fn run_together<'a>(
    work: impl IntoIterator<Item = (&'a mut Rank, &'a [Collective], &'a [Transfer])>,
    mut on_fault: impl FnMut(usize, &Fault),
) -> Vec<Result<(), Fault>> {
    let batch = |(rank, collectives, transfers): (&'a mut Rank, _, _)| Batch {
        engine: &mut rank.engine,
        work: oxccl_cpu::Work { collectives, transfers, ..Default::default() },
        port: None,
        outcome: Ok(()),
    };
    let mut batches: Vec<_> = work.into_iter().map(batch).collect();
    // SAFETY: tests make their buffers from regions that are large enough.
    unsafe { run_batches(&mut batches, &mut on_fault) };
    batches.into_iter().map(|batch| batch.outcome).collect()
}

/// The ranks of a new domain, each with its own mapping of the shared memory.
pub fn world(ranks: usize) -> Vec<Rank> {
    world_with_windows_of(128 << 20, ranks)
}

pub fn world_with_windows_of(window_bytes: usize, ranks: usize) -> Vec<Rank> {
    let health =
        Arc::new(Health { failed: false.into(), left: 0.into(), waits: Mutex::default(), born: Instant::now() });
    let windows = Arc::new(Mapping::new(&Mapping::file(ranks * window_bytes), ranks * window_bytes));
    let shared_bytes = Engine::shared_bytes(ranks, false).max(1);
    let file = Mapping::file(shared_bytes);
    let rank = |index| {
        let shared = Mapping::new(&file, shared_bytes);
        // SAFETY: the file is fresh, and the rank keeps the mapping for as long as the engine.
        let mut engine = unsafe { Engine::new(shared.base, [index, ranks], None, ranks > 2, health.clone()) };
        engine.add_window(WINDOW_SLOT, (0..ranks).map(|rank| windows.base.wrapping_add(rank * window_bytes)).collect());
        Rank { index, engine, health: health.clone(), windows: windows.clone(), window_bytes, used: 0, _shared: shared }
    };
    (0..ranks).map(rank).collect()
}

/// Runs `body` on a thread for each rank. A panic fails the world, so that the other ranks stop too.
pub fn on_threads(ranks: &mut [Rank], body: impl Fn(&mut Rank) + Sync) {
    std::thread::scope(|scope| {
        for rank in ranks {
            scope.spawn(|| {
                if let Err(panic) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(rank))) {
                    rank.health.failed.store(true, SeqCst);
                    std::panic::resume_unwind(panic);
                }
            });
        }
    });
}
