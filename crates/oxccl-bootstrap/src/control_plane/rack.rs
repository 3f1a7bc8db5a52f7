//! What the ranks of a rack tell one another, where those of a host would use its shared memory. They are few, so each
//! has a control connection to every other.

use std::time::Instant;

use oxccl_os::lock;

use super::ControlPlane;
use super::node::Message;
use super::shared::Use;
use crate::{Failure, FailureKind, PATIENCE, Wait};

/// All at once would crowd the listeners, which then drop calls.
const CALLS_AT_ONCE: usize = 2;

impl ControlPlane {
    /// As [`ControlBlock::exchange`](crate::ControlBlock::exchange), among `ranks`, which include this one.
    pub(crate) fn exchange_among(
        &self,
        ranks: &[usize],
        step: &str,
        round: u64,
        mine: &[u8],
    ) -> Result<Vec<Vec<u8>>, Failure> {
        let (shared, block, started) = (&self.shared, self.control_block(), Instant::now());
        let peers = || ranks.iter().copied().filter(|&peer| peer != self.rank());
        let (mut state, mut untold) = (lock(&shared.state), Vec::from_iter(peers()));
        // A rank calls the half of the rack that follows it, and is called by the other.
        let mut callees = ranks.iter().cycle().skip_while(|&&rank| rank != self.rank()).skip(1).take(ranks.len() / 2);
        let outcome = loop {
            while state.connectors.len() < CALLS_AT_ONCE
                && let Some(&peer) = callees.next()
            {
                shared.connect(&mut state, peer, Use::Control);
            }
            let node = &mut state.node;
            for peer in untold.extract_if(.., |peer| node.linked.contains(peer)) {
                node.outbox.push((peer, Message::Post(mine.to_vec())));
                shared.uplink.doorbell.ring();
            }
            let is_missing = |peer: &usize| untold.contains(peer) || node.posts.get(peer).is_none_or(Vec::is_empty);
            let missing = Vec::from_iter(peers().filter(is_missing));
            let Some(&first) = missing.first() else {
                let take = |rank| node.posts.get_mut(rank).map_or_else(|| mine.to_vec(), |posts| posts.remove(0));
                break Ok(ranks.iter().map(take).collect());
            };
            let left = missing.iter().find(|peer| node.departed.contains(peer)).map(|&peer| {
                let message = format!("{} left, but {step} needs every rank", shared.peer_table.describe(peer));
                Failure::new(FailureKind::Remote, vec![peer], message)
            });
            if let Some(failure) = shared.obstacle(&state).or(left) {
                break Err(failure);
            }
            if started.elapsed() >= PATIENCE {
                block.set_waiting_across(Wait { number: round, call: 0, missing: 0 }, first);
                block.tell_of_step(step, 0, &missing);
            }
            state = self.doze(state);
        };
        if started.elapsed() >= PATIENCE {
            block.set_waiting(None);
            block.tell_of_step(step, 0, &[]);
        }
        outcome
    }

    /// Tells `peers`, which are of this rank's rack, that its count with this key has reached `count`. It never waits.
    pub fn raise_count(&self, peers: &[usize], key: u16, count: u64) {
        self.shared
            .post(|state| state.node.outbox.extend(peers.iter().map(|&peer| (peer, Message::Count(key, count)))));
    }

    /// The most that `peer` is known to have raised that count to.
    pub fn count_of(&self, peer: usize, key: u16) -> u64 {
        lock(&self.shared.state).node.counts.get(&(peer, key)).copied().unwrap_or(0)
    }
}
