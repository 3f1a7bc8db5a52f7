//! Rank 0's decisions during set-up. Events and the time since the start go in; there is no I/O.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::failure::name_ranks;
use crate::{Failure, FailureKind, MAX_RANKS, Member};

/// How long rank 0 stays after a failure, to tell the cause to ranks that are on their way.
pub(crate) const LINGER: Duration = Duration::from_millis(500);
/// Ends the message of a failure that is none if the ranks can meet over the network instead.
pub(super) const DETOUR: &str = "a team spans one host";

/// What a rank says of itself. Versions must be able to read one another's, so fields may only be added at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub rank: usize,
    pub size: usize,
    pub version: String,
    pub host_id: Option<String>,
    pub member: Member,
    /// Its number in the whole job.
    pub world_rank: usize,
}

impl Claim {
    pub fn describe(&self) -> String {
        self.member.describe(self.world_rank)
    }

    fn contrast(&self, other: &Self, what: &str, value: impl Fn(&Self) -> String) -> Option<String> {
        let [low, high] = if self.rank <= other.rank { [self, other] } else { [other, self] };
        (value(low) != value(high)).then(|| {
            let [low, high] = [low, high].map(|side| format!("{} has {}", side.describe(), value(side)));
            format!("ranks disagree on {what}: {low}, {high}")
        })
    }

    /// Why the two cannot be in one job.
    pub fn disagreement(&self, other: &Self) -> Option<String> {
        self.contrast(other, "the library version", |side| side.version.clone())
            .or_else(|| self.contrast(other, "the number of ranks", |side| side.size.to_string()))
    }

