//! Asks whether a rank on any host still exists. That needs no connection to it, and works after both have left.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_os::lock;
use serde::de::DeserializeOwned;

use super::ControlPlane;
use super::shared::{Shared, State};
use crate::net::{Inbox, Miss, dial};
use crate::{Failure, Member};

pub(crate) const PRESENCE: &str = "presence";
const INTENT: &str = "intent";
/// Processes that are killed together end within this time of one another.
const TOGETHER: Duration = Duration::from_millis(20);
/// The longest that news of a death is held back, in order to name those who died with it.
const INQUIRY: Duration = Duration::from_millis(200);

impl ControlPlane {
    /// Whether `rank`'s handle, process or host is known to be gone. It waits for a stopped one while `goes_on`.
    pub(crate) fn is_gone(&self, rank: usize, goes_on: &dyn Fn() -> bool) -> bool {
        self.shared.is_gone(rank, goes_on)
    }

    /// Those who call [`Self::intent_of`] this rank.
    pub(crate) fn open_intent_inbox(&self) -> std::io::Result<Inbox> {
        let Shared { listener, peer_table, secret, rank, .. } = &*self.shared;
        listener.inbox(peer_table.endpoints[*rank].secret(secret, INTENT))
    }

    /// What `rank` answers, if it has such an inbox.
    pub(crate) fn intent_of<T: DeserializeOwned>(&self, rank: usize, goes_on: &dyn Fn() -> bool) -> Option<T> {
        self.shared.call_once(rank, INTENT, &true, goes_on).ok()
    }
}

impl Shared {
    fn is_gone(&self, rank: usize, goes_on: &dyn Fn() -> bool) -> bool {
        matches!(self.call_once::<()>(rank, PRESENCE, &(), goes_on), Err(Miss::Absent(_) | Miss::Unreachable(_)))
    }

    fn call_once<T: DeserializeOwned>(
        &self,
        rank: usize,
        stage: &str,
        request: &impl serde::Serialize,
        goes_on: &dyn Fn() -> bool,
    ) -> Result<T, Miss> {
        let callee = self.peer_table.endpoints[rank].callee(&self.secret, stage);
        let go_on = || if goes_on() { Ok(()) } else { Err(Failure::invalid_argument("no more time")) };
        dial(&self.listener.proven, &callee, request, &go_on).map(|(answer, _)| answer)
    }

    /// Fails the job for the death of `peer`, and of all that die with it, so that one shrink can leave them all out.
    pub fn report_death(self: &Arc<Self>, state: &mut State, peer: usize) {
        state.lost.push(peer);
        if state.lost.len() == 1 {
            self.spawn_connector(state, peer, Self::name_the_dead);
        }
    }

    fn name_the_dead(&self) {
        let started = Instant::now();
        std::thread::sleep(TOGETHER);
        let mut dead = BTreeSet::from_iter(lock(&self.state).lost.clone());
        // A host with a survivor names its own dead, from its control block.
        for host in BTreeSet::from_iter(dead.iter().map(|&rank| self.peer_table.beside(rank))) {
            if host.iter().all(|rank| dead.contains(rank) || self.is_gone(*rank, &|| started.elapsed() < INQUIRY)) {
                dead.extend(host);
            }
        }
        // One that has given up because of the death is gone too, but its process still answers.
        let lives = |rank: &usize| {
            let answer = self.call_once::<()>(*rank, PRESENCE, &(), &|| started.elapsed() < INQUIRY);
            answer.is_err_and(|miss| miss.has_met_process())
        };
        let living =
            BTreeSet::from_iter(dead.iter().copied().take_while(|_| started.elapsed() < INQUIRY).filter(lives));
        self.post(|state| {
            let lost = std::mem::take(&mut state.lost);
            dead.extend(&lost);
            if dead.len() > living.len() {
                dead.retain(|rank| !living.contains(rank));
            }
            state.node.fail(Member::deaths(&self.peer_table.members, Vec::from_iter(dead)));
            lost.into_iter().for_each(|peer| state.node.depart(peer));
        });
    }
}
