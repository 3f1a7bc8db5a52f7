//! What a collective means, for any number of ranks: each sender gives a segment to each receiver.

use crate::Collective;

/// Who gives what to whom. A barrier is an all-gather of nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub(crate) only_root_sends: bool,
    pub(crate) only_root_receives: bool,
    /// Whether a receiver reduces its segments, or else lays them side by side in rank order.
    pub reduces: bool,
    /// Whether an input has a segment for each rank.
    pub split_input: bool,
    /// Whether an output has a segment from each rank.
    pub(crate) split_output: bool,
}

impl Shape {
    /// How many segments the input and the output of `rank` have, among `ranks`.
    #[inline]
    pub fn segments(self, rank: usize, root: usize, ranks: usize) -> [usize; 2] {
        [(self.only_root_sends, self.split_input), (self.only_root_receives, self.split_output)].map(
            |(only_root, is_split)| {
                if only_root && rank != root {
                    0
                } else if is_split {
                    ranks
                } else {
                    1
                }
            },
        )
    }

    /// The shape of a collective.
    #[inline(always)]
    pub fn of(collective: Collective) -> Self {
        use Collective::*;
        let (only_root_sends, reduces) = (matches!(collective, Broadcast | Scatter), collective.reduces());
        Self {
            only_root_sends,
            only_root_receives: matches!(collective, Reduce | Gather),
            reduces,
            split_input: matches!(collective, ReduceScatter | AllToAll | Scatter),
            split_output: !only_root_sends && !reduces,
        }
    }

    /// Whether all receivers get the same single segment, so that ranks can share the work of making it.
    #[inline]
    pub fn has_one_result(self) -> bool {
        !self.split_input && !self.split_output
    }

    pub(crate) fn is_rooted(self) -> bool {
        self.only_root_sends || self.only_root_receives
    }
}
