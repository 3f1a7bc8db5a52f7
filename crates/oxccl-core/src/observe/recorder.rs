//! Turns a rank's calls into the records of its trace.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_bootstrap::{ControlBlock, Label};
use oxccl_plan::{Collective, Selector};

use super::file::TraceFile;
use super::format::{FOLLOWS, LAUNCH_BITS, Note, ON_COPY_ENGINES, ON_GPU, PLACE_BITS};
use super::seen::Seen;

const REMEMBERED_CALLS: usize = 256;

pub struct Recorder {
    file: Arc<TraceFile>,
    /// The records of the call or group that is under way.
    open: Range<u64>,
    started: u64,
    collectives: u64,
    pairwise: HashMap<(Collective, usize), u64>,
    /// The count of labels that the rank had given when it was last asked, and the place of the last one's note.
    label: (u64, u16),
    labels: HashMap<Label, u16>,
    /// Recent calls' fingerprints, each with its flags and the place of its algorithm's note.
    recent: Box<[(u64, u64); REMEMBERED_CALLS]>,
    algorithms: HashMap<String, u16>,
}

impl Recorder {
    pub fn new(file: Arc<TraceFile>) -> Self {
        let (open, started, collectives, pairwise, label, labels, algorithms) = Default::default();
        let recent = Box::new([(0, 0); REMEMBERED_CALLS]);
        Self { file, open, started, collectives, pairwise, label, labels, recent, algorithms }
    }

    /// Records the start of a call, which is in one group with any others since the last [`Self::end`].
    #[inline(always)]
    pub fn add<'a>(&mut self, seen: &Seen, selector: impl FnOnce() -> &'a Selector, control_block: &ControlBlock) {
        if self.open.is_empty() {
            self.started = self.file.clock.ticks();
        }
        if self.label.0 != control_block.labels_given() {
            self.note_label(control_block);
        }
        let (fingerprint, on_gpu) = (seen.call.fingerprint().0, if seen.stream.is_some() { ON_GPU } else { 0 });
        let (number, details) = if seen.is_collective() {
            let slot = (fingerprint.wrapping_mul(oxccl_plan::Fingerprint::ROUND_FACTOR) >> 56) as usize;
            if self.recent[slot].0 != fingerprint || self.recent[slot].1 & ON_GPU != on_gpu {
                self.recent[slot] =
                    (fingerprint, u64::from(self.note_algorithm(*seen, selector())) << PLACE_BITS | on_gpu);
            }
            self.collectives += 1;
            (self.collectives, self.recent[slot].1)
        } else {
            (*self.pairwise.entry((seen.call.collective, seen.call.root)).and_modify(|n| *n += 1).or_insert(1), on_gpu)
        };
        let details = details | u64::from(self.label.1) | if self.open.is_empty() { 0 } else { FOLLOWS };
        self.file.add_call(self.open.end, [fingerprint, number, details, 0, self.started, 0]);
        self.open.end += 1;
    }

    /// The calls that are under way, as in [`Note::Captured`].
    pub fn open_calls(&self) -> Vec<[u64; 2]> {
        self.open.clone().map(|index| [0, 2].map(|word| self.file.call(index)[word].load(Relaxed))).collect()
    }

    /// Records which `launches` the calls have made.
    pub fn note_launches(&self, launches: Range<u64>, on_copy_engines: bool) {
        for index in self.open.clone() {
            let [_, _, details, launched, ..] = self.file.call(index);
            if on_copy_engines {
                details.fetch_or(ON_COPY_ENGINES, Relaxed);
            }
            launched.store(launches.start | (launches.end - launches.start) << LAUNCH_BITS, Relaxed);
        }
    }

    /// Records that the calls have returned. The peers wait for this, as it lies between two calls.
    #[inline(always)]
    pub fn end(&mut self) {
        let now = self.file.clock.ticks();
        while self.open.start < self.open.end {
            let [.., end] = self.file.call(self.open.start);
            end.store(now, Relaxed);
            self.open.start += 1;
        }
    }

    #[inline(never)]
    fn note_label(&mut self, control_block: &ControlBlock) {
        let given = control_block.labels_given();
        let place = control_block.latest_label().map_or(0, |label| {
            self.labels.get(&label).copied().unwrap_or_else(|| {
                let place = self.file.note(&Note::Label(label.clone()));
                self.labels.extend((place != 0).then_some((label, place)));
                place
            })
        });
        self.label = (given, place);
    }

    #[cold]
    fn note_algorithm(&mut self, seen: Seen, selector: &Selector) -> u16 {
        let Some((algorithm, protocol, channels)) = seen.describe_path(selector) else { return 0 };
        let blocks = seen
            .stream
            .map_or(String::new(), |_| format!(", {channels} block{}", if channels == 1 { "" } else { "s" }));
        let entry = self.algorithms.entry(format!("{algorithm}, {protocol}{blocks}"));
        *entry.or_insert_with_key(|text| self.file.note(&Note::Algorithm(text.clone())))
    }
}
