//! What a recipe sends between hosts. It takes the hosts' blocks for equal, which they need not be.

use crate::program::{Node, Recipe};
use crate::{Collective, NetworkAlgorithm};

/// The work of the busiest leader. Volumes are multiples of all the data in its lanes.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    /// Hops that follow one another.
    pub hops: f64,
    pub messages: f64,
    /// What passes its NIC in one direction.
    pub load: f64,
    /// What it reduces of that.
    pub reduced: f64,
}

impl Traffic {
    fn then(self, next: Self) -> Self {
        Self {
            hops: self.hops + next.hops,
            messages: self.messages + next.messages,
            load: self.load + next.load,
            reduced: self.reduced + next.reduced,
        }
    }

    pub fn of(recipe: &Recipe, hosts: usize) -> Self {
        let (shape, peers) = (recipe.shape(), (hosts - 1) as f64);
        let barrier = Self::through(Recipe { algorithm: NetworkAlgorithm::Tree, is_ordered: true, ..*recipe }, hosts);
        if !recipe.has_data() {
            return Self { load: 0.0, ..barrier };
        }
        let through_tree = Self::through(*recipe, hosts);
        let one_way = match recipe.algorithm {
            NetworkAlgorithm::Ring => Self { hops: peers, messages: peers, ..through_tree },
            _ => through_tree,
        };
        let load = one_way.load * f64::from(recipe.growth);
        let summing = Self { load, reduced: load, ..one_way };
        let traffic = match recipe.collective {
            Collective::AllReduce if recipe.algorithm != NetworkAlgorithm::OneShot => summing.then(one_way),
            Collective::Reduce if !recipe.flows_whole() => summing.then(through_tree),
            // The root sends its own block in both halves, and a block of every other host's in the first.
            Collective::Broadcast if !recipe.flows_whole() => through_tree.then(one_way),
            _ if shape.reduces => summing,
            _ => one_way,
        };
        match shape.is_rooted() {
            true => {
                Self { hops: traffic.hops.max(barrier.hops), messages: traffic.messages + barrier.messages, ..traffic }
            }
            false => traffic,
        }
    }

    /// One pass over the levels of the recipe's tree.
    fn through(recipe: Recipe, hosts: usize) -> Self {
        let along = |path: Vec<Node>, host| {
            // The blocks that the busiest host holds below the node.
            let (mut held, mut traffic) = (1, Self::default());
            for node in path.iter().filter(|node| node.children() > 1) {
                let (others, child) = (node.children() - 1, node.child(node.child_of(host)).len());
                let owners = node.hosts.len().div_ceil(child);
                let (messages, load) = match recipe.flows_whole() {
                    true => (others, others as f64),
                    false => {
                        (others.max(owners - 1), (others.max(owners - 1) * held).min(hosts - 1) as f64 / hosts as f64)
                    }
                };
                traffic = traffic.then(Self { hops: 1.0, messages: messages as f64, load, reduced: 0.0 });
                held = (held * owners).min(hosts);
            }
            traffic
        };
        let [first, last] = recipe.tree(hosts).extreme_paths();
        let [first, last] = [along(first, 0), along(last, hosts - 1)];
        Self { messages: first.messages.max(last.messages), load: first.load.max(last.load), ..first }
    }
}
