//! Puts faults and long waits into words.

use std::collections::{BTreeMap, BTreeSet};

use oxccl_bootstrap::{ControlBlock, Failure, FailureKind, Member, Wait, Waiting, name_ranks};
use oxccl_plan::{Call, Collective, Fault, Fingerprint, RankSet};

/// The most ranks that get a line each in a message.
const MAX_LINES: usize = 16;

/// Who is who in one communicator. Ranks have their numbers in the whole job, except in a [`Fault`] or a [`RankSet`],
/// which come from the engines of one host.
pub struct RankTable {
    pub name: String,
    pub rank: usize,
    pub members: Vec<Member>,
    /// The ranks on this host, in the order of its team.
    pub local: Vec<usize>,
}

impl RankTable {
    /// The failure that a fault amounts to, unless its cause lies elsewhere.
    pub fn fault(&self, fault: &Fault) -> Option<Failure> {
        Some(match *fault {
            Fault::Aborted => return None,
            Fault::Mismatch { number, ref calls } => self.mismatch(number, &self.local_calls(calls)),
            Fault::TransferMismatch { number, sender, sent, expected } => {
                self.transfer_mismatch(number, self.local[sender], sent, self.in_job(expected))
            }
            Fault::RemoteTransferMismatch { number, sender, sent, expected } => {
                self.transfer_mismatch(number, sender, sent, expected)
            }
            Fault::RemotePeerLeft { peer, call } => self.departure(peer, call),
            Fault::PeerLeft { peer, call } => self.departure(self.local[peer], self.in_job(call)),
        })
    }

    /// A call of this host's engines, with its peer numbered as in the whole job.
    pub fn in_job(&self, call: Fingerprint) -> Fingerprint {
        let transfer = call
            .call()
            .filter(|call| matches!(call.collective, Collective::Send | Collective::Recv | Collective::WaitSignal));
        transfer.and_then(|call| Some(Call { root: *self.local.get(call.root)?, ..call }.fingerprint())).unwrap_or(call)
    }

    pub fn local_calls(&self, calls: &[Option<Fingerprint>]) -> BTreeMap<usize, Fingerprint> {
        self.local.iter().zip(calls).filter_map(|(&rank, &call)| Some((rank, call?))).collect()
    }

    /// Blames the ranks that differ from the most, with a line for each distinct call.
    pub fn mismatch(&self, number: u64, calls: &BTreeMap<usize, Fingerprint>) -> Failure {
        let mut by_call: BTreeMap<Fingerprint, Vec<usize>> = BTreeMap::new();
        calls.iter().for_each(|(&rank, &call)| by_call.entry(call).or_default().push(rank));
        let mut sides: Vec<_> = by_call.into_iter().map(|(call, ranks)| (ranks, call)).collect();
        sides.sort_by_key(|(ranks, _)| (usize::MAX - ranks.len(), ranks[0]));
        let mut odd: Vec<_> = sides.iter().skip(1).flat_map(|(ranks, _)| ranks).copied().collect();
        odd.sort_unstable();
        let mut message =
            format!("call {number} on communicator {:?} differs between ranks:{}", self.name, self.table(&sides));
        if BTreeSet::from_iter(sides.iter().map(|(_, call)| call.group_size().is_some())).len() > 1 {
            message += "\na group counts as single calls on a rank where one of them writes what another uses";
        }
        Failure::new(FailureKind::InvalidUsage, odd, message)
    }

    fn transfer_mismatch(&self, number: u64, sender: usize, sent: Fingerprint, expected: Fingerprint) -> Failure {
        let sent = sent.call().map_or(sent, |send| Call { root: self.rank, ..send }.fingerprint());
        let table = self.table(&[(vec![sender], sent), (vec![self.rank], expected)]);
        let pair = format!("message {number} from rank {sender} to rank {}", self.rank);
        let [sent, expected] = [sent, expected].map(|side| side.call().map(|call| call.segment_bytes()));
        let what = if sent == expected { "type" } else { "size" };
        let message = format!("{pair} on communicator {:?} differs in {what} between the two:{table}", self.name);
        Failure::new(FailureKind::InvalidUsage, vec![sender.min(self.rank), sender.max(self.rank)], message)
    }

    pub fn departure(&self, peer: usize, call: Fingerprint) -> Failure {
        let (who, name, rank) = (self.describe(peer), &self.name, self.rank);
        let message = format!("{who} has left communicator {name:?}, but rank {rank} needs it for {call}");
        Failure::new(FailureKind::Remote, vec![peer], message)
    }

    /// What this rank tells the others when it aborts in the middle of a call.
    pub fn abortion(&self) -> Failure {
        let message = format!("{} aborted communicator {:?} during a call", self.describe(self.rank), self.name);
        Failure::new(FailureKind::Remote, vec![self.rank], message)
    }

