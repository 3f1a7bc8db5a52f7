//! Finds out whether a slow set-up is one of ranks whose keys differ, which would otherwise never meet.
//!
//! They ask rank 0 under a secret that follows from the job's name alone, and show only a hash of the real one.

use super::poller::Poller;
use crate::id::{KeySource, RootKind};
use crate::local_socket::{LocalServer, ask};
use crate::net::handshake::{Name, name_of};
use crate::net::{Callee, Proven, dial, interfaces};
use crate::set_up::SetUp;
use crate::{Failure, FailureKind, UniqueId};

/// A rank, and what tells its secret from others. The answer is whether rank 0 has the same.
type Question = (usize, Name);

pub(super) fn compare_keys(id: &UniqueId, set_up: &SetUp<'_>, poller: &Poller) {
    match set_up.claim.rank {
        0 => answer_all(id, set_up, poller),
        _ if ask_rank_zero(id, set_up, poller) == Some(false) => fail(set_up, set_up.claim.rank),
        _ => {}
    }
}

fn fail(set_up: &SetUp<'_>, rank: usize) {
    let message = format!(
        "ranks 0 and {rank} have different secrets: give every rank the same random OXCCL_SECRET, or copy \
         ~/.config/oxccl/secret from one host to all others"
    );
    set_up.obstacle.get_or_init(|| Failure::new(FailureKind::InvalidUsage, vec![rank], message));
}

fn answer_all(id: &UniqueId, set_up: &SetUp<'_>, poller: &Poller) {
    let judge = |(rank, theirs): Question| {
        let is_same = theirs == name_of(&id.secret);
        if !is_same && id.key == Some(KeySource::Assumed) && rank < set_up.claim.size {
            fail(set_up, rank);
        }
        is_same
    };
    let mut server = LocalServer::open(id.public_secret()).ok().flatten();
    let listener = set_up.process.running_listener().filter(|_| id.root.kind == RootKind::RankZeroAtPort);
    let inbox = listener.and_then(|listener| listener.inbox(id.public_secret()).ok());
    while poller.goes_on() {
        match server.as_mut().map(|server| (server.requests(std::iter::empty()), server)) {
            Some((Ok(requests), server)) => {
                requests.into_iter().for_each(|(client, question)| drop(server.answer(client, &judge(question), None)));
            }
            _ => _ = poller.pause(),
        }
        for caller in inbox.iter().flat_map(|inbox| inbox.callers()) {
            if let Some(question) = caller.request() {
                caller.answer(&judge(question));
            }
        }
    }
}

fn ask_rank_zero(id: &UniqueId, set_up: &SetUp<'_>, poller: &Poller) -> Option<bool> {
    let (secret, question): (_, Question) = (id.public_secret(), (set_up.claim.rank, name_of(&id.secret)));
    let go_on = || if poller.goes_on() { Ok(()) } else { Err(Failure::invalid_argument("set-up is over")) };
    if id.root.kind == RootKind::RankZeroAtPort && id.root.machine != interfaces::machine() {
        let callee = Callee { addresses: &Vec::from_iter(id.root.addresses()), secret, is_awaited: true };
        return dial(&Proven::default(), &callee, &question, &go_on).ok().map(|(is_same, _)| is_same);
    }
    loop {
        // Anyone can take this socket's name, so an error only ends the comparison.
        if let Some(answer) = ask(&secret, &question, &go_on).ok()? {
            return Some(answer.value);
        }
        poller.pause().then_some(())?;
    }
}
