//! Turns the launches that graphs replay back into the calls that were captured.

use std::collections::HashMap;

use oxccl_gpu::LaunchTimes;
use oxccl_plan::Fingerprint;

use super::file::TraceFile;
use super::format::{Note, PLACE_BITS, REPLAY_WORDS};

/// One captured launch.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// Of the note with the calls that it is for.
    place: u16,
    /// Whether it is their first launch, and whether, besides, all ranks make the first of them.
    is_first: bool,
    is_collective: bool,
}

#[derive(Default)]
pub struct Replays {
    marks: Vec<Mark>,
    places: HashMap<Vec<[u64; 2]>, u16>,
    /// The number of the last launch, and its record.
    last: (u64, Option<[u64; REPLAY_WORDS]>),
    collectives: u64,
    /// Whether launches were lost of which an unknown number were collectives.
    has_lost_count: bool,
}

impl Replays {
    /// The `calls`, as in [`Note::Captured`], have been captured as the launches with these `marks`, counted from 0.
    pub fn capture(&mut self, file: &TraceFile, calls: Vec<[u64; 2]>, marks: std::ops::Range<usize>) {
        let is_collective = Fingerprint(calls[0][0]).call().is_some_and(|call| !is_pairwise(call.collective));
        let place = *self.places.entry(calls).or_insert_with_key(|calls| file.note(&Note::Captured(calls.clone())));
        self.marks.resize(marks.start, Mark::default());
        self.marks.push(Mark { place, is_first: true, is_collective });
        self.marks.resize(marks.end, Mark { place, ..Mark::default() });
    }

    pub fn collect(&mut self, file: &TraceFile, times: &LaunchTimes<'_>) {
        times.collect_replays(|launch, mark, [start, end]| {
            let (lost, last) = (launch - self.last.0 - 1, self.last.1);
            self.has_lost_count |= lost > 0 && self.marks.iter().any(|mark| !mark.is_collective);
            let Mark { place, is_first, is_collective } =
                self.marks.get(mark.wrapping_sub(1)).copied().unwrap_or_default();
            self.collectives += lost + u64::from(is_collective);
            let number = if is_collective && !self.has_lost_count { self.collectives } else { 0 };
            let record = match last.filter(|last| lost == 0 && last[0] as u16 == place) {
                _ if is_first => Some([number << PLACE_BITS | u64::from(place), start]),
                last => last.map(|last| [last[0], last[1]]),
            };
            self.last = (launch, record.map(|[which, start]| [which, start, end, file.clock.ticks()]));
            self.last.1.into_iter().for_each(|record| file.set_replay(is_first, record));
        });
    }
}

fn is_pairwise(kind: oxccl_plan::Collective) -> bool {
    use oxccl_plan::Collective::*;
    matches!(kind, Send | Recv | Put | WaitSignal)
}