    pub fn rivalry(&self, earlier: &Member) -> String {
        format!("two ranks claim number {}: {} and {}", self.rank, earlier.describe(self.rank), self.describe())
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Progress {
    Waiting,
    Complete,
    /// Set-up has failed, but more ranks may come to hear why.
    Lingering(Failure),
    Failed(Failure),
}

pub(super) struct Admission {
    host: Claim,
    timeout: Duration,
    admitted: Vec<Option<Member>>,
    seated: Vec<bool>,
    /// For each rank of the largest size claimed, whether it has called.
    heard: Vec<bool>,
    /// The first failure, and when it came.
    failure: Option<(Failure, Duration)>,
}

impl Admission {
    /// `host` is rank 0's own claim.
    pub fn new(host: Claim, timeout: Duration) -> Self {
        let only_host: Vec<_> = (0..host.size).map(|rank| rank == 0).collect();
        let admitted = only_host.iter().map(|is_host| is_host.then(|| host.member.clone())).collect();
        Self { host, timeout, admitted, seated: only_host.clone(), heard: only_host, failure: None }
    }

    /// Admits a rank, or gives the failure to tell it.
    pub fn claim(&mut self, claim: &Claim, now: Duration) -> Result<(), Failure> {
        self.heard.resize(claim.size.clamp(self.heard.len(), MAX_RANKS), false);
        if let Some(heard) = self.heard.get_mut(claim.rank) {
            *heard = true;
        }
        if let Some(conflict) = self.conflict(claim) {
            self.fail(conflict, now);
        }
        if let Some((failure, _)) = &self.failure {
            return Err(failure.clone());
        }
        self.admitted[claim.rank] = Some(claim.member.clone());
        Ok(())
    }

    fn conflict(&self, claim: &Claim) -> Option<Failure> {
        let (host, rank) = (&self.host, claim.rank);
        let host_id = |side: &Claim| side.host_id.as_ref().map_or("none".into(), |id| format!("{id:?}"));
        let message = if let Some(disagreement) = host.disagreement(claim) {
            disagreement
        } else if let Some(difference) = host.contrast(claim, "the host id", host_id) {
            format!("{difference}; {DETOUR}")
        } else if let Some(slot) = self.admitted.get(rank) {
            claim.rivalry(slot.as_ref()?)
        } else {
            format!("{} is outside a team of {}", claim.describe(), host.size)
        };
        Some(Failure::new(FailureKind::InvalidUsage, vec![rank], message))
    }

    /// An admitted rank has taken its seat on the control block, where its life is watched from now on.
    pub fn seated(&mut self, rank: usize) {
        self.seated[rank] = true;
    }

    /// An admitted rank hung up without taking its seat.
    pub fn lost(&mut self, claim: &Claim, now: Duration) {
        self.fail(gave_up(claim.world_rank, &claim.member), now);
    }

    pub fn fail(&mut self, failure: Failure, now: Duration) {
        self.failure.get_or_insert((failure, now));
    }

    pub fn progress(&self, now: Duration) -> Progress {
        let missing: Vec<_> = (0..self.host.size).filter(|&rank| !self.seated[rank]).collect();
        match &self.failure {
            Some((failure, since)) if self.heard.contains(&false) && now < self.timeout.min(*since + LINGER) => {
                Progress::Lingering(failure.clone())
            }
            Some((failure, _)) => Progress::Failed(failure.clone()),
            None if missing.is_empty() => Progress::Complete,
            None if now >= self.timeout => Progress::Failed(never_arrived(missing, self.timeout)),
            None => Progress::Waiting,
        }
    }
}

pub(crate) fn gave_up(rank: usize, member: &Member) -> Failure {
    Failure::new(FailureKind::Remote, vec![rank], format!("{} died or gave up during set-up", member.describe(rank)))
}

pub(crate) fn never_arrived(ranks: Vec<usize>, timeout: Duration) -> Failure {
    let who = if ranks.is_empty() { "the last ranks".into() } else { name_ranks(&ranks) };
    let message = format!(
        "set-up timed out after {timeout:?}: {who} did not arrive \
         (ranks on other hosts need a route to this one: see NCCL_SOCKET_IFNAME)"
    );
    Failure::new(FailureKind::Timeout, ranks, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;
    const TIMEOUT: Duration = Duration::from_secs(10);

    fn claim(rank: usize, size: usize) -> Claim {
        let member = Member { host: "node".into(), pid: 100 + (rank % 100) as u32, process: 1 };
        Claim { rank, size, version: "1.0".into(), host_id: None, member, world_rank: rank }
    }

    fn with_rank_one_seated(size: usize) -> Admission {
        let mut admission = Admission::new(claim(0, size), TIMEOUT);
        admission.claim(&claim(1, size), START).unwrap();
        admission.seated(1);
        admission
    }

    #[test]
    fn completes_only_when_all_are_seated() {
        let mut admission = with_rank_one_seated(3);
        admission.claim(&claim(2, 3), START).unwrap();
        assert_eq!(admission.progress(START), Progress::Waiting);
        admission.seated(2);
        assert_eq!(admission.progress(TIMEOUT), Progress::Complete);
    }

    #[test]
    fn each_conflict_is_named() {
        for (claim, cause) in [
            (claim(0, 4), "two ranks claim number 0"),
            (claim(1, 4), "two ranks claim number 1"),
            (claim(2, 3), "number of ranks: rank 0 (host node, pid 100) has 4, rank 2 (host node, pid 102) has 3"),
            (claim(2, usize::MAX), "number of ranks"),
            (claim(usize::MAX, 4), "outside a team of 4"),
            (Claim { version: "2.0".into(), ..claim(2, 4) }, "has 2.0"),
            (Claim { host_id: Some("b".into()), ..claim(2, 4) }, DETOUR),
        ] {
            let failure = with_rank_one_seated(4).claim(&claim, START).unwrap_err();
            assert_eq!((failure.kind, &failure.ranks), (FailureKind::InvalidUsage, &vec![claim.rank]));
            assert!(failure.message.contains(cause), "{failure}");
        }
    }

    #[test]
    fn lingers_until_all_have_heard_the_first_cause_or_time_is_up() {
        let mut admission = with_rank_one_seated(3);
        let failure = admission.claim(&claim(2, 4), START).unwrap_err();
        assert_eq!(admission.progress(LINGER / 2), Progress::Lingering(failure.clone()));
        assert_eq!(admission.progress(LINGER), Progress::Failed(failure.clone()));
        assert_eq!(admission.claim(&claim(3, 4), START), Err(failure.clone()));
        assert_eq!(admission.progress(START), Progress::Failed(failure));
    }

    #[test]
    fn a_rank_lost_before_its_seat_fails_set_up() {
        let mut admission = with_rank_one_seated(3);
        admission.claim(&claim(2, 3), START).unwrap();
        admission.lost(&claim(2, 3), START);
        let Progress::Failed(failure) = admission.progress(START) else { panic!("set-up went on") };
        assert_eq!((failure.kind, failure.ranks), (FailureKind::Remote, vec![2]));
    }

    #[test]
    fn the_timeout_names_the_missing() {
        let admission = with_rank_one_seated(4);
        assert_eq!(admission.progress(TIMEOUT - Duration::from_nanos(1)), Progress::Waiting);
        let Progress::Failed(failure) = admission.progress(TIMEOUT) else { panic!("set-up went on") };
        assert!(failure.message.contains("ranks 2-3 did not arrive"), "{failure}");
        assert_eq!((failure.kind, failure.ranks), (FailureKind::Timeout, vec![2, 3]));
    }
}
