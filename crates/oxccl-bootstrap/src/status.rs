//! A look from outside at the communicators on this host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use oxccl_os::while_trying;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::mm::ProtFlags;
use serde::{Deserialize, Serialize};

pub use crate::control_block::RankState;
use crate::control_block::layout::{self, Layout, MappedLayout, age_of};
use crate::pending::{self, Pending};
use crate::{ControlBlock, Failure, Label, Member, Wait, Waiting};

const MOST_FILE_BYTES: u64 = 1 << 16;

/// A communicator, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommStatus {
    /// Tells it from all others; zero in a set-up that has no control block yet.
    pub instance: u64,
    /// The name that rank 0 gave.
    pub name: String,
    /// The number of ranks on all hosts.
    pub size: usize,
    /// The communicator's first failure.
    pub failure: Option<Failure>,
    /// Every rank on this host, in order. In set-up, those that have not arrived may belong to any host.
    pub ranks: Vec<RankStatus>,
}

/// One rank of a [`CommStatus`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    /// The rank's number in the whole job.
    pub rank: usize,
    /// Where it runs; all empty if the rank is absent and nobody knows.
    pub member: Member,
    /// Tells the thread that has made it from the others of its process.
    pub maker: Option<u64>,
    /// Whether the rank is there.
    pub state: RankState,
    /// Whether a signal or a debugger has stopped its process.
    pub is_stopped: bool,
    /// Whether it enqueues calls on a GPU.
    pub has_gpu: bool,
    /// How many calls it has recorded.
    pub call_count: u64,
    /// How many of those are collectives.
    pub collectives: u64,
    /// Up to 16 of its last calls, oldest first.
    pub last_calls: Vec<(u64, Option<Label>)>,
    /// The last label that it gave, with a number that orders those of its process.
    pub last_label: Option<(u64, Label)>,
    /// What it is waiting in.
    pub waiting: Option<Waiting>,
}

impl CommStatus {
    /// The caller's own, in which no rank is marked as stopped.
    pub fn of(block: &ControlBlock) -> Self {
        read_comm(block.layout(), &[])
    }
}

/// A communicator's control block, mapped for reading.
pub struct LiveComm(MappedLayout);

impl LiveComm {
    /// As in [`CommStatus`].
    pub fn instance(&self) -> u64 {
        self.0.instance()
    }

    /// How many collectives the communicator's `rank` has recorded.
    pub fn collectives(&self, rank: usize) -> u64 {
        self.0.collectives(rank)
    }

    /// How many calls it has recorded, and the last few, oldest first.
    pub fn calls(&self, rank: usize) -> (u64, Vec<u64>) {
        self.0.calls(rank)
    }

    /// What it is waiting in.
    pub fn waiting(&self, rank: usize) -> Option<Waiting> {
        self.0.waiting(rank)
    }
}

/// What some of the calling user's processes have open. Communicators from a version of oxccl with another control
/// block, and processes that may not be inspected, are passed over.
#[derive(Default)]
pub struct Search {
    /// Each with the pids that its stopped holders have in their own namespaces.
    blocks: BTreeMap<u64, (LiveComm, Vec<u32>)>,
    /// Each with whether its holder is stopped.
    pending_files: Vec<(Pending, bool)>,
}

/// The calling user's communicators, as [`Search::comms`] gives them.
pub fn live_comms() -> io::Result<Vec<CommStatus>> {
    Ok(Search::everywhere()?.comms())
}

impl Search {
    /// In all processes.
    pub fn everywhere() -> io::Result<Self> {
        let mut search = Self::default();
        for entry in fs::read_dir("/proc").map_err(while_trying("list /proc"))?.flatten() {
            entry.file_name().to_str().and_then(|name| name.parse().ok()).into_iter().for_each(|pid| search.visit(pid));
        }
        Ok(search)
    }

