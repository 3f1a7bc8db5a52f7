//! Puts faults and long waits into words.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use oxccl_bootstrap::status::{CommStatus, Search};
use oxccl_bootstrap::{Alias, ControlBlock, Failure, FailureKind, Label, Member, Waiting};
use oxccl_plan::{Call, Collective, Fault, Fingerprint};
use parking_lot::Mutex;

use crate::health::survey::{Survey, describe_call, describe_last_calls, goal};

/// The most ranks that get a line each in a message.
const MAX_LINES: usize = 16;

/// A communicator's name, which its user may change. `{:?}` quotes it.
pub struct Name(pub Mutex<String>);

impl Name {
    pub fn get(&self) -> String {
        self.0.lock().clone()
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.lock().fmt(f)
    }
}

/// Who is who in one communicator. Ranks have their numbers in the whole job, except in a [`Fault`] or a `RankSet`,
/// which come from the engines of one host.
pub struct RankTable {
    pub name: Name,
    pub rank: usize,
    pub members: Vec<Member>,
    /// The ranks on this host, in the order of its local communicator.
    pub local: Vec<usize>,
    /// Where those keep the labels of their calls.
    pub labels: Option<Arc<ControlBlock>>,
}

impl RankTable {
    /// The failure that a fault amounts to, unless its cause lies elsewhere.
    pub fn fault(&self, fault: &Fault) -> Option<Failure> {
        Some(match *fault {
            Fault::Aborted => return None,
            Fault::Mismatch { number, ref calls } => self.mismatch(number, &calls_of(&self.local, calls)),
            Fault::TransferMismatch { number, sender, sent, expected } => {
                self.transfer_mismatch(number, self.local[sender], sent, self.in_job(expected))
            }
            Fault::RemoteTransferMismatch { number, sender, sent, expected } => {
                self.transfer_mismatch(number, sender, sent, expected)
            }
            Fault::Experts(flaw) => {
                let message = format!("{flaw}, on {} of communicator {:?}", self.describe(self.rank), self.name);
                Failure::new(FailureKind::InvalidUsage, vec![self.rank], message)
            }
            Fault::LatePut { peer } => {
                let (own, peer) = (self.name_ranks(&[self.rank]), self.describe(peer));
                let message = format!("{own} puts into a window that {peer} has deregistered");
                Failure::new(FailureKind::InvalidUsage, vec![self.rank], message)
            }
            Fault::RemotePeerLeft { peer, call } => self.departure(peer, call),
            Fault::PeerLeft { peer, call } => self.departure(self.local[peer], self.in_job(call)),
        })
    }

    /// A call of this host's engines, with its peer numbered as in the whole job.
    pub fn in_job(&self, call: Fingerprint) -> Fingerprint {
        in_job(&self.local, call)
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
        let [from, to] = [sender, self.rank].map(|rank| self.name_ranks(&[rank]));
        let pair = format!("message {number} from {from} to {to}");
        let [sent, expected] = [sent, expected].map(|side| side.call().map(|call| call.segment_bytes()));
        let what = if sent == expected { "type" } else { "size" };
        let message = format!("{pair} on communicator {:?} differs in {what} between the two:{table}", self.name);
        Failure::new(FailureKind::InvalidUsage, vec![sender.min(self.rank), sender.max(self.rank)], message)
    }

    pub fn departure(&self, peer: usize, call: Fingerprint) -> Failure {
        let (who, name, rank) = (self.describe(peer), &self.name, self.name_ranks(&[self.rank]));
        let call = self
            .label_of(self.rank, call)
            .filter(|label| !label.name.is_empty())
            .map_or(call.to_string(), |label| label.to_string());
        let message = format!("{who} has left communicator {name:?}, but {rank} needs it for {call}");
        Failure::new(FailureKind::Remote, vec![peer], message)
    }

    /// What this rank tells the others when it aborts in the middle of a call.
    pub fn abortion(&self) -> Failure {
        let message = format!("{} aborted communicator {:?} during a call", self.describe(self.rank), self.name);
        Failure::new(FailureKind::Remote, vec![self.rank], message)
    }

    /// For a call that a peer's kernel gave up when no rank had a cause to tell: a graph outlived the peer's
    /// membership.
    pub fn desertion(&self, left: Vec<usize>) -> Failure {
        let who: String = left.iter().map(|&rank| format!("; {} has left", self.describe(rank))).collect();
        let message = format!("a peer's kernel gave up a call on communicator {:?}{who}", self.name);
        Failure::new(FailureKind::Remote, left, message)
    }

    /// Says who is missing from which call, and follows their own waits as far as they stay on this host. `are_late` says
    /// that those on other hosts are known not to have answered from that call.
    pub fn delay(&self, control_block: &ControlBlock, waiting: Waiting, are_late: bool) -> Failure {
        let (call, name) = (describe_call(waiting.wait, waiting.label.as_ref()), &self.name);
        let who = self.name_ranks(&[self.rank]);
        let mut message = format!("{who} has waited {:.1?} in {call} on communicator {name:?} for:", waiting.age);
        let survey = Survey { comms: Search::around(control_block).comms() };
        let comm = survey.comms.iter().position(|comm| comm.instance == control_block.instance());
        let entries = |rank| Some((survey.entry(comm?, self.rank)?, survey.entry(comm?, rank)?));
        let (listed, rest) = waiting.awaited.split_at(waiting.awaited.len().min(MAX_LINES));
        for &rank in listed.iter().filter(|&&rank| entries(rank).is_none()) {
            message += &format!("\n  {}", self.describe(rank));
            if are_late {
                message += &format!(" has not reached {} on {name:?}, or is stopped", goal(&waiting));
            }
        }
        let mut chain = survey.follow(listed.iter().filter_map(|&rank| entries(rank)));
        // Of a long chain, the ends matter most.
        let mut lines = 0;
        chain.retain(|&(_, entry)| {
            lines += 1;
            lines <= MAX_LINES || survey.is_cause(entry)
        });
        message.extend(chain.into_iter().take(2 * MAX_LINES).map(|pair| format!("\n  {}", survey.explain(pair))));
        if !rest.is_empty() {
            message += &format!("\n  {}", self.name_ranks(rest));
        }
        Failure::new(FailureKind::Timeout, waiting.awaited, message)
    }

