//! What the checker's ranks hold in place of data, and what their outputs must hold in the end.

use std::ops::Range;

use super::recipe::Recipe;
use super::tree::SUM_RADIX;
use crate::HostLayout;
use crate::call::mix;

/// What a piece holds: a hash of its expression in the high 54 bits, its [`Stage`] in the next two, and a mark in the
/// lowest byte. Zero is a place that nothing was written to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Symbol(u64);

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Input = 1,
    Partial,
    Final,
}

const MARK: u64 = 0xff;
const STAGE: u64 = 0x300;
const HASH: u64 = !(STAGE | MARK);

impl Symbol {
    /// Some pieces of one segment of a rank's input.
    #[inline]
    pub fn inputs(rank: usize, segment: usize, pieces: Range<usize>) -> impl Iterator<Item = Self> {
        let factor = mix(rank as u64, segment as u64) << HASH.trailing_zeros() | 1 << HASH.trailing_zeros();
        pieces.map(move |piece| Self(factor.wrapping_mul((piece as u64) << 1 | 1)).at(Stage::Input))
    }

    /// Where the order counts, the hash shows it, and every rounding.
    pub fn fold(mut terms: impl ExactSizeIterator<Item = Self>, is_ordered: bool) -> Self {
        let first = if terms.len() == 1 { terms.next() } else { None };
        terms.fold(first.unwrap_or_default(), |sum, term| sum.plus(term, is_ordered))
    }

    /// A running sum with one more term.
    pub fn plus(self, term: Self, is_ordered: bool) -> Self {
        let [sum, term] = [self.0 & HASH, term.0 & HASH];
        Self(if is_ordered { mix(sum, term) & HASH } else { sum.wrapping_add(term) })
    }

    pub fn at(self, stage: Stage) -> Self {
        Self(self.0 & HASH | (stage as u64) << STAGE.trailing_zeros())
    }

    pub fn is(self, stage: Stage) -> bool {
        self.0 & STAGE == (stage as u64) << STAGE.trailing_zeros()
    }

    pub fn is_written(self) -> bool {
        self.0 != 0
    }

    pub fn marked(self, mark: u8) -> Self {
        Self(self.0 & !MARK | u64::from(mark))
    }

    pub fn mark(self) -> u8 {
        self.0 as u8
    }
}

/// The outputs that a collective asks for, by its definition.
pub(super) struct Wanted<'a> {
    recipe: &'a Recipe,
    chunk: usize,
    /// By segment of the inputs, and then by piece.
    sums: Vec<Symbol>,
}

impl<'a> Wanted<'a> {
    /// Sums follow the fixed tree: each host's ranks in their order, and then the hosts.
    pub fn new(recipe: &'a Recipe, layout: &HostLayout, chunk: usize, is_ordered: bool) -> Self {
        let sum = |cell: usize| {
            let (segment, piece) = (cell / chunk, cell % chunk);
            let term = |&rank: &usize| Symbol::inputs(rank, segment, piece..piece + 1).next().unwrap_or_default();
            let of_host = |host| Symbol::fold(layout.members(host).iter().map(term), is_ordered);
            let mut sums: Vec<_> = (0..layout.hosts()).map(of_host).collect();
            while sums.len() > 1 {
                sums = sums.chunks(SUM_RADIX).map(|terms| Symbol::fold(terms.iter().copied(), is_ordered)).collect();
            }
            sums[0].at(Stage::Final)
        };
        let shape = recipe.shape();
        let [segments, _] = shape.segments(recipe.root, recipe.root, layout.ranks());
        Self { recipe, chunk, sums: (0..if shape.reduces { segments * chunk } else { 0 }).map(sum).collect() }
    }

    /// The first of the pieces that `rank` is given for a segment of its output, from `first` on, that is wrong.
    pub fn mismatch(&self, rank: usize, segment: usize, first: usize, given: &[Symbol]) -> Option<usize> {
        let shape = self.recipe.shape();
        let taken = if shape.split_input { rank } else { 0 };
        let index = if shape.reduces {
            given.iter().zip(&self.sums[taken * self.chunk + first..]).position(|(given, wanted)| given != wanted)
        } else {
            let sender = if shape.only_root_sends { self.recipe.root } else { segment };
            given
                .iter()
                .zip(Symbol::inputs(sender, taken, first..self.chunk))
                .position(|(&given, wanted)| given != wanted)
        };
        index.map(|index| first + index)
    }
}
