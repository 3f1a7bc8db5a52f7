//! What the control block's memory holds, and the questions that need only a look at it.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use oxccl_os::{READ_WRITE, SharedMemory, create_file};
use rustix::mm::ProtFlags;
use rustix::time::{ClockId, clock_gettime};

use super::cells::{Bytes, FirstWins, Latest, Outbox, Volatile};
use super::robust_mutex::RobustMutex;
use super::{RankState, Wait, Waiting};
use crate::failure::clip;
use crate::{Alias, ControlBlock, Failure, FailureKind, Label, MAX_RANKS, MAX_WORLD, Member};

/// The name by which control blocks are found under /proc.
pub(crate) const FILE_NAME: &str = "oxccl-control-block";
/// The last byte is the version: raise it with any change to this file's structures or their meaning.
pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"oxcclbd\x06");
pub(crate) const RECENT_CALLS: usize = 16;
pub(crate) const OUTBOX_BYTES: usize = 2560;
pub(super) const LABEL_BYTES: usize = 192;
pub(super) const NOTES: usize = 16;
pub(super) const NAME_BYTES: usize = 256;

/// Values of [`RankSlot::presence`], which starts at zero.
pub(super) const JOINED: u32 = 1;
pub(super) const LEFT: u32 = 2;

/// Has its cache lines to itself, the prefetched neighbour included.
#[repr(C, align(128))]
pub(super) struct Alone<T>(pub T);

#[repr(C)]
pub(crate) struct Layout {
    magic: AtomicU64,
    /// Random: tells control blocks apart.
    instance: AtomicU64,
    size: AtomicU64,
    /// As [`monotonic_nanos`].
    created: AtomicU64,
    /// The size of the whole job, and each rank's number in it.
    world_size: AtomicU64,
    world_ranks: [AtomicU32; MAX_RANKS],
    name: Bytes<{ NAME_BYTES / 8 }>,
    pub(super) set_up: AtomicU32,
    /// A futex that changes after everything a sleeping rank may be waiting for.
    pub(super) doorbell: AtomicU32,
    /// Whether a rank has taken it on itself to log the last calls.
    pub(super) has_speaker: AtomicU32,
    pub(super) first_failure: Alone<FirstWins>,
    pub(super) slots: [RankSlot; MAX_RANKS],
}

/// The part that one rank writes.
#[repr(C)]
pub(super) struct RankSlot {
    pub presence: AtomicU32,
    pub mutex: RobustMutex,
    /// Random: names the socket that shows the rank's handle to exist.
    pub token: AtomicU64,
    /// Tells the thread that has made the rank from the others of its process.
    pub maker: AtomicU64,
    pub has_gpu: AtomicU32,
    pub calls: Alone<Calls>,
    /// How many labels it has given, and the last few. Each opens with the count of the calls before it.
    pub labels_given: AtomicU64,
    pub labels: [Volatile<{ LABEL_BYTES / 8 }>; RECENT_CALLS],
    /// What it has renamed the communicator to.
    pub name: Volatile<{ NAME_BYTES / 8 }>,
    /// Number, call, missing ranks, the awaited rank of the whole job plus one, its alias, and the time when it began,
    /// which is zero if there is no wait.
    pub wait: Latest<6>,
    pub member: Bytes<32>,
    pub outbox: Outbox<{ OUTBOX_BYTES / 8 }>,
    pub failure: Bytes<600>,
    /// How many notes it has sent, and the last few by their numbers. Each opens with a word that has its readers.
    pub notes_sent: AtomicU64,
    pub notes: [Volatile<{ 1 + ControlBlock::MAX_NOTE / 8 }>; NOTES],
    /// The child that it has long been trying to join, labelled with the time when it last said so.
    pub intent: Volatile<{ 16 + MAX_WORLD / 64 }>,
}

/// A label as a rank has given it.
pub(crate) struct GivenLabel {
    /// Higher for a later one of the same process.
    pub stamp: u64,
    calls_before: u64,
    pub label: Option<Label>,
}

