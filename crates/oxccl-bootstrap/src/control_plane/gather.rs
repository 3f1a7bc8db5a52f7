//! Bruck's all-gather. In hop k a rank passes what it holds to the rank 2^k below it, and so doubles what it holds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One hop's message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    round: u64,
    hop: u32,
    title: String,
    /// Those of the sender and the ranks above it; none in a barrier.
    values: Vec<Vec<u8>>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum GatherError {
    Malformed { peer: usize },
    OtherStep { peer: usize, theirs: String },
}

pub(crate) struct Gather {
    rank: usize,
    size: usize,
    /// What this rank would send next, while a round is running.
    held: Option<Part>,
    pub round: u64,
    /// No peer can be more than one round ahead.
    early: BTreeMap<(u64, u32), Part>,
}

impl Gather {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, held: None, round: 0, early: BTreeMap::new() }
    }

    fn distance(&self, hop: u32) -> Option<usize> {
        1usize.checked_shl(hop).filter(|&distance| distance < self.size)
    }

    fn source(&self, hop: u32) -> Option<usize> {
        Some((self.rank + self.distance(hop)?) % self.size)
    }

    /// The message of the present hop, and its receiver.
    fn next_part(&self) -> Option<(usize, Part)> {
        let Part { round, hop, ref title, ref values } = *self.held.as_ref()?;
        let distance = self.distance(hop)?;
        let values = values.iter().take(self.size - distance).cloned().collect();
        Some(((self.rank + self.size - distance) % self.size, Part { round, hop, title: title.clone(), values }))
    }

    pub fn start(&mut self, title: &str, value: Option<Vec<u8>>) -> Option<(usize, Part)> {
        self.round = self.round.wrapping_add(1);
        self.held = Some(Part { round: self.round, hop: 0, title: title.into(), values: Vec::from_iter(value) });
        self.next_part()
    }

    pub fn receive(&mut self, peer: usize, part: Part) -> Result<(), GatherError> {
        let is_due = self.source(part.hop) == Some(peer) && part.round.wrapping_sub(self.round) <= 1;
        if is_due && self.early.insert((part.round, part.hop), part).is_none() {
            Ok(())
        } else {
            Err(GatherError::Malformed { peer })
        }
    }

    /// Takes every hop whose message has come.
    pub fn advance(&mut self, mut send: impl FnMut(usize, Part)) -> Result<(), GatherError> {
        while let Some(peer) = self.awaited()
            && let Some(held) = &mut self.held
            && let Some(part) = self.early.remove(&(held.round, held.hop))
        {
            if part.title != held.title {
                return Err(GatherError::OtherStep { peer, theirs: part.title });
            }
            if part.values.len() != held.values.len().min(self.size - held.values.len()) {
                return Err(GatherError::Malformed { peer });
            }
            held.values.extend(part.values);
            held.hop += 1;
            self.next_part().into_iter().for_each(|(peer, part)| send(peer, part));
        }
        Ok(())
    }

    pub fn title(&self) -> &str {
        self.held.as_ref().map_or("", |held| &held.title)
    }

    /// The rank whose message is needed next.
    pub fn awaited(&self) -> Option<usize> {
        self.source(self.held.as_ref()?.hop)
    }

    /// The values in rank order, once the round is complete.
    pub fn finish(&mut self) -> Option<Vec<Vec<u8>>> {
        let is_complete = self.awaited().is_none();
        let mut values = self.held.take_if(|_| is_complete)?.values;
        let places = self.rank.min(values.len());
        values.rotate_right(places);
        Some(values)
    }
}