    /// In the processes of a communicator, in those that they share other communicators with, and so on. The
    /// communicator itself is among the findings even if no process can be inspected, unless it cannot be mapped again.
    pub fn around(block: &ControlBlock) -> Self {
        let (mut search, mut visited) = (Self::default(), BTreeSet::new());
        search.add_block(&block.file(), None);
        loop {
            let blocks = search.blocks.values().map(|(comm, _)| &comm.0);
            let members = blocks.flat_map(|block| (0..block.size()).filter_map(|rank| block.member(rank)));
            let new: Vec<_> = members.map(|member| member.pid).filter(|&pid| visited.insert(pid)).collect();
            if new.is_empty() {
                return search;
            }
            new.into_iter().for_each(|pid| search.visit(pid));
        }
    }

    /// Processes and their descriptors come and go during the search, so an error on one is not an error.
    fn visit(&mut self, pid: u32) {
        let (folder, mut stopped) = (Path::new("/proc").join(pid.to_string()), None);
        for link in fs::read_dir(folder.join("fd")).into_iter().flatten().map_while(Result::ok) {
            let Some((file, is_pending_file)) = open_ours(&link.path()) else { continue };
            let stopped = *stopped.get_or_insert_with(|| own_pid_if_stopped(&folder, pid));
            let mut bytes = Vec::new();
            if !is_pending_file {
                self.add_block(&file, stopped);
            } else if file.take(MOST_FILE_BYTES).read_to_end(&mut bytes).is_ok() {
                self.pending_files.extend(postcard::from_bytes(&bytes).map(|pending| (pending, stopped.is_some())));
            }
        }
    }

    fn add_block(&mut self, file: &impl AsFd, stopped: Option<u32>) {
        if let Ok(block) = MappedLayout::open(file.as_fd(), ProtFlags::READ) {
            self.blocks.entry(block.instance()).or_insert((LiveComm(block), Vec::new())).1.extend(stopped);
        }
    }

    /// Those that have a joined rank or are in set-up, sorted by name and first pid.
    pub fn comms(&self) -> Vec<CommStatus> {
        let is_live = |comm: &CommStatus| comm.ranks.iter().any(|rank| rank.state == RankState::Joined);
        let read = self.blocks.values().map(|(comm, stopped)| read_comm(&comm.0, stopped));
        let keys = BTreeSet::from_iter(self.pending_files.iter().map(|(pending, _)| &pending.key));
        let set_ups = keys.into_iter().map(|key| self.read_set_up(key)).filter(|comm| !comm.ranks.is_empty());
        let mut comms: Vec<_> = read.filter(is_live).chain(set_ups).collect();
        // A rank that is expected has nothing of this communicator's open.
        let stopped = comms.iter().flat_map(|comm| &comm.ranks).filter(|rank| rank.is_stopped);
        let stopped = BTreeSet::from_iter(stopped.map(|rank| rank.member.process));
        let absent = comms.iter_mut().flat_map(|comm| &mut comm.ranks).filter(|rank| rank.state == RankState::Absent);
        absent.for_each(|rank| rank.is_stopped = stopped.contains(&rank.member.process));
        comms.sort_by_cached_key(|comm| (comm.name.clone(), comm.ranks[0].member.pid));
        comms
    }

    /// The control blocks, to look at again and again.
    pub fn into_live(self) -> impl Iterator<Item = LiveComm> {
        self.blocks.into_values().map(|(comm, _)| comm)
    }

    fn read_set_up(&self, key: &str) -> CommStatus {
        let parties = || self.pending_files.iter().filter(|(pending, _)| pending.key == key);
        let here = |rank: &usize| parties().any(|(it, _)| it.waiter.as_ref().is_some_and(|waiter| waiter.0 == *rank));
        let mut ranks = BTreeMap::<_, RankStatus>::new();
        for (rank, member) in parties().flat_map(|(pending, _)| &pending.missing).filter(|(rank, _)| !here(rank)) {
            let known = &mut ranks.entry(*rank).or_insert(absent(*rank)).member;
            if known.process == 0 {
                known.clone_from(member);
            }
        }
        let missing = Vec::from_iter(ranks.values().cloned());
        for (Pending { waiter, label, since, .. }, is_stopped) in parties() {
            if let Some((rank, member)) = waiter.clone() {
                let (state, waiting) = (RankState::Joined, Some(in_set_up(&missing, label.clone(), age_of(*since))));
                ranks.insert(rank, RankStatus { member, state, is_stopped: *is_stopped, waiting, ..absent(rank) });
            }
        }
        let name = parties().map(|(pending, _)| &pending.name).max().cloned().unwrap_or_default();
        let size = parties().map(|(pending, _)| pending.size).max().unwrap_or(0);
        CommStatus { instance: 0, name, size, failure: None, ranks: ranks.into_values().collect() }
    }
}

