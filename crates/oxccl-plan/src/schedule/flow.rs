//! What a collective asks of the links, and one way to give it.

use crate::RankSet;
use crate::program::Recipe;

/// One segment's way from the inputs to the outputs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// The rank whose input is copied. Without one, all ranks' inputs are reduced.
    pub source: Option<usize>,
    pub receivers: RankSet,
    /// Its number in an input, and in an output.
    pub segments: [u32; 2],
}

impl Demand {
    pub fn all_of(recipe: &Recipe, ranks: usize) -> Vec<Self> {
        let shape = recipe.shape();
        let takers = |only_root| if only_root { RankSet::only(recipe.root) } else { RankSet::all(ranks) };
        let sources: Vec<_> = match shape.reduces {
            true => vec![None],
            false => takers(shape.only_root_sends).iter().map(Some).collect(),
        };
        let receivers = takers(shape.only_root_receives);
        let targets: Vec<_> = match shape.split_input {
            true => receivers.iter().map(|rank| (RankSet::only(rank), rank as u32)).collect(),
            false => vec![(receivers, 0)],
        };
        let demands = sources.into_iter().flat_map(|source| {
            let output = source.filter(|_| shape.split_output).unwrap_or(0) as u32;
            targets.iter().map(move |&(receivers, input)| Self { source, receivers, segments: [input, output] })
        });
        demands.collect()
    }
}

/// The hops of one piece of a demand.
///
/// A reduction adds one input after another, in rank order if that bears on its bits. So inputs travel unreduced to the
/// rank that adds them, and where the next input is added elsewhere, the running sum goes there, in the wide type.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Flow {
    /// For each input in the order of the sum, the ranks that it passes: from its own to the one that adds it.
    pub inputs: Vec<Vec<usize>>,
    /// The hops of the result, each from a rank that has it by then.
    pub spread: Vec<[usize; 2]>,
}

impl Flow {
    /// The runs of consecutive inputs that one rank adds, each with that rank.
    pub fn folds(&self) -> impl DoubleEndedIterator<Item = (usize, &[Vec<usize>])> + Clone {
        self.inputs.chunk_by(|a, b| a.last() == b.last()).map(|paths| (paths[0][paths[0].len() - 1], paths))
    }

    /// The hops of the running sum.
    pub fn partials(&self) -> impl Iterator<Item = [usize; 2]> {
        self.folds().zip(self.folds().skip(1)).map(|((from, _), (to, _))| [from, to])
    }

    /// All hops in the call's own type.
    pub fn hops(&self) -> impl Iterator<Item = [usize; 2]> {
        let inputs = self.inputs.iter().flat_map(|path| path.windows(2)).map(|hop| [hop[0], hop[1]]);
        inputs.chain(self.spread.iter().copied())
    }
}
