//! A look from outside at the teams on this host.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;
use std::{fs, io};

use oxccl_os::while_trying;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::mm::ProtFlags;
use serde::{Deserialize, Serialize};

pub use crate::control_block::RankState;
use crate::control_block::layout::{FILE_NAME, Layout, MappedLayout};
use crate::{Failure, Waiting};

/// A team, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TeamStatus {
    /// The name that rank 0 gave.
    pub name: String,
    /// The number of ranks on all hosts.
    pub size: usize,
    /// The team's first failure.
    pub failure: Option<Failure>,
    /// Every rank on this host, in order.
    pub ranks: Vec<RankStatus>,
}

/// One rank of a [`TeamStatus`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    /// The rank's number in the whole job.
    pub rank: usize,
    /// The host's name; empty if the rank is absent.
    pub host: String,
    /// The process id; 0 if the rank is absent.
    pub pid: u32,
    /// Whether the rank is there.
    pub state: RankState,
    /// How many calls it has recorded.
    pub call_count: u64,
    /// Up to 16 of its last calls, oldest first.
    pub last_calls: Vec<u64>,
    /// What it is waiting in.
    pub waiting: Option<Waiting>,
}

/// The calling user's teams that have a joined rank, sorted by name and first pid. Teams from a version of oxccl with
/// another control block, and processes that may not be inspected, are passed over.
pub fn live_teams() -> io::Result<Vec<TeamStatus>> {
    let processes = fs::read_dir("/proc").map_err(while_trying("list /proc"))?.flatten();
    let processes =
        processes.filter(|entry| entry.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok()));
    // Processes and their descriptors come and go during the search, so an error on one is not an error.
    let descriptors = processes.filter_map(|process| fs::read_dir(process.path().join("fd")).ok());
    let mut teams = BTreeMap::new();
    for block in
        descriptors.flat_map(|entries| entries.map_while(Result::ok)).filter_map(|fd| open_control_block(&fd.path()))
    {
        teams.entry(block.instance()).or_insert_with(|| read_team(&block));
    }
    let is_live = |team: &TeamStatus| team.ranks.iter().any(|rank| rank.state == RankState::Joined);
    let mut teams: Vec<_> = teams.into_values().filter(is_live).collect();
    teams.sort_by_cached_key(|team| (team.name.clone(), team.ranks[0].pid));
    Ok(teams)
}

fn open_control_block(link: &Path) -> Option<MappedLayout> {
    let target = fs::read_link(link).ok()?;
    target.to_str()?.trim_start_matches('/').strip_prefix("memfd:")?.strip_prefix(FILE_NAME)?;
    // The number may have been reused for a pipe or a terminal by now.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = rustix::io::retry_on_intr(|| rustix::fs::open(link, flags, Mode::empty())).ok()?;
    let stat = rustix::fs::fstat(&file).ok()?;
    let ours = FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_uid == rustix::process::geteuid().as_raw();
    ours.then(|| MappedLayout::open(file.as_fd(), ProtFlags::READ).ok())?
}

fn read_team(block: &Layout) -> TeamStatus {
    let read_rank = |rank| {
        let state = block.state(rank);
        let (host, pid) = block.member(rank).map(|member| (member.host, member.pid)).unwrap_or_default();
        let (call_count, last_calls) = block.calls(rank);
        RankStatus {
            rank: block.world_rank(rank),
            host,
            pid,
            state,
            call_count,
            last_calls,
            waiting: block.waiting(rank),
        }
    };
    let ranks = (0..block.size()).map(read_rank).collect();
    TeamStatus { name: block.name(), size: block.world_size(), failure: block.failure(), ranks }
}
