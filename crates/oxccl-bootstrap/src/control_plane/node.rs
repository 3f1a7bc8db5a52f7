//! One rank's part in the control plane's protocol. Messages and ticks go in and messages come out; there is no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::gather::{Gather, GatherError, Part};
use super::history::{History, Sequence};
use super::query::{Arrivals, Query, UNKNOWN};
use crate::peer_table::PeerTable;
use crate::{ControlBlock, Failure, FailureKind};

/// How many of its last calls a rank tells its neighbours.
const CALLS_TOLD: usize = 16;
/// How many queries of a sequence a rank keeps up: those with the highest numbers.
const MAX_QUERIES: usize = 4;
/// How many unread notes a rank keeps.
const MAX_NOTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// The caller's first: it has taken the connection on, and will not close it without a goodbye.
    Ready,
    Part(Part),
    /// Numbers and calls, newest first.
    Calls(Sequence, Vec<(u64, u64)>),
    Query(Query),
    Failed(Failure),
    Goodbye,
    Note(Vec<u8>),
    /// The sender's part in the next step of its rack.
    Post(Vec<u8>),
    Count(u16, u64),
}

/// A collective that this rank and another started as different calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Mismatch {
    pub number: u64,
    pub own: u64,
    pub peer: usize,
    pub theirs: u64,
}

/// The ranks at a distance of a power of two. News reaches all in a logarithmic number of hops, by many ways.
pub(crate) fn neighbours(rank: usize, size: usize) -> BTreeSet<usize> {
    above(rank, size).flat_map(|peer| [peer, (2 * rank + size - peer) % size]).collect()
}

/// The neighbours that a rank calls. The others call it.
pub(crate) fn above(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    (0..).map(|hop| 1 << hop).take_while(move |&distance| distance < size).map(move |distance| (rank + distance) % size)
}

pub(crate) struct Node {
    rank: usize,
    peer_table: Arc<PeerTable>,
    histories: Arc<[History; 3]>,
    /// The ranks with a connection that is up.
    pub linked: BTreeSet<usize>,
    pub departed: BTreeSet<usize>,
    pub outbox: Vec<(usize, Message)>,
    pub gather: Gather,
    pub failure: Option<Failure>,
    pub mismatch: Option<Mismatch>,
    pub notes: Vec<Vec<u8>>,
    /// From the ranks of this one's rack: their posts that are unread, oldest first, and their counts.
    pub posts: BTreeMap<usize, Vec<Vec<u8>>>,
    pub counts: BTreeMap<(usize, u16), u64>,
    /// The number of the last call that neighbours were told of, in each sequence.
    told: [Option<u64>; 3],
    heard: BTreeMap<(Sequence, usize), Vec<(u64, u64)>>,
    /// Each with what peers were last told of it.
    queries: BTreeMap<(Sequence, u64), (Query, Option<Query>)>,
}

impl Node {
    pub fn new(rank: usize, peer_table: Arc<PeerTable>, histories: Arc<[History; 3]>) -> Self {
        Self {
            rank,
            gather: Gather::new(rank, peer_table.members.len()),
            peer_table,
            histories,
            linked: BTreeSet::new(),
            departed: BTreeSet::new(),
            outbox: Vec::new(),
            failure: None,
            mismatch: None,
            notes: Vec::new(),
            posts: BTreeMap::new(),
            counts: BTreeMap::new(),
            told: [None; 3],
            heard: BTreeMap::new(),
            queries: BTreeMap::new(),
        }
    }

    fn size(&self) -> usize {
        self.peer_table.members.len()
    }

    fn tell_all(&mut self, message: &Message) {
        self.outbox.extend(self.linked.iter().map(|&peer| (peer, message.clone())));
    }

    pub fn link(&mut self, peer: usize) {
        self.linked.insert(peer);
        self.queries.values_mut().for_each(|(_, told)| *told = None);
        self.outbox.extend(self.failure.clone().map(|failure| (peer, Message::Failed(failure))));
    }

    /// `peer` has said goodbye, or is no longer there.
    pub fn depart(&mut self, peer: usize) {
        self.linked.remove(&peer);
        self.departed.insert(peer);
        self.advance();
    }

