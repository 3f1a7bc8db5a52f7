//! Set-up: rank 0 makes the control block and hands it to each rank that it admits.
//!
//! A rank joins as soon as it has the control block. From then on the control block, not the socket, tells it
//! of failures, and tells the others of its death.

use std::time::Duration;

use oxccl_os::Doorbell;
use oxccl_os::unix_socket::{Connection, Received, no_descriptor};

use super::admission::{Admission, DETOUR, Progress};
use crate::control_block::RankState;
use crate::control_block::layout::MappedLayout;
use crate::local_comm::watcher::Watcher;
use crate::local_socket::{Answer, LocalServer, ask, keep_trying};
use crate::set_up::{Claim, SetUp, never_arrived};
use crate::{ControlBlock, Failure, FailureKind, JoinOptions, LocalComm, MAX_RANKS, UniqueId, name_ranks};

/// Rank 0's answer to a claim. The control block's descriptor comes with an `Ok`.
type Verdict = Result<(), Failure>;

enum Role {
    Server(LocalServer),
    Client(Answer<Verdict>),
}

/// The bootstrap of one host's ranks.
struct LocalBootstrap<'a> {
    set_up: &'a SetUp<'a>,
    claim: Claim,
    /// Each rank's number in the whole job.
    world_ranks: &'a [usize],
    timeout: Duration,
    /// What ends the bootstrap from outside.
    interruption: &'a dyn Fn() -> Option<Failure>,
    /// Whether ranks that find the job to span hosts go on to meet over the network.
    has_detour: bool,
}

/// Whether the bootstrap ended only because the job spans hosts.
pub(crate) fn is_detour(failure: &Failure) -> bool {
    failure.message.ends_with(DETOUR)
}

impl LocalComm {
    /// As [`join`](crate::join()), for ranks that must all be on one host.
    pub fn join(id: &UniqueId, rank: usize, size: usize, options: JoinOptions) -> Result<LocalComm, Failure> {
        SetUp::new(rank, size, MAX_RANKS, &options)?.comm(id)
    }
}

impl SetUp<'_> {
    /// The local communicator of all ranks.
    pub fn comm(&self, id: &UniqueId) -> Result<LocalComm, Failure> {
        self.whole_comm(id, &|| None, false)
    }

    /// The local communicator of all ranks, or a [detour](is_detour) if they, or `spans_hosts`, say that it cannot be.
    pub fn comm_unless(&self, id: &UniqueId, spans_hosts: &dyn Fn() -> bool) -> Result<LocalComm, Failure> {
        let detour = || Failure::new(FailureKind::InvalidUsage, vec![self.claim.rank], DETOUR);
        self.whole_comm(id, &|| spans_hosts().then(detour), true)
    }

    fn whole_comm(
        &self,
        id: &UniqueId,
        interruption: &dyn Fn() -> Option<Failure>,
        has_detour: bool,
    ) -> Result<LocalComm, Failure> {
        let (claim, world_ranks, timeout) =
            (self.claim.clone(), &Vec::from_iter(0..self.claim.size), self.options.timeout);
        LocalBootstrap { set_up: self, claim, world_ranks, timeout, interruption, has_detour }.run(id)
    }

    /// The local communicator of `world_ranks`, which are known to have arrived on this host.
    pub fn local_comm(
        &self,
        id: &UniqueId,
        world_ranks: &[usize],
        failure: &dyn Fn() -> Option<Failure>,
    ) -> Result<LocalComm, Failure> {
        let rank = world_ranks.partition_point(|&other| other < self.claim.rank);
        let claim = Claim { rank, size: world_ranks.len(), ..self.claim.clone() };
        let stuck = || self.stuck(world_ranks.into(), &format!("one of {}", name_ranks(world_ranks)));
        let interruption = &|| failure().or_else(|| self.is_late().then(stuck));
        LocalBootstrap { set_up: self, claim, world_ranks, timeout: Duration::MAX, interruption, has_detour: false }
            .run(id)
    }
}