/// A control block or a pending set-up's file, and whether it is the latter.
fn open_ours(link: &Path) -> Option<(File, bool)> {
    let target = fs::read_link(link).ok()?;
    let name = target.to_str()?.trim_start_matches('/').strip_prefix("memfd:")?.split(' ').next()?;
    let is_pending_file = [layout::FILE_NAME, pending::FILE_NAME].iter().position(|ours| *ours == name)? == 1;
    // The number may have been reused for a pipe or a terminal by now.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = rustix::io::retry_on_intr(|| rustix::fs::open(link, flags, Mode::empty())).ok()?;
    let stat = rustix::fs::fstat(&file).ok()?;
    let ours = FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_uid == rustix::process::geteuid().as_raw();
    ours.then(|| (file.into(), is_pending_file))
}

fn own_pid_if_stopped(folder: &Path, pid: u32) -> Option<u32> {
    let status = fs::read(folder.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::split_whitespace);
    let own = field("NSpid:").and_then(|mut pids| pids.next_back()?.parse().ok());
    matches!(field("State:")?.next()?, "T" | "t").then_some(own.unwrap_or(pid))
}

fn absent(rank: usize) -> RankStatus {
    RankStatus {
        rank,
        member: Member::default(),
        maker: None,
        state: RankState::Absent,
        is_stopped: false,
        has_gpu: false,
        call_count: 0,
        collectives: 0,
        last_calls: Vec::new(),
        last_label: None,
        waiting: None,
    }
}

fn in_set_up(missing: &[RankStatus], label: Option<Label>, age: Duration) -> Waiting {
    let (awaited, aliases) = missing.iter().map(|rank| (rank.rank, rank.member.alias)).unzip();
    let label = label.or(Some(Label { name: "set-up".into(), ..Label::default() }));
    Waiting { wait: Wait { number: 0, call: 0, missing: 0 }, awaited, aliases, age, label }
}

fn read_comm(block: &Layout, stopped: &[u32]) -> CommStatus {
    let read_rank = |rank| {
        let (state, (call_count, last_calls)) = (block.state(rank), block.labelled_calls(rank));
        let member = block.expected_member(rank).unwrap_or_default();
        RankStatus {
            rank: block.world_rank(rank),
            is_stopped: state == RankState::Joined && stopped.contains(&member.pid),
            member,
            maker: (state != RankState::Absent).then(|| block.maker(rank)),
            state,
            has_gpu: block.has_gpu(rank),
            call_count,
            collectives: block.collectives(rank),
            last_calls,
            last_label: block.labels(rank).pop().and_then(|given| Some((given.stamp, given.label?))),
            waiting: block.waiting(rank).filter(|_| state == RankState::Joined),
        }
    };
    let mut ranks: Vec<_> = (0..block.size()).map(read_rank).collect();
    if let Some(age) = block.time_in_set_up() {
        let missing = Vec::from_iter(ranks.iter().filter(|rank| rank.state == RankState::Absent).cloned());
        for rank in ranks.iter_mut().filter(|rank| rank.state == RankState::Joined) {
            rank.waiting = Some(in_set_up(&missing, rank.last_label.clone().map(|(_, label)| label), age));
        }
    }
    CommStatus {
        instance: block.instance(),
        name: block.name(),
        size: block.world_size(),
        failure: block.failure(),
        ranks,
    }
}