    /// Tells every peer, unless there has been a failure before.
    pub fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            let failure = failure.clipped();
            self.tell_all(&Message::Failed(failure.clone()));
            self.failure = Some(failure);
        }
    }

    pub fn receive(&mut self, peer: usize, message: Message) {
        let size = self.size();
        match message {
            Message::Ready => self.link(peer),
            Message::Goodbye => self.depart(peer),
            _ if self.failure.is_some() => {}
            Message::Part(part) => match self.gather.receive(peer, part) {
                Ok(()) => self.advance(),
                Err(error) => self.fail_gather(error),
            },
            Message::Calls(sequence, calls) if calls.len() <= CALLS_TOLD => {
                self.heard.insert((sequence, peer), calls);
                self.compare();
            }
            Message::Query(query) if query.is_well_formed(size) => self.merge(query),
            Message::Note(note) if note.len() <= ControlBlock::MAX_NOTE => {
                self.notes.extend((self.notes.len() < MAX_NOTES).then_some(note));
            }
            // No peer can be more than one step ahead.
            Message::Post(post) if self.posts.get(&peer).is_none_or(|posts| posts.len() < 2) => {
                self.posts.entry(peer).or_default().push(post);
            }
            Message::Count(key, count) => {
                let known = self.counts.entry((peer, key)).or_default();
                *known = count.max(*known);
            }
            Message::Failed(failure) if failure.ranks.iter().all(|&rank| rank < size) => self.fail(failure),
            _ => self.fail(self.peer_table.junk_from(peer)),
        }
    }

    /// Starts an all-gather, or without a value a barrier.
    pub fn start(&mut self, title: &str, value: Option<Vec<u8>>) {
        let first = self.gather.start(title, value);
        self.histories[Sequence::Control as usize].record(self.gather.round, UNKNOWN);
        self.outbox.extend(first.map(|(peer, part)| (peer, Message::Part(part))));
        self.advance();
    }

    fn advance(&mut self) {
        if let Err(error) = self.gather.advance(|peer, part| self.outbox.push((peer, Message::Part(part)))) {
            self.fail_gather(error);
        }
        if let Some(peer) = self.gather.awaited().filter(|peer| self.departed.contains(peer)) {
            let message =
                format!("{} left, but {} needs every rank", self.peer_table.describe(peer), self.gather.title());
            self.fail(Failure::new(FailureKind::Remote, vec![peer], message));
        }
    }

    fn fail_gather(&mut self, error: GatherError) {
        self.fail(match error {
            GatherError::Malformed { peer } => self.peer_table.junk_from(peer),
            GatherError::OtherStep { peer, theirs } => {
                let mut sides = [(self.rank, self.gather.title()), (peer, &theirs)];
                sides.sort_unstable();
                let [first, other] =
                    sides.map(|(rank, title)| format!("{} is in {title}", self.peer_table.describe(rank)));
                let message = format!("ranks are in different steps: {first}, but {other}");
                Failure::new(FailureKind::InvalidUsage, vec![sides[1].0], message)
            }
        });
    }

    /// Tells neighbours of new calls in these sequences, and checks theirs.
    pub fn tell_calls(&mut self, sequences: &[Sequence]) {
        for &sequence in sequences {
            let history = &self.histories[sequence as usize];
            let latest = history.latest();
            if std::mem::replace(&mut self.told[sequence as usize], latest) != latest {
                let message = Message::Calls(sequence, history.recent(CALLS_TOLD));
                let neighbours = neighbours(self.rank, self.size());
                self.outbox.extend(neighbours.intersection(&self.linked).map(|&peer| (peer, message.clone())));
            }
        }
        self.compare();
    }

    /// The number of the last call that a neighbour has told of.
    pub fn last_heard(&self, sequence: Sequence, peer: usize) -> Option<u64> {
        Some(self.heard.get(&(sequence, peer))?.first()?.0)
    }

    fn compare(&mut self) {
        let differences = self.heard.iter().flat_map(|(&(sequence, peer), calls)| {
            let history = &self.histories[sequence as usize];
            let pair = move |&(number, theirs)| Some(Mismatch { number, own: history.call(number)?, peer, theirs });
            calls.iter().filter_map(pair).filter(|pair| pair.own != pair.theirs)
        });
        self.mismatch = self.mismatch.or_else(|| differences.min_by_key(|pair| pair.number));
    }

    fn merge(&mut self, query: Query) {
        let sequence = query.sequence;
        let (ours, _) = self.queries.entry((sequence, query.number)).or_insert_with(|| (query.clone(), None));
        ours.merge(&query);
        let surplus =
            self.queries.range((sequence, 0)..=(sequence, u64::MAX)).rev().nth(MAX_QUERIES).map(|(&key, _)| key);
        surplus.map(|key| self.queries.remove(&key));
    }

    /// Starts a query, unless another rank has.
    pub fn ask(&mut self, sequence: Sequence, number: u64) {
        if !self.queries.contains_key(&(sequence, number)) {
            self.merge(Query::new(sequence, number, self.rank));
        }
    }

    pub fn arrivals(&self, sequence: Sequence, number: u64) -> Option<Arrivals> {
        self.queries.get(&(sequence, number)).map(|(query, _)| query.arrivals(self.rank, self.size()))
    }

    pub fn is_counting(&self) -> bool {
        !self.queries.is_empty()
    }

    /// Counts this rank, and neighbours that can no longer count themselves. Passes on each query that has grown, and
    /// says whether any has.
    pub fn tell_queries(&mut self) -> bool {
        let mut grown = Vec::new();
        for (&(sequence, number), (query, told)) in &mut self.queries {
            let history = &self.histories[sequence as usize];
            if history.latest() >= Some(number) {
                query.add(self.rank, history.call(number).unwrap_or(UNKNOWN));
            }
            for (&peer, calls) in
                self.departed.iter().filter_map(|peer| Some((peer, self.heard.get(&(sequence, *peer))?)))
            {
                if calls.iter().any(|&(reached, _)| reached >= number) {
                    query.add(peer, calls.iter().find(|call| call.0 == number).map_or(UNKNOWN, |call| call.1));
                }
            }
            if told.as_ref() != Some(query) {
                grown.push(Message::Query(told.insert(query.clone()).clone()));
            }
        }
        grown.iter().for_each(|message| self.tell_all(message));
        !grown.is_empty()
    }
}
