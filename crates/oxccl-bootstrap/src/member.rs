//! Where a rank runs, and the numbers by which its user knows it.

use serde::{Deserialize, Serialize};

use crate::failure::{Failure, crashed, describe_all, name_ranks};

/// Where a rank runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The host's name.
    pub host: String,
    /// The process id, as the rank itself sees it.
    pub pid: u32,
    /// Random, the same for the threads of one process, and new after a fork. Pids can repeat between containers.
    pub process: u128,
    /// What messages call it.
    pub alias: Alias,
}

/// The numbers by which a user knows a rank, besides the one that it has in its communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    /// Its process's rank under the launcher.
    pub global: Option<u32>,
    /// Its rank in the user's group, where the communicator serves only a part of that.
    pub group: Option<u32>,
}

impl Member {
    /// For `ranks` of these `members`, in ascending order, whose processes have ended.
    pub fn deaths(members: &[Self], ranks: Vec<usize>) -> Failure {
        let who = describe_all(&ranks, |rank| members[rank].describe(rank));
        crashed(ranks, &who)
    }

    /// As "rank 3 (host node7, pid 4112)" or "global rank 3 (group rank 1, host node7, pid 4112)".
    pub fn describe(&self, rank: usize) -> String {
        let Self { host, pid, .. } = self;
        match self.alias.numbers(rank) {
            [global, group] if global == group => format!("rank {group} (host {host}, pid {pid})"),
            [global, group] => format!("global rank {global} (group rank {group}, host {host}, pid {pid})"),
        }
    }
}

impl Alias {
    /// The global rank and the group rank of its communicator's `rank`.
    fn numbers(self, rank: usize) -> [usize; 2] {
        let group = self.group.map_or(rank, |group| group as usize);
        [self.global.map_or(group, |global| global as usize), group]
    }

    /// As "rank 3" or "global rank 3 (group rank 1)".
    pub fn name(self, rank: usize) -> String {
        Self::name_all([(rank, self)])
    }

    /// As "ranks 0-2" or "global ranks 4-6 (group ranks 0-2)".
    pub fn name_all(ranks: impl IntoIterator<Item = (usize, Self)>) -> String {
        let numbers: Vec<_> = ranks.into_iter().map(|(rank, alias)| alias.numbers(rank)).collect();
        let [global, group] = [0, 1].map(|side| name_ranks(&Vec::from_iter(numbers.iter().map(|pair| pair[side]))));
        if global == group { group } else { format!("global {global} (group {group})") }
    }

    pub(crate) fn to_word(self) -> u64 {
        let half = |number: Option<u32>| u64::from(number.map_or(0, |number| number.wrapping_add(1)));
        half(self.global) << 32 | half(self.group)
    }

    pub(crate) fn from_word(word: u64) -> Self {
        Self { global: ((word >> 32) as u32).checked_sub(1), group: (word as u32).checked_sub(1) }
    }
}
