//! Pieces together all that a kernel waits for. Each of its threads tells of its own wait, and none of a wait's end.

use crate::health::waits::Need;

/// A need is over once others have been told of on this many ticks without it.
const MISSES: u32 = 8;

/// Each need, with how often it was missed, and whether it has been told of in this round.
#[derive(Default)]
pub(super) struct KernelNeeds(Vec<(Need, u32, bool)>);

impl KernelNeeds {
    /// Takes those of one tick. Gives all once each has been told of again, or there is a new one.
    pub fn update(&mut self, told: Vec<Need>) -> Option<Vec<Need>> {
        if told.is_empty() {
            return None;
        }
        let known = self.0.len();
        self.0.iter_mut().for_each(|(_, misses, _)| *misses += 1);
        for need in told {
            match self.0.iter_mut().find(|known| known.0 == need) {
                Some(known) => *known = (need, 0, true),
                None => self.0.push((need, 0, true)),
            }
        }
        let has_grown = self.0.len() > known;
        self.0.retain(|&(_, misses, _)| misses < MISSES);
        if !has_grown && self.0.iter().any(|&(_, _, is_told)| !is_told) {
            return None;
        }
        self.0.iter_mut().for_each(|(_, _, is_told)| *is_told = false);
        Some(self.0.iter().map(|&(need, ..)| need).collect())
    }
}
