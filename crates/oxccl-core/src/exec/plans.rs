//! The plans of recent groups, and whether a group's calls can run together at all.

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_plan::{Call, Fingerprint, Selector};

use crate::exec::check::{Planned, Span, Transfer};
use crate::health::Health;

/// Programs tend to repeat a few groups. Past this many, all are forgotten.
const MOST_PLANS: usize = 256;

/// What an executor has made of each group's plan.
pub struct Plans<T> {
    made: HashMap<Fingerprint, (Arc<[Call]>, Arc<T>)>,
}

impl<T> Default for Plans<T> {
    fn default() -> Self {
        Self { made: HashMap::new() }
    }
}

impl<T> Plans<T> {
    /// The fingerprint of calls that run together on at most `channels`, and the plan that `make` has made for them.
    pub fn get(
        &mut self,
        (selector, health): (&Selector, &Health),
        calls: impl ExactSizeIterator<Item = Call> + Clone,
        channels: usize,
        make: impl FnOnce(&[Call]) -> T,
    ) -> (Fingerprint, Arc<T>) {
        let fingerprint = selector.fingerprint(calls.clone(), channels);
        if let Some((_, made)) =
            self.made.get(&fingerprint).filter(|(known, _)| known.iter().copied().eq(calls.clone()))
        {
            return (fingerprint, made.clone());
        }
        if self.made.len() == MOST_PLANS {
            self.made.clear();
        }
        let calls: Arc<[Call]> = calls.collect();
        let made = Arc::new(make(&calls));
        health.note_group(fingerprint, &calls);
        self.made.insert(fingerprint, (calls, made.clone()));
        (fingerprint, made)
    }
}

/// Finds out whether some call writes what another reads or writes. It keeps its room between groups.
#[derive(Default)]
pub struct Hazards {
    /// Each buffer's start and end, and whether it is written.
    spans: Vec<(usize, usize, bool)>,
}

impl Hazards {
    pub fn among<'a>(
        &mut self,
        collectives: impl Iterator<Item = &'a Planned>,
        transfers: impl Iterator<Item = &'a Transfer>,
    ) -> bool {
        let range = |span: Span| (span.address, span.address + span.bytes);
        self.spans.clear();
        for work in collectives {
            let (input, output) = (range(work.input), range(work.output));
            if input.0.max(output.0) < input.1.min(output.1) {
                self.spans.push((input.0.min(output.0), input.1.max(output.1), true));
            } else {
                self.spans.extend([(input.0, input.1, false), (output.0, output.1, true)]);
            }
        }
        self.spans.extend(transfers.map(|one| (range(one.buffer).0, range(one.buffer).1, !one.is_send())));
        self.spans.retain(|(start, end, _)| start < end);
        self.spans.sort();
        let (mut read_to, mut written_to) = (0, 0);
        self.spans.iter().any(|&(start, end, is_written)| {
            let collides = start < written_to || is_written && start < read_to;
            let reach = if is_written { &mut written_to } else { &mut read_to };
            *reach = end.max(*reach);
            collides
        })
    }
}