impl LocalBootstrap<'_> {
    /// Returns once all ranks have joined.
    fn run(&self, id: &UniqueId) -> Result<LocalComm, Failure> {
        let watcher = match self.find_role(id)? {
            Role::Server(server) => self.host(server),
            Role::Client(answer) => self.attend(answer),
        };
        LocalComm::new(id, watcher?)
    }

    fn find_role(&self, id: &UniqueId) -> Result<Role, Failure> {
        let pending_file = self.set_up.pending_file(&id.secret, &self.world_ranks[..1]);
        let go_on = || {
            pending_file.keep_up();
            self.set_up.cancelled().or_else(|| self.unanswered()).map_or(Ok(()), Err)
        };
        let go_on_alone = || (self.interruption)().map_or_else(go_on, Err);
        // Rank 0 would take a detour in the middle of a request for a death.
        let go_on_asking = || if self.has_detour { go_on() } else { go_on_alone() };
        keep_trying(&go_on_alone, || {
            if self.claim.rank == 0
                && let Some(server) = LocalServer::open(id.secret)?
            {
                return Ok(Some(Role::Server(server)));
            }
            // A second rank 0 connects like any other, so that the first learns of the conflict.
            Ok(ask(&id.secret, &self.claim, &go_on_asking)?.map(Role::Client))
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

    fn obstacle(&self, block: &ControlBlock) -> Option<Failure> {
        block.obstacle("set-up", |_| true).or_else(|| self.set_up.cancelled()).or_else(self.interruption)
    }

    fn host(&self, mut server: LocalServer) -> Result<Watcher, Failure> {
        let watcher = self.create().map_err(|failure| self.refuse_all(&mut server, self.set_up.own(failure)))?;
        let block = watcher.control_block();
        let outcome = self.admit_all(&mut server, block).map_err(|failure| block.fail_during("set-up", failure));
        // Closed before any rank can return, so that the id is free to be used again.
        drop(server);
        outcome?;
        block.finish_set_up();
        Ok(watcher)
    }

    fn create(&self) -> Result<Watcher, Failure> {
        // Held meanwhile, so that one descriptor is known to be left for admitting ranks.
        let _room = Doorbell::new()?;
        let file = MappedLayout::create_file(&self.set_up.options.name, self.world_ranks, self.set_up.claim.size)?;
        let block = ControlBlock::open(file, 0)?;
        block.expect(self.world_ranks.iter().map_while(|&rank| self.set_up.options.expected.get(rank)));
        self.take_place(block)
    }

    fn take_place(&self, block: ControlBlock) -> Result<Watcher, Failure> {
        self.set_up.options.label.iter().for_each(|label| block.label_calls(&label.name, &label.site));
        Watcher::start(block, self.set_up.process, &self.claim.member)
    }

    /// Without a control block, the ranks learn of `failure` only by asking. So rank 0 waits for them as it would have.
    fn refuse_all(&self, server: &mut LocalServer, failure: Failure) -> Failure {
        let (mut untold, verdict) = (Vec::from_iter(1..self.claim.size), Verdict::Err(failure.clone().clipped()));
        while !untold.is_empty() && !self.is_late() && self.set_up.cancelled().or_else(self.interruption).is_none() {
            let Ok(requests) = server.requests::<Claim>(std::iter::empty()) else { break };
            for (client, claim) in requests {
                let _ = server.answer(client, &verdict, None);
                untold.retain(|&rank| rank != claim.rank);
            }
        }
        failure
    }

    fn admit_all(&self, server: &mut LocalServer, block: &ControlBlock) -> Result<(), Failure> {
        let mut admission = Admission::new(self.claim.clone(), self.timeout);
        let mut joining: Vec<(Connection, Claim)> = Vec::new();
        loop {
            match admission.progress(self.set_up.start.elapsed()) {
                Progress::Waiting => {}
                Progress::Lingering(failure) if self.has_detour && is_detour(&failure) => return Err(failure),
                Progress::Lingering(failure) => drop(block.fail(failure)),
                Progress::Complete => return Ok(()),
                Progress::Failed(failure) => return Err(failure),
            }
            let requests = server.requests(joining.iter().map(|(connection, _)| connection))?;
            let now = self.set_up.start.elapsed();
            if let Some(failure) = self.obstacle(block) {
                admission.fail(failure, now);
            }
            joining.retain(|(connection, claim)| {
                let silent = matches!(connection.receive(), Ok(Received::NothingYet));
                match block.layout().state(claim.rank) {
                    RankState::Absent if silent => return true,
                    RankState::Absent => admission.lost(claim, now),
                    _ => admission.joined(claim.rank),
                }
                false
            });
            for (client, claim) in requests {
                let verdict: Verdict = admission.claim(&claim, now).map_err(|failure| block.fail(failure));
                let connection = server.answer(client, &verdict, verdict.is_ok().then(|| block.file()))?;
                if verdict.is_ok() {
                    joining.push((connection, claim));
                }
            }
        }
    }

    fn attend(&self, answer: Answer<Verdict>) -> Result<Watcher, Failure> {
        answer.value?;
        let file = answer.descriptor.ok_or_else(no_descriptor)?;
        let watcher = self.take_place(ControlBlock::open(file, self.claim.rank)?)?;
        let block = watcher.control_block();
        // This only wakes rank 0, which would otherwise see the slot a little later.
        let _ = answer.connection.send(b"joined", None);
        drop(answer.connection);
        block.sleep_until(|| block.is_set_up(), || self.obstacle(block).or_else(|| self.overdue(block)))?;
        Ok(watcher)
    }

    fn overdue(&self, block: &ControlBlock) -> Option<Failure> {
        self.is_late().then(|| {
            let absent: Vec<_> =
                (0..self.claim.size).filter(|&rank| block.layout().state(rank) == RankState::Absent).collect();
            if absent.is_empty() {
                return self.set_up.stuck(vec![0], &block.describe_rank(0));
            }
            never_arrived(absent, self.timeout)
        })
    }
}
