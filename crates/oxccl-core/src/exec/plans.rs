//! The plans of recent groups, and whether a group's calls can run together at all.

use std::collections::HashMap;
use std::sync::Arc;

use oxccl_plan::{Call, Collective, Fingerprint, Selector};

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
    /// Each buffer's start and end, whether it is written, and whether it is a send's or a receive's.
    spans: Vec<(usize, usize, bool, bool)>,
}

impl Hazards {
    /// Among collectives, given the `exchanges` of those that are all-to-all-v calls. All ranks must come to the
    /// same answer, or their calls differ.
    pub fn among<'a>(
        &mut self,
        collectives: impl Iterator<Item = &'a Planned> + Clone,
        exchanges: impl Iterator<Item = &'a Transfer>,
    ) -> bool {
        self.list(collectives.clone(), exchanges);
        self.collide(false) || meet_at_a_root(collectives)
    }

    /// Between those collectives and `transfers`. What transfers do to one another must not hold any back, since a peer
    /// may wait for one before it calls the collectives.
    pub fn between<'a>(
        &mut self,
        collectives: impl Iterator<Item = &'a Planned>,
        exchanges: impl Iterator<Item = &'a Transfer>,
        transfers: impl Iterator<Item = &'a Transfer>,
    ) -> bool {
        self.list(collectives, exchanges);
        self.spans.extend(transfers.map(|one| entry(one.buffer, !one.is_send(), true)));
        self.collide(true)
    }

    fn list<'a>(
        &mut self,
        collectives: impl Iterator<Item = &'a Planned>,
        exchanges: impl Iterator<Item = &'a Transfer>,
    ) {
        self.spans.clear();
        for work in collectives {
            let (input, output) = (entry(work.input, false, false), entry(work.output, true, false));
            if input.0.max(output.0) < input.1.min(output.1) {
                self.spans.push((input.0.min(output.0), input.1.max(output.1), true, false));
            } else {
                self.spans.extend([input, output]);
            }
        }
        self.spans.extend(exchanges.map(|one| entry(one.buffer, !one.is_send(), false)));
    }

    fn collide(&mut self, across_kinds: bool) -> bool {
        self.spans.retain(|(start, end, ..)| start < end);
        self.spans.sort();
        // For each kind: how far reads and writes have reached.
        let mut reaches = [[0; 2]; 2];
        self.spans.iter().any(|&(start, end, is_written, is_transfer)| {
            let [read_to, written_to] = reaches[usize::from(is_transfer != across_kinds)];
            let reach = &mut reaches[usize::from(is_transfer)][usize::from(is_written)];
            *reach = end.max(*reach);
            start < written_to || is_written && start < read_to
        })
    }
}

/// Whether one call brings data to a root and another takes data from it. Only that root has both of their buffers, so
/// all ranks assume that they overlap.
fn meet_at_a_root<'a>(collectives: impl Iterator<Item = &'a Planned> + Clone) -> bool {
    let roots = |kinds: [Collective; 2]| {
        collectives.clone().filter(move |work| kinds.contains(&work.call.collective)).map(|work| work.call.root)
    };
    let (inward, outward) =
        (roots([Collective::Reduce, Collective::Gather]), [Collective::Broadcast, Collective::Scatter]);
    let outward: Vec<_> = inward.clone().next().map(|_| roots(outward).collect()).unwrap_or_default();
    !outward.is_empty() && inward.into_iter().any(|root| outward.contains(&root))
}

fn entry(span: Span, is_written: bool, is_transfer: bool) -> (usize, usize, bool, bool) {
    (span.address, span.address + span.bytes, is_written, is_transfer)
}
