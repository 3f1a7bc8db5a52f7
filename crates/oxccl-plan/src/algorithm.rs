//! The algorithms between hosts, and the override by name.

use std::fmt;
use std::str::FromStr;

use crate::{Collective, PlanError, Shape};

/// How a lane's leaders exchange data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NetworkAlgorithm {
    /// Each host talks to its two neighbours. Its order differs by piece, so it serves no sum or product of floats.
    Ring,
    /// All of the data goes up a tree of the hosts, or down it, or both.
    Tree,
    /// At each level of a tree, a host keeps a part of what it holds and gives the rest to partners in the other branches.
    HalvingDoubling,
    /// Each host talks to every other.
    Direct,
    /// As [`Self::Direct`], but in one hop: every receiving host gets all of the data, and adds for itself.
    OneShot,
}

impl NetworkAlgorithm {
    /// Every algorithm. Of two that cost the same, the earlier is chosen.
    pub const ALL: [Self; 5] = [Self::Ring, Self::Tree, Self::HalvingDoubling, Self::Direct, Self::OneShot];

    /// The name used in messages and settings.
    pub const fn name(self) -> &'static str {
        ["ring", "tree", "halving-doubling", "direct", "one-shot"][self as usize]
    }

    /// Whether it has programs for a collective, whose reduction may have to follow the fixed tree.
    pub fn serves(self, collective: Collective, is_ordered: bool) -> bool {
        let shape = Shape::of(collective);
        match self {
            Self::Direct => true,
            _ if collective == Collective::AllToAll => false,
            Self::HalvingDoubling => true,
            Self::Ring => !is_ordered && (shape.has_one_result() || !shape.is_rooted()),
            Self::Tree | Self::OneShot => shape.has_one_result(),
        }
    }
}

impl fmt::Display for NetworkAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The algorithms that a user allows, written as for `NCCL_ALGO`: `ring,tree`, `^tree` or `ring;allreduce:tree`.
///
/// The default allows all. Where no allowed algorithm serves a collective, the filter does not apply to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AlgorithmFilter {
    /// The last rule that applies to a collective counts.
    rules: Vec<(Option<Collective>, Vec<NetworkAlgorithm>)>,
    /// What each rule says of GIN.
    gin: Vec<GinWish>,
    /// Whether each names NVLS.
    nvls: Vec<bool>,
}

/// What a user says of a collective over GIN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GinWish {
    /// A list leaves it out, or has it after `^`.
    Excluded,
    /// It is used where it is cheaper.
    Allowed,
    /// A list names it.
    Forced,
}

/// NCCL's other algorithms, which job scripts name and which match none of these.
const NCCL_ONLY: [&str; 6] = ["collnet", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat"];
const GIN: &str = "gin";

impl AlgorithmFilter {
    /// Whether the planner may choose `algorithm` for `collective`. It may always choose at least one.
    pub fn allows(&self, collective: Collective, is_ordered: bool, algorithm: NetworkAlgorithm) -> bool {
        let rule = self.rules.iter().rfind(|(only, _)| only.is_none_or(|only| only == collective));
        let usable = rule.filter(|(_, allowed)| allowed.iter().any(|other| other.serves(collective, is_ordered)));
        algorithm.serves(collective, is_ordered) && usable.is_none_or(|(_, allowed)| allowed.contains(&algorithm))
    }

    /// What the user says of `collective` over GIN, which has a kernel of its own.
    pub fn gin(&self, collective: Collective) -> GinWish {
        self.rule_for(collective).map_or(GinWish::Allowed, |rule| self.gin[rule])
    }

    /// Whether the user asks for NVSwitch to make the sums of `collective`.
    pub fn names_nvls(&self, collective: Collective) -> bool {
        self.rule_for(collective).is_some_and(|rule| self.nvls[rule])
    }

    fn rule_for(&self, collective: Collective) -> Option<usize> {
        self.rules.iter().rposition(|(only, _)| only.is_none_or(|only| only == collective))
    }
}

impl FromStr for AlgorithmFilter {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let texts = text.split(';').filter(|rule| !rule.trim().is_empty());
        let lists = texts.clone().map(|rule| rule.rsplit(':').next().unwrap_or_default().trim());
        let gin = lists.clone().map(gin_in).collect();
        let names_nvls = |list: &str| !list.starts_with('^') && list.split(',').any(|name| folded(name) == "nvls");
        let nvls = lists.map(names_nvls).collect();
        let rules = texts.map(|rule| match rule.split_once(':') {
            Some((collective, list)) => Ok((Some(collective_named(collective)?), algorithms_listed(list)?)),
            None => Ok((None, algorithms_listed(rule)?)),
        });
        Ok(Self { rules: rules.collect::<Result<_, _>>()?, gin, nvls })
    }
}

fn folded(name: &str) -> String {
    name.trim().replace(['-', '_'], "").to_ascii_lowercase()
}

fn gin_in(list: &str) -> GinWish {
    let excluded = list.strip_prefix('^');
    match (excluded.is_some(), excluded.unwrap_or(list).split(',').any(|name| folded(name) == GIN)) {
        (false, true) => GinWish::Forced,
        (true, false) => GinWish::Allowed,
        _ => GinWish::Excluded,
    }
}

fn collective_named(name: &str) -> Result<Collective, PlanError> {
    let found = Collective::ALL.iter().copied().find(|collective| folded(collective.name()) == folded(name));
    found.ok_or_else(|| PlanError(format!("{:?} is not a collective, such as allreduce", name.trim())))
}

fn algorithms_listed(list: &str) -> Result<Vec<NetworkAlgorithm>, PlanError> {
    let excluded = list.trim().strip_prefix('^');
    let mut named = Vec::new();
    for name in excluded.unwrap_or(list).split(',').filter(|name| !name.is_empty()) {
        let found = NetworkAlgorithm::ALL.into_iter().find(|algorithm| folded(algorithm.name()) == folded(name));
        if found.is_none() && folded(name) != GIN && !NCCL_ONLY.contains(&folded(name).as_str()) {
            let known = NetworkAlgorithm::ALL.map(NetworkAlgorithm::name).join(", ");
            return Err(PlanError(format!("unknown algorithm {:?}; the algorithms are {known}, {GIN}", name.trim())));
        }
        named.extend(found);
    }
    Ok(NetworkAlgorithm::ALL.into_iter().filter(|algorithm| named.contains(algorithm) != excluded.is_some()).collect())
}
