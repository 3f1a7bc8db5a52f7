//! What an engine learns from, and tells to, the communicator while it waits.

use std::sync::Arc;

use oxccl_plan::{Fingerprint, RankSet};

/// The communicator's view of its own health. Short calls with prompt peers never consult it.
pub trait Monitor: Send + Sync {
    /// Whether the communicator has failed or been aborted.
    fn has_failed(&self) -> bool;
    /// Whether a rank has left for good. What it posted before that must be visible by then.
    fn has_left(&self, rank: usize) -> bool;
    /// This rank is about to sleep until `missing` act. Said again if that changes.
    ///
    /// `number` counts collectives, or the messages between this rank and the peer of a send or receive.
    fn waiting(&self, number: u64, call: Fingerprint, missing: RankSet);
    /// As [`Self::waiting`], for a rank on another host, which is numbered among all.
    fn waiting_across(&self, _number: u64, _call: Fingerprint, _peer: usize) {}
    /// This rank has looked in vain again, and these are all that its calls wait for. It follows an announced wait.
    fn still_waiting(&self, _needs: &mut dyn Iterator<Item = Need>) {}
    /// The wait that was announced is over.
    fn resumed(&self);
    /// This rank starts a collective or a group across hosts. Only the monitor can tell that another rank's differs.
    fn starts_across(&self, _number: u64, _call: Fingerprint) {}
    /// This rank starts a send or a receive with a rank on another host.
    fn starts_transfer_across(&self, _peer: usize, _is_send: bool) {}
    /// For receives from a rank on another host: the last credit that it was given, or the most while one is unfinished.
    /// For a send that waits: the least credit that lets it end, or the most if it needs its receive.
    fn shows_credit(&self, _peer: usize, _is_send: bool, _credit: u64) {}
}

/// One peer that one call waits for.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// As in [`Monitor::waiting`].
    pub number: u64,
    /// The call.
    pub call: Fingerprint,
    /// Numbered on this host, or among all if it is remote.
    pub peer: usize,
    /// Whether it is on another host.
    pub is_remote: bool,
}

/// A call that cannot go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Wait {
    pub number: u64,
    pub call: Fingerprint,
    pub missing: RankSet,
    /// On another host, if no rank of this one is missing.
    pub remote: Option<usize>,
}

/// Remembers what the monitor said. Flags are always read after that, so a peer's last signal is never missed.
pub(crate) struct Watch {
    pub monitor: Arc<dyn Monitor>,
    pub has_failed: bool,
    pub left: RankSet,
    /// An awaited rank on another host that has gone.
    pub ended: Option<usize>,
    announced: Option<Wait>,
}

impl Watch {
    pub fn new(monitor: Arc<dyn Monitor>) -> Self {
        Self { monitor, has_failed: false, left: RankSet(0), ended: None, announced: None }
    }

    pub fn consult(&mut self, awaited: RankSet) {
        self.left.0 |= awaited.iter().filter(|&peer| self.monitor.has_left(peer)).collect::<RankSet>().0;
        self.has_failed |= self.monitor.has_failed();
    }

    #[inline]
    pub fn has_bad_news(&self) -> bool {
        self.has_failed || !self.left.is_empty() || self.ended.is_some()
    }

    pub fn announce(&mut self, wait: Wait) {
        if self.announced.replace(wait) != Some(wait) {
            match wait.remote {
                Some(peer) => self.monitor.waiting_across(wait.number, wait.call, peer),
                None => self.monitor.waiting(wait.number, wait.call, wait.missing),
            }
        }
    }

    pub fn has_announced(&self) -> bool {
        self.announced.is_some()
    }

    #[inline]
    pub fn resume(&mut self) {
        if self.announced.is_some() {
            self.announced = None;
            self.monitor.resumed();
        }
    }
}
