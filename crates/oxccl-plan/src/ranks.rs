//! Sets of ranks within one domain.

use std::fmt;

/// The most ranks that one domain holds: the GPUs of a rack.
pub const MAX_RANKS: usize = 72;
/// The most of them on one host.
pub const MAX_HOST_RANKS: usize = 64;
/// The most ranks on all hosts together: a [`Fingerprint`](crate::Fingerprint) has room for no higher root.
pub const MAX_WORLD: usize = 1 << 15;

/// A set of ranks below [`MAX_RANKS`]; bit `r` stands for rank `r`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RankSet(pub u128);

impl RankSet {
    /// Ranks `0..ranks`, where `ranks` is at least one.
    #[inline]
    pub const fn all(ranks: usize) -> Self {
        Self(u128::MAX >> (128 - ranks))
    }

    /// Just `rank`.
    #[inline]
    pub const fn only(rank: usize) -> Self {
        Self(1 << rank)
    }

    /// This set with `rank` left out.
    #[inline]
    pub const fn without(self, rank: usize) -> Self {
        Self(self.0 & !(1 << rank))
    }

    /// Whether `rank` is a member.
    #[inline]
    pub const fn contains(self, rank: usize) -> bool {
        self.0 >> rank & 1 == 1
    }

    /// The number of members.
    #[inline]
    pub const fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether there is no member.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The number of members below `rank`.
    #[inline]
    pub const fn position(self, rank: usize) -> usize {
        Self(self.0 & ((1 << rank) - 1)).len()
    }

    /// The bits of the ranks below 64, which are all that a host has, and those of the others.
    #[inline]
    pub const fn words(self) -> [u64; 2] {
        [self.0 as u64, (self.0 >> 64) as u64]
    }

    /// The members, in rank order.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let mut left = self.0;
        std::iter::from_fn(move || {
            let rank = (left != 0).then(|| left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(rank)
        })
    }
}

impl FromIterator<usize> for RankSet {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        Self(ranks.into_iter().fold(0, |bits, rank| bits | 1 << rank))
    }
}

/// Reads "rank 3" or "ranks 0-2, 5".
impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks: Vec<usize> = self.iter().collect();
        let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        f.pad(&format!("{noun} {}", runs.collect::<Vec<_>>().join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_shown_as_ranges() {
        assert_eq!(RankSet::only(63).to_string(), "rank 63");
        assert_eq!(RankSet::all(6).without(3).without(4).to_string(), "ranks 0-2, 5");
        assert_eq!(RankSet::all(72).to_string(), "ranks 0-71");
    }
}
