//! The ranks' calls on one clock, each with the rank that it has waited for.

use std::collections::HashMap;
use std::ops::Range;

use oxccl_core::raw::trace::{Trace, TracedCall};
use oxccl_plan::Collective;

use super::clocks::{align, synchronizes};

pub struct Timeline {
    /// By communicator and rank.
    pub traces: Vec<Trace>,
    /// For each of their calls.
    pub waits: Vec<Vec<Option<Wait>>>,
    /// The indices of each communicator's traces.
    pub communicators: Vec<Range<usize>>,
}

/// The start of a call, which has passed before the last of its other ranks came.
#[derive(Clone, Copy)]
pub struct Wait {
    pub nanoseconds: i64,
    /// The index of that rank's trace.
    pub awaited: usize,
}

/// Where a call does its work. One on a GPU has no such times if it was only captured, or has not started.
pub fn span(call: &TracedCall) -> Option<(i64, Option<i64>)> {
    if call.on_gpu { call.on_device } else { Some(call.on_host) }
}

pub fn duration(call: &TracedCall) -> Option<i64> {
    span(call).and_then(|(start, end)| Some((end? - start).max(0)))
}

impl Timeline {
    pub fn new(mut traces: Vec<Trace>) -> Self {
        traces.sort_by_key(|trace| (trace.owner.communicator, trace.owner.rank));
        traces.dedup_by_key(|trace| (trace.owner.communicator, trace.owner.rank));
        align(&mut traces);
        let (mut communicators, mut end) = (Vec::new(), 0);
        for ranks in traces.chunk_by(|a, b| a.owner.communicator == b.owner.communicator) {
            communicators.push(end..end + ranks.len());
            end += ranks.len();
        }
        communicators.sort_by_key(|ranks| (&traces[ranks.start].name, traces[ranks.start].owner.member.alias.global));
        let waits = traces.iter().map(|trace| vec![None; trace.calls.len()]).collect();
        let mut timeline = Self { traces, waits, communicators };
        timeline.communicators.clone().into_iter().for_each(|ranks| timeline.find_waits(ranks));
        timeline
    }

    fn find_waits(&mut self, ranks: Range<usize>) {
        let mut meetings = HashMap::<_, Vec<(usize, usize)>>::new();
        for (trace, at) in self.traces[ranks.clone()].iter().zip(ranks.clone()) {
            for (index, TracedCall { call, number, is_replay, .. }) in trace.calls.iter().enumerate() {
                let pair = match call.collective {
                    _ if *number == 0 => continue,
                    Collective::Put | Collective::WaitSignal => continue,
                    Collective::Send => Some((trace.owner.rank, call.root)),
                    Collective::Recv => Some((call.root, trace.owner.rank)),
                    _ => None,
                };
                meetings.entry((pair, *number, *is_replay)).or_default().push((at, index));
            }
        }
        meetings.retain(|(pair, ..), calls| calls.len() == if pair.is_some() { 2 } else { ranks.len() });
        meetings.values().for_each(|calls| _ = self.find_wait(calls));
    }

    fn find_wait(&mut self, places: &[(usize, usize)]) -> Option<()> {
        let calls = places.iter().map(|&(at, index)| &self.traces[at].calls[index]);
        let host = |&(at, _): &(usize, usize)| &self.traces[at].owner.member.host;
        let has_one_clock =
            calls.clone().all(|call| !call.on_gpu) && places.iter().all(|it| host(it) == host(&places[0]));
        // Clocks drift apart, but ranks leave such a call together, so the shortest stay is that of the last to come.
        let by_length = !has_one_clock && calls.clone().all(|call| synchronizes(&call.call));
        let arrival = |call| if by_length { duration(call).map(|length| -length) } else { span(call).map(|it| it.0) };
        let arrivals: Vec<_> = calls.map(arrival).collect::<Option<_>>()?;
        let (&(awaited, _), &last) = places.iter().zip(&arrivals).max_by_key(|&(_, arrival)| arrival)?;
        for (&(at, index), arrival) in places.iter().zip(arrivals) {
            let call = &self.traces[at].calls[index];
            let waited = match duration(call) {
                // A rank that wakes its peers may lose its core before it has read the clock.
                Some(length) if length < last - arrival && synchronizes(&call.call) => length,
                // One that was over by then has not waited.
                Some(length) if length < last - arrival => 0,
                _ => last - arrival,
            };
            self.waits[at][index] = (waited > 0).then_some(Wait { nanoseconds: waited, awaited });
        }
        Some(())
    }

    /// A trace's single calls and groups, each with its longest wait.
    pub fn steps(&self, at: usize) -> impl DoubleEndedIterator<Item = (&[TracedCall], Option<Wait>)> {
        let (calls, waits) = (&self.traces[at].calls, &self.waits[at]);
        let starts = (0..calls.len()).filter(move |&index| index == 0 || !calls[index].follows);
        starts.map(move |start| {
            let end = start + 1 + calls[start + 1..].iter().take_while(|call| call.follows).count();
            (&calls[start..end], waits[start..end].iter().flatten().max_by_key(|wait| wait.nanoseconds).copied())
        })
    }

    /// As "global rank 3 (group rank 1)".
    pub fn name_rank(&self, at: usize) -> String {
        let owner = &self.traces[at].owner;
        owner.member.alias.name(owner.rank)
    }

    /// How a step ran. The calls of a group may share a kernel or a program, whatever their own algorithms.
    pub fn algorithm(&self, at: usize, step: &[TracedCall]) -> Option<&str> {
        match step {
            [call] if call.on_copy_engines => Some("copy engines"),
            [call] => self.traces[at].algorithms.get(&call.algorithm).map(|text| &**text),
            _ => None,
        }
    }

    /// The bytes of a step, as nccl-tests counts them.
    pub fn bytes(&self, at: usize, step: &[TracedCall]) -> u64 {
        step.iter().fold(0, |sum, call| sum.saturating_add(call.call.size(self.traces[at].owner.size) as u64))
    }
}

pub fn describe(step: &[TracedCall]) -> String {
    match step {
        [call] => call.call.to_string(),
        _ => format!("a group of {} calls", step.len()),
    }
}
