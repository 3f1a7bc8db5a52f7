//! What every stage of set-up needs: its options, this rank's claim, and the words for its failures.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::pending::{Pending, PendingFile};
use crate::process::Process;
use crate::secret::Secret;
use crate::step::check_label;
use crate::{Alias, Failure, FailureKind, InterfaceFilter, IpFamily, Label, Member, name_ranks};

/// How long rank 0 stays after a failure, to tell the cause to ranks that are on their way.
pub(crate) const LINGER: Duration = Duration::from_millis(500);

type Warn = fn(&str);

/// How to [join](crate::join()).
#[derive(Clone, Debug)]
pub struct JoinOptions {
    /// Shown by [`crate::status`]. Rank 0's counts, cut to 256 bytes.
    pub name: String,
    /// What messages call this rank.
    pub alias: Alias,
    /// The user's call that needs the set-up, which also labels the calls after it.
    pub label: Option<Label>,
    /// Who the first ranks will be, if that is known, for [`crate::status`] to name those that have not arrived.
    pub expected: Vec<Member>,
    /// The library's version, on which all ranks must agree.
    pub version: String,
    /// Ranks with different values count as being on different hosts.
    pub host_id: Option<String>,
    /// The network interfaces to use between hosts, in the form of `NCCL_SOCKET_IFNAME`.
    pub interfaces: Option<String>,
    /// The one version of IP to use on them.
    pub ip_family: Option<IpFamily>,
    /// How long to wait for the other ranks; ten minutes by default.
    pub timeout: Duration,
    /// After so long a wait for them, the function is given one warning.
    pub warning: Option<(Duration, Warn)>,
    /// Set it to end set-up with [`FailureKind::Aborted`], for all that have arrived.
    pub cancel: Arc<AtomicBool>,
}

impl JoinOptions {
    /// The addresses that these options allow.
    pub fn filter(&self) -> InterfaceFilter {
        InterfaceFilter { names: self.interfaces.clone(), family: self.ip_family }
    }
}

impl Default for JoinOptions {
    fn default() -> Self {
        Self {
            name: String::new(),
            alias: Alias::default(),
            label: None,
            expected: Vec::new(),
            version: env!("CARGO_PKG_VERSION").into(),
            host_id: None,
            interfaces: None,
            ip_family: None,
            timeout: Duration::from_secs(600),
            warning: None,
            cancel: Arc::default(),
        }
    }
}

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

    pub fn contrast(&self, other: &Self, what: &str, value: impl Fn(&Self) -> String) -> Option<String> {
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

/// One rank's set-up in progress.
pub(crate) struct SetUp<'a> {
    pub claim: Claim,
    pub options: &'a JoinOptions,
    pub process: &'static Process,
    pub start: Instant,
    /// Set by a thread that has found why this set-up can never end.
    pub obstacle: OnceLock<Failure>,
    warned: Once,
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
        process.running_listener().inspect(|listener| listener.make_room());
        let (version, host_id) = (options.version.clone(), options.host_id.clone());
        let member = Member { alias: options.alias, ..process.member() };
        let claim = Claim { rank, size, version, host_id, member, world_rank: rank };
        Ok(Self { claim, options, process, start: Instant::now(), obstacle: OnceLock::new(), warned: Once::new() })
    }

    /// Why set-up is to end before its time. Every wait asks this, so it also gives the warning.
    pub fn cancelled(&self) -> Option<Failure> {
        if let Some((after, warn)) = self.options.warning.filter(|(after, _)| self.start.elapsed() >= *after) {
            self.warned.call_once(|| warn(&self.describe_wait(after)));
        }
        let aborted = self.options.cancel.load(Ordering::Relaxed).then(|| {
            let message = format!("set-up was aborted on {}", self.claim.describe());
            Failure::new(FailureKind::Aborted, vec![self.claim.rank], message)
        });
        aborted.or_else(|| self.obstacle.get().cloned())
    }

    fn describe_wait(&self, waited: Duration) -> String {
        let (JoinOptions { name, label, expected, .. }, claim) = (self.options, &self.claim);
        let call = label.as_ref().map(|it| format!(" {}{it},", if it.name.is_empty() { "" } else { "in " }));
        let (own, call) = (claim.member.alias.name(claim.world_rank), call.unwrap_or_default());
        let whom = match expected.get(claim.world_rank ^ 1).filter(|_| claim.size == 2) {
            Some(other) => other.describe(claim.world_rank ^ 1),
            None => "the other ranks; `oxccl status` names those that have not come".into(),
        };
        format!("{own} has waited {waited:.1?}{call} to set up communicator {name:?} with {whom}")
    }

    /// For a wait for the `missing` ranks, or for unknown ones, at which this rank has no control block yet.
    pub fn pending_file(&self, secret: &Secret, missing: &[usize]) -> PendingFile {
        let (name, Claim { world_rank, size, member, .. }) = (self.options.name.clone(), &self.claim);
        let waiter = Some((*world_rank, member.clone()));
        let expected = |&rank: &usize| (rank, self.options.expected.get(rank).cloned().unwrap_or_default());
        let (missing, label) = (missing.iter().map(expected).collect(), self.options.label.clone());
        PendingFile::new(Pending { name, size: *size, waiter, label, missing, ..Pending::of(secret) })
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