impl RankSlot {
    pub fn given_label(&self, index: u64) -> Option<GivenLabel> {
        let (stamp, bytes) = self.labels[index as usize % RECENT_CALLS].read()?;
        let (calls_before, label) = bytes.split_first_chunk()?;
        Some(GivenLabel { stamp, calls_before: u64::from_le_bytes(*calls_before), label: Label::unpack(label) })
    }
}

#[repr(C)]
pub(super) struct Calls {
    pub count: AtomicU64,
    /// How many of those were no collectives.
    pub pairwise: AtomicU64,
    pub ring: [AtomicU64; RECENT_CALLS],
}

impl Layout {
    pub fn instance(&self) -> u64 {
        self.instance.load(Relaxed)
    }

    pub fn size(&self) -> usize {
        (self.size.load(Relaxed) as usize).min(MAX_RANKS)
    }

    pub fn world_size(&self) -> usize {
        self.world_size.load(Relaxed) as usize
    }

    #[inline]
    pub fn world_rank(&self, rank: usize) -> usize {
        self.world_ranks[rank].load(Relaxed) as usize
    }

    pub fn name(&self) -> String {
        let renamed = self.slots[..self.size()].iter().find_map(|slot| slot.name.read());
        String::from_utf8_lossy(&renamed.map_or_else(|| self.name.read(), |(_, name)| name)).into_owned()
    }

    /// For how long set-up has been waiting for ranks to arrive, if it still is.
    pub fn time_in_set_up(&self) -> Option<Duration> {
        (self.set_up.load(Acquire) == 0).then(|| age_of(self.created.load(Relaxed)))
    }

    pub fn maker(&self, rank: usize) -> u64 {
        self.slots[rank].maker.load(Relaxed)
    }

    pub fn has_gpu(&self, rank: usize) -> bool {
        self.slots[rank].has_gpu.load(Relaxed) != 0
    }

    pub fn collectives(&self, rank: usize) -> u64 {
        let calls = &self.slots[rank].calls.0;
        calls.count.load(Relaxed).saturating_sub(calls.pairwise.load(Relaxed))
    }

    pub fn failure(&self) -> Option<Failure> {
        let winner = self.first_failure.0.winner()?;
        let stored = self.slots.get(winner).and_then(|slot| postcard::from_bytes(&slot.failure.read()).ok());
        Some(stored.unwrap_or_else(|| {
            Failure::new(FailureKind::System, vec![], "the local communicator's control block was overwritten")
        }))
    }

    pub fn state(&self, rank: usize) -> RankState {
        let slot = &self.slots[rank];
        // In this order, since an exiting process leaves first and dies holding its mutex afterwards.
        let cut = slot.mutex.has_owner_died();
        match slot.presence.load(Acquire) {
            LEFT => RankState::Left,
            JOINED if cut => RankState::Dead,
            JOINED => RankState::Joined,
            _ => RankState::Absent,
        }
    }

    pub fn member(&self, rank: usize) -> Option<Member> {
        self.slots.get(rank).filter(|slot| slot.presence.load(Acquire) != 0).and_then(|_| self.expected_member(rank))
    }

    /// As [`Self::member`], also for a rank that has not arrived but is known.
    pub fn expected_member(&self, rank: usize) -> Option<Member> {
        postcard::from_bytes(&self.slots[rank].member.read()).ok()
    }

    /// The count of calls and the last few, oldest first. A rank that is calling meanwhile may overwrite some.
    pub fn calls(&self, rank: usize) -> (u64, Vec<u64>) {
        let calls = &self.slots[rank].calls.0;
        let count = calls.count.load(Relaxed);
        let recent = count.saturating_sub(RECENT_CALLS as u64)..count;
        (count, recent.map(|number| calls.ring[number as usize % RECENT_CALLS].load(Relaxed)).collect())
    }

    /// The last few, oldest first.
    pub fn labels(&self, rank: usize) -> Vec<GivenLabel> {
        let (slot, given) = (&self.slots[rank], self.slots[rank].labels_given.load(Relaxed));
        (given.saturating_sub(RECENT_CALLS as u64)..given).filter_map(|index| slot.given_label(index)).collect()
    }

