//! Set-up: rank 0 makes the control block and hands it to each rank that it admits.
//!
//! A rank takes its seat as soon as it has the control block. From then on the control block, not the socket, tells it
//! of failures, and tells the others of its death.

mod admission;

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use self::admission::{Admission, DETOUR, Progress};
pub(crate) use self::admission::{Claim, LINGER, gave_up, never_arrived};
use oxccl_os::unix_socket::{Connection, Received, no_descriptor};

use crate::control_block::layout::MappedLayout;
use crate::door::{Answer, Door, keep_trying, knock};
use crate::process::Process;
use crate::status::RankState;
use crate::team::check_label;
use crate::watcher::Watcher;
use crate::{ControlBlock, Failure, FailureKind, JoinOptions, Team, UniqueId, name_ranks};

/// Rank 0's answer to a claim. The control block's descriptor comes with an `Ok`.
type Verdict = Result<(), Failure>;

enum Role {
    Host(Door),
    Guest(Answer<Verdict>),
}

/// One rank's set-up in progress.
pub(crate) struct SetUp<'a> {
    pub claim: Claim,
    pub options: &'a JoinOptions,
    pub process: &'static Process,
    start: Instant,
}

/// The meeting of one host's ranks.
struct Rendezvous<'a> {
    set_up: &'a SetUp<'a>,
    claim: Claim,
    /// Each rank's number in the whole job.
    world_ranks: &'a [usize],
    timeout: Duration,
    /// What ends the meeting from outside.
    interruption: &'a dyn Fn() -> Option<Failure>,
    /// Whether ranks that find the job to span hosts go on to meet over the network.
    has_detour: bool,
}

/// Whether the meeting ended only because the job spans hosts.
pub(crate) fn is_detour(failure: &Failure) -> bool {
    failure.message.ends_with(DETOUR)
}

impl<'a> SetUp<'a> {
    pub fn new(rank: usize, size: usize, max_size: usize, options: &'a JoinOptions) -> Result<Self, Failure> {
        if !(1..=max_size).contains(&size) {
            return Err(Failure::invalid_argument(format!("the number of ranks is {size}, not 1 to {max_size}")));
        }
        if rank >= size {
            return Err(Failure::invalid_argument(format!("rank {rank} is not below the number of ranks, {size}")));
        }
        check_label("version", &options.version)?;
        check_label("host id", options.host_id.as_deref().unwrap_or_default())?;
        let process = Process::current()?;
        let (version, host_id) = (options.version.clone(), options.host_id.clone());
        let claim = Claim { rank, size, version, host_id, member: process.member(), world_rank: rank };
        Ok(Self { claim, options, process, start: Instant::now() })
    }

    /// The team of all ranks.
    pub fn team(&self, id: &UniqueId) -> Result<Team, Failure> {
        self.whole_team(id, &|| None, false)
    }

    /// The team of all ranks, or a [detour](is_detour) if they, or `spans_hosts`, say that it cannot be.
    pub fn team_unless(&self, id: &UniqueId, spans_hosts: &dyn Fn() -> bool) -> Result<Team, Failure> {
        let detour = || Failure::new(FailureKind::InvalidUsage, vec![self.claim.rank], DETOUR);
        self.whole_team(id, &|| spans_hosts().then(detour), true)
    }

    fn whole_team(
        &self,
        id: &UniqueId,
        interruption: &dyn Fn() -> Option<Failure>,
        has_detour: bool,
    ) -> Result<Team, Failure> {
        let (claim, world_ranks, timeout) =
            (self.claim.clone(), &Vec::from_iter(0..self.claim.size), self.options.timeout);
        Rendezvous { set_up: self, claim, world_ranks, timeout, interruption, has_detour }.meet(id)
    }

    /// The team of `world_ranks`, which are known to have arrived on this host.
    pub fn local_team(
        &self,
        id: &UniqueId,
        world_ranks: &[usize],
        failure: &dyn Fn() -> Option<Failure>,
    ) -> Result<Team, Failure> {
        let rank = world_ranks.partition_point(|&other| other < self.claim.rank);
        let claim = Claim { rank, size: world_ranks.len(), ..self.claim.clone() };
        let stuck = || self.stuck(world_ranks.into(), &format!("one of {}", name_ranks(world_ranks)));
        let interruption = &|| failure().or_else(|| self.is_late().then(stuck));
        Rendezvous { set_up: self, claim, world_ranks, timeout: Duration::MAX, interruption, has_detour: false }
            .meet(id)
    }

    pub fn cancelled(&self) -> Option<Failure> {
        self.options.cancel.load(Ordering::Relaxed).then(|| {
            let message = format!("set-up was aborted on {}", self.claim.describe());
            Failure::new(FailureKind::Aborted, vec![self.claim.rank], message)
        })
    }

    pub fn is_late(&self) -> bool {
        self.start.elapsed() >= self.options.timeout
    }

    /// Fails once set-up is cancelled or late. The caller knows whom to blame for the latter.
    pub fn go_on(&self) -> Result<(), Failure> {
        self.cancelled().or_else(|| self.is_late().then(|| self.stuck(vec![], "a peer"))).map_or(Ok(()), Err)
    }

    pub fn stuck(&self, ranks: Vec<usize>, who: &str) -> Failure {
        let message = format!("set-up timed out after {:?}: {who} is stuck", self.options.timeout);
        Failure::new(FailureKind::Timeout, ranks, message)
    }

