//! Trees of consecutive hosts, and which host holds what at each of their levels.
//!
//! A sum is made by the tree of radix [`SUM_RADIX`]: each node adds its children's sums in their order, and rounds to
//! the type that travels. Which host does that for a given piece is free, so all algorithms give the same bits.

use std::ops::Range;

/// How many children a node has in the tree that sums are made by.
pub const SUM_RADIX: usize = 16;

/// Consecutive hosts, in children of `span` hosts. The last child may have fewer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub hosts: Range<usize>,
    pub span: usize,
}

impl Node {
    pub fn children(&self) -> usize {
        self.hosts.len().div_ceil(self.span)
    }

    pub fn child(&self, index: usize) -> Range<usize> {
        let start = self.hosts.start + index * self.span;
        start..self.hosts.end.min(start + self.span)
    }

    pub fn child_of(&self, host: usize) -> usize {
        (host - self.hosts.start) / self.span
    }

    /// The host that holds, within a child, the pieces that `owner` holds within this node.
    pub fn delegate(&self, owner: usize, child: usize) -> usize {
        let child = self.child(child);
        child.start + (owner as isize - child.start as isize).rem_euclid(child.len() as isize) as usize
    }

    /// The owners whose delegate `host` is, itself included.
    pub fn delegators(&self, host: usize) -> impl Iterator<Item = usize> + use<> {
        let step = self.child(self.child_of(host)).len();
        (self.hosts.start + (host - self.hosts.start) % step..self.hosts.end).step_by(step)
    }
}

/// All hosts, under nodes of up to `radix` children.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tree {
    pub hosts: usize,
    pub radix: usize,
}

impl Tree {
    /// The hosts in a child of a node, for each level from the leaves up.
    fn spans(self) -> impl Iterator<Item = usize> + Clone {
        std::iter::successors(Some(1), move |span| Some(span * self.radix)).take_while(move |&span| span < self.hosts)
    }

    /// The nodes above a host, from the top. Every host has equally many.
    pub fn path(self, host: usize) -> Vec<Node> {
        let node = |span| {
            let start = host - host % (span * self.radix);
            Node { hosts: start..self.hosts.min(start + span * self.radix), span }
        };
        let mut path: Vec<_> = self.spans().map(node).collect();
        path.reverse();
        path
    }

    /// The first host's path and the last's, which between them have a node of every shape.
    pub fn extreme_paths(self) -> [Vec<Node>; 2] {
        [0, self.hosts - 1].map(|host| self.path(host))
    }

    /// The hosts in an order that makes what each holds, at any level of a full tree, one run.
    pub fn order(self) -> Vec<usize> {
        let mut hosts: Vec<_> = (0..self.hosts).collect();
        hosts.sort_by_cached_key(|host| self.spans().fold(0, |key, span| key * self.radix + host / span % self.radix));
        hosts
    }
}

/// The host to which `host` sends its partial sum when a whole allreduce goes up the tree. Host 0 is at the top.
pub fn tree_parent(hosts: usize, host: usize) -> Option<usize> {
    let path = Tree { hosts, radix: SUM_RADIX }.path(host);
    path.iter().rev().map(|node| node.hosts.start).find(|&first| first != host)
}
