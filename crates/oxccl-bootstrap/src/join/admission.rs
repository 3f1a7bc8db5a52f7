//! Rank 0's decisions during set-up. Events and the time since the start go in; there is no I/O.

use std::time::Duration;

use crate::set_up::{Claim, LINGER, gave_up, never_arrived};
use crate::{Failure, FailureKind, MAX_RANKS, Member};

/// Ends the message of a failure that is none if the ranks can meet over the network instead.
pub(super) const DETOUR: &str = "a local communicator spans one host";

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
    joined: Vec<bool>,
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
        Self { host, timeout, admitted, joined: only_host.clone(), heard: only_host, failure: None }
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
            format!("{} is outside a communicator of {}", claim.describe(), host.size)
        };
        Some(Failure::new(FailureKind::InvalidUsage, vec![rank], message))
    }

    /// An admitted rank has joined the control block, where its life is watched from now on.
    pub fn joined(&mut self, rank: usize) {
        self.joined[rank] = true;
    }

    /// An admitted rank hung up without joining.
    pub fn lost(&mut self, claim: &Claim, now: Duration) {
        self.fail(gave_up(claim.world_rank, &claim.member), now);
    }

    pub fn fail(&mut self, failure: Failure, now: Duration) {
        self.failure.get_or_insert((failure, now));
    }

    pub fn progress(&self, now: Duration) -> Progress {
        let missing: Vec<_> = (0..self.host.size).filter(|&rank| !self.joined[rank]).collect();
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

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;
    const TIMEOUT: Duration = Duration::from_secs(10);

    fn claim(rank: usize, size: usize) -> Claim {
        let member = Member { host: "node".into(), pid: 100 + (rank % 100) as u32, process: 1, ..Member::default() };
        Claim { rank, size, version: "1.0".into(), host_id: None, member, world_rank: rank }
    }

    fn with_rank_one_joined(size: usize) -> Admission {
        let mut admission = Admission::new(claim(0, size), TIMEOUT);
        admission.claim(&claim(1, size), START).unwrap();
        admission.joined(1);
        admission
    }

    #[test]
    fn completes_only_when_all_are_joined() {
        let mut admission = with_rank_one_joined(3);
        admission.claim(&claim(2, 3), START).unwrap();
        assert_eq!(admission.progress(START), Progress::Waiting);
        admission.joined(2);
        assert_eq!(admission.progress(TIMEOUT), Progress::Complete);
    }

    #[test]
    fn each_conflict_is_named() {
        for (claim, cause) in [
            (claim(0, 4), "two ranks claim number 0"),
            (claim(1, 4), "two ranks claim number 1"),
            (claim(2, 3), "number of ranks: rank 0 (host node, pid 100) has 4, rank 2 (host node, pid 102) has 3"),
            (claim(2, usize::MAX), "number of ranks"),
            (claim(usize::MAX, 4), "outside a communicator of 4"),
            (Claim { version: "2.0".into(), ..claim(2, 4) }, "has 2.0"),
            (Claim { host_id: Some("b".into()), ..claim(2, 4) }, DETOUR),
        ] {
            let failure = with_rank_one_joined(4).claim(&claim, START).unwrap_err();
            assert_eq!((failure.kind, &failure.ranks), (FailureKind::InvalidUsage, &vec![claim.rank]));
            assert!(failure.message.contains(cause), "{failure}");
        }
    }

    #[test]
    fn lingers_until_all_have_heard_the_first_cause_or_time_is_up() {
        let mut admission = with_rank_one_joined(3);
        let failure = admission.claim(&claim(2, 4), START).unwrap_err();
        assert_eq!(admission.progress(LINGER / 2), Progress::Lingering(failure.clone()));
        assert_eq!(admission.progress(LINGER), Progress::Failed(failure.clone()));
        assert_eq!(admission.claim(&claim(3, 4), START), Err(failure.clone()));
        assert_eq!(admission.progress(START), Progress::Failed(failure));
    }

    #[test]
    fn a_rank_lost_before_it_joins_fails_set_up() {
        let mut admission = with_rank_one_joined(3);
        admission.claim(&claim(2, 3), START).unwrap();
        admission.lost(&claim(2, 3), START);
        let Progress::Failed(failure) = admission.progress(START) else { panic!("set-up went on") };
        assert_eq!((failure.kind, failure.ranks), (FailureKind::Remote, vec![2]));
    }

    #[test]
    fn the_timeout_names_the_missing() {
        let admission = with_rank_one_joined(4);
        assert_eq!(admission.progress(TIMEOUT - Duration::from_nanos(1)), Progress::Waiting);
        let Progress::Failed(failure) = admission.progress(TIMEOUT) else { panic!("set-up went on") };
        assert!(failure.message.contains("ranks 2-3 did not arrive"), "{failure}");
        assert_eq!((failure.kind, failure.ranks), (FailureKind::Timeout, vec![2, 3]));
    }
}
