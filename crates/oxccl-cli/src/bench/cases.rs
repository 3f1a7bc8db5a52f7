//! The cases of a run: every size of what the options name, or a seeded random choice.

use oxccl_core::raw::{DataType, Op};

use super::args::{Args, Registration};
use super::case::{Case, Kind};
use super::values::mix;

/// A random buffer starts fewer elements in than this.
const SHIFTS: usize = 16;
const LARGEST_GROUP: usize = 32;

/// One rank's cases. All ranks have the same, but for their shifts.
pub fn of(args: &Args, sizes: &[usize], rank: usize, ranks: usize) -> Vec<Case> {
    let first = Case::new(args.kind(), rank, ranks);
    if let Kind::Experts(_) = first.kind {
        // The default type is one that tokens never have.
        let types = if args.data_types == [DataType::F32] { &[DataType::Bf16] } else { &args.data_types[..] };
        let kind = Kind::Experts(args.experts.top_k * args.experts.hidden);
        let case = |data_type, &count| Case { kind, data_type, count, ..first };
        return types.iter().flat_map(|&it| args.experts.tokens.iter().map(move |count| case(it, count))).collect();
    }
    if let Some(count) = args.sweep {
        let draws = (0..count).map(|number| Draws(mix(mix(args.seed) ^ number as u64)));
        return draws.filter_map(|draws| draws.case(args, sizes, first)).collect();
    }
    let mut cases = Vec::new();
    for &kind in &args.kinds {
        for &data_type in if kind == Kind::Barrier { &[DataType::U8] } else { &args.data_types[..] } {
            for &op in args.ops(kind) {
                for root in args.roots(kind, ranks) {
                    let case = Case { kind, data_type, op, root, shifts: [args.shift; 2], group: args.group, ..first };
                    cases.extend(sizes.iter().map(|&bytes| case.sized(bytes)).map(|case| match case.count {
                        1.. if args.odd => Case { count: (case.count - 1) | 1, ..case },
                        _ => case,
                    }));
                }
            }
        }
    }
    // Neighbouring sizes can round to one count.
    cases.dedup();
    cases
}

/// The length of buffers that hold all of a rank's `cases` and their aligned neighbours. It is the same on all ranks.
pub fn room(args: &Args, cases: &[Case]) -> usize {
    let largest = cases.iter().filter(|case| !matches!(case.kind, Kind::Experts(_))).map(|case| case.aligned().bytes());
    largest.max().unwrap_or(0) + 8 * args.shift.max(SHIFTS)
}

/// The random numbers of one case.
struct Draws(u64);

impl Draws {
    fn below(&mut self, end: usize) -> usize {
        self.0 = mix(self.0);
        (self.0 % end as u64) as usize
    }

    fn among<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Nothing if the case is for another number of ranks than `first` has.
    fn case(mut self, args: &Args, sizes: &[usize], first: Case) -> Option<Case> {
        if args.part.is_some_and(|part| self.below(args.rank_counts.len().max(1)) != part) {
            return None;
        }
        let kind = self.among(&args.kinds);
        let (data_type, op): (DataType, Op) = (self.among(&args.data_types), self.among(args.ops(kind)));
        let root = if kind.collective().is_rooted() { self.below(first.ranks) } else { 0 };
        let group = if self.below(4) == 0 { 2 + self.below(LARGEST_GROUP - 1) } else { 1 };
        let case = Case { kind, data_type, op, root, group, in_place: self.among(kind.placements()), ..first };

        // Every order of magnitude is as likely.
        let [least, most] = [sizes[0], sizes[sizes.len() - 1]].map(|size| size.max(1) as f64);
        let bytes = least * (most / least).powf(self.below(1 << 20) as f64 / f64::from(1 << 20));
        let count = (bytes as usize / Case { count: 1, ..case }.bytes()).max(1);
        let count = if self.below(4) == 0 { 1 << count.ilog2() } else { count };

        let shifts = match self.below(3) {
            0 => [0; 2],
            // NCCL's windows need the same offsets on all ranks.
            way => {
                self.0 ^= if way == 1 || args.registration == Registration::Window { 0 } else { first.rank as u64 };
                [(); 2].map(|()| self.below(SHIFTS))
            }
        };
        Some(Case { count, shifts, ..case })
    }
}