    /// Other ranks will read the failure, so one of this rank's own that names no rank is put down to it.
    pub fn own(&self, mut failure: Failure) -> Failure {
        if failure.ranks.is_empty() && matches!(failure.kind, FailureKind::System | FailureKind::InvalidUsage) {
            failure.ranks.push(self.claim.rank);
            failure.message += &format!(", on {} in set-up", self.claim.describe());
        }
        failure
    }
}

impl Rendezvous<'_> {
    /// Returns once all ranks have their seats.
    fn meet(&self, id: &UniqueId) -> Result<Team, Failure> {
        let watcher = match self.find_role(id)? {
            Role::Host(door) => self.host(door),
            Role::Guest(answer) => self.attend(answer),
        };
        Team::new(id, watcher?)
    }

    fn find_role(&self, id: &UniqueId) -> Result<Role, Failure> {
        let go_on = || self.set_up.cancelled().or_else(|| self.unanswered()).map_or(Ok(()), Err);
        let go_on_alone = || (self.interruption)().map_or_else(go_on, Err);
        // Rank 0 would take a detour in the middle of a knock for a death.
        let go_on_knocking = || if self.has_detour { go_on() } else { go_on_alone() };
        keep_trying(&go_on_alone, || {
            if self.claim.rank == 0
                && let Some(door) = Door::open(id.secret)?
            {
                return Ok(Some(Role::Host(door)));
            }
            // A second rank 0 knocks like any other, so that the first learns of the conflict.
            Ok(knock(&id.secret, &self.claim, &go_on_knocking)?.map(Role::Guest))
        })
    }

    fn is_late(&self) -> bool {
        self.set_up.start.elapsed() >= self.timeout
    }

    fn unanswered(&self) -> Option<Failure> {
        self.is_late().then(|| {
            let mut failure = never_arrived(vec![0], self.timeout);
            if self.claim.rank == 0 {
                failure.message = "set-up timed out: another process holds this unique id and does not answer".into();
            } else {
                failure.message += ", or it ended set-up before this rank came";
            }
            failure
        })
    }

    fn obstacle(&self, control_block: &ControlBlock) -> Option<Failure> {
        control_block.obstacle("set-up", |_| true).or_else(|| self.set_up.cancelled()).or_else(self.interruption)
    }

    fn host(&self, mut door: Door) -> Result<Watcher, Failure> {
        let file = MappedLayout::create_file(&self.set_up.options.name, self.world_ranks, self.set_up.claim.size)?;
        let watcher = Watcher::start(ControlBlock::open(file, 0)?, self.set_up.process)?;
        let control_block = watcher.control_block();
        let outcome =
            self.admit_all(&mut door, control_block).map_err(|failure| control_block.fail_during("set-up", failure));
        // Closed before any rank can return, so that the id is free to be used again.
        drop(door);
        outcome?;
        control_block.finish_set_up();
        Ok(watcher)
    }

    fn admit_all(&self, door: &mut Door, control_block: &ControlBlock) -> Result<(), Failure> {
        let mut admission = Admission::new(self.claim.clone(), self.timeout);
        let mut unseated: Vec<(Connection, Claim)> = Vec::new();
        loop {
            match admission.progress(self.set_up.start.elapsed()) {
                Progress::Waiting => {}
                Progress::Lingering(failure) if self.has_detour && is_detour(&failure) => return Err(failure),
                Progress::Lingering(failure) => drop(control_block.fail(failure)),
                Progress::Complete => return Ok(()),
                Progress::Failed(failure) => return Err(failure),
            }
            let visitors = door.visitors(unseated.iter().map(|(connection, _)| connection))?;
            let now = self.set_up.start.elapsed();
            if let Some(failure) = self.obstacle(control_block) {
                admission.fail(failure, now);
            }
            unseated.retain(|(connection, claim)| {
                let silent = matches!(connection.receive(), Ok(Received::NothingYet));
                match control_block.layout().state(claim.rank) {
                    RankState::Absent if silent => return true,
                    RankState::Absent => admission.lost(claim, now),
                    _ => admission.seated(claim.rank),
                }
                false
            });
            for (visitor, claim) in visitors {
                let verdict: Verdict = admission.claim(&claim, now).map_err(|failure| control_block.fail(failure));
                let connection = door.answer(visitor, &verdict, verdict.is_ok().then(|| control_block.file()))?;
                if verdict.is_ok() {
                    unseated.push((connection, claim));
                }
            }
        }
    }

    fn attend(&self, answer: Answer<Verdict>) -> Result<Watcher, Failure> {
        answer.value?;
        let file = answer.descriptor.ok_or_else(no_descriptor)?;
        let watcher = Watcher::start(ControlBlock::open(file, self.claim.rank)?, self.set_up.process)?;
        let control_block = watcher.control_block();
        // This only wakes rank 0, which would otherwise see the seat a little later.
        let _ = answer.connection.send(b"seated", None);
        drop(answer.connection);
        control_block.sleep_until(
            || control_block.is_set_up(),
            || self.obstacle(control_block).or_else(|| self.overdue(control_block)),
        )?;
        Ok(watcher)
    }

    fn overdue(&self, control_block: &ControlBlock) -> Option<Failure> {
        self.is_late().then(|| {
            let absent: Vec<_> =
                (0..self.claim.size).filter(|&rank| control_block.layout().state(rank) == RankState::Absent).collect();
            if absent.is_empty() {
                return self.set_up.stuck(vec![0], &control_block.describe_rank(0));
            }
            never_arrived(absent, self.timeout)
        })
    }
}