    /// As [`Self::calls`], each with its label.
    pub fn labelled_calls(&self, rank: usize) -> (u64, Vec<(u64, Option<Label>)>) {
        let ((count, calls), labels) = (self.calls(rank), self.labels(rank));
        let label = |number| labels.iter().rfind(|given| given.calls_before <= number)?.label.clone();
        (count, (count - calls.len() as u64..).zip(calls).map(|(number, call)| (call, label(number))).collect())
    }

    /// A thread is in its last call, which may be a group. A GPU may be in any, and of equal ones it is not known which.
    pub fn label_of(&self, rank: usize, call: u64) -> Option<Label> {
        let (_, calls) = self.labelled_calls(rank);
        let mut alike = calls.iter().rev().filter(|recent| recent.0 == call).map(|recent| &recent.1);
        if !self.has_gpu(rank) {
            return alike.next().or(calls.last().filter(|_| call != 0).map(|last| &last.1))?.clone();
        }
        alike
            .try_fold(None, |common: Option<Label>, label| {
                let label = label.clone()?;
                match common {
                    Some(common) if common.name != label.name => None,
                    Some(common) if common.site != label.site => Some(Some(Label { site: String::new(), ..label })),
                    _ => Some(Some(label)),
                }
            })?
            .filter(|label| *label != Label::default())
    }

    pub fn waiting(&self, rank: usize) -> Option<Waiting> {
        let [number, call, missing, across, alias, since] = self.slots[rank].wait.read();
        (since != 0).then(|| {
            let across = (across as usize).checked_sub(1).map(|peer| (peer, Alias::from_word(alias)));
            let here = (0..MAX_RANKS).filter(|rank| missing >> rank & 1 == 1);
            let here = here.map(|rank| (self.world_rank(rank), self.member(rank).unwrap_or_default().alias));
            let mut awaited: Vec<_> = here.chain(across).collect();
            awaited.sort_unstable_by_key(|&(rank, _)| rank);
            let ((awaited, aliases), label) = (awaited.into_iter().unzip(), self.label_of(rank, call));
            Waiting { wait: Wait { number, call, missing }, awaited, aliases, age: age_of(since), label }
        })
    }
}

/// A time that all processes on the host share, and that is never zero.
pub(crate) fn monotonic_nanos() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    (now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64).max(1)
}

pub(crate) fn age_of(nanos: u64) -> Duration {
    Duration::from_nanos(monotonic_nanos().saturating_sub(nanos))
}

/// A mapping that is known to be large enough for a [`Layout`].
pub(crate) struct MappedLayout(SharedMemory);

impl MappedLayout {
    /// Makes the file of an empty control block, for the ranks with these numbers in a job of `world_size`.
    pub fn create_file(name: &str, world_ranks: &[usize], world_size: usize) -> io::Result<OwnedFd> {
        let file = create_file(FILE_NAME, size_of::<Layout>())?;
        let layout = Self(SharedMemory::map(file.as_fd(), READ_WRITE)?);
        layout.instance.store(u64::from_le_bytes(crate::secret::random()?), Relaxed);
        layout.size.store(world_ranks.len() as u64, Relaxed);
        layout.created.store(monotonic_nanos(), Relaxed);
        layout.world_size.store(world_size as u64, Relaxed);
        layout.world_ranks.iter().zip(world_ranks).for_each(|(place, &rank)| place.store(rank as u32, Relaxed));
        layout.name.write(clip(name, NAME_BYTES).as_bytes());
        layout.magic.store(MAGIC, Release);
        Ok(file)
    }

    pub fn open(file: BorrowedFd<'_>, access: ProtFlags) -> io::Result<Self> {
        let memory = SharedMemory::map(file, access)?;
        (memory.len() == size_of::<Layout>())
            .then_some(Self(memory))
            .filter(|layout| layout.magic.load(Acquire) == MAGIC)
            .ok_or_else(|| {
                io::Error::new(io::ErrorKind::InvalidData, "the control block is from another version of oxccl")
            })
    }
}

impl Deref for MappedLayout {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned, has this size and lives as long as `self`. Every field is an atomic or
        // in an `UnsafeCell`, and valid for any bits.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
