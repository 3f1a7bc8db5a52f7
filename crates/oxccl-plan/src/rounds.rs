//! Where each of a channel's chunks lies in the net buffer, and which broadcasts end without hearing from all ranks.
//!
//! An ordinary chunk ends on a rank only once all ranks have started it, so two alternating areas are enough. That costs
//! a small broadcast a whole trip. So if the channel's last ordinary broadcast had the same root, it **runs ahead**: it
//! takes the next room in the channel's backlog area, and its root waits for nobody.
//!
//! - **The area is free** after any ordinary chunk, which is also what a broadcast becomes when the area is full.
//! - **It has one writer.** All ranks have agreed on that root, so none that is in another call writes there.
//! - **Every receiver checks the call,** by the root's signal. One that differs waits for ever, and so stops the root at
//!   its next ordinary chunk, while the control plane still knows both calls.

use crate::Fingerprint;
use crate::net::NetLayout;

/// What a chunk that may run ahead needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lead {
    /// The broadcast's root.
    pub root: usize,
    /// Its room in the net buffer.
    pub bytes: usize,
}

/// One chunk's use of the net buffer, which is the same on all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// The offset of its signals.
    pub signals: usize,
    /// The offset of its data.
    pub data: usize,
    /// What its signals are set to.
    pub value: u64,
    /// Whether it takes the program that [runs ahead](crate::program::Recipe::runs_ahead).
    pub runs_ahead: bool,
}

/// A channel's counts, which last from call to call. The GPU's `PortChannel` keeps the same.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rounds {
    count: u64,
    /// Which of the two areas is next.
    turn: usize,
    root: Option<usize>,
    /// The chunks in the backlog area, and their bytes.
    ahead: usize,
    ahead_bytes: usize,
}

impl Rounds {
    /// Starts the next chunk, of the call with this fingerprint and number.
    #[inline]
    pub fn open(&mut self, net: &NetLayout, channel: usize, lead: Option<Lead>, call: (Fingerprint, u64)) -> Round {
        self.count += 1;
        let fits = |lead: &Lead| self.ahead < net.most_ahead && self.ahead_bytes + lead.bytes <= NetLayout::AHEAD_BYTES;
        if let Some(lead) = lead.filter(|lead| self.root == Some(lead.root) && fits(lead)) {
            let area = net.backlogs + channel * net.backlog_bytes();
            let (signals, data) =
                (area + self.ahead * net.signals_bytes, area + net.most_ahead * net.signals_bytes + self.ahead_bytes);
            (self.ahead, self.ahead_bytes) = (self.ahead + 1, self.ahead_bytes + lead.bytes);
            // Calls that are no programs count too, since they may now come between two ranks' broadcasts.
            return Round { signals, data, value: call.0.in_round(self.count ^ call.1 << 32), runs_ahead: true };
        }
        let signals = (2 * channel + self.turn) * (net.signals_bytes + net.data_bytes);
        (self.turn, self.ahead, self.ahead_bytes) = (self.turn ^ 1, 0, 0);
        self.root = lead.map(|lead| lead.root).or(self.root);
        Round { signals, data: signals + net.signals_bytes, value: call.0.in_round(self.count), runs_ahead: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HostLayout;

    #[test]
    fn only_an_agreed_root_runs_ahead_and_only_into_free_room() {
        let (net, mut rounds) = (NetLayout::new(&HostLayout::uniform(2, 1).unwrap(), 4), Rounds::default());
        let mut open = |lead: Option<(usize, usize)>| {
            rounds.open(&net, 3, lead.map(|(root, bytes)| Lead { root, bytes }), Default::default())
        };
        let leads = [Some((0, 128)), Some((0, 128)), None, Some((0, 128)), Some((1, 128)), Some((0, 128))];
        assert_eq!(leads.map(|lead| open(lead).runs_ahead), [false, true, false, true, false, false]);
        for (bytes, most) in [(128, net.most_ahead), (NetLayout::AHEAD_BYTES / 4, 4)] {
            let run = Vec::from_iter(std::iter::repeat_with(|| open(Some((0, bytes)))).take_while(|it| it.runs_ahead));
            assert_eq!(run.len(), most);
            assert!(run.is_sorted_by(|a, b| a.data + bytes <= b.data && a.signals + net.signals_bytes <= b.signals));
            assert!(run[most - 1].signals < run[0].data && run[most - 1].data + bytes <= net.pools);
        }
    }
}
