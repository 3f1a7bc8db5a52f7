//! Puts the times of all hosts and GPUs on one clock.
//!
//! Hosts start from their time of day, and a GPU from the rule that no kernel starts before its call. A clock is then
//! moved if it has a rank leave a collective before another has entered it.

use std::collections::{BTreeMap, HashMap};

use oxccl_core::raw::trace::{Trace, TracedCall};
use oxccl_plan::{Call, Collective};

/// A host's name, and the address of one of its GPUs unless the clock is the host's own.
type Clock = (String, Option<String>);

/// Whether no rank can finish it before all have started it.
pub fn synchronizes(call: &Call) -> bool {
    use Collective::*;
    match call.collective {
        AllReduce | AllGather | ReduceScatter | AllToAll | AllReduceRmsNorm => call.count > 0,
        Barrier => *call == Call::new(Barrier, 0, call.data_type),
        _ => false,
    }
}

/// The traces of a communicator lie side by side.
pub fn align(traces: &mut [Trace]) {
    let shifts = shifts_by_collectives(traces, false);
    shift(traces, false, &shifts);
    let mut shifts = BTreeMap::new();
    // A replay has ended before the host has seen it, but that may have been long before.
    for of_replays in [true, false] {
        let mut found = BTreeMap::new();
        for trace in &*traces {
            for call in trace.calls.iter().filter(|call| call.is_replay == of_replays && !call.on_copy_engines) {
                let Some((start, end)) = call.on_device else { continue };
                let bound = call.on_host.0 - if of_replays { end.unwrap_or(start) } else { start };
                let best = found.entry(clock_of(trace, true)).or_insert(bound);
                *best = if of_replays { bound.min(*best) } else { bound.max(*best) };
            }
        }
        shifts.extend(found);
    }
    shift(traces, true, &shifts);
    let shifts = shifts_by_collectives(traces, true);
    shift(traces, true, &shifts);
}

fn clock_of(trace: &Trace, of_gpu: bool) -> Clock {
    (trace.owner.member.host.clone(), trace.owner.gpu.clone().filter(|_| of_gpu))
}

fn shift(traces: &mut [Trace], of_gpu: bool, shifts: &BTreeMap<Clock, i64>) {
    for trace in traces {
        let Some(&shift) = shifts.get(&clock_of(trace, of_gpu)) else { continue };
        let spans = trace.calls.iter_mut().flat_map(|it| {
            [(!of_gpu).then_some(&mut it.on_host), it.on_device.as_mut().filter(|_| of_gpu != it.on_copy_engines)]
        });
        spans.flatten().for_each(|span| *span = (span.0 + shift, span.1.map(|end| end + shift)));
    }
}

/// Each clock is set by the first that it shares collectives with.
fn shifts_by_collectives(traces: &[Trace], of_gpu: bool) -> BTreeMap<Clock, i64> {
    let spans = |trace: &'_ Trace| {
        let span = |call: &TracedCall| {
            let (start, end) = if of_gpu { call.on_device? } else { call.on_host };
            let counts = call.on_gpu == of_gpu && !call.on_copy_engines && call.number != 0 && synchronizes(&call.call);
            counts.then_some(((call.is_replay, call.number), (start, end?)))
        };
        // A failure ends calls that not all have entered.
        let sound = trace.calls.iter().rposition(|call| !call.follows).filter(|_| trace.failure.is_some());
        HashMap::<_, _>::from_iter(trace.calls[..sound.unwrap_or(trace.calls.len())].iter().filter_map(span))
    };
    let mut communicators: Vec<_> = traces.chunk_by(|a, b| a.owner.communicator == b.owner.communicator).collect();
    communicators.sort_by_key(|ranks| usize::MAX - ranks.len());
    let mut shifts = BTreeMap::<Clock, i64>::new();
    for ranks in communicators {
        let first = ranks.iter().find(|trace| shifts.contains_key(&clock_of(trace, of_gpu))).unwrap_or(&ranks[0]);
        let (known, base) = (spans(first), shifts.get(&clock_of(first, of_gpu)).copied().unwrap_or(0));
        for trace in ranks {
            if shifts.contains_key(&clock_of(trace, of_gpu)) || clock_of(trace, of_gpu) == clock_of(first, of_gpu) {
                continue;
            }
            let bounds = spans(trace).into_iter().filter_map(|(number, (start, end))| {
                known.get(&number).map(|theirs| (theirs.0 + base - end, theirs.1 + base - start))
            });
            if let Some((least, most)) = bounds.reduce(|a, b| (a.0.max(b.0), a.1.min(b.1))) {
                shifts.insert(clock_of(first, of_gpu), base);
                shifts.insert(
                    clock_of(trace, of_gpu),
                    if (least..=most).contains(&0) { 0 } else { least.midpoint(most) },
                );
            }
        }
    }
    shifts
}

#[cfg(test)]
mod tests {
    use oxccl_plan::DataType;

    use super::*;

    fn trace(host: &str, spans: &[(i64, i64)]) -> Trace {
        let call = |(number, &(start, end))| TracedCall {
            call: Call::new(Collective::AllReduce, 1, DataType::F32),
            number,
            label: 0,
            algorithm: 0,
            on_gpu: false,
            on_copy_engines: false,
            follows: false,
            is_replay: false,
            on_host: (start, Some(end)),
            on_device: None,
        };
        let mut trace = Trace { calls: (1..).zip(spans).map(call).collect(), ..Trace::default() };
        trace.owner.member.host = host.into();
        trace
    }

    #[test]
    fn only_a_clock_that_contradicts_the_collectives_is_moved() {
        let mut traces = [
            trace("a", &[(0, 110), (300, 310)]),
            trace("b", &[(5100, 5110), (5200, 5310)]),
            trace("c", &[(103, 113), (303, 313)]),
        ];
        align(&mut traces);
        assert_eq!(traces.map(|trace| trace.calls[0].on_host.0), [0, 100, 103]);
    }
}
