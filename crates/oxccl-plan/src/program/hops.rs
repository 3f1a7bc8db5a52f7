//! A lane between hosts: the leaders bring each piece to the host that owns it, and spread it from there.

use smallvec::{SmallVec, smallvec};

use super::build::{Builder, FIRST_HOP, Signal};
use super::lane::Lane;
use super::recipe::held_within;
use super::steps::{Fold, Place, Places};
use super::tree::{Node, SUM_RADIX};
use crate::{Collective, NetworkAlgorithm};

/// Most messages have a single piece.
type Positions = SmallVec<[usize; 2]>;

/// The pieces that a message has between this host and another.
struct Message {
    host: usize,
    positions: Positions,
}

/// This host's dealings within one node of the tree.
struct Level {
    node: Node,
    /// What this host holds within its own child, and another host owns within the node.
    with_owners: Vec<Message>,
    /// What this host owns within the node, and its delegate in each other child holds there.
    with_delegates: Vec<Message>,
    /// The pieces that it owns within the node.
    owned: Positions,
    /// Where the node's inbox starts, and the pieces in each child's slot of it.
    inbox: usize,
    slot: usize,
}

impl Lane<'_, '_> {
    pub fn cross_hosts(&mut self) {
        let (shape, recipe) = (self.shape, self.program.recipe);
        let (is_ring, levels) = (recipe.algorithm == NetworkAlgorithm::Ring, self.levels());
        if shape.reduces && is_ring {
            self.reduce_in_ring();
        } else if shape.reduces {
            levels.iter().enumerate().rev().for_each(|(depth, level)| self.reduce(level, depth == 0));
        } else if shape.only_root_sends && !recipe.flows_whole() {
            for level in levels.iter().rev() {
                let [sent, received] = self.on_way_of_root(level);
                self.forward(Signal::ToOwner, sent, received);
            }
        }
        if shape.only_root_receives && !recipe.flows_whole() {
            for level in &levels {
                let [received, sent] = self.on_way_of_root(level);
                self.forward(Signal::FromOwner, sent, received);
            }
        } else if self.spreads() && is_ring {
            self.spread_in_ring();
        } else if self.spreads() {
            for level in &levels {
                // Pieces that were scattered from a root need not go back the way that they came.
                let lacks = |host| !(shape.only_root_sends && self.is_by_root(&level.node, host));
                let sent: Vec<_> = level.with_delegates.iter().filter(|message| lacks(message.host)).collect();
                let received = if lacks(self.program.host) { &level.with_owners[..] } else { &[] };
                self.forward(Signal::FromOwner, sent, received);
            }
        }
    }

    /// Whether every host is sent the pieces that it does not own.
    fn spreads(&self) -> bool {
        let recipe = self.program.recipe;
        let all_own_all = (recipe.collective, recipe.algorithm) == (Collective::AllReduce, NetworkAlgorithm::OneShot);
        !(self.shape.only_root_receives || self.shape.split_input || all_own_all)
    }

    /// From the top of the tree.
    fn levels(&self) -> Vec<Level> {
        let Builder { recipe, layout, host, .. } = *self.program;
        let (path, growth) = (recipe.tree(layout.hosts()).path(host), usize::from(recipe.growth));
        let (mut inbox, mut slot) = (self.cut.room.inbox, self.cut.room.block);
        let level = |(depth, node): (usize, &Node)| {
            let owned_by = |owner| {
                let mut positions = Positions::new();
                self.find_owned(&path[..depth], owner, &mut positions);
                positions.sort_unstable();
                positions
            };
            let (own_child, children, owned) = (node.child_of(host), node.children(), owned_by(host));
            // Starting after this host keeps the hosts from all sending to the same one at once.
            let owners = node.delegators(host).filter(|&owner| owner > host);
            let owners = owners.chain(node.delegators(host).take_while(|&owner| owner < host));
            let delegates = (1..children).map(|distance| node.delegate(host, (own_child + distance) % children));
            let [mut with_owners, mut with_delegates]: [Vec<_>; 2] = [
                owners.map(|host| Message { host, positions: owned_by(host) }).collect(),
                delegates.map(|host| Message { host, positions: owned.clone() }).collect(),
            ];
            for messages in [&mut with_owners, &mut with_delegates] {
                messages.retain(|message| !message.positions.is_empty());
            }
            let level = Level { node: node.clone(), with_owners, with_delegates, owned, inbox, slot };
            if children > 1 {
                inbox += children * slot * growth;
                slot = held_within(node.child(own_child).len(), node.hosts.len(), slot, self.cut.room.whole);
            }
            level
        };
        path.iter().enumerate().map(level).collect()
    }

