//! Whole jobs in one thread, on the real logic of the root and of the ranks. A round delivers every message that was
//! sent in the one before.

use std::sync::Arc;
use std::time::Duration;

use super::history::{History, Sequence};
use super::node::{Message, Node, neighbours};
use crate::join::registry::{BRANCHES, Registration, Registry};
use crate::peer_table::{Endpoint, PeerTable};
use crate::set_up::Claim;
use crate::{Failure, FailureKind, Member, encode};

pub(crate) fn registration(rank: usize, size: usize) -> Registration {
    let host = rank as u64 / 8;
    let member = Member { host: format!("node{host}"), pid: rank as u32, process: rank as u128, ..Member::default() };
    let endpoint = Endpoint { host, addresses: vec![([10, 0, 0, 1], 1).into()], token: rank as u64 };
    let claim = Claim { rank, size, version: "1".into(), host_id: None, member, world_rank: rank };
    Registration { claim, machine: host, endpoint: Ok(endpoint) }
}

pub(crate) struct Job {
    pub nodes: Vec<Node>,
    pub histories: Vec<Arc<[History; 3]>>,
    /// They neither send nor receive.
    stopped: Vec<usize>,
    /// The hops from the root to the farthest rank, and the most ranks attached to one.
    tree: [usize; 2],
    /// The most messages that one rank has sent.
    busiest: usize,
}

impl Job {
    /// Ranks arrive in a random order.
    pub fn new(size: usize) -> Self {
        let (mut order, mut registry) = (Vec::from_iter(0..size), Registry::default());
        fastrand::Rng::with_seed(size as u64).shuffle(&mut order);
        let (mut depths, mut children) = (vec![0; size], vec![0; size]);
        for rank in order {
            assert_eq!(registry.peer_table(), None);
            let parent = registry.register(registration(rank, size), Duration::ZERO).unwrap().map(|parent| parent.rank);
            depths[rank] = 1 + parent.map_or(0, |parent| depths[parent]);
            parent.into_iter().for_each(|parent| children[parent] += 1);
            registry.attached();
        }
        assert_eq!(depths.iter().filter(|&&depth| depth == 1).count(), 1, "the root keeps one connection");
        let peer_table = Arc::new(registry.peer_table().unwrap());
        assert!(encode(&*peer_table).len() <= size * PeerTable::BYTES_FOR_A_RANK);
        assert!((0..size).all(|rank| peer_table.members[rank].pid == rank as u32));

        let histories: Vec<_> = (0..size).map(|_| Arc::new([4; 3].map(History::new))).collect();
        let node = |rank: usize| {
            let mut node = Node::new(rank, peer_table.clone(), histories[rank].clone());
            neighbours(rank, size).into_iter().for_each(|peer| node.link(peer));
            node
        };
        let tree = [depths, children].map(|values| values.into_iter().max().unwrap());
        Self { nodes: (0..size).map(node).collect(), histories, stopped: Vec::new(), tree, busiest: 0 }
    }

    /// Runs until nothing more is sent, and gives the number of rounds.
    fn settle(&mut self) -> usize {
        let (mut sent, mut rounds) = (vec![0; self.nodes.len()], 0);
        loop {
            let mut flying: Vec<(usize, usize, Message)> = Vec::new();
            for (rank, node) in self.nodes.iter_mut().enumerate().filter(|(rank, _)| !self.stopped.contains(rank)) {
                node.tell_queries();
                sent[rank] += node.outbox.len();
                flying
                    .extend(std::mem::take(&mut node.outbox).into_iter().map(|(peer, message)| (rank, peer, message)));
            }
            if flying.is_empty() {
                self.busiest = sent.into_iter().max().unwrap();
                return rounds;
            }
            for (rank, peer, message) in flying {
                assert!(self.nodes[peer].linked.contains(&rank));
                self.nodes[peer].receive(rank, message);
            }
            rounds += 1;
        }
    }
}

#[test]
fn set_up_and_failure_of_16384_ranks_take_logarithmic_rounds_and_state() {
    const LOG: usize = 14;
    let mut job = Job::new(1 << LOG);
    assert_eq!(job.tree, [LOG / 2 + 1, BRANCHES]);
    assert!(job.nodes.iter().all(|node| node.linked.len() == 2 * LOG - 1));

    job.nodes.iter_mut().for_each(|node| node.start("barrier", None));
    assert_eq!((job.settle(), job.busiest), (LOG, LOG));
    assert!(job.nodes.iter_mut().all(|node| node.gather.finish() == Some(Vec::new())));

    // All but one of the first witness's neighbours are stopped.
    job.stopped = neighbours(77, 1 << LOG).into_iter().skip(1).collect();
    let failure = Failure::new(FailureKind::Remote, vec![78], "");
    job.nodes[77].fail(failure.clone());
    assert!(job.settle() <= LOG && job.busiest < 2 * LOG);
    assert!(job.nodes.iter().all(|node| node.failure.as_ref() == Some(&failure)));
}

#[test]
fn an_all_gather_of_any_size_gives_each_value_once() {
    for size in (2..20).chain([127, 128, 129, 600]) {
        let (mut job, value) = (Job::new(size), |rank: usize| encode(&rank));
        job.nodes.iter_mut().enumerate().for_each(|(rank, node)| node.start("gather", Some(value(rank))));
        assert_eq!(job.settle(), size.next_power_of_two().ilog2() as usize);
        let expected = Some(Vec::from_iter((0..size).map(value)));
        assert!(job.nodes.iter_mut().all(|node| node.gather.finish() == expected), "{size} ranks");
    }
}

#[test]
fn a_query_finds_the_late_the_stopped_and_the_odd() {
    let mut job = Job::new(300);
    for rank in (0..300).filter(|&rank| rank != 200) {
        job.histories[rank][Sequence::Gpu as usize].record(5, if rank < 20 { 100 + rank as u64 } else { 1 });
    }
    job.stopped = vec![41];
    [90, 30].into_iter().for_each(|rank| job.nodes[rank].ask(Sequence::Gpu, 5));
    assert!(job.settle() <= 2 * 9);
    let [first, second] = [30, 90].map(|rank| job.nodes[rank].arrivals(Sequence::Gpu, 5).unwrap());
    assert_eq!((&first.missing[..], first.is_speaker, second.is_speaker), (&[41, 200][..], true, false));
    assert_eq!(first.calls.iter().filter(|&&(_, call)| call == 1).count(), 278);
    assert!(first.calls.contains(&(0, 100)));
}

#[test]
fn the_root_refuses_a_crowded_host_and_one_out_of_reach() {
    let first_refusal = |change: fn(usize, &mut Endpoint)| {
        let mut registry = Registry::default();
        let refusal = (0..100).find_map(|rank| {
            let mut registration = registration(rank, 100);
            change(rank, registration.endpoint.as_mut().unwrap());
            registry.register(registration, Duration::ZERO).err()
        });
        assert!(!registry.is_spent(Duration::from_secs(1)) && registry.is_spent(Duration::from_secs(60)));
        refusal.unwrap()
    };
    let crowded = first_refusal(|_, endpoint| endpoint.host = 0);
    assert!(crowded.ranks == [64] && crowded.message.contains("a host takes 64"), "{crowded}");
    let lonely = first_refusal(|rank, endpoint| {
        if rank == 2 {
            endpoint.addresses = vec![([127, 0, 0, 1], 1).into()];
        }
    });
    assert!(lonely.ranks == [2] && lonely.message.contains("only loopback"), "{lonely}");
}