    /// What this host's ranks have last called, with those that `cause` blames first. Nothing if none has made a call.
    pub fn last_calls(&self, control_block: &ControlBlock, cause: &Failure) -> Option<String> {
        let mut by_calls: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for rank in CommStatus::of(control_block).ranks.iter().filter(|rank| rank.call_count > 0) {
            by_calls.entry(describe_last_calls(rank)).or_default().push(rank.rank);
        }
        let mut sides = Vec::from_iter(by_calls);
        sides.sort_by_key(|(_, ranks)| (!ranks.iter().any(|rank| cause.ranks.contains(rank)), ranks[0]));
        let lines =
            sides.iter().take(MAX_LINES / 2).map(|(calls, ranks)| format!("\n  {}:{calls}", self.name_ranks(ranks)));
        let head = format!("the last calls on communicator {:?} before it failed, newest first:", self.name);
        (!sides.is_empty()).then(|| head + &lines.collect::<String>())
    }

    /// As "ranks 0-2" or "global ranks 4-6 (group ranks 0-2)".
    pub fn name_ranks(&self, ranks: &[usize]) -> String {
        Alias::name_all(ranks.iter().map(|&rank| (rank, self.alias(rank))))
    }

    pub fn alias(&self, rank: usize) -> Alias {
        self.members.get(rank).map(|member| member.alias).unwrap_or_default()
    }

    /// What `rank` has called `call`, if it is on this host.
    pub fn label_of(&self, rank: usize, call: Fingerprint) -> Option<Label> {
        self.labels.as_ref()?.label_of(self.local.binary_search(&rank).ok()?, call.0)
    }

    pub fn is_local(&self, rank: usize) -> bool {
        self.local.binary_search(&rank).is_ok()
    }

    /// The communicator's name, where room is short.
    pub fn short_name(&self) -> String {
        self.name.get().chars().take(32).collect()
    }

    fn whereabouts(&self, rank: usize) -> String {
        format!("host {}, pid {}", self.members[rank].host, self.members[rank].pid)
    }

    pub fn describe(&self, rank: usize) -> String {
        self.members[rank].describe(rank)
    }

    fn table(&self, sides: &[(Vec<usize>, Fingerprint)]) -> String {
        let label = |ranks: &[usize]| format!("{}:", self.name_ranks(ranks));
        let width = sides.iter().map(|(ranks, _)| label(ranks).len()).max().unwrap_or(0);
        let line = |(ranks, call): &(Vec<usize>, Fingerprint)| {
            let place = if let [rank] = ranks[..] { format!("   {}", self.whereabouts(rank)) } else { String::new() };
            let own = ranks.iter().find_map(|&rank| self.label_of(rank, *call));
            let own =
                own.map_or(String::new(), |own| format!(" {}{own}", if own.name.is_empty() { "" } else { "in " }));
            format!("\n  {:width$} {call}{own}{place}", label(ranks))
        };
        sides.iter().map(line).collect()
    }
}

/// A call of an engine that numbers the ranks of `local` from zero, with its peer numbered as in the whole job.
pub fn in_job(local: &[usize], call: Fingerprint) -> Fingerprint {
    let transfer = call
        .call()
        .filter(|call| matches!(call.collective, Collective::Send | Collective::Recv | Collective::WaitSignal));
    transfer.and_then(|call| Some(Call { root: *local.get(call.root)?, ..call }.fingerprint())).unwrap_or(call)
}

pub fn calls_of(local: &[usize], calls: &[Option<Fingerprint>]) -> BTreeMap<usize, Fingerprint> {
    local.iter().zip(calls).filter_map(|(&rank, &call)| Some((rank, call?))).collect()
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
        let member = Member { host: "node7".into(), pid: 4112, ..Member::default() };
        let rank_table = RankTable {
            name: Name(Mutex::new("tp".into())),
            rank: 0,
            members: vec![member; 4],
            local: vec![0, 1, 2, 3],
            labels: None,
        };
        let calls = [1024, 1024, 1024, 1025]
            .map(|count| Some(Call::new(Collective::AllReduce, count, DataType::Bf16).fingerprint()));
        let failure = rank_table.fault(&Fault::Mismatch { number: 41, calls: calls.into() }).unwrap();
        let expected = r#"call 41 on communicator "tp" differs between ranks:
  ranks 0-2: all_reduce(sum, 1024 x bf16)
  rank 3:    all_reduce(sum, 1025 x bf16)   host node7, pid 4112"#;
        assert_eq!((&*failure.message, &*failure.ranks), (expected, &[3][..]));
    }
}