    /// The pieces that `owner` owns within the node below `above`.
    fn find_owned(&self, above: &[Node], owner: usize, positions: &mut Positions) {
        match above.split_last() {
            None => positions.extend(self.cut.blocks[owner].clone()),
            Some((parent, above)) => parent.delegators(owner).for_each(|it| self.find_owned(above, it, positions)),
        }
    }

    /// Whether a host of `node` is in the same child as the root.
    fn is_by_root(&self, node: &Node, host: usize) -> bool {
        node.child(node.child_of(host)).contains(&self.root_host)
    }

    /// The messages of a level that lead away from the root's child: those with owners, and those with delegates.
    fn on_way_of_root<'l>(&self, level: &'l Level) -> [Vec<&'l Message>; 2] {
        let is_by_root = |host| self.is_by_root(&level.node, host);
        [
            level.with_owners.iter().filter(|_| is_by_root(self.program.host)).collect(),
            level.with_delegates.iter().filter(|message| is_by_root(message.host)).collect(),
        ]
    }

    /// Sends pieces to `host`, each to the offset that `offset_of` gives for its number in the message and its position.
    fn send(&mut self, message: &Message, signal: (Signal, usize), offset_of: impl Fn(usize, usize) -> usize) {
        let is_partial = self.shape.reduces && matches!(signal.0, Signal::ToOwner);
        let pieces = if is_partial { self.program.recipe.growth.into() } else { 1 };
        let (peer, start) = (self.leader(message.host), self.net_start(message.host));
        for (number, &position) in message.positions.iter().enumerate() {
            let (piece, mut source) =
                (self.pieces(position..position + 1), self.held[position].expect("the piece has come"));
            let Builder { variant, local, .. } = *self.program;
            let is_own_input = matches!(source, Place::Input { rank, .. } if usize::from(rank) == local);
            let can_be_put = matches!(source, Place::Net(_)) || is_own_input && variant.puts_input;
            if !can_be_put {
                let staged = if is_partial { self.partial(position) } else { self.result(position) };
                if !std::mem::replace(&mut self.is_staged[position], true) {
                    self.program.add_copy(FIRST_HOP, piece.clone(), source, staged);
                }
                source = staged;
            }
            let to = (start + offset_of(number, position)) as u32;
            self.program.add_put(self.now, peer, source, [piece.start, pieces, to]);
        }
        let signal = self.program.signal(self.led_before(message.host), signal.0, signal.1);
        self.program.end_message(self.now, peer, signal);
    }

    fn await_message(&mut self, host: usize, (kind, index): (Signal, usize)) {
        let signal = self.program.signal(self.led_before(self.program.host), kind, index);
        self.program.add_wait(self.now, self.leader(host), signal);
    }

    fn result(&self, position: usize) -> Place {
        self.own_net(self.cut.room.results + position)
    }

    /// Notes that finished pieces have come.
    fn take_results(&mut self, positions: impl Iterator<Item = usize>) {
        let mut positions = positions.peekable();
        while let Some(start) = positions.next() {
            let mut run = start..start + 1;
            while self.shape.has_one_result() && positions.next_if_eq(&run.end).is_some() {
                run.end += 1;
            }
            self.hold(run, self.result(start), true);
        }
    }

    /// One hop of finished pieces.
    fn forward<'m>(
        &mut self,
        kind: Signal,
        sent: impl IntoIterator<Item = &'m Message>,
        received: impl IntoIterator<Item = &'m Message, IntoIter: Clone>,
    ) {
        let (host, results) = (self.program.host, self.cut.room.results);
        sent.into_iter().for_each(|message| self.send(message, (kind, host), |_, position| results + position));
        self.now += 2;
        let received = received.into_iter();
        received.clone().for_each(|message| self.await_message(message.host, (kind, message.host)));
        self.take_results(received.flat_map(|message| message.positions.iter().copied()));
    }

    /// One hop of partial results, which their owners add in the order of the node's children.
    fn reduce(&mut self, level: &Level, is_final: bool) {
        let (host, growth, node) = (self.program.host, usize::from(self.program.recipe.growth), &level.node);
        let slot_of = |child: usize, number: usize| level.inbox + (child * level.slot + number) * growth;
        for message in &level.with_owners {
            self.send(message, (Signal::ToOwner, host), |number, _| slot_of(node.child_of(host), number));
        }
        self.now += 2;
        level.with_delegates.iter().for_each(|it| self.await_message(it.host, (Signal::ToOwner, it.host)));
        if node.children() == 1 {
            return;
        }
        let start = self.now;
        for (number, &position) in level.owned.iter().enumerate() {
            let mut sources: Places = (0..node.children()).map(|child| self.own_net(slot_of(child, number))).collect();
            sources[node.child_of(host)] = self.held[position].expect("the piece has come");
            // With more children than the tree of sums allows, this host evaluates that tree by itself.
            let mut span = 1;
            self.now = start;
            while sources.len() > SUM_RADIX {
                let add = |(group, terms): (usize, &[Place])| {
                    let sum = self.own_net(slot_of(group * span * SUM_RADIX, number));
                    self.fold(position, terms.into(), false, smallvec![sum]);
                    sum
                };
                sources = sources.chunks(SUM_RADIX).enumerate().map(add).collect();
                (span, self.now) = (span * SUM_RADIX, self.now + 2);
            }
            self.finish_fold(position, sources, is_final);
        }
        // Hosts without a piece keep step with the others.
        let nested = std::iter::successors(Some(node.children()), |terms| Some(terms.div_ceil(SUM_RADIX)));
        self.now = start + 2 * nested.take_while(|&terms| terms > SUM_RADIX).count();
    }

    fn fold(&mut self, position: usize, sources: Places, is_final: bool, to: Places) {
        let fold = Fold { reads_inputs: false, continues: false, is_final };
        self.program.add_move(self.now, self.pieces(position..position + 1), Some(fold), sources, to);
    }

    fn finish_fold(&mut self, position: usize, sources: Places, is_final: bool) {
        let kept = if is_final { self.result(position) } else { self.partial(position) };
        let goes_on =
            !is_final || self.spreads() || self.shape.only_root_receives && self.program.host != self.root_host;
        let mut to = Places::from_iter(goes_on.then_some(kept));
        to.extend(if is_final { self.deliveries(position) } else { Places::new() });
        self.fold(position, sources, is_final, to);
        self.held[position] = Some(kept);
    }

    /// The message of one hop of a ring: the block of the host `distance` before this one, with the host `peer` after it.
    fn ring_message(&self, distance: usize, peer: usize) -> Option<Message> {
        let (host, hosts) = (self.program.host, self.cut.blocks.len());
        let block = self.cut.blocks[(host + hosts - distance) % hosts].clone();
        (!block.is_empty()).then(|| Message { host: (host + peer) % hosts, positions: block.collect() })
    }

    fn reduce_in_ring(&mut self) {
        let (hosts, inbox) = (self.cut.blocks.len(), self.cut.room.inbox);
        for hop in 1..hosts {
            if let Some(message) = self.ring_message(hop, 1) {
                self.send(&message, (Signal::ToOwner, hop), |_, position| inbox + position);
            }
            self.now += 2;
            let Some(message) = self.ring_message(hop + 1, hosts - 1) else { continue };
            self.await_message(message.host, (Signal::ToOwner, hop));
            for position in message.positions {
                let sources =
                    smallvec![self.own_net(inbox + position), self.held[position].expect("the piece has come")];
                self.finish_fold(position, sources, hop + 1 == hosts);
            }
        }
    }

    fn spread_in_ring(&mut self) {
        let (hosts, results) = (self.cut.blocks.len(), self.cut.room.results);
        let (own, root) = (self.program.host, self.shape.only_root_sends.then_some(self.root_host));
        for hop in 1..hosts {
            if let Some(message) = self.ring_message(hop - 1, 1).filter(|it| Some(it.host) != root) {
                self.send(&message, (Signal::FromOwner, hop), |_, position| results + position);
            }
            self.now += 2;
            let Some(message) = self.ring_message(hop, hosts - 1).filter(|_| Some(own) != root) else { continue };
            self.await_message(message.host, (Signal::FromOwner, hop));
            self.take_results(message.positions.into_iter());
        }
    }
}