    /// For a call that a peer's kernel gave up when no rank had a cause to tell: a graph outlived the peer's
    /// membership.
    pub fn desertion(&self, left: RankSet) -> Failure {
        let left: Vec<_> = left.iter().map(|rank| self.local[rank]).collect();
        let who: String = left.iter().map(|&rank| format!("; {} has left", self.describe(rank))).collect();
        let message = format!("a peer's kernel gave up a call on communicator {:?}{who}", self.name);
        Failure::new(FailureKind::Remote, left, message)
    }

    /// Says who is missing from which call, and what those on this host are doing.
    pub fn delay(&self, control_block: &ControlBlock, Waiting { wait, awaited, age }: Waiting) -> Failure {
        let call = describe_call(wait);
        let mut message =
            format!("rank {} has waited {:.1?} in {call} on communicator {:?} for:", self.rank, age, self.name);
        let (listed, rest) = awaited.split_at(awaited.len().min(MAX_LINES));
        for &rank in listed {
            message += &format!("\n  {}", self.describe(rank));
            if let Some(other) =
                self.local.binary_search(&rank).ok().and_then(|local_rank| control_block.waiting(local_rank))
            {
                message +=
                    &format!(", which waits in {} for {}", describe_call(other.wait), name_ranks(&other.awaited));
            }
        }
        if !rest.is_empty() {
            message += &format!("\n  {}", name_ranks(rest));
        }
        Failure::new(FailureKind::Timeout, awaited, message)
    }

    pub fn is_local(&self, rank: usize) -> bool {
        self.local.binary_search(&rank).is_ok()
    }

    /// The communicator's name, where room is short.
    pub fn short_name(&self) -> String {
        self.name.chars().take(32).collect()
    }

    fn whereabouts(&self, rank: usize) -> String {
        format!("host {}, pid {}", self.members[rank].host, self.members[rank].pid)
    }

    pub fn describe(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.whereabouts(rank))
    }

    fn table(&self, sides: &[(Vec<usize>, Fingerprint)]) -> String {
        let label = |ranks: &[usize]| format!("{}:", name_ranks(ranks));
        let width = sides.iter().map(|(ranks, _)| label(ranks).len()).max().unwrap_or(0);
        let line = |(ranks, call): &(Vec<usize>, Fingerprint)| {
            let place = if let [rank] = ranks[..] { format!("   {}", self.whereabouts(rank)) } else { String::new() };
            format!("\n  {:width$} {call}{place}", label(ranks))
        };
        sides.iter().map(line).collect()
    }
}

/// Collectives are numbered for each communicator, and messages for each pair of ranks.
pub fn describe_call(wait: Wait) -> String {
    let call = Fingerprint(wait.call);
    match call.call().map(|call| call.collective) {
        Some(Collective::WaitSignal) => format!("{call},"),
        Some(Collective::Send | Collective::Recv) => format!("message {}, {call},", wait.number),
        Some(_) => format!("call {}, {call},", wait.number),
        None if call.group_size().is_some() => format!("call {}, {call},", wait.number),
        None => format!("{call},"),
    }
}

/// A line for each run of equal calls in one of this rank's groups.
pub fn list_group(group: Fingerprint, calls: &[Call]) -> String {
    let line = |run: &[Call]| {
        format!("\n  {}{}", run[0], if run.len() > 1 { format!(", {} times", run.len()) } else { String::new() })
    };
    let runs = calls.chunk_by(Call::eq);
    let rest = if runs.clone().count() > 2 * MAX_LINES { "\n  and more" } else { "" };
    format!(
        "\nall ranks must group their collectives alike; on this rank, {group} is:{}{rest}",
        runs.take(2 * MAX_LINES).map(line).collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use oxccl_plan::DataType;

    use super::*;

    #[test]
    fn a_mismatch_shows_each_side() {
        let member = Member { host: "node7".into(), pid: 4112, process: 0 };
        let rank_table = RankTable { name: "tp".into(), rank: 0, members: vec![member; 4], local: vec![0, 1, 2, 3] };
        let calls = [1024, 1024, 1024, 1025]
            .map(|count| Some(Call::new(Collective::AllReduce, count, DataType::Bf16).fingerprint()));
        let failure = rank_table.fault(&Fault::Mismatch { number: 41, calls: calls.into() }).unwrap();
        let expected = r#"call 41 on communicator "tp" differs between ranks:
  ranks 0-2: all_reduce(sum, 1024 x bf16)
  rank 3:    all_reduce(sum, 1025 x bf16)   host node7, pid 4112"#;
        assert_eq!((&*failure.message, &*failure.ranks), (expected, &[3][..]));
    }
}
